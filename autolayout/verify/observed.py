"""Run one step, and note everything that a caller could see of it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autolayout.capture.operands import random_tensor
from autolayout.capture.program import TensorMeta
from autolayout.core.arguments import tensors_in
from autolayout.sandbox.compare import condensed, distance, errors_by_tensor
from autolayout.sandbox.generators import random_state, seed
from autolayout.sandbox.subject import Workload

OUTPUTS, GRADIENTS = "outputs", "gradients"
Errors = dict[str, list[float]]  # relative errors, by what was compared


@dataclass(frozen=True)
class Observed:
    """What one step showed. The lists hold ``condensed`` tensors.

    Attributes:
        output: What the call returned.
        sample: The arguments afterwards.
        buffers: The model's buffers afterwards.
        draws: The state of the random generators afterwards.
        gradients: Those of the parameters, then those of the arguments.
    """

    output: Any
    sample: Any
    buffers: list[torch.Tensor | None]
    draws: list[bytes]
    gradients: list[torch.Tensor | None]


def noise_like(tensor: torch.Tensor, number: int = 0) -> torch.Tensor:
    """Return normally distributed values in a tensor's shape. They depend on ``number`` and on no global generator."""
    strides = torch.empty(tensor.shape, device="meta").stride()
    return random_tensor(
        TensorMeta(tuple(tensor.shape), strides, tensor.dtype, str(tensor.device), False, True), number
    )


def _unit_gradient(output: torch.Tensor) -> torch.Tensor:
    """Return a random gradient whose norm is about 1. A larger one would overflow float16 on its way back."""
    return noise_like(output) / math.sqrt(max(output.numel(), 1))


def observe_step(workload: Workload, model: nn.Module) -> Observed:
    """Run a seeded step of a throwaway model, and return what it showed.

    Args:
        workload: The call.
        model: A copy of the workload's model, optimized or not.
    """
    sample = workload.sample()
    seed(workload.device)
    output = workload.step(model, sample, _unit_gradient)
    draws = random_state(workload.device)
    gradients = []
    for tensor in dict.fromkeys((*model.parameters(), *tensors_in(sample))):
        if tensor.is_leaf:
            gradients.append(condensed(tensor.grad))
            tensor.grad = None
    return Observed(output, sample, [condensed(buffer) for buffer in model.buffers()], draws, gradients)


def errors_of(got: Observed, want: Observed, tolerance: float) -> Errors:
    """Return how far one step is from another. A gradient below ``tolerance`` of the largest is negligible."""
    return {
        OUTPUTS: [distance(got.output, want.output, strides=True)],
        "writes to its inputs": [distance(got.sample, want.sample)],
        "buffers": errors_by_tensor(got.buffers, want.buffers),
        "random draws": [0.0 if got.draws == want.draws else math.inf],
        GRADIENTS: errors_by_tensor(got.gradients, want.gradients, negligible=tolerance),
    }
