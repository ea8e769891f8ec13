"""Make a sample of another size out of the user's own."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from fractions import Fraction

import torch
from torch import nn

from autolayout.capture.program import expect
from autolayout.copies.isolated import isolated
from autolayout.core.arguments import tensors_in
from autolayout.core.layout import order_of, to_layout
from autolayout.errors import InputError
from autolayout.rewrite.variant import Variant
from autolayout.sandbox.subject import Sample, Workload, plans_of, quietly_installed

logger = logging.getLogger(__name__)
_SMALLEST_SIDE = 5  # a shorter axis may hold channels or coordinates
_GRIDS = (32, 8, 2, 1)  # models with skip connections take multiples of their total stride only


def _side_scale(side: int, halve: bool) -> Fraction:
    """Return what to multiply a side by: about 0.7 where that leaves enough, and otherwise more than 1.

    A side of 32 has no smaller multiple of 32, so it doubles unless ``halve`` is set.
    """
    if halve and side == _GRIDS[0]:
        return Fraction(1, 2)
    grid = next(grid for grid in _GRIDS if side % grid == 0)
    smaller = round(0.7 * side / grid) * grid
    if _SMALLEST_SIDE <= smaller < side:
        return Fraction(smaller, side)
    return Fraction(side + grid, side)


def _other_batch(batch: int, tensors: list[torch.Tensor]) -> int:
    # An index past the end of a smaller batch would trip a GPU's assertion, after which the process cannot use it.
    may_index = any(not tensor.is_floating_point() and tensor.numel() > 1 for tensor in tensors)
    if may_index or batch <= 2:  # a norm cannot train on one value, so the batch never falls to 1
        return batch + 1
    return max(batch // 2, 2)


def _resize(tensor: torch.Tensor, shape: list[int]) -> None:
    """Give a tensor another shape in place, by repeating or dropping slices, so that its values stay valid ones."""
    values = tensor.data
    for axis, size in enumerate(shape):
        if size != values.shape[axis]:
            values = values.index_select(axis, torch.arange(size, device=values.device) % values.shape[axis])
    tensor.data = to_layout(values, order_of(tensor.shape, tensor.stride()))


def _resizable(sample: Sample) -> list[torch.Tensor]:
    tensors = [
        tensor
        for tensor in dict.fromkeys(tensors_in(sample))
        if tensor.layout == torch.strided and not tensor.is_nested
    ]
    # A subclass with its own dispatch keeps its values elsewhere, so giving it other data would not resize it.
    plain = [tensor for tensor in tensors if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__]
    return [tensor for tensor in plain if tensor.dim() and tensor.numel() and not tensor.is_quantized]


def resized(sample: Sample, may_halve: bool = False) -> Iterator[Sample]:
    """Yield copies of a sample at other sizes, for the model to accept or reject.

    First both the batch and the resolution differ, then each alone. The image is taken to be the largest tensor of the
    highest rank. Other tensors of that rank are scaled along with it, and so is every first axis as long as its batch.

    Args:
        sample: The call's arguments.
        may_halve: Whether to try a side of 32 at 16 before trying it at 64. A diffusion model's latent often has that
            side, and doubling it would make the second size cost several times as much as the sample.
    """
    tensors = _resizable(sample)
    if not tensors:
        return
    image = max(tensors, key=lambda tensor: (tensor.dim(), tensor.numel()))
    batch, other_batch = image.shape[0], _other_batch(image.shape[0], tensors)
    sides = [axis for axis in range(2, image.dim())[-2:] if image.shape[axis] >= _SMALLEST_SIDE]
    changes = [(other_batch, sides, False), (batch, sides, False)] if sides else []
    if may_halve and any(image.shape[axis] == _GRIDS[0] for axis in sides):
        changes.insert(0, (other_batch, sides, True))
    for new_batch, axes, halve in [*changes, (other_batch, [], False)]:
        other = isolated(sample)
        for tensor in _resizable(other):
            shape = list(tensor.shape)
            if shape[0] == batch:
                shape[0] = new_batch
            for axis in axes:
                if tensor.dim() == image.dim() and shape[axis] > 1:
                    shape[axis] = round(shape[axis] * _side_scale(image.shape[axis], halve))
            _resize(tensor, shape)
        yield other


def _accepts(workload: Workload, model: nn.Module) -> bool:
    try:
        workload.try_once(model)
    except InputError as error:
        logger.debug("not a second size: %s", error)
        return False
    return True


def second_size(workload: Workload, graphs: Sequence[Variant], recorded: Sequence[Workload] = ()) -> Workload | None:
    """Return the same module calls at another size, or None if none of them accepts any of the sizes tried.

    A size at which the code takes another branch is not accepted. No graph would run there, and that branch was never
    seen to be free of effects.

    Args:
        workload: The module calls that are being planned.
        graphs: Their graphs, as written.
        recorded: Real calls of the same kind. One of another size is preferred to a sample that is made up.
    """
    model = workload.copy()
    guarded = [variant for variant in graphs if any(node.target is expect for node in variant.program.graph.nodes)]
    if guarded:
        model = quietly_installed(model, guarded)
        plans_of(model).log.raises = True
    found = []
    for call, own in workload.module_calls:
        shapes = [tensor.shape for tensor in tensors_in(own)]
        real = [sample for other in recorded for each, sample in other.module_calls if each.path == call.path]
        # Not halved in training, where a norm over so few pixels would magnify rounding.
        for sample in itertools.chain(real, resized(own, may_halve=not workload.training)):
            is_other = [tensor.shape for tensor in tensors_in(sample)] != shapes
            if is_other and _accepts(workload.only([(call, sample)]), model):
                found.append((call, sample))
                break
    return workload.only(found) if found else None
