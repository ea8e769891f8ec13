"""Skip allocations and copies that the graph shows to be needless: operate in place, and drop ``contiguous()``."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autolayout.capture.program import info, tensor_meta
from autolayout.errors import swallowed
from autolayout.implementations.patterns.epilogue import IN_PLACE, activation_at
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind
from autolayout.layers.site import Site
from autolayout.plan.records import INFERENCE, LAYOUTS

logger = logging.getLogger(__name__)

_COMMUTATIVE = {"add": torch.Tensor.add_, "mul": torch.Tensor.mul_}


def _find_elementwise(graph: GraphView, node: fx.Node) -> Match | None:
    if graph.training or info(node).writes or node in graph.barriers or tensor_meta(node) is None:
        return None
    epilogue = activation_at(graph, node, argument(node, 0, "input"))
    if epilogue is not None and epilogue.activation in IN_PLACE:
        return Match((node,), node, detail=epilogue)
    binary = kind(node) in _COMMUTATIVE and len(node.args) == 2 and not node.kwargs
    return Match((node,), node) if binary else None


def _target(site: Site) -> fx.Node | None:
    """Return an input that may be overwritten and has the result's shape and dtype, or None."""
    for value in site.inputs:
        meta = tensor_meta(value)
        fits = meta and (meta.shape, meta.dtype) == (site.output.shape, site.output.dtype)
        if fits and site.owns(value):
            return value
    return None


def _build_in_place(site: Site) -> Callable[..., Any]:
    node, target, unfused = site.nodes[0], _target(site), site.unfused
    if site.detail is not None:
        return lambda x: unfused(x) if 0 in x.stride() else site.detail.apply_(x)
    operate, at = _COMMUTATIVE[kind(node)], site.inputs.index(target)
    other = node.args[1] if node.args[0] is target else node.args[0]
    read = None if other in site.inputs else site.reader(other)
    other_at = 0 if read else site.inputs.index(other)  # type: ignore[arg-type]

    def run(*inputs: Any) -> torch.Tensor:
        try:
            return operate(inputs[at], read() if read else inputs[other_at])
        except RuntimeError as error:
            # At these shapes the target is the operand that broadcasts. torch refuses that before it writes.
            swallowed(logger, error, "operating in place")
            return unfused(*inputs)

    return run


def _check_in_place(site: Site) -> str | None:
    return None if _target(site) else "its input is needed again, or is not the graph's own"


def _find_contiguous(graph: GraphView, node: fx.Node) -> Match | None:
    return Match((node,), node) if kind(node) == "contiguous" and node in graph.images else None


def add_entries() -> None:
    """Register this file's implementations."""
    register(
        "skip_contiguous",
        Pattern("contiguous()", _find_contiguous),
        lambda site: lambda x: x,
        purpose="Drops a contiguous() that nothing inside the region needs.",
    )
    register(
        "in_place",
        Pattern("add, multiply or activation", _find_elementwise),
        _build_in_place,
        layouts=LAYOUTS,
        devices="cpu",
        modes=INFERENCE,
        check=_check_in_place,
        default=False,
        overwrites=True,
        purpose="Writes over an input that nothing needs again, instead of touching new memory.",
    )
