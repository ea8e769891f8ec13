"""Plans for CUDA without a GPU: fake tensors give each operator's strides there, and the costs are given."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from autolayout.capture.program import TensorMeta, info, tensor_meta
from autolayout.core.layout import has_channels_innermost
from autolayout.layers.analysis import Analysis
from autolayout.layers.partition import Partition
from autolayout.layers.rules import kind
from autolayout.plan.decide import decide
from autolayout.plan.records import CHANNELS_LAST, Candidate, Candidates, Choice
from tests.capture.support import captured

pytest.importorskip("torchvision")
from benchmarks import models

COPY_US = 10.0


def keeps_channels_last(node):
    """Whether the operator returns channels_last on CUDA when it is given that."""

    def operand(value):
        found = info(value).value
        if not isinstance(found, TensorMeta):
            return found
        layout = torch.channels_last if len(found.shape) == 4 else torch.contiguous_format
        return torch.empty(found.shape, device="cuda", memory_format=layout)

    with FakeTensorMode(), torch.no_grad():
        args, kwargs = tree_map_only(torch.fx.Node, operand, (list(node.args), dict(node.kwargs)))
        result = node.target(*args, **kwargs) if callable(node.target) else getattr(args[0], node.target)(*args[1:])
        return has_channels_innermost(result.shape, result.stride())


def plan(model, transposes_us):
    """The layout of each kind of operator, where cuDNN spends `transposes_us` around each NCHW convolution."""
    with torch.no_grad():
        (unit,) = captured(model, torch.randn(2, 3, 32, 32))[1].units
    partition, layers, layouts = Partition(Analysis(unit.program), [], {}), {}, {}
    for layer in partition.layers:
        candidates = [Candidate(Choice(), 50.0)]
        if layer in partition.shown and tensor_meta(layer.output):
            # An operator that loses the layout copies its input, and its output has to be converted again.
            extra = -transposes_us if layer.is_convolution else 0 if keeps_channels_last(layer.output) else 3 * COPY_US
            candidates.append(Candidate(Choice(CHANNELS_LAST), 50.0 + extra))
        layers[layer.name] = Candidates(tuple(candidates))
    decisions = decide(layers, partition.values(lambda value: (COPY_US, COPY_US)))
    for layer in partition.shown:
        layouts.setdefault(kind(layer.output), set()).add(decisions[layer.name].choice.layout)
    return layouts


MODELS = [
    (lambda: models.UNet(16, 1), ["group_norm"]),
    (lambda: models.image_translation(8, 1), ["instance_norm", "pad"]),
]


@pytest.mark.parametrize(("make", "losers"), MODELS)
def test_convolutions_are_converted_around_operators_that_lose_the_layout(make, losers):
    layouts = plan(make().eval(), transposes_us=45)
    assert layouts["conv2d"] == {"channels_last"}
    assert all(layouts[name] == {"original"} for name in losers)


@pytest.mark.parametrize(("make", "losers"), MODELS)
def test_nothing_is_converted_where_the_borders_cost_more_than_the_transposes(make, losers):
    assert set.union(*plan(make().eval(), transposes_us=5).values()) == {"original"}
