"""The product that skips zeros gives what the dense one gives, on packed weights and on the model's own."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from autolayout.implementations.native import abi, library
from autolayout.implementations.native.ops import convolution, live_convolution, sparsity
from autolayout.implementations.native.ops.weights import ConvolutionWeights
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.executable import Executable, shared_arenas
from autolayout.implementations.native.planner.strided import as_value
from autolayout.implementations.native.planner.values import Input
from autolayout.implementations.patterns.geometry import Geometry
from tests.implementations.native.test_kernels import assert_like, epilogues, examples

pytestmark = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))
ALWAYS, NEVER = 0.0, math.inf


def convolved(half_zero_time, is_live, x, weight, bias, *residual, stride=1, activation=abi.NO_ACTIVATION, threads=1):
    size = weight.shape[-1]
    groups = x.shape[1] // weight.shape[1]
    geometry = Geometry((size, size), (stride, stride), (size // 2, size // 2), (1, 1), (0, 0), groups, False)
    builder, inputs = Builder(), [x, *residual]
    operands = [builder.operand(Input(index, tensor.shape, tensor.stride())) for index, tensor in enumerate(inputs)]
    operands = [*operands, None][:2]
    if is_live:
        weights = live_convolution.live_weights(geometry, weight, bias)
        out = live_convolution.convolve_live(builder, weights, *operands, activation)
    else:
        weights = ConvolutionWeights(weight, bias, geometry)
        with mock.patch.object(convolution.tiles, "tiles_for", return_value=()):
            out = convolution.convolve(builder, weights, *operands, activation)
    with mock.patch.object(sparsity, "half_zero_time", return_value=half_zero_time):
        run = Executable(builder, len(inputs), [as_value(out)], threads)
    shared_arenas().clear()  # so that a sanitizer sees the arena's exact size
    record = torch.frombuffer(bytearray(weights.record if is_live else 1), dtype=torch.uint8)
    return run(inputs, record.data_ptr())[0]


@examples(150)
@given(
    st.booleans(),
    st.tuples(st.integers(1, 3), st.one_of(st.integers(1, 140), st.integers(250, 600)), st.integers(1, 15)),
    st.tuples(st.integers(5, 30), st.integers(0, 15), st.sampled_from([1, 1, 2])),
    st.sampled_from([(1, 1), (1, 1), (1, 2), (3, 1), (3, 2)]),
    st.sampled_from([0, 0.05, 0.5, 1]),
    st.tuples(epilogues, st.booleans(), st.booleans()),
    st.sampled_from([None, None, math.nan, math.inf]),
    st.integers(0, 1 << 16),
)
def test_both_products_give_equal_results(is_live, size, widths, window, density, options, poison, seed):
    torch.manual_seed(seed)
    (batch, inputs, side), (vectors, extra, groups), (kernel, stride) = size, widths, window
    epilogue, has_residual, taps_innermost = options
    outputs = groups * (vectors * library.lanes() + extra % library.lanes())
    x = torch.randn(batch, groups * inputs, side, side if kernel == 1 else 4)
    x = x.where(torch.rand_like(x) < density, 0)
    if poison is not None:
        x.view(-1)[seed % x.numel()] = poison
    weight, bias = torch.randn(outputs, inputs, kernel, kernel) / math.sqrt(inputs) / kernel, torch.randn(outputs)
    weight = weight if taps_innermost else weight.contiguous(memory_format=torch.channels_last)
    plain = F.conv2d(x.double(), weight.double(), bias.double(), stride, kernel // 2, groups=groups)
    residual = [torch.randn(plain.shape)] * has_residual
    settings = {"stride": stride, "activation": abi.activation(epilogue), "threads": 1 + seed % 3}
    sparse, dense = (convolved(time, is_live, x, weight, bias, *residual, **settings) for time in (ALWAYS, NEVER))
    assert_like(sparse, epilogue.apply(plain, *residual))
    torch.testing.assert_close(sparse, dense, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_zero_times_a_weight_that_is_not_finite_is_nan(is_live, poison):
    x, weight = torch.zeros(1, 100, 6, 6), torch.randn(192, 100, 1, 1)
    weight[37, 70] = poison
    assert torch.equal(convolved(ALWAYS, is_live, x, weight, None).isnan(), F.conv2d(x, weight).isnan())


@pytest.mark.parametrize("is_live", [False, True])
def test_zeros_are_skipped_where_there_are_enough(is_live):
    def is_skipped(half_zero_time, zeros):
        # Skipping leaves one trace: a sum that has underflowed to -0.0 stays so, and adding 0.0 would make it 0.0.
        x, weight = torch.full((1, 128, 8, 8), 1e-30), torch.full((192, 128, 1, 1), -1e-30)
        x[:, 128 - zeros :], weight[:, 128 - zeros :] = 0, 1
        return convolved(half_zero_time, is_live, x, weight, torch.full((192,), -0.0)).signbit().all()

    if not is_skipped(NEVER, 0):
        pytest.skip("without a fused multiply-add, no sum becomes -0.0")
    assert is_skipped(0.8, 80) and is_skipped(ALWAYS, 1)
    assert not is_skipped(0.8, 20) and not is_skipped(1.5, 80) and not is_skipped(NEVER, 127)


def test_measuring_the_gain_draws_no_random_numbers_and_survives_a_stopped_clock():
    before = torch.get_rng_state()
    assert 0 < sparsity.half_zero_time.__wrapped__() < math.inf
    assert torch.equal(torch.get_rng_state(), before)
    with mock.patch("time.perf_counter", return_value=1.0):
        assert sparsity.half_zero_time.__wrapped__() == NEVER
