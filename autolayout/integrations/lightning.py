"""A Lightning callback that optimizes a LightningModule's children."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from autolayout.api import report_of
from autolayout.errors import InputError
from autolayout.integrations._shared import check_options, optimize_in_place
from autolayout.report import Report
from autolayout.rewrite.plan_table import table_of
from autolayout.sandbox.inputs import wrapper_of

__all__ = ["AutoLayout"]

logger = logging.getLogger(__name__)
_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


def _children_with_convolutions(module: nn.Module) -> list[str]:
    """Return the names of the children that have convolutions. A ModuleList or a ModuleDict stands for its items."""
    names = []
    for name, child in module.named_children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            names += [f"{name}.{inner}" for inner in _children_with_convolutions(child)]
        elif any(nn.parameter.is_lazy(weight) or weight.dim() > 2 for weight in child.parameters()):
            names.append(name)
    return names


def _path_for(path: Any, child: str) -> Path:
    path = Path(path)
    stem, suffix = (path.stem, path.suffix) if path.suffix in (".html", ".json", ".md") else (path.name, ".json")
    return path.with_name(f"{stem}-{child}{suffix}")


class AutoLayout(Callback):
    """Optimizes children of the LightningModule in place, so checkpoint keys stay as they are.

    Args:
        sample_input: A dict from the names of children to their sample inputs; or just the sample, where only one child
            has convolutions. Without one, each child that has convolutions is planned as its calls come.
        options: Keyword arguments for ``autolayout.optimize``. ``autocast`` follows the trainer's precision. With
            several children, the paths in ``report`` and ``plan`` get ``-CHILD`` before their suffix.
    """

    def __init__(self, sample_input: Any = None, **options: Any) -> None:
        check_options(options)
        self.sample_input, self.options = sample_input, options
        self._children: dict[str, nn.Module] = {}

    @property
    def reports(self) -> dict[str, Report]:
        """The report of each child's plans so far."""
        return {name: report_of(child) for name, child in self._children.items()}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimize(trainer, pl_module, again=True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimize(trainer, pl_module, again=False)

    on_test_start = on_predict_start = on_validation_start

    def _samples(self, pl_module: LightningModule) -> Mapping[str, Any]:
        sample, modules = self.sample_input, dict(pl_module.named_modules())
        names = _children_with_convolutions(pl_module)
        if sample is None:
            return dict.fromkeys(name for name in names if not any(map(wrapper_of, modules[name].modules())))
        if isinstance(sample, Mapping) and any(name in modules for name in sample):
            for name in sample.keys() - (modules.keys() - {""}):
                raise InputError(f"the LightningModule has no child named {name!r}")
            return sample
        if len(names) != 1:
            raise InputError(
                f"the children with convolutions are {names}; pass a dict from each child's name to its sample input"
            )
        return {names[0]: sample}

    def _optimize(self, trainer: Trainer, pl_module: LightningModule, again: bool) -> None:
        """Optimize the children, which by now are on their device and have their final layers."""
        samples = self._samples(pl_module)
        for name, sample in samples.items():
            child = pl_module.get_submodule(name)
            if not again and table_of(child) is not None:
                continue
            options = {"autocast": _AUTOCAST.get(str(trainer.precision)), **self.options}
            for key in ("report", "plan"):
                if len(samples) > 1 and options.get(key) is not None:
                    options[key] = _path_for(options[key], name)
            if sample is not None:
                sample = trainer.precision_plugin.convert_input(trainer.strategy.batch_to_device(sample))
            optimize_in_place(child, sample, options, trainer.is_global_zero)
            self._children[name] = child
            logger.info("%s: %s", name, report_of(child))
