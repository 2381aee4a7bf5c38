"""Budgets, search and bundles. Timers here are fakes: they check logic, never speed."""

import json
import logging
import re
from operator import itemgetter

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import ROOT, assert_one_error, command, contents
from torch import nn

import nas3d
from nas3d import Nas3dError
from nas3d.artifacts.run import read_scores
from nas3d.backends import hardware
from nas3d.backends.onnx_runner import OnnxRunner
from nas3d.backends.registry import local_target
from nas3d.backends.runner import Runner, Target
from nas3d.backends.timing import Timing, measure
from nas3d.extraction import devices
from nas3d.extraction.accuracy import AccuracyModel
from nas3d.extraction.budget import Budget
from nas3d.extraction.evolution import evolve
from nas3d.extraction.exporter import exporter_of
from nas3d.extraction.latency import LatencyModel
from nas3d.extraction.selection import select
from nas3d.extraction.subnets import Exported, Subnets
from nas3d.extraction.workload import KINDS
from nas3d.space import Choice, Space
from nas3d.stereo.exporter import StereoExporter

FAKE = Target("fake", "a stub", "fp16", 1)
SMALL = {"size": "64x128", "max_disparity": 32}


class FakeDevice(devices.Device):
    """Predicts 1 ms per 0.1 GMAC, and takes `actual(predicted)`."""

    latency = staticmethod(lambda work: work["macs"] / 1e8)

    def __init__(self, run, actual):
        self.subnets = Subnets(run.task, run.space, exporter_of(run.task).shape("384x768"))
        self.subnets.export = lambda arch, network: Exported(
            arch, None, b"", self.subnets.cost(arch)
        )
        self.target, self.actual = FAKE, actual

    def time(self, exported):
        ms = self.actual(self.latency(self.subnets.cost(exported.arch)))
        return Timing(ms, ms, 1)


def choose(run, actual, budget_ms):
    error = AccuracyModel(run.space, read_scores(run.folder), run.task.error)
    return select(FakeDevice(run, actual), error, Budget(budget_ms), seed=0)


def test_a_subnet_that_measures_over_budget_is_rejected(shipped, caplog):
    with caplog.at_level(logging.INFO, "nas3d"):
        chosen = choose(shipped, lambda ms: 14.0 if ms > 7 else ms, 10)
    assert re.search(r"predicted [78]\.\d ms, measured 14\.0 ms.*rejected", caplog.text)
    assert 5 < chosen.timing.p95_ms <= 10


@pytest.mark.parametrize("factor", [0.5, 1, 2])
def test_a_wrong_latency_model_is_corrected_by_measurement(shipped, factor):
    assert 0.6 * 20 < choose(shipped, lambda ms: factor * ms, 20).timing.p95_ms <= 20


def test_a_budget_nothing_meets_states_the_minimum(shipped):
    with pytest.raises(Nas3dError, match=r"1 ms cannot be met: the smallest subnet takes 5\.0 ms"):
        choose(shipped, lambda ms: 5.0, 1)


def test_the_command_fails_without_input_and_keeps_earlier_results(bundle):
    before = contents(bundle)
    script = (str(ROOT / "tools/extract.py"),)
    result = command(
        "--latency",
        "1us",
        "--size=64x96",
        "--backend=cpu",
        "--precision=fp32",
        "--out",
        bundle,
        "--overwrite",
        script=script,
    )
    assert_one_error(result, "0.001 ms cannot be met", "--size")
    assert contents(bundle) == before


def test_timing_ignores_the_first_call(monkeypatch):
    monkeypatch.setattr("nas3d.backends.timing._MOST_RUNS", 200)

    class Warming(Runner):
        target, now = FAKE, 0.0
        inputs = {"left": np.zeros(3)}  # noqa: RUF012

        def __call__(self, feeds):
            self.now += 0.02 if self.now else 0.5
            return {}

    runner = Warming()
    timing = measure(runner, {"left": np.ones(3)}, clock=lambda: runner.now)
    assert (timing.median_ms, timing.p95_ms) == (20, 20)
    assert timing.runs > 100


