"""What an implementation is told about the place where it would run."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from autolayout import private
from autolayout.capture.program import TensorMeta, tensor_meta
from autolayout.core.arguments import tensors_in
from autolayout.core.layout import to_channels_last, to_layout
from autolayout.layers.code import compile_nodes, with_ancestors
from autolayout.layers.implementation import Match
from autolayout.layers.partition import Layer, Partition, inputs_of
from autolayout.layers.rules import VIEWS, kind
from autolayout.plan.records import CHANNELS_LAST, INFERENCE, TRAINING, Choice
from autolayout.weights.cache import WeightCache
from autolayout.weights.prepacked import PrepackedWeight


def _is_view_by_sizes(node: fx.Node) -> bool:
    """Return whether a node picks elements of a tensor, and no tensor's values decide which."""
    return kind(node) in VIEWS and not any(map(tensor_meta, node.all_input_nodes[1:]))


def _look_up(module: Any, owners: list[str], name: str) -> Any:
    """Read an attribute as Python would, without Module.__getattr__, which is slow enough to show in a step."""
    for owner in owners:
        state = module.__dict__
        module = state[owner] if owner in state else state["_modules"][owner]
    state = module.__dict__
    if name not in state:  # where object.__setattr__ puts a weight, which then hides the registered one
        for table in (state["_parameters"], state["_buffers"]):
            if name in table:
                return table[name]
    return getattr(module, name)


def attribute_reader(root: nn.Module, path: str) -> Callable[[], Any]:
    """Return a function that looks an attribute up from the root, on every call."""
    *owners, name = path.split(".")
    module: Any = root
    for owner in owners:
        module = module._modules.get(owner)
        if module is None:
            return functools.partial(operator.attrgetter(path), root)
    return functools.partial(_look_up, root, owners, name)


