"""Plan a convolution for one input size: which kernel computes it, and in what pieces."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from autolayout.implementations.native import abi, library
from autolayout.implementations.native.ops import sparsity, tiles
from autolayout.implementations.native.ops.depthwise import convolve_depthwise
from autolayout.implementations.native.ops.weights import ConvolutionWeights, Phase
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import POINTWISE, KernelCall, WorkSize
from autolayout.implementations.native.planner.values import (
    Buffer,
    Declined,
    PlannedTensor,
    divide_up,
    in_3d,
    new_tensor,
    round_up,
)
from autolayout.implementations.patterns.fused import result_shape

CHUNK = 256  # steps of a sum that are done at a time, or twice that with a large cache. Longer ones round more
_LARGE_CACHE = 256 << 10  # floats, at the second level
_SMALL_WEIGHTS = 2  # times the first-level cache. So many weights come fast enough however few pixels share them
_CACHED_WEIGHTS = 0.5  # of the second-level cache. More do not stay there from one image to the next
_ENOUGH_USES = 64  # of each weight by one image, for fetching it to cost little beside the arithmetic
_FEW_USES = 48  # with fewer, it is better to leave a thread idle than to have every thread read all the weights
_EVEN = 0.93  # work is shared evenly enough if the threads are busy for this share of the time
_TILE_MEMORY = 0.5  # of the second-level cache, for a block of transformed Winograd tiles
_FEWEST_TILES = 4  # or pixels, in a block
_TRANSFORM_CYCLES = 3.0  # for one vector of one Winograd plane
_WEIGHT_CYCLES = 12  # the same for a plane of the weights, which is written to memory
_PIECE_CYCLES = 40  # to find the pixels that one piece of the kernel reads for a 1x4 tile, or that the tile writes
_MEMORY_CYCLES = 1.0  # to fetch one weight from main memory
# Leaving out the padding makes sums shorter. It pays with taps of so many steps, and at most this share in the image.
_DEPTH_TO_SKIP, _SHARE_TO_SKIP = 64, 0.85
_WINOGRAD_GAIN = 0.9  # it must take less than this share of the direct time, since it also takes more memory


def _even_block(count: int, most: int, multiple: int, threads: int) -> int:
    """Return a block size of at most ``most`` that cuts ``count`` evenly, and into equal shares for the threads."""
    blocks = divide_up(count, most)
    if blocks > 1 and count >= _FEWEST_TILES * threads:
        blocks = round_up(blocks, threads)
    return min(most, round_up(divide_up(count, blocks), multiple))


def parts_for(blocks: int, units: int, threads: int) -> int:
    """Return into how many shares to cut the output channels, so that every thread has about the same work."""
    if blocks >= 4 * threads or blocks % threads == 0:
        return 1
    return min(units, threads // math.gcd(blocks, threads))


def _evenness(outputs: int, groups: int, threads: int) -> float:
    """Return the share of the time that the threads are busy if they divide the output channels in whole panels."""
    panel, channels = library.panel_channels(), round_up(outputs, library.lanes())
    units = max(1, channels // panel)
    edges = [groups * units * part // threads for part in range(threads + 1)]
    starts = [edge // units * channels + edge % units * panel for edge in edges]
    return starts[-1] / threads / max(end - start for start, end in itertools.pairwise(starts))


@functools.lru_cache(maxsize=4096)
def _direct_pieces(positions: int, taps: int, depth: int, outputs: int, groups: int, work: WorkSize) -> tuple[int, ...]:
    """Return the block, parts, chunk_taps and chunk_depth of csrc/inference/conv.c."""
    units = groups * max(1, round_up(outputs, library.lanes()) // library.panel_channels())
    is_small = taps * depth * outputs * groups <= _SMALL_WEIGHTS * library.cache_floats(1)
    most = 48 if is_small else abi.MOST_PIXELS
    is_uneven = _evenness(outputs, groups, work.threads) < _EVEN and positions >= _FEW_USES * work.threads
    if is_uneven or units < work.threads or outputs * groups * taps < positions:  # share out pixels, not weights
        most = min(most, max(12, divide_up(positions, work.threads)))
    block = _even_block(positions, most, 12 if positions >= 8 * most * work.threads else 1, work.threads)
    parts = parts_for(divide_up(positions, block), units, work.threads)
    steps = 2 * CHUNK if library.cache_floats(2) >= _LARGE_CACHE else CHUNK
    if depth > steps:
        return block, parts, 1, round_up(divide_up(depth, divide_up(depth, steps)), 16)
    chunks = divide_up(max(taps, 1), min(abi.MOST_CHUNK_TAPS, steps // depth))
    return block, parts, divide_up(max(taps, 1), chunks), depth


def _cycles(products: float, other: float, weights: float) -> float:
    """Estimate a kernel's time from its multiplications of vectors, its other work, and the weights that it reads."""
    arithmetic, fetching = products / 2 + other, weights * _MEMORY_CYCLES
    return max(arithmetic, fetching) + 0.25 * min(arithmetic, fetching)