@pytest.mark.skipif(
    "CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA is available"
)
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_is_never_replaced_by_the_cpu(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "gpu", lambda: "Fake GPU")
    message = r"no CUDAExecutionProvider.*onnxruntime-gpu\[cuda,cudnn\]"
    with pytest.raises(Nas3dError, match=message):
        nas3d.extract(tmp_path / "model", latency="100ms", backend="cuda")
    with pytest.raises(Nas3dError, match=message):
        nas3d.load(bundle, backend="cuda")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(Nas3dError, match=r"cannot run on the GPU.*onnxruntime-gpu\[cuda,cudnn\]"):
        nas3d.load(bundle, backend="cuda")


def test_the_latency_model_recovers_a_devices_prices():
    rng = np.random.default_rng(0)
    prices = dict(zip(KINDS[1:], rng.random(len(KINDS)), strict=False))
    works = [dict(zip(KINDS, rng.random(len(KINDS)) * 1e6, strict=True)) for _ in range(31)]
    times = [sum(work[kind] * price for kind, price in prices.items()) for work in works]
    model = LatencyModel(works[1:], [{"median_ms": ms, "p95_ms": 1.2 * ms} for ms in times[1:]])
    assert model(works[0]) == pytest.approx(times[0])
    assert model.timing(works[0]).p95_ms == pytest.approx(1.2 * times[0])


def test_profiles_are_cached_by_setting_and_remade_when_damaged(shipped, tmp_path, monkeypatch):
    monkeypatch.setenv("NAS3D_CACHE", str(tmp_path))
    subnets, times = (
        Subnets(shipped.task, shipped.space, exporter_of(shipped.task).shape()),
        iter((1, 2, 3)),
    )

    def probe(*_):
        ms = next(times)
        return [{"arch": shipped.space.smallest(), "median_ms": ms, "p95_ms": ms}] * 2

    def predicted(threads):
        machine = devices.ThisMachine(subnets, local_target("cpu", threads))
        return round(machine.latency(subnets.cost(shipped.space.smallest())))

    monkeypatch.setattr(devices.ThisMachine, "_probe", probe)
    assert (predicted(1), predicted(1)) == (1, 1)
    next(tmp_path.iterdir()).write_text("{")
    assert (predicted(1), predicted(2)) == (2, 3)


def test_search_finds_the_best_subnet_of_a_known_landscape():
    module, rng = nn.Module(), np.random.default_rng(0)
    module.choices = [Choice(f"c{index}", (0, 1, 2)) for index in range(10)]
    space = Space(module)

    def truth(arch):  # later choices help more, and all cost the same
        return float(np.exp(-sum(0.02 * i * arch[f"c{i}"] for i in range(10))))

    archs = [space.sample(rng) for _ in range(60)]
    model = AccuracyModel(
        space, [{"arch": a, "figures": {"e": truth(a)}} for a in archs], itemgetter("e")
    )
    best = evolve(space, model, lambda arch: sum(arch.values()) <= 6, rng)[0]
    assert list(best.values()) == [0] * 7 + [2] * 3


@pytest.mark.parametrize("text", ["100ms", "100", "0.1s", " 100 MS ", 100, "1e2ms"])
def test_latencies_as_people_type_them(text):
    assert Budget.parse(text, None, None, None) == Budget(100)


def test_other_budgets_and_sizes():
    assert Budget.parse("50ms", "40fps", "1.5G", "300k") == Budget(25, 1.5e9, 3e5)
    for wrong in ("fast", "-5ms", "0", "nan", "1,5s", "10m", ""):
        with pytest.raises(Nas3dError, match="latency must be a positive amount"):
            Budget.parse(wrong, None, None, None)
    for wrong in ("384", "384x0", "99999x99999", "axb"):
        with pytest.raises(Nas3dError, match="HEIGHTxWIDTH"):
            StereoExporter(None).shape(wrong)


