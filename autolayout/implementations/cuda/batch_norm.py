"""BatchNorm on the batch's statistics, with its residual and activation, as Triton kernels in channels_last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autolayout.capture.program import tensor_meta
from autolayout.core.layout import to_channels_last
from autolayout.implementations.cuda import toolkit
from autolayout.implementations.patterns import norm as norm_patterns
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.site import Site
from autolayout.plan.records import TRAINING

_NORM = norm_patterns.batch_norm_pattern(toolkit.ACTIVATIONS)


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    match = _NORM.find(graph, node)
    return match if match is not None and match.detail.kind == norm_patterns.BATCH else None


def _check(site: Site) -> str | None:
    pattern: norm_patterns.FusedNorm = site.detail
    running = [meta for meta in map(tensor_meta, (pattern.running_mean, pattern.running_var)) if meta]
    if any(meta.strides != (1,) for meta in running):
        return "its running statistics are not contiguous"
    return toolkit.why_not_these(meta.dtype for meta in pattern.tensors)


def _build(site: Site) -> Callable[..., Any]:
    from autolayout.implementations.cuda.kernels.norm import normalize
    from autolayout.implementations.cuda.kernels.norm_forward import Norm

    pattern: norm_patterns.FusedNorm = site.detail
    norm = Norm(1, float(pattern.eps), pattern.epilogue, site.output.dtype, pools_batch=True, momentum=pattern.momentum)
    gain, offset, mean, variance = map(
        site.reader, (pattern.weight, pattern.bias, pattern.running_mean, pattern.running_var)
    )
    channels, has_residual = site.output.shape[1], pattern.epilogue.residual is not None

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        x, residual = inputs[0], inputs[-1] if has_residual else None
        # torch refuses a single value for each channel, and has rules of its own for an empty batch.
        if x.shape[1] != channels or x.numel() <= channels or (residual is not None and residual.shape != x.shape):
            return to_channels_last(site.as_written(*inputs))
        return normalize(norm, x, None, gain(), offset(), residual, (mean(), variance()))

    return run


def add_entries() -> None:
    """Register this file's implementation."""
    register(
        "triton_batch_norm",
        Pattern(_NORM.description, _find),
        _build,
        devices="cuda",
        modes=TRAINING,
        check=_check,
        available=toolkit.why_no_triton,
        purpose="The norm with its running statistics, residual and activation, in two passes each way.",
    )
