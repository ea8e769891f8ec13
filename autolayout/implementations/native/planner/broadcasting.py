"""Line up operands of any strides dimension by dimension, and add elementwise calls and copies over them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from autolayout.implementations.native import abi
from autolayout.implementations.native.planner import strided
from autolayout.implementations.native.planner.elementwise import ElementwiseCall, Expression, Operand
from autolayout.implementations.native.planner.strided import Axis, Strided
from autolayout.implementations.native.planner.values import IMAGE, PIXEL, Buffer, Declined

if TYPE_CHECKING:
    from autolayout.implementations.native.planner.builder import Builder


def check_images(builder: Builder, x: Strided) -> None:
    """Raise Declined unless a computed view takes every image once. Each image has only its own memory at hand."""
    images = [dim for dim in x.dims if dim[1] >= IMAGE]
    if x.start >= IMAGE or images != ([(builder.batch, IMAGE)] if builder.batch != 1 else []):
        raise Declined("it mixes the images")


def _common_split(axes: Sequence[Axis]) -> list[Axis] | None:
    """Return some axes of one length, cut into dimensions of the same sizes, or None if that cannot be done."""
    axes = [strided.merged(axis) if len(axis) > 1 else axis for axis in axes]
    if all(len(axis) < 2 for axis in axes):
        return list(axes)
    spans = [[math.prod([size for size, _ in axis[index + 1 :]]) for index in range(len(axis))] for axis in axes]
    cuts = sorted({math.prod([size for size, _ in axes[0]]), *itertools.chain(*spans)}, reverse=True)
    if any(outer % inner for outer, inner in itertools.pairwise(cuts)):
        return None
    result = []
    for axis, own in zip(axes, spans, strict=True):
        dims = []
        for outer, inner in itertools.pairwise(cuts):
            span, (_, stride) = next(pair for pair in zip(own, axis, strict=True) if pair[0] <= inner)
            dims.append((outer // inner, stride * (inner // span)))
        result.append(tuple(dims))
    return result


def _split_alike(operands: Sequence[Strided], rank: int) -> list[Strided] | None:
    by_axis = [_common_split([x.axes[axis] for x in operands]) for axis in range(rank)]
    if None in by_axis:
        return None
    return [
        x.with_axes([*(axes[index] for axes in by_axis if axes is not None), *x.axes[rank:]])
        for index, x in enumerate(operands)
    ]


def _image_places(x: Strided) -> list[tuple[int, int]]:
    return [(a, d) for a, axis in enumerate(x.axes) for d, (_, stride) in enumerate(axis) if stride >= IMAGE]


def _by_image(x: Strided, a: int, d: int) -> Strided:
    """Return an external view whose Buffer moves along one of its dimensions from each image to the next."""
    assert x.buffer.place is not None
    (size, stride), axis = x.axes[a][d], x.axes[a]
    axes = (*x.axes[:a], (*axis[:d], (size, IMAGE), *axis[d + 1 :]), *x.axes[a + 1 :])
    return replace(x, buffer=Buffer(1, 1, (*x.buffer.place[:2], stride, 0)), axes=axes)


def aligned(builder: Builder, operands: Sequence[Strided], rank: int, may_copy: bool = True) -> list[Strided]:
    """Return the operands with the same dimensions in their first ``rank`` axes, of which one counts the images.

    Those axes must already have the same lengths.

    Raises:
        Declined: If the operands take their images along different dimensions, or not along those axes.
    """
    computed = [x for x in operands if not x.is_external]
    if not computed:
        shape = operands[0].shape
        builder.batch = builder.batch or (shape[0] if rank and len(shape) > 1 else 1)
        if builder.batch > 1 and not (rank and shape[0] == builder.batch):
            raise Declined("it is not a batch like the others")
    for x in computed:
        check_images(builder, x)
    result = _split_alike(operands, rank)
    if result is None and may_copy:
        plain = [x if x.is_external or all(len(axis) < 2 for axis in x.axes) else packed(builder, x) for x in operands]
        result = _split_alike(plain, rank)
    if result is None:
        raise Declined("its operands are cut into dimensions that do not fit")
    if builder.batch == 1:
        return result
    places = {place for x in result if not x.is_external for place in _image_places(x)} or {(0, 0)}
    (a, d), *others = places
    if others or a >= rank or result[0].axes[a][d][0] != builder.batch:
        raise Declined("it mixes the images")
    return [_by_image(x, a, d) if x.is_external else x for x in result]


def _add_call(builder: Builder, out: Strided, expression: Expression, leaves: dict[Strided, Strided]) -> None:
    """Add the call that writes an expression to ``out``. ``leaves`` gives each of its leaves, aligned with ``out``."""
    tensors = out, *leaves.values()
    rows = [(dims[0][0], *[stride for _, stride in dims]) for dims in zip(*[x.dims for x in tensors], strict=True)]
    dims = strided.merged_together(sorted([row for row in rows if row[1] < IMAGE], key=lambda row: -row[1]))
    first, *rest = [Operand(x.buffer, x.start, tuple([dim[at] for dim in dims])) for at, x in enumerate(tensors, 1)]
    operands = dict(zip(leaves, rest, strict=True))
    call = ElementwiseCall(tuple([dim[0] for dim in dims]), first, expression.with_leaves(operands.__getitem__))
    builder.calls.append(call)


def _preference(x: Strided) -> tuple:
    """Rank an operand as the one whose memory order a result takes: the largest, then the least cut up."""
    return -math.prod([size for size, stride in x.dims if stride]), x.is_external, len(strided.merged(x.dims))


def compute(builder: Builder, expression: Expression) -> Strided:
    """Add an Expression whose leaves are Strided and broadcast together, and return its result."""
    leaves = expression.leaves()
    shape = strided.broadcast_shape(*[leaf.shape for leaf in leaves])
    operands = aligned(builder, [strided.broadcast(leaf, shape) for leaf in leaves], len(shape))
    out = strided.allocate(strided.template(min(operands, key=_preference)))
    _add_call(builder, out, expression, dict(zip(leaves, operands, strict=True)))
    return out


def copy(builder: Builder, out: Strided, x: Strided) -> Strided:
    """Add ``out.copy_(x)``, and return ``out``."""
    x = strided.broadcast(x, out.shape)
    if _split_alike([out, x], len(out.axes)) is None:
        x = packed(builder, x)
    target, source = aligned(builder, [out, x], len(out.axes), may_copy=False)
    _add_call(builder, target, Expression(abi.MULTIPLY_ADD, x), {x: source})
    return out


def packed(builder: Builder, x: Strided) -> Strided:
    """Return a copy in which each axis is one dimension, apart from that of the images, in about the same order."""
    (like,) = aligned(builder, [x], len(x.axes))
    return copy(builder, strided.allocate([strided.as_one(axis) for axis in strided.template(like)]), x)


def flattened(builder: Builder, x: Strided) -> Strided:
    """Return a copy that is contiguous within each image, of which any view that keeps the images apart is free."""
    (like,) = aligned(builder, [x], len(x.axes))
    axes = [tuple([(size, stride if stride >= IMAGE else 1) for size, stride in axis]) for axis in like.axes]
    return copy(builder, strided.allocate(axes), x)


def rows_of(builder: Builder, x: Strided) -> tuple[Buffer, Strided]:
    """Return a Buffer whose channels are the last axis of ``x``, with the rows in any order, and ``x`` as its view."""
    (like,) = aligned(builder, [x], len(x.axes) - 1)

    def found(view: Strided) -> Buffer | None:
        others = [dim for axis in view.axes[:-1] for dim in axis if dim[1] < IMAGE]
        return strided.as_rows(view, sorted(others, key=lambda dim: -dim[1]), view.axes[-1])

    if not x.is_external and (buffer := found(x)) is not None:
        return buffer, Strided(buffer, x.axes)
    axes = [tuple([(n, s if s >= PIXEL else PIXEL) for n, s in axis]) for axis in strided.template(like)[:-1]]
    result = copy(builder, strided.allocate([*axes, *strided.axes_of(x.shape[-1:], (1,))]), x)
    return result.buffer, result


def assemble(
    builder: Builder, like: Strided, shape: Sequence[int], pieces: Sequence[tuple[list[int], Strided]]
) -> Strided:
    """Return a new tensor in about the memory order of ``like``, from pieces that each have a first position in it."""
    (like,) = aligned(builder, [like], len(shape))
    axes: list[Axis] = []
    for axis, size, own in zip(strided.template(like), shape, like.shape, strict=True):
        axis = strided.as_one(axis)
        if size != own and any(stride >= IMAGE for _, stride in axis):
            raise Declined("it changes the number of images")
        axes.append(axis if size == own else strided.axes_of([size], [axis[0][1] if axis else 0])[0])
    out = strided.allocate(axes)
    for corner, piece in pieces:
        target: Strided | None = out
        for index, (start, length) in enumerate(zip(corner, piece.shape, strict=True)):
            if target is not None and length != shape[index]:
                target = strided.narrowed(target, index, start, length)
        if target is None:
            raise Declined("it mixes the images")
        copy(builder, target, piece)
    return out
