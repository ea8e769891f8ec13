"""Max pooling under autograd. It saves only which tap won each window."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autolayout.capture.program import tensor_meta, values_in
from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import to_channels_last
from autolayout.implementations.native import abi, layer, library, tensors
from autolayout.implementations.native.ops.pools import pooled_length
from autolayout.implementations.native.tensors import address
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind, per_axis
from autolayout.layers.site import Site

_RANKS = {"max_pool2d": 2, "max_pool3d": 3}


class PoolingPlan:
    """A pooling at one input size. It has no dilation and pads by at most half, so every window meets the image.

    Attributes:
        usable: False where torch would refuse the input, or the input is empty.
    """

    def __init__(self, geometry: Geometry, ceil_mode: bool, shape: tuple[int, ...]) -> None:
        self.geometry, self.shape = geometry, shape
        self.usable = len(shape) == geometry.rank + 2 and min(shape) > 0
        if self.usable:
            axes = zip(shape[2:], geometry.kernel, geometry.stride, geometry.padding, strict=True)
            self.output_shape = (*shape[:2], *[pooled_length(*axis, ceil_mode) for axis in axes])
            self.window = abi.window(geometry, shape[0], shape[2:], self.output_shape[2:])
            self.usable = min(self.output_shape) > 0

    def run(self, source: torch.Tensor, winners: torch.Tensor, backward: bool) -> torch.Tensor:
        """Return the result and fill ``winners``, or with ``backward`` return the input's gradient."""
        source, pixel_stride = tensors.pixels_of(source)
        result = tensors.empty_image(self.shape if backward else self.output_shape)
        call = abi.MaxPool(
            window=self.window, channels=self.shape[1], backward=backward, source=address(source),
            pixel_stride=pixel_stride, winners=address(winners), result=result.data_ptr(),
        )  # fmt: skip
        library.call("al_train_max_pool", call)
        return result

    def scatter(self, grad: torch.Tensor, winners: torch.Tensor) -> torch.Tensor:
        """Return the input's gradient through torch's own operators, which can be differentiated again."""
        geometry, taps, step = self.geometry, winners.long(), 1
        places = torch.zeros_like(taps)
        for axis in reversed(range(geometry.rank)):
            starts = torch.arange(self.output_shape[2 + axis], device=grad.device) * geometry.stride[axis]
            starts = starts.view(-1, *[1] * (geometry.rank - 1 - axis)) - geometry.padding[axis]
            places += (starts + taps % geometry.kernel[axis]) * step
            taps, step = taps // geometry.kernel[axis], step * self.shape[2 + axis]
        flat = (*self.shape[:2], -1)
        zeros = winners.new_zeros(*self.shape[:2], step)
        return zeros.scatter_add(2, places.reshape(flat), grad.reshape(flat)).reshape(self.shape)


class NativeMaxPool(torch.autograd.Function):
    """The pooling of a usable PoolingPlan."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, plan: PoolingPlan) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        winners = tensors.empty_image(plan.output_shape)
        y = plan.run(x, winners, backward=False)
        ctx.plan = plan
        ctx.save_for_backward(winners)
        return y

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        (winners,), plan = ctx.saved_tensors, ctx.plan
        if not (is_ordinary_backward(grad) and tensors.is_plain(winners) and winners.shape == grad.shape):
            return plan.scatter(grad, winners), None
        return plan.run(grad, tensors.dense_pixels(winners), backward=True), None


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    rank, image = _RANKS.get(kind(node)), tensor_meta(node)
    if rank is None or image is None or len(image.shape) != rank + 2 or not graph.training or node not in graph.images:
        return None
    kernel, stride = argument(node, 1, "kernel_size"), argument(node, 2, "stride")
    settings = kernel, stride or kernel, argument(node, 3, "padding", 0), argument(node, 4, "dilation", 1)
    ceil_mode = argument(node, 5, "ceil_mode", False)
    if any(isinstance(value, fx.Node) for value in values_in((settings, ceil_mode))):
        return None
    kernel, stride, padding, dilation = (per_axis(value, rank) for value in settings)
    if set(dilation) != {1} or graph.is_fixed(argument(node, 0, "input")):
        return None
    return Match((node,), node, detail=(Geometry(kernel, stride, padding, dilation, (0,) * rank), bool(ceil_mode)))


def _build(site: Site) -> Callable[..., Any]:
    plan_for, as_written = functools.lru_cache(maxsize=8)(functools.partial(PoolingPlan, *site.detail)), site.as_written

    def run(x: torch.Tensor) -> torch.Tensor:
        plan = plan_for(x.shape)
        return NativeMaxPool.apply(x, plan) if plan.usable and tensors.is_plain(x) else to_channels_last(as_written(x))

    return run


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add_training(
        "native_train_max_pool",
        Pattern("max pooling", _find),
        _build,
        check=lambda site: layer.too_large(site.detail[0]) or layer.needs_float32((site.input, site.output)),
        purpose="Max pooling whose gradient is gathered, so that each pixel is written once.",
    )
