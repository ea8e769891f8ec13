"""Everything that needs a GPU, within a time limit: probes, tests and benchmarks. `--device cpu` rehearses it.

It runs from a bare checkout and downloads nothing. It writes results.md after every step, log.txt and reports.zip.
"""

from __future__ import annotations

import argparse
import faulthandler
import functools
import math
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import gpu_steps
from benchmarks.gpu_steps import Case, Outcome

_STARTED = time.monotonic()
_SECONDS = 540
_STEP_S = 200  # a step that takes longer is taken to hang
_FEWEST_S = 15  # no step starts with less time left
_GRACE_S = 3  # for the worker to end by itself
_TESTS_S = _STEP_S - 20
_CLOSING_S = 5  # kept for stopping the worker and writing the files
_COLUMNS = (
    "Images/s",
    "One-liner over original",
    "autolayout over one-liner",
    "Goal",
    *gpu_steps.COMPILE_COLUMNS.values(),
    "Transposes",
    "Error",
    "Set-up",
)
_GOALS = (
    Case("resnet50", goal=1.4, keep_traces=True),
    Case("vae_decoder", goal=1.5),
    Case("ssd300", training=True, goal=1.1),
    Case("resnet50", training=True, goal=1.1),
)
_SMALL_BATCHES = (Case("resnet50", batch=1), Case("resnet50", training=True, batch=8))
_NORMS = (Case("group_norm_resnet"), Case("unet3d"), Case("group_norm_resnet", True), Case("unet3d", True))
_OTHERS = (
    Case("resnet50", cudnn_benchmark=True),
    Case("group_norm_resnet", batch=1),
    Case("ssd300"),
    *(Case(name, training) for training in (False, True) for name in ("unet", "resnext50", "r3d_18")),
)


@dataclass(frozen=True)
class Step:
    """A picklable function to call in the worker. Its cells go into the table's row ``row``."""

    name: str
    run: Callable[[], Outcome]
    row: str | None = None


def schedule(device: str, reports: Path, rehearsal: bool) -> list[Step]:
    """Return the steps, the most informative first. The rehearsal leaves out the last ones."""

    def benchmarks(cases: Sequence[Case]) -> list[Step]:
        return [Step(c.label, functools.partial(gpu_steps.benchmark, device, c, reports), c.label) for c in cases]

    def compiled(cases: Sequence[Case], peers: Iterable[str] = ("compile",)) -> list[Step]:
        return [
            Step(f"{case.label}-{peer}", functools.partial(gpu_steps.compiled, device, case, peer), case.label)
            for case in cases
            for peer in peers
        ]

    steps = [
        Step("Probes", functools.partial(gpu_steps.claims, device)),  # first: some need a process without a profiler
        *benchmarks(_GOALS[:1] + _SMALL_BATCHES + _GOALS[1:2]),
        Step("Tests", functools.partial(gpu_steps.tests, device, _TESTS_S)),
        *compiled(_SMALL_BATCHES[:1], gpu_steps.COMPILE_COLUMNS),  # CUDA graphs matter where the host is the limit
        *benchmarks(_GOALS[2:]),
        *compiled(_GOALS[:1]),
        Step("Kernels", functools.partial(gpu_steps.kernels, device)),
        *benchmarks(_NORMS[:2]),
    ]
    if rehearsal:
        return steps
    steps += compiled(_GOALS[1:2]) + compiled(_SMALL_BATCHES[1:], gpu_steps.COMPILE_COLUMNS)
    steps += benchmarks(_NORMS[2:] + _OTHERS[:2]) + compiled(_GOALS[2:] + _NORMS[:2])
    return steps + compiled(_GOALS, ["reduce_overhead"]) + benchmarks(_OTHERS[2:])


def _serve(connection: Connection, log: Path) -> None:
    """Run the steps that the parent sends, with all output going to the log."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # so that pytest and the compilers end with this process
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # a step that is killed keeps its output
    while True:
        try:
            step, seconds = connection.recv()
        except EOFError:
            return
        print(f"\n==== {step.name}")
        faulthandler.dump_traceback_later(seconds)  # shows where it was when it was stopped
        try:
            reply = step.run(), gpu_steps.lost_kernels()
        except Exception as error:
            traceback.print_exc()
            reply = type(error).__name__
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        connection.send(reply)


class Crash(Exception):
    """A step raised, or its process died."""


class Worker:
    """A process for the steps. It is replaced after any error, because a CUDA error can spoil a process for good."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._running: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def run(self, step: Step, seconds: float) -> tuple[Outcome, int | None]:
        """Return a step's outcome, and the number of kernels that the profiler loses. Raises Crash or TimeoutError."""
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            self._running = context.Process(target=_serve, args=(theirs, self._log)), ours
            self._running[0].start()
            theirs.close()
        process, connection = self._running
        try:
            connection.send((step, seconds))
            reply = connection.recv() if connection.poll(seconds) else None
        except (EOFError, OSError):
            self.stop()
            raise Crash(f"its process ended with status {process.exitcode}") from None
        if isinstance(reply, tuple):
            return reply
        self.stop()
        raise TimeoutError if reply is None else Crash(f"it raised {reply}")

    def stop(self) -> None:
        if self._running is None:
            return
        (process, connection), self._running = self._running, None
        connection.close()  # an idle worker ends at this
        process.join(_GRACE_S)
        if process.is_alive():
            try:
                os.killpg(process.pid, signal.SIGKILL)
            except (AttributeError, OSError):  # Windows has no groups, and a new process may not have its own yet
                process.kill()
            process.join(1)


