"""Decide whether Triton's kernels can run here, and for which types. Triton is imported only when that is asked."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import logging
import os
import shutil
from collections.abc import Iterable

import torch
from torch.torch_version import TorchVersion

from autolayout.errors import brief, swallowed

logger = logging.getLogger(__name__)
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# The keys of epilogue.ACTIVATIONS that kernels/activations.py computes.
ACTIVATIONS = frozenset(
    "none relu hardtanh leaky_relu elu gelu gelu_tanh silu mish hardswish hardsigmoid sigmoid tanh".split()  # noqa: SIM905
)
WIDEST_GROUP = 2048  # channels; one program holds a whole group in its registers
_OLDEST_TRITON = "3.6"


@functools.cache
def why_no_triton() -> str | None:
    """Return why no Triton kernel can be launched in this process, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    try:
        triton = importlib.import_module("triton")
        if TorchVersion(triton.__version__) < _OLDEST_TRITON:
            return f"it needs Triton {_OLDEST_TRITON} or later, and this is {triton.__version__}"
        if triton.knobs.runtime.interpret:
            return None
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if triton.knobs.build.impl is None and not any(map(shutil.which, compilers)):
            return f"Triton needs a C compiler to launch kernels, and there is no {' or '.join(compilers)}"
        triton.runtime.driver.active.get_current_target()  # builds Triton's launcher, which also needs Python.h
    except Exception as error:
        swallowed(logger, error, "starting Triton")
        return f"Triton cannot start: {brief(error)}"
    return None


def why_not_these(dtypes: Iterable[torch.dtype]) -> str | None:
    """Return the reason to decline a layer that has tensors of these types, or None."""
    return None if set(dtypes) <= set(DTYPES) else "it is for float16, bfloat16 and float32 only"
