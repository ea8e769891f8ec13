"""A convolution and what follows it, in inference: as one cuDNN call, or as cuDNN's convolution and one Triton pass.

torch adds a cuDNN convolution's bias in a pass of its own, so folding a norm into the weights saves nothing by itself.
"""

from __future__ import annotations

import dataclasses
import logging
import math
import threading
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import fx

from autolayout import devices
from autolayout.capture.program import tensor_meta
from autolayout.core.layout import channels_last, dense_strides, to_channels_last
from autolayout.errors import brief, swallowed
from autolayout.implementations.cuda import toolkit
from autolayout.implementations.patterns import conv as conv_patterns
from autolayout.implementations.patterns import fused
from autolayout.implementations.patterns.epilogue import NO_EPILOGUE, Epilogue, activation_at
from autolayout.implementations.patterns.geometry import Geometry, conv_operands
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import kind
from autolayout.layers.site import Site
from autolayout.plan.records import INFERENCE

logger = logging.getLogger(__name__)
_ALIGNMENT = 32  # bytes: torch picks another cuDNN engine for a tensor that is less well aligned
_cudnn: Any = torch.backends.cudnn  # its flags are set up at import, unseen by type checkers


@dataclasses.dataclass(frozen=True)
class _ExtendedConv(conv_patterns.FusedConv):
    """A FusedConv and one more operation: an activation that it cannot hold, or a factor after the residual."""

    factor: float = 1.0


def _factor_at(node: fx.Node, value: fx.Node) -> float | None:
    """Return the number by which a node multiplies ``value``, or None if it does something else."""
    if kind(node) not in ("mul", "div") or len(node.args) != 2 or node.kwargs or node.args[0] is not value:
        return None
    number = node.args[1]
    if not isinstance(number, (int, float)) or number == 0:
        return None
    return float(number) if kind(node) == "mul" else 1 / number


def _find_extended(graph: GraphView, node: fx.Node) -> Match | None:
    match = conv_patterns.CONVOLUTION.find(graph, node)
    if match is None:
        return None
    nodes, epilogue, factor = list(match.nodes), match.detail.epilogue, 1.0
    user = graph.follow(nodes) if epilogue.activation == "none" else None
    if user is not None and user not in graph.barriers and _has_type_of(user, match.output):
        later = activation_at(graph, user, match.output)
        if later is not None and later.activation in toolkit.ACTIVATIONS:
            nodes, epilogue = [*nodes, user], dataclasses.replace(later, residual=epilogue.residual)
        elif (number := _factor_at(user, match.output)) is not None:
            nodes, factor = [*nodes, user], number
    return Match(
        tuple(nodes), nodes[-1], detail=_ExtendedConv(**vars(match.detail) | {"epilogue": epilogue}, factor=factor)
    )


def _has_type_of(node: fx.Node, other: fx.Node) -> bool:
    first, second = tensor_meta(node), tensor_meta(other)
    return first is not None and second is not None and first.dtype == second.dtype


def with_nhwc_weight(weight: torch.Tensor, bias: torch.Tensor) -> tuple:
    """Return a folded weight and bias as cuDNN takes them without a copy."""
    return to_channels_last(weight), bias


