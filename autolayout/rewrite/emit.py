"""Build the rewritten graph: swap implementations in, and convert tensors on the borders of regions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from autolayout.capture.interruptions.nodes import Interruption
from autolayout.capture.program import expect, info, tensor_meta
from autolayout.core.layout import channels_last, to_channels_last, to_layout
from autolayout.layers import candidates, rules
from autolayout.layers.code import Named, copy_node, with_ancestors
from autolayout.layers.partition import Layer, Partition
from autolayout.plan.records import AS_WRITTEN, CHANNELS_LAST, ORIGINAL, TORCH, Choice, Choices
from autolayout.rewrite import fusion, growing_cats, taping
from autolayout.weights.cache import CacheMode, Section, WeightCache

_TO_CHANNELS_LAST = Named("to_channels_last", to_channels_last)
_TO_LAYOUT = Named("to_layout", to_layout)


@dataclass(frozen=True)
class Conversion:
    """A conversion that moves data at the sample's shapes. The others only check strides."""

    value: fx.Node
    to: str
    layer: Layer  # the one that needs it


@dataclass(frozen=True)
class Emitted:
    """A rewritten graph, with the cache that it reads and the conversions that it makes."""

    graph: fx.Graph  # each node's meta["layer"] names the layer that it belongs to
    cache: WeightCache
    conversions: list[Conversion]


class _Graph(fx.Graph):
    """A graph whose guards, writes and refresh of the weights survive fx's dead-code pass."""

    def eliminate_dead_code(self, is_impure_node: Callable[[fx.Node], bool] | None = None) -> bool:
        is_impure = is_impure_node or fx.Node.is_impure
        return super().eliminate_dead_code(lambda node: node.meta.get("has_effect", False) or is_impure(node))


def _has_effect(node: fx.Node) -> bool:
    meta = info(node)
    return bool(meta.writes or meta.random or meta.opaque or meta.effect) or node.target is expect


def _passed_through(node: fx.Node) -> fx.Node | None:
    """Return the input that a node may have returned as it is, as ``contiguous`` and ``to`` do, or None."""
    meta = info(node)
    if meta.writes or meta.opaque or not meta.aliases:
        return None
    source, result = node.all_input_nodes[meta.aliases[0]], tensor_meta(node)
    return source if result is not None and result.whole and result == tensor_meta(source) else None