class Results:
    """All that the steps have found."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.rows: dict[str, dict[str, str]] = {}
        self.sections: dict[str, str] = {}
        self.failures: list[str] = []
        self.not_run: list[str] = []
        self.lost_kernels: list[int] = []

    def add(self, step: Step, outcome: Outcome) -> None:
        if step.row is not None and outcome.cells:
            self.rows.setdefault(step.row, {}).update(outcome.cells)
        if outcome.text:
            self.sections[step.name] = outcome.text
        self.failures += [f"{step.name}: {failure}" for failure in outcome.failures]

    def markdown(self) -> str:
        table = [("Workload", *_COLUMNS), ("---",) * (1 + len(_COLUMNS))]
        table += [(label, *(cells.get(column, "") for column in _COLUMNS)) for label, cells in self.rows.items()]
        parts = [f"# {self.title}", "\n".join(f"| {' | '.join(row)} |" for row in table)]
        if self.not_run:
            parts.append(f"Out of time for: {', '.join(self.not_run)}.")
        if self.lost_kernels:
            first, last = self.lost_kernels[0], self.lost_kernels[-1]
            parts.append(f"The profiler lost a session's first {first} kernels at the start, and {last} at the end.")
        parts += [f"## {name}\n\n{text}" for name, text in self.sections.items()]
        parts += ["## Failures", *(f"- {failure}" for failure in self.failures), f"{len(self.failures)} failures"]
        return "\n\n".join(parts) + "\n"


def run(steps: Sequence[Step], title: str, deadline: float, out: Path, reports: Path) -> Results:
    """Run the steps in order until a time on ``time.monotonic``, and bring the files up to date after each."""
    results, worker = Results(title), Worker(out / "log.txt")
    (out / "log.txt").write_text("")

    def save() -> None:
        (out / "results.md").write_text(results.markdown(), encoding="utf-8")
        shutil.make_archive(str(out / "reports"), "zip", reports)

    try:
        for step in steps:
            start = time.monotonic()
            left_s = deadline - _CLOSING_S - start
            if left_s < _FEWEST_S:
                results.not_run.append(step.name)
                continue
            try:
                outcome, lost = worker.run(step, min(left_s, _STEP_S))
                if lost is not None:
                    results.lost_kernels.append(lost)
            except Crash as crash:
                outcome = Outcome(failures=[f"{crash}; see log.txt"])
            except TimeoutError:
                if left_s <= _STEP_S:
                    results.not_run.append(step.name)
                    continue
                outcome = Outcome(failures=[f"it was stopped after {_STEP_S} s; see log.txt"])
            results.add(step, outcome)
            print(f"{step.name}: {'; '.join(outcome.failures) or 'ok'} ({time.monotonic() - start:.0f} s)", flush=True)
            save()
    finally:
        worker.stop()
    if len(results.not_run) == len(steps):
        results.failures.append("there was no time for any step; raise --seconds")
    save()
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="WORD", help="run only the steps whose names hold one of these")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="the time limit (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "gpu-check")), help="default: $OUT")
    args = parser.parse_args()
    rehearsal = args.device == "cpu"
    if not rehearsal and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu rehearses the check at small sizes")
    if not _FEWEST_S + _CLOSING_S < args.seconds < math.inf:
        parser.error(f"--seconds must be more than {_FEWEST_S + _CLOSING_S}, not {args.seconds:g}")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as reports:
        steps = schedule(args.device, Path(reports), rehearsal)
        for word in args.steps:
            if not any(word.lower() in step.name.lower() for step in steps):
                parser.error(f"no step's name holds {word!r}; there are {', '.join(step.name for step in steps)}")
        if args.steps:
            steps = [step for step in steps if any(word.lower() in step.name.lower() for word in args.steps)]
        try:
            args.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot write to {args.out}: {error.strerror}")
        title = "A rehearsal on the CPU: none of these is a GPU figure" if rehearsal else "GPU check"
        results = run(steps, title, _STARTED + args.seconds, args.out, Path(reports))
    print(f"\n{results.markdown()}", end="")
    return int(bool(results.failures))


if __name__ == "__main__":
    sys.exit(main())