def _with_epilogue(
    pattern: conv_patterns.FusedConv, geometry: Geometry, epilogue: Epilogue, factor: float = 1.0
) -> fused.Compute:
    """Return cuDNN's convolution without a bias, followed by the Triton pass unless that has nothing to do."""
    from autolayout.implementations.cuda.kernels.epilogue import finish

    arguments = geometry.arguments
    bare = pattern.bias is None and not pattern.steps and epilogue == NO_EPILOGUE and factor == 1

    def compute(x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        result = torch.convolution(x, weight, None, *arguments)
        return result if bare else finish(result, bias, residual, epilogue, factor)

    return compute


def runs_triton(site: Site) -> bool:
    """Return whether an implementation that can do without Triton's kernels may use them at this site."""
    on_gpu = devices.of(site.device).launches_kernels
    return on_gpu and site.output.dtype in toolkit.DTYPES and toolkit.why_no_triton() is None


def convolver(site: Site, pattern: conv_patterns.FusedConv, geometry: Geometry) -> fused.Compute:
    """Return a convolution with the pattern's bias, residual and activation: in one Triton pass where it can be."""
    epilogue, arguments = pattern.epilogue, geometry.arguments
    if runs_triton(site) and epilogue.activation in toolkit.ACTIVATIONS:
        return _with_epilogue(pattern, geometry, epilogue)

    def compute(x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        return fused.finish(pattern, torch.convolution(x, weight, bias, *arguments), residual)

    return compute


def _check_triton(site: Site) -> str | None:
    if site.detail.epilogue.activation not in toolkit.ACTIVATIONS:
        return f"it has no {site.detail.epilogue.activation}"
    return fused.needs_cache(site) or toolkit.why_not_these([site.output.dtype])


def _build_triton(site: Site) -> Callable[..., Any]:
    pattern: _ExtendedConv = site.detail
    return fused.kernel(
        site, with_nhwc_weight, _with_epilogue(pattern, pattern.geometry.as_2d(), pattern.epilogue, pattern.factor)
    )


def _why_no_cudnn() -> str | None:
    if torch.version.hip or not torch.backends.cudnn.is_available():
        return "this build of torch has no cuDNN"
    return None if torch.backends.cudnn.enabled else "cuDNN is switched off"


def _fused_call(geometry: Geometry) -> fused.Compute:
    """Return cuDNN's convolution, bias, residual and ReLU. It ignores shapes, autocast and determinism."""
    settings = geometry.stride, geometry.padding, geometry.dilation, geometry.groups

    def compute(x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *settings)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *settings)

    return compute


class _FusedCall(NamedTuple):
    """One use of the fused call. ``shapes`` are those of its input, its weight and its result."""

    geometry: Geometry
    shapes: tuple[tuple[int, ...], ...]
    adds: bool
    dtype: torch.dtype
    device: torch.device


class _Probes(threading.local):
    """What ``_probe`` found, for each call, TF32 setting and alignment. Those decide which engine cuDNN picks.

    Under ``cudnn.benchmark`` each thread searches for an engine itself, and keeps it. So there a verdict holds for
    one thread.
    """

    shared: ClassVar[dict[tuple, str | None]] = {}

    def __init__(self) -> None:
        self.own: dict[tuple, str | None] = {}


_probes = _Probes()


def _why_nan_is_wrong(call: _FusedCall, offsets: tuple[int, ...] = (0, 0, 0, 0)) -> str | None:
    """Return what is wrong with NaN in the engine that this thread would now get, or None.

    Only the first time for each engine does this wait for the device.

    Args:
        call: The call.
        offsets: By how many bytes its input, residual, weight and bias miss ``_ALIGNMENT``.
    """
    key = call, offsets, call.dtype is torch.float32 and _cudnn.conv.fp32_precision == "tf32"
    verdicts = _probes.own if key in _probes.own or _cudnn.benchmark else _probes.shared
    if key not in verdicts:
        if devices.of(call.device).is_capturing():
            return "it cannot be probed while a CUDA graph is being captured"
        verdicts[key] = _probe(call, offsets)
    return verdicts[key]


def _probe(call: _FusedCall, offsets: tuple[int, ...]) -> str | None:
    """Run the fused call, and return what is wrong with its handling of NaN, or None."""

    def filled(shape: tuple[int, ...], value: float, offset: int) -> torch.Tensor:
        start = offset // call.dtype.itemsize
        memory = torch.empty(start + math.prod(shape), dtype=call.dtype, device=call.device).fill_(value)
        return memory.as_strided(shape, dense_strides(shape, channels_last(len(shape))), start)

    image, filters, result = call.shapes
    x, compute = filled(image, torch.nan, offsets[0]), _fused_call(call.geometry)
    residual = filled(result, 0.0, offsets[1]) if call.adds else None
    operands = residual, filled(filters, 1.0, offsets[2]), filled(filters[:1], 0.0, offsets[3])

    def gives_nan() -> bool:
        result: Any = compute(x, *operands)
        return bool(result.isnan().any())

    try:
        if not gives_nan():
            return "cuDNN's fused ReLU turns NaN into zero at this shape"
        # Without a residual, torch has cuDNN add zero times the uninitialized result. That memory now holds NaN.
        x.zero_()
        return "cuDNN's fused call reads its uninitialized result at this shape" if gives_nan() else None
    except RuntimeError as error:
        if devices.is_out_of_memory(error):
            raise
        swallowed(logger, error, "probing cuDNN's fused convolution")
        return f"cuDNN has no fused engine for it ({brief(error)})"


def _call_at(site: Site) -> _FusedCall:
    pattern: conv_patterns.FusedConv = site.detail
    weight: Any = tensor_meta(conv_operands(site.nodes[0])[1])
    shapes = site.input.shape, weight.shape, site.output.shape
    return _FusedCall(pattern.geometry, shapes, pattern.residual is not None, site.output.dtype, site.device)


def _check_cudnn(site: Site) -> str | None:
    pattern: conv_patterns.FusedConv = site.detail
    if pattern.epilogue.activation != "relu" or pattern.geometry.transposed or pattern.geometry.rank == 1:
        return "it is for 2-D and 3-D convolutions that end in ReLU"
    if pattern.residual is pattern.input:
        return "cuDNN's fused call has failed where the residual is the input"
    if reason := fused.needs_cache(site) or toolkit.why_not_these([site.output.dtype]):
        return reason
    if 0 in site.input.shape:
        return "the sample is empty"
    return _why_nan_is_wrong(_call_at(site))


def _build_cudnn(site: Site) -> Callable[..., Any]:
    pattern: conv_patterns.FusedConv = site.detail
    at_once, in_steps = _fused_call(pattern.geometry), convolver(site, pattern, pattern.geometry)
    call = _call_at(site)

    def compute(x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        allowed = _cudnn.enabled and not _cudnn.deterministic and not torch.are_deterministic_algorithms_enabled()
        # Another size gets another engine, which has been neither timed nor probed.
        if not allowed or x.shape != call.shapes[0]:
            return in_steps(x, residual, weight, bias)
        operands = to_channels_last(x), None if residual is None else to_channels_last(residual), weight, bias
        offsets = tuple([0 if tensor is None else tensor.data_ptr() % _ALIGNMENT for tensor in operands])
        return in_steps(*operands) if _why_nan_is_wrong(call, offsets) else at_once(*operands)

    return fused.kernel(site, with_nhwc_weight, compute)


def add_entries() -> None:
    """Register this file's implementations."""
    # Some of cuDNN's fused engines are slow, so triton_conv comes later and is preferred. Without Triton, this is the
    # only kernel that launches less than the model's own operators.
    register(
        "cudnn_conv",
        conv_patterns.CONVOLUTION,
        _build_cudnn,
        devices="cuda",
        modes=INFERENCE,
        check=_check_cudnn,
        available=_why_no_cudnn,
        purpose="The convolution with its folded norm, residual and ReLU as one cuDNN call.",
    )
    register(
        "triton_conv",
        Pattern("convolution + BatchNorm or scale + residual + activation or factor", _find_extended),
        _build_triton,
        devices="cuda",
        modes=INFERENCE,
        check=_check_triton,
        available=toolkit.why_no_triton,
        purpose="cuDNN's convolution with the norm folded in, then one pass for the bias, residual and activation.",
    )
