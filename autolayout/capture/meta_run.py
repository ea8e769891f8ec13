"""Run nodes on meta tensors, which have shapes and no data.

That decides a graph's guards before it runs, where it could not be abandoned half way. It also shows whether an
operation's shape depends on a tensor's values.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx, nn

from autolayout import devices, private
from autolayout.capture.aliasing import analyse
from autolayout.capture.operators import op_name
from autolayout.capture.program import GuardFailed, Program, TensorMeta, expect, info, map_values

_META = torch.device("meta")


def nodes_to_run_on_meta(program: Program) -> list[fx.Node]:
    """Return the guards and all they depend on, or nothing if every guard comes before the first side effect."""
    nodes = list(program.graph.nodes)
    guards = [node for node in nodes if node.target is expect]
    if not guards:
        return []
    before = nodes[: nodes.index(guards[-1])]
    escaping = analyse(program.graph).external_writers
    if not any(info(node).effect or info(node).random or node in escaping for node in before):
        return []
    needed = set(guards)
    for node in reversed(nodes):
        # An in-place operation that changes a shape returns its tensor, so later nodes depend on it by name.
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in nodes if node in needed or node.op == "placeholder"]


def _called(node: fx.Node) -> str:
    return repr(node.target) if node.op == "call_module" else node.name.rstrip("_0123456789")


def _shell(value: Any) -> Any:
    if isinstance(value, TensorMeta):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=_META)
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
    return _META if isinstance(value, torch.device) else value


def _call(node: fx.Node, args: tuple, kwargs: dict[str, Any]) -> Any:
    target: Any = node.target
    if node.op == "call_method":
        return args[0] if target in devices.TYPES else getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def runs_without_values(node: fx.Node) -> bool:
    """Return whether an operation can tell its result's shape from those of its inputs alone."""
    args, kwargs = map_values(fx.map_arg((node.args, node.kwargs), lambda value: info(value).value), _shell)
    try:
        with torch.no_grad(), _META:
            _call(node, args, kwargs)
    except Exception:  # torch raises many kinds of error when it misses the data
        return False
    return True


def run_on_meta(nodes: list[fx.Node], module: nn.Module, leaves: list[Any]) -> None:
    """Run nodes on tensors without data. Raises GuardFailed unless every guard among them is known to hold.

    A leaf may be a TensorMeta.
    """
    inputs = iter(leaves)
    values: dict[fx.Node, Any] = {}
    with torch.no_grad(), _META:
        for node in nodes:
            if info(node).opaque and not private.is_custom_operator(node.target):  # that may have a meta kernel
                raise GuardFailed(f"has effects before it can check the result of {_called(node)}, which is not traced")
            args, kwargs = map_values(
                (node.args, node.kwargs), lambda v: values[v] if isinstance(v, fx.Node) else _shell(v)
            )
            target: Any = node.target
            try:
                if node.op == "placeholder":
                    values[node] = _shell(next(inputs))
                elif node.op == "get_attr":
                    owner, _, name = target.rpartition(".")
                    values[node] = map_values(getattr(module.get_submodule(owner), name), _shell)
                else:
                    values[node] = _call(node, args, kwargs)
            except GuardFailed:
                raise
            except Exception as error:
                raise GuardFailed(f"a branch depends on a shape that {op_name(node)} gives only when run") from error
