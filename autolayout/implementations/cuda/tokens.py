"""An image viewed as a sequence of pixels, as attention blocks do, without leaving channels_last.

``x.view(batch, channels, -1)`` is written for the original layout. In channels_last it is still only a view, and the
transpose that usually follows it is then contiguous.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autolayout.capture.program import tensor_meta
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import NEW_AXES, kind
from autolayout.layers.site import Site
from autolayout.plan.records import INFERENCE


def is_flat_image(graph: GraphView, node: Any) -> bool:
    """Return whether a value is an image with its pixels on one axis, reached by views and changes of axes alone."""
    flat = tensor_meta(node)
    while isinstance(node, fx.Node) and node.args and (kind(node) == "view" or kind(node) in NEW_AXES):
        node = node.args[0]
        image = tensor_meta(node)
        if flat is not None and image is not None and len(image.shape) > 3 and node in graph.images:
            return flat.shape == (*image.shape[:2], math.prod(image.shape[2:]))
    return False


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    if graph.training or kind(node) != "view" or node.kwargs or node.args[0] not in graph.images:
        return None
    if any(isinstance(value, torch.dtype) for value in node.args) or any(map(graph.is_fixed, node.all_input_nodes)):
        return None
    return Match((node,), node) if is_flat_image(graph, node) else None


def _build(site: Site) -> Callable[..., Any]:
    arguments, names = site.nodes[0].args, site.inputs

    def run(*inputs: Any) -> torch.Tensor:
        values: Any = fx.map_arg(arguments, dict(zip(names, inputs, strict=True)).__getitem__)
        return values[0].reshape(*values[1:])

    return run


def add_entries() -> None:
    """Register this file's implementation."""
    register(
        "flatten_pixels",
        Pattern("view of an image as (batch, channels, pixels)", _find),
        _build,
        devices="cuda",
        modes=INFERENCE,
        purpose="Views the pixels as one axis where they lie, so the region goes on through an attention block.",
    )
