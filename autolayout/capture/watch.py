"""Watch one call of a model, and find the module calls in it that have no effect outside their tensors.

Planning runs a model's code many times, so it may run only those. The watched call can be a real one of the program:
it is given no traced numbers, each of its operations runs exactly once, and an error of ours does not reach it.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import nn

from autolayout import private
from autolayout.capture import aten, operators, scalars
from autolayout.capture.calls import CallFollower, has_hooks, is_callable_whole, is_torchs_own
from autolayout.capture.frames import Frame, ambient_state, calls_untraced, forget_sources, summarize
from autolayout.capture.program import values_in
from autolayout.capture.python.bytecode import why_unsupported
from autolayout.capture.recording import Capture, ModuleCall, ObservedRun, Sample, Step, failed
from autolayout.capture.tracer import Pending, Tracer, tensor_leaves
from autolayout.copies.isolated import clone_tensor, isolated
from autolayout.core.arguments import PLAIN_TENSORS, tensors_in
from autolayout.core.modules import is_library
from autolayout.core.monai import meta_tensor_class, without_metadata
from autolayout.errors import brief, is_our_bug, swallowed

logger = logging.getLogger(__name__)

MOST_OPERATIONS = 50_000  # watching is slow, so a longer call, such as a whole training loop, is given up
_MOST_SIZES = 8  # of the calls of one module that are kept
_LARGEST_KEPT, _VALUES_KEPT = 1 << 16, 4096  # elements


@dataclass
class Watched:
    """What watching a call showed.

    Attributes:
        calls: The outermost module calls that can be repeated, each with a copy of its arguments.
        capture: The modules that stay in Python, the steps, and the convolutions that lie outside those calls.
        has_effects: Whether repeating the whole call on a copy of the model might be noticed outside that copy.
    """

    calls: list[tuple[ModuleCall, Sample]] = field(default_factory=list)
    capture: Capture = field(default_factory=Capture)
    has_effects: bool = True

    @property
    def changing(self) -> set[str]:
        """The modules that stay in Python because they changed some state."""
        return {entry.module for entry in self.capture.untraced if entry.reason.startswith("changes ")}


class _KeptTensor:
    """Enough of a tensor to make one like it. Keeping every layer's whole input could run the program out of memory."""

    def __init__(self, tensor: torch.Tensor, exactly: bool) -> None:
        self.shape, self.strides, self.requires_grad = tensor.shape, tensor.stride(), tensor.requires_grad
        self.span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        self.is_exact = exactly or tensor.numel() <= _LARGEST_KEPT or not tensor.is_floating_point()
        with torch.inference_mode(False), torch.no_grad():
            if self.is_exact:
                self.values = clone_tensor(tensor)
            else:
                step = (self.span // _VALUES_KEPT) | 1
                self.values = tensor.detach().as_strided((self.span // step,), (step,)).clone()

    def restored(self) -> torch.Tensor:
        """Return the tensor, or one of the same form whose elements are drawn from its own."""
        if self.is_exact:
            return self.values
        picks = torch.randint(len(self.values), (self.span,), generator=torch.Generator().manual_seed(0), device="cpu")
        memory = self.values[picks.to(self.values.device)]
        return memory.as_strided(self.shape, self.strides).detach().requires_grad_(self.requires_grad)


class _Watcher(Tracer):
    """Sees each torch call as the tracer does, but builds no graph and changes no value."""

    traces_numbers = False

    def __init__(self, root: nn.Module, device: torch.device) -> None:
        super().__init__(root, device)
        self.has_effects = False
        self.error: Exception | None = None

    def give_up(self, error: Exception) -> None:
        """Let the rest of the call run unwatched."""
        self.error = self.error or error
        self.finished = True

    def block(self, reason: str, suggestion: str = "", contained: bool = False) -> None:
        self.has_effects = True
        super().block(reason, suggestion, contained)

    def _record(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.block(f"handles an exception from {operators.identify(func)[2]}", "Test for the case beforehand.")
            raise
        if not self.finished:
            try:
                self._note_operation(func, args, kwargs, result)
            except Exception as error:
                self.give_up(error)
        return result

    def _note_operation(self, func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        name = operators.identify(func)[2]
        has_tensors = bool(tensor_leaves((args, kwargs)))
        if name in operators.SIZES or name in operators.STATIC or (name in operators.NO_TENSORS and not has_tensors):
            return
        if name in scalars.TO_PYTHON and self.scalars.number_in(args[0], self.frame) is not None:
            return
        args, kwargs = self._with_numbers(name, args, kwargs)
        self.scalars.follow(func, args, kwargs, result, self.frame)
        self.operations += 1
        if self.operations > MOST_OPERATIONS:
            raise RuntimeError(f"it runs more than {MOST_OPERATIONS:,} operations")
        if type(func) is FunctionType and not is_library(func.__globals__.get("__name__")):
            self.block(f"calls {name} through torch's override protocol, which hides what it does")
        for value in values_in((args, kwargs)):
            self.argument(value, {})
        self.frame.convolutions += name in operators.CONVOLUTIONS
        if ambient_state(self.device.type) != self.frame.ambient:
            self.block_for_mode()
        results = result if isinstance(result, (tuple, list)) and result else [result]
        is_write = name == "__setitem__" or (result is None and (aten.aten_name(func) or name).startswith("_assert"))
        if not (is_write or name == "type" or all(isinstance(item, torch.Tensor) for item in results)):
            had_effects = self.has_effects
            self._unfollowable(name, args, result)
            self.has_effects = had_effects  # reading a value has none
        self.bind(result)

    def bind(self, value: Any) -> None:
        """Note that the tensors in a value belong to the call."""
        for tensor in tensor_leaves(value):
            self.bound[tensor] = None

    def _tensor(self, tensor: torch.Tensor) -> Any:
        is_ordinary = type(tensor) in (*PLAIN_TENSORS, meta_tensor_class())
        if not (is_ordinary and (id(tensor) in self.attributes or tensor in self.bound)):
            super()._tensor(tensor)  # which blocks the call, with the reason

    def finish(self, pending: Pending, op: str, target: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        self.bind(result)
        return result


@dataclass(eq=False)
class _KeptCall:
    """The arguments of a module's calls at one size."""

    arguments: Sample  # with a _KeptTensor for each tensor
    tensors: list[_KeptTensor]
    writes_input: bool = False


class _WatchedCalls(CallFollower):
    """Follows module calls, and keeps what is needed to repeat each."""

    tracer: _Watcher

    def __init__(self, watcher: _Watcher, root: nn.Module) -> None:
        super().__init__(watcher, root, {})
        self.kept: dict[Frame, _KeptCall] = {}
        self.is_busy: dict[Frame, bool] = {}  # whether it ran an operation
        self._by_size: dict[tuple, dict[tuple, _KeptCall]] = {}
        self._started: dict[Frame, tuple[int, list[tuple[torch.Tensor, int]]]] = {}

    def _forward(self, module: nn.Module, forward: Callable[..., Any], names: tuple, args: tuple, kwargs: dict) -> Any:
        if type(module) is nn.TransformerEncoder and self.is_following():
            forward = self._unwatched(forward)  # under a torch function mode, it gives padded positions other values
        return super()._forward(module, forward, names, args, kwargs)

    def _unwatched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.tracer.paused(), private.without_function_mode(self.tracer):
                result = function(*args, **kwargs)
                self.tracer.bind(result)
            return result

        return call

    def _prepare_whole_call(self, args: tuple, kwargs: dict) -> None:
        return None

    def _enter(self, frame: Frame, names: tuple, args: tuple, kwargs: dict) -> list[Any]:
        try:
            originals = tensor_leaves((args, kwargs))
            self._started[frame] = self.tracer.operations, [(tensor, private.version(tensor)) for tensor in originals]
            for tensor in originals:
                self.tracer.argument(tensor, {})  # one from outside the call is the caller's graph break
            args, kwargs = without_metadata((args, kwargs))
            leaves = super()._enter(frame, names, args, kwargs)
            if frame.arguments is not None and frame.graph_break is None:
                self._keep(frame, (args, kwargs), leaves)
        except Exception as error:
            self.tracer.give_up(error)
        return []

    def _bind_leaves(self, frame: Frame, leaves: list[Any]) -> None:
        """Do nothing: ``_enter`` has bound the tensors themselves, and these leaves may be aliases of them."""

    def _keep(self, frame: Frame, arguments: Sample, leaves: list[Any]) -> None:
        sizes = self._by_size.setdefault((frame.path, frame.method, frame.arguments, frame.ambient), {})
        size = tuple(getattr(leaf, "shape", leaf) for leaf in leaves)
        if size not in sizes and len(sizes) < _MOST_SIZES:
            is_outermost = frame.parent is not None and frame.parent.parent is None
            kept = {id(leaf): _KeptTensor(leaf, is_outermost) for leaf in leaves if isinstance(leaf, torch.Tensor)}
            sizes[size] = _KeptCall(isolated(arguments, kept), list(kept.values()))
        self.kept[frame] = sizes.get(size) or next(iter(sizes.values()))

    def _leave(self, frame: Frame, names: tuple, args: tuple, kwargs: dict, leaves: list[Any], result: Any) -> None:
        try:
            operations, versions = self._started.pop(frame)
            self.is_busy[frame] = self.tracer.operations != operations
            if frame in self.kept:
                self.kept[frame].writes_input |= any(private.version(tensor) != then for tensor, then in versions)
            frame.step, frame.left = (frame.step[0], summarize(result)), self.tracer.mutations.check()
            if ambient_state(self.tracer.device.type) != frame.ambient:
                self.tracer.block("leaves the grad or autocast mode switched")
        except Exception as error:
            self.tracer.give_up(error)

    def _join(self, frame: Frame, pending: Pending | None, result: Any) -> Any:
        caller = frame.parent
        assert caller is not None
        if is_torchs_own(frame):
            return result
        if frame.graph_break is None or is_callable_whole(frame):
            caller.absorb(frame)
        else:
            caller.block(calls_untraced(frame))
        return result


class Watch(ObservedRun):
    """Watches one call. Use ``call`` once, and then ``result``.

    Args:
        model: The model, which may be the user's own. Its modules get stand-ins for the length of the call.
        device: Where it runs.
        own: Containers that nothing but this model refers to, so that changing them is no effect.
    """

    may_be_first = True

    def __init__(self, model: nn.Module, device: torch.device, own: Collection[object] = ()) -> None:
        forget_sources()
        self._own = own
        self._watcher = _Watcher(model, device)
        self._calls = _WatchedCalls(self._watcher, model)
        super().__init__(model, self._watcher, self._calls)
        self._repeatable: dict[tuple[_KeptCall, Frame], None] = {}

    def call(self, method: str, function: Callable[..., Any] | None, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Make the call and return its result. What the model's code raises passes through.

        Args:
            method: The name of the model's method.
            function: Its code. With None, the model itself is called, so that its hooks run too.
        """
        if why_unsupported() is not None:
            return (function or self.model)(*args, **kwargs)
        self._watcher.bind(tensors_in((args, kwargs)))
        self._watcher.has_effects = any(map(has_hooks, self.model.modules()))  # nothing follows what they change
        self._calls.entry_point = method
        with self.instrumented():
            if function is None:
                return self.observe(self._calls.call_model, args, kwargs)
            return self.observe(self._calls.call_method, self.model, method, function, args, kwargs)

    def result(self, method: str) -> Watched:
        """Return what the call showed."""
        if (unsupported := why_unsupported()) is not None:
            return Watched(capture=failed(self.model, method, f"was not traced, because {unsupported}"))
        try:
            if (error := self._watcher.error or self.observer.error) is not None:
                raise error
            return self._result()
        except Exception as error:
            swallowed(logger, error, "watching the model")
            cause = f"autolayout's own code raised {brief(error)}" if is_our_bug(error) else str(error)
            return Watched(capture=failed(self.model, method, f"could not be traced, because {cause}"))

    def _result(self) -> Watched:
        self.tracer.mutations.check(everything=True)
        self.capture.steps = [Step(f.path, *f.step) for f in self.outermost.walk()[1:] if not f.children]
        for frame in self.outermost.children:
            self._collect(frame)
        self.capture.convolutions += self.outermost.convolutions
        counts = Counter(kept for kept, _ in self._repeatable)
        calls: dict[_KeptCall, ModuleCall] = {}
        cuts = self._calls.cutter.cuts
        for kept, frame in self._repeatable:
            call = ModuleCall(
                frame.path, frame.method, frame.ambient[0], frame.ambient[1], kept.writes_input, counts[kept], cuts
            )
            calls.setdefault(kept, call)
        with torch.inference_mode(False):
            found = [(call, _restored(kept)) for kept, call in calls.items()]
        stores = not cuts.written <= set(map(id, self._own))
        has_effects = self._watcher.has_effects or cuts.have_output or stores
        has_effects = has_effects or self.tracer.mutations.may_outlast(self.model, self._own)
        return Watched(found, self.capture, has_effects)

    def _collect(self, frame: Frame) -> None:
        """Find the outermost calls that can be repeated, below one that runs in Python."""
        is_clear = frame.graph_break is None and frame.unfit is None
        if is_clear and not self._calls.is_busy.get(frame):
            if frame.parent in self.culprits:
                self.check_state(frame)  # it may be why its caller stays in Python
        elif is_clear and frame in self._calls.kept and self.check_state(frame) is not None:
            self._repeatable[self._calls.kept[frame], frame] = None
            return
        position = len(self.capture.untraced)
        self.capture.convolutions += frame.convolutions
        for child in frame.children:
            self._collect(child)
        if frame.graph_break or frame.unfit:
            self.note_untraced(frame, position)


def _restored(kept: _KeptCall) -> Sample:
    args, kwargs = isolated(kept.arguments, {id(tensor): tensor.restored() for tensor in kept.tensors})
    return args, kwargs
