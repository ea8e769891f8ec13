"""Turn fx nodes into Python functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import fx, nn

from autolayout.layers.analysis import Analysis


class Named(functools.partial):
    """A callable under the name that the generated code should show for it."""

    def __new__(cls, name: str, function: Callable[..., Any], /, *args: Any) -> Named:
        self = super().__new__(cls, function, *args)
        vars(self).update(__name__=name, __module__="autolayout")
        return self


def copy_node(graph: fx.Graph, node: fx.Node, lookup: Callable[[fx.Node], Any]) -> fx.Node:
    """Add a copy of a node to another graph, and return it. ``lookup`` gives the new node for each of its inputs."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lookup)
    target: Any = node.target
    if node.op == "call_function" and args and isinstance(args[0], type):  # fx has no way to write a class
        target, args = Named(args[0].__name__, target, args[0]), args[1:]
    return graph.create_node(node.op, target, args, kwargs, node.name)


def compile_graph(graph: fx.Graph) -> tuple[Callable[..., Any], str]:
    """Return a function that takes the module and then the graph's inputs, and that function's source."""
    code = graph.python_code(root_module="self")
    namespace = dict(code.globals)
    exec(compile(code.src, "<autolayout graph>", "exec"), namespace)
    return namespace["forward"], code.src


def with_ancestors(analysis: Analysis, fixed: Iterable[fx.Node]) -> list[fx.Node]:
    """Return some attributes and constants, with all that they are computed from, in graph order."""
    found, stack = set(), list(fixed)
    while stack:
        node = stack.pop()
        if node not in found:
            found.add(node)
            stack += node.all_input_nodes
    return sorted(found, key=analysis.aliasing.position.__getitem__)


def compile_nodes(
    analysis: Analysis, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], output: fx.Node, root: nn.Module
) -> Callable[..., Any]:
    """Return a function from ``inputs`` to ``output``, which reads attributes from ``root`` each time it runs."""
    graph = fx.Graph()
    values = {node: graph.placeholder(node.name) for node in inputs}
    used = [output, *(value for node in nodes for value in node.all_input_nodes)]
    for node in (*with_ancestors(analysis, filter(analysis.is_fixed, used)), *nodes):
        if node not in values:
            values[node] = copy_node(graph, node, values.__getitem__)
    graph.output(values[output])
    return functools.partial(compile_graph(graph)[0], root)
