"""Winograd's algorithm on awkward data. Each result must be accurate on the scale of the terms that it reads."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.implementations.native import abi, library
from autolayout.implementations.native.ops import convolution
from autolayout.implementations.native.ops.weights import ConvolutionWeights
from autolayout.implementations.native.training import weight_gradient
from autolayout.implementations.onednn import tiles
from autolayout.implementations.patterns.epilogue import Epilogue
from autolayout.implementations.patterns.geometry import Geometry
from tests.implementations.native.test_kernels import natively
from tests.implementations.test_inference import implementations_of
from tests.support import assert_fast, assert_same, conv, forced, optimized_pair

native = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))
NO_DATA = [-9999.0, -1e9, 1e20, 3e38, math.inf, math.nan]


def spots(x, share):
    """Some pixels, in all channels."""
    return torch.rand(len(x), 1, *x.shape[2:]) < share


def box(x):
    """A rectangle whose edges cut through tiles."""
    inside = torch.zeros(x.shape[-2:], dtype=torch.bool)
    inside[1:7, 3:10] = True
    return inside


def in_one_channel(x, where):
    return where & (torch.arange(x.shape[1]) == 3).view(-1, *[1] * (x.dim() - 2))


IMAGES = {
    "ordinary": lambda x: x,
    "after a ReLU": lambda x: x.relu(),
    "sparse": lambda x: x * (torch.rand(x.shape) < 0.01),
    "a few pixels": lambda x: x * spots(x, 0.03),
    "tiny pixels": lambda x: x * spots(x, 0.03) * 1e-25,
    "letterboxed": lambda x: x * box(x),
    "a hole": lambda x: x * ~box(x),
    "flat": lambda x: x[..., :1, :1].expand(x.shape).masked_fill(box(x), 0),
}
for fill in NO_DATA:
    IMAGES[f"{fill} in a box"] = lambda x, fill=fill: x.masked_fill(box(x), fill)
    IMAGES[f"{fill} in spots"] = lambda x, fill=fill: x.masked_fill(spots(x, 0.02), fill)
    IMAGES[f"{fill} in a channel"] = lambda x, fill=fill: x.masked_fill(in_one_channel(x, spots(x, 0.02)), fill)

WEIGHTS = {
    "dense": lambda w: w,
    "causal": lambda w: w * (torch.arange(9) < 4).view(3, 3),
    "pruned": lambda w: w * (torch.rand(w.shape) < 0.05),
    "half the filters dead": lambda w: w * (torch.arange(len(w)) % 2).view(-1, *[1] * (w.dim() - 1)),
    "one filter for each channel": lambda w: w * torch.eye(*w.shape[:2]).view(*w.shape[:2], *[1] * (w.dim() - 2)),
}


def assert_accurate(got, want, terms, tolerance):
    """Compare with float64, given each result's sum of absolute terms. With no terms, it has to be exact."""
    may_overflow = terms.isfinite() & (terms > 1e37)
    assert torch.equal(got.isfinite() | may_overflow, want.isfinite() | may_overflow)
    # A result's terms may be small by chance, and so may the weight of the no-data value that it reads.
    usual = terms[(terms > 0) & (terms < 1000)].mean().nan_to_num()
    errors = (got - want).abs() / torch.where(terms < 1000, terms + usual * (terms > 0), 100 * terms)
    wrong = want.isfinite() & ~may_overflow & (errors > tolerance)
    assert not wrong.any(), errors[wrong].max()


def same_padding(kernel, groups=1):
    ones = (1,) * len(kernel)
    return Geometry(kernel, ones, ones, ones, (0,) * len(kernel), groups)


def reference(geometry, x, weight):
    def convolve(*operands):
        return torch.convolution(*(tensor.double() for tensor in operands), None, *geometry.arguments)

    return convolve(x, weight), convolve(x.abs(), weight.abs())


