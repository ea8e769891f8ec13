"""The helpers that a rewritten graph calls, in a form that Dynamo can trace and that takes symbolic sizes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from autolayout.capture.program import GuardFailed
from autolayout.core.layout import Order


def expect(value: object, expected: object, where: str) -> None:
    """Raise GuardFailed unless a value is as it was for the sample. The branch leaves a guard with Dynamo."""
    if isinstance(expected, bool):  # Dynamo cannot compare a symbolic bool with a constant (torch 2.14)
        value = True if value else False  # noqa: SIM210
    if value != expected:
        raise GuardFailed(where)


def channels_last(rank: int) -> Order:
    """Return the order that puts the second dimension innermost. Dynamo warns about the cached function in core."""
    return (0, *range(2, rank), 1)


def dense_strides(shape: Sequence[Any], order: Order) -> tuple:
    """Return the strides that lay a shape out in an order, without gaps."""
    strides, step = [1] * len(order), 1
    for dim in order[::-1]:
        strides[dim] = step
        step = step * (shape[dim] if shape[dim] > 1 else 1)
    return tuple(strides)


def usual_order(tensor: torch.Tensor) -> Order:
    """Return the order of channels_last for a tensor that has it, and the contiguous order for any other."""
    rank = tensor.dim()
    if rank > 2 and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous():
        return channels_last(rank)
    return tuple(range(rank))


def _copy(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    rank = len(order)
    if order == tuple(range(rank)):
        return tensor.clone(memory_format=torch.contiguous_format)
    if rank in (4, 5) and order == channels_last(rank):
        return tensor.clone(memory_format=torch.channels_last if rank == 4 else torch.channels_last_3d)
    back = [order.index(dim) for dim in range(rank)]
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(back)


class _Convert(torch.autograd.Function):
    """Converts a tensor, and converts its gradient back, because some of torch's kernels are wrong on mixed layouts."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, order: Order, back: Order) -> torch.Tensor:
        ctx.back = back
        return _copy(tensor, order).detach()  # a Function's result cannot be written to if it is a view

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _copy(grad, ctx.back), None, None


def to_layout(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    """Return the same values with the dense strides of ``order``."""
    if tensor.stride() == dense_strides(tensor.shape, order):
        return tensor
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Convert.apply(tensor, order, usual_order(tensor))
    return _copy(tensor, order)


def to_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same values with the strides of channels_last."""
    return to_layout(tensor, channels_last(tensor.dim()))


def build_record(kind: Any, items: Any, state: dict[str, Any]) -> Any:
    """Rebuild an output object without running its constructor."""
    if issubclass(kind, tuple):
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    store: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
    record = dict.__new__(kind) if issubclass(kind, dict) else object.__new__(kind)
    for key, item in items:
        store.__setitem__(record, key, item)
    for name, value in state.items():
        object.__setattr__(record, name, value)
    return record
