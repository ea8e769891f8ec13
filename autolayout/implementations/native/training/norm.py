"""BatchNorm, GroupNorm and InstanceNorm with their residual and activation, in two passes forward and two backward.

Of the images, only the input is saved. The backward pass computes the activation's input again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autolayout.core.autograd import is_ordinary_backward, only_wanted, torch_gradients
from autolayout.core.layout import to_channels_last
from autolayout.implementations.native import abi, layer, library, tensors
from autolayout.implementations.native.tensors import address, known_address
from autolayout.implementations.native.training import activation
from autolayout.implementations.patterns import norm as norm_patterns
from autolayout.implementations.patterns.epilogue import Epilogue
from autolayout.implementations.patterns.norm import FROZEN, GROUP, INSTANCE, FusedNorm
from autolayout.layers.site import Site


class NormLayer:
    """A FusedNorm as the kernels take it. After a residual, its only activation may be ReLU."""

    def __init__(self, fused: FusedNorm) -> None:
        self.fused, self.activation = fused, abi.activation(fused.epilogue)
        # Whether the backward pass computes the activation's input again, for which it needs the bias.
        self.recomputes = fused.epilogue.activation != "none" and fused.epilogue.residual is None
        self.per_image = fused.kind in (GROUP, INSTANCE)

    def samples(self, shape: torch.Size) -> int:
        """Return how many sets of statistics an input of this shape has."""
        return shape[0] if self.per_image else 1

    def arguments(self, x: torch.Tensor, stride: int, weight: Any, bias: Any, slopes: Any) -> abi.Struct:
        """Return the ``abi.Norm`` of both passes, without its statistics. The caller checks and keeps the tensors."""
        fused, channels, samples = self.fused, x.shape[1], self.samples(x.shape)
        return abi.Norm(
            samples=samples, pixels=x.numel() // channels // samples, channels=channels,
            group_size=channels // fused.groups if fused.groups else 1, frozen=fused.kind == FROZEN, eps=fused.eps,
            momentum=fused.momentum, activation=self.activation, x=known_address(x), x_stride=stride,
            weight=known_address(weight), bias=known_address(bias), slope=known_address(slopes),
        )  # fmt: skip

    def fits(self, x: torch.Tensor, residual: Any, slope: Any, *vectors: Any) -> bool:
        """Return whether the kernels can take these tensors. torch computes the rest, or refuses them."""
        shape = x.shape
        if not tensors.is_plain(x) or len(shape) < 3:
            return False
        channels = shape[1]
        if shape.numel() <= channels * self.samples(shape) or channels % (self.fused.groups or 1):
            return False
        if residual is not None and not (tensors.is_plain(residual) and residual.shape == shape):
            return False
        for vector in vectors:
            if not tensors.is_vector(vector, channels):
                return False
        return tensors.is_vector(slope, 1) or tensors.is_vector(slope, channels)


def _each_channel(slope: torch.Tensor | None, channels: int) -> torch.Tensor | None:
    return slope if slope is None else slope.expand(channels).contiguous()


class NativeNorm(torch.autograd.Function):
    """The norm of a NormLayer, for tensors that it ``fits``."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: Any, bias: Any, slope: Any, residual: Any, norm: NormLayer, running: tuple
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        shape = x.shape
        (rows, pixel_stride), slopes = tensors.pixels_of(x), _each_channel(slope, shape[1])
        y, statistics = tensors.empty_image(shape), tensors.empty(2 * norm.samples(shape) * shape[1])
        call = abi.NormForward(norm=norm.arguments(rows, pixel_stride, weight, bias, slopes), y=y.data_ptr())
        call.norm.statistics = statistics.data_ptr()
        if residual is not None:
            residual, call.residual_stride = tensors.pixels_of(residual)
            call.residual = known_address(residual)
        mean, var = running
        if call.norm.frozen:
            call.running_mean, call.running_var = address(mean), address(var)
        elif mean is not None:
            call.running_mean, call.running_var, running = address(mean, True), address(var, True), (None, None)
        library.call("al_train_norm", call)
        ctx.norm, ctx.running = norm, running
        needs_result = residual is not None and norm.activation.kind
        ctx.save_for_backward(
            x, weight, bias if norm.recomputes else None, slope, statistics, y if needs_result else None
        )
        return y

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        x, weight, bias, slope, statistics, y = saved = ctx.saved_tensors
        norm, shape = ctx.norm, grad.shape
        if not (is_ordinary_backward(grad) and x.shape == shape and norm.fits(x, y, slope, weight, bias)):
            return *_torch_gradients(ctx, saved, grad, wanted), None, None
        channels = shape[1]
        (x, pixel_stride), slopes = tensors.pixels_of(x), _each_channel(slope, channels)
        length = 2 * norm.samples(shape) * channels
        if not tensors.is_vector(statistics, length):  # a saved-tensor hook changed it
            statistics = tensors.empty(length).copy_(statistics)
        call = abi.NormBackward(norm=norm.arguments(x, pixel_stride, weight, bias, slopes))
        call.norm.statistics = known_address(statistics)
        grad, call.grad_stride = tensors.pixels_of(grad)
        dx = tensors.empty_image(shape) if wanted[0] else None
        dz = grad  # the gradient before the activation
        if norm.activation.kind:
            dz = dx if y is None and dx is not None else tensors.empty_image(shape)
        y = None if y is None else tensors.dense_pixels(y)
        dweight, dbias, dslope = (tensors.empty(channels) if is_wanted else None for is_wanted in wanted[1:4])
        call.grad, call.y, call.dz = address(grad), known_address(y), known_address(dz)
        call.dx, call.dweight, call.dbias, call.dslope = (
            None if new is None else new.data_ptr() for new in (dx, dweight, dbias, dslope)
        )
        library.call("al_train_norm_backward", call)
        if dslope is not None:
            dslope = dslope.sum_to_size(slope.shape)
        return dx, dweight, dbias, dslope, dz if wanted[4] else None, None, None


