"""Profile a step of a model's graphs, charging each operator to the layer that ran it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from autolayout import private
from autolayout.capture.program import Program
from autolayout.profiling import live, session
from autolayout.profiling.records import Labeller, Profile
from autolayout.rewrite.variant import Runner, Variant
from autolayout.sandbox.generators import seed
from autolayout.sandbox.subject import Sample, Workload, plans_of, quietly_installed

MODULE = "module "  # the start of the label of a module that runs in Python


class _Labelled(fx.Interpreter):
    """Runs an emitted graph node by node, each under the label of its layer."""

    def __init__(self, runner: Runner, prefix: str, label: Labeller) -> None:
        super().__init__(runner.module, graph=runner.emitted.graph)
        self.prefix, self.label, self.extra_traceback = prefix, label, False

    def run_node(self, node: fx.Node) -> Any:
        if "layer" not in node.meta or node.op in ("get_attr", "output"):
            return super().run_node(node)
        return self.label(self.prefix + node.meta["layer"], super().run_node, node)


def observe(
    workload: Workload,
    variants: Sequence[Variant],
    prefixes: Mapping[Program, str],
    untraced: Sequence[str],
    export: Path | None = None,
) -> Profile:
    """Profile one step of a copy of the model that runs these variants.

    Args:
        workload: The call to profile.
        variants: The graphs and their plans.
        prefixes: What to put before the name of each of a graph's layers, to make its label.
        untraced: The paths of the modules that run in Python. Each gets the label ``MODULE + path``.
        export: Where to keep the Chrome trace.
    """
    fast = quietly_installed(workload.copy(), variants)
    seed(workload.device)
    workload.step(fast, workload.sample())  # creates the kernels and fills the caches

    def step(sample: Sample, label: Labeller) -> None:
        def run_labelled(runner: Runner, leaves: list[Any]) -> Any:
            return _Labelled(runner, prefixes.get(runner.variant.program, ""), label).run(*leaves)

        for path, call in calls.items():
            vars(fast.get_submodule(path))[private.CALL] = functools.partial(label, MODULE + path, call)
        for dispatcher in plans_of(fast).dispatchers.values():
            dispatcher.observe = run_labelled
        seed(workload.device)
        workload.step(fast, sample)

    calls = {path: getattr(module, private.CALL) for path, module in fast.named_modules() if path in untraced}
    primed_with = session.primer.size
    profile = live.record(functools.partial(step, workload.sample()), workload.device, export)
    if not profile.measured and session.primer.size > primed_with:  # the profiler lost kernels, and may not again
        profile = live.record(functools.partial(step, workload.sample()), workload.device, export)
    return profile
