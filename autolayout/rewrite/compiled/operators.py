"""The operators through which a compiled graph runs a region: a stretch of a plan's kernels.

To the compiler they are pure functions. A weight is an argument wherever it may be written, so that the compiler keeps
the order, and new running statistics are results. Each result is new memory, in an order that is fixed beforehand.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import json
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout import private
from autolayout.capture.program import TensorMeta
from autolayout.core import layout
from autolayout.core.layout import Order
from autolayout.core.locks import REBUILDING
from autolayout.guards.state_guard import StateGuard
from autolayout.rewrite.compiled import traceable
from autolayout.weights.cache import WeightCache

REGIONS: weakref.WeakValueDictionary[str, Region] = weakref.WeakValueDictionary()  # by the key that graphs name
# Copies of a model can share compiled code, and so keys. Whoever calls such code says here whose regions it is to run.
own_regions: contextvars.ContextVar[dict[str, Region] | None] = contextvars.ContextVar("regions", default=None)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A region's kernels, bound to the model's own weights, with the cache that they read."""

    function: Callable[..., Sequence[Tensor]]
    cache: WeightCache
    weights: list[Tensor]


@dataclasses.dataclass(eq=False)
class Region:
    """What the operators know of a region. It takes its inputs followed by its weights as ``tensors``, then ``sizes``.

    Attributes:
        build: Makes the kernels, which take the inputs and the sizes.
        as_written: The model's own operations, which take the inputs, the sizes and the weights.
        inputs: How many of the tensors are not weights.
        unpassed: Its weights, if they are not among the tensors.
        overwritten: The positions of the inputs that it may write to.
        updated: The positions, among the weights, of the running statistics that it writes to.
        orders: The dimension order of each result.
        sources: For each result, the positions of the tensors that it is computed from.
        state_guard: Tells when a weight or a module has been replaced.
        device_type, autocast: What it was traced under.
    """

    build: Callable[[], Kernels]
    as_written: Callable[..., Sequence[Tensor]]
    inputs: int
    unpassed: tuple[TensorMeta, ...]
    overwritten: frozenset[int]
    updated: tuple[int, ...]
    orders: tuple[Order, ...]
    sources: tuple[frozenset[int], ...]
    state_guard: StateGuard
    device_type: str
    autocast: torch.dtype | None
    _built: tuple[int, Kernels] | None = None

    def kernels_for(self, weights: Sequence[Tensor]) -> Kernels | None:
        """Return the kernels, or None if these are not the model's own weights.

        A compiler passes a temporary for a weight that the same function has written to.
        """
        if self._built is None or self._built[0] != self.state_guard.revision:
            with REBUILDING:
                self._built = self.state_guard.revision, self.build()
        kernels = self._built[1]
        if all(map(operator.is_, weights, kernels.weights)):
            return kernels
        pairs = enumerate(zip(weights, kernels.weights, strict=True))
        return kernels if all(at in self.updated or _is_same_memory(*pair) for at, pair in pairs) else None

    def drop_weights(self) -> None:
        """Free the prepacked weights."""
        if self._built is not None:
            self._built[1].cache.clear()

    def ambient(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context with the autocast state that it was traced under. Compiled code runs without autocast."""
        if self.autocast is None and not torch.is_autocast_enabled(self.device_type):
            return contextlib.nullcontext()
        return torch.autocast(self.device_type, self.autocast, self.autocast is not None, cache_enabled=False)

    def run(
        self, kernels: Kernels | None, inputs: Sequence[Tensor], sizes: Sequence[int], weights: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], list[Tensor]]:
        """Return the results and the new running statistics, without changing any argument."""
        if self.overwritten:
            inputs = [x.clone() if at in self.overwritten else x for at, x in enumerate(inputs)]
        with self.ambient():
            if kernels is None:
                weights = [w.clone() if at in self.updated else w for at, w in enumerate(weights)]
                return self.as_written(*inputs, *sizes, *weights), [weights[at] for at in self.updated]
            kernels.cache()
            if not self.updated:
                return kernels.function(*inputs, *sizes), []
            own = [kernels.weights[at].data for at in self.updated]
            with _set_for_a_while(own, [weights[at] for at in self.updated]):
                return kernels.function(*inputs, *sizes), [statistic.clone() for statistic in own]


def _region(key: str) -> Region:
    return (own_regions.get() or REGIONS)[key]


def _is_same_memory(first: Tensor, second: Tensor) -> bool:
    return private.address(first) == private.address(second) and first.stride() == second.stride()


@contextlib.contextmanager
def _set_for_a_while(tensors: list[Tensor], values: list[Tensor]) -> Iterator[None]:
    before = [tensor.clone() for tensor in tensors]
    try:
        for tensor, value in zip(tensors, values, strict=True):
            if not _is_same_memory(tensor, value):
                tensor.copy_(value)
        yield
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.copy_(value)


def _as_promised(results: Iterable[Tensor], orders: Iterable[Order], others: Iterable[Tensor]) -> list[Tensor]:
    """Return tensors with exactly the strides of ``orders``, each alone in its memory, which the compiler may reuse."""
    taken, found = set(map(private.storage_id, others)), []
    for result, order in zip(results, orders, strict=True):
        if result.storage_offset() or private.storage_id(result) in taken:
            result = result.clone()
        taken.add(private.storage_id(result))
        found.append(layout.to_layout(result, order))
    return found


def _run(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    region = _region(key)
    inputs, weights = tensors[: region.inputs], tensors[region.inputs :]
    with torch.no_grad():
        results, statistics = region.run(region.kernels_for(weights), inputs, sizes, weights)
        return _as_promised(results, region.orders, inputs) + statistics


def _run_fake(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Return empty results. Running the model's own operations also leaves the region's guards with Dynamo."""
    region = _region(key)
    inputs, weights = tensors[: region.inputs], tensors[region.inputs :]
    with torch.no_grad():
        weights += [torch.empty_strided(w.shape, w.strides, dtype=w.dtype, device=w.device) for w in region.unpassed]
        results, statistics = region.run(None, inputs, sizes, weights)
    pairs = zip(results, region.orders, strict=True)
    return [torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device) for x, order in pairs] + statistics


