"""Plan a convolution that reads the model's own weights, so that no packed copy has to be kept or checked."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np
import torch

from autolayout import private
from autolayout.implementations.native import abi, library, tensors
from autolayout.implementations.native.ops import sparsity
from autolayout.implementations.native.ops.convolution import CHUNK, taps_inside
from autolayout.implementations.native.ops.depthwise import convolve_depthwise
from autolayout.implementations.native.ops.weights import suits_depthwise
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import KernelCall, WorkSize
from autolayout.implementations.native.planner.values import (
    Declined,
    PlannedTensor,
    divide_up,
    in_3d,
    new_tensor,
    round_up,
)
from autolayout.implementations.patterns.fused import result_shape
from autolayout.implementations.patterns.geometry import Geometry

_SMALLEST_BLOCK = 12  # positions
_SMALLEST_PART = 8  # vectors of output channels, once every thread has a part
_PACKING_COST = 8  # transposing a weight takes as long as using it for so many positions
_NARROW_PANELS = 0.15  # the share of time that is lost for each vector by which a panel is narrower than three
# A pointwise weight is not even transposed for so few positions, if it has enough input channels for each of them.
_FEW_POSITIONS, _INPUTS_PER_POSITION = 16, 12
_LONGEST_CHUNK = 2 * CHUNK
_PANEL_SHARE = 4 / 3  # of the first-level cache. A packed panel may spill a little, since it is read in order
_SHARED_WEIGHTS, _SHARED_PIXELS = 32 << 10, 128  # more floats are read once for all images, if those are this small
# With this many floats or more, and at most so many uses of each in a call, reading costs less than hashing.
_LARGE_WEIGHTS, _POINTWISE_USES, _OTHER_USES = 16 << 10, 512, 32
_MOST_TAPS_TO_GAIN = 9  # on so small an image, most taps of a larger kernel read only padding, but all are transposed


def is_faster_live(geometry: Geometry, inputs: int, outputs: int, uses: int) -> bool:
    """Return whether reading a weight live is likely to beat reading a packed copy and hashing the weight too.

    Args:
        geometry: The convolution.
        inputs: Its input channels, over all groups.
        outputs: The same for its result.
        uses: The pixels of its result, over the whole batch.
    """
    taps = math.prod(geometry.kernel)
    is_large = taps * inputs // geometry.groups * outputs >= _LARGE_WEIGHTS
    if not is_large or taps > _MOST_TAPS_TO_GAIN or suits_depthwise(geometry, inputs, outputs):
        return False
    return uses <= (_POINTWISE_USES if taps == 1 else _OTHER_USES)


class LiveShape:
    """What a plan needs to know about a weight that is read live.

    Attributes:
        inputs: Its input channels, over all groups.
        outputs: Its output channels, over all groups.
        taps_innermost: Whether the weight is contiguous, rather than in channels_last.
        serial: All that a plan depends on. The addresses are not among that, since an update may move the weights.
    """

    def __init__(self, geometry: Geometry, weight: torch.Tensor) -> None:
        self.geometry, self.taps_innermost = geometry, weight.is_contiguous()
        self.outputs, self.inputs = weight.shape[0], weight.shape[1] * geometry.groups
        self.serial = self.outputs, self.inputs, self.taps_innermost


class LiveWeights(LiveShape):
    """A convolution's own weight, bias, BatchNorm and scale, kept alive. ``live_weights`` checks them first.

    Attributes:
        record: The addresses, which each call passes to the kernel.
    """

    def __init__(self, geometry: Geometry, weight: torch.Tensor, vectors: tuple, eps: float) -> None:
        super().__init__(geometry, weight)
        self._tensors = weight, *vectors
        addresses = [None if tensor is None else private.address(tensor) for tensor in self._tensors]
        self.record = bytes(abi.LiveWeights(*addresses, eps))


def live_weights(
    geometry: Geometry,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None = None,
    variance: torch.Tensor | None = None,
    gain: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
    eps: float = 0.0,
    scale: torch.Tensor | None = None,
) -> LiveWeights | None:
    """Return the weights as csrc/inference/live_conv.c reads them, or None if it cannot."""
    taps = math.prod(geometry.kernel)
    if geometry.transposed or taps > min(_LONGEST_CHUNK, abi.MOST_LIVE_ROWS // _SMALLEST_BLOCK):
        return None
    if taps == 1 and any(geometry.padding):
        return None
    if not tensors.is_plain(weight) or weight.shape[2:] != geometry.kernel or not weight.numel():
        return None
    outputs, vectors = weight.shape[0], (bias, mean, variance, gain, offset, scale)
    if outputs % geometry.groups:
        return None
    is_depthwise = suits_depthwise(geometry, weight.shape[1] * geometry.groups, outputs)
    if not (weight.is_contiguous() or (weight.movedim(1, -1).is_contiguous() and not is_depthwise)):
        return None
    if (mean is None) != (variance is None) or type(eps) not in (int, float):
        return None
    if not all(tensors.is_vector(vector, outputs) for vector in vectors):
        return None
    return LiveWeights(geometry, weight, vectors, eps)


@functools.lru_cache(maxsize=4096)
def _block_and_parts(positions: int, taps: int, vectors: int, threads: int) -> tuple[int, int]:
    """Return how to cut the work. Each block of positions packs the weights again, so there are as few as can be."""
    panel = library.panel_channels() // library.lanes()
    fewest = divide_up(positions, min(abi.MOST_LIVE_PIXELS, abi.MOST_LIVE_ROWS // taps))

    def cycles(blocks: int, parts: int) -> float:
        tasks, width = blocks * parts, divide_up(vectors, parts)
        share = vectors / parts if tasks >= 4 * threads else width  # many tasks even each other out
        slowness = 1 + _NARROW_PANELS * max(0.0, 3 - vectors / parts / divide_up(width, panel) * 4 / panel)
        return divide_up(tasks, threads) * share * (divide_up(positions, blocks) * slowness + _PACKING_COST)

    most_blocks = max(fewest, min(fewest + threads, positions // _SMALLEST_BLOCK))
    options = itertools.product(range(fewest, most_blocks + 1), range(1, min(vectors, threads) + 1))
    blocks, parts = min(options, key=lambda option: cycles(*option))
    # Each panel reads the whole input anyway, so more parts cost nothing, and let a thread help a slower one.
    while threads > 1 and blocks * parts < 8 * threads and vectors >= 2 * parts * _SMALLEST_PART:
        parts *= 2
    return divide_up(positions, blocks), parts


def convolve_live(
    builder: Builder,
    weights: LiveShape,
    x: PlannedTensor,
    residual: PlannedTensor | None = None,
    activation: abi.Struct = abi.NO_ACTIVATION,
) -> PlannedTensor:
    """Add ``activation(norm(convolution(x)) + residual)`` to an executable, and return its result.

    Raises:
        Declined: If torch would refuse these shapes, the result is empty, or the residual broadcasts.
    """
    geometry = weights.geometry
    shape = result_shape(geometry, weights.inputs, weights.outputs, x.shape)
    if builder.careful or shape is None or (residual is not None and residual.shape != shape):
        raise Declined("it is for finite weights, and shapes that fit")
    out = new_tensor(shape[0], shape[1], shape[2:])
    if suits_depthwise(geometry, weights.inputs, weights.outputs):
        convolve_depthwise(builder, geometry, None, out, x, residual, activation)
        return out
    size, extent, stride = in_3d(x.extent), in_3d(out.extent), in_3d(geometry.stride)
    pixels, taps, groups = math.prod(extent), math.prod(geometry.kernel), geometry.groups
    if geometry.is_pointwise:  # one long row has less bookkeeping than many short ones
        size = extent = (1, 1, pixels)
    axes = zip(in_3d(geometry.kernel), in_3d(geometry.dilation), in_3d(geometry.padding, 0), strict=True)
    by_axis = tuple(tuple(tap * gap - pad for tap in range(count)) for count, gap, pad in axes)
    first_tap, end_tap = taps_inside(by_axis, size, extent, stride)

    depth, outputs, lanes = weights.inputs // groups, weights.outputs // groups, library.lanes()
    vectors = groups * max(1, outputs // lanes)
    chunk_taps = taps if weights.taps_innermost else 1
    panel_steps = round(_PANEL_SHARE * library.cache_floats(1)) // library.panel_channels()
    steps = min(CHUNK, panel_steps) if chunk_taps == 1 else CHUNK
    # Whole vectors of input channels are transposed fastest, where that does not make the chunk too long.
    chunk_depth = min(depth, round_up(divide_up(steps, chunk_taps), lanes), _LONGEST_CHUNK // chunk_taps)
    builder.scratch = max(builder.scratch, chunk_taps * chunk_depth * abi.MOST_SPARSE_VECTORS * lanes)
    offsets = builder.table(list(itertools.product(*by_axis)))
    few_positions = min(_FEW_POSITIONS, 1 + depth // _INPUTS_PER_POSITION)
    zeros = builder.table(np.zeros(divide_up(weights.inputs, 2)))  # each is two floats

    def arguments(work: WorkSize) -> tuple[str, abi.Struct]:
        positions = work.images * pixels
        block, parts = _block_and_parts(positions, taps, vectors, work.threads)
        return "al_live_conv", abi.Conv(
            in_=size, out=extent, stride=stride, out_step=(extent[1] * extent[2], extent[2], 1), offsets=offsets,
            taps=taps, first_tap=first_tap, end_tap=end_tap, groups=groups, depth=depth, outputs=outputs, zeros=zeros,
            narrow=geometry.is_pointwise and positions <= few_positions, block=block, parts=parts,
            chunk_taps=chunk_taps, chunk_depth=chunk_depth, half_zero_time=sparsity.half_zero_time(),
            activation=activation,
        )  # fmt: skip

    buffers = out.buffer, x.buffer, None if residual is None else residual.buffer, builder.live_record()
    is_large = taps * depth * weights.outputs > _SHARED_WEIGHTS
    is_shared = is_large and pixels <= _SHARED_PIXELS
    builder.calls.append(KernelCall(buffers, arguments, is_shared, could_add=residual is None and not activation.kind))
    return out
