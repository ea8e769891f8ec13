"""What the training layers share: their registration, their windows, and the way back to torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from autolayout.capture.program import TensorMeta
from autolayout.implementations.native import abi, library
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.implementations.registry import register
from autolayout.layers.site import Site
from autolayout.plan.records import TRAINING

FEWEST_FLOATS = 1 << 15  # in a smaller tensor, an autograd Function costs more than one pass saves

add_entry = functools.partial(register, devices="cpu", modes=TRAINING, available=library.why_unavailable)


def needs_float32(tensors: Iterable[TensorMeta | None]) -> str | None:
    """Return the reason to decline a layer unless all its tensors are float32."""
    return None if all(meta is None or meta.dtype == torch.float32 for meta in tensors) else "it is for float32 only"


def too_small(site: Site) -> str | None:
    """Return the reason to decline a layer that only moves data, if it moves too little to repay a Function."""
    if max(math.prod(site.input.shape), math.prod(site.output.shape)) < FEWEST_FLOATS:
        return "the tensor is too small to gain"
    return None


def too_large(geometry: Geometry) -> str | None:
    """Return the reason to decline a window that the kernels cannot walk."""
    if math.prod(geometry.kernel) > abi.MOST_WINDOW_TAPS or max(geometry.kernel) > abi.LONGEST_KERNEL:
        return f"its kernel has more than {abi.MOST_WINDOW_TAPS} taps, or more than {abi.LONGEST_KERNEL} along one axis"
    return None


def window_of(geometry: Geometry, batch: int, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> abi.Struct:
    """Return the ``abi.Window`` between images of two extents. With fewer than three axes, the first are of size 1."""
    axes = zip(inputs, outputs, geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, strict=True)
    single = abi.Axis(input=1, output=1, kernel=1, stride=1, dilation=1)
    return abi.Window(batch, *[single] * (3 - geometry.rank), *axes)


def live_taps(axis: abi.Struct) -> list[int]:
    """Return the taps of an ``abi.Axis`` that fall inside the input for at least one output."""
    live = []
    for tap in range(axis.kernel):
        shift = tap * axis.dilation - axis.padding
        first = max(0, -(shift // axis.stride))
        if first < axis.output and first * axis.stride + shift < axis.input:
            live.append(tap)
    return live


def torch_gradients(
    function: Callable[..., torch.Tensor], inputs: Sequence[Any], needed: Sequence[bool], grad: torch.Tensor
) -> list[torch.Tensor | None]:
    """Run a layer again with torch's own operators, and return its gradients. They can be differentiated again.

    It runs in the contiguous layout, where none of torch's channels_last faults apply.

    Args:
        function: The layer, in torch's operators.
        inputs: Its tensors, or None for those that are absent.
        needed: Which of them want a gradient.
        grad: The gradient of its result.
    """
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Copies of their own, so that no gradient reaches one input through another.
        copies = [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in inputs]
        result = function(*copies)
    wanted: list[Any] = [copy for copy, is_needed in zip(copies, needed, strict=False) if is_needed]
    with torch.autocast("cpu", enabled=False):
        found = iter(torch.autograd.grad(result, wanted, grad.contiguous(), create_graph=torch.is_grad_enabled()))
    return [next(found) if is_needed else None for is_needed in needed[: len(inputs)]]
