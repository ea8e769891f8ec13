"""The optimized model: an instance of the user's own class that is also a GraphModule."""

from __future__ import annotations

import copy
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from autolayout import private
from autolayout.layers.code import Named, compile_graph
from autolayout.report import Report
from autolayout.rewrite.dispatch import Dispatcher, FallbackLog, dispatcher_of
from autolayout.rewrite.variant import Runner, Variant
from autolayout.runtime.copying import share_weights
from autolayout.runtime.state import base_class


@dataclass
class Attachment:
    """What an optimized model carries besides its graphs."""

    log: FallbackLog
    report: Report | None = None


def runners(model: nn.Module) -> Iterator[Runner]:
    for module in model.modules():
        dispatcher = dispatcher_of(module)
        yield from dispatcher.runners if dispatcher else ()


def _root_runner(model: nn.Module) -> Runner | None:
    dispatcher = dispatcher_of(model)
    options = dispatcher.runners if dispatcher else []
    return min(options, key=lambda runner: runner.conditions.grad != model.training, default=None)


def _call_for_export(model: nn.Module, values: Sequence[Any]) -> Any:
    names = private.exported_keywords()
    count = len(values) - len(names)
    return model(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _graph(model: nn.Module) -> fx.Graph:
    graph = fx.Graph()
    # Exporters interpret a GraphModule's graph instead of calling it, which would skip its hooks and guards.
    if torch.compiler.is_compiling() or torch.compiler.is_exporting():
        graph.output(graph.call_function(Named("call", _call_for_export, model), (graph.placeholder("*args"),)))
        return graph
    runner = _root_runner(model)
    if runner is not None:
        return runner.emitted.graph
    # The root stays in Python, and only its children have graphs.
    args, kwargs = graph.placeholder("*args"), graph.placeholder("**kwargs")
    forward = Named("python_forward", lambda args, kwargs: model.forward(*args, **kwargs))
    graph.output(graph.call_function(forward, (args, kwargs)))
    return graph


class _Yielding:
    """An attribute of GraphModule that gives way to the user's own attribute, parameter or submodule of that name."""

    def __init__(self, name: str, read: Callable[[nn.Module], Any]) -> None:
        self.name, self.read = name, read

    def __get__(self, model: nn.Module | None, owner: type) -> Any:
        if model is None:
            return self
        for table in ("_parameters", "_buffers", "_modules"):
            if self.name in vars(model).get(table, ()):
                return vars(model)[table][self.name]
        return self.read(model)


class _Graphed(fx.GraphModule):
    """Comes after the user's class, so that whatever the user defines wins."""

    graph = _Yielding("graph", _graph)  # type: ignore[assignment]
    code = _Yielding("code", lambda model: compile_graph(_graph(model))[1])  # type: ignore[assignment]
    meta = _Yielding("meta", lambda model: vars(model).setdefault("meta", {}))  # type: ignore[assignment]
    _graph = _Yielding("_graph", _graph)  # type: ignore[assignment]
    _code = code  # type: ignore[assignment]
    _lineno_map = None  # Dynamo reads it

    def recompile(self) -> None:  # type: ignore[override]
        """Run edits to ``graph`` from now on. The guards stay."""
        runner = _root_runner(self)
        if runner is not None:
            runner.recompile()

    def __str__(self) -> str:
        return repr(self)

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self)


class _Optimized:
    """Comes before the user's class. Replaces GraphModule's construction and copying, which drop the user's state."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Such as slicing a Sequential: what is built anew is an ordinary model.
        return cls._autolayout_base(*args, **kwargs)  # type: ignore[attr-defined]

    def __init_subclass__(cls) -> None:
        """Does not call the user's, through which libraries register every subclass and wrap its methods again."""

    def train(self, mode: bool = True) -> Any:
        if mode:
            for runner in runners(self):  # type: ignore[arg-type]
                runner.drop_weights()
        return super().train(mode)  # type: ignore[misc]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        for runner in runners(self):  # type: ignore[arg-type]
            runner.drop_weights()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return blank, (base_class(self),), self.__getstate__()  # type: ignore[arg-type]

    def __reduce__(self) -> tuple:
        return self.__reduce_ex__(2)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = blank(base_class(self))  # type: ignore[arg-type]
        try:
            state = self.__getstate__()
        except RuntimeError:  # a parametrized module refuses to be pickled, yet may be copied
            state = vars(self)
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def __copy__(self) -> Any:
        twin = blank(base_class(self))  # type: ignore[arg-type]
        vars(twin).update(vars(self))
        dispatcher = dispatcher_of(self)  # type: ignore[arg-type]
        if dispatcher is not None:
            Dispatcher(twin, [runner.variant for runner in dispatcher.runners], dispatcher.log)
        return twin


_classes: dict[type, type] = {}


def _optimized_class(base: type) -> type:
    if base not in _classes:
        # transformers keys hidden-state recording and save_pretrained on these names.
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
        bases = (_Optimized, base) if issubclass(base, fx.GraphModule) else (_Optimized, base, _Graphed)
        bases = (_Optimized, _Graphed) if base is nn.Module else bases
        _classes[base] = types.new_class(base.__name__, bases, {}, lambda ns: ns.update(names, _autolayout_base=base))
    return _classes[base]


def blank(base: type) -> Any:
    """An empty optimized instance of a model class. Pickles name this function."""
    return object.__new__(_optimized_class(base))


def _adopt(model: nn.Module, variants: Sequence[Variant], attachment: Attachment) -> Any:
    object.__setattr__(model, "__class__", _optimized_class(base_class(model)))
    vars(model)["_autolayout"] = attachment
    by_module = defaultdict(list)
    for variant in variants:
        by_module[variant.program.module].append(variant)
    for path, own in by_module.items():
        Dispatcher(model.get_submodule(path), own, attachment.log)
    return model


def install(model: nn.Module, variants: Sequence[Variant]) -> Any:
    """A stand-in for ``model``, over the same weights, that runs the variants."""
    return _adopt(share_weights(model), variants, Attachment(FallbackLog()))


def transplant(fast: nn.Module, model: nn.Module) -> None:
    """Make the model that ``fast`` stands in for an optimized one itself, for owners that cannot swap it."""
    for dispatcher in filter(None, map(dispatcher_of, model.modules())):
        dispatcher.remove()
    _adopt(model, [runner.variant for runner in runners(fast)], vars(fast)["_autolayout"])
