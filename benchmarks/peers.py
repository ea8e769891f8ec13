"""Race autolayout against what a user could pick instead, on the CPU, and print Markdown tables."""

from __future__ import annotations

import argparse
import statistics
import warnings

import torch
from torch.utils.flop_counter import FlopCounterMode

import autolayout
from benchmarks import harness, models

_PEERS = {"inference": ["compile", "compile_frozen", "onnxruntime", "openvino"], "training": []}
_MOST_ERROR = 1e-2
_SIDE = 1536  # of the matrices that give the GEMM floor
_WORKLOADS = {**models.CPU, **models.OTHERS, **models.HYBRIDS}


def _flops_per_second() -> float:
    """Return the rate of a large matrix product: as a matmul or as a 1x1 convolution, whichever torch runs faster.

    They use different libraries, and MKL's matmul does without AVX-512 on AMD's processors.
    """
    square = torch.randn(_SIDE, _SIDE)
    image, weight = square.view(1, 32, -1, _SIDE).permute(0, 3, 1, 2), square[:, :, None, None]
    products = (lambda: square @ square), (lambda: torch.conv2d(image, weight))
    return 2 * _SIDE**3 / min(statistics.median(harness.timed(product) for _ in range(7)) for product in products)


def floor_seconds(workload: models.Workload, training: bool) -> float:
    """Return the GEMM floor: a step's convolution and matmul FLOPs, at the present rate of a large matrix product.

    The FLOPs are those of the model as written, so Winograd's algorithm can go below the floor. A training step counts
    as three forward passes, because torch 2.14's counter takes a grouped convolution's weight gradient for a dense one.
    """
    model = workload[0]().train(training)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.randn(workload[1]))
    return counter.get_total_flops() * (3 if training else 1) / _flops_per_second()


def best_peer(row: dict[str, harness.Result]) -> str:
    """Return the name of the fastest contender that is not autolayout's and gave the right output."""
    peers = [name for name in row if name not in ("autolayout", "layout_only") and row[name].error < _MOST_ERROR]
    return min(peers, key=lambda name: row[name].seconds)


def costliest_layers(report: autolayout.Report, count: int) -> list[list[str]]:
    """Return table rows for the layers whose chosen candidates took longest when they were timed alone."""
    timed = [
        (candidate["time_us"], layer)
        for layer in report.data["plan"]["layers"]
        for candidate in layer["candidates"]
        if layer["mode"] == report.data["mode"]
        and (candidate["implementation"], candidate["layout"]) == (layer["implementation"], layer["layout"])
        and candidate["time_us"] is not None
    ]
    timed.sort(key=lambda pair: -pair[0])
    total = sum(time_us for time_us, _ in timed)
    rows = []
    for time_us, layer in timed[:count]:
        place = [layer["module"] or layer["id"], " + ".join(layer["ops"]), "x".join(map(str, layer["shape"] or ()))]
        rows.append([*place, layer["implementation"], f"{time_us:,.0f} µs", f"{time_us / total:.0%}"])
    return rows


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def _print_head(*titles: str) -> None:
    _print_row(*titles)
    _print_row(*["---"] * len(titles))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=_PEERS)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(_WORKLOADS))
    parser.set_defaults(suite=models.CPU)
    for flag, suite, what in (("--others", models.OTHERS, "other models"), ("--hybrids", models.HYBRIDS, "hybrids")):
        text = f"run the twelve {what} instead of the usual ten"
        parser.add_argument(flag, dest="suite", action="store_const", const=suite, help=text)
    parser.add_argument("--peers", nargs="*", choices=_PEERS["inference"], help="default: all in inference, else none")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--layers", type=int, default=5, help="how many of each workload's costliest layers to list")
    args = parser.parse_args()
    if unknown := [key for key in args.workloads if key not in _WORKLOADS]:
        parser.error(f"there is no workload named {unknown[0]!r}; there are {', '.join(_WORKLOADS)}")
    if args.peers is None:
        args.peers = _PEERS[args.mode]
    if args.mode == "training" and set(args.peers) - {"compile"}:
        parser.error("of the peers, only compile can train")
    return args


def main() -> None:
    args = _arguments()
    warnings.simplefilter("ignore")
    names, training = ["one_liner", "layout_only", *args.peers, "autolayout"], args.mode == "training"
    _print_head("Workload", *names, "Over the best peer", "Set-up", "Time over floor")
    speedups, leads, distances, layers = [], [], [], []
    for key in args.workloads or args.suite:
        row = harness.race(_WORKLOADS[key], names, training, args.rounds)
        ours, peer = row["autolayout"], best_peer(row)
        if not ours.error < _MOST_ERROR:
            raise SystemExit(f"{key}: the output differs from the original's by {ours.error:.2g}")
        assert ours.report is not None
        speedups.append([row[name].speedup for name in names])
        leads.append(harness.paired_speedup(ours.times, row[peer].times))
        distances.append(ours.seconds / floor_seconds(_WORKLOADS[key], training))
        layers += [[key, *cells] for cells in costliest_layers(ours.report, args.layers)]
        cells = [f"{row[name].speedup:.2f}" if row[name].error < _MOST_ERROR else "wrong" for name in names]
        _print_row(key, *cells, f"{leads[-1]:.2f} ({peer})", f"{ours.set_up:.0f} s", f"{distances[-1]:.2f}")
    means = [f"{statistics.geometric_mean(column):.2f}" for column in (*zip(*speedups, strict=True), leads, distances)]
    _print_row("Geometric mean", *means[:-1], "", means[-1])
    if layers:
        print()
        _print_head("Workload", "Layer", "Operations", "Result", "Implementation", "Time alone", "Share of those timed")
        for cells in layers:
            _print_row(*cells)


if __name__ == "__main__":
    main()
