"""The optimized model: a second object over the model's own ``__dict__``, so that the two have one state.

It has a class of its own, derived from the model's and from GraphModule. That class holds the plans, and stands in for
the methods.
"""

from __future__ import annotations

import copy
import inspect
import types
from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import fx, nn

import autolayout
from autolayout import private
from autolayout.core import objects
from autolayout.core.modules import ORIGINAL, is_generated, original_of
from autolayout.errors import InputError
from autolayout.rewrite.graph_module import Graphed, OwnGraph, refuse_if_edited
from autolayout.rewrite.methods import MethodStandIn, without_stand_ins
from autolayout.rewrite.plan_table import TABLE, PlanTable, table_of

M = TypeVar("M", bound=nn.Module)
_BASE = "_autolayout_base"  # on an optimized model's class: the original's class when this one was made
_STATE = "_autolayout_state"  # and the original's __dict__
_set_class = vars(object)["__class__"].__set__


def public_methods(kind: type) -> list[str]:
    """Return ``forward``, and the public methods that a class adds to those of every module."""
    inherited = fx.GraphModule if issubclass(kind, fx.GraphModule) else nn.Module
    public = [name for name in dir(kind) if not name.startswith("_") and not hasattr(inherited, name)]
    return ["forward", *[name for name in public if inspect.isfunction(inspect.getattr_static(kind, name))]]


class _Method:
    """The descriptor of one method. It gives way to a function that is later set on the instance, such as a wrapper."""

    def __init__(self, stand_in: MethodStandIn) -> None:
        self.stand_in, self.name = stand_in, stand_in.name

    def __get__(self, model: Any, owner: type) -> Any:
        stand_in = self.stand_in
        if model is None:
            return getattr(type(stand_in.original), self.name)
        if _follow_original(model):
            return getattr(model, self.name)
        found = model.__dict__.get(self.name)
        if isinstance(found, MethodStandIn) and found.module is stand_in.original:
            found = found.own_forward
        if found is stand_in.own_forward and TABLE in type(model).__dict__:
            return stand_in
        return found if found is not None else getattr(type(stand_in.original), self.name).__get__(model)

    def __set__(self, model: Any, value: Any) -> None:
        if value is not self.stand_in:
            vars(model)[self.name] = value
        elif value.own_forward is not None:
            vars(model)[self.name] = value.own_forward
        else:
            vars(model).pop(self.name, None)

    def __delete__(self, model: Any) -> None:
        delattr(self.stand_in.original, self.name)


private.never_compile_alone(_Method.__get__)  # each call would check that graph's guards too


def _follow_original(model: Any) -> bool:
    """Catch up with a class or a whole ``__dict__`` that was replaced. Return whether there was one."""
    kind = type(model)
    original, state = getattr(kind, ORIGINAL), getattr(kind, _STATE)
    if type(original) is getattr(kind, _BASE) and original.__dict__ is state is model.__dict__:
        return False
    if torch.compiler.is_dynamo_compiling():  # which makes a new object of each __dict__
        return False
    if model.__dict__ is not state:
        object.__setattr__(original, "__dict__", model.__dict__)
    _give_class(model, getattr(kind, TABLE), _methods_of(model))
    return True


def _methods_of(model: nn.Module) -> list[str]:
    return [name for kind in type(model).__mro__ for name, member in vars(kind).items() if type(member) is _Method]


class _Optimized:
    """Comes before the user's class. Replaces GraphModule's construction and copying, which drop the user's state."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Such as slicing a Sequential: what is built anew is an ordinary model.
        return getattr(cls, _BASE)(*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """Do not call the user's, through which libraries register every subclass and wrap its methods again."""

    @property  # type: ignore[override]
    def __class__(self: Any) -> type:
        """The original's class, so that ``parametrize`` and ``fully_shard``, which replace it, change both objects."""
        return type(original_of(self))

    @__class__.setter
    def __class__(self: Any, kind: type) -> None:
        if issubclass(kind, _Optimized):
            _set_class(self, kind)  # no guard watches this class, so the model now runs its own code
        else:
            _set_class(original_of(self), kind)
            _follow_original(self)

    def __getattr__(self: Any, name: str) -> Any:
        if name not in self.__dict__.get("_modules", ()) and _follow_original(self):
            return getattr(self, name)
        return super().__getattr__(name)  # type: ignore[misc]

    def train(self: Any, mode: bool = True) -> Any:
        if mode:
            _table(self).drop_weights()
        return super().train(mode)  # type: ignore[misc]

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        _table(self).drop_weights()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(*args, **kwargs)  # type: ignore[misc]
        for runner in _table(self).runners():
            if runner.cache is not None and runner.cache.is_captured:
                runner.cache()  # a CUDA graph may be replayed next, and that does not call the cache
        return result

    def _replicate_for_data_parallel(self: Any) -> Any:
        refuse_if_edited(self, "a replica")
        return original_of(self)._replicate_for_data_parallel()

    def __prepare_scriptable__(self: Any) -> Any:
        refuse_if_edited(self, "TorchScript")
        plain = _plain_tree(self)
        return getattr(plain, "__prepare_scriptable__", lambda: plain)()

    def __reduce_ex__(self: Any, protocol: Any) -> tuple:
        refuse_if_edited(self, "a pickle")
        table = _table(self)
        assert table.planner is not None
        return autolayout._load, (original_of(self), table.planner.stored(table))

    def __reduce__(self) -> tuple:
        return self.__reduce_ex__(2)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        model = copy.deepcopy(original_of(self), memo)
        twin = memo.get(id(self))  # it is there if the model's state refers to this object
        if twin is None:
            twin = memo[id(self)] = _like(self, model)
        _table(twin).set_plans(_table(self).plans)
        return twin

    def __copy__(self: Any) -> Any:
        twin = _like(self, copy.copy(original_of(self)))
        _table(twin).set_plans(_table(self).plans)
        return twin


