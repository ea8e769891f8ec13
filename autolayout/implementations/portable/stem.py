"""A convolution with an odd number of channels, such as a model's first or last, padded with channels of zeros.

Tensor cores read 16 bytes of channels at a time, so cuDNN pads other counts itself, in a pass of its own, or falls back
to a slower kernel. Here the pass that converts and casts the input pads it too. The extra channels of a result are left
where they lie, and the conversion that follows skips them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout import devices
from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import channels_last, dense_strides, order_of, to_layout
from autolayout.implementations.aten import training
from autolayout.implementations.cuda import toolkit
from autolayout.implementations.cuda.convolutions import convolver, runs_triton
from autolayout.implementations.patterns import conv as conv_patterns
from autolayout.implementations.patterns import fused
from autolayout.implementations.patterns.epilogue import NO_EPILOGUE
from autolayout.implementations.patterns.geometry import Geometry, geometry_of
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.site import Site
from autolayout.plan.records import TRAINING

_VECTOR_BYTES = 16
_FEW = 16  # channels, up to which the Triton kernel pads


@dataclasses.dataclass(frozen=True)
class _Padding:
    """A convolution's geometry and type, and its numbers of channels before and after padding."""

    geometry: Geometry
    dtype: torch.dtype
    inputs: int
    outputs: int
    wide_inputs: int
    wide_outputs: int

    def weight(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the padded weight in channels_last."""
        first, second = self.wide_outputs, self.wide_inputs
        if self.geometry.transposed:
            first, second = second, first
        if first != weight.shape[0]:
            weight = _pad_axis(weight, 0, first)
        return _widen(weight, second, self.dtype)

    def bias(self, bias: torch.Tensor) -> torch.Tensor:
        """Return the padded bias."""
        return _pad_axis(bias, 0, self.wide_outputs).to(self.dtype)


def _padding_for(site: Site) -> _Padding:
    geometry: Any = geometry_of(site.nodes[0])
    inputs, outputs, dtype = site.input.shape[1], site.output.shape[1], site.output.dtype
    lanes = _VECTOR_BYTES // dtype.itemsize
    wide_inputs, wide_outputs = inputs + -inputs % lanes, outputs + -outputs % lanes
    if inputs <= 4 and geometry.stride[-1] == 2 and not geometry.transposed:
        wide_inputs = 4  # cuDNN has kernels for this kind of first layer, at half the work of 8 channels
    return _Padding(geometry, dtype, inputs, outputs, wide_inputs, wide_outputs)


def _pad_axis(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1 - axis) + (0, size - tensor.shape[axis]))


def widened(x: torch.Tensor, channels: int, dtype: torch.dtype, with_triton: bool) -> torch.Tensor:
    """Return a channels_last copy of an image that is not empty, cast, and filled up to ``channels`` with zeros."""
    shape = (x.shape[0], channels, *x.shape[2:])
    result = x.new_empty_strided(shape, dense_strides(shape, channels_last(x.dim())), dtype=dtype)
    if with_triton and channels <= _FEW and x.dtype in toolkit.DTYPES and x.is_contiguous():
        from autolayout.implementations.cuda.kernels.widen import widen_into

        widen_into(result, x)
    else:
        result.zero_()[:, : x.shape[1]].copy_(x)
    return result


class _Widen(torch.autograd.Function):
    """Its gradient returns in the input's own layout and type."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, channels: int, dtype: torch.dtype, with_triton: bool) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.input = x.shape[1], order_of(x.shape, x.stride()), x.dtype
        return widened(x, channels, dtype, with_triton)

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        channels, order, dtype = ctx.input
        narrow = grad[:, :channels]
        return to_layout(narrow, order, dtype) if is_ordinary_backward(grad) else narrow, None, None, None


class _Narrow(torch.autograd.Function):
    """The first channels of an image. Unlike a slice's, its gradient is in channels_last."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, channels: int, with_triton: bool) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.wide, ctx.with_triton = x.shape[1], with_triton
        return x[:, :channels].detach()  # autograd would forbid writing to a view

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        if is_ordinary_backward(grad):
            return widened(grad, ctx.wide, grad.dtype, ctx.with_triton), None, None
        return _pad_axis(grad, 1, ctx.wide), None, None


def _widen(x: torch.Tensor, channels: int, dtype: torch.dtype, with_triton: bool = False) -> torch.Tensor:
    if x.shape[1] == channels:
        return to_layout(x, channels_last(x.dim()), dtype)
    if x.requires_grad and torch.is_grad_enabled():
        return _Widen.apply(x, channels, dtype, with_triton)
    return widened(x, channels, dtype, with_triton)


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    pattern = training.CONVOLUTION if graph.training else conv_patterns.CONVOLUTION
    return pattern.find(graph, node)


def _check(site: Site) -> str | None:
    if reason := toolkit.why_not_these([site.output.dtype]):
        return reason
    padding = _padding_for(site)
    if padding.geometry.groups > 1 or padding.geometry.rank == 1:
        return "it is for dense 2-D and 3-D convolutions"
    if (padding.inputs, padding.outputs) == (padding.wide_inputs, padding.wide_outputs):
        return "its channels need no padding"
    if not devices.of(site.device).launches_kernels and min(padding.inputs, padding.outputs) >= 8:
        return "without tensor cores it is worth trying only for fewer than 8 channels"
    return None if site.mode == TRAINING else fused.needs_cache(site)


def _build_inference(site: Site) -> Callable[..., Any]:
    pattern: conv_patterns.FusedConv = site.detail
    padding, with_triton = _padding_for(site), runs_triton(site)
    # A residual has the real number of channels, so it can be added only to the narrowed result.
    ends_apart = padding.wide_outputs > padding.outputs and pattern.residual is not None
    first_part = dataclasses.replace(pattern, epilogue=NO_EPILOGUE) if ends_apart else pattern
    convolve: Any = convolver(site, first_part, pattern.geometry)

    def compute(x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        x = _widen(x, padding.wide_inputs, padding.dtype, with_triton)
        if padding.wide_outputs == padding.outputs:
            return convolve(x, residual, weight, bias)
        result = convolve(x, None, weight, bias)[:, : padding.outputs]
        return fused.finish(pattern, result, residual) if ends_apart else result

    return fused.kernel(site, lambda weight, bias: (padding.weight(weight), padding.bias(bias)), compute, casts=False)


def _build_training(site: Site) -> Callable[..., Any]:
    padding, with_triton = _padding_for(site), runs_triton(site)
    read_weight, read_bias = map(site.reader, site.detail[1:])

    def run(x: torch.Tensor) -> torch.Tensor:
        if fused.result_shape(padding.geometry, padding.inputs, padding.outputs, x.shape) is None:
            return to_layout(site.as_written(x), channels_last(x.dim()))
        x, bias = _widen(x, padding.wide_inputs, padding.dtype, with_triton), read_bias()
        if bias is not None:
            bias = padding.bias(bias)
        result = torch.convolution(x, padding.weight(read_weight()), bias, *padding.geometry.arguments)
        if padding.wide_outputs == padding.outputs:
            return result
        return _Narrow.apply(result, padding.outputs, with_triton)

    return run


def _build(site: Site) -> Callable[..., Any]:
    return _build_training(site) if site.mode == TRAINING else _build_inference(site)


def add_entries() -> None:
    """Register this file's implementation."""
    register(
        "padded_stem",
        Pattern("convolution with an odd number of channels, and in inference what follows it", _find),
        _build,
        check=_check,
        default=False,
        converts_input=True,
        purpose="Pads the channels for the tensor cores, in the pass that converts and casts the input.",
    )
