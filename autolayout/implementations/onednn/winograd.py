"""Inference of 3x3 convolutions on the CPU with Winograd's algorithm, which oneDNN lacks there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autolayout.implementations.onednn import packed, tiles
from autolayout.implementations.onednn.packed_weight import PackedWeight
from autolayout.implementations.patterns import conv as conv_patterns
from autolayout.implementations.patterns import fused
from autolayout.implementations.registry import register
from autolayout.layers.site import Site
from autolayout.plan.records import INFERENCE


def _check(site: Site) -> str | None:
    shape, output = site.input.shape, site.output
    return tiles.unsuitable(site.detail.geometry, shape, output.shape[1], output.dtype) or packed.check(site)


def _build(site: Site) -> Callable[..., Any]:
    pattern: conv_patterns.FusedConv = site.detail
    tiling = tiles.Tiling(pattern.geometry, site.input.shape, site.output.shape[1])

    def prepare(weight: torch.Tensor, bias: torch.Tensor) -> tuple:
        transformed = tiles.transform(weight)
        if transformed is not None:
            transformed = transformed[0].contiguous(), transformed[1]
        return transformed, packed.packed_weight(weight, pattern.geometry, None), bias

    def compute(
        x: torch.Tensor,
        residual: torch.Tensor | None,
        transformed: tuple[torch.Tensor, torch.Tensor] | None,
        weight: PackedWeight,
        bias: torch.Tensor,
    ) -> Any:
        result = None if transformed is None else tiling.convolve(x, *transformed, bias)
        if result is None:
            result = packed.convolve_at_any_size(pattern.geometry, x, weight, bias)
        return fused.finish(pattern, result, residual)

    return fused.kernel(site, prepare, compute)


def add_entries() -> None:
    """Register this file's implementations."""
    register(
        "winograd_conv",
        conv_patterns.CONVOLUTION,
        _build,
        devices="cpu",
        modes=INFERENCE,
        check=_check,
        default=False,
        purpose="Winograd's algorithm on 4x4 tiles, with the norm folded in: a quarter of the multiplications.",
    )
