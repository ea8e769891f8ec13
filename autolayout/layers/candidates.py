"""The ways in which one layer could be computed, and the function for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from autolayout.capture.operators import CONVOLUTIONS
from autolayout.capture.program import fact
from autolayout.layers.code import compile_nodes
from autolayout.layers.partition import Layer, Partition, inputs_of
from autolayout.layers.rules import kind
from autolayout.layers.site import Site
from autolayout.plan.records import CHANNELS_LAST, ORIGINAL, TORCH, Choice
from autolayout.runtime.weights import WeightCache


def choices_for(layer: Layer) -> list[Choice]:
    """Every candidate, available or not. A user's implementations come before the built-in ones."""
    tuned = [Choice(layout, name) for name, (entry, _) in layer.matches.items() for layout in entry.layouts]
    return [Choice(ORIGINAL), Choice(CHANNELS_LAST), *tuned]


def site_for(partition: Partition, layer: Layer, choice: Choice, root: nn.Module, cache: WeightCache) -> Site:
    return Site(partition, layer, layer.matches[choice.implementation][1], choice, root, cache)


def refusal(partition: Partition, layer: Layer, choice: Choice, root: nn.Module, cache: WeightCache) -> str | None:
    """Why a candidate cannot be used, as far as can be told without running it."""
    analysis = partition.analysis
    if choice.implementation == TORCH:
        if choice.layout == ORIGINAL:
            return None
        if layer.passive:
            return "it does not read a tensor's memory"
        if layer.barrier is None and kind(layer.nodes[0]) in CONVOLUTIONS and layer.output not in analysis.images:
            return "its input has no batch axis"
        for name, (entry, _) in layer.matches.items():
            if entry.supersedes and refusal(partition, layer, Choice(CHANNELS_LAST, name), root, cache) is None:
                return f"{name} runs the same kernel"
        return layer.barrier.reason if layer.barrier else None
    if choice.implementation not in layer.matches:
        return f"{choice.implementation} is not registered, or does not match this layer"
    entry, match = layer.matches[choice.implementation]
    if fact(match.output) is None or choice.layout not in entry.layouts:
        return "it does not support this layout"
    site = site_for(partition, layer, choice, root, cache)
    if site.device.type not in entry.devices:
        return f"it is for {' and '.join(entry.devices)} only"
    if site.mode not in entry.modes:
        return f"it is for {' and '.join(entry.modes)} only"
    rest = [
        analysis.barriers.get(node) for node in layer.nodes[len(match.nodes) :] if not analysis.reads_metadata(node)
    ]
    if choice.layout == CHANNELS_LAST and (barrier := next(filter(None, rest), None)):
        return barrier.reason
    try:
        return entry.check(site) if entry.check else None
    except Exception as error:
        return f"its check raised {type(error).__name__}: {error}"


def build(
    partition: Partition, layer: Layer, choice: Choice, root: nn.Module, cache: WeightCache
) -> Callable[..., Any]:
    """A function from the layer's inputs to its output."""
    analysis = partition.analysis
    if choice.implementation == TORCH:
        return compile_nodes(analysis, layer.inputs, layer.nodes, layer.output, root)
    entry, match = layer.matches[choice.implementation]
    site = site_for(partition, layer, choice, root, cache)
    kernel = entry.build(site)
    rest = layer.nodes[len(match.nodes) :]
    if not rest:
        return kernel
    later = inputs_of(analysis, rest)
    finish = compile_nodes(analysis, later, rest, layer.output, root)

    def run(*inputs: Any) -> Any:
        values = dict(zip(layer.inputs, inputs, strict=True))
        values[match.output] = kernel(*[values[node] for node in site.inputs])
        return finish(*[values[node] for node in later])

    return run
