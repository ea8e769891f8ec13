"""Decide, while Dynamo traces a call of an optimized model, whether it traces a plan or the model's own code.

Dynamo does not see the code that a plan stands for, so it installs no guards on what that code reads. The plan's own
state guard is therefore added to Dynamo's: once it fails, the function is compiled again, and this is decided anew.

This is the only file that uses Dynamo's internals. It has been run with torch 2.11 and 2.14.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo import config, variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalSource, GlobalStateSource
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._guards import CompileContext

from autolayout import devices, private
from autolayout.capture.program import GuardFailed
from autolayout.core.arguments import PLAIN_TENSORS, Unsupported
from autolayout.core.modules import original_of
from autolayout.errors import InputError, swallowed
from autolayout.guards.sources import ASKS_TENSORS
from autolayout.guards.state_guard import walk_from
from autolayout.rewrite import saved_tensors
from autolayout.rewrite.compiled.lowering import lowered_for, why_not_traceable
from autolayout.rewrite.guards import Guards
from autolayout.rewrite.methods import MethodStandIn, current_call
from autolayout.rewrite.variant import Runner

logger = logging.getLogger(__name__)


def planned_call(method: MethodStandIn, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """Return a plan's function followed by the call's leaves, or an empty list. Dynamo traces this."""
    found: list[Any] = []
    comptime(_fill_in)
    return found


def _fill_in(context: Any) -> None:
    """Run while Dynamo traces ``planned_call``, and append to its ``found``."""
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if tx.output.export or torch.compiler.is_exporting():
        return
    try:
        items = _plan_and_leaves(tx)
    except InputError:
        raise
    except Exception as error:
        swallowed(logger, error, "showing a plan to torch.compile")
        return
    for item in items:
        tx.symbolic_locals["found"].call_method(tx, "append", [item], {})


def _plan_and_leaves(tx: Any) -> list[Any]:
    traced = tx.symbolic_locals["method"].realize()
    method = traced.value
    table = _table_for(tx, method)
    if table is None or traced.source is None:
        return []
    install_guard(traced.source.make_guard(GuardBuilder.ID_MATCH))
    dispatcher = table.dispatchers.get((id(method.original), method.name))
    runners = [] if dispatcher is None else dispatcher.base_runners
    if any(runner.edited for runner in runners):
        raise InputError("torch.compile would lose your edits to the graph. Edit the model, and optimize it again.")
    try:
        if runners:
            runner, items = _choose(tx, dispatcher, method)
            _add_guard(table, [runner])
            return items
    except (Unsupported, GuardFailed) as reason:
        logger.info("torch.compile is shown the code of %s: %s", type(method.original).__name__, reason)
    except RuntimeError as error:
        swallowed(logger, error, "running a graph without data")
    _add_guard(table, runners)
    if table.plans and table.model is method.original:
        table.prepare_submodules()
    return []


def _table_for(tx: Any, method: MethodStandIn) -> Any:
    """Return the plans that a call is to use: those of the optimized model that it is made in, as outside Dynamo."""
    if method.plans is not None and method.plans.model is method.original:
        return method.plans
    # Identical blocks that are compiled one by one share their code, and each plan takes one of its few cache entries.
    compile_id = CompileContext.current_compile_id()
    if compile_id is not None and (compile_id.frame_compile_id or 0) >= config.recompile_limit - 2:
        return None
    callers = []
    while (tx := getattr(tx, "parent", None)) is not None:
        if tx.f_code is MethodStandIn.__call__.__code__:
            callers.append(tx.symbolic_locals["self"].realize().value)
    frame: Any = sys._getframe() if current_call.get() is None else None
    while frame is not None:  # after a graph break, the callers are running
        if frame.f_globals is MethodStandIn.__call__.__globals__:
            callers.append(frame.f_locals.get("self"))
        frame = frame.f_back
    for caller in callers:
        if issubclass(type(caller), MethodStandIn) and caller.plans is not None and caller.plans.has_graphs_for(method):
            return caller.plans
    return method.plans


class _Size:
    """Stands for a symbolic number among a call's arguments, and passes for one of its kind."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind


class _Arguments:
    """Turns Dynamo's variables into values that the dispatcher can match, and back."""

    def __init__(self) -> None:
        self.traced: dict[int, Any] = {}  # by the id of a stand-in
        self._stand_ins: dict[int, Any] = {}  # by the id of Dynamo's example

    def value(self, variable: Any) -> Any:
        """Return a variable's value, with tiny tensors of the same kind. Raises Unsupported."""
        variable = variable.realize()
        kind = type(variable)
        if kind is variables.TupleVariable or kind is variables.ListVariable:
            return variable.python_type()(map(self.value, variable.items))
        if kind is variables.ConstDictVariable and variable.python_type() is dict:
            install_guard(*[variable.source.make_guard(GuardBuilder.DICT_KEYS_MATCH)] if variable.source else [])
            return {key.vt.as_python_constant(): self.value(item) for key, item in variable.items.items()}
        if kind is variables.ConstantVariable:
            return variable.as_python_constant()
        is_tensor = kind is variables.TensorVariable and variable.python_type() in PLAIN_TENSORS
        if not (is_tensor or kind is variables.SymNodeVariable):
            raise Unsupported(f"it was passed a {variable.python_type_name()}")
        example = _example(variable)
        if id(example) not in self._stand_ins:
            stand_in = self._stand_ins[id(example)] = _tiny(example) if is_tensor else _Size(variable.python_type())
            self.traced[id(stand_in)] = variable
        return self._stand_ins[id(example)]

    def variable(self, leaf: Any) -> Any:
        """Return Dynamo's variable for a leaf. Raises Unsupported for a tensor that is a parameter's default."""
        if id(leaf) in self.traced:
            return self.traced[id(leaf)]
        if type(leaf) not in (int, float):
            raise Unsupported("a tensor is the default of an argument")
        return variables.ConstantVariable.create(leaf)


def _example(variable: Any) -> Any:
    if isinstance(variable, variables.ConstantVariable):
        return variable.as_python_constant()
    return variable.as_proxy().node.meta["example_value"]


def _tiny(example: torch.Tensor) -> torch.Tensor:
    if example.layout != torch.strided or example.is_nested:
        raise Unsupported("it was passed a sparse or nested tensor")
    shape = [1] * example.dim()
    return torch.empty(shape, dtype=example.dtype, device=example.device, requires_grad=example.requires_grad)


def _choose(tx: Any, dispatcher: Any, method: MethodStandIn) -> tuple[Runner, list[Any]]:
    """Return the runner that takes the call, and the variables of its function and of the leaves.

    Raises:
        Unsupported, GuardFailed: None does.
    """
    modes = [getattr(mode, "value", mode) for mode in tx.symbolic_torch_function_state.mode_stack]
    if _is_intercepted() or any(type(mode).__name__ != "DeviceContext" for mode in modes):
        raise Unsupported("a hook, a mode or a transform expects to see each operator")
    arguments, grad = _Arguments(), torch.is_grad_enabled()
    args, kwargs = (arguments.value(tx.symbolic_locals[name]) for name in ("args", "kwargs"))
    failure: Exception = Unsupported("no plan has been made for such arguments")
    for guards, leaves in dispatcher.candidates(method, args, kwargs):
        runner = guards.runner
        if (refusal := guards.refusal(leaves, grad)) is not None:
            failure = Unsupported(refusal.reason)
            continue
        if (reason := _why_not(tx, guards)) is not None:
            raise Unsupported(reason)
        traced = list(map(arguments.variable, leaves))
        examples = list(map(_example, traced))
        shapes = tuple(tuple(example.shape) for example in examples if isinstance(example, torch.Tensor))
        try:
            if runner.variant.shapes not in (None, shapes):  # comparing symbolic sizes leaves a guard
                raise GuardFailed("its plan is for the sample's size only")
            is_alone = tx.parent is tx.output.root_tx and tx.parent.f_code is MethodStandIn.__call__.__code__
            function = lowered_for(runner, examples, is_alone).function
        except GuardFailed as error:
            failure = error
        else:
            source = GlobalSource(tx.output.install_global_by_id("__autolayout_graph", function))
            return runner, [variables.VariableTracker.build(tx, function, source), *traced]
    raise failure


