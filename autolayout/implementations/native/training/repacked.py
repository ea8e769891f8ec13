"""The inference convolution on weights that change at every step, and so are packed again for each call.

The packed weights lie in the calling thread's scratch memory, which all layers share, so they stay in the cache and
take no memory of their own. An executable holds their addresses, and is planned again if that memory moves.
"""

from __future__ import annotations

import array
import ctypes
import functools
from dataclasses import dataclass
from typing import Any

import torch

from autolayout import private
from autolayout.core.layout import span_of
from autolayout.implementations.native import abi, library
from autolayout.implementations.native.ops import weights
from autolayout.implementations.native.ops.convolution import convolve
from autolayout.implementations.native.ops.tiles import Tile
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.executable import Executable
from autolayout.implementations.native.planner.strided import as_value
from autolayout.implementations.native.planner.values import Input, round_up
from autolayout.implementations.patterns.geometry import Geometry


@dataclass(frozen=True)
class _Slice:
    """A part of the scratch memory, which stands in for a tensor of packed weights."""

    address: int
    floats: int

    def data_ptr(self) -> int:
        return self.address


def _offsets(weight: torch.Tensor) -> torch.Tensor:
    """Return a tensor of a weight's shape and strides, which holds each element's offset from the first."""
    return torch.arange(span_of(weight.shape, weight.stride()), device="cpu").as_strided(weight.shape, weight.stride())


def _copy_to(target: int, vector: torch.Tensor) -> None:
    ctypes.memmove(target, private.address(vector), vector.nbytes)


class _ScratchWeights(weights.ConvolutionWeights):
    """Lays out the packed weights from ``base`` on, and notes how to fill them from a weight ``like`` this."""

    def __init__(self, like: torch.Tensor, has_bias: bool, geometry: Geometry, base: int) -> None:
        self.base, self.floats = base, 0
        self._packs: list[tuple[abi.Struct, array.array]] = []
        self._gathers: list[tuple[int, torch.Tensor]] = []
        self._transforms: dict[Tile, tuple[_Slice, abi.Struct]] = {}
        super().__init__(like, None, geometry)
        self._records = (abi.Pack * len(self._packs))(*[pack for pack, _ in self._packs])
        self._phases = abi.Phases(count=len(self._records), packs=ctypes.addressof(self._records))
        if has_bias:
            self.bias = self._take(self.outputs + library.lanes()).address

    def _take(self, floats: int) -> _Slice:
        place = _Slice(self.base + 4 * self.floats, floats)
        self.floats += round_up(floats, 16)
        return place

    def _gathered(self, offsets: torch.Tensor) -> Any:
        """Return a place that ``fill`` fills with the weights at these offsets. That suits small weights only."""
        place = self._take(offsets.numel())
        self._gathers.append((place.address, offsets.flatten()))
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

    def fill(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        """Pack a weight that has the strides which were planned for."""
        source = private.address(weight)
        for record in self._records:
            record.source = source
        if self._packs:
            library.call("al_train_pack", self._phases)
        for target, order in self._gathers:
            _copy_to(target, weight.as_strided((span_of(weight.shape, weight.stride()),), (1,)).index_select(0, order))
        for _, arguments in self._transforms.values():
            library.call("al_winograd_weights", arguments)
        if bias is not None:
            _copy_to(self.bias, bias)


def _plan(
    geometry: Geometry, activation: abi.Struct, winograd: bool, layouts: tuple, has_bias: bool, threads: int, base: int
) -> tuple:
    """Return the weights and the executable, given the shape and strides of the weight and of each image."""
    weight, *images = layouts
    packed = _ScratchWeights(torch.empty_strided(*weight, device="meta"), has_bias, geometry, base)
    builder = Builder()
    x, residual = [*(builder.operand(Input(index, *layout)) for index, layout in enumerate(images)), None][:2]
    result = convolve(builder, packed, x, residual, activation, winograd)  # type: ignore[arg-type]
    return packed, Executable(builder, len(images), [as_value(result)], threads)


class Convolution:
    """``activation(convolution(x) + residual)`` for one geometry. Call it with gradients disabled.

    The caller has checked that the tensors are plain, and that their shapes fit and are not empty.

    Args:
        geometry: The convolution. It is not depthwise.
        activation: One that is cheap enough to apply in registers.
        winograd: Whether Winograd's algorithm may be used.
    """

    def __init__(self, geometry: Geometry, activation: abi.Struct = abi.NO_ACTIVATION, winograd: bool = True) -> None:
        # Not a method: that would make a cycle, and the tables of a forgotten size would wait for the collector.
        self._planned = functools.lru_cache(maxsize=8)(functools.partial(_plan, geometry, activation, winograd))

    def __call__(self, x: torch.Tensor, weight: torch.Tensor, bias: Any = None, residual: Any = None) -> torch.Tensor:
        images = (x,) if residual is None else (x, residual)
        layouts = tuple([(tensor.shape, tensor.stride()) for tensor in (weight, *images)])
        key, memory = (layouts, bias is not None, torch.get_num_threads()), library.scratch()
        packed, executable = self._planned(*key, memory.address)
        if packed.floats > memory.floats:
            memory = library.scratch(packed.floats)
            packed, executable = self._planned(*key, memory.address)
        packed.fill(weight, bias)
        results = executable.run(list(map(private.address, images)))
        assert results is not None  # convolutions take any numbers
        return results[0]
