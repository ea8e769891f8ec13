"""Run a graph through Inductor, behind autolayout's own guards. This is what ``compile=True`` installs.

Only calls with the sample's sizes are compiled: those are what was verified and raced, and no later call then waits
for the compiler. Every other call runs the uncompiled graph.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from autolayout import devices, private
from autolayout.capture.aliasing import analyse, holds_tensors
from autolayout.capture.program import Program, TensorMeta, info, tensor_meta
from autolayout.core.arguments import build_record, tensors_in
from autolayout.errors import brief
from autolayout.layers.partition import Partition
from autolayout.plan.records import TORCH, Choice, Choices
from autolayout.rewrite.compiled import operators
from autolayout.rewrite.compiled.lowering import Lowered, why_not_traceable
from autolayout.rewrite.variant import Runner

logger = logging.getLogger(__name__)

KERNELS, LAYOUTS, CUDA_GRAPHS, AS_WRITTEN = FORMS = "kernels", "layouts", "cuda_graphs", "as_written"
BACKEND = "inductor"
_serials = itertools.count()


def compile_anew(function: Any, **options: Any) -> Callable[..., Any]:
    """Compile a closure as if no other had its code, by which Dynamo counts recompilations and remembers sizes."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serials)}")
    return torch.compile(types.FunctionType(code, function.__globals__, closure=function.__closure__), **options)


def _results(graph: fx.Graph) -> list[fx.Node]:
    """Return the nodes whose values a graph returns, by themselves or in records."""
    found: list[fx.Node] = []
    stack = [graph.output_node()]
    while stack:
        for value in stack.pop().all_input_nodes:
            (stack if value.target is build_record else found).append(value)
    return found


def _learns_from(result: fx.Node) -> frozenset[fx.Node]:
    """Return the weights and inputs that a result's gradient reaches."""
    seen, stack = set(), [result]
    while stack:
        node = stack.pop()
        meta = tensor_meta(node)
        if node not in seen and holds_tensors(node) and (meta is None or meta.requires_grad):
            seen.add(node)
            stack += node.all_input_nodes
    return frozenset(node for node in seen if node.op in ("get_attr", "placeholder"))


def why_not(form: str, program: Program) -> str | None:
    """Return why a graph would not keep the promise in one of the ``FORMS``, or None."""
    results = _results(program.graph)
    if program.conditions.grad and len(set(filter(None, map(_learns_from, results)))) > 1:
        return "it would give zero gradients, and not None, to the weights of an output that the loss does not use"
    if form == CUDA_GRAPHS:
        groups = analyse(program.graph).group
        if program.conditions.grad or not devices.of(program.conditions.device_type).launches_kernels:
            return "CUDA graphs are for inference on CUDA"
        if any(node.target is build_record for node in program.graph.nodes):
            return "its results are not plain containers, so they cannot be copied out of a CUDA graph"
        if any(node in groups and groups[node].shared_write for node in results):
            return "its results share memory, so they cannot be copied out of a CUDA graph"
    return why_not_traceable(program)


def _layouts_only(partition: Partition, choices: Choices) -> Choices:
    """Return a plan with torch's operators in place of our kernels, wherever they are right in the same layout."""
    return {
        name: choice if partition.by_name[name].barrier else Choice(choice.layout, TORCH, reconvert=True)
        for name, choice in choices.items()
    }


_NARROWINGS: dict[str, Callable[[Partition, Choices], Choices]] = {
    LAYOUTS: _layouts_only,
    CUDA_GRAPHS: _layouts_only,
    AS_WRITTEN: lambda partition, choices: {},
}


def _is_like(leaf: Any, sample: Any) -> bool:
    if isinstance(sample, TensorMeta):
        return leaf.shape == sample.shape and leaf.stride() == sample.strides
    return leaf == sample


class Compilation:
    """One graph's compiled code, which all copies of a model share.

    Args:
        form: One of ``FORMS``.

    Attributes:
        has_run: Whether compiled code has run. torch.compile can be switched off, and then runs its function as it is.
        failure: Why it could not be compiled, if it could not.
    """

    def __init__(self, form: str) -> None:
        self.form, self.has_run = form, False
        self.failure: str | None = None
        self._compiled: dict[str, tuple[str, Callable[..., Any]]] = {}  # by the digest of the plan: its key and code

    def bind(self, runner: Runner, uncompiled: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to run in place of a runner's function."""
        program = runner.variant.program
        samples = [info(node).value for node in program.graph.find_nodes(op="placeholder")]
        keys = {digest: key for digest, (key, _) in self._compiled.items()}
        lowered = Lowered(runner, True, _NARROWINGS.get(self.form), keys)
        runner.lowered[:] = [known for known in runner.lowered if not known.is_for_executor] + [lowered]
        if lowered.digest not in self._compiled:
            self._compiled[lowered.digest] = lowered.key, self._compile(lowered.function)
        compiled = self._compiled[lowered.digest][1]

        def run(module: nn.Module, *leaves: Any) -> Any:
            is_as_traced = torch.is_grad_enabled() == program.conditions.grad and all(map(_is_like, leaves, samples))
            if self.failure is None and is_as_traced:
                token = operators.own_regions.set(lowered.regions)
                try:
                    return self._call(compiled, module, leaves)
                except private.compiler_errors() as error:  # raised before anything has run
                    self.failure = brief(error)
                    logger.info("a graph is no longer compiled: %s", self.failure, exc_info=error)
                finally:
                    operators.own_regions.reset(token)
            return uncompiled(module, *leaves)

        return run

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def graph(module: nn.Module, *leaves: Any) -> tuple[Any, bool]:
            return function(module, *leaves), torch.compiler.is_dynamo_compiling()

        # Each is set, because environment variables change the defaults.
        options = {
            "freezing": False,
            "fallback_random": True,
            "keep_output_stride": True,
            "layout_optimization": self.form == AS_WRITTEN,
            "triton.cudagraphs": self.form == CUDA_GRAPHS,
        }
        return compile_anew(graph, fullgraph=True, dynamic=False, backend=BACKEND, options=options)

    def _call(self, compiled: Callable[..., Any], module: nn.Module, leaves: tuple) -> Any:
        is_training, caches_casts = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # as when it was verified, or Dynamo would compile it again
        try:
            with private.without_donated_buffers() if is_training else contextlib.nullcontext():
                result, is_compiled = compiled(module, *leaves)
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
        self.has_run |= is_compiled
        if is_training:
            private.allow_retain_graph(tensors_in(result))
        if self.form == CUDA_GRAPHS:  # the next replay overwrites them
            return private.pytree.tree_map_only(torch.Tensor, torch.clone, result)
        return result
