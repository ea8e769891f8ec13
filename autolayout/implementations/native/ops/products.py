"""``native_conv`` and ``native_linear``: the layers that are matrix products, with all that fuses into them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autolayout.core.layout import to_channels_last
from autolayout.implementations.native import abi, layer, library, tensors
from autolayout.implementations.native.ops import moves
from autolayout.implementations.native.ops.before_resizing import SplittableWeights, convolve_parts, follows_a_resize
from autolayout.implementations.native.ops.convolution import convolve
from autolayout.implementations.native.ops.live_convolution import (
    LiveWeights,
    convolve_live,
    is_faster_live,
    live_weights,
)
from autolayout.implementations.native.ops.weights import ConvolutionWeights, suits_depthwise
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import KernelCall
from autolayout.implementations.native.planner.strided import Computed, Strided, axes_of
from autolayout.implementations.native.planner.values import Declined, PlannedTensor
from autolayout.implementations.native.training import repacked
from autolayout.implementations.patterns import branches
from autolayout.implementations.patterns import conv as conv_patterns
from autolayout.implementations.patterns.folding import scale_and_shift
from autolayout.implementations.patterns.fused import has_finite_norm, result_shape
from autolayout.implementations.patterns.geometry import pointwise
from autolayout.implementations.portable.upsampling import UPSAMPLED
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.site import Site
from autolayout.plan.records import LAYOUTS

_MOST_PHASES = 256


def with_any_activation(graph: GraphView, match: Match | None) -> Match | None:
    """Return the match of a FusedConv, grown by an activation that only the native kernels can fuse."""
    if match is None or match.detail.epilogue.activation != "none":
        return match
    nodes = list(match.nodes)
    epilogue = replace(layer.take_activation(graph, nodes), residual=match.detail.residual)
    return Match(tuple(nodes), nodes[-1], detail=replace(match.detail, epilogue=epilogue))


def _find_convolution(graph: GraphView, node: fx.Node) -> Match | None:
    # upsampled_conv makes one layer of a resize and its convolution, so the same layer is offered here.
    match = branches.find(graph, node) or conv_patterns.CONVOLUTION.find(graph, node) or UPSAMPLED.find(graph, node)
    return with_any_activation(graph, match)


def _check_convolution(site: Site) -> str | None:
    geometry, inputs, outputs = site.detail.geometry, site.input.shape[1], site.output.shape[1]
    if geometry.transposed and math.prod(geometry.stride) > _MOST_PHASES:
        return "its stride is too large"
    if (
        geometry.groups > 8
        and outputs // geometry.groups < library.lanes() // 2
        and not suits_depthwise(geometry, inputs, outputs)
    ):
        return "its groups have too few channels to fill a vector"
    head = site.nodes[0]
    if head is site.detail.input and not set(head.all_input_nodes) <= set(site.inputs):
        return "the size to resize to comes from the model's attributes"
    return layer.check(site)


def _repacking(site: Site) -> Callable[..., torch.Tensor]:
    """Return a kernel that packs the weight anew in each call, as training does, for one that cannot be read live."""
    fused, convolution = site.detail, repacked.Convolution(site.detail.geometry)
    readers = list(map(site.reader, fused.constants))
    per_channel = (-1, *(1,) * fused.geometry.rank)

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        x, residual = inputs[0], None if fused.residual is None else inputs[-1]
        values = (read() for read in readers)
        if isinstance(fused, branches.BranchSum):
            scale, (weight, shift) = None, branches.fold(fused, site.output, values)
        else:
            weight, (scale, shift) = next(values), scale_and_shift(fused, site.output, values)
        shape = result_shape(fused.geometry, site.input.shape[1], site.output.shape[1], x.shape)
        fits = shape is not None and (residual is None or residual.shape == shape)
        if not (fits and all(map(tensors.is_plain, (weight, *inputs)))):
            return site.uncached(*inputs)
        result = convolution(x, weight)
        if scale is not None:
            result.mul_(scale.view(per_channel))
        result.add_(shift.view(per_channel))
        if not has_finite_norm(result):  # the padding, or the folding, may have moved a NaN
            return site.uncached(*inputs)
        return to_channels_last(fused.epilogue.apply(result, residual))

    return run


def _build_convolution(site: Site) -> layer.NativeLayer:
    fused, activation, output = site.detail, abi.activation(site.detail.epilogue), layer.in_float32(site)
    has_residual, head, is_sum = fused.residual is not None, site.nodes[0], isinstance(fused, branches.BranchSum)
    resize = layer.operator_plan(moves.interpolate, head) if head is fused.input else None
    channels, uses = output.shape[1], output.shape[0] * math.prod(output.shape[2:])
    prefers_live = is_faster_live(fused.geometry, site.input.shape[1], channels, uses)
    may_split = fused.geometry.is_pointwise and follows_a_resize(fused.input) and not (prefers_live or is_sum)

    def derive(*values: Any) -> ConvolutionWeights | tuple:
        weight, bias = branches.fold(fused, output, iter(values))
        # Folding, and skipping the padding, would move a NaN in the weights elsewhere. torch runs those.
        if not (has_finite_norm(weight) and has_finite_norm(bias)):
            return ()
        return (SplittableWeights if may_split else ConvolutionWeights)(weight, bias, fused.geometry)

    def plan(builder: Builder, weights: ConvolutionWeights | LiveWeights, *inputs: Any) -> PlannedTensor:
        residual = builder.operand(inputs[-1]) if has_residual else None
        x = inputs[0] if resize is None else resize(builder, None, *inputs[: len(head.all_input_nodes)])
        if isinstance(weights, LiveWeights):
            return convolve_live(builder, weights, builder.operand(x), residual, activation)
        image = builder.operand(x)
        if is_sum and builder.careful:
            raise Declined("it is for finite numbers")
        if isinstance(weights, SplittableWeights):
            return convolve_parts(builder, weights, image, residual, activation)
        out = convolve(builder, weights, image, residual, activation)
        if is_sum:
            size = abi.Finite(image.buffer.pixels, image.buffer.channels)
            builder.calls.append(KernelCall((out.buffer, image.buffer), ("al_check_finite", size)))
        return out

    def scaled_live(*values: Any) -> LiveWeights | None:
        *others, scale = values
        if not (isinstance(scale, torch.Tensor) and scale.is_contiguous()):
            return None
        return live_weights(fused.geometry, *others, scale=scale.view(-1))  # type: ignore[misc]

    steps, live = [name for name, _ in fused.steps], None
    if not is_sum and steps in ([], ["batch_norm"], ["mul"], ["batch_norm", "mul"]):
        live = scaled_live if "mul" in steps else functools.partial(live_weights, fused.geometry)
    prepacked = site.derived(derive, fused.constants, live, prefers_live)
    repacks = (is_sum or fused.geometry.transposed) and fused.geometry.groups == 1 and site.autocast is None
    return layer.NativeLayer(site, plan, prepacked, ignores_layout=True, uncached=_repacking(site) if repacks else None)


def _find_linear(graph: GraphView, node: fx.Node) -> Match | None:
    constants = conv_patterns.linear_constants(graph, node)
    if constants is None:
        return None
    nodes = [node]
    activation = abi.activation(layer.take_activation(graph, nodes))
    return Match(tuple(nodes), nodes[-1], detail=(*constants, activation))


def linear(
    builder: Builder, weights: ConvolutionWeights | LiveWeights, given: Any, activation: abi.Struct = abi.NO_ACTIVATION
) -> Computed:
    """Add a product over a value's last axis, and return its result."""
    buffer, x = builder.rows(given)
    row = PlannedTensor(buffer, (builder.batch or 1, buffer.channels, buffer.pixels))
    if isinstance(weights, LiveWeights):
        out = convolve_live(builder, weights, row, activation=activation)
    else:
        out = convolve(builder, weights, row, activation=activation)
    axes = *x.axes[:-1], *axes_of([weights.outputs], [1])
    return Computed(Strided(out.buffer, axes), tuple(range(len(axes))))


