"""Find a convolution with all that can be folded or fused into it: norms, scales, a residual and an activation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import TensorMeta, info, tensor_meta
from autolayout.implementations.patterns.epilogue import IN_PLACE, Epilogue, activation_at, is_like
from autolayout.implementations.patterns.geometry import Geometry, conv_operands, geometry_of, pointwise
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind

ChannelStep = tuple[str, tuple]  # a per-channel operation, and its constants
_NORM_ARGUMENTS = ("running_mean", "running_var", "weight", "bias")


@dataclass(frozen=True)
class FusedConv:
    """``activation(steps(convolution(input)) + residual)``. Without a weight, the convolution is the identity."""

    input: fx.Node
    weight: fx.Node | None
    bias: fx.Node | None
    geometry: Geometry
    steps: tuple[ChannelStep, ...]
    epilogue: Epilogue

    @property
    def residual(self) -> fx.Node | None:
        """The node that is added, or None."""
        return self.epilogue.residual

    @property
    def constants(self) -> list[Any]:
        """The nodes and numbers whose values ``folding.fold`` takes, in order."""
        return [self.weight, self.bias, *(value for _, values in self.steps for value in values)]


def _other_operand(node: fx.Node, value: fx.Node) -> Any:
    """Return the second operand of ``value OP other``, also written the other way round where OP commutes."""
    if len(node.args) != 2 or node.kwargs or node.args[0] is node.args[1]:
        return None
    if node.args[0] is value:
        return node.args[1]
    commutes = kind(node) in ("add", "mul") and not info(node).opaque
    return node.args[0] if commutes else None


def channel_step(graph: GraphView, node: fx.Node, value: fx.Node, image: TensorMeta) -> ChannelStep | None:
    """Return the per-channel operation that a node applies to ``value``, or None if it does something else."""
    if node.target is F.batch_norm:
        constants = (
            *(argument(node, i, name) for i, name in enumerate(_NORM_ARGUMENTS, 1)),
            argument(node, 7, "eps", 1e-5),
        )
        fixed = not argument(node, 5, "training", False) and all(map(graph.is_constant, constants))
        return ("batch_norm", constants) if fixed and argument(node, 0, "input") is value else None
    other = _other_operand(node, value) if kind(node) in ("add", "sub", "mul", "div") else None
    if other is None or not graph.is_constant(other):
        return None
    meta = tensor_meta(other)
    shape = (1,) * len(image.shape) + (meta.shape if meta else ())
    per_channel = all(size == 1 for axis, size in enumerate(shape[-len(image.shape) :]) if axis != 1)
    return (kind(node), (other,)) if per_channel and (meta or isinstance(other, (int, float))) else None


def extend(graph: GraphView, nodes: list[fx.Node], steps: list[ChannelStep], add: bool) -> Epilogue:
    """Grow a match as far as it goes, by appending to ``nodes`` and ``steps``, and return its Epilogue.

    A residual is taken in only with ``add``.
    """
    image: Any = tensor_meta(nodes[0])
    residual = None
    while (user := graph.follow(nodes)) is not None and is_like(user, image) and user not in graph.barriers:
        other: Any = _other_operand(user, nodes[-1]) if kind(user) == "add" else None
        if (found := activation_at(graph, user, nodes[-1])) and found.activation in IN_PLACE:
            nodes.append(user)
            return replace(found, residual=residual)
        if residual is None and (step := channel_step(graph, user, nodes[-1], image)) is not None:
            steps.append(step)
        elif add and residual is None and is_like(other, image) and not graph.is_fixed(other):
            residual = other
        else:
            break
        nodes.append(user)
    return Epilogue(residual)


def _find_convolution(graph: GraphView, node: fx.Node) -> Match | None:
    geometry = None if graph.training else geometry_of(node)
    if geometry is None:
        return None
    x, weight, bias = conv_operands(node)
    if graph.is_fixed(x) or not (graph.is_constant(weight) and graph.is_constant(bias)):
        return None
    nodes, steps = [node], list[ChannelStep]()
    epilogue = extend(graph, nodes, steps, add=True)
    return Match(tuple(nodes), nodes[-1], detail=FusedConv(x, weight, bias, geometry, tuple(steps), epilogue))


def _find_norm(graph: GraphView, node: fx.Node) -> Match | None:
    return norm_at(graph, node) if node in graph.images else None


def norm_at(graph: GraphView, node: fx.Node) -> Match | None:
    """Match a BatchNorm in inference as a FusedConv without a weight. Its input need not be a batch of images."""
    if graph.training or node.target is not F.batch_norm:
        return None
    x, image = argument(node, 0, "input"), tensor_meta(node)
    step = image and channel_step(graph, node, x, image)
    if not image or not step or graph.is_fixed(x):
        return None
    nodes, steps = [node], [step]
    epilogue = extend(graph, nodes, steps, add=False)
    geometry = pointwise(len(image.shape) - 2, image.shape[1])
    return Match(tuple(nodes), nodes[-1], detail=FusedConv(x, None, None, geometry, tuple(steps), epilogue))


CONVOLUTION = Pattern("convolution + BatchNorm or scale + residual + activation", _find_convolution)
NORM = Pattern("BatchNorm + activation, with no convolution before it", _find_norm)


def linear_constants(graph: GraphView, node: fx.Node) -> tuple[Any, Any] | None:
    """Return the weight and the bias of a Linear layer in inference, or None unless both can be cached."""
    if graph.training or kind(node) != "linear":
        return None
    x, weight, bias = conv_operands(node)
    meta = tensor_meta(weight)
    if graph.is_fixed(x) or not all(map(graph.is_constant, (weight, bias))) or not meta or len(meta.shape) != 2:
        return None
    if 0 in meta.shape or (bias is not None and getattr(tensor_meta(bias), "shape", None) != meta.shape[:1]):
        return None
    return weight, bias
