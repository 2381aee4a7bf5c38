"""Who is one patient, what is a scan, and what a label means."""

import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from conftest import ROOT, TINY_CT, command, contents, labelled_scans, write_csv, write_volume
from dicom_files import write_series

import nas3d
from nas3d import Nas3dError
from nas3d.ct.cohort.labels import positive_class
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.cohort.store import Cohort
from nas3d.ct.data import cohort_of_fold
from nas3d.ct.preprocessing import Preprocessing, Survey
from nas3d.ct.scans.files import read_scan
from nas3d.ct.scans.nifti import write_nifti

CLASSES = ("healthy", "covid")
QUICK = TINY_CT | {"steps": 2, "candidates": 1, "strategy": "random"}


def study(folder, seed, slices=4, name="", **tags):
    volume = np.random.default_rng(seed).integers(0, 999, (slices, 8, 8))
    return write_series(folder, np.linspace(0, 12, slices), name, volume, **tags)


@pytest.mark.parametrize(
    ("mask", "place"), [("GTV.nii.gz", "image.nii.gz"), ("outlines/liver.nii.gz", "ct.nii.gz")]
)
def test_masks_beside_scans_are_listed_as_masks(tmp_path, mask, place):
    for index in range(10):
        patient = tmp_path / f"scans/{CLASSES[index % 2]}/{index}"
        scan = read_scan(write_volume(patient / place, index, True))
        (patient / mask).parent.mkdir(exist_ok=True)
        for level, name in enumerate((mask, "organ.nii", "vessel.nii")):
            write_nifti(patient / name, (scan.voxels > -400 - 99 * level).astype("u1"), scan)
    result = nas3d.cohort(tmp_path / "scans", tmp_path / "cohort")
    assert (result["scans"], result["preprocessing"]["kind"]) == (10, "HU")
    assert [item["reason"][:6] for item in result["left_out"]] == ["a mask"] * 30
    assert read_scan(patient).content_hash == scan.content_hash


@pytest.mark.parametrize(
    ("tags", "patients"),
    [
        (lambda n: {"PatientID": f"MRN{n}"}, 10),
        (lambda n: {"PatientID": "", "StudyInstanceUID": f"1.2.{n}"}, 10),
        (lambda n: {"PatientName": f"Roe^{n}", "PatientBirthDate": "19500101"}, 10),
        (lambda n: {"PatientID": "SITE-A", "StudyInstanceUID": "1.2.3"}, 20),
    ],
)
def test_headers_tell_who_is_one_patient_unless_they_are_placeholders(tmp_path, tags, patients):
    for index in range(20):
        person = index % 10
        study(tmp_path / f"scans/{CLASSES[person % 2]}/ACC{index}", index, **tags(person))
    assert nas3d.cohort(tmp_path / "scans", tmp_path / "cohort")["patients"] == patients
    scans = Cohort.load(tmp_path / "cohort").scans
    assert len({(scan["patient"], scan["split"]) for scan in scans}) == patients


def test_a_cohort_and_its_model_keep_to_one_kind_of_series(tmp_path):
    for index in range(12):
        folder = tmp_path / f"scans/{CLASSES[index % 2]}/{index}"
        lengths = {"Arterial 1mm": 4 + 3 * (index < 4), "PORTAL venous": 5 * (index < 11)}
        for number, (name, slices) in enumerate(lengths.items()):
            tags = {"SeriesDescription": name, "SeriesInstanceUID": f"1.{number}"}
            study(folder, [index, number], slices, name[0], **tags)
    usual = nas3d.cohort(tmp_path / "scans", tmp_path / "usual")
    assert (usual["series"], usual["scans"], usual["shortcuts"]["series"]) == (
        ["arterial"],
        12,
        0.5,
    )
    result = nas3d.search("ct", tmp_path / "run", data=tmp_path / "scans", series="portal", **QUICK)
    assert result["cohort"]["scans"] == 11
    assert "only 'arterial'" in result["cohort"]["left_out"][0]["reason"]
    found = nas3d.load(tmp_path / "run/bundle")(tmp_path / "scans/healthy/0")
    assert len(found.scan.voxels) == 5


