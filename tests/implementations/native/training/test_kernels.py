import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from autolayout.implementations.native import abi
from autolayout.implementations.native.training import (
    activation,
    convolution,
    depthwise,
    excitation,
    layer_norm,
    linear,
    max_pool,
    norm,
    repacked,
    resample,
    shuffles,
)
from autolayout.implementations.native.training.weight_gradient import WeightGradient
from autolayout.implementations.patterns.epilogue import ACTIVATIONS, Epilogue
from autolayout.implementations.patterns.geometry import Geometry, pointwise
from autolayout.implementations.patterns.norm import BATCH, FROZEN, GROUP, INSTANCE, FusedNorm
from tests.implementations.native.training.support import (
    assert_like_torch,
    assert_matches,
    channel_counts,
    examples,
    laid_out,
    needs_library,
    poisoned,
    poisons,
    seeds,
    start,
)

pytestmark = needs_library
PARAMETERS = {"hardtanh": (-0.5, 1.5), "leaky_relu": (0.2,), "elu": (0.7,)}
extents = st.one_of(*[st.tuples(*[st.integers(1, most)] * rank) for rank, most in ((1, 40), (2, 13), (3, 5))])


def epilogue_of(name):
    return Epilogue(None, name, PARAMETERS.get(name, ()), "slope" if name == "prelu" else None)


@st.composite
def windows(draw, ranks=(1, 2, 3), dilations=(1, 1, 2, 3)):
    """A geometry, and an input extent at which its output is not empty."""
    rank, axes = draw(st.sampled_from(ranks)), []
    for _ in range(rank):
        kernel, stride = draw(st.integers(1, 5 if rank < 3 else 3)), draw(st.sampled_from([1, 1, 2, 3]))
        dilation, padding = draw(st.sampled_from(dilations)), draw(st.integers(0, 3))
        least = max(1, dilation * (kernel - 1) + 1 - 2 * padding)
        axes.append((kernel, stride, padding, dilation, least + draw(st.integers(0, 12 if rank < 3 else 3))))
    *settings, extent = zip(*axes, strict=True)
    return Geometry(*settings, (0,) * rank), extent


@examples(150)
@given(
    st.sampled_from([BATCH, FROZEN, GROUP, INSTANCE]),
    st.sampled_from(list(ACTIVATIONS)),
    st.tuples(st.integers(1, 3), channel_counts, extents),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    poisons,
    seeds,
)
def test_norms(kind, name, sizes, present, poison, seed):
    start(seed)
    shape, channels = (*sizes[:2], *sizes[2]), sizes[1]
    assume(torch.Size(sizes[2]).numel() > 3)
    divisors = [count for count in range(1, channels + 1) if channels % count == 0]
    groups = divisors[seed % len(divisors)] if kind == GROUP else 0
    x = poisoned(torch.randn(shape) * 2 + 1, poison)
    weight, bias = (torch.randn(channels) if wanted else None for wanted in present[:2])
    residual = torch.randn(shape) if present[2] and name in ("none", "relu") else None
    slope = torch.rand(channels if seed % 2 else 1) if name == "prelu" else None
    running = (torch.randn(channels), torch.rand(channels) + 0.5) if kind in (BATCH, FROZEN) else (None, None)
    wanted = [value if value is None else value.double() for value in running]
    epilogue = dataclasses.replace(epilogue_of(name), residual=None if residual is None else "residual")
    layer = norm.NormLayer(FusedNorm(kind, None, None, None, 1e-3, epilogue, groups, momentum=0.3))
    assert layer.fits(x, residual, slope, weight, bias, *running)

    def reference(x, weight, bias, slope, residual):
        if kind in (BATCH, FROZEN):
            z = F.batch_norm(x, *wanted, weight, bias, kind == BATCH, 0.3, 1e-3)
        else:  # torch's own backward wants both or neither
            gain = x.new_ones(channels) if weight is None else weight
            z = F.group_norm(x, groups or channels, gain, x.new_zeros(channels) if bias is None else bias, 1e-3)
        return layer.fused.epilogue.apply(z, residual, slope)

    # At a NaN, torch's derivatives of these differ between its vector code and its scalar code.
    gradients = poison is None or (name not in ("hardtanh", "hardswish", "hardsigmoid", "elu") and kind != FROZEN)
    assume(poison is None or kind != FROZEN or poison != poison or name in ("none", "relu", "leaky_relu"))
    tensors = x, weight, bias, slope, residual
    assert_like_torch(
        lambda *t: norm.NativeNorm.apply(*t, layer, running), reference, tensors, seed, 1e-4, 1, gradients
    )
    for got, want in zip(running, wanted, strict=True):
        if got is not None:
            assert_matches(got, want)


