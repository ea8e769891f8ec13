"""Check what the caller passed, and say clearly what is wrong with it."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from autolayout import private
from autolayout.errors import InputError
from autolayout.runtime.arguments import is_record
from autolayout.runtime.copying import isolated
from autolayout.sandbox.process import generators_kept

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule", "OptimizedModule")


def tensors_of(value: Any, depth: int = 0) -> list[torch.Tensor]:
    """The tensors in any nest of containers and plain objects."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (tuple, list, Mapping)):
        items = list(value.values() if isinstance(value, Mapping) else value)
    else:
        items = list(vars(value).values()) if is_record(value) else []
    return [tensor for item in items for tensor in tensors_of(item, depth + 1)] if depth < 10 else []


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"the model must be an instance of torch.nn.Module, not {what}")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("the model is TorchScript, which cannot be traced; pass the module that it was made from")
    for path, module in model.named_modules():
        wrappers = [kind.__name__ for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS]
        if wrappers or private.managed_by_fsdp(module):
            wrapper = (wrappers or ["FSDP"])[0].replace("OptimizedModule", "torch.compile")
            raise InputError(
                f"{repr(path) if path else 'the model'} is wrapped by {wrapper}; call autolayout before wrapping"
            )


def split_sample(model: nn.Module, sample: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple, dict[str, Any]]:
    """A tuple is positional arguments, a dict that fits forward's keywords is keywords, the rest is one argument."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not a {type(kwargs).__name__}")
    extra = dict(kwargs or {})
    if isinstance(sample, tuple) and not hasattr(sample, "_fields"):
        return tuple(sample), extra
    if isinstance(sample, Mapping) and all(isinstance(key, str) for key in sample):
        try:
            inspect.signature(model.forward).bind(**sample, **extra)
        except (TypeError, ValueError):
            return (sample,), extra
        return (), {**sample, **extra}
    return (sample,), extra


def device_of(model: nn.Module, sample: Any) -> torch.device:
    own, given = [*model.parameters(), *model.buffers()], tensors_of(sample)
    devices = [tensor.device for tensor in own or given]
    accelerators = sorted({device for device in devices if device.type != "cpu"}, key=str)
    device = accelerators[0] if accelerators else torch.device("cpu")
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"the model is on {device}, but autolayout runs on the CPU and on CUDA or ROCm; move it there")
    if len(accelerators) > 1:
        raise InputError(f"the model is spread over {' and '.join(map(str, accelerators))}; optimize each part apart")
    if any(tensor.is_meta for tensor in given):
        raise InputError(f"the sample is on the meta device but the model is on {device}; pass a sample on {device}")
    return device


def rejection(error: Exception, device: torch.device, sample: Any) -> InputError:
    if isinstance(error, InputError):
        return error
    tensors = tensors_of(sample)
    elsewhere = sorted({str(tensor.device) for tensor in tensors} - {str(device)})
    if elsewhere and ("device" in str(error) or "should be the same" in str(error)):
        return InputError(f"the sample is on {elsewhere[0]} but the model is on {device}; move the sample to {device}")
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors[:4]) or "no tensors"
    return InputError(f"the model rejects the sample ({shapes}): {type(error).__name__}: {error}")


def initialize_lazy(model: nn.Module, args: tuple, kwargs: dict[str, Any], device: torch.device) -> None:
    """Give lazy modules their shapes, by running a copy: the model's own buffers and counters must not advance."""
    modules: list[tuple[str, Any]] = [(path, m) for path, m in model.named_modules() if isinstance(m, LazyModuleMixin)]
    lazy = [(path, module) for path, module in modules if module.has_uninitialized_params()]
    if not lazy:
        return
    twin, calls = copy.deepcopy(model, _lazy_buffers(model)), []

    def note(real: nn.Module, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        calls.append((real, args, kwargs))

    for path, module in lazy:
        twin.get_submodule(path).register_forward_pre_hook(
            functools.partial(note, module), prepend=True, with_kwargs=True
        )
    with torch.no_grad():
        with generators_kept(device):
            args, kwargs = isolated((args, kwargs))
            twin(*args, **kwargs)
        for real, args, kwargs in calls:
            private.initialize_lazy(real, args, kwargs)


def _lazy_buffers(model: nn.Module) -> dict[int, Any]:
    """A memo for deepcopy, which cannot copy an uninitialized buffer (torch 2.14)."""
    lazy: list[Any] = [buffer for buffer in model.buffers() if nn.parameter.is_lazy(buffer)]
    return {id(buffer): type(buffer)(buffer.requires_grad, buffer.device, buffer.dtype) for buffer in lazy}
