"""A stand-in GPU, so that the CUDA branches run on a machine that has none.

Its tensors say "cuda" and hold CPU values. The dispatcher takes its CUDA path, with real CUDA autocast, and results get
the strides of fake CUDA tensors. Its clock and its profiler follow a made-up cost model, so plans are repeatable, and
no time from here says anything about a GPU. Backward does not work.

Installing it changes a process for good, so tests use it through ``tests.cuda.child.scenario``.
"""

import contextlib
import functools
import json
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import ProfilerActivity, record_function
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten, CUDA = torch.ops.aten, torch.device("cuda", 0)
_MARK = "standin kernel "
_LAUNCH_US, _BYTES_PER_US = 2.0, 100.0
_HOST_US = 5.0  # to queue one kernel
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "set_", "resize_")


@dataclass(frozen=True)
class Kernel:
    name: str
    nbytes: int  # read and written
    changes_layout: bool = False  # a copy or a library transpose that moves another axis innermost

    @property
    def time_us(self):
        return _LAUNCH_US + self.nbytes / _BYTES_PER_US


@dataclass
class State:
    """What a scenario may set or read. Each scenario starts with a new one."""

    lost_kernels: int = 0  # the profiler drops this many at the start of a session
    more_lost_each_session: int = 0
    sessions: int = 0
    synchronizations: int = 0  # how often the host has waited for the device
    capturing: bool = False
    profiling: bool = False
    clock_us: float = 0.0  # when the device will have finished what is queued
    host_us: float = 0.0  # the host's own clock
    slow_launches: dict = field(default_factory=dict)  # the host's microseconds for kernels of these names
    observers: list = field(default_factory=list)  # each is called with every Kernel before it runs, and may raise


gpu = State()
_generator = torch.Generator()


@contextlib.contextmanager
def observing(observer):
    gpu.observers.append(observer)
    try:
        yield
    finally:
        gpu.observers.remove(observer)


@contextlib.contextmanager
def kernels():
    """Collect the block's kernels in a list."""
    launched = []
    with observing(lambda kernel: launched.append(kernel)):
        yield launched


@contextlib.contextmanager
def capturing():
    """Pretend that the stream is being captured: whatever waits for the device, or copies from the host, raises."""
    gpu.capturing = True
    try:
        yield
    finally:
        gpu.capturing = False


def launch(kernel):
    """Count a kernel, for the clock, the profiler and the observers. Call it for one that bypasses the dispatcher."""
    for observer in gpu.observers:
        observer(kernel)
    gpu.host_us += gpu.slow_launches.get(kernel.name, _HOST_US)
    gpu.clock_us = max(gpu.clock_us, gpu.host_us) + kernel.time_us
    if gpu.profiling:
        with record_function(f"{_MARK}{kernel.name} {kernel.time_us}"):
            pass


def _wait(*_):
    if gpu.capturing:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    gpu.synchronizations += 1
    gpu.host_us = max(gpu.host_us, gpu.clock_us)


def _conv_add_relu(x, weight, z, alpha, bias, stride, padding, dilation, groups):
    y = torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
    return (y if z is None else y.add_(z, alpha=1 if alpha is None else alpha)).relu_()


def _batch_norm(x, *arguments):
    return *torch.native_batch_norm(x, *arguments), x.new_empty(0, dtype=torch.uint8)


EMULATED = {
    aten.cudnn_convolution_relu.default: lambda x, weight, *rest: _conv_add_relu(x, weight, None, 1, *rest),
    aten.cudnn_convolution_add_relu.default: _conv_add_relu,
    aten.cudnn_batch_norm.default: _batch_norm,
}


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def _innermost(tensor):
    axes = [axis for axis in range(tensor.dim()) if tensor.shape[axis] > 1 and tensor.stride(axis)]
    return min(axes, key=tensor.stride, default=None)


def _is_nhwc(tensor):
    return tensor.shape[1] == 1 or _innermost(tensor) in (1, None)


