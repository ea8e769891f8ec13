"""One call of a model, with everything that is needed to run it on a throwaway copy."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autolayout.capture.interruptions.cutting import silence
from autolayout.capture.recording import ModuleCall, Sample, autocast_state
from autolayout.capture.watch import Watch, Watched
from autolayout.copies.isolated import isolated
from autolayout.core.arguments import tensors_in
from autolayout.plan.records import TRAINING
from autolayout.rewrite.optimized import second_object
from autolayout.rewrite.plan_table import TABLE, InstalledPlan, PlanTable
from autolayout.rewrite.variant import Variant
from autolayout.sandbox.generators import own_draws
from autolayout.sandbox.inputs import entry_point, rejection
from autolayout.sandbox.process import keep_batch_norm_local, no_collectives, release_memory

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_LARGE_MODEL = 30_000_000  # parameters


@dataclass(frozen=True, eq=False)
class Workload:
    """A call to plan for.

    Attributes:
        model: The user's own module, which is never run.
        arguments: The call's positional and keyword arguments.
        device: Where the model is.
        autocast: The type that the call runs under, or None.
        mode: ``"training"`` if gradients are computed, and otherwise ``"inference"``.
        method: The method that is called.
        module_training: What ``model.training`` is during the call. None follows ``mode``.
        modes: The same for each of ``model.modules()``, where that is known.
        calls: If there are any, a step makes these calls of the model's modules in place of the whole call.
            ``arguments`` then has the arguments of each as one positional argument.
    """

    model: nn.Module
    arguments: Sample
    device: torch.device
    autocast: torch.dtype | None
    mode: str
    method: str = "forward"
    module_training: bool | None = None
    modes: tuple[bool, ...] = ()
    calls: tuple[ModuleCall, ...] = ()

    @property
    def training(self) -> bool:
        """Whether a step includes the backward pass."""
        return self.mode == TRAINING

    @property
    def is_in_train_mode(self) -> bool:
        """What ``model.training`` is during the call."""
        return self.training if self.module_training is None else self.module_training

    def copy(self) -> nn.Module:
        """Return a copy of the model that may be run and written to."""
        twin = isolated(self.model)
        if twin.training != self.is_in_train_mode:
            with contextlib.suppress(NotImplementedError):  # an exported module has only one mode
                twin.train(self.is_in_train_mode)
        if len(modules := list(twin.modules())) == len(self.modes):
            for module, training in zip(modules, self.modes, strict=True):
                module.training = training
        keep_batch_norm_local(twin)
        if self.calls:
            silence(twin, self.calls[0].cuts)
        return twin

    def only(self, calls: Sequence[tuple[ModuleCall, Sample]]) -> Workload:
        """Return the workload that makes some calls of the model's modules, and runs none of the code between them."""
        samples = tuple(sample for _, sample in calls)
        return dataclasses.replace(self, calls=tuple(call for call, _ in calls), arguments=(samples, {}))

    @property
    def module_calls(self) -> list[tuple[ModuleCall, Sample]]:
        """What ``only`` was given."""
        return list(zip(self.calls, self.arguments[0], strict=False))

    def release(self) -> None:
        """Free the copies that a stage has dropped. They are reference cycles."""
        release_memory(sum(weight.numel() for weight in self.model.parameters()) > _LARGE_MODEL)

    def sample(self) -> Sample:
        """Return a fresh copy of the arguments, because a model may write to its input."""
        args, kwargs = isolated(self.arguments)
        return args, kwargs

    @contextlib.contextmanager
    def ambient(self) -> Iterator[None]:
        """Set the call's grad and autocast state."""
        autocast = torch.autocast(self.device.type, self.autocast, self.autocast is not None, cache_enabled=False)
        with torch.set_grad_enabled(self.training), autocast:
            yield

    def step(
        self, model: nn.Module, sample: Sample, gradient: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> Any:
        """Call a copy of the model and return its output. In training, also run the backward pass.

        Args:
            model: The copy. The gradients are left on its parameters, and on the sample.
            sample: The arguments.
            gradient: Takes an output and returns the gradient to send back through it.
        """
        with own_draws():
            output = self._forward(model, sample)
        if self.training:
            _backward(output, [*model.parameters(), *tensors_in(sample)], gradient or _plain_gradient)
        return output

    def _forward(self, model: nn.Module, sample: Sample) -> Any:
        if not self.calls:
            with self.ambient():
                return entry_point(model, self.method)(*sample[0], **sample[1])
        outputs = []
        for call, own in zip(self.calls, sample[0], strict=True):
            with call.ambient(self.device):
                args, kwargs = call.passed(own)
                outputs.append(getattr(model.get_submodule(call.path), call.method)(*args, **kwargs))
        return outputs

    @contextlib.contextmanager
    def _may_be_rejected(self) -> Iterator[None]:
        try:
            with no_collectives():
                yield
        except Exception as error:
            raise rejection(error, self.device, self.arguments) from error

    def try_once(self, model: nn.Module | None = None) -> None:
        """Run one step on a copy, by default a new one.

        Raises:
            InputError: The model rejects the sample, or communicates with other ranks. ``__cause__`` is what it raised.
        """
        with self._may_be_rejected():
            self.step(self.copy() if model is None else model, self.sample())

    def watch(self) -> tuple[Watched, nn.Module]:
        """Watch one step of a copy, and return that copy too. It is the only run of any code with effects.

        Raises as ``try_once`` does.
        """
        with self._may_be_rejected():
            model, sample = self.copy(), self.sample()
            watch = Watch(model, self.device, _own_dicts(model, self.model))
            with self.ambient(), own_draws(is_first_run=True):
                output = watch.call(
                    self.method, None if self.method == "forward" else getattr(model, self.method), *sample
                )
        with autocast_state(self.device, self.autocast):
            watched = watch.result(self.method)
        if self.training:
            with self._may_be_rejected():
                _backward(output, [*model.parameters(), *tensors_in(sample)], _plain_gradient)
        return watched, model


def _own_dicts(copy: nn.Module, model: nn.Module) -> list[dict]:
    """Return the empty dicts among the attributes of a copy's modules, which a first call may fill as caches."""
    shared = {id(value) for module in model.modules() for value in vars(module).values()}
    values = [
        value for module in copy.modules() for name, value in vars(module).items() if name not in _OF_EVERY_MODULE
    ]
    return [value for value in values if type(value) is dict and not value and id(value) not in shared]


def _plain_gradient(output: torch.Tensor) -> torch.Tensor:
    return output.detach() / max(output.numel(), 1)


def _backward(output: Any, inputs: list[torch.Tensor], gradient: Callable[[torch.Tensor], torch.Tensor]) -> None:
    outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    leaves = [tensor for tensor in dict.fromkeys(inputs) if tensor.requires_grad and tensor.is_leaf]
    if not (outputs and leaves):
        return
    for leaf in leaves:
        leaf.grad = None
    # Naming the inputs keeps gradients off tensors outside the copy. Reentrant checkpoints forbid it.
    named = None if _is_reentrant(outputs) else leaves
    torch.autograd.backward(outputs, [gradient(tensor) for tensor in outputs], inputs=named)


def _is_reentrant(outputs: Sequence[torch.Tensor]) -> bool:
    """Return whether the outputs' autograd graph holds a reentrant checkpoint."""
    seen, stack = set(), [tensor.grad_fn for tensor in outputs]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return False


def plans_of(fast: nn.Module) -> PlanTable:
    """Return an optimized model's plans."""
    return getattr(type(fast), TABLE)


def drop_weights(model: nn.Module) -> None:
    """Free a throwaway model's prepacked weights now, if it has any. The model waits for the garbage collector."""
    if hasattr(type(model), TABLE):
        plans_of(model).drop_weights()


def quietly_installed(model: nn.Module, variants: Sequence[Variant]) -> Any:
    """Return the optimized form of a throwaway copy. Its fallbacks are counted, and never warned about."""
    table = PlanTable(model, in_place=True)
    table.log.warn = False
    table.set_plans([InstalledPlan(tuple(variants))])
    return second_object(table, {"forward", *(variant.program.method for variant in variants)})


def _telling_range(name: str, tensor: torch.Tensor) -> tuple[float, float] | None:
    """Return the range to fill a tensor from if its values would hide an error, and otherwise None."""
    is_weight = isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var"))
    if not (is_weight and tensor.is_floating_point() and tensor.layout == torch.strided):
        return None
    if not tensor.numel() or 0 in tensor.stride():
        return None
    low, high = map(float, tensor.aminmax())
    if low == high == 1 and tensor.dim() == 1:
        return 0.8, 1.2
    if not max(-low, high) < 1e-4:
        return None
    size = 0.2 / tensor[0].numel() ** 0.5 if tensor.dim() > 1 else 0.2
    is_gain = tensor.squeeze().dim() <= 1
    return (size / 4 if is_gain else -size), size


def perturb_weights(model: nn.Module) -> bool:
    """Replace a copy's zero gains and default statistics, which hide a wrong rewrite. Return whether it had any."""
    changed, generator = False, torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if (bounds := _telling_range(name, tensor)) is not None:
                tensor.copy_(torch.empty(tensor.shape, device="cpu").uniform_(*bounds, generator=generator))
                changed = True
    return changed
