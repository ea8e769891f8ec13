"""Each inference kernel against torch, over every tail size, with NaN and infinity, at any number of threads."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from autolayout.implementations.native import abi, library
from autolayout.implementations.native.ops import convolution, moves, pools
from autolayout.implementations.native.ops.weights import ConvolutionWeights
from autolayout.implementations.native.planner import bands, executable
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import WorkSize
from autolayout.implementations.native.planner.elementwise import elementwise
from autolayout.implementations.native.planner.region import Region, RegionStep
from autolayout.implementations.native.planner.values import Input, new_tensor
from autolayout.implementations.patterns.epilogue import Epilogue
from autolayout.implementations.patterns.geometry import Geometry
from tests.support import assert_close

pytestmark = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))
PARAMETERS = {"hardtanh": (-0.5, 1.5), "leaky_relu": (0.2,), "elu": (0.7,)}
channels = st.one_of(st.integers(1, 20), st.integers(1, 100))
epilogues = st.sampled_from(abi.ACTIVATIONS).map(lambda name: Epilogue(None, name, PARAMETERS.get(name, ())))
runs = st.tuples(
    st.sampled_from(["dense", "slice", "nchw"]),
    st.sampled_from([None, None, math.nan, math.inf, -math.inf]),
    st.integers(0, 1 << 16),
)


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def images(run, *shape):
    layout, poison, seed = run
    torch.manual_seed(seed)
    x = torch.randn(shape[0], *shape[2:], shape[1] + 5 * (layout == "slice"))[..., -shape[1] :].movedim(-1, 1)
    if poison is not None:
        x[tuple(torch.randint(size, ()) for size in shape)] = poison
    return x.contiguous() if layout == "nchw" else x


def natively(plan, *tensors, may_decline=False):
    """The result of a one-step region, on one to three threads, or None if it declined."""

    def declined(*tensors):
        assert may_decline

    step = RegionStep(tuple(range(len(tensors))), lambda builder, weights, *values: plan(builder, *values), declined)
    torch.set_num_threads(1 + torch.initial_seed() % 3)
    executable.shared_arenas().clear()  # so that a sanitizer sees the arena's exact size
    (result,) = Region(len(tensors), [step], [len(tensors)])(*tensors)
    torch.set_num_threads(1)
    return result


def operator(planner, x, *args, may_decline=False, **kwargs):
    return natively(lambda b, x: planner(b, b.operand(x), *args, **kwargs), x, may_decline=may_decline)


def assert_like(got, want):
    """Torch's own kernels differ in whether an infinity becomes NaN, but not in which results are finite."""
    assert got.shape == want.shape and torch.equal(got.isfinite(), want.isfinite())
    assert_close(got.nan_to_num(0, 0, 0), want.float().nan_to_num(0, 0, 0), 2e-5)