@pytest.mark.parametrize(
    ("name", "tag", "options"),
    [
        ("kernel", "ConvolutionKernel", ("B30f", "B70f")),
        ("kvp", "KVP", (100, 120)),
        ("contrast", "ContrastBolusAgent", ("", "Iohexol")),
        ("institution", "InstitutionName", ("North", "South")),
    ],
)
def test_a_setting_that_equals_the_label_is_a_shortcut(tmp_path, name, tag, options):
    for index in range(10):
        study(tmp_path / f"scans/{index % 2}/{index}", index, **{tag: options[index % 2]})
    shortcuts = nas3d.cohort(tmp_path / "scans", tmp_path / "cohort")["shortcuts"]
    assert (shortcuts[name], shortcuts["scanner"]) == (1, 0.5)


@pytest.mark.parametrize(
    ("classes", "positive"),
    [
        ("COVID/NonCOVID", None),
        ("survived/died", None),
        ("low/high", None),
        ("nein/ja", None),
        ("Normal subjects/COVID-19 subjects", None),
        ("2/10", None),
        ("0/1", "1"),
        ("+/-", "+"),
        ("Normal/covid", "covid"),
        ("yes/no", "yes"),
    ],
)
def test_the_positive_class_is_never_guessed(classes, positive):
    assert positive_class(classes.split("/")) == positive


def test_until_a_class_is_named_positive_each_has_its_own_recall(tmp_path):
    rows = [
        [*row[:2], ("survived", "died")[n % 2]] for n, row in enumerate(labelled_scans(tmp_path))
    ]
    keys = QUICK | {"data": write_csv(tmp_path / "l.csv", rows)}
    test = nas3d.search("ct", tmp_path / "open", **keys)["test"]
    assert (test["positive"], test["sensitivity"], test["specificity"]) == (None, None, None)
    assert set(test["recall"]) == {"survived", "died"}
    named = nas3d.search("ct", tmp_path / "named", **keys, positive="Died")["test"]
    assert (named["positive"], named["sensitivity"]) == ("died", named["recall"]["died"])
    others = [
        [*row[:2], rows[n][2]] for n, row in enumerate(labelled_scans(tmp_path / "new", 4, seed=1))
    ]
    sheet = write_csv(tmp_path / "new/l.csv", others)
    assert "recall of died" in command("evaluate", tmp_path / "open/bundle", "--data", sheet).stdout
    scored = nas3d.evaluate(tmp_path / "open/bundle", sheet, positive="died")
    assert scored["specificity"] == scored["recall"]["survived"]
    with pytest.raises(Nas3dError, match="must name one of two classes"):
        nas3d.cohort(keys["data"], tmp_path / "cohort", positive="dead")


@pytest.mark.parametrize(
    ("given", "read"),
    [
        (["a", "Unknown", "not done", "-", "n.a.", "b"], ["a", "b"]),
        (["+", "-", "?"], ["+", "-"]),
        (["nodule; effusion", "Effusion;nodule", "nodule"], [*["nodule; effusion"] * 2, "nodule"]),
    ],
)
def test_labels_as_people_type_them(tmp_path, given, read):
    sheet = write_csv(tmp_path / "l.csv", [[str(n), f"{n}.nii", x] for n, x in enumerate(given)])
    assert [entry.label for entry in list_scans(sheet).entries] == read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("label", ["bénin", "bösartig groß", "µ \u2013 2°"])
def test_a_sheet_reads_alike_in_each_of_excels_encodings(tmp_path, encoding, label):
    (tmp_path / "l.csv").write_bytes(f"patient;path;label\r\nZoë;x;{label}\r\n".encode(encoding))
    (entry,) = list_scans(tmp_path / "l.csv").entries
    assert (entry.patient, entry.label) == ("Zoë", label)


