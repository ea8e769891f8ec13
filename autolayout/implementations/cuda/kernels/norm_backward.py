"""The backward pass of the norms in norm_forward.py, as three kernels.

Let g be the gradient before the activation, and d = x - centre. The activation's input is computed again from x. After
a residual it cannot be, so there the activation is ReLU or none, and the saved result tells where it was zero.

1. ``norm_gradient_sums``, split over many programs: for each channel, A = sum(g) and B = sum(g * d). After a residual
   it also writes g, which is the residual's gradient.
2. ``norm_gradient_terms``: with averages over a group's channels, and P pixels,

       constant = average(scale * A) / P             slope = average(scale * B) / P / (variance + eps)
       offset's gradient = A                         gain's gradient = B / sqrt(variance + eps)
       shift's gradient = scale * A - P * (constant + slope * drift)

3. ``norm_gradient_apply``: x's gradient = scale * g - constant - slope * d
"""

from __future__ import annotations

import torch
import triton.language as tl

from autolayout.implementations.cuda.kernels import groups, tiles
from autolayout.implementations.cuda.kernels.activations import arguments_for, differentiate
from autolayout.implementations.cuda.kernels.groups import (
    CENTRE,
    DRIFT,
    INVERSE,
    OFFSET,
    SCALE,
    TABLE_ROWS,
    gather,
    group_mean,
    store_sums,
)
from autolayout.implementations.cuda.kernels.launch import kernel
from autolayout.implementations.cuda.kernels.norm_forward import Norm
from autolayout.implementations.cuda.kernels.tiles import locate, read, tile_at
from autolayout.implementations.patterns.epilogue import Epilogue

_NO_ACTIVATION = arguments_for(Epilogue())


@kernel(tiles.WARPS, tiles.BACKWARD_REGISTERS)
def norm_gradient_sums(
    Grad: tl.tensor,
    X: tl.tensor,
    Y: tl.tensor,
    Table: tl.tensor,
    Inner: tl.tensor,
    Sums: tl.tensor,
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
    sample, split, first, count, columns = locate(pixels, channels, chunk, splits, COLUMNS)
    table = Table + sample * TABLE_ROWS * channels + columns
    centre = read(table + CENTRE * channels, columns < channels)
    scale = read(table + SCALE * channels, columns < channels)
    offset = read(table + OFFSET * channels, columns < channels)
    plain = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    weighted = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    while count > 0:
        offsets, mask = tile_at(first, count, columns, channels, ROWS)
        distance = tl.where(mask, read(X + offsets, mask) - centre, 0.0)
        grad = read(Grad + offsets, mask)
        if Y is None:
            grad = differentiate(grad, distance * scale + offset, a, b, ACTIVATION)
        else:
            grad = differentiate(grad, read(Y + offsets, mask), a, b, ACTIVATION)
            tl.store(Inner + offsets, grad, mask)
        plain += grad
        weighted += grad * distance
        first += ROWS
        count -= ROWS
    store_sums(Sums, sample * splits + split, columns, channels, plain, weighted)


@kernel(groups.WARPS)
def norm_gradient_terms(
    Sums: tl.tensor,
    Table: tl.tensor,
    Terms: tl.tensor,
    Vectors: tl.tensor,
    pixels: tl.float32,
    splits: tl.int32,
    channels: tl.int32,
    width: tl.int32,
    blocks: tl.int32,
    SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sample, columns, mask, plain, weighted = gather(Sums, splits, channels, width, blocks, SPLITS, GROUPS, WIDTH)
    table = Table + sample * TABLE_ROWS * channels + columns
    scale = read(table + SCALE * channels, mask)
    inverse = read(table + INVERSE * channels, mask)
    drift = read(table + DRIFT * channels, mask)
    constant = tl.broadcast_to(group_mean(scale * plain, mask, width) / pixels, (GROUPS, WIDTH))
    slope = group_mean(scale * weighted, mask, width) / pixels * inverse * inverse
    terms = Terms + sample * 2 * channels + columns
    tl.store(terms, constant, mask)
    tl.store(terms + channels, slope, mask)
    vectors = Vectors + sample * 3 * channels + columns
    tl.store(vectors, scale * plain - pixels * (constant + slope * drift), mask)
    tl.store(vectors + channels, weighted * inverse, mask)
    tl.store(vectors + 2 * channels, plain, mask)


@kernel(tiles.WARPS, tiles.BACKWARD_REGISTERS)
def norm_gradient_apply(
    Grad: tl.tensor,
    X: tl.tensor,
    Table: tl.tensor,
    Terms: tl.tensor,
    Result: tl.tensor,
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
    terms = Terms + sample * 2 * channels + columns
    constant = read(terms, columns < channels)
    slope = read(terms + channels, columns < channels)
    while count > 0:
        offsets, mask = tile_at(first, count, columns, channels, ROWS)
        distance = read(X + offsets, mask) - centre
        grad = differentiate(read(Grad + offsets, mask), distance * scale + offset, a, b, ACTIVATION)
        tl.store(Result + offsets, scale * grad - constant - slope * distance, mask)
        first += ROWS
        count -= ROWS


def backward(
    norm: Norm, grad: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None, table: torch.Tensor, wants_input: bool
) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """Return the gradients of the input, of the per-channel vectors, and of the residual.

    Args:
        norm: The norm.
        grad: The gradient of its result. Like ``x`` and ``y``, it is ``dense``.
        x: Its input.
        y: Its result, if that is a ReLU after a residual. Otherwise None.
        table: The statistics from ``forward``.
        wants_input: If False, None is returned for the input.

    Returns:
        The second has the shape (samples, 3, channels): each sample's gradient of the shift, the gain and the offset.
    """
    samples, pixels, channels = norm.matrices(x)
    activation = arguments_for(norm.epilogue)
    reducing = tiles.sweep(samples, pixels, channels, tiles.REDUCING)
    sums = table.new_empty((samples, reducing.splits, 2, channels))
    inner = None if y is None else torch.empty_like(grad)
    norm_gradient_sums.launch(reducing.programs, grad, x, y, table, inner, sums, *activation, *reducing.arguments)
    if inner is not None:
        grad, activation = inner, _NO_ACTIVATION

    gathering = groups.gathering(channels, norm.width)
    terms, vectors = table.new_empty((samples, 2, channels)), table.new_empty((samples, 3, channels))
    numbers = float(pixels), reducing.splits
    norm_gradient_terms.launch(
        samples * gathering.programs, sums, table, terms, vectors, *numbers, *gathering.arguments
    )
    if not wants_input:
        return None, vectors, grad

    result = torch.empty_like(x)
    streaming = tiles.sweep(samples, pixels, channels, tiles.STREAMING)
    norm_gradient_apply.launch(streaming.programs, grad, x, table, terms, result, *activation, *streaming.arguments)
    return result, vectors, grad
