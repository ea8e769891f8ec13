"""GroupNorm and InstanceNorm as Triton kernels in channels_last, which torch's own leave on CUDA.

A layer also takes in the residual and the activation after the norm, and any bias before it: a convolution's, and one
that is added for each sample, as a diffusion model's time embedding is. Those only move the statistics, so they cost
no pass over the image.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.operators import CONVOLUTIONS
from autolayout.capture.program import TensorMeta, expect, tensor_meta
from autolayout.core.layout import channels_last, to_channels_last, to_layout
from autolayout.implementations.cuda import toolkit
from autolayout.implementations.cuda.tokens import is_flat_image
from autolayout.implementations.patterns import fused
from autolayout.implementations.patterns import norm as norm_patterns
from autolayout.implementations.patterns.geometry import Geometry, conv_operands, geometry_of
from autolayout.implementations.patterns.norm import FusedNorm
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind
from autolayout.layers.site import Site
from autolayout.plan.records import TRAINING

_NORM = norm_patterns.group_norm_pattern(toolkit.ACTIVATIONS)


@dataclasses.dataclass(frozen=True)
class _Block:
    """``pattern(convolution(input) + embedding)``, where the convolution and the embedding may each be missing."""

    input: fx.Node
    pattern: FusedNorm
    convolution: fx.Node | None = None
    embedding: fx.Node | None = None


def _find_norm(graph: GraphView, node: fx.Node) -> Match | None:
    """Match a norm of an image, or in inference a GroupNorm of one whose pixels were flattened for attention."""
    if node in graph.images or graph.training or node.target is not F.group_norm:
        return _NORM.find(graph, node)
    x, groups, eps = argument(node, 0, "input"), argument(node, 1, "num_groups"), argument(node, 4, "eps", 1e-5)
    gain, offset = argument(node, 2, "weight"), argument(node, 3, "bias")
    literal = type(groups) is int and isinstance(eps, (int, float))
    if not (literal and graph.is_constant(gain) and graph.is_constant(offset) and is_flat_image(graph, x)):
        return None
    return Match((node,), node, detail=FusedNorm(norm_patterns.GROUP, x, gain, offset, eps, groups=groups))


def _is_biased_convolution(graph: GraphView, node: fx.Node) -> bool:
    geometry = geometry_of(node)
    if geometry is None or geometry.rank == 1:
        return False
    x, weight, bias = conv_operands(node)
    if bias is None or graph.is_fixed(x) or not (graph.is_constant(weight) and graph.is_constant(bias)):
        return False
    image: Any = tensor_meta(x)
    return image.shape[1] % 8 == 0  # a stem stays a layer of its own, so that padded_stem can have it


def _embedding_at(graph: GraphView, node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Return the image and the embedding, if a node adds one value to each channel of each sample."""
    result = tensor_meta(node)
    if kind(node) != "add" or len(node.args) != 2 or node.kwargs or result is None or node not in graph.images:
        return None
    operands: Any = node.args
    for image, embedding in (operands, operands[::-1]):
        first, second = tensor_meta(image), tensor_meta(embedding)
        if first is None or second is None or first.shape != result.shape or second.shape == result.shape:
            continue
        fixed = graph.is_fixed(image) or (graph.is_fixed(embedding) and not graph.is_constant(embedding))
        # The image is saved for the backward pass, which the add would not do. So nothing else may write to it.
        if _fits(second.shape, result.shape) and not fixed and len(image.users) == 1:
            return image, embedding
    return None


def _fits(embedding: tuple[int, ...], image: tuple[int, ...]) -> bool:
    """Return whether an embedding's shape has the image's channels, a single pixel, and one sample or all of them."""
    pixel = (image[1],) + (1,) * (len(image) - 2)
    return embedding in ((image[0], *pixel), (1, *pixel), pixel)


def _checked_norm_after(graph: GraphView, convolution: fx.Node) -> list[fx.Node]:
    """Return the nodes from a convolution to its norm, if all between them checks the number of channels. Else [].

    ``nn.InstanceNorm`` makes that check. It cannot fail after a convolution, so the kernel need not repeat it.
    """
    nodes, node = [convolution], convolution
    while len(nodes) < 5 and node.op != "output":
        node = node.next
        if not graph.is_fixed(node):
            nodes.append(node)
    if len(nodes) < 5 or convolution in graph.analysis.settled:
        return []
    _, size, comparison, guard, norm = nodes
    reads_channels = kind(size) == "size" and size.args == (convolution, 1) and guard.target is expect
    closed = set(convolution.users) == {size, norm} and [*size.users, *comparison.users] == [comparison, guard]
    free = all(graph.is_free(node) and node not in graph.reserved for node in nodes[1:])
    return nodes if reads_channels and comparison.all_input_nodes == [size] and closed and free else []


def _find(graph: GraphView, head: fx.Node) -> Match | None:
    nodes: list[fx.Node] = []  # those before the norm
    node: fx.Node | None = head
    x = convolution = embedding = normalized = None
    if _is_biased_convolution(graph, head):
        x, convolution, normalized = conv_operands(head)[0], head, head
        if checked := _checked_norm_after(graph, head):
            nodes, node = checked[:-1], checked[-1]
        else:
            nodes, node = [head], graph.follow([head])
    if node is not None and (added := _embedding_at(graph, node)) and convolution in (None, added[0]):
        x, embedding, normalized = x or added[0], added[1], node
        nodes.append(node)
        node = graph.follow(nodes)
    norm = None if node is None else _find_norm(graph, node)
    if norm is None or normalized not in (None, norm.detail.input):
        return None
    nodes.append(norm.nodes[0])
    for later in norm.nodes[1:]:
        if graph.follow(nodes) is not later:  # something writes to an input in between
            return None
        nodes.append(later)
    return Match(tuple(nodes), nodes[-1], detail=_Block(x or norm.detail.input, norm.detail, convolution, embedding))


