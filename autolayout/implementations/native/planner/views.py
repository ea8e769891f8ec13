"""Plan what needs no kernel inside a region: views, ``cat``, changes of layout, and sums with sizes.

A view is worked out by running torch's own operator on tensors without data. A change of layout only changes the
strides that its result would have on leaving the executable.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autolayout import private
from autolayout.capture.program import map_values, values_in
from autolayout.core.layout import FORMATS, Order, channels_last, dense_strides
from autolayout.implementations.native.planner import broadcasting, strided
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.region import RegionStep
from autolayout.implementations.native.planner.strided import Computed
from autolayout.implementations.native.planner.values import IMAGE, Declined, Input, Shaped, new_tensor
from autolayout.layers import rules
from autolayout.layers.rules import kind

Value = Input | Computed


def argument_maker(node: fx.Node) -> Callable[[Sequence[Any]], tuple[tuple, dict[str, Any]]]:
    """Return a function from the values of a node's ``all_input_nodes`` to its arguments and keywords."""
    places = {value: index for index, value in enumerate(node.all_input_nodes)}
    template = node.args, dict(node.kwargs)
    return lambda values: map_values(template, lambda item: values[places[item]] if isinstance(item, fx.Node) else item)


def axis_of(rank: int, dim: object) -> int:
    """Return a ``dim`` argument counted from zero. Raises Declined if there is no such axis."""
    if type(dim) is not int or not -rank <= dim < rank:
        raise Declined("there is no such axis")
    return dim % rank


def _meta(x: Value) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta")


def _relaid(builder: Builder, x: Value, order: Order) -> Computed:
    """Return the value of a copy with dense strides in some order."""
    if not isinstance(x, Computed):
        raise Declined("torch copies the executable's inputs")
    broadcasting.check_images(builder, x.numbers)
    result = Computed(x.numbers, order, x.scores)
    result.dtype = x.dtype
    return result


def _to_layout(builder: Builder, x: Value, order: Order) -> Value:
    if len(order) != len(x.shape):
        raise Declined("it has another rank than the sample's")
    return x if x.strides == dense_strides(x.shape, order) else _relaid(builder, x, order)


def _moves_data(x: Value, order: Order) -> bool:
    return strided.axes_of(x.shape, x.strides) != strided.axes_of(x.shape, dense_strides(x.shape, order))


def _to_channels_last(builder: Builder, x: Value) -> Value:
    order = channels_last(len(x.shape))
    if isinstance(x, Computed):
        return _to_layout(builder, x, order)
    result = strided.as_value(builder.operand(x))
    result.dtype = x.dtype
    return result


def _contiguous(builder: Builder, x: Value, memory_format: Any = torch.contiguous_format) -> Value:
    rank = len(x.shape)
    if memory_format not in (torch.contiguous_format, FORMATS.get(rank, torch.contiguous_format)):
        raise Declined("torch refuses it")
    if _meta(x).is_contiguous(memory_format=memory_format):
        return x
    return _relaid(builder, x, tuple(range(rank)) if memory_format == torch.contiguous_format else channels_last(rank))


def _can_view(tensor: torch.Tensor, shape: torch.Size) -> bool:
    try:
        tensor.view(shape)
    except RuntimeError:
        return False
    return True


def _numbers(builder: Builder, x: Computed, views: Sequence[torch.Tensor]) -> list[strided.Strided]:
    """Return the numbers of some views of ``x.contiguous()``. Few views need a copy, and fewer still a flat one."""
    for prepare in (None, broadcasting.packed, broadcasting.flattened):
        source = x.numbers if prepare is None else prepare(builder, x.numbers)
        found = [strided.viewed(source, view.shape, view.stride(), int(view.storage_offset())) for view in views]
        if None not in found:
            return found  # type: ignore[return-value]
    raise Declined("it mixes the images")


def _view(builder: Builder, x: Value, apply: Callable[[torch.Tensor], Any], is_reshape: bool) -> Any:
    """Return the result of an operator that gives views of a contiguous tensor. A reshape may copy another."""
    probe, tensor = torch.empty(x.shape, dtype=x.dtype, device="meta"), _meta(x)
    try:
        plain = apply(probe)
        copies = is_reshape and not _can_view(tensor, plain.shape)
        real = plain if copies else apply(tensor)
    except (RuntimeError, IndexError, TypeError, ValueError):
        raise Declined("torch refuses it") from None
    views = values_in(plain)
    if any(0 in v.shape or v.dtype != x.dtype or private.storage_id(v) != private.storage_id(probe) for v in views):
        raise Declined("it is empty, or not a view")
    if copies:
        x = _relaid(builder, x, tuple(range(len(x.shape))))
    results: list[Value] = []
    numbers = _numbers(builder, x, views) if isinstance(x, Computed) else []
    for index, view in enumerate(values_in(real)):
        offset = x.offset + view.storage_offset()
        if isinstance(x, Input):
            results.append(Input(x.index, view.shape, view.stride(), offset, x.dtype))
            continue
        result = Computed(numbers[index], tuple(range(view.dim())))
        result.strides, result.offset, result.dtype, result.base = view.stride(), offset, x.dtype, x.dense()
        if x.scores is not None and views[index].is_contiguous() and view.numel() == x.numel():
            result.scores = x.scores.reshaped(view.shape)
        results.append(result)
    return results[0] if isinstance(real, torch.Tensor) else type(real)(results)


