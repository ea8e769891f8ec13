"""Run a pointwise convolution before the upsampling that feeds it, where there are fewer pixels.

Both are linear, and one mixes only channels and the other only pixels, so their order does not matter. After a ``cat``,
as in the heads of SegFormer and HRNet, each part is convolved at its own size, and the results are added.
"""

from __future__ import annotations

import functools
import itertools

import torch
from torch import fx

from autolayout.implementations.native import abi
from autolayout.implementations.native.ops.convolution import convolve
from autolayout.implementations.native.ops.weights import ConvolutionWeights
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.elementwise import elementwise
from autolayout.implementations.native.planner.values import Buffer, PlannedTensor, new_tensor
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.layers.rules import kind

_PASS_COST = 16  # writing a result once more takes as long as so many more input channels would
_GAIN = 0.85  # the new order must take less than this share of the time


def follows_a_resize(x: fx.Node) -> bool:
    """Return whether a value is the result of ``interpolate``, or a ``cat`` with such a part."""
    parts = x.all_input_nodes if kind(x) in ("cat", "concat") else [x]
    return any(kind(part) == "interpolate" for part in parts)


class SplittableWeights(ConvolutionWeights):
    """The weights of a pointwise convolution, which can also be packed for some of its input channels."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, geometry: Geometry) -> None:
        super().__init__(weight, bias, geometry)
        self._weight, self._bias = weight.clone(), bias.clone()
        self._parts: dict[tuple[int, int], ConvolutionWeights] = {}

    def part(self, start: int, end: int) -> ConvolutionWeights:
        """Return the weights for a range of input channels. The range that starts at zero has the bias."""
        if (start, end) not in self._parts:
            part = ConvolutionWeights(self._weight[:, start:end], None if start else self._bias, self.geometry)
            self._parts.setdefault((start, end), part)  # another thread's executable may already point at its own
        return self._parts[start, end]

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._weight.nbytes + sum(part.nbytes for part in list(self._parts.values()))


def _cost(part: Buffer) -> tuple[float, bool]:
    """Return what a part costs for each number of the result, and whether that is by convolving before its resize."""
    after = part.channels + _PASS_COST, False
    if part.resized is None:
        return after
    return min(after, (part.channels * part.resized[0].buffer.pixels / part.pixels + 2 * _PASS_COST, True))


def convolve_parts(
    builder: Builder,
    weights: SplittableWeights,
    x: PlannedTensor,
    residual: PlannedTensor | None,
    activation: abi.Struct,
) -> PlannedTensor:
    """Do what ``convolve`` does, before the resizing of its input if that gains."""
    parts, shape = x.buffer.parts or [x.buffer], (x.shape[0], weights.outputs, *x.extent)
    fits = x.shape[1] == weights.inputs and (residual is None or residual.shape == shape)
    costs, are_early = zip(*map(_cost, parts), strict=True)
    if not fits or len(x.extent) != weights.geometry.rank or sum(costs) > _GAIN * (weights.inputs + _PASS_COST):
        return convolve(builder, weights, x, residual, activation)

    def add_part(
        part: Buffer, own: ConvolutionWeights, is_early: bool, total: PlannedTensor | None, last: abi.Struct
    ) -> PlannedTensor:
        if not is_early:
            return convolve(builder, own, PlannedTensor(part, (shape[0], part.channels, *x.extent)), total, last)
        assert part.resized is not None
        small, resize = part.resized
        pixels = PlannedTensor(small.buffer, (*small.shape[:2], *[1] * (len(x.extent) - 1), small.buffer.pixels))
        mixed = PlannedTensor(convolve(builder, own, pixels).buffer, (shape[0], shape[1], *small.extent))
        term = PlannedTensor(resize(builder, mixed).buffer, shape)
        if total is None and not last.kind:
            return term
        out = new_tensor(shape[0], shape[1], x.extent)
        builder.calls.append(elementwise(out.buffer, term.buffer, None, None if total is None else total.buffer, last))
        return out

    edges = itertools.pairwise(itertools.accumulate([part.channels for part in parts], initial=0))
    steps = [
        functools.partial(add_part, part, weights.part(*span), is_early)
        for is_early, part, span in sorted(zip(are_early, parts, edges, strict=True), key=lambda item: not item[0])
    ]
    for step in steps[:-1]:
        residual = step(residual, abi.NO_ACTIVATION)
    return steps[-1](residual, activation)
