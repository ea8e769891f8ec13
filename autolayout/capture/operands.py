"""Stand-ins for a layer's inputs, made from what the traced run showed, so that no activation has to be kept."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from autolayout.capture.program import TensorMeta, map_values
from autolayout.core.layout import channels_last, dense_strides, span_of

_POOL = 65_537  # distinct random values; a prime, so that no two rows of a tensor repeat each other


def random_tensor(meta: TensorMeta, seed: int = 0) -> torch.Tensor:
    span = span_of(meta.shape, meta.strides)
    values = torch.randn(min(span, _POOL), generator=torch.Generator().manual_seed(seed), device="cpu")
    if not meta.dtype.is_floating_point:
        values = values > 0 if meta.dtype == torch.bool else values * 0  # zero is a valid index into anything
    values = values.to(meta.device, meta.dtype)
    return (values.repeat(-(-span // _POOL)) if span > _POOL else values).as_strided(meta.shape, meta.strides).detach()


def restrided(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The same values under other strides, where those do not overlap."""
    if tensor.stride() == strides:
        return tensor
    if 0 in strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def in_channels_last(value: Any) -> Any:
    def convert(meta: Any) -> Any:
        if not isinstance(meta, TensorMeta):
            return meta
        return dataclasses.replace(meta, strides=dense_strides(meta.shape, channels_last(len(meta.shape))))

    return map_values(value, convert)
