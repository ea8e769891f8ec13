"""Charge the work in a resolved trace to operators, phases and owners."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from autolayout.profiling.events import KernelEvent, Span, Trace
from autolayout.profiling.kernel_names import Kind, classify
from autolayout.profiling.nesting import ENGINE, phase_of
from autolayout.profiling.records import LabelCost, LayoutKernel, Profile, Total, grouped

OwnerOf = Callable[[Span], str | None]


def why_not_measured(trace: Trace) -> str | None:
    """Return why a trace holds no real GPU kernels, or None if it does."""
    if trace.kernels:
        operators = {span.name for span in trace.spans if span.role == "op"}
        if all(kernel.name in operators and kernel.name.startswith("aten::") for kernel in trace.kernels):
            return "the kernels are named after their operators: the profiler invents these when CUPTI is missing"
        return None
    if trace.has_counters:
        return "the trace was recorded with CUPTI performance counters, which replace the kernel timeline"
    if trace.launches:
        return "the trace has GPU runtime calls but no kernels, so CUPTI or ROCm tracing did not deliver them"
    return "the trace has no GPU kernels"


def launcher_of(trace: Trace, kernel: KernelEvent) -> Span | None:
    """Return the innermost span around a kernel's launch, or None if the trace lacks it."""
    # Never by `External id`: in some traces it matches unrelated operators.
    launch = trace.launches.get(kernel.correlation)
    return launch.span if launch else None


def gpu_profile(trace: Trace, owner_of: OwnerOf) -> Profile:
    """Return the profile of a resolved GPU trace. `owner_of` says whom a span's work is charged to."""
    if reason := why_not_measured(trace):
        return Profile(reason)
    timed = [(launcher_of(trace, kernel), kernel.duration) for kernel in trace.kernels]
    layout = []
    for kernel, (span, time_us) in zip(trace.kernels, timed, strict=True):
        if found := classify(kernel.name):
            kind, name = found
            layout.append((kind, work_in(span, name, time_us, owner_of)))
    return _profile(timed, layout, owner_of, trace.has_strides)


def cpu_profile(trace: Trace, reorders: Sequence[tuple[Kind, LayoutKernel]], owner_of: OwnerOf) -> Profile:
    """Return the profile of a resolved CPU trace, whose kernels are its operators, each with its self time."""
    self_time = {span: span.duration for span in trace.spans if span.role == "op"}
    for span in self_time:
        if span.parent and span.parent.op:
            self_time[span.parent.op] -= span.duration
    # The engine's wrapper is no operator, and its self time is mostly that of our own hooks.
    timed = [(span, max(time_us, 0.0)) for span, time_us in self_time.items() if not span.name.startswith(ENGINE)]
    return _profile(timed, reorders, owner_of, has_strides=True)


def work_in(span: Span | None, name: str, time_us: float, owner_of: OwnerOf) -> LayoutKernel:
    """Return a layout kernel with the operator, phase, shape and owner of the span that ran it."""
    if span is None:
        return LayoutKernel(name, time_us)
    if span.op is None:
        return LayoutKernel(name, time_us, owner=owner_of(span))
    return LayoutKernel(name, time_us, span.op.name, phase_of(span), span.op.shape, owner_of(span))


def kernels_during(trace: Trace, ranges: Sequence[Span]) -> list[Total]:
    """Return the kernels launched, from any thread, during each range. The ranges are disjoint and in time order."""
    starts = [span.start for span in ranges]
    stats = [Total()] * len(ranges)
    for kernel in trace.kernels:
        time = trace.launch_time(kernel)
        if (index := bisect_right(starts, time) - 1) >= 0 and time <= ranges[index].end:
            stats[index] += Total(1, kernel.duration)
    return stats


def _profile(
    timed: Sequence[tuple[Span | None, float]],
    layout: Sequence[tuple[Kind, LayoutKernel]],
    owner_of: OwnerOf,
    has_strides: bool,
) -> Profile:
    owner_time: dict[str, float] = defaultdict(float)
    copy_time: dict[Span, float] = defaultdict(float)
    for span, time_us in timed:
        if span is not None and (owner := owner_of(span)) is not None:
            owner_time[owner] += time_us
        if span is not None and span.copy is not None:
            copy_time[span.copy] += time_us
    transposes = tuple(work for kind, work in layout if kind == "transpose")
    copies = tuple(work_in(span, span.name, time_us, owner_of) for span, time_us in copy_time.items())
    return Profile(
        kernels=Total(len(timed), math.fsum(time_us for _, time_us in timed)),
        transposes=transposes,
        copies=copies if has_strides else None,
        other_layout=tuple(work for kind, work in layout if kind == "other_layout"),
        by_label=_label_costs(owner_time, transposes, copies),
    )


def _label_costs(times: dict[str, float], *works: Iterable[LayoutKernel]) -> dict[str, LabelCost]:
    transposes, copies = (grouped(group, lambda work: work.owner) for group in works)
    return {
        owner: LabelCost(times.get(owner, 0.0), transposes.get(owner, Total()), copies.get(owner, Total()))
        for owner in {**times, **transposes}
    }
