"""Join neighbouring kernels of an emitted graph into one call, where their implementations offer that."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from autolayout import devices
from autolayout.capture.operators import names
from autolayout.capture.program import TensorMeta, expect, info, outline, tensor_meta, values_in
from autolayout.capture.scalars import on_scalars
from autolayout.layers.code import Named
from autolayout.layers.implementation import FusionGroup
from autolayout.layers.partition import Layer, Partition
from autolayout.layers.rules import CASTS, SIZE_READS, VIEWS, kind
from autolayout.plan.records import Choice
from autolayout.weights.cache import WeightCache

_CATS = names("cat concat")
_MOVES = _CATS | VIEWS | names("contiguous")
_ARITHMETIC_HOMES = ("_operator", "math")
_ARITHMETIC = (expect, outline, on_scalars, max, min, int, float, bool, len, abs, round)


def offer(
    node: fx.Node, partition: Partition, layer: Layer, choice: Choice, root: nn.Module, cache: WeightCache
) -> None:
    """Note on a kernel's node how its implementation joins it with its neighbours, if it does."""
    entry, match = layer.matches[choice.implementation]
    if entry.join is not None and match.nodes == layer.nodes:
        node.meta["join"] = entry.join


def join_all(graph: fx.Graph, partition: Partition) -> None:
    """Replace each stretch of kernels that share a ``join`` function with one call."""
    members: dict[fx.Node, None] = {}
    join, from_sizes = None, _made_from_sizes(partition)
    for node in list(graph.nodes):
        own = node.meta.get("join")
        if own is not None and join in (None, own):
            members[node], join = None, own
        elif (
            own is None
            and node.op != "placeholder"
            and (node.name in from_sizes or may_follow(node, members, partition))
        ):
            members[node] = None
        elif own is not None or not (may_run_first(node, members, partition) or _is_apart(node, members, partition)):
            _replace(graph, list(members), join, partition)
            members, join = {node: None} if own else {}, own


def _is_on_the_host(value: object) -> bool:
    return isinstance(value, TensorMeta) and devices.of(value.device).is_host


def _made_from_sizes(partition: Partition) -> set[str]:
    """Return the names of the tensors that depend on sizes alone, and that nothing writes to or hands out."""
    analysis, found = partition.analysis, set[str]()
    for node in () if analysis.training else analysis.nodes.values():
        results, group = values_in(info(node).value), analysis.aliasing.group.get(node)
        if group is None or group.external or group.writes or not all(map(_is_on_the_host, results)):
            continue
        is_pure = not (info(node).random or info(node).effect or "empty" in kind(node))
        if is_pure and all(v.name in found or type(info(v).value) in (int, float) for v in node.all_input_nodes):
            found.add(node.name)
    return found


def _is_harmless(layer: Layer) -> bool:
    return not any(info(node).writes or info(node).effect or info(node).opaque for node in layer.nodes)


def _is_idle_cast(node: fx.Node, layer: Layer) -> bool:
    """Return whether a node is a cast that returns its input, whatever strides that has."""
    if kind(node) not in CASTS or len(layer.nodes) > 1 or not node.kwargs.keys() <= {"dtype", "device"}:
        return False
    cast = layer.output
    return info(cast).aliases[:1] == (0,) and tensor_meta(cast) == tensor_meta(cast.args[0]) and len(cast.args) < 4


def _ends_a_stretch(node: fx.Node) -> bool:
    """Return whether a node makes a tensor, or converts one that a kernel or a ``cat`` could make in that layout."""
    made = node.all_input_nodes[0] if kind(node) in ("to_channels_last", "to_layout") else node
    return "join" in made.meta or kind(made) in _CATS


def may_follow(node: fx.Node, members: dict[fx.Node, None], partition: Partition) -> bool:
    """Return whether a node that is no kernel may lie inside a stretch."""
    if kind(node) == "to_channels_last":
        return True
    layer = partition.by_name.get(node.meta.get("layer", ""))
    if layer is None or not any(value in members for value in node.all_input_nodes):
        return False
    if kind(node) == "to_layout":
        return True
    if not _is_harmless(layer) or "out" in node.kwargs:
        return False
    if not layer.shape_only:
        is_free = layer.barrier is None or not layer.barrier.final
        return is_free and (kind(node) in _MOVES or _is_idle_cast(node, layer))
    return is_arithmetic_on_sizes(node)


def is_arithmetic_on_sizes(node: fx.Node) -> bool:
    """Return whether a node that reads no tensor's values depends on its arguments alone, and so can be run once."""
    return (
        kind(node) in SIZE_READS
        or node.target in _ARITHMETIC
        or getattr(node.target, "__module__", "") in _ARITHMETIC_HOMES
    )


def may_run_first(node: fx.Node, members: dict[fx.Node, None], partition: Partition) -> bool:
    """Return whether a node in the midst of a stretch can stay outside it, and run before it."""
    if any(value in members for value in node.all_input_nodes):
        return False
    layer = partition.by_name.get(node.meta.get("layer", ""))
    return node.op == "get_attr" or (layer is not None and layer.shape_only and _is_harmless(layer))


def _is_apart(node: fx.Node, members: dict[fx.Node, None], partition: Partition) -> bool:
    """Return whether a node is an operator of torch's that reads nothing of a stretch, and only makes its result."""
    layer = partition.by_name.get(node.meta.get("layer", ""))
    if layer is None or isinstance(node.target, Named) or node.op not in ("call_function", "call_method"):
        return False
    if any(member.target is expect for member in members):  # it may raise at the sizes that such a guard refuses
        return False
    is_pure = _is_harmless(layer) and not any(info(each).random for each in layer.nodes)
    return is_pure and not any(value in members for value in node.all_input_nodes)


def _replace(graph: fx.Graph, nodes: list[fx.Node], join: Callable[..., Any] | None, partition: Partition) -> None:
    """Put one call in the place of some nodes. Views after the last kernel are left where they are."""
    while nodes and not _ends_a_stretch(nodes[-1]):
        nodes.pop()
    kernels = [node for node in nodes if "join" in node.meta]
    if join is None or len(nodes) < 2 or not kernels:
        return
    inside = set(nodes)
    inputs = tuple(dict.fromkeys(value for node in nodes for value in node.all_input_nodes if value not in inside))
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    # The joined kernel gets a graph of its own, because these nodes are about to be erased.
    own = fx.Graph()
    copies = {value: own.placeholder(value.name) for value in inputs}
    for node in nodes:
        copies[node] = own.node_copy(node, copies.__getitem__)
    group = FusionGroup(
        tuple(copies[value] for value in inputs),
        tuple(copies[node] for node in nodes),
        tuple(copies[node] for node in outputs),
        {copies[node]: node.target.func for node in kernels},  # type: ignore[union-attr]
    )
    main = max(kernels, key=lambda node: partition.by_name[node.meta["layer"]].is_convolution)
    with graph.inserting_before(nodes[-1].next):
        call = graph.create_node("call_function", Named(f"{kind(main)}_joined", join(group)), inputs, name="joined")
        call.meta["layer"] = main.meta["layer"]
        for index, node in enumerate(outputs):
            result = graph.create_node("call_function", operator.getitem, (call, index), name=node.name)
            result.meta["layer"] = node.meta["layer"]
            node.replace_all_uses_with(result, delete_user_cb=lambda user: user not in inside)
    for node in reversed(nodes):
        graph.erase_node(node)
