"""The machine and the settings that a report's figures hold for."""

from __future__ import annotations

import contextlib
import platform
import sys
from typing import TYPE_CHECKING, Any

import torch

import autolayout
from autolayout import devices

if TYPE_CHECKING:
    from autolayout.sandbox.subject import Workload

_LIBRARIES = ("torchvision", "timm", "transformers", "diffusers", "monai")


def dtype_name(dtype: torch.dtype | None) -> str | None:
    """Return a type as a report spells it, such as ``float16``."""
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _cudnn() -> dict[str, Any]:
    cudnn = torch.backends.cudnn
    flags = {name: getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
    with contextlib.suppress(RuntimeError):  # torch refuses to answer once the newer fp32_precision flags are in use
        flags["allow_tf32"] = cudnn.allow_tf32
    return flags


def machine(place: torch.device) -> dict[str, Any]:
    """Return the part of a report's ``environment`` that does not depend on the model."""
    device = devices.of(place)
    loaded = [name for name in _LIBRARIES if sys.modules.get(name)]
    libraries = {name: str(getattr(sys.modules[name], "__version__", "")) for name in loaded}
    return {
        "device": str(place),
        "device_name": device.name(),
        "torch": str(torch.__version__),
        "autolayout": autolayout.__version__,
        "python": platform.python_version(),
        "libraries": {**libraries, **device.libraries()},
        "threads": torch.get_num_threads(),
        "cudnn": _cudnn(),
    }


def environment(workload: Workload) -> dict[str, Any]:
    """Return the report's ``environment``."""
    dtype = next((weight.dtype for weight in workload.model.parameters() if weight.is_floating_point()), None)
    return {**machine(workload.device), "dtype": dtype_name(dtype), "autocast": dtype_name(workload.autocast)}