def _table(model: Any) -> PlanTable:
    return getattr(type(model), TABLE)


def _like(optimized: nn.Module, model: nn.Module) -> Any:
    """Return another model optimized with the same options, and as yet without plans."""
    refuse_if_edited(optimized, "a copy")
    table = _table(optimized)
    planner = table.planner and table.planner.copy()
    return second_object(PlanTable(model, planner, table.in_place), _methods_of(optimized))


def _forwarding_metaclass(base: type) -> type:
    """Return a metaclass under which ``type(fast).gain = 2`` sets the attribute of the user's class."""

    class Forwarding(type(base)):  # type: ignore[misc]
        def __setattr__(cls, name: str, value: Any) -> None:
            if ORIGINAL in vars(cls):
                setattr(base, name, value)
            else:
                super().__setattr__(name, value)

        def __delattr__(cls, name: str) -> None:
            if ORIGINAL in vars(cls):
                delattr(base, name)
            else:
                super().__delattr__(name)

    return Forwarding


def _slot_of(original: nn.Module, slot: Any) -> property:
    return property(
        lambda _: slot.__get__(original),
        lambda _, value: slot.__set__(original, value),
        lambda _: slot.__delete__(original),
    )


def _give_class(model: nn.Module, table: PlanTable, methods: Collection[str]) -> None:
    """Make an object the optimized form of ``table.model``."""
    original, base = table.model, type(table.model)
    if is_generated(base):
        bases: tuple[type, ...] = (_Optimized, OwnGraph, base)
    elif issubclass(base, fx.GraphModule):
        bases = (_Optimized, base)
    else:
        bases = (_Optimized, Graphed) if base is nn.Module else (_Optimized, base, Graphed)
    members: dict[str, Any] = {name: _slot_of(original, slot) for name, slot in objects.slots_of(base).items()}
    for name in methods:
        stand_in = MethodStandIn(original, name, table)
        stand_in.module, members[name] = model, _Method(stand_in)
    if hasattr(base, "__del__"):
        members["__del__"] = lambda self: None  # the original's runs once both objects are gone
    # transformers keys hidden-state recording and save_pretrained on these names.
    members.update(__module__=base.__module__, __qualname__=base.__qualname__, __doc__=base.__doc__)
    members.update({TABLE: table, _BASE: base, _STATE: vars(original)})
    kind = types.new_class(
        base.__name__, bases, {"metaclass": _forwarding_metaclass(base)}, lambda n: n.update(members)
    )
    type.__setattr__(kind, ORIGINAL, original)
    _set_class(model, kind)
    object.__setattr__(model, "__dict__", vars(original))


def second_object(table: PlanTable, methods: Collection[str]) -> Any:
    """Return a new optimized model over the state of ``table.model``, whose ``methods`` use the table's plans."""
    model = object.__new__(type(table.model))
    _give_class(model, table, methods)
    return model


def plain_object(model: nn.Module) -> nn.Module:
    """Return a new instance of the user's class over a model's state, to be its original once it is optimized."""
    plain = without_stand_ins(model)
    object.__setattr__(plain, "__dict__", vars(model))
    return plain


def optimize_object(model: nn.Module, table: PlanTable, methods: Collection[str]) -> None:
    """Make ``model`` itself optimized. ``table.model`` is another object over its state."""
    if (earlier := table_of(model)) is not None:
        earlier.set_plans(())
        earlier.planner = None
    _give_class(model, table, methods)


def _plain_tree(module: nn.Module) -> nn.Module:
    """Return shallow copies of a module and its submodules, without anything of autolayout's."""
    copies: dict[int, Any] = {}
    for each in module.modules():
        copies[id(each)] = each if isinstance(each, torch.jit.ScriptModule) else without_stand_ins(each)
    for each in module.modules():
        if copies[id(each)] is not each:
            children = {name: copies.get(id(child)) for name, child in each._modules.items()}
            vars(copies[id(each)])["_modules"] = children
    return copies[id(module)]


def unwrap(model: M) -> M:
    """Return the model that an optimized one shares its state with, as an instance of the user's own class.

    Its pickle loads without autolayout. The optimized model stays as it is.

    Args:
        model: What ``optimize`` returned, or a module with a submodule that was optimized. For the latter the result
            is a shallow copy of each module, over the same weights.

    Raises:
        InputError: For anything else.
    """
    if not isinstance(model, nn.Module) or not any(map(table_of, model.modules())):
        raise InputError(f"this {type(model).__name__} did not come from autolayout.optimize; pass what that returned")
    for module in filter(table_of, model.modules()):
        refuse_if_edited(module, "the original")
    if any(table_of(module) for module in model.modules() if module is not model):
        return _plain_tree(model)  # type: ignore[return-value]
    return original_of(model)
