"""The steps of the GPU check. Each runs in the worker process, and returns an Outcome."""

from __future__ import annotations

import functools
import gc
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import autolayout
from autolayout import devices
from autolayout.private import onednn_supports
from autolayout.profiling import live, session
from autolayout.verify.race import ratio
from benchmarks import harness, models, probes

TESTS = ("tests/cuda", "tests/profiling/test_live_cuda.py")  # all that have a case for a GPU
# Compiling takes most of the time of these, so on a GPU each gets a process of its own.
_LONG_TESTS = tuple(f"tests/cuda/kernels/test_{name}.py" for name in ("arithmetic", "training", "portable"))
_SUMMARY_S = 5  # for an interrupted pytest to print its failures
_ROUNDS, _SMALL_BATCH_ROUNDS = 12, 60
COMPILE_COLUMNS = {"compile": "torch.compile over one-liner", "reduce_overhead": "With reduce-overhead"}
_NOISE = 0.02  # a slowdown has to be this large as well as significant


@dataclass(frozen=True)
class Case:
    """One row of the table of benchmarks.

    Attributes:
        workload: A key of ``models.GPU`` and of ``models.REHEARSAL``.
        training: Whether a step is forward and backward.
        goal: The speed that is aimed for on an H100, over the one-liner's.
        batch: A batch size so small that the host is the limit, or None for the workload's own.
        cudnn_benchmark: The value of ``torch.backends.cudnn.benchmark``.
        keep_traces: Whether to keep the profiler's traces from before and after.
    """

    workload: str
    training: bool = False
    goal: float = 1.0
    batch: int | None = None
    cudnn_benchmark: bool = False
    keep_traces: bool = False

    @property
    def label(self) -> str:
        label = f"{self.workload}-{'training' if self.training else 'inference'}"
        if self.batch is not None:
            label += f"-batch-{self.batch}"
        return f"{label}-cudnn.benchmark" if self.cudnn_benchmark else label


@dataclass
class Outcome:
    """What a step found: Markdown for a section of its own, cells for its case's row, and failures."""

    text: str = ""
    cells: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


def half_precision(device: str) -> torch.dtype | None:
    """Return the type to autocast to. None on a CPU without bfloat16, where torch's kernels for it are very slow."""
    target = devices.of(device)
    if target.uses_onednn and not onednn_supports(target.autocast_dtype):
        return None
    return target.autocast_dtype


def claims(device: str) -> Outcome:
    """Probe the beliefs about CUDA. A surprise is no failure, because each layer is tried on the device anyway."""
    target = devices.of(device)
    libraries = ", ".join(f"{name} {version}" for name, version in target.libraries().items())
    lines = [f"{target.name()}; torch {torch.__version__}, {libraries}", ""]
    lines += ["| Claim | Expected on NVIDIA | Seen |", "| --- | --- | --- |"]
    for claim, observe, expected in probes.probes(device):
        try:
            seen = observe()
        except Exception as error:
            seen = " ".join(repr(error).replace("|", "/").split())[:200]
        lines.append(f"| {claim} | {expected} | {seen} |")
    return Outcome("\n".join(lines))


def _pytest(device: str, seconds: float, arguments: Sequence[str]) -> Outcome:
    """Run the tests that are marked ``cuda``, and print each line as it comes, so that none is lost at a time limit."""
    command = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-m", "cuda"]
    last = ""
    with subprocess.Popen(
        [*command, *arguments],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "AUTOLAYOUT_DEVICE": device},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        interrupt = threading.Timer(seconds - _SUMMARY_S, process.send_signal, [signal.SIGINT])
        kill = threading.Timer(seconds, process.kill)
        interrupt.start()
        kill.start()
        for line in process.stdout or ():
            print(line, end="", flush=True)
            last = line.strip("= \n") or last
        was_stopped = interrupt.finished.is_set()
        interrupt.cancel()
        kill.cancel()
    if was_stopped:
        return Outcome(last, failures=[f"pytest was stopped at its limit of {seconds:.0f} s: {last}"])
    return Outcome(last, failures=[f"pytest says: {last}"] if process.returncode else [])


def tests(device: str, seconds: float) -> Outcome:
    """Run the tests that need a GPU. Their output goes to the log."""
    apart = () if devices.of(device).is_host else _LONG_TESTS
    runs = [[path] for path in apart] + [[*TESTS, *(f"--ignore={path}" for path in apart)]]
    with futures.ThreadPoolExecutor(len(runs)) as pool:
        outcomes = list(pool.map(functools.partial(_pytest, device, seconds), runs))
    text = "\n".join(f"- `{run[0]}`: {outcome.text}" for run, outcome in zip(runs, outcomes, strict=True))
    return Outcome(text, failures=[failure for outcome in outcomes for failure in outcome.failures])


def kernels(device: str) -> Outcome:
    """Time each of our kernels beside torch's own. The log gets each row at once."""
    from benchmarks import gpu_kernels

    return Outcome(gpu_kernels.report(device, on_row=print))


