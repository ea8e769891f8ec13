"""Pick, among the graphs of one method of one module, the one whose guards hold."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from autolayout import private
from autolayout.capture.program import GuardFailed
from autolayout.core.arguments import Unsupported, differences, flatten_named
from autolayout.core.locks import REBUILDING
from autolayout.core.monai import tracks_metadata, without_metadata
from autolayout.core.signature import Signature, ignored_parameters, name_arguments
from autolayout.errors import InputError
from autolayout.rewrite import listeners
from autolayout.rewrite.fallbacks import OPTIMIZE_THIS_CALL, Refusal
from autolayout.rewrite.guards import Guards
from autolayout.rewrite.metatensor import restore_metadata
from autolayout.rewrite.methods import MethodStandIn, ModelCall
from autolayout.rewrite.relayout import FirstCall
from autolayout.rewrite.variant import Runner

_NO_GAIN = Refusal("no plan for it was applied (autolayout.report_of(model) says why)", planned=True)
_OTHER_MODE = Refusal("it could be traced in only one of train and eval mode", planned=True)
_AS_IN_FORWARD = Refusal("a checkpoint recomputes a call that ran the model's own code", planned=True)
_OTHER_ARGUMENTS = Refusal("the arguments differ from the sample's")
_HOOKS = Refusal(
    "saved-tensor hooks are active, and they expect the tensors that the model's own code saves",
    "Activation checkpointing keeps the fast path.",
    plannable=False,
)
_ticks = itertools.count(1)


class _Call:
    """One call's arguments, taken apart. Raises Unsupported if a graph cannot take them."""

    __slots__ = ("leaves", "named", "signature", "stripped", "structure")

    def __init__(self, signature: Signature, ignored: frozenset[str], args: tuple, kwargs: dict[str, Any]) -> None:
        self.signature, self.named = signature, name_arguments(signature.positional, args, kwargs)
        self.stripped: dict[int, tuple[Any, torch.Tensor]] = {}
        try:
            self.structure, self.leaves = flatten_named(self.named)
        except Unsupported:
            read = [(name, value) for name, value in self.named if name not in ignored]
            self.named = without_metadata(read, self.stripped)
            self.structure, self.leaves = flatten_named(self.named)

    def spelled_for(self, guards: Guards) -> tuple[tuple, list[Any]]:
        """Return the structure and the leaves, with defaults filled in or left out as in the guards' sample."""
        if tuple([name for name, _ in self.named]) == guards.names:
            return self.structure, self.leaves
        try:
            return flatten_named(self.signature.respell(self.named, guards.names))
        except Unsupported:  # a default that no sample can have held
            return self.structure, self.leaves

    def meta_tensors(self, leaves: list[Any]) -> dict[int, Any]:
        """Return the MetaTensors whose metadata the results may take, by the index of their leaf."""
        originals = {id(plain): original for original, plain in self.stripped.values() if tracks_metadata()}
        return {index: originals[id(leaf)] for index, leaf in enumerate(leaves) if id(leaf) in originals}


