import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from autolayout.implementations.patterns import norm as norm_patterns
from tests.support import assert_same, conv, forced, image, norm


class Block(nn.Module):
    def __init__(self, layer, epilogue):
        super().__init__()
        self.conv, self.norm, self.epilogue, self.prelu = conv(), layer, epilogue, nn.PReLU()

    def forward(self, x):
        return self.epilogue(self, self.norm(self.conv(x)), x)


def chains_in(model):
    """Optimize a model with kernels made of the chains' own reference functions, and return the chains found."""
    found = {}

    def build(site):
        chain = found[site.nodes[0].name] = site.detail
        nodes = chain.weight, chain.bias, chain.running_mean, chain.running_var, chain.epilogue.slope
        readers = [site.reader(node) for node in nodes]

        def run(*inputs):
            weight, bias, mean, var, slope = (read() for read in readers)
            if chain.kind == norm_patterns.BATCH:
                F.batch_norm(inputs[0].detach(), mean, var, None, None, True, chain.momentum, chain.eps)
            residual = inputs[site.inputs.index(chain.epilogue.residual)] if chain.epilogue.residual else None
            return chain.epilogue.apply(
                chain.normalize(inputs[0].contiguous(), weight, bias, mean, var), residual, slope
            )

        return run

    patterns = {"a_batch": norm_patterns.batch_norm_pattern(), "a_group": norm_patterns.group_norm_pattern()}
    for name, pattern in patterns.items():
        autolayout.register(name, pattern, build, modes="training")
    try:
        twin, fast = copy.deepcopy(model), forced(model, image())
    finally:
        for name in patterns:
            autolayout.unregister(name)
    assert "a_batch" in fast.code or "a_group" in fast.code
    assert_same(fast, twin, image())
    return list(found.values())


@pytest.mark.parametrize(
    ("layer", "epilogue", "want"),
    [
        (norm, lambda m, y, x: F.relu6(y.add_(x), inplace=True), ("batch", True, "hardtanh", (0, 6))),
        (lambda: norm().eval(), lambda m, y, x: F.leaky_relu(x + y, 0.2), ("frozen", True, "leaky_relu", (0.2,))),
        (lambda: nn.GroupNorm(2, 8), lambda m, y, x: F.silu(y) + x, ("group", False, "silu", ())),
        (lambda: nn.InstanceNorm2d(8), lambda m, y, x: m.prelu(y), ("instance", False, "prelu", ())),
        (norm, lambda m, y, x: y.relu() + y, ("batch", False, "none", ())),
        # The statistics are read before the add, so the norm cannot wait for it.
        (norm, lambda m, y, x: y + x * m.norm.running_mean.sum(), ("batch", False, "none", ())),
    ],
)
def test_a_chain_names_its_parts_and_computes_what_the_model_did(layer, epilogue, want):
    (chain,) = chains_in(Block(layer(), epilogue))
    assert (
        chain.kind,
        chain.epilogue.residual is not None,
        chain.epilogue.activation,
        chain.epilogue.parameters,
    ) == want


def test_a_norm_that_is_used_twice_updates_its_statistics_in_order():
    chains = chains_in(Block(norm(), lambda m, y, x: torch.relu(y + m.norm(x * 3))))
    assert [chain.epilogue.activation for chain in chains] == ["none", "relu"]
