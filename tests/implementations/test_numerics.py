"""Resizing, means and norms of whole models on awkward sizes and data, against torch or float64."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

from autolayout.implementations.native import library
from tests.implementations.test_inference import implementations_of
from tests.support import assert_fast, forced

native = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))


class After(nn.Module):
    """A layer between two convolutions that copy their input exactly."""

    def __init__(self, layer, channels=4, kind=nn.Conv2d):
        super().__init__()
        self.first, self.layer, self.last = (
            kind(channels, channels, 1, bias=False),
            layer,
            kind(channels, channels, 1, bias=False),
        )
        nn.init.dirac_(self.first.weight)
        nn.init.dirac_(self.last.weight)

    def forward(self, x):
        return self.last(self.layer(self.first(x)))


RESIZES = [
    ("nearest", {"scale_factor": 1.01}),
    ("nearest", {"scale_factor": (2.1, 1.0)}),
    ("nearest", {"scale_factor": 1.5}),
    ("nearest", {"scale_factor": 0.7}),
    ("nearest", {"scale_factor": 1.1, "recompute_scale_factor": True}),
    ("nearest", {"size": (82, 94)}),
    ("nearest-exact", {"size": (82, 94)}),
    ("nearest-exact", {"scale_factor": 3}),
]


@pytest.mark.parametrize(("mode", "target"), RESIZES, ids=str)
@pytest.mark.parametrize(("training", "dtype"), [(False, torch.float32), (True, torch.float32), (False, torch.float64)])
def test_nearest_resizing_takes_torchs_pixels(mode, target, training, dtype):
    torch.manual_seed(0)
    model = After(nn.Upsample(mode=mode, **target)).to(dtype).train(training)
    fast = forced(copy.deepcopy(model), torch.randn(2, 4, 128, 120, dtype=dtype))
    for height, width in [(2, 2), (8, 8), (9, 70), (41, 47), (80, 80), *torch.randint(2, 100, (12, 2)).tolist()]:
        x = torch.randn(1, 4, height, width, dtype=dtype, requires_grad=training)
        with torch.set_grad_enabled(training):
            got, want = fast(x), model(x)
        assert torch.equal(got, want), (height, width)
        if training:
            grad = torch.randn(want.shape)
            torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (got, want)), atol=1e-3, rtol=1e-4)
    assert_fast(fast)


def errors(fast, model, x):
    """Return the largest errors of the optimized model and of torch, and the size of the true result."""
    with torch.set_grad_enabled(model.training):
        true = copy.deepcopy(model).double()(x.double())
        return *((each(x) - true).abs().max().item() for each in (fast, model)), true.abs().max().item()


def first_is_an_outlier(x):
    x[(..., *[0] * (x.dim() - 2))] = 1e4
    x[:, 0] *= 10
    return x


DATA = {
    "equal": lambda x: torch.full_like(x, 0.1),
    "equal and large": lambda x: torch.full_like(x, 4095.3),
    "a large mean": lambda x: x + 1e4,
    "background": lambda x: (x - 2).relu() + 0.37,
    "an outlier": first_is_an_outlier,
}


class Mean(nn.Module):
    def forward(self, x):
        return x.mean((2, 3), keepdim=True)


class Excitation(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@native
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "make",
    [Mean, Excitation, lambda: nn.AdaptiveAvgPool2d(1), lambda: nn.GroupNorm(4, 20), lambda: nn.InstanceNorm2d(20)],
    ids=["mean", "excitation", "global pool", "GroupNorm", "InstanceNorm"],
)
def test_long_means_are_as_accurate_as_torchs(make, training):
    torch.manual_seed(0)
    model = After(make(), 20).train(training)
    fast = forced(copy.deepcopy(model), torch.randn(2, 20, 64, 64))
    for name, extent in itertools.product(DATA, [(200, 201), (20000, 2)]):
        ours, torchs, size = errors(fast, model, DATA[name](torch.randn(1, 20, *extent)))
        assert ours <= 4 * torchs + (1e-5 if training else 1e-6) * size, (name, extent)
    assert_fast(fast)
    assert training or {"native_pool", "native_norm"} & set(implementations_of(fast))


@native
@pytest.mark.parametrize("channels", [16, 50, 300])
@torch.no_grad()
def test_layer_norm_is_as_accurate_as_torchs(channels):
    torch.manual_seed(0)
    model = After(ChannelNorm(channels), channels).eval()
    x = torch.randn(2, channels, 6, 6)
    fast = forced(copy.deepcopy(model), x)
    assert "native_norm" in implementations_of(fast)
    for name, make in DATA.items():
        ours, torchs, size = errors(fast, model, make(x.clone()))
        assert ours <= 4 * torchs + 1e-6 * size, name
    for scale in (1e22, math.inf):
        torch.testing.assert_close(fast(x * scale), model(x * scale), equal_nan=True)
    assert_fast(fast)
