"""``native_attention``: attention in one kernel, and the products of matrices that are both computed in the call."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autolayout.implementations.native import abi, layer, library
from autolayout.implementations.native.ops import general, pointwise
from autolayout.implementations.native.planner import broadcasting, strided
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import Arguments, KernelCall, WorkSize
from autolayout.implementations.native.planner.scores import Adjustment, Scores
from autolayout.implementations.native.planner.strided import Axis, Computed, Strided
from autolayout.implementations.native.planner.values import IMAGE, PIXEL, Declined, divide_up
from autolayout.layers.implementation import Pattern

_MOST_ROWS = 192  # of a product that share one panel
_EVEN = 0.85  # the share of the threads' time that must be busy
# What it costs to move one vector into or out of a panel, in multiplications: as it lies, transposed, or lane by lane.
_MOVES = 2, 6, 24


def _table(builder: Builder, x: Strided, axis: Axis) -> abi.Struct:
    offsets = strided.offsets_of(x.buffer, axis)
    return abi.Table(builder.table(offsets), len(offsets), np.array_equal(offsets, np.arange(len(offsets))))


def matrices(builder: Builder, x: Strided) -> abi.Struct:
    """Return where the matrices in a view's last two axes lie. The executable's memory must be laid out."""
    leading = [dim for axis in x.axes[:-2] for dim in axis if dim[1] < IMAGE]
    starts = builder.table(strided.offsets_of(x.buffer, leading, x.start))
    return abi.Matrices(starts, _table(builder, x, x.axes[-2]), _table(builder, x, x.axes[-1]))


def _with_leading(x: Strided, leading: Sequence[int]) -> Strided:
    return strided.broadcast(x, (*leading, *x.shape[-2:]))


def _leading_shape(*operands: Strided) -> tuple[int, ...]:
    if any(len(x.axes) < 2 for x in operands):
        raise Declined("it is not a matrix")
    return strided.broadcast_shape(*[x.shape[:-2] for x in operands])


def _is_pixels(axis: Axis) -> bool:
    return any(stride >= PIXEL for _, stride in axis)


def _result(left: Strided, right: Strided) -> Strided:
    """Return memory for a product in which the tokens stay pixels, so that merging its heads is free."""
    (*leading, rows, _), (*others, _, columns) = strided.template(left), strided.template(right)
    if _is_pixels(columns) and not _is_pixels(rows):
        return strided.allocate([*others, *strided.axes_of(left.shape[-2:-1], (1,)), columns])
    return strided.allocate([*leading, rows, *strided.axes_of(right.shape[-1:], (1,))])


def _blocks(lanes: int, matrices: int, threads: int) -> int:
    """Return into how many panels to cut some lanes, so that the threads get about the same work."""
    vectors = divide_up(lanes, library.lanes())
    fewest = divide_up(lanes, library.panel_channels())

    def is_even(blocks: int) -> bool:
        return matrices * blocks >= _EVEN * threads * divide_up(matrices * blocks, threads)

    return next(filter(is_even, range(fewest, vectors + 1)), vectors if matrices * fewest < threads else fewest)


def _count(builder: Builder, x: Strided) -> int:
    """Return how many matrices each image has."""
    return math.prod(x.shape[:-2]) // (builder.batch or 1)


def attend(
    builder: Builder, scores: Scores, values: Strided, is_causal: bool = False, masked_is_zero: bool = False
) -> Computed:
    """Add a call of csrc/inference/attention.c, and return its result."""
    if builder.careful:
        raise Declined("it is for finite numbers")
    given = [scores.queries, scores.keys, values, *[step.operand for step in scores.adjustments]]
    leading = _leading_shape(*given)
    operands = broadcasting.aligned(builder, [_with_leading(x, leading) for x in given], len(leading))
    queries, keys, values, *others = operands
    out, count = _result(queries, values), _count(builder, queries)

    def arguments(work: WorkSize) -> Arguments:
        blocks = _blocks(queries.shape[-2], work.images * count, work.threads)
        rows = 2 * abi.KEY_CHUNK + queries.shape[-1] + values.shape[-1]
        builder.scratch = max(builder.scratch, rows * library.panel_channels())
        steps = zip(scores.adjustments, others, strict=True)
        adjustments = [abi.Adjustment(step.kind, step.fill, matrices(builder, x)) for step, x in steps]
        return "al_attention", abi.Attention(
            count, blocks, is_causal, masked_is_zero, scores.scale,
            *[matrices(builder, x) for x in (out, queries, keys, values)], len(others), builder.records(adjustments),
        )  # fmt: skip

    builder.calls.append(KernelCall((out.buffer, *[x.buffer for x in operands]), arguments))
    return Computed(out)


def _move_cost(x: Strided) -> int:
    """Return the cost of moving a vector of a matrix's columns into or out of a panel."""
    is_adjacent = [all(stride == 1 for _, stride in strided.merged(axis)) for axis in x.axes[:-3:-1]]
    return _MOVES[[*is_adjacent, True].index(True)]


def _product_cost(out: Strided, right: Strided) -> int:
    rows, depth = out.shape[-2], right.shape[-2]
    moves = depth * _move_cost(right) * divide_up(rows, _MOST_ROWS) + rows * _move_cost(out)
    return divide_up(out.shape[-1], library.lanes()) * (rows * depth + moves)


