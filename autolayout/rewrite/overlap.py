"""Find arguments that share memory with something else that a graph uses, where the graph may write to either.

A graph takes its inputs to be separate, so it could read a converted copy of one after a write through the other.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import fx, nn

from autolayout.capture.aliasing import analyse
from autolayout.capture.program import Program, tensor_meta
from autolayout.core.arguments import leaf_labels, tensors_in
from autolayout.core.layout import span_of


class SharingCheck:
    """The pairs of tensors that must not overlap in a call of one graph. Most graphs have none."""

    def __init__(self, program: Program, module: nn.Module) -> None:
        graph, self._module = program.graph, module
        written = {node for node, group in analyse(graph).group.items() if group.writes}
        inputs = list(graph.find_nodes(op="placeholder"))
        tensors = [index for index, node in enumerate(inputs) if tensor_meta(node) is not None]
        self._labels = leaf_labels(program.conditions.arguments)
        self._arguments = [pair for pair in itertools.combinations(tensors, 2) if {inputs[i] for i in pair} & written]
        attributes = list(graph.find_nodes(op="get_attr"))
        written_attributes = [node for node in attributes if node in written and _may_be_converted(node)]
        # By argument: the paths of the model's tensors. A weight may have been read, and cached, before the write.
        self._attributes = {
            index: [(str(node.target), operator.attrgetter(str(node.target))) for node in suspects]
            for index in tensors
            if (suspects := attributes if inputs[index] in written else written_attributes)
        }

    def __bool__(self) -> bool:
        return bool(self._arguments or self._attributes)

    def overlapping(self, leaves: list[Any]) -> str | None:
        """Return, in words, the first such pair that overlaps, or None."""
        for first, second in self._arguments:
            if _overlap(leaves[first], leaves[second]):
                return f"arguments {self._labels[first]} and {self._labels[second]}"
        for index, attributes in self._attributes.items():
            argument = leaves[index]
            start, end = _addresses(argument)
            for path, read in attributes:
                value = read(self._module)
                for own in (value,) if isinstance(value, torch.Tensor) else tensors_in(value):
                    if _may_reach(own, start, end) and _overlap(argument, own):
                        return f"argument {self._labels[index]} and the model's {path}"
        return None


def _may_be_converted(attribute: fx.Node) -> bool:
    """Return False for vectors, such as running statistics, which are many and have only one layout."""
    meta = tensor_meta(attribute)
    return meta is None or len(meta.shape) > 1


def _may_reach(tensor: torch.Tensor, start: int, end: int) -> bool:
    """Return whether a tensor's storage meets a range of addresses, which is quicker to tell than for the tensor."""
    if tensor.layout != torch.strided:
        return False
    storage = tensor.untyped_storage()
    return start - storage.nbytes() < storage.data_ptr() < end


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors' ranges of addresses meet. Two storages can wrap the same NumPy array."""
    if first.device != second.device or not first.numel() or not second.numel():
        return False
    (start, end), (other_start, other_end) = _addresses(first), _addresses(second)
    return start < other_end and other_start < end


def _addresses(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span_of(tensor.shape, tensor.stride()) * tensor.element_size()
