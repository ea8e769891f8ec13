"""Fold the norms and scales after a convolution into its weight and bias: for one layer, or for many at once."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from autolayout import devices
from autolayout.capture.program import TensorMeta
from autolayout.core.layout import channels_last, dense_strides
from autolayout.implementations.patterns.conv import FusedConv

Folded = tuple[torch.Tensor, torch.Tensor]  # a weight and a bias
_ALIGNED_CHANNELS = 8  # with a multiple of these, a layer's slice of a joint tensor starts on a 16-byte boundary


def scale_and_shift(fused: FusedConv, output: TensorMeta, values: Iterator[Any]) -> tuple[Any, torch.Tensor]:
    """Return what multiplies each channel of the convolution, or None for 1, and what is then added to it.

    Numbers stay numbers, because copying one to a GPU waits for the device.

    Args:
        fused: The convolution and its steps.
        output: What its result looked like.
        values: The present values of ``fused.constants`` after the weight.
    """
    wide, channels = torch.promote_types(output.dtype, torch.float32), output.shape[1]
    on_host = devices.of(output.device).is_host

    def operand(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.dim() == 0 and not on_host and devices.of(value.device).is_host:
            return value.item()  # as torch takes it
        return value.detach().reshape(-1).to(wide)

    def vector(value: Any) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value.expand(channels)
        return torch.full((channels,), value, dtype=wide, device=output.device)

    scale, shift = None, operand(next(values))
    for name, constants in fused.steps:
        operands = [operand(next(values)) for _ in constants]
        if name == "batch_norm":
            mean, variance, gain, offset, eps = operands
            deviation = (variance + eps).sqrt_()
            factor = deviation.reciprocal_() if gain is None else gain / deviation
            scale = factor if scale is None else scale * factor
            centred, sign = (mean, -1) if shift is None else (shift - mean, 1)
            shift = torch.addcmul(vector(0.0) if offset is None else offset, centred, factor, value=sign)
        else:
            shift = getattr(torch, name)(vector(0.0 if shift is None else shift), operands[0])
            if name in ("mul", "div"):
                scale = getattr(torch, name)(vector(1.0 if scale is None else scale), operands[0])
    return None if scale is None else vector(scale), vector(0.0 if shift is None else shift)


def _scaled(weight: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype, nhwc: bool) -> torch.Tensor:
    """Return a weight with each filter scaled, cast and, with ``nhwc``, in channels_last. It takes one pass at most."""
    strides = dense_strides(weight.shape, channels_last(weight.dim())) if nhwc else None
    if scale is None and (strides is None or strides == weight.stride()):
        return weight.to(dtype)
    if strides is None:
        result = torch.empty_like(weight, dtype=dtype)
    else:
        result = weight.new_empty_strided(weight.shape, strides, dtype=dtype)
    if scale is None:
        return result.copy_(weight)
    return torch.mul(weight, scale.view(-1, *(1,) * (weight.dim() - 1)), out=result)


def _folded_weight(fused: FusedConv, weight: Any, scale: Any, dtype: torch.dtype, nhwc: bool) -> torch.Tensor:
    geometry, taps = fused.geometry, (1,) * fused.geometry.rank
    if weight is None:
        return scale.reshape(-1, 1, *taps).to(dtype, copy=True)
    weight = weight.detach()
    if geometry.transposed and scale is not None:
        grouped = weight.unflatten(0, (geometry.groups, -1)) * scale.reshape(geometry.groups, 1, -1, *taps)
        weight, scale = grouped.flatten(0, 1), None
    return _scaled(weight, scale, dtype, nhwc)


def _as_bias(fused: FusedConv, shift: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a shift in memory of its own, which kernels may take to be aligned."""
    return shift.to(dtype, copy=fused.bias is not None and not fused.steps).contiguous()


def fold(fused: FusedConv, output: TensorMeta, values: Iterator[Any]) -> Folded:
    """Return one weight and one bias that do the work of the convolution and all of its steps.

    Where there is nothing to fold, the weight shares memory with the convolution's own.

    Args:
        fused: The convolution and its steps.
        output: What its result looked like. That gives the channels, the dtype and the device.
        values: The present values of ``fused.constants``.
    """
    weight = next(values)
    scale, shift = scale_and_shift(fused, output, values)
    return _folded_weight(fused, weight, scale, output.dtype, nhwc=False), _as_bias(fused, shift, output.dtype)


