"""What the native implementations share: registration, reasons to decline, and the layer that inference builds."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import fx

from autolayout.capture.program import TensorMeta, info, tensor_meta, values_in
from autolayout.implementations.native import abi, library
from autolayout.implementations.native.planner import views
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.region import Region, RegionStep
from autolayout.implementations.patterns.epilogue import NO_EPILOGUE, Epilogue, activation_at, is_number
from autolayout.implementations.patterns.fused import needs_cache
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.implementations.registry import register
from autolayout.layers.implementation import NATIVE_CALLS, FusionGroup, GraphView, Match, Pattern
from autolayout.layers.rules import PICKS_OTHER_PIXELS, argument, kind
from autolayout.layers.site import Site
from autolayout.plan.records import INFERENCE, TRAINING
from autolayout.weights.prepacked import PrepackedWeight

# Timed alone, a layer pays for a call from Python and a fresh result. Inside a region it pays for neither, and a layer
# of another kind in its place would cut the region in two.
_SAVED_BY_JOINING_US = 40.0
FEWEST_FLOATS = 1 << 15  # in a smaller tensor, an autograd Function costs more than one pass saves


class NativeLayer:
    """The kernel of one layer in inference. It can be planned alone, or as a step of a longer region.

    Args:
        site: Where it runs.
        plan: See ``RegionStep.plan``. Its operands are the site's inputs.
        prepacked: Where its weights come from, if it has any.
        ignores_layout: Whether torch's own operators for it are as good in channels_last, should they have to run.
        uncached: Computes it from the inputs while it has no prepacked weight, better than torch's operators would.
    """

    def __init__(
        self,
        site: Site,
        plan: Callable[..., Any],
        prepacked: PrepackedWeight | None = None,
        ignores_layout: bool = False,
        uncached: Callable[..., Any] | None = None,
    ) -> None:
        self.plan, self.prepacked = plan, prepacked
        uncached = uncached or (site.uncached if ignores_layout else site.through_torch)
        # Not a method: a Region that held this object would make a cycle, and delay freeing the weights.
        self.through_torch = functools.partial(_through_torch, site, prepacked, uncached)
        self._inputs, self._section = len(site.inputs), site.cache_section
        self._dtype = site.output.dtype

    def step(self, operands: tuple[int, ...]) -> RegionStep:
        """Return it as a step that takes the values with these numbers."""
        return RegionStep(operands, self.plan, self.through_torch, self.prepacked, self._section, self._dtype)

    @functools.cached_property
    def _alone(self) -> Region:
        return Region(self._inputs, [self.step(tuple(range(self._inputs)))], [self._inputs])

    def __call__(self, *inputs: Any) -> Any:
        return self._alone(*inputs)[0]


def _through_torch(
    site: Site, prepacked: PrepackedWeight | None, uncached: Callable[..., Any], *inputs: Any
) -> torch.Tensor:
    if prepacked is not None and prepacked.value is None:
        return uncached(*inputs)
    return site.through_torch(*inputs)


def join(group: FusionGroup) -> Region:
    """Return one kernel for neighbouring native layers, and for the views and sizes between them."""
    numbers = {node: index for index, node in enumerate((*group.inputs, *group.nodes))}
    steps = []
    for node in group.nodes:
        kernel = group.kernels.get(node)
        if isinstance(kernel, NativeLayer):
            steps.append(kernel.step(tuple(numbers[operand] for operand in node.args)))  # type: ignore[index]
        else:
            steps.append(views.step_for(node, tuple(numbers[operand] for operand in node.all_input_nodes)))
    return Region(len(group.inputs), steps, [numbers[node] for node in group.outputs])


def needs_float32(tensors: Iterable[TensorMeta | None]) -> str | None:
    """Return the reason to decline a layer unless all its tensors are float32."""
    return None if all(meta is None or meta.dtype == torch.float32 for meta in tensors) else "it is for float32 only"


def in_float32(site: Site) -> TensorMeta:
    """Return a site's result as the kernels compute it."""
    return dataclasses.replace(site.output, dtype=torch.float32)


def too_small(site: Site) -> str | None:
    """Return the reason to decline a layer that only moves data, if it moves too little to repay a Function."""
    if max(math.prod(site.input.shape), math.prod(site.output.shape)) < FEWEST_FLOATS:
        return "the tensor is too small to gain"
    return None


