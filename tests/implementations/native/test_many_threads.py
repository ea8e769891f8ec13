"""At batch 1, each kernel cuts its work into tasks that keep 16 threads busy. The tasks are only counted."""

import ctypes
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.implementations.native import library
from tests.support import assert_close, conv, forced

pytestmark = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))
THREADS = 16
Range = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
Pool = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, Range, ctypes.c_void_p)


class Schedule(ctypes.Structure):  # as in csrc/common/parallel.c
    _fields_ = (
        ("task", ctypes.c_void_p * 2),
        ("workers", ctypes.c_int64),
        ("shares", ctypes.POINTER(ctypes.c_int64 * 8)),
    )


class Tokens(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.LayerNorm(192)

    def forward(self, x):
        return self.function(self.norm(x.flatten(2).transpose(1, 2)))


def heads(x):
    return x.unflatten(2, (3, 64)).transpose(1, 2)


def depthwise(channels, stride=1):
    return conv(channels, channels, groups=channels, stride=stride)


CASES = {  # a layer, and the channels and side of its input
    "stem": (lambda: conv(3, 32, stride=2), 3, 224),
    "pointwise": (lambda: conv(64, 256, 1), 64, 56),
    "pointwise to few channels": (lambda: conv(672, 112, 1), 672, 14),
    "pointwise on a small image": (lambda: conv(512, 2048, 1), 512, 7),
    "classifier": (lambda: conv(1280, 1000, 1), 1280, 1),
    "strided": (lambda: conv(128, 128, stride=2), 128, 56),
    "strided on a small image": (lambda: conv(256, 512, stride=2), 256, 14),
    "winograd": (lambda: conv(64, 64), 64, 56),
    "winograd along rows": (lambda: conv(64, 64, 5), 64, 56),
    "winograd on a small image": (lambda: conv(256, 256), 256, 14),
    "depthwise": (lambda: depthwise(144), 144, 56),
    "depthwise on a small image": (lambda: depthwise(960), 960, 7),
    "depthwise in one dimension": (lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(256, 256, 31, groups=256)), 256, 20),
    "bottleneck": (lambda: nn.Sequential(conv(16, 96, 1), depthwise(96, 2), conv(96, 24, 1)), 16, 384),
    "pool": (lambda: nn.MaxPool2d(3, 2, 1), 64, 112),
    "global pool": (lambda: nn.AdaptiveAvgPool2d(1), 96, 56),
    "resize": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), 64, 56),
    "padding": (lambda: nn.Sequential(nn.ReflectionPad2d(1), nn.MaxPool2d(2, 1)), 64, 56),
    "group norm": (lambda: nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU()), 128, 64),
    "attention": (lambda: Tokens(lambda x: F.scaled_dot_product_attention(*[heads(x)] * 3).transpose(1, 2)), 192, 32),
    "matmul": (lambda: Tokens(lambda x: heads(x).transpose(2, 3) @ heads(x)), 192, 32),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_layer_splits_evenly_over_16_threads(name, monkeypatch):
    make, channels, side = CASES[name]
    model = nn.Sequential(make()).eval()
    x = torch.randn(1, channels, side, side).contiguous(memory_format=torch.channels_last)
    fast, busy = forced(model, x, cache_weights=True), []

    @Pool
    def pool(begin, end, grain, function, context):
        schedule = Schedule.from_address(context)
        tasks = schedule.shares[schedule.workers - 1][1]
        busy.append(tasks / (THREADS * math.ceil(tasks / schedule.workers)))
        function(begin, end, context)
        return 0

    monkeypatch.setattr(torch, "get_num_threads", lambda: THREADS)
    fast(x)
    monkeypatch.setattr("autolayout.weights.cache._Watch.holds", lambda watch: True)  # hashing is not the layer's
    library.load().al_use_thread_pool(pool)
    try:
        got = fast(x)
    finally:
        library.load().al_use_thread_pool(library._thread_pool())
    assert_close(got, model(x))
    main = sorted(busy)[name == "group norm" :]  # which also combines a few partial sums
    assert main and main[0] >= 0.75, busy
