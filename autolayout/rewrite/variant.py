"""A Program with its plan, and the same bound to a live module."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import fx, nn

from autolayout.capture.meta_run import nodes_to_run_on_meta, run_on_meta
from autolayout.capture.program import GuardFailed, Program, tensor_meta
from autolayout.core.locks import REBUILDING
from autolayout.errors import InputError
from autolayout.guards.state_guard import Identities, StateGuard
from autolayout.implementations import registered
from autolayout.layers.candidates import choices_for, cut, refusal
from autolayout.layers.code import compile_graph, with_ancestors
from autolayout.layers.partition import Layer, Partition
from autolayout.plan.decide import legalize
from autolayout.plan.records import AS_WRITTEN, TORCH, Choice, Choices
from autolayout.rewrite.emit import Emitted, emit
from autolayout.weights.cache import CacheMode, WeightCache

logger = logging.getLogger(__name__)

_REMEMBERED_SHAPES = 512
_SAMPLE_SIZE_ONLY = (
    "its plan was slower than the original at another size, so it is used at the sample's size only; "
    "optimize it for this size too"
)


class Executor(Protocol):
    """Runs a graph in another way than as generated Python."""

    def bind(self, runner: Runner, uncompiled: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to run in place of a runner's function."""


@dataclass(frozen=True, eq=False)
class Variant:
    """A Program and its plan, as plain data. Copies of a model share it.

    Attributes:
        program: The captured graph.
        choices: How each layer is computed.
        implementations: The names of those that cut the graph into layers.
        cache_weights: True, False or ``"frozen"``.
        enabled: False where the module's own code is the right thing to run, so that this counts as no fallback.
        is_part: Whether it is part of a larger graph, which normally runs instead.
        untouchable: The paths of the modules that must stay as written.
        alone: The module has a graph in only one of train and eval mode. In the other, it runs its own code and
            counts no fallback.
        shapes: If set, it runs only when its tensor inputs have these shapes.
        executor: Its compiled form, if it has one.
    """

    program: Program
    choices: Choices
    implementations: tuple[str, ...]
    cache_weights: CacheMode = True
    enabled: bool = True
    is_part: bool = False
    untouchable: frozenset[str] = frozenset()
    alone: bool = False
    shapes: tuple[tuple[int, ...], ...] | None = None
    executor: Executor | None = None


def _usable(partition: Partition, layer: Layer, choice: Choice, module: nn.Module, cache: WeightCache) -> Choice:
    """Return the stored choice or, if that is unavailable now, the first default that accepts the layer."""
    defaults = [
        Choice(other.layout, other.implementation, reconvert=True)
        for other in choices_for(layer)
        if other.layout == choice.layout
        and other.implementation in layer.matches
        and layer.matches[other.implementation][0].default
    ]
    if choice.implementation == TORCH:
        defaults = [other for other in defaults if layer.matches[other.implementation][0].supersedes]
    for option in (choice, *defaults, Choice(choice.layout, TORCH, reconvert=True)):
        reason = refusal(partition, layer, option, module, cache)
        if reason is None:
            return option
        logger.debug("%s cannot run %s: %s", option.implementation, layer.name, reason)
    return AS_WRITTEN


def _unknown_to_kernels(partition: Partition, choices: Choices, module: nn.Module) -> list[str]:
    """Return the paths of the tensors that only torch's own operators read, such as a detector's anchors.

    The graph looks these up in each call, so they may be replaced without building it anew.
    """
    kernels = [layer for layer in partition.layers if choices.get(layer.name, AS_WRITTEN).implementation != TORCH]
    read = [value for layer in kernels for node in layer.nodes for value in node.all_input_nodes]
    constants = with_ancestors(partition.analysis, filter(partition.analysis.is_fixed, read))
    attributes = partition.program.graph.find_nodes(op="get_attr")
    values = {node: attrgetter(str(node.target))(module) for node in attributes}
    held = [values[node] for node in constants if node in values]
    if not all(isinstance(value, torch.Tensor) for value in held):  # a container may hold any of them
        return []
    ids = set(map(id, held))
    return [str(node.target) for node in attributes if tensor_meta(node) is not None and id(values[node]) not in ids]


