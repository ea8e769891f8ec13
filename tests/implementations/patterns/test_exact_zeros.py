import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout import Match, Pattern
from autolayout.capture.program import info
from autolayout.implementations.patterns.exact_zeros import needs_exact_zeros
from autolayout.layers.rules import kind
from tests.support import assert_same, conv, forced, image, norm, optimized_pair


class Uses(nn.Module):
    def __init__(self, use, bias=False, channels=8):
        super().__init__()
        self.first, self.use = conv(channels, channels, bias=bias), use
        self.norm, self.last, self.plain = norm(), conv(channels, channels), conv(bias=False)

    def forward(self, x):
        return self.use(self, self.first(x), x)


def written_through_a_view(model, y, x):
    total = x * 2
    total[:, :4].add_(y[:, :4])
    return model.last(x / total)


def verdict(register, model):
    verdicts = []

    def find(graph, node):
        return Match((node,), node) if info(node).module == "first" and kind(node) == "conv2d" else None

    def check(site):
        verdicts.append(needs_exact_zeros(site))
        return "it only looks"

    register("looks", Pattern("the first convolution", find), lambda site: site.unfused, check=check)
    forced(model, image())
    return verdicts[0]


USES = {
    "a norm": (False, lambda m, y, x: m.norm(y) > 0),
    "smooth steps": (False, lambda m, y, x: m.last(torch.cat([F.max_pool2d(y.relu() / 2 + x, 1)]) * y.shape[1])),
    "a comparison": (True, lambda m, y, x: m.last(torch.where(y == 0, x, y))),
    "a later comparison": (True, lambda m, y, x: m.last(x * (m.plain(y.relu()).sum(1, True) > 0))),
    "a divisor": (True, lambda m, y, x: m.last(x / (y + 1e-8))),
    "a divisor of a number": (True, lambda m, y, x: m.last(9 / y)),
    "a cast to bool": (True, lambda m, y, x: m.last(x * y.to(torch.bool))),
    "a rounded quotient": (True, lambda m, y, x: m.last(y.div(2, rounding_mode="floor"))),
    "an unknown operation": (True, lambda m, y, x: m.last(y.sign())),
    "a write through a view": (True, written_through_a_view),
}


@pytest.mark.parametrize("use", USES)
def test_only_known_smooth_uses_need_no_exact_zeros(register, use):
    needed, function = USES[use]
    assert verdict(register, Uses(function).eval()) is needed


@pytest.mark.parametrize("bias", [False, True])
def test_without_a_bias_the_result_may_be_a_mask_for_the_caller(register, bias):
    assert verdict(register, Uses(lambda m, y, x: y, bias).eval()) is not bias


@pytest.mark.parametrize("bias", [False, True])
def test_the_gradient_of_a_relu_compares_with_zero(register, bias):
    assert verdict(register, Uses(lambda m, y, x: m.last(y.relu()), bias).train()) is not bias


def test_winograd_leaves_the_holes_of_a_partial_convolution_alone():
    model = Uses(lambda m, count, mask: torch.where(count == 0, 0, m.last(mask) / count), channels=32).eval()
    nn.init.ones_(model.first.weight)
    mask = torch.ones(2, 32, 16, 16)
    with pytest.raises(ValueError, match="winograd_conv"):
        optimized_pair(model, mask, pin={"first": "winograd_conv"})
    fast, twin = optimized_pair(model, mask, pin={"*": "winograd_conv"})
    mask[..., 3:10, 3:10] = 0
    assert_same(fast, twin, mask)
