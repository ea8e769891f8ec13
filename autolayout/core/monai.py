"""Take MONAI's MetaTensor off a call's tensors, and put it back on the results. MONAI is never imported here."""

from __future__ import annotations

import sys
from typing import Any

import torch


def meta_tensor_class() -> Any:
    """Return MONAI's MetaTensor class, or None if the program has not imported it."""
    return getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", None)


def without_metadata(value: Any, stripped: dict[int, tuple[Any, torch.Tensor]] | None = None) -> Any:
    """Return ``value`` with a plain alias in place of each MetaTensor in its tuples, lists and dicts.

    Args:
        value: Any nest. It is returned itself if it holds no MetaTensor.
        stripped: Gains each MetaTensor and its alias, by the MetaTensor's id.
    """
    kind, known = meta_tensor_class(), {} if stripped is None else stripped
    if kind is None:
        return value

    def strip(item: Any, depth: int) -> Any:
        if type(item) is kind:
            return known.setdefault(id(item), (item, item.as_tensor()))[1]
        if type(item) not in (tuple, list, dict) or depth > 8:
            return item
        old = list(item.values()) if type(item) is dict else item
        new = [strip(member, depth + 1) for member in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return item
        return dict(zip(item, new, strict=True)) if type(item) is dict else type(item)(new)

    return strip(value, 0)


def give_metadata(tensor: torch.Tensor, source: Any) -> None:
    """Turn a plain result into what MONAI makes of any result that is computed from the MetaTensor ``source``."""
    kind = type(source)
    tensor.__class__ = kind
    kind.update_meta([tensor], None, (source,), {})


def tracks_metadata() -> bool:
    """Return whether MONAI propagates metadata. After ``set_track_meta(False)`` its results are plain tensors."""
    return sys.modules["monai.data.meta_obj"].get_track_meta()
