"""Labels, accounting and splits."""

import csv
import json
import shutil

import cv2
import numpy as np
import openpyxl
import pytest
from conftest import (
    WITHOUT_TORCH,
    assert_one_error,
    command,
    labelled_scans,
    write_csv,
    write_volume,
)
from dicom_files import write_series

import nas3d
from nas3d import Nas3dError
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.cohort.store import Cohort


def test_splits_share_no_patient(tmp_path):
    rows = labelled_scans(tmp_path / "scans", patients=10, scans=3)
    for name in ("first", "second"):
        nas3d.cohort(tmp_path / "scans", tmp_path / name, write_csv(tmp_path / "l.csv", rows))
    scans = Cohort.load(tmp_path / "first").scans
    assert scans == Cohort.load(tmp_path / "second").scans
    assert len({(scan["patient"], scan["split"]) for scan in scans}) == 10
    assert len({(scan["label"], scan["split"]) for scan in scans}) == 6

    rows = [[*row, "test" if index == 22 else "train"] for index, row in enumerate(rows)]
    sheet = write_csv(tmp_path / "l.csv", rows, ("patient", "path", "label", "split"))
    result = command("cohort", tmp_path / "scans", "--labels", sheet, "--out", tmp_path / "third")
    assert_one_error(result, "patient 007 is in both train and test")
    assert not (tmp_path / "third").exists()


def test_scanner_and_spacing_are_reported_as_shortcuts(tmp_path, caplog):
    for index in range(12):
        label, maker, step = (("healthy", "B", 1), ("covid", "A", 5))[index % 2]
        volume = np.random.default_rng(index).integers(0, 999, (4, 8, 8))
        heights = range(0, 4 * step, step)
        write_series(
            tmp_path / f"scans/{label}/{index}", heights, volume=volume, Manufacturer=maker
        )
    shortcuts = nas3d.cohort(tmp_path / "scans", tmp_path / "cohort")["shortcuts"]
    assert (shortcuts["scanner"], shortcuts["spacing"], shortcuts["slices"]) == (1, 1, 0.5)
    assert "scanner alone predicts the label" in caplog.text
    assert "spacing alone predicts the label" in caplog.text


def test_every_file_and_row_is_used_or_listed_with_its_reason(tmp_path):
    scans = tmp_path / "scans"
    rows = labelled_scans(scans)
    (scans / "broken.nii.gz").write_text("no")
    shutil.copy(scans / rows[0][1], scans / "copy.nii.gz")
    write_volume(scans / "extra/stray.nii", 90)
    write_volume(scans / "unlabelled.nii", 91)
    rows[1][0] = "=1+1"
    rows += [
        ["a", "broken.nii.gz", "covid"],
        ["b", "copy.nii.gz", "healthy"],
        ["c", "gone.nii", "covid"],
        ["d", "unlabelled.nii", "N/A"],
        ["e", "", "covid"],
    ]
    sheet, out = write_csv(scans / "l.csv", rows), tmp_path / "cohort"
    result = command("cohort", sheet, "--out", out, "--json", script=WITHOUT_TORCH)
    summary = json.loads(result.stdout)
    assert summary["scans"] == 12
    reasons = {item["what"].split("/")[-1]: item["reason"] for item in summary["left_out"]}
    expected = {
        "broken.nii.gz": "cannot be read",
        "copy.nii.gz": "a duplicate of",
        "gone.nii": "does not exist",
        "unlabelled.nii": "no label in l.csv row 17",
        "l.csv row 18": "no path",
        "extra": "no row of l.csv names it",
    }
    assert reasons.keys() == expected.keys()
    for name, reason in expected.items():
        assert reason in reasons[name]
        assert name in result.stderr
    accounts = list(csv.DictReader((out / "accounts.csv").read_text().splitlines()))
    assert len(accounts) == 18
    assert [row["patient"] for row in accounts[:3]] == ["000", "'=1+1", "002"]


def test_copies_with_different_labels_are_both_left_out(tmp_path):
    rows = labelled_scans(tmp_path / "scans")
    sheet = write_csv(tmp_path / "scans/l.csv", [*rows, ["x", rows[0][1], "covid"]])
    assert nas3d.cohort(sheet, tmp_path / "cohort")["scans"] == 11


