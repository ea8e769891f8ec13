"""The residual and the activation that a kernel can take over from the layers after it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import TensorMeta, info, tensor_meta
from autolayout.layers.implementation import GraphView
from autolayout.layers.rules import argument, kind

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
# Those that can be applied in place. oneDNN can fuse the same ones.
IN_PLACE: dict[str, Callable[..., torch.Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "hardtanh": torch.clamp_,
    "leaky_relu": F.leaky_relu_,
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_, approximate="tanh"),
    "silu": functools.partial(F.silu, inplace=True),
    "hardswish": functools.partial(F.hardswish, inplace=True),
    "hardsigmoid": functools.partial(F.hardsigmoid, inplace=True),
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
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
            another size it may broadcast, so a kernel must compare the shapes on each call. It may be the match's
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

    def apply_(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """Compute it in place. The activation is one of ``IN_PLACE``."""
        if residual is not None:
            x.add_(residual)
        return IN_PLACE[self.activation](x, *self.parameters)


NO_EPILOGUE = Epilogue()


def is_number(value: object) -> bool:
    """Return whether an argument is a number that is written in the graph."""
    return isinstance(value, (int, float))


def is_like(node: Any, image: TensorMeta) -> bool:
    """Return whether a node's value has the shape, dtype and device of an image."""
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
    if not all(map(is_number, parameters)):
        return None
    return Epilogue(activation=name, parameters=tuple(map(float, parameters)))


def _residual_at(graph: GraphView, node: fx.Node, value: fx.Node, image: TensorMeta) -> fx.Node | None:
    """Return the other operand, if a node adds ``value`` to an image of the same shape."""
    if kind(node) != "add" or len(node.args) != 2 or node.kwargs or node.args[0] is node.args[1]:
        return None
    other: Any = node.args[1] if node.args[0] is value else node.args[0]
    return other if is_like(other, image) and not graph.is_fixed(other) else None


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
        nodes: What has been matched so far.
        activations: The keys of ``ACTIVATIONS`` that may be taken.
        written: State that the first node writes. A fused layer runs at the place of its last node, so it must end
            before anything else reads that state.
    """
    image: Any = tensor_meta(nodes[-1])
    residual = None
    while (user := graph.follow(nodes)) is not None and is_like(user, image) and user not in graph.barriers:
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
