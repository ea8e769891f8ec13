"""BatchNorm, GroupNorm and InstanceNorm with their residual and activation, in two passes forward and two backward.

Of the images, only the input is saved. The backward pass computes the activation's input again.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autolayout.core.autograd import is_ordinary_backward, only_wanted, torch_gradients
from autolayout.core.layout import to_channels_last
from autolayout.implementations.native import abi, layer, library, tensors
from autolayout.implementations.native.tensors import known_address
from autolayout.implementations.native.training import activation
from autolayout.implementations.patterns import norm as norm_patterns
from autolayout.implementations.patterns.epilogue import Epilogue
from autolayout.implementations.patterns.norm import FROZEN, GROUP, INSTANCE, FusedNorm
from autolayout.layers.site import Site


def _fits(fused: FusedNorm, x: torch.Tensor, residual: Any, slope: Any, *vectors: Any) -> bool:
    if not tensors.is_plain(x) or x.dim() < 3:
        return False
    channels = x.shape[1]
    if x.numel() <= channels * _samples(fused, x.shape) or channels % (fused.groups or 1):
        return False
    if not all(tensors.is_vector(vector, channels) for vector in vectors):
        return False
    has_slope = tensors.is_vector(slope, 1) or tensors.is_vector(slope, channels)
    return has_slope and (residual is None or tensors.has_shape(residual, x.shape))


def _fits_backward(fused: FusedNorm, length: Any, grad: Any, statistics: Any, x: torch.Tensor, *others: Any) -> bool:
    return (
        _fits(fused, x, *others) and tensors.has_shape(grad, x.shape) and tensors.is_vector(statistics, length(x.shape))
    )


def _samples(fused: FusedNorm, shape: torch.Size) -> int:
    """Return how many sets of statistics an input of this shape has."""
    return shape[0] if fused.kind in (GROUP, INSTANCE) else 1


def _settings(fused: FusedNorm, shape: torch.Size) -> abi.Struct:
    channels, samples = shape[1], _samples(fused, shape)
    return abi.Norm(
        samples=samples, pixels=shape.numel() // channels // samples, channels=channels,
        group_size=channels // fused.groups if fused.groups else 1, frozen=fused.kind == FROZEN, eps=fused.eps,
        momentum=fused.momentum, activation=abi.activation(fused.epilogue),
    )  # fmt: skip


def _statistics_length(fused: FusedNorm, keeps_bias: bool, shape: torch.Size) -> int:
    return (2 * _samples(fused, shape) + keeps_bias) * shape[1]


class NormLayer:
    """A FusedNorm as the kernels take it. After a residual, its only activation may be ReLU.

    Attributes:
        recomputes: Whether the backward pass computes the activation's input again. It needs the bias for that, which
            torch would not save and the caller may overwrite. So a copy is kept after the statistics.
        fits: Tests whether the kernels can take an input, a residual, a slope, and vectors with a number for each
            channel. torch computes the rest, or refuses them.
        fits_backward: The same, after a gradient and the statistics.
    """

    def __init__(self, fused: FusedNorm) -> None:
        self.fused, self.activates = fused, fused.epilogue.activation != "none"
        self.recomputes = self.activates and fused.epilogue.residual is None
        self.settings = functools.lru_cache(maxsize=8)(functools.partial(_settings, fused))
        self.statistics_length = functools.partial(_statistics_length, fused, self.recomputes)
        self.fits = tensors.remembering(functools.partial(_fits, fused))
        self.fits_backward = tensors.remembering(functools.partial(_fits_backward, fused, self.statistics_length))


def _point_at(norm: abi.Struct, x: torch.Tensor, stride: int, weight: Any, slopes: Any, statistics: Any) -> None:
    """Give an ``abi.Norm`` the tensors of both passes, which the caller checks and keeps."""
    norm.x, norm.x_stride, norm.statistics = known_address(x), stride, known_address(statistics)
    norm.weight, norm.slope = known_address(weight), known_address(slopes)


def _kept_bias(norm: abi.Struct) -> int:
    return norm.statistics + 8 * norm.samples * norm.channels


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
        y, statistics = tensors.empty_image(shape), tensors.empty(norm.statistics_length(shape))
        call = abi.NormForward(norm.settings(shape))
        arguments, call.y = call.norm, y.data_ptr()
        _point_at(arguments, rows, pixel_stride, weight, slopes, statistics)
        arguments.bias = known_address(bias)
        if bias is not None and norm.recomputes:
            call.kept_bias = _kept_bias(arguments)
        if residual is not None:
            residual, call.residual_stride = tensors.pixels_of(residual)
            call.residual = known_address(residual)
        mean, var = running
        if arguments.frozen:
            call.running_mean, call.running_var = known_address(mean), known_address(var)
        elif mean is not None:
            call.running_mean, call.running_var, running = mean.data_ptr(), var.data_ptr(), (None, None)
        library.call("al_train_norm", call)
        ctx.layer = norm, running, bias
        ctx.save_for_backward(x, weight, slope, statistics, y if residual is not None and norm.activates else None)
        return y

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        x, weight, slope, statistics, y = saved = ctx.saved_tensors
        (norm, _, bias), shape = ctx.layer, grad.shape
        if not (is_ordinary_backward(grad) and norm.fits_backward(grad, statistics, x, y, slope, weight)):
            return *_torch_gradients(ctx, saved, grad, wanted), None, None
        channels = shape[1]
        (x, pixel_stride), slopes = tensors.pixels_of(x), _each_channel(slope, channels)
        call = abi.NormBackward(norm.settings(shape))
        arguments = call.norm
        _point_at(arguments, x, pixel_stride, weight, slopes, statistics)
        if bias is not None and norm.recomputes:
            arguments.bias = _kept_bias(arguments)
        grad, call.grad_stride = tensors.pixels_of(grad)
        dx = tensors.empty_image(shape) if wanted[0] else None
        dz = grad  # the gradient before the activation
        if norm.activates:
            dz = dx if y is None and dx is not None else tensors.empty_image(shape)
        y = None if y is None else tensors.dense_pixels(y)
        dweight, dbias, dslope = [tensors.empty(channels) if is_wanted else None for is_wanted in wanted[1:4]]
        call.grad, call.y, call.dz, call.dx = map(known_address, (grad, y, dz, dx))
        call.dweight, call.dbias, call.dslope = map(known_address, (dweight, dbias, dslope))
        library.call("al_train_norm_backward", call)
        if dslope is not None:
            dslope = dslope.sum_to_size(slope.shape)
        return dx, dweight, dbias, dslope, dz if wanted[4] else None, None, None


def _torch_gradients(ctx: Any, saved: tuple, grad: torch.Tensor, wanted: Sequence[bool]) -> list[torch.Tensor | None]:
    """Return the gradients of the first five arguments through torch's own operators."""
    (x, weight, slope, statistics, y), (norm, running, bias) = saved, ctx.layer
    fused = norm.fused
    if bias is not None:  # its place in the graph, with the value that it had where any gradient depends on that
        with torch.enable_grad():
            bias = bias.clone()
        bias.detach().copy_(statistics[-len(bias) :] if norm.recomputes else 0)
    if y is not None:  # ReLU after a residual, which was not saved
        grad = torch.where(y <= 0, 0.0, grad)

    def compute(x: torch.Tensor, weight: Any, bias: Any, slope: Any) -> torch.Tensor:
        z = fused.normalize(x, weight, bias, *running)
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
        if weight is not None and fused.kind == INSTANCE:  # torch saves a copy, so the caller may write to it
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
