"""Average pooling, resizing and padding under autograd.

Each is a sparse matrix along every axis, and its gradient is the same with the matrices transposed. The matrices are
read off torch's own 1-D operator, so they round and clip exactly as torch does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import tensor_meta
from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import to_channels_last
from autolayout.implementations.native import abi, layer, library, recorder, tensors
from autolayout.implementations.native.tensors import address
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind, per_axis
from autolayout.layers.site import Site

Line = tuple[Callable[..., torch.Tensor], tuple]  # a 1-D operator of torch, and its arguments after the tensor
_LONGEST = 1024  # axis: finding its matrix takes time that grows with the square of its length
_RESIZES = {"nearest": "nearest", "nearest-exact": "nearest-exact", "bilinear": "linear", "trilinear": "linear"}


class _Matrix(abi.Matrix):  # type: ignore[misc, valid-type]
    """A sparse matrix, which keeps alive the tensors that it points at."""

    def __init__(self, weights: torch.Tensor, used: torch.Tensor) -> None:
        """Keep the ``used`` entries of a dense matrix that has a row for each output."""
        rows, sources = used.nonzero().t().contiguous()
        starts = F.pad(torch.bincount(rows, minlength=len(used)).cumsum(0), (1, 0))
        self.tensors = starts, sources, weights[rows, sources]
        super().__init__(used.shape[1], len(used), *[tensor.data_ptr() for tensor in self.tensors])


@functools.lru_cache(maxsize=512)
def _matrices(line: Line, length: int) -> tuple[_Matrix, _Matrix]:
    """Return the matrix of a 1-D operator, and its transpose."""
    operator, arguments = line
    with recorder.unrecorded(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        probe = tensors.empty(length, length).zero_()
        # An entry of zero stays where torch lets a NaN through it.
        used = operator(probe.fill_diagonal_(torch.nan)[None], *arguments)[0].isnan()
        weights = operator(probe.fill_diagonal_(1.0)[None], *arguments)[0]
        return _Matrix(weights.t(), used.t()), _Matrix(weights, used)


_UNCHANGED: Line = (torch.clone, ())


@recorder.as_one_step
def _apply(matrices: list[_Matrix], x: torch.Tensor) -> torch.Tensor:
    x, pixel_stride = tensors.pixels_of(x)
    batch, channels, *extent = x.shape
    y = tensors.empty_image((batch, channels, *[matrix.outputs for matrix in matrices[-len(extent) :]]))
    call = abi.Resample(batch=batch, channels=channels, x=address(x), pixel_stride=pixel_stride, y=y.data_ptr())
    call.depth, call.height, call.width = matrices
    library.call("al_train_resample", call)
    return y


class NativeResample(torch.autograd.Function):
    """Applies one Line along each axis of an image that is not empty. ``pairs`` are their ``_matrices``."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, pairs: list[tuple[_Matrix, _Matrix]]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.transposes = [pair[1] for pair in pairs]
        return _apply([pair[0] for pair in pairs], x)

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        if is_ordinary_backward(grad):
            return _apply(ctx.transposes, grad), None
        for axis, matrix in zip(reversed(range(2, grad.dim())), reversed(ctx.transposes), strict=False):
            # Copies, because the cached ones may have been made in inference mode, and autograd cannot save those.
            starts, sources, weights = (tensor.clone() for tensor in matrix.tensors)
            terms = grad.index_select(axis, sources) * weights.view(-1, *[1] * (grad.dim() - 1 - axis))
            zeros = weights.new_zeros(*grad.shape[:axis], matrix.outputs, *grad.shape[axis + 1 :])
            grad = zeros.index_add(axis, torch.repeat_interleave(starts.diff()), terms)
        return grad, None


def resample(x: torch.Tensor, lines: list[Line]) -> torch.Tensor | None:
    """Apply one Line along each axis of an image. Return None where the work must be left to torch."""
    extent = x.shape[2:]
    if not tensors.is_plain(x) or len(extent) != len(lines) or not x.numel() or max(extent) > _LONGEST:
        return None
    try:
        pairs = [_matrices(*axis) for axis in (*[(_UNCHANGED, 1)] * (3 - len(lines)), *zip(lines, extent, strict=True))]
    except (RuntimeError, ValueError, TypeError):  # torch's operator for the whole image will say why
        return None
    return NativeResample.apply(x, pairs) if all(pair[0].outputs for pair in pairs) else None


