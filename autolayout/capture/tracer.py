"""A torch.fx tracer that follows real tensors instead of proxies.

The model runs for real under a torch function mode, so ``isinstance``, ``h += 1`` and factory functions behave as
they always do, and each torch call becomes a node. Only sizes are stood in for, by traced numbers.
"""

from __future__ import annotations

import enum
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from autolayout import private
from autolayout.capture import operators
from autolayout.capture.frames import Frame, Obstacle, ambient_state, current_source
from autolayout.capture.numbers import Traced, concrete, traced
from autolayout.capture.program import Fact, Info, expect, info, map_values, values_in
from autolayout.runtime.arguments import CONSTANTS, PLAIN_TENSORS
from autolayout.runtime.layout import is_dense
from autolayout.runtime.state import tensors_by_path


def fact_of(tensor: torch.Tensor) -> Fact:
    shape, strides = tuple(tensor.shape), tensor.stride()
    fills = tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    return Fact(
        shape, strides, tensor.dtype, str(tensor.device), tensor.requires_grad, fills and is_dense(shape, strides)
    )


def is_plain(value: object) -> bool:
    return type(value) in PLAIN_TENSORS and value.layout == torch.strided and not value.is_nested  # type: ignore[attr-defined]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [item for item in values_in(value) if isinstance(item, torch.Tensor)]


class Pending:
    """An operation whose arguments are resolved to nodes and that is about to run."""

    def __init__(self, tracer: Tracer, args: tuple, kwargs: dict[str, Any]) -> None:
        self.nodes: dict[int, fx.Node] = {}
        self.args, self.kwargs = map_values((args, kwargs), lambda value: tracer.argument(value, self.nodes))
        self.tensors = [tensor for tensor in tensors_in((args, kwargs)) if is_plain(tensor)]
        self.versions = [private.version(tensor) for tensor in self.tensors]
        self.random_state = tracer.random_state()
        self.source = current_source()


