"""Load and call the compiled kernels that suit this processor. Without them, ``why_unavailable`` says why."""

from __future__ import annotations

import array
import ctypes
import functools
import logging
import os
import sys
import threading
import zlib
from pathlib import Path
from typing import Any

import torch

from autolayout.implementations.native import abi, recorder, tensors

logger = logging.getLogger(__name__)

OVERRIDE = "AUTOLAYOUT_NATIVE"  # this environment variable names another build to load, or is "0" for none
_WIDTHS = {"AVX512": (16, 8), "AVX2": (8,)}  # by torch's name for the processor's instructions; otherwise 4
_SOURCES = Path(__file__).parent / "csrc"
_MISSING = "the native kernels were not built; install a C compiler (GCC or Clang) and reinstall autolayout"


class Unavailable(Exception):
    """The compiled kernels cannot be used here. The message says why."""


def _path() -> str:
    override = os.environ.get(OVERRIDE)
    if override == "0":
        raise Unavailable(f"the native kernels are switched off by {OVERRIDE}=0")
    if override:
        return override
    suffix = ".dll" if sys.platform == "win32" else ".so"
    for lanes in _WIDTHS.get(torch.backends.cpu.get_cpu_capability(), (4,)):
        path = Path(__file__).with_name(f"_lanes{lanes}{suffix}")
        if path.is_file():
            return str(path)
    raise Unavailable(_MISSING)


def _thread_pool() -> Any:
    """Return ``torch_parallel_for``, from the stable C interface that torch has had since 2.10."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).parent / "lib" / name
    # Where a distribution keeps the library elsewhere, its bare name finds the copy that torch has loaded.
    return ctypes.CDLL(str(bundled) if bundled.is_file() else name).torch_parallel_for


@functools.cache
def load() -> ctypes.CDLL:
    """Return the library. Calls into it release the GIL.

    Raises:
        Unavailable: If it was not built, is switched off, is out of date, or does not load.
    """
    try:
        library = ctypes.CDLL(_path())
        library.al_use_thread_pool(_thread_pool())
        built_from = library.al_source_checksum() & 0xFFFFFFFF
        exported = {name: ctypes.c_int64.in_dll(library, name).value for name in abi.EXPECTED}
    except (OSError, AttributeError, ValueError) as error:
        cause = str(error).rpartition(": ")[2]  # without the file's path, since this goes into reports
        raise Unavailable(f"the native kernels did not load ({cause}); reinstall autolayout") from error
    # In an editable install the code can change without a new build, and would then pass arguments that do not fit.
    sources = sorted(_SOURCES.rglob("*.[ch]"))
    if built_from and sources and built_from != zlib.crc32(b"".join(path.read_bytes() for path in sources)):
        raise Unavailable("the native kernels were built from other sources; reinstall autolayout")
    for name, expected in abi.EXPECTED.items():
        if exported[name] != expected:
            raise Unavailable(f"in the native kernels {name} is {exported[name]}, not {expected}; reinstall autolayout")
    return library


@functools.cache
def why_unavailable() -> str | None:
    """Return None if the native kernels can run here, or else the reason that they cannot."""
    try:
        load()
    except Unavailable as error:
        logger.info("%s", error, exc_info=error.__cause__)
        return str(error)
    return None


@functools.cache
def lanes() -> int:
    """Return how many floats the loaded library's vectors hold."""
    return load().al_lanes()


@functools.cache
def panel_channels() -> int:
    """Return how many output channels the loaded library's matrix product computes side by side."""
    return load().al_panel_channels()


@functools.cache
def cache_floats(level: int) -> int:
    """Return how many floats one core's first-level or second-level data cache holds."""
    key, usual_bytes = {1: ("l1d_cache_size", 32 << 10), 2: ("l2_cache_size", 512 << 10)}[level]
    reported = torch.cpu.get_capabilities().get(key) or usual_bytes
    return min(max(reported, usual_bytes // 2), 4 * usual_bytes) // 4  # Apple reports a cache that several cores share


@functools.cache
def function(name: str, result: Any = None) -> Any:
    """Return one of the library's functions. Each takes two pointers."""
    return ctypes.CFUNCTYPE(result, ctypes.c_void_p, ctypes.c_void_p)((name, load()))


@functools.cache
def function_address(name: str) -> int | None:
    """Return where one of the library's functions lies in memory."""
    return ctypes.cast(load()[name], ctypes.c_void_p).value


class _Scratch:
    """Memory that is kept between calls, since fresh pages are slow to touch. Its address never outlives it."""

    def __init__(self, floats: int) -> None:
        with recorder.unrecorded():
            self._memory = tensors.empty(floats)
        self.workspace = abi.Workspace(memory=self._memory.data_ptr(), size=floats)
        self.floats, self.address = floats, self._memory.data_ptr()


class _PerThread(threading.local):
    scratch: _Scratch | None = None


_local = _PerThread()


def scratch(floats: int = 0) -> _Scratch:
    """Return this thread's scratch memory, with at least this many floats. The next kernel may overwrite it."""
    memory = _local.scratch
    if memory is None or memory.floats < floats:
        memory = _local.scratch = _Scratch(floats)
    return memory


def release_scratch() -> None:
    """Free this thread's scratch memory."""
    _local.scratch = None


def call(name: str, arguments: abi.Struct, owner: Any = None) -> None:
    """Run a kernel on torch's threads. ``owner`` keeps alive the tables that the arguments point at."""
    if (notes := recorder.active()) is not None:
        words = array.array("Q", bytes(arguments))
        places = [word for word in abi.pointer_words(type(arguments)) if words[word]]
        launch = recorder.Launch(name, words, [(word, base, 0) for base, word in enumerate(places)], owner)
        notes.note_launches([launch], [words[word] for word in places])
    call_unrecorded(name, arguments)


def call_unrecorded(name: str, arguments: abi.Struct, floats: int = 0) -> None:
    """Run a kernel with as much scratch memory as it asks for, and at least ``floats``."""
    memory = scratch(floats)
    workspace = memory.workspace
    workspace.needed, workspace.threads = 0, torch.get_num_threads()
    function(name)(ctypes.addressof(arguments), ctypes.addressof(workspace))
    if workspace.needed > memory.floats:
        call_unrecorded(name, arguments, workspace.needed)
