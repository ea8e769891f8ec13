"""Random networks under random legal plans equal the original."""

import copy
import random
from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from autolayout.pipeline import plans
from autolayout.plan.decide import decide
from autolayout.plan.records import Candidate, Candidates
from autolayout.verify.check import Checker
from tests.support import assert_same, conv, forced, image, norm, plan_of, runners

MODULES = {
    "conv": conv,
    "pointwise": lambda: conv(kernel=1),
    "depthwise": lambda: conv(groups=8),
    "norm": norm,
    "group_norm": lambda: nn.GroupNorm(2, 8),
    "conv1d": lambda: nn.Conv1d(8, 8, 3, padding=1),
    "conv3d": lambda: nn.Conv3d(8, 8, 3, padding=1),
}
STEPS = {
    **dict.fromkeys(MODULES, lambda m, a, b: m(a)),
    "conv1d": lambda m, a, b: m(a.flatten(2)).reshape(a.shape),
    "conv3d": lambda m, a, b: m(a.unsqueeze(2))[:, :, 0],
    "add": lambda m, a, b: a + b,
    "silu": lambda m, a, b: F.silu(a),
    "cat": lambda m, a, b: torch.cat([a[:, :3], b[:, 3:]], 1),
    "pool": lambda m, a, b: F.avg_pool2d(a, 3, 1, 1),
    "transpose": lambda m, a, b: a.transpose(2, 3),
    "view": lambda m, a, b: a.contiguous().view(a.size(0), -1).roll(1, 1).view(a.shape),
    "alias": lambda m, a, b: a[:],
    "contiguous": lambda m, a, b: a.contiguous(),
    "noise": lambda m, a, b: a + torch.rand_like(a),
    "relu_": lambda m, a, b: a.relu_(),
    "add_": lambda m, a, b: a.add_(b * 0.5),
    "slice_": lambda m, a, b: (a[:, 2:5].mul_(0.5), a)[1],
}


class Random(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.layers = nn.ModuleList(MODULES.get(name, nn.Identity)() for name, _, _ in steps)

    def forward(self, x):
        values = [x]
        for layer, (name, first, second) in zip(self.layers, self.steps, strict=True):
            values.append(STEPS[name](layer, values[~(first % len(values))], values[~(second % len(values))]))
        return values[-1], values[len(values) // 2]


def at_random(seed):
    """The planner, given random costs. Whatever it then chooses is legal."""

    def planner(layers, values, force=False):
        draw = random.Random(seed)
        timed = {
            name: Candidates(
                tuple(Candidate(c.choice, draw.uniform(1, 1e4), 0, c.unavailable) for c in found.candidates)
            )
            for name, found in layers.items()
        }
        return decide(timed, values)

    return planner


step = st.tuples(st.sampled_from([*STEPS, "conv", "conv"]), st.integers(0, 2), st.integers(0, 4))
networks = given(st.lists(step, min_size=3, max_size=9), st.booleans(), st.integers(0, 1000))
SEEDED = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))


def planned_at_random(steps, training, seed):
    torch.manual_seed(seed)
    model = Random([("conv", 0, 0), *steps, ("conv", 0, 0)]).train(training)
    twin = copy.deepcopy(model)
    try:
        sum(output.sum() for output in copy.deepcopy(model)(image(size=6))).backward()
    except RuntimeError:  # the network overwrites what its own backward needs
        model.eval(), twin.eval()
    # Verification is off: the rewrite has to be right by construction.
    with mock.patch.object(plans, "decide", at_random(seed)), mock.patch.object(Checker, "problem", return_value=None):
        fast = forced(model, image(size=6))
    return fast, twin


@settings(SEEDED, max_examples=80)
@networks
def test_random_networks_under_random_plans(steps, training, seed):
    fast, twin = planned_at_random(steps, training, seed)
    for x in (image(size=6), image(1, size=5)):
        assert_same(fast, twin, x, tolerance=1e-3)


@settings(SEEDED, max_examples=8, phases=[Phase.generate])
@networks
def test_random_plans_under_torch_compile(steps, training, seed):
    torch.compiler.reset()
    fast, twin = planned_at_random(steps, training, seed)
    assert_same(torch.compile(fast, backend="eager", fullgraph=True), twin, image(size=6), tolerance=1e-3)
    if not any(name.endswith("_") for name, _, _ in steps):  # one that writes to its input shows its own code
        assert any(runner.lowered for runner in runners(fast)) or not plan_of(fast)["applied"]
