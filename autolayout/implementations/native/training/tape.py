"""Run a Recorder's notes of a forward and a backward pass again, on other tensors.

On small tensors, a training step spends a third of its time in Python and in autograd. A Tape leaves out all that only
decided what to run: checks, views, lookups and autograd's nodes. Neighbouring kernels run in one call, and what only
kernels use is not even a tensor: it lies in the arena, or if the backward pass needs it, in a tensor with its like.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autolayout import private
from autolayout.implementations.native.planner import memory
from autolayout.implementations.native.planner.values import round_up
from autolayout.implementations.native.recorder import ARENA, Launch, OperatorCall, Recorder, View, layout_of, mapped
from autolayout.implementations.native.training.launches import Launches

_SHARED_FLOATS = 1 << 20  # of a tensor that several saved ones share. malloc would not keep a much larger one
Bases = list  # for each of the recorder's bases, its tensor in this run, or None
Step = Launch | OperatorCall
Places = dict[int, tuple[int, int]]  # for some bases, the base that holds them and their offset in bytes


def _tensor(bases: Bases, view: View) -> torch.Tensor:
    base = bases[view.base]
    if view.layout is None:
        return base
    shape, strides, offset = view.layout
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _run_operator(call: OperatorCall, bases: Bases) -> None:
    tensor = functools.partial(_tensor, bases)
    args = [mapped(arg, View, tensor) for arg in call.args]
    made = call.function(*args, **{name: mapped(arg, View, tensor) for name, arg in call.kwargs.items()})
    for place, base, layout in call.results:
        bases[base] = made if place is None else made[place]
        if layout_of(bases[base]) != layout:  # as after torch.backends.mkldnn was switched off
            bases[base] = private.empty_strided_cpu(*layout).copy_(bases[base])


def _run_kernels(launches: Launches, used: list[int], bases: Bases) -> None:
    launches([private.address(bases[base]) for base in used])


def _joined(steps: Sequence[Step]) -> list[tuple[Callable[[Bases], None], set[int]]]:
    """Return a function for each operator and for each run of kernels, with the bases that it uses."""
    joined: list = []
    for is_kernel, run in itertools.groupby(steps, lambda step: isinstance(step, Launch)):
        group: list[Any] = list(run)
        if is_kernel:
            used = sorted(set().union(*[launch.used for launch in group]))
            numbers = {base: (number, 0) for number, base in enumerate(used)}
            launches = Launches([launch.moved(numbers) for launch in group])
            joined.append((functools.partial(_run_kernels, launches, used), set(used)))
        else:
            joined += [(functools.partial(_run_operator, call), call.used) for call in group]
    return joined


class Tape:
    """One pass.

    Args:
        steps: In order.
        results: The tensors to return, or None in the place of one.
        allocated: By base, the layouts of the tensors that must be made before their first use. Those that this tape
            makes are taken out.
        kept: Other bases that must outlast the steps.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        results: Sequence[View | None],
        allocated: dict[int, tuple],
        kept: Collection[int] = (),
    ) -> None:
        joined, self._results, self._distinct = _joined(steps), results, set(filter(None, results))
        last_use = {base: at for at, (_, used) in enumerate(joined) for base in used}
        for base in {*kept, *(view.base for view in self._distinct)}:
            last_use[base] = len(joined)
        self._steps = [
            (
                [(base, allocated.pop(base)) for base in sorted(used) if base in allocated],
                run,
                [base for base in used if last_use[base] == at],
            )
            for at, (run, used) in enumerate(joined)
        ]

    def __call__(self, bases: Bases) -> list[Any]:
        """Run the steps, with gradients and autocast off. ``bases`` holds the inputs, and gains what is kept."""
        for allocations, run, freed in self._steps:
            for base, layout in allocations:
                bases[base] = private.empty_strided_cpu(*layout)
            run(bases)
            for base in freed:
                bases[base] = None
        # Equal results are one object, or autograd would give one tensor's memory to two gradients.
        made = {view: _tensor(bases, view) for view in self._distinct}
        return [view and made[view] for view in self._results]


def _used(steps: Sequence[Step], results: Sequence[View | None] = ()) -> set[int]:
    return {view.base for view in results if view is not None}.union(*[step.used for step in steps])


def _in_arena(steps: Sequence[Step], sizes: dict[int, int]) -> list[Step]:
    """Return the steps with some bases, of these sizes, in the arena. It is kept only within a run of kernels."""
    launches = {at: step for at, step in enumerate(steps) if isinstance(step, Launch)}
    uses = {base: [at for at, launch in launches.items() if base in launch.used] for base in sizes}
    spans = {base: (at[0], at[-1]) for base, at in uses.items() if at and all(map(launches.get, range(at[0], at[-1])))}
    start = round_up(max((launch.arena for launch in launches.values()), default=0), memory.LINE)
    offsets, size = memory.place([(*spans[base], sizes[base]) for base in spans])
    places = {base: (ARENA, 4 * (start + offset)) for base, offset in zip(spans, offsets, strict=True)}
    return [step.moved(places)._replace(arena=start + size) if isinstance(step, Launch) else step for step in steps]


def _counts_first(steps: Sequence[Step]) -> list[Step]:
    """Move up the operators that share no tensor with another step, so that they do not part the kernels."""
    uses = Counter(base for step in steps for base in step.used)
    return sorted(steps, key=lambda step: isinstance(step, Launch) or any(uses[base] > 1 for base in step.used))


def tapes_of(
    notes: Recorder, forward: list[Step], output: View, backward: list[Step], gradients: list[View | None], made: int
) -> tuple[Tape, Tape, list[int], int]:
    """Return the two tapes, the bases that the second needs from the first, and the number of bases.

    Args:
        notes: What recorded the steps.
        forward: The steps of the forward pass.
        output: Its result.
        backward: The steps of the backward pass.
        gradients: Its results.
        made: How many bases there were after the forward pass.
    """
    allocated, count = dict(notes.allocated), len(notes.bases)
    seen = _used([step for step in (*forward, *backward) if isinstance(step, OperatorCall)], [output, *gradients])
    sizes = {
        base: round_up(math.prod(layout[0]), memory.LINE) for base, layout in allocated.items() if base not in seen
    }
    saved = {base for base in _used(backward, gradients) if base < made}
    places: Places = {}
    filled = _SHARED_FLOATS
    for base in sorted(saved.intersection(sizes)):
        if (size := sizes.pop(base)) > _SHARED_FLOATS // 2:
            continue
        if filled + size > _SHARED_FLOATS:
            count, filled = count + 1, 0
        places[base], filled = (count - 1, 4 * filled), filled + size
        allocated[count - 1] = (filled,), (1,), torch.float32
    kept = sorted({places.get(base, (base,))[0] for base in saved})

    def placed(steps: list[Step]) -> list[Step]:
        moved = [step.moved(places) if isinstance(step, Launch) else step for step in _counts_first(steps)]
        return _in_arena(moved, sizes)

    return Tape(placed(forward), [output], allocated, kept), Tape(placed(backward), gradients, allocated), kept, count
