"""One call of a model, with everything that is needed to run it on a throwaway copy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autolayout.copies.isolated import isolated
from autolayout.core.arguments import tensors_in
from autolayout.plan.records import TRAINING
from autolayout.rewrite.dispatch import FallbackLog
from autolayout.rewrite.module import attachment_of, install, runners
from autolayout.rewrite.variant import Variant
from autolayout.sandbox.inputs import entry_point, rejection
from autolayout.sandbox.process import keep_batch_norm_local, no_collectives, release_memory, run_noting_draws

_LARGE_MODEL = 1_000_000  # parameters
Sample = tuple[tuple, dict[str, Any]]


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
    """

    model: nn.Module
    arguments: Sample
    device: torch.device
    autocast: torch.dtype | None
    mode: str
    method: str = "forward"
    module_training: bool | None = None

    @property
    def training(self) -> bool:
        """Whether a step includes the backward pass."""
        return self.mode == TRAINING

    def copy(self) -> nn.Module:
        """Return a copy of the model that may be run and written to."""
        twin = isolated(self.model)
        wanted = self.training if self.module_training is None else self.module_training
        if twin.training != wanted:
            twin.train(wanted)
        keep_batch_norm_local(twin)
        return twin

    def release(self) -> None:
        """Free the copies that a stage has dropped. They are reference cycles, and collecting those is slow."""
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
        with self.ambient():
            output = entry_point(model, self.method)(*sample[0], **sample[1])
        if self.training:
            _backward(output, [*model.parameters(), *tensors_in(sample)], gradient or _plain_gradient)
        return output

    def try_once(self) -> None:
        """Run one step on a copy.

        Raises:
            InputError: The model rejects the sample, or communicates with other ranks. ``__cause__`` is what it raised.
        """
        try:
            with no_collectives():
                run_noting_draws(lambda: self.step(self.copy(), self.sample()))
        except Exception as error:
            raise rejection(error, self.device, self.arguments) from error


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


def fallback_log(fast: nn.Module) -> FallbackLog:
    """Return the log in which an optimized model counts its fallbacks."""
    attachment = attachment_of(fast)
    assert attachment is not None
    return attachment.log


def drop_weights(fast: nn.Module) -> None:
    """Free a throwaway stand-in's derived weights now. The stand-in itself waits for the garbage collector."""
    for runner in runners(fast):
        runner.drop_weights()


def quietly_installed(model: nn.Module, variants: Sequence[Variant]) -> Any:
    """Return an optimized stand-in for a throwaway copy. Its fallbacks are counted, and never warned about."""
    fast = install(model, variants)
    keep_batch_norm_local(fast)
    fallback_log(fast).warn = False
    return fast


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


def expose_errors(model: nn.Module) -> bool:
    """Replace a copy's zero gains and default statistics, which hide a wrong rewrite. Return whether it had any."""
    changed, generator = False, torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if (bounds := _telling_range(name, tensor)) is not None:
                tensor.copy_(torch.empty(tensor.shape, device="cpu").uniform_(*bounds, generator=generator))
                changed = True
    return changed
