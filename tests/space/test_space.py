"""The DSL's promises, in 2D and 3D."""

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nas3d import Nas3dError
from nas3d.backends.registry import local_target, open_runner
from nas3d.extraction.onnx_graph import export_onnx
from nas3d.extraction.workload import WorkCounter
from nas3d.space import Cat, Choice, Conv, Norm, OneOf, Prefix, Repeat, Space, conv_norm
from nas3d.space.binding import Binding, Tracer


class Everything(nn.Module):
    """Uses each part of the DSL."""

    def __init__(self, rank):
        super().__init__()
        width, side = Choice("width", (2, 4, 6)), Choice("side", (1, 3))
        hidden = width * Choice("expand", (1, 2))
        self.gain = Choice("gain", (0.5, 1.0))
        self.stem = conv_norm(1, width, Choice("kernel", (3, 5, 7)), rank=rank)
        self.side = conv_norm(1, side, 1, rank=rank)
        self.mix = conv_norm(Cat(width, side), width, rank=rank)

        def block(index):
            bottleneck = nn.Sequential(
                conv_norm(width, hidden, 1, rank=rank),
                conv_norm(hidden, kernel=Choice(f"block{index}.kernel", (3, 5)), rank=rank),
                conv_norm(hidden, width, 1, activation=None, rank=rank),
            )
            return OneOf(f"block{index}", {"skip": nn.Identity(), "bottleneck": bottleneck})

        self.blocks = Repeat(Choice("depth", (0, 1, 2)), block)
        scales = [conv_norm(width, width, stride=2, rank=rank) for _ in range(2)]
        self.scales = Prefix(Choice("scales", (1, 2)), scales)
        self.head = Conv(width, 2, 1, bias=True, rank=rank)
        self.stock_norm = (nn.BatchNorm2d if rank == 2 else nn.BatchNorm3d)(2)

    def forward(self, x):
        x = self.blocks(self.mix(torch.cat([self.stem(x), self.side(x)], 1)))
        for scale in self.scales:
            x = scale(x)
        return self.stock_norm(self.head(x)) * self.gain


def make_space(rank):
    torch.manual_seed(0)
    space = Space(Everything(rank))
    for weight in space.supernet.parameters():
        if weight.ndim == 1:
            nn.init.uniform_(weight, 0.3, 1)
    return space, torch.randn(2, 1, *[12] * rank)


def archs(space):
    return st.fixed_dictionaries({n: st.sampled_from(o) for n, o in space.choices.items()})


def extract(space, arch, x):
    return space.extract(arch, [x], lambda network, batch: network(batch))


@pytest.mark.parametrize("rank", [2, 3])
@settings(max_examples=25)
@given(data=st.data())
def test_any_subnet_equals_its_supernet_path_and_its_graph(rank, data):
    space, x = make_space(rank)
    arch = data.draw(archs(space))
    subnet = extract(space, arch, x)
    model = export_onnx(subnet, {"x": x}, ["y"])
    with torch.no_grad():
        expected = space.bind(arch)(x)
        torch.testing.assert_close(subnet(x), expected, atol=1e-4, rtol=0)
    (found,) = open_runner(model, local_target("cpu"))({"x": x.numpy()}).values()
    np.testing.assert_allclose(found, expected.numpy(), atol=1e-4)
    assert [entry.version for entry in onnx.load_from_string(model).opset_import] == [17]


@pytest.mark.parametrize("rank", [2, 3])
def test_saved_extremes_match_their_paths_and_differ(rank):
    space, x = make_space(rank)
    outputs = []
    for arch in (space.smallest(), space.largest()):
        saved = safetensors.torch.save(extract(space, arch, x).state_dict())
        reloaded = extract(Space(Everything(rank)), arch, torch.randn_like(x))
        reloaded.load_state_dict(safetensors.torch.load(saved))
        outputs.append(reloaded(x))
        torch.testing.assert_close(outputs[-1], space.bind(arch)(x), atol=1e-4, rtol=0)
    assert abs(outputs[0].std() - outputs[1].std()) > 0.01


def test_a_subnet_is_stock_modules_that_share_nothing_with_the_supernet():
    space, x = make_space(2)
    subnet = extract(space, space.largest(), x)
    foreign = [m for m in subnet.modules() if not type(m).__module__.startswith("torch.nn")]
    assert foreign == [subnet]
    shared = {weight.untyped_storage().data_ptr() for weight in space.supernet.parameters()}
    assert not shared & {weight.untyped_storage().data_ptr() for weight in subnet.parameters()}
    assert not any(module._forward_hooks for module in subnet.modules())
    assert not list(space.supernet.buffers())


def test_a_subnet_cannot_be_had_uncalibrated():
    space, _ = make_space(2)
    with pytest.raises(Nas3dError, match="calibrate"):
        space.extract(space.largest(), [], lambda network, batch: network(batch))


def test_concatenated_inputs_are_sliced_by_segment_and_kernels_at_the_centre():
    conv = Conv(Cat(Choice("a", (1, 3)), Choice("b", (1, 2))), 1, Choice("k", (1, 3)))
    Space(conv).bind({"a": 1, "b": 2, "k": 1})(torch.ones(1, 3, 1, 1)).sum().backward()
    expected = torch.zeros(1, 5, 3, 3)
    expected[0, [0, 3, 4], 1, 1] = 1
    assert torch.equal(conv.weight.grad, expected)


