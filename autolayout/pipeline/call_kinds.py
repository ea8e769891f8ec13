"""Sort the calls that run a model's own code into kinds, and decide when a kind has cost enough to be planned."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autolayout import devices
from autolayout.capture.program import values_in
from autolayout.pipeline.arguments import AUTO, PlanAfter
from autolayout.plan.records import INFERENCE, TRAINING
from autolayout.rewrite.fallbacks import Refusal
from autolayout.rewrite.plan_table import InstalledPlan

if TYPE_CHECKING:
    from autolayout.rewrite.dispatcher import Dispatcher

MOST_PLANS = 8  # that one model keeps
_FEWEST_CALLS = 2  # state that does not repeat is never planned
_CALLS_WHEN_DETERMINISTIC = 16
_STEP_OVER_FORWARD = 3  # the backward pass is not seen, and takes about twice as long as the forward pass
# What planning costs: so many seconds for each of the model's modules, and so many of its own steps.
_MEASURING, _REPLAYING = (0.02, 30), (0.007, 4)
_FREE_PLANS = 3  # such as training, validation and one more; after those the threshold doubles with each plan


class CallOutline(NamedTuple):
    """What can be told of a call without looking at any guard."""

    method: str
    training: bool
    grad: bool
    autocast: tuple[torch.dtype | None, ...]
    tensors: frozenset[tuple[torch.dtype, int]]  # their dtypes and ranks

    @classmethod
    def of(cls, method: str, training: bool, args: tuple, kwargs: dict[str, Any]) -> CallOutline:
        """Return the outline of a call that is made now."""
        tensors = [value for value in values_in((args, kwargs)) if isinstance(value, torch.Tensor)]
        autocast = tuple(devices.of(name).ambient_autocast() for name in devices.TYPES)
        return cls(method, training, torch.is_grad_enabled(), autocast, frozenset((t.dtype, t.dim()) for t in tensors))

    @property
    def mode(self) -> str:
        """The mode that it will most likely be planned for."""
        return TRAINING if self.grad else INFERENCE


class CallKind(NamedTuple):
    """Calls that one plan would serve: they have one outline, and the same graphs refused them for the same reasons."""

    outline: CallOutline
    refusal: Refusal  # of the model's own method
    misses: frozenset[Refusal]  # of its submodules


@dataclass(eq=False)
class KindHistory:
    """The calls of one kind so far.

    Attributes:
        calls, seconds: How many ran the model's own code, and for how long.
        states: For each submodule that refused the latest, how its Python state differed from its graphs'.
        is_fine: Whether they ran as planned, and are only counted in order to be watched again.
        calls_when_planned: Once planning has been tried, how many had begun by then. Any further ones will stay slow.
        plan: What that gave.
        may_measure: Whether they have cost enough for a new plan, and not only for one from the cache on disk.
        cached: By the shapes of a call's tensors, whether that cache has a plan for it.
    """

    calls: int = 0
    seconds: float = 0.0
    states: dict[Dispatcher, Hashable] = field(default_factory=dict)
    is_fine: bool = False
    calls_when_planned: int | None = None
    plan: InstalledPlan | None = None
    may_measure: bool = False
    cached: dict[Hashable, bool] = field(default_factory=dict)

    def is_state_unchanged(self) -> bool:
        """Return whether the next call with this outline would meet the same state as the latest did."""
        return all(tuple(dispatcher.state_changes()) == state for dispatcher, state in self.states.items())


def is_worth_planning(
    history: KindHistory, grad: bool, plan_after: PlanAfter, modules: int, plans_made: int, is_cached: bool
) -> bool:
    """Return whether a kind of call should be planned at its next call.

    By default that is once it has taken as long as planning would. A program then never takes much more than twice as
    long as with the best choice in hindsight, and a long one gains nearly all. With deterministic algorithms on, calls
    are counted instead, so that each run of the program plans at the same moment.

    Args:
        history: Its calls so far.
        grad: Whether gradients are enabled in them.
        plan_after: As in ``optimize``.
        modules: The number of the model's modules.
        plans_made: How many plans the model has been given on demand.
        is_cached: Whether a plan for it is stored, and only has to be replayed.
    """
    if plan_after is None or history.calls < _FEWEST_CALLS << max(plans_made + 1 - MOST_PLANS, 0):
        return False
    if torch.are_deterministic_algorithms_enabled():
        return plan_after == 0 or history.calls >= _CALLS_WHEN_DETERMINISTIC << max(plans_made + 1 - _FREE_PLANS, 0)
    if plan_after != AUTO:
        return history.seconds >= plan_after
    spent_s = history.seconds * (_STEP_OVER_FORWARD if grad else 1)
    module_s, steps = _REPLAYING if is_cached else _MEASURING
    cost_s = module_s * modules + steps * spent_s / history.calls
    return spent_s >= cost_s * 2 ** max(plans_made + 1 - _FREE_PLANS, 0)
