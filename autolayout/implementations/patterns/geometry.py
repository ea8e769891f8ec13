"""A convolution's fixed arguments, read from its node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autolayout.capture.operators import CONVOLUTIONS
from autolayout.capture.program import tensor_meta, values_in
from autolayout.layers.rules import argument, kind, per_axis


@dataclass(frozen=True)
class Geometry:
    """A convolution's settings, with one number for each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int = 1
    transposed: bool = False

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def is_plain(self) -> bool:
        """Whether it slides one step at a time, with no gaps."""
        return not self.transposed and set(self.stride) == set(self.dilation) == {1}

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a dense 1x1 convolution that keeps every pixel, and so a plain matrix product."""
        return self.is_plain and self.groups == 1 and set(self.kernel) == {1} and not any(self.padding)

    @property
    def arguments(self) -> tuple:
        """The arguments of ``torch.convolution`` that follow its tensors."""
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups

    def output_extent(self, extent: tuple[int, ...]) -> tuple[int, ...]:
        """Return the result's spatial sizes for an input's. It is for a convolution that is not transposed."""
        axes = zip(extent, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes)

    def as_2d(self) -> Geometry:
        """Return a 1-D convolution as a 2-D one over a single row, because torch's own 1-D one leaves channels_last."""
        if self.rank > 1:
            return self
        rows = (1, *self.kernel), (1, *self.stride), (0, *self.padding), (1, *self.dilation), (0, *self.output_padding)
        return Geometry(*rows, self.groups, self.transposed)


def pointwise(rank: int, groups: int = 1) -> Geometry:
    """Return the geometry of a 1x1 convolution with ``rank`` spatial axes."""
    return Geometry((1,) * rank, (1,) * rank, (0,) * rank, (1,) * rank, (0,) * rank, groups)


def conv_operands(node: fx.Node) -> tuple[Any, Any, Any]:
    """Return the input, weight and bias of a convolution or a linear layer."""
    return argument(node, 0, "input"), argument(node, 1, "weight"), argument(node, 2, "bias")


def geometry_of(node: fx.Node) -> Geometry | None:
    """Return a node's geometry, or None unless it is a batched, real convolution whose settings never change."""
    if kind(node) not in CONVOLUTIONS:
        return None
    x, weight, _ = map(tensor_meta, conv_operands(node))
    if x is None or weight is None or len(x.shape) != len(weight.shape) or not x.dtype.is_floating_point:
        return None
    transposed, kernel = "transpose" in kind(node), weight.shape[2:]
    stride, padding, groups = (
        argument(node, 3, "stride", 1),
        argument(node, 4, "padding", 0),
        argument(node, 6, "groups", 1),
    )
    dilation = argument(node, 7 if transposed else 5, "dilation", 1)
    extra = argument(node, 5, "output_padding", 0) if transposed else 0
    if any(isinstance(value, fx.Node) for value in values_in((stride, padding, dilation, extra, groups))):
        return None
    if isinstance(padding, str):
        totals = [
            step * (size - 1) * (padding == "same")
            for step, size in zip(per_axis(dilation, len(kernel)), kernel, strict=True)
        ]
        if any(total % 2 for total in totals):
            return None
        padding = [total // 2 for total in totals]
    stride, padding, dilation, extra = (per_axis(value, len(kernel)) for value in (stride, padding, dilation, extra))
    return Geometry(kernel, stride, padding, dilation, extra, groups, transposed)


def as_rows(image: torch.Tensor) -> torch.Tensor:
    """Return an image as a matrix with one row for each pixel. For a channels_last tensor that is a view."""
    return image.movedim(1, -1).reshape(-1, image.shape[1])


def from_rows(rows: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Return the channels_last image with these rows, and with the batch and spatial sizes of ``shape``."""
    return rows.view(shape[0], *shape[2:], rows.shape[1]).movedim(-1, 1)
