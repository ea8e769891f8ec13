import math

import pytest
import torch
from torch import nn

from tests.support import Between, assert_fast, assert_same, conv, forced, image, layers_of, optimized_pair


class Scale(nn.Module):
    def __init__(self, gain=2.0):
        super().__init__()
        self.gain = nn.Parameter(torch.full((8, 1, 1), gain))

    def forward(self, x):
        return x * self.gain


def refusal(fast, name):
    (layer,) = [layer for layer in layers_of(fast) if layer["module"] == "middle"]
    assert layer["implementation"] != name
    return next(c["unavailable"] for c in layer["candidates"] if c["implementation"] == name)


WRONG = {
    "result": (lambda x, gain: x * gain * 1.01, "result differs"),
    "gradient": (lambda x, gain: x * gain + (x - x.detach()), "gradients differ"),
    "frozen": (lambda x, gain: x * gain.detach(), "gradients"),
    "raises": (lambda x, gain: 1 / 0, "ZeroDivisionError"),
    "writes": (lambda x, gain: (x * gain, x.detach().add_(1))[0], "input|raised"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_implementation_is_ruled_out_and_the_rest_is_kept(register, kind):
    function, reason = WRONG[kind]
    register("wrong", Scale, lambda site: lambda x: function(x, site.modules[0].gain))
    fast, twin = optimized_pair(Between(Scale()), image())
    assert any(word in refusal(fast, "wrong") for word in reason.split("|"))
    assert_same(fast, twin, image())
    assert_fast(fast)


def test_a_zero_gain_does_not_hide_a_wrong_implementation(register):
    register("wrong", Scale, lambda site: lambda x: -x * site.modules[0].gain)
    fast, _ = optimized_pair(Between(Scale(0.0)).eval(), image())
    assert "differs" in refusal(fast, "wrong")


def test_a_layer_that_is_wrong_only_on_real_data_is_found_and_pinned(register):
    register("wrong", Scale, lambda site: lambda x: x.clamp(max=10) * site.modules[0].gain)
    model = Between(Scale()).eval()
    model.first = nn.Sequential(conv(), nn.ReLU(), conv())
    fast, twin = optimized_pair(model, image() * 300)
    assert "failed verification" in refusal(fast, "wrong")
    assert_same(fast, twin, image() * 300)
    assert_fast(fast)


@pytest.mark.parametrize(("slope", "is_kept"), [(1.0, True), (1.3, False)])
def test_a_relu_that_rounding_flips_does_not_cost_a_layer_its_kernel(register, slope, is_kept):
    flips = []

    def rounded(x):
        """Let the two negative inputs that are nearest to zero through, as a kernel that rounds otherwise might."""
        nearest = x.detach().masked_fill(x >= 0, -math.inf).flatten().topk(2).values[-1]
        flips.append(float(nearest))
        passed = x * (x >= nearest) if nearest > -1e-3 and x.std() > 1 else x.relu()
        return passed * slope + (passed.abs() - passed * slope).detach()

    register("rounded", nn.ReLU, lambda site: rounded)
    fast = forced(Between(nn.ReLU()), image(size=48))
    assert max(flips) > -1e-3
    (layer,) = [layer for layer in layers_of(fast, "training") if layer["module"] == "middle"]
    assert (layer["implementation"] == "rounded") == is_kept, layer["candidates"]