def _race(device: str, case: Case, rival: str, **options: Any) -> dict[str, harness.Result]:
    torch.backends.cudnn.benchmark = case.cudnn_benchmark
    try:
        names = ["one_liner", rival]
        autocast = half_precision(device)
        rounds = _ROUNDS if case.batch is None or devices.of(device).is_host else _SMALL_BATCH_ROUNDS
        return harness.race(_workload(device, case), names, case.training, rounds, device, autocast, **options)
    finally:
        torch.backends.cudnn.benchmark = False
        gc.collect()
        torch.cuda.empty_cache()  # the tests run in another process


def _workload(device: str, case: Case) -> models.Workload:
    make, shape = (models.REHEARSAL if devices.of(device).is_host else models.GPU)[case.workload]
    return make, (case.batch or shape[0], *shape[1:])


def benchmark(device: str, case: Case, folder: Path) -> Outcome:
    """Race autolayout against the one-liner, and save its report in a folder."""
    rehearsal = devices.of(device).is_host
    row = _race(device, case, "autolayout", budget=0.5 if rehearsal else 8, report=folder / f"{case.label}.json")
    ours, one_liner, report = row["autolayout"], row["one_liner"], row["autolayout"].report
    if case.keep_traces:
        _keep_traces(device, case, report, folder / f"{case.label}-traces")
    gain = ratio(one_liner.times, ours.times)
    counts = [p["transposes"]["count"] if p["measured"] else "not measured" for p in (report.before, report.after)]
    cells = {
        "Images/s": f"{_workload(device, case)[1][0] / ours.seconds:.0f}",
        "One-liner over original": f"{one_liner.speedup:.2f}",
        "autolayout over one-liner": f"{gain.median:.2f} ({gain.low:.2f} to {gain.high:.2f})",
        "Goal": "" if rehearsal else f"{case.goal:.1f}: {'met' if gain.median >= case.goal else 'missed'}",
        "Transposes": "{} to {}".format(*counts),
        "Error": f"{ours.error:.1g}",
        "Set-up": f"{ours.set_up:.0f} s",
    }
    failures = []
    # In half precision even the one-liner moves the outputs, so it is the yardstick.
    if not ours.error < max(0.05, 4 * one_liner.error):
        failures.append(f"its output differs from the original's by {ours.error:.2g}")
    if not rehearsal:
        failures += missed_promises(ours.times, one_liner.times, report.data)
    return Outcome(cells=cells, failures=failures)


def _keep_traces(device: str, case: Case, plan: autolayout.Report, folder: Path) -> None:
    """Replay an inference plan, and write the profiler's traces of one call before and after it."""
    (make, shape), autocast = _workload(device, case), half_precision(device)
    model, x = make().to(device).eval(), torch.randn(shape, device=device)
    runs = {"before": model, "after": autolayout.optimize(model, x, plan=plan, autocast=autocast)}
    with torch.no_grad(), torch.autocast(device, autocast, autocast is not None):
        for name, run in runs.items():
            run(x)
            live.record(lambda _, run=run: run(x), x.device, live.tensorboard_path(folder, name))


def missed_promises(times: Sequence[float], one_liner_times: Sequence[float], record: Mapping[str, Any]) -> list[str]:
    """Return how a result falls short on a GPU: slower than the one-liner, or with transposes inside a region."""
    failures, gain = [], ratio(one_liner_times, times)
    if gain.high < 1 and gain.median < 1 - _NOISE:
        failures.append(f"it runs at {gain.median:.2f}x of the one-liner's speed")
    if not record["after"]["measured"]:
        return [*failures, f"its transposes could not be counted: {record['after']['reason']}"]
    layers = [layer for layer in record["plan"]["layers"] if layer["mode"] == record["mode"]]
    convolutions = [layer for layer in layers if any(op.startswith("conv") for op in layer["ops"])]
    inside = {layer["module"] for layer in layers if layer["layout"] == "channels_last"}
    # The profile counts by module, and one module may have convolutions on both sides of a border.
    inside -= {layer["module"] for layer in convolutions if layer["layout"] != "channels_last"}
    left = sorted(inside.intersection(record["after"]["transposes"]["by_module"]))
    if left and record["plan"]["applied"]:
        failures.append(f"library transposes remain inside a region, in {', '.join(map(repr, left))}")
    return failures


def compiled(device: str, case: Case, peer: str) -> Outcome:
    """Race a key of ``COMPILE_COLUMNS`` against the one-liner. The rehearsal does not compile, to save time."""
    rehearsal = devices.of(device).is_host
    with torch.compiler.set_stance("force_eager" if rehearsal else "default"):
        row = _race(device, case, peer)
    gain = ratio(row["one_liner"].times, row[peer].times)
    set_up = "not compiled" if rehearsal else f"set-up {row[peer].set_up:.0f} s"
    return Outcome(cells={COMPILE_COLUMNS[peer]: f"{gain.median:.2f} ({set_up})"})


def lost_kernels() -> int | None:
    """Return how many kernels the profiler dropped at the start of this process's last GPU session."""
    return session.primer.lost
