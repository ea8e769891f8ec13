"""Memory layouts as dimension orders, and the conversions that rewritten graphs call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

Order = tuple[int, ...]  # dimensions, outermost first
M = TypeVar("M", bound=nn.Module)
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@functools.cache
def channels_last(rank: int) -> Order:
    """Return the order that puts the second dimension innermost."""
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: tuple[int, ...], order: Order) -> tuple[int, ...]:
    """Return the strides that lay a shape out in an order, without gaps."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def _same_memory(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


@functools.lru_cache(maxsize=4096)
def order_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> Order:
    """Return the order that the strides express. Dimensions of size one are read as torch's kernels read them."""
    plain, last = tuple(range(len(shape))), channels_last(len(shape))
    if strides != dense_strides(shape, plain) and strides == dense_strides(shape, last):
        return last
    if _same_memory(shape, strides, dense_strides(shape, plain)):
        return plain
    return tuple(sorted(plain, key=lambda dim: (-strides[dim], shape[dim] == 1)))


def is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Return whether the elements lie in some order with no gap and no overlap."""
    return _same_memory(shape, strides, dense_strides(shape, order_of(shape, strides)))


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements of memory lie between a tensor's first and its last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def has_channels_innermost(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether the strides are in channels_last order, with or without gaps."""
    steps = [strides[dim] for dim in channels_last(len(shape)) if shape[dim] > 1]
    return steps == sorted(steps, reverse=True)


def _copy(tensor: torch.Tensor, strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)


class _Convert(torch.autograd.Function):
    """Converts a tensor, and converts its gradient back.

    Autograd would leave the gradient in the new layout, on which some of torch's kernels are wrong.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        ctx.back = order_of(tensor.shape, tensor.stride()), tensor.dtype
        return _copy(tensor, strides, dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        order, dtype = ctx.back
        strides = dense_strides(grad.shape, order)
        if grad.stride() != strides or grad.dtype != dtype:
            grad = _copy(grad, strides, dtype)
        return grad, None, None


def to_layout(tensor: torch.Tensor, order: Order, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return the same values with exactly the dense strides of ``order``, cast in the same copy to any ``dtype``."""
    shape, now = tensor.shape, tensor.stride()
    strides = dense_strides(shape, order)
    cast = dtype is not None and dtype != tensor.dtype
    if now == strides and not cast:
        return tensor
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Convert.apply(tensor, strides, dtype or tensor.dtype)
    if not cast and _same_memory(shape, now, strides):
        return tensor.as_strided(shape, strides).detach()  # a view made under no_grad could not be written to later
    return _copy(tensor, strides, dtype or tensor.dtype)


def to_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same values with exactly the strides of channels_last."""
    return to_layout(tensor, channels_last(tensor.dim()))


def apply_channels_last(model: M) -> M:
    """Put every 4-D and 5-D parameter and buffer in channels_last, in place, and return the model.

    Nothing is measured or verified. Call it before building an optimizer, and do not load the state of one that was
    saved without it into a fused optimizer: torch's fused steps are silently wrong when those strides differ.

    Raises:
        TypeError: If ``model`` is not a module.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an instance of torch.nn.Module, not a {type(model).__name__}")

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.dim() not in FORMATS:
            return tensor
        return tensor.to(memory_format=FORMATS[tensor.dim()])  # type: ignore[call-overload]

    return model._apply(convert)
