"""How far two results are apart."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from autolayout.core.arguments import members

_SCALARS = (type(None), int, float, complex, str, bytes, np.generic, enum.Enum, torch.dtype, torch.device)
_CHUNK = 1 << 20  # elements compared at a time, so that comparing needs little memory
_GRADIENT_SLACK, _MOST_GRADIENT_LIMIT = 20, 0.2
_NEGLIGIBLE = 1e-2
_LARGEST_UNCONDENSED, _PROJECTIONS = 1 << 16, 4
_SEED = 20_011  # not a common one, or a model's random weights could be the directions themselves


def gradient_limit(limit: float) -> float:
    """Return the relative error that a gradient may have where a result may have ``limit``.

    It is larger, because rounding can flip a ReLU or the winner of a pool.
    """
    return min(limit * _GRADIENT_SLACK, _MOST_GRADIENT_LIMIT)


def squares(got: torch.Tensor, want: torch.Tensor) -> tuple[float, float]:
    """Return the squared norms of the difference and of ``want``. NaN and infinity have to be in the same places."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return math.inf, 1.0
    got, want = got.detach(), want.detach()
    if want.is_quantized:
        got, want = got.dequantize(), want.dequantize()
    if want.layout != torch.strided:
        got, want = got.to_dense(), want.to_dense()
    if want.numel() > _CHUNK:
        axis = next(axis for axis, size in enumerate(want.shape) if size > 1)
        pieces = min(want.shape[axis], math.ceil(want.numel() / _CHUNK))
        parts = [squares(a, b) for a, b in zip(got.chunk(pieces, axis), want.chunk(pieces, axis), strict=True)]
        return sum(part[0] for part in parts), sum(part[1] for part in parts)
    if not (want.is_floating_point() or want.is_complex()):
        return float((got != want).sum()), float(want.numel())
    wide = torch.promote_types(want.dtype, torch.float32)
    error, size = float(torch.dist(got.to(wide), want.to(wide))), float(torch.linalg.vector_norm(want.to(wide)))
    if math.isfinite(error + size):
        return error**2, size**2
    finite = want.isfinite()
    if not torch.equal(got.isfinite(), finite):
        return math.inf, 1.0
    got, want = (tensor[finite].to(torch.promote_types(wide, torch.float64)) for tensor in (got, want))
    return float((got - want).abs().square().sum()), float(want.abs().square().sum())


def relative(error: float, size: float) -> float:
    """Return the relative error, given the two squared norms."""
    if size:
        return math.sqrt(error / size)
    return math.inf if error > 1e-24 else 0.0


def errors_by_tensor(
    got: Sequence[torch.Tensor | None], want: Sequence[torch.Tensor | None], negligible: float = _NEGLIGIBLE
) -> list[float]:
    """Return the relative error of each of some gradients, so that a large one cannot hide a wrong small one.

    Args:
        got: The gradients to judge.
        want: The right ones. Where only one of a pair is None, the error is infinite.
        negligible: A tensor below this share of the largest one's norm is judged as if it had 1% of that. Some
            gradients are zero but for rounding, such as that of a bias before a norm, so their own size is no measure.
    """
    if len(got) != len(want):
        return [math.inf] * max(len(want), 1)
    sums = []
    for a, b in zip(got, want, strict=True):
        if a is None or b is None:
            sums.append((0.0 if a is b else math.inf, 0.0))
        else:
            sums.append(squares(a, b))
    largest = max((size for _, size in sums), default=0.0)
    stand_in = max(negligible, _NEGLIGIBLE) ** 2 * largest
    return [relative(error, stand_in if size < negligible**2 * largest else size) for error, size in sums]


def condensed(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Return a small copy of a tensor, which has about the same norm and the same distance to other such copies.

    Each row of a large tensor is projected onto a few fixed random directions. So every element counts, and the
    gradients of a whole model can be kept for comparison in a small part of their memory.
    """
    if tensor is None:
        return None
    tensor = tensor.detach()
    plain = tensor.layout == torch.strided and not tensor.is_nested and tensor.is_floating_point()
    if not plain or tensor.numel() <= _LARGEST_UNCONDENSED or tensor.squeeze().dim() < 2:
        return tensor.clone()
    rows = tensor.squeeze().flatten(1).to(torch.promote_types(tensor.dtype, torch.float32))
    generator = torch.Generator().manual_seed(_SEED)
    directions = torch.randn(_PROJECTIONS, rows.shape[1], generator=generator, device="cpu") / _PROJECTIONS**0.5
    # Not a matrix product, which may round to TF32 or be autocast.
    return torch.stack([(rows * direction).sum(1) for direction in directions.to(rows.device, rows.dtype)])


def _leaves(value: Any) -> list[tuple[tuple, Any]]:
    """Return the values in a nest that have no members, each with the types and labels that lead to it."""
    leaves, entered = [], {}
    stack: list[tuple[tuple, Any]] = [((), value)]
    while stack:
        path, item = stack.pop()
        inside = [] if isinstance(item, (np.ndarray, *_SCALARS)) else members(item)
        if not inside:
            leaves.append((path, item))
        elif id(item) not in entered:
            entered[id(item)] = item  # kept alive, so that its id stays its own
            stack += [((*path, type(item), label), member) for label, member in inside]
    return leaves


def _is_comparable(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "fiubc"
    return isinstance(leaf, (torch.Tensor, tuple, list, Mapping, *_SCALARS))  # a container here is empty


def _looks_the_same(got: torch.Tensor, want: torch.Tensor) -> bool:
    """Return whether two tensors agree in ``requires_grad`` and in the strides that matter."""
    if want.layout != torch.strided or got.shape != want.shape or not want.numel():
        return True
    steps = zip(want.shape, got.stride(), want.stride(), strict=True)
    return got.requires_grad == want.requires_grad and all(size == 1 or a == b for size, a, b in steps)


def _leaf_distance(got: Any, want: Any, strides: bool) -> float:
    if type(got) is not type(want):
        return math.inf
    if not _is_comparable(want):
        return 0.0
    if isinstance(want, torch.Tensor):
        if want.is_nested:
            return distance(got.unbind(), want.unbind())
        if strides and not _looks_the_same(got, want):
            return math.inf
        return relative(*squares(got, want))
    if isinstance(want, (np.ndarray, float, complex, np.inexact)):
        return relative(*squares(torch.from_numpy(np.array(got)), torch.from_numpy(np.array(want))))
    return 0.0 if got == want else math.inf


def distance(got: Any, want: Any, strides: bool = False) -> float:
    """Return the largest relative error in two nests of values, which is infinite if they differ in structure or type.

    Objects that cannot be looked into count as equal. With ``strides``,
    tensors must also agree in their strides and in ``requires_grad``.
    """
    got_leaves, want_leaves = _leaves(got), _leaves(want)
    if [path for path, _ in got_leaves] != [path for path, _ in want_leaves]:
        return math.inf
    pairs = zip(got_leaves, want_leaves, strict=True)
    return max((_leaf_distance(a, b, strides) for (_, a), (_, b) in pairs), default=0.0)
