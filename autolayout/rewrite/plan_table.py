"""An optimized model's plans, and the one path that each of its calls takes.

A call whose guards hold runs its graph. Any other runs the model's own code, in which submodules may run theirs, and
goes to the planner, which may add a plan for it.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from autolayout import private
from autolayout.core.locks import REBUILDING
from autolayout.core.modules import original_of
from autolayout.guards.fast_check import FastCheck
from autolayout.rewrite import listeners, saved_tensors
from autolayout.rewrite.fallbacks import FallbackLog, Refusal
from autolayout.rewrite.methods import MethodStandIn, ModelCall, current_call, install_stand_in, own_code_only

if TYPE_CHECKING:
    from autolayout.rewrite.dispatcher import Dispatcher
    from autolayout.rewrite.variant import Runner, Variant

TABLE = "_autolayout_plans"  # on an optimized model's class
NO_PLAN = Refusal("no plan has been made for this kind of call")
_FILLS_CACHES = "it was the first call, which fills the caches that the graph reads"
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True, eq=False)
class InstalledPlan:
    """The result of planning once. Copies of a model share it.

    Attributes:
        variants: The graphs, with how each of their layers is computed.
        methods: The model's methods that were planned.
        untraced: The paths of the modules that are known to stay in Python.
        record: The JSON report.
        fills_caches: Whether its graphs fit only after a first call of the model's own code has filled some caches.
    """

    variants: tuple[Variant, ...]
    methods: frozenset[str] = frozenset({"forward"})
    untraced: frozenset[str] = frozenset()
    record: dict[str, Any] | None = None
    fills_caches: bool = False


class Planner(Protocol):
    """Decides which of the calls that run the model's own code get a plan, and makes it."""

    @property
    def is_planning(self) -> bool:
        """Whether any further plan may be made."""

    def run(self, table: PlanTable, method: MethodStandIn, refusal: Refusal, args: tuple, kwargs: dict) -> Any:
        """Run the model's own code, and return its result."""

    def wait_if_asked(self) -> None:
        """Wait for a plan that another thread is making, if the user prefers that to a slow call."""

    def copy(self) -> Planner:
        """Return the planner for a copy of the model."""

    def stored(self, table: PlanTable) -> dict[str, Any]:
        """Return what a pickle keeps besides the model."""


