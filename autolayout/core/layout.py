"""Memory layouts as dimension orders, and the conversions that rewritten graphs call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autolayout.core.autograd import only_wanted

Order = tuple[int, ...]  # dimensions, outermost first
M = TypeVar("M", bound=nn.Module)
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_FEWEST_TO_TRANSPOSE = 1 << 14  # elements. torch copies fewer in the time that a call of the kernel takes.
Transposer = Callable[[torch.Tensor, torch.Tensor, int, int, int], bool]
_transposer: Transposer | None = None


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


def _is_freed(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's storage has been resized to nothing, as FSDP and offloading libraries do."""
    try:
        return (
            type(tensor) in (torch.Tensor, nn.Parameter)
            and not tensor.untyped_storage().nbytes()
            and tensor.numel() > 0
        )
    except RuntimeError:  # it wraps another tensor, and has no storage of its own
        return False


def use_transposer(transposer: Transposer) -> None:
    """Offer each conversion between contiguous and channels_last to a kernel.

    It takes the tensor, a new one of the same type, and the count, rows and columns of its images as matrices.
    It returns False to decline.
    """
    global _transposer
    _transposer = transposer


@functools.lru_cache(maxsize=4096)
def _as_matrices(shape: torch.Size, source: tuple[int, ...], target: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Return the count, rows and columns of the matrices that a large conversion transposes, if that is all it does."""
    if len(shape) < 3 or shape.numel() < _FEWEST_TO_TRANSPOSE:
        return None
    plain, last = dense_strides(shape, tuple(range(len(shape)))), dense_strides(shape, channels_last(len(shape)))
    images, channels, pixels = shape[0], shape[1], plain[1]
    return {(last, plain): (images, pixels, channels), (plain, last): (images, channels, pixels)}.get((source, target))


def _copy(tensor: torch.Tensor, strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    # copy_ would crash the process (torch 2.14), where the model's own convolution raises.
    if not torch.compiler.is_compiling() and _is_freed(tensor):
        raise RuntimeError("The tensor has a non-zero number of elements, but its data is not allocated")
    result = tensor.new_empty_strided(tensor.shape, strides, dtype=dtype)
    if not torch.compiler.is_compiling() and _transposer and type(tensor) is torch.Tensor and dtype is tensor.dtype:
        matrices = _as_matrices(tensor.shape, tensor.stride(), tuple(strides))
        if matrices is not None and _transposer(tensor, result, *matrices):
            return result
    return result.copy_(tensor)


class _Convert(torch.autograd.Function):
    """Converts a tensor, and converts its gradient back.

    Autograd would leave the gradient in the new layout, on which some of torch's kernels are wrong.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.back = order_of(tensor.shape, tensor.stride()), tensor.dtype
        return _copy(tensor, strides, dtype)

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple[torch.Tensor, None, None]:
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


def _match_fused_state(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Give each gradient and state of a fused optimizer the strides of its parameter.

    torch's fused steps pair elements by their place in memory, and on the CPU check no stride (torch 2.14). The strides
    differ if the state was made, or its checkpoint saved, before the parameter was converted.
    """

    def like(parameter: torch.Tensor, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.shape != parameter.shape:
            return value
        if _same_memory(value.shape, value.stride(), parameter.stride()):
            return value
        return _copy(value.detach(), parameter.stride(), value.dtype)

    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            if parameter.dim() in FORMATS and parameter.grad is not None:
                parameter.grad = like(parameter, parameter.grad)
                state = optimizer.state.get(parameter, {})
                state.update({name: like(parameter, value) for name, value in state.items()})


@functools.cache
def _watch_fused_optimizers() -> None:
    register_optimizer_step_pre_hook(_match_fused_state)


def apply_channels_last(model: M) -> M:
    """Put every 4-D and 5-D parameter and buffer in channels_last, in place, and return the model.

    Nothing is measured or verified. From then on, a hook keeps fused optimizers' state in their parameters' layout.

    Raises:
        TypeError: If ``model`` is not a module.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an instance of torch.nn.Module, not a {type(model).__name__}")
    _watch_fused_optimizers()
    return convert_weights(model)


def convert_weights(model: M) -> M:
    """Do what ``apply_channels_last`` does, without its hook, to a model that no optimizer will update."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.dim() not in FORMATS:
            return tensor
        return tensor.to(memory_format=FORMATS[tensor.dim()])  # type: ignore[call-overload]

    return model._apply(convert)
