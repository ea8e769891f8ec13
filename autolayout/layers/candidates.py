"""The ways in which one layer could be computed, and the function for each."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from autolayout.capture.operators import CONVOLUTIONS
from autolayout.capture.program import Program, tensor_meta
from autolayout.core.modules import base_class
from autolayout.errors import brief, swallowed
from autolayout.layers.analysis import Analysis
from autolayout.layers.code import compile_nodes
from autolayout.layers.implementation import Implementation
from autolayout.layers.partition import Layer, Partition, inputs_of
from autolayout.layers.rules import kind
from autolayout.layers.site import Site
from autolayout.plan.records import CHANNELS_LAST, ORIGINAL, TORCH, Choice
from autolayout.weights.cache import CacheMode, WeightCache

logger = logging.getLogger(__name__)


def cut(
    program: Program,
    implementations: Sequence[Implementation],
    root: nn.Module,
    untouchable: frozenset[str] = frozenset(),
    cache_weights: CacheMode = True,
) -> Partition:
    """Cut a Program into layers, where only an implementation that accepts a chain may make it one layer.

    A ``check`` needs a layer to look at. So the graph is cut, the checks are asked, and the graph is cut again without
    those that declined, until none does.

    Args:
        program: The captured graph.
        implementations: Those to match, in order of preference.
        root: The module that the Program belongs to.
        untouchable: The paths of the modules that must stay as written.
        cache_weights: As in ``optimize``.
    """
    analysis, cache = Analysis(program, untouchable.__contains__), WeightCache(root, cache_weights)
    types = {path: base_class(module) for path, module in root.named_modules(remove_duplicate=False)}
    declined: dict[tuple[str, fx.Node], str] = {}
    while True:
        partition = Partition(analysis, implementations, types, cache_weights, declined)
        more = {}
        for layer in partition.layers:
            more.update(_wrongly_claimed(partition, layer, root, cache))
        if more.keys() <= declined.keys():
            return partition
        declined = {**declined, **more}


def _wrongly_claimed(
    partition: Partition, layer: Layer, root: nn.Module, cache: WeightCache
) -> dict[tuple[str, fx.Node], str]:
    """Return the implementations that shaped a layer although they decline it, each with its reason."""
    whole: dict[tuple[str, fx.Node], str] = {}
    modules: dict[tuple[str, fx.Node], str] = {}
    accepted = len(layer.nodes) == 1
    for name, (entry, match) in layer.matches.items():
        sets_extent = len(match.nodes) == len(layer.nodes) and not accepted
        if (
            partition.misfit(entry)
            or match.nodes[0] is not layer.nodes[0]
            or not (sets_extent or entry.matches_modules)
        ):
            continue
        reasons = [refusal(partition, layer, Choice(layout, name), root, cache) for layout in entry.layouts]
        if all(reasons):
            (modules if entry.matches_modules else whole)[name, layer.nodes[0]] = str(reasons[0])
        elif sets_extent:
            accepted = True
    return modules if accepted else {**whole, **modules}


def choices_for(layer: Layer) -> list[Choice]:
    """Return every candidate for a layer, available or not: torch's own first, then in order of preference."""
    matched = [Choice(layout, name) for name, (entry, _) in layer.matches.items() for layout in entry.layouts]
    return [
        Choice(ORIGINAL),
        Choice(CHANNELS_LAST),
        *matched,
        *(Choice(CHANNELS_LAST, name) for name in layer.declined),
    ]


def site_for(partition: Partition, layer: Layer, choice: Choice, root: nn.Module, cache: WeightCache) -> Site:
    """Return what the chosen implementation is told about a layer."""

    def is_accepted_by(name: str) -> bool:
        return refusal(partition, layer, Choice(choice.layout, name), root, cache) is None

    return Site(partition, layer, layer.matches[choice.implementation][1], choice, root, cache, is_accepted_by)


