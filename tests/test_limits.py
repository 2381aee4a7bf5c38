"""Input past each stated limit is refused by name, in a process with little memory."""

import struct
import zipfile
import zlib

import numpy as np
import openpyxl
import pytest
from conftest import ROOT, assert_one_error, command, write_volume

CAPPED = (
    "-c",
    "import resource as r; r.setrlimit(r.RLIMIT_DATA, (2 << 30, 2 << 30)); "
    "import nas3d.__main__ as cli; cli.main()",
)
STEREO, CT = ROOT / "tests/stored/1/bundle", ROOT / "tests/stored/1/run/bundle"


def image(folder):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4, "big")
        )

    header = b"IHDR" + struct.pack(">2I5B", 30000, 30000, 8, 2, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(bytes(1 << 20)), b"IEND"))
    (path := folder / "wide.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    return ("predict", STEREO, path, path), path, "67,108,864 pixels"


def volume(folder):
    path = write_volume(folder / "deep.nii", 0)
    content = path.read_bytes()
    path.write_bytes(content[:42] + struct.pack("<3h", 2048, 2048, 2048) + content[48:])
    return ("cam", CT, path), path, "1,073,741,824"


def packed_volume(folder):
    header = {"descr": "|u1", "fortran_order": False, "shape": (1, 2048, 2048, 2048)}
    with (
        zipfile.ZipFile(path := folder / "set.npz", "w") as archive,
        archive.open("test_images.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
    return ("cam", CT, f"{path}#test/0"), path, "1,073,741,824"


def packed_labels(folder):
    np.savez_compressed(path := folder / "set.npz", train_labels=np.zeros(5 << 20, np.uint8))
    return ("cohort", path), path, "4,194,304 bytes"


def packed_sheet(folder):
    with zipfile.ZipFile(path := folder / "labels.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * (65 << 20))
    return ("cohort", path), path, "64 MB"


def stray_cell(folder):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["ZZ900000"] = "patient", "x"
    book.save(path := folder / "labels.xlsx")
    return ("cohort", path), path, "column ZZ and row 900000"


def nested_config(folder):
    (path := folder / "deep.yaml").write_text("steps: " + "[" * 20_000 + "]" * 20_000)
    return ("choices", path), path, "16"


def nested_calibration(folder):
    (path := folder / "deep.yaml").write_text("M1: " + "[" * 20_000 + "]" * 20_000)
    return ("predict", STEREO, "left.png", "right.png", "--calib", path), path, "16"


@pytest.mark.parametrize(
    "case",
    [
        *(image, volume, packed_volume, packed_labels, packed_sheet, stray_cell),
        *(nested_config, nested_calibration),
    ],
)
def test_input_past_a_limit_is_refused_within_two_gigabytes(tmp_path, monkeypatch, case):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread reserves memory
    words, *named = case(tmp_path)
    assert_one_error(command(*words, "--out", tmp_path / "out", script=CAPPED), *named)
    assert not (tmp_path / "out").exists()
