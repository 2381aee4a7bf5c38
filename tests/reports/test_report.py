"""The HTML report, also in a real browser."""

import base64
import re
import shutil
import subprocess

import pytest
from conftest import (
    TINY,
    TINY_CT,
    assert_one_error,
    command,
    labelled_scans,
    write_csv,
    write_volume,
)

import nas3d
from nas3d import Nas3dError

NAMES = {"healthy": "<b>x", "covid": "=1+$1^$"}
PROBE = """<script>addEventListener("load", async () => {
  const viewer = document.querySelector(".viewer"), seen = [];
  const shown = () => viewer.querySelector(".slice:not([hidden]) img").alt;
  if (viewer) {
    const [slice, opacity] = viewer.querySelectorAll("input");
    slice.value = 3; opacity.value = 0.2; slice.dispatchEvent(new Event("input", {bubbles: true}));
    seen.push(shown(), getComputedStyle(viewer.querySelector(".map")).opacity);
    const wheel = new WheelEvent("wheel", {deltaY: 90, cancelable: true, bubbles: true});
    seen.push(viewer.querySelector("img").dispatchEvent(wheel) ? "scrolls" : "traps");
    slice.value = 5;  // as a browser restores it after Back
    dispatchEvent(new Event("pageshow"));
    await new Promise((done) => setTimeout(done, 1));
    seen.push(shown(), viewer.querySelector("output").textContent);
  }
  const broken = [...document.images].filter((img) => !img.naturalWidth).length;
  document.documentElement.style.width = "360px";
  const wide = document.body.scrollWidth > document.body.clientWidth;
  const bold = document.querySelectorAll("b").length;
  document.title = [`broken ${broken}`, `bold ${bold}`, wide ? "too wide" : "fits", ...seen];
})</script>"""
SOUND = ["broken 0", "bold 0", "fits"]
VIEWED = [*SOUND, "Slice 3", "0.2", "scrolls", "Slice 5", "5"]


def everything_in(page):
    """The page, and the charts inside it."""
    html = page.read_text()
    charts = re.findall(r'data:image/svg\+xml;base64,([^"]+)', html)
    return html + "".join(base64.b64decode(chart).decode() for chart in charts)


def in_browser(page, folder):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    (copy := folder / "probed.html").write_text(page.read_text() + PROBE)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    options = ["--headless", "--no-sandbox", "--no-first-run", *(f"--disable-{x}" for x in quiet)]
    options += [f"--user-data-dir={folder / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    result = subprocess.run(
        [browser, *options, "--virtual-time-budget=2000", "--dump-dom", copy.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    return re.search("<title>(.*)</title>", result.stdout)[1].split(",")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    rows = [
        [f"MRN{p}", file, NAMES[label]] for p, file, label in labelled_scans(folder / "scans", 25)
    ]
    sheet = write_csv(folder / "labels.csv", [*rows, ["MRN999", "lost.nii", "<b>x"]])
    keys = TINY_CT | {"data": folder / "scans", "labels": sheet}
    nas3d.search("ct", folder / "run", **keys | {"report": "yes"})
    nas3d.search("ct", folder / "rival", **keys | {"strategy": "random", "candidates": 1})
    return folder


def test_a_ct_search_leaves_a_whole_report_that_names_no_patient_or_path(study):
    text = everything_in(study / "run/report.html")
    for part in (
        "frontier",
        "Training loss",
        "probabilities moved",
        "ROC",
        "Calibration",
        "time goes",
    ):
        assert part in text
    assert "25 scans of 25 patients are used, and 1 items were left out" in text
    assert "&lt;b&gt;x" in text
    readable = re.sub(r"base64,[^\"]+", "", text)
    assert not re.search(r"MRN\d|P0\d\d-|\.nii|private|site-packages|(src|href)=\"http", readable)


def test_in_a_browser_names_stay_text_and_the_viewer_follows_its_sliders(study, tmp_path):
    assert in_browser(study / "run/report.html", tmp_path) == VIEWED


def test_the_page_of_several_findings_opens_with_results_and_the_shortcut(findings_run, tmp_path):
    nas3d.report(findings_run, page := tmp_path / "report.html")
    opening = page.read_text().split("</section>")[0]
    assert "on 30 patients, each tested once, the model has AUC" in opening
    assert "Site alone predicts Bright with AUC 1.00" in opening
    assert "Too few patients" in opening
    assert "fixed on validation for a specificity of 0.95" in opening
    readable = re.sub(r"base64,[^\"]+", "", everything_in(page))
    assert all(part in readable for part in ("Site: Northside", "Why this network: Dark"))
    assert not re.search(r"Surname|77000\d\d|1961-", readable)
    assert in_browser(page, tmp_path) == VIEWED


def test_three_classes_in_folds_and_their_mistakes_are_shown(tmp_path):
    for index in range(15):
        write_volume(tmp_path / f"scans/{'abc'[index % 3]}/{index}.nii", index)
    keys = TINY_CT | {"k_fold": True, "steps": 2, "candidates": 1, "report": True}
    nas3d.search("ct", tmp_path / "run", data=tmp_path / "scans", **keys)
    text = (tmp_path / "run/report.html").read_text()
    assert all(part in text for part in ("recall of c", "a mistake", "better than chance"))
    assert in_browser(tmp_path / "run/report.html", tmp_path) == VIEWED


def test_baselines_are_compared_on_the_same_scans_only(study, phantom_run, tmp_path):
    page = tmp_path / "report.html"
    nas3d.report(study / "run", page, compare=[study / "rival"])
    assert re.search(r"<td>random</td>.*<td>[-+]\d\.\d{3} \(", page.read_text())
    assert in_browser(page, tmp_path) == VIEWED
    assert_one_error(command("report", study / "run", "--out", page), "--overwrite")
    with pytest.raises(Nas3dError, match="other scans"):
        nas3d.report(study / "run", page, compare=[phantom_run], overwrite=True)
    nas3d.report(phantom_run / "bundle", page, overwrite=True)
    assert "The data is synthetic phantoms" in page.read_text().split("</section>")[0]
    assert 'class="viewer"' not in page.read_text()


def test_a_stereo_run_and_a_bundle_show_their_samples(bundle, tmp_path):
    nas3d.search("stereo", tmp_path / "run", **TINY | {"report": "yes"})
    text = (tmp_path / "run/report.html").read_text()
    assert all(part in text for part in ("Validation pair 1", "Confidence", "The frontier"))
    nas3d.report(bundle, tmp_path / "bundle.html")
    assert "Motorcycle" in (tmp_path / "bundle.html").read_text()
    for part in ("poles, wires and railings", "this network", "nas3d extract --latency"):
        assert part in everything_in(tmp_path / "bundle.html")
    assert "scale32" in (tmp_path / "bundle.html").read_text()
    with pytest.raises(Nas3dError, match="neither a run nor a bundle"):
        nas3d.report(tmp_path, tmp_path / "none.html")
    assert in_browser(tmp_path / "run/report.html", tmp_path) == SOUND


def test_an_adapted_run_shows_its_verdict_and_a_network_hides_unused_choices(tmp_path):
    keys = TINY | {"start": "shipped", "scored_subnets": None, "report": "yes"}
    nas3d.search("stereo", tmp_path / "run", **keys)
    text = (tmp_path / "run/report.html").read_text()
    assert "Held-out bad-2" in text and "scores are the starting run" in text
    nas3d.extract(tmp_path / "model", arch="smallest", size="64x96")
    nas3d.report(tmp_path / "model", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert "scale16" in text and "scale32" not in text
