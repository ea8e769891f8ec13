import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.implementations.onednn import packed, tiles
from autolayout.implementations.patterns.geometry import Geometry
from tests.support import (
    Between,
    assert_close,
    assert_fast,
    assert_same,
    conv,
    image,
    layers_of,
    norm,
    operators,
    optimized_pair,
)


class Residual(nn.Sequential):
    def forward(self, x):
        return self[-1](x + self[1](self[0](x)))


class Shuffle(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.groups = groups

    def forward(self, x):
        batch, channels, height, width = x.shape
        x = x.view(batch, self.groups, channels // self.groups, height, width).transpose(1, 2).contiguous()
        return x.view(batch, -1, height, width)


def implementations_of(fast):
    return {layer["implementation"] for layer in layers_of(fast)}


def pinned_pair(name, model, sample):
    fast, twin = optimized_pair(model.eval(), sample, pin={"*": name})
    assert name in implementations_of(fast)
    return fast, twin


ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Hardsigmoid, nn.Sigmoid, nn.Tanh]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_norm_residual_and_activation_become_one_layer(activation):
    model = nn.Sequential(conv(), norm(), activation(), Residual(conv(), norm(), activation())).eval()
    fast, twin = optimized_pair(model, image(), pin={"*": "packed_conv"})
    assert [len(layer["ops"]) for layer in layers_of(fast)] == [3, 4]
    for value in (1, torch.nan, torch.inf, -torch.inf):
        x = image() * 4
        x[0, 0, 0, 0] = value
        assert_same(fast, twin, x)
    with torch.no_grad():
        found = operators(fast, image())
    assert found["aten::batch_norm"] == found["aten::convolution"] == 0


CASES = [
    ("packed_conv", lambda: nn.Conv1d(8, 6, 3, 2, 1, groups=2), (2, 8, 20)),
    ("packed_conv", lambda: nn.Conv3d(8, 6, 3, dilation=2, padding="same"), (1, 8, 4, 6, 6)),
    ("packed_conv", lambda: nn.Sequential(nn.ConvTranspose2d(8, 8, 3, 2, 1, 1, groups=2), norm()), (2, 8, 6, 6)),
    ("packed_conv", lambda: conv(padding_mode="reflect"), (2, 8, 6, 6)),
    ("matmul_conv", lambda: Residual(conv(kernel=1), norm(), nn.ReLU()), (2, 8, 6, 6)),
    ("widened_conv", lambda: nn.Sequential(conv(8, 3, 5), nn.Tanh()), (2, 8, 10, 20)),
    ("winograd_conv", lambda: Residual(conv(32, 32), norm(32), nn.ReLU()), (2, 32, 13, 18)),
    ("winograd_conv", lambda: nn.Conv2d(24, 40, 3, padding=(0, 2)), (7, 24, 70, 66)),
    ("winograd_conv", lambda: nn.Conv3d(24, 24, 3, padding=1), (2, 24, 3, 9, 8)),
    ("winograd_conv", lambda: nn.Conv3d(24, 24, (2, 3, 3)), (1, 24, 4, 9, 8)),
    ("packed_norm", lambda: nn.Sequential(norm(), nn.ReLU(), conv()), (2, 8, 6, 6)),
    ("folded_norm", lambda: nn.Sequential(norm(), nn.ReLU(), conv()), (2, 8, 6, 6)),
    ("packed_linear", lambda: nn.Sequential(conv(), nn.AdaptiveAvgPool2d(6), nn.Linear(6, 9), nn.GELU()), (2, 8, 6, 6)),
    ("in_place", lambda: nn.Sequential(conv(), nn.MaxPool2d(2), nn.SiLU()), (2, 8, 6, 6)),
    ("centred_norm", lambda: Between(norm(8, nn.InstanceNorm2d)), (2, 8, 6, 6)),
    ("shuffle", lambda: Between(Shuffle(2)), (2, 8, 6, 6)),
    ("shuffle", lambda: Between(Shuffle(4)), (2, 8, 6, 6)),
]  # fmt: skip


@pytest.mark.parametrize(("name", "make", "shape"), CASES, ids=[case[0] for case in CASES])
def test_an_implementation_equals_the_original_at_any_size_and_keeps_nan(name, make, shape):
    fast, twin = pinned_pair(name, make(), torch.randn(shape))
    broken = torch.randn(shape)
    broken.view(-1)[-3] = torch.nan
    others = [(1, *shape[1:]), (3, shape[1], *[size + 1 for size in shape[2:]])]
    for x in (torch.randn(shape), *map(torch.randn, others * 3), broken):
        assert_same(fast, twin, x)
    assert_fast(fast)


def test_without_onednn_the_norm_is_still_folded(monkeypatch):
    monkeypatch.setattr("autolayout.implementations.onednn.packed._OPERATORS", (None,))
    fast, twin = optimized_pair(Residual(conv(), norm(), nn.ReLU()).eval(), image(), pin={"*": "folded_conv"})
    assert implementations_of(fast) == {"folded_conv"}
    assert_same(fast, twin, image())


def test_diverged_weights_still_show_as_nan():
    fast, twin = pinned_pair("packed_conv", nn.Sequential(conv(8, 16), nn.ReLU(), conv(16, 32), nn.ReLU()), image())
    for model in (fast, twin):
        model[0].weight.data[0, 0, 1, 1] = torch.nan
    assert_same(fast, twin, image())


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("channels", [4, 16], ids=["activation apart", "activation fused"])
def test_a_nan_made_between_kernels_is_not_hidden(channels):
    centre = Apply(lambda x: x - x[2:].mean(0, True))  # a mean over nothing at batch 2
    fast, twin = pinned_pair("packed_conv", nn.Sequential(conv(), centre, conv(8, channels), nn.ReLU()), image(4))
    for _ in range(4):
        assert_same(fast, twin, image(2))
    assert twin(image(2)).isnan().all()
    assert_fast(fast)


@torch.no_grad()
def test_a_nan_made_by_overflow_inside_a_kernel_is_not_hidden():
    model = nn.Sequential(conv(8, 16), nn.ReLU())
    model[0].weight.fill_(1e3)
    fast, twin = pinned_pair("packed_conv", model, image())
    x = torch.zeros(2, 8, 12, 12)
    x[0, 0, 5, 5], x[0, 1, 5, 5] = 1e37, -1e37  # finite, and so is their sum
    assert not twin(x).isfinite().all()
    assert_same(fast, twin, x)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.ConvTranspose2d(8, 8, 1, padding=1), (1, 8, 2, 2)),
        (lambda: nn.Conv2d(8, 8, 5), (2, 8, 3, 12)),
        (conv, (2, 7, 12, 12)),
        (conv, (2, 8, 0, 12)),
    ],
)
@torch.no_grad()
def test_a_bad_size_raises_torchs_own_error(make, shape):
    fast, twin = pinned_pair("packed_conv", make(), image())
    with pytest.raises(RuntimeError) as expected:
        twin(torch.randn(shape))
    for _ in range(4):
        with pytest.raises(RuntimeError) as raised:
            fast(torch.randn(shape))
        assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("packed_conv", lambda: conv(32, 32)),
        ("widened_conv", lambda: conv(32, 2)),
        ("winograd_conv", lambda: conv(32, 32)),
        ("packed_linear", lambda: nn.Sequential(conv(32, 8), nn.AdaptiveAvgPool2d(6), nn.Linear(6, 9))),
    ],
)
@torch.no_grad()
def test_switching_onednn_off_is_obeyed_at_call_time(name, make, monkeypatch):
    fast, twin = pinned_pair(name, make(), image(2, 32))
    x = image(2, 32, 24)
    ran = [operators(fast, x) for _ in range(3)][-1]
    assert any("_pointwise" in operator for operator in ran)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not any("mkldnn" in operator for operator in operators(fast, x))
    assert_same(fast, twin, x)


