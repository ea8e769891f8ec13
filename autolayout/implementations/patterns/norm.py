"""Find a norm with the residual and the activation that follow it, for kernels that compute the three at once.

BatchNorm's ``num_batches_tracked.add_(1)`` is not part of a chain. It stays in the graph as a layer of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import TensorMeta, info, tensor_meta
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind

BATCH, FROZEN, GROUP, INSTANCE = "batch", "frozen", "group", "instance"

# Each takes a tensor and then the parameters that an Epilogue records.
ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "hardtanh": F.hardtanh,  # the lower and the upper limit; ReLU6 is one of these
    "leaky_relu": F.leaky_relu,  # the slope
    "elu": F.elu,  # alpha
    "prelu": F.prelu,  # no parameter in the Epilogue, but the tensor that its ``slope`` node gives
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_PARAMETERS = {
    "hardtanh": (("min_val", -1.0), ("max_val", 1.0)),
    "leaky_relu": (("negative_slope", 0.01),),
    "elu": (("alpha", 1.0),),
}


@dataclass(frozen=True)
class Epilogue:
    """What follows a norm or a convolution: ``activation(result + residual)``.

    Attributes:
        residual: The node that is added, or None. It had the result's shape and dtype in the sample's run, but at
            another size it may broadcast, so a kernel must compare the shapes on each call. It may be the chain's
            input itself, and then ``site.inputs`` lists it only once.
        activation: A key of ``ACTIVATIONS``.
        parameters: The activation's numbers.
        slope: For ``"prelu"``, the constant node of its weight.
    """

    residual: fx.Node | None = None
    activation: str = "none"
    parameters: tuple[float, ...] = ()
    slope: fx.Node | None = None

    def apply(self, x: torch.Tensor, residual: torch.Tensor | None = None, slope: Any = None) -> torch.Tensor:
        """Compute it with torch's own operators, out of place."""
        if residual is not None:
            x = x + residual
        if self.slope is not None:
            return F.prelu(x, slope)
        return ACTIVATIONS[self.activation](x, *self.parameters)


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
        ending: The residual and the activation.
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
    epilogue: Epilogue = Epilogue()
    groups: int = 0
    running_mean: fx.Node | None = None
    running_var: fx.Node | None = None
    momentum: float = 0.0

    @property
    def tensors(self) -> list[TensorMeta]:
        """The facts of every tensor that the chain reads, for a ``check`` to look at."""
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


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_like(node: Any, image: TensorMeta) -> bool:
    meta = tensor_meta(node)
    return meta is not None and (meta.shape, meta.dtype, meta.device) == (image.shape, image.dtype, image.device)


def activation_at(graph: GraphView, node: fx.Node, value: fx.Node) -> Epilogue | None:
    """Return the activation that a node applies to ``value``, or None if it is not one of ``ACTIVATIONS``."""
    name = kind(node)
    if argument(node, 0, "input") is not value or "out" in node.kwargs:
        return None
    if name == "prelu":
        slope = argument(node, 1, "weight")
        return Epilogue(activation=name, slope=slope) if graph.is_constant(slope) else None
    if len(node.all_input_nodes) != 1:
        return None
    if name == "relu6":
        return Epilogue(activation="hardtanh", parameters=(0.0, 6.0))
    if name == "gelu" and argument(node, 1, "approximate", "none") == "tanh":
        return Epilogue(activation="gelu_tanh")
    if name not in ACTIVATIONS or (name == "elu" and node.target is not F.elu):  # its other forms take more numbers
        return None
    parameters = [argument(node, index, *known) for index, known in enumerate(_PARAMETERS.get(name, ()), 1)]
    if not all(map(_is_number, parameters)):
        return None
    return Epilogue(activation=name, parameters=tuple(map(float, parameters)))


def _residual_at(graph: GraphView, node: fx.Node, value: fx.Node, image: TensorMeta) -> fx.Node | None:
    """Return the other operand, if a node adds ``value`` to an image of the same shape."""
    if kind(node) != "add" or len(node.args) != 2 or node.kwargs or node.args[0] is node.args[1]:
        return None
    other: Any = node.args[1] if node.args[0] is value else node.args[0]
    return other if _is_like(other, image) and not graph.is_fixed(other) else None


