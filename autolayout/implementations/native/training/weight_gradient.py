"""The weight gradient of a dense or grouped convolution: how it is cut into blocks, and by which method."""

from __future__ import annotations

import ctypes
import itertools
import math

import torch

from autolayout.implementations.native import abi, library, recorder, tensors
from autolayout.implementations.native.planner.values import divide_up, round_up
from autolayout.implementations.native.tensors import known_address
from autolayout.implementations.patterns.fused import has_finite_norm

_OUTPUT_BLOCK = 256
_BLOCK_FLOATS = 1 << 17  # of one block's sums
_WINOGRAD_BLOCK, _WINOGRAD_FLOATS = 64, 2048  # the channels of a block, and the tiles of a step times their channels
_INPUT_COST, _GRADIENT_COST, _SUMS_COST = 520, 320, 300  # of Winograd's three transforms, in multiplications


def live_taps(axis: abi.Struct) -> list[int]:
    """Return the taps of an ``abi.Axis`` that fall inside the input for at least one output."""
    live = []
    for tap in range(axis.kernel):
        shift = tap * axis.dilation - axis.padding
        first = max(0, -(shift // axis.stride))
        if first < axis.output and first * axis.stride + shift < axis.input:
            live.append(tap)
    return live


def _channel_block(channels: int, most: int) -> int:
    """Return the size of the fewest equal blocks that cover some channels, in whole cache lines."""
    return min(channels, round_up(divide_up(channels, divide_up(channels, max(most, 16))), 16))


def _reversed(axis: abi.Struct) -> abi.Struct:
    """Return the axis that leads from the output of one with no stride back to its input, with the taps reversed."""
    return abi.Axis(
        axis.output, axis.input, axis.kernel, 1, axis.dilation * (axis.kernel - 1) - axis.padding, axis.dilation
    )


def allows_winograd(window: abi.Struct) -> bool:
    """Return whether a window is 3x3 along its last two axes, with no stride or gaps, and every tap in use."""
    return all(
        (axis.kernel, axis.stride, axis.dilation) == (3, 1, 1) and len(live_taps(axis)) == 3
        for axis in (window.height, window.width)
    )


def _tiles(window: abi.Struct) -> int:
    return window.batch * window.depth.output * divide_up(window.height.output, 4) * divide_up(window.width.output, 4)


def _pixels(window: abi.Struct) -> int:
    return window.batch * window.depth.output * window.height.output * window.width.output


def _winograd_gains(window: abi.Struct, outputs: int, inputs: int) -> bool:
    """Compare the two methods' costs, in multiplications for each pair of channels."""
    # Each block transforms its own tiles, so the more channels it has on one side, the less the other side costs.
    transforms = _INPUT_COST / min(outputs, _WINOGRAD_BLOCK) + _GRADIENT_COST / min(inputs, _WINOGRAD_BLOCK)
    return _tiles(window) * (36 + transforms) + _SUMS_COST < _pixels(window) * 9


class WeightGradient:
    """The weight gradient of one convolution at one size.

    Args:
        window: From the input to the output. No extent is zero.
        groups: Their number.
        outputs: The output channels of one group.
        inputs: The input channels of one group.
        threads: How many threads to cut the work for.
        winograd: Whether to use Winograd's method where the window allows it. None leaves it to an estimate.
        may_exchange: Whether the two images may swap their parts.

    Attributes:
        winograd: Whether Winograd's method is used.
        exchanged: Whether the two images swap their parts.
    """

    def __init__(
        self,
        window: abi.Struct,
        groups: int,
        outputs: int,
        inputs: int,
        threads: int,
        winograd: bool | None = None,
        may_exchange: bool = True,
    ) -> None:
        axes = window.depth, window.height, window.width
        # The input is copied once for each tap. With few output channels, it costs less to copy the gradient instead.
        self.exchanged = (
            may_exchange and groups == 1 and outputs < min(inputs, 16) and all(axis.stride == 1 for axis in axes)
        )
        if self.exchanged:
            self._unexchanged = WeightGradient(window, groups, outputs, inputs, threads, False, may_exchange=False)
            axes = tuple(map(_reversed, axes))  # type: ignore[assignment]
            window, outputs, inputs = abi.Window(window.batch, *axes), inputs, outputs
        taps = []
        for place in itertools.product(*[live_taps(axis) for axis in axes]):
            shifts = [tap * axis.dilation - axis.padding for tap, axis in zip(place, axes, strict=True)]
            taps.append(abi.Tap(*shifts, (place[0] * axes[1].kernel + place[1]) * axes[2].kernel + place[2]))
        self._taps = (abi.Tap * len(taps))(*taps)
        if winograd is None:
            winograd = _winograd_gains(window, outputs, inputs)
        self.winograd = winograd and allows_winograd(window)
        if self.winograd:
            output_block, input_block = (
                _channel_block(outputs, _WINOGRAD_BLOCK),
                _channel_block(inputs, _WINOGRAD_BLOCK),
            )
            step, length = min(64, 2 * _WINOGRAD_FLOATS // (output_block + input_block)), _tiles(window)
        else:
            output_block = _channel_block(outputs, _OUTPUT_BLOCK)
            input_block = _channel_block(inputs, _BLOCK_FLOATS // output_block // max(len(taps), 1))
            step, length = abi.LONGEST_STEP, _pixels(window)
        # Where the blocks do not share out evenly, cut the pixels if they are many, and otherwise the channels.
        parts = 1
        while (blocks := groups * divide_up(outputs, output_block) * divide_up(inputs, input_block)) < 4 * threads:
            wanted = threads // math.gcd(blocks, threads)
            if wanted == 1 or length >= 2 * step * wanted or max(output_block, input_block) <= 16:
                parts = max(1, min(wanted, length // step))
                break
            if output_block >= input_block:
                output_block = _channel_block(outputs, output_block // 32 * 16)
            else:
                input_block = _channel_block(inputs, input_block // 32 * 16)
        self._planned = abi.WeightGradient(
            window=window, groups=groups, outputs=outputs, inputs=inputs, output_block=output_block,
            input_block=input_block, parts=parts, step=step, winograd=self.winograd, tap_count=len(taps),
            taps=ctypes.addressof(self._taps),
        )  # fmt: skip

    def __call__(self, x: torch.Tensor, grad: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """Return the gradient of a weight of this shape, contiguous. The images are plain, and sized as planned."""
        return self._run_exchanged(x, grad, shape) if self.exchanged else self._run(x, grad, shape)

    @recorder.as_one_step
    def _run_exchanged(self, x: torch.Tensor, grad: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        turned = self._run(grad, x, (shape[1], shape[0], math.prod(shape[2:])))
        if not has_finite_norm(turned):  # the gradient's padding has carried a NaN in x to taps that do not read it
            return self._unexchanged(x, grad, shape)
        return turned.flip(2).transpose(0, 1).contiguous().view(shape)

    def _run(self, x: torch.Tensor, grad: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        (x, x_stride), (grad, grad_stride) = tensors.pixels_of(x), tensors.pixels_of(grad)
        dweight = tensors.empty(*shape)
        call = abi.WeightGradient.from_buffer_copy(self._planned)  # other threads may be using this plan too
        call.x, call.x_stride, call.grad, call.grad_stride = (
            known_address(x),
            x_stride,
            known_address(grad),
            grad_stride,
        )
        call.dweight = dweight.data_ptr()
        library.call("al_train_weight_gradient", call, self._taps)
        return dweight
