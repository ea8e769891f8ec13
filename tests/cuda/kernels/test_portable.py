"""The portable implementations, for real: on the CPU, and also on a GPU if there is one."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.core.layout import to_channels_last
from autolayout.implementations.portable.padding import pad
from tests.cuda.kernels.networks import Function, chosen
from tests.support import assert_close, assert_fast, assert_same, conv, forced, image, norm, operators

pytestmark = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def pinned(model, sample, name, **options):
    """The model with ``name`` wherever it fits, and a twin."""
    twin = copy.deepcopy(model.to(sample.device))
    return forced(model, sample, pin={type(model): name}, **options), twin


@pytest.mark.parametrize(
    ("factor", "make"),
    [
        (2, lambda: nn.Conv2d(4, 6, 3, padding=1)),
        (2, lambda: nn.Conv2d(4, 6, (5, 3), padding=(1, 0), groups=2, bias=False)),
        ((1, 2), lambda: nn.Conv2d(4, 6, (2, 4), padding=(1, 3))),
        (2, lambda: nn.Conv3d(4, 6, 3, padding=1)),
        ((1, 2, 2), lambda: nn.Conv3d(4, 6, 3, padding=1)),
    ],
)
def test_upsampled_conv_matches_at_any_size(factor, make, device):
    layer = make()
    rank = len(layer.kernel_size)
    layers = nn.Upsample(scale_factor=factor), layer, norm(6, getattr(nn, f"BatchNorm{rank}d")), nn.ReLU()
    x = torch.randn(2, 4, *[4] * rank, device=device)
    fast, twin = pinned(nn.Sequential(*layers).eval(), x, "upsampled_conv")
    assert chosen(fast) == {"upsampled_conv": 1}
    for shape in [x.shape, (1, 4, *range(2, 2 + rank)), (0, *x.shape[1:])]:
        assert_same(fast, twin, torch.randn(shape, device=device))
    x[0, 1, 2, 1] = math.nan
    assert_same(fast, twin, x)
    with torch.no_grad():
        assert not any("upsample" in name for name in operators(fast, x))
    assert_fast(fast)


def test_upsampled_conv_follows_a_size_that_no_longer_doubles(device):
    def forward(self, x, skip):
        return F.relu(self.conv(F.interpolate(x, size=skip.shape[2:])) + skip)

    model = Function(forward, conv=conv()).eval().to(device)
    sample = image(size=4).to(device), image(size=8).to(device)
    fast = forced(copy.deepcopy(model), sample, pin={Function: "upsampled_conv"})
    assert chosen(fast) == {"upsampled_conv": 1}
    for small, large in [(4, 8), (3, 6), (4, 7), (4, 9)]:
        inputs = image(size=small).to(device), image(size=large).to(device)
        assert_same(fast, model, *inputs)
        with torch.no_grad():
            assert ("aten::upsample_nearest2d" in operators(fast, *inputs)) == (large != 2 * small)
    assert_fast(fast)


@pytest.mark.parametrize(
    ("resize", "layer"),
    [
        (nn.Upsample(scale_factor=2.1), conv()),  # doubles the sample, but not an image of 10 pixels
        (nn.Upsample(scale_factor=2, mode="bilinear"), conv()),
        (nn.Upsample(scale_factor=2), conv(stride=2)),
        (nn.Upsample(scale_factor=2), conv(dilation=2)),
    ],
)
def test_upsampled_conv_leaves_other_resizing_alone(resize, layer, device):
    fast = forced(copy.deepcopy(nn.Sequential(resize, layer)).eval().to(device), image(size=4).to(device))
    assert "upsampled_conv" not in fast.code


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("margins", [(2, 1), (1, 0, 2, 3), (1, 2, 0, 1, 3, 1)])
def test_padding_is_exact_and_stays_in_channels_last(margins, mode, device):
    x = to_channels_last(torch.randn(2, 3, *[4] * (len(margins) // 2), device=device)).requires_grad_()
    got, want = pad(x, margins, mode), F.pad(x, margins, mode)
    assert torch.equal(got, want) and got.stride() == to_channels_last(got).stride()
    grad = torch.randn_like(got)
    (ours,), (theirs,) = (torch.autograd.grad(y, x, grad) for y in (got, want))
    assert_close(ours, theirs, 1e-6)
    assert ours.stride() == x.stride()


@pytest.mark.parametrize("training", [False, True])
def test_reflect_pad_in_a_model(training, device):
    layers = conv(), nn.ReflectionPad2d((2, 1, 0, 1)), nn.ReLU(inplace=True), conv(padding_mode="replicate")
    fast, twin = pinned(nn.Sequential(*layers).train(training), image().to(device), "reflect_pad")
    assert chosen(fast)["reflect_pad"] == 2
    for shape in [(2, 8, 12, 12), (1, 8, 2, 3), (0, 8, 4, 4)]:
        assert_same(fast, twin, torch.randn(shape, device=device))
    assert_fast(fast)
    with pytest.raises(RuntimeError, match="Padding size should be less than"), torch.set_grad_enabled(training):
        fast(torch.randn(1, 8, 5, 2, device=device))


def stems(rank):
    plain, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")

    def forward(self, x):
        y = self.up(F.silu(self.stem(x))).tanh_()
        return F.silu(self.last(y) + x)

    return Function(forward, stem=plain(3, 8, 2, 2), up=transposed(8, 5, 2, 2), last=plain(5, 3, 3, padding=1))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("rank", "dtype"), [(2, None), (2, torch.bfloat16), (3, None)], ids=str)
def test_padded_stem_matches_in_first_and_last_layers(rank, dtype, training, device):
    x = torch.randn(2, 3, *[6] * rank, device=device)
    fast, twin = pinned(stems(rank).train(training), x, "padded_stem", autocast=dtype)
    assert chosen(fast)["padded_stem"] == 3
    with torch.autocast(device, dtype, dtype is not None):
        for shape in [x.shape, (1, 3, *[2] * rank), (0, *x.shape[1:])]:
            assert_same(fast, twin, torch.randn(shape, device=device), tolerance=0.04 if dtype else 1e-4)
        assert_fast(fast)
        with pytest.raises(RuntimeError, match="to have 3 channels, but got 4"), torch.set_grad_enabled(training):
            fast(torch.randn(1, 4, *x.shape[2:], device=device))


def test_padded_stem_converts_its_input_itself(device):
    fast, twin = pinned(nn.Sequential(conv(3), nn.ReLU()).eval(), image(2, 3).to(device), "padded_stem")
    assert "padded_stem" in fast.code and "to_channels_last" not in fast.code
    x = image(2, 3).to(device)
    x[0, 0, 3, 3] = math.nan
    assert_same(fast, twin, x)


@pytest.mark.parametrize("name", ["padded_stem", "reflect_pad"])
def test_batched_gradients_and_double_backward(name, device):
    model = nn.Sequential(conv(3), nn.Tanh(), nn.ReflectionPad2d(1), conv(8, 3), nn.Tanh())
    x = image(2, 3, 4).to(device).requires_grad_()
    fast, twin = pinned(model, x, name)
    grads = torch.randn(3, 2, 3, 6, 6, device=device)

    def derivatives(model):
        y, leaves = model(x), [x, *model.parameters()]
        batched = torch.autograd.grad(y, leaves, grads, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y, leaves, grads[0], create_graph=True)
        return [*batched, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)]

    assert_close(derivatives(fast), derivatives(twin))
    assert name in chosen(fast)
    assert_fast(fast)
