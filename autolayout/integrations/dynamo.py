"""``torch.compile(model, backend="autolayout")``: optimize each graph that Dynamo captures."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from autolayout.api import optimize
from autolayout.capture.operators import CONVOLUTIONS, op_name
from autolayout.integrations._shared import check_options

__all__ = ["backend"]

logger = logging.getLogger(__name__)
_MOST_INSTANCES = 64


class Captured(nn.Module):
    """Holds as attributes the weights that Dynamo passes as arguments, so that they can be packed and cached."""

    def __init__(self, function: fx.GraphModule, weights: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.function, self.places = function, tuple(weights)
        for place, tensor in weights.items():
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(f"w{place}", tensor)
            else:
                self.register_buffer(f"w{place}", tensor)

    def forward(self, *inputs: Any) -> Any:
        arguments = list(inputs)
        for place in self.places:
            arguments.insert(place, getattr(self, f"w{place}"))
        return self.function(*arguments)


class _Compiled:
    """Runs one of Dynamo's graphs, with an optimized model for each set of weights."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        nodes = module.graph.find_nodes(op="placeholder")
        self.places = [
            place
            for place, (node, value) in enumerate(zip(nodes, examples, strict=True))
            if isinstance(value, nn.Parameter) or (isinstance(value, torch.Tensor) and "_buffers_" in node.name)
        ]
        self.others = sorted(set(range(len(nodes))) - set(self.places))
        self.module, self.options = module, options
        # Dynamo runs one graph for every model of the same structure.
        self.instances: dict[tuple[int, ...], nn.Module] = {}

    def __call__(self, *arguments: Any) -> Any:
        key, inputs = tuple([id(arguments[place]) for place in self.places]), [arguments[at] for at in self.others]
        if key not in self.instances:
            if len(self.instances) >= _MOST_INSTANCES:
                return self.module(*arguments)
            model = Captured(self.module, {place: arguments[place] for place in self.places})
            self.instances[key] = optimize(model, **{"plan_after": 0, **self.options})
        return self.instances[key](*inputs)


def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Return a function that runs one of Dynamo's graphs, and plans it within its first three calls.

    Args:
        module: The graph.
        examples: Its inputs, the weights among them.
        options: Keyword arguments for ``autolayout.optimize``.
    """
    check_options(options or {})
    if not any(op_name(node) in CONVOLUTIONS for node in module.graph.nodes):
        return module.forward
    # Reading the code makes Dynamo's module generate its forward now. Doing so inside a traced run would be an effect.
    logger.debug("Dynamo's graph is:%s", module.code)
    return _Compiled(module, examples, options or {})
