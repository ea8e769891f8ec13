"""Native arithmetic between layers: a multiplication, an addition and an activation, in one pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import fx

from autolayout.capture.program import info, tensor_meta
from autolayout.implementations.native import abi, layer
from autolayout.implementations.native.ops.weights import Vectors
from autolayout.implementations.native.planner.builder import Builder, elementwise
from autolayout.implementations.native.planner.values import Buffer, Declined, Input, PlannedTensor, Shaped, new_tensor
from autolayout.implementations.patterns.epilogue import NO_EPILOGUE, Epilogue
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import POINTWISE, TOKENS, argument, kind
from autolayout.layers.site import Site

_REACH = 4  # pointwise operations in a row that still count as following a Linear or a LayerNorm


@dataclass(frozen=True)
class _Arithmetic:
    """``activation(x * factor + term)``. Each operand is a node or a number, or None where it is left out."""

    x: fx.Node
    factor: Any = None
    term: Any = None
    epilogue: Epilogue = NO_EPILOGUE
    slopes: bool = False  # it is PReLU: ``factor`` applies to negative values only


def _is_operand(graph: GraphView, value: object, result: fx.Node) -> bool:
    """Return whether a value is a number, or a tensor that varies over nothing, over channels, or over everything."""
    meta, whole = tensor_meta(value), tensor_meta(result)
    if meta is None or whole is None:
        return type(value) in (int, float)
    shape = (1,) * (len(whole.shape) - len(meta.shape)) + meta.shape
    channels = 1 if result in graph.images else len(shape) - 1
    is_flat = all(size == 1 for axis, size in enumerate(shape) if axis not in (0, channels))
    if graph.is_fixed(value):  # type: ignore[arg-type]
        return graph.is_constant(value) and is_flat and shape[0] == 1
    fits = (shape[0], shape[channels]) == (whole.shape[0], whole.shape[channels])
    return meta.shape == whole.shape or (is_flat and fits and len(meta.shape) == len(whole.shape))


def _operands(graph: GraphView, node: fx.Node | None, name: str) -> tuple[fx.Node, Any] | None:
    """Return the operands of an add or a mul, starting with one that has the result's shape. None for other nodes."""
    if node is None or kind(node) != name or len(node.args) != 2 or node.kwargs or node in graph.barriers:
        return None
    return _in_order(graph, node, *node.args)


def _has_shape_of(graph: GraphView, value: Any, result: fx.Node) -> bool:
    """Return whether a value is a tensor of the result's shape that depends on the call."""
    meta, whole = tensor_meta(value), tensor_meta(result)
    return meta is not None and whole is not None and meta.shape == whole.shape and not graph.is_fixed(value)


def _in_order(graph: GraphView, node: fx.Node, first: Any, second: Any) -> tuple[fx.Node, Any] | None:
    """Return two operands that may change places, starting with one that has the node's shape. None if unsuitable."""
    for x, other in ((first, second), (second, first)):
        if _has_shape_of(graph, x, node):
            return (x, other) if _is_operand(graph, other, node) else None
    return None


def _as_multiply_add(graph: GraphView, node: fx.Node) -> tuple[fx.Node, Any, Any] | None:
    """Return a subtraction or an ``addcmul`` as the operands of ``x * factor + term``. None for other nodes."""
    args: Any = node.args[::-1] if kind(node) == "rsub" else node.args
    if (kind(node), len(args)) not in (("sub", 2), ("rsub", 2), ("addcmul", 3)) or node.kwargs:
        return None
    if node in graph.barriers or not _is_operand(graph, args[0], node):
        return None
    if kind(node) == "addcmul":
        product = _in_order(graph, node, args[1], args[2])
        return product and (*product, args[0])
    return (args[1], -1.0, args[0]) if _has_shape_of(graph, args[1], node) else None


