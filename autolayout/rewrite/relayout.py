"""Adapt a graph to calls in which tensors have other memory layouts than they had for the sample.

The cause is an input or a weight in another layout, or a size at which torch chooses layouts differently.
The operations stay the same, but the original would give its results other strides. So the graph runs once as it was
written, and each tensor's TensorMeta is taken anew. The same plan, emitted over those, then returns the original's
strides, and does not convert what already arrives in channels_last.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from autolayout import private
from autolayout.capture.aliasing import analyse
from autolayout.capture.interruptions.nodes import Interruption
from autolayout.capture.program import GuardFailed, NodeInfo, Program, TensorMeta, info, map_values
from autolayout.capture.tracer import meta_of
from autolayout.copies.isolated import clone_tensor
from autolayout.core.arguments import build_record, tensors_in
from autolayout.core.locks import REBUILDING
from autolayout.rewrite import listeners
from autolayout.rewrite.size_classes import SizeClasses, same_layouts
from autolayout.rewrite.variant import Runner

logger = logging.getLogger(__name__)

MAX_LAYOUTS = 6  # besides the sample's. Each keeps its own derived weights.
_MAX_KEYS = 256
_FIRST_CALL = "it was the first call in which tensors may have other memory layouts than for the sample"
_TOO_MANY = "it was called in too many memory layouts (make the inputs contiguous)"


class Layouts:
    """One Runner, and those that were derived from it for other layouts."""

    def __init__(self, base: Runner) -> None:
        self.base = base
        self.derived: list[Runner] = []
        self._sizes = {base: SizeClasses(base.variant.program)}
        self._known: dict[tuple, Runner | None] = {}

    def function(self, structure: tuple, leaves: list[Any]) -> Callable[..., Any]:
        """Return the function of the module and the leaves that runs a call. Raises GuardFailed if none does."""
        base = self.base
        if base.edited:  # a derived graph would lack the user's edits
            return base.prepare(leaves)
        key: tuple = structure, base.state_guard.restrided
        runner = base if key == (base.conditions.arguments, None) else self._known.get(key)
        if runner is not None:
            size_class = self._sizes[runner].key(leaves)
            if size_class is None:
                return runner.prepare(leaves)
            key = *key, size_class
        if key not in self._known:
            base.prepare(leaves)  # decides the guards that come after a side effect
            if not _is_repeatable(base.variant.program):
                return FirstCall(self, key)
            # A dry run, so that the first such call rounds exactly as the later ones will.
            with torch.no_grad():
                _, program = listeners.because(None, _run_as_written, base.variant.program, base.module, leaves, True)
            self.remember(key, program)
        runner = self._known.get(key)
        if runner is None:
            raise GuardFailed(_TOO_MANY)
        return runner.prepare(leaves)

    def remember(self, key: tuple, program: Program) -> None:
        """Find or make the runner for the layouts that a run showed, and use it for such calls from now on."""
        with REBUILDING:
            runner = next((known for known in self._sizes if same_layouts(known.variant.program, program)), None)
            if runner is None and len(self._sizes) <= MAX_LAYOUTS:
                logger.debug("adapting the graph of %r to other memory layouts", program.module)
                runner = Runner(
                    dataclasses.replace(self.base.variant, program=program, executor=None), self.base.module
                )
                runner.state_guard = self.base.state_guard
                self._sizes[runner] = SizeClasses(program)
                self.derived.append(runner)
            if len(self._known) == _MAX_KEYS:
                del self._known[next(iter(self._known))]
            self._known[key] = runner


@dataclasses.dataclass(frozen=True)
class FirstCall:
    """Runs a graph with side effects as it was written, which shows the strides that later calls must return."""

    layouts: Layouts
    key: tuple

    def __call__(self, module: nn.Module, *leaves: Any) -> Any:
        written = self.layouts.base.variant.program
        result, program = listeners.because(_FIRST_CALL, _run_as_written, written, module, leaves, False)
        self.layouts.remember(self.key, program)
        return result


def _is_repeatable(program: Program) -> bool:
    """Return whether an extra run leaves no trace, provided that the tensors it writes to are copies."""
    return not any(
        info(node).effect or info(node).random or (info(node).opaque and node.target is not build_record)
        for node in program.graph.nodes
    )


class Observer(fx.Interpreter):
    """Runs a Program's own operations, and notes the layout of each result."""

    def __init__(self, program: Program, module: nn.Module, on_copies: bool) -> None:
        super().__init__(module, graph=program.graph)
        self.extra_traceback, self._program = False, program
        self.seen: dict[str, NodeInfo] = {}
        groups = analyse(program.graph).group if on_copies else {}
        self.copied = {node for node, group in groups.items() if group.writes and not node.all_input_nodes}

    def call_function(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return (target.bound_to(self.module) if isinstance(target, Interruption) else target)(*args, **kwargs)

    def run_node(self, node: fx.Node) -> Any:
        result, old = super().run_node(node), info(node)
        if old.value is not None:
            storages = {private.storage_id(tensor) for tensor in tensors_in(result)}
            aliases = {
                position
                for position, operand in enumerate(node.all_input_nodes)
                if any(private.storage_id(tensor) in storages for tensor in tensors_in(self.env[operand]))
            }
            value = _seen_again(old.value, result)
            self.seen[node.name] = dataclasses.replace(
                old, value=value, aliases=tuple(sorted({*old.aliases, *aliases}))
            )
        if node in self.copied and node.op in ("placeholder", "get_attr"):
            return map_values(result, lambda item: clone_tensor(item) if isinstance(item, torch.Tensor) else item)
        return result

    def program(self) -> Program:
        """Return the Program with the TensorMetas of the run."""
        rows = tuple(dataclasses.replace(row, info=self.seen.get(row.name, row.info)) for row in self._program.rows)
        return dataclasses.replace(self._program, rows=rows)


def _seen_again(old: Any, result: Any) -> Any:
    if isinstance(old, TensorMeta):
        return dataclasses.replace(meta_of(result), requires_grad=old.requires_grad)
    if isinstance(old, (tuple, list)):
        return type(old)(map(_seen_again, old, result))
    return None if old is None else result


def _run_as_written(program: Program, module: nn.Module, leaves: Any, on_copies: bool) -> tuple[Any, Program]:
    """Run a Program's own operations, and return its result and the Program with the TensorMetas of this run.

    Args:
        program: The graph.
        module: The module that it belongs to.
        leaves: The call's tensors and numbers.
        on_copies: Copy each input and buffer that the graph writes to.
    """
    observer = Observer(program, module, on_copies)
    return observer.run(*leaves), observer.program()
