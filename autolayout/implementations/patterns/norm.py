"""Find a norm with the residual and the activation that follow it, for kernels that compute the three at once.

BatchNorm's ``num_batches_tracked.add_(1)`` is not part of a match. It stays in the graph as a layer of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import TensorMeta, tensor_meta
from autolayout.implementations.patterns.epilogue import ACTIVATIONS, NO_EPILOGUE, Epilogue, follow_epilogue, is_number
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument

BATCH, FROZEN, GROUP, INSTANCE = "batch", "frozen", "group", "instance"


@dataclass(frozen=True)
class FusedNorm:
    """A norm and its Epilogue. Read each node other than the input and the residual through ``site.reader``.

    Attributes:
        kind: ``BATCH`` uses the batch's statistics, and updates the running ones if there are any. ``FROZEN`` uses the
            running ones. ``GROUP`` and ``INSTANCE`` use each image's own.
        input: The node that is normalized. It is always ``site.inputs[0]``.
        weight: The node of the gain, or None.
        bias: The node of the offset, or None.
        eps: What is added to the variance.
        epilogue: The residual and the activation.
        groups: For ``GROUP``, their number.
        running_mean: Its node, or None.
        running_var: Its node, or None. It takes the unbiased variance.
        momentum: The share of the batch's statistics in the new running ones.
    """

    kind: str
    input: fx.Node
    weight: fx.Node | None
    bias: fx.Node | None
    eps: float
    epilogue: Epilogue = NO_EPILOGUE
    groups: int = 0
    running_mean: fx.Node | None = None
    running_var: fx.Node | None = None
    momentum: float = 0.0

    @property
    def tensors(self) -> list[TensorMeta]:
        """The metadata of every tensor that it reads, for a ``check`` to look at."""
        nodes = (self.input, self.weight, self.bias, self.running_mean, self.running_var)
        return [meta for meta in map(tensor_meta, (*nodes, self.epilogue.residual, self.epilogue.slope)) if meta]

    def normalize(self, x: torch.Tensor, weight: Any, bias: Any, mean: Any = None, var: Any = None) -> torch.Tensor:
        """Compute the norm alone with torch's own operators, which can be differentiated twice.

        No statistic is updated. ``mean`` and ``var`` are the running statistics, and only ``FROZEN`` reads them.
        """
        if self.kind == BATCH:
            return torch.batch_norm(x, weight, bias, None, None, True, 0.0, self.eps, False)
        if self.kind == FROZEN:
            return torch.batch_norm(x, weight, bias, mean, var, False, 0.0, self.eps, False)
        return torch.group_norm(x, self.groups or x.shape[1], weight, bias, self.eps)


def _batch_norm(graph: GraphView, node: fx.Node) -> FusedNorm | None:
    if node.target is not F.batch_norm:
        return None
    names = ("input", "running_mean", "running_var", "weight", "bias")
    x, mean, var, weight, bias = (argument(node, index, name) for index, name in enumerate(names))
    updates, momentum = argument(node, 5, "training", False), argument(node, 6, "momentum", 0.1)
    if not isinstance(updates, bool) or not is_number(momentum) or (mean is None) != (var is None):
        return None
    if updates:
        stored = all(value is None or value.op == "get_attr" for value in (mean, var))
    else:  # without gradients, conv.NORM and conv.CONVOLUTION fold this one away
        stored = graph.training and graph.is_constant(mean) and graph.is_constant(var)
    if not stored:
        return None
    eps = argument(node, 7, "eps", 1e-5)
    return FusedNorm(BATCH if updates else FROZEN, x, weight, bias, eps, NO_EPILOGUE, 0, mean, var, float(momentum))


def _group_norm(graph: GraphView, node: fx.Node) -> FusedNorm | None:
    x = argument(node, 0, "input")
    if node.target is F.group_norm and type(groups := argument(node, 1, "num_groups")) is int:
        weight, bias = argument(node, 2, "weight"), argument(node, 3, "bias")
        return FusedNorm(GROUP, x, weight, bias, argument(node, 4, "eps", 1e-5), groups=groups)
    if node.target is not F.instance_norm or argument(node, 5, "use_input_stats", True) is not True:
        return None
    if argument(node, 1, "running_mean") is not None or argument(node, 2, "running_var") is not None:
        return None
    weight, bias = argument(node, 3, "weight"), argument(node, 4, "bias")
    return FusedNorm(INSTANCE, x, weight, bias, argument(node, 7, "eps", 1e-5))


def _find(
    read: Callable[[GraphView, fx.Node], FusedNorm | None],
    activations: Collection[str],
    graph: GraphView,
    node: fx.Node,
) -> Match | None:
    return _match(read(graph, node), activations, graph, node) if node in graph.images else None


def group_norm_at(activations: Collection[str], graph: GraphView, node: fx.Node) -> Match | None:
    """Match a ``GROUP`` or ``INSTANCE`` FusedNorm whose input need not be a batch of images."""
    return _match(_group_norm(graph, node), activations, graph, node)


def _match(fused: FusedNorm | None, activations: Collection[str], graph: GraphView, node: fx.Node) -> Match | None:
    if fused is None or graph.is_fixed(fused.input) or not is_number(fused.eps):
        return None
    if not (graph.is_constant(fused.weight) and graph.is_constant(fused.bias)):
        return None
    statistics = [value for value in (fused.running_mean, fused.running_var) if value is not None]
    nodes = [node]
    epilogue = follow_epilogue(graph, nodes, activations, statistics if fused.kind == BATCH else ())
    return Match(tuple(nodes), nodes[-1], detail=replace(fused, epilogue=epilogue))


def batch_norm_pattern(activations: Collection[str] = tuple(ACTIVATIONS)) -> Pattern:
    """Return the pattern of a ``BATCH`` or ``FROZEN`` FusedNorm, which takes only the given activations."""
    description = "BatchNorm in training + residual + activation"
    return Pattern(description, functools.partial(_find, _batch_norm, activations))


def group_norm_pattern(activations: Collection[str] = tuple(ACTIVATIONS)) -> Pattern:
    """Return the pattern of a ``GROUP`` or ``INSTANCE`` FusedNorm, which takes only the given activations."""
    description = "GroupNorm or InstanceNorm + residual + activation"
    return Pattern(description, functools.partial(_find, _group_norm, activations))
