"""EASNet and FADNet++, their recipes, pretrained encoders, teachers and nni."""

import json
import logging

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from conftest import (
    SMALL_VARIANTS,
    TINY,
    assert_same_run,
    curve,
    interrupt_after,
    invoke,
    plain_folder,
)

import nas3d
from nas3d import Nas3dError
from nas3d.artifacts.config import find_config, read_config
from nas3d.artifacts.tensors import load_tensors
from nas3d.backends.parity import require_parity
from nas3d.backends.registry import local_target, open_runner
from nas3d.extraction.exporter import exporter_of
from nas3d.extraction.onnx_graph import export_onnx
from nas3d.extraction.tuners import searcher_named
from nas3d.search_spaces import load_space
from nas3d.search_spaces.easnet import Bottleneck, DeformableConv
from nas3d.search_spaces.fadnetpp import ResBlock
from nas3d.search_spaces.stereo_ops import Estimate, warp
from nas3d.space import Choice, Space
from nas3d.stereo.data import check_batch
from nas3d.stereo.loss import stereo_loss
from nas3d.train.config import fresh_space, load_config
from nas3d.train.elastic import Shrinking
from nas3d.train.finished import TrainedRun
from nas3d.train.schedule import moment

BRIEF = TINY | {"steps": 5, "shards": 1, "scored_subnets": 2, "crop": "96x128"}


@pytest.mark.parametrize(
    ("name", "variant", "millions"),
    [
        ("easnet", "", 5.08),
        ("fadnetpp", "T", 1.65),
        ("fadnetpp", "s", 7.82),
        ("fadnetpp", "", 124.4),
    ],
)
def test_parameter_counts_are_the_references(name, variant, millions):
    with torch.device("meta"):
        space = load_space(name, {"variant": variant} if variant else {})
    count = sum(weight.numel() for weight in space.bind(space.largest()).parameters())
    assert count == pytest.approx(1e6 * millions, rel=0.05)


@pytest.mark.parametrize("name", ["easnet", "fadnetpp"])
def test_the_smallest_and_largest_export_with_standard_operators_and_match(name):
    options = {"largest": "s"} if name == "fadnetpp" else {}
    config, task = load_config(name, {"space_options": options})
    space, shape = fresh_space(config, task), exporter_of(task).shape("70x130", 48)
    for module in space.supernet.modules():
        if isinstance(module, DeformableConv):
            torch.nn.init.normal_(module.offsets.weight, std=0.05)
    inputs = exporter_of(task).check_inputs(shape)
    for arch in (space.smallest(), space.largest()):
        graph = exporter_of(task).graph(
            task.subnet(space, arch, [check_batch((128, 192), 48)]), shape
        )
        with torch.no_grad():
            expected = dict(
                zip(
                    exporter_of(task).outputs, map(np.asarray, graph(*inputs.values())), strict=True
                )
            )
        model = export_onnx(graph, inputs, exporter_of(task).outputs)
        assert {node.domain for node in onnx.load_from_string(model).graph.node} == {""}
        for backend in ("cpu", "torch-cpu"):
            found = open_runner(model, local_target(backend))(
                {n: x.numpy() for n, x in inputs.items()}
            )
            assert require_parity(
                found, expected, exporter_of(task).tolerances(expected, "fp32"), name
            )
    with pytest.raises(Nas3dError, match="lower --max-disparity"):
        exporter_of(task).graph(space.bind(arch), exporter_of(task).shape(None, 400))


def test_the_deformable_convolution_is_torchvisions():
    ops = pytest.importorskip("torchvision.ops")
    torch.manual_seed(0)
    conv, x = Space(DeformableConv(4)).bind({}), torch.randn(2, 4, 6, 7)
    torch.nn.init.normal_(conv.offsets.weight, std=0.3)
    moves = conv.offsets(x).view(2, 2, 3, 9, 6, 7)
    offsets, mask = moves[:, :, :2].transpose(2, 3).flatten(1, 3), moves[:, :, 2].flatten(1, 2)
    options = {"padding": 2, "dilation": 2, "mask": 2 * mask.sigmoid()}
    expected = ops.deform_conv2d(x, offsets, conv.mix.weight.view(4, 4, 3, 3), **options)
    torch.testing.assert_close(conv(x), expected, atol=1e-4, rtol=0)


def test_a_block_that_was_silent_in_calibration_does_not_explode():
    torch.manual_seed(0)
    network = Space(ResBlock(8, 16, 2)).extract({}, [torch.zeros(2, 8, 8, 8)], lambda n, x: n(x))
    assert network(torch.rand(1, 8, 8, 8)).max() < 300  # each norm magnifies by 10 at most


def test_warping_undoes_a_disparity():
    right = torch.rand(1, 3, 4, 12)
    warped = warp(right, torch.full((1, 1, 4, 12), 3.0))
    torch.testing.assert_close(warped[..., 3:], right[..., :-3])


