"""The activations that the native kernels apply, as the numbers that csrc/common/activation.h takes."""

from __future__ import annotations

import math

from torch import fx

from autolayout.capture.program import tensor_meta
from autolayout.implementations.native.planner.builder import NO_ACTIVATION, Activation
from autolayout.implementations.patterns.norm import Epilogue, activation_at
from autolayout.layers.implementation import GraphView
from autolayout.layers.rules import argument, kind

# In the order of the enum in csrc/common/activation.h. ReLU is a hardtanh with no upper limit.
KINDS = (
    "none",
    "hardtanh",
    "hardswish",
    "hardsigmoid",
    "leaky_relu",
    "sigmoid",
    "silu",
    "tanh",
    "gelu",
    "gelu_tanh",
    "mish",
    "elu",
)
NAMES = (*KINDS, "relu")


def encode(epilogue: Epilogue) -> Activation:
    """Return the activation of an Epilogue, whose name is one of ``NAMES``."""
    if epilogue.activation == "relu":
        return KINDS.index("hardtanh"), 0.0, math.inf
    first, second, *_ = *epilogue.parameters, 0.0, 0.0
    return KINDS.index(epilogue.activation), first, second


def activation_of(graph: GraphView, node: fx.Node, value: object) -> Activation | None:
    """Return the activation that a node applies to ``value``, or None if it is not one that the kernels have."""
    if not isinstance(value, fx.Node) or node in graph.barriers:
        return None
    if kind(node) in ("clamp", "clip") and node.all_input_nodes == [value] and "out" not in node.kwargs:
        low, high = argument(node, 1, "min"), argument(node, 2, "max")
        limits = -math.inf if low is None else low, math.inf if high is None else high
        is_plain = all(type(limit) in (int, float) and not math.isnan(limit) for limit in limits)
        return (KINDS.index("hardtanh"), float(limits[0]), float(limits[1])) if is_plain else None
    epilogue = activation_at(graph, node, value)
    return encode(epilogue) if epilogue is not None and epilogue.activation in NAMES else None


def take_activation(graph: GraphView, nodes: list[fx.Node]) -> Activation:
    """Append to a chain the activation that follows it, if there is one, and return it."""
    user = graph.follow(nodes)
    activation = activation_of(graph, user, nodes[-1]) if user is not None and tensor_meta(user) else None
    if user is None or activation is None:
        return NO_ACTIVATION
    nodes.append(user)
    return activation
