"""What the trainers' adapters share: they cannot hand back a new model, and their ranks need one plan."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from autolayout.api import optimize, report_of
from autolayout.errors import InputError
from autolayout.report import Report

# The options that a saved plan does not hold
_REPLAYED_WITH = (
    "kwargs",
    "cache_weights",
    "autocast",
    "method",
    "inplace",
    "plan_after",
)


def check_options(sample: object, options: Mapping[str, Any]) -> None:
    """Raise for bad options when the adapter is made, not minutes later when the trainer starts."""
    inspect.signature(optimize).bind(None, None, **options)
    if sample is None and options:
        raise InputError(f"{', '.join(options)} would have no effect without a sample_input")


def optimize_in_place(
    module: nn.Module, sample: Any, options: Mapping[str, Any], leader: bool, broadcast: Callable[[Any], Any]
) -> Report:
    """Optimize a module in place on every rank, and return its report.

    The leading rank measures, and the others replay its plan. ``broadcast`` returns the leader's argument.
    """
    options = {**options, "inplace": True}
    if leader:
        try:
            fast = optimize(module, sample, **options)
        except BaseException as error:
            broadcast(f"{type(error).__name__}: {error}")  # or the others would wait for ever
            raise
        broadcast(report_of(fast).data)
    else:
        plan = broadcast(None)
        if isinstance(plan, str):
            raise RuntimeError(f"autolayout failed on rank 0 with {plan}")
        kept = {name: options[name] for name in _REPLAYED_WITH if name in options}
        optimize(module, sample, plan=plan, **kept)
    return report_of(module)
