"""What the user asked for: the arguments as given, and the same resolved against a model."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Literal

import torch
from torch import nn

from autolayout.errors import InputError
from autolayout.report import check_writable

if TYPE_CHECKING:
    from autolayout.pipeline import selection
    from autolayout.pipeline.replay import Saved, SavedPlan

MEASURED = "measured"
AUTO: Final = "auto"
_STRATEGIES = (MEASURED, "channels_last")
CacheWeights = bool | Literal["frozen"]
PlanAfter = float | Literal["auto"] | None


@dataclass(frozen=True)
class Arguments:
    """The arguments of ``autolayout.optimize``, checked as far as is possible without the model.

    Attributes:
        tensorboard: A folder for the profiler's traces of the original and the result.
        profiles: Whether the original and the result are profiled. Only a report that is asked for needs that.
        repeats_effects: Whether code with effects may run many times, in order to profile the whole model.

    Raises:
        TypeError, InputError: For an argument that cannot be used.
    """

    kwargs: Mapping[str, Any] | None = None
    strategy: str = MEASURED
    budget: float | None = None
    cache_weights: CacheWeights = True
    autocast: torch.dtype | None = None
    only: selection.Selectors | None = None
    exclude: selection.Selectors | None = None
    pin: Mapping[selection.Selector, str] | None = None
    plan: Saved | None = None
    report: str | os.PathLike[str] | None = None
    tensorboard: str | None = None
    method: str | None = None
    inplace: bool = False
    plan_after: PlanAfter = AUTO
    compile: bool = False
    profiles: bool = True
    repeats_effects: bool = False

    def __post_init__(self) -> None:
        if self.strategy not in _STRATEGIES:
            raise InputError(f"strategy must be {' or '.join(map(repr, _STRATEGIES))}, not {self.strategy!r}")
        if self.budget is not None and not (isinstance(self.budget, (int, float)) and 0 <= self.budget < math.inf):
            raise InputError(f"budget must be a number of seconds from 0, not {self.budget!r}")
        is_seconds = type(self.plan_after) is not bool and isinstance(self.plan_after, (int, float))
        if self.plan_after not in (AUTO, None) and not (is_seconds and self.plan_after >= 0):  # type: ignore[operator]
            raise InputError(f"plan_after must be a number of seconds from 0, None or 'auto', not {self.plan_after!r}")
        if self.cache_weights not in (True, False, None, "frozen"):
            raise InputError(f"cache_weights must be True, False or 'frozen', not {self.cache_weights!r}")
        if self.autocast not in (None, torch.float16, torch.bfloat16):
            raise InputError(f"autocast must be torch.float16 or torch.bfloat16, not {self.autocast!r}")
        if self.method is not None and not isinstance(self.method, str):
            raise TypeError(f"method= takes a method's name, such as 'decode', not a {type(self.method).__name__}")
        if not isinstance(self.inplace, bool):
            raise TypeError(f"inplace must be True or False, not {self.inplace!r}")
        if not isinstance(self.compile, bool):
            raise TypeError(f"compile must be True or False, not {self.compile!r}")
        if self.plan is not None and (self.only, self.exclude, self.pin) != (None, None, None):
            raise InputError("plan= already decides every layer, so it cannot be combined with only=, exclude= or pin=")
        if self.report is not None:
            check_writable(self.report)

    @property
    def plans_later(self) -> bool:
        """Whether calls are planned as they come."""
        return self.plan_after is not None


@dataclass(frozen=True)
class Settings:
    """The arguments as the stages use them.

    Attributes:
        strategy: ``"measured"``, ``"channels_last"`` or ``"replayed"``.
        budget_s: The seconds that the user allows for timing, or None for the default.
        cache_weights: As in ``optimize``.
        untouchable: The paths of the modules that must stay as written.
        pins: The implementation for each pinned module's path.
        saved: The plan to replay, if any.
        profiles: Whether the original and the result are profiled.
        exports: Where to write the profiler's ``"before"`` and ``"after"`` traces, if anywhere.
        on_demand: Whether this happens in the midst of a program, which must not notice.
        compiles: Whether compiled forms of the plan are tried.
    """

    strategy: str = "channels_last"
    budget_s: float | None = None
    cache_weights: CacheWeights = True
    untouchable: frozenset[str] = frozenset()
    pins: Mapping[str, str] = field(default_factory=dict)
    saved: SavedPlan | None = None
    profiles: bool = True
    exports: Mapping[str, Path] = field(default_factory=dict)
    on_demand: bool = False
    compiles: bool = False

    @property
    def timed(self) -> bool:
        """Whether layers are timed and plans raced."""
        return self.strategy == MEASURED

    @property
    def reads_cache(self) -> bool:
        """Whether earlier measurements may stand in for new ones. A report that was asked for gets its own."""
        return self.timed and not self.profiles


def resolve(arguments: Arguments, model: nn.Module, saved: SavedPlan | None = None) -> Settings:
    """Return the settings for one model. Raises InputError for a selector that does not fit it."""
    from autolayout.pipeline import selection  # not needed before the first plan
    from autolayout.profiling.live import tensorboard_path

    exports = {}
    if arguments.tensorboard:
        exports = {run: tensorboard_path(arguments.tensorboard, run) for run in ("before", "after")}
    return Settings(
        strategy=arguments.strategy if saved is None else "replayed",
        budget_s=arguments.budget,
        cache_weights="frozen" if arguments.cache_weights == "frozen" else bool(arguments.cache_weights),
        untouchable=selection.untouchable(model, arguments.only, arguments.exclude),
        pins=selection.pins(model, arguments.pin),
        saved=saved,
        profiles=arguments.profiles,
        exports=exports,
        compiles=arguments.compile,
    )
