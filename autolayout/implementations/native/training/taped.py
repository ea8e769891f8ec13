"""Run several neighbouring layers as one autograd Function, from tapes of their forward and backward passes.

The layers have one result, which depends on all their inputs, so autograd's graph has the same paths as without the
Function. The tapes run the same kernels in the same order as the layers would. Whatever they cannot serve goes to the
layers themselves.
"""

from __future__ import annotations

import ctypes
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autolayout import private
from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import is_dense, span_of
from autolayout.errors import swallowed
from autolayout.implementations.native import tensors
from autolayout.implementations.native.recorder import Recorder, Unrecordable, View
from autolayout.implementations.native.training.tape import tapes_of

logger = logging.getLogger(__name__)

_DTYPES = (torch.float32, torch.int64, torch.bool)
_MOST_SIZES = 8  # that are recorded
_CALLS_TO_REPAY = 3  # a size after the first is recorded once it has come so often
_COUNTED_SIZES = 256


def _may_replay() -> bool:
    """Return whether nothing expects to see the layers, their saved tensors or their precision one by one."""
    if private.pack_hook() or private.interception() or private.is_any_thread_profiling():
        return False
    return torch.is_grad_enabled() and not (torch.is_autocast_enabled("cpu") or torch.is_anomaly_enabled())


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return zeros with exactly a tensor's strides, and with no history."""
    memory = torch.zeros(span_of(tensor.shape, tensor.stride()), dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, tensor.stride()).detach().requires_grad_(tensor.requires_grad)


