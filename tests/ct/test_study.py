"""From a clinician's sheet to a reviewer's figures."""

import json

import cv2
import numpy as np
import pytest
from conftest import (
    TINY_CT,
    TINY_FAMILIES,
    WITHOUT_TORCH,
    assert_one_error,
    clinic,
    command,
    contents,
    rows_of,
    write_csv,
    write_volume,
)
from dicom_files import write_series
from scipy.special import expit, ndtri
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import LogisticRegression

import nas3d
from nas3d import Nas3dError
from nas3d.artifacts.bundle import Bundle
from nas3d.ct import predictions
from nas3d.ct.calibration import Calibration
from nas3d.ct.cohort.facts import as_groups, usable_facts
from nas3d.ct.cohort.label_sheet import Columns
from nas3d.ct.cohort.labels import ticks
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.metrics import Cases, class_metrics
from nas3d.ct.probability_metrics import bounded_mean, calibration_slope, pr_auc

SECRETS = (b"Surname", b"7700", b"1961-", b"ACC9")


def test_a_sheet_that_lacks_a_column_gets_a_list_of_its_own(tmp_path):
    sheet = write_csv(tmp_path / "s.csv", [["1", "x"]], ("Study no.", "Final read"))
    result = command("cohort", tmp_path, "--labels", sheet, "--out", tmp_path / "c")
    assert_one_error(result, "patient_column", "label_column", "'Study no.', 'Final read'")


@pytest.mark.parametrize("name", ["{:03}.nii.gz", "case_{}.nii", "all/{}/ct.nii", "{}/x/y/1.nii"])
def test_rows_find_their_scans_by_name(tmp_path, name):
    for number in (1, 2, 10):
        write_volume(tmp_path / name.format(number), number)
    sheet = write_csv(tmp_path / "s.csv", [["10", "a"], ["2", "b"], ["1", "a"]], ("Who", "Dx"))
    entries = list_scans(tmp_path, sheet, Columns.of("who", None, "dx", None)).entries
    assert [e.source for e in entries] == [str(tmp_path / name.format(n)) for n in (10, 2, 1)]


def test_rows_find_their_studies_by_patient_id_or_accession_number(tmp_path):
    for number, patient in enumerate(("A7", "B8", "B8")):
        for series in ("S1", "S2"):
            tags = {"PatientID": patient, "AccessionNumber": f"00{number}5"}
            write_series(
                tmp_path / f"export/ST{number}/{series}",
                [0, 2],
                StudyInstanceUID=f"1.{number}",
                **tags,
            )

    def sources(header, *rows):
        listing = list_scans(tmp_path / "export", write_csv(tmp_path / "s.csv", rows, header))
        return [entry.source[-3:] for entry in listing.entries]

    assert sources(("Patient ID", "label"), ["a7", "x"]) == ["ST0"]
    rows = ["B8", "25", "x"], ["B8", "15", "y"]
    assert sources(("MRN", "Accession Number", "label"), *rows) == ["ST2", "ST1"]
    fault = r"2 of 3 rows .* row 3 \('B8'\) matches ST1 and ST2; row 4 \('C9'\) matches none"
    with pytest.raises(Nas3dError, match=fault):
        sources(("Patient ID", "label"), ["A7", "x"], ["B8", "x"], ["C9", "y"])


@pytest.mark.parametrize(
    ("cells", "meaning"),
    [
        (["1", "", "1.0"], [True, False, True]),
        (["Yes", "", "no"], [True, None, False]),
        (["x", "n/a", ""], [True, None, False]),
        (["1", "2"], None),
    ],
)
def test_a_blank_means_no_only_where_nothing_else_does(cells, meaning):
    assert ticks(cells) == meaning


