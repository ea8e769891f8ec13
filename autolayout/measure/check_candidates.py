"""Run one layer's candidates on made-up inputs, to see whether they are right and which layout they return."""

from __future__ import annotations

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from autolayout import devices
from autolayout.capture.program import TensorMeta, info, map_values, tensor_meta
from autolayout.copies.isolated import clone_tensor
from autolayout.core.arguments import tensors_in
from autolayout.core.layout import has_channels_innermost, to_channels_last, to_layout
from autolayout.errors import brief, swallowed
from autolayout.layers import candidates
from autolayout.layers.code import with_ancestors
from autolayout.layers.implementation import Implementation
from autolayout.layers.partition import Layer, Partition
from autolayout.layers.rules import NEW_AXES, kind
from autolayout.measure.budget import Budget
from autolayout.measure.operands import RANGES, Operands
from autolayout.plan.records import AS_WRITTEN, CHANNELS_LAST, ORIGINAL, Choice
from autolayout.profiling import clock
from autolayout.sandbox.compare import distance, errors_by_tensor, gradient_limit
from autolayout.sandbox.generators import own_draws, seed
from autolayout.sandbox.subject import Workload
from autolayout.weights.cache import WeightCache

logger = logging.getLogger(__name__)
OUT_OF_MEMORY = "it ran out of memory"
_EXCERPT = 1 << 18  # elements
_MOST_FLIPPED = 1e-4  # the share of a result's signs that rounding may change
_FLIP_ERROR = 8.0  # times the root of that share, is how far they may move a gradient


class Rejected(Exception):
    """A candidate cannot be used. The message says why, in the words of the report."""


def rejection(error: Exception, doing: str) -> Rejected:
    """Log an exception from a candidate, and return it as the reason to rule that candidate out."""
    swallowed(logger, error, doing)
    return Rejected(OUT_OF_MEMORY if devices.is_out_of_memory(error) else f"it raised {brief(error, 160)}")


@dataclass(frozen=True)
class BuiltCandidate:
    """A candidate that has passed its check, ready to be timed.

    Attributes:
        choice: The choice, with the tuning and the ``reconvert`` that the check found.
        task: One step of the layer, including the conversion that its result needs.
        value: The layer's value, with the strides that this candidate gives it.
        cache: Its prepacked weights.
    """

    choice: Choice
    task: clock.Task
    value: Any
    cache: WeightCache


