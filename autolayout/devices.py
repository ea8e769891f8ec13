"""What differs between devices. No other module compares a device's type.

``of(device)`` returns a ``Cpu`` or a ``Cuda``. To support another device, subclass ``Device`` and add it to ``_KINDS``.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_TF32_TOLERANCE, _TF32_UNIT = 1e-2, 1e-3
_backends: Any = torch.backends  # its flags are set up at import, unseen by type checkers
_HEAP_BLOCKS, _HEAP_BLOCK_BYTES = 24, 4 << 20  # address space only: they are never written to
# How torch's CPU allocator, oneDNN, the C++ runtime and NVIDIA's and AMD's libraries say it in a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator|out of memory|bad_alloc|bad allocation|ALLOC(ATION)?_FAILED", re.I)


class Device:
    """One device. This base class stands for those that autolayout cannot plan for, and assumes nothing about them.

    Attributes:
        device: The ``torch.device``.
        type: Its type, as ``torch.autocast`` and ``register(devices=...)`` name it.
        supported: Whether models can be optimized on it.
        is_host: Whether its tensors lie in the process's own memory. Only then can they be mapped from a file, or be
            shared with NumPy or with another process.
        uses_onednn: Whether oneDNN runs its convolutions, so that oneDNN's faults apply and its log shows transposes.
        launches_kernels: Whether operators queue kernels, which the profiler lists and which finish later.
        may_read_back: Whether a kernel may read a value on the host, for instance to look for NaN. On a GPU that would
            stall the stream and break a graph capture, so kernels there must keep NaN by themselves.
        function_us: What a Python autograd Function adds to a training step.
        copy_us: The fixed cost of a layout conversion that has not been timed.
        bytes_per_us: The speed of such a conversion.
        batch_bytes: How much memory layers may hold while they wait to be timed together.
        autocast_dtype: The usual type for mixed precision.
        default_batch: The batch size of a sample that the command line makes up.
    """

    supported = False
    is_host = False
    uses_onednn = False
    launches_kernels = False
    may_read_back = False
    function_us = 0.0
    copy_us = 0.0
    bytes_per_us = 1.0
    batch_bytes = 0
    autocast_dtype = torch.bfloat16
    default_batch = 1

    def __init__(self, device: torch.device) -> None:
        self.device, self.type = device, device.type

    def __reduce__(self) -> tuple:
        return of, (self.device,)

    def name(self) -> str:
        """Return the hardware's name, for a report."""
        return self.type

    def libraries(self) -> dict[str, str]:
        """Return the versions of the libraries that run its convolutions."""
        return {}

    def count(self) -> int:
        """Return how many devices of this type the machine has."""
        return 1

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which this is the current device of its type."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """Wait for the work on all of its streams. Not allowed while ``is_capturing()``."""

    def synchronize_stream(self) -> None:
        """Wait for the work on the current stream, after which any stream may read its results."""

    def is_capturing(self) -> bool:
        """Return whether the current stream is being captured into a graph."""
        return False

    def time_us(self, function: Callable[[], object]) -> float:
        """Call a function once, and return the microseconds until its work is finished."""
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) * 1e6

    def host_time_us(self, function: Callable[[], object]) -> float:
        """Call a function once on an idle device, and return the microseconds until it has queued its work."""
        self.synchronize()
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) * 1e6

    def generators(self) -> list[torch.Generator]:
        """Return the default generators that a model on this device may draw from, the CPU's first."""
        return [torch.default_generator]

    def random_states(self) -> list[torch.Tensor]:
        """Return the state of each of ``generators()``."""
        return [generator.get_state() for generator in self.generators()]

    def ambient_autocast(self) -> torch.dtype | None:
        """Return the type that autocast now casts to on this device, or None if autocast is off."""
        if torch.is_autocast_enabled(self.type):
            return torch.get_autocast_dtype(self.type)
        return None

    def uses_tf32(self) -> bool:
        """Return whether float32 convolutions or matrix products may now round their inputs to TF32."""
        return False

    def without_tf32(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which ``uses_tf32()`` is false. torch's flags for that are process-wide."""
        return contextlib.nullcontext()

    def tolerance(self, dtypes: Collection[torch.dtype]) -> float:
        """Return the relative error that rounding explains, where the work is done in these types."""
        limit = max((_TOLERANCES[d] for d in dtypes if d in _TOLERANCES), default=_TOLERANCES[torch.float32])
        if torch.float32 in dtypes and self.uses_tf32():
            return max(limit, _TF32_TOLERANCE)
        return limit

    def rounding_unit(self, dtypes: Collection[torch.dtype]) -> float:
        """Return the relative size of one rounding in the coarsest of these types."""
        unit = max((torch.finfo(d).eps for d in dtypes if d.is_floating_point), default=torch.finfo(torch.float32).eps)
        if torch.float32 in dtypes and self.uses_tf32():
            return max(unit, _TF32_UNIT)
        return unit

    def steady_heap(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which a step's time does not depend on what the process allocated before."""
        return contextlib.nullcontext()

    def release_memory(self) -> None:
        """Return freed memory to the system, so that the next stage's peak does not come on top of the last one's."""


class Cpu(Device):
    """The host's processor."""

    supported = is_host = uses_onednn = may_read_back = True
    function_us = 120.0  # measured inside a model, where the layers around it have emptied the caches
    copy_us = 15.0
    bytes_per_us = 4e3
    default_batch = 4

    def name(self) -> str:
        name = platform.processor() or platform.machine()
        with contextlib.suppress(OSError):
            if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
                name = found[1]
        return f"{name} ({torch.backends.cpu.get_cpu_capability()})"

    def libraries(self) -> dict[str, str]:
        found = re.search(r"(?:MKL-DNN|oneDNN) v([\d.]+)", torch.__config__.show())
        return {"onednn": found[1]} if found else {}

    @contextlib.contextmanager
    def steady_heap(self) -> Iterator[None]:
        """Allocate 96 MiB and free all but the highest block.

        glibc then cannot return the rest, so steps reuse pages instead of faulting in new ones. Without this, an
        untouched ResNet-50 ran 1.4 times slower than in a process that had freed a model, which inflated the speed-up.
        """
        highest = None
        with contextlib.suppress(RuntimeError):  # where address space is limited
            blocks = [torch.empty(_HEAP_BLOCK_BYTES, dtype=torch.uint8, device="cpu") for _ in range(_HEAP_BLOCKS)]
            highest = max(blocks, key=torch.Tensor.data_ptr)
            del blocks
        yield
        del highest

    def release_memory(self) -> None:
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)


class Cuda(Device):
    """An NVIDIA GPU, or an AMD one under ROCm. Its cost constants are estimates."""

    supported = launches_kernels = True
    function_us = 10.0  # most of the host's time overlaps with kernels that are already queued
    copy_us = 10.0  # two launches
    bytes_per_us = 4e5
    batch_bytes = 1 << 30
    autocast_dtype = torch.float16
    default_batch = 32

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def libraries(self) -> dict[str, str]:
        return {"cuda": torch.version.cuda or torch.version.hip or "", "cudnn": str(torch.backends.cudnn.version())}

    def count(self) -> int:
        return torch.cuda.device_count()

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def synchronize_stream(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def time_us(self, function: Callable[[], object]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.synchronize()
        start.record()
        function()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    def generators(self) -> list[torch.Generator]:
        index = torch.cuda.current_device()  # which also creates the generators
        if self.device.index is not None:
            index = self.device.index
        return [torch.default_generator, torch.cuda.default_generators[index]]

    def uses_tf32(self) -> bool:
        allowed = "tf32" in (_backends.cudnn.conv.fp32_precision, _backends.cuda.matmul.fp32_precision)
        # Fake CUDA tensors have no hardware to ask.
        return allowed and (not torch.cuda.is_available() or torch.cuda.is_tf32_supported())

    @contextlib.contextmanager
    def without_tf32(self) -> Iterator[None]:
        """Switch off the flags that are on, the most general first, so that one that inherits its value still does.

        Reading one of torch's older flags raises once it disagrees with ``fp32_precision`` (torch 2.11 to 2.14). So
        those are used while they are readable: the model or another thread may read them too. As after torch's own
        ``cudnn.flags()``, convolutions that used TF32 by default then have it set explicitly.
        """
        cudnn, cpu = _backends.cudnn, _backends.mkldnn
        with contextlib.ExitStack() as stack:

            def switch_off(*backends: Any) -> None:
                for backend in backends:
                    if backend.fp32_precision == "tf32":
                        stack.callback(setattr, backend, "fp32_precision", "tf32")
                        backend.fp32_precision = "ieee"

            switch_off(_backends, cudnn)
            with contextlib.suppress(RuntimeError):
                if cudnn.allow_tf32:
                    stack.callback(setattr, cudnn, "allow_tf32", True)
                    cudnn.allow_tf32 = False
            with contextlib.suppress(RuntimeError):
                if (precision := torch.get_float32_matmul_precision()) != "highest":
                    on_cpu = cpu.matmul.fp32_precision  # the next call sets this too
                    inherits = on_cpu == cpu.fp32_precision
                    stack.callback(setattr, cpu.matmul, "fp32_precision", "none" if inherits else on_cpu)
                    stack.callback(torch.set_float32_matmul_precision, precision)
                    torch.set_float32_matmul_precision("highest")
            switch_off(cudnn.conv, _backends.cuda.matmul)
            yield


_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}
TYPES = tuple(_KINDS)


@functools.cache
def of(device: torch.device | str) -> Device:
    """Return the object for a device, such as ``tensor.device``, ``"cuda:1"`` or ``"cpu"``.

    Any device is accepted. For one that autolayout cannot plan for, ``supported`` is false.
    """
    device = torch.device(device)
    return _KINDS.get(device.type, Device)(device)


HOST = of("cpu")


def default() -> Device:
    """Return the GPU if there is one, and otherwise the CPU."""
    return of("cuda") if torch.cuda.is_available() else HOST


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an exception says that an allocation failed, on any device."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def is_any_capturing() -> bool:
    """Return whether this thread is capturing a CUDA graph. Asking never starts CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