class _Member(NamedTuple):
    fused: FusedConv
    output: TensorMeta
    readers: Sequence[Callable[[], Any]]  # one for each of ``fused.constants``


class FoldBatch:
    """Folds the layers of one graph on every call, in few launches, where no result may be cached.

    Layers with the same steps are folded as one, with all their channels side by side. So are the weights whose filters
    have the same shape. The weights come out in channels_last, as cuDNN takes them.
    """

    def __init__(self) -> None:
        self._members: list[_Member] = []

    def add(self, fused: FusedConv, output: TensorMeta, readers: Sequence[Callable[[], Any]]) -> int:
        """Add a layer, and return its position in the result of ``fold_all``."""
        self._members.append(_Member(fused, output, readers))
        return len(self._members) - 1

    def fold_all(self) -> list[Folded]:
        """Return each layer's weight and bias, from the weights as they are now."""
        values = [[read() for read in member.readers] for member in self._members]
        groups: dict[Any, list[int]] = defaultdict(list)
        for index, member in enumerate(self._members):
            groups[_group_of(member, values[index]) or index].append(index)
        folded: dict[int, Folded] = {}
        with torch.no_grad():
            for indices in groups.values():
                folded.update(self._fold_group(indices, values))
        return [folded[index] for index in range(len(values))]

    def _fold_group(self, indices: list[int], values: list[list[Any]]) -> dict[int, Folded]:
        fused, output, _ = self._members[indices[0]]
        if len(indices) == 1:
            weight, *rest = values[indices[0]]
            scale, shift = scale_and_shift(fused, output, iter(rest))
            weight = _folded_weight(fused, weight, scale, output.dtype, nhwc=True)
            return {indices[0]: (weight, _as_bias(fused, shift, output.dtype))}

        by_filter: dict[tuple, list[int]] = defaultdict(list)
        for index in indices:
            by_filter[values[index][0].shape[1:]].append(index)
        order = [index for alike in by_filter.values() for index in alike]
        channels = {index: len(values[index][0]) for index in order}
        total = sum(channels.values())

        columns = list(zip(*(values[index][1:] for index in order), strict=True))
        vectors = [vector for column in columns if isinstance(column[0], torch.Tensor) for vector in column]
        rows = iter(torch.cat(vectors).view(-1, total).unbind() if vectors else ())
        joint = [next(rows) if isinstance(column[0], torch.Tensor) else column[0] for column in columns]
        wide = dataclasses.replace(output, shape=(1, total))
        scale, shift = scale_and_shift(fused, wide, iter(joint))
        biases = shift.to(output.dtype).contiguous().split(list(channels.values()))

        weights: list[torch.Tensor] = []
        start = 0
        for alike in by_filter.values():
            sizes = [channels[index] for index in alike]
            own = None if scale is None else scale[start : start + sum(sizes)]
            weights += _scaled_together([values[index][0] for index in alike], own, output.dtype)
            start += sum(sizes)
        return dict(zip(order, zip(weights, biases, strict=True), strict=True))


def _group_of(member: _Member, values: list[Any]) -> tuple | None:
    """Return a key that is the same for layers that can be folded as one, or None for one that is folded alone."""
    fused, output, _ = member
    weight, channels = values[0], output.shape[1]
    if weight is None or fused.geometry.transposed or channels % _ALIGNED_CHANNELS:
        return None
    kinds = []
    for value in values[1:]:
        if not isinstance(value, torch.Tensor):
            kinds.append(value)
        elif value.shape == (channels,):
            kinds.append(value.dtype)
        else:
            return None
    return tuple([name for name, _ in fused.steps]), output.dtype, weight.dtype, *kinds


def _scaled_together(weights: list[torch.Tensor], scale: Any, dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Return ``_scaled`` of weights that differ only in their number of filters. ``scale`` covers them all."""
    first = weights[0]
    is_ready = scale is None and first.dtype == dtype and first.movedim(1, -1).is_contiguous()
    if len(weights) == 1 or is_ready:
        return [_scaled(weight, scale, dtype, nhwc=True) for weight in weights]
    return _scaled(torch.cat(weights), scale, dtype, nhwc=True).split([len(weight) for weight in weights])
