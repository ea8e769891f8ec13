"""Builds the sample input: from --input-shape, from the factory, or from a guess."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autolayout.cli.models import Loaded, blame
from autolayout.cli.shapes import InputSpec
from autolayout.errors import InputError

# Large enough that kernels, not dispatch, take the time; small enough to measure in a minute.
_BATCH = {"cpu": 4, "cuda": 32}
_SPATIAL = {nn.Conv1d: (1024,), nn.Conv2d: (224, 224), nn.Conv3d: (16, 112, 112)}


def choose(loaded: Loaded, specs: Sequence[InputSpec] | None, device: torch.device) -> tuple[Any, str]:
    """The sample on `device`, and its shapes if they were guessed."""
    if specs:
        return _build(loaded.model, specs, device), ""
    if loaded.sample is not None:
        return _moved(loaded.sample, device), ""
    specs = [_batched(spec, device) for spec in loaded.inputs or [_from_first_layer(loaded)]]
    return _build(loaded.model, specs, device), " and ".join(",".join(map(str, spec.shape)) for spec in specs)


def _from_first_layer(loaded: Loaded) -> InputSpec:
    for module in loaded.model.modules():
        for kind, spatial in _SPATIAL.items():
            if isinstance(module, kind):
                return InputSpec((module.in_channels or 3, *spatial))  # a lazy layer has 0
        if isinstance(module, nn.Linear) and module.in_features:
            return InputSpec((module.in_features,))
    raise InputError(
        f"cannot guess the input of {loaded.name}; give --input-shape, or a function that returns (model, sample_input)"
    )


def _batched(spec: InputSpec, device: torch.device) -> InputSpec:
    batch = _BATCH[device.type] // (4 if len(spec.shape) > 3 else 1)
    return dataclasses.replace(spec, shape=(batch, *spec.shape))


def _build(model: nn.Module, specs: Sequence[InputSpec], device: torch.device) -> Any:
    floating = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    positional = [_tensor(spec, floating, device) for spec in specs if not spec.name]
    named = {spec.name: _tensor(spec, floating, device) for spec in specs if spec.name}
    if not named:
        return positional[0] if len(positional) == 1 else tuple(positional)
    signature = inspect.signature(model.forward)
    try:
        bound = signature.bind(*positional, **named)
    except TypeError as error:
        if not positional and len(signature.parameters) == 1 and len(named) > 1:
            return (named,)  # forward takes one dict, such as a data loader's batch
        names = ", ".join(signature.parameters)
        raise InputError(f"the inputs {', '.join(named)} do not fit forward({names}): {error}") from None
    # A sample is all positional or all keywords.
    if not bound.kwargs:
        return bound.args
    return {**dict(zip(signature.parameters, positional, strict=False)), **named}


def _tensor(spec: InputSpec, floating: torch.dtype, device: torch.device) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype) if spec.dtype else floating
    with blame(f"cannot make an input of shape {list(spec.shape)}"):
        # One is a valid token, label or time step, and an all-true mask.
        return (torch.randn if dtype.is_floating_point else torch.ones)(spec.shape, dtype=dtype, device=device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_moved(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
