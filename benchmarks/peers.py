"""Race autolayout against what a user could pick instead, on the CPU, and print a Markdown table."""

from __future__ import annotations

import argparse
import statistics
import warnings

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import harness, models

_PEERS = {"inference": ["compile", "compile_frozen", "onnxruntime"], "training": []}


def floor_seconds(workload: models.Workload, training: bool) -> float:
    """The step's convolution and matmul FLOPs, as written, at the rate of a large matrix product just now."""
    model, square = workload[0]().train(training), torch.randn(1536, 1536)
    with torch.set_grad_enabled(training), FlopCounterMode(display=False) as counter:
        output = model(torch.randn(workload[1]))
        if training:
            output.sum().backward()
    product = statistics.median(harness.timed(lambda: square @ square) for _ in range(7))
    return counter.get_total_flops() / (2 * len(square) ** 3) * product


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=_PEERS)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(models.CPU))
    parser.add_argument("--peers", nargs="*", choices=_PEERS["inference"])
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    names = ["one_liner", "layout_only", *(_PEERS[args.mode] if args.peers is None else args.peers), "autolayout"]
    print("| Workload |", " | ".join(names), "| Set-up | Time over floor |\n|" + " --- |" * (len(names) + 3))
    rows = []
    for key in args.workloads or models.CPU:
        row = harness.race(models.CPU[key], names, args.mode == "training", args.rounds)
        ours = row["autolayout"]
        if not ours.error < 1e-2:
            raise SystemExit(f"{key}: the output differs from the original's by {ours.error:.2g}")
        distance = ours.seconds / floor_seconds(models.CPU[key], args.mode == "training")
        cells = " | ".join(f"{row[name].speedup:.2f}" for name in names)
        print(f"| {key} | {cells} | {ours.set_up:.0f} s | {distance:.2f} |", flush=True)
        rows.append(row)
    means = (statistics.geometric_mean(row[name].speedup for row in rows) for name in names)
    print("| Geometric mean |", " | ".join(f"{mean:.2f}" for mean in means), "| | |")


if __name__ == "__main__":
    main()