class Dispatcher:
    """The graphs of one method of one module.

    Args:
        runners: One for each mode and kind of call.
        previous: The dispatcher that this one replaces, whose guards it takes over.

    Attributes:
        has_whole_graphs: False if each graph is only a part of a larger one, which normally runs instead.
        is_worth_a_warning: False if little is lost when no graph runs, as for a submodule without convolutions.
        observe: If set, it runs a graph in place of the graph's function. Profiling sets it.
    """

    def __init__(self, runners: Sequence[Runner], previous: Dispatcher | None = None) -> None:
        self.base_runners = sorted(runners, key=lambda runner: (not runner.variant.enabled, runner.variant.is_part))
        self.has_whole_graphs = any(not runner.variant.is_part for runner in runners)
        self.is_worth_a_warning = False
        self.observe: Callable[[Runner, list[Any]], Any] | None = None
        self._known: dict[Runner, Guards] = {}
        if previous is not None:
            self._known = {runner: guards for runner, guards in previous._known.items() if runner in runners}
        self._guards: dict[bool, list[Guards]] = {}

    @property
    def runners(self) -> list[Runner]:
        """The runners that it was given, then those that were derived from them for other memory layouts."""
        return self.base_runners + [runner for guards in self._known.values() for runner in guards.layouts.derived]

    def state_changes(self) -> list[str | None]:
        """Return, for each graph, how the Python state now differs from what it was traced under."""
        return [runner.state_guard.problem() for runner in self.base_runners]

    def _prepare(self, method: MethodStandIn) -> None:
        """Read the method and the graphs, on the first call."""
        with REBUILDING:
            if self._guards:
                return
            self._signature, self._ignored = Signature.of(method.__wrapped__), ignored_parameters(method.__wrapped__)
            self._known = {runner: self._known.get(runner) or Guards(runner) for runner in self.base_runners}
            found = list(self._known.values())
            self.is_worth_a_warning = any(map(_is_worth_a_warning, found))
            # Graphs recorded in the caller's grad mode are tried first.
            self._guards = {grad: sorted(found, key=lambda g: g.conditions.grad != grad) for grad in (False, True)}

    def run_graph(
        self,
        method: MethodStandIn,
        args: tuple,
        kwargs: dict[str, Any],
        model_call: ModelCall | None,
        notes: list[Any] | None,
        is_hooked: bool,
    ) -> Any:
        """Return the result of the first graph that takes the call, or a Refusal.

        Args:
            method, args, kwargs: The call.
            model_call: The call of the whole model, which is told if a graph runs.
            notes: In an activation checkpoint, gains what ``repeat`` needs.
            is_hooked: Whether saved-tensor hooks other than a checkpoint's are active.

        Raises:
            InputError: The user has edited a graph, and the call cannot run it.
        """
        if not self._guards:
            self._prepare(method)
        outcome = self._first_result(args, kwargs, model_call, notes, is_hooked)
        if type(outcome) is Refusal and any(runner.edited for runner in self.base_runners):
            raise InputError(
                f"this call would run the model's own code, without your edits to its graph: {outcome.reason}. "
                "Edit the model instead, and optimize it again."
            )
        return outcome

    def candidates(self, method: MethodStandIn, args: tuple, kwargs: dict) -> list[tuple[Guards, list[Any]]]:
        """Return the graphs that were traced for such arguments, each with its leaves. Raises Unsupported."""
        self._prepare(method)
        call = _Call(self._signature, self._ignored, args, kwargs)
        return [(guards, leaves) for guards, _, leaves in self._candidates(call, torch.is_grad_enabled())]

    def _first_result(
        self, args: tuple, kwargs: dict, model_call: ModelCall | None, notes: list[Any] | None, is_hooked: bool
    ) -> Any:
        if (interception := private.interception()) is not None:
            advice = "That expects to see each operator, so call the model outside it."
            return self._unless_unused(Refusal(interception, advice, plannable=False))
        try:
            call = _Call(self._signature, self._ignored, args, kwargs)
        except Unsupported as what:
            advice = "A graph takes plain tensors, numbers, constants and containers."
            return self._unless_unused(Refusal(f"it was passed {what}", advice))
        grad, refusals = torch.is_grad_enabled(), []
        for guards, structure, leaves in self._candidates(call, grad):
            refusal = guards.refusal(leaves, grad)
            if refusal is None and not guards.runner.variant.enabled:
                return _NO_GAIN
            if refusal is None and is_hooked and guards.conditions.grad:
                return _HOOKS
            outcome = refusal or self._try(guards, call, structure, leaves, notes)
            if type(outcome) is not Refusal:
                guards.runner.last_used = next(_ticks)
                if model_call is not None:
                    model_call.ran_a_graph = True
                return outcome
            is_other_mode = guards.conditions.training != guards.runner.module.training
            refusals.append((2 * is_other_mode + (guards.conditions.grad != grad), outcome))
        return self._closest(call, grad, refusals)

    def _unless_unused(self, refusal: Refusal) -> Refusal:
        return refusal if any(runner.variant.enabled for runner in self.base_runners) else _NO_GAIN

    def _candidates(self, call: _Call, grad: bool) -> Iterator[tuple[Guards, tuple, list[Any]]]:
        """Yield the graphs that were traced for such arguments. Those spelled and laid out alike come first."""
        ordered = self._guards[grad]
        for guards in ordered:
            if call.structure == guards.structure:
                yield guards, call.structure, call.leaves
        for guards in ordered:
            if call.structure != guards.structure:
                structure, leaves = call.spelled_for(guards)
                if guards.fits(structure):
                    yield guards, structure, leaves

    def _try(self, guards: Guards, call: _Call, structure: tuple, leaves: list[Any], notes: list[Any] | None) -> Any:
        """Return the result of a graph whose outer guards hold, or a Refusal."""
        if call.stripped and (inputs := call.meta_tensors(leaves)):
            template = guards.metadata_template(inputs)
            if type(template) is Refusal:
                return template
        try:
            function = guards.layouts.function(structure, leaves)
            if notes is not None:
                notes.append((self, guards, function))
            return self.run(guards, function, call, leaves)
        except GuardFailed as failure:
            return guards.explain(failure, leaves)

    def run(self, guards: Guards, function: Callable[..., Any], call: _Call, leaves: list[Any]) -> Any:
        """Run a graph whose guards were asked."""
        module = guards.runner.module
        if self.observe is not None and function is guards.runner.function:
            result = self.observe(guards.runner, leaves)
        else:
            result = function(module, *leaves)
        if listeners.active and not isinstance(function, FirstCall):
            listeners.graph_ran(module, guards.convolutions)
        if call.stripped and (inputs := call.meta_tensors(leaves)):
            restore_metadata(guards.metadata_template(inputs), result, inputs)
        return result

    def _closest(self, call: _Call, grad: bool, refusals: list[tuple[int, Refusal]]) -> Refusal:
        """Return the refusal of the graph that came closest to taking the call. Each is given with its distance."""
        ordered = self._guards[grad]
        is_alone = any(g.runner.variant.alone and g.conditions.grad != grad for g in ordered)
        if is_alone and ordered[0].runner.module.training == grad and ordered[0].conditions.grad != grad:
            return _OTHER_MODE
        if refusals:
            return min(refusals, key=lambda pair: pair[0])[1]
        if not (self.is_worth_a_warning or listeners.active):
            return _OTHER_ARGUMENTS
        defaults = dict(call.signature.defaults)
        fewest = min((differences(call.spelled_for(g)[0], g.structure, defaults) for g in ordered), key=len)
        return Refusal("; ".join(fewest[:3]), OPTIMIZE_THIS_CALL)


def repeat(notes: list[Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run what the forward pass of a checkpoint ran, including any graph that it abandoned half way."""
    for dispatcher, guards, function in notes:
        call = _Call(dispatcher._signature, dispatcher._ignored, args, kwargs)
        try:
            return dispatcher.run(guards, function, call, call.spelled_for(guards)[1])
        except GuardFailed:
            continue
    return _AS_IN_FORWARD


def _is_worth_a_warning(guards: Guards) -> bool:
    return not guards.runner.variant.is_part and bool(guards.convolutions or not guards.program.module)
