import math
from dataclasses import dataclass

import pytest
import torch

from autolayout.sandbox.compare import condensed, distance, errors_by_tensor, gradient_limit


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@dataclass
class Record:
    value: object


def cyclic(value):
    record = Record([value])
    record.value.append(record)
    return record


def deep(value):
    for _ in range(40):
        value = [value]
    return value


NESTS = [Slotted, Record, cyclic, deep, lambda v: {"a": (1, [v])}, lambda v: v.numpy(), lambda v: float(v.sum())]


@pytest.mark.parametrize("nest", NESTS)
def test_an_error_is_found_in_any_nest(nest):
    x = torch.rand(5) + 1
    assert distance(nest(x.clone()), nest(x)) == 0
    assert distance(nest(x * 1.5), nest(x)) == pytest.approx(0.5, rel=1e-5)


@pytest.mark.parametrize(
    ("got", "want"),
    [
        ([torch.ones(2)], (torch.ones(2),)),
        ({"a": 1}, {"b": 1}),
        ([], [1]),
        ("a", "b"),
        (torch.ones(2), torch.ones(2).double()),
        (torch.ones(2), torch.ones(2, 1)),
        (torch.tensor([1.0, 1.0]), torch.tensor([1.0, math.nan])),
    ],
)
def test_another_structure_is_infinitely_far(got, want):
    assert distance(got, want) == math.inf


def test_strides_count_only_when_asked_for():
    x = torch.randn(2, 3, 4, 5)
    other = x.contiguous(memory_format=torch.channels_last)
    assert (distance(other, x), distance(other, x, strides=True)) == (0, math.inf)


def test_a_large_gradient_does_not_hide_a_wrong_small_one():
    large, small = torch.randn(1000) * 10, torch.randn(100)
    assert errors_by_tensor([large, -small], [large, small]) == [0, pytest.approx(2)]
    assert errors_by_tensor([large, None, None], [large, small, None]) == [0, math.inf, 0]


def test_a_gradient_that_is_zero_but_for_rounding_passes():
    large = torch.randn(1000)
    errors = errors_by_tensor([large, torch.randn(8) * 1e-7], [large, torch.randn(8) * 1e-7])
    assert max(errors) < gradient_limit(1e-4)


def test_a_condensed_tensor_is_small_and_keeps_distances():
    want = torch.randn(256, 64, 3, 3)
    one_row = want.clone()
    one_row[-1] = 0
    assert condensed(want).numel() < want.numel() / 100
    noisy = distance(condensed(want + 0.01 * torch.randn_like(want)), condensed(want))
    assert noisy == pytest.approx(0.01, rel=0.2)
    assert distance(condensed(one_row), condensed(want)) > 0.01
    assert distance(condensed(want.contiguous(memory_format=torch.channels_last)), condensed(want)) < 1e-6
