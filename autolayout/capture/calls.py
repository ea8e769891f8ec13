"""Follow module calls during a traced run: each is inlined into its caller, called as a whole, or left in Python."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from autolayout import private
from autolayout.capture import torch_modules
from autolayout.capture.boundary import classes_in, containers, graph_output, only_tensors, trace_numbers
from autolayout.capture.frames import Frame, GraphBreak, ambient_state, calls_untraced, source_of, summarize
from autolayout.capture.interruptions.cutting import Cuts, Cutter, Replayer
from autolayout.capture.interruptions.nodes import HOOKS, PRE_HOOKS
from autolayout.capture.numbers import TracedNumber, concrete
from autolayout.capture.program import info
from autolayout.capture.tracer import Pending, Tracer, is_plain
from autolayout.core.arguments import CONSTANTS, Unsupported, flatten_call, positional_names
from autolayout.core.modules import Replacement, original_of, own_method
from autolayout.guards.sources import ATTRIBUTE, CALLS_ITSELF, FEATURE, Read

# These take fused paths that a trace would switch off, or talk to other processes.
_WHOLE = (*torch_modules.ATTENTION, nn.RNNBase)
_RUNS_WHOLE = GraphBreak("is a torch module that runs as a whole", contained=True)
# Python and torch look these up on behalf of every call.
_IMPLICIT_NAMES = ("forward", "_call_impl", "setup_context")


def has_hooks(module: nn.Module) -> bool:
    """Return whether a module has forward or backward hooks."""
    return any(vars(module)[name] for name in private.MODULE_HOOKS)


def _runs_whole(module: nn.Module) -> bool:
    if isinstance(module, nn.SyncBatchNorm):
        return module.training
    return isinstance(module, _WHOLE) and type(module).forward.__module__.startswith("torch.")


def is_torchs_own(frame: Frame) -> bool:
    """Return whether only torch's own modules ran in a call, so that its arguments fix the kind of its result."""
    if not _runs_whole(frame.module):
        return False
    inside = frame.walk()
    users_code = any(not library for inner in inside for _, _, library in inner.reads.values())
    return not users_code and not any(has_hooks(inner.module) for inner in inside)


def is_callable_whole(frame: Frame) -> bool:
    """Return whether a caller's graph could make a call that stays in Python. No guard would cover its hooks."""
    is_contained = frame.graph_break is not None and frame.graph_break.contained
    return is_contained and not has_hooks(frame.module) and not frame.interruptions


class _Spy(Replacement):
    """Stands in for a module's ``forward`` or ``_call_impl``, and reports each call."""

    def __init__(self, module: nn.Module, name: str, follow: Callable[..., Any]) -> None:
        self.module, self.name, self.previous = module, name, vars(module).get(name)
        self.own_forward, self.__wrapped__ = own_method(module, name), getattr(module, name)
        self.follow = functools.partial(follow, module, self.__wrapped__, positional_names(self.__wrapped__))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.follow(args, kwargs)

    def __reduce__(self) -> tuple:
        return getattr, (self.module, self.name)

    def remove(self) -> None:
        """Put back what was there, unless other code has replaced the method since."""
        state = vars(self.module)
        if state.get(self.name) is self and self.previous is None:
            del state[self.name]
        elif state.get(self.name) is self:
            state[self.name] = self.previous