@functools.lru_cache(maxsize=4096)
def _winograd_pieces(
    choices: tuple[tiles.Tile, ...],
    extent: tuple[int, ...],
    kernel: tuple[int, ...],
    dilation: tuple[int, ...],
    taps: float,
    groups: int,
    inputs: int,
    outputs: int,
    work: WorkSize,
    transformed: float,
) -> tuple[tiles.Tile, int, int, int, int] | None:
    """Return the tile, block, parts and chunk of winograd.c and its scratch size, or None if it would not gain.

    Args:
        choices: The tiles that suit the kernel.
        extent: Of the result.
        kernel: As it is tiled.
        dilation: Of that kernel.
        taps: How many the direct kernel would compute for an average pixel.
        groups: Their number.
        inputs: The channels of one group.
        outputs: The same for the result.
        work: The images and threads of one call.
        transformed: What share of transforming the weights falls to that call. It is 0 if they are kept.
    """
    lanes, panel = library.lanes(), library.panel_channels()
    vectors = divide_up(outputs, lanes)
    direct = _cycles(work.images * math.prod(extent) * taps * inputs * vectors, 0, taps * inputs * outputs)
    options = []
    for tile in choices:
        count, planes, steps = work.images * tile.covering(extent, dilation), tile.planes, tile.pieces(kernel) * inputs
        transforms = count * planes * (divide_up(steps, lanes) + vectors) * _TRANSFORM_CYCLES
        transforms += transformed * planes * steps * vectors * _WEIGHT_CYCLES
        if tile.height == 1:
            transforms += count * (tile.pieces(kernel) + 1) * _PIECE_CYCLES
        options.append((_cycles(count * planes * steps * vectors, transforms, planes * steps * outputs), tile, count))
    cycles, tile, count = min(options)
    if cycles > _WINOGRAD_GAIN * direct:
        return None
    planes, steps, units = tile.planes, tile.pieces(kernel) * inputs, max(1, vectors * lanes // panel)
    most = int(_TILE_MEMORY * library.cache_floats(2)) // (planes * (steps + min(outputs, 64)))
    most = max(most, 12, min(outputs // 4, 72) if outputs > 128 else 0)  # large weights need more tiles to repay them
    threads = work.threads // math.gcd(groups, work.threads)
    if units < threads:  # the channels alone cannot keep the threads busy
        most = min(most, max(_FEWEST_TILES, divide_up(count * units, threads)))
    block = _even_block(count, min(abi.MOST_TILES, most), 6 if count >= 24 * threads else 1, threads)
    chunk = max(1, 64 // panel)
    width = min(vectors * lanes, (chunk + 1) * panel - lanes)
    scratch = planes * (block * (steps + width) + 2 * abi.GAP) + 16
    return tile, block, parts_for(groups * divide_up(count, block), units, work.threads), chunk, scratch


def taps_inside(
    by_axis: tuple[tuple[int, ...], ...], size: tuple[int, ...], extent: tuple[int, ...], stride: tuple[int, ...]
) -> tuple[int, int]:
    """Return the range of taps outside which every one reads only padding, as on a volume of depth 1."""
    first, last = 0, 0
    for offsets, inputs, outputs, step in zip(by_axis, size, extent, stride, strict=True):
        live = [index for index, offset in enumerate(offsets) if offset < inputs and (outputs - 1) * step + offset >= 0]
        if not live:
            return 0, 0
        first, last = first * len(offsets) + live[0], last * len(offsets) + live[-1]
    return first, last + 1


def _mean_taps_inside(
    by_axis: tuple[tuple[int, ...], ...], size: tuple[int, ...], extent: tuple[int, ...], stride: tuple[int, ...]
) -> float:
    """Return how many of an average pixel's taps read the image rather than its padding."""

    def along(offsets: tuple[int, ...], inputs: int, outputs: int, step: int) -> float:
        ranges = [range(max(0, divide_up(-at, step)), min(outputs, divide_up(inputs - at, step))) for at in offsets]
        return sum(map(len, ranges)) / outputs

    return math.prod(map(along, by_axis, size, extent, stride))


def _add_phase(
    builder: Builder,
    weights: ConvolutionWeights,
    phase: Phase,
    buffers: tuple[Buffer | None, ...],
    sizes: tuple[tuple[int, ...], tuple[int, ...]],
    activation: abi.Struct,
) -> None:
    """Add the call for one phase. ``sizes`` are the extents of the input and of the whole result."""
    geometry, (size, whole) = weights.geometry, sizes
    stride, extent, out_step = in_3d(geometry.stride), whole, (whole[1] * whole[2], whole[2], 1)
    origin = phase.origin[0] * out_step[0] + phase.origin[1] * out_step[1] + phase.origin[2]
    if geometry.transposed:
        extent = tuple(
            divide_up(length - start, step) for length, start, step in zip(whole, phase.origin, stride, strict=True)
        )
        out_step = (out_step[0] * stride[0], out_step[1] * stride[1], stride[2])
        stride = (1, 1, 1)
        if min(extent) < 1:
            return
    groups, taps, pixels = geometry.groups, len(phase.offsets) // 3, math.prod(extent)
    depth = weights.inputs // groups * (geometry.kernel[-1] if weights.by_rows else 1)
    outputs = weights.outputs // groups
    if geometry.is_pointwise and size == extent:  # one long row has less bookkeeping than many short ones
        size = extent = (1, 1, pixels)
        first_tap, end_tap = 0, 1
    else:
        first_tap, end_tap = taps_inside(phase.by_axis, size, extent, stride)
    live = end_tap - first_tap
    may_skip = live > 1 and depth >= _DEPTH_TO_SKIP and not weights.narrow
    inside = _mean_taps_inside(phase.by_axis, size, extent, stride) if may_skip else live
    skips_padding = inside < _SHARE_TO_SKIP * live
    choices = tiles.tiles_for(geometry, weights.inputs, weights.outputs)
    common = {"groups": groups, "outputs": outputs, "activation": activation}
    common |= {"bias": weights.bias, "zeros": weights.zeros}

    def in_tiles(work: WorkSize) -> abi.Struct | None:
        kernel, flat = tiles.kernel_of(geometry), functools.partial(tiles.flattened, geometry, size)
        dilation, computed = flat(in_3d(geometry.dilation)), inside if skips_padding else live
        share = 0 if weights.is_kept else work.images / (builder.batch or 1)
        tiling = _winograd_pieces(
            choices, flat(extent), kernel, dilation, computed, groups, depth, outputs, work, share
        )
        if tiling is None:
            return None
        tile, block, parts, chunk, scratch = tiling
        builder.scratch = max(builder.scratch, scratch)
        padding = flat(tuple([-offsets[0] for offsets in phase.by_axis]), 0)
        return abi.Winograd(
            tile_height=tile.height, tile_width=tile.width, in_=flat(size), out=flat(extent), kernel=kernel,
            padding=padding, dilation=dilation, inputs=depth, block=block, parts=parts, chunk=chunk,
            weights=weights.winograd(tile).data_ptr(), packed=phase.packed.data_ptr(), **common,
        )  # fmt: skip

    def arguments(work: WorkSize) -> tuple[str, abi.Struct]:
        if choices and (tiled := in_tiles(work)) is not None:
            return "al_winograd", tiled
        block, parts, chunk_taps, chunk_depth = _direct_pieces(work.images * pixels, live, depth, outputs, groups, work)
        return "al_conv", abi.Conv(
            in_=size, out=extent, stride=stride, out_step=out_step, out_origin=origin,
            offsets=phase.offsets.buffer_info()[0], taps=taps, first_tap=first_tap, end_tap=end_tap, depth=depth,
            weights=phase.packed.data_ptr(), narrow=weights.narrow, skips_padding=skips_padding, block=block,
            parts=parts, chunk_taps=1 if skips_padding else chunk_taps, chunk_depth=chunk_depth,
            half_zero_time=sparsity.half_zero_time(), **common,
        )  # fmt: skip

    # Threads wait for each other after a shared call, so it has to save them much reading.
    weight_count, reuse = taps * depth * weights.outputs, pixels
    if choices:
        tile = choices[0]
        weight_count = tile.planes * tile.pieces(tiles.kernel_of(geometry)) * depth * weights.outputs
        reuse = pixels // math.prod(tile)
    rereads = reuse < _ENOUGH_USES and weight_count > _CACHED_WEIGHTS * library.cache_floats(2)
    underfills = pixels < 6 and (builder.batch or 0) >= 16  # as when each row of a matrix counts as an image
    could_add = buffers[2] is None and not activation.kind
    form = POINTWISE if geometry.is_pointwise and not geometry.transposed and size == extent == (1, 1, pixels) else ""
    builder.calls.append(KernelCall(buffers, arguments, rereads or underfills, could_add, form))


def convolve(
    builder: Builder,
    weights: ConvolutionWeights,
    x: PlannedTensor,
    residual: PlannedTensor | None = None,
    activation: abi.Struct = abi.NO_ACTIVATION,
) -> PlannedTensor:
    """Add ``activation(convolution(x) + residual)`` to an executable, and return its result.

    Args:
        builder: The executable.
        weights: The convolution.
        x: Its input, with the channels on its second axis.
        residual: Something of the result's shape, or None.
        activation: What is applied last.

    Raises:
        Declined: If torch would refuse these shapes, the result is empty, or the residual broadcasts.
    """
    geometry = weights.geometry
    shape = result_shape(geometry, weights.inputs, weights.outputs, x.shape)
    if shape is None or (residual is not None and residual.shape != shape):
        raise Declined("the shapes do not fit")
    out = new_tensor(shape[0], shape[1], shape[2:])
    if weights.depthwise is not None:
        convolve_depthwise(builder, geometry, weights, out, x, residual, activation)
        return out
    if weights.by_rows:
        columns = np.arange(-geometry.padding[-1], x.shape[-1] + geometry.padding[-1])
        columns[columns >= x.shape[-1]] = -1
        positions: list[Any] = [*map(range, x.extent[:-1]), columns]
        padded = new_tensor(shape[0], weights.inputs, tuple(map(len, positions)))
        builder.gather(padded, x, positions)
        x = padded
    buffers = out.buffer, x.buffer, None if residual is None else residual.buffer
    for phase in weights.phases:
        _add_phase(builder, weights, phase, buffers, (in_3d(x.extent), in_3d(out.extent)), activation)
    return out
