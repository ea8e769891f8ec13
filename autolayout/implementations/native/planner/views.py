"""Plan what needs no kernel inside a region: views, ``cat``, conversions that move nothing, and sums with sizes.

Each function takes a Builder and then the arguments of the torch function that it stands for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from autolayout.capture.operators import SIZES
from autolayout.capture.program import map_values, values_in
from autolayout.core.layout import Order, channels_last
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.region import RegionStep
from autolayout.implementations.native.planner.values import Declined, PlannedTensor, Shaped, divide_up, new_tensor
from autolayout.layers.rules import kind


def argument_maker(node: fx.Node) -> Callable[[Sequence[Any]], tuple[tuple, dict[str, Any]]]:
    """Return a function from the values of a node's ``all_input_nodes`` to its arguments and keywords."""
    places = {value: index for index, value in enumerate(node.all_input_nodes)}
    template = node.args, dict(node.kwargs)
    return lambda values: map_values(template, lambda item: values[places[item]] if isinstance(item, fx.Node) else item)


def _free(x: object) -> PlannedTensor:
    """Return a value whose strides no later operation depends on."""
    if not isinstance(x, PlannedTensor) or x.order is not None:
        raise Declined("its strides matter")
    return x


def _axis(x: Shaped, dim: object) -> int:
    if type(dim) is not int or not -len(x.shape) <= dim < len(x.shape):
        raise Declined("there is no such axis")
    return dim % len(x.shape)


def _channel_axis(x: PlannedTensor) -> int:
    return len(x.shape) - 1 if x.last else 1


def _to_channels_last(builder: Builder, x: object) -> PlannedTensor:
    value = builder.operand(x)
    return PlannedTensor(value.buffer, value.shape)


def _to_layout(builder: Builder, x: object, order: Order) -> PlannedTensor:
    if not isinstance(x, PlannedTensor) or len(order) != len(x.shape):
        raise Declined("it is not the executable's own")
    natural = range(len(order)) if x.last else channels_last(len(order))
    if [dim for dim in order if x.shape[dim] > 1] != [dim for dim in natural if x.shape[dim] > 1]:
        raise Declined("it moves data")
    return PlannedTensor(x.buffer, x.shape, x.last, order)


def _permute(builder: Builder, x: Any, *dims: Any) -> PlannedTensor:
    x = _free(x)
    order, channels = [_axis(x, dim) for dim in values_in(dims)], _channel_axis(x)
    others = [dim for dim in range(1, len(x.shape)) if dim != channels]
    if order not in ([0, channels, *others], [0, *others, channels]):
        raise Declined("it reorders the pixels")
    return PlannedTensor(x.buffer, tuple(x.shape[dim] for dim in order), last=order[1] != channels)


def _transpose(builder: Builder, x: Any, dim0: Any, dim1: Any) -> PlannedTensor:
    order, first, second = list(range(len(_free(x).shape))), _axis(x, dim0), _axis(x, dim1)
    order[first], order[second] = second, first
    return _permute(builder, x, order)


def _reshape(builder: Builder, x: Any, *sizes: Any) -> PlannedTensor:
    shape = values_in(sizes)
    if not isinstance(x, PlannedTensor) or not all(type(size) is int for size in shape):
        raise Declined("it is not the executable's own")
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape[shape.index(-1)] = x.numel() // known
    if not 2 <= len(shape) <= 5 or min(shape) < 1 or math.prod(shape) != x.numel() or shape[0] != x.shape[0]:
        raise Declined("it mixes the images")
    channels = x.buffer.channels
    last = x.last if x.buffer.pixels > 1 else shape[1] != channels
    if shape[-1 if last else 1] != channels:
        raise Declined("it mixes the channels and the pixels")
    if x.order is None:
        return PlannedTensor(x.buffer, tuple(shape), last)
    if x.order != tuple(range(len(x.shape))) or not (last or x.buffer.pixels == 1):
        raise Declined("its strides matter")
    return PlannedTensor(x.buffer, tuple(shape), last, tuple(range(len(shape))))


def _view(builder: Builder, x: Any, *sizes: Any) -> PlannedTensor:
    if not isinstance(x, PlannedTensor) or x.order is None:
        raise Declined("whether torch allows it depends on the strides")
    return _reshape(builder, x, *sizes)


def _flatten(builder: Builder, x: Any, start_dim: Any = 0, end_dim: Any = -1) -> PlannedTensor:
    start, end = _axis(x, start_dim), _axis(x, end_dim) + 1
    if start >= end:
        raise Declined("torch refuses it")
    return _reshape(builder, x, *x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])


def _channels(x: PlannedTensor, start: int, count: int) -> PlannedTensor:
    if count < 1:
        raise Declined("the slice is empty")
    shape = list(x.shape)
    shape[_channel_axis(x)] = count
    return PlannedTensor(x.buffer.slice(start, count), tuple(shape), x.last)