def test_columns_that_could_identify_a_patient_are_dropped():
    rows = [
        {
            "Age (years)": f"{20 + n},5",
            "Sex": ("M", "female", "m", "F")[n % 4],
            "Weight": f"{60 + n}",
            "Nachname": ("Meier", "Schulz")[n % 2],
            "Fallnummer": f"{7700123 + n}",
            "Geboren": f"1961-02-{n % 28 + 1:02}",
            "Town": f"Town{n}",
            "Bed no": f"{n}",
        }
        for n in range(40)
    ]
    facts = usable_facts([str(n) for n in range(40)], rows)
    assert list(facts[0]) == ["Age (years)", "Sex", "Weight"]
    sizes = {
        name: {group: own.sum() for group, own in as_groups(name, [f[name] for f in facts]).items()}
        for name in facts[0]
    }
    assert sizes["Age (years)"] == {"18 to 39": 20, "40 to 64": 20}
    assert list(sizes["Sex"].values()) == [20, 20]
    assert sizes["Weight"] == {"under 73": 13, "73 to under 86": 13, "86 and over": 14}


def test_the_head_cohorts_own_sheet_is_read_unedited(real_data):
    names = ["Intraventricular", "Subdural", "Fracture (Yes/No)"]
    head = real_data / "ct/head"
    entries = list_scans(head, head / "patients.csv", Columns.of(None, None, names, None)).entries
    assert (len(entries), entries[0].source) == (82, str((head / "scans/049").resolve()))
    assert [sum(entry.findings[name] for entry in entries) for name in names] == [5, 4, 22]
    assert list(entries[0].facts) == ["Age (years)", "Gender"]


def test_each_finding_has_its_own_figures_and_unknowns_do_not_count(findings_run):
    result = json.loads((findings_run / "result.json").read_text())["findings"]
    bright, dark = result["Bright"]["test"], result["Dark"]["test"]
    assert (bright["patients"], dark["patients"]) == (30, 28)
    assert min(bright["auc"], dark["auc"]) > 0.9
    assert (bright["too_few"], dark["too_few"]) == (False, True)
    assert [own["patients"] for own in bright["subgroups"]["Site"].values()] == [15, 15]
    assert bright["baseline"]["columns"] == ["Age", "Site"]
    assert bright["baseline"]["auc"] == 1  # the site gives it away
    assert dark["baseline"]["difference"] > 0.2
    assert (
        predictions.tested(findings_run, 1)[1].metrics()["baseline"] == dark["baseline"]
    )  # as reported
    for content in [*contents(findings_run / "bundle").values()]:
        assert not any(secret in content for secret in (b"Surname", b"Northside"))


def test_a_folder_of_scans_is_predicted_and_mapped_for_each_finding(findings_run, tmp_path):
    clinic(tmp_path, patients=4, seed=1)
    out = tmp_path / "p.csv"
    result = command("predict", findings_run / "bundle", tmp_path / "scans", "--out", out)
    assert result.returncode == 0, result.stderr
    rows = rows_of(out)
    assert list(rows[0]) == ["scan", "prediction", "p_Bright", "p_Dark"]
    assert [row["prediction"] for row in rows] == ["Dark", "Bright", "no finding", "Bright"]
    maps = nas3d.cam(findings_run / "bundle", tmp_path / "scans", tmp_path / "maps", target="Dark")
    assert [own["class"] for own in maps["scans"]] == ["Dark"] * 4
    picture = cv2.imread(str(tmp_path / "maps/7700000.nii.gz/axial.png")).astype(int)
    colourful = np.ptp(picture[:448], axis=2) > 30
    assert not colourful[:, :448].any()  # the plain slice
    assert colourful[:, 448:896].any()
    assert colourful[:, 896:].any()  # the colour bar


def test_an_external_set_gets_predictions_and_a_report_without_torch(findings_run, tmp_path):
    sheet = clinic(tmp_path, patients=12, seed=2)
    sheet.write_text(sheet.read_text().replace("Bright", "Hyperdense"))
    arguments = ["evaluate", findings_run / "bundle", "--data", tmp_path / "scans"]
    arguments += ["--labels", sheet, "--out", tmp_path / "out"]
    assert_one_error(command(*arguments), "no column 'Bright'", "'Hyperdense'")
    arguments += ["--label-map", "Hyperdense=Bright"]
    result = command(*arguments, "--json", script=WITHOUT_TORCH)
    assert json.loads(result.stdout)["findings"]["Bright"]["auc"] == 1, result.stderr
    rows = [row for row in rows_of(tmp_path / "out/predictions.csv") if row["finding"] == "Bright"]
    assert [row["label"] for row in rows] == ["no Bright", "Bright"] * 6
    assert "12 patients that it has never met" in (tmp_path / "out/report.html").read_text()
    for name in ("report.html", "evaluation.json"):
        readable = b"".join(
            part.split(b'"', 1)[-1]
            for part in (tmp_path / "out" / name).read_bytes().split(b"base64,")
        )
        assert not any(secret in readable for secret in SECRETS)
    assert_one_error(command(*arguments), "--overwrite")


