"""The ``forward`` of an optimized module: run a graph whose guards hold, or else the module's own code."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from autolayout import private
from autolayout.capture.program import GuardFailed
from autolayout.errors import FallbackWarning
from autolayout.rewrite import storage
from autolayout.rewrite.variant import Runner, Variant
from autolayout.runtime.arguments import Unsupported, flatten_call, positional_names
from autolayout.runtime.state import Replacement, own_forward

_lock = threading.Lock()


class FallbackLog:
    """Counts the calls that a guard sent to Python code, by reason. One is shared by a whole model."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.warn = True

    def __reduce__(self) -> tuple:
        return FallbackLog, ()

    def add(self, reason: str) -> None:
        with _lock:
            self.counts[reason] += 1
            first, self.warn = self.warn, False
        if first:
            message = f"autolayout ran the model's own code: {reason}. autolayout.fallbacks(model) counts such calls."
            warnings.warn(message, FallbackWarning, stacklevel=5)


class Dispatcher(Replacement):
    """Installed as an instance's ``forward``, so the module keeps its class, its hooks and its place in the tree."""

    def __init__(self, module: nn.Module, variants: Sequence[Variant], log: FallbackLog) -> None:
        self._bind(module, own_forward(module), variants, log)
        vars(module).update(forward=self, _replicate_for_data_parallel=self.replicate)

    def _bind(self, module: nn.Module, forward: Any, variants: Sequence[Variant], log: FallbackLog) -> None:
        self.module, self.own_forward, self.log = module, forward, log
        self.runners = [Runner(variant, module) for variant in variants]
        self.active = any(variant.enabled for variant in variants)
        self.reports = any(not variant.is_part for variant in variants)
        self.names: tuple[str, ...] | None = None
        self.observe: Callable[[Runner, list[Any]], Any] | None = None  # profiling runs graphs its own way
        # Graphs recorded in the caller's grad mode are tried first.
        self._order = {grad: sorted(self.runners, key=lambda r: r.conditions.grad != grad) for grad in (False, True)}

    @property
    def __wrapped__(self) -> Any:
        return self.own_forward or type(self.module).forward.__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        # Exporters and trainers inspect forward as if it were the bound method.
        if name in ("__name__", "__qualname__", "__code__", "__func__", "__self__", "__annotations__", "__globals__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Compilers and exporters choose their own kernels, and must not see private operators.
        if self.active and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            done, result = self._run_graph(args, kwargs)
            if done:
                return result
            if result is not None and self.reports:
                self.log.add(result)
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _run_graph(self, args: tuple, kwargs: dict[str, Any]) -> tuple[bool, Any]:
        """True and the result; or False and why no graph applies, None where that is as planned."""
        if self.names is None:
            self.names = positional_names(self.__wrapped__)
        try:
            structure, leaves = flatten_call(self.names, args, kwargs)
        except Unsupported as kind:
            return False, f"it was passed {kind}"
        if (reason := private.interception()) is not None:
            return False, reason
        grad, reasons = torch.is_grad_enabled(), []
        for runner in self._order[grad]:
            reason = _mismatch(runner, structure, leaves, grad)
            if reason is None:
                if not runner.variant.enabled:
                    return False, None
                try:
                    function = runner.prepare(leaves)
                    return True, function(self.module, *leaves) if self.observe is None else self.observe(
                        runner, leaves
                    )
                except GuardFailed as failure:
                    reason = str(failure)
            if runner.variant.alone and (runner.conditions.grad, self.module.training) == (not grad, grad):
                return False, None
            reasons.append(reason)
        return False, next((r for r in reasons if r is not _OTHER_ARGUMENTS), reasons[0])

    def replicate(self) -> nn.Module:
        """DataParallel's replicas hold other weights, on other devices, and run the module's own code."""
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        self.remove(replica)
        return replica

    def remove(self, module: nn.Module | None = None) -> None:
        """Give the module, or a replica of it, its own ``forward`` back."""
        state = vars(self.module if module is None else module)
        del state["_replicate_for_data_parallel"], state["forward"]
        if self.own_forward is not None:
            state["forward"] = self.own_forward

    def __getstate__(self) -> dict[str, Any]:
        variants = storage.Stored([runner.variant for runner in self.runners])
        return {"module": self.module, "own_forward": self.own_forward, "variants": variants, "log": self.log}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The module may still be empty here, so nothing may look inside it yet.
        self._bind(state["module"], state["own_forward"], state["variants"].variants, state["log"])


_OTHER_ARGUMENTS = "the arguments differ from the sample's in structure, dtype, device, rank or memory layout"


def _mismatch(runner: Runner, structure: tuple, leaves: list[Any], grad: bool) -> str | None:
    conditions = runner.conditions
    if structure != conditions.arguments:
        return _OTHER_ARGUMENTS
    device = conditions.device_type
    if (torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None) != conditions.autocast:
        return f"it was optimized {f'under {conditions.autocast}' if conditions.autocast else 'without'} autocast"
    if (problem := runner.watch.problem()) is not None:
        return problem
    if grad == conditions.grad:
        return None
    if conditions.grad_sensitive:
        return f"it was optimized with gradients {'enabled' if conditions.grad else 'disabled'}, and its code asks"
    if grad and (runner.watch.needs_grad or any(getattr(leaf, "requires_grad", False) for leaf in leaves)):
        return "it was optimized for inference, but gradients are enabled (call it under torch.no_grad())"
    return None


def dispatcher_of(module: nn.Module) -> Dispatcher | None:
    replicate = vars(module).get("_replicate_for_data_parallel")  # forward itself may have been wrapped since
    owner = getattr(replicate, "__self__", None)
    return owner if isinstance(owner, Dispatcher) else None