@pytest.mark.parametrize(
    "text",
    [
        "patient,path,label\n007,a/x.nii,covid\n8,y.nii,covid\n",
        "\ufeffPatient ID;File;Class\r\n007;a\\x.nii;covid\r\n;;\r\n\r\n8;y.nii; COVID \r\n",
        "Our study\n\nlabel\tnote\tpath\tpatient\ncovid\tx, y\ta/x.nii\t007\ncovid\t\ty.nii\t8",
        'sep=,\n"patient", "path", "label"\n"007", "./a/x.nii", "covid"\n8,y.nii,covid,,',
        None,
    ],
)
def test_sheets_as_people_save_them(tmp_path, text):
    sheet = tmp_path / ("l.csv" if text else "l.xlsx")
    if text:
        sheet.write_bytes(text.encode())
    else:
        book = openpyxl.Workbook()
        book.active.append(["Notes"])
        rows = [
            ["Title"],
            ["Patient", "Path", "Label"],
            ["007", "a/x.nii", "covid"],
            [8.0, "y.nii", "covid"],
        ]
        page = book.create_sheet()
        for row in rows:
            page.append(row)
        book.save(sheet)
    found = [(e.patient, e.source, e.label) for e in list_scans(tmp_path, sheet).entries]
    assert found == [("007", f"{tmp_path}/a/x.nii", "covid"), ("8", f"{tmp_path}/y.nii", "covid")]


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Title"], ["patient", "path", "label"], ["007", "x", "covid"], [None, "y"]):
        book.active.append(row)
    book.active.append([None, "z", "covid"])
    for cells in ("A1:C1", "A3:A4", "C3:C4", "F3:F9"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "l.xlsx")
    listing = list_scans(tmp_path, tmp_path / "l.xlsx")
    assert [(e.patient, e.label) for e in listing.entries] == [("007", "covid")] * 2
    assert "no patient" in str(listing.left_out)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b,c\n1,2,3", "has no column"),
        (b"patient,path,label,Label\n1,x,y,z", "two columns named label"),
        (b"patient,path,label\n1,x,y,z", "row 2 has more cells"),
        (b"patient,path,label,split\n1,x,y,holdout", "row 2: split 'holdout'"),
    ],
)
def test_an_ambiguous_sheet_names_the_cause(tmp_path, content, message):
    (tmp_path / "l.csv").write_bytes(content)
    with pytest.raises(Nas3dError, match=rf"l\.csv.*{message}"):
        list_scans(tmp_path, tmp_path / "l.csv")


def test_class_folders_in_their_usual_forms(tmp_path):
    write_volume(tmp_path / "covid/p1.nii.gz", 0)
    write_volume(tmp_path / "covid/p2/visit1.mhd", 0)
    write_series(tmp_path / "covid/p3", range(2))
    write_series(tmp_path / "covid/p4/study/series1", range(2))
    write_series(tmp_path / "covid/p4/study/series2", range(2))
    (tmp_path / "normal/p1/scan").mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "normal/p1/scan/0.png"), np.zeros((2, 2), np.uint8))
    (tmp_path / "normal/notes.txt").write_text("")
    listing = list_scans(tmp_path)
    assert [(e.patient, e.source.removeprefix(str(tmp_path))) for e in listing.entries] == [
        ("p1", "/covid/p1.nii.gz"),
        ("p2", "/covid/p2/visit1.mhd"),
        ("p3", "/covid/p3"),
        ("p4", "/covid/p4/study"),
        ("p1", "/normal/p1/scan"),
    ]
    assert [item["what"] for item in listing.left_out] == [str(tmp_path / "normal/notes.txt")]


def test_too_few_patients_are_refused(tmp_path):
    sheet = write_csv(tmp_path / "l.csv", labelled_scans(tmp_path / "scans", patients=6))
    with pytest.raises(Nas3dError, match="'covid' has 3 usable patients; a split needs 5"):
        nas3d.cohort(tmp_path / "scans", tmp_path / "cohort", sheet)
