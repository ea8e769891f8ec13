"""Time each GPU kernel beside torch's own operators, and beside the bandwidth of a plain copy.

    python -m benchmarks.gpu_kernels [--device cpu]

On the CPU it only rehearses: the portable kernels run, at tiny sizes.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from autolayout import devices
from autolayout.core.layout import to_channels_last
from autolayout.errors import brief
from autolayout.implementations.cuda import toolkit
from autolayout.implementations.patterns.epilogue import Epilogue
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.implementations.portable import padding, stem, upsampling

_ROUNDS, _CALLS = 5, 10
_TOLERANCE = 0.05  # of the result's norm; ReLUs that rounding flips are most of it


@dataclass(frozen=True)
class Case:
    """Two ways to one result. ``nbytes`` is what ours has to move, or 0 where arithmetic is the limit instead."""

    ours: Callable[[], torch.Tensor]
    torchs: Callable[[], torch.Tensor]
    nbytes: int = 0


class Cases:
    """Makes the cases for one device. All images are in channels_last, as they are for the one-liner."""

    def __init__(self, device: devices.Device) -> None:
        self.device, self.on_gpu = device.device, device.launches_kernels
        self.dtype = torch.float16 if self.on_gpu else torch.float32
        self.with_triton = self.on_gpu and toolkit.why_no_triton() is None

    def image(self, batch: int, channels: int, *extent: int) -> torch.Tensor:
        if not self.on_gpu:
            batch, extent = 2, tuple(min(size, 8) for size in extent)
        return to_channels_last(torch.randn(batch, channels, *extent, device=self.device, dtype=self.dtype))

    def weight(self, *shape: int) -> torch.Tensor:
        return to_channels_last(torch.randn(shape, device=self.device, dtype=self.dtype) * 0.05)

    def epilogue(self, *shape: int) -> Case:
        from autolayout.implementations.cuda.kernels.epilogue import finish

        first, residual, bias = self.image(*shape), self.image(*shape), self.weight(shape[1])
        second = first.clone()  # both work in place
        return Case(
            lambda: finish(first, bias, residual, Epilogue(activation="relu")),
            lambda: second.add_(bias[:, None, None]).add_(residual).relu_(),
            3 * first.nbytes,
        )

    def fused_convolution(self, outputs: int, taps: int, *shape: int) -> Case:
        x, weight, bias = self.image(*shape), self.weight(outputs, shape[1], taps, taps), self.weight(outputs)
        residual, settings = self.image(shape[0], outputs, *shape[2:]), ((1, 1), (taps // 2,) * 2, (1, 1), 1)
        return Case(
            lambda: torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *settings),
            lambda: F.conv2d(x, weight, bias, *settings).add_(residual).relu_(),
        )

    def norm(self, groups: int | None, backward: bool, *shape: int) -> Case:
        """GroupNorm and SiLU. With no groups, BatchNorm, a residual and ReLU."""
        from autolayout.implementations.cuda.kernels.norm import normalize
        from autolayout.implementations.cuda.kernels.norm_forward import Norm

        x, grad, channels = self.image(*shape).requires_grad_(), self.image(*shape), shape[1]
        kind = self.dtype if groups else torch.float32
        gain, offset = (torch.rand(channels, device=self.device, dtype=kind, requires_grad=True) for _ in range(2))
        if groups:
            norm, passes = Norm(channels // groups, 1e-5, Epilogue(activation="silu"), self.dtype), 3 + 5 * backward
            ours = partial(normalize, norm, x, None, gain, offset, None)

            def torchs() -> torch.Tensor:  # the next convolution would convert it back
                return to_channels_last(F.silu(F.group_norm(x, groups, gain, offset)))
        else:
            norm, passes = Norm(1, 1e-5, Epilogue(activation="relu"), self.dtype, True, 0.1), 4 + 7 * backward
            residual, running = self.image(*shape).requires_grad_(), (torch.ones_like(gain), torch.ones_like(gain))
            ours = partial(normalize, norm, x, None, gain, offset, residual, running)

            def torchs() -> torch.Tensor:
                return F.batch_norm(x, *running, gain, offset, True).add_(residual).relu_()

        def step(forward: Callable[[], torch.Tensor]) -> torch.Tensor:
            with torch.set_grad_enabled(backward):
                return torch.autograd.grad(forward(), (x, gain, offset), grad)[0] if backward else forward()

        return Case(partial(step, ours), partial(step, torchs), passes * x.nbytes)

    def upsampled(self, *shape: int) -> Case:
        x, weight = self.image(*shape), self.weight(shape[1], shape[1], 3, 3)
        geometry = upsampling.transposed_geometry(Geometry((3, 3), (1, 1), (1, 1), (1, 1), (0, 0)), (2, 2))
        merged = upsampling.transposed_weight(weight, (2, 2), 1)
        return Case(
            lambda: torch.convolution(x, merged, None, *geometry.arguments),
            lambda: F.conv2d(F.interpolate(x, scale_factor=2.0), weight, padding=1),
        )

    def reflection(self, *shape: int) -> Case:
        x, arguments = self.image(*shape), ((1, 1, 1, 1), "reflect")
        return Case(lambda: padding.pad(x, *arguments), lambda: to_channels_last(F.pad(x, *arguments)), 2 * x.nbytes)

    def first_layer(self, *shape: int) -> Case:
        """From a contiguous float32 batch, as under autocast."""
        x, weight = self.image(*shape).float().contiguous(), self.weight(64, 3, 7, 7)
        wide = stem.widened(weight, 4, self.dtype, with_triton=False)
        return Case(
            lambda: F.conv2d(stem.widened(x, 4, self.dtype, self.with_triton), wide, None, 2, 3),
            lambda: F.conv2d(x.to(self.dtype, memory_format=torch.channels_last), weight, None, 2, 3),
        )

    def __iter__(self) -> Iterator[tuple[str, str, Callable[..., Case], tuple[int, ...]]]:
        """Yield each case's implementation, description, maker and shape."""
        early, late, decoded = (128, 256, 56, 56), (128, 2048, 7, 7), (4, 128, 512, 512)
        if self.on_gpu:
            yield "cudnn_conv", "1x1 + add + ReLU", partial(self.fused_convolution, 256, 1), (128, 64, 56, 56)
            yield "cudnn_conv", "3x3 + add + ReLU", partial(self.fused_convolution, 256, 3), (128, 256, 14, 14)
        if self.with_triton:
            for shape in (early, late):
                yield "triton_conv", "bias + add + ReLU, without the convolution", self.epilogue, shape
                yield "triton_batch_norm", "+ add + ReLU, forward and backward", partial(self.norm, None, True), shape
            for shape in (decoded, (1, 512, 64, 64)):
                yield "triton_group_norm", "32 groups + SiLU", partial(self.norm, 32, False), shape
            both = "+ SiLU, forward and backward"
            yield "triton_group_norm", f"32 groups {both}", partial(self.norm, 32, True), early
            yield "triton_group_norm", f"InstanceNorm {both}", partial(self.norm, 32, True), (2, 32, 128, 128, 128)
        yield "upsampled_conv", "nearest x2 + 3x3", self.upsampled, (4, 256, 256, 256)
        yield "reflect_pad", "by one pixel", self.reflection, (32, 256, 64, 64)
        yield "padded_stem", "conversion + 7x7 stride 2", self.first_layer, (128, 3, 224, 224)


