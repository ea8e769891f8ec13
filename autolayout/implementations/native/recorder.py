"""Note the kernels and the operators that some code runs, so that ``training/tape.py`` can run them again.

The notes are right for inputs with the recorded shapes, strides and dtypes. Code whose course could depend on anything
else raises Unrecordable. Each storage gets a number and one tensor, its *base*. All other tensors are views of that.
"""

from __future__ import annotations

import array
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from autolayout import private

_MOST_BYTES = 160 << 20  # that one recording allocates. Such large tensors leave Python little share of the time
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
_Function = TypeVar("_Function", bound=Callable[..., Any])
ARENA, OWN_WORDS = -1, -2  # the bases that are no tensor: memory that lasts for one run, and a Launch's own words


class Unrecordable(RuntimeError):
    """The code did something that cannot be repeated from notes."""


class View(NamedTuple):
    """A recorded tensor. ``layout`` is None for a base, and otherwise its shape, strides and offset from the base."""

    base: int
    layout: tuple | None = None


class Launch(NamedTuple):
    """A call of a kernel, with the addresses of its tensors left open.

    Attributes:
        kernel: Its name.
        words: Its arguments.
        pointers: Which word points into which base, and how many bytes far.
        owner: What keeps alive the tables that other words point at.
        arena: How many floats of the arena it and the launches before it may be using.
    """

    kernel: str
    words: array.array
    pointers: list[tuple[int, int, int]]
    owner: Any = None
    arena: int = 0

    @property
    def used(self) -> set[int]:
        """The bases that are tensors."""
        return {base for _, base, _ in self.pointers if base >= 0}

    def moved(self, places: dict[int, tuple[int, int]]) -> Launch:
        """Return it with some of its bases replaced, each by an offset into another."""
        moves = [(word, *places.get(base, (base, 0)), offset) for word, base, offset in self.pointers]
        return self._replace(pointers=[(word, base, start + offset) for word, base, start, offset in moves])


class OperatorCall(NamedTuple):
    """A call of a Python function, with a View for each tensor.

    Attributes:
        results: For each new tensor, its place if there are several, its base, and its ``layout_of``.
        used: The bases that it reads, writes or makes.
    """

    function: Callable[..., Any]
    args: list
    kwargs: dict[str, Any]
    results: list[tuple[int | None, int, tuple]]
    used: set[int]


def mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Return an argument with a function applied to each item of one class in it."""
    if isinstance(value, kind):
        return function(value)
    return [mapped(item, kind, function) for item in value] if type(value) in (list, tuple) else value


def layout_of(tensor: torch.Tensor) -> tuple:
    """Return a tensor's shape, strides and dtype."""
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