@torch.no_grad()
def test_a_weight_is_used_only_at_a_size_that_it_was_packed_for(monkeypatch):
    fast, _ = pinned_pair("packed_conv", conv(64, 64), image(1, 64))
    packings = []
    pack = packed.pack
    monkeypatch.setattr(packed, "pack", lambda *args: packings.append(tuple(args[2])) or pack(*args))

    def runs_packed(size):
        return "mkldnn::_convolution_pointwise" in operators(fast, image(1, 64, size))

    assert runs_packed(12)
    packings.clear()
    assert not any(map(runs_packed, range(13, 20)))
    assert not packings
    assert [runs_packed(5) for _ in range(4)] == [False, False, True, True]
    assert runs_packed(12)
    assert packings == [(1, 64, 5, 5)]


def test_a_packed_weight_stays_bounded_and_right_under_a_stream_of_sizes():
    geometry = Geometry((3, 3), (1, 1), (1, 1), (1, 1), (0, 0))
    weight, bias = torch.randn(64, 64, 3, 3), torch.randn(64)
    cached = packed.packed_weight(weight, geometry, (1, 64, 12, 12))
    assert cached.nbytes == weight.nbytes
    for size in range(1, 30):
        x = torch.randn(1, 64, 2, size).contiguous(memory_format=torch.channels_last)
        for _ in range(3):
            assert_close(packed.convolve_at_any_size(geometry, x, cached, bias), F.conv2d(x, weight, bias, padding=1))
            assert cached.nbytes <= 3 * weight.nbytes
        assert cached.nbytes <= 2 * weight.nbytes


def test_winograd_makes_no_tables_for_a_new_batch_size(monkeypatch):
    fast, twin = pinned_pair("winograd_conv", conv(32, 32), image(2, 32))
    assert_same(fast, twin, image(2, 32))
    monkeypatch.setattr(tiles, "_sums", lambda *args: pytest.fail("it made another table"))
    for batch in range(1, 7):
        assert_same(fast, twin, image(batch, 32))
    with torch.no_grad():
        assert operators(fast, image(6, 32))["aten::bmm"] == 3


def test_a_shuffle_takes_batched_gradients():
    fast, twin = optimized_pair(Between(Shuffle(2)).train(), image(), pin={"middle": "shuffle"})
    assert "shuffle" in implementations_of(fast)
    x, seeds = image().requires_grad_(), torch.randn(3, 2, 8, 12, 12)
    assert_close(*(torch.autograd.grad(model(x), x, seeds, is_grads_batched=True) for model in (fast, twin)))