def _width(site: Site) -> int:
    """Return the number of channels in a group."""
    groups = site.detail.pattern.groups
    return site.output.shape[1] // groups if groups else 1


def _check(site: Site) -> str | None:
    block: _Block = site.detail
    if not 0 < _width(site) <= toolkit.WIDEST_GROUP:
        return f"it is for groups of at most {toolkit.WIDEST_GROUP} channels"
    tensors = [*block.pattern.tensors, *filter(None, map(tensor_meta, (block.input, block.embedding)))]
    return toolkit.why_not_these(meta.dtype for meta in tensors)


def _result_type(site: Site) -> torch.dtype:
    """Return the type to write: the layer's own, unless a convolution would at once round it to a narrower one.

    Autocast computes norms in float32. Rounding here gives the convolution the same values, and spares two passes.
    """
    result, users = site.nodes[-1], list(site.nodes[-1].users)
    if site.alone or len(users) != 1 or kind(users[0]) not in CONVOLUTIONS:  # alone, its type is compared too
        return site.output.dtype
    convolved = tensor_meta(users[0])
    if convolved is None or conv_operands(users[0])[0] is not result:
        return site.output.dtype
    return convolved.dtype


def _weights(site: Site, convolved: torch.dtype) -> Callable[[], tuple]:
    """Return a function that gives the convolution's weight and bias and the norm's gain and offset, or Nones."""
    block: _Block = site.detail
    weight, bias = conv_operands(block.convolution)[1:] if block.convolution else (None, None)
    constants = (weight, bias, block.pattern.weight, block.pattern.bias)
    readers = [site.reader(constant) for constant in constants]

    def arrange(weight: Any, bias: Any, gain: Any, offset: Any) -> tuple:
        if weight is not None:
            weight, bias = to_layout(weight, channels_last(weight.dim()), convolved), bias.unsqueeze(0)
        return weight, bias, gain, offset

    def read() -> tuple:
        return arrange(*[reader() for reader in readers])

    if site.mode == TRAINING or not any(constants):
        return read
    prepacked = site.derived(arrange, constants)
    return lambda: prepacked.value or read()


def _operand(site: Site, node: fx.Node | None) -> Callable[[tuple], Any]:
    """Return a function from a kernel's inputs to the value of a node, which may also be a constant or None."""
    if node in site.inputs:
        index = site.inputs.index(node)
        return lambda inputs: inputs[index]
    read = site.reader(node)
    return lambda inputs: read()


def _build(site: Site) -> Callable[..., Any]:
    from autolayout.implementations.cuda.kernels.norm import normalize
    from autolayout.implementations.cuda.kernels.norm_forward import Norm

    block: _Block = site.detail
    pattern, channels = block.pattern, site.output.shape[1]
    norm = Norm(_width(site), float(pattern.eps), pattern.epilogue, _result_type(site))
    source: TensorMeta = tensor_meta(block.input)  # type: ignore[assignment]
    convolved: TensorMeta = tensor_meta(block.convolution) or source
    geometry: Geometry | None = geometry_of(block.convolution) if block.convolution else None
    weights, order = _weights(site, convolved.dtype), channels_last(len(source.shape))
    operands = [_operand(site, node) for node in (block.input, block.embedding, pattern.epilogue.residual)]
    shape_for = _shapes(geometry, source.shape[1], channels, norm.width)

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        x, embedding, residual = [operand(inputs) for operand in operands]
        shape = shape_for(x.shape)
        fits = shape is not None and (embedding is None or _fits(embedding.shape, shape))
        if not fits or (residual is not None and residual.shape != shape):
            return to_channels_last(site.as_written(*inputs))
        weight, shift, gain, offset = weights()
        if geometry is not None:
            x = torch.convolution(to_layout(x, order, convolved.dtype), weight, None, *geometry.arguments)
        if embedding is not None:
            rows = embedding.reshape(-1, channels)
            shift = rows.clone() if shift is None else rows.float() + shift
        return normalize(norm, x, shift, gain, offset, residual)

    return run


def _shapes(geometry: Geometry | None, inputs: int, channels: int, width: int) -> Callable[[tuple], tuple | None]:
    """Return a function from the input's shape to the result's. It gives None where torch has to run or raise."""

    @functools.lru_cache(maxsize=16)
    def shape_for(shape: Any) -> tuple | None:
        if geometry is not None:
            shape = fused.result_shape(geometry, inputs, channels, shape)
        if shape is None or shape[1] != channels or 0 in shape or math.prod(shape[2:]) * width == 1:
            return None
        return shape

    return shape_for


def add_entries() -> None:
    """Register this file's implementation."""
    register(
        "triton_group_norm",
        Pattern("convolution's bias + embedding + GroupNorm or InstanceNorm + residual + activation", _find),
        _build,
        devices="cuda",
        check=_check,
        available=toolkit.why_no_triton,
        purpose="Normalizes in channels_last, with the bias before it and the residual and activation after it.",
    )