def _time_us(device: devices.Device, function: Callable[[], object]) -> float:
    """Return the median time of a call among others, which includes the host's time where that is the limit."""

    def calls() -> None:
        for _ in range(_CALLS if device.launches_kernels else 1):
            function()

    calls()
    total_us = statistics.median(device.time_us(calls) for _ in range(_ROUNDS))
    return total_us / (_CALLS if device.launches_kernels else 1)


def _cells(device: devices.Device, case: Case, bytes_per_us: float) -> list[str]:
    got, want = case.ours().float(), case.torchs().float()
    error = float(torch.dist(got, want) / want.norm())
    if not error <= _TOLERANCE:
        raise RuntimeError(f"the result differs from torch's (relative error {error:.2g})")
    del got, want
    ours, torchs = _time_us(device, case.ours), _time_us(device, case.torchs)
    rate = f"{case.nbytes / ours / 1e3:,.0f} ({case.nbytes / ours / bytes_per_us:.0%})" if case.nbytes else ""
    return [f"{ours:,.0f}", f"{torchs:,.0f}", f"{torchs / ours:.2f}x", rate]


def report(device: str, on_row: Callable[[str], object] = lambda row: None) -> str:
    """Return a Markdown table of the kernels' times on ``"cuda"`` or ``"cpu"``, and pass each row to ``on_row``.

    Raises:
        RuntimeError: A kernel raised or gave a wrong result. The message holds the table, with the other rows filled.
    """
    hardware = devices.of(device)
    cases = Cases(hardware)
    source = torch.zeros(1 << (30 if cases.on_gpu else 20), dtype=torch.uint8, device=device)
    bytes_per_us = 2 * source.nbytes / _time_us(hardware, partial(torch.empty_like(source).copy_, source))
    del source
    lines = [f"{hardware.name()}, {cases.dtype}. A plain copy moves {bytes_per_us / 1e3:,.0f} GB/s."]
    if not cases.on_gpu:
        lines.append("This is a rehearsal at tiny sizes, and says nothing about a GPU.")
    elif not cases.with_triton:
        lines.append(f"The Triton kernels are left out: {toolkit.why_no_triton()}.")
    lines += ["", "| Implementation | Case | Shape | µs | torch's µs | Speed-up | GB/s (of a copy's) |"]
    lines.append("| --- " * 7 + "|")
    failed = []
    for name, description, make, shape in cases:
        try:
            cells = _cells(hardware, make(*shape), bytes_per_us)
        except Exception as error:
            failed.append(name)
            cells = ["", "", "", brief(error).replace("|", "/")]
        size = "x".join(map(str, shape)) if cases.on_gpu else "tiny"
        lines.append("| " + " | ".join([f"`{name}`", description, size, *cells]) + " |")
        on_row(lines[-1])
    if failed:
        raise RuntimeError("\n".join([f"{', '.join(failed)} failed.", "", *lines]))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=devices.TYPES, default="cuda")
    device = parser.parse_args().device
    if not devices.of(device).count():
        parser.error("there is no GPU; --device cpu rehearses without one")
    print(report(device))


if __name__ == "__main__":
    main()
