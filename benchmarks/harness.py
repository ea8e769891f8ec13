"""Set up the contenders for one workload, check their results, and time them in turns."""

from __future__ import annotations

import copy
import functools
import io
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import autolayout
from autolayout import devices
from autolayout.core.layout import FORMATS
from benchmarks.models import Workload


def _one_liner(model: nn.Module, x: torch.Tensor, **_: Any) -> Callable[..., Any]:
    autolayout.apply_channels_last(model)
    return lambda x: model(x.contiguous(memory_format=FORMATS.get(x.dim(), torch.contiguous_format)))


def _layout_only(model: nn.Module, x: torch.Tensor, **options: Any) -> Callable[..., Any]:
    entries = [autolayout.unregister(entry.name) for entry in autolayout.registered()]
    try:
        return autolayout.optimize(model, x, **options)
    finally:
        for entry in entries:
            autolayout.register(entry)


def _frozen(model: nn.Module, x: torch.Tensor, **_: Any) -> Callable[..., Any]:
    from torch._inductor import config  # the only way to switch freezing on

    with config.patch(freezing=True), torch.no_grad():  # it has to be on while Dynamo traces
        compiled = torch.compile(lambda x: model(x))
        compiled(x)
    return compiled


def _as_onnx(model: nn.Module, x: torch.Tensor) -> bytes:
    stream = io.BytesIO()
    torch.onnx.export(model, (x,), stream, dynamo=False, input_names=["x"])
    return stream.getvalue()


def _onnxruntime(model: nn.Module, x: torch.Tensor, **_: Any) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a call, as they do by default, but not afterwards, when that would slow the others.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_as_onnx(model, x), options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _openvino(model: nn.Module, x: torch.Tensor, **_: Any) -> Callable[..., Any]:
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",  # it would pick bfloat16 where the processor has it
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(core.read_model(_as_onnx(model, x)), "CPU", settings).create_infer_request()
    return lambda x: torch.from_numpy(request.infer([x.numpy()], share_inputs=True)[0])


CONTENDERS: dict[str, Callable[..., Callable[..., Any]]] = {
    "original": lambda model, x, **_: model,
    "one_liner": _one_liner,
    "layout_only": _layout_only,
    "compile": lambda model, x, **_: torch.compile(model),
    "reduce_overhead": lambda model, x, **_: torch.compile(model, mode="reduce-overhead"),
    "compile_frozen": _frozen,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "autolayout": autolayout.optimize,
    "with_compile": functools.partial(autolayout.optimize, compile=True),
}


@dataclass(frozen=True)
class Result:
    """One contender's part in a race.

    Attributes:
        times: The seconds that its step took in each round.
        speedup: The median of the ratios to the original's step in the same round.
        set_up: The seconds that it took to get ready, its first step included.
        error: The error of its first output, relative to the original's.
        report: The report, for ``"autolayout"`` and ``"with_compile"``.
    """

    times: list[float]
    speedup: float
    set_up: float
    error: float
    report: autolayout.Report | None

    @property
    def seconds(self) -> float:
        """The median step."""
        return statistics.median(self.times)


def paired_speedup(times: Sequence[float], over: Sequence[float]) -> float:
    """Return the median of the ratios between two contenders' steps in the same round."""
    return statistics.median(theirs / ours for ours, theirs in zip(times, over, strict=True))


def timed(function: Callable[[], Any], device: str = "cpu") -> float:
    """Call a function once, and return the seconds until the device has finished its work."""
    wait = devices.of(device).synchronize
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def step(model: nn.Module, run: Callable[..., Any], x: torch.Tensor, autocast: torch.dtype | None) -> torch.Tensor:
    """Call ``run``, go backward too if the model is in train mode, and return the first output."""
    with torch.set_grad_enabled(model.training), torch.autocast(x.device.type, autocast, autocast is not None):
        outputs = tree_leaves(run(x))
    if model.training:
        model.zero_grad()
        sum(output.float().square().mean() for output in outputs).backward()
    return outputs[0].detach()


def take_turns(steps: dict[str, Callable[[], Any]], rounds: int, device: str, settle: bool) -> dict[str, list[float]]:
    """Return each step's times, in rotating order. With ``settle``, an untimed call goes before each timed one."""
    names = list(steps)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            if settle:
                steps[name]()
            times[name].append(timed(steps[name], device))
    return times


def race(
    workload: Workload,
    names: Sequence[str],
    training: bool,
    rounds: int,
    device: str = "cpu",
    autocast: torch.dtype | None = None,
    **options: Any,
) -> dict[str, Result]:
    """Race contenders against the original model, and return a Result for each and for ``"original"``.

    Args:
        workload: A function that builds the model, and the shape of its input.
        names: Keys of ``CONTENDERS``.
        training: Whether a step is forward and backward. The optimizer is left out, being the same for all.
        rounds: How often each step is timed.
        device: Where to run.
        autocast: The dtype for mixed precision, or None.
        options: More arguments for ``autolayout.optimize``.
    """
    torch.manual_seed(0)
    torch.compiler.reset()
    source, x = workload[0]().to(device).train(training), torch.randn(workload[1], device=device)
    steps: dict[str, Callable[[], Any]] = {}
    outputs, set_up, reports = {}, {}, {}
    for name in ("original", *names):
        model, start = copy.deepcopy(source), time.perf_counter()
        run = CONTENDERS[name](model, x, autocast=autocast, **options)
        steps[name] = functools.partial(step, model, run, x, autocast)
        torch.manual_seed(1)
        outputs[name] = steps[name]().to(torch.float32, copy=True)  # a CUDA graph overwrites its output
        set_up[name] = time.perf_counter() - start
        if name in ("autolayout", "with_compile"):
            reports[name] = autolayout.report_of(run)
        steps[name]()
    # On the CPU, the previous contender's threads may still be spinning. A training step is too long to notice.
    times = take_turns(steps, rounds, device, settle=devices.of(device).is_host and not training)
    want = outputs["original"]
    return {
        name: Result(
            times=times[name],
            speedup=paired_speedup(times[name], times["original"]),
            set_up=set_up[name],
            error=float((outputs[name] - want).norm() / want.norm()),
            report=reports.get(name),
        )
        for name in steps
    }
