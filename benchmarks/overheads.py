"""What autolayout itself costs: on each call, and in the time and memory of optimize. Linux only."""

from __future__ import annotations

import argparse
import ctypes
import functools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torchvision import models

import autolayout
from autolayout.sandbox.subject import plans_of
from benchmarks.harness import timed
from benchmarks.models import super_resolution


@torch.no_grad()
def guards() -> None:
    """A call whose graph is replaced by the weight cache's check alone, run after a real call has filled the caches."""
    x = torch.randn(1, 3, 224, 224)
    model = models.mobilenet_v3_large().eval()
    fast = autolayout.optimize(model, x, strategy="channels_last")
    fast(x)
    runner = next(plans_of(fast).runners())
    graph, rows = runner.function, []
    for _ in range(200):
        runner.function = graph
        original, whole = timed(lambda: model(x)), timed(lambda: fast(x))
        runner.function = lambda *_: runner.emitted.cache()
        rows.append((original, whole, timed(lambda: fast(x)), timed(lambda: fast(x))))
    original, whole, cold, warm = (statistics.median(column) for column in zip(*rows, strict=True))
    for name, cost in (("cold", cold), ("warm", warm)):
        print(f"guards, {name}: {cost * 1e6:.0f} µs, {cost / original:.1%} of the original, {cost / whole:.1%} of ours")


def _paired_ratio(first: Callable[[], object], second: Callable[[], object], seconds: float) -> float:
    """Return the median ratio of two functions' times. Each runs once untimed, to take the processor's caches back."""
    ratios, end = [], time.monotonic() + seconds
    while len(ratios) < 5 or time.monotonic() < end:
        first_s, second_s = [[timed(function) for _ in range(2)][1] for function in (first, second)]
        ratios.append(first_s / second_s)
    return statistics.median(ratios)


@torch.no_grad()
def weights() -> None:
    """What following every write costs: the time of a default call over that of one with ``cache_weights="frozen"``."""
    builders = (models.resnet50, models.mobilenet_v3_large, models.efficientnet_b0, models.squeezenet1_1)
    ratios: dict[int, list[float]] = {1: [], 8: []}
    for build in (*builders, super_resolution):
        model, side = build().eval(), 96 if build is super_resolution else 224
        for batch, found in ratios.items():
            x = torch.randn(batch, 3, side, side)
            calls = [
                functools.partial(autolayout.optimize(model, x, strategy="channels_last", cache_weights=mode), x)
                for mode in (True, "frozen")
            ]
            found.append(_paired_ratio(*calls, seconds=3))
        print(f"{build.__name__}: {ratios[1][-1]:.3f} at batch 1, {ratios[8][-1]:.3f} at batch 8", flush=True)
    small, large = map(statistics.geometric_mean, ratios.values())
    print(f"mean: {small:.3f} at batch 1, {large:.3f} at batch 8")


def scale() -> None:
    for blocks in (150, 1500):
        layers = [m for _ in range(blocks) for m in (nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.Tanh())]
        model, x, found = nn.Sequential(*layers).eval(), torch.randn(1, 8, 4, 4), []
        seconds = timed(lambda: found.append(autolayout.optimize(model, x, strategy="channels_last")))  # noqa: B023
        print(
            f"{len(next(plans_of(found[0]).runners()).variant.program.rows):,} nodes: optimized in {seconds:.1f} s",
            flush=True,
        )


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _peak(training: bool, batch: int, optimize: bool) -> float:
    """Growth of the resident set. The weights, 5 MB, are small enough for their copies not to count."""
    model, x = models.squeezenet1_1().train(training), torch.randn(batch, 3, 224, 224)
    autolayout.optimize(model, x[:1, :, :32, :32], budget=0)  # imports and loads what any first call would
    ctypes.CDLL(None).malloc_trim(0)
    before = _megabytes("VmRSS")
    if optimize:
        autolayout.optimize(model, x, budget=6)
    else:
        with torch.set_grad_enabled(training):
            output = model(x)
        if training:
            output.sum().backward()
    return _megabytes("VmHWM") - before


def memory() -> None:
    for training in (False, True):
        for batch in (4, 40):
            with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
                step, ours = (pool.apply(_peak, (training, batch, optimize)) for optimize in (False, True))
            mode = "training" if training else "inference"
            print(
                f"{mode}, batch {batch}: a step {step:.0f} MB, optimize {ours:.0f} MB, {ours / step:.1f}x", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["guards", "weights", "scale", "memory"])
    globals()[parser.parse_args().what]()
