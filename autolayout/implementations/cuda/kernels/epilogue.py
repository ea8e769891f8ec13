"""All that follows a convolution, in one pass over its result and in place.

y = activation((y + bias[channel] + residual) * factor)
"""

from __future__ import annotations

import torch
import triton.language as tl

from autolayout.implementations.cuda.kernels import tiles
from autolayout.implementations.cuda.kernels.activations import activate, arguments_for
from autolayout.implementations.cuda.kernels.launch import dense, kernel
from autolayout.implementations.cuda.kernels.tiles import locate, read, tile_at
from autolayout.implementations.patterns.epilogue import Epilogue


@kernel(tiles.WARPS, tiles.FORWARD_REGISTERS)
def conv_epilogue(
    Y: tl.tensor,
    Bias: tl.tensor,
    Residual: tl.tensor,
    factor: tl.float32,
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
    _, _, first, count, columns = locate(pixels, channels, chunk, splits, COLUMNS)
    bias = read(Bias + columns, columns < channels)
    while count > 0:
        offsets, mask = tile_at(first, count, columns, channels, ROWS)
        y = read(Y + offsets, mask) + bias
        if Residual is not None:
            y += read(Residual + offsets, mask)
        tl.store(Y + offsets, activate(y * factor, a, b, ACTIVATION), mask)
        first += ROWS
        count -= ROWS


def finish(
    y: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor | None, epilogue: Epilogue, factor: float = 1.0
) -> torch.Tensor:
    """Return the finished image, which is normally ``y`` itself.

    Args:
        y: The convolution's result. It is not empty, and may be overwritten.
        bias: One value for each channel, in a tensor of its own.
        residual: An image of the same shape, or None.
        epilogue: Names the activation.
        factor: Multiplies the sum.
    """
    y, channels = dense(y), y.shape[1]
    if residual is not None:
        residual = dense(residual)
    sweep = tiles.sweep(1, y.numel() // channels, channels, tiles.STREAMING)
    conv_epilogue.launch(sweep.programs, y, bias, residual, factor, *arguments_for(epilogue), *sweep.arguments)
    return y
