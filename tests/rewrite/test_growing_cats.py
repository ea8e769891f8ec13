import copy

import pytest
import torch
from torch import nn

from autolayout.rewrite import taping
from tests.support import assert_close, assert_fast, forced


class Dense(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(8 * max(count, 1), 8, 3, padding=1) for count in range(5))
        self.between = between

    def forward(self, x):
        features, kept = [self.layers[0](x)], []
        for layer in self.layers[1:]:
            joined = torch.cat(features, 1)
            joined = self.between(joined, features, kept)
            features.append(layer(joined.tanh()))
        return torch.cat(features, 1), *kept


BETWEEN = {
    "nothing": lambda joined, features, kept: joined,
    "a write to the cat": lambda joined, features, kept: joined.mul_(2),
    "a write to one of its tensors": lambda joined, features, kept: (features[0].mul_(2), joined)[1],
    "returning the cat": lambda joined, features, kept: (kept.append(joined), joined)[1],
}


@pytest.mark.parametrize("between", BETWEEN)
def test_a_cat_extends_the_one_before_it_unless_that_would_show(between, monkeypatch):
    monkeypatch.setattr(taping, "join_all", lambda *_: None)  # which would hide the cats
    model, x = Dense(BETWEEN[between]), torch.randn(2, 8, 6, 6)
    twin, fast = copy.deepcopy(model), forced(model, x)

    def gradients(module):
        result, *kept = module(x)
        return result, torch.autograd.grad(result.square().sum(), [*module.parameters(), *kept])

    assert_close(gradients(fast), gradients(twin))
    assert_fast(fast)
    longest = max(len(node.args[0]) for node in fast.graph.nodes if node.target is torch.cat)
    assert longest == (2 if between == "nothing" else 5)
