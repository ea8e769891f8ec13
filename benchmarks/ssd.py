"""Images per second of an SSD300 training step, with a ResNet-50 backbone and AMP, on whichever device is present."""

from __future__ import annotations

import argparse

import torch

from autolayout.private import onednn_supports
from benchmarks import harness, models


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64 if device == "cuda" else 2)
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    # Without bfloat16 instructions, autocast on a CPU would measure torch's slow reference kernels.
    autocast = torch.float16 if device == "cuda" else torch.bfloat16 if onednn_supports(torch.bfloat16) else None
    name = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(
        f"{name}, batch {args.batch}, {f'autocast to {autocast}' if autocast else 'float32: no bfloat16 on this CPU'}"
    )
    workload = models.SSD300, (args.batch, 3, 300, 300)
    for key, result in harness.race(workload, ["one_liner", "autolayout"], True, args.rounds, device, autocast).items():
        print(f"{key:11} {args.batch / result.seconds:8.2f} images/s  {result.speedup:.2f}x")


if __name__ == "__main__":
    main()
