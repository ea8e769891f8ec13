"""What lies between tensors and the training kernels: checks, pointers, scratch memory, and the way back to torch."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from autolayout.capture.program import TensorMeta
from autolayout.core.layout import channels_last, dense_strides
from autolayout.implementations.native import library
from autolayout.implementations.registry import register
from autolayout.layers.site import Site
from autolayout.plan.records import TRAINING

INTEGER, REAL, POINTER = ctypes.c_int64, ctypes.c_double, ctypes.c_void_p
FEWEST_FLOATS = 1 << 15  # in a smaller tensor, an autograd Function costs more than one pass saves
_CPU = torch.device("cpu")
_PLAIN_TYPES = (torch.Tensor, nn.Parameter)

add_entry = functools.partial(register, devices="cpu", modes=TRAINING, available=library.why_unavailable)


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """Return the ctypes fields that have these names, all of one type."""
    return [(name, kind) for name in names.split()]


class _Workspace(ctypes.Structure):
    _fields_ = (*fields(POINTER, "memory"), *fields(INTEGER, "size needed threads"))


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.workspace = _Workspace()
        self.memory = torch.empty(0, dtype=torch.float32, device=_CPU)  # kept, since fresh pages are slow to touch


_local = _PerThread()


def scratch(floats: int) -> torch.Tensor:
    """Return this thread's scratch memory, with at least this many floats. The next kernel may overwrite it."""
    if floats > _local.workspace.size:
        with torch.inference_mode(False):
            _local.memory = empty(floats)
        _local.workspace.memory, _local.workspace.size = _local.memory.data_ptr(), floats
    return _local.memory


def run(name: str, arguments: ctypes.Structure) -> None:
    """Call a kernel, with as much of this thread's scratch memory as it asks for."""
    kernel, workspace = library.function(name, POINTER, POINTER), _local.workspace
    workspace.threads = torch.get_num_threads()
    kernel(ctypes.addressof(arguments), ctypes.addressof(workspace))
    if workspace.needed > workspace.size:
        scratch(workspace.needed)
        kernel(ctypes.addressof(arguments), ctypes.addressof(workspace))


def release_scratch() -> None:
    """Free this thread's scratch memory."""
    _local.workspace, _local.memory = _Workspace(), empty(0)


def address(tensor: torch.Tensor | None) -> int | None:
    """Return where to read a tensor, or None for None. To write, use ``data_ptr``, which the weight cache notices.

    Raises:
        RuntimeError: If its memory has been freed.
    """
    if tensor is None:
        return None
    pointer = library.readable(tensor)
    if not pointer:
        raise RuntimeError("a tensor has elements, but its data is not allocated")
    return pointer


def is_plain(tensor: Any) -> bool:
    """Return whether a value is an ordinary float32 tensor on the CPU."""
    return type(tensor) in _PLAIN_TYPES and tensor.dtype is torch.float32 and tensor.device == _CPU


def is_vector(tensor: Any, length: int) -> bool:
    """Return whether a value is None, or that many floats side by side."""
    return tensor is None or (is_plain(tensor) and tensor.shape == (length,) and tensor.is_contiguous())


def needs_float32(tensors: Iterable[TensorMeta | None]) -> str | None:
    """Return the reason to decline a layer unless all its tensors are float32."""
    return None if all(meta is None or meta.dtype == torch.float32 for meta in tensors) else "it is for float32 only"


def too_small(site: Site) -> str | None:
    """Return the reason to decline a layer that only moves data, if it moves too little to repay a Function."""
    if max(math.prod(site.input.shape), math.prod(site.output.shape)) < FEWEST_FLOATS:
        return "the tensor is too small to gain"
    return None


def empty(*shape: int) -> torch.Tensor:
    """Return a new contiguous tensor."""
    return torch.empty(shape, dtype=torch.float32, device=_CPU)


@functools.lru_cache(maxsize=1024)
def _image_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return dense_strides(shape, channels_last(len(shape)))


def empty_image(shape: tuple[int, ...]) -> torch.Tensor:
    """Return a new channels_last tensor."""
    return torch.empty_strided(shape, _image_strides(shape), dtype=torch.float32, device=_CPU)


@functools.lru_cache(maxsize=1024)
def _pixel_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return the floats from one pixel to the next, or 0 unless pixels are evenly spaced runs of channels."""
    axes = [axis for axis in (0, *range(2, len(shape))) if shape[axis] > 1]
    pixel_stride = expected = strides[axes[-1]] if axes else shape[1]
    for axis in reversed(axes):
        if strides[axis] != expected:
            return 0
        expected *= shape[axis]
    return pixel_stride if pixel_stride >= shape[1] and (strides[1] == 1 or shape[1] == 1) else 0


def pixels_of(image: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return an image as rows of channels, and its pixel stride. A slice of a channels_last image is not copied."""
    pixel_stride = _pixel_stride(image.shape, image.stride())
    if pixel_stride:
        return image, pixel_stride
    return empty_image(image.shape).copy_(image), image.shape[1]


def dense_pixels(image: torch.Tensor) -> torch.Tensor:
    """Return an image as rows of channels with no gaps between them."""
    if _pixel_stride(image.shape, image.stride()) == image.shape[1]:
        return image
    return empty_image(image.shape).copy_(image)


def torch_gradients(
    function: Callable[..., torch.Tensor], inputs: Sequence[Any], needed: Sequence[bool], grad: torch.Tensor
) -> list[torch.Tensor | None]:
    """Run a layer again with torch's own operators, and return its gradients. They can be differentiated again.

    It runs in the contiguous layout, where none of torch's channels_last faults apply.

    Args:
        function: The layer, in torch's operators.
        inputs: Its tensors, or None for those that are absent.
        needed: Which of them want a gradient.
        grad: The gradient of its result.
    """
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Copies of their own, so that no gradient reaches one input through another.
        copies = [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in inputs]
        result = function(*copies)
    wanted: list[Any] = [copy for copy, is_needed in zip(copies, needed, strict=False) if is_needed]
    with torch.autocast("cpu", enabled=False):
        found = iter(torch.autograd.grad(result, wanted, grad.contiguous(), create_graph=torch.is_grad_enabled()))
    return [next(found) if is_needed else None for is_needed in needed[: len(inputs)]]
