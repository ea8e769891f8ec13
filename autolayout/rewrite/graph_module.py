"""What makes an optimized model a ``torch.fx.GraphModule``: its ``graph``, its ``code`` and the methods around them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx, nn

from autolayout import private
from autolayout.core.modules import original_of
from autolayout.errors import InputError
from autolayout.layers.code import Named, compile_graph
from autolayout.rewrite.plan_table import TABLE
from autolayout.rewrite.variant import Runner


def _fx_state(model: nn.Module) -> dict[str, Any]:
    return getattr(type(model), TABLE).fx_state


class _Outline:
    """The graph of a model whose root stays in Python: one call of ``forward``. It is kept, to notice edits."""

    def __init__(self, model: nn.Module) -> None:
        self.graph = fx.Graph()
        args, kwargs = self.graph.placeholder("*args"), self.graph.placeholder("**kwargs")
        forward = Named("python_forward", lambda args, kwargs: model.forward(*args, **kwargs))
        self.graph.output(self.graph.call_function(forward, (args, kwargs)))
        self.code = compile_graph(self.graph)[1]


def _outline(model: nn.Module) -> _Outline:
    state = _fx_state(model)
    if "outline" not in state:
        state["outline"] = _Outline(model)
    return state["outline"]


def _root_runners(model: nn.Module) -> list[Runner]:
    dispatcher = getattr(type(model), TABLE).dispatcher()
    return dispatcher.base_runners if dispatcher else []


def _root_runner(model: nn.Module) -> Runner | None:
    """Return the runner of ``forward`` for the model's present mode, or for the other if there is only that."""
    return min(_root_runners(model), key=lambda runner: runner.conditions.grad != model.training, default=None)


def refuse_if_edited(model: nn.Module, what: str) -> None:
    """Raise InputError if the user has edited an optimized model's graph, since ``what`` would lack the edits."""
    if any(runner.edited for runner in _root_runners(model)):
        raise InputError(f"{what} would lack your edits to the graph. Edit the model instead, and optimize it again.")


def _call_for_export(model: nn.Module, values: Sequence[Any]) -> Any:
    names = private.exported_keywords()
    count = len(values) - len(names)
    return model(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _graph(model: Any) -> fx.Graph:
    # Exporters interpret a GraphModule's graph instead of calling it, which would skip its hooks and guards.
    if torch.compiler.is_compiling() or torch.compiler.is_exporting():
        refuse_if_edited(model, "an exported model")
        graph = fx.Graph()
        graph.output(graph.call_function(Named("call", _call_for_export, model), (graph.placeholder("*args"),)))
        return graph
    runner = _root_runner(model)
    graph = _outline(model).graph if runner is None else runner.emitted.graph
    graph.owning_module = model
    return graph


def _recompile(model: nn.Module, graph: fx.Graph | None = None) -> None:
    runner = _root_runner(model)
    if runner is None:
        outline = _outline(model)
        del _fx_state(model)["outline"]
        if compile_graph(graph or outline.graph)[1] != outline.code:
            _refuse_edit("it could not be traced as a whole")
        return
    runner.recompile(graph)
    if runner.edited and not runner.variant.enabled:
        _refuse_edit("its plan is not used")
    if runner.edited and (problem := runner.state_guard.problem()) is not None:
        _refuse_edit(problem)


def _refuse_edit(reason: str) -> NoReturn:
    raise InputError(
        f"an edit to the graph would have no effect, because this model runs its own forward: {reason}. "
        "Edit the model, and optimize it again."
    )


class _Yielding:
    """An attribute of GraphModule that gives way to the user's own attribute, parameter or submodule of that name."""

    def __init__(self, read: Callable[[nn.Module], Any]) -> None:
        self.read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: nn.Module | None, owner: type) -> Any:
        if model is None:
            return self
        state = vars(model)
        for table in (state, *(state.get(name, ()) for name in ("_parameters", "_buffers", "_modules"))):
            if self.name in table:
                return table[self.name]
        return self.read(model)


class _GraphAttribute(_Yielding):
    """Assigning an fx graph recompiles, as on any GraphModule."""

    def __set__(self, model: nn.Module, value: Any) -> None:
        if isinstance(value, fx.Graph) and self.name not in vars(model):
            _recompile(model, value)
        else:
            vars(model)[self.name] = value

    def __delete__(self, model: nn.Module) -> None:
        if self.name not in vars(model):
            raise AttributeError(self.name)
        del vars(model)[self.name]


def _refuse_storing(what: str) -> NoReturn:
    raise InputError(f"{what} cannot store an optimized model's kernels; use torch.save, or autolayout.unwrap(model)")


class Graphed(fx.GraphModule):
    """The GraphModule side of a model that was not one. It comes after the user's class, whose members win."""

    graph = _GraphAttribute(_graph)  # type: ignore[assignment]
    code = _Yielding(lambda model: compile_graph(_graph(model))[1])  # type: ignore[assignment]
    meta = _Yielding(lambda model: _fx_state(model).setdefault("meta", {}))  # type: ignore[assignment]
    # What GraphModule's own methods, and Dynamo, read
    _graph = _Yielding(_graph)  # type: ignore[assignment]
    _code = _Yielding(code.read)  # type: ignore[assignment]
    _lineno_map = None

    def recompile(self) -> Any:
        """Run edits to ``graph`` from now on, in the calls that pass its guards, and return the generated code.

        Raises:
            InputError: If the graph was edited, but the model runs its own ``forward`` instead.
        """
        _recompile(self)
        return _graph(self).python_code(root_module="self")

    def delete_all_unused_submodules(self) -> None:
        """Delete nothing: a submodule that the graph does not name may feed a kernel or the model's own code."""

    def to_folder(self, folder: Any, module_name: str = "FxModule") -> None:
        """Raise InputError, because the graph calls kernels that have no source to write out."""
        _refuse_storing("to_folder")

    def __reduce_package__(self, exporter: Any) -> Any:
        _refuse_storing("torch.package")

    def __str__(self) -> str:
        return repr(self)

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self)


class OwnGraph:
    """For a model that already was a GraphModule. ``graph`` is a copy of its own, which ``recompile`` hands back."""

    @property
    def graph(self: Any) -> fx.Graph:
        state, original = _fx_state(self), original_of(self)
        if state.get("code") != original.code:
            self._keep(copy.deepcopy(original.graph))
        return state["graph"]

    @graph.setter
    def graph(self: Any, graph: fx.Graph) -> None:
        self._keep(graph)
        self.recompile()

    def _keep(self: Any, graph: fx.Graph) -> None:
        graph.owning_module = self
        _fx_state(self).update(graph=graph, code=original_of(self).code)

    def recompile(self: Any) -> Any:
        """Run ``graph`` from now on. An edit changes the model too, and its calls then need a new plan."""
        graph, original = self.graph, original_of(self)
        code = graph.python_code(root_module="self")
        if code.src != original.graph.python_code(root_module="self").src:
            original.graph = copy.deepcopy(graph)
            self._keep(graph)
        return code