@native
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize(
    ("shape", "outputs", "groups", "side"),
    [((2, 32, 14, 15), 32, 1, 4), ((3, 62, 2, 22), 70, 1, 2), ((1, 48, 3, 12, 12), 40, 2, 4)],
)
def test_native_convolution(shape, outputs, groups, side, weights):
    geometry = same_padding((3,) * (len(shape) - 2), groups)
    for seed, (name, make) in enumerate(IMAGES.items()):
        torch.manual_seed(seed)
        x, weight = make(torch.randn(shape)), torch.randn(outputs, shape[1] // groups, *geometry.kernel) / 16
        weight = WEIGHTS[weights](weight)
        packed = ConvolutionWeights(weight, None, geometry)
        got = natively(lambda builder, x, packed=packed: convolution.convolve(builder, packed, builder.operand(x)), x)
        assert (side, side) in packed._winograd or (side == 2 and packed._winograd), name
        assert_accurate(got, *reference(geometry, x, weight), 1e-4 if weights in ("dense", "causal") else 1e-3)


@native
@pytest.mark.parametrize("weights", ["dense", "pruned", "one filter for each channel"])
@pytest.mark.parametrize(
    ("kernel", "padding", "dilation", "groups", "transposed"),
    [
        ((1, 3), (0, 1), (1, 1), 1, False),
        ((1, 11), (0, 5), (1, 3), 1, False),
        ((5, 5), (2, 0), (1, 1), 2, False),
        ((6, 1), (2, 0), (2, 1), 1, False),
        ((2, 6), (0, 2), (1, 1), 1, True),
        ((3, 1, 1), (1, 0, 0), (1, 1, 1), 1, True),
        ((3, 3, 1), (1, 1, 0), (1, 2, 1), 1, False),
    ],
)
def test_native_convolution_with_other_kernels(kernel, padding, dilation, groups, transposed, weights):
    geometry = Geometry(kernel, (1,) * len(kernel), padding, dilation, (0,) * len(kernel), groups, transposed)
    shape = (1, 66 * groups, *(8, 22, 44)[-len(kernel) :])
    for seed, (name, make) in enumerate(IMAGES.items()):
        torch.manual_seed(seed)
        x, weight = make(torch.randn(shape)), WEIGHTS[weights](torch.randn(shape[1], 66, *kernel) / 16)
        packed = ConvolutionWeights(weight, None, geometry)
        got = natively(lambda builder, x, packed=packed: convolution.convolve(builder, packed, builder.operand(x)), x)
        assert packed._winograd, name
        assert_accurate(got, *reference(geometry, x, weight), 3e-4 if weights == "dense" else 1e-3)


@native
@pytest.mark.parametrize("activation", ["relu", "hardswish", "silu"])
def test_outputs_that_are_computed_again_get_the_bias_residual_and_activation(activation):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, 32, 24, 24), torch.randn(150, 32, 3, 3) / 16, torch.randn(150)
    x, residual, epilogue = x * spots(x, 0.05), torch.randn(2, 150, 24, 24), Epilogue(None, activation, ())
    packed = ConvolutionWeights(weight, bias, same_padding((3, 3)))

    def plan(builder, *values):
        return convolution.convolve(builder, packed, *map(builder.operand, values), abi.activation(epilogue))

    got, want = natively(plan, x, residual), epilogue.apply(F.conv2d(x, weight, bias, padding=1), residual)
    assert packed._winograd
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-5)


def at_the_edge(x):
    """Some channels fire only in the first row or column, as happens after padding in a deep network."""
    x[:, ::5, ..., 1:, :] = 0
    x[:, 1::7, ..., 1:] = 0
    return x


GRADIENTS = {
    "ordinary": lambda grad, x: grad,
    "one pixel": lambda grad, x: grad * (torch.arange(grad.shape[-2:].numel()) == 0).view(grad.shape[-2:]),
    "at the edge": lambda grad, x: at_the_edge(grad),
    "masked around no-data": lambda grad, x: grad * ~near(~(x.abs() < 100)),
}


def near(where):
    pixels = where.any(1, keepdim=True).float()
    return (F.max_pool2d if pixels.dim() == 4 else F.max_pool3d)(pixels, 3, 1, 1).bool()