def _torch_gradients(ctx: Any, saved: tuple, grad: torch.Tensor, wanted: Sequence[bool]) -> list[torch.Tensor | None]:
    """Return the gradients of the first five arguments through torch's own operators."""
    (x, weight, bias, slope, _, y), fused = saved, ctx.norm.fused
    if bias is None and wanted[2]:  # it was not saved, because no gradient depends on its value
        bias = x.new_zeros(x.shape[1]).requires_grad_()
    if y is not None:  # ReLU after a residual, which was not saved
        grad = torch.where(y <= 0, 0.0, grad)

    def compute(x: torch.Tensor, weight: Any, bias: Any, slope: Any) -> torch.Tensor:
        z = fused.normalize(x, weight, bias, *ctx.running)
        return z if y is not None else fused.epilogue.apply(z, None, slope)

    found = torch_gradients(compute, (x, weight, bias, slope), wanted, grad) if any(wanted[:4]) else [None] * 4
    return [*found, grad if wanted[4] else None]


def _build(site: Site) -> Callable[..., Any]:
    fused: FusedNorm = site.detail
    epilogue, finish = fused.epilogue, None
    residual_at = None if epilogue.residual is None else site.inputs.index(epilogue.residual)
    if residual_at is not None and epilogue.activation not in ("none", "relu"):
        # Its derivative needs the sum, so the sum is made a tensor of its own.
        finish, fused = activation.activator(epilogue), dataclasses.replace(fused, epilogue=Epilogue(epilogue.residual))
    norm, as_written = NormLayer(fused), site.as_written
    nodes = fused.weight, fused.bias, fused.running_mean, fused.running_var, epilogue.slope
    read_weight, read_bias, read_mean, read_var, read_slope = map(site.reader, nodes)

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        x, residual = inputs[0], None if residual_at is None else inputs[residual_at]
        weight, bias, mean, var, slope = read_weight(), read_bias(), read_mean(), read_var(), read_slope()
        if not norm.fits(x, residual, slope, weight, bias, mean, var):
            return to_channels_last(as_written(*inputs))
        # The caller may write to what torch would not have saved, so the backward pass gets copies of those.
        if bias is not None and norm.recomputes:
            bias = bias.clone()
        if weight is not None and fused.kind == INSTANCE:
            weight = weight.clone()
        if finish is None:
            return NativeNorm.apply(x, weight, bias, slope, residual, norm, (mean, var))
        return finish(NativeNorm.apply(x, weight, bias, None, residual, norm, (mean, var)), slope)

    return run


def _check(site: Site) -> str | None:
    return layer.needs_float32((*site.detail.tensors, site.output))


def add_entries() -> None:
    """Register this file's implementations."""
    layer.add_training(
        "native_train_batch_norm",
        norm_patterns.batch_norm_pattern(),
        _build,
        check=_check,
        purpose="BatchNorm, the residual and the activation in two passes, and two more for the gradients.",
    )
    layer.add_training(
        "native_train_group_norm",
        norm_patterns.group_norm_pattern(),
        _build,
        check=_check,
        purpose="GroupNorm or InstanceNorm with the residual and the activation, accurate however large the mean is.",
    )