def _average_along_depth(x: torch.Tensor, kernel: int, stride: int, padding: int, *options: bool) -> torch.Tensor:
    """Pool one axis with ``avg_pool3d``, which unlike the others refuses an image shorter than its kernel."""
    return F.avg_pool3d(x[..., None, None], (kernel, 1, 1), (stride, 1, 1), (padding, 0, 0), *options)[..., 0, 0]


def _average(rank: int, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
             count_include_pad: bool = True, divisor_override: Any = None) -> list[Line] | None:  # fmt: skip
    axes = zip(*(per_axis(value, rank) for value in (kernel_size, stride or kernel_size, padding)), strict=True)
    operator = F.avg_pool1d if rank == 2 else _average_along_depth
    return None if divisor_override else [(operator, (*axis, ceil_mode, count_include_pad)) for axis in axes]


def _adaptive(rank: int, output_size: Any) -> list[Line] | None:
    sizes = per_axis(output_size, rank)
    if set(sizes) == {1}:  # a plain mean, which torch does well
        return None
    return [_UNCHANGED if size is None else (F.adaptive_avg_pool1d, (size,)) for size in sizes]


def _resize(rank: int, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: Any = None,
            recompute_scale_factor: Any = None, antialias: bool = False) -> list[Line] | None:  # fmt: skip
    if mode not in _RESIZES or antialias:
        return None
    axes = zip(per_axis(size, rank), per_axis(scale_factor, rank), strict=True)
    return [(F.interpolate, (*axis, _RESIZES[mode], align_corners, recompute_scale_factor)) for axis in axes]


def _padding(rank: int, pad: Any, mode: str = "constant", value: Any = None) -> list[Line] | None:
    if value or len(pad) > 2 * rank or min(pad, default=0) < 0:
        return None
    lines = [(F.pad, (tuple(pad[at : at + 2]), mode)) for at in range(0, len(pad), 2)]
    return [*[_UNCHANGED] * (rank - len(lines)), *reversed(lines)]


# Each takes the number of axes, and then the arguments of torch's operator after its input.
_LINES: dict[str, Callable[..., list[Line] | None]] = {
    "avg_pool2d": _average,
    "avg_pool3d": _average,
    "adaptive_avg_pool2d": _adaptive,
    "adaptive_avg_pool3d": _adaptive,
    "interpolate": _resize,
    "pad": _padding,
}


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    image = (
        tensor_meta(node) if graph.training and kind(node) in _LINES and node in graph.images and node.args else None
    )
    if image is None or len(image.shape) < 4 or graph.is_fixed(argument(node, 0, "input")):
        return None
    if node in graph.barriers:  # among them the resizes for which torch's 1-D operator picks other pixels
        return None
    if (kind(node).endswith("2d") and len(image.shape) != 4) or (kind(node).endswith("3d") and len(image.shape) != 5):
        return None
    # Sizes may be computed on each call, but not from tensors' values or from the model's attributes.
    if any(tensor_meta(value) or graph.is_fixed(value) for value in node.all_input_nodes[1:]):
        return None
    return Match((node,), node)


def _lines(node: fx.Node, rank: int, values: Callable[[fx.Node], Any]) -> list[Line] | None:
    args, kwargs = fx.map_arg((node.args[1:], node.kwargs), values)
    return _LINES[kind(node)](rank, *args, **kwargs)


def _check(site: Site) -> str | None:
    if _lines(site.nodes[0], len(site.input.shape) - 2, lambda value: value.meta["info"].value) is None:
        return "it does not take these settings"
    return layer.too_small(site) or layer.needs_float32((site.input, site.output))


def _build(site: Site) -> Callable[..., Any]:
    node, rank, as_written = site.nodes[0], len(site.input.shape) - 2, site.as_written

    @functools.lru_cache(maxsize=8)
    def lines_for(*sizes: Any) -> list[Line] | None:
        return _lines(node, rank, dict(zip(site.inputs[1:], sizes, strict=True)).__getitem__)

    def run(x: torch.Tensor, *sizes: Any) -> torch.Tensor:
        lines = lines_for(*[tuple(size) if isinstance(size, list) else size for size in sizes])
        y = None if lines is None else resample(x, lines)
        return to_channels_last(as_written(x, *sizes)) if y is None else y

    return run


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add_training(
        "native_train_resample",
        Pattern("average pooling, resizing or padding", _find),
        _build,
        check=_check,
        purpose="Gathers each pixel from its sources, forward and backward, on all threads.",
    )
