"""Trace into torch's attention modules in inference on the CPU, where the native kernels can take what is inside.

A trace sees only their ordinary path. With ``batch_first``, torch may take a fused one instead. That gives the same
values unless there is a mask, but it returns a contiguous tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autolayout import devices, private
from autolayout.capture.tracer import Tracer, tensor_leaves

MODULES = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def _may_fuse(module: nn.Module) -> bool:
    return any(inner.batch_first for inner in module.modules() if isinstance(inner, nn.MultiheadAttention))


def can_trace(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Return whether a graph may hold the operations of a call of one of ``MODULES``."""
    tensors = tensor_leaves((args, kwargs))
    if not isinstance(module, MODULES) or torch.is_grad_enabled() or any(inner.training for inner in module.modules()):
        return False
    if not tensors or any(tensor.is_nested or not devices.of(tensor.device).is_host for tensor in tensors):
        return False
    has_mask = len(tensors) > (3 if isinstance(module, nn.MultiheadAttention) else 1)
    shows_its_layout = tensors[0].shape[:-1].numel() > 1
    return not _may_fuse(module) or (shows_its_layout and not has_mask)


def with_fused_strides(tracer: Tracer, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return a ``forward`` whose traced result is made contiguous wherever the untraced one is."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        first = result[0] if type(result) is tuple else result
        with tracer.paused(), private.without_function_mode(tracer):
            real = tensor_leaves(forward(*args, **kwargs))[0]
            is_fused = real.is_contiguous() and real.stride() != first.stride()
        if not is_fused:
            return result
        return (first.contiguous(), *result[1:]) if type(result) is tuple else first.contiguous()

    return call if _may_fuse(module) else forward
