"""Turn a plan into a function that Dynamo can trace, in which each stretch of kernels is one operator."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from autolayout import private
from autolayout.capture.interruptions.nodes import Interruption
from autolayout.capture.program import Program, expect, info, map_values, tensor_meta
from autolayout.capture.scalars import on_scalars
from autolayout.core.arguments import build_record
from autolayout.core.layout import Order, channels_last, to_channels_last, to_layout
from autolayout.layers import candidates
from autolayout.layers.code import Named, compile_graph, compile_nodes, copy_node, with_ancestors
from autolayout.layers.partition import Layer, Partition
from autolayout.layers.rules import kind
from autolayout.plan.decide import legalize
from autolayout.plan.records import CHANNELS_LAST, TORCH, Choices
from autolayout.rewrite import fusion
from autolayout.rewrite.compiled import operators, traceable
from autolayout.rewrite.emit import emit
from autolayout.rewrite.relayout import Observer
from autolayout.rewrite.size_classes import same_layouts
from autolayout.rewrite.variant import Runner
from autolayout.weights.cache import WeightCache

_TRACEABLE: dict[Any, Callable[..., Any]] = {
    expect: traceable.expect,
    to_layout: traceable.to_layout,
    to_channels_last: traceable.to_channels_last,
}
_serials = itertools.count()


def why_not_traceable(program: Program) -> str | None:
    """Return why a compiler has to be shown the model's own code in place of a graph, or None."""
    for node in program.graph.nodes:
        is_python = info(node).opaque or info(node).effect or isinstance(node.target, Interruption)
        if is_python and node.target is not build_record:
            return "its graph calls code that was not traced"
        if node.target is on_scalars:
            return "it computes sizes with tensors"
    return None