def _why_not(tx: Any, guards: Guards) -> str | None:
    """Return why a graph whose guards hold cannot be traced in place of the model's code, or None."""
    runner = guards.runner
    if not runner.variant.enabled:
        return "no plan for it was applied"
    if guards.depends_on_addresses:
        return "it may write to memory that its arguments share"
    if ASKS_TENSORS in runner.conditions.assumptions.reads.features:
        return f"it {ASKS_TENSORS}"
    if _has_pending_change(tx.output.side_effects, runner):
        return "the function that is being compiled has changed Python state that it may read"
    return why_not_traceable(runner.variant.program)


def _has_pending_change(side_effects: Any, runner: Runner) -> bool:
    """Return whether the traced code has written to what a graph assumes. Dynamo makes such writes only afterwards."""
    objects = {id(value): value for value in side_effects.keepalive}
    changed = [
        objects.get(key)
        for key, variable in side_effects.id_to_variable.items()
        if isinstance(variable.mutation_type, (AttributeMutationExisting, ValueMutationExisting))
        and side_effects.is_modified(variable)
    ]
    if not all(issubclass(type(value), (nn.Module, list, dict)) for value in changed):
        return True  # such as a global, a closure variable or a class
    if not changed:
        return False
    assumed = runner.conditions.assumptions
    walk, fast_check = walk_from(runner.module, assumed.reads, assumed.outside, assumed.hidden)
    modules = [value for value in walk.objects if issubclass(type(value), nn.Module)]
    reached = [*walk.objects, *fast_check.tables, *(item for module in modules for item in vars(module).values())]
    return not set(map(id, reached)).isdisjoint(id(original_of(value)) for value in changed)


def _is_intercepted() -> bool:
    """Return whether something expects the model's own operators, or the tensors that they save."""
    hook = private.pack_hook()
    return private.interception() is not None or (hook is not None and saved_tensors.checkpoint_of(hook) is None)


def _add_guard(table: Any, runners: Sequence[Runner]) -> None:
    """Have Dynamo compile again once there are other plans, or one of these runners' state guards says otherwise."""
    plans, get_table = table.plans, weakref.ref(table)  # Dynamo's cache is not to keep the model alive
    verdicts = [(weakref.ref(runner), runner.state_guard.problem() is None) for runner in runners]
    as_traced = _ambient_state(runners[0].conditions.device_type) if runners else contextlib.nullcontext

    def holds() -> bool:
        for get_runner, verdict in verdicts:
            runner = get_runner()
            if runner is None or (runner.state_guard.problem() is None) != verdict:
                return False
        return True

    def create(builder: Any, guard: Any) -> None:
        was_intercepted = _is_intercepted()

        def check(frame_locals: Any) -> bool:
            if getattr(get_table(), "plans", None) is not plans or (verdicts and _is_intercepted() != was_intercepted):
                return False
            with as_traced():
                return holds()

        text = "autolayout: the plans, and the Python state that they assume, are unchanged"
        builder.guard_manager.root.add_lambda_guard(check, [text], guard.user_stack)

    install_guard(GlobalStateSource().make_guard(create))


def _ambient_state(device_type: str) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Return what restores the present grad and autocast state. Guards run before the function has switched those."""
    device = devices.of(device_type)
    grad, autocast = torch.is_grad_enabled(), device.ambient_autocast()

    def restored() -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if torch.is_grad_enabled() != grad:
            stack.enter_context(torch.set_grad_enabled(grad))
        if device.ambient_autocast() != autocast:
            stack.enter_context(torch.autocast(device_type, autocast, autocast is not None))
        return stack

    return restored