def _split(builder: Builder, x: Any, split_size_or_sections: Any, dim: Any = 0) -> tuple[PlannedTensor, ...]:
    channels, sizes = _free(x).buffer.channels, split_size_or_sections
    if type(sizes) is int and sizes > 0:
        sizes = [min(sizes, channels - start) for start in range(0, channels, sizes)]
    if _axis(x, dim) != _channel_axis(x) or not isinstance(sizes, (list, tuple)) or sum(sizes) != channels:
        raise Declined("it does not split the channels")
    return tuple(_channels(x, sum(sizes[:index]), size) for index, size in enumerate(sizes))


def _chunk(builder: Builder, x: Any, chunks: Any, dim: Any = 0) -> tuple[PlannedTensor, ...]:
    if type(chunks) is not int or chunks < 1:
        raise Declined("torch refuses it")
    return _split(builder, x, divide_up(_free(x).buffer.channels, chunks), dim)


def _getitem(builder: Builder, x: Any, index: Any) -> Any:
    if not isinstance(x, Shaped):  # one of the parts of a split
        return x[index]
    x, items = _free(x), list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or item is ... or isinstance(item, slice) for item in items) or items.count(...) > 1:
        raise Declined("it is not a slice")
    missing = len(x.shape) - sum(isinstance(item, slice) for item in items)
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * missing
    slices = [item for item in items if item is not None]
    bounds = [bound for item in slices for bound in (item.start, item.stop, item.step) if bound is not None]
    if (
        missing < 0
        or not all(type(bound) is int for bound in bounds)
        or any(s.step is not None and s.step < 1 for s in slices)
    ):
        raise Declined("torch refuses it")
    ranges = [range(size)[item] for size, item in zip(x.shape, slices, strict=True)]
    channels, (images, *positions) = ranges.pop(_channel_axis(x)), ranges
    if len(images) != x.shape[0] or channels.step != 1:
        raise Declined("it leaves out images, or skips channels")
    result = x if len(channels) == x.buffer.channels else _channels(x, channels.start, len(channels))
    if tuple(map(len, positions)) != x.extent:
        whole, result = result, new_tensor(len(images), len(channels), tuple(map(len, positions)), x.last)
        builder.gather(result, whole, positions)
    sizes = iter(result.shape)
    return _reshape(builder, result, [1 if item is None else next(sizes) for item in items])


def _cat(builder: Builder, tensors: Any, dim: Any = 0) -> PlannedTensor:
    if not all(isinstance(part, Shaped) for part in tensors) or any(getattr(part, "order", None) for part in tensors):
        raise Declined("its strides matter")
    axis = _axis(tensors[0], dim)
    if axis not in (1, len(tensors[0].shape) - 1) or not any(isinstance(part, PlannedTensor) for part in tensors):
        raise Declined("it does not join channels")
    parts = [builder.operand(part, last=axis != 1) for part in tensors]
    if any(part.extent != parts[0].extent for part in parts):
        raise Declined("torch refuses it")
    result = new_tensor(parts[0].shape[0], sum(part.buffer.channels for part in parts), parts[0].extent, axis != 1)
    result.buffer.parts = [part.buffer for part in parts]
    builder.calls.append(result.buffer)
    return result


_PLANNERS: dict[str, Callable[..., Any]] = {
    "to_channels_last": _to_channels_last,
    "to_layout": _to_layout,
    "permute": _permute,
    "transpose": _transpose,
    "reshape": _reshape,
    "view": _view,
    "flatten": _flatten,
    "split": _split,
    "chunk": _chunk,
    "getitem": _getitem,
    "cat": _cat,
    "concat": _cat,
}
_KEYWORDS = {"dim", "start_dim", "end_dim", "chunks"}


def step_for(node: fx.Node, operands: tuple[int, ...]) -> RegionStep:
    """Return the step for a node of a FusionGroup that is not a kernel."""
    arguments, target, is_method = argument_maker(node), node.target, node.op == "call_method"
    planner = _PLANNERS.get(kind(node)) if node.args and node.kwargs.keys() <= _KEYWORDS else None
    reads_sizes = kind(node) in SIZES or kind(node) == "len"

    def run(*values: Any) -> Any:
        args, kwargs = arguments(values)
        if is_method:
            return getattr(args[0], str(target))(*args[1:], **kwargs)
        return target(*args, **kwargs)  # type: ignore[operator]

    def plan(builder: Builder, weights: None, *values: Any) -> Any:
        has_tensors = any(isinstance(value, Shaped) for value in values_in(values))
        if not has_tensors or (reads_sizes and (is_method or kind(node) in ("shape", "len"))):
            return run(*values)
        if planner is None:
            raise Declined("it is not a view that a region knows")
        args, kwargs = arguments(values)
        return planner(builder, *args, **kwargs)

    return RegionStep(operands, plan, run)