def _handed_out(graph: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
    """Return the tensors that both the graph and other code use, and the nodes that only pass them on.

    Other code can ask for such a tensor's gradient, with a hook, ``retain_grad`` or ``torch.autograd.grad``. It would
    miss the part from later layers if those read another copy.
    """
    tensors, passing = set(), set()
    for node in graph.nodes:
        if not any(user.op == "output" or info(user).opaque or info(user).hands_out for user in node.users):
            continue
        names = [node]
        while (source := _passed_through(names[-1])) is not None:
            names.append(source)
        if tensor_meta(node) is not None and any(len(name.users) > 1 for name in names):
            tensors.update(names)
            passing.update(names[:-1])
    return tensors, passing


class _Emitter:
    def __init__(self, partition: Partition, root: nn.Module, cache: WeightCache) -> None:
        self.partition, self.analysis, self.root, self.cache = partition, partition.analysis, root, cache
        self.graph = _Graph()
        self.forms: dict[fx.Node, dict[str, fx.Node]] = {}  # the form in which a value was made comes first
        self.conversions: list[Conversion] = []
        handed_out, self.passing = _handed_out(partition.program.graph) if self.analysis.training else (set(), set())
        # These go back to the original layout at once, and later layers use them only by way of that copy.
        self.settled = self.analysis.settled | handed_out

    def moves_data(self, value: fx.Node) -> bool:
        """Return whether converting a value changes where its elements lie, at the sample's shapes."""
        meta = tensor_meta(value)
        if meta is None or value not in self.analysis.images:
            return False
        target = channels_last(len(meta.shape))
        return [d for d in meta.order if meta.shape[d] > 1] != [d for d in target if meta.shape[d] > 1]

    def convert(self, value: fx.Node, source: fx.Node, layout: str, layer: Layer, counts: bool = True) -> fx.Node:
        """Return a node that gives ``source``, the emitted form of ``value``, in a layout."""
        meta = tensor_meta(value)
        if meta is None or len(meta.shape) < 2 or (layout == CHANNELS_LAST and value not in self.analysis.images):
            return source
        if counts and self.moves_data(value):
            self.conversions.append(Conversion(value, layout, layer))
        if layout == CHANNELS_LAST:
            return self.graph.create_node("call_function", _TO_CHANNELS_LAST, (source,), name="to_channels_last")
        return self.graph.create_node("call_function", _TO_LAYOUT, (source, meta.order), name="to_original")

    def operand(self, value: fx.Node, layout: str, layer: Layer) -> fx.Node:
        """Return a value in the layout that a layer needs, converting it the first time."""
        if self.analysis.is_fixed(value):
            return self.constant(value)
        forms, made = self.forms[value], self.as_made(value)
        if layer.shape_only or value in layer.nodes:
            return made
        if layout not in forms:
            forms[layout] = self.convert(value, made, layout, layer)
        return forms[layout]

    def constant(self, value: fx.Node) -> fx.Node:
        """Return an attribute, or a value that is computed from attributes alone."""
        if value not in self.forms:
            for node in with_ancestors(self.analysis, [value]):
                if node not in self.forms:
                    self.forms[node] = {ORIGINAL: copy_node(self.graph, node, lambda v: self.forms[v][ORIGINAL])}
        return self.forms[value][ORIGINAL]

    def as_made(self, value: fx.Node) -> fx.Node:
        return next(iter(self.forms[value].values()))

    def kernel(self, layer: Layer, choice: Choice) -> fx.Node:
        """Add the call of a layer's implementation."""
        kernel = Named(choice.implementation, candidates.build(self.partition, layer, choice, self.root, self.cache))
        converts_input = getattr(layer.matches[choice.implementation][0], "converts_input", False)
        operands = []
        for position, value in enumerate(layer.inputs):
            if position == 0 and converts_input:
                operands.append(self.as_made(value))
            else:
                operands.append(self.operand(value, choice.layout, layer))
        result = self.graph.create_node("call_function", kernel, tuple(operands), name=layer.output.name)
        fusion.offer(result, self.partition, layer, choice, self.root, self.cache)
        return result

    def layer(self, layer: Layer, choice: Choice) -> None:
        """Add one layer, with the conversions before and after it."""
        if layer.nodes[0] in self.passing:
            choice = AS_WRITTEN
        layout, output = choice.layout, layer.output
        if choice.implementation == TORCH:
            for node in layer.nodes:
                self.forms[node] = {layout: copy_node(self.graph, node, lambda v: self.operand(v, layout, layer))}
            result = self.forms[output][layout]
            if isinstance(result.target, Interruption):
                result.target = Named(result.target.__name__, result.target.bound_to(self.root))
        else:
            result = self.kernel(layer, choice)
            if layout == ORIGINAL:
                result = self.convert(output, result, ORIGINAL, layer, counts=False)
        if layout == CHANNELS_LAST and (choice.reconvert or rules.kind(output) in rules.NEW_AXES):
            result = self.convert(output, result, CHANNELS_LAST, layer, counts=choice.reconvert)
        if layout == CHANNELS_LAST and output in self.settled:
            layout, result = ORIGINAL, self.convert(output, result, ORIGINAL, layer)
        self.forms[output] = {layout: result}
        self.forget_written(layer)

    def forget_written(self, layer: Layer) -> None:
        """Drop the converted copies of whatever a layer may have written, since they are out of date."""
        for value in (value for node in layer.nodes for value in node.all_input_nodes):
            group = self.analysis.aliasing.group.get(value)
            if group is not None and group.shared_write and any(node in group.writers for node in layer.nodes):
                for member in group.members:
                    if ORIGINAL in self.forms.get(member, ()):
                        self.forms[member] = {ORIGINAL: self.forms[member][ORIGINAL]}


def _add_refresh(graph: fx.Graph, section: Section) -> fx.Node:
    node = graph.create_node("call_function", Named("refresh_weights", section))
    node.meta["has_effect"] = True
    return node


def emit(
    partition: Partition, choices: Choices, root: nn.Module, cache_weights: CacheMode = True, joins: bool = True
) -> Emitted:
    """Return the graph for a plan.

    Args:
        partition: The Program, cut into layers.
        choices: A legal plan. Layers that it leaves out stay as written.
        root: The module that the Program belongs to, from which the graph reads its weights.
        cache_weights: True, False or ``"frozen"``.
        joins: Whether neighbouring kernels become one call, where their implementations offer that.
    """
    emitter = _Emitter(partition, root, WeightCache(root, cache_weights))
    graph = emitter.graph
    for node in partition.program.graph.find_nodes(op="placeholder"):
        emitter.forms[node] = {ORIGINAL: graph.placeholder(node.name)}
    refreshes = [_add_refresh(graph, emitter.cache.sections[0])]
    last: Any = refreshes[0]
    for layer in partition.layers:
        emitter.layer(layer, choices.get(layer.name, AS_WRITTEN))
        while last.next.op != "root":
            last = last.next
            last.meta.update(layer=layer.name, has_effect=any(map(_has_effect, layer.nodes)))
        if any(info(node).opaque for node in layer.nodes):  # it may write to a later layer's weights, or move them
            last = _add_refresh(graph, emitter.cache.start_section())
            refreshes.append(last)
    for refresh, section in zip(refreshes, emitter.cache.sections, strict=True):
        if not section.weights:
            graph.erase_node(refresh)
    if partition.analysis.training:
        growing_cats.extend_earlier_cats(graph, partition, choices)
    if joins:
        fusion.join_all(graph, partition)
        taping.join_all(graph, partition, choices, root)
    return Emitted(graph, emitter.cache, emitter.conversions)
