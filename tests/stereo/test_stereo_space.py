"""The default stereo space, its operators and its loss."""

import numpy as np
import onnx
import torch
from conftest import shifted_pair
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from nas3d.backends.parity import require_parity
from nas3d.backends.registry import local_target, open_runner
from nas3d.extraction.exporter import exporter_of
from nas3d.extraction.onnx_graph import export_onnx
from nas3d.search_spaces.stereo_ops import Estimate, correlate
from nas3d.stereo.data import check_batch
from nas3d.stereo.loss import photometric_loss, stereo_loss


@settings(max_examples=40)
@given(width=st.integers(1, 110), levels=st.integers(1, 40), phases=st.integers(1, 2))
def test_correlation_equals_its_definition(width, levels, phases):
    left, *rights = torch.randn(1 + phases, 1, 2, width, 3, generator=torch.manual_seed(0))
    right = torch.stack(rights, 3).flatten(2, 3)
    expected = torch.zeros(1, 2, width, levels)
    for x in range(width):
        for level in range(min(levels, phases * x + 1)):
            expected[:, :, x, level] = (left[:, :, x] * right[:, :, phases * x - level]).sum(-1)
    torch.testing.assert_close(correlate(left, rights, levels), expected)


@settings(max_examples=6, phases=[Phase.generate])
@given(
    seed=st.integers(0, 10**6),
    size=st.tuples(st.integers(70, 130), st.integers(70, 220)),
    max_disparity=st.integers(20, 100),
)
def test_any_subnet_equals_its_path_and_its_graph_at_any_size(shipped, seed, size, max_disparity):
    space, task = shipped.space, shipped.task
    arch = space.sample(np.random.default_rng(seed))
    shape, batch = {"size": size, "max_disparity": max_disparity}, check_batch(size, max_disparity)
    inputs = exporter_of(task).check_inputs(shape)
    subnet = exporter_of(task).graph(task.subnet(space, arch, [batch]), shape)
    bound = exporter_of(task).graph(space.bind(arch), shape)
    # A norm that serves each view in turn has no one batch's statistics: lend the calibrated ones.
    for ours, theirs in zip(bound.modules(), subnet.modules(), strict=True):
        ours._buffers.update(theirs._buffers)
    with torch.no_grad():
        path, extracted = (
            {
                name: t.numpy()
                for name, t in zip(exporter_of(task).outputs, net(*inputs.values()), strict=True)
            }
            for net in (bound, subnet)
        )
    model, feeds = (
        export_onnx(subnet, inputs, exporter_of(task).outputs),
        {n: t.numpy() for n, t in inputs.items()},
    )
    graphs = [open_runner(model, local_target(name))(feeds) for name in ("cpu", "torch-cpu")]
    for found in (extracted, *graphs):
        assert (
            require_parity(found, path, exporter_of(task).tolerances(path, "fp32"), "it")[
                "disparity"
            ]
            < 0.01
        )

    proto = onnx.load_from_string(model)
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    for output in proto.graph.output:
        assert [d.dim_value for d in output.type.tensor_type.shape.dim] == [1, 1, *size]


def test_scoring_a_subnet_changes_nothing(shipped, monkeypatch):
    space, task = shipped.space, shipped.task
    monkeypatch.setattr(task, "validation_batches", lambda: [check_batch((96, 128), 32)])
    before = {name: tensor.clone() for name, tensor in space.supernet.state_dict().items()}
    a, b = (space.sample(np.random.default_rng(seed)) for seed in (1, 2))
    first, other, again = (task.validate(task.subnet(space, x)) for x in (a, b, a))
    assert first == again != other
    torch.testing.assert_close(space.supernet.state_dict(), before, atol=0, rtol=0)


def test_infinite_labels_give_a_finite_loss_and_gradients(shipped):
    batch = check_batch((96, 128), 32)
    batch["disparity"][..., :40, :] = torch.inf
    batch["disparity"][..., 40:50, :] = torch.nan
    network = shipped.space.bind(shipped.space.largest())
    loss = shipped.task.loss(shipped.task.run(network, batch), batch)
    gradients = torch.autograd.grad(
        loss, list(shipped.space.supernet.parameters()), allow_unused=True
    )
    assert loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in gradients if gradient is not None)


def test_scores_are_pulled_to_the_levels_around_the_truth_and_to_the_teacher():
    truth, half = torch.full((1, 1, 4, 8), 2.5), torch.full((1, 1, 4, 8), 0.5)
    teacher = Estimate(truth, half, torch.tensor([0.0, 0, 0, 99]).expand(1, 1, 2, 4), 2, 4)
    for given_teacher, target in ((None, [0, 0.75, 0.25, 0]), (teacher, [0, 0.375, 0.125, 0.5])):
        scores = torch.zeros(1, 1, 2, 4, requires_grad=True)
        stereo_loss(Estimate(truth, half, scores, 2, 4), truth, given_teacher, 0.5).backward()
        torch.testing.assert_close(0.25 - 2 * scores.grad[0, 0, 1], torch.tensor(target))


def test_what_the_right_camera_cannot_see_counts_less_except_for_confidence():
    truth = torch.tensor([1.0, 1, 1, 1, 1, 1, 4, 4]).view(1, 1, 1, 8)  # the 4s hide columns 4 and 5
    disparity, confidence = (x.requires_grad_() for x in (truth + 1, torch.full_like(truth, 0.5)))
    stereo_loss(Estimate(disparity, confidence), truth).backward()
    shares = disparity.grad.flatten() / disparity.grad.max()
    torch.testing.assert_close(shares, torch.tensor([0.2, 1, 1, 1, 0.2, 0.2, 1, 1]))
    assert len(confidence.grad.unique()) == 1


def test_the_photometric_loss_is_least_at_the_true_disparity_whatever_the_exposure():
    left, right = (torch.tensor(v).permute(2, 0, 1)[None].float() for v in shifted_pair(32, 64, 8))
    unknown = torch.full((1, 1, 32, 64), torch.nan)
    losses = [
        photometric_loss(torch.full_like(unknown, d), left, 0.8 * right + 20, unknown)
        for d in range(5, 12)
    ]
    assert np.argmin(losses) == 3 and losses[3] < losses[0] / 4
    assert photometric_loss(torch.zeros_like(unknown), left, right, torch.ones_like(unknown)) == 0
