"""The activations that a kernel can take over from the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.layers.rules import argument, kind


@dataclass(frozen=True)
class Activation:
    """An activation, as an in-place function and as oneDNN names it."""

    in_place: Callable[[torch.Tensor], torch.Tensor]
    post_op: tuple[str, list[float], str]  # oneDNN's name, scalars and algorithm
    loses_nan: bool = False  # as a post-op it turns NaN into a number (torch 2.14)


NONE = Activation(lambda x: x, ("none", [], ""))
RELU = Activation(torch.relu_, ("relu", [], ""), loses_nan=True)


def _clamp(low: float, high: float) -> Activation:
    return Activation(lambda x: x.clamp_(low, high), ("hardtanh", [float(low), float(high)], ""), loses_nan=True)


def _leaky(slope: float) -> Activation:
    return Activation(lambda x: F.leaky_relu_(x, slope), ("leaky_relu", [float(slope)], ""), loses_nan=True)


def _gelu(approximate: str) -> Activation:
    return Activation(lambda x: torch.ops.aten.gelu_(x, approximate=approximate), ("gelu", [], approximate))


_BY_KIND: dict[str, Callable[[fx.Node], Activation]] = {
    "relu": lambda node: RELU,
    "relu6": lambda node: _clamp(0, 6),
    "hardtanh": lambda node: _clamp(argument(node, 1, "min_val", -1), argument(node, 2, "max_val", 1)),
    "leaky_relu": lambda node: _leaky(argument(node, 1, "negative_slope", 0.01)),
    "gelu": lambda node: _gelu(argument(node, 1, "approximate", "none")),
    "silu": lambda node: Activation(lambda x: F.silu(x, True), ("swish", [], "")),
    "hardswish": lambda node: Activation(lambda x: F.hardswish(x, True), ("hardswish", [], "")),
    "hardsigmoid": lambda node: Activation(lambda x: F.hardsigmoid(x, True), ("hardsigmoid", [], ""), loses_nan=True),
    "sigmoid": lambda node: Activation(torch.sigmoid_, ("sigmoid", [], "")),
    "tanh": lambda node: Activation(torch.tanh_, ("tanh", [], "")),
}
KINDS = frozenset(_BY_KIND)


def activation_of(node: fx.Node) -> Activation | None:
    """Return the activation that a node applies, or None if it is not one that the kernels can take over."""
    plain = kind(node) in _BY_KIND and len(node.all_input_nodes) == 1 and "out" not in node.kwargs
    return _BY_KIND[kind(node)](node) if plain else None
