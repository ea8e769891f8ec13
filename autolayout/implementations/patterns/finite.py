"""The test by which a kernel that would hide or spread a NaN knows that it may run."""

from __future__ import annotations

import math

import torch


def has_finite_norm(tensor: torch.Tensor) -> bool:
    """Return whether the sum of a tensor's squares is finite, in float32 or wider. This reads a value on the host.

    Such a tensor holds no NaN or infinity. By the Cauchy-Schwarz inequality, no sum of products of two such tensors
    can overflow either, so a convolution of them cannot make a NaN of its own.
    """
    if tensor.dim() > 2 and not tensor.is_contiguous():
        tensor = tensor.movedim(1, -1)  # so that a channels_last one is not copied
    values = tensor.reshape(-1)
    if values.dtype.itemsize < 4:
        values = values.float()
    return math.isfinite(values.dot(values).item())
