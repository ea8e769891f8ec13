"""What the analysis finds in small graphs, and where they are cut."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.layers import rules
from autolayout.layers.analysis import Analysis
from autolayout.layers.candidates import cut
from autolayout.layers.implementation import DEVICES, MODES, Implementation
from tests.capture.support import captured
from tests.support import Between, conv, image


@torch.no_grad()
def program_of(model):
    model.eval()
    (unit,) = captured(model, image())[1].units
    return unit.program


def kinds(nodes):
    return {rules.kind(node) for node in nodes}


class Scaled(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.register_buffer("table", torch.ones(8))
        self.register_buffer("index", torch.arange(8))

    def forward(self, h):
        return h * self.gain(self)[:, None, None]


@pytest.mark.parametrize(
    ("gain", "constant"),
    [
        (lambda self: self.table.exp(), True),
        (lambda self: self.table[self.index], True),
        (lambda self: self.table.sum().view(1), True),
        (lambda self: self.table[self.table > 0], False),
        (lambda self: self.table[: self.index[7] + 1], False),
        (lambda self: torch.rand_like(self.table), False),
        (lambda self: self.table.add_(1), False),
    ],
)
def test_a_constant_keeps_its_value_from_call_to_call_and_its_shape_always(gain, constant):
    analysis = Analysis(program_of(Between(Scaled(gain))))
    (product,) = [node for node in analysis.nodes.values() if rules.kind(node) == "mul"]
    assert analysis.is_constant(product.args[1]) == constant


def test_only_tensors_that_share_axes_with_a_convolution_are_images():
    analysis = Analysis(program_of(Between(lambda h: h.relu().permute(0, 2, 3, 1).tanh().permute(0, 3, 1, 2))))
    assert "relu" in kinds(analysis.images) and "tanh" not in kinds(analysis.images)


def test_a_write_through_a_view_pins_all_that_shares_its_memory():
    def middle(h):
        h[:, :4].mul_(2)
        return h.relu()

    analysis = Analysis(program_of(Between(middle)))
    assert kinds(analysis.settled) == {"conv2d"}
    assert kinds(node for node, barrier in analysis.barriers.items() if barrier.final) == {"getitem", "mul", "output"}


@pytest.mark.parametrize(("refusal", "lengths"), [(None, [2, 1]), ("it is too small", [1, 1, 1])])
def test_only_an_implementation_that_accepts_a_chain_makes_it_one_layer(refusal, lengths):
    model = nn.Sequential(conv(), nn.ReLU(), conv())
    layers = (nn.Conv2d, nn.ReLU)
    fused = Implementation("fused", layers, lambda site: None, ("channels_last",), DEVICES, MODES, lambda site: refusal)
    shown = cut(program_of(model), [fused], model).shown
    assert [len(layer.nodes) for layer in shown] == lengths
    assert shown[0].declined.get("fused") == refusal


def test_a_layer_owns_an_input_only_if_nothing_can_read_it_again():
    model = Between(lambda h: F.silu(h) + h)
    partition = cut(program_of(model), [], model)
    owned = {rules.kind(layer.output): partition.owns(layer, layer.inputs[0]) for layer in partition.shown[:3]}
    assert owned == {"conv2d": False, "silu": False, "add": True}
