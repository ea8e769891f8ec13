"""Turn calls of aten operators, which ``torch.export`` modules make, into the calls that ordinary models make.

Rules and kernels know ``conv2d`` and ``batch_norm``. An operator that has no such form is recorded as it is.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from autolayout import devices, private
from autolayout.capture.operators import names


def aten_name(function: object) -> str | None:
    """Return the name of an aten operator without its overload, and None for any other function."""
    if not private.is_custom_operator(function):
        return None
    namespace, name, *_ = str(function).split(".")
    return name if namespace == "aten" else None


def _convolution(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *backend_flags: bool,
    **named_backend_flags: bool,
) -> torch.Tensor:
    rank = weight.dim() - 2
    if transposed:
        return getattr(F, f"conv_transpose{rank}d")(
            input, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return getattr(F, f"conv{rank}d")(input, weight, bias, stride, padding, dilation, groups)


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> torch.Tensor:
    training, momentum, eps = settings[:3]
    return F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)


def _frozen_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> tuple:
    result = F.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    return result, mean.new_empty(0), mean.new_empty(0)


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*args, inplace=True)


_REWRITTEN: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "_convolution": _convolution,
    "batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _frozen_batch_norm,
    "group_norm": lambda x, groups, weight=None, bias=None, eps=1e-5, _=True: F.group_norm(
        x, groups, weight, bias, eps
    ),
    "sym_size": lambda x, dim: x.size(dim),
    **{name: getattr(F, name) for name in ("silu", "mish", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu")},
    **{
        f"{name}_": _in_place(getattr(F, name))
        for name in ("silu", "mish", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "relu6")
    },
    "relu6": F.relu6,
    "adaptive_avg_pool2d": F.adaptive_avg_pool2d,
}
# torch's Python bindings of these are generated from the operators' own schemas, so they take the same arguments.
_SAME_ARGUMENTS = names(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d relu relu_ sigmoid tanh gelu add add_ "
    "sub mul mul_ div cat mean flatten reshape permute transpose max_pool2d max_pool3d avg_pool2d avg_pool3d linear "
    "pixel_shuffle dropout dropout_ clamp"
)


def _binding(name: str) -> Callable[..., Any]:
    candidates = [getattr(home, name, None) for home in (torch, F, torch.Tensor)]
    compiled = (types.BuiltinFunctionType, types.MethodDescriptorType)
    return next(function for function in candidates if isinstance(function, compiled))


_BINDINGS = {name: _binding(name) for name in _SAME_ARGUMENTS}


def _project(query: Any, key: Any, value: Any, weight: Any, bias: Any = None) -> list[torch.Tensor]:
    """Do the work of torch's ``_in_projection_packed``, whose parts of the weight depend on the input's size."""
    if query is key is value:
        return [part.contiguous() for part in F.linear(query, weight, bias).chunk(3, -1)]
    return list(map(F.linear, (query, key, value), weight.chunk(3), [None] * 3 if bias is None else bias.chunk(3)))


@functools.cache
def _attention_by_parts(function: Any) -> Callable[..., Any]:
    """Return ``multi_head_attention_forward`` in a form that shows its operations to a torch function mode."""
    namespace = {**function.__globals__, "has_torch_function": lambda tensors: False, "_in_projection_packed": _project}
    return types.FunctionType(function.__code__, namespace, function.__name__, function.__defaults__)


def ordinary_form(function: object, args: tuple, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """Return a function that does what this call does through torch's usual functions, or None to record the call."""
    if (
        function is F.multi_head_attention_forward
        and not torch.is_grad_enabled()
        and devices.of(args[0].device).is_host
    ):
        return _attention_by_parts(function)
    if function is torch.convolution or function is private.convolution_with_flags:
        return _convolution
    name = aten_name(function)
    if name is None or not args or not isinstance(args[0], (torch.Tensor, list, tuple)):
        return None
    if name in _REWRITTEN and not kwargs:
        return _REWRITTEN[name]
    # The bindings call the first argument ``input``, and have no name for the overloads that write to ``out``.
    return _BINDINGS.get(name) if kwargs.keys() <= {"alpha", "approximate", "dtype", "rounding_mode"} else None
