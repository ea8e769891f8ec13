"""Start a ``cat`` from an earlier one that holds its first tensors, as in a DenseNet.

The backward pass of ``cat`` slices and adds once for each tensor. So a block of n layers then takes 2n such steps
instead of n²/2.
"""

from __future__ import annotations

from torch import fx

from autolayout.capture.aliasing import Aliasing
from autolayout.capture.program import info, tensor_meta
from autolayout.layers.partition import Partition
from autolayout.layers.rules import argument, kind
from autolayout.plan.records import AS_WRITTEN, CHANNELS_LAST, Choices


def _may_stand_in(earlier: fx.Node, later: fx.Node, aliasing: Aliasing) -> bool:
    """Return whether a ``cat`` still holds what its tensors do, and no other code can ask for its gradient."""
    users = (user for member in aliasing.group[earlier].members for user in member.users)
    if any(user.op == "output" or info(user).opaque or info(user).hands_out for user in users):
        return False
    if len({meta.dtype for meta in map(tensor_meta, later.all_input_nodes) if meta}) > 1:
        return False
    groups = [aliasing.group[value] for value in (earlier, *earlier.all_input_nodes)]
    first, last = aliasing.position[earlier], aliasing.position[later]
    if any(group.external for group in groups) and any(
        first < aliasing.position[writer] < last for writer in aliasing.external_writers
    ):
        return False
    return not any(first < at < last for group in groups for at in group.writes)


def extend_earlier_cats(graph: fx.Graph, partition: Partition, choices: Choices) -> None:
    """Rewrite the ``cat``s of an emitted graph that run in channels_last, where their strides cannot be seen."""
    earlier: dict[tuple, tuple[fx.Node, fx.Node]] = {}  # by dimension and tensors: the emitted node, and the traced one
    for node in graph.nodes:
        layer = partition.by_name.get(node.meta.get("layer", ""))
        if layer is None:
            continue
        if any(info(traced).opaque for traced in layer.nodes):
            earlier.clear()
        if kind(node) != "cat" or choices.get(layer.name, AS_WRITTEN).layout != CHANNELS_LAST or not node.args:
            continue
        parts, dim = node.args[0], argument(node, 1, "dim")
        if not isinstance(parts, (list, tuple)) or type(dim) is not int or len(layer.nodes) > 1 or "out" in node.kwargs:
            continue
        start, traced = earlier.get((dim, *parts[:-1]), (None, layer.output))
        if start is not None and _may_stand_in(traced, layer.output, partition.analysis.aliasing):
            node.update_arg(0, [start, parts[-1]])
        earlier[(dim, *parts)] = node, layer.output