@native
@pytest.mark.parametrize("gradients", GRADIENTS)
@pytest.mark.parametrize(
    ("shape", "outputs", "threads"),
    [((2, 32, 14, 15), 32, 1), ((2, 20, 40, 41), 18, 3), ((1, 70, 2, 12, 12), 20, 2), ((2, 20, 14, 15), 3, 1)],
)
def test_native_weight_gradient(shape, outputs, threads, gradients):
    geometry = same_padding((3,) * (len(shape) - 2))
    size, sliding = (outputs, shape[1], *geometry.kernel), abi.window(geometry, shape[0], shape[2:], shape[2:])
    kernel = weight_gradient.WeightGradient(sliding, 1, outputs, shape[1], threads, winograd=True)
    assert kernel.winograd

    def in_double(x, grad):
        operands = grad.double(), x.double(), torch.empty(size, dtype=torch.float64), None
        return torch.ops.aten.convolution_backward(*operands, *geometry.arguments, (False, True, False))[1]

    def in_a_corner(fill):
        return lambda x: x.index_put(tuple(torch.zeros(x.dim(), 1, dtype=torch.long)), torch.tensor(fill))

    for seed, make in enumerate([*IMAGES.values(), at_the_edge, *map(in_a_corner, NO_DATA)]):
        torch.manual_seed(seed)
        x = make(torch.randn(shape))
        grad = GRADIENTS[gradients](torch.randn(shape[0], outputs, *shape[2:]), x)
        assert_accurate(kernel(x, grad, size), in_double(x, grad), in_double(x.abs(), grad.abs()), 5e-4)


@pytest.mark.parametrize("shape", [(2, 32, 14, 15), (1, 24, 3, 12, 12)])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_tiles_from_public_operators_are_accurate_or_decline(shape, weights):
    geometry, taken = same_padding((3,) * (len(shape) - 2)), set()
    tiling = tiles.Tiling(geometry, shape, 24)
    for seed, (name, make) in enumerate(IMAGES.items()):
        torch.manual_seed(seed)
        x, weight = make(torch.randn(shape)), WEIGHTS[weights](torch.randn(24, shape[1], *geometry.kernel) / 16)
        transformed = tiles.transform(weight)
        got = transformed and tiling.convolve(x, *transformed, None)
        if got is not None:
            taken.add(name)
            assert_accurate(got, *reference(geometry, x, weight), 1e-4)
    assert taken >= {"ordinary", "after a ReLU"} if weights == "dense" else not taken


class PartialConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.last = conv(32, 32, bias=False), conv(32, 32)
        nn.init.ones_(self.count.weight)

    def forward(self, mask):
        count = self.count(mask)
        return torch.where(count == 0, 0, self.last(mask) / count) + (count == 9 * 32)


@pytest.mark.parametrize("name", ["winograd_conv", pytest.param("native_conv", marks=native)])
def test_a_partial_convolution_finds_its_holes_and_its_whole_windows(name):
    mask = torch.ones(2, 32, 18, 17)
    fast, twin = optimized_pair(PartialConvolution().eval(), mask, pin={"count": name})
    mask[..., 3:10, 3:10] = 0
    assert_same(fast, twin, mask)
    assert name in implementations_of(fast)
    assert_fast(fast)


@native
def test_the_receptive_field_of_causal_convolutions_is_torchs():
    torch.manual_seed(0)
    model = nn.Sequential(*[layer for _ in range(4) for layer in (conv(32, 32), nn.Tanh())])
    for layer in model[::2]:
        layer.weight.data = WEIGHTS["causal"](layer.weight.data)
    x = torch.randn(2, 32, 24, 24, requires_grad=True)
    fast = forced(model, x)
    got, want = (torch.autograd.grad(each(x)[0, 0, 13, 13], x)[0] for each in (fast, model))
    assert torch.equal(got != 0, want != 0)
    assert "native_train_conv" in implementations_of(fast)
    assert_fast(fast)
