"""Sizes that a model keeps in 0-d tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from tests.support import Between, assert_fast, assert_same, conv, image, optimized_pair

pytestmark = pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")


class Sized(nn.Module):
    def __init__(self, function, persistent=False):
        super().__init__()
        self.function = function
        self.register_buffer("step", torch.tensor(3), persistent=persistent)

    def forward(self, x):
        return self.function(self, x)


def whole_windows(self, x):
    windows = torch.ceil(x.shape[-1] / self.step).to(torch.int64)
    extra = windows * self.step - x.shape[-1]
    return F.pad(x, (self.step, extra, 0, 0), "reflect" if max(self.step, extra) < x.shape[-1] else "constant")


def cropped(self, x):
    return x[..., self.step // 2 : x.shape[-1] - self.step]


def from_a_size(self, x):
    half = torch.tensor(x.shape[-1] / 2).floor().long()
    return x.narrow(3, 0, half.item()) * half


def stays_in_python(fast):
    return [entry["module"] for entry in autolayout.report_of(fast).structure["untraced"]]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("function", [whole_windows, cropped, from_a_size])
def test_one_graph_serves_every_size(function, training):
    fast, twin = optimized_pair(Between(Sized(function)).train(training), image())
    for size in (12, 13, 14, 7):
        assert_same(fast, twin, image(size=size))
    assert_fast(fast)
    assert stays_in_python(fast) == []


def test_the_other_branch_runs_the_models_code():
    fast, twin = optimized_pair(Between(Sized(whole_windows)).eval(), image())
    assert_same(fast, twin, image(size=2))
    assert sum(autolayout.fallbacks(fast).values()) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda sized: sized.step.data.fill_(5),
        lambda sized: sized.step.numpy().fill(5),
        lambda sized: setattr(sized, "step", torch.tensor(5)),
    ],
)
def test_a_new_value_in_the_buffer_is_followed(change):
    fast, twin = optimized_pair(Between(Sized(whole_windows)).eval(), image())
    assert_same(fast, twin, image())
    change(fast.middle), change(twin.middle)
    assert_same(fast, twin, image())


def test_arithmetic_rounds_as_torchs_does():
    def rounded(self, x):
        return x[..., : (torch.tensor(x.shape[-1] + 2**24) / self.step * 3).long() - 2**24]

    fast, twin = optimized_pair(Between(Sized(rounded)).eval(), image())
    for size in range(9, 16):
        assert_same(fast, twin, image(size=size))
    assert_fast(fast)


def counts_afterwards(self, x):
    x = x[..., : self.step]
    self.step += 1
    return x


def counts_first(self, x):
    self.step.data.add_(1)
    return x[..., : int(self.step)]


def writes_a_result(self, x):
    end = self.step + 1
    end.view(1)[0] = (x.mean() > 0) + 4
    return x[..., : int(end)]


@pytest.mark.parametrize("function", [counts_afterwards, counts_first, writes_a_result])
def test_a_tensor_that_is_written_is_no_constant(function):
    fast, twin = optimized_pair(Between(Sized(function)).eval(), image())
    assert "middle" in stays_in_python(fast)
    for shift in (-9, 9, -9):
        assert_same(fast, twin, image() + shift)


def test_a_persistent_buffer_is_state_and_not_a_size():
    fast, _ = optimized_pair(Between(Sized(whole_windows, persistent=True)).eval(), image())
    assert "middle" in stays_in_python(fast)


def test_a_part_that_is_passed_the_buffer_takes_any_other_tensor_too():
    class Part(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = conv(), conv()
            self.register_buffer("step", torch.tensor(3), persistent=False)

        def forward(self, x, end):
            return self.last(self.first(x)[..., : int(end)])

    model = Sized(lambda self, x: self.part(x, self.part.step))
    model.part = Part()
    fast, twin = optimized_pair(model.eval(), image())
    assert_same(fast.part, twin.part, image(), torch.tensor(5))


def test_torch_compile_is_shown_the_models_code():
    fast, twin = optimized_pair(Between(Sized(whole_windows)).eval(), image())
    assert_same(torch.compile(fast, backend="eager"), twin, image(size=13))
