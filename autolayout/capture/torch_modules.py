"""Trace into torch's attention and recurrent modules in inference on the CPU, where the native kernels take over.

A trace sees only an attention module's ordinary path. With ``batch_first``, torch may take a fused one instead.
That gives the same values unless there is a mask, but it returns a contiguous tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autolayout import devices, private
from autolayout.capture.tracer import Tracer, tensor_leaves

ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_RECURRENT = (nn.LSTM, nn.GRU)


def _may_fuse(module: nn.Module) -> bool:
    return any(inner.batch_first for inner in module.modules() if isinstance(inner, nn.MultiheadAttention))


def can_trace(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Return whether a graph may hold the operations of a call of one of torch's modules."""
    tensors = tensor_leaves((args, kwargs))
    if torch.is_grad_enabled() or any(inner.training for inner in module.modules()):
        return False
    if not tensors or any(tensor.is_nested or not devices.of(tensor.device).is_host for tensor in tensors):
        return False
    if not isinstance(module, ATTENTION):
        is_padded = bool(args) and args[0] is tensors[0]  # rather than a PackedSequence
        return type(module) in _RECURRENT and is_padded and private.has_current_flat_weights(module)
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
