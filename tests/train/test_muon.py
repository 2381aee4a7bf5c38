import pytest
import torch

from nas3d.train.muon import Muon


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (48, 4, 1, 1), (8, 2, 3, 3, 3)])
def test_our_muon_takes_the_steps_of_torchs(shape):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=generator)
    kernel, matrix = start.clone().requires_grad_(), start.flatten(1).clone().requires_grad_()
    ours = Muon([kernel], weight_decay=0.1)
    ours.param_groups[0]["lr"] = 0.01
    theirs = torch.optim.Muon([matrix], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        kernel.grad = torch.randn(shape, generator=generator)
        matrix.grad = kernel.grad.flatten(1).clone()
        ours.step()
        theirs.step()
    moved = (matrix - start.flatten(1)).norm()
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * moved  # bfloat16 rounds differently


def test_vanishing_gradients_are_dropped_before_they_underflow():
    kernel = torch.zeros(4, 6, requires_grad=True)
    kernel.grad = torch.eye(4, 6) * torch.tensor([1, 1, 1, 1e-20])[:, None]
    (muon := Muon([kernel], 0)).param_groups[0]["lr"] = 1
    muon.step()
    assert (kernel.diagonal() < 0).tolist() == [True, True, True, False]
