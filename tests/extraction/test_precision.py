"""FP16 and INT8 graphs, and the PyTorch runner that does real half arithmetic."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from conftest import TINY_CT, plain_folder, shifted_pair
from torch import nn
from torch.nn import functional as F

import nas3d
from nas3d import Nas3dError
from nas3d.backends.registry import local_target, open_runner
from nas3d.extraction.exporter import exporter_of
from nas3d.extraction.onnx_graph import export_onnx
from nas3d.extraction.precision import to_fp16
from nas3d.extraction.subnets import Subnets
from nas3d.search_spaces.stereo_ops import correlate, unit_vectors


class Function(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)


def run(model, backend, x):
    return open_runner(model, local_target(backend))({"x": x.numpy()})["y"]


@pytest.mark.parametrize(
    "module",
    [
        Function(lambda x, f: f(x), nn.ConvTranspose2d(4, 2, 4, 2, 1)),
        Function(lambda x, f: F.hardswish(f(F.pad(x, (0, 1, 2, 0)))), nn.Conv2d(4, 4, 3, groups=2)),
        Function(lambda x, f: f(F.adaptive_avg_pool2d(x, 1).flatten(1)), nn.Linear(4, 3)),
        Function(lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1)),
        Function(lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=True)),
        Function(lambda x: F.interpolate(x, (9, 13), mode="bilinear", align_corners=True)),
        Function(lambda x: F.leaky_relu(x.flip(3)[..., 1::2], 0.1).norm(dim=1).repeat(1, 2, 1)),
        Function(lambda x: torch.where(x > 0, F.hardsigmoid(x), x.exp()).amax(1).expand(2, -1, -1)),
    ],
)
def test_the_torch_runner_agrees_with_onnx_runtime(module):
    x = torch.randn(1, 4, 6, 8, generator=torch.manual_seed(0))
    model = export_onnx(module, {"x": x}, ["y"])
    np.testing.assert_allclose(run(model, "torch-cpu", x), run(model, "cpu", x), atol=1e-5)


def test_the_torch_runner_runs_an_operator_that_it_has_no_code_for():
    x = torch.ones(1, 4)
    model = export_onnx(Function(lambda x: x.cumsum(1)), {"x": x}, ["y"])
    assert run(model, "torch-cpu", x).tolist() == [[1, 2, 3, 4]]


UNUSUAL = """
import torch
from torch import nn
from nas3d.search_spaces.ct_ops import MeanHead

class Unusual(nn.Module):
    def __init__(self, classes, size):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv3d(1, 16, 3, 2, 1), nn.GroupNorm(4, 16), nn.PReLU(16), nn.Softplus(),
            nn.Conv3d(16, 16, 3, padding=1, padding_mode="replicate"), nn.ELU(),
            nn.LayerNorm(size[2] // 2), nn.Conv3d(16, 16, 1),
        )
        self.head = MeanHead(16, classes)

    def forward(self, volume):
        return self.head(self.body(volume))
