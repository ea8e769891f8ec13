"""Everything that needs a GPU, in under 8 minutes: tests, probes and benchmarks. `--device cpu` rehearses it."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch

from autolayout.private import onednn_supports
from benchmarks import harness, models
from benchmarks.probes import probes

_TESTS = ("tests/cuda/test_device.py", "tests/profiling/test_live_cuda.py")
_SECONDS = 450
_COMPILE_SECONDS = 120  # kept free before torch.compile is started


class Check:
    def __init__(self, device: str, folder: Path) -> None:
        self.device, self.folder, self.failures = device, folder, 0
        self.deadline = time.monotonic() + _SECONDS
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.md").write_text("")

    def write(self, line: str) -> None:
        print(line, flush=True)
        with (self.folder / "results.md").open("a") as file:
            print(line, file=file)

    def tests(self) -> None:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda", *_TESTS]
        environment = {**os.environ, "AUTOLAYOUT_DEVICE": self.device}
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        (self.folder / "tests.log").write_text(done.stdout)
        self.failures += done.returncode != 0
        self.write(f"\nTests: {done.stdout.splitlines()[-1]}")

    def claims(self) -> None:
        """A surprise is no failure: layouts are learned by running each layer, and a lost profile is reported."""
        self.write("\n| Claim | Expected on NVIDIA | Seen |\n| --- | --- | --- |")
        for claim, observe, expected in probes(self.device):
            try:
                seen = observe()
            except Exception as error:
                seen = repr(error)
            self.failures += "copy-on-write" in claim and seen != expected  # but the weight cache relies on this
            self.write(f"| {claim} | {expected} | {seen} |")

    def benchmark(self, name: str, workload: models.Workload, training: bool, peers: list[str]) -> None:
        label = f"{name}-{'training' if training else 'inference'}{'-compile' * bool(peers)}"
        if time.monotonic() > self.deadline - (_COMPILE_SECONDS if peers else 30):
            return self.write(f"| {label} | not run: out of time |")
        half = torch.float16 if self.device == "cuda" else torch.bfloat16 if onednn_supports(torch.bfloat16) else None
        names, budget = ["one_liner", *peers, "autolayout"], 8 if self.device == "cuda" else 1
        try:
            row = harness.race(workload, names, training, 10, self.device, half, budget=budget)
        except Exception:
            self.failures += 1
            (self.folder / f"{label}.log").write_text(traceback.format_exc())
            return self.write(f"| {label} | failed: see {label}.log |")
        ours = row["autolayout"]
        ours.report.save(self.folder / label)
        # In half precision even the one-liner moves the outputs, so it is the yardstick.
        self.failures += not ours.error < max(0.05, 4 * row["one_liner"].error)
        counts = [
            p["transposes"]["count"] if p["measured"] else "not measured"
            for p in (ours.report.before, ours.report.after)
        ]
        ratios = [f"{row[key].speedup:.2f}" if key in row else "" for key in ("one_liner", "compile", "autolayout")]
        cells = [f"{workload[1][0] / ours.seconds:.0f}", *ratios, "{} to {}".format(*counts), f"{ours.error:.1g}"]
        return self.write(f"| {label} | {' | '.join(cells)} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "gpu-check")))
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu rehearses the check at small sizes")
    check, workloads = Check(args.device, args.out), models.GPU if on_gpu else models.REHEARSAL
    title = torch.cuda.get_device_name() if on_gpu else "A rehearsal on the CPU: none of these is a GPU figure"
    check.write(f"# {title}\n\ntorch {torch.__version__}")
    check.tests()
    check.claims()
    columns = ["Workload", "Images/s", "One-liner", "torch.compile", "autolayout", "Transposes", "Error"]
    check.write(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for training in (True, False):
        for name, workload in workloads.items():
            check.benchmark(name, workload, training, [])
    for name, workload in workloads.items() if on_gpu else ():
        check.benchmark(name, workload, False, ["compile"])
    check.write(f"\n{check.failures} failures")
    return int(check.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
