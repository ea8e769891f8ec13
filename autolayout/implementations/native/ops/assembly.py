"""Native operators that put a tensor of any shape together from pieces: constant padding, ``roll`` and ``stack``."""

from __future__ import annotations

import itertools
from typing import Any

from autolayout.capture.program import values_in
from autolayout.implementations.native.ops import general
from autolayout.implementations.native.planner import broadcasting, strided, views
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.strided import Computed, Strided
from autolayout.implementations.native.planner.values import Declined


def _pad(builder: Builder, input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Computed:
    x, amounts = builder.numbers(input), list(pad)
    if mode != "constant" or len(amounts) % 2 or len(amounts) > 2 * input.dim() or min(amounts, default=0) < 0:
        raise Declined("it crops, or does not pad with a constant")
    if not any(amounts) and not x.is_external:
        broadcasting.check_images(builder, x)
        return Computed(x)
    amounts += [0] * (2 * input.dim() - len(amounts))
    befores, afters = amounts[-2::-2], amounts[::-2]  # torch lists the last axis first
    shape = [before + size + after for before, size, after in zip(befores, x.shape, afters, strict=True)]
    pieces, fill = [(befores, x)], builder.numbers(value or 0.0)
    for axis, size in enumerate(x.shape):
        for start, length in ((0, befores[axis]), (befores[axis] + size, afters[axis])):
            if length:
                corner = [*befores[:axis], start, *[0] * (len(shape) - axis - 1)]
                pieces.append((corner, strided.broadcast(fill, (*x.shape[:axis], length, *shape[axis + 1 :]))))
    return Computed(broadcasting.assemble(builder, x, shape, pieces))


def _rolled_pieces(x: Strided, shifts: dict[int, int]) -> list[tuple[list[int], Strided]] | None:
    """Return each part of a tensor with where it goes, or None unless they all are views."""
    pieces = []
    for wraps in itertools.product((False, True), repeat=len(shifts)):
        corner, piece = [0] * len(x.axes), x
        for (axis, shift), is_wrapped in zip(shifts.items(), wraps, strict=True):
            rest = x.shape[axis] - shift
            start, length, corner[axis] = (rest, shift, 0) if is_wrapped else (0, rest, shift)
            if (part := strided.narrowed(piece, axis, start, length)) is None:
                return None
            piece = part
        pieces.append((corner, piece))
    return pieces


def _roll(builder: Builder, input: Any, shifts: Any, dims: Any) -> Computed:
    x, amounts = builder.numbers(input), values_in(shifts)
    axes = [views.axis_of(input.dim(), dim) for dim in values_in(dims)]
    if not axes or len(set(axes)) != len(axes) or len(amounts) != len(axes):
        raise Declined("it does not roll each axis once")
    moved = {axis: shift % x.shape[axis] for axis, shift in zip(axes, amounts, strict=True) if shift % x.shape[axis]}
    pieces = _rolled_pieces(x, moved) or _rolled_pieces(x := broadcasting.packed(builder, x), moved)
    if pieces is None:
        raise Declined("it mixes the images")
    return Computed(broadcasting.assemble(builder, x, x.shape, pieces))


def _stack(builder: Builder, tensors: Any, dim: Any = 0) -> Computed:
    parts = [builder.numbers(part) for part in tensors]
    if len({part.shape for part in parts}) != 1:
        raise Declined("torch refuses it")
    axis = views.axis_of(len(parts[0].axes) + 1, dim)
    return Computed(views.joined(builder, [x.with_axes([*x.axes[:axis], (), *x.axes[axis:]]) for x in parts], axis))


PLANNERS: dict[str, general.Planner] = {"pad": _pad, "roll": _roll, "stack": _stack}
