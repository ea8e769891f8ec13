"""Cut a Program into layers: single operations, and the chains that an implementation can compute at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from autolayout.capture.aliasing import holds_tensors
from autolayout.capture.operators import CONVOLUTIONS
from autolayout.capture.program import info, tensor_meta
from autolayout.layers.analysis import Analysis
from autolayout.layers.implementation import GraphView, Implementation, Match
from autolayout.layers.rules import Barrier, kind
from autolayout.plan.records import INFERENCE, TRAINING, Value
from autolayout.weights.cache import CacheMode


@dataclass(frozen=True, eq=False)
class Layer:
    """One operation, or a chain of them, which gets one layout and one implementation.

    Attributes:
        nodes: Its nodes, in graph order.
        output: The node whose value later layers read.
        inputs: The values that it takes from the call. It reads attributes and constants where they are.
        matches: By name, each implementation that could compute it or a part of it, with its Match.
        barrier: Why torch's own operators for it need the original layout, or None.
        shape_only: Whether it reads only sizes and numbers, and so takes its inputs in whichever layout they come.
        declined: By name, why each implementation that would have made a longer layer here did not.
    """

    nodes: tuple[fx.Node, ...]
    output: fx.Node
    inputs: tuple[fx.Node, ...]
    matches: dict[str, tuple[Implementation, Match]]
    barrier: Barrier | None
    shape_only: bool
    declined: dict[str, str]

    @property
    def name(self) -> str:
        """The name of its first node, which plans know it by."""
        return self.nodes[0].name

    @property
    def module(self) -> str:
        """The path of the module that ran its first node."""
        return info(self.nodes[0]).module

    @property
    def is_convolution(self) -> bool:
        return any(kind(node) in CONVOLUTIONS for node in self.nodes)


def inputs_of(analysis: Analysis, nodes: Sequence[fx.Node]) -> tuple[fx.Node, ...]:
    """Return the values from the call that some nodes read, in the order of first use."""
    inside = set(nodes)
    used = (value for node in nodes for value in node.all_input_nodes)
    return tuple(dict.fromkeys(value for value in used if value not in inside and not analysis.is_fixed(value)))


class Partition:
    """A Program's layers, in the order in which they run.

    ``candidates.cut`` makes one. It also finds the ``declined`` matches, which may not decide where a layer ends.
    """

    def __init__(
        self,
        analysis: Analysis,
        implementations: Sequence[Implementation],
        types: dict[str, type],
        cache_weights: CacheMode = True,
        declined: Mapping[tuple[str, fx.Node], str] | None = None,
    ) -> None:
        self.program, self.analysis, self.cache_weights = analysis.program, analysis, cache_weights
        self._declined = declined or {}
        graph = GraphView(analysis)
        for entry in implementations:
            if entry.matches_modules:
                starts = [node for node in analysis.nodes.values() if self._may_claim(entry, node)]
                graph.reserved.update([node for node in starts if entry.match(graph, node, types)])
        layers = [
            self._layer(graph, node, implementations, types)
            for node in analysis.nodes.values()
            if node.op != "placeholder" and not analysis.is_fixed(node) and node not in graph.claimed
        ]
        self.layers = sorted(layers, key=lambda layer: analysis.aliasing.position[layer.nodes[-1]])
        self.shown = [layer for layer in self.layers if not layer.shape_only and layer.output.op != "output"]
        self.by_name = {layer.name: layer for layer in self.layers}
        self.producer = {layer.output: layer for layer in self.layers}
        self.consumers: dict[fx.Node, list[Layer]] = {}
        self._last_user: dict[object, Layer] = {}
        for layer in self.layers:
            for value in layer.inputs:
                self._last_user[analysis.aliasing.group.get(value)] = layer
                if not layer.shape_only:
                    self.consumers.setdefault(value, []).append(layer)

    def misfit(self, entry: Implementation) -> str | None:
        """Return why an implementation is not for this graph's device or mode, or None if it is."""
        if self.program.conditions.device_type not in entry.devices:
            return f"it is for {' and '.join(entry.devices)} only"
        if (TRAINING if self.analysis.training else INFERENCE) not in entry.modes:
            return f"it is for {' and '.join(entry.modes)} only"
        return None

    def _for_device(self, entry: Implementation) -> Implementation:
        if entry.default and self.program.conditions.device_type not in entry.default_on:
            return dataclasses.replace(entry, default=False)
        return entry

    def _may_claim(self, entry: Implementation, head: fx.Node) -> bool:
        return self.misfit(entry) is None and (entry.name, head) not in self._declined

    def _layer(
        self, graph: GraphView, head: fx.Node, implementations: Sequence[Implementation], types: dict[str, type]
    ) -> Layer:
        """Claim the layer that starts at ``head``: the longest match, or the node alone."""
        analysis = self.analysis
        by_pattern = {id(entry.layers): entry for entry in implementations}  # many share one, and matching is slow
        found = {key: entry.match(graph, head, types) for key, entry in by_pattern.items() if graph.is_free(head)}
        matched = [(entry, match) for entry in implementations if (match := found.get(id(entry.layers))) is not None]
        claims = [(entry, match) for entry, match in matched if self._may_claim(entry, head)]
        longest = max((match for _, match in claims), key=lambda match: len(match.nodes), default=Match((head,), head))
        # A chain of modules sets the extent, so that a longer pattern cannot hide the layers that follow it.
        longest = next((match for entry, match in claims if entry.matches_modules), longest)
        matches, declined = {}, {}
        for entry, match in matched:
            if longest.nodes[: len(match.nodes)] == match.nodes:
                matches[entry.name] = self._for_device(entry), match
            elif reason := self.misfit(entry) or self._declined.get((entry.name, head)):
                declined[entry.name] = reason
        matches = {**self._inner_matches(graph, longest, implementations, types), **matches}
        matches = {entry.name: matches[entry.name] for entry in implementations if entry.name in matches}
        graph.claimed.update(longest.nodes)
        active = [node for node in longest.nodes if not analysis.reads_metadata(node)]
        barrier = next((analysis.barriers[node] for node in active if node in analysis.barriers), None)
        inputs = inputs_of(analysis, longest.nodes)
        return Layer(longest.nodes, longest.output, inputs, matches, barrier, not active, declined)

    def _inner_matches(
        self, graph: GraphView, whole: Match, implementations: Sequence[Implementation], types: dict[str, type]
    ) -> dict[str, tuple[Implementation, Match]]:
        """Return the matches of a convolution that a pattern took along with what precedes it, such as a resize.

        That convolution keeps its own kernels as candidates, in case the longer pattern loses.
        """
        found = {}
        for index, node in enumerate(whole.nodes):
            is_fed = index > 0 and whole.nodes[index - 1] in node.all_input_nodes
            if not is_fed or whole.modules or kind(node) not in CONVOLUTIONS:
                continue
            for entry in implementations:
                match = None if self.misfit(entry) else entry.match(graph, node, types)
                if match is not None and whole.nodes[index : index + len(match.nodes)] == match.nodes:
                    found[entry.name] = self._for_device(entry), match
        return found

    def owns(self, layer: Layer, value: fx.Node) -> bool:
        """Return whether a layer may overwrite one of its inputs, because nothing else can see that memory again."""
        groups = self.analysis.aliasing.group
        group, meta = groups.get(value), tensor_meta(value)
        if self.analysis.training or group is None or meta is None or value not in layer.inputs:
            return False
        alone = all(other is value or groups.get(other) is not group for other in layer.inputs)
        alone = alone and not any(map(self.analysis.is_fixed, group.members))
        return alone and meta.whole and not (group.external or group.shared_write) and self._last_user[group] is layer

    def values(self, cost: Callable[[fx.Node], tuple[float, float]] = lambda value: (0.0, 0.0)) -> list[Value]:
        """Return the tensors between layers, as the planner takes them.

        Args:
            cost: Takes a value, and returns the microseconds for converting it into channels_last and out of it.
        """
        values = []
        for node, consumers in self.consumers.items():
            if not holds_tensors(node):
                continue
            producer = self.producer[node].name if node in self.producer else None
            names = tuple(layer.name for layer in consumers)
            meta = tensor_meta(node)
            # A tuple of tensors cannot be converted, and a slice cannot be given its place in its base again.
            enter, leave = cost(node) if meta else (None, None)
            leave = leave if meta and meta.whole else None
            if node in self.analysis.settled:
                values += [Value(producer, (None,), enter, leave), Value(None, names, enter, leave)]
            else:
                values.append(Value(producer, names, enter, leave))
        return values
