"""Run a sequence of layers as native executables, planned anew for each size of input.

Normally the whole sequence is one executable. Where a layer declines a size, the executable ends before it, that one
layer runs through torch, and another executable starts after it. What depends on sizes alone, such as a window's mask,
is computed once, while planning.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autolayout import private
from autolayout.capture.program import map_values, values_in
from autolayout.implementations.native import abi
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.executable import Executable
from autolayout.implementations.native.planner.strided import Computed, as_value
from autolayout.implementations.native.planner.values import Declined, Input, PlannedTensor, Shaped
from autolayout.implementations.native.tensors import CONVERTIBLE, is_plain
from autolayout.weights.cache import Section
from autolayout.weights.prepacked import PrepackedWeight

LABEL = "autolayout::native_region"  # under which torch.profiler shows an executable
_REMEMBERED = 64  # input sizes for each region; the oldest goes first
_REMEMBERED_BYTES = 8 << 20  # of executables for the other sizes. Their tables grow with the length of each axis
_NO_RECORD = bytes(abi.LiveWeights())
_NUMBERS = (int, float, bool, torch.Size, type(None))


@dataclass(frozen=True)
class RegionStep:
    """One operation of a region.

    Attributes:
        operands: The values that it takes. The region's inputs are numbered first, then the result of each step.
        plan: Takes a Builder, the step's weights and stand-ins for the operands. Returns a stand-in for the result, or
            raises Declined.
        run: Takes the real operands, and computes the result through torch.
        prepacked: Where its weights come from, if it has any.
        section: The part of the weight cache that holds them.
        dtype: What a kernel's result is rounded to if it leaves the executable. None for a view.
    """

    operands: tuple[int, ...]
    plan: Callable[..., Any]
    run: Callable[..., Any]
    prepacked: PrepackedWeight | None = None
    section: Section | None = None
    dtype: torch.dtype | None = None


class _Weights:
    """The weights of a region's steps at one moment. Executables hold only addresses, so calls keep it alive.

    Attributes:
        values: For each step that has weights, its PrepackedWeight's value.
        serials: What the plans depend on, of each.
        live_records: The address of a table with the ``record`` of each value that is live.
    """

    def __init__(self, prepacked: list[PrepackedWeight]) -> None:
        self.values = [weight.value for weight in prepacked]
        self.serials = [getattr(value, "serial", 0) for value in self.values]
        self._table = array.array("Q", b"".join([getattr(value, "record", _NO_RECORD) for value in self.values]))
        self.live_records = self._table.buffer_info()[0]


class _Opaque:
    """Stands in for a value that no native kernel takes, such as a tensor of integers."""

    def __init__(self, position: int) -> None:
        self.position = position


@dataclass(frozen=True)
class _Segment:
    """An executable for the steps up to ``end``. ``results`` stands in for the values that are needed after them."""

    end: int
    executable: Executable | None
    tensor_positions: list[int]  # of the executable's inputs, among the values before it
    results: list[Any]
    is_direct: bool  # the results are just the executable's outputs

    @property
    def nbytes(self) -> int:
        """The size of its executable, and of the results that were computed while planning."""
        return sum(getattr(held, "nbytes", 0) for held in (self.executable, *values_in(self.results)))

    def run(self, values: Sequence[Any], weights: _Weights) -> list[Any] | None:
        """Return the values after it, or None if the executable met a number that is not finite."""
        tensors = [values[position] for position in self.tensor_positions]
        outputs = [] if self.executable is None else self.executable(tensors, weights.live_records)
        if outputs is None or self.is_direct:
            return outputs
        made = iter(outputs)

        def real(value: Any) -> Any:
            if isinstance(value, Computed):
                return next(made)
            if isinstance(value, Input):
                tensor = tensors[value.index]
                if (value.shape, value.strides, value.offset) == (tensor.shape, tensor.stride(), 0):
                    return tensor
                return tensor.as_strided(value.shape, value.strides, tensor.storage_offset() + value.offset)
            return values[value.position] if isinstance(value, _Opaque) else value

        return [result if isinstance(result, torch.Size) else map_values(result, real) for result in self.results]


_Segments = dict[tuple, _Segment | None]  # by where each starts. None: that step runs through torch


def _describe(value: Any) -> Any:
    """Return all that a plan may depend on, of one value."""
    if is_plain(value, CONVERTIBLE):
        return value.shape, value.stride(), value.dtype
    return (type(value), value) if type(value) in _NUMBERS else None


class Region:
    """Computes some steps. Calls from many threads may overlap, and results never share memory with the arena.

    Args:
        inputs: How many values it is called with.
        steps: What it computes, in order.
        outputs: The numbers of the values that it returns, as ``RegionStep.operands`` counts them.
    """

    def __init__(self, inputs: int, steps: Sequence[RegionStep], outputs: Sequence[int]) -> None:
        self._inputs, self._steps, self._outputs = inputs, steps, list(outputs)
        self._prepacked = [step.prepacked for step in steps if step.prepacked is not None]
        self._section = next((step.section for step in steps if step.section is not None), None)
        self._key = object()  # in the section's memo, which would make a cycle if it held the region itself
        self._last_use = {value: index for index, step in enumerate(steps) for value in step.operands}
        self._last_use.update(dict.fromkeys(outputs, len(steps)))
        self._live = functools.cache(functools.partial(_live_values, inputs, self._last_use, self._outputs, len(steps)))
        self._plans: tuple[list[Any], dict[tuple, _Segments]] = ([], {})

    def __call__(self, *values: Any) -> Sequence[Any]:
        memo = {} if self._section is None else self._section.memo
        weights = memo.get(self._key)
        if weights is None:
            weights = memo[self._key] = _Weights(self._prepacked)
        position, careful, profiled = 0, False, private.is_profiling()
        plans = self._plans_for(weights.serials, (profiled, torch.get_num_threads(), *map(_describe, values)))
        current: Sequence[Any] = values
        while position < len(self._steps):
            # Later segments are checked too, since torch may have given what they read other strides.
            key = (position, careful, *map(_describe, current if position else ()))
            try:
                segment = plans[key]
            except KeyError:
                # torch.profiler cannot see into an executable, so while it records, torch does the conversions.
                segment = plans[key] = self._plan(position, current, weights, Builder(careful, converts=not profiled))
            if segment is None:
                position, current = position + 1, self._run_through_torch(position, current)
                continue
            if profiled:
                with torch.profiler.record_function(LABEL):
                    results = segment.run(current, weights)
            else:
                results = segment.run(current, weights)
            if results is None:
                careful = True
            else:
                position, current = segment.end, results
        return current

    def _plans_for(self, serials: list[Any], call: tuple) -> _Segments:
        """Return the segments that were planned for such a call with these weights; an empty dict if none were."""
        planned_for, by_call = self._plans
        if serials != planned_for:
            by_call = {}
            self._plans = serials, by_call
        plans = by_call.get(call)
        if plans is None:
            plans = by_call[call] = {}
            _forget_oldest(by_call)
        elif len(plans) > _REMEMBERED + 2 * len(self._steps):  # the shapes inside it depend on tensors' values
            plans.clear()
        return plans

    def _run_through_torch(self, position: int, current: Sequence[Any]) -> list[Any]:
        known, step = dict(zip(self._live(position), current, strict=True)), self._steps[position]
        known[self._inputs + position] = step.run(*[known[value] for value in step.operands])
        return [known[value] for value in self._live(position + 1)]

    def _plan(self, start: int, current: Sequence[Any], weights: _Weights, builder: Builder) -> _Segment | None:
        """Plan as many steps as the kernels take, from ``start`` on. Returns None if they decline the first."""
        known: dict[int, Any] = {}
        tensor_positions: list[int] = []
        for position, (number, value) in enumerate(zip(self._live(start), current, strict=True)):
            if is_plain(value, CONVERTIBLE):
                known[number] = Input(len(tensor_positions), value.shape, value.stride(), 0, value.dtype)
                tensor_positions.append(position)
            else:
                known[number] = value if type(value) in _NUMBERS else _Opaque(position)
        positions, end = {weight: index for index, weight in enumerate(self._prepacked)}, start
        for step in self._steps[start:]:
            operands = [known[value] for value in step.operands]
            own = None
            if step.prepacked is not None:
                builder.layer = positions[step.prepacked]
                own = weights.values[builder.layer]
            if (step.prepacked is not None and not own) or any(type(operand) is _Opaque for operand in operands):
                break
            try:
                known[self._inputs + end] = _planned(step, builder, own, operands)
            except Declined:
                break
            end += 1
        if end == start:
            return None
        results = [known[value] for value in self._live(end)]
        outputs = [value for value in values_in(results) if isinstance(value, Computed)]
        executable = Executable(builder, len(tensor_positions), outputs, torch.get_num_threads()) if outputs else None
        is_direct = all(isinstance(result, Computed) for result in results)
        return _Segment(end, executable, tensor_positions, results, is_direct)


def _constant(builder: Builder, tensor: torch.Tensor) -> Computed:
    """Return a tensor that was computed while planning as a value that a kernel can read."""
    if not is_plain(tensor, CONVERTIBLE):
        raise Declined("it is not a tensor that the kernels take")
    result = Computed(builder.constant_view(tensor.float().contiguous().view(-1), tuple(tensor.shape)))
    result.dtype = tensor.dtype
    return result


def _planned(step: RegionStep, builder: Builder, weights: Any, operands: list[Any]) -> Any:
    """Plan a step, and return its result as a value that later steps can take."""
    if step.dtype is not None:  # it is a kernel
        if weights is None and not any(isinstance(value, Shaped) for value in values_in(operands)):
            return step.run(*operands)
        operands = [_constant(builder, value) if isinstance(value, torch.Tensor) else value for value in operands]
    result = step.plan(builder, weights, *operands)
    if isinstance(result, PlannedTensor):
        result = as_value(result)
    if step.dtype is not None:
        result.dtype = step.dtype
    return result


def _forget_oldest(by_call: dict[tuple, _Segments]) -> None:
    """Keep the plans for only as many of the latest calls as the limits allow."""
    nbytes = 0
    for age, (call, plans) in enumerate(reversed(list(by_call.items()))):
        if age >= _REMEMBERED or nbytes > _REMEMBERED_BYTES:
            by_call.pop(call, None)
        nbytes += sum(segment.nbytes for segment in list(plans.values()) if segment)


def _live_values(inputs: int, last_use: dict[int, int], outputs: list[int], steps: int, position: int) -> list[int]:
    """Return the numbers of the values that are passed on to the step at this position."""
    if position == 0:
        return list(range(inputs))
    if position == steps:
        return outputs
    return [value for value in range(inputs + position) if last_use.get(value, -1) >= position]
