"""The forward pass of GroupNorm, InstanceNorm and BatchNorm in channels_last, as three kernels.

Statistics are taken over the pixels of one sample and the channels of one group. InstanceNorm has groups of one
channel, and BatchNorm is InstanceNorm with the whole batch as one sample. With ``shift``, a bias before the norm:

1. ``norm_sums``, split over many programs: for each channel, the sums of (x - pivot) and of (x - pivot)². The pivot is
   the mean of pixels from all over the sample. Being near the true mean, it keeps the next step from cancelling.
2. ``norm_statistics``: each channel's mean m and variance v, and from those the group's

       mean = average(m + shift)        variance = average(v + (m + shift - mean)²)

3. ``norm_apply``: y = activation((x - centre) * scale + offset + residual), where

       centre = mean - shift            scale = gain / sqrt(variance + eps)
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton.language as tl

from autolayout.implementations.cuda.kernels import groups, tiles
from autolayout.implementations.cuda.kernels.activations import activate, arguments_for
from autolayout.implementations.cuda.kernels.groups import (
    CENTRE,
    DRIFT,
    INVERSE,
    OFFSET,
    PIVOT,
    SCALE,
    TABLE_ROWS,
    gather,
    group_mean,
    store_sums,
)
from autolayout.implementations.cuda.kernels.launch import kernel
from autolayout.implementations.cuda.kernels.tiles import locate, read, tile_at
from autolayout.implementations.patterns.epilogue import Epilogue

Running = tuple[torch.Tensor | None, torch.Tensor | None]  # BatchNorm's running mean and variance


@dataclass(frozen=True)
class Norm:
    """What is the same in every call of one norm.

    Attributes:
        width: The number of channels in a group.
        eps: What is added to the variance.
        epilogue: Names the activation.
        dtype: That of the result.
        pools_batch: Whether statistics are taken over the whole batch.
        momentum: The share of the batch's statistics in the new running ones.
    """

    width: int
    eps: float
    epilogue: Epilogue
    dtype: torch.dtype
    pools_batch: bool = False
    momentum: float = 0.0

    def matrices(self, x: torch.Tensor) -> tuple[int, int, int]:
        """Return the numbers of samples, of pixels in a sample, and of channels."""
        samples, channels = x.shape[:2]
        if self.pools_batch:
            samples = 1
        return samples, x.numel() // (samples * channels), channels


@kernel(tiles.WARPS, tiles.FORWARD_REGISTERS)
def norm_sums(
    X: tl.tensor,
    Sums: tl.tensor,
    Table: tl.tensor,
    pixels: tl.int64,
    packs: tl.int32,
    chunk: tl.int32,
    splits: tl.int32,
    PACK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    channels = packs * PACK
    sample, split, first, count, columns = locate(pixels, channels, chunk, splits, COLUMNS)
    # Every split computes the same pivot, so that their sums can simply be added.
    spread_out = sample * pixels + tl.arange(0, ROWS)[:, None].to(tl.int64) * pixels // ROWS
    pivot = tl.sum(read(X + spread_out * channels + columns, columns < channels), 0)[None, :] * (1.0 / ROWS)
    linear = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    squared = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    while count > 0:
        offsets, mask = tile_at(first, count, columns, channels, ROWS)
        distance = tl.where(mask, read(X + offsets, mask) - pivot, 0.0)
        linear += distance
        squared += distance * distance
        first += ROWS
        count -= ROWS
    store_sums(Sums, sample * splits + split, columns, channels, linear, squared)
    tl.store(Table + (sample * TABLE_ROWS + PIVOT) * channels + columns, pivot, (columns < channels) & (split == 0))


@kernel(groups.WARPS, unaligned=["Shift", "Gain", "Offset", "RunningMean", "RunningVar"])
def norm_statistics(
    Sums: tl.tensor,
    Table: tl.tensor,
    Shift: tl.tensor,
    Gain: tl.tensor,
    Offset: tl.tensor,
    RunningMean: tl.tensor,
    RunningVar: tl.tensor,
    shift_stride: tl.int32,
    eps: tl.float32,
    momentum: tl.float32,
    pixels: tl.float32,
    splits: tl.int32,
    channels: tl.int32,
    width: tl.int32,
    blocks: tl.int32,
    SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sample, columns, mask, linear, squared = gather(Sums, splits, channels, width, blocks, SPLITS, GROUPS, WIDTH)
    table = Table + sample * TABLE_ROWS * channels + columns
    excess = linear / pixels
    own_variance = squared / pixels - excess * excess
    own_variance = tl.where(own_variance < 0.0, 0.0, own_variance)
    own_mean = read(table + PIVOT * channels, mask) + excess
    shifted = own_mean
    if Shift is not None:
        shifted += read(Shift + sample * shift_stride + columns, mask)
    drift = shifted - group_mean(shifted, mask, width)
    variance = group_mean(own_variance + drift * drift, mask, width)
    inverse = tl.broadcast_to(1.0 / tl.sqrt(variance + eps), (GROUPS, WIDTH))
    scale = inverse
    if Gain is not None:
        scale *= read(Gain + columns, mask)
    offset = tl.full((GROUPS, WIDTH), 0.0, tl.float32)
    if Offset is not None:
        offset = read(Offset + columns, mask)
    tl.store(table + CENTRE * channels, own_mean - drift, mask)
    tl.store(table + SCALE * channels, scale, mask)
    tl.store(table + OFFSET * channels, offset, mask)
    tl.store(table + INVERSE * channels, inverse, mask)
    tl.store(table + DRIFT * channels, drift, mask)
    if RunningMean is not None:
        unbiased = own_variance * (pixels / (pixels - 1.0))
        kept = 1.0 - momentum
        tl.store(RunningMean + columns, read(RunningMean + columns, mask) * kept + shifted * momentum, mask)
        tl.store(RunningVar + columns, read(RunningVar + columns, mask) * kept + unbiased * momentum, mask)


@kernel(tiles.WARPS, tiles.FORWARD_REGISTERS)
def norm_apply(
    X: tl.tensor,
    Residual: tl.tensor,
    Table: tl.tensor,
    Y: tl.tensor,
    a: tl.float32,
    b: tl.float32,
    ACTIVATION: tl.constexpr,
    pixels: tl.int64,
    packs: tl.int32,
    chunk: tl.int32,
    splits: tl.int32,
    PACK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    channels = packs * PACK
    sample, _, first, count, columns = locate(pixels, channels, chunk, splits, COLUMNS)
    table = Table + sample * TABLE_ROWS * channels + columns
    centre = read(table + CENTRE * channels, columns < channels)
    scale = read(table + SCALE * channels, columns < channels)
    offset = read(table + OFFSET * channels, columns < channels)
    while count > 0:
        offsets, mask = tile_at(first, count, columns, channels, ROWS)
        y = (read(X + offsets, mask) - centre) * scale + offset
        if Residual is not None:
            y += read(Residual + offsets, mask)
        tl.store(Y + offsets, activate(y, a, b, ACTIVATION), mask)
        first += ROWS
        count -= ROWS


def forward(
    norm: Norm,
    running: Running,
    x: torch.Tensor,
    shift: torch.Tensor | None,
    gain: torch.Tensor | None,
    offset: torch.Tensor | None,
    residual: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the result and the table of statistics, and update the running statistics if there are any.

    The images are ``dense`` and not empty, and the other tensors are contiguous. ``shift`` has one row of channels, or
    one for each sample.
    """
    samples, pixels, channels = norm.matrices(x)
    reducing = tiles.sweep(samples, pixels, channels, tiles.REDUCING)
    sums = x.new_empty((samples, reducing.splits, 2, channels), dtype=torch.float32)
    table = x.new_empty((samples, TABLE_ROWS.value, channels), dtype=torch.float32)
    norm_sums.launch(reducing.programs, x, sums, table, *reducing.arguments)

    gathering = groups.gathering(channels, norm.width)
    shift_stride = 0 if shift is None or shift.shape[0] == 1 else channels
    tensors = sums, table, shift, gain, offset, *running
    numbers = shift_stride, norm.eps, norm.momentum, float(pixels), reducing.splits
    norm_statistics.launch(samples * gathering.programs, *tensors, *numbers, *gathering.arguments)

    y = torch.empty_like(x, dtype=norm.dtype)
    streaming = tiles.sweep(samples, pixels, channels, tiles.STREAMING)
    norm_apply.launch(streaming.programs, x, residual, table, y, *arguments_for(norm.epilogue), *streaming.arguments)
    return y, table