def too_large(geometry: Geometry) -> str | None:
    """Return the reason to decline a window that the kernels cannot walk."""
    if math.prod(geometry.kernel) > abi.MOST_WINDOW_TAPS or max(geometry.kernel) > abi.LONGEST_KERNEL:
        return f"its kernel has more than {abi.MOST_WINDOW_TAPS} taps, or more than {abi.LONGEST_KERNEL} along one axis"
    return None


def check(site: Site, any_rank: bool = False, masks: Collection[Any] = ()) -> str | None:
    """Return the reason to decline a site in inference, or None. ``masks`` lists the nodes that may hold booleans."""
    nodes = {value for node in site.nodes for value in (node, *node.all_input_nodes)}
    values = [value for node in nodes if node not in masks for value in values_in(info(node).value)]
    # Under autocast the kernels still compute in float32, and a result is rounded only where it leaves them.
    if reason := needs_float32(meta for meta in values if isinstance(meta, TensorMeta) and meta.dtype != site.autocast):
        return reason
    if not (any_rank or 2 <= len(site.input.shape) <= 5):
        return "it is for tensors with 2 to 5 axes"
    has_weights = any(tensor_meta(node) and node not in site.nodes and node not in site.inputs for node in nodes)
    return needs_cache(site) if has_weights else None


def add(name: str, pattern: Pattern, build: Callable[[Site], NativeLayer], purpose: str, **options: Any) -> None:
    """Register a native implementation for inference."""
    options.setdefault("check", check)
    register(
        name,
        pattern,
        build,
        devices="cpu",
        modes=INFERENCE,
        available=library.why_unavailable,
        join=join,
        unseen_us=-_SAVED_BY_JOINING_US,
        purpose=purpose,
        **options,
    )


add_training = functools.partial(
    register, devices="cpu", modes=TRAINING, available=library.why_unavailable, taped_as=NATIVE_CALLS
)


def activation_of(graph: GraphView, node: fx.Node, value: object) -> Epilogue | None:
    """Return the activation that a node applies to ``value``, or None if it is not one that the kernels have."""
    if not isinstance(value, fx.Node) or node in graph.barriers:
        return None
    if kind(node) in ("clamp", "clip") and node.all_input_nodes == [value] and "out" not in node.kwargs:
        low, high = argument(node, 1, "min"), argument(node, 2, "max")
        limits = -math.inf if low is None else low, math.inf if high is None else high
        if not all(is_number(limit) and not math.isnan(limit) for limit in limits):
            return None
        return Epilogue(activation="hardtanh", parameters=tuple(map(float, limits)))
    epilogue = activation_at(graph, node, value)
    return epilogue if epilogue is not None and epilogue.activation in abi.ACTIVATIONS else None


def take_activation(graph: GraphView, nodes: list[fx.Node]) -> Epilogue:
    """Append to ``nodes`` the activation that follows them, if there is one, and return it."""
    user = graph.follow(nodes)
    epilogue = activation_of(graph, user, nodes[-1]) if user is not None and tensor_meta(user) else None
    if user is None or epilogue is None:
        return NO_EPILOGUE
    nodes.append(user)
    return epilogue


def find_operator(planners: dict[str, Callable[..., Any]], graph: GraphView, node: fx.Node) -> Match | None:
    """Match a node that takes one image and no weights, if ``planners`` has a function of its name and signature."""
    planner, x = planners.get(kind(node)), node.args[0] if node.args else None
    if graph.training or planner is None or x not in graph.images or not tensor_meta(node):
        return None
    if graph.barriers.get(node) not in (None, PICKS_OTHER_PIXELS):  # moves.py declines the sizes at which it would
        return None
    if any(graph.is_fixed(value) or (value is not x and tensor_meta(value)) for value in node.all_input_nodes):
        return None
    try:
        inspect.signature(planner).bind(None, *node.args, **node.kwargs)
    except TypeError:
        return None
    return Match((node,), node, detail=planner)


def operator_plan(planner: Callable[..., Any], node: fx.Node) -> Callable[..., Any]:
    """Return a ``RegionStep.plan`` that calls a planner with a Builder and then the node's own arguments."""
    arguments = views.argument_maker(node)

    def plan(builder: Builder, weights: None, *inputs: Any) -> Any:
        (x, *args), kwargs = arguments(inputs)
        return planner(builder, builder.operand(x), *args, **kwargs)

    return plan


def build_operator(site: Site) -> NativeLayer:
    """Return the layer for a match of ``find_operator``."""
    return NativeLayer(site, operator_plan(site.detail, site.nodes[0]))