@pytest.mark.parametrize("kind", [BATCH, GROUP])
def test_a_large_mean_costs_no_precision(kind):
    start(0)
    x = torch.randn(2, 12, 90, 90) + 1000
    layer = norm.NormLayer(FusedNorm(kind, None, None, None, 1e-5, groups=3 * (kind == GROUP)))
    assert_like_torch(
        lambda x: norm.NativeNorm.apply(x, None, None, None, None, layer, (None, None)),
        lambda x: layer.fused.normalize(x, None, None),
        [x],
        0,
    )


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name not in ("none", "prelu")])
@examples(12)
@given(channel_counts, st.integers(1, 40), st.sampled_from([1, 4, 100]), seeds)
def test_activations(name, channels, pixels, scale, seed):
    start(seed)
    epilogue = epilogue_of(name)
    x, grad = torch.randn(2, 2, channels, pixels)
    x *= scale
    x.view(-1)[:5] = torch.tensor([0, -3, 3, -0.5, 1.5])[: x.numel()]  # every kink
    native = abi.activation(epilogue)
    assert_like_torch(
        lambda x: activation.NativeActivation.apply(x.contiguous(), epilogue, native),
        epilogue.apply,
        [x],
        seed,
        floor=1,
    )
    x.requires_grad_()
    (want,) = torch.autograd.grad(epilogue.apply(x), x, grad)
    dz, sums = activation.backward(native, laid_out(x.detach(), seed), laid_out(grad, seed // 4), sums=True)
    assert_matches(dz, want, floor=1)
    assert_matches(sums, want.sum((0, 2)), floor=1)
    assert activation.forward(native, torch.full((channels,), torch.nan)).isnan().all()


@examples(100)
@given(windows(), st.integers(1, 3), channel_counts, poisons, seeds)
def test_depthwise(sliding, batch, channels, poison, seed):
    start(seed)
    geometry = Geometry(**{**vars(sliding[0]), "groups": channels})
    x = poisoned(torch.randn(batch, channels, *sliding[1]), poison)
    weight, bias = torch.randn(channels, 1, *geometry.kernel), torch.randn(channels) if seed % 3 else None
    plan = depthwise.DepthwisePlan(geometry, x.shape)
    assert plan.fits(x, weight, bias)
    assert_like_torch(
        lambda *tensors: depthwise.NativeDepthwise.apply(*tensors, plan),
        lambda *tensors: torch.convolution(*tensors, *geometry.arguments),
        (x, weight, bias),
        seed,
        floor=1,
    )


@examples(80)
@given(windows((2, 3), (1,)), st.booleans(), channel_counts, poisons, seeds)
def test_max_pool(sliding, ceil_mode, channels, poison, seed):
    start(seed)
    old, extent = sliding
    padding = tuple(min(pad, taps // 2) for pad, taps in zip(old.padding, old.kernel, strict=True))
    geometry = Geometry(**{**vars(old), "padding": padding})
    x = poisoned(torch.randn(2, channels, *map(max, extent, old.kernel)).round(), poison)  # with many ties
    plan, pool = max_pool.PoolingPlan(geometry, ceil_mode, x.shape), F.max_pool2d if old.rank == 2 else F.max_pool3d
    assert plan.usable
    assert_like_torch(
        lambda x: max_pool.NativeMaxPool.apply(x, plan),
        lambda x: pool(x, old.kernel, old.stride, padding, ceil_mode=ceil_mode),
        [x],
        seed,
    )


@pytest.mark.parametrize(
    ("name", "rank", "arguments"),
    [
        ("avg_pool2d", 2, (3, 2, 1, True, False)),
        ("avg_pool3d", 3, ((2, 3, 2), None, 1, True)),
        ("adaptive_avg_pool2d", 2, ((5, None),)),
        ("interpolate", 2, (None, 1.7)),
        ("interpolate", 2, ((9, 4), None, "bilinear", True)),
        ("interpolate", 3, (None, (2, 1.5, 2), "trilinear", False)),
        ("pad", 2, ((2, 1, 0, 2), "reflect")),
        ("pad", 3, ((1, 1, 2, 0, 0, 1), "circular")),
        ("pad", 2, ((0, 3),)),
    ],
)
@examples(10)
@given(st.lists(st.integers(3, 7), min_size=3, max_size=3), channel_counts, poisons, seeds)
def test_resample(name, rank, arguments, extent, channels, poison, seed):
    start(seed)
    x = poisoned(torch.randn(2, channels, *extent[:rank]), poison)
    lines = resample._LINES[name](rank, *arguments)
    assert_like_torch(
        lambda x: resample.resample(x, lines), lambda x: getattr(F, name)(x.float(), *arguments).double(), [x], seed
    )


def check_weight_gradient(geometry, extent, batch, groups, outputs, inputs, threads, winograd, poison, seed):
    start(seed)
    geometry = Geometry(**{**vars(geometry), "groups": groups})
    x = poisoned(torch.randn(batch, groups * inputs, *extent), poison)
    weight = torch.zeros(groups * outputs, inputs, *geometry.kernel, dtype=torch.float64, requires_grad=True)
    y = torch.convolution(x.double(), weight, None, *geometry.arguments)
    grad = torch.randn(y.shape)
    (want,) = torch.autograd.grad(y, weight, grad.double())
    sliding = abi.window(geometry, batch, extent, y.shape[2:])
    kernel = WeightGradient(sliding, groups, outputs, inputs, threads, winograd)
    got = kernel(laid_out(x, seed), laid_out(grad, seed // 4), weight.shape)
    assert_matches(got, want, 5e-5, floor=1)
    return kernel


@examples(120)
@given(
    windows(),
    st.integers(1, 3),
    st.sampled_from([1, 1, 3]),
    channel_counts,
    channel_counts,
    st.integers(1, 5),
    poisons,
    seeds,
)
def test_weight_gradient(sliding, batch, groups, outputs, inputs, threads, poison, seed):
    check_weight_gradient(*sliding, batch, groups, outputs, inputs, threads, False, poison, seed)


@examples(60)
@given(
    windows((1,)),
    st.tuples(*[st.integers(3, 14)] * 2),
    st.integers(0, 2),
    channel_counts,
    channel_counts,
    poisons,
    seeds,
)
def test_winograd_weight_gradient(deep, extent, padding, outputs, inputs, poison, seed):
    old, (depth,) = deep
    geometry = Geometry(
        (*old.kernel, 3, 3), (*old.stride, 1, 1), (*old.padding, padding, 1), (*old.dilation, 1, 1), (0, 0, 0)
    )
    sizes = (depth, *extent), 2, 1 + seed % 2, outputs, inputs, 1 + seed % 3
    assert check_weight_gradient(geometry, *sizes, True, poison, seed).winograd


@pytest.mark.parametrize(("kernel", "winograd"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize(("outputs", "inputs", "side"), [(20, 18, 60), (300, 150, 5)])
def test_weight_gradient_in_many_steps_parts_and_blocks(kernel, winograd, outputs, inputs, side):
    geometry = Geometry((kernel,) * 2, (1, 1), (kernel // 2,) * 2, (1, 1), (0, 0))
    check_weight_gradient(geometry, (side, side), 2, 1, outputs, inputs, 3, winograd, None, 0)


@examples(150)
@given(
    windows(),
    st.tuples(st.integers(1, 3), st.sampled_from([1, 1, 1, 2]), channel_counts, channel_counts),
    st.tuples(*[st.booleans()] * 4),
    poisons,
    seeds,
)
def test_convolution(sliding, sizes, options, poison, seed):
    (old, extent), (batch, groups, outputs, inputs) = sliding, sizes
    if seed % 5 == 0 and old.rank > 1:  # one for Winograd's algorithm
        old = Geometry(*[(value,) * old.rank for value in (3, 1, 1, 1, 0)])
        extent, outputs, inputs = [length + 3 for length in extent], outputs + 16, inputs + 16
    check_convolution(old, extent, batch, groups, outputs, inputs, *options, poison, seed)


@examples(60)
@given(windows(), st.sampled_from([2, 4, 8, 16]), st.integers(8, 11), st.tuples(*[st.booleans()] * 4), poisons, seeds)
def test_convolution_with_groups_that_fit_in_a_vector(sliding, members, groups, options, poison, seed):
    check_convolution(*sliding, 2, groups, members, members, *options, poison, seed)


def check_convolution(old, extent, batch, groups, outputs, inputs, transposed, relu, biased, summed, poison, seed):
    start(seed)
    assume(groups == 1 or outputs * inputs > 1)
    extra = tuple(seed % step for step in old.stride) if transposed else old.output_padding
    geometry = Geometry(**{**vars(old), "groups": groups, "transposed": transposed, "output_padding": extra})
    x = poisoned(torch.randn(batch, groups * inputs, *extent), poison)
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight, bias = torch.randn(*channels, *old.kernel), torch.randn(groups * outputs) if biased else None
    if seed % 3 == 0:
        weight = laid_out(weight, 0)
    plan = convolution.ConvolutionPlan(geometry, weight.shape, relu, x.shape, 2)
    assume(plan.output_shape is not None)
    residual = torch.randn(plan.output_shape) if summed else None
    assert plan.fits(x, weight, bias, residual)
    with torch.no_grad():
        passed = ~(plan.forward(x, weight, bias, residual) <= 0)

    def reference(x, weight, bias, residual):
        z = torch.convolution(x, weight, bias, *geometry.arguments) + (residual if summed else 0)
        if not relu:
            return z
        assert_matches(z.where(passed, 0), z.relu())
        return z.where(passed, 0)  # rounding may flip the ReLU of a number near zero

    tensors = x, weight, bias, residual
    assert_like_torch(
        lambda *t: convolution.NativeConvolution.apply(*t, plan), reference, tensors, seed, 5e-5, 1, poison is None
    )


@pytest.mark.parametrize(
    ("geometry", "extent"),
    [
        (Geometry((3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1), (0, 0, 0)), (1, 4, 4)),
        (Geometry((3, 3, 3), (2, 2, 2), (1, 1, 1), (1, 1, 1), (0, 0, 0)), (2, 5, 4)),
        (Geometry((3, 3), (1, 1), (6, 6), (6, 6), (0, 0)), (4, 7)),
        (Geometry((1, 1), (1, 1), (0, 0), (1, 1), (0, 0)), (1, 1)),
    ],
)
@examples(4)
@given(st.tuples(*[st.booleans()] * 3), seeds)
def test_convolution_of_an_image_smaller_than_its_kernel(geometry, extent, options, seed):
    check_convolution(geometry, extent, 2, 1, 20, 17, False, *options, None, seed)


@examples(10)
@given(channel_counts, channel_counts, st.integers(1, 30), st.booleans(), seeds)
def test_linear(outputs, inputs, rows, biased, seed):
    start(seed)
    plan = convolution.ConvolutionPlan(pointwise(1), (outputs, inputs, 1), False, (1, inputs, 2 * rows), 2)
    tensors = torch.randn(2, rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs) if biased else None
    assert_like_torch(lambda *t: linear.NativeLinear.apply(*t, plan), F.linear, tensors, seed, floor=1)


@examples(25)
@given(st.integers(1, 3), channel_counts, extents, poisons, seeds)
def test_scale(batch, channels, extent, poison, seed):
    start(seed)
    x, scale = torch.randn(batch, channels, *extent, 2), torch.randn(batch, channels, *[1] * len(extent), 1)
    assert_like_torch(excitation.NativeScale.apply, torch.mul, (poisoned(x, poison), scale), seed, floor=1)


@examples(15)
@given(st.sampled_from(["pixel_shuffle", "pixel_unshuffle"]), st.integers(1, 3), channel_counts, poisons, seeds)
def test_pixel_shuffle(name, factor, channels, poison, seed):
    start(seed)
    x = poisoned(torch.randn(2, channels * factor**2, 2 * factor, 3 * factor), poison)
    shuffle = shuffles.NativeShuffle.apply
    assert_like_torch(lambda x: shuffle(x, name, factor), lambda x: getattr(F, name)(x, factor), [x], seed, 0)


@examples(100)
@given(st.sampled_from([1, 3, 37, 700]), channel_counts, st.booleans(), st.booleans(), poisons, seeds)
def test_layer_norm(rows, channels, has_weight, has_bias, poison, seed):
    start(seed)
    channels += 2  # fewer have no gradient to speak of
    x = poisoned(torch.randn(2, rows, channels) + 30 * (seed % 3 == 0), poison)
    vectors = [torch.randn(channels) if present else None for present in (has_weight, has_bias)]
    assert_like_torch(
        lambda x, weight, bias: layer_norm.NativeLayerNorm.apply(x, weight, bias, 1e-2),
        lambda x, weight, bias: F.layer_norm(x, (channels,), weight, bias, 1e-2),
        [x, *vectors],
        seed,
        tolerance=1e-4,
    )


@examples(30)
@given(st.sampled_from([1, 5, 60]), st.integers(130, 150), st.integers(130, 150), st.booleans(), poisons, seeds)
def test_a_large_pointwise_weight_is_read_where_it_lies(pixels, inputs, outputs, has_bias, poison, seed):
    start(seed)
    x, weight = torch.randn(2, inputs, pixels).relu(), poisoned(torch.randn(outputs, inputs, 1), poison)
    plan = convolution.ConvolutionPlan(pointwise(1), weight.shape, False, x.shape, 1)
    assert repacked._reads_live(pointwise(1), weight, x.shape)
    assert_like_torch(
        lambda *given: convolution.NativeConvolution.apply(*given, plan),
        lambda x, weight, bias, residual: F.conv1d(x, weight, bias) + residual,
        [x, weight, torch.randn(outputs) if has_bias else None, torch.randn(2, outputs, pixels)],
        seed,
    )