def _product(builder: Builder, left: Strided, right: Strided) -> Strided:
    left, right = broadcasting.aligned(builder, [left, right], len(left.axes) - 2)
    out = result = _result(left, right)
    if _product_cost(out.transposed(), left.transposed()) < _product_cost(out, right):
        out, left, right = out.transposed(), right.transposed(), left.transposed()
    count, (rows, columns) = _count(builder, out), out.shape[-2:]

    def arguments(work: WorkSize) -> Arguments:
        blocks = divide_up(columns, library.panel_channels())
        bands = max(divide_up(rows, _MOST_ROWS), min(divide_up(work.threads, work.images * count * blocks), rows // 12))
        band = divide_up(rows, bands)
        builder.scratch = max(builder.scratch, (abi.MATMUL_CHUNK + band) * library.panel_channels())
        return "al_matmul", abi.Matmul(count, blocks, band, *[matrices(builder, x) for x in (out, left, right)])

    builder.calls.append(KernelCall((out.buffer, left.buffer, right.buffer), arguments))
    return result


def matmul(builder: Builder, input: Any, other: Any) -> Computed:
    """Add ``input @ other``, and return its result. Where ``input`` is a softmax of scores, that is attention."""
    left, right = builder.numbers(input), builder.numbers(other)
    leading = _leading_shape(left, right)
    if left.shape[-1] != right.shape[-2]:
        raise Declined("torch refuses it")
    scores = getattr(input, "scores", None)
    if scores is not None and scores.is_softmax and not builder.careful:
        return attend(builder, scores, right)
    left, right = _with_leading(left, leading), _with_leading(right, leading)
    return Computed(_product(builder, left, right), scores=Scores(left, right))


def _bmm(builder: Builder, input: Any, mat2: Any) -> Computed:
    if input.shape[:-2] != mat2.shape[:-2]:
        raise Declined("torch refuses it")
    return matmul(builder, input, mat2)


def _baddbmm(builder: Builder, input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Computed:
    product = pointwise.multiply(builder, _bmm(builder, batch1, batch2), alpha)
    if strided.broadcast_shape(input.shape, product.shape) != product.shape:
        raise Declined("torch refuses it")
    return pointwise.add(builder, product, input, alpha=beta) if beta != 0 else product


def _einsum(builder: Builder, equation: str, *operands: Any) -> Computed:
    """Plan a product of two tensors that sums over one letter, and in which each tensor has letters of its own."""
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], (list, tuple)) else operands
    *inputs, output = equation.replace(" ", "").replace("->", ",").split(",")
    if (
        "->" not in equation
        or len(inputs) != 2
        or not all(t.isalpha() and len({*t}) == len(t) for t in (*inputs, output))
    ):
        raise Declined("it is not a product of two tensors")
    first, second = inputs
    summed = {*first, *second} - {*output}
    rows, columns = [c for c in output if c not in second], [c for c in output if c not in first]
    if len(summed) != 1 or not summed <= {*first} & {*second} or not (rows and columns):
        raise Declined("it is not a product of matrices")
    leading, (depth,) = [c for c in output if c not in (rows[-1], columns[-1])], summed

    def arranged(x: Any, letters: str, order: list[str]) -> Any:
        if x.dim() != len(letters):
            raise Declined("torch refuses it")
        if [*letters] == order:
            return x
        numbers = builder.numbers(x)
        return Computed(numbers.with_axes([numbers.axes[letters.index(c)] if c in letters else () for c in order]))

    left = arranged(tensors[0], first, [*leading, rows[-1], depth])
    product = matmul(builder, left, arranged(tensors[1], second, [*leading, depth, columns[-1]]))
    return arranged(product, "".join([*leading, rows[-1], columns[-1]]), [*output])


def _repeated_heads(x: Strided, heads: int) -> Strided:
    if len(x.axes) < 3 or heads % x.shape[-3]:
        raise Declined("torch refuses it")
    return x.with_axes([*x.axes[:-3], x.axes[-3] + strided.axes_of([heads // x.shape[-3]], [0])[0], *x.axes[-2:]])


def scaled_dot_product_attention(
    builder: Builder,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Computed:
    """Add ``torch.nn.functional.scaled_dot_product_attention``, and return its result."""
    queries, keys, values = map(builder.numbers, (query, key, value))
    if enable_gqa:
        keys, values = [_repeated_heads(x, query.shape[-3] if query.dim() > 2 else 1) for x in (keys, values)]
    leading = _leading_shape(queries, keys)
    if _leading_shape(queries, keys, values) != leading or (query.shape[-1], value.shape[-2]) != key.shape[:-3:-1]:
        raise Declined("the shapes do not fit")
    if dropout_p != 0 or (is_causal and attn_mask is not None) or not isinstance(scale, (int, float, type(None))):
        raise Declined("it drops weights, or torch refuses it")
    adjustments = []
    if attn_mask is not None:
        mask = strided.broadcast(builder.numbers(attn_mask), (*leading, query.shape[-2], key.shape[-2]))
        adjustments.append(Adjustment(abi.ALLOW if attn_mask.dtype == torch.bool else abi.ADD, mask))
    scores = Scores(queries, keys.transposed(), query.shape[-1] ** -0.5 if scale is None else scale, tuple(adjustments))
    return attend(builder, scores, values, bool(is_causal), masked_is_zero=True)


PLANNERS: dict[str, general.Planner] = {
    "scaled_dot_product_attention": scaled_dot_product_attention,
    "matmul": matmul,
    "bmm": _bmm,
    "baddbmm": _baddbmm,
    "einsum": _einsum,
}


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add(
        "native_attention",
        Pattern("attention, or a product of two computed matrices", functools.partial(general.find, PLANNERS)),
        general.build,
        "Attention that reads its heads where they lie and stores no scores. Inside a native region, a matmul, "
        "a softmax and a matmul become the same kernel.",
        check=general.check,
    )
