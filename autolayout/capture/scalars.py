"""Follow sizes that a model keeps in 0-d tensors, so that it may branch on them and pass them on as sizes.

Such a tensor starts as ``torch.tensor(size)``, or as a module's own buffer that is not persistent. Beside each
operation on it, the graph gets a node that computes the same as a Python number. The one that is not used is dropped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from autolayout import private
from autolayout.capture.frames import Frame
from autolayout.capture.numbers import TracedNumber
from autolayout.capture.operators import identify, names
from autolayout.capture.program import NodeInfo, find_function, name_function, values_in
from autolayout.core.arguments import PLAIN_TENSORS
from autolayout.guards.inspection import holds_one_number
from autolayout.guards.sources import NUMBER, Read

_FACTORIES = names("tensor as_tensor scalar_tensor")
_ARITHMETIC = names(
    "add sub mul div true_divide floor_divide remainder neg abs ceil floor round trunc sqrt log2 pow clamp maximum "
    "minimum max min eq ne lt le gt ge to int long float double __eq__ __and__ __or__ __invert__ __floordiv__ __mod__ "
    "__rsub__ __rdiv__ __rfloordiv__ __rmod__ __rpow__"
)
TO_PYTHON = names("item __bool__ __int__ __float__ __index__")
# These read every 0-d tensor after their first argument as a number.
_TAKE_SIZES = names("pad view reshape narrow expand repeat split interpolate")
_LITERALS = (bool, int, float, str, torch.dtype, type(None))


@functools.lru_cache(maxsize=4096, typed=True)
def on_scalars(target: str, dtypes: tuple, options: tuple, *operands: Any) -> Any:
    """Return the number that torch computes from operands, of which those with a dtype are 0-d tensors.

    Args:
        target: The name of a method of Tensor, or the result of ``name_function``.
        dtypes: A dtype or None for each operand. One more follows for the result, which may be the default dtype.
        options: The keyword arguments, as pairs.
        operands: The positional arguments.
    """
    function = find_function(target) if ":" in target else getattr(torch.Tensor, target)
    pairs = zip(operands, dtypes, strict=False)
    with torch.device("cpu"):
        return function(
            *[v if dtype is None else torch.tensor(v, dtype=dtype) for v, dtype in pairs], **dict(options)
        ).item()


class _Known(NamedTuple):
    """The number in a 0-d tensor.

    Attributes:
        number: The node that computes it, or the number itself if it is a buffer's.
        frame: The call in whose graph that is so.
        buffers: The buffers that it is computed from, by name.
    """

    number: Any
    frame: Frame
    buffers: dict[str, torch.Tensor]


def _is_alone_in_its_storage(value: Any) -> bool:
    is_plain = type(value) in PLAIN_TENSORS and value.layout == torch.strided and not value.is_nested
    return is_plain and value.numel() == 1 and value.untyped_storage().nbytes() == value.element_size()


class Scalars:
    """The 0-d tensors of one run whose numbers are known.

    Args:
        add: Appends a node to the graph, as ``Tracer.add`` does.
    """

    def __init__(self, add: Callable[..., fx.Node]) -> None:
        self._add = add
        self._known = WeakIdKeyDictionary()  # by storage. None for one that may have been written
        self._guarded = WeakIdKeyDictionary()  # the storages of the buffers that a guard covers

    def _find(self, value: Any, frame: Frame) -> _Known | None:
        if not (frame.follows_sizes and holds_one_number(value) and _is_alone_in_its_storage(value)):
            return None
        if value.untyped_storage() in self._known:
            known = self._known[value.untyped_storage()]
            return known if known is not None and known.frame is frame else None
        if any(isinstance(leaf, fx.Node) and leaf.meta.get("tensor") == id(value) for leaf in frame.leaves):
            return None  # another call may pass another tensor
        name = next((name for name, buffer in private.unsaved_buffers(frame.module) if buffer is value), None)
        return None if name is None else _Known(value.item(), frame, {name: value})

    def forget_written(self, name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Stop following the tensors that an operation may write to. Returns whether a guard relies on one of them."""
        given = values_in(kwargs if name in _ARITHMETIC else (args, kwargs))
        storages = [value.untyped_storage() for value in given if _is_alone_in_its_storage(value)]
        self._known.update([(storage, None) for storage in storages])
        return any(storage in self._guarded for storage in storages)

    def follow(self, function: Any, args: tuple, kwargs: dict[str, Any], result: Any, frame: Frame) -> bool:
        """Add a node that repeats an operation on Python numbers, if all of them are known. Returns whether it did."""
        op, target, name, _ = identify(function)
        if not (name in _ARITHMETIC or name in _FACTORIES) or not holds_one_number(result):
            return False
        target = target if op == "call_method" else name_function(target)
        known = {at: found for at, value in enumerate(args) if (found := self._find(value, frame)) is not None}
        options = {key: value for key, value in kwargs.items() if key != "device"}  # the result is on the host
        others = [value for at, value in enumerate(args) if at not in known and not isinstance(value, TracedNumber)]
        if not isinstance(target, str) or any(type(value) not in _LITERALS for value in (*others, *options.values())):
            return False
        dtypes = (*[value.dtype if at in known else None for at, value in enumerate(args)], result.dtype)
        operands = [
            known[at].number if at in known else getattr(value, "source", value) for at, value in enumerate(args)
        ]
        arguments = target, dtypes, tuple(options.items()), *operands
        number = self._add("call_function", on_scalars, arguments, {}, NodeInfo(result.item(), frame.path))
        buffers = {name: buffer for found in known.values() for name, buffer in found.buffers.items()}
        self._known[result.untyped_storage()] = _Known(number, frame, buffers)
        return True

    def number_in(self, value: Any, frame: Frame) -> Any:
        """Return the node or the constant for the number in a tensor, and guard its buffers. None if it is unknown."""
        known = self._find(value, frame)
        if known is None or any(self._find(buffer, frame) is None for buffer in known.buffers.values()):
            return None
        for name, buffer in known.buffers.items():
            self._guarded[buffer.untyped_storage()] = True
            frame.reads[Read(NUMBER, name)] = nn.Module.__init__.__code__, 0, True
        return known.number


def with_numbers(name: str, args: tuple, kwargs: dict[str, Any], number: Callable[[torch.Tensor], Any]) -> tuple:
    """Return an operation's arguments with ``number(tensor)`` for each 0-d tensor that torch reads as a size."""

    def visit(value: Any, is_size: bool) -> Any:
        if type(value) is slice:
            return slice(*visit((value.start, value.stop, value.step), True))
        if type(value) in (tuple, list):
            return type(value)(visit(item, is_size) for item in value)
        return number(value) if is_size and holds_one_number(value) and value.dtype is not torch.bool else value

    if name not in _TAKE_SIZES and name != "__getitem__":
        return args, kwargs
    is_size = name in _TAKE_SIZES
    return (*args[:1], *visit(args[1:], is_size)), {
        key: visit(item, is_size and key != "input") for key, item in kwargs.items()
    }
