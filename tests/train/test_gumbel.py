"""The relaxation, and whether the search learns."""

import json

import pytest
import torch
from conftest import TINY_CT, write_csv, write_volume
from test_space import make_space

import nas3d
from nas3d import Nas3dError
from nas3d.space.relaxation import gumbel_softmax

PLANTED = """
from torch import nn
from nas3d.search_spaces.ct_ops import MeanHead
from nas3d.space import Choice, OneOf, conv_norm

class Slab(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.start, self.body = start, conv_norm(1, Choice("width", (4, 16)), rank=3)

    def forward(self, volume):
        return self.body(volume[:, :, self.start : self.start + 4])

def planted(classes, size):
    views = {"above": Slab(8), "lesion": Slab(2), "far_above": Slab(12)}
    return nn.Sequential(OneOf("view", views), MeanHead(Choice("width", (4, 16)), classes))
"""


def test_extreme_noise_in_half_precision_and_zero_temperature(tmp_path):
    logits = torch.tensor([60000.0, 0, -60000], dtype=torch.float16)
    for noise in ([0, 0, 0], [1, 1, 1], [0, 1, 0]):
        weights = gumbel_softmax(logits, 0.1, torch.tensor(noise, dtype=torch.float16))
        assert weights.isfinite().all()
        assert weights.sum().item() == pytest.approx(1)
    with pytest.raises(Nas3dError, match="temperature"):
        gumbel_softmax(logits, 0, torch.rand(3))
    with pytest.raises(Nas3dError, match="'temperature' must be"):
        nas3d.search("ct", tmp_path, temperature=[1, 0])


@pytest.mark.parametrize("rank", [2, 3])
def test_one_hot_gates_give_that_subnet_and_receive_gradients(rank):
    space, x = make_space(rank)
    arch = space.largest() | {"width": 4, "side": 1, "kernel": 5, "depth": 1, "block0.kernel": 3}
    gates = {
        name: torch.tensor([float(o == arch[name]) for o in options], requires_grad=True)
        for name, options in space.choices.items()
        if name in space.blendable
    }
    assert set(space.choices) - space.blendable == {"gain", "scales"}
    output = space.relax(space.smallest() | {"gain": 1.0, "scales": 2}, gates)(x)
    torch.testing.assert_close(output, space.bind(arch)(x), atol=1e-4, rtol=0)
    output = space.relax(arch, {name: gate.softmax(0) for name, gate in gates.items()})(x)
    (output * torch.randn_like(output)).sum().backward()
    for name in ("width", "side", "kernel", "depth", "block0", "expand"):
        assert gates[name].grad.std() > 0, name


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Only the candidate that looks at slices 2 to 5 can see the label."""
    folder = tmp_path_factory.mktemp("planted")
    rows = []
    for index in range(60):
        write_volume(folder / f"scans/{index}.nii", index, index % 2, shape=(16, 12, 12))
        rows.append([str(index), f"{index}.nii", str(index % 2)])
    nas3d.cohort(write_csv(folder / "scans/l.csv", rows), folder / "cohort")
    (folder / "space.py").write_text(PLANTED)
    settings = {"data": folder / "cohort", "space": f"{folder}/space.py:planted", "steps": 100}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nas3d.train.candidates.SEARCH_STEPS", 2.8)  # only the search needs many
        yield TINY_CT | settings | {"volume": "16x12x12", "candidates": 1, "flips": "none"}


def probabilities(run):
    return json.loads((run / "search/result.json").read_text())["chances"]


@pytest.mark.parametrize("sampling", ["hard", "soft"])
def test_the_only_candidate_that_can_solve_the_task_wins(planted, tmp_path, sampling):
    result = nas3d.search("ct", tmp_path, sampling=sampling, **planted)
    assert probabilities(tmp_path)["view"][1] > 0.6
    assert result["arch"]["view"] == "lesion"
    assert result["test"]["auc"] == 1


def test_a_cost_pulls_the_search_to_cheap_options(planted, tmp_path):
    nas3d.search("ct", tmp_path, cost="macs", cost_weight=1, **planted)
    assert probabilities(tmp_path)["width"][0] > 0.9
