"""Inference on the CPU through oneDNN, with weights packed beforehand into the order that its kernels read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout import private
from autolayout.capture.program import TensorMeta
from autolayout.core.layout import FORMATS, to_channels_last
from autolayout.implementations.onednn.packed_weight import PackedWeight
from autolayout.implementations.onednn.widening import Widening
from autolayout.implementations.patterns import conv as conv_patterns
from autolayout.implementations.patterns import fused
from autolayout.implementations.patterns.epilogue import IN_PLACE, NO_EPILOGUE, Epilogue, activation_at
from autolayout.implementations.patterns.fused import has_finite_norm
from autolayout.implementations.patterns.geometry import Geometry, as_rows, from_rows
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.site import Site
from autolayout.plan.records import INFERENCE, LAYOUTS

convolve = private.kernel("mkldnn._convolution_pointwise.default")
_convolve_add = private.kernel("mkldnn._convolution_pointwise.binary")
_convolve_into = private.kernel("mkldnn._convolution_pointwise_.binary")
_convolve_transposed = private.kernel("mkldnn._convolution_transpose_pointwise.default")
_linear = private.kernel("mkldnn._linear_pointwise.default")
_pack = private.kernel("mkldnn._reorder_convolution_weight.default")
_pack_transposed = private.kernel("mkldnn._reorder_convolution_transpose_weight.default")
_pack_linear = private.kernel("mkldnn._reorder_linear_weight.default")
_OPERATORS = (
    convolve,
    _convolve_add,
    _convolve_into,
    _convolve_transposed,
    _linear,
    _pack,
    _pack_transposed,
    _pack_linear,
)
_SMALL_NORM = 1 << 15  # elements; below this, the fixed cost of a oneDNN call is more than torch's whole norm takes
_POST_OP_NAMES = {"silu": ("swish", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}
_LOSE_NAN = ("relu", "hardtanh", "leaky_relu", "hardsigmoid")  # as post-ops they turn NaN into a number (torch 2.14)


def why_no_onednn(dtype: torch.dtype) -> str | None:
    """Return why oneDNN's fused operators cannot be used for a dtype, or None if they can."""
    if not all(_OPERATORS) or not torch.backends.mkldnn.is_available():
        return "this build of torch lacks oneDNN's fused operators"
    if not torch.backends.mkldnn.enabled:
        return "oneDNN is switched off"
    return None if private.onednn_supports(dtype) else f"oneDNN has no {dtype} kernels on this CPU"


def check(site: Site) -> str | None:
    """Return why a site cannot run on packed weights, or None if it can."""
    return fused.needs_cache(site) or why_no_onednn(site.output.dtype)


def settings(geometry: Geometry) -> tuple:
    """Return a convolution's settings in the order in which oneDNN's operators take them."""
    extra = [geometry.output_padding] if geometry.transposed else []
    return geometry.padding, *extra, geometry.stride, geometry.dilation, geometry.groups


def pack(weight: torch.Tensor, geometry: Geometry, shape: tuple[int, ...]) -> torch.Tensor:
    """Return a weight packed for inputs of one shape. See ``PackedWeight`` for why it suits no other."""
    if geometry.transposed:
        return _pack_transposed(weight.contiguous(), *settings(geometry), shape)
    return _pack(weight, *settings(geometry), shape)


def packed_weight(weight: torch.Tensor, geometry: Geometry, shape: tuple[int, ...] | None) -> PackedWeight:
    """Return a convolution's weight for all sizes, packed at once for an input's shape if one is given."""
    if shape is not None and len(shape) == 3:
        shape = (*shape[:2], 1, shape[2])
    return PackedWeight(weight, lambda plain, size: pack(plain, geometry, size), shape, keep_plain=geometry.transposed)


