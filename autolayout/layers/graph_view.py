"""The graph as a pattern sees it while the graph is being cut into layers."""

from __future__ import annotations

import bisect

from torch import fx

from autolayout.layers.analysis import Analysis


class GraphView:
    """What a pattern's ``find`` may ask about the graph.

    Attributes:
        training: Whether the graph was recorded with gradients enabled.
        images: The nodes whose result is a batch of images, with channels on its second axis.
        barriers: The nodes that need the original layout when torch runs them, each with the reason.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.training, self.images, self.barriers = analysis.training, analysis.images, analysis.barriers
        self.claimed: set[fx.Node] = set()  # already part of a layer
        self.reserved: set[fx.Node] = set()  # where a chain of module types starts, so no pattern may run over it

    def is_fixed(self, node: fx.Node) -> bool:
        """Return whether a value comes from the model, as a weight or a buffer does, rather than from the call."""
        return self.analysis.is_fixed(node)

    def is_constant(self, value: object) -> bool:
        """Return whether an argument is a literal, or comes from the model and is never written by the graph."""
        return self.analysis.is_constant(value)

    def is_free(self, node: fx.Node) -> bool:
        """Return whether an implementation may still take a node over."""
        barrier = self.barriers.get(node)
        return node not in self.claimed and not (barrier and barrier.final)

    def follow(self, chain: list[fx.Node]) -> fx.Node | None:
        """Return the node that could extend a chain, or None.

        That is the only user of the chain's result, provided that nothing writes to the chain's inputs in between.
        The whole chain can then be computed at that user's place in the graph.
        """
        aliasing = self.analysis.aliasing
        if len(chain[-1].users) != 1 or chain[-1] in self.analysis.settled:
            return None
        user = next(iter(chain[-1].users))
        if not self.is_free(user) or user in self.reserved:
            return None
        for node in chain:
            for value in node.all_input_nodes:
                if value in chain or value not in aliasing.group:
                    continue
                writes = sorted(aliasing.group[value].writes)
                if bisect.bisect(writes, aliasing.position[node]) != bisect.bisect_left(
                    writes, aliasing.position[user]
                ):
                    return None
        return user
