"""Native layers that move numbers about: padding, resizing, pixel shuffles and channel shuffles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx

from autolayout import private
from autolayout.capture.program import info
from autolayout.implementations.aten import shuffle
from autolayout.implementations.native import abi, layer, library, tensors
from autolayout.implementations.native.ops import assembly, general
from autolayout.implementations.native.planner import broadcasting, strided
from autolayout.implementations.native.planner.builder import Builder, Offsets
from autolayout.implementations.native.planner.calls import KernelCall
from autolayout.implementations.native.planner.values import (
    IMAGE,
    PIXEL,
    Buffer,
    Declined,
    PlannedTensor,
    new_tensor,
)
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind, per_axis
from autolayout.layers.site import Site

_LONGEST_NEAREST = 1 << 21
_LINEAR = {"linear": 1, "bilinear": 2, "trilinear": 3}  # the spatial axes that each mode is for


def transpose(source: torch.Tensor, out: torch.Tensor, matrices: int, rows: int, columns: int) -> bool:
    """Transpose each matrix of one dense tensor into a new one like it, or return False to leave that to torch."""
    if not tensors.is_plain(source) or library.why_unavailable() is not None:
        return False
    # Autograd, the profiler and torch's modes would not see the copy.
    is_watched = (source.requires_grad and torch.is_grad_enabled()) or private.is_profiling() or private.interception()
    if is_watched or min(rows, columns) < library.lanes():
        return False
    sizes = {"matrices": matrices, "rows": rows, "columns": columns}
    library.call("al_transpose", abi.Transposition(source=tensors.address(source), out=out.data_ptr(), **sizes))
    return True


def _padded(size: int, before: int, after: int, mode: str) -> np.ndarray:
    """Return where each position of a padded axis comes from, or -1 for the constant."""
    positions = np.arange(-before, size + after)
    if mode == "constant" and size + min(before, 0) + min(after, 0) > 0:
        return np.where(positions < size, np.maximum(positions, -1), -1)
    if min(before, after) >= 0:
        if mode == "replicate":
            return np.minimum(np.maximum(positions, 0), size - 1)
        if mode == "reflect" and max(before, after) < size:
            return size - 1 - abs(size - 1 - abs(positions))
        if mode == "circular" and max(before, after) <= size:
            return positions % size
    raise Declined("torch refuses this padding, or it crops")


def _pad(
    builder: Builder, x: PlannedTensor, pad: Any, mode: str = "constant", value: float | None = None
) -> PlannedTensor:
    rank, amounts = len(x.extent), list(pad)
    fits = len(amounts) % 2 == 0 and len(amounts) <= 2 * rank if mode == "constant" else len(amounts) == 2 * rank
    if not fits or not all(type(amount) is int for amount in amounts) or (value and mode != "constant"):
        raise Declined("it pads other axes than the spatial ones")
    amounts += [0] * (2 * rank - len(amounts))
    befores, afters = amounts[-2::-2], amounts[::-2]  # torch lists the last axis first
    positions = [_padded(*axis, mode) for axis in zip(x.extent, befores, afters, strict=True)]
    out = new_tensor(x.shape[0], x.shape[1], tuple(map(len, positions)))
    builder.gather(out, x, positions, value or 0.0)
    return out


def _nearest(size: int, count: int, centred: bool) -> np.ndarray:
    """Return the input for each output. It rounds in float32 as torch does, where 41 * (1 / 41) is less than 1."""
    if count > _LONGEST_NEAREST:
        raise Declined("float32 cannot tell its positions apart")
    if centred:
        if count % size:
            raise Declined("torch's own kernels disagree about how this rounds")
        return np.arange(count) * size // count
    positions = np.arange(count, dtype=np.float32) * (np.float32(size) / np.float32(count))
    return np.minimum(positions.astype(np.int64), size - 1)


def _blends(size: int, count: int, align_corners: bool) -> np.ndarray:
    """Return the Blend of csrc/inference/resize.c for each output along one axis, as rows of three 64-bit words."""
    outputs = np.arange(count, dtype=np.float32)
    if align_corners:
        positions = outputs * (np.float32(size - 1) / np.float32(max(count - 1, 1)))
    else:
        positions = np.maximum((outputs + 0.5) * (np.float32(size) / np.float32(count)) - 0.5, 0)
    lows = np.minimum(positions.astype(np.int64), size - 1)
    weights = np.clip(positions - lows, 0, 1)
    return np.stack([lows, np.minimum(lows + 1, size - 1), weights.astype(np.float64).view(np.int64)], 1)


def _resized_extent(x: PlannedTensor, size: Any, scale_factor: Any, recompute: bool | None) -> tuple[int, ...]:
    given = scale_factor if size is None else size
    if (size is None) == (scale_factor is None) or (size is not None and recompute):
        raise Declined("torch refuses it")
    if isinstance(given, (list, tuple)) and len(given) != len(x.extent):
        raise Declined("torch refuses it")
    numbers = per_axis(given, len(x.extent))
    if not all(type(number) is int or (size is None and type(number) is float) for number in numbers):
        raise Declined("its size is not a number")
    if size is not None:
        return numbers
    exact = [length * factor for length, factor in zip(x.extent, numbers, strict=True)]
    if not all(map(math.isfinite, exact)) or not (recompute or all(length == int(length) for length in exact)):
        raise Declined("the scale differs from the ratio of the sizes")
    return tuple(map(int, exact))


def interpolate(
    builder: Builder,
    x: PlannedTensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> PlannedTensor:
    """Add a nearest or linear ``torch.nn.functional.interpolate`` to an executable, and return its result."""
    out = new_tensor(x.shape[0], x.shape[1], _resized_extent(x, size, scale_factor, recompute_scale_factor))
    axes = list(zip(x.extent, out.extent, strict=True))
    out.buffer.resized = x, functools.partial(interpolate, size=out.extent, mode=mode, align_corners=align_corners)
    if mode not in _LINEAR:
        if scale_factor is not None and any(count % length for length, count in axes):
            raise Declined("how torch rounds depends on the scale as it was given")
        builder.gather(out, x, [_nearest(*axis, mode == "nearest-exact") for axis in axes])
        return out
    if builder.careful or _LINEAR[mode] != len(axes):
        raise Declined("it is for finite numbers")
    _add_resize(builder, out.buffer, x.buffer, axes, bool(align_corners))
    if len(axes) == 2 and out.shape[2] >= 2 * x.shape[2] and out.shape[3] >= library.lanes():
        make = functools.partial(_resize_planes, x, out.extent, bool(align_corners))
        out.buffer.planes = out.shape, strided.numbers_of(out).axes, make
    return out


def _add_resize(builder: Builder, out: Buffer, x: Buffer, axes: list[tuple[int, int]], align_corners: bool) -> None:
    """Add a call of csrc/inference/resize.c. Each of ``axes`` is a length before and after."""
    axes = [(1, 1)] * (3 - len(axes)) + axes
    blends = builder.table(np.concatenate([_blends(*axis, align_corners) for axis in axes]))
    size, extent = zip(*axes, strict=True)
    arguments = abi.Resize(in_=size, out=extent, channels=x.channels, blends=blends)
    builder.calls.append(KernelCall((out, x), ("al_resize", arguments)))


def _resize_planes(x: PlannedTensor, extent: tuple[int, ...], align_corners: bool, builder: Builder) -> strided.Strided:
    """Add an enlargement whose result is contiguous. Only the width is resized before the tensor is converted."""
    (batch, channels, height, width), (new_height, new_width) = x.shape, extent

    def planes(rows: int) -> strided.Strided:
        axes = strided.axes_of((batch, channels, rows, new_width), (IMAGE, rows * PIXEL, PIXEL, 1))
        return strided.Strided(Buffer(channels * rows, new_width), axes)

    wide, result = new_tensor(batch, channels, (height, new_width)), planes(new_height)
    _add_resize(builder, wide.buffer, x.buffer, [(height, height), (width, new_width)], align_corners)
    rows = broadcasting.copy(builder, planes(height), strided.numbers_of(wide))
    _add_resize(
        builder, result.buffer, rows.buffer, [(channels, channels), (height, new_height), (1, 1)], align_corners
    )
    return result


def _pixel_shuffle(builder: Builder, x: PlannedTensor, upscale_factor: int) -> PlannedTensor:
    factor = upscale_factor
    if len(x.shape) != 4 or factor < 1 or x.shape[1] % factor**2:
        raise Declined("torch refuses it")
    batch, channels, height, width = x.shape
    out = new_tensor(batch, channels // factor**2, (height * factor, width * factor))

    def offsets(pixel_stride: int) -> Offsets:
        rows = [row // factor * width * pixel_stride + row % factor * factor for row in range(height * factor)]
        return [
            rows,
            [column // factor * pixel_stride + column % factor for column in range(width * factor)],
        ], factor**2

    builder.gather_by_offsets(out, x.buffer, offsets)
    return out


def _pixel_unshuffle(builder: Builder, x: PlannedTensor, downscale_factor: int) -> PlannedTensor:
    factor = downscale_factor
    if len(x.shape) != 4 or factor < 1 or x.shape[2] % factor or x.shape[3] % factor:
        raise Declined("torch refuses it")
    batch, channels, height, width = x.shape
    out = new_tensor(batch, channels * factor**2, (height // factor, width // factor))

    def offsets(pixel_stride: int) -> Offsets:
        within = [(row * width + column) * pixel_stride for row in range(factor) for column in range(factor)]
        rows, columns = range(0, height, factor), range(0, width, factor)
        by_axis = [[row * width * pixel_stride for row in rows], [column * pixel_stride for column in columns]]
        return by_axis, [channel + offset for channel in range(channels) for offset in within]

    builder.gather_by_offsets(out, x.buffer, offsets)
    return out


def _channel_shuffle(builder: Builder, x: PlannedTensor, groups: int) -> PlannedTensor:
    if groups < 1 or x.shape[1] % groups:
        raise Declined("torch refuses it")
    size = x.shape[1] // groups
    if groups == 2 and size >= library.lanes():
        # After a cat of two halves, read those where they lie. The cat itself is then never made.
        halves = x.buffer.parts or []
        if [half.channels for half in halves] != [size, size]:
            halves = [x.buffer.slice(0, size), x.buffer.slice(size, size)]
        return _interleave(builder, x, *halves)
    return _pick_channels(builder, x, [group * size + channel for channel in range(size) for group in range(groups)])


def repeat_channels(builder: Builder, x: PlannedTensor, times: int) -> PlannedTensor:
    """Add ``x.repeat_interleave(times, 1)`` to an executable, and return its result."""
    if times == 2 and x.shape[1] >= library.lanes():
        return _interleave(builder, x, x.buffer, x.buffer)
    return _pick_channels(builder, x, [channel for channel in range(x.shape[1]) for _ in range(times)])


def _interleave(builder: Builder, like: PlannedTensor, even: Buffer, odd: Buffer) -> PlannedTensor:
    """Return images with the batch and extent of ``like``, whose channels come from two buffers in turn."""
    out = new_tensor(like.shape[0], 2 * even.channels, like.extent)
    arguments = abi.Interleave(pixels=even.pixels, channels=even.channels)
    builder.calls.append(KernelCall((out.buffer, even, odd), ("al_interleave", arguments)))
    return out


def _pick_channels(builder: Builder, x: PlannedTensor, sources: list[int]) -> PlannedTensor:
    """Return ``x[:, sources]``."""
    out = new_tensor(x.shape[0], len(sources), x.extent)

    def offsets(pixel_stride: int) -> Offsets:
        steps = [math.prod(x.extent[axis + 1 :]) * pixel_stride for axis in range(len(x.extent))]
        return [np.arange(length) * step for length, step in zip(x.extent, steps, strict=True)], sources

    builder.gather_by_offsets(out, x.buffer, offsets)
    return out


def _contiguous(builder: Builder, x: PlannedTensor, memory_format: Any = None) -> PlannedTensor:
    return x  # nothing inside a channels_last region depends on strides


PLANNERS: dict[str, Callable[..., PlannedTensor]] = {
    "pad": _pad,
    "interpolate": interpolate,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "channel_shuffle": _channel_shuffle,
    "contiguous": _contiguous,
}


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    """Match padding, nearest or linear resizing, a shuffle, ``roll``, ``stack`` or ``contiguous``."""
    if kind(node) == "interpolate":
        mode = argument(node, 3, "mode", "nearest")
        if mode not in ("nearest", "nearest-exact", *_LINEAR) or argument(node, 6, "antialias", False):
            return None
    if graph.training:
        return None
    found = layer.find_operator(PLANNERS, graph, node) or shuffle.PATTERN.find(graph, node)
    if kind(node) == "pad" and (found is None or _pads_channels(node)):
        return (
            general.find(assembly.PLANNERS, graph, node)
            if argument(node, 2, "mode", "constant") == "constant"
            else None
        )
    return found or general.find(assembly.PLANNERS, graph, node)


def _pads_channels(node: fx.Node) -> bool:
    return len(argument(node, 1, "pad")) > 2 * (len(info(node).value.shape) - 2)


def _check(site: Site) -> str | None:
    if isinstance(site.detail, general.Operator):
        return general.check(site)
    return layer.check(site) or (shuffle.check(site) if len(site.nodes) > 1 else None)


def _build(site: Site) -> layer.NativeLayer:
    if isinstance(site.detail, general.Operator):
        return general.build(site)
    if len(site.nodes) == 1:
        return layer.build_operator(site)
    groups, is_shuffle = site.detail, shuffle.size_check(site)

    def plan(builder: Builder, weights: None, *inputs: Any) -> PlannedTensor:
        x = builder.operand(inputs[0])
        if not is_shuffle(inputs):
            raise Declined("at this size the views mean something else")
        return _channel_shuffle(builder, x, groups)

    return layer.NativeLayer(site, plan)


def add_entries() -> None:
    """Register this file's implementation."""
    pattern = Pattern("padding, resizing, a shuffle, roll or stack", _find)
    layer.add("native_move", pattern, _build, "Pads, resizes or rearranges inside a native region.", check=_check)