def test_a_wrong_value_names_the_field_and_its_options():
    space, _ = make_space(2)
    with pytest.raises(Nas3dError, match="'kernel' is 9; allowed values are 3, 5, 7"):
        space.bind(space.largest() | {"kernel": 9})
    with pytest.raises(Nas3dError, match="no choice 'kernal'"):
        space.bind(space.largest() | {"kernal": 3})
    with pytest.raises(Nas3dError, match=r"does not set .*depth"):
        space.bind({"kernel": 3})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Choice("a", (1, 1)), "distinct"),
        (lambda: Conv(1, 1, Choice("k", (2, 3))), "all odd or all even"),
        (lambda: Norm(Choice("w", (4, 8)) * 0.3), "whole number"),
        (lambda: Prefix(Choice("n", (1, 2)), [nn.ReLU()]), "between 0 and the 1"),
        (lambda: Space(Conv(Choice("w", (1, 2)), Choice("w", (1, 3)))), "'w' is declared"),
    ],
)
def test_mistakes_in_a_space_are_refused_as_it_is_built(make, message):
    with pytest.raises(Nas3dError, match=message):
        make()


def test_active_choices_do_not_depend_on_earlier_questions():
    (space, _), rng = make_space(2), np.random.default_rng(0)
    for arch in (space.sample(rng) for _ in range(60)):
        binding = Binding(arch)
        binding(space.supernet)
        assert space.active(arch) == binding.used


def test_choices_inside_skipped_blocks_are_inactive():
    space, _ = make_space(2)
    active = space.active(space.largest() | {"depth": 1, "block0": "skip"})
    assert set(space.choices) - set(active) == {
        "expand",
        "block0.kernel",
        "block1",
        "block1.kernel",
    }


@pytest.mark.parametrize("rank", [2, 3])
def test_macs_equal_torchs_own_count(rank):
    from torch.utils.flop_counter import FlopCounterMode

    space, x = make_space(rank)
    counter = WorkCounter()
    for seed in range(6):
        network = space.bind(space.sample(np.random.default_rng(seed)))
        with FlopCounterMode(display=False) as reference:
            network(x)
        assert counter.count(network, [x])["macs"] == reference.get_total_flops() / 2


class Growing(nn.Module):
    def __init__(self, added):
        super().__init__()
        self.grown = [(name,) for name in added]
        self.body = nn.Sequential(Conv(1, Choice("width", (2, 4))))
        for name in added:
            self.body.append(OneOf(name, {"none": nn.Identity(), "prelu": nn.PReLU()}))

    def forward(self, x):
        return self.body(x)


def test_a_grown_space_still_holds_each_of_its_releases():
    first, second, third = (Space(Growing(added)) for added in ("", "a", "ab"))
    assert [s.fingerprint for s in third.releases()] == [
        s.fingerprint for s in (third, second, first)
    ]
    old, x = third.as_stored(first.identity, "file"), torch.randn(1, 1, 4, 4)
    assert old.choices == first.choices
    old.supernet.load_state_dict(first.supernet.state_dict())
    arch = third.upgraded({"width": 4}, first.identity, "file")
    assert arch == {"width": 4, "a": "none", "b": "none"}
    assert torch.equal(third.bind(arch)(x), first.bind({"width": 4})(x))
    with pytest.raises(Nas3dError, match="file belongs to another space"):
        first.as_stored(third.identity, "file")


class Leaky(nn.Module):
    """Hands results on in each of the ways that a remembered call would skip."""

    class Keeping(nn.Module):
        def forward(self, x):
            self.kept = x * 2
            return x

    class Appending(nn.Module):
        def forward(self, maps):
            maps.append(maps[0] * 2)

    def __init__(self):
        super().__init__()
        self.keeping, self.appending = nn.Sequential(self.Keeping()), self.Appending()
        self.hooked, self.seen = nn.Sequential(nn.Conv2d(1, 2, 3)), []
        self.hooked[0].register_forward_hook(lambda *call: self.seen.append(call[2]))

    def forward(self, x):
        self.hooked(self.keeping(x))
        self.appending(maps := [x])
        return maps[1] + self.keeping[0].kept + self.seen.pop().sum()


def test_remembered_calls_count_the_same():
    (space, x), counter, parts = make_space(2), WorkCounter(), {}
    for seed in range(20):
        arch = space.sample(np.random.default_rng(seed))
        counter.remember_calls(network := Tracer(arch, parts)(space.supernet))
        assert counter.count(network, [x]) == WorkCounter().count(space.bind(arch), [x])
    counter.remember_calls(leaky := Leaky())
    for side in (4, 6, 4):
        x = torch.zeros(1, 1, side, side)
        assert counter.count(leaky, [x]) == WorkCounter().count(Leaky(), [x])


@pytest.mark.parametrize(
    ("kernel", "size"), [(3, (4, 5, 6)), (7, (1, 2, 5)), ((1, 5, 3), (3, 4, 4))]
)
def test_depthwise_3d_gradients_are_torchs(kernel, size):
    torch.manual_seed(0)
    conv = Space(Conv(3, kernel=kernel, bias=True, rank=3)).bind({})
    x, weights = torch.randn(2, 3, *size, requires_grad=True), torch.randn(2, 3, *size)
    ours, theirs = conv(x), nn.Conv3d.forward(conv, x)
    assert "_Convolve" in ours.grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [x, conv.weight, conv.bias], weights) for y in (ours, theirs))
    )
