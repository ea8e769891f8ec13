"""The norm kernels under autograd."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.implementations.cuda.kernels.launch import dense
from autolayout.implementations.cuda.kernels.norm_backward import backward
from autolayout.implementations.cuda.kernels.norm_forward import Norm, Running, forward
from autolayout.implementations.patterns.epilogue import Epilogue

_MaybeTensor = torch.Tensor | None


def normalize(
    norm: Norm,
    x: torch.Tensor,
    shift: _MaybeTensor,
    gain: _MaybeTensor,
    offset: _MaybeTensor,
    residual: _MaybeTensor,
    running: Running = (None, None),
) -> torch.Tensor:
    """Return ``activation(norm(x + shift) * gain + offset + residual)`` in channels_last.

    Args:
        norm: The settings.
        x: An image that is not empty, in any layout.
        shift: A matrix with a column for each channel, and one row or a row for each sample.
        gain: One value for each channel.
        offset: One value for each channel.
        residual: An image of the same shape.
        running: The running mean and variance to update. They must be contiguous.
    """
    vectors = [None if vector is None else vector.contiguous() for vector in (shift, gain, offset)]
    tensors = dense(x), *vectors, None if residual is None else dense(residual)
    if not torch.is_grad_enabled():
        return forward(norm, running, *tensors)[0]  # type: ignore[arg-type]
    if residual is None or norm.epilogue.activation in ("none", "relu"):
        return _Normalize.apply(norm, running, *tensors)
    # Any other activation needs its input saved, so fusing it would spare no pass over memory.
    return norm.epilogue.apply(_Normalize.apply(dataclasses.replace(norm, epilogue=Epilogue()), running, *tensors))


class _Normalize(torch.autograd.Function):
    """Saves only the images that torch's own operators would, so the same later writes in place are legal."""

    @staticmethod
    def forward(ctx: Any, norm: Norm, running: Running, *tensors: Any) -> torch.Tensor:
        y, table = forward(norm, running, *tensors)
        x, shift, gain, offset, residual = tensors
        needs_result = residual is not None and norm.epilogue.activation == "relu"
        ctx.norm = norm
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, shift, gain, offset, y if needs_result else None, table)
        return y

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Any) -> tuple:
        x, shift, gain, offset, y, table = ctx.saved_tensors
        wanted = wanted[2:]
        if is_ordinary_backward(grad):
            # A saved-tensor hook may have returned other strides.
            y = None if y is None else dense(y)
            of_input, vectors, of_residual = backward(ctx.norm, dense(grad), dense(x), y, table.contiguous(), wanted[0])
            totals = vectors[0] if vectors.shape[0] == 1 else vectors.sum(0)
            of_shift = None
            if shift is not None:
                of_shift = totals[:1] if shift.shape[0] == 1 else vectors[:, 0]
            gradients = [of_input, of_shift, totals[1], totals[2], of_residual]
        else:
            gradients = _through_torch(ctx.norm, grad, y, [x, shift, gain, offset], wanted)
        return None, None, *[gradient if needed else None for gradient, needed in zip(gradients, wanted, strict=True)]


def _through_torch(norm: Norm, grad: torch.Tensor, y: _MaybeTensor, saved: list[Any], wanted: tuple) -> list[Any]:
    """Return the same gradients from torch's operators, which can be batched and differentiated again."""
    again = torch.is_grad_enabled()
    if y is not None:
        grad = torch.where(y <= 0, 0.0, grad)
        norm = dataclasses.replace(norm, epilogue=Epilogue())
    with torch.enable_grad():
        # Aliases end the search here. Otherwise the gain of a norm that is used twice would also be reached through x.
        aliases: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in saved]
        inputs = [alias for alias, needed in zip(aliases, wanted, strict=False) if needed]
        result = _definition(norm, *aliases)
    found = iter(torch.autograd.grad(result, inputs, grad, create_graph=again) if inputs else ())
    return [*(next(found) if needed else None for needed in wanted[:-1]), grad]


def _definition(norm: Norm, x: torch.Tensor, shift: _MaybeTensor, gain: _MaybeTensor, offset: _MaybeTensor) -> Any:
    samples, pixels, channels = norm.matrices(x)
    rows = x.movedim(1, -1).reshape(samples, pixels, channels).float()
    if shift is not None:
        rows = rows + shift.unsqueeze(1)
    grouped = rows.unflatten(2, (-1, norm.width))
    centred = grouped - grouped.mean((1, 3), keepdim=True)
    rows = (centred * (centred.square().mean((1, 3), keepdim=True) + norm.eps).rsqrt()).flatten(2)
    if gain is not None:
        rows = rows * gain
    if offset is not None:
        rows = rows + offset
    return norm.epilogue.apply(rows).to(norm.dtype).reshape(x.shape[0], *x.shape[2:], channels).movedim(-1, 1)
