"""Launch a Triton kernel with little work on the host, and without compiling it again for a new size."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
import triton
from triton.runtime import driver

from autolayout.core.layout import to_channels_last
from autolayout.implementations.cuda import toolkit

_ALIGNMENT = 16  # bytes: what a 128-bit load needs
_MOST_INT32 = 2**31 - 1


class Kernel:
    """A Triton kernel that is compiled once for each device, set of pointer types and set of constants.

    Triton would also compile for each integer that is 1, a multiple of 16 or beyond 32 bits, and for each pointer's
    alignment. Finding that out takes most of the time of a launch. Here no integer is looked at, and a pointer is
    either always aligned (see ``dense``) or named in ``unaligned``. On ROCm, Triton also compiles 32-bit offsets for a
    storage under 2 GiB, so there the sizes of the storages are looked at.

    The function takes its pointers first, annotated as ``tl.tensor``. Any of them but the first may be None.
    """

    def __init__(
        self, function: Callable[..., None], warps: int, registers: int | None, unaligned: Collection[str]
    ) -> None:
        kinds = {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
        integers = [name for name, kind in kinds.items() if kind in ("tl.int32", "tl.int64")]
        self.name, self._options = function.__name__, {"num_warps": warps}
        if registers is not None and not torch.version.hip:  # only NVIDIA's backend has this option
            self._options["maxnreg"] = registers
        self.function = triton.jit(function, do_not_specialize=integers, do_not_specialize_on_alignment=list(unaligned))
        self._pointers = list(kinds.values()).count("tl.tensor")
        self._constants = operator.itemgetter(*[at for at, kind in enumerate(kinds.values()) if kind == "tl.constexpr"])
        self._compiled: dict[tuple, Any] = {}

    def launch(self, programs: int, *arguments: Any) -> None:
        """Queue ``programs`` programs on the current stream of the first argument's device."""
        device = arguments[0].get_device()
        if device == torch.cuda.current_device():
            return self._launch(device, programs, arguments)
        with torch.cuda.device(device):
            return self._launch(device, programs, arguments)

    def _launch(self, device: int, programs: int, arguments: tuple) -> None:
        tensors = arguments[: self._pointers]
        key = (device, self._constants(arguments), *[None if tensor is None else tensor.dtype for tensor in tensors])
        if torch.version.hip:
            key += tuple(tensor.untyped_storage().size() <= _MOST_INT32 for tensor in tensors if tensor is not None)
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = self._compiled[key] = self._compile(arguments)
        if compiled is self.function:
            compiled[programs, 1, 1](*arguments)
            return
        # This is compiled[grid](...) without Triton's launch hooks and their metadata, which take most of its time.
        stream = driver.active.get_current_stream(device)
        compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)

    def _compile(self, arguments: tuple) -> Any:
        with toolkit.compiling(self.name):
            compiled = self._load(arguments, self._options)
            if compiled is None:  # under TRITON_INTERPRET=1
                return self.function
            if compiled.n_spills and "maxnreg" in self._options:  # wide types or a long activation need more registers
                compiled = self._load(arguments, {"num_warps": self._options["num_warps"]})
        return compiled

    def _load(self, arguments: tuple, options: dict[str, int]) -> Any:
        compiled = self.function.warmup(*arguments, grid=(1,), **options)
        if compiled is not None:
            compiled[1, 1, 1]  # loads the binary, and builds its launcher
        return compiled


def kernel(
    warps: int, registers: int | None = None, unaligned: Collection[str] = ()
) -> Callable[[Callable[..., None]], Kernel]:
    """Return the decorator that makes a function a Kernel.

    Args:
        warps: How many a program has.
        registers: How many a thread may use, unless it would spill. Given that, ptxas issues a tile's loads
            together. Otherwise it puts each just before its use, which leaves fewer bytes in flight (Triton 3.8).
        unaligned: The pointers that need not be aligned, such as those of parameters in a flat buffer.
    """
    return lambda function: Kernel(function, warps, registers, unaligned)


def dense(image: torch.Tensor) -> torch.Tensor:
    """Return an image as the kernels read it: in channels_last, without gaps, and aligned. It is seldom a copy."""
    image = to_channels_last(image)
    return image.clone() if image.data_ptr() % _ALIGNMENT else image