class Site:
    """One occurrence of the layers that an implementation replaces, as its ``check`` and ``build`` see it.

    Attributes:
        layout: The layout that the kernel takes and returns.
        mode: ``"inference"`` or ``"training"``.
        device: Where the sample's tensors were.
        autocast: The dtype of the autocast that it runs under, or None.
        nodes: The fx nodes that were matched.
        inputs: The nodes whose values the kernel is called with, in order. Weights are not among them.
        input: The shape, strides and dtype that the first tensor among the inputs had in the sample's run.
        output: The same for the result.
        is_image: Whether the result is a batch of images, with channels on its second axis.
        detail: What the pattern put in its Match.
        tuning: What ``tune`` returned; empty where nothing was timed.
        caches_weights: False if the caller has forbidden keeping prepacked weights.
        alone: True while the layer is being tried by itself, outside its graph.
        graph_key: An object that is the same for every site of one emitted graph.
        cache_section: The part of the weight cache that it shares with its neighbours.
        is_accepted_by: Takes another implementation's name, and returns whether that one would accept this layer.
    """

    def __init__(
        self,
        partition: Partition,
        layer: Layer,
        match: Match,
        choice: Choice,
        root: nn.Module,
        cache: WeightCache,
        is_accepted_by: Callable[[str], bool],
    ) -> None:
        self.is_accepted_by = is_accepted_by
        self._partition, self._layer, self._match, self._root = partition, layer, match, root
        self.layout, self.tuning, self.detail = choice.layout, choice.tuning, match.detail
        self.nodes, self.inputs = match.nodes, inputs_of(partition.analysis, match.nodes)
        self.mode = TRAINING if partition.analysis.training else INFERENCE
        self.caches_weights, self.alone = cache.enabled, cache.for_one_layer
        self.graph_key: object = cache
        self.cache_section = cache.sections[-1]
        self.output: TensorMeta = tensor_meta(match.output)  # type: ignore[assignment]
        self.input: TensorMeta = next(filter(None, map(tensor_meta, self.inputs)), self.output)
        self.is_image = match.output in partition.analysis.images
        self.device, self.autocast = torch.device(self.input.device), partition.program.conditions.autocast

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        """The modules that were matched. Read their weights on each call, or through ``cached``."""
        return tuple(self._root.get_submodule(path) for path in self._match.modules)

    def cached(self, derive: Callable[[], Any]) -> Callable[[], Any]:
        """Return a function that gives ``derive()``, from the cache where it can.

        The value is derived again whenever a parameter or buffer of ``modules`` changes. It is derived on every call in
        training, while those keep changing, and on a GPU unless the cache is frozen.
        """
        if self.mode == TRAINING:
            return derive
        paths = [
            f"{path}.{name}"
            for path, module in zip(self._match.modules, self.modules, strict=True)
            for name, _ in (*module.named_parameters(), *module.named_buffers())
        ]
        sources = [(path.rpartition(".")[0], attribute_reader(self._root, path)) for path in paths]
        return self.cache_section.add(PrepackedWeight(lambda *_: derive(), sources))

    def reader(self, value: Any) -> Callable[[], Any]:
        """Return a function that gives the present value of a constant node, or of a literal."""
        if not isinstance(value, fx.Node):
            return lambda: value
        if value.op == "get_attr":
            return attribute_reader(self._root, str(value.target))
        return compile_nodes(self._partition.analysis, [], [], value, self._root)

    def derived(
        self,
        derive: Callable[..., Any],
        constants: Sequence[Any],
        live: Callable[..., Any] | None = None,
        prefers_live: bool = False,
    ) -> PrepackedWeight:
        """Keep ``derive(*values)`` in the weight cache, and derive it again whenever a tensor behind it changes.

        Args:
            derive: Takes the present values of ``constants``, and must not write to them.
            constants: Constant nodes and literals.
            live: Takes the same. See PrepackedWeight. It is used only if each constant is a stored tensor or a view
                of one.
            prefers_live: See PrepackedWeight.

        Returns:
            An object whose ``value`` is the cached result, or None where nothing is kept, as for ``cached``. Calling it
            gives the result in either case.
        """
        analysis = self._partition.analysis
        nodes = [value for value in constants if isinstance(value, fx.Node)]
        stored = list(filter(self._is_stored_tensor, with_ancestors(analysis, nodes)))
        owners = [str(with_ancestors(analysis, [node])[0].target).rpartition(".")[0] for node in stored]
        computed = {node: compile_nodes(analysis, stored, [], node, self._root) for node in nodes if node not in stored}

        def values_of(tensors: Sequence[torch.Tensor]) -> list[Any]:
            known = dict(zip(stored, tensors, strict=True))
            known.update({node: compute(*tensors) for node, compute in computed.items()})
            return [known[value] if isinstance(value, fx.Node) else value for value in constants]

        def read_live(*tensors: torch.Tensor) -> Any:
            values, storages = values_of(tensors), set(map(private.storage_id, tensors))
            is_copy = any(private.storage_id(value) not in storages for value in tensors_in(values))  # as by a reshape
            return None if live is None or is_copy else live(*values)

        made = [node for node in with_ancestors(analysis, computed) if tensor_meta(node) and node not in stored]
        may_be_live = live is not None and all(map(_is_view_by_sizes, made))
        sources = list(zip(owners, map(self.reader, stored), strict=True))
        weight = PrepackedWeight(
            lambda *tensors: derive(*values_of(tensors)), sources, read_live if may_be_live else None, prefers_live
        )
        return self.cache_section.add(weight)

    def _is_stored_tensor(self, node: fx.Node) -> bool:
        # A tensor in a list attribute is an item of a node that is not itself a tensor.
        is_item = node.target is operator.getitem and self._is_container(node.all_input_nodes[0])
        return (node.op == "get_attr" or is_item) and tensor_meta(node) is not None

    def _is_container(self, node: fx.Node) -> bool:
        return node.meta["info"].value is None

    def reads_a_plain_attribute(self) -> bool:
        """Return whether it reads a tensor attribute that is neither a parameter nor a buffer, as anchors are."""
        analysis = self._partition.analysis
        fixed = [value for node in self.nodes for value in node.all_input_nodes if analysis.is_fixed(value)]
        paths = [str(n.target) for n in with_ancestors(analysis, fixed) if n.op == "get_attr" and tensor_meta(n)]
        owners = [(path.rpartition(".")[0], path.rpartition(".")[2]) for path in paths]
        return any(
            name in getattr(attribute_reader(self._root, owner)() if owner else self._root, "__dict__", ())
            for owner, name in owners
        )

    def owns(self, value: fx.Node) -> bool:
        """Return whether the kernel may write to this input. It must have been registered with ``overwrites=True``."""
        return len(self.nodes) == len(self._layer.nodes) and self._partition.owns(self._layer, value)

    def is_overwritten(self, value: fx.Node) -> bool:
        """Return whether a value may be written through another name after it is made."""
        group = self._partition.analysis.aliasing.group.get(value)
        return group is not None and bool(group.writers)

    @functools.cached_property
    def _nodes_function(self) -> Callable[..., Any]:
        return compile_nodes(self._partition.analysis, self.inputs, self.nodes, self._match.output, self._root)

    def unfused(self, *inputs: Any) -> Any:
        """Run the model's own operations on the inputs as they are. A kernel calls this for sizes it cannot take."""
        return self._nodes_function(*inputs)

    def as_written(self, *inputs: Any) -> Any:
        """Run the model's own operations after putting the inputs back in the original layout."""
        meta = map(tensor_meta, self.inputs)
        return self.unfused(*[to_layout(x, f.order) if f else x for x, f in zip(inputs, meta, strict=True)])

    def through_torch(self, *inputs: Any) -> Any:
        """Return the result of ``as_written`` in the kernel's layout. torch then raises what the original would."""
        result = self.as_written(*inputs)
        return to_channels_last(result) if self.layout == CHANNELS_LAST and self.is_image else result

    def uncached(self, *inputs: Any) -> Any:
        """Run the model's own operations the faster way, for a kernel that has no prepacked weight in this call."""
        if self._filter_elements and inputs[0].numel() < self._filter_elements:
            return self.through_torch(*inputs)
        return self.unfused(*inputs)

    @functools.cached_property
    def _filter_elements(self) -> int:
        """The size of the weights that torch would convert on every call, if it were given a channels_last input."""
        constants = {value for node in self.nodes for value in node.all_input_nodes} - {*self.nodes, *self.inputs}
        shapes = [meta.shape for meta in map(tensor_meta, constants) if meta and len(meta.shape) > 2]
        return sum(math.prod(shape) for shape in shapes if shape[1] > 1 and math.prod(shape[2:]) > 1)
