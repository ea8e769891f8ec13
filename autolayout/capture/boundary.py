"""Take a module call's arguments into its graph, and its result out of it."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch import fx, nn

from autolayout.capture.numbers import TracedNumber, concrete, traced
from autolayout.capture.program import NodeInfo
from autolayout.capture.tracer import Tracer, is_plain, tensor_leaves
from autolayout.core.arguments import CONSTANTS, Unsupported, build_record, is_record
from autolayout.core.objects import is_python_class


def trace_numbers(tracer: Tracer, call: tuple[tuple, dict], from_sample: bool) -> tuple[tuple, dict]:
    """Make the numbers that Python code passes in inputs of the graph.

    The sample is a throwaway copy, so those inside its lists, dicts and records are replaced too.
    """

    def trace(value: Any) -> Any:
        kind = type(value)
        if isinstance(value, TracedNumber) or kind in (int, float):
            return traced(tracer, tracer.outside(concrete(value)), concrete(value))
        if kind is torch.Size:
            return kind([trace(item) for item in value])
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return tuple.__new__(kind, map(trace, value))
        if from_sample and id(value) not in seen and value not in tracer.mutations:
            seen.add(id(value))
            if kind is list:
                value[:] = map(trace, value)
            elif kind is dict:
                value.update({key: trace(item) for key, item in value.items()})
            elif is_record(value) and not isinstance(value, dict):
                trace(vars(value))
        return value

    seen: set[int] = set()
    return trace(call[0]), {name: trace(value) for name, value in call[1].items()}


def graph_output(tracer: Tracer, result: Any, arguments: Any) -> Any:
    """Return a call's result as the argument of an output node.

    Raises:
        Unsupported: If a graph could not build it.
    """
    return _output(tracer, result, {id(item) for item in _mutables(arguments)}, {})


def _output(tracer: Tracer, value: Any, seen: set[int], used: dict[int, fx.Node]) -> Any:
    """Return the output as graph arguments, with nodes that rebuild any containers that fx has no literal for."""
    kind = type(value)
    if isinstance(value, torch.Tensor) and vars(value):
        raise Unsupported("a tensor with attributes")
    if isinstance(value, (torch.Tensor, TracedNumber)) or kind in (*CONSTANTS, int, float):
        return tracer.argument(value, used)
    if not isinstance(value, tuple):
        if id(value) in seen or isinstance(value, enum.Enum) or value in tracer.mutations:
            raise Unsupported(f"a {kind.__name__} that exists outside the call")
        seen.add(id(value))
    if isinstance(value, tuple) or kind is list:
        items: Any = [_output(tracer, item, seen, used) for item in value]
        if kind in (tuple, list):
            return kind(items)
    elif (kind is dict or is_record(value)) and all(type(key) in (str, int) for key in _keys(value)):
        items = [(key, _output(tracer, value[key], seen, used)) for key in _keys(value)]
        if kind is dict:
            return dict(items)
        # A transformers output holds each field twice, as an item and as an attribute.
        seen -= {id(item) for item in _mutables([value[key] for key in _keys(value)])}
    else:
        raise Unsupported(f"a {kind.__name__}")
    state = {key: _output(tracer, item, seen, used) for key, item in getattr(value, "__dict__", {}).items()}
    meta = NodeInfo(None, tracer.frame.path, opaque=True)
    if is_python_class(kind):
        tracer.frame.rely_on(kind)
    return tracer.add("call_function", build_record, (kind, items, state), {}, meta)


def classes_in(arguments: Any) -> list[type]:
    """Return the Python classes of a call's arguments, whose methods and attributes the call may use."""
    return [kind for kind in dict.fromkeys(map(type, _mutables(arguments))) if is_python_class(kind)]


def _keys(value: Any) -> list[Any]:
    return list(value.keys()) if isinstance(value, dict) else []


def containers(spec: Any) -> Any:
    """Return a call's spec without its tensors' strides, which an in-place operation may change."""
    if isinstance(spec, tuple):
        return None if spec and isinstance(spec[0], torch.dtype) else [containers(s) for s in spec]
    return spec


def _mutables(value: Any, depth: int = 0) -> list[Any]:
    if isinstance(value, (torch.Tensor, TracedNumber, nn.Module)) or depth > 8:
        return []
    inside = list(value) if isinstance(value, (tuple, list)) else [value[key] for key in _keys(value)]
    inside += vars(value).values() if is_record(value) else ()
    return [value, *(found for item in inside for found in _mutables(item, depth + 1))]


def only_tensors(value: Any) -> bool:
    """Return whether a result is a plain tensor, or a nest of tuples and lists of them."""
    if type(value) in (tuple, list):
        return all(item is None or only_tensors(item) for item in value) and bool(tensor_leaves(value))
    return is_plain(value)
