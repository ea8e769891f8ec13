"""Which operations give the same result in any layout, and which crash in channels_last.

Trying an operation cannot show either safely, so both are listed here.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autolayout import devices
from autolayout.capture.operators import CONVOLUTIONS, SIZES, names, op_name
from autolayout.capture.program import info, tensor_meta

POINTWISE = names(
    "add sub rsub mul div true_divide neg abs pow rpow rdiv sqrt rsqrt square exp log log1p reciprocal sin cos erf "
    "clamp clamp_min clamp_max clip maximum minimum where masked_fill lerp addcmul addcdiv floor ceil round sign "
    "gt lt ge le eq ne relu relu6 leaky_relu prelu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh "
    "sigmoid tanh softplus softsign log_sigmoid threshold nan_to_num to float half bfloat16 double type_as clone "
    "contiguous detach zeros_like ones_like"
)
POOLS = names(
    "max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d "
    "adaptive_max_pool3d interpolate"
)
NORMS = names("batch_norm group_norm instance_norm")
# These keep the meaning of each axis, as long as the rank stays the same.
SAME_AXES = CONVOLUTIONS | POINTWISE | POOLS | NORMS | names(
    "cat concat concatenate pad pixel_shuffle pixel_unshuffle channel_shuffle getitem chunk split narrow flip roll "
    "mean sum amax amin var std norm linalg_vector_norm normalize softmax log_softmax expand expand_as max min"
)  # fmt: skip
NEW_AXES = names("permute transpose movedim flatten unflatten reshape reshape_as squeeze unsqueeze")
RESHAPES = names("reshape reshape_as flatten ravel")  # these copy where they cannot give a view
VIEWS = RESHAPES | names(
    "view view_as permute transpose swapaxes swapdims movedim moveaxis t T mT unflatten squeeze unsqueeze expand "
    "expand_as getitem narrow select split chunk unbind detach"
)
CASTS = names("to float type_as")
SIZE_READS = SIZES | names("dim")
TOKENS = names("linear layer_norm")
# These use a tensor's shape or dtype, never its memory.
METADATA = names("size numel dim len new_empty new_zeros new_ones new_full new_tensor")


@dataclass(frozen=True)
class Barrier:
    """Why an operation has to see the original layout."""

    reason: str
    suggestion: str = ""
    final: bool = False  # no implementation may take it over either


def kind(node: fx.Node) -> str:
    """Return an operation's name, which is the same for its in-place, operator and method forms."""
    return op_name(node).strip("_")


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    """Return the argument that a node was given at this position or by this name."""
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def per_axis(value: Any, rank: int) -> tuple:
    """Return a setting such as a stride with one number for each of ``rank`` axes, repeating a single one."""
    items = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    return items * rank if len(items) == 1 else items


CRASHES = Barrier(
    "oneDNN's backward of a strided 1x1 convolution with few channels can crash in channels_last",
    "Subsample first, then convolve with stride 1.",
    final=True,
)


def can_crash(weight: tuple[int, ...], stride: Any, transposed: bool) -> bool:
    """Return whether oneDNN's backward of a convolution with this weight shape may crash in channels_last."""
    # oneDNN issue 6035, in torch 2.14. Wider than the reported trigger, because trying it corrupts the process.
    strided = any(step != 1 for step in per_axis(stride, 1))
    return strided and all(size == 1 for size in weight[2:]) and (min(weight[:2]) if transposed else weight[1]) < 16


def _crashes_in_backward(node: fx.Node) -> bool:
    weight, stride = tensor_meta(argument(node, 1, "weight")), argument(node, 3, "stride", 1)
    if weight is None or not devices.of(weight.device).uses_onednn:
        return False
    return can_crash(weight.shape, stride, "transpose" in kind(node))


MISSES_THE_IMAGE = Barrier(
    "oneDNN can crash in channels_last on a dilated, strided convolution whose taps may all land in the padding",
    "Pad first, then convolve without padding.",
    final=True,
)


def can_miss_the_image(kernel: tuple[int, ...], stride: Any, padding: Any, dilation: Any) -> bool:
    """Return whether, at some input size, every tap along a dilated and strided axis lands in the padding."""
    if isinstance(padding, str):  # "valid" adds none, and "same" needs stride 1
        return False
    settings = (per_axis(value, len(kernel)) for value in (stride, padding, dilation))
    for taps, step, pad, gap in zip(kernel, *settings, strict=False):
        if 1 in (step, gap):
            continue
        if any(isinstance(value, fx.Node) for value in (step, pad, gap)):
            return True
        # A larger image is read wherever a smaller one is, so the smallest that torch accepts decides.
        span = gap * (taps - 1) + 1
        size = max(1, span - 2 * pad)
        starts = range(-pad, size + pad - span + 1, step)
        if not any(0 <= start + tap * gap < size for start in starts for tap in range(taps)):
            return True
    return False


