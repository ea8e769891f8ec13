"""Remember how attention scores were made, so that attention that is written by hand becomes one kernel.

Each step from the first product to the softmax is planned as usual, and hands these notes on. The second product then
reads the queries and the keys themselves. If nothing else reads the steps in between, they are dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autolayout.implementations.native import abi
from autolayout.implementations.native.planner import strided
from autolayout.implementations.native.planner.strided import Strided

_MOST_ADJUSTMENTS = abi.MOST_OPERANDS - 3


@dataclass(frozen=True)
class Adjustment:
    """What an operand of the scores' shape does to them. csrc/inference/attention.c explains the kinds."""

    kind: int
    operand: Strided
    fill: float = 0.0


@dataclass(frozen=True)
class Scores:
    """``scale * queries @ keys``, then the adjustments, and with ``is_softmax`` a softmax over the last axis."""

    queries: Strided
    keys: Strided
    scale: float = 1.0
    adjustments: tuple[Adjustment, ...] = ()
    is_softmax: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.queries.shape[:-1], self.keys.shape[-1]

    def scaled(self, factor: float, operand: Strided) -> Scores | None:
        """Return them times a number, which ``operand`` holds too, or None if the kernel could not compute that."""
        if self.adjustments or self.is_softmax:
            return self.adjusted(abi.SCALE, operand)
        return replace(self, scale=self.scale * factor)

    def adjusted(self, kind: int, operand: Strided, fill: float = 0.0) -> Scores | None:
        """Return them after one more step, or None if the kernel could not compute that."""
        if self.is_softmax or len(self.adjustments) == _MOST_ADJUSTMENTS:
            return None
        if strided.broadcast_shape(self.shape, operand.shape) != self.shape:
            return None
        step = Adjustment(kind, strided.broadcast(operand, self.shape), fill)
        return replace(self, adjustments=(*self.adjustments, step))

    def reshaped(self, shape: Sequence[int]) -> Scores | None:
        """Return them in another shape, or None unless only the axes before the matrices change."""
        if tuple(shape[-2:]) != self.shape[-2:]:
            return None
        operands = []
        for x in (self.queries, self.keys, *[step.operand for step in self.adjustments]):
            leading = strided.reshaped(x.with_axes(x.axes[:-2]), shape[:-2])
            if leading is None:
                return None
            operands.append(x.with_axes((*leading.axes, *x.axes[-2:])))
        steps = [replace(step, operand=x) for step, x in zip(self.adjustments, operands[2:], strict=True)]
        return replace(self, queries=operands[0], keys=operands[1], adjustments=tuple(steps))
