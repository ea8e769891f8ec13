"""The inference convolution on weights that change at every step, and so are packed again for each call.

The packed weights lie in the arena, which all layers share, so they stay in the cache and take no memory of their own.
They are planned at an address that no memory has, and each call puts the arena's in its place. A large 1x1 weight
with few pixels to serve is read live instead.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autolayout import private
from autolayout.core.layout import span_of
from autolayout.implementations.native import abi, library, recorder, tensors
from autolayout.implementations.native.ops import weights
from autolayout.implementations.native.ops.convolution import convolve
from autolayout.implementations.native.ops.live_convolution import LiveShape, convolve_live, is_faster_live
from autolayout.implementations.native.ops.tiles import Tile
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.executable import Executable
from autolayout.implementations.native.planner.strided import as_value
from autolayout.implementations.native.planner.values import Input, PlannedTensor, round_up
from autolayout.implementations.native.recorder import ARENA, OWN_WORDS, Launch
from autolayout.implementations.native.training.launches import Launches
from autolayout.implementations.patterns.geometry import Geometry

_UNPLACED = 0x5A << 56  # where the arena is while planning. No size, stride or address comes near it
_WEIGHT, _BIAS = 0, 1  # the bases. The images follow, and the bias is left out if there is none


@dataclass(frozen=True)
class _Slice:
    """A part of the arena, which stands in for a tensor of packed weights."""

    address: int
    floats: int

    def data_ptr(self) -> int:
        return self.address


def _offsets(weight: torch.Tensor) -> torch.Tensor:
    """Return a tensor of a weight's shape and strides, which holds each element's offset from the first."""
    return torch.arange(span_of(weight.shape, weight.stride()), device="cpu").as_strided(weight.shape, weight.stride())


def _launch(kernel: str, structs: list[abi.Struct], base: int | None = None) -> Launch:
    """Return a call whose arguments are some structs. Each one's ``source`` is that base, if one is given."""
    words, pointers = array.array("Q"), []
    for struct in structs:
        if base is not None and hasattr(struct, "source"):
            pointers.append((len(words) + type(struct).source.offset // 8, base, 0))
        words.frombytes(bytes(struct))
    return Launch(kernel, words, pointers)


class _ArenaWeights(weights.ConvolutionWeights):
    """Lays out the packed weights in the arena, and notes how to fill them from a weight ``like`` this."""

    is_kept = False

    def __init__(self, like: torch.Tensor, has_bias: bool, geometry: Geometry) -> None:
        self.floats = 0
        self._packs: list[tuple[abi.Struct, array.array]] = []
        self._picks: list[tuple[int, int, torch.Tensor]] = []
        self._transforms: dict[Tile, tuple[_Slice, abi.Struct]] = {}
        super().__init__(like, None, geometry)
        if has_bias:
            self.bias = self._take(self.outputs + library.lanes()).address
            self._picks.append((self.bias, _BIAS, torch.arange(self.outputs, device="cpu")))

    def _take(self, floats: int) -> _Slice:
        place = _Slice(_UNPLACED + 4 * self.floats, floats)
        self.floats += round_up(floats, 16)
        return place

    def _gathered(self, offsets: torch.Tensor) -> Any:
        """Return a place for the weights at these offsets. That suits small weights only."""
        place = self._take(offsets.numel())
        self._picks.append((place.address, _WEIGHT, offsets.contiguous()))
        return place

    def _pack_depthwise(self, weight: torch.Tensor) -> Any:
        return self._gathered(super()._pack_depthwise(_offsets(weight)))

    def _pack(self, weight: torch.Tensor, tap_offsets: list[int]) -> Any:
        if not self.narrow:
            return super()._pack(weight, tap_offsets)
        return self._gathered(super()._pack(_offsets(weight), tap_offsets)) if tap_offsets else self._take(0)

    def _pack_panels(self, weight: torch.Tensor, pack: abi.Struct, table: array.array, floats: int) -> Any:
        place = self._take(floats)
        pack.packed = place.address
        if floats:
            self._packs.append((pack, table))
        return place

    def winograd(self, tile: Tile) -> Any:
        if tile not in self._transforms:
            place = self._take(self._transformed_floats(tile))
            self._transforms[tile] = place, self._transform_arguments(tile, place.address)
        return self._transforms[tile][0]

    def filling(self) -> list[Launch]:
        """Return the calls that pack a weight which has the strides that were planned for."""
        launches = []
        if self._packs:
            packs = [abi.Phases(count=len(self._packs)), *(pack for pack, _ in self._packs)]
            launches.append(_launch("al_train_pack", packs, _WEIGHT))
            launches[0].pointers.append((abi.Phases.packs.offset // 8, OWN_WORDS, len(bytes(packs[0]))))
        for target, base, offsets in self._picks:
            picking = abi.Picking(out=target, offsets=offsets.data_ptr(), count=offsets.numel())
            launches.append(_launch("al_train_pick", [picking], base))
        return launches + [_launch("al_winograd_weights", [arguments]) for _, arguments in self._transforms.values()]


def _executable(add_calls: Callable[..., PlannedTensor], images: list, threads: int) -> Executable:
    """Return an executable, given a function that takes a Builder, the input and the residual."""
    builder = Builder()
    x, residual = [*(builder.operand(Input(index, *layout)) for index, layout in enumerate(images)), None][:2]
    return Executable(builder, len(images), [as_value(add_calls(builder, x, residual))], threads)


def _reads_live(geometry: Geometry, weight: torch.Tensor, shape: torch.Size) -> bool:
    """Return whether to transpose each panel just before its use, so that arithmetic hides the fetching of the next."""
    is_plain = geometry.is_pointwise and not geometry.transposed and weight.is_contiguous()
    return is_plain and is_faster_live(geometry, shape[1], len(weight), shape.numel() // shape[1])


@recorder.unrecorded()
def _plan(
    geometry: Geometry, activation: abi.Struct, layouts: tuple, has_bias: bool, threads: int
) -> tuple[Launches, tuple]:
    """Return the Launches and their result's shape and strides, given those of the weight and of each image."""
    like, images = torch.empty_strided(*layouts[0], device="meta"), list(layouts[1:])
    after_weights = {base: (1 + has_bias + base, 0) for base in range(len(layouts))}
    if _reads_live(geometry, like, images[0][0]):
        live = LiveShape(geometry, like)
        executable = _executable(lambda b, x, add: convolve_live(b, live, x, add, activation), images, threads)
        run, layout = executable.as_launch()
        run, record = run.moved(after_weights), len(run.words)  # an abi.LiveWeights follows the other words
        run.words.frombytes(bytes(abi.LiveWeights()))
        run.pointers.append((1 + abi.LIVE_WEIGHTS, OWN_WORDS, 8 * record))
        run.pointers.extend((record + base, base, 0) for base in (_WEIGHT, _BIAS)[: 1 + has_bias])
        return Launches([run]), layout
    packed = _ArenaWeights(like, has_bias, geometry)
    executable = _executable(lambda b, x, add: convolve(b, packed, x, add, activation), images, threads)
    run, layout = executable.as_launch(packed.floats)
    launches = [*packed.filling(), run.moved(after_weights)._replace(owner=(run.owner, packed))]
    for launch in launches:
        offsets = [(at, word - _UNPLACED) for at, word in enumerate(launch.words)]
        launch.pointers.extend((at, ARENA, offset) for at, offset in offsets if 0 <= offset <= 4 * packed.floats)
    return Launches(launches), layout


class Convolution:
    """``activation(convolution(x) + residual)`` for one geometry. Call it with gradients disabled.

    The caller has checked that the tensors are plain, and that their shapes fit and are not empty.

    Args:
        geometry: The convolution. It is not depthwise.
        activation: One that is cheap enough to apply in registers.
    """

    def __init__(self, geometry: Geometry, activation: abi.Struct = abi.NO_ACTIVATION) -> None:
        # Not a method: that would make a cycle, and the tables of a forgotten size would wait for the collector.
        self._planned = functools.lru_cache(maxsize=8)(functools.partial(_plan, geometry, activation))

    def __call__(self, x: torch.Tensor, weight: torch.Tensor, bias: Any = None, residual: Any = None) -> torch.Tensor:
        images = (x,) if residual is None else (x, residual)
        layouts = tuple([(tensor.shape, tensor.stride()) for tensor in (weight, *images)])
        launches, layout = self._planned(layouts, bias is not None, torch.get_num_threads())
        result = tensors.empty_strided(*layout)
        launches([private.address(tensor) for tensor in (weight, bias, *images, result) if tensor is not None])
        return result
