"""One call of a kernel, as it is collected while an executable is planned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autolayout.implementations.native import abi
from autolayout.implementations.native.planner.values import Buffer

if TYPE_CHECKING:
    from autolayout.implementations.native.planner.builder import Builder

Arguments = tuple[str, abi.Struct]  # a kernel's name, and what it is given
POINTWISE, DEPTHWISE = "pointwise", "depthwise"  # convolutions of packed weights that bands.py can take


@dataclass(frozen=True)
class WorkSize:
    """How much one call of a kernel is given: so many images, and so many threads to share them."""

    images: int
    threads: int


@dataclass(eq=False)
class KernelCall:
    """One call of a kernel.

    Attributes:
        buffers: Its result, then its operands; None for one that is left out.
        arguments: Its Arguments, or a function that returns them once the executable's memory is laid out.
        shared: Whether it should get many images at once, because reading its weights for each would cost too much.
        could_add: Whether its second operand is left out, and would be added to the result as its last step.
        form: ``POINTWISE``, ``DEPTHWISE`` or empty.
    """

    buffers: tuple[Buffer | None, ...]
    arguments: Arguments | Callable[[WorkSize], Arguments] | None
    shared: bool = False
    could_add: bool = False
    form: str = ""

    def resolved(self, builder: Builder, work: WorkSize) -> Arguments:
        """Return its Arguments. The executable's memory must be laid out."""
        assert self.arguments is not None
        return self.arguments(work) if callable(self.arguments) else self.arguments


def uses_of(calls: Sequence[KernelCall | Buffer], outputs: Sequence[Buffer]) -> Counter[Buffer]:
    """Count the calls that write or read each Buffer. A ``cat`` is listed as its Buffer, and an output is a use too."""
    uses = Counter(buffer.root()[0] for buffer in outputs)
    for call in calls:
        buffers = (call, *(call.parts or ())) if isinstance(call, Buffer) else call.buffers
        uses.update({buffer.root()[0] for buffer in buffers if buffer is not None})
    return uses
