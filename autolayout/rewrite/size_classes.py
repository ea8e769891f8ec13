"""Tell the input sizes at which the original may give its results another memory layout than it gave the sample's.

torch chooses an operator's layout from its input's strides, and those are ambiguous along a dimension of size one. So a
model that permutes tensors can return channels_last at batch 2 and NCHW at batch 1. Sizes fall into classes by which
dimensions are one, and the layouts have to be observed once for each class.

Gaps in memory matter too. torch takes ``x[..., ::2]`` for channels_last at even widths only, so an input that is a
slice has a class for each pattern of gaps, and a graph that slices with a step has one for each size.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import fx

from autolayout.capture.operators import CONVOLUTIONS, names
from autolayout.capture.program import Program, TensorMeta, info, tensor_meta, values_in
from autolayout.core.arguments import build_record
from autolayout.core.layout import order_of
from autolayout.layers import rules

_PERMUTATIONS = names("permute transpose movedim moveaxis swapaxes swapdims einsum")
_VIEWS = rules.NEW_AXES | names("view view_as getitem")
_ALWAYS_CONTIGUOUS = names("linear layer_norm matmul bmm")
_NEARLY_ONE = 3  # a feature map that is estimated to be smaller may really have shrunk to one pixel


def _metas(node: fx.Node) -> list[TensorMeta]:
    return [value for value in values_in(info(node).value) if isinstance(value, TensorMeta) and len(value.shape) > 2]


def _smallest_feature_map(graph: fx.Graph) -> int | None:
    """Return the smallest height, width or depth to which a convolution or a pool shrinks its input."""
    sizes = []
    for node in graph.nodes:
        name, result = rules.kind(node), tensor_meta(node)
        if result and (name in CONVOLUTIONS or name in rules.POOLS) and "adaptive" not in name:
            source = tensor_meta(node.all_input_nodes[0]) or result
            sizes += [new for old, new in zip(source.shape[2:], result.shape[2:], strict=False) if old > 1]
    return min(sizes, default=None)


def _slices_with_a_step(node: fx.Node) -> bool:
    if rules.kind(node) != "getitem":
        return False
    indices = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    return any(isinstance(index, slice) and index.step not in (None, 1) for index in indices)


@functools.lru_cache(maxsize=1024)
def _gaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, bool], ...]:
    """Return each dimension whose stride is not the extent of the next one inside it, and whether it is larger."""
    dims = [dim for dim in order_of(shape, strides) if shape[dim] > 1]
    extents = [*(strides[inner] * shape[inner] for inner in dims[1:]), 1]
    return tuple(
        (dim, strides[dim] > extent) for dim, extent in zip(dims, extents, strict=False) if strides[dim] != extent
    )


class SizeClasses:
    """Sorts a Program's calls by the sizes that can change the layout of its results."""

    def __init__(self, program: Program) -> None:
        graph = program.graph
        unusual: set[fx.Node] = set()  # their layout may be other than contiguous
        viewed: set[fx.Node] = set()  # and may depend on the stride that a view gave to a dimension of size one
        for node in graph.nodes:
            name, meta = rules.kind(node), _metas(node)
            if name in _ALWAYS_CONTIGUOUS or not (meta or node.op == "output" or node.target is build_record):
                continue
            inherits = not unusual.isdisjoint(node.all_input_nodes)
            if inherits or name in _PERMUTATIONS or any(list(f.order) != sorted(f.order) for f in meta):
                unusual.add(node)
                if (
                    name in _PERMUTATIONS
                    or (inherits and name in _VIEWS)
                    or not viewed.isdisjoint(node.all_input_nodes)
                ):
                    viewed.add(node)
        output = graph.output_node()
        self.matters, self._ones_matter = output in unusual, output in viewed
        self._has_steps = any(map(_slices_with_a_step, unusual))
        self._smallest = _smallest_feature_map(graph)
        self._sample = [tensor_meta(node) for node in graph.find_nodes(op="placeholder")]
        self._sample_class = self._class_of(self._sample)

    def key(self, leaves: Sequence[Any]) -> tuple | None:
        """Return None if the sample's layouts hold for a call, and otherwise a key for all calls that are like it."""
        if not self.matters:
            return None
        found = self._class_of(leaves)
        return None if found == self._sample_class else found

    def _class_of(self, leaves: Sequence[Any]) -> tuple:
        found: list[Any] = []
        for leaf, sample in zip(leaves, self._sample, strict=True):
            if sample is None or len(sample.shape) < 3:
                continue
            shape, strides = tuple(leaf.shape), leaf.strides if leaf is sample else leaf.stride()
            found.append((shape[1:], strides[1:]) if self._has_steps else _gaps(shape, strides))
            for dim, (size, then) in enumerate(zip(leaf.shape, sample.shape, strict=True)):
                spatial = dim > 1 and len(sample.shape) > 3
                if spatial and self._smallest is not None and self._smallest * size < _NEARLY_ONE * then:
                    found.append(size)
                else:
                    found.append(int(size == 1 and self._ones_matter))
        return tuple(found)


def same_layouts(first: Program, second: Program) -> bool:
    """Return whether a graph that is emitted for one run of a Program gives the strides of another run too."""
    for old, new in zip(first.rows, second.rows, strict=True):
        for before, after in zip(values_in(old.info.value), values_in(new.info.value), strict=False):
            if isinstance(before, TensorMeta) and before.order != after.order:
                return False
    return True