def test_kernels_are_transformed_centres_and_sorting_keeps_the_function():
    space, x = Space(Bottleneck("b", 8, 8, 1, excite=True)), torch.randn(2, 8, 6, 6)
    depthwise, small = space.supernet.depthwise, space.largest() | {"b.kernel": 3}
    assert torch.equal(space.bind(small).depthwise.weight, depthwise.weight[..., 2:5, 2:5])
    for weight in space.supernet.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    assert not torch.equal(space.bind(small).depthwise.weight, depthwise.weight[..., 2:5, 2:5])
    before = space.bind(small)(x)
    space.supernet.sort_channels()
    torch.testing.assert_close(space.bind(small)(x), before, atol=1e-4, rtol=0)
    assert (space.supernet.project[0].weight.abs().sum((0, 2, 3)).diff() <= 0).all()


def test_shrinking_frees_the_choices_in_the_papers_order_at_its_rates():
    config, task = load_config("easnet", {})
    strategy = Shrinking(fresh_space(config, task), task, config)
    expected = {32: 1, 66: 1, 100: 2, 130: 4, 160: 6}
    for number, (epoch, count) in enumerate(expected.items()):
        now = moment(100 * epoch, 17200, config.phases, config.decay)
        draws = [strategy.archs(np.random.default_rng(seed), now)[1] for seed in range(9)]
        assert {len(archs) for archs in draws} == {count}
        changed = {
            name.split(".")[-1]
            for archs in draws
            for name, option in archs[0].items()
            if option != strategy.arch[name]
        }
        assert changed == set(["kernel", "depth", "expand", "scales"][:number])
    rates = [moment(100 * e, 17200, config.phases, "cosine").rate for e in (0, 32, 65, 66)]
    assert rates == pytest.approx([1, 0.5, 0.25, 0.5], abs=0.01)


def test_the_short_recipe_trains_both_ends_and_keeps_its_options_beside_the_users():
    config, task = load_config("easnet", {"minutes": 1, "space_options": {"reach": 192}})
    assert config.space_options == {"widths": "light", "reach": "192", "correlation": "cosine"}
    strategy = Shrinking(fresh_space(config, task), task, config)
    now = moment(99, 100, config.phases, config.decay)
    draws = [strategy.archs(np.random.default_rng(seed), now)[1][0] for seed in range(60)]
    assert min(draws.count(strategy.smallest), draws.count(strategy.arch)) > 12
    assert len(set(map(str, draws))) > 12


def test_fadnets_rate_halves_every_ten_epochs_and_starts_again_each_round():
    phases = load_config("fadnetpp", {})[0].phases
    moments = [moment(100 * epoch, 9000, phases, "halving") for epoch in (5, 15, 25, 65, 85)]
    assert [now.rate for now in moments] == [1, 0.5, 1, 1, 0.25]
    assert [now.phase.loss_weights[0] for now in moments] == [0.32, 0.32, 0.6, 1, 1]


def test_each_stage_counts_by_its_weight_against_pooled_truth():
    truth = torch.full((1, 1, 7, 7), 10.0)
    truth[..., :3] = torch.nan
    stages = torch.full((1, 1, 4, 4), 13.0), torch.full((1, 1, 7, 7), 15.0)
    estimate = Estimate(truth.nan_to_num() + 1.5, torch.ones_like(truth), stages=stages)
    loss = stereo_loss(estimate, truth, weights=(0.5, 0.25), robust=False)
    assert float(loss) == pytest.approx(0.5 * 1 + 0.25 * 2.5 + 0.5 * 4.5, abs=1e-4)


def test_easnet_passes_through_every_phase_and_resumes_exactly(tmp_path, monkeypatch):
    keys = BRIEF | {"space_options": SMALL_VARIANTS["easnet"], "crop": "72x96"}
    nas3d.search("easnet", tmp_path / "whole", **keys)
    assert list(curve(tmp_path / "whole", "train/phase").values()) == [1, 2, 3, 4, 5]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 3)
        nas3d.search("easnet", tmp_path / "parts", **keys)
    nas3d.search("easnet", tmp_path / "parts", **keys)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize(("name", "steps"), [("easnet", 12), ("fadnetpp", 20)])