def check_convolution(geometry, shape, outputs, epilogue, has_residual, run):
    x, groups = images(run, *shape), geometry.groups
    sides = (shape[1], outputs // groups) if geometry.transposed else (outputs, shape[1] // groups)
    weight = torch.randn(*sides, *geometry.kernel) / math.sqrt(shape[1] // groups * math.prod(geometry.kernel))
    bias = torch.randn(outputs)
    try:
        plain = torch.convolution(x.double().contiguous(), weight.double(), bias.double(), *geometry.arguments)
    except RuntimeError:
        assume(False)
    assume(plain.numel())
    residual = [torch.randn(plain.shape)] * has_residual
    weights = ConvolutionWeights(weight, bias, geometry)

    def plan(builder, *values):
        x, *rest = map(builder.operand, values)
        return convolution.convolve(builder, weights, x, *(rest or [None]), abi.activation(epilogue))

    assert_like(natively(plan, x, *residual), epilogue.apply(plain, *residual))
    return weights


@st.composite
def geometries(draw, transposed=False):
    rank, axes = draw(st.integers(1, 3)), []
    for _ in range(rank):
        kernel, stride = draw(st.sampled_from([1, 2, 3, 3, 5, 7][: 4 if rank == 3 else 6])), draw(st.integers(1, 3))
        dilation, padding = draw(st.sampled_from([1, 1, 1, 2, 3])), draw(st.integers(0, 3))
        extra = draw(st.integers(0, stride - 1)) if transposed else 0
        least = 1 + 2 * padding // stride if transposed else max(1, dilation * (kernel - 1) + 1 - 2 * padding)
        axes.append((kernel, stride, padding, dilation, extra, least + draw(st.integers(0, 60 // rank**3))))
    *settings, extent = zip(*axes, strict=True)
    return settings, extent


@examples(200)
@given(
    st.booleans(),
    st.data(),
    st.tuples(st.integers(1, 4), channels, channels),
    st.sampled_from([1, 1, 1, 2, 3]),
    epilogues,
    st.booleans(),
    runs,
)
def test_dense_grouped_and_transposed_convolutions(transposed, data, sizes, groups, epilogue, has_residual, run):
    (settings, extent), (batch, inputs, outputs) = data.draw(geometries(transposed)), sizes
    geometry = Geometry(*settings, groups, transposed)
    check_convolution(geometry, (batch, inputs * groups, *extent), outputs * groups, epilogue, has_residual, run)


@examples(200)
@given(
    geometries(),
    st.integers(1, 2),
    st.integers(2, 50),
    st.sampled_from([1, 1, 1, 2, 2, 3]),
    epilogues,
    st.booleans(),
    runs,
)
def test_depthwise_convolutions(window, batch, width, filters, epilogue, has_residual, run):
    geometry, shape = Geometry(*window[0], width), (batch, width, *window[1])
    weights = check_convolution(geometry, shape, width * filters, epilogue, has_residual, run)
    assert weights.depthwise is not None


@examples(150)
@given(st.booleans(), st.data(), st.integers(0, 4), st.integers(0, 9), epilogues, st.booleans(), runs)
def test_groups_that_fit_in_a_vector(transposed, data, power, more_groups, epilogue, has_residual, run):
    ((kernel, stride, padding, dilation, extra), extent) = data.draw(geometries(transposed))
    if transposed:
        stride, extra = (1,) * len(extent), (0,) * len(extent)
    members = min(2**power, library.lanes())
    groups = max(2, library.lanes() // members) + more_groups
    geometry, width = Geometry(kernel, stride, padding, dilation, extra, groups, transposed), groups * members
    assert check_convolution(geometry, (2, width, *extent), width, epilogue, has_residual, run).depthwise is not None


@examples(40)
@given(geometries(), st.integers(2, 4), st.integers(1, 2), epilogues, st.booleans(), runs)
def test_convolutions_to_few_channels(window, vectors, outputs, epilogue, has_residual, run):
    shape = (2, vectors * 16, *window[1])
    assert check_convolution(Geometry(*window[0]), shape, outputs, epilogue, has_residual, run).narrow


@examples(12)
@given(st.sampled_from([1, 3]), st.integers(577, 1300), st.sampled_from([3, 24, 58]), epilogues, runs)
def test_sums_that_are_done_in_chunks(taps, inputs, outputs, epilogue, run):
    geometry = Geometry((taps,), (1,), (taps // 2,), (1,), (0,))
    check_convolution(geometry, (2, inputs // 16 * 16 if outputs == 3 else inputs, 201), outputs, epilogue, True, run)


@examples(80)
@given(
    st.tuples(st.integers(1, 3), channels, st.integers(1, 40), st.integers(1, 20)),
    st.tuples(st.integers(2, 70), channels, st.booleans()),
    st.tuples(st.sampled_from([1, 3, 5]), st.integers(1, 3), st.integers(0, 6), st.integers(1, 2)),
    st.sampled_from([0.001, 0.02, 0.4]),
    epilogues,
    runs,
)
def test_bottlenecks_by_bands_of_rows(shape, widths, window, band, epilogue, run):
    (middle, outputs, projects), (taps, _, padding, gap), x = widths, window, images(run, *shape)
    assume(min(shape[2:]) + 2 * padding > gap * (taps - 1))
    point, filters = (
        Geometry((1, 1), (1, 1), (0, 0), (1, 1), (0, 0)),
        Geometry(*zip(window, window, strict=True), (0, 0), middle),
    )
    layers = [(point, shape[1], middle), (filters, 1, middle), (point, middle, outputs)][: 2 + projects]
    want, packed, activation = x.double(), [], abi.activation(epilogue)
    for geometry, inputs, count in layers:
        weight = torch.randn(count, inputs, *geometry.kernel) / math.sqrt(inputs * math.prod(geometry.kernel))
        bias = torch.randn(count)
        plain = torch.convolution(want.contiguous(), weight.double(), bias.double(), *geometry.arguments)
        residual = torch.randn(plain.shape)
        want = epilogue.apply(plain, residual if len(packed) == 2 else None)
        packed.append(ConvolutionWeights(weight, bias, geometry))

    def plan(builder, x, residual):
        x, residual = map(builder.operand, (x, residual))
        for index, weights in enumerate(packed):
            x = convolution.convolve(builder, weights, x, residual if index == 2 else None, activation)
        return x

    with pytest.MonkeyPatch.context() as patch:
        joined, real = [], bands._joined
        patch.setattr(bands, "_LEAST_EXPANDED", 0)
        patch.setattr(bands, "_BAND", band)
        patch.setattr(bands, "_joined", lambda *calls: joined.append(calls[-1] is not None) or real(*calls))
        assert_like(natively(plan, x, residual), want)
    assert joined == [projects]


@examples(60)
@given(
    st.booleans(),
    st.tuples(st.integers(1, 3), st.integers(64, 600), st.integers(1, 14), st.integers(1, 14)),
    st.tuples(st.integers(1, 2), st.integers(2, 9), st.sampled_from([1, 1, 2]), st.integers(17, 70)),
    epilogues,
    st.booleans(),
    runs,
)
def test_windows_that_lie_mostly_in_the_padding(transposed, shape, layer, epilogue, has_residual, run):
    stride, gap, groups, outputs = layer
    geometry = Geometry((3, 2), (stride,) * 2, (gap,) * 2, (gap,) * 2, (0, 0), groups, transposed)
    shape = (shape[0], shape[1] * groups, *shape[2:])
    check_convolution(geometry, shape, outputs * groups, epilogue, has_residual, run)


def test_the_padding_of_a_widely_dilated_convolution_is_not_multiplied():
    geometry = Geometry((3, 3), (1, 1), (12, 12), (12, 12), (0, 0))
    weights, builder = ConvolutionWeights(torch.randn(64, 64, 3, 3), None, geometry), Builder()
    convolution.convolve(builder, weights, builder.operand(Input(0, (1, 64, 20, 20), (25600, 1, 1280, 64))))
    name, arguments = builder.calls[-1].resolved(builder, WorkSize(1, 1))
    assert name == "al_conv" and arguments.skips_padding


def test_a_depthwise_residual_is_not_lost_where_bands_would_run(monkeypatch):
    monkeypatch.setattr(bands, "_LEAST_EXPANDED", 0)
    x, residual = torch.randn(1, 8, 9, 9), torch.randn(1, 24, 9, 9)
    first, second = torch.randn(24, 8, 1, 1), torch.randn(24, 1, 3, 3)
    expand = ConvolutionWeights(first, None, Geometry((1, 1), (1, 1), (0, 0), (1, 1), (0, 0)))
    filters = ConvolutionWeights(second, None, Geometry((3, 3), (1, 1), (1, 1), (1, 1), (0, 0), 24))

    def plan(builder, x, residual):
        x, residual = map(builder.operand, (x, residual))
        return convolution.convolve(builder, filters, convolution.convolve(builder, expand, x), residual)

    want = torch.conv2d(torch.conv2d(x, first), second, padding=1, groups=24) + residual
    assert_like(natively(plan, x, residual), want)


def test_winograd_with_dilation():
    seen = set()

    @examples(50)
    @example((), (2, 64, 16, 16), (64, 1, False), (2, 2, 2), Epilogue(None, "relu", ()), ("dense", None, 0))
    @given(
        st.sampled_from([(), (), (3,)]),
        st.tuples(st.integers(1, 2), st.integers(32, 100), st.integers(9, 33), st.integers(9, 33)),
        st.tuples(st.integers(32, 100), st.integers(0, 1), st.booleans()),
        st.tuples(*[st.integers(1, 4)] * 3),
        epilogues,
        runs,
    )
    def check(depth, shape, layer, gaps, epilogue, run):
        (outputs, is_padded, transposed), rank = layer, 2 + len(depth)
        gaps = gaps[:rank]
        pads = (*gaps[:-2], *[gap * is_padded for gap in gaps[-2:]])
        geometry = Geometry((*depth, 3, 3), (1,) * rank, pads, gaps, (0,) * rank, 1, transposed)
        shape = (*shape[:2], *[5] * len(depth), *shape[2:])
        if check_convolution(geometry, shape, outputs, epilogue, True, run)._winograd:
            seen.add(gaps[-2:])

    check()
    assert len(seen - {(1, 1)}) > 3


def test_winograd_with_other_kernels():
    ranks = set()

    @examples(80)
    @given(
        st.lists(
            st.tuples(st.sampled_from([1, 1, 2, 3, 5, 6, 11]), st.integers(0, 2), st.integers(1, 2)),
            min_size=1,
            max_size=3,
        ).filter(lambda axes: math.prod(taps for taps, _, _ in axes) <= 36),
        st.tuples(st.integers(1, 2), st.integers(48, 90), st.integers(48, 90), st.integers(1, 2), st.integers(3, 9)),
        st.booleans(),
        epilogues,
        runs,
    )
    def check(axes, sizes, transposed, epilogue, run):
        (kernel, pads, gaps), (batch, inputs, outputs, groups, spare) = zip(*axes, strict=True), sizes
        pads = tuple(min(pad, taps) for pad, taps in zip(pads, kernel, strict=True))
        geometry = Geometry(kernel, (1,) * len(axes), pads, gaps, (0,) * len(axes), groups, transposed)
        extent = [(taps - 1) * gap + 2 + spare * (4 - len(axes)) for taps, _, gap in axes]
        weights = check_convolution(geometry, (batch, inputs * groups, *extent), outputs * groups, epilogue, True, run)
        if (1, 4) in weights._winograd:
            ranks.add(len(axes))

    check()
    assert ranks == {1, 2, 3}


def test_winograd():
    seen, rest = set(), (Epilogue(None, "relu", ()), ("dense", None, 0))

    # Small tiles win only on thin images, so these examples make sure of both tile sizes at every vector width.
    @examples(80)
    @example((), (3, 64, 4, 22), (64, 0, False, True), 1, *rest)
    @example((), (3, 64, 4, 22), (64, 0, False, True), 2, *rest)
    @example((), (3, 64, 20, 20), (64, 1, False, True), 1, *rest)
    @example((), (3, 64, 20, 20), (64, 1, False, True), 2, *rest)
    @given(
        st.sampled_from([(), (), (1,), (3,)]),
        st.tuples(st.integers(1, 3), st.integers(16, 150), st.integers(3, 23), st.integers(3, 23)),
        st.tuples(st.integers(16, 150), st.integers(0, 2), st.booleans(), st.booleans()),
        st.sampled_from([1, 1, 2, 3]),
        epilogues,
        runs,
    )
    def check(depth, shape, layer, groups, epilogue, run):
        (outputs, padding, transposed, has_residual), rank = layer, 2 + len(depth)
        ones, pads = (1,) * rank, (*[taps // 2 for taps in depth], padding, padding)
        geometry = Geometry((*depth, 3, 3), ones, pads, ones, (0,) * rank, groups, transposed)
        shape = (shape[0], shape[1] * groups, *[2] * len(depth), *shape[2:])
        weights = check_convolution(geometry, shape, outputs * groups, epilogue, has_residual, run)
        seen.update((tile.width, groups > 1) for tile in weights._winograd)

    check()
    assert seen == {(2, False), (4, False), (2, True), (4, True)}


@pytest.mark.parametrize("name", abi.ACTIVATIONS)
def test_activations_over_their_whole_range(name):
    epilogue, powers = Epilogue(None, name, PARAMETERS.get(name, ())), torch.logspace(-30, 30, 601)
    x = torch.cat([torch.linspace(-100, 100, 4001), powers, -powers, torch.tensor([math.nan, math.inf, -math.inf])])

    def plan(builder, x):
        x = builder.operand(x)
        out = new_tensor(1, x.shape[1], ())
        builder.calls.append(elementwise(out.buffer, x.buffer, activation=abi.activation(epilogue)))
        return out

    want = epilogue.apply(x[None].double()).float()
    torch.testing.assert_close(natively(plan, x[None]), want, rtol=2e-6, atol=3e-6, equal_nan=True)


@examples(100)
@given(
    st.tuples(st.integers(1, 3), channels, st.one_of(st.integers(1, 300), st.integers(1, 5000))),
    st.tuples(*[st.sampled_from([0, 1, 2])] * 2),
    epilogues,
    runs,
)
def test_elementwise(shape, kinds, epilogue, run):
    x = images(run, *shape)
    factor, term = (torch.randn(*shape[:2], 1 if kind == 1 else shape[2]) for kind in kinds)

    def plan(builder, *values):
        x, *others = map(builder.operand, values)
        out, blocks = (
            new_tensor(*shape[:2], shape[2:]),
            [v.buffer if k else None for v, k in zip(others, kinds, strict=True)],
        )
        builder.calls.append(elementwise(out.buffer, x.buffer, *blocks, abi.activation(epilogue)))
        return out

    want = x.double() * (factor if kinds[0] else 1) + (term if kinds[1] else 0)
    assert_like(natively(plan, x, factor, term), epilogue.apply(want))


extents = st.one_of(st.tuples(*[st.integers(1, 17)] * 2), st.tuples(*[st.integers(1, 6)] * 3))


@examples(200)
@given(st.data(), st.tuples(st.integers(1, 3), channels), extents, runs)
def test_pooling(data, sizes, extent, run):
    x, name = images(run, *sizes, *extent), data.draw(st.sampled_from(["max", "avg", "adaptive_max", "adaptive_avg"]))
    name, numbers = (
        f"{name}_pool{len(extent)}d",
        lambda low, high: data.draw(st.tuples(*[st.integers(low, high)] * len(extent))),
    )
    args, kwargs = [numbers(1, 4)], {}
    if "adaptive" not in name:
        args += [numbers(1, 3), tuple(data.draw(st.integers(0, taps // 2)) for taps in args[0])]
        kwargs = {key: data.draw(st.booleans()) for key in ["ceil_mode", "count_include_pad"][: 1 + ("avg" in name)]}
    try:
        want = getattr(F, name)(x.contiguous(), *args, **kwargs)
    except RuntimeError:
        assert operator(pools._PLANNERS[name], x, *args, may_decline=True, **kwargs) is None
        return
    is_small_volume = len(extent) == 3 and any(size < taps for size, taps in zip(extent, args[0], strict=True))
    got = operator(pools._PLANNERS[name], x, *args, may_decline=is_small_volume, **kwargs)
    if got is not None:
        assert_like(got, want)


@examples(150)
@given(
    st.data(),
    st.tuples(st.integers(1, 2), channels),
    extents,
    st.sampled_from(["constant", "reflect", "replicate", "circular"]),
    runs,
)
def test_padding(data, sizes, extent, mode, run):
    x, fill = images(run, *sizes, *extent), 1.5 if mode == "constant" else None
    least = -min(2, (min(extent) - 1) // 2) if fill else 0
    amounts = data.draw(st.tuples(*[st.integers(least, 3)] * (2 * len(extent))))
    try:
        want = F.pad(x.contiguous(), amounts, mode, fill)
    except RuntimeError:
        assert operator(moves._pad, x, amounts, mode, fill, may_decline=True) is None
    else:
        assert_like(operator(moves._pad, x, amounts, mode, fill), want)


@examples(200)
@given(st.data(), st.tuples(st.integers(1, 2), channels), extents, st.sampled_from([None, False, True]), runs)
def test_resizing(data, sizes, extent, align_corners, run):
    x = images(run, *sizes, *extent)
    mode = "nearest" if align_corners is None else ("bilinear", "trilinear")[len(extent) - 2]
    target = st.one_of(
        st.fixed_dictionaries({"size": st.tuples(*[st.integers(1, 30 if len(extent) == 2 else 9)] * len(extent))}),
        st.fixed_dictionaries({"scale_factor": st.sampled_from([1, 2, 2.0, 3])}),
    )
    kwargs = {**data.draw(target), "mode": mode, "align_corners": align_corners}
    got = operator(moves.interpolate, x, may_decline=run[1] is not None and mode != "nearest", **kwargs)
    if got is not None:
        assert_like(got, F.interpolate(x.contiguous(), **kwargs))


@examples(100)
@given(
    st.sampled_from(["pixel_shuffle", "pixel_unshuffle", "channel_shuffle"]),
    st.integers(1, 3),
    channels,
    st.integers(1, 5),
    runs,
)
def test_shuffles(name, factor, width, size, run):
    x = images(run, 2, width * factor**2, size * factor, 2 * factor)
    assert_like(operator(moves.PLANNERS[name], x, factor), getattr(F, name)(x.contiguous(), factor))


def test_nearest_resizing_rounds_as_torch_does_at_every_whole_factor():
    x = torch.randn(1, 2, 3, 2)
    for factor in range(1, 130):
        for target in ({"size": (3 * factor, 2)}, {"scale_factor": (float(factor), 1.0)}):
            for mode in ("nearest", "nearest-exact"):
                want = F.interpolate(x, mode=mode, **target)
                assert torch.equal(operator(moves.interpolate, x, mode=mode, **target), want), (target, mode)
