"""Weights in the forms that the native kernels read. One packing serves every input size."""

from __future__ import annotations

import array
import itertools
import math
from dataclasses import dataclass

import torch

from autolayout.core import prefetch
from autolayout.implementations.native import abi, library, tensors
from autolayout.implementations.native.ops import tiles
from autolayout.implementations.native.planner.values import in_3d, round_up
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.weights.memory import HashKernel

_SUMMING_COST = 6  # of adding up a vector's lanes and storing the sum, in multiplications of vectors
_serials = itertools.count(1)


def _hash(pieces: array.array) -> bytes:
    count = len(pieces) // 2
    hashes = array.array("Q", bytes(8 * count))
    library.call("al_hash", abi.Hashing(pieces=pieces.buffer_info()[0], count=count, hashes=hashes.buffer_info()[0]))
    return hashes.tobytes()


def hash_kernel() -> HashKernel | None:
    """Return the function that runs csrc/common/hash.c, or None if the library is not available."""
    return _hash if library.why_unavailable() is None else None


def _prefetch(addresses: array.array) -> None:
    start, count = addresses.buffer_info()
    library.function("al_prefetch")(start, start + count * addresses.itemsize)


def prefetch_kernel() -> prefetch.Kernel | None:
    """Return the function that fetches cache lines, or None if the library is not available."""
    return _prefetch if library.why_unavailable() is None else None


class Weights:
    """What one layer derives from the model's weights. ``serial`` tells it from any that was derived before."""

    def __init__(self) -> None:
        self.serial = next(_serials)


class Vectors(Weights):
    """A layer's constants in float32, such as a gain for each channel. A number counts as a tensor of rank 0."""

    def __init__(self, *constants: torch.Tensor | float) -> None:
        super().__init__()
        values = [torch.as_tensor(value, dtype=torch.float32, device="cpu") for value in constants]
        self.shapes = [tensor.shape for tensor in values]
        self.flat = [tensor.detach().flatten().clone() for tensor in values]

    def per_channel(self, index: int, channels: int) -> torch.Tensor | None:
        """Return one constant with a value for each channel, or None if it has another number of them."""
        flat = self.flat[index]
        if len(flat) == channels:
            return flat
        return flat.repeat(channels) if len(flat) == 1 else None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.flat)


@dataclass(frozen=True)
class Phase:
    """The taps that make one set of outputs. A transposed convolution has one for each remainder of its stride.

    Attributes:
        origin: Its first output along each of three axes.
        by_axis: For each axis, the offset of each tap into the input, in rising order.
        offsets: The same as a table of (depth, height, width) for each tap.
        packed: Its weights.
    """

    origin: tuple[int, ...]
    by_axis: tuple[tuple[int, ...], ...]
    offsets: array.array
    packed: torch.Tensor