def _stored(partition: Partition, nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Return the model's own tensors that some nodes read, directly or through constants."""
    analysis = partition.analysis
    fixed = with_ancestors(analysis, [v for node in nodes for v in node.all_input_nodes if analysis.is_fixed(v)])
    is_item = {node for node in fixed if node.target is operator.getitem and info(node.args[0]).value is None}  # type: ignore[arg-type]
    return [node for node in fixed if tensor_meta(node) and (node.op == "get_attr" or node in is_item)]


def _written(layer: Layer) -> set[fx.Node]:
    """Return the values from outside a layer that its own operations write to."""
    return {node.all_input_nodes[at] for node in layer.nodes for at in info(node).writes} - set(layer.nodes)


def _is_pure(partition: Partition, layer: Layer) -> bool:
    """Return whether a layer can be an operator: a function from tensors and sizes to new memory."""
    analysis, groups = partition.analysis, partition.analysis.aliasing.group
    if tensor_meta(layer.output) is None or any(info(node).random for node in layer.nodes):
        return False
    if not all(tensor_meta(value) or type(info(value).value) is int for value in layer.inputs):
        return False
    used = [value for node in layer.nodes for value in node.all_input_nodes if value not in layer.nodes]
    # A result that may be a view of an input can be a copy, unless a write would tell the two apart.
    if groups[layer.output].shared_write and any(groups.get(value) is groups[layer.output] for value in used):
        return False
    for value in _written(layer):
        if value.op == "get_attr":
            if info(value).value.requires_grad:
                return False
        elif analysis.is_fixed(value) or any(node in groups[value].writers for node in layer.nodes):
            return False
    # An in-place layer whose result is a new value to the analysis still has its own inner writes.
    inner = {node.all_input_nodes[at] for node in layer.nodes for at in info(node).writes} & set(layer.nodes)
    return not any(groups.get(value) is groups[target] for target in inner for value in used)


def _copy_traceable(graph: fx.Graph, node: fx.Node, lookup: Callable[[fx.Node], Any]) -> fx.Node:
    """Copy a node, with the traceable form of any helper of ours that it calls."""
    function = node.target.func if isinstance(node.target, Named) else node.target
    args, kwargs = fx.map_arg((node.args, node.kwargs), lookup)
    if function is build_record:

        def record(*parts: Any) -> Any:
            return traceable.build_record(record_class, *parts)

        record_class = node.target.args[0]  # type: ignore[union-attr]
        return graph.create_node("call_function", record, args, kwargs, node.name)
    if node.op == "call_function" and function in _TRACEABLE:
        return graph.create_node(node.op, _TRACEABLE[function], args, kwargs, node.name)
    return copy_node(graph, node, lookup)


class Lowered:
    """One plan in traceable form.

    Args:
        runner: The plan, bound to its module.
        is_alone: Whether the compiled function is this call and nothing else.
        narrow: Takes the graph's layers and the plan's choices, and returns the choices to use.
        keys: By their digests, the keys of plans on other copies of the model whose compiled code it is to share.

    Attributes:
        program: The graph, with the layouts that the function reproduces.
        function: Takes the module and a call's leaves. It holds no reference to the model.
        regions: What its operators run, by their keys.
    """

    def __init__(
        self,
        runner: Runner,
        is_alone: bool,
        narrow: Callable[[Partition, Choices], Choices] | None = None,
        keys: Mapping[str, str] | None = None,
    ) -> None:
        self.program, self._variant, self._root = runner.variant.program, runner.variant, runner.module
        self._state_guard, self.is_alone = runner.state_guard, is_alone
        partition, choices = runner.usable_plan()
        if narrow is not None:
            choices = narrow(partition, choices)
        pure = {
            n: c for n, c in choices.items() if c.implementation == TORCH or _is_pure(partition, partition.by_name[n])
        }
        self._partition, self._choices = partition, legalize(pure, partition.values())
        emitted = emit(partition, self._choices, self._root, self._variant.cache_weights, joins=False).graph
        # Inductor's disk cache knows an operator by its arguments, so the key covers all that decides a result's shape.
        described = repr((self.program.rows, self.program.conditions.autocast, self._choices, is_alone))
        self.digest, self.is_for_executor = hashlib.sha256(described.encode()).hexdigest()[:16], keys is not None
        self.key = (keys or {}).get(self.digest) or f"{self.digest}.{next(_serials)}"
        self.regions: dict[str, operators.Region] = {}
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}  # of the emitted nodes, and of the Program's attributes
        members: dict[fx.Node, None] = {}
        for node in emitted.nodes:
            if kind(node) == "refresh_weights":
                continue
            if self._kernel_of(node) is not None or self._may_follow(node, members):
                members[node] = None
                continue
            if not self._may_run_first(node, members):
                self._add_region(list(members))
                members = {}
            self._copy(node)
        self.function = compile_graph(self._graph)[0]

    def drop_weights(self) -> None:
        """Free the prepacked weights. The next call derives them again."""
        for region in self.regions.values():
            region.drop_weights()

    def _copy(self, node: fx.Node) -> fx.Node:
        """Return a node of the traceable graph. A view inside a region is computed again from the region's results."""
        if node not in self._copies:
            self._copies[node] = _copy_traceable(self._graph, node, self._copy)
        return self._copies[node]

    def _layer_of(self, node: fx.Node) -> Layer | None:
        return self._partition.by_name.get(node.meta.get("layer", ""))

    def _kernel_of(self, node: fx.Node) -> Layer | None:
        """Return the layer whose kernel an emitted node calls, if it calls one."""
        choice = self._choices.get(node.meta.get("layer", ""))
        is_kernel = choice and isinstance(node.target, Named) and vars(node.target)["__name__"] == choice.implementation
        return self._layer_of(node) if is_kernel else None

    def _value_of(self, node: fx.Node) -> Any:
        """Return what the traced run showed of an emitted node's value, which keeps its name but for conversions."""
        while kind(node) in ("to_layout", "to_channels_last"):
            node = node.all_input_nodes[0]
        return info(self._partition.analysis.nodes[node.name]).value

    def _is_tensor(self, node: fx.Node) -> bool:
        return hasattr(self._value_of(node), "strides")

    def _may_follow(self, node: fx.Node, members: dict[fx.Node, None]) -> bool:
        outside = [value for value in node.all_input_nodes if value not in members]
        return fusion.may_follow(node, members, self._partition) and all(
            self._is_tensor(value) or type(self._value_of(value)) is int for value in outside
        )

    def _may_run_first(self, node: fx.Node, members: dict[fx.Node, None]) -> bool:
        """Return whether a node in the midst of a region can run before it, as the count of a norm's batches can."""
        layer, layers = self._layer_of(node), list(filter(None, map(self._kernel_of, members)))
        if layer is None or any(value in members for value in node.all_input_nodes):
            return False
        if node.op == "get_attr" or fusion.may_run_first(node, members, self._partition):
            return True
        read = _stored(self._partition, [each for kernel in layers for each in kernel.nodes])
        is_apart = set(read).isdisjoint(_stored(self._partition, layer.nodes))
        return not layer.inputs and is_apart and not any(v.op == "get_attr" for m in members for v in m.all_input_nodes)

    def _makes_memory(self, node: fx.Node) -> bool:
        """Return whether a member of a region can be one of its results."""
        layer = self._layer_of(node)
        is_cat = kind(node) in ("cat", "concat") and layer is not None and len(layer.nodes) == 1
        return is_cat or self._kernel_of(node) is not None

    def _order_of(self, node: fx.Node) -> Order:
        layer = self._partition.by_name[node.meta["layer"]]
        order, choice = info(layer.output).value.order, self._choices.get(layer.name)
        is_last = choice and choice.layout == CHANNELS_LAST and layer.output in self._partition.analysis.images
        return channels_last(len(order)) if is_last else order

    def _add_region(self, members: list[fx.Node]) -> None:
        """Add the operator for some emitted nodes. Whatever follows the last kernel stays outside it."""
        after: list[fx.Node] = []
        while members and not self._makes_memory(members[-1]):
            after.insert(0, members.pop())
        if not any(map(self._kernel_of, members)):
            members, after = [], members + after
        if members:
            self._add_operator(members)
        for node in after:
            self._copy(node)

    def _add_operator(self, nodes: list[fx.Node]) -> None:
        inside, partition = set(nodes), self._partition
        given = list(dict.fromkeys(value for node in nodes for value in node.all_input_nodes if value not in inside))
        inputs, sizes = [v for v in given if self._is_tensor(v)], [v for v in given if not self._is_tensor(v)]
        needed = {node for node in nodes if not inside.issuperset(node.users)}
        for node in reversed(nodes):
            if node in needed and not self._makes_memory(node):
                needed.update(node.all_input_nodes)
        outputs = [node for node in nodes if self._makes_memory(node) and (node in needed or node is nodes[-1])]
        layers = {node: layer for node in nodes if (layer := self._kernel_of(node)) is not None}
        weights = _stored(partition, [node for layer in layers.values() for node in layer.nodes])
        updated = [at for at, weight in enumerate(weights) if any(weight in _written(k) for k in layers.values())]
        sources = self._sources(nodes, [*inputs, *weights])
        parts = nodes, [*inputs, *sizes], outputs, weights
        # Each argument costs microseconds in every call, and a weight is one only for its gradient or a write to it.
        is_untouched = not (self.program.conditions.grad or partition.analysis.aliasing.external_writers)
        unpassed = weights if self.is_alone and is_untouched and inputs else []
        region = operators.Region(
            build=functools.partial(self._kernels, *parts),
            as_written=self._as_written(*parts),
            inputs=len(inputs),
            unpassed=tuple(info(weight).value for weight in unpassed),
            overwritten=self._overwritten(nodes, inputs),
            updated=tuple(updated),
            orders=tuple(map(self._order_of, outputs)),
            sources=tuple(sources[node] for node in outputs),
            state_guard=self._state_guard,
            device_type=self.program.conditions.device_type,
            autocast=self.program.conditions.autocast,
        )
        key = f"{self.key}.{len(self.regions)}"
        self.regions[key] = region
        tensors, numbers = list(map(self._copy, inputs if unpassed else inputs + weights)), list(map(self._copy, sizes))
        statistics = [self._copy(weights[at]) for at in updated]
        call = self._graph.call_function(operators.call_region, (key, tensors, numbers, statistics))
        for at, node in enumerate(outputs):
            self._copies[node] = self._graph.create_node("call_function", operator.getitem, (call, at), name=node.name)

    def _sources(self, nodes: list[fx.Node], tensors: list[fx.Node]) -> dict[fx.Node, frozenset[int]]:
        """Return, for each node of a region, the positions of the tensors whose values it depends on."""
        found = {tensor: frozenset({at}) for at, tensor in enumerate(tensors)}
        for node in nodes:
            kernel, layer = self._kernel_of(node), self._layer_of(node)
            used = [*node.all_input_nodes, *(_stored(self._partition, kernel.nodes) if kernel else ())]
            is_size = layer is not None and layer.shape_only
            found[node] = frozenset(() if is_size else (at for value in used for at in found.get(value, ())))
        return found

    def _overwritten(self, nodes: list[fx.Node], inputs: list[fx.Node]) -> frozenset[int]:
        """Return the positions of the inputs whose memory a kernel may write to, because the plan took it as free."""
        written: set[fx.Node] = set()
        for node in reversed(nodes):
            if (layer := self._kernel_of(node)) is not None:
                overwrites = layer.matches[self._choices[layer.name].implementation][0].overwrites
                for value, operand in zip(layer.inputs, node.args, strict=True):
                    if value in _written(layer) or (overwrites and self._partition.owns(layer, value)):
                        written.add(operand)  # type: ignore[arg-type]
            elif node in written and not self._makes_memory(node):
                written.update(node.all_input_nodes)
        return frozenset(at for at, value in enumerate(inputs) if value in written)

    def _kernels(
        self, nodes: list[fx.Node], given: list[fx.Node], outputs: list[fx.Node], weights: list[fx.Node]
    ) -> operators.Kernels:
        """Build a region's kernels over a cache of their own, so that a call checks only the weights that it reads."""
        graph, partition, root = fx.Graph(), self._partition, self._root
        cache = WeightCache(root, self._variant.cache_weights)
        copies = {value: graph.placeholder(value.name) for value in given}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if (layer := self._kernel_of(node)) is not None:
                choice = self._choices[layer.name]
                copies[node].target = Named(
                    choice.implementation, candidates.build(partition, layer, choice, root, cache)
                )
        graph.output([copies[node] for node in outputs])
        fusion.join_all(graph, partition)
        own = [compile_nodes(partition.analysis, [], [], weight, root)() for weight in weights]
        return operators.Kernels(functools.partial(compile_graph(graph)[0], root), cache, own)

    def _as_written(
        self, nodes: list[fx.Node], given: list[fx.Node], outputs: list[fx.Node], weights: list[fx.Node]
    ) -> Callable[..., Any]:
        """Return a region as the model's own operations, on weights that are passed to it."""
        graph, analysis = fx.Graph(), self._partition.analysis
        copies = {value: graph.placeholder(f"value_{at}") for at, value in enumerate([*given, *weights])}

        def fixed(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = _copy_traceable(graph, node, fixed)
            return copies[node]

        def in_order(value: fx.Node, order: Order) -> fx.Node:
            return graph.call_function(traceable.to_layout, (value, order))

        for node in nodes:
            if (layer := self._kernel_of(node)) is None:
                copies[node] = _copy_traceable(graph, node, copies.__getitem__)
                continue
            values = {}
            for value, operand in zip(layer.inputs, node.args, strict=True):
                meta = tensor_meta(value)
                values[value] = in_order(copies[operand], meta.order) if meta else copies[operand]  # type: ignore[index]
            for each in layer.nodes:
                values[each] = _copy_traceable(graph, each, lambda v: fixed(v) if analysis.is_fixed(v) else values[v])  # noqa: B023
            copies[node] = in_order(values[layer.output], self._order_of(node))
        graph.output([copies[node] for node in outputs])
        return functools.partial(compile_graph(graph)[0], None)


class _FakeRun(Observer):
    """Runs a Program on tensors without data, and never on the model's own."""

    def __init__(self, program: Program, module: nn.Module) -> None:
        super().__init__(program, module, on_copies=False)
        self.mode = private.fake_mode()

    def fetch_attr(self, target: str) -> Any:
        return map_values(super().fetch_attr(target), _empty_like)


def _empty_like(value: Any) -> Any:
    """Return a new tensor with a tensor's present sizes and strides, which may be symbolic, or else a plain value."""
    if not isinstance(value, torch.Tensor):
        return private.present_value(value)
    shape, strides = [list(map(private.present_value, numbers)) for numbers in (value.shape, value.stride())]
    return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


def lowered_for(runner: Runner, leaves: Sequence[Any], is_alone: bool) -> Lowered:
    """Return a plan in traceable form, for the layouts that the original would give a call. No weight is touched.

    Raises:
        GuardFailed: The call's sizes take another branch than the sample did.
        RuntimeError: An operation rejects them, or has a shape that depends on values.
    """
    run = _FakeRun(runner.variant.program, runner.module)
    with torch.no_grad(), run.mode:
        run.run(*map(_empty_like, leaves))
    program = run.program()
    own = [known for known in runner.lowered if not known.is_for_executor and known.is_alone == is_alone]
    found = next((known for known in own if same_layouts(known.program, program)), None)
    if found is None:
        twin = runner
        if not same_layouts(runner.variant.program, program):
            twin = Runner(dataclasses.replace(runner.variant, program=program), runner.module)
            twin.state_guard = runner.state_guard
        runner.lowered.append(found := Lowered(twin, is_alone))
    operators.REGIONS.update(found.regions)
    return found
