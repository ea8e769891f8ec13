"""What the operators on tensors of any shape share: how they are matched, and how their arguments are handed over.

Each has a planner, which takes a Builder and then the arguments of the torch function that it stands for. Tensors
arrive as values of the region, constants included. It returns a ``Computed``, or raises Declined.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autolayout.capture.operators import CONVOLUTIONS, names
from autolayout.capture.program import info, tensor_meta
from autolayout.core.layout import channels_last
from autolayout.implementations.native import abi, layer
from autolayout.implementations.native.ops.weights import Vectors
from autolayout.implementations.native.planner import broadcasting, views
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.elementwise import Expression
from autolayout.implementations.native.planner.strided import Computed
from autolayout.implementations.native.planner.values import Declined
from autolayout.implementations.patterns.epilogue import NO_EPILOGUE, Epilogue
from autolayout.layers.implementation import GraphView, Match
from autolayout.layers.rules import TOKENS, kind
from autolayout.layers.site import Site

Planner = Callable[..., Computed]
_REACH = 10  # operations in a row that still count as following a convolution or another product
_HEAVY = CONVOLUTIONS | TOKENS | names("scaled_dot_product_attention matmul bmm baddbmm einsum")
_MASKS = {"masked_fill": (1, "mask"), "where": (0, "condition"), "scaled_dot_product_attention": (3, "attn_mask")}


@dataclass(frozen=True)
class Operator:
    """A match: the planner for its first node, and the activation that the others apply."""

    planner: Planner
    epilogue: Epilogue = NO_EPILOGUE


def is_near_a_layer(graph: GraphView, node: fx.Node) -> bool:
    """Return whether a node would join a region. Alone, a native call gains nothing on a small operator."""
    nodes = {node}
    for _ in range(_REACH):
        if any(each in graph.images or kind(each) in _HEAVY for each in nodes):
            return True
        inputs = {value for each in nodes for value in each.all_input_nodes}
        nodes = {v for v in inputs if not graph.is_fixed(v) and type(info(v).value) not in (int, float)}
    return False


def is_suitable(graph: GraphView, node: fx.Node) -> bool:
    """Return whether a node makes one tensor from tensors and numbers, in inference, and has no other effect."""
    node_info = info(node)
    if graph.training or not tensor_meta(node) or node_info.random or node_info.opaque or node_info.effect:
        return False
    if node.kwargs.get("out") is not None or node_info.writes not in ((), (0,)):
        return False
    fixed = [value for value in node.all_input_nodes if graph.is_fixed(value)]
    return all(graph.is_constant(value) and tensor_meta(value) for value in fixed) and is_near_a_layer(graph, node)


def find(planners: Mapping[str, Planner], graph: GraphView, node: fx.Node) -> Match | None:
    """Match a node and the activation after it, if ``planners`` has a function of its name and signature."""
    planner = planners.get(kind(node))
    if planner is None or not is_suitable(graph, node):
        return None
    try:
        inspect.signature(planner).bind(None, *node.args, **node.kwargs)
    except TypeError:
        return None
    nodes = [node]
    epilogue = layer.take_activation(graph, nodes)
    return Match(tuple(nodes), nodes[-1], detail=Operator(planner, epilogue))


def check(site: Site) -> str | None:
    """Return the reason to decline a match, or None."""
    if site.reads_a_plain_attribute():
        return "it reads a plain attribute, and replacing that would have all kernels built again"
    node = site.nodes[0]
    position, name = _MASKS.get(kind(node), (len(node.args), ""))
    mask = node.args[position] if position < len(node.args) else node.kwargs.get(name)
    is_mask = getattr(tensor_meta(mask), "dtype", None) == torch.bool
    return layer.check(site, any_rank=True, masks=[mask] if is_mask else [])


def activated(builder: Builder, x: Any, activation: abi.Struct) -> Computed:
    """Add an activation of a value, and return its result."""
    return Computed(
        broadcasting.compute(builder, Expression(abi.MULTIPLY_ADD, builder.numbers(x), activation=activation))
    )


def build(site: Site) -> layer.NativeLayer:
    """Return the layer for a match whose detail is an Operator."""
    node, planner, activation = site.nodes[0], site.detail.planner, abi.activation(site.detail.epilogue)
    arguments, is_image, is_in_place = views.argument_maker(node), site.is_image, bool(info(node).writes)
    constants = [value for value in node.all_input_nodes if value not in site.inputs]
    places = [(*site.inputs, *constants).index(value) for value in node.all_input_nodes]
    dtypes = [info(value).value.dtype for value in constants]

    def plan(builder: Builder, weights: Vectors, *inputs: Any) -> Computed:
        values = list(inputs)
        for index, dtype in enumerate(dtypes):
            values.append(Computed(builder.constant_view(weights.flat[index], weights.shapes[index])))
            values[-1].dtype = dtype
        args, kwargs = arguments([values[place] for place in places])
        result = planner(builder, *args, **kwargs)
        if is_in_place and result.shape != values[places[0]].shape:
            raise Declined("torch refuses to widen a tensor in place")
        if activation.kind:
            result = activated(builder, result, activation)
        return Computed(result.numbers, channels_last(result.dim())) if is_image else result

    return layer.NativeLayer(site, plan, site.derived(Vectors, constants) if constants else None, ignores_layout=True)