def _kernels_of(op, args, kwargs, result):
    """What CUDA would launch: one kernel, and for a convolution also cuDNN's transposes and the separate bias."""
    name, inputs, outputs = op.overloadpacket.__name__, _tensors((args, kwargs)), _tensors(result)
    if op.is_view or name.startswith(_NO_KERNEL):
        return []
    if name == "copy_":
        inputs = inputs[1:]
    nbytes = sum(tensor.numel() * tensor.element_size() for tensor in (*inputs, *outputs))
    if name in ("copy_", "clone", "_to_copy") and inputs:
        moved = {_innermost(inputs[0]), _innermost(outputs[0])} - {None}
        return [Kernel(name, nbytes, inputs[0].shape == outputs[0].shape and outputs[0].dim() > 3 and len(moved) > 1)]
    found = [Kernel(name, nbytes)]
    if "convolution" in name and outputs[0].dim() > 3:
        output, nchw = outputs[0], [tensor for tensor in inputs[:2] if not _is_nhwc(tensor)]
        copy = "copy_" if _is_nhwc(output) else "nchwToNhwcKernel"
        found += [Kernel(copy, 2 * tensor.nbytes, True) for tensor in nchw]
        if not _is_nhwc(output):
            found.append(Kernel("nhwcToNchwKernel", 2 * output.nbytes, True))
        if name == "convolution" and args[2] is not None:
            found.append(Kernel("add_", 2 * output.nbytes))
    return found


@functools.cache
def _fake_mode():
    return FakeTensorMode()


_strides = {}


def _with_cuda_strides(op, args, kwargs, result):
    def fake(t):
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)

    def relaid(t, strides):
        if t is None or strides is None or t.stride() == strides or len(strides) != t.dim():
            return t
        return t.new_empty_strided(t.shape, strides).copy_(t)

    key = op, repr(tree_map_only(torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype), (args, kwargs)))
    if key not in _strides:
        with _fake_mode():
            fake_args, fake_kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
            wanted = op(*fake_args, **fake_kwargs)
        _strides[key] = [None if t is None else t.stride() for t in tree_leaves(wanted)]
    if isinstance(result, torch.Tensor):
        return relaid(result, _strides[key][0])
    return type(result)(map(relaid, result, _strides[key]))


def _in_cudnns_layout(result, x, weight):
    """NHWC if the input or the weight is. Fake tensors would answer for a machine without cuDNN."""
    layouts = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    return torch.empty_like(result, memory_format=layouts.pop() if layouts else torch.contiguous_format).copy_(result)


def _on_host(op, args, kwargs):
    """Run an operator on CPU tensors. One that draws random numbers takes them from the stand-in's generator."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return EMULATED.get(op, op)(*args, **kwargs)
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_generator.get_state())
        result = op(*args, **kwargs)
        _generator.set_state(torch.get_rng_state())
    return result


class OnGpu(torch.Tensor):
    """``OnGpu(tensor)`` is that CPU tensor on the stand-in GPU, and ``.host`` gives it back."""

    __slots__ = ("host",)  # not in vars(), which copies share
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
        )
        self.host = host
        return self

    def __repr__(self):
        return f"OnGpu({self.host})"

    def tolist(self):
        _wait()
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_cpu = any(type(t) is torch.Tensor and t.dim() for t in tree_leaves((args, kwargs)))
        if on_cpu and op is not aten.copy_.default and "index" not in op.__name__:
            raise RuntimeError(f"{op} mixes cpu and cuda tensors")
        host_args, host_kwargs = tree_map_only(OnGpu, lambda t: t.host, (args, kwargs))
        target = host_kwargs.get("device")
        if target is not None:
            host_kwargs = {**host_kwargs, "device": "cpu"}
        to_cpu = target is not None and torch.device(target).type == "cpu"
        if on_cpu or to_cpu or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}:
            _wait()
        if target is not None and torch.device(target).type == "meta":
            return op(*host_args, **{**host_kwargs, "device": target})
        result = _on_host(op, host_args, host_kwargs)
        if to_cpu or (op is aten.copy_.default and type(args[0]) is torch.Tensor):
            return result
        is_alias = any(r.alias_info for r in op._schema.returns)
        if "convolution" in op.__name__ and result.dim() > 3:
            result = _in_cudnns_layout(result, *host_args[:2])
        elif op not in EMULATED and not is_alias and any(t.dim() > 3 for t in _tensors(result)):
            result = _with_cuda_strides(op, args, kwargs, result)
        for kernel in _kernels_of(op, host_args, host_kwargs, result):
            launch(kernel)
        return return_and_correct_aliasing(op, args, kwargs, tree_map_only(torch.Tensor, OnGpu, result))


def move(model):
    """Put a model's parameters and buffers on the stand-in GPU, in place."""
    for module in model.modules():
        for name, value in module._parameters.items():
            if value is not None:
                module._parameters[name] = torch.nn.Parameter(OnGpu(value.detach().clone()), value.requires_grad)
        for name, value in module._buffers.items():
            if value is not None:
                module._buffers[name] = OnGpu(value.clone())
    return model


