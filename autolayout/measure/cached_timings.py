"""Keep the times of a layer's candidates on disk, under a key with all that they depend on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import logging
import os
import platform
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import autolayout
from autolayout import devices, disk_cache
from autolayout.implementations import registered
from autolayout.implementations.native import library
from autolayout.layers.implementation import Implementation
from autolayout.plan.records import Candidate, Choice
from autolayout.sandbox.subject import Workload

logger = logging.getLogger(__name__)
_backends: Any = torch.backends
_INSTRUCTION_LIMITS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")


def is_usable() -> bool:
    """Return whether the cache may be used now. A deterministic program's plan must not depend on earlier runs."""
    return disk_cache.folder() is not None and not torch.are_deterministic_algorithms_enabled()


@functools.cache
def _software() -> tuple:
    """Return the versions of all that runs a plan. Ours goes by its files, which change in an editable install."""
    files = sorted(Path(autolayout.__file__).parent.rglob("*.py"))
    if library.why_unavailable() is None:
        files.append(Path(library.load()._name))
    checksum = 0
    for path in files:
        with contextlib.suppress(OSError):
            checksum = zlib.crc32(path.read_bytes(), checksum)
    triton = None
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        triton = importlib.metadata.version("triton")
    return checksum, triton, platform.python_version()


@functools.cache
def _hardware(device: devices.Device) -> tuple:
    return devices.HOST.name(), device.type, device.name(), device.libraries()


def _flags() -> tuple:
    cudnn, onednn = _backends.cudnn, _backends.mkldnn
    precisions = [part.fp32_precision for part in (cudnn.conv, _backends.cuda.matmul, onednn.conv, onednn.matmul)]
    return cudnn.enabled, cudnn.benchmark, cudnn.deterministic, onednn.enabled, onednn.deterministic, precisions


def _describe(entry: Implementation) -> tuple:
    code = getattr(entry.build, "__code__", None)
    return repr(entry), entry.default, entry.default_on, entry.supersedes, entry.unseen_us, code and code.co_code


def timing_conditions(workload: Workload) -> str:
    """Return a digest of all that a timing depends on, apart from what is timed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    machine = _hardware(devices.of(workload.device)), cores, torch.get_num_threads()
    instructions = library.why_unavailable() or library.lanes(), [os.environ.get(name) for name in _INSTRUCTION_LIMITS]
    software = _software(), autolayout.__version__, torch.__version__, list(map(_describe, registered()))
    return disk_cache.digest((machine, instructions, software, _flags(), workload.mode, workload.autocast))


def candidate_to_json(candidate: Candidate) -> list:
    """Return a candidate as JSON data."""
    choice, *rest = vars(candidate).values()
    return [list(vars(choice).values()), *rest]


def candidate_from_json(data: Sequence) -> Candidate:
    """Undo ``candidate_to_json``."""
    return Candidate(Choice(*data[0]), *data[1:])


class CachedTimings:
    """The times of layers that were measured under the same conditions as one call's, in whichever model.

    Args:
        workload: The call.
        reads: If False, times are only stored.
    """

    def __init__(self, workload: Workload, reads: bool) -> None:
        self._conditions, self._reads = timing_conditions(workload), reads

    def _key(self, layer: str) -> str:
        return disk_cache.digest((self._conditions, layer))

    def read(self, layer: str, offered: Sequence[Candidate]) -> list[Candidate] | None:
        """Return the offered candidates with their stored times and tunings, or None if there are none.

        ``layer`` describes the layer, its inputs and its candidates.
        """
        data = disk_cache.read(disk_cache.LAYER, self._key(layer)) if self._reads else None
        if data is None:
            return None
        try:
            return [_with_time(new, candidate_from_json(old)) for new, old in zip(offered, data, strict=True)]
        except (TypeError, ValueError, LookupError) as error:
            logger.info("a layer's cached times are ignored: %s", error)
            return None

    def write(self, layer: str, offered: Sequence[Candidate], timed: Sequence[Candidate]) -> None:
        """Store a layer's times, unless a candidate failed. That may have been for want of memory, or the weights."""
        none_failed = all(old.unavailable == new.unavailable for old, new in zip(offered, timed, strict=True))
        if none_failed and timed[0].time_us is not None:
            disk_cache.write(list(map(candidate_to_json, timed)), disk_cache.LAYER, self._key(layer))


def _with_time(offered: Candidate, stored: Candidate) -> Candidate:
    if stored.time_us is None:
        return offered
    choice = dataclasses.replace(offered.choice, tuning=stored.choice.tuning, reconvert=stored.choice.reconvert)
    return dataclasses.replace(offered, choice=choice, time_us=float(stored.time_us), noise_us=float(stored.noise_us))
