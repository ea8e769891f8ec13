"""Load the compiled kernels that suit this processor. They are optional: without them ``why_unavailable`` says why."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import logging
import os
import zlib
from pathlib import Path
from typing import Any

import torch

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
    for lanes in _WIDTHS.get(torch.backends.cpu.get_cpu_capability(), (4,)):
        spec = importlib.util.find_spec(f"{__package__}._lanes{lanes}")
        if spec is not None and spec.origin is not None:
            return spec.origin
    raise Unavailable(_MISSING)


def _thread_pool() -> Any:
    """Return ``torch_parallel_for``, from the stable C interface that torch has had since 2.10."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        return ctypes.CDLL(str(path)).torch_parallel_for
    raise Unavailable("the native kernels need torch's thread pool, and libtorch_cpu was not found")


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
    except (OSError, AttributeError) as error:
        cause = str(error).rpartition(": ")[2]  # without the file's path, since this goes into reports
        raise Unavailable(f"the native kernels did not load ({cause}); reinstall autolayout") from error
    # In an editable install the code can change without a new build, and would then pass arguments that do not fit.
    sources = sorted(_SOURCES.rglob("*.[ch]"))
    if built_from and sources and built_from != zlib.crc32(b"".join(path.read_bytes() for path in sources)):
        raise Unavailable("the native kernels were built from other sources; reinstall autolayout")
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
def function(name: str, *argument_types: type) -> Any:
    """Return one of the library's functions that returns nothing, set up for arguments of these ctypes types."""
    return ctypes.CFUNCTYPE(None, *argument_types)((name, load()))


@functools.cache
def address(name: str) -> int:
    """Return where one of the library's functions lies in memory."""
    return ctypes.cast(load()[name], ctypes.c_void_p).value or 0


@functools.cache
def panel_channels() -> int:
    """Return how many output channels the loaded library's matrix product computes side by side."""
    return load().al_panel_channels()


# Returns the address of a tensor that will only be read. Unlike data_ptr, const_data_ptr (torch 2.12 and newer) leaves
# a copy-on-write tensor uncopied.
readable = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)
