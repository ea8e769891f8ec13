"""The captured form of one module call: an fx graph as plain records, with what the run showed about each value."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autolayout import private
from autolayout.core.layout import Order, order_of
from autolayout.guards.state_guard import AssumedState


class GuardFailed(Exception):
    """A graph was called with shapes or numbers that take the model's code down another branch."""


@fx.node.has_side_effect  # or dead-code elimination would remove every guard
def expect(value: object, expected: object, where: str) -> None:
    """Raise GuardFailed unless a value in a graph is what it was in the sample's run."""
    if value != expected:
        found = f"{value!r} where the sample gave {expected!r}"
        raise GuardFailed(f"a shape or number takes another branch than the sample did ({where}: {found})")


def outline(value: object) -> str:
    """Return what a graph takes for granted about an untraced call's result."""
    if isinstance(value, torch.Tensor):
        extras = "" if value.layout == torch.strided and not vars(value) else " that is sparse or has attributes"
        return f"{value.dim()}-D {str(value.dtype).removeprefix('torch.')} {type(value).__name__}{extras}"
    if isinstance(value, (tuple, list)):
        return f"{type(value).__name__} of ({', '.join(map(outline, value))})"
    return type(value).__name__


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class TensorMeta:
    """What a tensor looked like in the original run."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str
    requires_grad: bool
    whole: bool  # dense and filling its storage, so a copy can stand in for it

    @property
    def order(self) -> Order:
        return order_of(self.shape, self.strides)

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(frozen=True)
class NodeInfo:
    """What the run showed about one node. ``value`` is a TensorMeta, a number, a tuple of those, or None."""

    value: Any
    module: str  # the path from the model's root
    source: SourceLine | None = None
    aliases: tuple[int, ...] = ()  # positions in all_input_nodes whose memory the result shares
    writes: tuple[int, ...] = ()  # positions in all_input_nodes that were written
    in_place: bool = False  # the result is the written tensor itself
    random: bool = False
    opaque: bool = False  # runs code that was not traced
    effect: bool = False  # does something beyond its tensors that must happen exactly once
    hands_out: bool = False  # gives its tensors to Python code that may keep them, but does not write to them


@dataclass(frozen=True)
class Ref:
    """A use of a node's value in a row's arguments."""

    name: str


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    target: Any  # for call_function, the result of name_function
    args: tuple
    kwargs: dict[str, Any]
    info: NodeInfo


@dataclass(frozen=True)
class Call:
    """A submodule call that took one tensor and returned one: what a user's implementation can replace."""

    module: str  # the path from the program's own module
    input: str
    output: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Conditions:
    """The calls that a program is right for, beyond the guards inside its graph."""

    arguments: tuple
    grad: bool
    grad_sensitive: bool  # the code asked about, or switched, the grad mode
    autocast: torch.dtype | None
    device_type: str
    assumptions: AssumedState
    training: bool  # the module's mode. It is among the assumptions if the code read it


@dataclass(frozen=True, eq=False)
class Program:
    module: str  # the path from the model's root
    rows: tuple[Row, ...]
    calls: tuple[Call, ...]
    conditions: Conditions
    method: str = "forward"  # the method of the module that this graph stands for

    @functools.cached_property
    def graph(self) -> fx.Graph:
        graph = fx.Graph()
        nodes: dict[str, fx.Node] = {}
        for row in self.rows:
            target = find_function(row.target) if row.op == "call_function" else row.target
            args, kwargs = map_values((row.args, row.kwargs), lambda v: nodes[v.name] if isinstance(v, Ref) else v)
            node = nodes[row.name] = graph.create_node(row.op, target, args, kwargs, row.name)
            node.meta["info"] = row.info
        return graph


def info(node: fx.Node) -> NodeInfo:
    """Return what the traced run showed about a node."""
    return node.meta["info"]


def tensor_meta(value: object) -> TensorMeta | None:
    """Return the TensorMeta of a node that holds one tensor, and None for anything else."""
    found = info(value).value if isinstance(value, fx.Node) else None
    return found if isinstance(found, TensorMeta) else None


def map_values(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply a function to the leaves of nested arguments, giving plain containers."""
    if isinstance(value, tuple):
        return tuple([map_values(item, function) for item in value])
    if isinstance(value, list):
        return [map_values(item, function) for item in value]
    if isinstance(value, dict):
        return {key: map_values(item, function) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_values((value.start, value.stop, value.step), function))
    return function(value)


def values_in(value: Any) -> list[Any]:
    """Return the leaves of nested arguments."""
    found: list[Any] = []
    map_values(value, found.append)
    return found


_HOMES = ("torch", "torch.nn.functional", "torch.fft", "torch.linalg", "torch.special", "torch._C._nn", "torch._VF")


@functools.lru_cache(maxsize=1024)
def name_function(function: Any) -> Any:
    """Return a function as a string that pickles, where it has one; many of torch's own functions do not pickle."""
    if private.is_custom_operator(function):
        return f"torch.ops:{function}"
    name = getattr(function, "__name__", "")
    for home in (*_HOMES, getattr(function, "__module__", None) or ""):
        if getattr(sys.modules.get(home), name, None) is function:
            return f"{home}:{name}"
    return function


def find_function(target: Any) -> Any:
    """Undo ``name_function``."""
    if not isinstance(target, str):
        return target
    home, _, name = target.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(home))
