"""Kills, full disks and rivals, for the one way in which results reach a folder."""

import contextlib
import itertools
import json
import os
import resource
import shutil
import sys

import pytest
from conftest import assert_one_error, command, contents, plain_folder
from hypothesis import given
from hypothesis import strategies as st

from nas3d import Nas3dError
from nas3d.artifacts import bundle as bundles
from nas3d.artifacts.files import new_results
from nas3d.extraction.budget import Budget


def write(folder, content):
    manifest = {"task": "stereo"} | {name: {} for name in bundles._SECTIONS}
    files = dict.fromkeys((bundles.MODEL, bundles.WEIGHTS, bundles.CHECK), content)
    bundles.write_bundle(folder, manifest, {}, files, overwrite=True)


def killed_at(change, work):
    """Run `work` in a process that dies at that change to the disk. Says whether it did."""
    if not (child := os.fork()):
        count = itertools.count()
        sys.addaudithook(
            lambda event, _: (
                event.startswith(("os.", "open")) and next(count) == change and os._exit(9)
            )
        )
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("earlier", [None, b"old"])
def test_a_kill_at_any_moment_leaves_the_old_bundle_or_the_new_and_no_litter(tmp_path, earlier):
    folder, outcomes = tmp_path / "model", set()
    for change in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        if earlier:
            write(folder, earlier)
        if not killed_at(change, lambda: write(folder, b"new")):
            break
        found = folder.exists() and (bundles.Bundle.open(folder).folder / "model.onnx").read_bytes()
        outcomes.add(found or None)
        write(folder, b"next")
        assert not [path for path in tmp_path.rglob(".*") if path.suffix != ".lock"]
    assert outcomes == {earlier, b"new"}


def test_opening_a_bundle_moves_nothing_through_a_link(tmp_path):
    write(tmp_path / "model", b"graph")
    mine = contents(plain_folder(tmp_path / "mine", 1))
    (tmp_path / "model/.x.whole").symlink_to(tmp_path / "mine")
    bundles.Bundle.open(tmp_path / "model")
    assert contents(tmp_path / "mine") == mine


def test_a_second_writer_is_refused(tmp_path):
    with new_results(tmp_path / "out", ["a"], True) as draft:
        (draft / "a").write_text("first")
        with pytest.raises(Nas3dError, match="in use"), new_results(tmp_path / "out", ["a"], True):
            pass
    assert contents(tmp_path) == {tmp_path / "out/a": b"first"}


def test_a_full_disk_is_named_and_earlier_results_stay(bundle, tmp_path):
    pairs, out = plain_folder(tmp_path / "pairs", 1), tmp_path / "out"
    words = ("predict", bundle, pairs / "left/0.png", pairs / "right/0.png", "--out", out)
    assert command(*words).returncode == 0
    before = contents(out)
    limit = f"import resource as r; r.setrlimit({resource.RLIMIT_FSIZE}, (9000, 9000))"
    script = ("-B", "-c", f"{limit}; import nas3d.__main__ as cli; cli.main()")
    result = command(*words, "--overwrite", script=script)
    assert_one_error(result, out / "disparity.pfm", "too large")
    assert contents(out) == before


@given(st.text("0123456789.,-+e mskgµfpinaf", max_size=12) | st.floats() | st.text())
def test_any_budget_is_positive_or_refused(text):
    for place in range(4):
        with contextlib.suppress(Nas3dError):
            budget = Budget.parse(*(text if index == place else None for index in range(4)))
            assert budget != Budget() and min(budget.latency_ms, budget.macs, budget.params) > 0


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)


@given(data=st.data())
def test_a_changed_manifest_is_refused_by_name(tmp_path_factory, data):
    write(folder := tmp_path_factory.mktemp("bundle"), b"graph")
    path = folder / "manifest.json"
    text, original = path.read_bytes(), json.loads(path.read_bytes())
    cut = data.draw(st.integers(0, len(text) - 3))
    edited = original | {data.draw(st.sampled_from(sorted(original))): data.draw(VALUES)}
    for content in (text[:cut], json.dumps(edited).encode(), b"[" * 100_000):
        path.write_bytes(content)
        try:
            assert bundles.Bundle.open(folder).manifest.items() <= original.items()
        except Nas3dError as error:
            assert str(path) in str(error)