def test_a_latency_budget_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "PROBES", 3)
    monkeypatch.setattr(
        StereoExporter, "shape", lambda *_: {"size": [64, 128], "max_disparity": 32}
    )
    manifest = nas3d.extract(
        tmp_path, latency="60s", macs="60M", backend="cpu", precision="fp32", **SMALL
    )
    assert 30e6 < manifest["macs"] <= 60e6
    stored = json.loads((tmp_path / "manifest.json").read_text())
    assert stored["format_version"] == 3
    assert set(stored["checksums"]) == {
        "model.onnx",
        "weights.safetensors",
        "arch.json",
        "check.npz",
    }
    assert stored["latency"].items() >= {
        ("budget_ms", 60_000),
        ("measured", True),
        ("backend", "onnxruntime-cpu"),
        ("precision", "fp32"),
        ("threads", 1),
    }
    assert stored["latency"]["size"] == [64, 128]


def test_a_bundle_reproduces_its_check_outputs_and_names_no_path(bundle):
    with np.load(bundle / "check.npz") as check:
        runner = OnnxRunner((bundle / "model.onnx").read_bytes(), local_target("cpu"))
        disparity = runner({"left": check["left"], "right": check["right"]})["disparity"]
        assert np.median(abs(disparity - check["disparity"])) < 1e-3
    for data in contents(bundle).values():
        assert bytes(ROOT) not in data
        assert bytes(bundle) not in data
        assert b"site-packages" not in data


def test_an_arch_file_is_extracted_at_another_size(bundle, tmp_path):
    manifest = nas3d.extract(tmp_path / "a", arch=bundle / "arch.json", **SMALL)
    assert manifest["preprocessing"] == {"size": [64, 128], "max_disparity": 32}
    assert (tmp_path / "a/arch.json").read_text() == (bundle / "arch.json").read_text()
    with pytest.raises(Nas3dError, match="params cannot be met: this architecture"):
        nas3d.extract(tmp_path / "b", arch=bundle / "arch.json", params="10k", **SMALL)

    stored = json.loads((bundle / "arch.json").read_text())
    for change, message in (
        ({"arch": stored["arch"] | {"features.kernel": 9}}, r"x\.json: 'features\.kernel' is 9"),
        ({"space": {"name": "other", "fingerprint": "0"}}, "belongs to another space"),
        ({"format_version": 99}, "upgrade nas3d"),
    ):
        (tmp_path / "x.json").write_text(json.dumps(stored | change))
        with pytest.raises(Nas3dError, match=message):
            nas3d.extract(tmp_path / "b", arch=tmp_path / "x.json")


@pytest.mark.parametrize("fault", [1.0, np.nan])
def test_a_graph_that_differs_from_pytorch_is_not_written(tmp_path, monkeypatch, fault):
    call = OnnxRunner.__call__
    monkeypatch.setattr(
        OnnxRunner, "__call__", lambda *given: {n: x + fault for n, x in call(*given).items()}
    )
    with pytest.raises(Nas3dError, match="FP32 graph on onnxruntime-cpu is refused"):
        nas3d.extract(tmp_path / "model", arch="smallest", **SMALL)
    assert not list(tmp_path.iterdir())


def test_a_bundle_is_replaced_only_on_request(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first = nas3d.extract(tmp_path, arch="smallest", **SMALL)
    with pytest.raises(Nas3dError, match="--overwrite"):
        nas3d.extract(tmp_path, arch="largest", **SMALL)
    assert nas3d.load(tmp_path).manifest["params"] == first["params"]
    nas3d.extract(tmp_path, arch="largest", overwrite=True, **SMALL)
    assert nas3d.load(tmp_path).manifest["params"] > first["params"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["supernet.safetensors", "samples.safetensors", "scores.json"])
def test_a_damaged_run_is_refused(tiny_run, tmp_path, name):
    for file in tiny_run.glob("*.*"):
        data = bytearray(file.read_bytes())
        if file.name == name:
            data[-40] ^= 1
        (tmp_path / file.name).write_bytes(data)
    with pytest.raises(Nas3dError, match=f"{name} is damaged"):
        nas3d.extract(tmp_path / "model", run=tmp_path, arch="smallest")


def test_extraction_leaves_the_callers_random_state_alone(tmp_path):
    state = torch.get_rng_state()
    nas3d.extract(tmp_path, arch="smallest", **SMALL)
    assert torch.equal(state, torch.get_rng_state())