@dataclasses.dataclass(frozen=True)
class _Tape:
    """The autograd graph of one run of a region: from the gradient edge of each result to the tensors."""

    edges: list[Any]
    leaves: list[Tensor]


def _saving_hooks(statistics: Sequence[Tensor]) -> torch.autograd.graph.saved_tensors_hooks:
    """Return hooks that save as autograd does, but let the caller write the new running statistics afterwards."""
    exempt = set(map(private.storage_id, statistics))

    def pack(tensor: Tensor) -> tuple[Tensor, int | None]:
        is_checked = tensor.layout == torch.strided and private.storage_id(tensor) not in exempt
        return tensor.detach(), private.version(tensor) if is_checked else None

    def unpack(saved: tuple[Tensor, int | None]) -> Tensor:
        if saved[1] not in (None, private.version(saved[0])):
            raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
        return saved[0]

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _forward(key: str, tensors: list[Tensor], sizes: list[int], wanted: list[bool]) -> list[Tensor]:
    """Run a region under autograd. The last result is a token, whose storage keeps the tape alive.

    The tape holds only copies of the inputs and results, because the compiler reuses their memory.
    """
    region = _region(key)
    count, kernels = region.inputs, region.kernels_for(tensors[region.inputs :])
    if kernels is not None and any(map(operator.gt, wanted[count:], [w.requires_grad for w in kernels.weights])):
        kernels = None
    with private.with_autograd():
        copied = tensors if kernels is None else tensors[:count]
        leaves = [tensor.detach().clone().requires_grad_(flag) for tensor, flag in zip(copied, wanted, strict=False)]
        weights = leaves[count:] if kernels is None else tensors[count:]
        leaves += [] if kernels is None else kernels.weights
        with torch.enable_grad(), _saving_hooks([leaves[count + at] for at in region.updated]):
            results, statistics = region.run(kernels, leaves[:count], sizes, weights)
        edges = [torch.autograd.graph.get_gradient_edge(x) if x.requires_grad else None for x in results]
        copies = _as_promised([x.detach() for x in results], region.orders, results)
    token = tensors[0].new_zeros(1)
    vars(token.untyped_storage())["tape"] = _Tape(edges, leaves)
    return [*copies, *statistics, token]


def _forward_fake(key: str, tensors: list[Tensor], sizes: list[int], wanted: list[bool]) -> list[Tensor]:
    return [*_run_fake(key, tensors, sizes), tensors[0].new_empty(1)]


def _templates(kinds: str, sizes: list[int]) -> Iterator[tuple]:
    """Yield the shape, order and dtype of each gradient. ``kinds`` is a JSON list of orders and names of dtypes."""
    rest = iter(sizes)
    for order, dtype in json.loads(kinds):
        yield [next(rest) for _ in order], tuple(order), getattr(torch, dtype)