class PlanTable:
    """The plans of one model.

    Args:
        model: An instance of the user's own class.
        planner: What makes further plans. Throwaway copies have none.
        in_place: Whether submodules run their graphs also when they are called apart from the model.

    Attributes:
        plans: The newest first, which is the order in which their guards are tried.
        log: The count of calls that ran the model's own code.
    """

    def __init__(self, model: nn.Module, planner: Planner | None = None, in_place: bool = False) -> None:
        self.model, self.planner, self.in_place = model, planner, in_place
        self.plans: tuple[InstalledPlan, ...] = ()
        self.log = FallbackLog()
        self.dispatchers: dict[tuple[int, str], Dispatcher] = {}
        self.fx_state: dict[str, Any] = {}  # what a GraphModule would keep among its attributes
        self._unplanned: dict[int, nn.Module] = {}  # convolutions that no plan knows of
        self._tree: FastCheck | None = None  # holds while the submodules' stand-ins are up to date
        self._calls_submodules = self._has_empty_caches = False

    def set_plans(self, plans: Sequence[InstalledPlan]) -> None:
        """Use these plans from the next call on. Those that were in use keep their prepacked weights."""
        from autolayout.rewrite.dispatcher import Dispatcher  # not needed before the first plan
        from autolayout.rewrite.variant import Runner

        known = {runner.variant: runner for found in self.dispatchers.values() for runner in found.base_runners}
        groups: dict[tuple[int, str], list[Runner]] = defaultdict(list)
        for variant in (variant for plan in plans for variant in plan.variants):
            with contextlib.suppress(AttributeError):  # the submodule has been removed since
                module = original_of(self.model.get_submodule(variant.program.module))
                runner = known.get(variant)
                if runner is None or runner.module is not module:
                    runner = Runner(variant, module)
                groups[id(module), variant.program.method].append(runner)
        with REBUILDING:
            self.dispatchers = {key: Dispatcher(runners, self.dispatchers.get(key)) for key, runners in groups.items()}
            self._has_empty_caches |= any(plan.fills_caches and plan not in self.plans for plan in plans)
            self.plans, self._tree = tuple(plans), None
            self._calls_submodules = any(v.program.module and not v.is_part for plan in plans for v in plan.variants)
        if self.in_place and plans:
            self._install_stand_ins()

    def dispatcher(self, method: str = "forward") -> Dispatcher | None:
        """Return the graphs of one of the model's own methods, if it has any."""
        return self.dispatchers.get((id(self.model), method))

    def runners(self) -> Iterator[Runner]:
        """Yield the runners of all graphs."""
        for dispatcher in self.dispatchers.values():
            yield from dispatcher.runners

    def drop_weights(self) -> None:
        """Free the prepacked weights. The next call makes them again."""
        for runner in self.runners():
            runner.drop_weights()

    def prepare_submodules(self) -> None:
        """Let submodules run their graphs, now that the model's own code is about to call them."""
        if self._tree is None or not self._tree.holds():
            self._install_stand_ins()

    def _install_stand_ins(self) -> None:
        """Stand in for ``forward`` in each submodule that has graphs, and in each convolution that no plan knows of.

        The latter tell when a new layer or another branch needs a plan. A model that is one graph needs neither until
        it runs its own code, and is left untouched until then.
        """
        tree, complete = FastCheck(), True
        unplanned: dict[int, nn.Module] = {}
        untraced = {path for plan in self.plans for path in plan.untraced}
        covered: set[int] = set()
        with REBUILDING:
            for path, found in self.model.named_modules():
                module = original_of(found)
                if isinstance(module._modules, dict):  # TorchScript's is not, and cannot change
                    tree.table_or_empty(module._modules)
                dispatcher = self.dispatchers.get((id(module), "forward")) if path else None
                if dispatcher is not None and dispatcher.has_whole_graphs:
                    covered.update(map(id, module.modules()))
                is_new = path and id(found) not in covered and path not in untraced
                if is_new and isinstance(module, _CONVOLUTIONS) and self.is_planning:
                    unplanned[id(module)] = module
                if dispatcher is not None or id(module) in unplanned:
                    complete &= install_stand_in(module, "forward", self if self.in_place else None)
            tree.close()
            self._unplanned, self._tree = unplanned, tree if complete else None

    @property
    def is_planning(self) -> bool:
        """Whether further kinds of call may get a plan."""
        return self.planner is not None and self.planner.is_planning

    def has_graphs_for(self, method: MethodStandIn) -> bool:
        """Return whether a submodule's calls are this table's business."""
        return (id(method.original), method.name) in self.dispatchers or id(method.original) in self._unplanned

    def call_model(self, method: MethodStandIn, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run a call of one of the model's own methods."""
        call, outer = ModelCall(self), current_call.get()
        if self.planner is not None and outer is None:
            self.planner.wait_if_asked()
        if self._calls_submodules:
            self.prepare_submodules()
        token = current_call.set(call)
        try:
            outcome = self._run_graph(method, args, kwargs, outer, call)
            if type(outcome) is not Refusal:
                return outcome
            if outcome.planned:
                return listeners.run_outside_graph(outcome.reason, method.run_own_code, args, kwargs)
            if self._has_empty_caches and not torch.is_grad_enabled():
                self._has_empty_caches = False
                with own_code_only():
                    return listeners.run_outside_graph(_FILLS_CACHES, method.run_own_code, args, kwargs)
            if self.plans or method.name != "forward":
                self.prepare_submodules()
            if self.planner is not None and self.planner.is_planning and outcome.plannable:
                return self.planner.run(self, method, outcome, args, kwargs)
            if outcome is not NO_PLAN:
                self.log.add(outcome)
            return self.run_own_code(method, outcome, args, kwargs)
        finally:
            current_call.reset(token)
            if outer is not None and outer.plans is self:
                outer.ran_a_graph |= call.ran_a_graph

    def run_own_code(self, method: MethodStandIn, refusal: Refusal, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run a method as the user wrote it, and let ``coverage`` know why."""
        if refusal is NO_PLAN and self.plans:  # the report may say which module stays in Python
            return method.run_own_code(*args, **kwargs)
        return listeners.run_outside_graph(refusal.reason, method.run_own_code, args, kwargs)

    def call_submodule(self, method: MethodStandIn, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run a call of a submodule's ``forward``."""
        outer = current_call.get()
        call = outer if outer is not None and outer.plans is self else None
        outcome = self._run_graph(method, args, kwargs, outer, call)
        if type(outcome) is not Refusal:
            return outcome
        dispatcher = self.dispatchers.get((id(method.original), method.name))
        if not outcome.planned and (dispatcher is None or dispatcher.has_whole_graphs):
            may_be_planned = call is not None and outcome.plannable and self.is_planning
            if call is not None and may_be_planned:
                call.misses[outcome] = dispatcher
            if dispatcher is not None and (dispatcher.is_worth_a_warning or self.log.raises):
                self.log.add(outcome, warn=not may_be_planned)
        return self.run_own_code(method, outcome, args, kwargs)

    def _run_graph(
        self, method: MethodStandIn, args: tuple, kwargs: dict, outer: ModelCall | None, call: ModelCall | None
    ) -> Any:
        """Return the result of a graph that takes the call, or a Refusal.

        Args:
            outer: The call of an optimized model that this one is made in.
            call: The call of this model that it counts for.
        """
        key, notes = (id(method.original), method.name), None
        hook = private.pack_hook() if torch.is_grad_enabled() else None
        checkpoint = None if hook is None else saved_tensors.checkpoint_of(hook)
        if checkpoint is not None:
            inside = outer.checkpoint[1] if outer is not None and outer.checkpoint[0] is checkpoint.region else None
            place, notes = checkpoint.notes((key, inside))
            if call is not None and call is not outer:
                call.checkpoint = checkpoint.region, place
            if checkpoint.is_recomputing:
                from autolayout.rewrite.dispatcher import repeat

                return repeat(notes, args, kwargs)
        dispatcher = self.dispatchers.get(key)
        if dispatcher is None:
            return NO_PLAN
        return dispatcher.run_graph(method, args, kwargs, call, notes, hook is not None and notes is None)


def table_of(model: object) -> PlanTable | None:
    """Return the plans of an optimized model, or None for any other object."""
    return getattr(type(model), TABLE, None) if isinstance(model, nn.Module) else None
