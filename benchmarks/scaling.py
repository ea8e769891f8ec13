"""Time each workload on more and more threads, and print a Markdown table."""

from __future__ import annotations

import argparse
import copy
import functools
import statistics
import warnings

import torch

import autolayout
from autolayout import devices
from benchmarks import harness, models

_WORKLOADS = {**models.CPU, **models.OTHERS, **models.HYBRIDS}
_USUAL = ("resnet50", "mobilenet_v3", "convnext_tiny", "swin_tiny", "speech_front_end")


def rows(key: str, batch: int, training: bool, peers: list[str], counts: list[int], rounds: int) -> list[list[str]]:
    """Return a row of times for autolayout, and a row for its lead over each peer. The plan takes every default."""
    make, shape = _WORKLOADS[key]
    model, x = make().train(training), torch.randn(batch, *shape[1:])
    ours = copy.deepcopy(model)
    fast = autolayout.optimize(ours, x, strategy="channels_last")
    cells: dict[str, list[str]] = {name: [] for name in ("autolayout", *peers)}
    for threads in counts:
        torch.set_num_threads(threads)
        steps = {"autolayout": functools.partial(harness.step, ours, fast, x, None)}
        for name in peers:
            theirs = copy.deepcopy(model)
            steps[name] = functools.partial(harness.step, theirs, harness.CONTENDERS[name](theirs, x), x, None)
        for step in [*steps.values()] * 3:
            step()
        times = harness.take_turns(steps, rounds, "cpu", settle=not training)
        cells["autolayout"].append(f"{statistics.median(times['autolayout']) * 1e3:.2f} ms")
        for name in peers:
            cells[name].append(f"{harness.paired_speedup(times['autolayout'], times[name]):.2f}x")
    return [[key, "time" if name == "autolayout" else f"over {name}", *found] for name, found in cells.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["inference", "training"])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=_USUAL, help=", ".join(_WORKLOADS))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, nargs="+", help="default: powers of two, up to torch's number")
    parser.add_argument("--peers", nargs="*", default=["one_liner"], choices=["one_liner", "onnxruntime", "openvino"])
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    if unknown := [key for key in args.workloads if key not in _WORKLOADS]:
        parser.error(f"there is no workload named {unknown[0]!r}; there are {', '.join(_WORKLOADS)}")
    warnings.simplefilter("ignore")
    counts = args.threads or [1 << power for power in range(torch.get_num_threads().bit_length())]
    print(f"{devices.HOST.name()}, batch {args.batch}\n")
    print("| Workload | Threads |", " | ".join(map(str, counts)), "|")
    print("| --- " * (2 + len(counts)) + "|")
    for key in args.workloads:
        for row in rows(key, args.batch, args.mode == "training", args.peers, counts, args.rounds):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
