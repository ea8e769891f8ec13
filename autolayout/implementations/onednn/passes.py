"""The kernels for each of a convolution's three passes on the CPU: forward, input gradient and weight gradient.

A maker takes a Problem and returns a kernel, or None where it does not apply. Images come and go in channels_last; a
weight and its gradient may have any strides.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from autolayout.core.layout import to_channels_last, to_layout
from autolayout.implementations.onednn import packed, tiles
from autolayout.implementations.onednn.widening import Widening
from autolayout.implementations.patterns.fused import has_finite_norm
from autolayout.implementations.patterns.geometry import Geometry, as_rows, from_rows
from autolayout.plan.records import TORCH

Kernel = Callable[..., torch.Tensor]
Tensor = torch.Tensor
_WIDEST_KERNEL = 64
_MOST_UNFOLDED = 1 << 24  # elements


@dataclass(frozen=True)
class Problem:
    """A convolution at the sample's size."""

    geometry: Geometry
    shape: tuple[int, ...]  # of the input
    channels: int  # of the output
    dtype: torch.dtype

    def turned(self) -> Problem | None:
        """Return the convolution from the output's gradient to the input's, or None if it is not an ordinary one."""
        old = self.geometry
        padding = tuple(taps - 1 - pad for taps, pad in zip(old.kernel, old.padding, strict=True))
        if not old.is_plain or min(padding) < 0:
            return None
        shape = (self.shape[0], self.channels, *old.output_extent(self.shape[2:]))
        return Problem(dataclasses.replace(old, padding=padding), shape, self.shape[1], self.dtype)


def _turn(weight: Tensor, groups: int) -> Tensor:
    """Return the weight of the turned convolution."""
    axes = [axis for axis in range(2, weight.dim()) if weight.shape[axis] > 1]
    swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return swapped.flip(axes) if axes else swapped


def _backward(geometry: Geometry, grad: Tensor, x: Tensor, weight: Tensor, wanted: tuple[bool, bool]) -> Any:
    """Return torch's own gradients of the input and the weight."""
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry.arguments, (*wanted, False))[:2]


def _wants_onednn(x: Tensor) -> bool:
    """Return whether to insist on oneDNN. torch avoids it for a single small image, and picks well for a batch."""
    return len(x) == 1 and bool(torch.backends.mkldnn.enabled)


def _if_finite(fast: Kernel, fits: Callable[..., bool], direct: Kernel) -> Kernel:
    """Return a kernel that uses ``fast`` where it ``fits``, unless it may have spread a NaN or an infinity."""

    def kernel(*operands: Any) -> Tensor:
        if fits(*operands) and has_finite_norm(result := fast(*operands)):
            return result
        return direct(*operands)

    return kernel


def _forward_torch(problem: Problem) -> Kernel:
    arguments = problem.geometry.arguments
    return lambda x, weight, bias: torch.convolution(x, to_channels_last(weight), bias, *arguments)


def _forward_onednn(problem: Problem) -> Kernel | None:
    if problem.shape[0] > 1 or problem.geometry.transposed or packed.why_no_onednn(problem.dtype):
        return None
    settings, direct = packed.settings(problem.geometry), _forward_torch(problem)

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not _wants_onednn(x):
            return direct(x, weight, bias)
        return torch.mkldnn_convolution(x, to_channels_last(weight), bias, *settings)

    return kernel


def _forward_matmul(problem: Problem) -> Kernel | None:
    if not problem.geometry.is_pointwise:
        return None
    return lambda x, weight, bias: from_rows(F.linear(as_rows(x), weight.flatten(1), bias), x.shape)


def _forward_winograd(problem: Problem) -> Kernel | None:
    if tiles.unsuitable(problem.geometry, problem.shape, problem.channels, problem.dtype):
        return None
    tiling = tiles.Tiling(problem.geometry, problem.shape, problem.channels)
    direct = _forward_onednn(problem) or _forward_torch(problem)

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        transformed = tiles.transform(weight)
        result = None if transformed is None else tiling.convolve(x, *transformed, bias)
        return direct(x, weight, bias) if result is None else result

    return kernel


def _forward_widened(problem: Problem) -> Kernel | None:
    wide = Widening(problem.geometry, problem.geometry.output_extent(problem.shape[2:])[-1], problem.channels)
    direct, convolve = _forward_torch(problem), _forward_torch(dataclasses.replace(problem, geometry=wide.geometry))

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            bias = bias.repeat(wide.count)
        return wide.narrowed(convolve(x, wide.weight(weight), bias))

    return None if wide.unsuitable else _if_finite(kernel, lambda x, weight, bias: wide.fits(x), direct)


def _input_torch(problem: Problem) -> Kernel:
    return lambda grad, x, weight: _backward(problem.geometry, grad, x, to_channels_last(weight), (True, False))[0]


