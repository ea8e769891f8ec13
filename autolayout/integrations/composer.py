"""A Composer algorithm that can stand in for its ``ChannelsLast``."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import torch
from composer.core import Algorithm, Event, State
from composer.loggers import Logger
from composer.utils import dist
from torch import nn

from autolayout import devices
from autolayout.api import report_of
from autolayout.integrations._shared import check_options, optimize_in_place
from autolayout.report import Report

__all__ = ["AutoLayout"]

log = logging.getLogger(__name__)  # "logger" is Composer's
_AUTOCAST = {"amp_fp16": torch.float16, "amp_bf16": torch.bfloat16}


class AutoLayout(Algorithm):
    """Optimizes the model in place on ``Event.INIT``. List it after any algorithm that replaces layers.

    Args:
        sample_input: One microbatch, as the dataloader yields it. Without one, each kind of call is planned as it
            comes.
        options: Keyword arguments for ``autolayout.optimize``. ``autocast`` follows the trainer's precision.
    """

    def __init__(self, sample_input: Any = None, **options: Any) -> None:
        super().__init__()
        check_options(options)
        self.sample_input, self.options = sample_input, options
        self._model: nn.Module | None = None

    @property
    def report(self) -> Report | None:
        """The report of the plans so far, or None before the trainer has started."""
        return None if self._model is None else report_of(self._model)

    def __repr__(self) -> str:
        return "AutoLayout()"  # Composer stores it in checkpoints

    def match(self, event: Event, state: State) -> bool:
        return event == Event.INIT

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        model = state.model
        is_first_rank = dist.get_global_rank() == 0
        if self.sample_input is None:
            optimize_in_place(model, None, self.options, is_first_rank)
            self._model = model
            logger.log_hyperparameters({"autolayout/strategy": self.options.get("strategy", "measured")})
            return
        options = {"autocast": _AUTOCAST.get(state.precision.value), **self.options}
        # With a parallelism_config, Composer moves the model only after this event.
        if all(devices.of(weight.device).is_host for weight in model.parameters()):
            state.device.module_to_device(model)
        batch = state.device.batch_to_device(self.sample_input)
        # Composer cuts every batch into microbatches, which come out as tuples or plain dicts.
        batch = tuple(batch) if isinstance(batch, list) else dict(batch) if isinstance(batch, Mapping) else batch
        modes = {module: module.training for module in model.modules()}
        model.train()  # as Composer will before the first batch
        try:
            optimize_in_place(model, (batch,), options, is_first_rank)
        finally:
            for module, training in modes.items():
                module.training = training
        self._model, report = model, report_of(model)
        log.info("%s", report)
        plan, speedup = report.data["plan"], report.data["speedup"]
        logger.log_hyperparameters({
            "autolayout/strategy": plan["strategy"],
            "autolayout/applied": plan["applied"],
            "autolayout/speedup": speedup and speedup["vs_original"]["median"],
        })  # fmt: skip
