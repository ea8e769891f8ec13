"""What it costs to take a tensor into a region and out of it."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable

import torch

from autolayout import devices
from autolayout.capture.operands import random_tensor
from autolayout.capture.program import TensorMeta
from autolayout.core.layout import Order, to_layout
from autolayout.errors import swallowed
from autolayout.profiling import clock

logger = logging.getLogger(__name__)
DISPATCH_US = 2.0  # even a conversion that finds nothing to move
_SMALL = 1 << 16  # bytes: not worth timing
Conversion = tuple[TensorMeta, Order]


def moves_data(meta: TensorMeta, order: Order) -> bool:
    """Return whether giving a tensor's axes this order changes its memory."""
    long_axes = {axis for axis, size in enumerate(meta.shape) if size > 1}
    return [axis for axis in meta.order if axis in long_axes] != [axis for axis in order if axis in long_axes]


class ConversionCosts:
    """Prices conversions by their size, and after ``measure`` by their time."""

    def __init__(self, device: torch.device, training: bool) -> None:
        self._device, self._training = devices.of(device), training
        self._copy_us: dict[Conversion, float] = {}

    def __call__(self, meta: TensorMeta, order: Order) -> float:
        """Return the microseconds that giving a tensor's axes this order adds to a step."""
        if not moves_data(meta, order):
            return DISPATCH_US
        conversion = dataclasses.replace(meta, requires_grad=False, whole=True), order
        estimate_us = self._device.copy_us + meta.nbytes / self._device.bytes_per_us
        copy_us = self._copy_us.setdefault(conversion, estimate_us)
        if self._training and meta.requires_grad:  # the gradient is converted back
            return 2 * copy_us + self._device.function_us
        return copy_us

    def measure(self, has_time: Callable[[], bool]) -> None:
        """Time the conversions that have been priced so far, the largest first, while ``has_time()`` is true."""
        waiting = sorted((c for c in self._copy_us if c[0].nbytes >= _SMALL), key=lambda c: c[0].nbytes)
        while waiting and has_time():
            batch = [waiting.pop()]
            while waiting and sum(c[0].nbytes for c in (*batch, waiting[-1])) <= self._device.batch_bytes:
                batch.append(waiting.pop())
            try:
                self._time(batch)
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise
                swallowed(logger, error, "timing conversions")

    def _time(self, batch: list[Conversion]) -> None:
        tasks = [clock.Task(functools.partial(to_layout, random_tensor(meta), order)) for meta, order in batch]
        for task in tasks:
            task()
        timings = clock.compare_all([clock.Comparison([task]) for task in tasks], self._device.device)
        self._copy_us.update({conversion: t.time_us for conversion, (t,) in zip(batch, timings, strict=True)})