def _input_as_forward(make: Callable[[Problem], Kernel | None]) -> Callable[[Problem], Kernel | None]:
    """Turn a forward maker into an input gradient's. At stride 1 that is a convolution with the kernel turned round."""

    def maker(problem: Problem) -> Kernel | None:
        turned, groups = problem.turned(), problem.geometry.groups
        forward = make(turned) if turned else None
        return None if forward is None else lambda grad, x, weight: forward(grad, _turn(weight, groups), None)

    return maker


def _weight_torch(problem: Problem) -> Kernel:
    def kernel(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        # Only its shape is read, and in this layout it is not copied.
        unread = weight.new_empty(weight.shape[0], *weight.shape[2:], weight.shape[1]).movedim(-1, 1)
        return _backward(problem.geometry, grad, x, unread, (False, True))[1]

    return kernel


def _weight_matmul(problem: Problem) -> Kernel | None:
    """Find it as one matrix product over the windows, which for a 1x1 kernel are the pixels themselves."""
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


def _weight_turned(problem: Problem) -> Kernel | None:
    """Exchange the two images. Few output channels then become few input channels, which oneDNN has a kernel for."""
    turned = problem.turned()
    if turned is None or problem.geometry.groups > 1 or problem.channels >= problem.shape[1]:
        return None
    exchanged = _weight_torch(turned)

    def kernel(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return _turn(exchanged(x, grad, weight.transpose(0, 1)), 1)

    return _if_finite(kernel, lambda *operands: True, _weight_torch(problem))


def _weight_original(problem: Problem) -> Kernel | None:
    """Find it in the original layout, from which oneDNN reorders into blocks of channels."""
    geometry = problem.geometry
    if geometry.is_pointwise or geometry.groups > 1:
        return None

    def kernel(*operands: Tensor) -> Tensor:
        grad, x, weight = (to_layout(tensor, tuple(range(tensor.dim()))) for tensor in operands)
        return _backward(geometry, grad, x, weight, (False, True))[1]

    return kernel


def _weight_depthwise(problem: Problem) -> Kernel | None:
    """Find it as a depthwise convolution of the input with the gradient. oneDNN's own is slow beyond 3x3."""
    geometry = problem.geometry
    if geometry.transposed or geometry.rank != 2 or not geometry.groups == problem.channels == problem.shape[1] > 1:
        return None
    direct = _weight_torch(problem)

    def kernel(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if max(grad.shape[2:]) > _WIDEST_KERNEL:
            return direct(grad, x, weight)
        # The images side by side, as the channels of one.
        image = x.permute(2, 3, 0, 1).flatten(2).unsqueeze(0).movedim(-1, 1)
        kernels = grad.flatten(0, 1).unsqueeze(1)
        # With a bias, a convolution that has both a stride and a dilation can crash (torch 2.14).
        taps = F.conv2d(image, kernels, None, geometry.dilation, geometry.padding, geometry.stride, len(kernels))
        return taps[0, :, : geometry.kernel[0], : geometry.kernel[1]].unflatten(0, (len(x), -1, 1)).sum(0)

    return kernel if max(geometry.output_extent(problem.shape[2:])) <= _WIDEST_KERNEL else None


def _blocked(index: int) -> Callable[[Problem], Kernel | None]:
    """Return the maker of a gradient on oneDNN's own tensors, for which oneDNN picks a layout itself."""

    def maker(problem: Problem) -> Kernel | None:
        geometry, wanted = problem.geometry, (index == 0, index == 1)
        if (
            problem.shape[0] > 1
            or geometry.transposed
            or problem.dtype != torch.float32
            or packed.why_no_onednn(problem.dtype)
        ):
            return None
        direct = (_input_torch, _weight_torch)[index](problem)

        def kernel(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
            if not _wants_onednn(x):
                return direct(grad, x, weight)
            return _backward(geometry, grad.to_mkldnn(), x.to_mkldnn(), weight.contiguous(), wanted)[index].to_dense()

        return kernel

    return maker


Makers = dict[str, Callable[[Problem], Kernel | None]]
FORWARD: Makers = {
    TORCH: _forward_torch,
    "onednn": _forward_onednn,
    "matmul": _forward_matmul,
    "winograd": _forward_winograd,
    "widened": _forward_widened,
}
INPUT: Makers = {
    **{("convolution" if name == TORCH else name): _input_as_forward(make) for name, make in FORWARD.items()},
    TORCH: _input_torch,
    "blocked": _blocked(0),
}
WEIGHT: Makers = {
    TORCH: _weight_torch,
    "matmul": _weight_matmul,
    "turned": _weight_turned,
    "depthwise": _weight_depthwise,
    "original": _weight_original,
    "blocked": _blocked(1),
}
