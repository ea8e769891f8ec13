"""Make an optimized model: from the user's arguments, or from what a pickle holds."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from autolayout.core.modules import original_of
from autolayout.errors import InputError
from autolayout.pipeline import requests
from autolayout.pipeline.arguments import Arguments, resolve
from autolayout.pipeline.on_demand import PICKLE_FORMAT, OnDemandPlanner
from autolayout.pipeline.replay import check_architecture, read_plan
from autolayout.pipeline.run import plan_sample
from autolayout.report import Report
from autolayout.rewrite.graph_module import refuse_if_edited
from autolayout.rewrite.optimized import optimize_object, plain_object, public_methods, second_object
from autolayout.rewrite.plan_table import PlanTable, table_of
from autolayout.sandbox import inputs
from autolayout.sandbox.subject import plans_of


def optimize(model: nn.Module, sample: Any, arguments: Arguments) -> Any:
    """Return the optimized model. ``autolayout.optimize`` explains the arguments and the errors."""
    inputs.check_model(model)
    earlier, planner, plans = table_of(model), OnDemandPlanner(arguments), []
    if earlier is not None:
        refuse_if_edited(model, "optimizing it again")
    if arguments.method is not None:
        inputs.check_method(original_of(model), arguments.method)
    if sample is None and not arguments.kwargs:
        _check_without_sample(original_of(model), arguments, planner)
    else:
        sample = () if sample is None and _takes_only(model, arguments) else sample
        asked = requests.requests_for(original_of(model), sample, arguments)
        plans.append(plan_sample(asked, arguments))
        planner.add_sample(plans[0], asked)
        if arguments.report is not None:
            Report(plans[0].record or {}).save(arguments.report)
    if earlier is not None and isinstance(earlier.planner, OnDemandPlanner):
        replaced = plans[0].methods if plans else {arguments.method or "forward"}
        plans += planner.take_over(earlier, replaced)
    methods = {arguments.method or "forward", *planner.methods}
    # The model itself is changed last, once nothing else can fail.
    fast = _optimized(model, planner, methods, arguments.inplace, arguments.inplace)
    plans_of(fast).set_plans(plans)
    return fast


def _takes_only(model: nn.Module, arguments: Arguments) -> bool:
    """Return whether ``kwargs`` is a whole call by itself."""
    return not inputs.split_sample(model, arguments.method or "forward", arguments.kwargs, None)[0]


def _check_without_sample(model: nn.Module, arguments: Arguments, planner: OnDemandPlanner) -> None:
    """Raise now for what would otherwise fail much later, in silence."""
    if not arguments.plans_later and arguments.plan is None:
        raise InputError("with plan_after=None and no sample, nothing would ever be planned; pass a sample_input")
    if arguments.autocast is not None:
        raise InputError("autocast= describes the sample; without one, each call is planned under its own autocast")
    resolve(arguments, model)
    if arguments.plan is not None:
        name, record = read_plan(arguments.plan)
        check_architecture(name, record, model)
        planner.add_saved(record)


def _optimized(
    model: nn.Module, planner: OnDemandPlanner, methods: Collection[str], in_place: bool, same_object: bool
) -> Any:
    original = original_of(model)
    if same_object and original is model:
        original = plain_object(model)
    table = PlanTable(original, planner, in_place)
    if planner.arguments.plans_later:
        methods = {*methods, *public_methods(type(original))}
    if not same_object:
        return second_object(table, methods)
    optimize_object(model, table, methods)
    return model


def load(model: nn.Module, stored: Mapping[str, Any], same_object: bool = False) -> Any:
    """Return the optimized form of an unpickled model, which replays each stored plan on the first call of its kind.

    Args:
        model: The user's model. Its state may not have been filled in yet.
        stored: What ``OnDemandPlanner.stored`` returned.
        same_object: Whether ``model`` itself is to become the optimized one.

    Raises:
        InputError: A newer release stored it.
    """
    if stored["format"] > PICKLE_FORMAT:
        raise InputError(f"the optimized model has format {stored['format']}, which needs a newer autolayout")
    planner = OnDemandPlanner(Arguments(**stored["options"]))
    for text in stored["reports"]:
        planner.add_saved(json.loads(text))
    for method in stored["methods"]:
        planner.add_method(method)
    return _optimized(model, planner, {"forward", *stored["methods"]}, stored["options"]["inplace"], same_object)
