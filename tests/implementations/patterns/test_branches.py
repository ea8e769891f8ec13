"""Parallel branches of one tensor fold into one convolution, wherever that gives the same result."""

import math

import pytest
import torch
from torch import nn

import autolayout
from autolayout.implementations.native import library
from tests.support import assert_fast, assert_same, conv, convolutions_of, forced, image, norm, operators

pytestmark = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))


class Branches(nn.Module):
    def __init__(self, function, *branches):
        super().__init__()
        self.function, self.first, self.branches = function, conv(3), nn.ModuleList(branches)
        self.gain = nn.Parameter(torch.randn(8, 1, 1))

    def forward(self, x):
        return self.function(self, self.first(x), *self.branches)


def normed(*args, **options):
    return nn.Sequential(conv(8, 8, *args, **options), norm())


def total(m, x, *branches):
    out = 0
    for branch in branches:
        out += branch(x)
    return out.relu()


def mixer(m, x, a, b, c):
    return x + m.gain * (a(x) + b(x) - c(x))


def into_the_input(m, x, a, b):
    y = a(x) + b(x)
    x += y
    return x


def written_between(m, x, a, b):
    y = a(x)
    x.mul_(2)
    return y + b(x)


def read_again(m, x, a, b):
    y = a(x)
    return (y + b(x)) * y


FOLDED = {
    "RepVGG": lambda: Branches(total, normed(), normed(1), norm()),
    "norm first": lambda: Branches(total, norm(), normed(1), normed(), normed()),
    "strided": lambda: Branches(total, normed(1, stride=2), normed(stride=2)),
    "depthwise": lambda: Branches(total, normed(7, groups=8), normed(groups=8), norm()),
    "grouped": lambda: Branches(total, normed(groups=2), normed(groups=8), nn.Identity(), normed(1, groups=2)),
    "dilated": lambda: Branches(total, normed(5), nn.Conv2d(8, 8, 3, padding=2, dilation=2)),
    "asymmetric": lambda: Branches(total, conv(), nn.Conv2d(8, 8, (1, 3), padding=(0, 1))),
    "unpadded": lambda: Branches(total, nn.Conv2d(8, 5, 3), nn.Conv2d(8, 5, 5, padding=1)),
    "RepMixer": lambda: Branches(mixer, normed(groups=8), norm(), norm()),
    "norm after": lambda: Branches(lambda m, x, a, b, c: c(a(x) + b(x) + x), normed(), conv(8, 8, 1), norm()),
    "subtracted": lambda: Branches(lambda m, x, a, b: a(x) - b(x), norm(), normed()),
    "into the input": lambda: Branches(into_the_input, normed(), normed(1)),
}
APART = {
    "a cross": lambda: Branches(total, *(nn.Conv2d(8, 8, size, padding="same") for size in ((1, 3), (3, 1)))),
    "other groups": lambda: Branches(total, normed(groups=2), normed(groups=4)),
    "depthwise and dense": lambda: Branches(total, normed(groups=8), normed(1)),
    "other taps": lambda: Branches(total, conv(), nn.Conv2d(8, 8, 3, padding=2, dilation=2)),
    "alike at one size": lambda: Branches(total, conv(stride=2), nn.Conv2d(8, 8, 2, 2)),
    "broadcast": lambda: Branches(total, conv(), conv(8, 1)),
    "alpha": lambda: Branches(lambda m, x, a, b: torch.add(a(x), b(x), alpha=2), conv(), conv()),
    "an activation": lambda: Branches(total, nn.Sequential(conv(), nn.ReLU()), conv()),
    "written between": lambda: Branches(written_between, conv(), conv()),
    "read again": lambda: Branches(read_again, conv(), conv()),
}


@pytest.mark.parametrize("name", FOLDED)
def test_branches_become_one_convolution_that_follows_their_weights(name):
    model = FOLDED[name]().eval()
    fast = forced(model, image(2, 3))
    assert [layer["implementation"] for layer in convolutions_of(fast)] == ["native_conv"] * 2
    for x in (image(2, 3), image(1, 3, 7), torch.randn(3, 3, 40, 33)):
        assert_same(fast, model, x)
        with torch.no_grad():
            assert not {"aten::convolution", "aten::batch_norm"} & set(operators(fast, x))
    for parameter in model.parameters():
        parameter.data.mul_(1.25)
        assert_same(fast, model, image(2, 3))
    assert_fast(fast)


@pytest.mark.parametrize("name", FOLDED)
def test_a_saved_plan_replays_with_or_without_the_kernel(name):
    model, x = FOLDED[name]().eval(), image(2, 3)
    folded = autolayout.report_of(forced(model, x))
    apart = forced(model, x, plan=folded, cache_weights=False)
    assert len(convolutions_of(apart)) > 2 or name in ("RepMixer", "subtracted")
    assert_same(apart, model, x)
    for plan in (folded, autolayout.report_of(apart)):
        fast = forced(model, x, plan=plan)
        assert len(convolutions_of(fast)) == 2
        assert_same(fast, model, x)
        assert_fast(fast)


def test_weights_that_keep_changing_are_folded_in_each_call():
    model, x = FOLDED["RepVGG"]().eval(), image(2, 3)
    fast = forced(model, x)
    for _ in range(12):
        for parameter in model.parameters():
            parameter.data.mul_(1.05)
        assert_same(fast, model, x)
    model.branches[0][0].weight.data.mul_(1.05)
    with torch.no_grad():
        assert "aten::convolution" not in operators(fast, x)


@pytest.mark.parametrize("name", APART)
def test_branches_that_no_one_convolution_can_replace_stay_apart(name):
    model = APART[name]().eval()
    fast = forced(model, image(2, 3))
    assert len(convolutions_of(fast)) == 3
    assert_same(fast, model, image(2, 3))


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("name", ["RepVGG", "depthwise", "RepMixer"])
@pytest.mark.parametrize("place", [(0, 0, 0, 0), (1, 5, 20, 7), (2, 7, 32, 32)])
def test_an_infinity_makes_the_nans_that_the_branches_would(name, value, place):
    model, x = FOLDED[name]().eval(), image(3, 8, 33)
    model.first = nn.Identity()
    fast = forced(model, x)
    x[place] = value
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x), equal_nan=True, atol=1e-4, rtol=1e-4)
