"""Plan a depthwise convolution, or one whose groups fit in a vector, on packed weights or on the model's own."""

from __future__ import annotations

import math

import numpy as np

from autolayout.implementations.native import abi, library
from autolayout.implementations.native.ops import moves
from autolayout.implementations.native.ops.weights import ConvolutionWeights
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import DEPTHWISE, KernelCall
from autolayout.implementations.native.planner.values import PlannedTensor, divide_up, in_3d, round_up
from autolayout.implementations.patterns.geometry import Geometry

_FEWEST_IN_A_PHASE = 4  # outputs. Fewer would leave most of a tile empty


def _arguments(geometry: Geometry, members: int, out: PlannedTensor, x: PlannedTensor) -> abi.Struct:
    """Return the arguments of csrc/inference/depthwise.c, without the weights and the activation."""
    gap = geometry.dilation[-1]
    phases = gap if geometry.stride[-1] == 1 and out.shape[-1] >= _FEWEST_IN_A_PHASE * gap else 1
    width = divide_up(out.shape[-1], phases)
    tile = min(abi.DEPTHWISE_TILES, key=lambda outputs: divide_up(width, outputs) * (outputs + 1))
    padding = geometry.padding
    if geometry.transposed:  # its taps were packed in reverse
        axes = zip(geometry.kernel, geometry.dilation, padding, strict=True)
        padding = tuple((taps - 1) * gap - pad for taps, gap, pad in axes)
    return abi.Depthwise(
        in_=in_3d(x.extent), out=in_3d(out.extent), kernel=in_3d(geometry.kernel), stride=in_3d(geometry.stride),
        padding=in_3d(padding, 0), dilation=in_3d(geometry.dilation), channels=out.shape[1], members=members,
        phases=phases, tile=tile,
    )  # fmt: skip


def convolve_depthwise(
    builder: Builder,
    geometry: Geometry,
    packed: ConvolutionWeights | None,
    out: PlannedTensor,
    x: PlannedTensor,
    residual: PlannedTensor | None,
    activation: abi.Struct,
) -> None:
    """Add the call for ``out = activation(convolution(x) + residual)``. Without ``packed``, the weights are live."""
    channels, members = out.shape[1], x.shape[1] // geometry.groups
    if channels > x.shape[1]:
        x = moves.repeat_channels(builder, x, channels // x.shape[1])
    arguments = _arguments(geometry, members, out, x)
    arguments.activation = activation
    buffers = out.buffer, x.buffer, None if residual is None else residual.buffer
    could_add = residual is None and not activation.kind
    if packed is None:
        whole = round_up(channels, library.lanes())
        builder.scratch = max(builder.scratch, whole * (members * math.prod(geometry.kernel) + 1))
        arguments.zeros = builder.table(np.zeros(whole // 2))  # each is two floats
        builder.calls.append(
            KernelCall((*buffers, builder.live_record()), ("al_live_depthwise", arguments), could_add=could_add)
        )
        return
    assert packed.depthwise is not None
    arguments.weights, arguments.bias, arguments.zeros = packed.depthwise.data_ptr(), packed.bias, packed.zeros
    form = DEPTHWISE if geometry.rank == 2 else ""
    builder.calls.append(KernelCall(buffers, ("al_depthwise", arguments), could_add=could_add, form=form))
