"""What stands in for the methods of an optimized model, and for ``forward`` in those submodules that have graphs.

The submodules belong to the user's original model too. So what is put into them runs a graph only during a call of the
optimized model, and leaves no trace in a copy or a pickle.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from autolayout import private
from autolayout.core import objects
from autolayout.core.modules import Replacement, original_of, own_method
from autolayout.rewrite.fallbacks import Refusal

_METHOD_ATTRIBUTES = ("__name__", "__qualname__", "__code__", "__func__", "__self__", "__annotations__", "__globals__")


class Plans(Protocol):
    """What a stand-in needs of a PlanTable."""

    model: nn.Module

    def has_graphs_for(self, method: MethodStandIn) -> bool: ...

    def call_model(self, method: MethodStandIn, args: tuple, kwargs: dict[str, Any]) -> Any: ...

    def call_submodule(self, method: MethodStandIn, args: tuple, kwargs: dict[str, Any]) -> Any: ...


class ModelCall:
    """A call of an optimized model that is in progress.

    Attributes:
        plans: The model's plans.
        misses: Why submodules ran their own code, where a new plan might change that. Each has its dispatcher.
        ran_a_graph: Whether any graph has run.
        checkpoint: The activation checkpoint that the call began in, and the call's place in it.
    """

    __slots__ = ("checkpoint", "misses", "plans", "ran_a_graph")

    def __init__(self, plans: Plans) -> None:
        self.plans = plans
        self.misses: dict[Refusal, Any] = {}
        self.ran_a_graph = False
        self.checkpoint: tuple[object, Hashable] = None, None


current_call: contextvars.ContextVar[ModelCall | None] = contextvars.ContextVar("autolayout_call", default=None)
# Not a context variable: this is asked before it is known whether Dynamo, which cannot read one, is tracing.
_unoptimized_threads: set[int] = set()


class MethodStandIn(Replacement):
    """Takes the place of one method of one module.

    Attributes:
        module: What the method gets as ``self``.
        original: The same module, as an instance of the user's own class.
        own_forward: The instance attribute that it replaced, or None if the method is the class's.
        plans: The plans that it uses outside any call of an optimized model, if there are any.
    """

    def __init__(self, module: nn.Module, name: str, plans: Plans | None = None) -> None:
        self.module, self.original, self.name, self.plans = module, original_of(module), name, plans
        self.own_forward = own_method(module, name)
        self._last_plans: weakref.ref[Plans] | None = None

    @property
    def __wrapped__(self) -> Any:
        return self.own_forward or getattr(type(self.original), self.name).__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        # Exporters and trainers inspect forward as if it were the bound method.
        if name in _METHOD_ATTRIBUTES:
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def run_own_code(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method that the user wrote."""
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return getattr(type(self.original), self.name)(self.module, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _unoptimized_threads and threading.get_ident() in _unoptimized_threads:
            return self.run_own_code(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            from autolayout.rewrite.compiled.dynamo import planned_call

            if found := planned_call(self, args, kwargs):
                return found[0](self.original, *found[1:])
        # Exporters choose their own kernels, and must not see private operators.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self.run_own_code(*args, **kwargs)
        call, plans = current_call.get(), self.plans
        if plans is not None and plans.model is self.original:
            return plans.call_model(self, args, kwargs)
        if call is not None and call.plans.has_graphs_for(self):
            plans = call.plans
        elif plans is None and self._last_plans is not None and private.in_backward():
            plans = self._last_plans()  # a checkpoint recomputes a call of the optimized model
        if plans is None:
            return self.run_own_code(*args, **kwargs)
        self._last_plans = weakref.ref(plans)
        return plans.call_submodule(self, args, kwargs)

    def __reduce__(self) -> tuple:
        """For code that has saved it under another name, in order to wrap it."""
        if self.own_forward is not None:
            return copy.copy, (self.own_forward,)
        return getattr, (self.module, self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(self.module, memo)
        if self.module is not self.original and self.own_forward is None:
            return getattr(module, self.name)
        twin = type(self)(module, self.name)
        twin.own_forward = copy.deepcopy(self.own_forward, memo)
        return twin


class _AttributeStandIn(MethodStandIn):
    """One that lies among the attributes of the user's own module."""

    @property  # type: ignore[override,misc]
    def __class__(self) -> type:
        """That of the method, so that TorchScript and ``inspect`` find the user's source."""
        return type(self.__wrapped__)


class _WithoutStandIns(Replacement):
    """Takes the place of a method that copies a module's attributes, and has it copy only the user's."""

    own_forward = None

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, *args: Any) -> Any:
        return getattr(without_stand_ins(self.module), self.name)(*args)

    def __reduce__(self) -> tuple:
        return getattr, (self.module, self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> _WithoutStandIns:
        return _WithoutStandIns(copy.deepcopy(self.module, memo), self.name)


def without_stand_ins(module: nn.Module) -> Any:
    """Return a shallow copy of a module, of the user's own class, without anything that autolayout put into it."""
    plain = object.__new__(type(original_of(module)))
    objects.set_attributes(plain, objects.attributes(original_of(module)))
    return plain


def install_stand_in(module: nn.Module, name: str, plans: Plans | None) -> bool:
    """Put a MethodStandIn among a module's attributes, unless it has one. Return False if it cannot be done now.

    Args:
        module: An instance of the user's own class.
        name: The method's name.
        plans: What it is to use outside any call of an optimized model. None leaves that as it is.
    """
    state = vars(module)
    found = state.get(name)
    if isinstance(found, MethodStandIn):
        if plans is not None and (found.plans is None or found.plans.model is not module):
            found.plans = plans
    elif isinstance(found, Replacement):  # its calls are being recorded
        return False
    else:
        for copier in ("__reduce_ex__", private.REPLICATE):
            state[copier] = _WithoutStandIns(module, copier)
        state[name] = _AttributeStandIn(module, name, plans)
    return True


@contextlib.contextmanager
def own_code_only() -> Iterator[None]:
    """Have every module that this thread calls during the block run its own code."""
    _unoptimized_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _unoptimized_threads.discard(threading.get_ident())


def runs_own_code_only() -> bool:
    """Return whether this thread is inside ``own_code_only``."""
    return threading.get_ident() in _unoptimized_threads