"""


def test_a_space_with_unusual_operators_is_extracted_in_every_precision(tmp_path):
    (tmp_path / "space.py").write_text(UNUSUAL)
    keys = TINY_CT | {"space": f"{tmp_path}/space.py:Unusual", "steps": 2, "phantoms": 20}
    nas3d.search("ct", tmp_path / "run", **keys)
    for precision in ("fp16", "int8"):
        options = {"run": tmp_path / "run", "latency": "60s", "backend": "cpu"}
        manifest = nas3d.extract(tmp_path / precision, precision=precision, **options)
        assert manifest["latency"]["precision"] == precision


def test_each_int8_convolution_has_its_own_quantised_kernel(lowered):
    nodes = onnx.load(lowered("stereo", "int8") / "model.onnx").graph.node
    quantised = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    kernels = [n.input[1] for n in nodes if n.op_type == "Conv" and n.input[1] in quantised]
    assert len(kernels) == len(set(kernels)) > 10


def test_features_of_300_are_normalised_in_float32_and_correlate_in_fp16():
    def volume(x, conv):
        vectors = unit_vectors(conv(x))
        return correlate(vectors, [vectors], 4)

    conv, x = nn.Conv2d(16, 16, 1, bias=False), torch.full((1, 16, 4, 8), 300.0)
    nn.init.dirac_(conv.weight)
    model = export_onnx(Function(volume, conv), {"x": x}, ["y"])
    np.testing.assert_allclose(run(to_fp16(model), "torch-cpu", x), run(model, "cpu", x), atol=2e-3)


def test_an_overflow_that_onnx_runtime_hides_fails_naming_fp16(shipped):
    def overflowing(left, right, max_disparity):
        rows = left[:, :1] + right[:, :1] + 300
        energy = (rows @ rows.transpose(2, 3)).mean(3, keepdim=True) / 1e7
        return energy.expand_as(rows), rows.sigmoid()

    subnets = Subnets(shipped.task, shipped.space, exporter_of(shipped.task).shape("32x64"), "fp16")
    exported = subnets.export({}, Function(overflowing).eval())
    with pytest.raises(Nas3dError, match="FP16 graph on torch-cpu is refused"):
        subnets.checked(exported, None)


@pytest.mark.parametrize("task", ["stereo", "ct"])
def test_the_precision_is_in_the_graph_whose_ends_keep_their_types(lowered, task):
    half, int8 = (onnx.load(lowered(task, p) / "model.onnx").graph for p in ("fp16", "int8"))
    types = {item.name: item.data_type for item in half.initializer}
    convolutions = [node for node in half.node if node.op_type == "Conv"]
    assert {types[node.input[1]] for node in convolutions} == {onnx.TensorProto.FLOAT16}
    quantised = {node.output[0] for node in int8.node if node.op_type == "DequantizeLinear"}
    both = [set(node.input[:2]) <= quantised for node in int8.node if node.op_type == "Conv"]
    assert not both[0]
    assert not both[-1]
    assert any(both)
    for end in (*half.input, *half.output, *int8.input, *int8.output):
        kind = onnx.TensorProto.UINT8 if end.name in ("left", "right") else onnx.TensorProto.FLOAT
        assert end.type.tensor_type.elem_type == kind


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_lower_precision_predicts_and_is_named(lowered, precision):
    model = nas3d.load(lowered("stereo", precision), "torch-cpu")
    assert (model.target.backend, model.target.precision) == ("torch-cpu", precision)
    assert np.median(abs(model(*shifted_pair(96, 160, 8)).disparity - 8)) < 0.5


def test_int8_from_a_run_whose_data_is_gone_asks_for_data(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (run / "samples.safetensors").unlink()
    options = {"run": run, "arch": "smallest", "size": "64x96", "max_disparity": 32}
    with pytest.raises(Nas3dError, match=r"samples\.safetensors is gone.*--data"):
        nas3d.extract(tmp_path / "model", precision="int8", **options)
    assert nas3d.extract(tmp_path / "model", data=plain_folder(tmp_path / "pairs", 3), **options)


def test_int8_takes_its_ranges_from_pairs_without_truth(lowered, tmp_path):
    shutil.rmtree(plain_folder(tmp_path / "pairs", 2) / "disparity")
    options = {"arch": "smallest", "size": "96x160", "max_disparity": 32, "backend": "cpu"}
    for name, data in (("scenes", None), ("mine", tmp_path / "pairs")):
        nas3d.extract(tmp_path / name, precision="int8", data=data, **options)
    assert len({(tmp_path / name / "model.onnx").read_bytes() for name in ("scenes", "mine")}) == 2
    with pytest.raises(Nas3dError, match="only calibrates"):
        nas3d.extract(tmp_path / "plain", data=tmp_path / "pairs", **options)
