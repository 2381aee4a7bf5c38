"""Ctrl-C and closed streams."""

import subprocess
import sys

import pytest
from conftest import command, labelled_scans, write_csv


@pytest.mark.parametrize("moment", ["typer", "torch._ops", "nas3d.train.muon"])
def test_ctrl_c_while_libraries_load_is_a_clean_stop(tmp_path, moment):
    code = (
        "import signal, sys, nas3d.__main__ as cli\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"hit = lambda event, args: event == 'import' and args[0] == {moment!r}\n"
        "sys.addaudithook(lambda *call: hit(*call) and signal.raise_signal(signal.SIGINT))\n"
        "cli.main()"
    )
    result = command("search", "stereo", "--out", tmp_path / "run", script=("-c", code))
    assert (result.returncode, result.stderr) == (130, "")
    assert not list(tmp_path.iterdir())


def test_a_closed_standard_error_is_no_failure(tmp_path):
    sheet = write_csv(tmp_path / "l.csv", labelled_scans(tmp_path))
    words = [sys.executable, "-m", "nas3d", "cohort", sheet, "--out", tmp_path / "cohort"]
    result = subprocess.run(["sh", "-c", '"$@" 2>&-', "sh", *words], capture_output=True, text=True)
    assert (result.returncode, result.stdout[:8]) == (0, "12 scans")
