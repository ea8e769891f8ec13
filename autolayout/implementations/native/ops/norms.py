"""Native norms for inference: a BatchNorm with no convolution before it, GroupNorm, InstanceNorm and LayerNorm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import tensor_meta
from autolayout.core.layout import channels_last
from autolayout.implementations.native import abi, layer, library
from autolayout.implementations.native.ops.general import is_near_a_layer
from autolayout.implementations.native.ops.pointwise import along_channels
from autolayout.implementations.native.ops.products import with_any_activation
from autolayout.implementations.native.ops.weights import Vectors
from autolayout.implementations.native.planner import broadcasting
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import KernelCall
from autolayout.implementations.native.planner.elementwise import Expression, elementwise
from autolayout.implementations.native.planner.strided import Computed, Strided
from autolayout.implementations.native.planner.values import Buffer, Declined, PlannedTensor, divide_up, new_tensor
from autolayout.implementations.patterns import conv as conv_patterns
from autolayout.implementations.patterns import norm as norm_patterns
from autolayout.implementations.patterns.folding import fold
from autolayout.implementations.patterns.fused import has_finite_norm, needs_cache
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import NORMS, argument, kind
from autolayout.layers.site import Site

_CHUNK_FLOATS = 8192  # read once for all of a chunk's channels, so they should fit the first-level cache


@dataclass(frozen=True)
class _LayerNorm:
    channels: int
    weight: fx.Node | None
    bias: fx.Node | None
    eps: float


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    if graph.training:
        return None
    if node.target is not F.layer_norm:
        if kind(node) not in NORMS or not is_near_a_layer(graph, node):
            return None
        frozen = with_any_activation(graph, conv_patterns.norm_at(graph, node))
        return frozen or norm_patterns.group_norm_at(abi.ACTIVATIONS, graph, node)
    x, shape, eps = argument(node, 0, "input"), argument(node, 1, "normalized_shape"), argument(node, 4, "eps", 1e-5)
    weight, bias = argument(node, 2, "weight"), argument(node, 3, "bias")
    one_axis = isinstance(shape, (list, tuple)) and len(shape) == 1 and type(shape[0]) is int
    if not one_axis or type(eps) not in (int, float) or graph.is_fixed(x) or not tensor_meta(x):
        return None
    if not (graph.is_constant(weight) and graph.is_constant(bias)):
        return None
    return Match((node,), node, detail=_LayerNorm(shape[0], weight, bias, eps))


def _affine(gain: torch.Tensor | None, offset: torch.Tensor | None) -> Vectors:
    return Vectors(1.0 if gain is None else gain, 0.0 if offset is None else offset)


def _per_channel(vectors: Vectors, channels: int) -> list[torch.Tensor]:
    """Return a norm's gain and offset, or its scale and shift."""
    tensors = [vectors.per_channel(index, channels) for index in range(2)]
    if any(shape and shape.numel() != channels for shape in vectors.shapes):
        raise Declined("torch refuses this number of channels")
    return [tensor for tensor in tensors if tensor is not None]


def _build_batch_norm(site: Site, fused: conv_patterns.FusedConv) -> layer.NativeLayer:
    def derive(*values: Any) -> Vectors | tuple:
        scale, shift = fold(fused, layer.in_float32(site), iter(values))
        return Vectors(scale, shift) if has_finite_norm(scale) and has_finite_norm(shift) else ()

    activation, is_image = abi.activation(fused.epilogue), site.is_image

    def plan(builder: Builder, vectors: Vectors, given: Any) -> Computed:
        x = builder.numbers(given)
        scale, shift = [
            along_channels(given, builder.constant_view(vector, vector.shape)).numbers
            for vector in _per_channel(vectors, given.shape[1])
        ]
        result = broadcasting.compute(builder, Expression(abi.MULTIPLY_ADD, x, scale, shift, activation))
        return Computed(result, channels_last(given.dim()) if is_image else None)

    return layer.NativeLayer(site, plan, site.derived(derive, fused.constants), ignores_layout=True)


def _build_group_norm(site: Site, fused: norm_patterns.FusedNorm) -> layer.NativeLayer:
    activation, has_residual = abi.activation(fused.epilogue), fused.epilogue.residual is not None

    def plan(builder: Builder, vectors: Vectors, *inputs: Any) -> PlannedTensor:
        x = builder.operand(inputs[0])
        residual = builder.operand(inputs[-1]) if has_residual else None
        pixels, channels = x.buffer.pixels, x.shape[1]
        groups = fused.groups or channels
        if builder.careful or pixels < 2 or channels % groups or (residual is not None and residual.shape != x.shape):
            raise Declined("it is for finite images of several pixels")
        gain, offset = map(builder.address, _per_channel(vectors, channels))
        chunk = min(256, max(64, _CHUNK_FLOATS // channels))
        arguments = abi.GroupNorm(
            pixels=pixels, channels=channels, chunk=chunk, groups=groups, eps=fused.eps, gain=gain, offset=offset
        )
        moments, affine = Buffer(divide_up(pixels, chunk), 2 * channels), Buffer(1, 2 * channels)
        scale, shift = affine.slice(0, channels), affine.slice(channels, channels)
        out = new_tensor(x.shape[0], channels, x.extent)
        builder.calls += [
            KernelCall((moments, x.buffer), ("al_moments", arguments)),
            KernelCall((affine, moments), ("al_group_scale", arguments)),
            elementwise(out.buffer, x.buffer, scale, shift, abi.NO_ACTIVATION if has_residual else activation),
        ]
        if residual is None:
            return out
        total = new_tensor(x.shape[0], channels, x.extent)
        builder.calls.append(elementwise(total.buffer, out.buffer, None, residual.buffer, activation))
        return total

    return layer.NativeLayer(site, plan, site.derived(_affine, [fused.weight, fused.bias]))


def _build_layer_norm(site: Site, norm: _LayerNorm) -> layer.NativeLayer:
    def plan(builder: Builder, vectors: Vectors, given: Any) -> Computed:
        buffer, x = builder.rows(given)
        if builder.careful:
            raise Declined("it is for finite variances")
        if buffer.channels != norm.channels:
            raise Declined("torch refuses this number of channels")
        gain, offset = map(builder.address, _per_channel(vectors, norm.channels))
        out = Buffer(buffer.pixels, buffer.channels)
        arguments = abi.LayerNorm(pixels=out.pixels, channels=out.channels, eps=norm.eps, gain=gain, offset=offset)
        builder.calls.append(KernelCall((out, buffer), ("al_layer_norm", arguments)))
        return Computed(Strided(out, x.axes), tuple(range(len(x.axes))))

    return layer.NativeLayer(site, plan, site.derived(_affine, [norm.weight, norm.bias]), ignores_layout=True)


def _check(site: Site) -> str | None:
    if isinstance(site.detail, _LayerNorm) and site.detail.channels < library.lanes():
        return "it has fewer channels than a vector has lanes"
    return needs_cache(site) or layer.check(site, any_rank=isinstance(site.detail, _LayerNorm))


def _build(site: Site) -> layer.NativeLayer:
    if isinstance(site.detail, conv_patterns.FusedConv):
        return _build_batch_norm(site, site.detail)
    if isinstance(site.detail, _LayerNorm):
        return _build_layer_norm(site, site.detail)
    return _build_group_norm(site, site.detail)


def add_entries() -> None:
    """Register this file's implementation."""
    pattern = Pattern("BatchNorm, GroupNorm or InstanceNorm + activation, or LayerNorm", _find)
    layer.add("native_norm", pattern, _build, "Normalizes and activates inside a native region.", check=_check)
