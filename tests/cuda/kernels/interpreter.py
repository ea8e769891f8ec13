"""Run Triton's kernels in its interpreter, with every load and store checked against the bounds of its tensor.

The interpreter has to be chosen before Triton is imported, so these tests run in a child process.
"""

import contextlib
import dataclasses
import functools
import types
from unittest import mock

import numpy as np
import pytest
import torch

import autolayout
from autolayout.implementations import registry
from tests.cuda import standin
from tests.cuda.child import scenario

launches = []  # the names of the kernels that the current test has launched
touched = {}  # for each tensor of the latest launch, by position: the last element that was read or written


def interpreted(test):
    """Decorate a test whose kernels run in the interpreter, on CPU tensors or on the stand-in GPU's."""

    def prepared(**arguments):
        _install()
        launches.clear()
        with np.errstate(all="ignore"):
            test(**arguments)

    functools.update_wrapper(prepared, test)
    return scenario(prepared, TRITON_INTERPRET="1")


def on_every_device(test):
    """Decorate a test that takes ``device``. It runs in the interpreter, and also on a GPU if there is one."""
    in_child = interpreted(test)

    @functools.wraps(in_child.__wrapped__)
    def run(**arguments):
        return (in_child if arguments["device"] == "cpu" else test)(**arguments)

    return pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])(run)


@contextlib.contextmanager
def offered_on(device):
    """Offer the Triton implementations on the CPU too, ahead of its own. The stand-in GPU has no backward pass."""
    ours = [entry for entry in autolayout.registered() if entry.name.startswith("triton_")]
    portable = [entry for entry in autolayout.registered() if "cuda" in entry.devices and entry not in ours]
    moved = [dataclasses.replace(entry, devices=(device,), default_on=(device,)) for entry in ours]
    with mock.patch.object(registry, "_entries", moved + portable):
        yield


@contextlib.contextmanager
def tiled(narrowest=8, **settings):
    """Use other values for the constants of tiles.py, and for the fewest channels that a program adds up."""
    from autolayout.implementations.cuda.kernels import groups, tiles

    def forget():
        tiles.sweep.cache_clear()
        groups.gathering.cache_clear()

    forget()
    try:
        with mock.patch.multiple(tiles, **settings), mock.patch.object(groups, "_NARROWEST", narrowest):
            yield
    finally:
        forget()


class _Memory:
    """The tensors of one launch. The interpreter itself would read and write any address."""

    def __init__(self, arguments):
        self.tensors = {at: value for at, value in enumerate(arguments) if isinstance(value, torch.Tensor)}
        self.is_real = not any(tensor.is_meta for tensor in self.tensors.values())
        self.starts = {at: t.data_ptr() if self.is_real else (at + 1) << 48 for at, t in self.tensors.items()}
        self.moved = {}
        touched.clear()

    def check(self, pointers, mask, verb):
        addresses = pointers.data[np.broadcast_to(mask.data != 0, pointers.data.shape)]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        for at, tensor in self.tensors.items():
            if self.starts[at] <= low and high < self.starts[at] + tensor.nbytes:
                touched[at] = max(touched.get(at, 0), (high - self.starts[at]) // tensor.element_size())
                self.moved[at, verb] = tensor.nbytes
                return
        raise IndexError(f"a {verb} reaches outside its tensor")


@dataclasses.dataclass
class _Address:
    """Stands for a tensor on the meta device, so that sizes can be tried that no memory here would hold."""

    start: int
    dtype: torch.dtype

    def data_ptr(self):
        return self.start


@functools.cache
def _install():
    from triton.runtime import interpreter

    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, run = builder.create_masked_load, builder.create_masked_store, executor.__call__
    memory = None

    def checked_load(self, pointers, mask, *rest):
        memory.check(pointers, mask, "load")
        if not memory.is_real:
            mask = interpreter.TensorHandle(np.zeros_like(mask.data), mask.dtype)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        memory.check(pointers, mask, "store")
        if memory.is_real:
            store(self, pointers, value, mask, *rest)

    def launch(self, *arguments):
        nonlocal memory
        on_standin = isinstance(arguments[0], standin.OnGpu)
        arguments = [getattr(argument, "host", argument) for argument in arguments]
        memory = _Memory(arguments)
        if memory.is_real:
            run(self, *arguments)
        else:
            _run_last_program(self, memory, arguments)
        launches.append(self.fn.__name__)
        if on_standin:
            standin.launch(standin.Kernel(self.fn.__name__, sum(memory.moved.values())))

    def _run_last_program(self, memory, arguments):
        for at, tensor in memory.tensors.items():
            arguments[at] = _Address(memory.starts[at], tensor.dtype)
        last, self.grid = (self.grid[0] - 1, 0, 0), (1,)
        with mock.patch.object(builder, "set_grid_idx", lambda self, *index: setattr(self, "grid_idx", last)):
            run(self, *arguments)

    builder.create_masked_load, builder.create_masked_store, executor.__call__ = checked_load, checked_store, launch
    # The tensors are on the host already, and copying them there and back would hide stray writes.
    executor._init_args_hst = lambda self, arguments, keywords: (arguments, keywords)
    executor._restore_args_dev = lambda *arguments: None
    # Its checks for integer overflow take half of the time, and their verdict is ignored outside Triton's debug mode.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
    # Each call of a helper patches all of triton.language again, which takes most of the time. Once is enough.
    for function in (interpreter.tl.sum.fn, _any_helper()):
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: types.SimpleNamespace(restore=lambda: None)


def _any_helper():
    from autolayout.implementations.cuda.kernels import tiles

    return tiles.read.fn
