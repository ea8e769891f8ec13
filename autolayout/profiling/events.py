"""Reduce a trace of any schema to the few facts that attribution needs."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from autolayout.profiling.stream import EventStream

# The ranges that a live run adds to its trace are named with this prefix.
OWN_PREFIX = "autolayout::"
# Native kernels call no operator, so ranges with this prefix count as operators. Otherwise their time would be missing.
NATIVE_PREFIX = f"{OWN_PREFIX}native"

_MODULE_PREFIX = "nn.Module: "
_ROLES = {
    "kernel": "kernel",
    "cuda_runtime": "launch",
    "cuda_driver": "launch",
    "runtime": "launch",
    "cpu_op": "op",
    "operator": "op",
    "python_function": "module",
    "user_annotation": "range",
}
_DTYPES = {"float": "float32", "double": "float64", "c10::Half": "float16", "c10::BFloat16": "bfloat16"}
_HIERARCHY_STEP = re.compile(r"(?:^|\.)([^.():]+)\(")

Thread = tuple[str, str]


@dataclass(slots=True, eq=False)
class Span:
    """An interval on one CPU thread: an operator, a module call or one of our own ranges."""

    role: str
    name: str
    thread: Thread
    start: float
    duration: float
    sequence: int | None = None
    forward_thread: int | None = None
    shape: str | None = None
    changes_layout: bool = False
    module: str | None = None
    # Filled in by `nesting.resolve`. `op`, `copy` and `label` are the innermost of their kind, itself included.
    parent: Span | None = None
    op: Span | None = None
    copy: Span | None = None
    label: str | None = None
    backward: bool = False

    @property
    def end(self) -> float:
        return self.start + self.duration


@dataclass(slots=True)
class LaunchEvent:
    """The runtime call that started a GPU kernel."""

    thread: Thread
    time: float  # the middle of the call, which stays inside its operator when rounding moves either end out
    span: Span | None = None


class KernelEvent(NamedTuple):
    """One run of a GPU kernel. `correlation` is the key of its launch."""

    name: str
    start: float
    duration: float
    correlation: int | None


@dataclass
class Trace:
    """The spans, launches and kernels of one trace, and what its header says."""

    spans: list[Span] = field(default_factory=list)
    launches: dict[int | None, LaunchEvent] = field(default_factory=dict)
    kernels: list[KernelEvent] = field(default_factory=list)
    has_strides: bool = False
    has_counters: bool = False
    rank: int | None = None
    device: int | None = None
    device_name: str | None = None
    libraries: dict[str, str] = field(default_factory=dict)

    def launch_time(self, kernel: KernelEvent) -> float:
        """Return when a kernel was launched or, if that event is lost, when it ran."""
        launch = self.launches.get(kernel.correlation)
        return launch.time if launch else kernel.start


def read_trace(path: Path) -> Trace:
    """Read a Chrome trace, skipping single events that make no sense.

    Raises:
        InputError: The file is not a readable trace.
    """
    trace, stream = Trace(), EventStream(path)
    threads: dict[Thread, Thread] = {}
    for event in stream:
        if event["ph"] != "X":
            continue
        category, name = str(event.get("cat")).lower(), event.get("name")
        role = _ROLES.get(category)
        if role is None or not isinstance(name, str):
            trace.has_counters |= category == "cuda_profiler_range"
            continue
        if role == "module" and not name.startswith(_MODULE_PREFIX):
            continue
        if role == "range" and name.startswith(NATIVE_PREFIX):
            role = "op"
        if role == "range" and not name.startswith(OWN_PREFIX):
            continue
        start, duration = _number(event.get("ts")), _number(event.get("dur"))
        if start is None or duration is None or duration < 0:
            continue
        args = event.get("args")
        args = args if isinstance(args, dict) else {}
        if role == "kernel":
            trace.kernels.append(KernelEvent(sys.intern(name), start, duration, _integer(args.get("correlation"))))
            trace.device = _integer(args.get("device"))
            continue
        thread = (str(event.get("pid")), str(event.get("tid")))
        thread = threads.setdefault(thread, thread)
        if role == "launch":
            if (correlation := _integer(args.get("correlation"))) is not None:
                trace.launches[correlation] = LaunchEvent(thread, start + duration / 2)
            continue
        span = Span(role, sys.intern(name.removeprefix(_MODULE_PREFIX)), thread, start, duration)
        if role == "op":
            _describe(span, args)
            trace.has_strides |= "Input Strides" in args
        trace.spans.append(span)
    _read_header(trace, stream)
    return trace


def _describe(op: Span, args: dict[str, Any]) -> None:
    """Copy an operator's autograd numbers, module and input shape from its event's arguments."""
    sequence = _integer(args.get("Sequence number"))
    if sequence is not None and sequence >= 0:
        op.sequence, op.forward_thread = sequence, _integer(args.get("Fwd thread id"))
    if isinstance(hierarchy := args.get("Module Hierarchy"), str) and hierarchy:
        names = _HIERARCHY_STEP.findall(hierarchy)
        op.module = sys.intern(".".join(name for name in names if name not in ("TOP", "SELF")))
    dims = args.get("Input Dims") or args.get("Input dims")
    if isinstance(dims, list):
        # convolution_backward takes the gradient first; its second input is the one the forward op had.
        op.shape = _shape(dims, args.get("Input type"), first=int(op.name == "aten::convolution_backward"))
        op.changes_layout = op.name == "aten::copy_" and _changes_layout(dims, args.get("Input Strides"))


def _shape(dims: list[Any], types: Any, first: int) -> str | None:
    """Return the first tensor from position `first` on, as in `float32[8,3,224,224]`."""
    for index in range(first, len(dims)):
        if _is_integers(dims[index]):
            dtype = str(types[index]) if isinstance(types, list) and index < len(types) else ""
            return sys.intern(f"{_DTYPES.get(dtype, dtype)}[{','.join(map(str, dims[index]))}]")
    return None


def _changes_layout(dims: list[Any], strides: Any) -> bool:
    """Return whether a copy between images or volumes changes which dimension is innermost."""
    if not isinstance(strides, list) or len(strides) < 2:
        return False
    sizes, pair = dims[0], strides[:2]
    if not all(_is_integers(values) and len(values) == len(sizes) in (4, 5) for values in (sizes, *pair)):
        return False
    # The stride of a dimension of size 1 means nothing, and a broadcast one (stride 0) has no place in the order.
    moving = [dim for dim, size in enumerate(sizes) if size > 1 and pair[0][dim] and pair[1][dim]]
    return bool(moving) and min(moving, key=pair[0].__getitem__) != min(moving, key=pair[1].__getitem__)


def _read_header(trace: Trace, stream: EventStream) -> None:
    if isinstance(distributed := stream.field("distributedInfo"), dict):
        trace.rank = _integer(distributed.get("rank"))
    devices = stream.field("deviceProperties") or stream.field("computeProperties")
    if isinstance(devices, list):
        named = [device for device in devices if isinstance(device, dict) and device.get("name")]
        used = [device for device in named if device.get("id") == trace.device] or named
        if used:
            trace.device_name = str(used[0]["name"])
    for library in ("cuda", "hip"):
        if version := stream.field(f"{library}_runtime_version"):
            trace.libraries[library] = str(version)


def _is_integers(values: Any) -> bool:
    return type(values) is list and set(map(type, values)) == {int}


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    # Past this size a value is no time or identifier, and sums of such values could overflow.
    return number if -1e20 < number < 1e20 else None


def _integer(value: Any) -> int | None:
    if value is None or type(value) is int:
        return value
    number = _number(value)
    return None if number is None else int(number)
