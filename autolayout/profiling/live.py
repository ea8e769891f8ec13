"""Profile a running step. The only module that touches torch.profiler."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerAction, ProfilerActivity, profile, record_function, supported_activities

from autolayout.errors import InputError
from autolayout.profiling.attribution import cpu_profile, gpu_profile, kernels_during, why_not_measured
from autolayout.profiling.descriptors import Capture, captured
from autolayout.profiling.events import OWN_PREFIX, Trace, read_trace
from autolayout.profiling.nesting import resolve
from autolayout.profiling.onednn_log import LogUnavailable, new_nodes, onednn_log
from autolayout.profiling.records import Charge, Labeller, Profile
from autolayout.profiling.reorders import Border, reorders_in

__all__ = ["Labeller", "kernel_times", "record", "tensorboard_path"]

T = TypeVar("T")
_PRIMER, _FIRST_CHECK, _LAST_CHECK = (f"{OWN_PREFIX}{name}" for name in ("primer", "first check", "last check"))
# Kineto's "USDT:2026-01-31 12:00:00 41:41 File.cpp:39] ..." and c10's "[W131 12:00:00.1 kineto_shim.cpp:41] ...".
_PROFILER_LOG = re.compile(
    rb"(?:[A-Z]+:\d{4}-\d\d-\d\d [\d:]+ \d+:\d+ |\[[IWE]\d* [\d:. ]*(?=kineto|profiler|collection))\w+\.\w+:\d+\].*\n"
    rb"|ERROR: External init callback must run in same thread.*\n"
)


def record(step: Callable[[Labeller], object], device: torch.device, export: Path | None = None) -> Profile:
    """Run `step(label)` exactly once, also where it cannot be measured, and charge its work to the labels.

    Backward work goes to the label of the forward operator that made it. If the result is measured, `by_label` has
    every label that was used. `export` is where to keep the Chrome trace, if one could be recorded. torch's random
    generators are left as they were found.
    """
    with _generators_kept(device), tempfile.TemporaryDirectory(prefix="autolayout-") as folder:
        path = Path(folder, "trace.json")
        reason = _why_unavailable(device)
        with contextlib.ExitStack() as stack:
            log = None
            try:
                if reason is None and device.type == "cpu":
                    log = stack.enter_context(onednn_log())
                if reason is None:
                    stack.enter_context(_session(device, path, record_shapes=True))
            except (LogUnavailable, _CannotStart) as error:
                reason = str(error)
            if reason is None:
                labels = _Labels(log)
                stack.callback(labels.remove_hooks)
                # TensorBoard's overview is built from ranges of this name.
                with record_function("ProfilerStep#0"), labels.range(None):
                    step(labels)
                    _synchronize(device)
        if reason is not None:
            step(_unlabelled)
            return Profile(reason)
        if export is not None and path.exists():
            _keep(path, export)
        trace = _read(path, device)
    if isinstance(trace, str):
        return Profile(trace)
    resolve(trace, labels.names)
    if log is None:
        result = gpu_profile(trace, lambda span: span.label)
    else:
        result = cpu_profile(trace, reorders_in(trace, log.data, labels.borders), lambda span: span.label)
    if not result.measured:
        return result
    return replace(result, by_label=dict.fromkeys(labels.names.values(), Charge()) | result.by_label)


def kernel_times(
    functions: Sequence[Callable[[], object]], device: torch.device, rounds: int
) -> list[list[tuple[float, int]]] | None:
    """`result[function][round]` is (kernel microseconds, launches), or None where kernels cannot be measured.

    The functions take turns within each round. Warm them up first. An error in one of them propagates.
    """
    if device.type != "cuda" or _why_unavailable(device):
        return None
    labels = _Labels(None)
    with _generators_kept(device), tempfile.TemporaryDirectory(prefix="autolayout-") as folder:
        path = Path(folder, "trace.json")
        try:
            with _session(device, path, record_shapes=False):
                for _, function in itertools.product(range(rounds), functions):
                    with labels.range("timed"):
                        function()
                        # Inside the range, so that a kernel whose launch event is lost still falls within it.
                        _synchronize(device)
        except _CannotStart:
            return None
        trace = _read(path, device)
    if isinstance(trace, str):
        return None
    ranges = sorted((span for span in trace.spans if span.name in labels.names), key=lambda span: span.start)
    if len(ranges) != len(labels.names):
        return None
    times = [(stat.time_us, stat.count) for stat in kernels_during(trace, ranges)]
    return [times[index :: len(functions)] for index in range(len(functions))]


def tensorboard_path(directory: str | Path, run: str) -> Path:
    """The `export` path under which TensorBoard's PyTorch Profiler plugin shows a trace as the run `run`."""
    # The plugin takes the worker's name from the file's. A fixed one makes a second run replace the first.
    return Path(directory, run, "autolayout.pt.trace.json")


class _CannotStart(Exception):
    pass


