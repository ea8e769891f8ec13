"""The kernels for each of a convolution's three passes on the CPU: forward, input gradient and weight gradient.

A maker takes a Problem and returns a kernel, or None where it does not apply. Images come and go in channels_last; a
weight and its gradient may have any strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from autolayout.implementations import packed, tiles
from autolayout.implementations.geometry import Geometry, as_rows, from_rows
from autolayout.plan.records import TORCH
from autolayout.runtime.layout import to_channels_last

Kernel = Callable[..., torch.Tensor]
Tensor = torch.Tensor
_MOST_UNFOLDED = 1 << 24  # elements


@dataclass(frozen=True)
class Problem:
    geometry: Geometry
    shape: tuple[int, ...]  # of the sample's input
    channels: int  # of the output
    dtype: torch.dtype

    def tiling(self) -> tiles.Tiling | None:
        unsuitable = tiles.unsuitable(self.geometry, self.shape, self.channels, self.dtype)
        return None if unsuitable else tiles.Tiling(self.geometry, self.shape, self.channels)


def backward(geometry: Geometry, grad: Tensor, x: Tensor, weight: Tensor, wanted: tuple[bool, bool]) -> Any:
    """torch's own gradients of the input and the weight. They can be differentiated again."""
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry.arguments, (*wanted, False))[:2]


def _forward_torch(problem: Problem) -> Kernel:
    arguments = problem.geometry.arguments
    return lambda x, weight, bias: torch.convolution(x, to_channels_last(weight), bias, *arguments)


def _forward_onednn(problem: Problem) -> Kernel | None:
    """torch's own choice avoids oneDNN for a single small image."""
    if problem.shape[0] > 1 or problem.geometry.transposed or packed.why_no_onednn(problem.dtype):
        return None
    settings = packed.settings(problem.geometry)
    return lambda x, weight, bias: torch.mkldnn_convolution(x, to_channels_last(weight), bias, *settings)


def _forward_matmul(problem: Problem) -> Kernel | None:
    if not problem.geometry.is_pointwise:
        return None
    return lambda x, weight, bias: from_rows(F.linear(as_rows(x), weight.flatten(1), bias), x.shape)


def _forward_winograd(problem: Problem) -> Kernel | None:
    tiling, direct = problem.tiling(), _forward_onednn(problem) or _forward_torch(problem)
    if tiling is None:
        return None
    return lambda x, w, bias: tiling.convolve(x, tiles.transform(w), bias) if tiling.fits(x) else direct(x, w, bias)


def _input_torch(problem: Problem) -> Kernel:
    return lambda grad, x, weight: backward(problem.geometry, grad, x, to_channels_last(weight), (True, False))[0]


def _input_as_forward(make: Callable[[Problem], Kernel | None]) -> Callable[[Problem], Kernel | None]:
    """The input gradient of a stride-1 convolution is a convolution with the kernel turned round."""

    def maker(problem: Problem) -> Kernel | None:
        old = problem.geometry
        padding = tuple(taps - 1 - pad for taps, pad in zip(old.kernel, old.padding, strict=True))
        if not old.is_plain or min(padding) < 0:
            return None
        geometry = Geometry(old.kernel, old.stride, padding, old.dilation, old.output_padding, old.groups)
        shape = (problem.shape[0], problem.channels, *old.output_extent(problem.shape[2:]))
        forward = make(Problem(geometry, shape, problem.shape[1], problem.dtype))
        axes = [axis for axis, taps in enumerate(old.kernel, 2) if taps > 1]
        if forward is None:
            return None

        def kernel(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
            turned = weight.unflatten(0, (old.groups, -1)).transpose(1, 2).flatten(0, 1)
            return forward(grad, turned.flip(axes) if axes else turned, None)

        return kernel

    return maker


def _weight_torch(problem: Problem) -> Kernel:
    def kernel(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        # Only its shape is read, and in this layout it is not copied.
        unread = weight.new_empty(weight.shape[0], *weight.shape[2:], weight.shape[1]).movedim(-1, 1)
        return backward(problem.geometry, grad, x, unread, (False, True))[1]

    return kernel


def _weight_matmul(problem: Problem) -> Kernel | None:
    """One product over the windows, which for a 1x1 kernel are the pixels themselves."""
    geometry, direct = problem.geometry, _weight_torch(problem)
    taps, rank = math.prod(geometry.kernel), geometry.rank
    if geometry.transposed or geometry.groups > 1 or set(geometry.dilation) != {1}:
        return None
    padding = [side for pad in reversed(geometry.padding) for side in (pad, pad)]

    def kernel(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if taps > 1 and taps * x.numel() > _MOST_UNFOLDED * math.prod(geometry.stride):
            return direct(grad, x, weight)
        windows = (F.pad(x, padding) if any(padding) else x).movedim(1, -1)
        for axis, (size, step) in enumerate(zip(geometry.kernel, geometry.stride, strict=True), 1):
            windows = windows.unfold(axis, size, step)
        product = as_rows(grad).t() @ windows.movedim(rank + 1, -1).reshape(-1, taps * x.shape[1])
        return product.view(-1, *geometry.kernel, x.shape[1]).movedim(-1, 1)

    return kernel


def _weight_winograd(problem: Problem) -> Kernel | None:
    tiling, direct = problem.tiling(), _weight_torch(problem)
    if tiling is None:
        return None
    return lambda grad, x, weight: tiling.weight_gradient(x, grad) if tiling.fits(x) else direct(grad, x, weight)


def _blocked(index: int) -> Callable[[Problem], Kernel | None]:
    """On oneDNN's own tensors, torch has to use oneDNN, which then picks a layout for itself."""

    def maker(problem: Problem) -> Kernel | None:
        geometry, wanted = problem.geometry, (index == 0, index == 1)
        special = problem.shape[0] == 1 or geometry.groups > 1
        if not special or geometry.transposed or problem.dtype != torch.float32 or packed.why_no_onednn(problem.dtype):
            return None

        def kernel(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
            return backward(geometry, grad.to_mkldnn(), x.to_mkldnn(), weight.contiguous(), wanted)[index].to_dense()

        return kernel

    return maker


Makers = dict[str, Callable[[Problem], Kernel | None]]
FORWARD: Makers = {
    TORCH: _forward_torch,
    "onednn": _forward_onednn,
    "matmul": _forward_matmul,
    "winograd": _forward_winograd,
}
INPUT: Makers = {
    **{("convolution" if name == TORCH else name): _input_as_forward(make) for name, make in FORWARD.items()},
    TORCH: _input_torch,
    "blocked": _blocked(0),
}
WEIGHT: Makers = {TORCH: _weight_torch, "matmul": _weight_matmul, "winograd": _weight_winograd, "blocked": _blocked(1)}
