"""Find parallel convolutions and BatchNorms of one tensor whose results are added, and fold them into one convolution.

RepVGG, MobileOne and FastViT are built from such blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import TensorMeta, info, tensor_meta
from autolayout.implementations.patterns import folding
from autolayout.implementations.patterns.conv import FusedConv, channel_step, extend
from autolayout.implementations.patterns.epilogue import NO_EPILOGUE, is_like
from autolayout.implementations.patterns.geometry import Geometry, conv_operands, geometry_of, pointwise
from autolayout.layers.implementation import GraphView, Match
from autolayout.layers.rules import argument, kind

_MOST_NODES = 64


@dataclass(frozen=True)
class BranchSum(FusedConv):
    """A FusedConv whose convolution is the sum of two others. It has the geometry of the first, and no own weight.

    For a finite input the two forms agree. Infinities that two branches give opposite signs make a NaN only unfolded.
    """

    branches: tuple[FusedConv, FusedConv]

    @property
    def constants(self) -> list[Any]:
        return [*self.branches[0].constants, *self.branches[1].constants, *super().constants[2:]]


def _shared_taps(outer: Geometry, inner: Geometry) -> list[slice] | None:
    """Return, for each axis, the taps of ``outer`` that read what those of ``inner`` read. None if it lacks some."""
    if outer.stride != inner.stride:
        return None
    taps = []
    for axis in range(outer.rank):
        gap, margin = outer.dilation[axis], outer.padding[axis] - inner.padding[axis]
        reach = (inner.kernel[axis] - 1) * inner.dilation[axis]
        step = inner.dilation[axis] if reach else gap
        if margin < 0 or margin % gap or step % gap or (outer.kernel[axis] - 1) * gap != reach + 2 * margin:
            return None
        taps.append(slice(margin // gap, (margin + reach) // gap + 1, step // gap))
    return taps


def _covers(outer: FusedConv, inner: FusedConv, channels: int) -> bool:
    """Return whether each output of ``outer`` reads all that ``inner`` reads, so that their sum spreads no NaN."""
    source: Any = tensor_meta(inner.input)
    reads_own_channel = inner.geometry.groups == channels == source.shape[1]
    is_grouped_alike = reads_own_channel or inner.geometry.groups == outer.geometry.groups
    return is_grouped_alike and _shared_taps(outer.geometry, inner.geometry) is not None


def _branch(graph: GraphView, node: Any, x: fx.Node, image: TensorMeta, nodes: set[fx.Node]) -> FusedConv | None:
    """Return a value as one convolution of ``x``, or None. The nodes that compute it are added to ``nodes``."""
    if not is_like(node, image) or len(nodes) >= _MOST_NODES:
        return None
    if node is x:
        return FusedConv(x, None, None, pointwise(len(image.shape) - 2, image.shape[1]), (("mul", (1,)),), NO_EPILOGUE)
    writes_x = (info(node).writes or info(node).opaque) and argument(node, 0, "input") is x
    if writes_x or node in graph.barriers or node in graph.reserved or not graph.is_free(node):
        return None
    nodes.add(node)
    if (geometry := geometry_of(node)) is not None:
        source, weight, bias = conv_operands(node)
        fits = source is x and not geometry.transposed and graph.is_constant(weight) and graph.is_constant(bias)
        return FusedConv(x, weight, bias, geometry, (), NO_EPILOGUE) if fits else None
    operands = [value for value in node.all_input_nodes if not graph.is_fixed(value)]
    if len(operands) == 1 and (step := channel_step(graph, node, operands[0], image)) is not None:
        branch = _branch(graph, operands[0], x, image, nodes)
        return branch and replace(branch, steps=(*branch.steps, step))
    if kind(node) not in ("add", "sub") or node.kwargs or len(operands) != 2 or list(node.args) != operands:
        return None
    left, right = (_branch(graph, value, x, image, nodes) for value in operands)
    if left is None or right is None:
        return None
    if kind(node) == "sub":
        right = replace(right, steps=(*right.steps, ("mul", (-1,))))
    for outer, inner in ((left, right), (right, left)):
        if _covers(outer, inner, image.shape[1]):
            return BranchSum(x, None, None, outer.geometry, (), NO_EPILOGUE, (outer, inner))
    return None


def find(graph: GraphView, head: fx.Node) -> Match | None:
    """Match the longest sum of branches that starts at a node, and what can be fused after it.

    One convolution plus its own input is left alone, since that is an ordinary residual.
    """
    if graph.training or head not in graph.images or not (head.target is F.batch_norm or geometry_of(head)):
        return None
    x, image, position = argument(head, 0, "input"), tensor_meta(head), graph.analysis.aliasing.position
    if image is None or graph.is_fixed(x) or len(x.users) < 2:
        return None
    last, nodes, total = head, [head], None
    while len(last.users) == 1:
        last, inside = next(iter(last.users)), set[fx.Node]()
        branch = _branch(graph, last, x, image, inside)
        ordered = sorted(inside, key=position.__getitem__)
        if branch is None or ordered[0] is not head:
            break
        if not all(graph.follow(ordered[:count]) in inside for count in range(1, len(ordered))):
            break
        starts = [node for node in inside & x.users.keys() if kind(node) not in ("add", "sub")]
        if len(starts) > 1 and any(map(geometry_of, starts)):
            nodes, total = ordered, branch
    if total is None:
        return None
    steps = list(total.steps)
    epilogue = extend(graph, nodes, steps, add=True)
    return Match(tuple(nodes), nodes[-1], detail=replace(total, steps=tuple(steps), epilogue=epilogue))


def fold(fused: FusedConv, output: TensorMeta, values: Iterator[Any]) -> folding.Folded:
    """Return what ``folding.fold`` does, also for a BranchSum."""
    if not isinstance(fused, BranchSum):
        return folding.fold(fused, output, values)
    (weight, bias), (inner_weight, inner_bias) = (fold(branch, output, values) for branch in fused.branches)
    weight, inner = weight.clone(), fused.branches[1].geometry
    shared = weight[(..., *_shared_taps(fused.geometry, inner))]  # type: ignore[misc]
    if inner.groups == fused.geometry.groups:
        shared += inner_weight
    else:
        channels = torch.arange(len(weight), device=weight.device)
        shared[channels, channels % weight.shape[1]] += inner_weight[:, 0]
    return folding.fold(fused, output, itertools.chain((weight, bias + inner_bias), values))
