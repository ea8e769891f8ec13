"""What an implementation is, how it finds the nodes that it replaces, and what its ``join`` is given."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from autolayout import devices
from autolayout.capture.program import info
from autolayout.layers.analysis import Analysis
from autolayout.plan.records import INFERENCE, TRAINING

DEVICES = devices.TYPES
MODES = (INFERENCE, TRAINING)
OPERATORS, NATIVE_CALLS = "operators", "native calls"  # what a training tape records of a kernel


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
        if (self.training or any(info(node).writes for node in chain)) and self._is_interrupted(chain[-1], user):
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

    @staticmethod
    def _is_interrupted(node: fx.Node, later: fx.Node) -> bool:
        """Return whether Python runs between two nodes. It could tell what was written, or saved for backward."""
        while node is not later and not (info(node).effect and not info(node).opaque):
            node = node.next
        return node is not later


@dataclass(frozen=True)
class Match:
    """The nodes that an implementation offers to compute as one layer.

    Attributes:
        nodes: The nodes, in graph order. Only the last one's result may be used outside them.
        output: The node whose result the kernel returns.
        modules: The paths of the modules that ``site.modules`` and ``site.cached`` are to refer to.
        detail: Whatever the pattern learned. ``check`` and ``build`` get it as ``site.detail``.
    """

    nodes: tuple[fx.Node, ...]
    output: fx.Node
    modules: tuple[str, ...] = ()
    detail: Any = None


@dataclass(frozen=True)
class Pattern:
    """Finds a chain by its operations rather than its module types, so functional and subclassed layers match too.

    Attributes:
        description: What it matches, in a few words.
        find: Takes the graph and a node, and returns the Match that starts at that node, or None.
    """

    description: str
    find: Callable[[GraphView, fx.Node], Match | None]


@dataclass(frozen=True)
class FusionGroup:
    """Consecutive nodes of a rewritten graph, which are to become one call.

    ``join(group)`` returns a function from the values of ``inputs`` to a sequence of the values of ``outputs``. It
    must not write to its inputs.

    Attributes:
        inputs: The nodes outside it that it reads.
        nodes: Its nodes, in order. Those that are not kernels are layout conversions, views, ``cat``, arithmetic and
            guards on sizes, or tensors that are made from sizes alone. None of those writes anything, so the joined
            kernel may simply run them.
        outputs: Those of its nodes that are read after it.
        kernels: For each node that calls a kernel, the function that the implementation's ``build`` returned.
    """

    inputs: tuple[fx.Node, ...]
    nodes: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    kernels: Mapping[fx.Node, Callable[..., Any]]


@dataclass(frozen=True)
class Implementation:
    """One way to compute some layers. ``autolayout.register`` makes these, and explains the fields."""

    name: str
    layers: tuple[type, ...] | Pattern
    build: Callable[..., Callable[..., Any]]
    layouts: tuple[str, ...]
    devices: tuple[str, ...]
    modes: tuple[str, ...]
    check: Callable[..., str | None] | None = None
    default: bool = True
    tune: Callable[..., str] | None = None
    purpose: str = "Registered by the user."
    overwrites: bool = False
    supersedes: bool = False
    unseen_us: float = 0.0
    available: Callable[[], str | None] | None = None
    join: Callable[..., Callable[..., Any]] | None = None
    converts_input: bool = False
    taped_as: str | None = None
    default_on: tuple[str, ...] = DEVICES  # the devices on which ``default`` holds
    serial: int = 0  # counts registrations; a later one is preferred

    def __repr__(self) -> str:
        if isinstance(self.layers, Pattern):
            layers = self.layers.description
        else:
            layers = " + ".join(kind.__name__ for kind in self.layers)
        return f"<{self.name}: {layers}; {', '.join((*self.layouts, *self.devices, *self.modes))}>"

    @property
    def matches_modules(self) -> bool:
        """Whether it replaces whole modules, and so may depend on their attributes, which the graph does not show."""
        return not isinstance(self.layers, Pattern)

    def match(self, graph: GraphView, head: fx.Node, types: dict[str, type]) -> Match | None:
        """Return the nodes that it would compute, starting at ``head``. ``types`` holds each module's class."""
        if isinstance(self.layers, Pattern):
            return self.layers.find(graph, head)
        for value in head.all_input_nodes:
            for match in _module_chain(graph, value, self.layers, types):
                if match.nodes[0] is head and _is_closed(graph, match, value):
                    return match
        return None


def _module_chain(graph: GraphView, value: fx.Node, chain: tuple[type, ...], types: dict[str, type]) -> list[Match]:
    """Return every sequence of module calls that starts from ``value`` and has the types of ``chain``."""
    analysis, matches = graph.analysis, []
    for call in analysis.calls.get(value, ()):
        # The exact type: a subclass may compute something else.
        if types.get(call.module) is not chain[0]:
            continue
        nodes = tuple(node for name in call.nodes if not graph.is_fixed(node := analysis.nodes[name]))
        output = analysis.nodes[call.output]
        rests = _module_chain(graph, output, chain[1:], types) if chain[1:] else [Match((), output)]
        matches += [Match(nodes + rest.nodes, rest.output, (call.module, *rest.modules)) for rest in rests if nodes]
    return matches


def _is_closed(graph: GraphView, match: Match, value: fx.Node) -> bool:
    """Return whether a chain is one uninterrupted run of the graph, from one tensor to one tensor."""
    inside, position = set(match.nodes), graph.analysis.aliasing.position
    between, node = [], match.nodes[0]
    while position[node] < position[match.nodes[-1]]:
        node = node.next
        between.append(node)
    return (
        match.output in inside
        and all(map(graph.is_free, inside))
        and all(node in inside or graph.is_fixed(node) for node in between)
        and all(node is match.output or set(node.users) <= inside for node in inside)
        and all(v in inside or v is value or graph.is_fixed(v) for node in inside for v in node.all_input_nodes)
    )