class Tracer(TorchFunctionMode, fx.proxy.TracerBase):
    """Appends every torch call to one graph, and to the frame of the module call that made it."""

    def __init__(self, root: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.device = device
        self.frame = Frame(root, "", None, ambient_state(device.type), obstacle=Obstacle("is outside the model"))
        self.bound = WeakIdKeyDictionary()
        self.attributes: dict[int, tuple[torch.Tensor, list[tuple]]] = {}
        for path, tensor in tensors_by_path(root):
            self.attributes.setdefault(id(tensor), (tensor, []))[1].append(path)
        self.pauses = 0
        self.finished = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run the tracer's own code, or a torch function's insides, unobserved."""
        observer = sys.getprofile()
        sys.setprofile(None)
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1
            sys.setprofile(observer)

    def block(self, reason: str, suggestion: str = "", contained: bool = False, effect: bool = False) -> None:
        self.frame.block(Obstacle(reason, current_source(), contained, effect, suggestion))

    def random_state(self) -> list[bytes]:
        states = [torch.get_rng_state()] + (
            [torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else []
        )
        return [state.numpy().tobytes() for state in states]

    def add(self, op: str, target: Any, args: tuple, kwargs: dict, facts: Info, name: str | None = None) -> fx.Node:
        node = self.graph.create_node(op, target, args, kwargs, name)
        node.meta["info"] = facts
        if op not in ("placeholder", "get_attr"):
            self.frame.nodes.append(node)
        return node

    def outside(self, value: Any) -> fx.Node:
        """A node for a value that no traced operation made."""
        facts = fact_of(value) if is_plain(value) else None if isinstance(value, torch.Tensor) else value
        return self.add("placeholder", "outside", (), {}, Info(facts, self.frame.path))

    def argument(self, value: Any, used: dict[int, fx.Node]) -> Any:
        """The node, or the constant, that stands for a value in the graph."""
        if isinstance(value, Traced):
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
            self.block(f"passes a {type(value).__name__} to a torch function", contained=True, effect=True)
            return None
        return value

    def _tensor(self, tensor: torch.Tensor) -> fx.Node:
        if not is_plain(tensor):
            self.block("uses a sparse or nested tensor, or a tensor subclass")
        elif id(tensor) in self.attributes:
            node = self.add("get_attr", "attribute", (), {}, Info(fact_of(tensor), self.frame.path))
            node.meta["paths"], node.meta["tensor"] = self.attributes[id(tensor)][1], id(tensor)
            return node
        if tensor not in self.bound:
            reason = "uses a tensor that is neither an argument, an attribute nor the result of a torch function"
            self.block(reason, "Register it as a buffer, or pass it in.", contained=True, effect=True)
            self.bound[tensor] = self.outside(tensor)
        return self.bound[tensor]

    # Traced numbers report here.

    def _number_node(self, function: Callable[..., Any], operands: tuple, value: Any) -> fx.Node:
        args = tuple(self.argument(operand, {}) for operand in operands)
        return self.add("call_function", function, args, {}, Info(value, self.frame.path))

    def _following(self) -> bool:
        return not (self.pauses or self.finished or self.frame.obstacle)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        following = self._following()
        with self.paused():
            value = function(*[v.item() if isinstance(v, np.generic) else v for v in concrete(operands)])
            if not following or type(value) not in (int, float):
                return value
            return traced(self, self._number_node(function, operands, value), value)

    def decide(self, function: Callable[..., Any] | None, *operands: Any) -> Any:
        following = self._following()
        with self.paused():
            value = concrete(operands[0]) if function is None else bool(function(*concrete(operands)))
            if following:
                self.guard(
                    operands[0].source if function is None else self._number_node(function, operands, value), value
                )
            return value

    def guard(self, node: Any, value: Any) -> None:
        source = current_source()
        where = str(source or type(self.frame.module).__name__)
        self.add("call_function", expect, (node, value, where), {}, Info(None, self.frame.path, source))

    # Torch functions report here.

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if self.pauses:
            return func(*concrete(args), **concrete(kwargs or {}))
        with self.paused():
            return self._record(func, args, kwargs or {})

    def _record(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        op, target, name, extra = operators.identify(func)
        if name in operators.SIZES or name in operators.STATIC:
            return self._metadata(name, args, kwargs, func(*concrete(args), **concrete(kwargs)))
        if not tensors_in((args, kwargs)) and name in operators.NO_TENSORS:
            return func(*concrete(args), **concrete(kwargs))
        pending = Pending(self, args + extra, kwargs)
        result = func(*concrete(args), **concrete(kwargs))
        self.frame.convolutions += name in operators.CONVOLUTIONS
        if ambient_state(self.device.type) != self.frame.ambient:
            self.block("switches the grad or autocast mode", "Move that block into a submodule.", contained=True)
        if name == "__setitem__":
            self.finish(pending, op, target, None)
            return None
        if not all(map(is_plain, result if isinstance(result, (tuple, list)) and result else [result])):
            if name != "type" or not isinstance(result, str):
                self._unfollowable(name, args, result)
            return result
        return self.finish(pending, op, target, result, name, private.is_custom_operator(func))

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
        if self.frame.obstacle or not isinstance(tensor, torch.Tensor):
            return result
        node = self._tensor(tensor)
        if name in operators.STATIC or node.op == "get_attr":  # the watch guards the shapes of attributes
            return result

        def read(method: str, value: int, *arguments: Any) -> Any:
            return traced(
                self, self.add("call_method", method, (node, *arguments), {}, Info(value, self.frame.path)), value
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
               effect: bool = False) -> Any:  # fmt: skip
        """Add the node for an operation that has run, bind its results, and return what the caller should get."""
        written = [t for t, v in zip(pending.tensors, pending.versions, strict=True) if private.version(t) != v]
        written += operators.updated_statistics(name, target, pending)
        returned = any(result is tensor for tensor in pending.tensors)
        if returned and not written and name.endswith("_") and not name.endswith("__"):
            written = [result]
        if returned and not written and "dropout" in name:
            return result
        if returned and written:  # a view shares its base's version counter, but only one tensor was the target
            written = [result] if any(result is t for t in written) and not opaque else written

        node = self.add(op, target, pending.args, pending.kwargs, Info(None, ""), name.strip("_") or None)
        inputs = node.all_input_nodes
        outputs = tensors_in(result)
        storages = {private.storage_id(tensor) for tensor in outputs}

        def positions(tensors: list[torch.Tensor]) -> tuple[int, ...]:
            return tuple(sorted({inputs.index(pending.nodes[id(tensor)]) for tensor in tensors}))

        node.meta["info"] = Info(
            value=map_values(result, lambda value: fact_of(value) if is_plain(value) else None),
            module=self.frame.path,
            source=pending.source,
            aliases=positions([tensor for tensor in pending.tensors if private.storage_id(tensor) in storages]),
            writes=positions(written),
            in_place=any(result is tensor for tensor in written),
            random=self.random_state() != pending.random_state,
            opaque=opaque,
            effect=effect or (opaque and op == "call_function" and private.is_custom_operator(target)),
        )
        if name in operators.RANK_VARIES:
            self.guard(self.add("call_method", "dim", (node,), {}, Info(result.dim(), self.frame.path)), result.dim())
        if name in operators.COUNT_VARIES:
            self.guard(
                self.add("call_function", operators.LEN, (node,), {}, Info(len(result), self.frame.path)), len(result)
            )
        return self._bind(result, node, pending, keep=bool(written) or opaque)

    def _bind(self, result: Any, node: fx.Node, pending: Pending, keep: bool) -> Any:
        if isinstance(result, (tuple, list)):
            items = []
            for index, item in enumerate(result):
                facts = Info(info(node).value[index], self.frame.path, pending.source, aliases=(0,))
                part = self.add("call_function", operator.getitem, (node, index), {}, facts)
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