class CallFollower:
    """Follows the calls that this thread makes of a model's modules, while ``installed``.

    With ``cuts``, the model is a throwaway copy, which gets those interruptions. Without, they are chosen as they come.
    """

    def __init__(
        self, tracer: Tracer, root: nn.Module, in_python: dict[type, GraphBreak], cuts: Cuts | None = None
    ) -> None:
        self.tracer, self.root, self.in_python = tracer, root, in_python
        self.paths = {id(original_of(module)): path for path, module in root.named_modules()}
        self.failed: Frame | None = None
        self.entry_point = "forward"
        self.cutter = Cutter(tracer, self.paths) if cuts is None else Replayer(tracer, self.paths, cuts, root)
        self._rewritten: dict[int, dict[str, FunctionType]] = {}
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Stand in for each module's ``forward`` during the block."""
        with contextlib.ExitStack() as stack:
            for module in map(original_of, self.root.modules()):
                hooked: list[tuple[str, Any]] = [(private.CALL, self._hooked)] if has_hooks(module) else []
                rewritten = self.cutter.functions(module, self.entry_point if module is self.root else "forward")
                helpers: list[tuple[str, Any]] = [
                    (name, functools.partial(self._helper, name)) for name in rewritten if name != "forward"
                ]
                self._rewritten[id(module)] = rewritten
                for name, follow in [("forward", self._forward), *hooked, *helpers]:
                    spy = _Spy(module, name, follow)
                    stack.callback(spy.remove)
                    vars(module)[name] = spy
            self.tracer.mutations.reach(self.root, torch.Tensor)
            yield

    def is_following(self) -> bool:
        """Return whether a module that is called now is part of the run."""
        return not (self.tracer.pauses or self.tracer.finished) and threading.get_ident() == self._thread

    def call_model(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call the model with its hooks, which run outside its frame."""
        return self.root(*args, **kwargs)

    def call_method(
        self, module: nn.Module, method: str, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        """Call a method of one of the modules, without its hooks, as an outermost frame."""
        with self.tracer.paused():
            function = function.__wrapped__ if isinstance(function, _Spy) else function
            names = positional_names(function)
        if method == "forward":
            return self._forward(module, function, names, args, kwargs)
        function = self._with_cuts(module, method, function)
        return self._follow(module, function, names, args, kwargs, self.in_python.get(type(module)), method)

    def _with_cuts(self, module: nn.Module, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call for a method: its rewritten form, if it has one and the call is part of the run."""
        function = self._rewritten[id(original_of(module))].get(name)
        if function is None or not self.is_following():
            return method
        with self.tracer.paused():
            return MethodType(function, getattr(method, "__self__", module))

    def _helper(self, name: str, module: nn.Module, method: Any, names: tuple, args: tuple, kwargs: dict) -> Any:
        return self._with_cuts(module, name, method)(*args, **kwargs)

    def _hooked(self, module: nn.Module, call: Callable[..., Any], names: tuple, args: tuple, kwargs: dict) -> Any:
        if module is self.root and self.tracer.frame.parent is None:
            return call(*args, **kwargs)
        hooks = None
        if self.is_following() and not any(private.GLOBAL_HOOKS):
            with self.tracer.paused():
                is_torchs = getattr(call, "__func__", None) is getattr(nn.Module, private.CALL)
                hooks = self.cutter.hooks(module) if is_torchs else None
        if hooks is None:
            graph_break = GraphBreak("has hooks", suggestion="A graph can call hooks that only store or print values.")
            return self._follow(module, call, (), args, kwargs, graph_break)
        if PRE_HOOKS in hooks:
            with self.tracer.paused():
                self.cutter.run_hooks(module, hooks[PRE_HOOKS], args)
        result = module.forward(*args, **kwargs)
        if HOOKS in hooks:
            with self.tracer.paused():
                self.cutter.run_hooks(module, hooks[HOOKS], args, result)
        return result

    def _forward(self, module: nn.Module, forward: Callable[..., Any], names: tuple, args: tuple, kwargs: dict) -> Any:
        graph_break = self.in_python.get(type(module))
        if isinstance(module, torch.jit.ScriptModule):
            graph_break = GraphBreak("is a TorchScript module", suggestion="Optimize the module that it was made from.")
        elif _runs_whole(module):
            is_traced = graph_break is None and self.is_following()
            with self.tracer.paused():
                is_traced = is_traced and self._can_trace(module, args, kwargs)
                if is_traced and not isinstance(self.tracer.frame.module, torch_modules.ATTENTION):
                    forward = torch_modules.with_fused_strides(self.tracer, module, forward)
            graph_break = None if is_traced else _RUNS_WHOLE
        return self._follow(module, self._with_cuts(module, "forward", forward), names, args, kwargs, graph_break)

    def _can_trace(self, module: nn.Module, args: tuple, kwargs: dict) -> bool:
        caller = self.tracer.frame
        is_inside_whole = caller.graph_break is _RUNS_WHOLE
        return self.tracer.traces_numbers and not is_inside_whole and torch_modules.can_trace(module, args, kwargs)

    def _follow(self, module: nn.Module, call: Callable[..., Any], names: tuple, args: tuple, kwargs: dict,
                graph_break: GraphBreak | None, method: str = "forward") -> Any:  # fmt: skip
        tracer = self.tracer
        if not self.is_following():
            return call(*args, **kwargs)
        caller = tracer.frame
        with tracer.paused():
            frame = Frame(
                module, self.paths[id(module)], caller, ambient_state(tracer.device.type), graph_break=graph_break
            )
            frame.method = method
            if frame.ambient != caller.ambient:
                tracer.block_for_mode()
            pending = self._prepare_whole_call(args, kwargs)
            if tracer.traces_numbers and graph_break is not None:
                args, kwargs = concrete((args, kwargs))
            elif tracer.traces_numbers and not caller.follows_sizes:
                args, kwargs = trace_numbers(tracer, (args, kwargs), caller.parent is None)
            leaves = self._enter(frame, names, args, kwargs)
        caller.children.append(frame)
        tracer.frame = frame
        try:
            result = call(*args, **kwargs)
            if sys.gettrace() is not tracer.hook:
                tracer.block("runs under a debugger, or another tool that traces Python")
            with tracer.paused():
                self._leave(frame, names, args, kwargs, leaves, result)
        except Exception:
            self.failed = self.failed or frame
            frame.block_with_callers(GraphBreak("raises an exception that its caller handles"))
            raise
        finally:
            tracer.frame = caller
        with tracer.paused():
            return self._join(frame, pending, result)

    def _prepare_whole_call(self, args: tuple, kwargs: dict) -> Pending | None:
        def passable(value: Any) -> bool:
            if type(value) in (tuple, list, dict, torch.Size):
                return all(map(passable, value.values() if isinstance(value, dict) else value))
            if is_plain(value):
                return not vars(value)
            return isinstance(value, TracedNumber) or type(value) in (*CONSTANTS, int, float)

        return Pending(self.tracer, args, kwargs) if passable((args, kwargs)) else None

    def _enter(self, frame: Frame, names: tuple, args: tuple, kwargs: dict) -> list[Any]:
        frame.step = summarize([*args, *kwargs.values()]) if args or kwargs else [], []
        mutations = self.tracer.mutations
        for name in (*_IMPLICIT_NAMES, frame.method):
            frame.reads[Read(ATTRIBUTE, name)] = nn.Module.__init__.__code__, 0, True
            self.tracer.note(Read(ATTRIBUTE, name))
        for caller in _callers(frame):
            if caller.module is frame.module and caller.parent is not None:
                caller.reads[Read(FEATURE, CALLS_ITSELF)] = nn.Module.__init__.__code__, 0, True
        for kind in classes_in((args, kwargs)):
            frame.rely_on(kind)
            mutations.reach(kind)
        frame.entered = mutations.check()
        try:
            frame.arguments, leaves = flatten_call(names, args, kwargs)
        except Unsupported as kind:
            frame.unfit = f"takes {kind}"
            return []
        self._bind_leaves(frame, leaves)
        return leaves

    def _bind_leaves(self, frame: Frame, leaves: list[Any]) -> None:
        frame.leaves = [self.tracer.argument(leaf, {}) for leaf in leaves]

    def _leave(self, frame: Frame, names: tuple, args: tuple, kwargs: dict, leaves: list[Any], result: Any) -> None:
        frame.step = frame.step[0], summarize(result)
        frame.left = self.tracer.mutations.check()
        if ambient_state(self.tracer.device.type) != frame.ambient:
            self.tracer.block("leaves the grad or autocast mode switched")
        if frame.arguments is not None:
            try:
                spec, after = flatten_call(names, args, kwargs)
            except Unsupported:
                spec, after = (), []
            if containers(spec) != containers(frame.arguments) or not all(map(operator.is_, after, leaves)):
                frame.unfit = "changes a container that it was passed"
        if frame.graph_break is None and frame.unfit is None:
            count = len(frame.nodes)
            try:
                frame.output = graph_output(self.tracer, result, (args, kwargs))
            except Unsupported as kind:
                frame.unfit = f"returns {kind}"
            frame.builders = frame.nodes[count:]
            del frame.nodes[count:]

    def _join(self, frame: Frame, pending: Pending | None, result: Any) -> Any:
        """Hand a finished call to its caller."""
        caller = frame.parent
        assert caller is not None
        caller.grad_sensitive |= frame.grad_sensitive
        if frame.graph_break is None:
            frame.inlined = True
            caller.nodes += frame.nodes
            caller.absorb(frame)
            caller.convolutions += frame.convolutions
            return result
        if is_torchs_own(frame):
            frame.graph_break = _RUNS_WHOLE  # whatever else its code met on the way
        # A graph cannot call the module that it belongs to.
        callable_whole = is_callable_whole(frame) and frame.module is not caller.module
        if (
            not callable_whole
            or pending is None
            or frame.unfit
            or not only_tensors(result)
            or frame.leaks(frame.leaves)
        ):
            caller.block(calls_untraced(frame))
            return concrete(result)
        return self._call_whole(frame, caller, pending, result)

    def _call_whole(self, frame: Frame, caller: Frame, pending: Pending, result: Any) -> Any:
        """Add a node that calls a module which stays in Python."""
        assert frame.graph_break is not None
        torchs_own = is_torchs_own(frame)
        checked = not torchs_own and frame.may_branch()
        if not torchs_own:
            caller.absorb(frame)
        inside = [info(node) for inner in frame.walk() for node in inner.nodes]
        effect = frame.writes_attributes() or any(node_info.effect for node_info in inside)
        effect |= _runs_whole(frame.module) and frame.module.training
        self.tracer.rebind(pending)
        count, name = len(caller.nodes), type(frame.module).__name__
        result = self.tracer.finish(pending, "call_module", frame.path, result, name, True, effect, checked)
        node = caller.nodes[count]
        node.meta["module"], node.meta["info"] = id(frame.module), dataclasses.replace(info(node), module=frame.path)
        if frame.graph_break.source is None:
            source = pending.source or source_of(getattr(type(frame.module).forward, "__code__", None))
            frame.graph_break = dataclasses.replace(frame.graph_break, source=source)
        return result


def _callers(frame: Frame) -> list[Frame]:
    return [] if frame.parent is None else [frame.parent, *_callers(frame.parent)]
