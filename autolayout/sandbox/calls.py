"""Note the calls that a program really makes to a module, so that ``optimize`` can plan them."""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autolayout import devices, private
from autolayout.copies.isolated import isolated
from autolayout.core.arguments import Unsupported, flatten, positional_names, tensors_in
from autolayout.core.locks import REBUILDING
from autolayout.core.modules import Replacement
from autolayout.core.monai import without_metadata
from autolayout.core.signature import name_arguments
from autolayout.errors import InputError, swallowed
from autolayout.rewrite import listeners
from autolayout.rewrite.optimized import public_methods

logger = logging.getLogger(__name__)

MAX_CALLS = 32
MAX_SIZES = 4  # of one kind of call


@dataclass(eq=False)
class RecordedCall:
    """A copy of one call, which stands for all calls of its kind and size.

    Attributes:
        method: The name of the method, such as ``"forward"``.
        args, kwargs: Copies of the arguments as they were before the call, and before the module's own hooks.
        grad: Whether gradients were enabled.
        autocast: The dtype of autocast on the module's device, or None if it was off.
        training: The module's mode.
        modes: That of each of its ``modules()``, as when only the norms are frozen.
        count: How many such calls were made.
        kind: Equal for calls that differ only in their tensors' sizes and in their numbers.
    """

    method: str
    args: tuple = field(repr=False)
    kwargs: dict[str, Any] = field(repr=False)
    grad: bool
    autocast: torch.dtype | None
    training: bool
    modes: tuple[bool, ...] = field(repr=False)
    count: int = 1
    kind: Hashable = field(default=None, repr=False)


@dataclass(eq=False)
class Recording:
    """What ``record`` noted. Pass it to ``optimize`` in place of a sample.

    Attributes:
        module: The module that was recorded.
        calls: One for each kind and size of call, in the order of their first appearance.
        skipped: How many calls were not kept, because the recording was full or they could not be copied.
    """

    module: nn.Module = field(repr=False)
    calls: list[RecordedCall] = field(default_factory=list)
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.calls)

    def __iter__(self) -> Iterator[RecordedCall]:
        return iter(self.calls)


class _Thread(threading.local):
    inside = False  # a recorded method is running
    convolved = False


class _Recorder:
    """Fills a Recording. It listens to convolutions to learn which of the module's methods run one."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.module = recording, recording.module
        self.by_key: dict[Hashable, RecordedCall] = {}
        self.thread = _Thread()
        self.finished = False

    def in_graph(self, frame: types.FrameType, module: nn.Module, counts: Mapping[str, int]) -> None:
        self.thread.convolved |= bool(counts)

    def outside_graph(self, frame: types.FrameType, reason: str) -> None:
        self.thread.convolved = True

    def run(self, method: str, names: tuple[str, ...], function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        """Make a call, and note it if it is an outermost one that succeeds."""
        thread = self.thread
        if self.finished or thread.inside:
            return function(*args, **kwargs)
        thread.inside = True
        try:
            key, call = self._prepare(method, names, args, kwargs)
            thread.convolved = False
            result = function(*args, **kwargs)
        finally:
            thread.inside = False
        if method == "forward" or thread.convolved:
            with REBUILDING:
                self._note(key, call)
        return result

    def _prepare(self, method: str, names: tuple, args: tuple, kwargs: dict) -> tuple[Hashable, RecordedCall | None]:
        """Return a call's key, and a copy if one is to be kept. The call itself may change its arguments."""
        tensors = tensors_in((args, kwargs))
        first = next(itertools.chain(self.module.parameters(), self.module.buffers(), tensors), None)
        device = devices.HOST if first is None else devices.of(first.device)
        modes = tuple(module.training for module in self.module.modules())
        state = torch.is_grad_enabled(), device.ambient_autocast(), self.module.training, modes
        structure = tuple((name, _structure(value)) for name, value in name_arguments(names, args, kwargs))
        kind = method, *state, structure
        key = kind, tuple(None if tensor.is_nested else tensor.shape for tensor in tensors)
        if key in self.by_key or not self._has_room(kind):
            return key, None
        try:
            with torch.inference_mode(False):  # a copy made inside it could never be trained on or written to
                args, kwargs = isolated((args, kwargs))
        except Exception as error:
            swallowed(logger, error, f"copying the arguments of {method}")
            return key, None
        return key, RecordedCall(method, args, kwargs, *state, kind=kind)

    def _sizes(self, kind: Hashable) -> int:
        return sum(call.kind == kind for call in self.recording.calls)

    def _spare(self) -> list[RecordedCall]:
        """Return the calls that may make way for a new kind, because another size of their own kind is kept."""
        return [call for call in self.recording.calls if self._sizes(call.kind) > 1]

    def _has_room(self, kind: Hashable) -> bool:
        if len(self.recording.calls) < MAX_CALLS:
            return self._sizes(kind) < MAX_SIZES
        return not self._sizes(kind) and bool(self._spare())

    def _note(self, key: Hashable, call: RecordedCall | None) -> None:
        recording = self.recording
        if key in self.by_key:
            self.by_key[key].count += 1
        elif call is None or not self._has_room(call.kind):
            recording.skipped += 1
        else:
            if len(recording.calls) == MAX_CALLS:
                rarest = min(self._spare(), key=lambda other: other.count)
                recording.calls.remove(rarest)
                recording.skipped += rarest.count
                self.by_key = {known: other for known, other in self.by_key.items() if other is not rarest}
            self.by_key[key] = call
            recording.calls.append(call)


