"""Dense, grouped and transposed convolutions under autograd, with a residual and a ReLU after them.

The input's gradient is the transposed convolution, so both it and the forward pass run the inference kernels.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autolayout.capture.program import tensor_meta
from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import to_channels_last
from autolayout.implementations.aten import training
from autolayout.implementations.native import abi, layer, tensors
from autolayout.implementations.native.training import activation, repacked
from autolayout.implementations.native.training.depthwise import is_depthwise
from autolayout.implementations.native.training.weight_gradient import WeightGradient, live_taps
from autolayout.implementations.patterns.epilogue import Epilogue, follow_epilogue
from autolayout.implementations.patterns.fused import result_shape
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.site import Site

_RELU = abi.activation(Epilogue(activation="relu"))


def _without_dead_taps(geometry: Geometry, extent: tuple[int, ...]) -> tuple[Geometry, tuple[slice, ...]]:
    """Return a convolution without the outer taps that only ever read padding, and the part of the weight it uses."""
    outputs = geometry.output_extent(extent)
    window = abi.window(geometry, 1, extent, outputs)
    live = [live_taps(axis) for axis in (window.depth, window.height, window.width)[-geometry.rank :]]
    if all(live):
        kernel = tuple(taps[-1] + 1 - taps[0] for taps in live)
        padding = tuple(
            pad - taps[0] * gap for pad, taps, gap in zip(geometry.padding, live, geometry.dilation, strict=True)
        )
        smaller = dataclasses.replace(geometry, kernel=kernel, padding=padding)
        if kernel != geometry.kernel and min(padding) >= 0 and smaller.output_extent(extent) == outputs:
            return smaller, (slice(None), slice(None), *[slice(taps[0], taps[-1] + 1) for taps in live])
    return geometry, ()


class ConvolutionPlan:
    """The three passes of one convolution at one input size.

    Args:
        geometry: The convolution.
        weight_shape: Its weight's shape.
        relu: Whether a ReLU follows.
        shape: The input's shape.
        threads: How many threads to plan for.

    Attributes:
        output_shape: None where torch would refuse the input, or where the input or the result is empty.
        fits: Tests whether the kernels can take an input, a weight, a bias, and any tensors of the result's shape.
        fits_backward: The same, for the tensors of the backward pass.
    """

    def __init__(
        self,
        geometry: Geometry,
        weight_shape: tuple[int, ...],
        relu: bool,
        shape: tuple[int, ...],
        threads: int,
    ) -> None:
        self.geometry, self.weight_shape, self.relu, self.shape = geometry, weight_shape, relu, shape
        groups, transposed = geometry.groups, geometry.transposed
        channels = weight_shape[1] * groups, weight_shape[0]
        self.output_shape = result_shape(geometry, *(channels[::-1] if transposed else channels), shape)
        fits = functools.partial(tensors.fit_convolution, shape, weight_shape, self.output_shape)
        self.fits, self.fits_backward = tensors.remembering(fits), tensors.remembering(fits)
        if self.output_shape is None:
            return
        # A transposed convolution is the input gradient of an ordinary one, from its output back to its input.
        near, far = (self.output_shape[2:], shape[2:]) if transposed else (shape[2:], self.output_shape[2:])
        ordinary = dataclasses.replace(geometry, transposed=False, output_padding=(0,) * geometry.rank)
        window = abi.window(ordinary, shape[0], near, far)
        self._weight_gradient = WeightGradient(window, groups, weight_shape[0] // groups, weight_shape[1], threads)
        ordinary, self._live = _without_dead_taps(ordinary, near)
        axes = zip(near, ordinary.kernel, ordinary.stride, ordinary.padding, ordinary.dilation, strict=True)
        unread = tuple((size + 2 * pad - gap * (taps - 1) - 1) % step for size, taps, step, pad, gap in axes)
        reverse = dataclasses.replace(ordinary, transposed=True, output_padding=unread)
        forward, backward = (reverse, ordinary) if transposed else (ordinary, reverse)
        self.activation = _RELU if relu else abi.NO_ACTIVATION
        self._forward, self._backward = repacked.Convolution(forward, self.activation), repacked.Convolution(backward)

    def forward(self, x: torch.Tensor, weight: torch.Tensor, bias: Any, residual: Any = None) -> torch.Tensor:
        """Return the result, in channels_last."""
        return self._forward(x, weight[self._live] if self._live else weight, bias, residual)

    def input_gradient(self, grad: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Return the input's gradient, in channels_last."""
        return self._backward(grad, weight[self._live] if self._live else weight)

    def weight_gradient(self, grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Return the weight's gradient, contiguous."""
        images = (grad, x) if self.geometry.transposed else (x, grad)
        return self._weight_gradient(*images, self.weight_shape)


class NativeConvolution(torch.autograd.Function):
    """The convolution of a ConvolutionPlan, for tensors that it ``fits``."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, residual: Any, plan: ConvolutionPlan
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        y = plan.forward(x, weight, bias, residual)
        ctx.plan = plan
        ctx.save_for_backward(x, weight, y if plan.relu else None)
        return y

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        (x, weight, y), plan = ctx.saved_tensors, ctx.plan
        dx = dweight = None
        if is_ordinary_backward(grad) and plan.fits_backward(x, weight, None, y, grad):
            grad, dbias = activation.backward(plan.activation, y, grad, wanted[2])
            if wanted[1]:
                dweight = training.like_weight(plan.weight_gradient(grad, x), weight)
            if wanted[0]:
                dx = plan.input_gradient(grad, weight)
        else:
            if plan.relu:
                grad = torch.where(y <= 0, 0.0, grad)
            dx, dweight, dbias = training.convolution_gradients(plan.geometry, grad, x, weight, wanted)
        return dx, dweight, dbias, grad if wanted[3] else None, None


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    match = training.CONVOLUTION.find(graph, node)
    if match is None or is_depthwise(match.detail[0], tensor_meta(match.detail[1]).shape):  # type: ignore[union-attr]
        return None
    nodes = [node]
    epilogue = follow_epilogue(graph, nodes, ("relu",))
    return Match(tuple(nodes), nodes[-1], detail=(*match.detail, epilogue))


def _check(site: Site) -> str | None:
    geometry, weight, bias, _ = site.detail
    meta: Any = tensor_meta(weight)
    if geometry.groups > 1 and meta.shape[:2] == (geometry.groups, 1):
        return "it is not for transposed convolutions with one filter for each channel"
    if any(extra >= step for extra, step in zip(geometry.output_padding, geometry.stride, strict=True)):
        return "its output padding is not below its stride"
    return layer.needs_float32((site.input, site.output, meta, tensor_meta(bias)))


def _build(site: Site) -> Callable[..., Any]:
    geometry, weight, bias, epilogue = site.detail
    read_weight, read_bias, as_written = site.reader(weight), site.reader(bias), site.as_written
    settings = geometry, tensor_meta(weight).shape, epilogue.activation == "relu"  # type: ignore[union-attr]
    plan_for = functools.lru_cache(maxsize=8)(functools.partial(ConvolutionPlan, *settings))
    residual_at = None if epilogue.residual is None else site.inputs.index(epilogue.residual)

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        x, residual = inputs[0], None if residual_at is None else inputs[residual_at]
        plan, weight, bias = plan_for(x.shape, torch.get_num_threads()), read_weight(), read_bias()
        if not plan.fits(x, weight, bias, residual):
            return to_channels_last(as_written(*inputs))
        return NativeConvolution.apply(x, weight, bias, residual, plan)

    return run


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add_training(
        "native_train_conv",
        Pattern("convolution + residual + ReLU", _find),
        _build,
        check=_check,
        purpose="Native kernels for the forward pass and both gradients, with Winograd's algorithm where it gains.",
    )
