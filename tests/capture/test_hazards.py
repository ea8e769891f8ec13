"""Code that plain fx or the one-liner gets wrong. Each must equal the original, with its convolutions converted."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autolayout
from tests.support import Between, assert_fast, assert_same, conv, image, norm, optimized_pair


class Flat(torch.autograd.Function):
    """Needs contiguous memory in both directions, and has a gradient of its own."""

    @staticmethod
    def forward(ctx, x):
        return x.view(-1).round().view(x.shape) * 0 + x

    @staticmethod
    def backward(ctx, grad):
        return (grad.view(-1) * 2).view(grad.shape)


def write_through_a_slice(x):
    x[:, :4].mul_(2)
    return x


def write_through_a_reshape(x):
    x.reshape(len(x), -1).add_(1)
    return x


def write_through_contiguous(x):
    x.contiguous().add_(1)
    return x


def add_in_place(x):
    y = x
    y += 1
    return x


def set_items(x):
    x[:, 0] = x[:, 1]
    return x


def without_gradients(x):
    with torch.no_grad():
        scale = x.mean()
    return x * scale


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return x + (torch.ones(2, 2) @ torch.full((2, 2), 1.001)).float().mean()


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean((0, 2, 3)), 0.5)
        return x - self.mean[:, None, None].clone()


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda module, args, output: output.view(-1).flip(0).view(output.shape))
    return layer


HAZARDS = {
    "view": lambda: lambda x: x.view(x.size(0), -1).softmax(1).view_as(x),
    "as_strided": lambda: lambda x: x.as_strided(x.shape, (x[0].numel(), 1, 8, 8)) * 1,
    "stride_read": lambda: lambda x: x * x.stride(1) / 100,
    "is_contiguous": lambda: lambda x: x if x.is_contiguous() else -x,
    "numpy": lambda: lambda x: x + float(x.detach().numpy().ravel("K")[1]),
    "slice_write": lambda: write_through_a_slice,
    "reshape_write": lambda: write_through_a_reshape,
    "contiguous_write": lambda: write_through_contiguous,
    "iadd": lambda: add_in_place,
    "setitem": lambda: set_items,
    "function": lambda: Flat.apply,
    "dropout": lambda: nn.Dropout(0.5),
    "randn_like": lambda: lambda x: x + torch.randn_like(x),
    "constant_draw": lambda: lambda x: x + torch.randn(1),
    "no_grad": lambda: without_gradients,
    "autocast": lambda: under_autocast,
    "isinstance": lambda: lambda x: x * 2 if isinstance(x, torch.Tensor) else x,
    "value_branch": lambda: lambda x: x if x.mean() > 0 else -x,
    "permuted": lambda: lambda x: F.layer_norm(x.permute(0, 2, 3, 1), (8,)).permute(0, 3, 1, 2),
    "large_mean": lambda: nn.Sequential(nn.Threshold(-9, 0), Shift(), nn.GroupNorm(2, 8)),
    "instance_norm": lambda: norm(8, nn.InstanceNorm2d),
    "pool_3d": lambda: lambda x: F.max_pool3d(x, 3, 1, 1),
    "attribute_write": Counter,
    "buffer_write": RunningMean,
    "checkpoint": lambda: Checkpointed(conv(), nn.ReLU()),
    "hook": hooked,
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(conv()),
}


class Shift(nn.Module):
    def forward(self, x):
        return x + 50


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", HAZARDS)
def test_hazard(name, training):
    fast, twin = optimized_pair(Between(HAZARDS[name]()).train(training), image())
    assert_same(fast, twin, image(), tolerance=3e-4)
    if name not in ("checkpoint", "spectral_norm"):
        assert_fast(fast)
    for batch, size in ((1, 12), (3, 9)):
        assert_same(fast, twin, image(batch, size=size), tolerance=3e-4)


def test_a_write_to_the_input_reaches_the_caller():
    fast, twin = optimized_pair(nn.Sequential(nn.ReLU(inplace=True), conv(), conv()).eval(), image())
    assert_same(fast, twin, image())
    assert_fast(fast)


def test_a_single_image_gets_right_norm_gradients_through_a_view():
    middle = nn.Sequential(norm(), nn.Flatten(2), nn.Unflatten(2, (12, 12)), norm(8, nn.InstanceNorm2d))
    fast, twin = optimized_pair(Between(middle), image(8))
    assert_same(fast, twin, image(1))
    assert_fast(fast)


def test_finalizers_of_other_objects_are_not_traced():
    class Litter:
        def __del__(self):
            torch.ones(1).data_ptr()

    def litter(module, args):
        item = Litter()
        item.cycle = item

    model, thresholds = nn.Sequential(*[conv() for _ in range(20)]).eval(), gc.get_threshold()
    model.register_forward_pre_hook(litter)
    gc.set_threshold(200)
    try:
        fast, _ = optimized_pair(model, image())
    finally:
        gc.set_threshold(*thresholds)
    assert autolayout.report_of(fast).structure["untraced"] == [] and gc.isenabled()


def test_an_untraced_module_is_reported_with_its_line():
    class Branch(nn.Module):
        def forward(self, x):
            return x if x.sum().item() > 0 else -x

    fast, _ = optimized_pair(Between(Branch()).eval(), image())
    entry = next(e for e in autolayout.report_of(fast).structure["untraced"] if e["module"] == "middle")
    assert "values" in entry["reason"] and ".item()" in entry["source"]["code"]
