"""Make the backward pass of a custom autograd Function behave like that of one of torch's own operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autolayout import private


def only_wanted(backward: Callable[[Any, torch.Tensor, Sequence[bool]], tuple]) -> Callable[..., tuple]:
    """Decorate a ``backward(ctx, grad, wanted)``, which is told for each input whether to compute its gradient.

    ``ctx.needs_input_grad`` is fixed in the forward pass, whereas ``torch.autograd.grad(loss, x)`` wants no gradient of
    a weight. If ``grad`` is undefined, so is every result; for that, ``forward`` must call
    ``ctx.set_materialize_grads(False)``.
    """

    @functools.wraps(backward)
    def run(ctx: Any, grad: torch.Tensor | None) -> tuple:
        wanted = ctx.needs_input_grad
        if grad is None:
            return (None,) * len(wanted)
        is_node = isinstance(ctx, torch.autograd.function.BackwardCFunction)  # compiled autograd passes a stand-in
        if is_node and not private.backward_reaches_all() and sum(wanted) > 1:
            producers = (node for node, _ in ctx.next_functions if node is not None)
            wanted = [needs and private.will_backward_reach(next(producers)) for needs in wanted]
        return backward(ctx, grad, wanted)

    return run


def is_ordinary_backward(grad: torch.Tensor) -> bool:
    """Return whether a backward pass may use a kernel that reads memory itself, or writes in place.

    It may not if it is to be differentiated again, if its gradient is a batch of gradients (``is_grads_batched``,
    ``vmap``), a tensor subclass or a negated view, or if something is watching torch's operators.
    """
    if torch.is_grad_enabled() or type(grad) is not torch.Tensor or private.interception():
        return False
    try:
        return not torch.compiler.is_compiling() and not grad.is_neg() and grad.data_ptr() != 0
    except RuntimeError:  # a batch of gradients has no memory of its own
        return False


def torch_gradients(
    function: Callable[..., torch.Tensor], inputs: Sequence[Any], wanted: Sequence[bool], grad: torch.Tensor
) -> list[torch.Tensor | None]:
    """Run a layer again with torch's own operators, and return its gradients. They can be differentiated again.

    It runs in the contiguous layout, where none of torch's channels_last faults apply.

    Args:
        function: The layer, in torch's operators.
        inputs: Its tensors, or None for those that are absent.
        wanted: Which of them want a gradient.
        grad: The gradient of its result.
    """
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Copies of their own, so that no gradient reaches one input through another.
        copies = [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in inputs]
        result = function(*copies)
    leaves: list[Any] = [copy for copy, is_wanted in zip(copies, wanted, strict=False) if is_wanted]
    with torch.autocast("cpu", enabled=False):
        found = iter(torch.autograd.grad(result, leaves, grad.contiguous(), create_graph=torch.is_grad_enabled()))
    return [next(found) if is_wanted else None for is_wanted in wanted[: len(inputs)]]