def _axis_phases(taps: int, stride: int, pad: int, gap: int, transposed: bool) -> list[list[tuple[int, int]]]:
    """Return, for each phase along one axis, its taps as (offset into the input, index into the kernel)."""
    if not transposed:
        return [[(tap * gap - pad, tap) for tap in range(taps)]]
    return [
        sorted(
            ((rest + pad - tap * gap) // stride, tap) for tap in range(taps) if (rest + pad - tap * gap) % stride == 0
        )
        for rest in range(stride)
    ]


def suits_depthwise(geometry: Geometry, inputs: int, outputs: int) -> bool:
    """Return whether csrc/inference/depthwise.c should take a convolution with these total numbers of channels."""
    lanes, members = library.lanes(), inputs // geometry.groups
    if geometry.groups == 1 or math.prod(geometry.kernel) > abi.MOST_DEPTHWISE_TAPS:
        return False
    if inputs != outputs:  # with a few filters for each channel, the channels are repeated first
        return members == 1 and not geometry.transposed and outputs // inputs < lanes
    if geometry.transposed and (set(geometry.stride) != {1} or any(geometry.output_padding)):
        return False
    return members == 1 or (lanes % members == 0 and inputs >= lanes)


def _suits_narrow(geometry: Geometry, inputs: int, outputs: int) -> bool:
    """Return whether csrc/common/narrow.c needs fewer instructions than a product whose one vector is not full."""
    lanes, steps = library.lanes(), inputs * math.prod(geometry.kernel)
    if geometry.transposed:
        steps //= math.prod(geometry.stride)  # for each phase
    return geometry.groups == 1 and inputs % lanes == 0 and outputs * (steps // lanes + _SUMMING_COST) < steps


class ConvolutionWeights(Weights):
    """A convolution's float32 weight, of any strides, and its bias, packed for the kernel that suits its geometry.

    Attributes:
        inputs: Its input channels, over all groups.
        outputs: Its output channels, over all groups.
        depthwise: The weights for csrc/inference/depthwise.c, or None.
        phases: Otherwise, those for csrc/inference/conv.c.
        narrow: Whether the phases are packed for csrc/common/narrow.c.
        by_rows: Whether one tap reads a whole row of the kernel, from an input that is padded beforehand. With few
            input channels that keeps the inner loop long.
        is_kept: Whether the packed weights serve many calls, so that packing them costs nothing.
    """

    is_kept = True

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry) -> None:
        super().__init__()
        lanes, groups, weight = library.lanes(), geometry.groups, weight.detach()
        if not (weight.is_meta or tensors.is_plain(weight)):
            weight = weight.clone()  # which applies a negative bit, and unwraps what torch.func left
        self.geometry = geometry
        self.outputs, self.inputs = weight.shape[0], weight.shape[1] * groups
        if geometry.transposed:
            self.inputs, self.outputs = self.outputs, self.inputs
        self.by_rows = (
            groups == 1 and self.inputs < 16 and not geometry.transposed and geometry.dilation[-1] == 1
        ) and geometry.kernel[-1] > 1
        self.narrow = _suits_narrow(geometry, self.inputs, self.outputs)
        # The bias, with room for a last vector to be read whole, and then the zeros that padding reads.
        zeros = max(self.outputs, self.inputs * (geometry.kernel[-1] if self.by_rows else 1))
        self._vectors = tensors.empty(self.outputs + lanes + zeros).zero_()
        if bias is not None:
            self._vectors[: self.outputs] = bias.detach()
        self.bias = self._vectors.data_ptr()
        self.zeros = self.bias + 4 * (self.outputs + lanes)
        self.depthwise = self._pack_depthwise(weight) if suits_depthwise(geometry, self.inputs, self.outputs) else None
        self.phases = self._pack_phases(weight) if self.depthwise is None else []
        self._winograd: dict[tiles.Tile, torch.Tensor] = {}

    def _pack_depthwise(self, weight: torch.Tensor) -> torch.Tensor:
        lanes, filters = library.lanes(), weight.flatten(2)
        if self.geometry.transposed:  # at stride 1, that is an ordinary convolution with the taps in reverse
            filters = filters.unflatten(0, (self.geometry.groups, -1)).transpose(1, 2).flatten(0, 1).flip(2)
        whole = self.outputs // lanes * lanes
        if not whole:
            filters = torch.cat([filters, filters.new_zeros(lanes - self.outputs, *filters.shape[1:])])
        elif whole < self.outputs:  # the last vector overlaps the one before it
            filters = torch.cat([filters[:whole], filters[-lanes:]])
        return filters.unflatten(0, (-1, lanes)).permute(0, 3, 2, 1).clone(memory_format=torch.contiguous_format)

    def _pack_phases(self, weight: torch.Tensor) -> list[Phase]:
        geometry = self.geometry
        settings = in_3d(geometry.kernel), in_3d(geometry.stride), in_3d(geometry.padding, 0), in_3d(geometry.dilation)
        axes = [_axis_phases(*axis, geometry.transposed) for axis in zip(*settings, strict=True)]
        strides, phases = in_3d(weight.stride()[2:], 0), []
        for origin in itertools.product(*(range(len(axis)) for axis in axes)):
            depths, heights, widths = (axis[index] for axis, index in zip(axes, origin, strict=True))
            sources = [
                z * strides[0] + y * strides[1] + x * strides[2]
                for _, z in depths
                for _, y in heights
                for _, x in widths
            ]
            by_axis = tuple(tuple(offset for offset, _ in taps) for taps in (depths, heights, widths))
            if self.by_rows:
                by_axis = (*by_axis[:2], (0,))
            offsets = array.array("q", itertools.chain.from_iterable(itertools.product(*by_axis)))
            phases.append(Phase(origin, by_axis, offsets, self._pack(weight, sources)))
        return phases

    def _pack(self, weight: torch.Tensor, tap_offsets: list[int]) -> torch.Tensor:
        lanes, groups = library.lanes(), self.geometry.groups
        inputs, outputs = self.inputs // groups, self.outputs // groups
        output_stride, input_stride = weight.stride()[1::-1] if self.geometry.transposed else weight.stride()[:2]
        if self.narrow:
            shape, strides = (inputs // lanes, outputs, lanes), (lanes * input_stride, output_stride, input_stride)
            taps = [weight.as_strided(shape, strides, weight.storage_offset() + offset) for offset in tap_offsets]
            return torch.stack(taps).contiguous() if taps else tensors.empty(1)
        table = array.array("q", tap_offsets)
        pack = abi.Pack(
            groups=groups, outputs=outputs, inputs=inputs, taps=len(table), tap_offsets=table.buffer_info()[0],
            group_stride=weight.stride(0) * (weight.shape[0] // groups), output_stride=output_stride,
            input_stride=input_stride,
        )  # fmt: skip
        return self._pack_panels(weight, pack, table, groups * len(table) * inputs * round_up(outputs, lanes))

    def _pack_panels(self, weight: torch.Tensor, pack: abi.Struct, table: array.array, floats: int) -> torch.Tensor:
        """Return ``floats`` floats, filled as ``pack`` says. It points at ``table``, and at no tensor yet."""
        packed = tensors.empty(max(1, floats))
        pack.packed, pack.source = packed.data_ptr(), tensors.address(weight)
        library.call("al_pack", pack)
        return packed

    def _transform_arguments(self, tile: tiles.Tile, address: int) -> abi.Struct:
        """Return the arguments of ``al_winograd_weights``, for writing the transformed weights to an address."""
        groups = self.geometry.groups
        return abi.WinogradWeights(
            transformed=address, packed=self.phases[0].packed.data_ptr(), tile_height=tile.height,
            tile_width=tile.width, kernel=tiles.kernel_of(self.geometry), groups=groups, inputs=self.inputs // groups,
            outputs=self.outputs // groups,
        )  # fmt: skip

    def _transformed_floats(self, tile: tiles.Tile) -> int:
        tap = self.inputs * round_up(self.outputs // self.geometry.groups, library.lanes())
        return tile.planes * tile.pieces(tiles.kernel_of(self.geometry)) * tap

    def winograd(self, tile: tiles.Tile) -> torch.Tensor:
        """Return the weights for a Winograd tile. They are made when a size first calls for them."""
        if tile not in self._winograd:
            transformed = tensors.empty(self._transformed_floats(tile))
            library.call("al_winograd_weights", self._transform_arguments(tile, transformed.data_ptr()))
            self._winograd.setdefault(tile, transformed)  # another thread's executable may already point at its own
        return self._winograd[tile]

    @property
    def nbytes(self) -> int:
        forms = [self.depthwise, *(phase.packed for phase in self.phases), *self._winograd.values()]
        return sum(tensor.nbytes for tensor in forms if tensor is not None)