def _follows_tokens(node: fx.Node, reach: int = _REACH) -> bool:
    """Return whether a node reads the result of a Linear or a LayerNorm, perhaps through other pointwise operations."""
    return any(
        kind(value) in TOKENS or (reach > 1 and kind(value) in POINTWISE and _follows_tokens(value, reach - 1))
        for value in node.all_input_nodes
    )


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    # Tokens count only near a layer that is native too, since a lone pass would gain nothing.
    if graph.training or not tensor_meta(node) or not (node in graph.images or _follows_tokens(node)):
        return None
    x, nodes = argument(node, 0, "input"), [node]
    if isinstance(x, fx.Node) and not graph.is_fixed(x):
        if epilogue := layer.activation_of(graph, node, x):
            return Match((node,), node, detail=_Arithmetic(x, epilogue=epilogue))
        if kind(node) == "prelu" and node in graph.images and graph.is_constant(slopes := argument(node, 1, "weight")):
            return Match((node,), node, detail=_Arithmetic(x, slopes, slopes=True))
    factor = term = None
    if product := _operands(graph, node, "mul"):
        x, factor = product
        user = graph.follow(nodes)
        addition = _operands(graph, user, "add")
        if (
            user is not None
            and addition
            and addition[0] is not addition[1]
            and tensor_meta(user).shape == tensor_meta(node).shape  # type: ignore[union-attr]
        ):
            nodes.append(user)
            term = addition[1] if addition[0] is node else addition[0]
    elif addition := _operands(graph, node, "add"):
        x, term = addition
    elif operands := _as_multiply_add(graph, node):
        x, factor, term = operands
    else:
        return None
    epilogue = layer.take_activation(graph, nodes)
    return Match(tuple(nodes), nodes[-1], detail=_Arithmetic(x, factor, term, epilogue))


def _broadcast(builder: Builder, x: PlannedTensor, other: object) -> Buffer:
    value = builder.operand(other, x.last)
    one_pixel = value.buffer.pixels == 1 and value.buffer.channels == x.buffer.channels
    if value.shape != x.shape and not (one_pixel and len(value.shape) == len(x.shape)):
        raise Declined("it broadcasts along other axes")
    return value.buffer


def _by_channel(builder: Builder, x: PlannedTensor, vectors: Vectors, index: int, is_slope: bool) -> Buffer:
    shape, axis = vectors.shapes[index], -1 if x.last else 1 - len(x.shape)
    along_channels = shape.numel() == 1 or (len(shape) >= -axis and shape[axis] == shape.numel())
    tensor = vectors.per_channel(index, x.buffer.channels)
    if tensor is None or len(shape) > len(x.shape) or not (along_channels or (is_slope and not x.last)):
        raise Declined("its constant does not run along the channels")
    return builder.constant(tensor)


def _build(site: Site) -> layer.NativeLayer:
    found: _Arithmetic = site.detail
    operands, activation = (found.factor, found.term), abi.activation(found.epilogue)
    places = [site.inputs.index(value) if value in site.inputs else None for value in operands]
    constants = [value for value, place in zip(operands, places, strict=True) if value is not None and place is None]
    has_tensors = any(isinstance(value, fx.Node) for value in constants)
    prepacked = site.derived(Vectors, constants) if has_tensors else None
    numbers = None if has_tensors else Vectors(*constants)
    position, is_image = site.inputs.index(found.x), site.is_image
    # An operation in place keeps its first operand's shape, and torch raises where the other would widen it.
    targets = [node.args[0] for node in site.nodes if info(node).writes]
    written = [site.inputs.index(target) for target in targets if target in site.inputs]

    def plan(builder: Builder, weights: Vectors | None, *inputs: Any) -> PlannedTensor:
        given = inputs[position]
        x = builder.operand(given, not is_image if isinstance(given, Input) else getattr(given, "last", False))
        if any(isinstance(inputs[place], Shaped) and inputs[place].shape != x.shape for place in written):
            raise Declined("torch refuses it")
        vectors, buffers, used = weights or numbers, [], 0
        for value, place in zip(operands, places, strict=True):
            if place is not None:
                buffers.append(_broadcast(builder, x, inputs[place]))
            elif value is not None and vectors is not None:
                buffers.append(_by_channel(builder, x, vectors, used, found.slopes))
                used += 1
            else:
                buffers.append(None)  # type: ignore[arg-type]
        out = new_tensor(x.shape[0], x.buffer.channels, x.extent, x.last)
        builder.calls.append(elementwise(out.buffer, x.buffer, buffers[0], buffers[1], activation, found.slopes))
        return out

    return layer.NativeLayer(site, plan, prepacked, ignores_layout=True)


def add_entries() -> None:
    """Register this file's implementation."""
    pattern = Pattern("multiply + add + activation, or any of them", _find)
    layer.add(
        "native_pointwise", pattern, _build, "Multiplies, adds and activates in one pass, inside a native region."
    )
