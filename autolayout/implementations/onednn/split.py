"""Training convolutions on the CPU, with a kernel chosen apart for each of the three passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autolayout import devices
from autolayout.capture.operands import random_tensor
from autolayout.capture.program import TensorMeta, tensor_meta
from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import channels_last, dense_strides, to_channels_last
from autolayout.implementations.aten import training
from autolayout.implementations.onednn import passes
from autolayout.implementations.patterns.geometry import Geometry, as_rows
from autolayout.implementations.registry import register
from autolayout.layers.site import Site
from autolayout.plan.records import TORCH, TRAINING
from autolayout.profiling import clock

_NEAR = 4  # kernels that were timed at one size are used for inputs up to this many times larger or smaller
_MARGIN = 0.95  # torch's own kernel stays unless another takes less than this of its time


@dataclass(frozen=True)
class _Kernels:
    geometry: Geometry
    forward: passes.Kernel
    input: passes.Kernel
    weight: passes.Kernel


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, kernels: _Kernels) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.kernels = kernels
        ctx.save_for_backward(x, weight)
        # Detached, because autograd forbids writing to a view that a Function returns.
        return to_channels_last(kernels.forward(x, weight, bias)).detach()

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        (x, weight), kernels = ctx.saved_tensors, ctx.kernels
        if not is_ordinary_backward(grad) or torch.is_autocast_enabled("cpu"):
            return *training.convolution_gradients(kernels.geometry, grad, x, weight, wanted), None
        # A saved-tensor hook may have changed the input's strides.
        grad, x = to_channels_last(grad), to_channels_last(x)
        dx = to_channels_last(kernels.input(grad, x, weight)) if wanted[0] else None
        dw = training.like_weight(kernels.weight(grad, x, weight), weight) if wanted[1] else None
        return dx, dw, as_rows(grad).sum(0) if wanted[2] else None, None


def _lifted(meta: TensorMeta) -> tuple[int, ...]:
    """Return a tensor's shape, with a height of one if it has none."""
    return meta.shape if len(meta.shape) > 3 else (*meta.shape[:2], 1, meta.shape[2])


def _problem(site: Site) -> passes.Problem:
    return passes.Problem(site.detail[0].as_2d(), _lifted(site.input), site.output.shape[1], site.output.dtype)


def _build_split(site: Site) -> Callable[..., Any]:
    problem, chosen = _problem(site), dict(part.partition("=")[::2] for part in site.tuning.split())
    kernels: list[Any] = []
    for name, makers in {"forward": passes.FORWARD, "input": passes.INPUT, "weight": passes.WEIGHT}.items():
        make = makers.get(chosen.get(name, TORCH), makers[TORCH])
        kernels.append(make(problem) or makers[TORCH](problem))
    geometry, size, relaid = problem.geometry, math.prod(problem.shape), training.relaid(site)
    bound = _Kernels(geometry, *kernels)

    def convolve(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        is_near = size <= x.numel() * _NEAR and x.numel() <= size * _NEAR
        if is_near and (geometry.transposed or min(geometry.output_extent(x.shape[2:])) > 0):
            # As under autocast, the cast copy is what is saved, so the weight may change before the backward pass.
            return _Split.apply(x, weight.to(x.dtype), bias, bound)
        return relaid(x, weight, bias)

    return training.convolution_layer(site, convolve)


def _fastest(
    makers: passes.Makers, problem: passes.Problem, operands: tuple, finish: Callable[..., Any], rounds: int
) -> str:
    """Time one pass's kernels, each followed by ``finish``, and return the name of the fastest."""
    kernels = {name: kernel for name, make in makers.items() if (kernel := make(problem)) is not None}
    if len(kernels) == 1:
        return TORCH
    tasks = [clock.Task(lambda kernel=kernel: finish(kernel(*operands))) for kernel in kernels.values()]  # type: ignore[misc]
    for task in tasks:
        task()
    timings = dict(zip(kernels, clock.compare(tasks, torch.device("cpu"), rounds), strict=True))
    return min(timings, key=lambda name: timings[name].time_us * (_MARGIN if name == TORCH else 1))


@torch.no_grad()
def _tune(site: Site, rounds: int) -> str:
    """Return the fastest kernel of each pass that the layer needs, as ``"forward=torch input=winograd"``."""
    problem, stored = _problem(site), tensor_meta(site.detail[1])
    assert stored is not None

    def operand(meta: TensorMeta, image: bool = True) -> torch.Tensor:
        shape = _lifted(meta)
        order = channels_last(len(shape)) if image else tuple(range(len(shape)))
        return random_tensor(TensorMeta(shape, dense_strides(shape, order), problem.dtype, "cpu", False, True))

    x, grad, weight = operand(site.input), operand(site.output), operand(stored, image=False)
    chosen = {"forward": _fastest(passes.FORWARD, problem, (x, weight, None), to_channels_last, rounds)}
    if site.input.requires_grad:
        chosen["input"] = _fastest(passes.INPUT, problem, (grad, x, weight), to_channels_last, rounds)
    if stored.requires_grad:
        chosen["weight"] = _fastest(passes.WEIGHT, problem, (grad, x, weight), torch.Tensor.contiguous, rounds)
    return " ".join(f"{name}={kernel}" for name, kernel in chosen.items())


def add_entries() -> None:
    """Register this file's implementations."""
    register(
        "split_conv",
        training.CONVOLUTION,
        _build_split,
        devices="cpu",
        modes=TRAINING,
        tune=_tune,
        default=False,
        unseen_us=devices.HOST.function_us,
        purpose="The fastest kernel for each of the forward pass, the input gradient and the weight gradient.",
    )