def _is_used_between(graph: GraphView, state: Collection[fx.Node], first: fx.Node, last: fx.Node) -> bool:
    """Return whether anything between two nodes could read this state, under any of its names."""
    aliasing = graph.analysis.aliasing
    start, end = aliasing.position[first], aliasing.position[last]
    names = [member for node in state for member in aliasing.group[node].members]
    if any(start < aliasing.position[user] < end for name in names for user in name.users):
        return True
    node = first.next
    while state and node is not last:
        if info(node).opaque:
            return True
        node = node.next
    return False


def follow_epilogue(
    graph: GraphView, nodes: list[fx.Node], activations: Collection[str], written: Collection[fx.Node] = ()
) -> Epilogue:
    """Append to ``nodes`` the residual and the activation that follow them, and return what was found.

    Args:
        graph: The graph that is being cut into layers.
        nodes: The chain so far.
        activations: The keys of ``ACTIVATIONS`` that the chain may take.
        written: State that the first node writes. A chain runs at the place of its last node, so it must end before
            anything else reads that state.
    """
    image: Any = tensor_meta(nodes[-1])
    residual = None
    while (user := graph.follow(nodes)) is not None and _is_like(user, image) and user not in graph.barriers:
        if _is_used_between(graph, written, nodes[0], user):
            break
        epilogue = activation_at(graph, user, nodes[-1])
        if epilogue is not None and epilogue.activation in activations:
            nodes.append(user)
            return replace(epilogue, residual=residual)
        other = _residual_at(graph, user, nodes[-1], image)
        if other is None or residual is not None:
            break
        residual = other
        nodes.append(user)
    return Epilogue(residual)


def _batch_norm(graph: GraphView, node: fx.Node) -> FusedNorm | None:
    if node.target is not F.batch_norm:
        return None
    names = ("input", "running_mean", "running_var", "weight", "bias")
    x, mean, var, weight, bias = (argument(node, index, name) for index, name in enumerate(names))
    updates, momentum = argument(node, 5, "training", False), argument(node, 6, "momentum", 0.1)
    if not isinstance(updates, bool) or not _is_number(momentum) or (mean is None) != (var is None):
        return None
    if updates:
        stored = all(value is None or value.op == "get_attr" for value in (mean, var))
    else:  # without gradients, chains.NORM and chains.CONVOLUTION fold this one away
        stored = graph.training and graph.is_constant(mean) and graph.is_constant(var)
    if not stored:
        return None
    eps = argument(node, 7, "eps", 1e-5)
    return FusedNorm(BATCH if updates else FROZEN, x, weight, bias, eps, Epilogue(), 0, mean, var, float(momentum))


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
    chain = read(graph, node) if node in graph.images else None
    if chain is None or graph.is_fixed(chain.input) or not _is_number(chain.eps):
        return None
    if not (graph.is_constant(chain.weight) and graph.is_constant(chain.bias)):
        return None
    statistics = [value for value in (chain.running_mean, chain.running_var) if value is not None]
    nodes = [node]
    epilogue = follow_epilogue(graph, nodes, activations, statistics if chain.kind == BATCH else ())
    return Match(tuple(nodes), nodes[-1], detail=replace(chain, epilogue=epilogue))


def batch_norm_pattern(activations: Collection[str] = tuple(ACTIVATIONS)) -> Pattern:
    """Return the pattern of a ``BATCH`` or ``FROZEN`` FusedNorm, which takes only the given activations."""
    description = "BatchNorm in training + residual + activation"
    return Pattern(description, functools.partial(_find, _batch_norm, activations))


def group_norm_pattern(activations: Collection[str] = tuple(ACTIVATIONS)) -> Pattern:
    """Return the pattern of a ``GROUP`` or ``INSTANCE`` FusedNorm, which takes only the given activations."""
    description = "GroupNorm or InstanceNorm + residual + activation"
    return Pattern(description, functools.partial(_find, _group_norm, activations))
