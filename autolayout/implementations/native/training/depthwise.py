"""Depthwise convolutions under autograd. One backward pass finds the gradients of both the input and the weight."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autolayout.capture.program import tensor_meta
from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import to_channels_last
from autolayout.implementations.aten import training
from autolayout.implementations.native import abi, layer, library, tensors
from autolayout.implementations.native.tensors import known_address
from autolayout.implementations.native.training import activation
from autolayout.implementations.patterns.fused import result_shape
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.layers.site import Site


class DepthwisePlan:
    """A depthwise convolution at one input size.

    Its attributes ``output_shape``, ``fits`` and ``fits_backward`` are like those of a ConvolutionPlan.
    """

    def __init__(self, geometry: Geometry, shape: tuple[int, ...]) -> None:
        self.geometry, self.shape, self.weight_shape = geometry, shape, (geometry.groups, 1, *geometry.kernel)
        self.output_shape: Any = result_shape(geometry, geometry.groups, geometry.groups, shape)
        if self.output_shape is not None:
            self.window = abi.window(geometry, shape[0], shape[2:], self.output_shape[2:])
        fits = functools.partial(tensors.fit_convolution, shape, self.weight_shape, self.output_shape)
        self.fits, self.fits_backward = tensors.remembering(fits), tensors.remembering(fits)


class NativeDepthwise(torch.autograd.Function):
    """The convolution of a DepthwisePlan, for tensors that it ``fits``."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, plan: DepthwisePlan) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.plan = plan
        ctx.save_for_backward(x, weight)
        (x, pixel_stride), weight, y = tensors.pixels_of(x), weight.contiguous(), tensors.empty_image(plan.output_shape)
        call = abi.TrainDepthwise(window=plan.window, channels=plan.shape[1], x=known_address(x), x_stride=pixel_stride)
        call.weight, call.bias, call.result = known_address(weight), known_address(bias), y.data_ptr()
        library.call("al_train_depthwise", call)
        return y

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        (x, stored), plan = ctx.saved_tensors, ctx.plan
        if not (is_ordinary_backward(grad) and plan.fits_backward(x, stored, None, grad)):
            return *training.convolution_gradients(plan.geometry, grad, x, stored, wanted), None
        grad, grad_stride = tensors.pixels_of(grad)
        dx = dweight = None
        call = abi.TrainDepthwise(
            window=plan.window, channels=plan.shape[1], grad=known_address(grad), grad_stride=grad_stride
        )
        if wanted[0]:
            weight, dx = stored.contiguous(), tensors.empty_image(plan.shape)
            call.weight, call.result = known_address(weight), dx.data_ptr()
        if wanted[1]:
            (x, call.x_stride), dweight = tensors.pixels_of(x), tensors.empty(*plan.weight_shape)
            call.x, call.dweight = known_address(x), dweight.data_ptr()
        if wanted[0] or wanted[1]:
            library.call("al_train_depthwise", call)
        dbias = activation.backward(abi.NO_ACTIVATION, None, grad, sums=True)[1] if wanted[2] else None
        return dx, None if dweight is None else training.like_weight(dweight, stored), dbias, None


def is_depthwise(geometry: Geometry, weight_shape: tuple[int, ...]) -> bool:
    """Return whether a convolution has one filter for each of several channels."""
    return not geometry.transposed and geometry.groups > 1 and weight_shape[:2] == (geometry.groups, 1)


def _check(site: Site) -> str | None:
    geometry, weight, bias = site.detail
    meta: Any = tensor_meta(weight)
    if not is_depthwise(geometry, meta.shape):
        return "it is for convolutions with one filter for each channel"
    return layer.too_large(geometry) or layer.needs_float32((site.input, site.output, meta, tensor_meta(bias)))


def _build(site: Site) -> Callable[..., Any]:
    geometry, weight, bias = site.detail
    read_weight, read_bias, as_written = site.reader(weight), site.reader(bias), site.as_written
    plan_for = functools.lru_cache(maxsize=8)(functools.partial(DepthwisePlan, geometry))

    def run(x: torch.Tensor) -> torch.Tensor:
        plan, weight, bias = plan_for(x.shape), read_weight(), read_bias()
        if not plan.fits(x, weight, bias):
            return to_channels_last(as_written(x))
        return NativeDepthwise.apply(x, weight, bias, plan)

    return run


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add_training(
        "native_train_depthwise",
        training.CONVOLUTION,
        _build,
        check=_check,
        purpose="A depthwise convolution that skips the padding, and finds both its gradients in one pass.",
    )
