"""Native pooling: max, average and adaptive. The same implementation takes the reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import fx

from autolayout.implementations.native import abi, layer, library
from autolayout.implementations.native.ops import general, reductions
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import KernelCall, WorkSize
from autolayout.implementations.native.planner.strided import as_value
from autolayout.implementations.native.planner.values import Declined, PlannedTensor, divide_up, in_3d, new_tensor
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import per_axis
from autolayout.layers.site import Site

Windows = tuple[tuple[int, int, int], ...]  # along one axis: where each begins and ends, and what it divides by


def pooled_length(size: int, kernel: int, stride: int, padding: int, ceil_mode: bool) -> int:
    """Return the number of windows along one axis."""
    count = (size + 2 * padding - kernel + (stride - 1) * ceil_mode) // stride + 1
    if ceil_mode and (count - 1) * stride >= size + padding:  # the last window must start inside the image
        count -= 1
    return count


def _sliding(size: int, kernel: int, stride: int, padding: int, ceil_mode: bool, counts_padding: bool) -> Windows:
    if min(kernel, stride) < 1 or not 0 <= 2 * padding <= kernel:
        raise Declined("torch refuses it")
    count = pooled_length(size, kernel, stride, padding, ceil_mode)
    windows = []
    for start in range(-padding, count * stride - padding, stride):
        begin, end = max(start, 0), min(start + kernel, size)
        windows.append((begin, end, min(start + kernel, size + padding) - start if counts_padding else end - begin))
    return tuple(windows)


def _adaptive(size: int, count: int) -> Windows:
    edges = [(index * size // count, divide_up((index + 1) * size, count)) for index in range(count)]
    return tuple((begin, end, end - begin) for begin, end in edges)


def _pool(builder: Builder, x: PlannedTensor, axes: list[Windows], reduction: int) -> PlannedTensor:
    out = new_tensor(x.shape[0], x.buffer.channels, tuple(map(len, axes)), x.last)
    windows = [(0, 1, 1)] * (3 - len(axes)) + [window for axis in axes for window in axis]
    table = builder.table(windows)
    size, extent, channels = in_3d(x.extent), in_3d(out.extent), x.buffer.channels

    def arguments(work: WorkSize) -> tuple[str, abi.Struct]:
        rows, groups = work.images * extent[0] * extent[1], max(1, channels // (4 * library.lanes()))
        parts = min(groups, divide_up(work.threads, rows))
        return "al_pool", abi.Pool(
            in_=size, out=extent, channels=channels, reduction=reduction, parts=parts, windows=table
        )

    builder.calls.append(KernelCall((out.buffer, x.buffer), arguments))
    return out


def _numbers(x: PlannedTensor, rank: int, value: Any) -> tuple[int, ...]:
    numbers = per_axis(value, rank)
    if len(x.extent) != rank or len(numbers) != rank or not all(type(number) is int for number in numbers):
        raise Declined("its settings do not fit its rank")
    return numbers


def _slide(
    builder: Builder,
    x: PlannedTensor,
    rank: int,
    settings: tuple,
    ceil_mode: bool,
    counts_padding: bool,
    reduction: int,
) -> PlannedTensor:
    kernel, stride, padding = settings
    kernel, stride, padding = (_numbers(x, rank, value) for value in (kernel, stride or kernel, padding))
    if rank == 3 and any(size < taps for size, taps in zip(x.extent, kernel, strict=True)):
        raise Declined("torch may refuse a volume that is smaller than the kernel")
    axes = zip(x.extent, kernel, stride, padding, strict=True)
    return _pool(builder, x, [_sliding(*axis, bool(ceil_mode), bool(counts_padding)) for axis in axes], reduction)


def _max_pool(
    rank: int,
    builder: Builder,
    x: PlannedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> PlannedTensor:
    if set(_numbers(x, rank, dilation)) != {1} or return_indices:
        raise Declined("it is dilated, or returns indices")
    return _slide(builder, x, rank, (kernel_size, stride, padding), ceil_mode, False, reduction=abi.MAXIMUM)


def _avg_pool(
    rank: int,
    builder: Builder,
    x: PlannedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> PlannedTensor:
    if divisor_override is not None:
        raise Declined("it has its own divisor")
    return _slide(builder, x, rank, (kernel_size, stride, padding), ceil_mode, count_include_pad, reduction=abi.AVERAGE)


def _adaptive_pool(
    rank: int, reduction: int, builder: Builder, x: PlannedTensor, output_size: Any, return_indices: bool = False
) -> PlannedTensor:
    if isinstance(output_size, (list, tuple)) and len(output_size) != rank:
        raise Declined("torch refuses it")
    wanted = [
        size if count is None else count for size, count in zip(x.extent, per_axis(output_size, rank), strict=False)
    ]
    counts = _numbers(x, rank, wanted)
    if return_indices:
        raise Declined("it returns indices")
    if set(counts) == {1} and reduction == abi.AVERAGE and not builder.careful:  # threads then share the pixels
        return builder.operand(reductions.mean(builder, as_value(x), list(range(2, x.dim())), keepdim=True))
    return _pool(builder, x, [_adaptive(size, count) for size, count in zip(x.extent, counts, strict=True)], reduction)


_PLANNERS: dict[str, Callable[..., PlannedTensor]] = {}
for _rank in (2, 3):
    _PLANNERS[f"max_pool{_rank}d"] = functools.partial(_max_pool, _rank)
    _PLANNERS[f"avg_pool{_rank}d"] = functools.partial(_avg_pool, _rank)
    _PLANNERS[f"adaptive_avg_pool{_rank}d"] = functools.partial(_adaptive_pool, _rank, abi.AVERAGE)
    _PLANNERS[f"adaptive_max_pool{_rank}d"] = functools.partial(_adaptive_pool, _rank, abi.MAXIMUM)


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    return layer.find_operator(_PLANNERS, graph, node) or reductions.find(graph, node)


def _check(site: Site) -> str | None:
    return general.check(site) if isinstance(site.detail, general.Operator) else layer.check(site)


def _build(site: Site) -> layer.NativeLayer:
    return general.build(site) if isinstance(site.detail, general.Operator) else layer.build_operator(site)


def add_entries() -> None:
    """Register this file's implementation."""
    pattern = Pattern("pooling, a reduction, or a softmax", _find)
    layer.add("native_pool", pattern, _build, "Pools or reduces inside a native region.", check=_check)
