"""Calls of csrc/inference/elementwise.c, and the pass that joins neighbouring ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from autolayout.implementations.native import abi
from autolayout.implementations.native.planner.calls import Arguments, KernelCall, WorkSize, uses_of
from autolayout.implementations.native.planner.strided import merged_together
from autolayout.implementations.native.planner.values import PIXEL, Buffer, divide_up, round_up

if TYPE_CHECKING:
    from autolayout.implementations.native.planner.builder import Builder

_TRANSPOSED_COLUMNS = 64  # of a tile that has to be transposed, which then also has enough rows


@dataclass(frozen=True, eq=False)
class Expression:
    """``activation(operation(a, b, c))``. Each of the three is a leaf, another Expression, or None."""

    operation: int
    a: Any
    b: Any = None
    c: Any = None
    activation: abi.Struct = abi.NO_ACTIVATION

    def uses_only(self, b: bool, c: bool) -> bool:
        """Return whether it is a multiply-add with just these of its two optional parts."""
        return self.operation == abi.MULTIPLY_ADD and (self.b is not None, self.c is not None) == (b, c)

    def parts(self) -> list[Any]:
        """Return its distinct leaves and Expressions, each after those that it reads."""
        found: list[Any] = []
        for source in (self.a, self.b, self.c):
            if source is not None:
                found += source.parts() if isinstance(source, Expression) else [source]
        return list(dict.fromkeys([*found, self]))

    def leaves(self) -> list[Any]:
        return [part for part in self.parts() if not isinstance(part, Expression)]

    def with_leaves(self, new: Callable[[Any], Any]) -> Expression:
        """Return it with ``new(leaf)`` for each leaf."""
        made: dict[Any, Any] = {None: None}
        for part in self.parts():
            if isinstance(part, Expression):
                made[part] = _shortened(replace(part, a=made[part.a], b=made[part.b], c=made[part.c]))
            else:
                made[part] = new(part)
        return made[self]


def _is_open(source: Any) -> bool:
    return isinstance(source, Expression) and not source.activation.kind


def _shortened(step: Expression) -> Expression:
    """Return one instruction in place of two, where a product is added to or a result is only activated."""
    if step.uses_only(False, False) and _is_open(step.a):
        return replace(step.a, activation=step.activation)
    if step.uses_only(False, True):
        for product, term in ((step.a, step.c), (step.c, step.a)):
            if _is_open(product) and product.uses_only(True, False):
                return replace(product, c=term, activation=step.activation)
    return step


@dataclass(frozen=True)
class Operand:
    """A leaf of an ElementwiseCall: where it starts in a Buffer, and its stride along each of the call's dimensions."""

    buffer: Buffer
    start: int
    strides: tuple[int, ...]


