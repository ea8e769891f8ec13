"""The structs and constants that Python shares with the C in ``csrc``, which explains each under the same name.

The library exports the size of each struct and the value of each constant, and ``library.load`` compares them with
``EXPECTED``. So a build that disagrees with this file is never called.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from autolayout.implementations.native import recorder
from autolayout.implementations.patterns.epilogue import Epilogue
from autolayout.implementations.patterns.geometry import Geometry

Struct = ctypes.Structure
EXPECTED: dict[str, int] = {}  # by the name of the C's symbol
_TYPES: dict[str, Any] = {"i64": ctypes.c_int64, "double": ctypes.c_double, "pointer": ctypes.c_void_p}
_TYPES["table"] = ctypes.c_uint64  # the address of memory that a plan owns, and that is the same in every call


def _struct(name: str, *declarations: str) -> Any:
    """Declare a struct. Each declaration is a type and then the names of some fields. Fields left unset are zero."""
    fields = [(field, _TYPES[kind]) for kind, *names in map(str.split, declarations) for field in names]
    # Without slots, a misspelt field would become an attribute that the C never sees.
    _TYPES[name] = type(name, (Struct,), {"_fields_": fields, "__slots__": ()})
    EXPECTED[f"al_size_of_{name}"] = ctypes.sizeof(_TYPES[name])
    return _TYPES[name]


def _constant(name: str, value: int) -> int:
    EXPECTED[f"al_value_of_{name}"] = value
    return value


def _enum(names: str) -> list[int]:
    return [_constant(name, value) for value, name in enumerate(names.split())]


# csrc/common
# The keys of epilogue.ACTIVATIONS that the kernels compute, in the order of their numbers.
ACTIVATIONS = (
    "none", "relu", "hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "sigmoid", "silu", "tanh", "gelu",
    "gelu_tanh", "mish", "elu",
)  # fmt: skip
_enum("IDENTITY RELU CLAMP HARDSWISH HARDSIGMOID LEAKY_RELU SIGMOID SILU TANH GELU GELU_TANH MISH ELU")
MOST_SPARSE_VECTORS = _constant("MOST_SPARSE_VECTORS", 12)
Activation = _struct("Activation", "i64 kind", "double a b")
Workspace = _struct("Workspace", "pointer memory", "i64 size needed threads")
Pack = _struct(
    "Pack", "pointer packed source", "i64 groups outputs inputs taps group_stride output_stride input_stride",
    "pointer tap_offsets",
)  # fmt: skip
Transposition = _struct("Transposition", "pointer source out", "i64 matrices rows columns")
Hashing = _struct("Hashing", "pointer pieces", "i64 count", "pointer hashes")

# csrc/inference
ABSOLUTE, ARENA, LIVE_WEIGHTS, FIRST_TENSOR = _enum("ABSOLUTE ARENA LIVE_WEIGHTS FIRST_TENSOR")
AVERAGE, MAXIMUM = _enum("AVERAGE MAXIMUM")
SUM, SUM_OF_SQUARES, GREATEST = _enum("SUM SUM_OF_SQUARES GREATEST")
(
    MULTIPLY_ADD, SUBTRACT, DIVIDE, GREATER_OF, LESSER_OF, PRELU, SELECT, SQUARE_ROOT, EXPONENTIAL, MAGNITUDE, SINE,
    COSINE,
) = _enum(
    "MULTIPLY_ADD SUBTRACT DIVIDE GREATER_OF LESSER_OF PRELU SELECT SQUARE_ROOT EXPONENTIAL MAGNITUDE SINE COSINE"
)  # fmt: skip
ADD, SCALE, ALLOW, FILL = _enum("ADD SCALE ALLOW FILL")
MOST_OPERANDS = _constant("MOST_OPERANDS", 7)
MOST_INSTRUCTIONS = _constant("MOST_INSTRUCTIONS", 8)
NO_SOURCE = _constant("NO_SOURCE", -1)
TILE_FLOATS = _constant("TILE_FLOATS", 2048)
MATMUL_CHUNK = _constant("MATMUL_CHUNK", 128)
KEY_CHUNK = _constant("KEY_CHUNK", 96)
MOST_PIXELS = _constant("MOST_PIXELS", 192)
MOST_CHUNK_TAPS = _constant("MOST_CHUNK_TAPS", 32)
MOST_LIVE_PIXELS = _constant("MOST_LIVE_PIXELS", 512)
MOST_LIVE_ROWS = _constant("MOST_LIVE_ROWS", 6144)
MOST_DEPTHWISE_TAPS = _constant("MOST_DEPTHWISE_TAPS", 1024)
DEPTHWISE_TILES = (10, 8, 7, 5)
_constant("DEPTHWISE_TILES", sum(1 << tile for tile in DEPTHWISE_TILES))
MOST_TILES = _constant("MOST_TILES", 96)
GAP = _constant("GAP", 16)

# fmt: off
Header = _struct("Header", "i64 images wave threads scratch_offset scratch_size bytes")
Place = _struct("Place", "i64 base offset image_stride pixel_stride")
_TYPES["Places"] = Place * (1 + MOST_OPERANDS)
PackedCall = _struct("PackedCall", "pointer kernel", "i64 shared bytes", "Places places")
View = _struct("View", "pointer data", "i64 image_stride pixel_stride")
_TYPES["Views"] = View * (1 + MOST_OPERANDS)
Call = _struct("Call", "Views views", "i64 images threads", "pointer scratch", "i64 scratch_size", "pointer not_finite")
Extent = _struct("Extent", "i64 depth height width")
Conv = _struct(
    "Conv", "Extent in_ out stride out_step", "i64 out_origin", "pointer offsets",
    "i64 taps first_tap end_tap groups depth outputs", "pointer weights bias zeros",
    "i64 narrow skips_padding block parts chunk_taps chunk_depth", "double half_zero_time", "Activation activation",
)
LiveWeights = _struct("LiveWeights", "pointer weight bias mean variance gain offset scale", "double eps")
Winograd = _struct(
    "Winograd", "i64 tile_height tile_width", "Extent in_ out kernel padding dilation", "i64 groups inputs outputs",
    "pointer weights packed bias zeros", "i64 block parts chunk", "Activation activation",
)
WinogradWeights = _struct(
    "WinogradWeights", "pointer transformed packed", "i64 tile_height tile_width", "Extent kernel",
    "i64 groups inputs outputs",
)
Depthwise = _struct(
    "Depthwise", "Extent in_ out kernel stride padding dilation", "i64 channels members", "pointer weights bias zeros",
    "i64 phases tile", "Activation activation",
)
Bottleneck = _struct("Bottleneck", "i64 stripes band expanded_rows", "Conv expand project", "Depthwise depthwise")
Instruction = _struct("Instruction", "i64 operation a b c", "Activation activation")
Elementwise = _struct("Elementwise", "i64 rank operands instructions rows columns", "pointer sizes strides program")
Reduce = _struct(
    "Reduce", "i64 reduction outputs terms columns across chunk block", "pointer sources targets offsets",
    "double divisor",
)
Table = _struct("Table", "pointer offsets", "i64 count adjacent")
Matrices = _struct("Matrices", "pointer starts", "Table rows columns")
Matmul = _struct("Matmul", "i64 count blocks rows", "Matrices out left right")
RECURRENT_ROWS = _constant("RECURRENT_ROWS", 24)
Recurrence = _struct(
    "Recurrence", "i64 count directions gates units", "pointer weights bias", "Matrices out input hidden cells"
)
Adjustment = _struct("Adjustment", "i64 kind", "double fill", "Matrices operand")
Attention = _struct(
    "Attention", "i64 count blocks is_causal masked_is_zero", "double scale", "Matrices out queries keys values",
    "i64 adjustment_count", "pointer adjustments",
)
Finite = _struct("Finite", "i64 pixels channels")
Gather = _struct("Gather", "Extent out", "i64 channels channel_step", "pointer offsets", "double fill")
GroupNorm = _struct("GroupNorm", "i64 pixels channels chunk groups", "double eps", "pointer gain offset")
Interleave = _struct("Interleave", "i64 pixels channels")
LayerNorm = _struct("LayerNorm", "i64 pixels channels", "double eps", "pointer gain offset")
Pool = _struct("Pool", "Extent in_ out", "i64 channels reduction parts", "pointer windows")
Resize = _struct("Resize", "Extent in_ out", "i64 channels", "pointer blends")

# csrc/training
MOST_WINDOW_TAPS = _constant("MOST_WINDOW_TAPS", 1024)
LONGEST_KERNEL = _constant("LONGEST_KERNEL", 64)
LONGEST_STEP = _constant("LONGEST_STEP", 128)

Axis = _struct("Axis", "i64 input output kernel stride padding dilation")
Window = _struct("Window", "i64 batch", "Axis depth height width")
Activate = _struct(
    "Activate", "i64 rows channels", "Activation activation", "pointer x grad", "i64 grad_stride", "pointer result sums"
)
TrainDepthwise = _struct(
    "TrainDepthwise", "Window window", "i64 channels", "pointer x", "i64 x_stride", "pointer weight bias grad",
    "i64 grad_stride", "pointer result dweight",
)
TrainLayerNorm = _struct(
    "TrainLayerNorm", "i64 rows channels", "double eps", "pointer x weight bias grad statistics result dweight dbias"
)
MaxPool = _struct(
    "MaxPool", "Window window", "i64 channels backward", "pointer source", "i64 pixel_stride", "pointer winners result"
)
Norm = _struct(
    "Norm", "i64 samples pixels channels group_size frozen", "double eps momentum", "Activation activation",
    "pointer x", "i64 x_stride", "pointer weight bias slope statistics",
)
NormForward = _struct(
    "NormForward", "Norm norm", "pointer residual", "i64 residual_stride",
    "pointer running_mean running_var y kept_bias",
)
NormBackward = _struct(
    "NormBackward", "Norm norm", "pointer grad", "i64 grad_stride", "pointer y dx dz dweight dbias dslope"
)
OWN_WORDS = _constant("OWN_WORDS", recorder.OWN_WORDS)
Pointer = _struct("Pointer", "i64 word base offset")
LaunchHeader = _struct("LaunchHeader", "table kernel", "i64 pointers words")
Launches = _struct("Launches", "pointer next end bases")
Picking = _struct("Picking", "pointer out source", "table offsets", "i64 count")
Phases = _struct("Phases", "i64 count", "pointer packs")
Matrix = _struct("Matrix", "i64 inputs outputs", "pointer starts sources weights")
Resample = _struct(
    "Resample", "i64 batch channels", "Matrix depth height width", "pointer x", "i64 pixel_stride", "pointer y"
)
Scale = _struct(
    "Scale", "i64 samples pixels channels", "pointer x", "i64 x_stride", "pointer grad", "i64 grad_stride",
    "pointer scale dx dscale",
)
Tap = _struct("Tap", "i64 depth height width index")
WeightGradient = _struct(
    "WeightGradient", "Window window",
    "i64 groups outputs inputs output_block input_block parts step winograd tap_count", "table taps", "pointer x",
    "i64 x_stride", "pointer grad", "i64 grad_stride", "pointer dweight",
)
# fmt: on

NO_ACTIVATION = Activation()


@functools.cache
def pointer_words(struct: Any) -> list[int]:
    """Return where a struct has pointers, in words of 8 bytes."""
    words = []
    for name, kind in struct._fields_:
        inner = pointer_words(kind) if hasattr(kind, "_fields_") else [0] * (kind is ctypes.c_void_p)
        words += [getattr(struct, name).offset // 8 + word for word in inner]
    return words


def activation(epilogue: Epilogue) -> Struct:
    """Return an Epilogue's activation as the kernels take it. PReLU is a leaky ReLU whose slopes they get apart."""
    name = "leaky_relu" if epilogue.activation == "prelu" else epilogue.activation
    return Activation(ACTIVATIONS.index(name), *epilogue.parameters)


def window(geometry: Geometry, batch: int, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Struct:
    """Return the Window between images of two extents. With fewer than three axes, the first are of size 1."""
    axes = zip(inputs, outputs, geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, strict=True)
    single = Axis(input=1, output=1, kernel=1, stride=1, dilation=1)
    return Window(batch, *[single] * (3 - geometry.rank), *axes)