def convolve_unpacked(geometry: Geometry, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Convolve with a plain weight, at a size that may never come again.

    oneDNN compiles a kernel for each new size. A matrix product needs none, and torch avoids oneDNN on a small image.
    """
    if geometry.is_pointwise:
        return from_rows(F.linear(as_rows(x), weight.flatten(1), bias), x.shape)
    return to_channels_last(torch.convolution(x, weight, bias, *geometry.arguments))


def _post_op(epilogue: Epilogue) -> tuple[str, list[float], str]:
    """Return oneDNN's name, scalars and algorithm for an activation."""
    name, algorithm = _POST_OP_NAMES.get(epilogue.activation, (epilogue.activation, ""))
    return name, list(epilogue.parameters), algorithm


def convolve_at_any_size(geometry: Geometry, x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor) -> torch.Tensor:
    """Return a convolution that is not transposed, with nothing fused, on the form of the weight that suits ``x``."""
    packed = weight.packed_for(x.shape) if torch.backends.mkldnn.enabled else None
    if packed is None:
        return convolve_unpacked(geometry, x, weight.plain(), bias)
    return convolve(x, packed, bias, *settings(geometry), *_post_op(NO_EPILOGUE))


def _fuses_activation(site: Site) -> bool:
    """Return whether oneDNN is to apply the activation. Otherwise it runs afterwards, in place.

    One that turns NaN into a number needs a check of the input, which pays only if that is smaller than the result.
    """
    pattern: conv_patterns.FusedConv = site.detail
    if pattern.residual is not None:
        return False
    if pattern.epilogue.activation not in _LOSE_NAN:
        return True
    return site.output.dtype == torch.float32 and site.input.nbytes < site.output.nbytes


def _build_convolution(site: Site) -> Callable[..., Any]:
    pattern: conv_patterns.FusedConv = site.detail
    geometry = pattern.geometry.as_2d()
    inside, afterwards = (pattern.epilogue, NO_EPILOGUE) if _fuses_activation(site) else (NO_EPILOGUE, pattern.epilogue)
    operator = _convolve_transposed if geometry.transposed else convolve
    alone: tuple = (*settings(geometry), *_post_op(inside))
    summed: tuple = (*settings(geometry), "add", 1.0, None, [], None)
    overwrite = pattern.residual is not None and pattern.residual is not pattern.input and site.owns(pattern.residual)
    memory_format, onednn = FORMATS[geometry.rank + 2], torch.backends.mkldnn
    fewest_elements = min(math.prod(site.input.shape), _SMALL_NORM) if pattern.weight is None else 0

    def prepare(weight: torch.Tensor, bias: torch.Tensor) -> tuple:
        return packed_weight(weight, geometry, site.input.shape), bias

    def compute(x: torch.Tensor, residual: torch.Tensor | None, weight: PackedWeight, bias: torch.Tensor) -> Any:
        if not onednn.enabled or x.numel() < fewest_elements:
            return None
        packed = weight.packed_for(x.shape)
        if packed is None:
            if pattern.weight is None:  # torch's own norm has no kernel to compile for a new size
                return None
            return fused.finish(pattern, convolve_unpacked(geometry, x, weight.plain(), bias), residual)
        if residual is None:
            result = operator(x, packed, bias, *alone)
        elif geometry.transposed:
            result = operator(x, packed, bias, *alone).add_(residual)
        elif overwrite and residual.is_contiguous(memory_format=memory_format):
            result = _convolve_into(residual, x, packed, bias, *summed)
        else:
            result = _convolve_add(x, to_channels_last(residual), packed, bias, *summed)
        return afterwards.apply_(result)

    return fused.kernel(site, prepare, compute, inside.activation in _LOSE_NAN)


def _widening(site: Site) -> Widening:
    return Widening(site.detail.geometry.as_2d(), site.output.shape[-1], site.output.shape[1])


def _check_widened(site: Site) -> str | None:
    return _widening(site).unsuitable or check(site)


def _build_widened(site: Site) -> Callable[..., Any]:
    wide = _widening(site)

    def prepare(weight: torch.Tensor, bias: torch.Tensor) -> tuple:
        return packed_weight(wide.weight(weight), wide.geometry, site.input.shape), bias.repeat(wide.count)

    def compute(x: torch.Tensor, residual: torch.Tensor | None, weight: PackedWeight, bias: torch.Tensor) -> Any:
        packed = weight.packed_for(x.shape) if wide.fits(x) and torch.backends.mkldnn.enabled else None
        if packed is None:
            return None
        result = wide.narrowed(convolve(x, packed, bias, *settings(wide.geometry), *_post_op(NO_EPILOGUE)))
        # The zeros in the wider kernel spread a NaN or an infinity to neighbouring pixels.
        return fused.finish(site.detail, result, residual) if has_finite_norm(result) else None

    return fused.kernel(site, prepare, compute)


def _find_linear(graph: GraphView, node: fx.Node) -> Match | None:
    constants = conv_patterns.linear_constants(graph, node)
    if constants is None:
        return None
    user = graph.follow([node])
    epilogue = user and user not in graph.barriers and activation_at(graph, user, node)
    if user and epilogue and epilogue.activation in IN_PLACE and epilogue.activation not in _LOSE_NAN:
        return Match((node, user), user, detail=(*constants, epilogue))
    return Match((node,), node, detail=(*constants, NO_EPILOGUE))


def _build_linear(site: Site) -> Callable[..., Any]:
    post_op = _post_op(site.detail[2])
    output: TensorMeta = site.output
    dtype, rows, unfused = output.dtype, math.prod(output.shape[:-1]), site.unfused
    features = site.input.shape[-1]

    def pack_for(weight: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
        return _pack_linear(weight.contiguous(), size[0])

    def derive(weight: torch.Tensor, bias: torch.Tensor | None) -> tuple:
        packed = PackedWeight(weight.detach().to(dtype), pack_for, (rows,))
        return packed, None if bias is None else bias.to(dtype, copy=True)

    prepacked = site.derived(derive, site.detail[:2])

    def run(x: torch.Tensor) -> torch.Tensor:
        weights = prepacked.value
        if weights is None or not x.numel() or x.dim() < 2 or x.shape[-1] != features:
            return unfused(x)
        packed = weights[0].packed_for((x.numel() // features,)) if torch.backends.mkldnn.enabled else None
        if packed is None:
            return unfused(x)
        return _linear(x.to(dtype), packed, weights[1], *post_op)

    return run


def add_entries() -> None:
    """Register this file's implementations."""
    add = functools.partial(register, devices="cpu", modes=INFERENCE, check=check)
    add(
        "packed_linear",
        Pattern("Linear + activation", _find_linear),
        _build_linear,
        layouts=LAYOUTS,
        default=False,
        purpose="One oneDNN call on packed weights, with the activation fused.",
    )
    add(
        "packed_norm",
        conv_patterns.NORM,
        _build_convolution,
        default=False,
        purpose="A norm and its activation in one pass, as a depthwise convolution.",
    )
    add(
        "widened_conv",
        conv_patterns.CONVOLUTION,
        _build_widened,
        check=_check_widened,
        default=False,
        purpose="Computes neighbouring pixels together, because few output channels leave the vector unit idle.",
    )
    add(
        "packed_conv",
        conv_patterns.CONVOLUTION,
        _build_convolution,
        overwrites=True,
        purpose="One oneDNN call on packed weights, with the norm folded in and the residual and activation fused.",
    )