class ElementwiseCall(KernelCall):
    """Writes an Expression of Operands to ``out``. ``sizes`` lists the dimensions, in the order of ``out``."""

    def __init__(self, sizes: tuple[int, ...], out: Operand, expression: Expression) -> None:
        self.sizes, self.out, self.expression = sizes, out, expression
        self.operands: list[Operand] = expression.leaves()
        super().__init__(tuple([operand.buffer for operand in (out, *self.operands)]), None)

    def fits_the_kernel(self) -> bool:
        instructions = len(self.expression.parts()) - len(self.operands)
        return len(self.operands) <= abi.MOST_OPERANDS and instructions <= abi.MOST_INSTRUCTIONS

    def resolved(self, builder: Builder, work: WorkSize) -> Arguments:
        tensors = self.out, *self.operands
        strides = [[tensor.buffer.floats(stride) for stride in tensor.strides] for tensor in tensors]
        dims = merged_together(zip(self.sizes, *strides, strict=True))
        single = (1,) * (1 + len(tensors))
        if not dims or dims[-1][1] != 1:
            dims.append(single)
        if len(dims) == 1:
            dims.insert(0, single)
        most_columns = abi.TILE_FLOATS
        for index in range(2, len(single)):
            adjacent = [at for at, dim in enumerate(dims) if dim[index] == 1 and dim[0] > 1]
            if dims[-1][index] > 1 and adjacent:  # make those the rows, so that a tile is transposed in registers
                dims.insert(len(dims) - 2, dims.pop(adjacent[0]))
                most_columns = _TRANSPOSED_COLUMNS
                break
        sizes, *strides = zip(*dims, strict=True)  # type: ignore[assignment]
        columns = min(sizes[-1], round_up(divide_up(sizes[-1], divide_up(sizes[-1], most_columns)), 16))
        rows = abi.TILE_FLOATS // columns
        steps = [part for part in self.expression.parts() if isinstance(part, Expression)]
        numbers = {None: abi.NO_SOURCE} | {part: index for index, part in enumerate((*self.operands, *steps))}
        program = [abi.Instruction(s.operation, numbers[s.a], numbers[s.b], numbers[s.c], s.activation) for s in steps]
        builder.scratch = max(builder.scratch, (len(self.operands) + len(steps)) * abi.TILE_FLOATS)
        table = [[tensor.buffer.floats(tensor.start), *own] for tensor, own in zip(tensors, strides, strict=True)]
        return "al_elementwise", abi.Elementwise(
            rank=len(dims), operands=len(self.operands), instructions=len(steps),
            rows=min(sizes[-2], rows // 16 * 16 or rows), columns=columns, sizes=builder.table(sizes),
            strides=builder.table(table), program=builder.records(program),
        )  # fmt: skip


def _pixel_dims(buffer: Buffer, like: Buffer) -> list[tuple[int, int]]:
    dims = (like.pixels, PIXEL if buffer.pixels > 1 else 0), (like.channels, 1)
    return [dim for dim in dims if dim[0] > 1]


def _whole(buffer: Buffer, like: Buffer) -> Operand:
    return Operand(buffer, 0, tuple([stride for _, stride in _pixel_dims(buffer, like)]))


def _sizes(buffer: Buffer) -> tuple[int, ...]:
    return tuple([size for size, _ in _pixel_dims(buffer, buffer)])


def elementwise(
    out: Buffer,
    x: Buffer,
    factor: Buffer | None = None,
    term: Buffer | None = None,
    activation: abi.Struct = abi.NO_ACTIVATION,
) -> KernelCall:
    """Return the call for ``out = activation(x * factor + term)``. An operand of one pixel is repeated."""
    a, b, c = [None if buffer is None else _whole(buffer, out) for buffer in (x, factor, term)]
    return ElementwiseCall(_sizes(out), _whole(out, out), Expression(abi.MULTIPLY_ADD, a, b, c, activation))


def _inlined(call: ElementwiseCall, earlier: KernelCall) -> KernelCall | None:
    """Return one call that does the work of both, or None. Nothing else reads what the earlier one writes."""
    buffer = earlier.buffers[0]
    assert buffer is not None
    uses = [operand for operand in call.operands if operand.buffer.root()[0] is buffer]
    if isinstance(earlier, ElementwiseCall):
        if (call.sizes, uses) != (earlier.sizes, [earlier.out]):
            return None
        expression = call.expression.with_leaves(lambda leaf: earlier.expression if leaf == earlier.out else leaf)
        joined = ElementwiseCall(call.sizes, call.out, expression)
        return joined if joined.fits_the_kernel() else None
    step, tensors = call.expression, (call.out, *call.operands)
    if not (
        earlier.could_add and _is_open(step) and step.uses_only(False, True) and {step.a, step.c} == {*tensors[1:]}
    ):
        return None
    fits = all((t.buffer.pixels, t.buffer.channels) == (buffer.pixels, buffer.channels) for t in tensors)
    if len(uses) != 1 or len(tensors) != 3 or call.sizes != _sizes(buffer) or not fits:
        return None
    if any(tensor != _whole(tensor.buffer, buffer) for tensor in tensors):
        return None
    residual = step.c if step.a == uses[0] else step.a
    buffers = call.out.buffer, earlier.buffers[1], residual.buffer, *earlier.buffers[3:]
    return replace(earlier, buffers=buffers, could_add=False)


def fuse(calls: Sequence[KernelCall | Buffer], outputs: Sequence[Buffer]) -> list[KernelCall | Buffer]:
    """Return the calls, with each elementwise one joined to those whose results only it reads.

    That saves a pass over memory for each: arithmetic becomes one program, and a residual goes into its product.
    """
    uses = uses_of(calls, outputs)
    kept: dict[KernelCall | Buffer, None] = {}
    writers: dict[Buffer | None, KernelCall] = {}
    for call in calls:
        for buffer in dict.fromkeys(call.buffers[1:]) if isinstance(call, ElementwiseCall) else ():
            earlier = writers.get(buffer)
            if earlier is None or uses[buffer] != 2 or not isinstance(call, ElementwiseCall):  # type: ignore[index]
                continue
            if (joined := _inlined(call, earlier)) is not None:
                del kept[earlier]
                call = joined
        kept[call] = None
        if isinstance(call, KernelCall):
            writers[call.buffers[0]] = call
    return list(kept)
