"""The methods of an optimized module: run a graph whose guards hold, or else the module's own code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from autolayout import private
from autolayout.capture.program import GuardFailed
from autolayout.core.arguments import Unsupported, differences, flatten_named
from autolayout.core.locks import REBUILDING
from autolayout.core.modules import Replacement
from autolayout.core.monai import tracks_metadata, without_metadata
from autolayout.core.signature import Signature, ignored_parameters, name_arguments
from autolayout.rewrite import listeners, saved_tensors, storage
from autolayout.rewrite.guards import Guards
from autolayout.rewrite.metatensor import restore_metadata
from autolayout.rewrite.refusal import OPTIMIZE_THIS_CALL, FallbackLog, Refusal
from autolayout.rewrite.relayout import FirstCall
from autolayout.rewrite.variant import Runner, Variant

# Pickles from 0.1.0 look for FallbackLog here.
__all__ = ["Dispatcher", "FallbackLog", "attach", "dispatcher_of", "dispatchers_of"]

_TABLE = "_autolayout_dispatchers"
_METHOD_ATTRIBUTES = ("__name__", "__qualname__", "__code__", "__func__", "__self__", "__annotations__", "__globals__")

_NO_GAIN = Refusal("no plan for it was applied (autolayout.report_of(model) says why)", planned=True)
_OTHER_MODE = Refusal("it could be traced in only one of train and eval mode", planned=True)
_AS_IN_FORWARD = Refusal("a checkpoint recomputes a call that ran the model's own code", planned=True)
_OTHER_ARGUMENTS = Refusal("the arguments differ from the sample's")
_HOOKS = Refusal(
    "saved-tensor hooks are active, and they expect the tensors that the model's own code saves",
    "Activation checkpointing keeps the fast path.",
)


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

    def spelled_for(self, gate: Guards) -> tuple[tuple, list[Any]]:
        """Return the structure and the leaves, with defaults filled in or left out as in the gate's sample."""
        if tuple([name for name, _ in self.named]) == gate.names:
            return self.structure, self.leaves
        try:
            return flatten_named(self.signature.respell(self.named, gate.names))
        except Unsupported:  # a default that no sample can have held
            return self.structure, self.leaves

    def meta_tensors(self, leaves: list[Any]) -> dict[int, Any]:
        """Return the MetaTensors whose metadata the results may take, by the index of their leaf."""
        originals = {id(plain): original for original, plain in self.stripped.values() if tracks_metadata()}
        return {index: originals[id(leaf)] for index, leaf in enumerate(leaves) if id(leaf) in originals}


class _Table(Replacement):
    """A module's dispatchers by method. They are found here, because other code may wrap the methods themselves."""

    __slots__ = ("by_method",)
    own_forward = None

    def __init__(self, by_method: dict[str, Dispatcher]) -> None:
        self.by_method = by_method

    def __reduce__(self) -> tuple:
        return _Table, ({},), (None, {"by_method": self.by_method})


