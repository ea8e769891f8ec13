"""``model.to(memory_format=torch.channels_last)``, made safe for models that mix ranks."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def apply_channels_last(model: M) -> M:
    """Put every 4-D and 5-D parameter and buffer in channels_last, in place, and return the model.

    Nothing is measured or verified. Call it before building an optimizer, and do not load the state of one that was
    saved without it into a fused optimizer: torch's fused steps are silently wrong when those strides differ.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an instance of torch.nn.Module, not a {type(model).__name__}")

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        fits = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and tensor.dim() in FORMATS
        return tensor.to(memory_format=FORMATS[tensor.dim()]) if fits else tensor  # type: ignore[call-overload]

    return model._apply(convert)
