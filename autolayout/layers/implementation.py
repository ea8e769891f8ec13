"""What an implementation is, and how it finds the nodes that it replaces."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from autolayout import devices
from autolayout.layers.graph_view import GraphView
from autolayout.plan.records import INFERENCE, TRAINING

DEVICES = devices.TYPES
MODES = (INFERENCE, TRAINING)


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
    """Return whether a chain is one uninterrupted stretch of the graph, from one tensor to one tensor."""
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
