"""Native arithmetic and activations, with any broadcasting. Neighbouring ones become one pass over memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from autolayout.implementations.native import abi, layer
from autolayout.implementations.native.ops import general
from autolayout.implementations.native.planner import broadcasting, strided
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.elementwise import Expression
from autolayout.implementations.native.planner.strided import Computed
from autolayout.implementations.native.planner.values import Declined
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind

_EXPONENTS = (1, 2, 3, -1, 0.5, -0.5)


def apply(builder: Builder, operation: int, *operands: Any) -> Computed:
    """Add one operation of csrc/inference/elementwise.c. Each operand is a value, a number, or None."""
    leaves: list[Any] = [None if operand is None else builder.numbers(operand) for operand in operands]
    return Computed(broadcasting.compute(builder, Expression(operation, *leaves)))


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def _scores_and_other(first: Any, second: Any) -> tuple[Any, Any]:
    """Return the attention scores that one of two operands is, or None, and the other operand."""
    if getattr(first, "scores", None) is not None:
        return first.scores, second
    return getattr(second, "scores", None), first


def multiply(builder: Builder, input: Any, other: Any) -> Computed:
    """Add ``input * other``, and return its result."""
    if _is_number(other) and other == 1 and isinstance(input, Computed) and not input.numbers.is_external:
        broadcasting.check_images(builder, input.numbers)
        return Computed(input.numbers, scores=input.scores)
    result, (scores, factor) = apply(builder, abi.MULTIPLY_ADD, input, other), _scores_and_other(input, other)
    if scores is not None:
        operand = builder.numbers(factor)
        result.scores = scores.scaled(factor, operand) if _is_number(factor) else scores.adjusted(abi.SCALE, operand)
    return result


def add(builder: Builder, input: Any, other: Any, *, alpha: Any = 1) -> Computed:
    """Add ``input + alpha * other``, and return its result."""
    if alpha != 1:
        return apply(builder, abi.MULTIPLY_ADD, other, alpha, input)
    result, (scores, term) = apply(builder, abi.MULTIPLY_ADD, input, None, other), _scores_and_other(input, other)
    result.scores = scores and scores.adjusted(abi.ADD, builder.numbers(term))
    return result


def _divide(builder: Builder, input: Any, other: Any) -> Computed:
    if _is_number(other) and (other == 1 or (getattr(input, "scores", None) and 1e-30 < abs(other) < 1e30)):
        return multiply(builder, input, 1 / other)
    return apply(builder, abi.DIVIDE, input, other)


def _power(builder: Builder, input: Any, exponent: Any) -> Computed:
    if exponent in (2, 3):
        square = apply(builder, abi.MULTIPLY_ADD, input, input)
        return square if exponent == 2 else apply(builder, abi.MULTIPLY_ADD, square, input)
    root = apply(builder, abi.SQUARE_ROOT if abs(exponent) == 0.5 else abi.MULTIPLY_ADD, input)
    return root if exponent > 0 else apply(builder, abi.DIVIDE, 1, root)


def _addcmul(builder: Builder, input: Any, tensor1: Any, tensor2: Any) -> Computed:
    return apply(builder, abi.MULTIPLY_ADD, tensor1, tensor2, input)


def _masked_fill(builder: Builder, input: Any, mask: Any, value: Any) -> Computed:
    if not _is_number(value) or torch.finfo(input.dtype).max < abs(value) < float("inf"):
        raise Declined("torch may refuse its value")
    result, scores = apply(builder, abi.SELECT, value, input, mask), getattr(input, "scores", None)
    result.scores = scores and scores.adjusted(abi.FILL, builder.numbers(mask), value)
    return result


def along_channels(x: Any, vector: strided.Strided) -> Computed:
    """Return a vector, or one number, in the shape in which it broadcasts along a value's second axis."""
    if x.dim() < 2 or len(vector.axes) > 1 or vector.shape not in ((), (1,), (x.shape[1],)):
        raise Declined("torch refuses this number of channels")
    return Computed(vector.with_axes([tuple(vector.dims), *[()] * (x.dim() - 2)]))


def _prelu(builder: Builder, input: Any, weight: Any) -> Computed:
    return apply(builder, abi.PRELU, input, along_channels(input, builder.numbers(weight)))


def _glu(builder: Builder, input: Any, dim: int = -1) -> Computed:
    x = builder.numbers(input)
    half, rest = divmod(x.shape[dim], 2)
    parts = [None if rest else strided.narrowed(x, dim % input.dim(), start, half) for start in (0, half)]
    if parts[0] is None or parts[1] is None:
        raise Declined("its halves are not views")
    gate = Expression(abi.MULTIPLY_ADD, parts[1], activation=abi.Activation(abi.ACTIVATIONS.index("sigmoid")))
    return Computed(broadcasting.compute(builder, Expression(abi.MULTIPLY_ADD, parts[0], gate)))


PLANNERS: dict[str, general.Planner] = {
    "add": add,
    "mul": multiply,
    "div": _divide,
    "true_divide": _divide,
    "pow": _power,
    "addcmul": _addcmul,
    "masked_fill": _masked_fill,
    "prelu": _prelu,
    "glu": _glu,
    "sub": lambda builder, input, other: apply(builder, abi.SUBTRACT, input, other),
    "rsub": lambda builder, input, other: apply(builder, abi.SUBTRACT, other, input),
    "rdiv": lambda builder, input, other: apply(builder, abi.DIVIDE, other, input),
    "maximum": lambda builder, input, other: apply(builder, abi.GREATER_OF, input, other),
    "minimum": lambda builder, input, other: apply(builder, abi.LESSER_OF, input, other),
    "clamp_min": lambda builder, input, min: apply(builder, abi.GREATER_OF, input, min),
    "clamp_max": lambda builder, input, max: apply(builder, abi.LESSER_OF, input, max),
    "where": lambda builder, condition, input, other: apply(builder, abi.SELECT, input, other, condition),
    "neg": lambda builder, input: apply(builder, abi.MULTIPLY_ADD, input, -1),
    "abs": lambda builder, input: apply(builder, abi.MAGNITUDE, input),
    "exp": lambda builder, input: apply(builder, abi.EXPONENTIAL, input),
    "sin": lambda builder, input: apply(builder, abi.SINE, input),
    "cos": lambda builder, input: apply(builder, abi.COSINE, input),
    "square": lambda builder, input: _power(builder, input, 2),
    "sqrt": lambda builder, input: _power(builder, input, 0.5),
    "rsqrt": lambda builder, input: _power(builder, input, -0.5),
    "reciprocal": lambda builder, input: _power(builder, input, -1),
}


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    if epilogue := layer.activation_of(graph, node, argument(node, 0, "input")):
        activation = abi.activation(epilogue)
        operator = general.Operator(lambda builder, *args, **kwargs: _activate(builder, activation, *args, **kwargs))
        return Match((node,), node, detail=operator) if general.is_suitable(graph, node) else None
    if kind(node) == "pow" and argument(node, 1, "exponent") not in _EXPONENTS:
        return None
    if kind(node) == "where" and node.op == "call_method":  # which takes its condition second
        return None
    return general.find(PLANNERS, graph, node)


def _activate(builder: Builder, activation: abi.Struct, input: Any, *args: Any, **kwargs: Any) -> Computed:
    return general.activated(builder, input, activation)


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add(
        "native_pointwise",
        Pattern("arithmetic + activation, or either", _find),
        general.build,
        "Elementwise arithmetic inside a native region, where neighbouring operations share one pass.",
        check=general.check,
    )
