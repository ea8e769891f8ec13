"""Small models, and comparisons with an untouched twin."""

import copy
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import autolayout
from autolayout.implementations.native import library
from autolayout.pipeline.arguments import Arguments
from autolayout.pipeline.on_demand import OnDemandPlanner
from autolayout.rewrite.optimized import second_object
from autolayout.rewrite.plan_table import InstalledPlan, PlanTable, table_of

# What an ordinary float32 convolution gets in inference on the CPU, where nothing is timed.
CONV = "packed_conv" if library.why_unavailable() else "native_conv"


def conv(inputs=8, outputs=8, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def norm(channels=8, kind=nn.BatchNorm2d):
    """With statistics and gains that matter."""
    layer = kind(channels, affine=True)
    for name, tensor in layer.state_dict().items():
        if name != "num_batches_tracked":
            tensor.uniform_(0.5, 1.5)
    return layer


def image(batch=2, channels=8, size=12):
    return torch.randn(batch, channels, size, size)


class Net(nn.Module):
    """Two convolutions around a residual, and a head."""

    def __init__(self, channels=8):
        super().__init__()
        self.stem = nn.Sequential(conv(channels, 16), norm(16), nn.ReLU())
        self.body = nn.Sequential(conv(16, 16), norm(16), nn.ReLU(inplace=True), conv(16, 16, 1), norm(16))
        self.head = nn.Linear(16, 10)

    def features(self, x):
        x = self.stem(x)
        return torch.relu(x + self.body(x))

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))


class Between(nn.Module):
    """A function or module between two convolutions."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = conv(), middle, conv()

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def forced(model, sample, **options):
    """Planned without timing, and for the sample alone unless plan_after= says otherwise."""
    return autolayout.optimize(model, sample, **{"strategy": "channels_last", "plan_after": None, **options})


def runners(fast):
    return table_of(fast).runners()


def with_variants(model, variants, warn=True):
    """An optimized model that runs these variants and plans nothing, without the cost of planning."""
    table = PlanTable(model, OnDemandPlanner(Arguments(plan_after=None)))
    table.log.warn = warn
    table.set_plans([InstalledPlan(tuple(variants))])
    return second_object(table, {"forward", *(variant.program.method for variant in variants)})


def plan_of(fast):
    return autolayout.report_of(fast).data["plan"]


def layers_of(fast, mode=None):
    mode = mode or autolayout.report_of(fast).data["mode"]
    return [layer for layer in plan_of(fast)["layers"] if layer["mode"] == mode]


def convolutions_of(fast):
    return [layer for layer in layers_of(fast) if any(op.startswith("conv") for op in layer["ops"])]


def operators(function, *args):
    with torch.profiler.profile() as profile:
        function(*args)
    return Counter(event.name for event in profile.events())


def assert_fast(fast):
    """Every convolution was converted, and no call has fallen back."""
    assert plan_of(fast)["applied"], plan_of(fast)["reason"]
    assert {layer["layout"] for layer in convolutions_of(fast)} == {"channels_last"}
    model = autolayout.report_of(fast).data["model"]
    assert model["convolutions_in_graph"] == model["convolutions"]
    assert autolayout.fallbacks(fast) == {}


class Gradients:
    """The gradients of one step. Each is judged by its own size, so that a wrong small one cannot hide."""

    def __init__(self, tensors):
        self.tensors = tensors

    def assert_close(self, want, tolerance):
        sizes = [float(g.nan_to_num(0, 0, 0).abs().max()) if g.numel() else 0 for g in want.tensors]
        # One that is zero but for rounding, as that of a bias before a norm, is judged beside the largest.
        floor = 0.05 * max([0.1, *sizes])
        for a, b, size in zip(self.tensors, want.tensors, sizes, strict=True):
            torch.testing.assert_close(a, b, rtol=0, atol=tolerance * max(size, floor), equal_nan=True)
            assert _steps(a) == _steps(b)


def _steps(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_close(got, want, tolerance=1e-4):
    """Relative to the size of each tensor, rather than of each element."""
    assert type(got) is type(want)
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(b, torch.Tensor) and b.dtype == torch.bool:
            assert torch.equal(a, b)
        elif isinstance(b, torch.Tensor):
            size = float(b.detach().nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0
            torch.testing.assert_close(a, b, rtol=0, atol=tolerance * max(size, 0.1), equal_nan=True)
        elif isinstance(b, Gradients):
            a.assert_close(b, tolerance)
        else:
            assert a == b


def observed(model, *args, **kwargs):
    """All that a call shows: outputs and their strides, writes, gradients in train mode, buffers, random draws."""
    leaves = []

    def fresh(tensor):
        leaves.append(tensor.detach().clone().requires_grad_(model.training and tensor.is_floating_point()))
        return leaves[-1].clone()

    args, kwargs = tree_map_only(torch.Tensor, fresh, (args, kwargs))
    model.zero_grad()
    torch.manual_seed(1)
    with torch.set_grad_enabled(model.training):
        output = model(*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    gradients = []
    if model.training:
        sum((t * torch.randn(t.shape).to(t.device)).sum() for t in tensors if t.requires_grad).backward()
        found = [t.grad for t in (*model.parameters(), *leaves) if t.grad is not None]
        gradients = Gradients(found)
    strides = [_steps(tensor) for tensor in tensors]
    return [type(output), output, strides, args, kwargs, gradients, list(model.buffers()), torch.rand(2)]


def assert_same(fast, twin, *args, tolerance=1e-4, **kwargs):
    assert_close(observed(fast, *args, **kwargs), observed(twin, *args, **kwargs), tolerance)


def optimized_pair(model, sample, **options):
    """The optimized model, and a twin with weights of its own."""
    twin = copy.deepcopy(model)
    return forced(model, sample, **options), twin
