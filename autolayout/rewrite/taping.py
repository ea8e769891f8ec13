"""Join the layers of a training graph into short runs with one result, each of which becomes a TapedLayers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from autolayout.capture.program import info, tensor_meta
from autolayout.implementations.native.training.taped import TapedLayers
from autolayout.layers import candidates, rules
from autolayout.layers.code import Named, compile_graph, with_ancestors
from autolayout.layers.implementation import NATIVE_CALLS, OPERATORS
from autolayout.layers.partition import Layer, Partition
from autolayout.layers.rules import kind
from autolayout.layers.site import attribute_reader
from autolayout.plan.records import AS_WRITTEN, TORCH, Choices
from autolayout.rewrite import fusion
from autolayout.weights.cache import WeightCache

_MOST_KERNELS = 16  # a run keeps all its saved tensors, and holds back its weights' gradients, until its backward ends
# What these do depends only on shapes, or else on a value that they get through an operator, where a tape sees it.
_OPERATIONS = rules.SAME_AXES | rules.VIEWS | rules.TOKENS | {"matmul", "bmm"}


def _updated(layer: Layer) -> set[fx.Node]:
    """Return the model's attributes that a layer writes to."""
    written = (node.all_input_nodes[at] for node in layer.nodes for at in info(node).writes)
    return {value for value in written if value.op == "get_attr"}


def _is_count(layer: Layer) -> bool:
    """Return whether a layer only counts in a buffer, as BatchNorm does."""
    meta = tensor_meta(layer.output)
    return meta is not None and meta.dtype == torch.int64 and not layer.output.users and kind(layer.output) == "add"


