"""Test, on a real device, the beliefs about CUDA that the code was written from."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from autolayout import devices
from autolayout.profiling import clock, live


def _transposes(device: str, dtype: torch.dtype, layout: torch.memory_format) -> int | None:
    model = nn.Conv2d(128, 128, 3).to(device, dtype, memory_format=layout).eval()
    x = torch.randn(16, 128, 32, 32).to(device, dtype, memory_format=layout)
    before = autolayout.profile(model, x).data["before"]
    return before["transposes"]["count"] if before["measured"] else None


def _launch_us(x: torch.Tensor) -> float:
    """Return the time of one small operator in a long run of them, which the host's speed decides."""
    small = x[0, 0, 0].clone()
    runs = [devices.of(x.device).time_us(lambda: [small.add_(1) for _ in range(1000)]) for _ in range(9)]
    return round(statistics.median(runs) / 1000, 2)


def _launches(x: torch.Tensor) -> int | None:
    costs = live.kernel_times([lambda: x + 1], x.device, 3)
    return costs[0][0][1] if costs else None


def _fused_relu_keeps_nan(x: torch.Tensor, dtype: torch.dtype) -> bool:
    weight = torch.ones(32, 32, 3, 3, device=x.device, dtype=dtype).contiguous(memory_format=torch.channels_last)
    result = torch.cudnn_convolution_relu((x * torch.nan).to(dtype), weight, None, (1, 1), (1, 1), (1, 1), 1)
    return bool(result.isnan().all())


def probes(device: str) -> Iterator[tuple[str, Callable[[], object], object]]:
    """Yield each claim, a function that observes it, and what is expected on an NVIDIA GPU."""
    on_gpu = not devices.of(device).is_host
    half = torch.float16 if on_gpu else torch.float32
    x = torch.randn(4, 32, 16, 16, device=device).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(32, 32, 3, 3, device=device)
    yield "µs for a small launch, before any profile", lambda: _launch_us(x), "about 5"
    yield "NCHW convolutions transpose", lambda: bool(_transposes(device, half, torch.contiguous_format)), True
    yield "transposes of an NHWC convolution", lambda: _transposes(device, half, torch.channels_last), 0
    yield "µs for a small launch, with CUPTI still attached", lambda: _launch_us(x), "a little more"
    yield "launches of one add", lambda: _launches(x), 1
    yield "seconds for an empty profiler session", lambda: round(clock.batch_cost_s(x.device), 3), "under 0.1"
    for dtype in (torch.float16, torch.bfloat16, torch.float32) if on_gpu else ():
        yield f"cuDNN's fused ReLU keeps NaN in {dtype}", functools.partial(_fused_relu_keeps_nan, x, dtype), "unknown"
    layouts = {
        "conv2d with an NCHW weight": (lambda: F.conv2d(x, weight), True),
        "batch_norm": (lambda: F.batch_norm(x, None, None, training=True), True),
        "max_pool2d": (lambda: F.max_pool2d(x, 2), True),
        "nearest resize": (lambda: F.interpolate(x, scale_factor=2.0), True),
        "group_norm": (lambda: F.group_norm(x, 4), False),
        "instance_norm": (lambda: F.instance_norm(x), False),
        "reflection padding": (lambda: F.pad(x, (1, 1, 1, 1), "reflect"), False),
        "pixel_shuffle": (lambda: F.pixel_shuffle(x, 2), False),
    }
    for name, (operator, keeps) in layouts.items():
        yield f"{name} keeps NHWC", lambda operator=operator: operator().stride(1) == 1, keeps
