"""Work out what encloses each span and launch, and which forward operator each backward one belongs to."""

from __future__ import annotations

import functools
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from autolayout.profiling.events import LaunchEvent, Span, Thread, Trace

ENGINE = "autograd::engine::evaluate_function"
_BACKWARD = re.compile(rf"^{ENGINE}|Backward\d*$")
CONVOLUTION = re.compile(r"conv(olution|\dd|_transpose|_depthwise|_dilated)")


def resolve(trace: Trace, labels: Mapping[str, str] | None = None) -> None:
    """Fill in the context of every span and launch. `labels` maps the names of our own ranges to their labels."""
    trace.spans.sort(key=lambda span: (span.start, -span.duration))
    links = _forward_links(trace.spans)
    stacks: dict[Thread, list[Span]] = defaultdict(list)
    module_paths: dict[tuple[str, str], str] = {}
    launches = sorted(trace.launches.values(), key=lambda launch: launch.time, reverse=True)
    # One sweep over all threads in time order, so that a forward operator is resolved before its backward.
    for span in trace.spans:
        while launches and launches[-1].time < span.start:
            _place(launches.pop(), stacks)
        stack = stacks[span.thread]
        # By the middle, because rounding makes a child outlast its parent and neighbours overlap.
        middle = span.start + span.duration / 2
        while stack and stack[-1].end < middle:
            stack.pop()
        _inherit(span, stack[-1] if stack else None, links.get(span))
        if span.role == "module":
            # Instance names are unique, and a module rerun by checkpointing has lost the callers it first had.
            path = f"{span.module}.{span.name}" if span.module else span.name
            span.module = module_paths.setdefault((span.thread[0], span.name), path)
        elif span.role == "range" and labels:
            span.label = labels.get(span.name, span.label)
        stack.append(span)
    while launches:
        _place(launches.pop(), stacks)


def phase_of(span: Span) -> str:
    """Return "forward", "backward", or "recompute" for a forward convolution inside the backward pass."""
    if not span.backward:
        return "forward"
    name = span.op.name if span.op else ""
    return "recompute" if CONVOLUTION.search(name) and "backward" not in name.lower() else "backward"


def _place(launch: LaunchEvent, stacks: Mapping[Thread, list[Span]]) -> None:
    stack = stacks[launch.thread]
    while stack and stack[-1].end < launch.time:
        stack.pop()
    launch.span = stack[-1] if stack else None


def _inherit(span: Span, parent: Span | None, forward: Span | None) -> None:
    if parent is not None:
        span.parent, span.op, span.copy, span.backward = parent, parent.op, parent.copy, parent.backward
    if (owner := forward or parent) is not None:
        span.label = owner.label
        if span.module is None:
            span.module = owner.module
    if span.role == "op":
        span.op = span
        span.backward |= _is_backward(span.name)
        if span.changes_layout and span.copy is None:
            span.copy = span


@functools.lru_cache(maxsize=4096)
def _is_backward(name: str) -> bool:
    return _BACKWARD.search(name) is not None


def _forward_links(spans: Iterable[Span]) -> dict[Span, Span]:
    """Return the forward operator of each backward one. `spans` are in time order."""
    forward: dict[Thread, dict[int, Span]] = defaultdict(dict)
    backward: dict[tuple[str, int | None], list[tuple[int, Span]]] = defaultdict(list)
    for span in spans:
        if span.sequence is None:
            continue
        if span.forward_thread or _is_backward(span.name):
            backward[span.thread[0], span.forward_thread].append((span.sequence, span))
        else:
            # Operators that record no autograd node repeat the next number: the last one to carry it made the node.
            forward[span.thread][span.sequence] = span
    links = {}
    for (process, _), nodes in backward.items():
        made = _best_thread(nodes, [ops for thread, ops in forward.items() if thread[0] == process])
        numbers = sorted(made)
        for sequence, span in nodes:
            # A write to a view makes extra nodes, whose numbers follow that of the operator.
            if (index := bisect_right(numbers, sequence)) and (op := made[numbers[index - 1]]).start < span.start:
                links[span] = op
    return links


def _best_thread(nodes: list[tuple[int, Span]], threads: list[dict[int, Span]]) -> dict[int, Span]:
    """Return the operators of the thread that made `nodes`.

    `Fwd thread id` is the profiler's own count of threads, which the trace never maps to a `tid`, and every thread
    numbers its nodes from zero. So take the thread whose operators agree best, by number and then by name.
    """
    votes: Counter[int] = Counter()
    for index, ops in enumerate(threads):
        for sequence, span in nodes:
            if (op := ops.get(sequence)) is not None and op.start < span.start:
                stem = op.name.rpartition("::")[2].replace("_", "").lower()
                votes[index] += 1 + (stem in span.name.lower())
    return threads[votes.most_common(1)[0][0]] if votes else {}
