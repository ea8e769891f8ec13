"""What the adapters share."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from autolayout.api import optimize


def check_options(options: Mapping[str, Any]) -> None:
    """Raise TypeError for an unknown option when the adapter is made, not minutes later when the trainer starts."""
    inspect.signature(optimize).bind(None, None, **options)


def optimize_in_place(module: nn.Module, sample: Any, options: Mapping[str, Any], is_first_rank: bool) -> None:
    """Optimize a module in place, since a trainer takes no new one. Each rank plans alone, and the first reports."""
    options = {**options, "inplace": True}
    if not is_first_rank:
        options["report"] = None
    if sample is None:
        options["autocast"] = None  # each call shows its own
    optimize(module, sample, **options)