class CandidateCheck:
    """One layer, and what the original computes from made-up inputs.

    Args:
        workload: The call that is being planned.
        partition: The layer's graph.
        layer: The layer.
        root: The graph's module, in a throwaway copy of the model.
        converted: Each of the layer's inputs as it would arrive inside a region.
        budget: Is told about time that goes into compiling.
    """

    def __init__(
        self,
        workload: Workload,
        partition: Partition,
        layer: Layer,
        root: nn.Module,
        converted: list[Any],
        budget: Budget,
    ) -> None:
        self.workload, self.partition, self.layer, self.root = workload, partition, layer, root
        self._budget = budget
        self._operands_in = functools.partial(Operands, layer.inputs, converted, workload.training)
        self.operands = self._operands_in(RANGES[0])
        self._writes = any(info(node).writes or info(node).opaque for node in layer.nodes)
        self._weights = self._trainable() if workload.training else []
        self._want: Any = None  # excerpts of the original's output and gradients
        self._signs: list[torch.Tensor] = []  # in training, where the original's outputs are positive
        self._original_s = 0.0

    def _trainable(self) -> list[torch.Tensor]:
        analysis, nodes = self.partition.analysis, self.layer.nodes
        fixed = with_ancestors(analysis, [v for node in nodes for v in node.all_input_nodes if analysis.is_fixed(v)])
        found = [operator.attrgetter(str(node.target))(self.root) for node in fixed if node.op == "get_attr"]
        found += [list(self.root.get_submodule(str(n.target)).parameters()) for n in nodes if n.op == "call_module"]
        return [tensor for tensor in dict.fromkeys(tensors_in(found)) if tensor.requires_grad]

    def entry(self, choice: Choice) -> Implementation | None:
        """Return a choice's implementation, or None for torch's own operators."""
        found = self.layer.matches.get(choice.implementation)
        return found[0] if found else None

    def original(self) -> BuiltCandidate:
        """Run the layer as written, which has to come before any ``check``. Raises Rejected."""
        try:
            cache = self._new_cache()
            function = self._build(AS_WRITTEN, cache)
            for value_range in (*RANGES, RANGES[0]):  # if no range helps, the result may be infinite by design
                self.operands = self._operands_in(value_range)
                task = self._task(AS_WRITTEN, function)
                start = clock.now()
                output, gradients = self._seeded(task)
                self._original_s = clock.now() - start
                self._want = map_values((output, gradients), _excerpt)
                self._signs = [tensor > 0 for tensor in _floating(output)] if gradients else []
                if all(bool(tensor.isfinite().all()) for tensor in _floating(self._want)):
                    break
        except Exception as error:
            swallowed(logger, error, f"running {self.layer.name} as written on made-up inputs")
            if devices.is_out_of_memory(error):
                raise Rejected(OUT_OF_MEMORY) from None
            raise Rejected(f"it cannot be tried on stand-in inputs ({brief(error, 160)})") from None
        return BuiltCandidate(AS_WRITTEN, task, info(self.layer.output).value, cache)

    def check(self, choice: Choice, tuning_rounds: int = 0) -> BuiltCandidate:
        """Compare a candidate with the original, after tuning it if there are rounds for that. Raises Rejected."""
        cache = self._new_cache()
        try:
            return self._check(self._tuned(choice, tuning_rounds), cache)
        except Rejected:
            cache.clear()
            raise
        except Exception as error:
            cache.clear()
            raise rejection(error, f"trying {choice.implementation} on {self.layer.module}") from None

    def _new_cache(self) -> WeightCache:
        return WeightCache(self.root, self.partition.cache_weights, for_one_layer=True)

    def _tuned(self, choice: Choice, rounds: int) -> Choice:
        entry = self.entry(choice)
        if not rounds or entry is None or entry.tune is None:
            return choice
        site = candidates.site_for(self.partition, self.layer, choice, self.root, WeightCache(self.root, False))
        return dataclasses.replace(choice, tuning=entry.tune(site, rounds))

    def _build(self, choice: Choice, cache: WeightCache) -> Callable[..., Any]:
        with self.workload.ambient():
            with self._budget.compiling(usual_s=0.0):
                function = candidates.build(self.partition, self.layer, choice, self.root, cache)
            cache()
        return function

    def _may_write(self, choice: Choice) -> bool:
        entry = self.entry(choice)
        if entry and entry.overwrites and any(self.partition.owns(self.layer, v) for v in self.layer.inputs):
            return True
        return self._writes

    def _task(self, choice: Choice, function: Callable[..., Any]) -> clock.Task:
        """Return a task that runs one step of the layer, and gives its output and its gradients."""
        workload, operands = self.workload, self.operands
        inputs = operands.inputs(choice.layout)
        leaves = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad] + self._weights

        def step(*arguments: Any) -> tuple[Any, Any]:
            # A training step may run a graph without gradients, as a reentrant checkpoint does.
            with workload.ambient(), torch.set_grad_enabled(workload.training and self.partition.analysis.training):
                output = function(*arguments)
            outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
            if not (outputs and leaves):
                return output, ()
            gradients = [operands.gradient(index, tensor) for index, tensor in enumerate(outputs)]
            return output, torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)

        def bare_step(*arguments: Any) -> tuple[Any, Any]:
            return function(*arguments), ()

        def empty_step() -> None:
            with workload.ambient():
                pass
            if workload.training and leaves:
                torch.autograd.grad(leaves[0], leaves[0], leaves[0].detach())

        # ``autotune`` switches gradients off once for all tasks, so that entering a context is not timed.
        run = step if workload.training or workload.autocast is not None else bare_step
        overhead = empty_step if run is step else None
        if any(info(node).random for node in self.layer.nodes):
            run = own_draws()(run)
        if self._may_write(choice):
            return clock.Task(run, lambda: map_values(inputs, _writable), overhead)
        return clock.Task(run, lambda: inputs, overhead)

    def _seeded(self, task: clock.Task) -> Any:
        if any(info(node).random for node in self.layer.nodes):
            seed(self.workload.device)
        return task()

    def _check(self, choice: Choice, cache: WeightCache) -> BuiltCandidate:
        function, inputs = self._build(choice, cache), tensors_in(self.operands.inputs(choice.layout))
        is_replacement = self.entry(choice) is not None
        before = []
        if is_replacement and not self._may_write(choice):
            before = [clone_tensor(tensor) for tensor in inputs]
        with self._budget.compiling(usual_s=self._original_s):
            got = self._seeded(self._task(choice, function))
        if not all(map(torch.equal, before, inputs)):
            with torch.no_grad():  # in place, because the tasks of earlier candidates hold these tensors
                for tensor, values in zip(inputs, before, strict=True):
                    if not torch.equal(tensor, values):
                        tensor.copy_(values)
            raise Rejected("it writes to its input")
        outputs = [tensor for tensor in _floating(self._want[0]) if tensor.numel()]
        if is_replacement and outputs and not any(bool(tensor.isfinite().any()) for tensor in outputs):
            raise Rejected("it cannot be checked, because the original gives nothing finite on stand-in inputs")
        self._compare(*got)
        return self._built(choice, function, got[0], cache)

    def _compare(self, output: Any, gradients: tuple) -> None:
        wanted_output, wanted_gradients = self._want
        dtypes = {tensor.dtype for tensor in tensors_in((wanted_output, self.operands.inputs(ORIGINAL)))}
        limit = devices.of(self.workload.device).tolerance(dtypes)
        if not (error := distance(map_values(output, _excerpt), wanted_output)) <= limit:
            raise Rejected(f"its result differs from the original's (relative error {error:.2g})")
        if len(gradients) != len(wanted_gradients):
            raise Rejected("it gives no gradients")
        if [g is None for g in gradients] != [g is None for g in wanted_gradients]:
            raise Rejected("it gives gradients to other tensors than the original does")
        for error in errors_by_tensor(map_values(gradients, _excerpt), wanted_gradients):
            if not (error <= gradient_limit(limit) or error <= self._error_from_flips(output)):
                raise Rejected(f"its gradients differ from the original's (relative error {error:.2g})")

    def _error_from_flips(self, output: Any) -> float:
        """Return the gradient error that is explained by results which rounding has put on the other side of zero.

        A ReLU passes a gradient at such a place in only one of the two runs.
        """
        pairs = zip(_floating(output), self._signs, strict=True)
        flipped = sum(int(((tensor > 0) != signs).sum()) for tensor, signs in pairs)
        total = max(sum(signs.numel() for signs in self._signs), 1)
        return _FLIP_ERROR * (flipped / total) ** 0.5 if flipped <= 1 + _MOST_FLIPPED * total else 0.0

    def _built(self, choice: Choice, function: Callable[..., Any], output: Any, cache: WeightCache) -> BuiltCandidate:
        """Add the conversion that the emitted graph would put after this candidate, so that it is timed too."""
        node, meta = self.layer.output, tensor_meta(self.layer.output)
        lost_layout, timed = False, function
        if meta is not None and choice.layout == CHANNELS_LAST and node in self.partition.analysis.images:
            lost_layout = not has_channels_innermost(output.shape, output.stride())
            if lost_layout or kind(node) in NEW_AXES:
                timed, output = _followed_by(function, to_channels_last), to_channels_last(output.detach())
        elif meta is not None and choice.layout == ORIGINAL and output.stride() != meta.strides:
            timed = _followed_by(function, lambda result: to_layout(result, meta.order))
        if cache and devices.of(self.workload.device).is_host:  # each call hashes the weights that it has packed
            timed = _preceded_by(cache, timed)
        strides = iter([tensor.stride() for tensor in tensors_in(output)])

        def with_strides(item: Any) -> Any:
            return dataclasses.replace(item, strides=next(strides)) if isinstance(item, TensorMeta) else item

        value = map_values(info(node).value, with_strides)
        return BuiltCandidate(
            dataclasses.replace(choice, reconvert=lost_layout), self._task(choice, timed), value, cache
        )