class Dispatcher(Replacement):
    """Installed as an instance's method, so the module keeps its class, its hooks and its place in the tree.

    Attributes:
        own_forward: The instance attribute that it replaced, or None if the method is the class's.
        variants: The planned graphs, one for each mode and kind of call.
        runners: One for each variant, then any that were derived for other memory layouts.
        observe: If set, it runs a graph in place of the graph's function. Profiling sets it.
    """

    def __init__(self, module: nn.Module, variants: Sequence[Variant], log: FallbackLog) -> None:
        method = variants[0].program.method if variants else "forward"
        state = vars(module)
        own = state.get(method)
        self._bind(module, method, own.own_forward if isinstance(own, Replacement) else own, variants, log)
        by_method = {other.method: other for other in dispatchers_of(module)} | {method: self}
        state.update({method: self, _TABLE: _Table(by_method), private.REPLICATE: self.replicate})

    def _bind(self, module: nn.Module, method: str, own: Any, variants: Sequence[Variant], log: FallbackLog) -> None:
        self.module, self.method, self.own_forward, self.log = module, method, own, log
        self.variants = list(variants)
        self.runners = [Runner(variant, module) for variant in variants]
        self.active = any(variant.enabled for variant in variants)
        self.observe: Callable[[Runner, list[Any]], Any] | None = None
        self._gates: dict[bool, list[Guards]] = {}

    def _prepare(self) -> None:
        """Read the method and the graphs, on the first call."""
        with REBUILDING:
            if self._gates:
                return
            self._signature, self._ignored = Signature.of(self.__wrapped__), ignored_parameters(self.__wrapped__)
            gates = [Guards(runner, self.runners) for runner in self.runners]
            self._reports = any(map(_is_worth_a_warning, gates))
            # Graphs recorded in the caller's grad mode are tried first.
            self._gates = {grad: sorted(gates, key=lambda gate: gate.conditions.grad != grad) for grad in (False, True)}

    @property
    def __wrapped__(self) -> Any:
        return self.own_forward or getattr(type(self.module), self.method).__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        # Exporters and trainers inspect forward as if it were the bound method.
        if name in _METHOD_ATTRIBUTES:
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Compilers and exporters choose their own kernels, and must not see private operators.
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            outcome = self._run_graph(args, kwargs) if self.active else _NO_GAIN
            if type(outcome) is not Refusal:
                return outcome
            if not outcome.planned and self._reports:
                self.log.add(outcome.reason, outcome.advice)
            if listeners.active:
                return listeners.because(outcome.reason, self.__wrapped__, *args, **kwargs)
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    def _run_graph(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Return the result of the first graph that takes the call, or a Refusal."""
        grad = torch.is_grad_enabled()
        hook = private.pack_hook() if grad else None
        notes, recomputing = None, False
        if hook is not None:
            notes, recomputing = saved_tensors.checkpoint_notes(hook, self) or (None, False)
        if not self._gates:
            self._prepare()
        try:
            call = _Call(self._signature, self._ignored, args, kwargs)
        except Unsupported as what:
            return Refusal(f"it was passed {what}", "A graph takes plain tensors, numbers, constants and containers.")
        if recomputing:
            return self._repeat(call, notes or [])
        if (interception := private.interception()) is not None:
            return Refusal(interception, "That expects to see each operator, so call the model outside it.")
        refusals = []
        for gate, structure, leaves in self._candidates(call, grad):
            refusal = gate.refusal(leaves, grad)
            if refusal is None and not gate.runner.variant.enabled:
                return _NO_GAIN
            if refusal is None and hook is not None and notes is None and gate.conditions.grad:
                return _HOOKS
            outcome = refusal or self._try(gate, call, structure, leaves, notes)
            if type(outcome) is not Refusal:
                return outcome
            refusals.append(outcome)
        return self._closest(call, grad, refusals)

    def _candidates(self, call: _Call, grad: bool) -> Iterator[tuple[Guards, tuple, list[Any]]]:
        """Yield the graphs that were traced for such arguments. Those spelled and laid out alike come first."""
        gates = self._gates[grad]
        for gate in gates:
            if call.structure == gate.structure:
                yield gate, call.structure, call.leaves
        for gate in gates:
            if call.structure != gate.structure:
                structure, leaves = call.spelled_for(gate)
                if gate.fits(structure):
                    yield gate, structure, leaves

    def _try(self, gate: Guards, call: _Call, structure: tuple, leaves: list[Any], notes: list[Any] | None) -> Any:
        """Return the result of a graph whose outer guards hold, or a Refusal."""
        if call.stripped and (inputs := call.meta_tensors(leaves)):
            template = gate.metadata_template(inputs)
            if type(template) is Refusal:
                return template
        try:
            function = gate.layouts.function(structure, leaves)
            if notes is not None:
                notes.append((gate, function))
            return self._run(gate, function, call, leaves)
        except GuardFailed as failure:
            return gate.explain(failure, leaves)

    def _run(self, gate: Guards, function: Callable[..., Any], call: _Call, leaves: list[Any]) -> Any:
        if self.observe is not None and function is gate.runner.function:
            result = self.observe(gate.runner, leaves)
        else:
            result = function(self.module, *leaves)
        if listeners.active and not isinstance(function, FirstCall):
            listeners.graph_ran(self.module, gate.convolutions)
        if call.stripped and (inputs := call.meta_tensors(leaves)):
            restore_metadata(gate.metadata_template(inputs), result, inputs)
        return result

    def _repeat(self, call: _Call, notes: list[Any]) -> Any:
        """Run what the forward pass of a checkpoint ran, including any graph that it abandoned half way."""
        for gate, function in notes:
            try:
                return self._run(gate, function, call, call.spelled_for(gate)[1])
            except GuardFailed:
                continue
        return _AS_IN_FORWARD

    def _closest(self, call: _Call, grad: bool, refusals: list[Refusal]) -> Refusal:
        """Return the refusal of the graph that came closest to taking the call."""
        gates = self._gates[grad]
        if any(g.runner.variant.alone and g.conditions.grad != grad for g in gates) and self.module.training == grad:
            return _OTHER_MODE
        if refusals:
            return refusals[0]
        if not (self._reports or listeners.active):
            return _OTHER_ARGUMENTS
        defaults = dict(call.signature.defaults)
        fewest = min((differences(call.spelled_for(gate)[0], gate.structure, defaults) for gate in gates), key=len)
        return Refusal("; ".join(fewest[:3]), OPTIMIZE_THIS_CALL)

    def replicate(self) -> nn.Module:
        """Return a replica for DataParallel. It holds other weights, on another device, and runs its own code."""
        replica = getattr(type(self.module), private.REPLICATE)(self.module)
        for dispatcher in dispatchers_of(self.module):
            dispatcher.remove(replica)
        return replica

    def remove(self, module: nn.Module | None = None) -> None:
        """Give the module, or a shallow copy of it, its own method back."""
        state = vars(self.module if module is None else module)
        self.active = self.active and module is not None  # other code may have wrapped it, and still call it
        if state.get(self.method) is self and self.own_forward is None:
            del state[self.method]
        elif state.get(self.method) is self:
            state[self.method] = self.own_forward
        state.pop(private.REPLICATE, None)
        table = state.pop(_TABLE, _Table({}))
        others = {method: other for method, other in table.by_method.items() if other is not self}
        if others:
            state.update({_TABLE: _Table(others), private.REPLICATE: next(iter(others.values())).replicate})

    def __getstate__(self) -> dict[str, Any]:
        state = {"module": self.module, "method": self.method, "own_forward": self.own_forward, "log": self.log}
        return {**state, "variants": storage.Stored(self.variants)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The module may still be empty here, so nothing may look inside it yet.
        method = state.get("method", "forward")
        self._bind(state["module"], method, state["own_forward"], state["variants"].variants, state["log"])


def _is_worth_a_warning(gate: Guards) -> bool:
    """Return False for a part of a larger graph, and for a submodule without convolutions, which has little to lose."""
    return not gate.runner.variant.is_part and bool(gate.convolutions or not gate.program.module)


def attach(model: nn.Module, variants: Sequence[Variant], log: FallbackLog) -> None:
    """Install a dispatcher for each module and method that the variants stand for, in place of any earlier one."""
    groups = defaultdict(list)
    for variant in variants:
        groups[variant.program.module, variant.program.method].append(variant)
    for (path, _), own in groups.items():
        Dispatcher(model.get_submodule(path), own, log)


def dispatchers_of(module: nn.Module) -> list[Dispatcher]:
    """Return the dispatchers of a module's own methods, without those of its submodules."""
    state = vars(module)
    if _TABLE in state:
        found = list(state[_TABLE].by_method.values())
    else:  # pickles from 0.1.0 have no table
        found = [getattr(state.get(private.REPLICATE), "__self__", None)]
    return [dispatcher for dispatcher in found if isinstance(dispatcher, Dispatcher) and dispatcher.module is module]


def dispatcher_of(module: nn.Module, method: str = "forward") -> Dispatcher | None:
    """Return the dispatcher of one method of a module, or None if it has none."""
    return next((dispatcher for dispatcher in dispatchers_of(module) if dispatcher.method == method), None)