def test_covid_ctsets_split_files_are_obeyed(tmp_path):
    for split, patient in (("train", "patient1"), ("test", "patient2")):
        study(tmp_path / f"covid/{patient}/SR_2", 0)
        content = {"covid": {patient: {"SR_2": ["IM1.tif"]}}}
        (tmp_path / f"{split}_balance.json").write_text(json.dumps(content))
    assert [entry.split for entry in list_scans(tmp_path).entries] == ["train", "test"]


def test_each_fold_is_preprocessed_without_its_own_test_scans(tmp_path):
    sheet = write_csv(tmp_path / "l.csv", labelled_scans(tmp_path, 10))
    bone = sitk.ReadImage(tmp_path / "P001-0.nii.gz")
    sitk.WriteImage(sitk.Maximum(bone, 8 * bone), tmp_path / "P001-0.nii.gz")
    nas3d.search("ct", tmp_path / "run", data=sheet, **QUICK | {"k_fold": True, "steps": 1})
    windows = set()
    for fold in range(5):
        made = Cohort.load(cohort_of_fold(tmp_path / "run/cohort", fold))
        kept = [Survey.of(read_scan(s["source"])) for s in made.scans if s["fold"] != fold]
        assert made.preprocessing.window == Preprocessing.fit(kept).window
        windows.add(tuple(made.preprocessing.window))
    assert len(windows) > 1


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("finished")
    nas3d.search("ct", home / "run", data=write_csv(home / "l.csv", labelled_scans(home)), **QUICK)
    return home


def test_a_scan_corrected_under_its_old_name_is_other_data(finished, tmp_path):
    home = shutil.copytree(finished, tmp_path / "moved")
    assert nas3d.search("ct", home / "run", data=home / "l.csv", **QUICK)["test"]
    write_volume(home / "P003-0.nii.gz", 99)
    with pytest.raises(Nas3dError, match="other data"):
        nas3d.search("ct", home / "run", data=home / "l.csv", **QUICK)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("name", ["cohort/volumes.f16", "test_predictions.csv"])
def test_a_damaged_file_of_a_run_is_named(finished, tmp_path, name, old):
    run = shutil.copytree(
        ROOT / "tests/stored/1/run" if old else finished / "run", tmp_path / "run"
    )
    content = (run / name).read_bytes()
    kept = content[: len(content) * 2 // 3]
    (run / name).write_bytes(kept.ljust(len(content), b"\0") if "volumes" in name else kept)
    with pytest.raises(Nas3dError, match=f"{name} is damaged"):
        nas3d.report(run, tmp_path / "page.html")


def test_no_command_replaces_its_input(finished, tmp_path):
    home = shutil.copytree(finished, tmp_path / "home")
    model, scan = nas3d.load(home / "run/bundle"), home / "P000-0.nii.gz"
    (home / "link.csv").symlink_to(scan)
    shutil.copy(scan, home / "cam.nii.gz")
    shutil.copy(home / "l.csv", home / "accounts.csv")
    dicom, before = study(home / "dicom", 0), contents(home)
    attempts = [
        lambda: model.predict_files([scan], scan, True),
        lambda: model.predict_files([scan], home / "link.csv", True),
        lambda: model.predict_files([dicom], dicom / "99", True),
        lambda: model.predict_files([scan], home / "run/bundle/model.onnx", True),
        lambda: nas3d.cam(home / "run/bundle", home / "cam.nii.gz", home, overwrite=True),
        lambda: nas3d.cohort(home / "accounts.csv", home, overwrite=True),
        lambda: nas3d.report(home / "run", home / "run/result.json", overwrite=True),
        lambda: nas3d.extract(home / "run/bundle", run=home / "run", latency="9s", overwrite=True),
    ]
    for attempt in attempts:
        with pytest.raises(Nas3dError, match="another --out"):
            attempt()
    assert contents(home) == before
