"""A model, its sample and one mode: everything that is needed to run a step on a copy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autolayout.plan.records import TRAINING
from autolayout.rewrite.module import install
from autolayout.rewrite.variant import Variant
from autolayout.runtime.copying import isolated
from autolayout.sandbox.inputs import rejection, tensors_of
from autolayout.sandbox.process import no_collectives, release_memory, seed

_LARGE_MODEL = 1_000_000  # parameters
Sample = tuple[tuple, dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Subject:
    model: nn.Module  # the user's own, which is never run
    arguments: Sample
    device: torch.device
    autocast: torch.dtype | None
    mode: str

    @property
    def training(self) -> bool:
        return self.mode == TRAINING

    def copy(self) -> nn.Module:
        twin = isolated(self.model)
        if self.model.training and not self.training:
            twin.eval()
        return twin

    def release(self) -> None:
        """Between stages. Optimized copies are reference cycles, but collecting them is slow."""
        release_memory(sum(weight.numel() for weight in self.model.parameters()) > _LARGE_MODEL)

    def sample(self) -> Sample:
        """A fresh one each time, because a model may write to its input."""
        args, kwargs = isolated(self.arguments)
        return args, kwargs

    @contextlib.contextmanager
    def ambient(self) -> Iterator[None]:
        autocast = torch.autocast(self.device.type, self.autocast, self.autocast is not None, cache_enabled=False)
        with torch.set_grad_enabled(self.training), autocast:
            yield

    def step(
        self, model: nn.Module, sample: Sample, gradient: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> Any:
        """Forward, and in training backward, leaving the gradients on the copy's parameters and on the sample."""
        with self.ambient():
            output = model(*sample[0], **sample[1])
        outputs = [tensor for tensor in tensors_of(output) if tensor.requires_grad] if self.training else []
        leaves = (
            [t for t in (*model.parameters(), *tensors_of(sample)) if t.requires_grad and t.is_leaf] if outputs else []
        )
        if leaves:
            for leaf in leaves:
                leaf.grad = None
            gradients = [(gradient or _plain_gradient)(tensor) for tensor in outputs]
            # Naming the inputs keeps gradients off tensors outside the copy. Reentrant checkpoints forbid it.
            torch.autograd.backward(outputs, gradients, inputs=None if _is_reentrant(outputs) else leaves)
        return output

    def try_once(self) -> None:
        """Raises InputError unless the model takes the sample, without talking to other ranks."""
        try:
            with no_collectives():
                seed(self.device)
                self.step(self.copy(), self.sample())
        except Exception as error:
            raise rejection(error, self.device, self.arguments) from error


def _plain_gradient(output: torch.Tensor) -> torch.Tensor:
    return output.detach() / max(output.numel(), 1)


def _is_reentrant(outputs: Sequence[torch.Tensor]) -> bool:
    seen, stack = set(), [tensor.grad_fn for tensor in outputs]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return False


def quietly_installed(model: nn.Module, variants: Sequence[Variant]) -> Any:
    """An optimized stand-in for a throwaway copy. Its fallbacks are counted, but are not the user's concern."""
    fast = install(model, variants)
    vars(fast)["_autolayout"].log.warn = False
    return fast


def expose_errors(model: nn.Module) -> bool:
    """Replace a copy's zero gains and default statistics, which hide a wrong rewrite. True if there were any."""
    changed, generator = False, torch.Generator().manual_seed(0)

    def fill(tensor: torch.Tensor, low: float, high: float) -> None:
        tensor.copy_(torch.empty(tensor.shape, device="cpu").uniform_(low, high, generator=generator))

    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if (
                not tensor.is_floating_point()
                or not tensor.numel()
                or tensor.layout != torch.strided
                or 0 in tensor.stride()
            ):
                continue
            statistic = name.endswith(("running_mean", "running_var"))
            if not (statistic or isinstance(tensor, nn.Parameter)):
                continue
            low, high = map(float, tensor.aminmax())
            if max(-low, high) < 1e-4:
                size = 0.2 / tensor[0].numel() ** 0.5 if tensor.dim() > 1 else 0.2
                fill(tensor, -size if tensor.squeeze().dim() > 1 else size / 4, size)
            elif low == high == 1 and tensor.dim() == 1:
                fill(tensor, 0.8, 1.2)
            else:
                continue
            changed = True
    return changed
