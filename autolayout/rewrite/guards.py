"""The guards in front of one graph: may it run this call?"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import nn

from autolayout import devices
from autolayout.capture.interruptions.nodes import InterruptionGuard
from autolayout.capture.operators import CONVOLUTIONS, op_name
from autolayout.capture.program import GuardFailed, Program, TensorMeta, info
from autolayout.core.arguments import leaf_labels, without_layouts
from autolayout.rewrite.fallbacks import OPTIMIZE_THIS_CALL, Refusal
from autolayout.rewrite.metatensor import MetadataMatters, metadata_sources
from autolayout.rewrite.overlap import SharingCheck
from autolayout.rewrite.relayout import Layouts
from autolayout.rewrite.variant import Runner

_NEEDS_GRADIENTS = Refusal(
    "it was optimized for inference, but gradients are enabled (call it under torch.no_grad())",
    "To train it, optimize it in train mode.",
)


class Guards:
    """Decides whether one Runner may take a call whose arguments have its sample's structure."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.program, self.conditions = runner, runner.variant.program, runner.conditions
        self.structure = self.conditions.arguments
        self.names = tuple(name for name, _ in self.structure)
        self._device = devices.of(self.conditions.device_type)
        self.layouts = Layouts(runner)
        self.convolutions = _convolutions(self.program)
        self._may_start_gradients = _may_start_gradients(self.program, runner.module)
        self._sharing = SharingCheck(self.program, runner.module)
        self._interruptions = InterruptionGuard(self.program, runner.module)
        self._templates: dict[tuple, Any] = {}

    @property
    def depends_on_addresses(self) -> bool:
        """Whether the graph is wrong for some arguments that share memory."""
        return bool(self._sharing)

    def fits(self, structure: tuple) -> bool:
        """Return whether a call's structure is the sample's, apart from memory layouts."""
        return structure == self.structure or without_layouts(structure) == without_layouts(self.structure)

    def refusal(self, leaves: list[Any], grad: bool) -> Refusal | None:
        """Return why the graph cannot run now, or None if only the guards inside it are left to pass."""
        conditions, state_guard = self.conditions, self.runner.state_guard
        autocast = self._device.ambient_autocast()
        if autocast != conditions.autocast:
            reason = f"autocast is {autocast or 'off'}, but for the sample it was {conditions.autocast or 'off'}"
            return Refusal(reason, "Optimize under the same autocast, or pass autocast=.")
        if (problem := state_guard.problem() or self._interruptions.problem(state_guard.places)) is not None:
            self._interruptions.forget()
            return Refusal(problem, "Undo that change, or optimize again.")
        if grad != conditions.grad:
            if conditions.grad_sensitive:
                state = "enabled" if conditions.grad else "disabled"
                reason = f"it was optimized with gradients {state}, and its code depends on that"
                return Refusal(reason, f"Call it with gradients {state}.")
            if grad and (state_guard.needs_grad or self._may_start_gradients or any(map(_requires_grad, leaves))):
                return _NEEDS_GRADIENTS
        if (shared := self._sharing.overlapping(leaves)) is not None:
            return Refusal(f"{shared} share memory, and the model may write to it", "Pass a clone.", plannable=False)
        return None

    def metadata_template(self, inputs: dict[int, Any]) -> Any:
        """Return which results take the metadata of which of these MetaTensors, or a Refusal."""
        key = tuple(inputs), any(tensor.is_batch for tensor in inputs.values())
        if key not in self._templates:
            try:
                self._templates[key] = metadata_sources(self.program, self.runner.module, *key)
            except MetadataMatters as cause:
                reason = f"argument {leaf_labels(self.structure)[key[0][0]]} is a MetaTensor, and {cause}"
                self._templates[key] = Refusal(
                    reason, "Pass x.as_tensor() if the metadata is not needed.", plannable=False
                )
        return self._templates[key]

    def explain(self, failure: GuardFailed, leaves: list[Any]) -> Refusal:
        """Return the refusal for a guard inside the graph, with the arguments that are not as in the sample."""
        then = [row.info.value for row in self.program.rows if row.op == "placeholder"]
        sentences = []
        for label, value, sample in zip(leaf_labels(self.structure), leaves, then, strict=False):
            if isinstance(sample, TensorMeta) and tuple(value.shape) != sample.shape:
                sentences.append(f"Argument {label} has shape {tuple(value.shape)}, and the sample's {sample.shape}.")
            elif not isinstance(sample, TensorMeta) and value != sample:
                sentences.append(f"Argument {label} is {value}, and the sample's {sample}.")
        return Refusal(str(failure), " ".join([*sentences, OPTIMIZE_THIS_CALL]))


def _convolutions(program: Program) -> Counter[str]:
    """Return a graph's convolution calls, by the path of their module from the graph's own."""
    nodes = [node for node in program.graph.nodes if op_name(node) in CONVOLUTIONS]
    return Counter(info(node).module.removeprefix(program.module).lstrip(".") for node in nodes)


def _may_start_gradients(program: Program, module: nn.Module) -> bool:
    """Return whether a tensor that is neither an argument nor the module's own could require a gradient."""
    children = dict(module.named_modules(remove_duplicate=False))
    for node in program.graph.nodes:
        if info(node).opaque and info(node).effect:  # such as a hook
            return True
        if node.op == "call_module" and not type(children.get(str(node.target))).__module__.startswith("torch."):
            return True
        if op_name(node) == "requires_grad_" or node.kwargs.get("requires_grad"):
            return True
    return False


def _requires_grad(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.requires_grad
