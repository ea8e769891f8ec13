"""Run a pointwise, a depthwise and a pointwise convolution by bands of rows, where their tensors outgrow the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autolayout.implementations.native import abi, library
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import (
    DEPTHWISE,
    POINTWISE,
    Arguments,
    KernelCall,
    WorkSize,
    uses_of,
)
from autolayout.implementations.native.planner.values import Buffer

# Of the second-level cache:
_LEAST_EXPANDED = 1.25  # what each thread has of the expanded tensor. A smaller one gains nothing
_BAND = 0.4  # the rows that are held at a time
_ALONE = WorkSize(1, 1)


def _joined(builder: Builder, expand: KernelCall, middle: KernelCall, project: KernelCall | None) -> KernelCall:
    depthwise = middle.resolved(builder, _ALONE)[1]
    in_row, out_row = depthwise.in_.width * depthwise.channels, depthwise.out.width * depthwise.channels
    stride, reach = depthwise.stride.height, (depthwise.kernel.height - 1) * depthwise.dilation.height + 1
    room = int(_BAND * library.cache_floats(2)) - (reach - stride) * in_row
    band = min(max(2, room // (stride * in_row + out_row)), depthwise.out.height)
    expanded_rows = (band - 1) * stride + reach

    def arguments(work: WorkSize) -> Arguments:
        builder.scratch = max(builder.scratch, expanded_rows * in_row + band * out_row)
        stripes = min(work.threads // math.gcd(work.images, work.threads), depthwise.out.height)
        last = abi.Conv() if project is None else project.resolved(builder, _ALONE)[1]
        first = expand.resolved(builder, _ALONE)[1]
        return "al_bottleneck", abi.Bottleneck(stripes, band, expanded_rows, first, last, depthwise)

    residual = None if project is None else project.buffers[2]
    return KernelCall(((project or middle).buffers[0], expand.buffers[1], residual), arguments)


def fuse(
    builder: Builder, calls: Sequence[KernelCall | Buffer], outputs: Sequence[Buffer], threads: int
) -> list[KernelCall | Buffer]:
    """Return the calls, with one of csrc/inference/bottleneck.c for each run of them that it suits."""
    uses, sharing = uses_of(calls, outputs), max(1, threads // (builder.batch or 1))

    def feeds(call: KernelCall | Buffer, form: str, later: KernelCall | Buffer, later_form: str) -> bool:
        if not (isinstance(call, KernelCall) and isinstance(later, KernelCall)):
            return False
        result = call.buffers[0]
        is_only_use = result is not None and result is later.buffers[1] and uses[result] == 2
        return (call.form, later.form) == (form, later_form) and is_only_use and result not in later.buffers[2:]

    result: list[KernelCall | Buffer] = []
    remaining: list = list(calls)[::-1]
    while remaining:
        call = remaining.pop()
        is_pair = remaining and feeds(call, POINTWISE, remaining[-1], DEPTHWISE)
        if is_pair and call.buffers[2] is None and remaining[-1].buffers[2] is None:
            floats = call.buffers[0].pixels * call.buffers[0].channels
            if floats >= _LEAST_EXPANDED * sharing * library.cache_floats(2):
                middle = remaining.pop()
                has_project = remaining and feeds(middle, DEPTHWISE, remaining[-1], POINTWISE)
                call = _joined(builder, call, middle, remaining.pop() if has_project else None)
        result.append(call)
    return result
