"""LSTMs and GRUs, against torch."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from autolayout.implementations.native import library
from autolayout.implementations.native.ops import recurrence
from autolayout.implementations.native.planner import executable
from autolayout.implementations.native.planner.region import Region, RegionStep
from autolayout.implementations.native.planner.strided import Computed
from tests.implementations.native.test_kernels import assert_like, examples, one_thread  # noqa: F401
from tests.support import assert_fast, assert_same, operators, optimized_pair

pytestmark = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))


@examples(60)
@given(
    kind=st.sampled_from([nn.LSTM, nn.GRU]),
    units=st.sampled_from([1, 3, 8, 17, 48, 150]),
    sizes=st.tuples(st.sampled_from([1, 2, 25]), st.sampled_from([1, 2, 7]), st.sampled_from([1, 5, 16])),
    layers=st.integers(1, 2),
    flags=st.tuples(*[st.booleans()] * 4),
    threads=st.integers(1, 3),
    poison=st.sampled_from([None, None, math.nan, math.inf]),
)
@torch.no_grad()
def test_any_size_and_state(kind, units, sizes, layers, flags, threads, poison):
    bias, bidirectional, batch_first, is_transposed = flags
    module = kind(sizes[2], units, layers, bias, batch_first, bidirectional=bidirectional)
    x = torch.randn(sizes) if batch_first else torch.randn(sizes).transpose(0, 1)
    if poison is not None:
        x[-1, -1, 0] = poison
    shape = layers * (1 + bidirectional), sizes[0], units
    states = [torch.randn(shape[::-1]).permute(2, 1, 0) if is_transposed else torch.randn(shape) for _ in range(2)]
    states = states if kind is nn.LSTM else states[:1]
    weights = recurrence.RecurrentWeights(list(module.parameters()), 2 + len(states), bias, bidirectional)

    def plan(builder, _, *values):
        x, *states = map(builder.numbers, values)
        return Computed(recurrence.recur(builder, weights, x, states, batch_first))

    count = 1 + len(states)
    step = RegionStep(tuple(range(count)), plan, lambda *_: pytest.fail("it was declined"))
    torch.set_num_threads(threads)
    executable.shared_arenas().clear()  # so that a sanitizer sees the arena's exact size
    (got,) = Region(count, [step], [count])(x, *states)
    torch.set_num_threads(1)
    states = [state.double() for state in states]
    assert_like(got, module.double()(x.double(), states if kind is nn.LSTM else states[0])[0].float())


class Speech(nn.Module):
    def __init__(self, recurrent, uses_state=False):
        super().__init__()
        self.front, self.recurrent, self.uses_state = nn.Conv1d(8, 16, 3), recurrent, uses_state

    def forward(self, x):
        x = self.front(x)
        output, state = self.recurrent(x.transpose(1, 2) if self.recurrent.batch_first else x.permute(2, 0, 1))
        return (output, state) if self.uses_state else output


def runs_in_torch(fast, x):
    with torch.no_grad():
        return bool({"aten::lstm", "aten::gru"} & set(operators(fast, x)))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_model_runs_it_natively_at_any_size_and_follows_its_weights(kind, batch_first):
    model = Speech(kind(16, 20, 2, batch_first=batch_first, bidirectional=True)).eval()
    fast, twin = optimized_pair(model, torch.randn(1, 8, 12))
    for shape in ((1, 8, 12), (3, 8, 9), (2, 8, 3)):
        for each in (fast, twin):
            each.recurrent.weight_hh_l1.data.mul_(1.5)
        assert_same(fast, twin, torch.randn(shape))
        if shape == (3, 8, 9):  # weights that go on changing are no longer packed
            assert not runs_in_torch(fast, torch.randn(shape))
    assert_fast(fast)


def test_a_replaced_weight_and_a_copy_are_followed():
    x = torch.randn(2, 8, 12)
    fast, twin = optimized_pair(Speech(nn.LSTM(16, 20)).eval(), x)
    weight = torch.randn(80, 20)
    fast.recurrent.weight_hh_l0, twin.recurrent.weight_hh_l0 = nn.Parameter(weight), nn.Parameter(weight.clone())
    for each in (fast, fast, copy.deepcopy(fast)):
        assert_same(each, twin, x)
    assert not runs_in_torch(fast, x)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("make", [lambda: Speech(nn.GRU(16, 20), True), lambda: Speech(nn.LSTM(16, 20, proj_size=4))])
def test_a_final_state_or_a_projection_is_left_to_torch(make):
    x = torch.randn(2, 8, 12)
    fast, twin = optimized_pair(make().eval(), x)
    assert_same(fast, twin, x)
    assert_fast(fast)
    assert runs_in_torch(fast, x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_autocast_keeps_the_originals_dtype(kind):
    x = torch.randn(2, 8, 12)
    fast, twin = optimized_pair(Speech(kind(16, 20)).eval(), x, autocast=torch.bfloat16)
    with torch.autocast("cpu"):
        assert_same(fast, twin, x, tolerance=0.05)
        assert not runs_in_torch(fast, x)