class _Labels:
    """The Labeller of a profiled step. With a oneDNN log, it notes the log's length wherever the owner may change."""

    def __init__(self, log: Capture | None) -> None:
        self.names: dict[str, str] = {}
        self.borders: list[Border] = []
        self._log = log
        self._numbers = itertools.count()
        self._hooks: list[Any] = []
        self._seen = object()

    def __call__(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with self.range(name):
            result = function(*args, **kwargs)
        if self._log is not None:
            self._hooks += [node.register_prehook(self._mark) for node in new_nodes(result, self._seen)]
        return result

    @contextlib.contextmanager
    def range(self, label: str | None) -> Iterator[None]:
        # The number identifies the range. The rest is for people, in characters that the exporter cannot garble.
        readable = re.sub(r"[^\w.:/ -]", "_", (label or "")[:100], flags=re.ASCII)
        name = f"{OWN_PREFIX}{next(self._numbers)} {readable}".rstrip()
        if label is not None:
            self.names[name] = label
        with record_function(name):
            self._note(name, at_end=False)
            try:
                yield
            finally:
                self._note(name, at_end=True)

    def remove_hooks(self) -> None:
        self._log = None
        while self._hooks:
            self._hooks.pop().remove()

    def _mark(self, _gradients: object) -> None:
        with self.range(None):
            pass

    def _note(self, name: str, at_end: bool) -> None:
        if self._log is not None:
            self.borders.append(Border(name, at_end, self._log.offset()))


def _unlabelled(name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


def _warming_up() -> bool:
    """No flag shows a scheduled profiler in its warm-up. torch 2.14 survives another beside it; 2.13 does not."""
    if torch.__version__ >= "2.14":  # torch's version compares as a version, not as text
        return False
    others = (item for item in gc.get_objects() if type(item) is profile)
    return any(other.current_action == ProfilerAction.WARMUP and other.profiler is not None for other in others)


def _why_unavailable(device: torch.device) -> str | None:
    # The first flag is per thread; the second also shows a profiler started on another.
    if torch.autograd._profiler_enabled() or getattr(torch.autograd.profiler, "_is_profiler_enabled", False):
        return "another profiler is running, and torch allows one at a time"
    if _warming_up():
        return "another profiler is warming up, and this version of torch would crash with two"
    if device.type not in ("cpu", "cuda"):
        return f"transposes can be seen on the CPU and on CUDA or ROCm, but not on {device.type}"
    if device.type == "cuda" and ProfilerActivity.CUDA not in supported_activities():
        return "torch.profiler cannot trace GPU kernels here: CUPTI or the GPU is missing"
    return None


@contextlib.contextmanager
def _session(device: torch.device, path: Path, record_shapes: bool) -> Iterator[None]:
    """Profile the block and export the trace to `path`. Raises _CannotStart, on entry only."""
    on_gpu = device.type == "cuda"
    try:
        with _silence():
            if on_gpu:
                _prime(device)
            profiler = profile(activities=_activities(device), record_shapes=record_shapes)
            profiler.start()
    except RuntimeError as error:
        raise _CannotStart(f"torch.profiler did not start: {error}") from None
    try:
        # The first kernels of a session can be dropped, so the primer goes ahead of the one that is checked for.
        for name in (_PRIMER, _FIRST_CHECK) if on_gpu else ():
            _launch_known_kernel(name, device)
        yield
        if on_gpu:
            _launch_known_kernel(_LAST_CHECK, device)
    finally:
        with _silence():
            profiler.stop()
    # A failed export leaves no file, which `_read` reports.
    with _silence(), contextlib.suppress(RuntimeError, OSError):
        profiler.export_chrome_trace(str(path))


@functools.cache
def _prime(device: torch.device) -> None:
    """CUPTI starts during a process's first session, which can come back without kernels."""
    with profile(activities=_activities(device)):
        _launch_known_kernel(_PRIMER, device)


def _activities(device: torch.device) -> list[ProfilerActivity]:
    return [ProfilerActivity.CPU, ProfilerActivity.CUDA] if device.type == "cuda" else [ProfilerActivity.CPU]


def _launch_known_kernel(name: str, device: torch.device) -> None:
    with record_function(name):
        torch.ones(1024, device=device).add_(1)
        _synchronize(device)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _read(path: Path, device: torch.device) -> Trace | str:
    """The session's trace without our own check kernels, or the reason why it cannot be trusted."""
    try:
        trace = read_trace(path)
    except InputError as error:
        return f"the profiler's trace {str(error).removeprefix(str(path)).split('. ')[0].strip()}"
    if device.type != "cuda":
        return trace
    if reason := why_not_measured(trace):
        return reason
    checks = [span for name in (_FIRST_CHECK, _LAST_CHECK) for span in trace.spans if span.name == name]
    if len(checks) != 2 or not all(stat.count for stat in kernels_during(trace, checks)):
        return "the profiler lost a kernel that was launched to check it, so its counts cannot be trusted"
    first, last = checks
    trace.kernels = [kernel for kernel in trace.kernels if first.end < trace.launch_time(kernel) < last.start]
    return trace


def _keep(path: Path, export: Path) -> None:
    # Copied, because the exporter only logs it when it cannot write.
    try:
        export.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, export)
    except OSError as error:
        raise InputError(f"cannot write the trace to {export}: {error.strerror}. Choose another folder.") from None


def _generators_kept(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [], device_type="cuda")


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Drop the profiler's warnings and log lines. Never around the user's code, whose warnings must show."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        with contextlib.suppress(OSError):  # standard error is closed, so there is nothing to silence
            stack.enter_context(captured(2, lambda data: _PROFILER_LOG.sub(b"", data)))
        yield
