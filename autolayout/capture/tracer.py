"""A torch.fx tracer that follows real tensors instead of proxies.

The model runs for real under a torch function mode, so ``isinstance``, ``h += 1`` and factory functions behave as
they always do, and each torch call becomes a node. Only sizes are stood in for, by traced numbers.
"""

from __future__ import annotations

import enum
import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from autolayout import private
from autolayout.capture import aten, operators, scalars
from autolayout.capture.frames import Frame, GraphBreak, ambient_state, current_source
from autolayout.capture.numbers import TracedNumber, concrete, traced
from autolayout.capture.program import NodeInfo, TensorMeta, expect, info, map_values, outline, values_in
from autolayout.capture.python.mutation_tracker import MutationTracker
from autolayout.core.arguments import CONSTANTS, PLAIN_TENSORS
from autolayout.core.layout import is_dense
from autolayout.core.modules import is_library, tensors_by_path
from autolayout.guards.sources import Read

# Since 3.12, each change of a hook makes Python instrument all running code again.
_CHEAP_TO_UNHOOK = sys.version_info < (3, 12)


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    """Return what a graph may know about a tensor."""
    shape, strides = tuple(tensor.shape), tensor.stride()
    fills = tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    return TensorMeta(
        shape, strides, tensor.dtype, str(tensor.device), tensor.requires_grad, fills and is_dense(shape, strides)
    )


def is_plain(value: object) -> bool:
    """Return whether a value is an ordinary strided tensor or Parameter."""
    return type(value) in PLAIN_TENSORS and value.layout == torch.strided and not value.is_nested  # type: ignore[attr-defined]


def tensor_leaves(value: Any) -> list[torch.Tensor]:
    """Return the tensors among a node's nested arguments or results."""
    return [item for item in values_in(value) if isinstance(item, torch.Tensor)]


class Pending:
    """An operation whose arguments are resolved to nodes and that is about to run."""

    def __init__(self, tracer: Tracer, args: tuple, kwargs: dict[str, Any], may_draw: bool = True) -> None:
        self.nodes: dict[int, fx.Node] = {}
        self.args, self.kwargs = map_values((args, kwargs), lambda value: tracer.argument(value, self.nodes))
        self.tensors = [tensor for tensor in tensor_leaves((args, kwargs)) if is_plain(tensor)]
        self.versions = [private.version(tensor) for tensor in self.tensors]
        self.random_state = tracer.random_state() if may_draw else None  # another thread may draw meanwhile
        self.source = current_source()