def _backward(token: Tensor, grads: list[Any], positions: list[int], kinds: str, sizes: list[int]) -> list[Tensor]:
    tape = vars(token.untyped_storage())["tape"]
    leaves = [tape.leaves[position] for position in positions]
    pairs = [(edge, grad) for edge, grad in zip(tape.edges, grads, strict=True) if edge and grad is not None]
    found: Sequence[Any] = [None] * len(leaves)
    if pairs:
        edges, given = zip(*pairs, strict=True)
        # A weight's hooks run when the compiled graph returns its gradient, and must not run here too.
        with private.with_autograd(), private.without_tensor_hooks(leaves):
            found = torch.autograd.grad(edges, leaves, given, retain_graph=True, allow_unused=True)
    found = [torch.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(leaves, found, strict=True)]
    with torch.no_grad():
        orders = [order for _, order, _ in _templates(kinds, sizes)]
        return _as_promised(found, orders, [grad for _, grad in pairs])


def _backward_fake(token: Tensor, grads: list[Any], positions: list[int], kinds: str, sizes: list[int]) -> list[Tensor]:
    empty = functools.partial(torch.empty_permuted, device=token.device)
    return [empty(shape, order, dtype=dtype) for shape, order, dtype in _templates(kinds, sizes)]


def _set_up_backward(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    key, tensors, _, ctx.wanted = inputs
    ctx.sources = sources = _region(key).sources
    ctx.shapes = [tensor.shape for tensor in tensors]
    ctx.kinds = [(traceable.usual_order(x), str(x.dtype).removeprefix("torch.")) for x in tensors]
    constant = [result for result, used in zip(output, sources, strict=False) if not any(ctx.wanted[at] for at in used)]
    ctx.mark_non_differentiable(*constant, *output[len(sources) :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[-1])


def _differentiate(ctx: Any, grads: list[Any]) -> tuple:
    if torch.is_grad_enabled():
        raise RuntimeError("under torch.compile, an optimized model does not support create_graph=True")
    sources = ctx.sources
    reached = {at for grad, used in zip(grads, sources, strict=False) if grad is not None for at in used}
    positions = [at for at in sorted(reached) if ctx.wanted[at]]
    kinds, sizes = [ctx.kinds[at] for at in positions], [size for at in positions for size in ctx.shapes[at]]
    found = torch.ops.autolayout.region_backward(
        ctx.saved_tensors[0], grads[: len(sources)], positions, json.dumps(kinds), sizes
    )
    by_position = dict(zip(positions, found, strict=True))
    # torch asks for the structure of the arguments, in which an empty list counts as a list of tensors.
    sizes_grad = ctx.needs_input_grad[2]
    return None, [by_position.get(at) for at in range(len(ctx.wanted))], [] if sizes_grad == [] else None, None


_library = torch.library.Library("autolayout", "FRAGMENT")


def _define(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # A replay of a CUDA graph would run none of the Python that follows the weights and records the tape.
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe))
    _library.impl(name, torch.compiler.disable(function), "CompositeExplicitAutograd")
    torch.library.register_fake(f"autolayout::{name}", fake, lib=_library)


_define("region(str key, Tensor[] tensors, SymInt[] sizes) -> Tensor[]", _run, _run_fake)
_define("region_forward(str key, Tensor[] tensors, SymInt[] sizes, bool[] wanted) -> Tensor[]", _forward, _forward_fake)
_define(
    "region_backward(Tensor token, Tensor?[] grads, int[] positions, str kinds, SymInt[] sizes) -> Tensor[]",
    _backward,
    _backward_fake,
)
torch.library.register_autograd(
    "autolayout::region_forward", _differentiate, setup_context=_set_up_backward, lib=_library
)


def call_region(key: str, tensors: list[Tensor], sizes: list[int], statistics: list[Tensor]) -> list[Tensor]:
    """Run a region, write its new running statistics, and return its results. Dynamo traces this."""
    wanted = [tensor.requires_grad for tensor in tensors]
    if torch.is_grad_enabled() and any(wanted):
        results = torch.ops.autolayout.region_forward(key, tensors, sizes, wanted)[:-1]
    else:
        results = torch.ops.autolayout.region(key, tensors, sizes)
    count = len(results) - len(statistics)
    for at, statistic in enumerate(statistics):
        statistic.copy_(results[count + at])
    return results[:count]