def test_the_short_recipe_lowers_the_error(tmp_path, name, steps):
    short = read_config(find_config(name))["short"]
    assert load_config(name, {"minutes": 1})[0].optimizer == short["optimizer"] == "muon"
    assert load_config(name, {"steps": 1})[0].optimizer != "muon"
    keys = short | TINY | {"data": plain_folder(tmp_path / "pairs", 4), "scored_subnets": 2}
    keys |= {"real_share": 1, "geometry": "kept", "validation_scenes": 0, "batch_size": 2}
    keys["space_options"] = short["space_options"] | ({"largest": "t"} if name != "easnet" else {})
    result = nas3d.search(name, tmp_path / "run", **keys | {"steps": steps})
    run = TrainedRun.open(tmp_path / "run")
    fresh = fresh_space(run.config, run.task)
    before = run.task.validate(run.task.subnet(fresh, fresh.largest()))
    assert result["largest"]["epe"] < 0.6 * before["epe"]
    assert "no better than a constant" in result["unlearnt"][0]  # as one wall is all there is
    manifest = nas3d.extract(tmp_path / "model", run=run.folder, arch="smallest", size="64x128")
    assert manifest["preprocessing"]["max_disparity"] == 96


def test_one_fadnet_trains_alone_on_a_lightened_step_and_extracts(tmp_path, caplog):
    keys = {key: BRIEF[key] for key in BRIEF if key not in ("crop", "batch_size", "shards")}
    with caplog.at_level(logging.INFO, "nas3d"):
        nas3d.search("fadnetpp", tmp_path / "run", space_options=SMALL_VARIANTS["fadnetpp"], **keys)
    assert "lightened" in caplog.text
    assert set(curve(tmp_path / "run", "train/phase").values()) == {1, 2, 3, 4}
    manifest = nas3d.extract(
        tmp_path / "model", run=tmp_path / "run", arch="largest", size="64x128"
    )
    assert manifest["params"] == pytest.approx(1.65e6, rel=0.05)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"phases": [{"unlock": "colour"}]}, "no choice of easnet has 'colour'"),
        ({"phases": [{"unlock": "kernel"}]}, "unlock every choice"),
        ({"phases": [{"epoch": 3}]}, "did you mean 'epochs'"),
        ({"steps": None, "epochs": 1}, "give data=PATH"),
        ({"space_options": {"variant": "t"}}, "variant"),
        ({"space_options": {"reach": 100}}, "reach must be one of 96, 192"),
    ],
)
def test_a_wrong_recipe_is_refused_before_anything_is_written(tmp_path, keys, message):
    with pytest.raises(Nas3dError, match=message):
        nas3d.search("easnet", tmp_path / "run", **BRIEF | keys)
    assert not list(tmp_path.iterdir())


def test_a_pretrained_encoder_gives_features_and_its_run_teaches(tiny_run, tmp_path):
    encoder = pytest.importorskip("timm").create_model("mobilenetv2_035")
    safetensors.torch.save_file(encoder.state_dict(), file := tmp_path / "encoder.safetensors")
    options = {"encoder": "mobilenetv2_035", "weights": str(file)}
    nas3d.search("stereo", tmp_path / "run", **TINY | {"learning_rate": 0}, space_options=options)
    file.unlink()
    stored = load_tensors(tmp_path / "run/supernet.safetensors")
    assert torch.equal(
        stored["features.pretrained.encoder.conv_stem.weight"], encoder.conv_stem.weight
    )
    assert nas3d.extract(tmp_path / "model", run=tmp_path / "run", arch="smallest", size="64x128")

    nas3d.search("stereo", tmp_path / "pupil", **TINY, teacher=tmp_path / "run")
    assert curve(tmp_path / "pupil", "train/loss") != curve(tiny_run, "train/loss")
    for wrong, message in (
        ({"encoder": "nonet"}, "no encoder named"),
        (options, "safetensors file"),
    ):
        with pytest.raises(Nas3dError, match=message):
            nas3d.search("stereo", tmp_path / "other", **TINY, space_options=wrong)


@pytest.mark.parametrize("name", ["random", "nni-tpe", "nni-evolution", "nni-random"])
def test_other_searchers_find_a_good_subnet_that_fits(name):
    if name != "random":
        pytest.importorskip("nni")
    module = torch.nn.Module()
    module.choices = [Choice(f"c{index}", (0, 1, 2)) for index in range(4)]

    def error(arch):
        return 20 - sum(index * arch[f"c{index}"] for index in range(4))

    rng = np.random.default_rng(0)
    found = searcher_named(name)(Space(module), error, lambda a: sum(a.values()) <= 4, rng, [], 600)
    assert error(found[0]) <= 12
    assert all(sum(arch.values()) <= 4 for arch in found)


def test_nni_drives_an_extraction_and_takes_any_space(tmp_path):
    pytest.importorskip("nni")
    manifest = nas3d.extract(tmp_path / "model", macs="80M", size="64x128", searcher="nni-tpe")
    assert 20e6 < manifest["macs"] <= 80e6
    assert invoke("choices", "easnet", "--out", tmp_path / "space.json").exit_code == 0
    exported = json.loads((tmp_path / "space.json").read_text())
    assert exported["stage1.block1.kernel"] == {"_type": "choice", "_value": [3, 5, 7]}