class _Pause:
    """Written out, because contextlib's own code would be observed as the model's."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.hooks = tracer, (sys.gettrace(), sys.getprofile())

    def __enter__(self) -> None:
        self.tracer.pauses += 1
        if _CHEAP_TO_UNHOOK:
            sys.settrace(None)
            sys.setprofile(None)

    def __exit__(self, *error: object) -> None:
        if _CHEAP_TO_UNHOOK:
            sys.setprofile(self.hooks[1])
            sys.settrace(self.hooks[0])
        self.tracer.pauses -= 1


class Tracer(TorchFunctionMode):
    """Appends every torch call to one graph, and to the frame of the module call that made it."""

    traces_numbers = True

    def __init__(self, root: nn.Module, device: torch.device, random_state: Callable[[], object] = tuple) -> None:
        """``random_state`` returns a value that changes whenever a torch function draws a random number."""
        super().__init__()
        self.random_state = random_state
        self.graph = fx.Graph()
        self.device = device
        self.frame = Frame(root, "", None, ambient_state(device.type), graph_break=GraphBreak("is outside the model"))
        self.bound = WeakIdKeyDictionary()
        self.attributes: dict[int, tuple[torch.Tensor, list[tuple]]] = {}
        for path, tensor in tensors_by_path(root):
            self.attributes.setdefault(id(tensor), (tensor, []))[1].append(path)
        self.mutations = MutationTracker()
        self.scalars = scalars.Scalars(self.add)
        self.hook: Any = None  # the observer's trace function
        self.calls = 0  # of torch functions, including those that only read a size
        self.operations = 0  # those that may raise for another input
        self.pauses = 0
        self.rewriting = False  # torch functions are being called in place of an aten operator
        self.finished = False

    def paused(self) -> _Pause:
        """Return a context in which the tracer's own code, or a torch function's insides, run unobserved."""
        return _Pause(self)

    def note(self, read: Read) -> None:
        """Let the mutation tracker take in what a load is about to reach."""
        if not self.mutations.has_noted(read):
            self.pauses += 1
            try:
                self.mutations.note(read)
            finally:
                self.pauses -= 1

    def block(self, reason: str, suggestion: str = "", contained: bool = False) -> None:
        """Keep the running module call in Python. See GraphBreak."""
        self.frame.block(GraphBreak(reason, current_source(), contained, suggestion))

    def block_for_mode(self) -> None:
        """Keep the running call in Python because it switched the grad or autocast mode, which a graph does not."""
        reason, suggestion = "switches the grad or autocast mode", "Move that block into a submodule."
        self.frame.block(GraphBreak(reason, current_source(), True, suggestion, followed=True))

    def add(self, op: str, target: Any, args: tuple, kwargs: dict, meta: NodeInfo, name: str | None = None) -> fx.Node:
        """Append a node to the graph and to the running call."""
        node = self.graph.create_node(op, target, args, kwargs, name)
        node.meta["info"] = meta
        if op not in ("placeholder", "get_attr"):
            self.frame.nodes.append(node)
        return node

    def outside(self, value: Any) -> fx.Node:
        """Return a node for a value that no traced operation made."""
        meta = meta_of(value) if is_plain(value) else None if isinstance(value, torch.Tensor) else value
        return self.add("placeholder", "outside", (), {}, NodeInfo(meta, self.frame.path))

    def argument(self, value: Any, used: dict[int, fx.Node]) -> Any:
        """Return the node, or the constant, that stands for a value in the graph."""
        if isinstance(value, TracedNumber):
            return value.source if value.recorder is self else value.value
        if isinstance(value, torch.Tensor):
            if id(value) not in used:
                used[id(value)] = self._tensor(value)
            return used[id(value)]
        if isinstance(value, np.generic):
            return value.item()
        if type(value) not in (*CONSTANTS, int, float, complex):
            if isinstance(value, enum.Enum) and isinstance(value, (str, int)):
                return value.value
            self.block(f"passes a {type(value).__name__} to a torch function")
            return None
        return value

    def _tensor(self, tensor: torch.Tensor) -> fx.Node:
        if not is_plain(tensor):
            self.block("uses a sparse or nested tensor, or a tensor subclass")
        elif id(tensor) in self.attributes:
            node = self.add("get_attr", "attribute", (), {}, NodeInfo(meta_of(tensor), self.frame.path))
            node.meta["paths"], node.meta["tensor"] = self.attributes[id(tensor)][1], id(tensor)
            return node
        if tensor not in self.bound:
            reason = "uses a tensor that is neither an argument, an attribute nor the result of a torch function"
            suggestion = "Register it as a buffer, or pass it in."
            if isinstance(tensor, nn.Parameter):
                reason = "uses a parameter that belongs to none of its submodules"
                suggestion = "Optimize the module that owns the parameter, or make that module a submodule."
            self.block(reason, suggestion)
            self.bound[tensor] = self.outside(tensor)
        return self.bound[tensor]

    def rebind(self, pending: Pending) -> None:
        """Point a call's arguments at their nodes again: a write inside must not leave the caller pointing into it."""
        for tensor in pending.tensors:
            if id(tensor) not in self.attributes:
                self.bound[tensor] = pending.nodes[id(tensor)]

    # Traced numbers report here.

    def _number_node(self, function: Callable[..., Any], operands: tuple, value: Any) -> fx.Node:
        args = tuple(self.argument(operand, {}) for operand in operands)
        return self.add("call_function", function, args, {}, NodeInfo(value, self.frame.path))

    def _following(self) -> bool:
        return self.frame.follows_sizes and not (self.pauses or self.finished)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return the result of arithmetic on traced numbers, as a traced number."""
        following = self._following()
        with self.paused():
            value = function(*[v.item() if isinstance(v, np.generic) else v for v in concrete(operands)])
            if not following or type(value) not in (int, float):
                return value
            result = traced(self, self._number_node(function, operands, value), value)
            mixed = function in (max, min) and len(set(map(type, concrete(operands)))) > 1
            inherited = any(isinstance(operand, TracedNumber) and operand.type_varies for operand in operands)
            result.type_varies = mixed or inherited or function is operator.pow
            return result

    def guard_type(self, number: TracedNumber) -> None:
        """Guard on whether a number is an int or a float."""
        if self._following():
            with self.paused():
                number.type_varies = False
                self.guard_outline(number.source, number.value)

    def decide(self, function: Callable[..., Any] | None, *operands: Any) -> Any:
        """Return the outcome of a comparison, or without one a number's real value, and guard on it."""
        following = self._following()
        with self.paused():
            value = concrete(operands[0]) if function is None else bool(function(*concrete(operands)))
            if following:
                self.guard(
                    operands[0].source if function is None else self._number_node(function, operands, value), value
                )
            return value

    def guard_outline(self, node: fx.Node, result: Any) -> None:
        """Guard on the types, lengths, ranks and dtypes in a result that untraced code made."""
        text = outline(result)
        self.guard(self.add("call_function", outline, (node,), {}, NodeInfo(text, self.frame.path)), text)

    def guard(self, node: Any, value: Any) -> None:
        """Make the graph fail unless a node has this value."""
        source = current_source()
        where = str(source or type(self.frame.module).__name__)
        self.add("call_function", expect, (node, value, where), {}, NodeInfo(None, self.frame.path, source))

    # Torch functions report here.

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if self.pauses:
            return func(*concrete(args), **concrete(kwargs or {}))
        self.calls += 1
        with self.paused():
            ordinary = aten.ordinary_form(func, args, kwargs or {})
            if ordinary is None:
                return self._record(func, args, kwargs or {})
        self.rewriting = True
        try:
            with self:  # torch takes a mode off its stack while the mode runs
                return ordinary(*args, **(kwargs or {}))
        finally:
            self.rewriting = False

    def _record(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        op, target, name, extra = operators.identify(func)
        if name in operators.SIZES or name in operators.STATIC:
            return self._metadata(name, args, kwargs, func(*concrete(args), **concrete(kwargs)))
        if not tensor_leaves((args, kwargs)) and name in operators.NO_TENSORS:
            return func(*concrete(args), **concrete(kwargs))
        if name in scalars.TO_PYTHON and (number := self._number_in(args[0])) is not args[0]:
            return self._read(name, number, func(*args))
        args, kwargs = self._with_numbers(name, args, kwargs)
        self.operations += 1
        if type(func) is FunctionType and not is_library(func.__globals__.get("__name__")):
            self.block(f"calls {name} through torch's override protocol, which hides what it does")
        short = aten.aten_name(func) or name
        if operators.draws_at_a_rate(short) and kwargs.get("training", True):
            self._guard_rates(args, kwargs)
        pending = Pending(self, args + extra, kwargs, operators.may_draw(func, name))
        try:
            result = func(*concrete(args), **concrete(kwargs))
        except Exception:
            self.block(f"handles an exception from {name}", "Test for the case beforehand.")
            raise
        self.frame.convolutions += name in operators.CONVOLUTIONS
        self.frame.grad_sensitive |= name == "requires_grad_" or bool(kwargs.get("requires_grad"))
        if ambient_state(self.device.type) != self.frame.ambient:
            self.block_for_mode()
        if name == "__setitem__" or (result is None and short.startswith("_assert")):
            self.finish(pending, op, target, None)
            return None
        if not all(map(is_plain, result if isinstance(result, (tuple, list)) and result else [result])):
            if name != "type" or not isinstance(result, str):
                self._unfollowable(name, args, result)
            return result
        if is_plain(result) and result.is_floating_point() and not any(t.is_floating_point() for t in pending.tensors):
            self.frame.rely_on(torch.get_default_dtype)
        custom = private.is_custom_operator(func) and aten.aten_name(func) is None
        result = self.finish(pending, op, target, result, short, opaque=custom, effect=custom, checked=custom)
        if self.scalars.follow(func, args, kwargs, result, self.frame) and result in self.bound:
            self.bound[result].meta["is_scalar"] = True
        return result

    def _with_numbers(self, name: str, args: tuple, kwargs: dict[str, Any]) -> tuple:
        """Return an operation's arguments with numbers for the 0-d tensors that it reads as sizes."""
        args, kwargs = scalars.with_numbers(name, args, kwargs, self._number_in)
        if self.scalars.forget_written(name, args, kwargs):
            self.block(f"passes {name} a buffer whose value it has read in Python", "Keep the value a Python number.")
        return args, kwargs

    def _number_in(self, tensor: torch.Tensor) -> Any:
        """Return the number in a 0-d tensor if the graph can compute it from sizes, and otherwise the tensor."""
        number = self.scalars.number_in(tensor, self.frame)
        if isinstance(number, fx.Node):
            return traced(self, number, info(number).value)
        return tensor if number is None else number

    def _read(self, name: str, number: Any, result: Any) -> Any:
        """Return what Python gets for reading such a number. Only ``item()`` may return a stand-in."""
        if isinstance(number, TracedNumber):
            if name == "item" and type(result) is not bool:
                return number
            self.guard(number.source, number.value)
        return result

    def _guard_rates(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Guard on whether each traced probability is zero: then torch neither draws nor copies."""
        for value in (*args, *kwargs.values()):
            if isinstance(value, TracedNumber) and self.frame.follows_sizes:
                self.guard(self._number_node(operator.eq, (value, 0), value.value == 0), value.value == 0)

    def _unfollowable(self, name: str, args: tuple, result: Any) -> None:
        if name == "requires_grad" and not (self.frame.ambient[0] or args[0].is_leaf):
            self.frame.grad_sensitive = True
        elif name in operators.MEMORY_READS:
            self.block(f"reads a tensor's {name}", "Drop the test: reshape() copies only when it must.", contained=True)
        elif name in operators.VALUE_READS:
            self.block(f"reads a tensor's values in Python ({name})", "Keep the value a tensor, as torch.where does.")
        else:
            self.block(f"calls {name}, which returns a {type(result).__name__}")

    def _metadata(self, name: str, args: tuple, kwargs: dict[str, Any], result: Any) -> Any:
        tensor = args[0] if args else next(iter(kwargs.values()))
        if not self.frame.follows_sizes or not isinstance(tensor, torch.Tensor):
            return result
        node = self._tensor(tensor)
        if name in operators.STATIC or node.op == "get_attr":  # the state guard covers the shapes of attributes
            return result

        def read(method: str, value: int, *arguments: Any) -> Any:
            return traced(
                self, self.add("call_method", method, (node, *arguments), {}, NodeInfo(value, self.frame.path)), value
            )

        if isinstance(result, torch.Size):
            return torch.Size([read("size", size, dim) for dim, size in enumerate(result)])
        if name == "size":
            return read("size", result, self.argument(args[1] if len(args) > 1 else kwargs["dim"], {}))
        if name == "__len__":
            self.guard(read("size", result, 0).source, result)
            return result
        return read("numel", result)

    def finish(self, pending: Pending, op: str, target: Any, result: Any, name: str = "", opaque: bool = False,
               effect: bool = False, checked: bool = False) -> Any:  # fmt: skip
        """Add the node for an operation that has run, bind its results, and return what the caller should get.

        ``opaque`` and ``effect`` are as in NodeInfo. With ``checked``, the graph guards on the result's outline.
        """
        written = [t for t, v in zip(pending.tensors, pending.versions, strict=True) if private.version(t) != v]
        written += operators.updated_statistics(name, target, pending)
        returned = any(result is tensor for tensor in pending.tensors)
        # A rate that is held in a tensor can leave zero, or return to it, without any guard noticing.
        rate_varies = operators.has_tensor_rate(name, pending)
        in_place = name.endswith("_") and not name.endswith("__")
        if returned and not written and (in_place or (rate_varies and pending.kwargs.get("inplace"))):
            written = [result]
        if returned and not written and "dropout" in name and not rate_varies:
            return result
        if returned and written:  # a view shares its base's version counter, but only one tensor was the target
            written = [result] if any(result is t for t in written) and not opaque else written

        node = self.add(op, target, pending.args, pending.kwargs, NodeInfo(None, ""), name.strip("_") or None)
        inputs = node.all_input_nodes
        outputs = tensor_leaves(result)
        storages = {private.storage_id(tensor) for tensor in outputs}

        def positions(tensors: list[torch.Tensor]) -> tuple[int, ...]:
            return tuple(sorted({inputs.index(pending.nodes[id(tensor)]) for tensor in tensors}))

        shared = [tensor for tensor in pending.tensors if private.storage_id(tensor) in storages]
        if rate_varies and "dropout" in name:
            shared.append(pending.tensors[0])  # which it returns at a rate of zero
        drew = pending.random_state is not None and self.random_state() != pending.random_state
        node.meta["info"] = NodeInfo(
            value=map_values(result, lambda value: meta_of(value) if is_plain(value) else None),
            module=self.frame.path,
            source=pending.source,
            aliases=positions(shared),
            writes=positions(written),
            in_place=any(result is tensor for tensor in written),
            random=drew or rate_varies,
            opaque=opaque,
            effect=effect,
        )
        if name in operators.RANK_VARIES:
            self.guard(
                self.add("call_method", "dim", (node,), {}, NodeInfo(result.dim(), self.frame.path)), result.dim()
            )
        if checked:
            self.guard_outline(node, result)
        elif type(result) in (tuple, list) and not (opaque or name in operators.FIXED_LENGTH):
            # torch's named tuples have fixed lengths, and so need no guard.
            self.guard(
                self.add("call_function", operators.LEN, (node,), {}, NodeInfo(len(result), self.frame.path)),
                len(result),
            )
        return self._bind(result, node, pending, keep=bool(written) or opaque)

    def _bind(self, result: Any, node: fx.Node, pending: Pending, keep: bool) -> Any:
        if isinstance(result, (tuple, list)):
            items = []
            for index, item in enumerate(result):
                meta = NodeInfo(info(node).value[index], self.frame.path, pending.source, aliases=(0,))
                part = self.add("call_function", operator.getitem, (node, index), {}, meta)
                items.append(self._bind(item, part, pending, keep))
            return result if all(map(operator.is_, items, result)) else type(result)(items)
        if not isinstance(result, torch.Tensor):
            return result
        if not keep and any(result is tensor for tensor in pending.tensors):
            # contiguous() and its like return their input for some inputs only, so the two need separate nodes.
            result = torch.ops.aten.alias.default(result)
        if id(result) not in self.attributes:
            self.bound[result] = node
        return result
