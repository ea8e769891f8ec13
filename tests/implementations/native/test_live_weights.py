"""The convolution on live weights, against torch in float64, and the models that use it."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from autolayout.implementations.native import abi, library
from autolayout.implementations.native.ops.live_convolution import convolve_live, live_weights
from autolayout.implementations.native.planner import executable, region
from autolayout.implementations.patterns.geometry import Geometry, pointwise
from tests.implementations.native.test_kernels import (
    assert_like,
    channels,
    epilogues,
    examples,
    geometries,
    images,
    one_thread,  # noqa: F401
    runs,
)
from tests.support import assert_close, assert_fast, conv, forced, image, norm, operators, runners

pytestmark = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))
# Whether it has a bias, a norm, a gain, an offset, a scale and a residual, and whether the weight is in channels_last.
parts = st.tuples(*[st.booleans()] * 7)
GROUP_SIZES = [(1, 1), (1, 1), (1, 2), (1, 3), (2, 2), (4, 4), (8, 8)]  # the channels that each takes, and gives


class Holder(SimpleNamespace):
    """Stands in for a PrepackedWeight."""

    __hash__ = object.__hash__


def check(geometry, shape, outputs, epilogue, parts, run):
    has_bias, has_norm, has_gain, has_offset, has_scale, has_residual, is_nhwc = parts
    x, depth = images(run, *shape), shape[1] // geometry.groups
    weight = torch.randn(outputs, depth, *geometry.kernel) / math.sqrt(depth * math.prod(geometry.kernel))
    if is_nhwc:
        weight = weight.movedim(1, -1).contiguous().movedim(-1, 1)
    present = has_bias, has_norm, has_norm, has_norm and has_gain, has_norm and has_offset
    vectors = [torch.rand(outputs) + 0.5 if is_present else None for is_present in present]
    scale = torch.randn(outputs) if has_scale else None
    weights = live_weights(geometry, weight, *vectors, 0.1, scale)
    assume(weights is not None)
    bias, *statistics = [None if vector is None else vector.double() for vector in vectors]
    want = torch.convolution(x.double().contiguous(), weight.double().contiguous(), bias, *geometry.arguments)
    if has_norm:
        want = F.batch_norm(want, *statistics, eps=0.1)
    if has_scale:
        want = want * scale.view(-1, *[1] * geometry.rank)
    inputs = [x, *[torch.randn(want.shape)] * has_residual]

    def plan(builder, weights, *values):
        x, *rest = map(builder.operand, values)
        return convolve_live(builder, weights, x, *(rest or [None]), abi.activation(epilogue))

    step = region.RegionStep(tuple(range(len(inputs))), plan, pytest.fail, Holder(value=weights))
    torch.set_num_threads(1 + torch.initial_seed() % 3)
    executable.shared_arenas().clear()  # so that a sanitizer sees the arena's exact size
    (got,) = region.Region(len(inputs), [step], [len(inputs)])(*inputs)
    torch.set_num_threads(1)
    assert_like(got, epilogue.apply(want, *inputs[1:]))


@examples(150)
@given(
    geometries(),
    st.tuples(st.integers(1, 4), channels, channels),
    st.sampled_from([1, 1, 2, 3]),
    epilogues,
    parts,
    runs,
)
def test_dense_and_grouped_convolutions(window, sizes, groups, epilogue, parts, run):
    (settings, extent), (batch, inputs, outputs) = window, sizes
    check(Geometry(*settings, groups), (batch, inputs * groups, *extent), outputs * groups, epilogue, parts, run)


@examples(150)
@given(
    st.integers(1, 3),
    st.sampled_from([1, 1, 2, 3, 5, 8, 9, 49, 300]),
    st.integers(1, 600),
    st.integers(1, 200),
    epilogues,
    parts,
    runs,
)
def test_pointwise_convolutions(batch, pixels, inputs, outputs, epilogue, parts, run):
    check(pointwise(1), (batch, inputs, pixels), outputs, epilogue, parts, run)


@examples(150)
@given(geometries(), st.integers(1, 3), st.integers(2, 40), st.sampled_from(GROUP_SIZES), epilogues, parts, runs)
def test_depthwise_convolutions_and_small_groups(window, batch, groups, sizes, epilogue, parts, run):
    (settings, extent), (inputs, outputs) = window, sizes
    check(Geometry(*settings, groups), (batch, inputs * groups, *extent), outputs * groups, epilogue, parts, run)


@pytest.mark.parametrize("name", ["0.weight", "1.weight", "1.running_var"])
@torch.no_grad()
def test_a_changing_depthwise_weight_that_is_not_finite_shows_as_in_torch(name):
    model, x = nn.Sequential(conv(20, 20, groups=20), norm(20), nn.ReLU(), conv(20, 8, 1)).eval(), image(1, 20, 4)
    fast, tensor = forced(model, x), model.state_dict()[name].view(-1)
    for _ in range(4):
        tensor[0] += 0.1
        assert_close(fast(x), model(x))
    assert cache_of(fast).sections[0].weights[0].keeps_changing
    assert torch_products(fast, x) == 0
    tensor[0] = math.nan
    assert_like(fast(x), model(x))


def late_layers():
    """Large weights at a small resolution."""
    layers = conv(64, 64), norm(64), nn.ReLU(), conv(64, 256, 1, bias=False), norm(256), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 100)).eval()


def cache_of(fast):
    return next(iter(runners(fast))).cache


def torch_products(fast, x):
    return sum(count for name, count in operators(fast, x).items() if "conv" in name or "linear" in name)


@torch.no_grad()
def test_layers_whose_time_is_reading_their_weights_keep_no_copy_unless_frozen():
    model, x = late_layers(), image(1, 64, 4)
    fast, frozen = forced(model, x), forced(model, x, cache_weights="frozen")
    assert_close(frozen(x), model(x))
    for tensor in model.state_dict().values():
        tensor.numpy()[...] *= 2
        assert_close(fast(x), model(x))
    assert cache_of(fast).nbytes() == cache_of(fast).rebuilds == 0 < cache_of(frozen).nbytes()
    assert_close(fast(larger := image(3, 64, 19)), model(larger))
    assert torch_products(fast, x) == 0
    assert_fast(fast)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["0.weight", "1.weight", "3.weight", "4.running_mean", "8.weight"])
@torch.no_grad()
def test_a_live_weight_that_is_not_finite_shows_as_in_torch(live_pair, name, poison):
    model, fast, x = live_pair
    tensor = model.state_dict()[name].view(-1)
    kept, tensor[0] = tensor[0].item(), poison
    try:
        assert_like(fast(x), model(x))
    finally:
        tensor[0] = kept


@pytest.fixture(scope="module")
def live_pair():
    model, x = late_layers(), image(1, 64, 1)
    return model, forced(model, x), x


class LayerScale(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.conv, self.view = conv(64, 256, 1), view
        self.gains = nn.Parameter(torch.randn(2, 256))
        self.register_buffer("row", torch.tensor(0))

    def forward(self, x):
        return self.conv(x) * self.view(self)


@pytest.mark.parametrize(
    ("view", "is_live"),
    [
        (lambda m: m.gains[1].reshape(1, -1, 1, 1), True),
        (lambda m: m.gains[:, :128].reshape(-1, 1, 1), False),  # which copies
        (lambda m: m.gains[m.row][:, None, None], True),  # a value picks it, so it is multiplied apart
        (lambda m: m.gains[0].exp().view(-1, 1, 1), False),
    ],
)
@torch.no_grad()
def test_a_convolution_with_a_layer_scale_follows_it_and_stays_live_unless_it_is_a_copy(view, is_live):
    model, x = LayerScale(view).eval(), image(1, 64, 4)
    fast = forced(model, x)
    assert_close(fast(x), model(x))
    assert (cache_of(fast).nbytes() == 0) == is_live
    for write in (lambda: model.row.fill_(1), lambda: model.gains.detach().numpy().__imul__(2)):
        write()
        assert_close(fast(x), model(x))
    assert_fast(fast)


def in_place(mine, theirs):
    mine.lerp_(theirs, 0.1)


def rebound(mine, theirs):
    mine.data = mine.data * 0.9 + theirs.data * 0.1


@pytest.mark.parametrize("update", [in_place, rebound])
@torch.no_grad()
def test_a_teacher_runs_natively_without_planning_again_and_is_packed_once_it_rests(update, monkeypatch):
    def build():
        layers = conv(8, 32, 7), norm(32), nn.ReLU(), conv(32, 32), norm(32), conv(32, 32, stride=2), norm(32)
        layers += conv(32, 32, 5, groups=32), norm(32)
        upward = nn.ConvTranspose2d(32, 24, 4, 2, 1), norm(24), nn.SiLU()
        return nn.Sequential(*layers, nn.ReLU(), norm(32), *upward, conv(24, 8, 1)).eval()

    def step():
        for mine, theirs in zip(model.parameters(), student.parameters(), strict=True):
            update(mine, theirs)
        assert_close(fast(x), copy.deepcopy(model)(x))

    model, student, x = build(), build(), image()
    fast = forced(model, x)
    for _ in range(3):
        step()
    rebuilds = cache_of(fast).rebuilds
    with monkeypatch.context() as patch:
        patch.setattr(region.Region, "_plan", pytest.fail)
        for _ in range(3):
            step()
    assert cache_of(fast).rebuilds == rebuilds and cache_of(fast).nbytes() == 0 == torch_products(fast, x)
    for _ in range(5):
        assert_close(fast(x), model(x))
    assert cache_of(fast).nbytes() > 0
    assert_fast(fast)