def _test_for(given: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a test that other tensors are like these, and have their memory."""
    are_alike = private.same_metadata(given) if given else lambda: True
    sizes = [(span_of(tensor.shape, tensor.stride()), tensor.itemsize) for tensor in given]

    def test(*others: Any) -> bool:
        if not are_alike(*others):
            return False
        for tensor, (span, itemsize) in zip(others, sizes, strict=True):
            if tensor.untyped_storage().nbytes() < itemsize * (tensor.storage_offset() + span):
                return False
        return all(map(private.address, others))

    return test


class _Passes:
    """The tapes for one size. They are recorded on zeros, so the caller's tensors are not touched.

    Args:
        compute: The layers, as a function of the tensors.
        given: The tensors of one call.
        updated: The positions of those that the layers write to.

    Attributes:
        saved: The bases that the backward pass reads.
        vectors: The positions of the small inputs that it does not read.
        others: The positions of the other such inputs.

    Raises:
        Unrecordable: If the layers cannot be replayed.
    """

    def __init__(self, compute: Callable[..., Any], given: Sequence[torch.Tensor], updated: Collection[int]) -> None:
        recorder, inputs = Recorder(), []
        for tensor in given:
            inputs.append(_zeros_like(tensor))
            recorder.add(inputs[-1])
        result = recorder.record(compute, *inputs)
        forward, output, made = recorder.take_steps(), recorder.view_of(result), len(recorder.bases)
        if output.base < len(inputs) or not result.numel() or not is_dense(result.shape, result.stride()):
            raise Unrecordable("its result is a part of another tensor")
        if any(private.version(tensor) for at, tensor in enumerate(inputs) if at not in updated):
            raise Unrecordable("it writes to an input")
        self.has_gradients = result.requires_grad
        gradients: list[View | None] = []
        if self.has_gradients:
            grad = _zeros_like(result.detach())
            self.grad_base, self.grad_strides = recorder.add(grad), grad.stride()
            learning = [x for x in inputs if x.requires_grad]  # torch raises if the result does not depend on one
            found = iter(recorder.record(torch.autograd.grad, result, learning, grad))
            gradients = [recorder.view_of(next(found)) if x.requires_grad else None for x in inputs]
        tapes = tapes_of(recorder, forward, output, recorder.take_steps(), gradients, made)
        self.forward, self.backward, self.saved, self.base_count = tapes
        unread = [at for at in range(len(given)) if at not in self.saved]
        self.vectors = [at for at in unread if given[at].dim() < 2 and given[at].is_contiguous() and given[at].is_leaf]
        self.others = [at for at in unread if at not in self.vectors]
        self.saved_inputs = [base for base in self.saved if base < len(given)]
        self.fits_backward: Callable[..., bool] | None = None


class TapedLayers:
    """The kernel for several layers.

    Args:
        layers: Takes the inputs, and runs the layers one by one on the model's weights.
        with_weights: Takes the inputs and then the weights, and runs the layers on those.
        readers: For each weight, a function that returns it.
        updated: The positions, among the weights, of those that the layers write to: statistics and their counts.
    """

    def __init__(
        self,
        layers: Callable[..., Any],
        with_weights: Callable[..., Any],
        readers: Sequence[Callable[[], Any]],
        updated: Sequence[int],
    ) -> None:
        self._layers, self._with_weights, self._readers = layers, with_weights, readers
        self._updated = [at - len(readers) for at in updated]  # from the end
        self._known: list[tuple[tuple, Callable[..., bool], _Passes | None]] = []
        self._calls: Counter[tuple] = Counter()
        self.is_worthwhile = True  # until a backward pass has needed the layers themselves

    def __call__(self, *inputs: Any) -> torch.Tensor:
        if not (self.is_worthwhile and _may_replay()):
            return self._layers(*inputs)
        given = [value for value in inputs if isinstance(value, torch.Tensor)] + [read() for read in self._readers]
        sizes = [None if isinstance(value, torch.Tensor) else value for value in inputs]
        if not all(size is None or type(size) in (int, torch.Size) for size in sizes):
            return self._layers(*inputs)
        key = torch.get_num_threads(), *sizes
        for known_key, fits, passes in self._known:  # noqa: B007
            if known_key == key and fits(*given):
                break
        else:
            passes = self._record(sizes, given)
        if passes is None:
            return self._layers(*inputs)
        if not passes.has_gradients:
            with torch.no_grad():
                return self.forward(passes, given)[0]
        # torch would not save these, so the caller may overwrite them. Only running the layers again needs them.
        copies = [given[at].clone() for at in passes.others]
        return TapedFunction.apply(*given, (self, passes, sizes, copies))

    def _record(self, sizes: list, given: list[Any]) -> _Passes | None:
        if len(self._known) >= _MOST_SIZES or not all(tensors.is_plain(x, _DTYPES) and x.numel() for x in given):
            return None
        if len(self._calls) > _COUNTED_SIZES:
            self._calls.clear()
        self._calls[key := (*sizes, given[0].shape)] += 1
        if self._known and self._calls[key] < _CALLS_TO_REPAY:
            return None
        passes = None
        try:
            passes = _Passes(self.on_tensors(sizes), given, [len(given) + at for at in self._updated])
        except Exception as error:  # the layers will raise again if the call itself is at fault
            swallowed(logger, error, "recording some layers of a training step")
        self._known.append(((torch.get_num_threads(), *sizes), _test_for(given), passes))
        return passes

    def on_tensors(self, sizes: list) -> Callable[..., torch.Tensor]:
        """Return the layers as a function of all their tensors, given the inputs that are not tensors."""

        def compute(*given: torch.Tensor) -> torch.Tensor:
            rest = iter(given)
            return self._with_weights(*[next(rest) if size is None else size for size in sizes], *rest)

        return compute

    def forward(self, passes: _Passes, given: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list]:
        """Return the result and the bases. Gradients must be off."""
        for at in self._updated:
            given[at].data_ptr()  # which gives a lazy clone memory of its own
        bases = [*given, *[None] * (passes.base_count - len(given))]
        # Detached, because autograd forbids writing to a view that a Function returns.
        return passes.forward(bases)[0].detach(), bases


class TapedFunction(torch.autograd.Function):
    """Takes the tensors of a TapedLayers, and then what else it knows about the call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        *given, (layers, passes, sizes, copies) = arguments
        vectors = [given[at] for at in passes.vectors]
        values = bytearray().join([ctypes.string_at(private.address(vector), vector.nbytes) for vector in vectors])
        result, bases = layers.forward(passes, given)
        saved = [bases[base] for base in passes.saved]
        if passes.fits_backward is None:
            passes.fits_backward = _test_for(saved[: len(passes.saved_inputs)])
        ctx.call = layers, passes, sizes, vectors
        ctx.save_for_backward(*saved, *copies, torch.frombuffer(values or bytearray(1), dtype=torch.uint8))
        return result

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        (layers, passes, sizes, vectors), saved = ctx.call, ctx.saved_tensors
        if not (is_ordinary_backward(grad) and passes.fits_backward(*saved[: len(passes.saved_inputs)])):
            layers.is_worthwhile = False
            return *_through_layers(layers.on_tensors(sizes), _inputs_again(passes, saved, vectors), wanted, grad), None
        if wanted is not ctx.needs_input_grad and tuple(wanted) != ctx.needs_input_grad:
            layers.is_worthwhile = False  # the layers compute only what is wanted
        if grad.stride() != passes.grad_strides or not tensors.is_plain(grad):
            grad = grad.new_empty_strided(grad.shape, passes.grad_strides).copy_(grad)
        bases = [None] * passes.base_count
        for base, tensor in zip((passes.grad_base, *passes.saved), (grad, *saved), strict=False):
            bases[base] = tensor
        if not torch.is_autocast_enabled("cpu"):
            return *passes.backward(bases), None
        with torch.autocast("cpu", enabled=False):
            return *passes.backward(bases), None


def _inputs_again(passes: _Passes, saved: Sequence[torch.Tensor], vectors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return tensors with the values that the forward pass was given, and with their places in autograd's graph."""
    inputs = dict(zip(passes.saved_inputs, saved, strict=False))
    inputs.update(zip(passes.others, saved[len(passes.saved) : -1], strict=True))
    values = saved[-1].split([vector.nbytes for vector in vectors]) if vectors else ()
    with torch.enable_grad():
        for at, vector, value in zip(passes.vectors, vectors, values, strict=True):
            inputs[at] = vector.clone()
            inputs[at].detach().view(-1).view(torch.uint8).copy_(value)
    return [inputs[at] for at in range(len(inputs))]


def _through_layers(
    compute: Callable[..., torch.Tensor], inputs: list[torch.Tensor], wanted: Sequence[bool], grad: torch.Tensor
) -> list[torch.Tensor | None]:
    """Run the layers again, and return their gradients. Those can be batched, and differentiated again."""
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Each gets a name of its own, so that no gradient reaches one input through another, and no statistic changes.
        names = [x.clone() if x.dim() < 2 else x.view_as(x) for x in inputs]
        learning = [x.requires_grad_() for x, is_wanted in zip(names, wanted, strict=False) if is_wanted]
        found = iter(torch.autograd.grad(compute(*names), learning, grad, create_graph=is_differentiated))
    return [next(found) if is_wanted else None for is_wanted in wanted[:-1]]