def _build_linear(site: Site) -> layer.NativeLayer:
    *constants, activation = site.detail
    plan = functools.partial(linear, activation=activation)

    def derive(weight: torch.Tensor, bias: torch.Tensor | None) -> ConvolutionWeights:
        return ConvolutionWeights(weight.float().unsqueeze(2), bias, pointwise(1))

    def live(weight: torch.Tensor, bias: torch.Tensor | None) -> LiveWeights | None:
        return live_weights(pointwise(1), weight.unsqueeze(2), bias)

    *rows, outputs = site.output.shape
    prefers_live = is_faster_live(pointwise(1), site.input.shape[-1], outputs, math.prod(rows))
    return layer.NativeLayer(site, plan, site.derived(derive, constants, live, prefers_live), ignores_layout=True)


def add_entries() -> None:
    """Register this file's implementations."""
    layer.add(
        "native_linear",
        Pattern("Linear + activation", _find_linear),
        _build_linear,
        "A matrix product with the activation fused, inside a native region.",
        layouts=LAYOUTS,
        check=functools.partial(layer.check, any_rank=True),
    )
    layer.add(
        "native_conv",
        Pattern(conv_patterns.CONVOLUTION.description, _find_convolution),
        _build_convolution,
        "A convolution with its norm, residual and activation, by the best algorithm for each input size. "
        "Neighbouring native layers run in one call.",
        check=_check_convolution,
    )