def _crashes_on_a_small_image(node: fx.Node) -> bool:
    # Seen in torch 2.14, along the width and with a bias, which folding a norm would add.
    weight = tensor_meta(argument(node, 1, "weight"))
    if weight is None or "transpose" in kind(node) or not devices.of(weight.device).uses_onednn:
        return False
    settings = argument(node, 3, "stride", 1), argument(node, 4, "padding", 0), argument(node, 5, "dilation", 1)
    return can_miss_the_image(weight.shape[2:], *settings)


GROUP_NORM_CRASHES = (
    "before torch 2.14, GroupNorm's backward crashes in channels_last unless the input's gradient is wanted"
    if torch.__version__ < "2.14"  # torch's version compares as a version, not as text
    else None
)


def norms_a_frozen_input(node: fx.Node) -> bool:
    """Return whether a node is a GroupNorm that learns, although its input needs no gradient."""
    if kind(node) != "group_norm":
        return False
    x, result = tensor_meta(argument(node, 0, "input")), tensor_meta(node)
    return x is not None and result is not None and result.requires_grad and not x.requires_grad


PICKS_OTHER_PIXELS = Barrier(
    "at some sizes, torch's nearest resizing picks other pixels in channels_last",
    'Resize by a whole factor, or to a size with mode="nearest".',
)


def _may_pick_other_pixels(node: fx.Node) -> bool:
    """Return whether, at some input size, torch's two CPU kernels for a nearest resize disagree (torch 2.14)."""
    result, mode = tensor_meta(node), argument(node, 3, "mode", "nearest")
    if mode not in ("nearest", "nearest-exact") or result is None or not devices.of(result.device).is_host:
        return False
    rounds_alike = mode == "nearest" and result.dtype != torch.float64
    scale = argument(node, 2, "scale_factor")
    if scale is None or (rounds_alike and argument(node, 5, "recompute_scale_factor")):
        return not rounds_alike
    factors = per_axis(scale, 1)
    if not all(isinstance(factor, (int, float)) for factor in factors):
        return True
    if rounds_alike:  # one kernel ignores the factor if the result is exactly once or twice as long as the input
        return any(1 < factor < 3 and 0 < factor % 1 < 0.5 for factor in factors)
    # These factors leave no position on the border between two pixels, or else leave nothing to round.
    return not all(factor in (1, 2, 4, 8, 16, 32) or (mode != "nearest" and factor % 1 == 0) for factor in factors)


def barrier(node: fx.Node, training: bool) -> Barrier | None:
    """Return why a node needs the original layout, or None if it gives the same values whatever the strides."""
    name, node_info = kind(node), info(node)
    if node.op == "output":
        return Barrier("the caller gets the strides it always got", final=True)
    if node_info.opaque:
        return Barrier("it runs code that is not traced, which may rely on strides", "See the untraced modules.")
    if node_info.hands_out:
        return Barrier("it runs Python that gets tensors in their original strides", final=True)
    if node_info.effect:
        return Barrier("it runs Python between two kernels, and needs no conversion", final=True)
    if node_info.random:
        return Barrier(
            "it draws random numbers in memory order", "Nothing, unless the draw can move to a smaller tensor."
        )
    if name in ("view", "view_as"):
        return Barrier(f"{name} depends on strides", f"Change {name} to {name.replace('view', 'reshape')}.")
    if name in ("as_strided", "view_as_complex", "view_as_real", "data") or "out" in node.kwargs:
        return Barrier(f"{name} addresses memory directly", "Express it with slicing, reshape or detach.")
    if name in CONVOLUTIONS and _crashes_on_a_small_image(node):
        return MISSES_THE_IMAGE
    if name in CONVOLUTIONS and training and _crashes_in_backward(node):
        return CRASHES
    if name == "interpolate" and _may_pick_other_pixels(node):
        return PICKS_OTHER_PIXELS
    if name in NEW_AXES and training:
        # At batch 1 such a gradient fits both layouts, and norms and grouped convolutions misread it (torch 2.14).
        return Barrier("gradients that pass through a change of axes can be misread by channels_last kernels")
    result = tensor_meta(node)
    if name == "group_norm" and result is not None and devices.of(result.device).is_host:
        return Barrier("torch's channels_last GroupNorm loses precision when the mean is large beside the spread")
    if result is not None and (result.dtype.is_complex or result.dtype in (torch.qint8, torch.quint8)):
        return Barrier("complex and quantized tensors are left alone")
    if name in SAME_AXES or name in NEW_AXES or name in TOKENS:
        return None
    return Barrier(f"{name} is not known to ignore strides", "Register an implementation for its module.")


def multiplications(node: fx.Node) -> int:
    """Return a measure of a node's work. All but convolutions and linear layers count one for each element."""
    result = tensor_meta(node)
    if result is None or not node.op.startswith("call"):
        return 0
    weight = tensor_meta(argument(node, 1, "weight")) if kind(node) in CONVOLUTIONS | {"linear"} else None
    return math.prod(result.shape) * (math.prod(weight.shape[1:]) if weight else 1)
