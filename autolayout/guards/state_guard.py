"""The guard on a model's Python state: is it still what a graph was traced under?"""

from __future__ import annotations

import logging
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from autolayout.core.layout import order_of
from autolayout.core.locks import REBUILDING
from autolayout.guards.fast_check import FastCheck
from autolayout.guards.inspection import Inspector
from autolayout.guards.snapshot import Difference, Node, Walk, compare, compare_atom
from autolayout.guards.sources import Reads

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AssumedState:
    """What a call's code read, and what it found there when it was traced."""

    reads: Reads
    nodes: list[Node]
    outside: dict[str, Any]  # what the code can reach without the module: classes of arguments and results, and flags
    hidden: str  # the entry point's name, unless the user set a function of their own there
    names: frozenset[str]  # the attributes and globals that code outside Python and torch loaded


def _roots(module: nn.Module, outside: dict[str, Any]) -> dict[str, Any]:
    return {"self": module, "Tensor": torch.Tensor} | outside


def walk_from(module: nn.Module, reads: Reads, outside: dict[str, Any], hidden: str) -> tuple[Walk, FastCheck]:
    """Describe what code with these Reads can reach from a module. See AssumedState for the arguments."""
    inspector = Inspector(reads, module, hidden)
    return Walk(inspector, _roots(module, outside)), inspector.fast_check


@dataclass(frozen=True)
class Identities:
    """Which tensors and modules a module has, and the tensors' strides."""

    entries: list[tuple]
    objects: list[Any] = field(compare=False)  # keeps the ids in the entries from being reused


class _Verdict(NamedTuple):
    fast_check: FastCheck
    difference: Difference


class StateGuard:
    """Compares a live module with its assumptions, in full only after something was touched.

    Attributes:
        revision: Counts the times that a tensor or a module was replaced, or a tensor restrided.
        needs_grad: Whether any tensor that the code can reach requires a gradient.
        restrided: None while every tensor has the dimension order that was assumed, and otherwise the orders.
    """

    def __init__(self, module: nn.Module, assumptions: AssumedState) -> None:
        self._module, self._assumptions = module, assumptions
        self._verdict: _Verdict | None = None
        self._identities: list[tuple] = []
        self._identified: list[Any] = []  # keeps the ids in _identities from being reused
        self.revision = 0
        self.needs_grad = True
        self.restrided: Hashable | None = None

    def problem(self) -> str | None:
        """Return what changed, or None while the assumptions hold on the calling thread."""
        verdict = self._verdict
        if verdict is None or not verdict.fast_check.holds():
            with REBUILDING:
                verdict = self._verdict = self._review()
        return verdict.difference.change

    @property
    def places(self) -> FastCheck:
        """The places that the last answer of ``problem`` was read from."""
        assert self._verdict is not None
        return self._verdict.fast_check

    def _review(self) -> _Verdict:
        assumed = self._assumptions
        if self._verdict is not None and (atom := self._verdict.difference.atom) is not None:
            # A number that a schedule changes at each step would otherwise cost a whole walk at each step.
            inspector = Inspector(assumed.reads, self._module, assumed.hidden)
            if (still := compare_atom(inspector, _roots(self._module, assumed.outside), atom)) is not None:
                inspector.fast_check.close()
                return _Verdict(inspector.fast_check, still)
        walk, fast_check = walk_from(self._module, assumed.reads, assumed.outside, assumed.hidden)
        difference = compare(assumed.nodes, walk.nodes, assumed.reads)
        problem, restrided = difference.change, difference.restrided
        modules = [value for value in walk.objects if issubclass(type(value), nn.Module)]
        fast_check.close()
        logger.debug("reviewed the state of a %s: %s", type(self._module).__name__, problem or "as assumed")
        self.needs_grad = any(tensor.requires_grad for tensor in fast_check.tensors)
        if problem is None:
            self._identify(fast_check.tensors, modules, restrided)
        return _Verdict(fast_check, difference)

    def identities_without(self, tensors: Collection[torch.Tensor]) -> Identities:
        """Return what ``revision`` follows, but as if some tensors had never been replaced."""
        ignored = {(id(tensor),) for tensor in tensors}
        count = len(self._identified)
        entries = [() if entry in ignored else entry for entry in self._identities[:count]]
        return Identities([*entries, *self._identities[count:]], self._identified)

    def _identify(self, tensors: list[torch.Tensor], modules: list[nn.Module], restrided: bool) -> None:
        strided = [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]
        identities = [*((id(value),) for value in (*tensors, *modules)), *(tensor.stride() for tensor in strided)]
        self.restrided = tuple(order_of(tensor.shape, tensor.stride()) for tensor in strided) if restrided else None
        self.revision += identities != self._identities
        self._identities, self._identified = identities, [*tensors, *modules]
