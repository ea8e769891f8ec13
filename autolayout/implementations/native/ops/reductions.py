"""Native reductions over any axes, and what is made of them: variances, ``normalize`` and ``softmax``."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autolayout.capture.program import tensor_meta, values_in
from autolayout.implementations.native import abi
from autolayout.implementations.native.ops import general
from autolayout.implementations.native.ops.pointwise import apply
from autolayout.implementations.native.planner import broadcasting, strided
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import Arguments, KernelCall, WorkSize
from autolayout.implementations.native.planner.strided import Computed, Dim, Strided
from autolayout.implementations.native.planner.values import IMAGE, PIXEL, Buffer, Declined, divide_up, round_up
from autolayout.implementations.native.planner.views import axis_of
from autolayout.layers.implementation import GraphView, Match
from autolayout.layers.rules import argument, kind

_LONGEST_CHUNK = 256  # terms that are added one after the other. More would round worse, and leave threads idle
_TASK_FLOATS = 8192


def _add_calls(
    builder: Builder, out: Buffer, x: Strided, kept: list[Any], reduced: list[Dim], reduction: int, divisor: float
) -> None:
    """Add one call, or more for a long reduction. Each of ``kept`` is a size, a stride of ``x``, and one of ``out``."""
    across, columns, outer, inner = bool(reduced) and reduced[-1][1] == 1, 1, kept, reduced
    if across:
        *inner, (columns, _) = reduced
    elif kept and kept[-1][1:] == (1, 1):
        *outer, (columns, _, _) = kept
    terms, outputs = math.prod(size for size, _ in inner), math.prod(dim[0] for dim in outer)
    chunks = 1 if terms <= _LONGEST_CHUNK else round_up(divide_up(terms, _LONGEST_CHUNK), torch.get_num_threads())
    chunk = divide_up(terms, chunks)
    chunks, targets, target = divide_up(terms, chunk), [(size, stride) for size, _, stride in outer], out
    if chunks > 1:  # each chunk's results are one pixel, laid out as ``out`` would be without gaps
        flat = [(size, stride // PIXEL * out.channels + stride % PIXEL, stride) for size, _, stride in kept]
        target, targets = Buffer(chunks, out.pixels * out.channels), [dim[:2] for dim in flat[: len(outer)]]

    def arguments(work: WorkSize) -> Arguments:
        block = min(divide_up(_TASK_FLOATS, chunk * columns), divide_up(outputs, 4 * work.threads))
        return "al_reduce", abi.Reduce(
            reduction=reduction, outputs=outputs, terms=terms, columns=columns, across=across, chunk=chunk, block=block,
            sources=builder.table(strided.offsets_of(x.buffer, [dim[:2] for dim in outer], x.start)),
            targets=builder.table(strided.offsets_of(target, targets)),
            offsets=builder.table(strided.offsets_of(x.buffer, inner)), divisor=divisor if chunks == 1 else 1,
        )  # fmt: skip

    builder.calls.append(KernelCall((target, x.buffer), arguments))
    if chunks > 1:
        combined = abi.GREATEST if reduction == abi.GREATEST else abi.SUM
        _add_calls(builder, out, Strided(target, ()), flat, [(chunks, PIXEL)], combined, divisor)


def reduce(builder: Builder, x: Any, axes: Collection[int], reduction: int, divisor: float = 1) -> Computed:
    """Add a reduction of csrc/inference/reduce.c, and return its result, with size 1 along those axes."""
    if builder.careful and reduction != abi.GREATEST:
        raise Declined("it is for finite sums")
    (source,) = broadcasting.aligned(builder, [builder.numbers(x)], x.dim())
    reduced = sorted([dim for axis in axes for dim in source.axes[axis]], key=lambda dim: -dim[1])
    if reduced and reduced[0][1] >= IMAGE:
        raise Declined("it reduces over the images")
    out = strided.allocate([() if index in axes else axis for index, axis in enumerate(strided.template(source))])
    others = [dim for index, axis in enumerate(source.axes) if index not in axes for dim in axis]
    kept = [(*dim, stride) for dim, (_, stride) in zip(others, out.dims, strict=True) if stride < IMAGE]
    kept = strided.merged_together(sorted(kept, key=lambda dim: -dim[2]))  # type: ignore[assignment]
    _add_calls(builder, out.buffer, source, kept, list(strided.merged(reduced)), reduction, divisor)
    return Computed(out)


def _axes(x: Any, dim: Any) -> set[int]:
    dims = [] if dim is None else values_in(dim)
    axes = {axis_of(x.dim(), each) for each in dims}
    if len(axes) < len(dims):
        raise Declined("torch refuses it")
    return axes or set(range(x.dim()))


def _kept(result: Computed, axes: Collection[int], keepdim: bool) -> Computed:
    x = result.numbers
    return (
        result if keepdim else Computed(x.with_axes([axis for index, axis in enumerate(x.axes) if index not in axes]))
    )


def _plain(reduction: int, builder: Builder, input: Any, dim: Any = None, keepdim: bool = False) -> Computed:
    axes = _axes(input, dim)
    return _kept(reduce(builder, input, axes, reduction), axes, keepdim)


def mean(builder: Builder, input: Any, dim: Any = None, keepdim: bool = False) -> Computed:
    """Add ``input.mean(dim, keepdim)``, and return its result."""
    axes = _axes(input, dim)
    return _kept(reduce(builder, input, axes, abi.SUM, math.prod(input.shape[axis] for axis in axes)), axes, keepdim)


def _length(
    builder: Builder, input: Any, order: Any = 2, dim: Any = None, keepdim: bool = False, **rest: Any
) -> Computed:
    return apply(builder, abi.SQUARE_ROOT, _plain(abi.SUM_OF_SQUARES, builder, input, dim, keepdim))


def _variance(
    builder: Builder, input: Any, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Computed:
    axes = _axes(input, dim)
    count = math.prod(input.shape[axis] for axis in axes) - (unbiased if correction is None else correction)
    if count <= 0:
        raise Declined("torch warns that it has no degree of freedom")
    # The second mean is the first one's rounding error. Without it, equal values would not give exactly zero.
    for _ in range(2):
        input = apply(builder, abi.SUBTRACT, input, mean(builder, input, list(axes), keepdim=True))
    return _kept(reduce(builder, input, axes, abi.SUM_OF_SQUARES, count), axes, keepdim)


def _deviation(
    builder: Builder, input: Any, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Computed:
    return apply(builder, abi.SQUARE_ROOT, _variance(builder, input, dim, unbiased, keepdim, correction=correction))


def _normalize(
    builder: Builder, input: Any, p: Any = 2, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Computed:
    length = apply(builder, abi.GREATER_OF, _length(builder, input, p, dim, keepdim=True), eps)
    return apply(builder, abi.DIVIDE, input, length)


def softmax(builder: Builder, input: Any, dim: Any, dtype: Any = None, _stacklevel: int = 3) -> Computed:
    """Add ``input.softmax(dim)``, and return its result."""
    axes = {axis_of(input.dim(), dim)}
    powers = apply(
        builder, abi.EXPONENTIAL, apply(builder, abi.SUBTRACT, input, reduce(builder, input, axes, abi.GREATEST))
    )
    result, scores = (
        apply(builder, abi.DIVIDE, powers, reduce(builder, powers, axes, abi.SUM)),
        getattr(input, "scores", None),
    )
    if scores is not None and not scores.is_softmax and axes == {input.dim() - 1}:
        result.scores = replace(scores, is_softmax=True)
    return result


PLANNERS: dict[str, general.Planner] = {
    "sum": functools.partial(_plain, abi.SUM),
    "amax": functools.partial(_plain, abi.GREATEST),
    "mean": mean,
    "norm": _length,
    "linalg_vector_norm": _length,
    "var": _variance,
    "std": _deviation,
    "normalize": _normalize,
    "softmax": softmax,
}


def find(graph: GraphView, node: fx.Node) -> Match | None:
    """Match one of ``PLANNERS``, with settings that are written in the graph. Of the norms, only the Euclidean one."""
    if kind(node) not in PLANNERS or not node.args or node.all_input_nodes != [node.args[0]]:
        return None
    if kind(node) in ("norm", "linalg_vector_norm", "normalize"):
        order = argument(node, 1, "ord" if kind(node) == "linalg_vector_norm" else "p", 2)
        if order not in (2, "fro") or not node.kwargs.keys() <= {"p", "ord", "dim", "keepdim", "dtype", "out", "eps"}:
            return None
    if kind(node) in ("var", "std") and type(argument(node, 1, "dim")) is bool:  # that is ``unbiased``
        return None
    if kind(node) == "softmax" and argument(node, 1, "dim") is None:
        return None
    return general.find(PLANNERS, graph, node) if tensor_meta(node.args[0]) else None