class _Event:
    def __init__(self, **options):
        self.at_us = 0.0

    def record(self, stream=None):
        self.at_us = max(gpu.clock_us, gpu.host_us)

    synchronize = _wait

    def elapsed_time(self, end):
        return (end.at_us - self.at_us) / 1e3


class _Profiler(torch.profiler.profile):
    """Profiles the CPU, and then writes each of ``launch``'s marks into the trace as a launch and a kernel."""

    def __init__(self, activities, **options):
        super().__init__(activities=[ProfilerActivity.CPU], **options)

    def start(self):
        super().start()
        self.lost = gpu.lost_kernels
        gpu.lost_kernels += gpu.more_lost_each_session
        gpu.sessions += 1
        gpu.profiling = True

    def stop(self):
        gpu.profiling = False
        super().stop()

    def export_chrome_trace(self, path):
        super().export_chrome_trace(path)
        trace = json.loads(Path(path).read_text())
        events = trace["traceEvents"]
        marks = sorted((e for e in events if e.get("name", "").startswith(_MARK)), key=lambda event: event["ts"])
        for number, mark in enumerate(marks):
            name, time_us = mark["name"].removeprefix(_MARK).split()
            mark.update(cat="cuda_runtime", name="cudaLaunchKernel", args={"correlation": number, "device": 0})
            if number >= self.lost:
                events.append({**mark, "cat": "kernel", "name": name, "dur": float(time_us), "pid": 0, "tid": 7})
        Path(path).write_text(json.dumps(trace))


def _factory(op):
    """Factories have no tensor argument, so they need CUDA kernels of their own."""

    def make(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        return OnGpu(op(*args, **{**kwargs, "device": "cpu"}))

    return make


def _from_data(original):
    """torch.tensor and as_tensor copy Python data with Python dispatch switched off."""

    def make(data, *args, device=None, **kwargs):
        if device is not None and torch.device(device).type == "cuda" and not isinstance(data, torch.Tensor):
            _wait()
            return OnGpu(original(data, *args, **kwargs))
        return original(data, *args, device=device, **kwargs)

    return make


def _through_host(function):
    return lambda tensor: function(getattr(tensor, "host", tensor))


@functools.cache
def install():
    """Give this process the stand-in GPU. Returns the library, which has to stay alive."""
    from autolayout import devices, private
    from autolayout.core import arguments
    from autolayout.profiling import session
    from autolayout.weights import memory

    torch._C._ensureCUDADeviceGuardSet()
    library = torch.library.Library("aten", "IMPL")
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        library.impl(op, _factory(op), "CUDA")
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)
    stream = types.SimpleNamespace(synchronize=_wait, cuda_stream=0)
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_initialized=lambda: True,
        Event=_Event,
        synchronize=_wait,
        current_stream=lambda device=None: stream,
        is_current_stream_capturing=lambda: gpu.capturing,
        empty_cache=lambda: None,
        device=lambda device: contextlib.nullcontext(),
        current_device=lambda: 0,
        get_rng_state=lambda *args, **kwargs: _generator.get_state(),
        set_rng_state=lambda state, *args, **kwargs: _generator.set_state(state),
        default_generators=(_generator,),
        get_device_name=lambda *args: "stand-in",
        get_device_capability=lambda *args: (9, 0),
        is_bf16_supported=lambda *args, **kwargs: True,
        is_tf32_supported=lambda: True,
    )
    torch.backends.cudnn.version = lambda: 0
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False

    host_clock = types.SimpleNamespace(perf_counter=lambda: gpu.host_us / 1e6)
    devices.Cuda.host_time_us = mock.patch.object(devices, "time", host_clock)(devices.Device.host_time_us)
    session.profile, session.supported_activities = _Profiler, lambda: {ProfilerActivity.CUDA}
    for name, module in list(sys.modules.items()):
        if name.startswith("autolayout") and "PLAIN_TENSORS" in vars(module):
            module.PLAIN_TENSORS = (*module.PLAIN_TENSORS, OnGpu)
    assert OnGpu in arguments.PLAIN_TENSORS and OnGpu in memory.PLAIN_TENSORS
    private.address = _through_host(private.address)
    return library


def reset():
    """Forget what the last scenario set and counted."""
    vars(gpu).update(vars(State()))
    _generator.manual_seed(0)
    torch.default_generator.manual_seed(0)