class _Joiner:
    def __init__(self, graph: fx.Graph, partition: Partition, choices: Choices, root: nn.Module) -> None:
        self.graph, self.partition, self.choices, self.root = graph, partition, choices, root

    def implementation(self, node: fx.Node) -> str | None:
        """Return the name of the implementation whose kernel a node calls, if it calls one."""
        name = self.choices.get(node.meta.get("layer", ""), AS_WRITTEN).implementation
        return name if isinstance(node.target, Named) and vars(node.target)["__name__"] == name else None

    def taped_as(self, layer: Layer) -> str | None:
        name = self.choices.get(layer.name, AS_WRITTEN).implementation
        return OPERATORS if name == TORCH else layer.matches[name][0].taped_as

    def is_native(self, node: fx.Node) -> bool:
        is_kernel = self.implementation(node) is not None
        return is_kernel and self.taped_as(self.partition.by_name[node.meta["layer"]]) == NATIVE_CALLS

    def attributes(self, layer: Layer) -> list[fx.Node]:
        analysis = self.partition.analysis
        fixed = [value for node in layer.nodes for value in node.all_input_nodes if analysis.is_fixed(value)]
        return with_ancestors(analysis, fixed)

    def may_join(self, node: fx.Node) -> bool:
        """Return whether a node can be part of a run."""
        layer = self.partition.by_name.get(node.meta.get("layer", ""))
        if layer is None or node.op not in ("call_function", "call_method", "get_attr"):
            return False
        if self.taped_as(layer) is None:
            return False
        if any(meta.opaque or meta.effect or meta.random or meta.hands_out for meta in map(info, layer.nodes)):
            return False
        if layer.shape_only:
            return all(map(fusion.is_arithmetic_on_sizes, layer.nodes))
        if _updated(layer) and not (_is_count(layer) or kind(layer.nodes[0]) in rules.NORMS):
            return False
        constants = self.attributes(layer)
        operations = [*layer.nodes, *(value for value in constants if value.op != "get_attr")]
        return all(map(tensor_meta, constants)) and all(kind(each) in _OPERATIONS for each in operations)

    def longest_run(self, start: fx.Node) -> list[fx.Node]:
        """Return the most nodes from ``start`` on of which only the last is used later. Attributes are left out."""
        nodes: list[fx.Node] = []
        unseen_users: dict[fx.Node, set[fx.Node]] = {}
        node, kernels, length = start, 0, 0
        while self.may_join(node) and not (kernels >= _MOST_KERNELS and length) and kernels < 2 * _MOST_KERNELS:
            if node.op != "get_attr":
                nodes.append(node)
                kernels += self.is_native(node)
                for value in node.all_input_nodes:
                    unseen_users.get(value, set()).discard(node)
                unseen_users = {value: users for value, users in unseen_users.items() if users}
                if kernels > 1 and not unseen_users and node.users and self.makes_a_tensor(node):
                    length = len(nodes)
                unseen_users[node] = set(node.users)
            node = node.next
        return nodes[:length]

    def makes_a_tensor(self, node: fx.Node) -> bool:
        layer = self.partition.by_name[node.meta["layer"]]
        is_result = node.name == layer.output.name and tensor_meta(layer.output) is not None
        return is_result and (self.implementation(node) is not None or kind(node) not in rules.VIEWS)

    def replace(self, nodes: list[fx.Node]) -> fx.Node:
        """Put one call in the place of a run, and return it."""
        used = dict.fromkeys(value for node in nodes for value in node.all_input_nodes if value not in nodes)
        inputs, attributes = [v for v in used if v.op != "get_attr"], [v for v in used if v.op == "get_attr"]
        own = fx.Graph()
        copies = {value: own.placeholder(value.name) for value in inputs}
        for node in (*attributes, *nodes):
            copies[node] = own.node_copy(node, copies.__getitem__)
        own.output(copies[nodes[-1]])

        layers = {node: self.partition.by_name[node.meta["layer"]] for node in nodes}
        kernels = {copies[node]: layer for node, layer in layers.items() if self.implementation(node)}
        read = [*attributes, *(value for layer in kernels.values() for value in self.attributes(layer))]
        paths = list(dict.fromkeys(str(value.target) for value in read if value.op == "get_attr"))
        written = {value.target for layer in layers.values() for value in _updated(layer)}
        kernel = TapedLayers(
            functools.partial(compile_graph(own)[0], self.root),
            functools.partial(_run_with_weights, own, kernels, self.partition, self.choices, paths),
            [attribute_reader(self.root, path) for path in paths],
            [at for at, path in enumerate(paths) if path in written],
        )
        with self.graph.inserting_after(nodes[-1]):
            name = f"{self.implementation(nodes[0])}_joined"
            call = self.graph.create_node("call_function", Named(name, kernel), tuple(inputs), name="joined")
        call.meta.update(layer=nodes[0].meta["layer"], has_effect=True)
        nodes[-1].replace_all_uses_with(call)
        for node in (*reversed(nodes), *attributes):
            if not node.users:
                self.graph.erase_node(node)
        return call


def _module_with(paths: Sequence[str], weights: Sequence[torch.Tensor]) -> nn.Module:
    """Return a tree of empty modules, with each weight at its path."""
    root = nn.Module()
    for path, weight in zip(paths, weights, strict=True):
        *owners, name = path.split(".")
        owner = functools.reduce(lambda module, child: module._modules.setdefault(child, nn.Module()), owners, root)  # type: ignore[arg-type,return-value]
        vars(owner)[name] = weight
    return root


def _run_with_weights(
    graph: fx.Graph,
    kernels: dict[fx.Node, Layer],
    partition: Partition,
    choices: Choices,
    paths: list[str],
    *values: Any,
) -> torch.Tensor:
    """Run a graph on its inputs, with the values after those in the place of the model's attributes."""
    count = len(values) - len(paths)
    root, twin = _module_with(paths, values[count:]), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    twin.output(twin.graph_copy(graph, copies))
    for node, layer in kernels.items():
        kernel: Callable[..., Any] = candidates.build(partition, layer, choices[layer.name], root, WeightCache(root))
        copies[node].target = Named(kind(node), kernel)
    return compile_graph(twin)[0](root, *values[:count])


def join_all(graph: fx.Graph, partition: Partition, choices: Choices, root: nn.Module) -> None:
    """Replace each run that starts at a native kernel, and has another, with one call."""
    joiner, node = _Joiner(graph, partition, choices, root), next(iter(graph.nodes))
    while node.op != "output":
        if joiner.is_native(node) and (run := joiner.longest_run(node)):
            node = joiner.replace(run)
        node = node.next
