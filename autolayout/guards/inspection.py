"""Look inside one object without running any of its code: what it is, and which other objects it leads to."""

from __future__ import annotations

import logging
import os
import sys
import threading
import types
from typing import Any, TypeGuard

import torch
from torch import nn

from autolayout import devices, private
from autolayout.core.layout import order_of
from autolayout.core.modules import Replacement, base_class
from autolayout.core.objects import MISSING, is_python_class, slot_value, slots_of
from autolayout.errors import swallowed
from autolayout.guards import purity
from autolayout.guards.fast_check import FastCheck
from autolayout.guards.inspection_rules import RULES, STATELESS
from autolayout.guards.object_info import ObjectInfo, class_name
from autolayout.guards.sources import ASKS_TENSORS, CALLS_ITSELF, Reads, is_rewritten

logger = logging.getLogger(__name__)

ORDER = ".dim_order()"  # the step to a tensor's dimension order

_TENSOR_TABLES = ("_parameters", "_buffers", "_modules")


def holds_one_number(value: object) -> TypeGuard[torch.Tensor]:
    """Return whether a value is an ordinary 0-d tensor on the host, which needs no gradient."""
    if not isinstance(value, torch.Tensor) or type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    is_real = not (value.requires_grad or value.is_complex() or value.is_quantized)
    return is_real and value.dim() == 0 and devices.of(value.device).is_host