class Recorder(private.dispatch_mode_class()):  # type: ignore[misc]
    """Notes what runs under ``record``, and keeps every tensor alive so that no address is used twice.

    Attributes:
        bases: The tensors that it has met, from the inputs on.
        allocated: By base, the ``layout_of`` each tensor that was made empty for a kernel to fill.
        is_paused: Whether it lets everything pass unnoted.
    """

    changes_no_operator = True  # so the kernels may run under it

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch 2.14 would import Dynamo, which takes over a second

    def __init__(self) -> None:
        super().__init__()
        self.bases: list[torch.Tensor] = []
        self._known: dict[int, tuple[int, tuple, int]] = {}  # by storage: its number, and its base's layout and offset
        self._steps: list[Launch | OperatorCall] = []
        self.allocated: dict[int, tuple] = {}
        self._bytes = 0
        self.is_paused = False

    def record(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function, and note what it runs."""
        try:
            try:
                _local.recorder = self
                private.push_dispatch_mode(self)
                return function(*args)
            finally:
                self._stop()
        finally:
            self._stop()  # Ctrl-C may have cut the first one short

    def _stop(self) -> None:
        _local.recorder = None
        private.pop_dispatch_mode(self)

    def add(self, tensor: torch.Tensor) -> int:
        """Number a tensor whose storage is new."""
        self._bytes += tensor.untyped_storage().nbytes()
        if self._bytes > _MOST_BYTES:
            raise Unrecordable("its tensors are too large to gain")
        self._known[private.storage_id(tensor)] = len(self.bases), layout_of(tensor), int(tensor.storage_offset())
        self.bases.append(tensor.detach() if tensor.requires_grad else tensor)
        return len(self.bases) - 1

    def view_of(self, tensor: torch.Tensor) -> View:
        """Return how to find a tensor in a later run."""
        if private.storage_id(tensor) not in self._known:
            raise Unrecordable("it uses a tensor that it was not given")
        base, layout, offset = self._known[private.storage_id(tensor)]
        if tensor.dtype != layout[2] or tensor.is_neg() or tensor.is_conj():
            raise Unrecordable("it reads memory as other numbers")
        own = tuple(tensor.shape), tensor.stride(), tensor.storage_offset() - offset
        return View(base, None if own == (*layout[:2], 0) else own)

    def take_steps(self) -> list[Launch | OperatorCall]:
        """Return the steps so far, and start a new list."""
        steps, self._steps = self._steps, []
        return steps

    def note_allocation(self, tensor: torch.Tensor) -> None:
        """Note a tensor that was made without torch's dispatcher."""
        self.allocated[self.add(tensor)] = layout_of(tensor)

    def note_launches(self, launches: Sequence[Launch], addresses: Sequence[int]) -> None:
        """Note calls of kernels, whose bases lie at these addresses."""
        places = {base: self._find(address) for base, address in enumerate(addresses)}
        self._steps += [launch.moved(places) for launch in launches]

    def _find(self, address: int) -> tuple[int, int]:
        for base, _, offset in reversed(self._known.values()):
            storage = self.bases[base].untyped_storage()
            if 0 <= (distance := address - storage.data_ptr()) < storage.nbytes():
                return base, distance - offset * self.bases[base].itemsize
        raise Unrecordable("a kernel reads memory that it was not given")

    def run(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], writes: bool) -> Any:
        """Call an operator, and note the call unless it only makes views."""
        used: set[int] = set()

        def view(tensor: torch.Tensor) -> View:
            used.add((found := self.view_of(tensor)).base)
            return found

        given = [mapped(arg, torch.Tensor, view) for arg in args]
        keywords = {name: mapped(arg, torch.Tensor, view) for name, arg in kwargs.items()}
        with unrecorded():
            made = function(*args, **kwargs)
            results = []
            for place, tensor in enumerate(made) if isinstance(made, (list, tuple)) else [(None, made)]:
                if isinstance(tensor, torch.Tensor) and private.storage_id(tensor) not in self._known:
                    results.append((place, self.add(tensor), layout_of(tensor)))
        if results or writes:
            used.update(base for _, base, _ in results)
            self._steps.append(OperatorCall(function, given, keywords, results, used))
        return made

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if self.is_paused:
            return operator(*args, **kwargs or {})
        if _UNREPEATABLE.intersection(operator.tags):
            raise Unrecordable(f"{operator} depends on more than shapes")
        writes = private.writes_an_argument(operator) and torch.Tag.inplace_view not in operator.tags
        return self.run(private.without_wrapper(operator), args, kwargs or {}, writes)


class _PerThread(threading.local):
    recorder: Recorder | None = None


_local = _PerThread()


def active() -> Recorder | None:
    """Return the Recorder that is noting this thread's work, if there is one."""
    notes = _local.recorder
    return None if notes is None or notes.is_paused else notes


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keep the block's work out of the notes. Recorded code cannot then use the tensors that it makes."""
    notes = active()
    try:
        if notes is not None:
            notes.is_paused = True
        yield
    finally:
        if notes is not None:
            notes.is_paused = False


def as_one_step(function: _Function) -> _Function:
    """Decorate a function that is to be noted as one call, as torch's operators are.

    It must write to no argument, and return a new tensor whose layout does not depend on any tensor's values.
    """

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        return function(*args) if (notes := active()) is None else notes.run(function, args, {}, False)

    return run  # type: ignore[return-value]
