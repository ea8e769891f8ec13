"""Carry a saved plan's choices over to freshly traced graphs.

Node names and the cut into layers both change between versions, and with the implementations that are registered. So a
saved layer is found again by its module, its operations and the order in which they occur.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import fx

from autolayout.capture.aliasing import holds_tensors
from autolayout.capture.operators import CONVOLUTIONS
from autolayout.capture.program import info
from autolayout.layers.partition import Layer
from autolayout.layers.rules import kind
from autolayout.pipeline.records import SavedCall, SavedLayer, Traced
from autolayout.plan.records import TORCH, Choice, Choices

ANY_IMPLEMENTATION = ""  # in a Choice: whichever is the default for its layout


class Misfit(Exception):
    """The model runs other operations than those that the plan was made for."""


def _place(module: str) -> str:
    return repr(module or "the root")


class _Operations:
    """The nodes of a call's graphs, and the saved layer that each has been found to belong to."""

    def __init__(self, traced: Traced) -> None:
        self.owners: dict[fx.Node, SavedLayer] = {}
        self.order: dict[fx.Node, int] = {}
        self.active: list[fx.Node] = []  # those that read a tensor's values
        self.shape_only_kinds: set[str] = set()
        self._by_place: dict[tuple[str, str], list[fx.Node]] = defaultdict(list)
        self._layers: dict[fx.Node, Layer] = {}
        for planned in traced.programs:
            self._layers.update({node: layer for layer in planned.partition.layers for node in layer.nodes})
            analysis = planned.partition.analysis
            for node in analysis.nodes.values():
                if node.op in ("placeholder", "output") or analysis.is_fixed(node):
                    continue
                self.order[node] = len(self.order)
                if analysis.reads_metadata(node):
                    self.shape_only_kinds.add(kind(node))
                else:
                    self.active.append(node)
                    self._by_place[info(node).module, kind(node)].append(node)

    def _free_users(self, nodes: Sequence[fx.Node], op: str) -> list[fx.Node]:
        users = [user for node in nodes for user in node.users if user in self.order and user not in self.owners]
        return [user for user in users if kind(user) == op]

    def claim(self, saved: SavedLayer) -> bool:
        """Find the first unclaimed occurrence of a saved layer, and return whether all of its operations are there."""
        heads = (node for node in self._by_place[saved.module, saved.ops[0]] if node not in self.owners)
        head = next(heads, None)
        if head is None:
            return False
        chain, complete = [head], True
        self.owners[head] = saved
        for op in saved.ops[1:]:
            following = self._free_users(chain, op)
            if not following and op not in self.shape_only_kinds:  # a parallel branch starts from the layer's input
                following = self._free_users(head.all_input_nodes[:1], op)
                following = [node for node in following if self._layers[node] is self._layers[head]] or following
            if following:
                chain.append(min(following, key=self.order.__getitem__))
                self.owners[chain[-1]] = saved
            elif op not in self.shape_only_kinds:
                complete = False
        return complete


def _choice_for(layer: Layer, owners: Mapping[fx.Node, SavedLayer]) -> Choice | None:
    """Return what the saved layers that a new one overlaps amount to, or None if it overlaps none."""
    nodes = sorted(layer.nodes, key=lambda node: kind(node) not in CONVOLUTIONS)  # a convolution's choice leads
    choices = [owners[node].choice for node in nodes if node in owners]
    if not choices:
        return None
    named = [choice for choice in choices if choice.implementation != TORCH]
    if not named:
        return choices[0]
    usable = [choice for choice in named if choice.implementation in layer.matches]
    return usable[0] if usable else Choice(named[0].layout, ANY_IMPLEMENTATION)


def has_the_same_graphs(saved: SavedCall, traced: Traced) -> bool:
    """Return whether the same modules have graphs now as had them when a plan was saved."""
    graphs = {planned.program.module for planned in traced.programs if planned.partition.shown}
    return graphs == {layer.graph for layer in saved.layers}


def _check_fit(saved: SavedCall, traced: Traced, missing: Sequence[SavedLayer], extra: Sequence[fx.Node]) -> None:
    """Raise Misfit for the saved layers that were not found, and for the nodes that no saved layer accounts for.

    If other modules stay in Python now than did then, chains break and operations move in and out of graphs. Then only
    a further convolution in a module that both sides traced counts.
    """
    untraced = {entry.module for entry in traced.capture.untraced}
    if untraced != saved.untraced or not has_the_same_graphs(saved, traced):
        in_python = untraced | saved.untraced
        extra = [node for node in extra if kind(node) in CONVOLUTIONS and info(node).module not in in_python]
        known = {layer.module for layer in saved.layers if layer.ops[0] in CONVOLUTIONS}
        extra, missing = [node for node in extra if info(node).module in known], []
    if extra:
        raise Misfit(f"it has no {kind(extra[0])} like the one in {_place(info(extra[0]).module)}")
    if missing:
        raise Misfit(f"the model no longer runs its {' + '.join(missing[0].ops)} in {_place(missing[0].module)}")


def carry_over(saved: SavedCall, traced: Traced) -> list[Choices]:
    """Return the saved choices for each of a call's graphs, by the names that its layers have now.

    Where the implementation that was saved no longer matches a layer, the choice is ``ANY_IMPLEMENTATION`` in the saved
    layout. A layer that the plan knows nothing of is left out, and so is planned with the defaults.

    Raises:
        Misfit: A module that both sides traced runs other operations.
    """
    operations = _Operations(traced)
    missing = [layer for layer in saved.layers if not operations.claim(layer)]
    extra = [node for node in operations.active if node not in operations.owners and holds_tensors(node)]
    _check_fit(saved, traced, missing, extra)
    found = []
    for planned in traced.programs:
        choices = {layer.name: _choice_for(layer, operations.owners) for layer in planned.partition.shown}
        found.append({name: choice for name, choice in choices.items() if choice is not None})
    return found
