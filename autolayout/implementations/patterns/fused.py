"""What every inference kernel for a convolution shares: folded weights from the cache, and the fallback to torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from autolayout import devices
from autolayout.implementations.patterns.conv import FusedConv
from autolayout.implementations.patterns.folding import FoldBatch, Folded, fold
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.layers.site import Site

# Takes the input, the residual or None, and the prepared weights. To have torch's own operators run instead, it
# returns None, and must not have written to an input.
Compute = Callable[..., torch.Tensor | None]
_REMEMBERED_SHAPES = 16  # for each kernel


def needs_cache(site: Site) -> str | None:
    """Return the reason to decline a site at which no prepacked weights may be kept, or None."""
    return None if site.caches_weights else "it keeps prepacked weights, and cache_weights is False"


def has_finite_norm(tensor: torch.Tensor) -> bool:
    """Return whether the sum of a tensor's squares is finite, in float32 or wider. This reads a value on the host.

    Such a tensor holds no NaN or infinity. By the Cauchy-Schwarz inequality, no sum of products of two such tensors
    can overflow either, so a convolution of them cannot make a NaN of its own.
    """
    if tensor.dim() > 2 and not tensor.is_contiguous():
        tensor = tensor.movedim(1, -1)  # so that a channels_last one is not copied
    values = tensor.reshape(-1)
    if values.dtype.itemsize < 4:
        values = values.float()
    return math.isfinite(values.dot(values).item())


def finish(conv: FusedConv, result: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    """Add the residual and apply the activation, in place, for a kernel that does not fuse them."""
    return conv.epilogue.apply_(result, residual)


def result_shape(geometry: Geometry, inputs: int, outputs: int, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape of a convolution's result, or None if its input or result is empty, or torch would raise.

    Args:
        geometry: The convolution.
        inputs: The number of channels that it takes.
        outputs: The number of channels that it returns.
        shape: The shape of the input.
    """
    if len(shape) != geometry.rank + 2 or shape[1] != inputs or 0 in shape:
        return None
    if geometry.transposed:
        settings = geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, geometry.output_padding
        extent = tuple(
            (size - 1) * step - 2 * pad + gap * (taps - 1) + extra + 1
            for size, taps, step, pad, gap, extra in zip(shape[2:], *settings, strict=True)
        )
    else:
        extent = geometry.output_extent(shape[2:])
    return (shape[0], outputs, *extent) if min(outputs, *extent) > 0 else None


def _folder(site: Site, conv: FusedConv) -> Callable[[], Folded]:
    """Return a function that folds a layer's present weights. In each call, the first to ask folds those of all."""
    section = site.cache_section
    batch = section.shared(FoldBatch)
    position = batch.add(conv, site.output, list(map(site.reader, conv.constants)))
    is_kept = site.alone  # a layer that is timed by itself is not charged for what its whole graph shares

    def folded() -> Folded:
        layers = section.once_per_call(batch.fold_all)
        if position == len(layers) - 1 and not is_kept:
            section.forget_call()
        return layers[position]

    return folded


def kernel(
    site: Site,
    prepare: Callable[[torch.Tensor, torch.Tensor], tuple],
    compute: Compute,
    loses_nan: bool = False,
    flat: bool = True,
    *,
    geometry: Geometry | None = None,
    casts: bool = True,
) -> Callable[..., Any]:
    """Return the kernel for a site whose ``detail`` is a FusedConv.

    torch's own operators run instead of ``compute`` for an empty tensor, a shape that torch refuses, a residual that
    broadcasts and, on the CPU, weights that are not cached or not finite. On a GPU, weights that are not cached are
    folded on each call, together with those of the other layers.

    Args:
        site: The site.
        prepare: Turns the folded weight and bias into the tuple that ``compute`` takes. It must not write to them.
        compute: See ``Compute``.
        loses_nan: Whether ``compute`` may turn a NaN into a number. It then gets only inputs that cannot make one.
        flat: Whether ``prepare`` and ``compute`` see a 1-D convolution as a 2-D one over a single row.
        geometry: What ``compute`` does to the input's shape, if that is not what the matched convolution does.
        casts: If False, ``compute`` gets the input in the dtype that it came in, and casts it as autocast would.

    Raises:
        ValueError: If ``loses_nan`` is set on a device where the inputs cannot be read without stalling it.
    """
    conv: FusedConv = site.detail
    output, dtype, unfused = site.output, site.output.dtype, site.unfused
    lifted, has_residual = flat and conv.geometry.rank == 1, conv.residual is not None
    may_read_back = devices.of(site.device).may_read_back
    if loses_nan and not may_read_back:
        raise ValueError(f"a kernel on {site.device} has to keep NaN by itself, because its inputs cannot be checked")
    shape_for = functools.lru_cache(_REMEMBERED_SHAPES)(
        functools.partial(result_shape, geometry or conv.geometry, site.input.shape[1], output.shape[1])
    )

    def prepare_folded(weight: torch.Tensor, bias: torch.Tensor) -> tuple:
        if may_read_back and not (has_finite_norm(weight) and has_finite_norm(bias)):
            return ()
        return prepare(weight.unsqueeze(2) if lifted else weight, bias)

    prepacked = site.derived(lambda *values: prepare_folded(*fold(conv, output, iter(values))), conv.constants)
    fold_now = None if may_read_back else _folder(site, conv)

    def attempt(x: torch.Tensor, residual: torch.Tensor | None, weights: tuple) -> torch.Tensor | None:
        if casts and x.dtype != dtype:
            x = x.to(dtype)  # as autocast would
        if loses_nan and not (has_finite_norm(x) and (residual is None or has_finite_norm(residual))):
            return None
        if not lifted:
            return compute(x, residual, *weights)
        result = compute(x.unsqueeze(2), None if residual is None else residual.unsqueeze(2), *weights)
        return None if result is None else result.squeeze(2)

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        shape = shape_for(inputs[0].shape)
        if shape is None:
            return site.through_torch(*inputs)
        weights, residual = prepacked.value, inputs[-1] if has_residual else None
        if weights is None:
            if fold_now is None:
                return site.uncached(*inputs)
            weights = prepare_folded(*fold_now())
        if weights and (residual is None or residual.shape == shape):
            computed = attempt(inputs[0], residual, weights)
            if computed is not None:
                return computed
        return unfused(*inputs)

    return run
