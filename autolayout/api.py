"""The functions that users call."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from autolayout.errors import InputError
from autolayout.pipeline import models
from autolayout.pipeline.arguments import AUTO, Arguments, CacheWeights, PlanAfter
from autolayout.pipeline.on_demand import OnDemandPlanner
from autolayout.pipeline.replay import Saved
from autolayout.pipeline.run import run_profile
from autolayout.pipeline.selection import Selector, Selectors
from autolayout.report import Report
from autolayout.rewrite.plan_table import PlanTable, table_of

M = TypeVar("M", bound=nn.Module)


def optimize(
    model: M,
    sample_input: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    strategy: str = "measured",
    budget: float | None = None,
    cache_weights: CacheWeights = True,
    autocast: torch.dtype | None = None,
    only: Selectors | None = None,
    exclude: Selectors | None = None,
    plan: Saved | None = None,
    report: str | os.PathLike[str] | None = None,
    *,
    pin: Mapping[Selector, str] | None = None,
    method: str | None = None,
    inplace: bool = False,
    plan_after: PlanAfter = AUTO,
    compile: bool = False,
) -> M:
    """Return a faster drop-in replacement for ``model``. The two have one state.

    Each kind of call is planned once it has spent enough time in the model's own code. A sample plans its own kind at
    once: inference for a model in eval mode, and a training step and inference for one in train mode. A recording does
    so for each kind of call in it.

    Args:
        model: The module to optimize. Calling it still runs its own code, unless ``inplace`` is true.
        sample_input: What ``autolayout.record`` noted, or one call's arguments. A tuple is positional arguments, a dict
            that fits the method's keywords is keywords, and anything else is the one argument. Without it, nothing is
            planned yet.
        kwargs: Further keyword arguments for the call.
        strategy: ``"measured"`` times the layers and races the result. ``"channels_last"`` converts wherever that is
            legal, with no timing, so it is deterministic. Both are verified.
        budget: Seconds to spend on timing; 10 for inference and 30 for training by default.
        cache_weights: Whether inference may use folded and packed weights, which follow every write. ``"frozen"`` is a
            little faster, and is a promise not to write to the weights through ``.data`` or a pointer, with a fused
            optimizer, or from another process.
        autocast: The dtype that the model will run under. The default follows the caller's autocast state, or the
            recorded one.
        only: Module names, globs or types. Nothing outside them is touched.
        exclude: Module names, globs or types that are not touched.
        plan: A saved report, or its path, whose plan is verified and applied without timing. Nothing is profiled
            either, unless ``report`` is given.
        report: Where to write the HTML report. The JSON and Markdown go beside it.
        pin: A dict from module names, globs or types to the name of the implementation that they must use.
        method: The name of the method to plan. The default is ``forward``, or every method in a recording.
        inplace: Whether to make ``model`` itself the optimized module, so that every reference to it gains. If
            anything fails, it is left untouched.
        plan_after: The seconds that a kind of call may spend in the model's own code before it is planned, or None
            for never. The default weighs that time against what planning would cost.
        compile: Whether to race the plan under ``torch.compile`` too, and use that for the sample's size if it is
            right and faster. It can take minutes.

    Returns:
        An instance of the model's class that is also a ``torch.fx.GraphModule``. ``report_of`` tells what was done.

    Raises:
        TypeError, ValueError: For bad input, with the cause.
        RuntimeError: If the model changed while copies of it were being run.

    Example:
        >>> fast = autolayout.optimize(model)
        >>> fast = autolayout.optimize(model.eval(), torch.randn(8, 3, 224, 224))
        >>> with autolayout.record(pipe.vae) as calls:
        ...     pipe("a prompt")
        >>> autolayout.optimize(pipe.vae, calls, inplace=True)
    """
    arguments = Arguments(
        kwargs=kwargs,
        strategy=strategy,
        budget=budget,
        cache_weights=cache_weights,
        autocast=autocast,
        only=only,
        exclude=exclude,
        pin=pin,
        plan=plan,
        report=report,
        method=method,
        inplace=inplace,
        plan_after=plan_after,
        compile=compile,
        profiles=report is not None,
    )
    return models.optimize(model, sample_input, arguments)


def profile(
    model: nn.Module,
    sample_input: Any,
    kwargs: Mapping[str, Any] | None = None,
    autocast: torch.dtype | None = None,
    report: str | os.PathLike[str] | None = None,
    *,
    method: str | None = None,
) -> Report:
    """Return a report of the transposes in one step of the model's own code.

    Nothing is rewritten, unlike by the command ``autolayout profile``. The arguments and the errors are those of
    ``optimize``, but copies of the whole model run several times, with any effects of their code.
    Of a recording, the costliest call is profiled.
    """
    arguments = Arguments(kwargs, autocast=autocast, report=report, method=method, repeats_effects=True)
    return run_profile(model, sample_input, arguments)


def _plans(model: object) -> PlanTable:
    table = table_of(model)
    if table is None:
        raise InputError(f"this {type(model).__name__} did not come from autolayout.optimize; pass what that returned")
    return table


def report_of(model: nn.Module) -> Report:
    """Return the report of an optimized model's plans so far. Raises ValueError for any other object."""
    table = _plans(model)
    assert isinstance(table.planner, OnDemandPlanner)
    return table.planner.report(table.model)


def fallbacks(model: nn.Module) -> dict[str, int]:
    """Return how many calls ran an optimized model's own code, by reason. Those that wait for a plan count too.

    Raises:
        ValueError: If the model did not come from ``optimize``.
    """
    return dict(_plans(model).log.counts)
