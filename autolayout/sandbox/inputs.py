"""Check what the caller passed, and say clearly what is wrong with it."""

from __future__ import annotations

import copy
import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from autolayout import devices, private
from autolayout.copies.isolated import isolated
from autolayout.core.arguments import tensors_in
from autolayout.errors import InputError
from autolayout.sandbox.generators import generators_kept, own_draws
from autolayout.sandbox.process import keep_batch_norm_local

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule", "OptimizedModule")


def wrapper_of(module: nn.Module) -> str | None:
    """Return the name of the tool that has wrapped or sharded a module, if one has."""
    wrappers = [kind.__name__ for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS]
    if wrappers or private.managed_by_fsdp(module):
        return (wrappers or ["FSDP"])[0].replace("OptimizedModule", "torch.compile")
    return None


def check_model(model: object) -> None:
    """Raise TypeError for what is not a module, and InputError for a module that is scripted or wrapped."""
    if not isinstance(model, nn.Module):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"the model must be an instance of torch.nn.Module, not {what}")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("the model is TorchScript, which cannot be traced; pass the module that it was made from")
    for path, module in model.named_modules():
        if (wrapper := wrapper_of(module)) is not None:
            raise InputError(
                f"{repr(path) if path else 'the model'} is wrapped by {wrapper}; call autolayout before wrapping"
            )


def check_method(model: nn.Module, method: str) -> None:
    """Raise InputError unless the model has a method of this name."""
    name = type(model).__name__
    if method in dict(model.named_children()):
        raise InputError(f"method={method!r} is a submodule of {name}, not a method; optimize model.{method} itself")
    if _is_method(model, method):
        return
    own = [other for other in dir(model) if not hasattr(nn.Module, other) and not other.startswith("_")]
    known = ["forward", *(other for other in own if _is_method(model, other))]
    close = difflib.get_close_matches(method, known, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(known[:8])}"
    raise InputError(f"{name} has no method {method!r}; {hint}")


def _is_method(model: nn.Module, name: str) -> bool:
    found = inspect.getattr_static(model, name, None)  # a property would run the user's code
    is_function = callable(found) or isinstance(found, (classmethod, functools.partialmethod))
    return is_function and not isinstance(found, type)


def entry_point(model: nn.Module, method: str) -> Callable[..., Any]:
    """Return what a user calls to run a method: for ``forward`` the module itself, so that its hooks run."""
    return model if method == "forward" else getattr(model, method)


def split_sample(
    model: nn.Module, method: str, sample: Any, kwargs: Mapping[str, Any] | None
) -> tuple[tuple, dict[str, Any]]:
    """Return the positional and keyword arguments that a sample stands for.

    A tuple is positional arguments, a dict that fits the method's keywords is keywords, and the rest is one argument.
    """
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not a {type(kwargs).__name__}")
    extra = dict(kwargs or {})
    if isinstance(sample, tuple) and not hasattr(sample, "_fields"):
        return tuple(sample), extra
    if isinstance(sample, Mapping) and all(isinstance(key, str) for key in sample):
        try:
            inspect.signature(getattr(model, method)).bind(**sample, **extra)
        except (TypeError, ValueError):
            return (sample,), extra
        return (), {**sample, **extra}
    return (sample,), extra


def device_of(model: nn.Module, sample: Any) -> torch.device:
    """Return the device to plan for. Raises InputError for one that is not supported, and for several."""
    own, given = [*model.parameters(), *model.buffers()], tensors_in(sample)
    used = {tensor.device for tensor in own or given}
    accelerators = sorted((device for device in used if not devices.of(device).is_host), key=str)
    device = accelerators[0] if accelerators else devices.HOST.device
    if not devices.of(device).supported:
        raise InputError(f"the model is on {device}, but autolayout runs on the CPU and on CUDA or ROCm; move it there")
    if len(accelerators) > 1:
        raise InputError(f"the model is spread over {' and '.join(map(str, accelerators))}; optimize each part apart")
    if any(tensor.is_meta for tensor in given):
        raise InputError(f"the sample is on the meta device but the model is on {device}; pass a sample on {device}")
    return device


def rejection(error: Exception, device: torch.device, sample: Any) -> InputError:
    """Return the error to show the user when the model raised ``error`` on the sample."""
    if isinstance(error, InputError):
        return error
    tensors = tensors_in(sample)
    elsewhere = sorted({str(tensor.device) for tensor in tensors} - {str(device)})
    if elsewhere and ("device" in str(error) or "should be the same" in str(error)):
        return InputError(f"the sample is on {elsewhere[0]} but the model is on {device}; move the sample to {device}")
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors[:4]) or "no tensors"
    return InputError(f"the model rejects the sample ({shapes}): {type(error).__name__}: {error}")


def initialize_lazy(model: nn.Module, method: str, sample: tuple[tuple, dict[str, Any]], device: torch.device) -> None:
    """Give lazy modules their shapes. A copy is run, because the model's own buffers and counters must not advance."""
    modules: list[tuple[str, Any]] = [(path, m) for path, m in model.named_modules() if isinstance(m, LazyModuleMixin)]
    lazy = [(path, module) for path, module in modules if module.has_uninitialized_params()]
    if not lazy:
        return
    twin, calls = copy.deepcopy(model, _lazy_buffers(model)), []
    keep_batch_norm_local(twin)

    def note(real: nn.Module, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        calls.append((real, args, kwargs))

    for path, module in lazy:
        twin.get_submodule(path).register_forward_pre_hook(
            functools.partial(note, module), prepend=True, with_kwargs=True
        )
    with torch.no_grad():
        with generators_kept(device), own_draws(is_first_run=True):
            args, kwargs = isolated(sample)
            entry_point(twin, method)(*args, **kwargs)
        for real, args, kwargs in calls:
            private.initialize_lazy(real, args, kwargs)


def _lazy_buffers(model: nn.Module) -> dict[int, Any]:
    """Return a memo for deepcopy, which cannot copy an uninitialized buffer (torch 2.14)."""
    lazy: list[Any] = [buffer for buffer in model.buffers() if nn.parameter.is_lazy(buffer)]
    return {id(buffer): type(buffer)(buffer.requires_grad, buffer.device, buffer.dtype) for buffer in lazy}