def test_several_findings_need_the_default_space_and_enough_patients(tmp_path):
    keys = {"data": tmp_path / "scans", "labels": clinic(tmp_path, patients=10, seed=3)}
    keys["label_column"] = ["Bright", "Dark"]
    with pytest.raises(Nas3dError, match="several findings need space=ct_families"):
        nas3d.search("ct", tmp_path / "a", **keys, **TINY_CT)
    with pytest.raises(Nas3dError, match="2 usable patients are with 'Dark'"):
        nas3d.search("ct", tmp_path / "b", **keys, **TINY_FAMILIES)


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("name", ["sensitivity", "specificity"])
def test_an_operating_point_holds_on_new_cases(name, positive):
    rng, reached = np.random.default_rng(0), []
    for _ in range(20):
        labels = np.arange(4100) % 2
        logits = np.c_[np.zeros(4100), 2 * labels - 1 + rng.normal(0, 1.4, 4100)]
        fitted = Calibration.fit(
            logits[:100], labels[:100], np.array([0.5, 0.5]), {name: 0.9}, positive
        )
        called = (fitted.probabilities(logits[100:]) / fitted.thresholds).argmax(1)
        kept = positive if name == "sensitivity" else 1 - positive
        reached.append((called[labels[100:] == kept] == kept).mean())
    assert np.mean(reached) == pytest.approx(0.9, abs=0.025)


def test_the_operating_point_is_stored_in_the_bundle(findings_run):
    heads = Bundle.open(findings_run / "bundle").manifest["findings"]
    assert [head["operating_point"] for head in heads] == [{"specificity": 0.95}] * 2


def binormal(rng, count, auc):
    """Labels, and probabilities that are calibrated."""
    gap, truth = 2**0.5 * ndtri(auc), np.arange(count) % 3 == 0
    return truth, expit(gap * (rng.normal(size=count) + gap * truth - gap / 2) - np.log(2))


def test_the_metrics_agree_with_scikit_learns():
    truth, p = binormal(np.random.default_rng(0), 90, 0.85)
    p = p.round(1).clip(0.05, 0.95)  # with ties
    cases = Cases.of_scans(truth.astype(int), np.c_[1 - p, p], range(90))
    found = class_metrics(cases, ["no", "yes"], "yes")
    slope = LogisticRegression(alpha=1e-12, tol=1e-9).fit(np.log(p / (1 - p))[:, None], truth).coef_
    expected = {
        "npv": sklearn_metrics.precision_score(~truth, cases.called == 0),
        "pr_auc": sklearn_metrics.average_precision_score(truth, p),
        "brier": sklearn_metrics.brier_score_loss(truth, p),
        "calibration_slope": slope.item(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("auc", [0.75, 0.99])
@pytest.mark.parametrize("count", [30, 200])
def test_the_intervals_of_probability_metrics_cover_the_truth(count, auc):
    def estimates(truth, p):
        brier = bounded_mean(np.square(p - truth), np.arange(len(p)))
        return [pr_auc(truth, p, truth.sum()), brier, calibration_slope(truth, p)]

    rng, covered = np.random.default_rng(1), []
    truth, p = binormal(rng, 300_000, auc)
    true = sklearn_metrics.average_precision_score(truth, p), np.square(p - truth).mean(), 1
    for _ in range(120):
        pairs = zip(estimates(*binormal(rng, count, auc)), true, strict=True)
        covered.append([a <= x <= b if a == a else np.nan for (_, (a, b)), x in pairs])
    assert np.nanmean(covered, 0).min() >= 0.92