class Runner:
    """Runs a Variant on one module.

    Attributes:
        function: Takes the module and a call's leaves. It exists once the graph has been emitted.
        edited: Whether ``function`` runs a graph that the user has edited.
        last_used: Higher for a runner that ran more recently.
        lowered: Its forms for ``torch.compile``, one for each set of memory layouts.
    """

    def __init__(self, variant: Variant, module: nn.Module) -> None:
        self.variant, self.module, self.conditions = variant, module, variant.program.conditions
        self.state_guard = StateGuard(module, self.conditions.assumptions)
        self.function: Callable[..., Any]
        self.edited = False
        self.last_used = 0
        self.lowered: list[Any] = []
        # Those of the time it was planned, even if one is unregistered before the graph is first needed.
        self._implementations = [entry for entry in registered() if entry.name in variant.implementations]
        self._verdicts: dict[tuple, str | None] = {}
        self._revision = 0
        self._held: Identities | None = None  # what the kernels may hold on to, at that revision
        self._replaceable: list[str] = []
        self._emitted: Emitted | None = None
        self._code = ""
        self._early_guards: list[fx.Node] = []
        self._captured: list[WeightCache] = []  # of earlier graphs, which a CUDA graph may still read

    @property
    def emitted(self) -> Emitted:
        """The rewritten graph. If the variant is disabled, it shows the operations as written."""
        if self._emitted is None:
            with REBUILDING:
                if self._emitted is None:
                    self._emit()
        assert self._emitted is not None
        return self._emitted

    @property
    def cache(self) -> WeightCache | None:
        """The graph's derived weights, or None if it has not been emitted."""
        return None if self._emitted is None else self._emitted.cache

    def usable_plan(self) -> tuple[Partition, Choices]:
        """Return the graph's layers, and as much of the plan as can run here and now."""
        variant, module = self.variant, self.module
        partition = cut(variant.program, self._implementations, module, variant.untouchable, variant.cache_weights)
        probe = WeightCache(module, variant.cache_weights)
        wanted = {}
        for layer in partition.layers if variant.enabled else ():
            choice = variant.choices.get(layer.name, AS_WRITTEN)
            if choice != AS_WRITTEN and (usable := _usable(partition, layer, choice, module, probe)) != AS_WRITTEN:
                wanted[layer.name] = usable
        return partition, legalize(wanted, partition.values())

    def _emit(self) -> None:
        variant, module = self.variant, self.module
        partition, choices = self.usable_plan()
        emitted = emit(partition, choices, module, variant.cache_weights)
        self.function, self._code = compile_graph(emitted.graph)
        if variant.executor is not None:
            self.function = variant.executor.bind(self, self.function)
        self._early_guards = nodes_to_run_on_meta(variant.program)
        self._replaceable = _unknown_to_kernels(partition, choices, module)
        self._revision, self._held, self._emitted = self.state_guard.revision, self._held_now(), emitted

    def _held_now(self) -> Identities:
        return self.state_guard.identities_without([attrgetter(path)(self.module) for path in self._replaceable])

    def _emit_again(self) -> None:
        """Build the kernels anew after a tensor or a module was replaced, since they may hold on to the old one."""
        if self.edited:
            raise InputError(
                "a weight or a submodule was replaced, and the graph cannot be rebuilt with your edits to it. "
                "Edit the model instead, and optimize it again."
            )
        cache = self.emitted.cache
        if cache.is_captured:
            self._captured.append(cache)
        cache.clear()
        self._emit()

    def recompile(self, graph: fx.Graph | None = None) -> None:
        """Run the emitted graph as it is now, or another graph with the same inputs in its place."""
        emitted = self.emitted
        if graph is not None:
            self._emitted = emitted = Emitted(graph, emitted.cache, emitted.conversions)
        function, code = compile_graph(emitted.graph)
        self.edited = self.edited or code != self._code

        def refreshed(*inputs: Any) -> Any:
            emitted.cache()  # an edit may have removed the graph's own call
            return function(*inputs)

        self.function = refreshed if self.edited else function

    def drop_weights(self) -> None:
        """Free the derived weights. The next call derives them again."""
        if self._emitted is not None:
            self._emitted.cache.clear()
        for lowered in self.lowered:
            lowered.drop_weights()

    def nbytes(self) -> int:
        """Return the size of the derived weights."""
        return 0 if self._emitted is None else self._emitted.cache.nbytes()

    def prepare(self, leaves: list[Any]) -> Callable[..., Any]:
        """Return the function to call with the module and the leaves.

        Raises:
            GuardFailed: If the leaves are known not to fit.
        """
        shapes = self.variant.shapes
        if shapes is not None and tuple([leaf.shape for leaf in leaves if isinstance(leaf, torch.Tensor)]) != shapes:
            raise GuardFailed(_SAMPLE_SIZE_ONLY)
        if self._emitted is None or self._revision != self.state_guard.revision:
            self._follow_replacements()
        if self._early_guards:
            key = tuple([getattr(leaf, "shape", leaf) for leaf in leaves])
            verdict = self._verdicts.get(key, "")
            if verdict == "":
                verdict = self._run_on_meta(key, leaves)
            if verdict is not None:
                raise GuardFailed(verdict)
        return self.function

    def _follow_replacements(self) -> None:
        with REBUILDING:
            if self._emitted is None:
                self._emit()
            elif self._revision != 0 and self._held != self._held_now():
                self._emit_again()
            self._revision, self._held = self.state_guard.revision, self._held_now()

    def _run_on_meta(self, key: tuple, leaves: list[Any]) -> str | None:
        verdict = None
        try:
            run_on_meta(self._early_guards, self.module, leaves)
        except GuardFailed as failure:
            verdict = str(failure)
        if len(self._verdicts) > _REMEMBERED_SHAPES:
            self._verdicts.clear()
        self._verdicts[key] = verdict
        return verdict