def refusal(partition: Partition, layer: Layer, choice: Choice, root: nn.Module, cache: WeightCache) -> str | None:
    """Return why a candidate cannot be used, as far as can be told without running it, or None if it can.

    Args:
        partition: The graph.
        layer: One of its layers.
        choice: The layout and the implementation.
        root: The module that the graph belongs to.
        cache: Where prepacked weights would go. Nothing is added to it.
    """
    analysis = partition.analysis
    if choice.implementation == TORCH:
        return None if choice.layout == ORIGINAL else _channels_last_refusal(partition, layer, root, cache)
    if choice.implementation not in layer.matches:
        unknown = f"{choice.implementation} is not registered, or does not match this layer"
        return layer.declined.get(choice.implementation, unknown)
    entry, match = layer.matches[choice.implementation]
    if tensor_meta(match.output) is None or choice.layout not in entry.layouts:
        return "it does not support this layout"
    if reason := partition.misfit(entry):
        return reason
    others = [node for node in layer.nodes if node not in match.nodes]
    rest = [analysis.barriers.get(node) for node in others if not analysis.reads_metadata(node)]
    if choice.layout == CHANNELS_LAST and (barrier := next(filter(None, rest), None)):
        return barrier.reason
    try:
        if entry.available and (reason := entry.available()):
            return reason
        return entry.check(site_for(partition, layer, choice, root, cache)) if entry.check else None
    except Exception as error:
        swallowed(logger, error, f"asking {entry.name} about {layer.module or 'the root module'}")
        return f"its check raised {brief(error)}"


def _channels_last_refusal(partition: Partition, layer: Layer, root: nn.Module, cache: WeightCache) -> str | None:
    """Return why torch's own operators for a layer cannot run in channels_last, or None."""
    if layer.shape_only:
        return "it does not read a tensor's memory"
    is_image = layer.output in partition.analysis.images
    if layer.barrier is None and kind(layer.nodes[0]) in CONVOLUTIONS and not is_image:
        return "its input has no batch axis"
    for name, (entry, _) in layer.matches.items():
        if entry.supersedes and refusal(partition, layer, Choice(CHANNELS_LAST, name), root, cache) is None:
            return f"{name} runs the same kernel"
    return layer.barrier.reason if layer.barrier else None


def build(
    partition: Partition, layer: Layer, choice: Choice, root: nn.Module, cache: WeightCache
) -> Callable[..., Any]:
    """Return a function from the values of a layer's inputs to its result. Prepacked weights go into ``cache``."""
    analysis = partition.analysis
    if choice.implementation == TORCH:
        return compile_nodes(analysis, layer.inputs, layer.nodes, layer.output, root)
    entry, match = layer.matches[choice.implementation]
    site = site_for(partition, layer, choice, root, cache)
    kernel = entry.build(site)
    if match.nodes == layer.nodes:
        return kernel
    # The kernel covers part of the layer. The nodes before and after it run as written.
    start = layer.nodes.index(match.nodes[0])
    before, after = layer.nodes[:start], layer.nodes[start + len(match.nodes) :]
    pieces = [(site.inputs, kernel, match.output)]
    if before:
        pieces.insert(0, _as_written(analysis, before, root))
    if after:
        pieces.append(_as_written(analysis, after, root))

    def run(*inputs: Any) -> Any:
        values = dict(zip(layer.inputs, inputs, strict=True))
        for operands, function, result in pieces:
            values[result] = function(*[values[node] for node in operands])
        return values[layer.output]

    return run


def _as_written(
    analysis: Analysis, nodes: Sequence[fx.Node], root: nn.Module
) -> tuple[tuple[fx.Node, ...], Callable[..., Any], fx.Node]:
    """Return the inputs of some nodes, a function that runs them, and the node whose value it returns."""
    inputs = inputs_of(analysis, nodes)
    return inputs, compile_nodes(analysis, inputs, nodes, nodes[-1], root), nodes[-1]
