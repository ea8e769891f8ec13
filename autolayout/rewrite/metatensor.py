"""Work out which of a graph's results are MetaTensors when some of its inputs are, and whose metadata they carry.

MONAI gives the result of every torch function the metadata of its first MetaTensor argument. The same rule, followed
through the graph, names one input for each result.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import fx, nn

from autolayout.capture.aliasing import analyse, holds_tensors
from autolayout.capture.operators import op_name
from autolayout.capture.program import Program, info, tensor_meta, values_in
from autolayout.core.arguments import build_record
from autolayout.core.monai import give_metadata

_TELLTALES = frozenset({"MetaTensor", "MetaObj", "meta", "applied_operations", "is_batch", "pixdim"})


class MetadataMatters(Exception):
    """The model would treat a MetaTensor differently from its graph. The message says where."""


def metadata_sources(program: Program, module: nn.Module, marked: tuple[int, ...], batched: bool) -> Any:
    """Return the shape of the graph's result, with the index of an input at each tensor that takes its metadata.

    Args:
        program: The graph, as traced with plain tensors.
        module: The module that it belongs to.
        marked: The indices of the inputs that are MetaTensors.
        batched: Whether any of them holds a batch, whose metadata MONAI slices along with the tensor.

    Raises:
        MetadataMatters: If the result depends on more than this rule.
    """
    if names := _TELLTALES.intersection(program.conditions.assumptions.names) or _asks_for_affine(module):
        raise MetadataMatters(f"its code mentions {min(names)!r}")
    graph = program.graph
    inputs = list(graph.find_nodes(op="placeholder"))
    groups = analyse(graph).group
    source = {inputs[index]: index for index in marked}
    if any(groups[node].writes for node in source):
        raise MetadataMatters("it may write to that argument")
    for node in graph.nodes:
        used = [value for value in values_in((node.args, node.kwargs)) if isinstance(value, fx.Node)]
        carrying = [value for value in used if value in source]
        if not carrying or node.op == "output" or node.target is build_record:
            continue
        if info(node).opaque or info(node).effect:
            raise MetadataMatters(f"it passes the tensor to {info(node).module or op_name(node)!r}, which is untraced")
        if batched and _slices_batch(node):
            raise MetadataMatters("it slices the batch")
        written = [node.all_input_nodes[index] for index in info(node).writes]
        if holds_tensors(node) and (not info(node).in_place or any(value in source for value in written)):
            source[node] = source[carrying[0]]
        elif info(node).in_place:
            raise MetadataMatters("it writes the tensor into a plain one")
    return _template(graph.output_node().args[0], source)


def _asks_for_affine(module: nn.Module) -> set[str]:
    """Look for ``hasattr(x, "affine")``. The bare name says nothing, because torch's norms have such an attribute."""
    kinds = {kind for child in module.modules() for kind in type(child).__mro__}
    for kind in kinds:
        for name, function in vars(kind).items():
            is_user_method = isinstance(function, types.FunctionType) and not kind.__module__.startswith("torch.")
            if is_user_method and name != "__init__" and "affine" in function.__code__.co_consts:
                return {"affine"}
    return set()


def _slices_batch(node: fx.Node) -> bool:
    name = op_name(node)
    if name == "unbind":
        dim: object = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        return dim == 0
    if name not in ("getitem", "__getitem__") or tensor_meta(node.args[0]) is None:
        return False
    index = node.args[1]
    first = index[0] if isinstance(index, (tuple, list)) and index else index
    return first not in (slice(None), Ellipsis, None) and tensor_meta(first) is None


def _template(value: Any, source: dict[fx.Node, int]) -> Any:
    """Return an input's index for a tensor, or ``(items, attributes)`` for a container, or None."""
    if isinstance(value, fx.Node):
        if value.target is not build_record:
            return source.get(value)
        kind: Any = value.args[0]
        items: Any = value.args[1]
        state: Any = value.args[2]
        own = dict(items) if issubclass(kind, dict) else dict(enumerate(items))
        return _each(own, source), _each(state, source)
    if isinstance(value, (tuple, list)):
        return _each(dict(enumerate(value)), source), {}
    if isinstance(value, dict):
        return _each(value, source), {}
    return None


def _each(values: dict, source: dict[fx.Node, int]) -> dict:
    return {key: _template(value, source) for key, value in values.items()}


def restore_metadata(template: Any, result: Any, inputs: dict[int, Any]) -> None:
    """Turn the tensors in a graph's result into MetaTensors, in place, as ``metadata_sources`` worked out."""
    if isinstance(template, int) and isinstance(result, torch.Tensor):
        give_metadata(result, inputs[template])
    elif isinstance(template, int):  # the sequence that one operator returned
        for item in result:
            restore_metadata(template, item, inputs)
    elif template is not None:
        items, attributes = template
        for key, inner in items.items():
            restore_metadata(inner, result[key], inputs)
        for name, inner in attributes.items():
            restore_metadata(inner, vars(result)[name], inputs)
