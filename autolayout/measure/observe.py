"""Profile a step of a model's graphs, charging each operator to the layer that ran it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from autolayout.capture.program import Program
from autolayout.profiling import live
from autolayout.profiling.records import Labeller, Profile
from autolayout.rewrite.dispatch import dispatcher_of
from autolayout.rewrite.variant import Runner, Variant
from autolayout.sandbox.process import seed
from autolayout.sandbox.subject import Subject, quietly_installed

MODULE = "module "  # the start of the label of a module that runs in Python


class _Labelled(fx.Interpreter):
    def __init__(self, runner: Runner, prefix: str, label: Labeller) -> None:
        super().__init__(runner.module, graph=runner.emitted.graph)
        self.prefix, self.label, self.extra_traceback = prefix, label, False

    def run_node(self, node: fx.Node) -> Any:
        if "layer" not in node.meta or node.op in ("get_attr", "output"):
            return super().run_node(node)
        return self.label(self.prefix + node.meta["layer"], super().run_node, node)


def observe(subject: Subject, variants: Sequence[Variant], prefixes: Mapping[Program, str], untraced: Sequence[str],
            export: Path | None = None) -> Profile:  # fmt: skip
    """The profile, labelled with each layer's name after its graph's prefix."""
    fast = quietly_installed(subject.copy(), variants)
    seed(subject.device)
    subject.step(fast, subject.sample())  # creates the kernels and fills the caches
    sample = subject.sample()

    def step(label: Labeller) -> None:
        for path, module in fast.named_modules():
            if path in untraced:
                vars(module)["_call_impl"] = functools.partial(label, MODULE + path, module._call_impl)
            if (dispatcher := dispatcher_of(module)) is not None:
                dispatcher.observe = lambda r, leaves: _Labelled(r, prefixes.get(r.variant.program, ""), label).run(
                    *leaves
                )
        seed(subject.device)
        subject.step(fast, sample)

    return live.record(step, subject.device, export)