class Inspector:
    """Makes ObjectInfos for code with the given Reads, and leaves a FastCheck of where it looked.

    Args:
        reads: What the code loaded.
        root: The module that a graph belongs to. Its hooks run outside the graph, so they do not matter.
        hidden: An attribute of ``root`` to pass over: the entry point, which other tools wrap.
    """

    def __init__(self, reads: Reads, root: nn.Module | None = None, hidden: str = "") -> None:
        self.reads, self.root, self.hidden = reads, root, hidden
        self.fast_check = FastCheck()
        self._module_keys = reads.names | {*_TENSOR_TABLES, *private.MODULE_HOOKS, "_compiled_call_impl"}
        self._layouts: dict[int, tuple[type, type, dict[str, Any]]] = {}

    def inspect(self, value: Any) -> ObjectInfo:
        """Return the ObjectInfo of any object that is not an atom."""
        try:
            return self._inspect(value)
        except Exception as error:  # a class can make even a look at its instances fail
            label = f"a {type(value).__name__}"
            swallowed(logger, error, f"looking at {label}")
            return ObjectInfo(label, problem=label)

    def _inspect(self, value: Any) -> ObjectInfo:
        kind = type(value)
        if value is os.environ:
            return self._environment()
        if value is sys.modules:
            return ObjectInfo("sys.modules", problem="the table of all Python modules")
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if kind is purity.Query:
            return ObjectInfo(str(self.fast_check.probe(lambda: [value.function(*value.classes)])[0]))
        if private.is_custom_operator(value):
            return ObjectInfo(str(value))
        if purity.is_pure_numpy(value):
            return ObjectInfo(f"numpy.{value.__name__}")
        _, compiled, slots = self._layout(kind)
        owner = base_class(value) if issubclass(kind, nn.Module) else kind
        info = ObjectInfo(f"a {class_name(owner)}")
        rule = next((RULES[base] for base in kind.__mro__ if base in RULES), None)
        if rule is not None:
            rule(value, info, self.reads, self.fast_check)
        elif compiled is not object and compiled not in STATELESS:
            info.problem = info.label
        if info.problem is None and not issubclass(kind, (type, types.FunctionType)):
            self._attributes(value, info, slots)
        if info.problem is None and is_python_class(owner):
            self.fast_check.type_of(value)
            info.parts[class_name(owner)] = owner
        info.unique |= kind is object
        return info

    def _layout(self, kind: type) -> tuple[type, type, dict[str, Any]]:
        """Return a class, its first compiled base that stores anything, and the descriptors of its slots."""
        if id(kind) not in self._layouts:
            compiled = [base for base in kind.__mro__ if not is_python_class(base)]
            storing = next((base for base in compiled if base.__basicsize__ > object.__basicsize__), object)
            self._layouts[id(kind)] = kind, storing, slots_of(kind)
        return self._layouts[id(kind)]

    def _attributes(self, value: Any, info: ObjectInfo, slots: dict[str, Any]) -> None:
        kind = type(value)
        if issubclass(kind, threading.local):
            return
        if not issubclass(kind, types.ModuleType):
            info.whole = self.reads.is_whole(kind)
        self.fast_check.has_slots |= bool(slots)
        for name, slot in slots.items():
            read = self.fast_check.slot if info.whole or name in self.reads.names else slot_value
            if (item := read(value, slot)) is not MISSING:
                info.named[name] = item
        if not kind.__dictoffset__:
            return
        state = object.__getattribute__(value, "__dict__")
        if type(kind.__getattribute__) is types.WrapperDescriptorType:  # the whole dict can be replaced
            self.fast_check.attribute(value, "__dict__")
        elif not issubclass(kind, types.ModuleType):
            self.fast_check.probe(lambda: [object.__getattribute__(value, "__dict__")])
        if issubclass(kind, nn.Module) and "_modules" in state:
            self._module(value, state, info)
            return
        self.fast_check.table(state, None if info.whole else self.reads.names)
        info.named |= dict.items(state)

    def _module(self, module: nn.Module, state: dict[str, Any], info: ObjectInfo) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            info.problem = "a TorchScript module"
            return
        fast_check, outermost = self.fast_check, module is self.root and CALLS_ITSELF not in self.reads.features
        fast_check.table(state, None if info.whole else self._module_keys)
        hooks = [] if outermost else [state[name] for name in private.MODULE_HOOKS]
        tables = [state[name] for name in _TENSOR_TABLES]
        for table in (*tables, *hooks):
            fast_check.table_or_empty(table)
        info.unique = info.is_module = True
        info.parts |= {f".{name}": item for table in tables for name, item in dict.items(table)}
        numbers = {name: state["_buffers"].get(name) for name in sorted(self.reads.numbers)}
        if numbers := {name: buffer for name, buffer in numbers.items() if holds_one_number(buffer)}:
            values = fast_check.probe(lambda: list(map(torch.Tensor.tolist, numbers.values())))
            info.parts |= {f".{name}.item()": value for name, value in zip(numbers, values, strict=True)}
        if count := sum(map(len, hooks)):
            info.label += f" with {count} hook{'s' * (count > 1)}"
        if not outermost and state.get("_compiled_call_impl") is not None:
            info.label += ", compiled"
        for name, item in list(state.items()):
            if name in _TENSOR_TABLES or name == "_call_impl" or (name == self.hidden and module is self.root):
                continue
            while issubclass(type(item), Replacement):
                item = MISSING if item.own_forward is None else item.own_forward
            if item is not MISSING and not is_rewritten(item):
                info.named[name] = item

    def _tensor(self, tensor: torch.Tensor) -> ObjectInfo:
        if nn.parameter.is_lazy(tensor):
            self.fast_check.type_of(tensor)
            return ObjectInfo("a lazy tensor", unique=True)
        self.fast_check.tensors.append(tensor)
        kind = type(tensor)
        family = "Tensor" if kind is nn.Parameter and "Parameter" not in self.reads.names else kind.__name__
        dtype = str(tensor.dtype).removeprefix("torch.")
        shape = "?" if tensor.is_nested else list(tensor.shape)
        info = ObjectInfo(f"a {dtype}{shape} {family} on {tensor.device}", unique=True)
        if tensor.layout == torch.strided and not tensor.is_nested:
            info.parts[ORDER] = order_of(tensor.shape, tensor.stride())
        state = vars(tensor)
        if ASKS_TENSORS in self.reads.features or state.keys() & self.reads.names:
            self.fast_check.table(state, self.reads.names)
            info.named = dict(state)
        return info

    def _environment(self) -> ObjectInfo:
        keys = sorted(self.reads.environment)
        values = self.fast_check.probe(lambda: [os.environ.get(key, MISSING) for key in keys])
        parts = {f"the environment variable {key}": value for key, value in zip(keys, values, strict=True)}
        return ObjectInfo("os.environ", {"_Environ": type(os.environ)} | parts, selective=True)
