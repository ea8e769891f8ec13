"""What is true of a whole Program: its constants, its images, and what aliasing forbids."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from autolayout.capture import aliasing
from autolayout.capture.meta_run import runs_without_values
from autolayout.capture.operators import CONVOLUTIONS
from autolayout.capture.program import Call, Program, TensorMeta, expect, info, tensor_meta, values_in
from autolayout.layers import rules
from autolayout.layers.rules import Barrier, kind

_SHARED = Barrier(
    "its memory is written, or handed out, while another name refers to it",
    "Use the out-of-place form of the operation, or clone the tensor.",
    final=True,
)


def _has_fixed_shape(node: fx.Node) -> bool:
    """Return False if the values of a node's inputs can change its shape, as in ``arange(radius)`` or ``w[mask]``."""
    name = kind(node)
    if not node.all_input_nodes or node.target is operator.getitem or (name in rules.POINTWISE and name != "where"):
        return True
    values = values_in([info(each).value for each in (node, *node.all_input_nodes)])
    metas = [value for value in values if isinstance(value, TensorMeta)]
    # torch takes sizes only from single numbers, integers and masks. Asking only then saves time.
    may_hold_sizes = any(math.prod(meta.shape) == 1 or not meta.dtype.is_floating_point for meta in metas)
    return not (may_hold_sizes or "unique" in name) or runs_without_values(node)


class Analysis:
    """What is true of a whole Program, however it is cut into layers. Nothing writes to it once it is made.

    Args:
        program: The captured graph.
        untouchable: Takes a module's path, and returns whether ``only=`` or ``exclude=`` leaves that module out.

    Attributes:
        constants: The nodes that have the same value on every call, as long as the weights do not change, and the same
            shape even if they do.
        barriers: The nodes that need the original layout, each with the reason.
        settled: The values whose memory is later written or shared. Each goes back to the original layout as soon as it
            is made, and every user reads that one tensor, so that all of them see the writes.
        images: The values that are batches of images. Only these are ever converted.
        calls: For each value, the submodule calls that take it.
    """

    def __init__(self, program: Program, untouchable: Callable[[str], bool] = lambda module: False) -> None:
        self.program, self.training = program, program.conditions.grad
        self.nodes = {node.name: node for node in program.graph.nodes}
        self.aliasing = aliasing.analyse(program.graph)
        self.constants = self._constants()
        self.barriers = {node: found for node in self.nodes.values() if (found := rules.barrier(node, self.training))}
        self.settled: set[fx.Node] = set()
        self._pin_shared_memory()
        self.images = self._images()
        self.calls: dict[fx.Node, list[Call]] = {}
        for call in program.calls:
            self.calls.setdefault(self.nodes[call.input], []).append(call)
        for node in self.nodes.values():
            if node.op != "output" and untouchable(info(node).module):
                self.barriers[node] = Barrier("only= or exclude= leaves it out", final=True)

    def _constants(self) -> set[fx.Node]:
        """Return the attributes that the graph never writes, and what is computed from them alone, in a fixed shape."""
        untraced = tuple(f"{node.target}." for node in self.nodes.values() if node.op == "call_module")
        constants: set[fx.Node] = set()
        for node in self.nodes.values():
            node_info, group = info(node), self.aliasing.group.get(node)
            if node.op in ("placeholder", "output") or group is None:
                continue
            in_untraced_module = node.op == "get_attr" and str(node.target).startswith(untraced)
            if node_info.random or node_info.opaque or in_untraced_module:
                continue
            if group.writes and not self._is_only_activated_in_place(node):
                continue
            if node_info.writes and not (
                node.all_input_nodes and self._is_only_activated_in_place(node.all_input_nodes[0])
            ):
                continue
            if all(value in constants for value in node.all_input_nodes) and _has_fixed_shape(node):
                constants.add(node)
        return constants

    def _is_only_activated_in_place(self, node: fx.Node) -> bool:
        """Return whether a value's one use is an operation such as ``relu_``, which might as well make a new one."""
        group, user = self.aliasing.group.get(node), next(iter(node.users), node)
        if group is None or group.members != [node] or group.writers or len(node.users) != 1:
            return False
        is_unary = user.all_input_nodes == [node] and kind(user) in rules.POINTWISE
        return is_unary and info(user).in_place and not self.aliasing.group[user].writes

    def _pin_shared_memory(self) -> None:
        """Keep in the original layout every tensor that is written while another name refers to its memory."""
        for group in set(self.aliasing.group.values()):
            if not group.shared_write:
                continue
            root = min(group.members, key=self.aliasing.position.__getitem__)
            self.settled.add(root)
            for node in (*group.members, *group.writers):
                if node is root or info(node).opaque:
                    continue
                if root.op != "get_attr" or (node.all_input_nodes != [root] and kind(node) not in rules.NORMS):
                    self.barriers[node] = _SHARED
                elif kind(node) not in rules.NORMS:  # such as counting batches
                    self.barriers[node] = Barrier("it updates the model's own state")

    def _images(self) -> set[fx.Node]:
        """Return the tensors whose second axis is channels: those that share axes with a convolution or a pool."""
        import networkx as nx  # which is slow, and a program that is never planned does not need

        sets: Any = nx.utils.UnionFind()
        anchors = []
        for node in self.nodes.values():
            name, rank = kind(node), self._rank(node)
            if self.is_fixed(node) or name not in rules.SAME_AXES or rank not in (3, 4, 5):
                continue
            inputs = node.all_input_nodes[:1] if name in CONVOLUTIONS else node.all_input_nodes
            sets.union(node, *[value for value in inputs if self._rank(value) == rank and not self.is_fixed(value)])
            if name in CONVOLUTIONS:
                if rank == int(name[-2]) + 2:  # an unbatched image has its channels first
                    anchors.append(node)
            elif (name in rules.POOLS or name in rules.NORMS) and rank >= (5 if "3d" in name else 4):
                anchors.append(node)
        roots = {sets[node] for node in anchors}
        return {node for node in list(sets) if sets[node] in roots and tensor_meta(node)}

    @staticmethod
    def _rank(node: fx.Node) -> int | None:
        value = info(node).value
        first = value[0] if isinstance(value, (tuple, list)) and value else value
        return len(first.shape) if hasattr(first, "shape") else None

    def is_fixed(self, node: fx.Node) -> bool:
        """Return whether a value comes from the model rather than from the call. Such a value is never converted."""
        return node.op == "get_attr" or node in self.constants

    def is_constant(self, value: object) -> bool:
        """Return whether an argument is a literal, or one of ``constants``."""
        return not isinstance(value, fx.Node) or value in self.constants

    def reads_metadata(self, node: fx.Node) -> bool:
        """Return whether a node reads only sizes and numbers, so that its inputs' layout does not matter."""
        if node.op == "output" or info(node).opaque:
            return False
        if info(node).effect and not info(node).hands_out:  # an interruption that strides make no difference to
            return True
        return (
            kind(node) in rules.METADATA
            or node.target is expect
            or not any(map(aliasing.holds_tensors, node.all_input_nodes))
        )
