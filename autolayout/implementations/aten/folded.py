"""Inference through torch's public operators, on any device, with norms folded into cached weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from autolayout.core.layout import channels_last, dense_strides, to_channels_last
from autolayout.implementations.patterns import conv as conv_patterns
from autolayout.implementations.patterns import fused
from autolayout.implementations.patterns.geometry import as_rows
from autolayout.implementations.registry import register
from autolayout.layers.site import Site
from autolayout.plan.records import INFERENCE, LAYOUTS


def _check_convolution(site: Site) -> str | None:
    if site.is_accepted_by("packed_conv"):
        return "packed_conv does the same without packing the weight on every call"
    return fused.needs_cache(site)


def _build_convolution(site: Site) -> Callable[..., Any]:
    pattern: conv_patterns.FusedConv = site.detail
    arguments = pattern.geometry.as_2d().arguments

    def prepare(weight: torch.Tensor, bias: torch.Tensor) -> tuple:
        return to_channels_last(weight), bias

    def compute(x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        return fused.finish(pattern, torch.convolution(x, weight, bias, *arguments), residual)

    return fused.kernel(site, prepare, compute)


def _check_matmul(site: Site) -> str | None:
    if not site.detail.geometry.is_pointwise:
        return "it is for dense 1x1 stride-1 convolutions"
    return fused.needs_cache(site)


@functools.lru_cache(maxsize=1024)
def _row_views(shape: tuple[int, ...], strides: tuple[int, ...], channels: int) -> tuple[tuple, tuple]:
    """Return the sizes and strides that view an image as rows, and those that view the product as an image.

    The first is empty if the image's pixels are not evenly spaced.
    """
    order, pixel_stride = channels_last(len(shape)), strides[-1]
    even = pixel_stride >= shape[1] and strides == dense_strides((shape[0], pixel_stride, *shape[2:]), order)
    result = (shape[0], channels, *shape[2:])
    rows = ((math.prod(shape) // shape[1], shape[1]), (pixel_stride, 1)) if even else ()
    return rows, (result, dense_strides(result, order))


def _build_matmul(site: Site) -> Callable[..., Any]:
    pattern: conv_patterns.FusedConv = site.detail
    channels = site.output.shape[1]

    def compute(x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        # One view each way, because on small layers every call counts.
        rows_view, image_view = _row_views(x.shape, x.stride(), channels)
        rows = x.as_strided(*rows_view) if rows_view else as_rows(x)
        return fused.finish(pattern, torch.addmm(bias, rows, weight).as_strided(*image_view), residual)

    return fused.kernel(site, lambda weight, bias: (weight.flatten(1).t().contiguous(), bias), compute, flat=False)


def _build_norm(site: Site) -> Callable[..., Any]:
    pattern: conv_patterns.FusedConv = site.detail
    shape, overwrite = (-1,) + (1,) * pattern.geometry.rank, site.owns(pattern.input)

    def compute(x: torch.Tensor, residual: None, scale: torch.Tensor, shift: torch.Tensor) -> Any:
        out = x if overwrite and 0 not in x.stride() else None
        return pattern.epilogue.apply_(torch.addcmul(shift, x, scale, out=out))

    return fused.kernel(site, lambda weight, bias: (weight.view(shape), bias.view(shape)), compute, flat=False)


def _check_norm(site: Site) -> str | None:
    if site.output.dtype.itemsize < 4:
        return "a scale and shift in half precision would round more than the norm does"
    return fused.needs_cache(site)


def add_entries() -> None:
    """Register this file's implementations."""
    add = functools.partial(register, modes=INFERENCE)
    add(
        "folded_norm",
        conv_patterns.NORM,
        _build_norm,
        layouts=LAYOUTS,
        check=_check_norm,
        default=False,
        overwrites=True,
        purpose="A norm as one cached scale and shift, in place where the input is free.",
    )
    add(
        "matmul_conv",
        conv_patterns.CONVOLUTION,
        _build_matmul,
        check=_check_matmul,
        default=False,
        purpose="A 1x1 convolution as one matrix product over the pixels.",
    )
    add(
        "folded_conv",
        conv_patterns.CONVOLUTION,
        _build_convolution,
        check=_check_convolution,
        purpose="A cached channels_last weight with the norm folded in; the residual and activation work in place.",
    )
