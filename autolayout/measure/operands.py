"""Made-up inputs and output gradients for trying one layer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autolayout.capture.operands import random_tensor, restrided
from autolayout.capture.program import TensorMeta, info, map_values, values_in
from autolayout.plan.records import ORIGINAL

_LARGEST = 8.0
Range = Callable[[torch.Tensor, TensorMeta], object]  # moves a tensor's standard normal values into a range, in place


def _signed(tensor: torch.Tensor, tensor_meta: TensorMeta) -> None:
    """Make an image loud at its left and quiet at its right.

    The loud part passes the bends of ReLU6 and Hardswish, and in the quiet part a wrong bias shows.
    """
    if tensor.dim() > 3 and tensor_meta.whole and 0 not in tensor_meta.strides:
        gains = torch.logspace(2, -2, tensor.shape[-1], base=2, device="cpu") / _LARGEST
        tensor.mul_(gains.to(tensor.device, tensor.dtype)).tanh_().mul_(_LARGEST)


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _unit_interval(tensor: torch.Tensor, _: TensorMeta) -> None:
    """Give values between 0 and 1, for roots, logarithms and the like."""
    _memory_of(tensor).sigmoid_()


def _small(tensor: torch.Tensor, _: TensorMeta) -> None:
    """Give values that a layer with a large gain does not take past the end of float16."""
    _memory_of(tensor).mul_(2.0**-8)


# A layer is tried on the first of these for which the original's result is finite: NaN would equal any wrong NaN.
RANGES: tuple[Range, ...] = (_signed, _unit_interval, _small)


class Operands:
    """The same values in each layout, made when they are first asked for.

    Args:
        inputs: The layer's input nodes, which know the shapes and strides of the original run.
        converted: Each input as it would arrive inside a region.
        training: Whether those that required a gradient in the original run do so here.
        value_range: One of ``RANGES``.
    """

    def __init__(self, inputs: Sequence[fx.Node], converted: list[Any], training: bool, value_range: Range) -> None:
        self._original, self._converted = [info(node).value for node in inputs], converted
        self._training, self._range = training, value_range
        self._by_layout: dict[str, list[Any]] = {}
        self._gradients: dict[tuple, torch.Tensor] = {}

    def inputs(self, layout: str) -> list[Any]:
        """Return the layer's arguments in a layout."""
        if layout not in self._by_layout:
            wanted = iter(values_in(self._original if layout == ORIGINAL else self._converted))

            def laid_out(value: Any) -> Any:
                tensor_meta = next(wanted)
                if not isinstance(tensor_meta, TensorMeta):
                    return value
                tensor = restrided(value.detach(), tensor_meta.strides)
                return tensor.requires_grad_(self._training and tensor_meta.requires_grad)

            self._by_layout[layout] = map_values(self._by_layout.get(ORIGINAL) or self._fresh(), laid_out)
        return self._by_layout[layout]

    def _fresh(self) -> list[Any]:
        seeds = itertools.count(1)

        def make(value: Any) -> Any:
            if not isinstance(value, TensorMeta):
                return value
            tensor = random_tensor(value, next(seeds))
            if tensor.is_floating_point() and tensor.numel() and tensor.element_size() > 1:
                self._range(tensor, value)
            return tensor

        return map_values(self._original, make)

    def gradient(self, index: int, output: torch.Tensor) -> torch.Tensor:
        """Return the gradient to send back through one of the layer's outputs, in that output's layout."""
        strides = torch.empty_like(output, device="meta").stride()
        if (index, strides) not in self._gradients:
            plain = torch.empty(output.shape, device="meta").stride()
            tensor_meta = TensorMeta(tuple(output.shape), plain, output.dtype, str(output.device), False, True)
            self._gradients[index, strides] = restrided(random_tensor(tensor_meta, -index), strides)
        return self._gradients[index, strides]

    def nbytes(self) -> int:
        """Return about how much memory is held."""
        held = values_in([*self._by_layout.values(), *self._gradients.values()])
        return sum(item.numel() * item.element_size() for item in held if isinstance(item, torch.Tensor))

    def clear(self) -> None:
        """Drop the tensors. The same values are made again when they are next asked for."""
        self._by_layout.clear()
        self._gradients.clear()
