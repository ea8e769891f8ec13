"""What every inference kernel for a chain shares: folded weights from the cache, and a safe way out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autolayout.implementations.chains import Chain, fold
from autolayout.implementations.finite import is_finite, tracker_for
from autolayout.layers.site import Site

# Takes the input, the residual or None, and the prepared weights. Returns None for shapes that it was not made for.
Compute = Callable[..., torch.Tensor | None]


def needs_cache(site: Site) -> str | None:
    return None if site.caches_weights else "it keeps derived weights, and cache_weights is False"


def finish(chain: Chain, result: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor | None:
    """The residual and the activation, in place, for kernels that cannot fuse them."""
    if residual is not None:
        if residual.shape != result.shape:
            return None
        result.add_(residual)
    return chain.activation.in_place(result)


def kernel(site: Site, prepare: Callable[[torch.Tensor, torch.Tensor], tuple], compute: Compute,
           loses_nan: bool = False, flat: bool = True) -> Callable[..., Any]:  # fmt: skip
    """``prepare`` turns the folded weight and bias into what ``compute`` takes. With ``flat``, both see 1-D as 2-D."""
    chain: Chain = site.detail
    output, dtype, unfused = site.output, site.output.dtype, site.unfused
    lifted, added = flat and chain.geometry.rank == 1, chain.residual is not None

    def derive(*values: Any) -> tuple:
        weight, bias = fold(chain, output, iter(values))
        if weight.device.type == "cpu" and not (is_finite(weight) and is_finite(bias)):
            return ()
        return prepare(weight.unsqueeze(2) if lifted else weight, bias)

    derived = site.derived(derive, chain.constants)
    tracker = tracker_for(site)
    unknown = [
        index for index, value in enumerate(site.inputs) if site.is_overwritten(value) or not tracker.is_known(value)
    ]
    if loses_nan or not unknown:
        tracker.vouch_for(site.nodes[-1])
    checked, call, first = unknown if loses_nan else [], tracker.call, not tracker.kernels
    tracker.kernels += 1
    on_cpu = site.device.type == "cpu"

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        if first:
            call.tainted = False
        for index in checked:
            call.tainted |= not is_finite(inputs[index])
        weights, x, result = derived.value, inputs[0], None
        if weights and not call.tainted and x.numel():
            residual = inputs[-1] if added else None
            x = x if x.dtype == dtype else x.to(dtype)  # as autocast would
            if not lifted:
                result = compute(x, residual, *weights)
            else:
                result = compute(x.unsqueeze(2), None if residual is None else residual.unsqueeze(2), *weights)
                result = None if result is None else result.squeeze(2)
        if result is None:
            result = unfused(*inputs)
            call.tainted |= on_cpu and not weights and not is_finite(result)
        return result

    return run
