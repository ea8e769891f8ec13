"""A Lightning callback that optimizes a LightningModule's children."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from autolayout.core.layout import apply_channels_last
from autolayout.errors import InputError
from autolayout.integrations._shared import check_options, optimize_in_place
from autolayout.report import Report
from autolayout.rewrite.plan_table import table_of

__all__ = ["AutoLayout"]

logger = logging.getLogger(__name__)
_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


def _has_convolutions(module: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(weight) or weight.dim() > 2 for weight in module.parameters())


def _path_for(path: Any, child: str) -> Path:
    path = Path(path)
    stem, suffix = (path.stem, path.suffix) if path.suffix in (".html", ".json", ".md") else (path.name, ".json")
    return path.with_name(f"{stem}-{child}{suffix}")


class AutoLayout(Callback):
    """Optimizes children of the LightningModule in place, so checkpoint keys stay as they are.

    Args:
        sample_input: A dict from the names of children to their sample inputs; or just the sample, where only one child
            has convolutions. Without one, the children's weights are put in channels_last and nothing is measured.
        options: Keyword arguments for ``autolayout.optimize``. ``autocast`` follows the trainer's precision. With
            several children, the paths in ``report`` and ``plan`` get ``-CHILD`` before their suffix.
    """

    def __init__(self, sample_input: Any = None, **options: Any) -> None:
        check_options(sample_input, options)
        self.sample_input, self.options = sample_input, options
        self.reports: dict[str, Report] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.sample_input is None:  # now, because DDP and optimizers record the weights' strides
            for name, child in pl_module.named_children():
                apply_channels_last(child)
                logger.info("%s changed to the channels_last memory format", name)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimize(trainer, pl_module, again=True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimize(trainer, pl_module, again=False)

    on_test_start = on_predict_start = on_validation_start

    def _samples(self, pl_module: LightningModule) -> Mapping[str, Any]:
        sample, modules = self.sample_input, dict(pl_module.named_modules())
        if isinstance(sample, Mapping) and any(name in modules for name in sample):
            for name in sample.keys() - (modules.keys() - {""}):
                raise InputError(f"the LightningModule has no child named {name!r}")
            return sample
        names = [name for name, child in pl_module.named_children() if _has_convolutions(child)]
        if len(names) != 1:
            raise InputError(
                f"the children with convolutions are {names}; pass a dict from each child's name to its sample input"
            )
        return {names[0]: sample}

    def _optimize(self, trainer: Trainer, pl_module: LightningModule, again: bool) -> None:
        """Optimize the children, which by now are on their device and have their final layers."""
        samples = {} if self.sample_input is None else self._samples(pl_module)
        for name, sample in samples.items():
            child = pl_module.get_submodule(name)
            if not again and table_of(child) is not None:
                continue
            options = {"autocast": _AUTOCAST.get(str(trainer.precision)), **self.options}
            for key in ("report", "plan"):
                if len(samples) > 1 and options.get(key) is not None:
                    options[key] = _path_for(options[key], name)
            sample = trainer.precision_plugin.convert_input(trainer.strategy.batch_to_device(sample))
            broadcast = functools.partial(trainer.strategy.broadcast, src=0)
            self.reports[name] = optimize_in_place(child, sample, options, trainer.is_global_zero, broadcast)
            logger.info("%s: %s", name, self.reports[name])
