"""Check each tensor before its address reaches the C, and make the tensors that kernels write.

The kernels see only memory. A layer asks ``is_plain`` about each tensor that it is given, and leaves the others to
torch, which computes with them or explains why it cannot.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from autolayout import devices, private
from autolayout.core.arguments import PLAIN_TENSORS
from autolayout.core.layout import channels_last, dense_strides, span_of
from autolayout.implementations.native import recorder

# A region takes these too, as float32 copies: masks, and what autocast makes.
CONVERTIBLE = (torch.float32, torch.bool, torch.bfloat16, torch.float16)
_CPU = devices.HOST.device
_span_of = functools.lru_cache(maxsize=1024)(span_of)
_const_data_ptr = private.address


def is_plain(value: Any, dtypes: Collection[torch.dtype] = (torch.float32,)) -> bool:
    """Return whether a value is a float32 tensor on the CPU whose memory holds all its elements, just as they read."""
    if type(value) not in PLAIN_TENSORS or value.dtype not in dtypes or value.device != _CPU or value.is_neg():
        return False
    try:
        span = _span_of(value.shape, value.stride())
        has_room = value.untyped_storage().nbytes() >= value.itemsize * (value.storage_offset() + span)
        return has_room and (_const_data_ptr(value) != 0 or not span)
    except RuntimeError:  # it is sparse, nested, oneDNN's, a batch of gradients, or a wrapper from torch.func
        return False


def remembering(fits: Callable[..., bool]) -> Callable[..., bool]:
    """Return a faster form of a test that takes tensors or None, for calls like the last one that passed.

    The test accepts only plain tensors, and otherwise looks only at their shapes and strides.
    """
    last: tuple | None = None

    def test(*given: Any) -> bool:
        nonlocal last
        absent, present = [value is None for value in given], [value for value in given if value is not None]
        if (known := last) is not None and known[0] == absent and known[1](*present):
            for tensor, span in zip(present, known[2], strict=True):
                has_room = tensor.untyped_storage().nbytes() >= 4 * (tensor.storage_offset() + span)
                if not (has_room and _const_data_ptr(tensor)):
                    break
            else:
                return True
        if not fits(*given):
            return False
        last = absent, private.same_metadata(present), [_span_of(value.shape, value.stride()) for value in present]
        return True

    return test


def in_float32(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor in float32, with exactly its own strides."""
    if tensor.dtype is torch.float32:
        return tensor
    memory = tensor.as_strided((_span_of(tensor.shape, tensor.stride()),), (1,))
    return memory.float().as_strided(tensor.shape, tensor.stride())


def has_shape(value: Any, shape: tuple[int, ...]) -> bool:
    """Return whether a value is a plain tensor of a shape."""
    return is_plain(value) and value.shape == shape


def is_vector(value: Any, length: int) -> bool:
    """Return whether a value is None, or a plain tensor of that many floats side by side."""
    return value is None or (has_shape(value, (length,)) and value.is_contiguous())


def fit_convolution(
    shape: tuple, weight_shape: tuple, output_shape: Any, x: Any, weight: Any, bias: Any, *results: Any
) -> bool:
    """Return whether a convolution's tensors are plain and have their shapes. ``results`` are like the output."""
    if output_shape is None or not (has_shape(x, shape) and has_shape(weight, weight_shape)):
        return False
    return is_vector(bias, output_shape[1]) and all(y is None or has_shape(y, output_shape) for y in results)


def address(tensor: torch.Tensor | None) -> int | None:
    """Return where a tensor's memory starts, or None for None. A kernel may read it there.

    Only a tensor that has just been checked, or made by ``empty`` or ``empty_image``, may reach the C by another way.

    Raises:
        RuntimeError: If the tensor is not plain.
    """
    if tensor is not None and not is_plain(tensor):
        raise RuntimeError("a native kernel cannot read this tensor: its data is not allocated, or is not float32")
    return known_address(tensor)


def known_address(tensor: torch.Tensor | None) -> int | None:
    """Return ``address(tensor)`` for a tensor that this call has just checked and only reads, or has made."""
    return None if tensor is None else _const_data_ptr(tensor)


def empty(*shape: int) -> torch.Tensor:
    """Return a new contiguous tensor."""
    return empty_strided(*_dense_layout(shape, False))


def empty_image(shape: tuple[int, ...]) -> torch.Tensor:
    """Return a new channels_last tensor."""
    return empty_strided(*_dense_layout(shape, True))


def empty_strided(shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """Return a new tensor."""
    tensor = private.empty_strided_cpu(shape, strides, torch.float32)
    if (notes := recorder.active()) is not None:
        notes.note_allocation(tensor)
    return tensor


@functools.lru_cache(maxsize=1024)
def _dense_layout(shape: tuple[int, ...], is_image: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(shape), dense_strides(shape, channels_last(len(shape)) if is_image else tuple(range(len(shape))))


@functools.lru_cache(maxsize=1024)
def pixel_stride(shape: tuple[int, ...], strides: tuple[int, ...], channel_axis: int, first_axis: int) -> int | None:
    """Return the floats from one pixel to the next, or None unless they are evenly spaced with channels side by side.

    Pixels are counted along the other axes, from ``first_axis`` on.
    """
    if shape[channel_axis] > 1 and strides[channel_axis] != 1:
        return None
    axes = [axis for axis in range(first_axis, len(shape)) if axis != channel_axis and shape[axis] > 1]
    result = expected = strides[axes[-1]] if axes else shape[channel_axis]
    for axis in reversed(axes):
        if strides[axis] != expected:
            return None
        expected *= shape[axis]
    return result


def pixels_of(image: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return a batch as rows of channels, and their pixel stride. A slice of a channels_last batch is not copied."""
    stride = pixel_stride(image.shape, image.stride(), 1, 0)
    if stride is not None and stride >= image.shape[1]:
        return image, stride
    return empty_image(image.shape).copy_(image), image.shape[1]


def dense_pixels(image: torch.Tensor) -> torch.Tensor:
    """Return a batch as rows of channels with no gaps between them."""
    if pixel_stride(image.shape, image.stride(), 1, 0) == image.shape[1]:
        return image
    return empty_image(image.shape).copy_(image)