def _suggests_channels_last(x: Value) -> bool:
    """Return what ``Tensor::suggest_memory_format`` does, by which ``cat`` lays out its result."""
    if len(x.shape) not in FORMATS or not x.strides[1]:
        return False
    least = 0
    for dim in reversed(channels_last(len(x.shape))):
        if x.strides[dim] < least or (dim == 0 and least == x.strides[1]):
            return False
        least = x.strides[dim] * x.shape[dim]
    return True


def _has_channels_at(builder: Builder, x: Value, axis: int) -> bool:
    """Return whether a value is a batch whose channels already lie side by side along an axis."""
    if not isinstance(x, Computed) or x.shape[0] != builder.batch or axis not in (1, len(x.shape) - 1) or not axis:
        return False
    others = [dim for index, own in enumerate(x.numbers.axes) if index not in (0, axis) for dim in own]
    is_batch = all(stride == IMAGE for _, stride in x.numbers.axes[0])
    return is_batch and strided.as_rows(x.numbers, others, x.numbers.axes[axis]) is not None


def joined(builder: Builder, parts: Sequence[strided.Strided], axis: int) -> strided.Strided:
    """Return ``torch.cat(parts, axis)``, by copying each part."""
    starts = [sum(part.shape[axis] for part in parts[:index]) for index in range(len(parts) + 1)]
    shape = list(parts[0].shape)
    shape[axis] = starts.pop()
    corners = [[start if index == axis else 0 for index in range(len(shape))] for start in starts]
    like = max(parts, key=lambda part: (not part.is_external, math.prod(part.shape)))
    return broadcasting.assemble(builder, like, shape, list(zip(corners, parts, strict=True)))


def _cat(builder: Builder, tensors: Any, dim: Any = 0) -> Computed:
    if not all(isinstance(part, Shaped) for part in tensors) or len({part.dtype for part in tensors}) > 2:
        raise Declined("it joins other tensors than the kernels take")
    rank = len(tensors[0].shape)
    axis = axis_of(rank, dim)
    if len({(len(part.shape), *part.shape[:axis], *part.shape[axis + 1 :]) for part in tensors}) > 1:
        raise Declined("torch refuses it")
    if any(_has_channels_at(builder, part, axis) for part in tensors):  # each part may then be written in its place
        parts = [builder.operand(part, last=axis != 1) for part in tensors]
        out = new_tensor(parts[0].shape[0], sum(part.buffer.channels for part in parts), parts[0].extent, axis != 1)
        out.buffer.parts = [part.buffer for part in parts]
        builder.calls.append(out.buffer)
        numbers = strided.numbers_of(out)
    else:
        numbers = joined(builder, [builder.numbers(part) for part in tensors], axis)
    result = Computed(
        numbers, channels_last(rank) if all(map(_suggests_channels_last, tensors)) else tuple(range(rank))
    )
    dtypes = [part.dtype for part in tensors]
    result.dtype = torch.promote_types(dtypes[0], next((d for d in dtypes if d != dtypes[0]), dtypes[0]))
    return result


_PLANNERS: dict[str, Callable[..., Any]] = {
    "to_channels_last": _to_channels_last,
    "to_layout": _to_layout,
    "contiguous": _contiguous,
    "cat": _cat,
    "concat": _cat,
}
_KEYWORDS = {"dim", "memory_format"}


def _is_index(item: object) -> bool:
    """Return whether an item of an index leaves the result a view."""
    if isinstance(item, slice):
        return all(bound is None or type(bound) is int for bound in (item.start, item.stop, item.step))
    return item is None or item is ... or type(item) is int


def step_for(node: fx.Node, operands: tuple[int, ...]) -> RegionStep:
    """Return the step for a node of a FusionGroup that is not a kernel."""
    arguments, target, is_method, name = argument_maker(node), node.target, node.op == "call_method", kind(node)
    reads_sizes = name in ("shape", "len") or (is_method and name in rules.SIZE_READS)
    is_result = not node.users

    def run(*values: Any) -> Any:
        args, kwargs = arguments(values)
        if is_method:
            return getattr(args[0], str(target))(*args[1:], **kwargs)
        return target(*args, **kwargs)  # type: ignore[operator]

    def plan(builder: Builder, weights: None, *values: Any) -> Any:
        if reads_sizes or not any(isinstance(value, Shaped) for value in values_in(values)):
            return run(*values)
        args, kwargs = arguments(values)
        if name == "to_layout" and is_result and not builder.converts and _moves_data(*args):
            raise Declined("a profile should show the conversion")
        if name in _PLANNERS and args and kwargs.keys() <= _KEYWORDS:
            return _PLANNERS[name](builder, *args, **kwargs)
        x = args[0] if args else None
        if name == "getitem" and isinstance(x, (tuple, list)):  # one of the parts of a split
            return run(*values)
        if name in rules.CASTS and isinstance(x, Shaped):  # fusion lets in only those that change nothing
            return x
        if not isinstance(x, (Input, Computed)) or name not in rules.VIEWS or 0 in x.shape:
            raise Declined("it is not a view that a region knows")
        if name == "getitem" and not all(map(_is_index, args[1] if isinstance(args[1], tuple) else args[1:])):
            raise Declined("it is not a slice")

        def apply(tensor: torch.Tensor) -> Any:
            others = [_meta(value) if isinstance(value, (Input, Computed)) else value for value in values[1:]]
            return run(tensor, *others)

        return _view(builder, x, apply, name in rules.RESHAPES)

    return RegionStep(operands, plan, run)
