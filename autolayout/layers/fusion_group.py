"""What an implementation's ``join`` function is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx


@dataclass(frozen=True)
class FusionGroup:
    """Consecutive nodes of a rewritten graph, which are to become one call.

    ``join(stretch)`` returns a function from the values of ``inputs`` to a sequence of the values of ``outputs``. It
    must not write to its inputs.

    Attributes:
        inputs: The nodes outside it that it reads.
        nodes: Its nodes, in order. Those that are not kernels are layout conversions, views, ``cat``, or arithmetic
            and guards on sizes. None of those writes anything, so the joined kernel may simply run them.
        outputs: Those of its nodes that are read after it.
        kernels: For each node that calls a kernel, the function that the implementation's ``build`` returned.
    """

    inputs: tuple[fx.Node, ...]
    nodes: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    kernels: Mapping[fx.Node, Callable[..., Any]]