def _preceded_by(cache: WeightCache, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        cache()
        return function(*inputs)

    return run


def _followed_by(function: Callable[..., Any], convert: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *inputs: convert(function(*inputs))


def _floating(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point() and tensor.layout == torch.strided]


def _writable(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.clone() if value.requires_grad else clone_tensor(value)


def _excerpt(value: Any) -> Any:
    """Return enough of a result to compare, so that large ones need not be kept. Verification sees the whole."""
    if not isinstance(value, torch.Tensor):
        return value
    part = value.detach()
    if value.numel() <= _EXCERPT:
        return part
    for axis, size in enumerate(value.shape):
        step = min(size, -(-part.numel() // _EXCERPT))
        part = part[(slice(None),) * axis + (slice((size - 1) % step, None, step),)]
    return part.clone()


def signature(partition: Partition, layer: Layer, converted: list[Any]) -> str:
    """Return a key that is equal for layers that differ only in the values of their weights."""
    analysis, local = partition.analysis, {node: index for index, node in enumerate((*layer.inputs, *layer.nodes))}

    def describe(value: Any) -> Any:
        if not isinstance(value, fx.Node):
            return value
        return local.get(value), info(value).value, value.op == "get_attr", analysis.is_constant(value)

    nodes = [
        (kind(n), info(n).writes, info(n).value, n in analysis.images, map_values((n.args, n.kwargs), describe))
        for n in layer.nodes
    ]
    # What replaces a whole module may depend on attributes that the graph does not show.
    own = layer.module if any(entry.matches_modules for entry, _ in layer.matches.values()) else ""
    return repr((nodes, converted, [partition.owns(layer, value) for value in layer.inputs], own))
