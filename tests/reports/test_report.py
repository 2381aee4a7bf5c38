"""The HTML report, also in a real browser."""

import base64
import re
import shutil
import subprocess

import pytest
from conftest import TINY, TINY_CT, assert_one_error, command, labelled_scans, write_csv

import nas3d
from nas3d import Nas3dError

NAMES = {"healthy": "<b>x", "covid": "=1+$1^$"}
PROBE = """<script>addEventListener("load", () => {
  const shown = () => document.querySelector(".viewer img:not([hidden])")?.alt;
  const slider = document.querySelector(".viewer input"), seen = [];
  if (slider) {
    slider.value = 2; slider.dispatchEvent(new Event("input")); seen.push(shown());
    slider.parentNode.dispatchEvent(new WheelEvent("wheel", {deltaY: 90})); seen.push(shown());
  }
  const broken = [...document.images].filter((img) => !img.naturalWidth).length;
  const wide = document.documentElement.scrollWidth > innerWidth;
  const bold = document.querySelectorAll("b").length;
  document.title = [`broken ${broken}`, `bold ${bold}`, wide, ...seen];
})</script>"""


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
        [browser, *options, "--dump-dom", copy.as_uri()],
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


def test_in_a_browser_names_stay_text_and_the_viewer_scrolls(study, tmp_path):
    found = in_browser(study / "run/report.html", tmp_path)
    assert found == ["broken 0", "bold 0", "false", "Slice 3", "Slice 4"]


def test_baselines_are_compared_on_the_same_scans_only(study, phantom_run, tmp_path):
    page = tmp_path / "report.html"
    nas3d.report(study / "run", page, compare=[study / "rival"])
    assert re.search(r"<td>random</td>.*<td>[-+]\d\.\d{3} \(", page.read_text())
    assert_one_error(command("report", study / "run", "--out", page), "--overwrite")
    with pytest.raises(Nas3dError, match="other scans"):
        nas3d.report(study / "run", page, compare=[phantom_run], overwrite=True)
    nas3d.report(study / "run/bundle", page, overwrite=True)
    assert "synthetic check input" in page.read_text()


def test_a_stereo_run_and_a_bundle_show_their_samples(bundle, tmp_path):
    nas3d.search("stereo", tmp_path / "run", **TINY | {"report": "yes"})
    text = (tmp_path / "run/report.html").read_text()
    assert all(part in text for part in ("Validation pair 1", "Confidence", "The frontier"))
    nas3d.report(bundle, tmp_path / "bundle.html")
    assert "Motorcycle" in (tmp_path / "bundle.html").read_text()
    assert "scale32" in (tmp_path / "bundle.html").read_text()
    with pytest.raises(Nas3dError, match="neither a run nor a bundle"):
        nas3d.report(tmp_path, tmp_path / "none.html")
    assert in_browser(tmp_path / "run/report.html", tmp_path) == ["broken 0", "bold 0", "false"]


def test_an_adapted_run_shows_its_verdict_and_a_network_hides_unused_choices(tmp_path):
    keys = TINY | {"start": "shipped", "scored_subnets": None, "report": "yes"}
    nas3d.search("stereo", tmp_path / "run", **keys)
    text = (tmp_path / "run/report.html").read_text()
    assert "Held-out bad2" in text and "scores are the starting run" in text
    nas3d.extract(tmp_path / "model", arch="smallest", size="64x96")
    nas3d.report(tmp_path / "model", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert "scale16" in text and "scale32" not in text