def _structure(value: Any) -> Hashable:
    """Return what makes an argument's kind. One that a graph cannot take is known by its type and its tensors'."""
    try:
        return flatten(without_metadata(value), [])
    except Unsupported:
        return type(value), *[(type(tensor), tensor.dtype, tensor.dim()) for tensor in tensors_in(value)]


class _Tap(Replacement):
    """Stands in for one method of the module while it is recorded."""

    def __init__(self, recorder: _Recorder, attribute: str) -> None:
        module = recorder.module
        self.recorder, self.attribute = recorder, attribute
        self.method = "forward" if attribute == private.CALL else attribute
        self.previous = vars(module).get(attribute)
        self.own_forward = self.previous.own_forward if isinstance(self.previous, Replacement) else self.previous
        self.__wrapped__ = getattr(module, attribute)
        self.names = positional_names(getattr(module, self.method))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.run(self.method, self.names, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        # Libraries inspect a method's name, code and attributes. Those of copying and pickling must not pass through.
        if name in ("__wrapped__", "__deepcopy__", "__setstate__", "__getstate__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple:
        """A copy or a pickle of the module that is made meanwhile gets the method itself."""
        if self.previous is not None:
            return operator.getitem, ((self.previous,), 0)
        return _bound, (self.recorder.module.__class__, self.attribute, self.recorder.module)

    def remove(self) -> None:
        """Put back what was there. If other code has wrapped or replaced the method since, that stays."""
        state, previous = vars(self.recorder.module), self.previous
        if state.get(self.attribute) is not self:
            return
        while isinstance(previous, _Tap) and previous.recorder.finished:  # blocks need not end in order
            previous = previous.previous
        if previous is None:
            del state[self.attribute]
        else:
            state[self.attribute] = previous


def _bound(kind: type, name: str, module: nn.Module) -> Callable[..., Any]:
    return types.MethodType(getattr(kind, name), module)


@contextlib.contextmanager
def record(module: nn.Module) -> Iterator[Recording]:
    """Note the calls that any code makes to ``module`` during the block.

    Each outermost call of ``forward``, or of another public method that runs a convolution, is noted with its grad,
    autocast and training state. One copy is kept for each kind and size of call: up to 4 sizes of a kind, and 32 calls
    in all. Repeats are counted. The module is left as it was found, also after an exception. Blocks may be nested.

    Args:
        module: The module to watch. It may already be optimized.

    Yields:
        The recording, to pass to ``optimize`` in place of a sample.

    Raises:
        TypeError: If ``module`` is not a module.
        ValueError: If it is TorchScript.

    Example:
        >>> with autolayout.record(pipe.vae) as calls:
        ...     pipe("a prompt")
        >>> autolayout.optimize(pipe.vae, calls, inplace=True)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"record needs a torch.nn.Module, not a {type(module).__name__}; "
            "for a pipeline, pass the module that it holds, such as pipe.unet or pipe.model"
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("the module is TorchScript, which cannot be optimized; record the one that it was made from")
    recorder = _Recorder(Recording(module))
    taps = [_Tap(recorder, attribute) for attribute in (private.CALL, *public_methods(module.__class__))]
    try:
        vars(module).update({tap.attribute: tap for tap in taps})
        with listeners.listening(recorder):
            yield recorder.recording
    finally:
        recorder.finished = True
        for tap in taps:
            tap.remove()
