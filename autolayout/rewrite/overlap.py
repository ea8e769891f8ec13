"""Find arguments that share memory with something else that a graph uses, where the graph may write to either.

A graph takes its inputs to be separate, so it could read a converted copy of one after a write through the other.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import fx, nn

from autolayout import private
from autolayout.capture.aliasing import analyse
from autolayout.capture.program import Program, tensor_meta
from autolayout.core.arguments import leaf_labels, tensors_in


class SharingCheck:
    """The pairs of tensors that must not overlap in a call of one graph. Most graphs have none."""

    def __init__(self, program: Program, module: nn.Module) -> None:
        graph, self._module = program.graph, module
        written = {node for node, group in analyse(graph).group.items() if group.writes}
        inputs = list(graph.find_nodes(op="placeholder"))
        tensors = [index for index, node in enumerate(inputs) if tensor_meta(node) is not None]
        self._labels = leaf_labels(program.conditions.arguments)
        self._arguments = [pair for pair in itertools.combinations(tensors, 2) if {inputs[i] for i in pair} & written]
        parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
        self._attributes = [
            (index, str(node.target))
            for node in filter(_may_be_converted, graph.find_nodes(op="get_attr"))
            for index in tensors
            if node in written or (inputs[index] in written and node.target not in parameters)
        ]

    def overlapping(self, leaves: list[Any]) -> str | None:
        """Return, in words, the first such pair that overlaps, or None."""
        for first, second in self._arguments:
            if _overlap(leaves[first], leaves[second]):
                return f"arguments {self._labels[first]} and {self._labels[second]}"
        for index, path in self._attributes:
            owner, _, name = path.rpartition(".")
            own = tensors_in(getattr(self._module.get_submodule(owner), name))
            # By storage, because asking for an address would clear the weight cache's copy-on-write mark.
            if private.storage_id(leaves[index]) in map(private.storage_id, own):
                return f"argument {self._labels[index]} and the model's {path}"
        return None


def _may_be_converted(attribute: fx.Node) -> bool:
    """Return False for vectors, such as running statistics, which are many and have only one layout."""
    meta = tensor_meta(attribute)
    return meta is None or len(meta.shape) > 1


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors' ranges of addresses meet. Two storages can wrap the same NumPy array."""
    if first.device != second.device or not first.numel() or not second.numel():
        return False
    (start, end), (other_start, other_end) = _addresses(first), _addresses(second)
    return start < other_end and other_start < end


def _addresses(tensor: torch.Tensor) -> tuple[int, int]:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()
