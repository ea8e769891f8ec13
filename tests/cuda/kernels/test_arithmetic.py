"""Each Triton kernel against torch in float64, forward and backward, over random shapes and tails."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from autolayout.core.layout import has_channels_innermost, to_channels_last
from autolayout.implementations.cuda import toolkit
from autolayout.implementations.patterns.epilogue import Epilogue
from tests.cuda.kernels.interpreter import interpreted, launches, on_every_device, tiled, touched
from tests.support import assert_close

# The interpreter truncates to bfloat16, where a GPU rounds.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
PARAMETERS = {"hardtanh": (-0.5, 1.0), "leaky_relu": (0.2,), "elu": (1.5,)}


def epilogue(name):
    return Epilogue(activation=name, parameters=PARAMETERS.get(name, ()))


def random_shape(draw, channels):
    return draw.randint(1, 3), channels, *[draw.randint(2, 5) for _ in range(draw.randint(1, 3))]


def image(shape, dtype=torch.float32, device="cpu", mean=0.0):
    return to_channels_last((torch.randn(shape) + mean).to(device, dtype))


def in_float64(tensors):
    return [t if t is None else t.detach().double().contiguous().requires_grad_(t.requires_grad) for t in tensors]


def per_channel(vector, like):
    return vector.view(*vector.shape, *[1] * (like.dim() - 2))


def norm_by_torch(norm, x, shift, gain, offset, residual, running=(None, None)):
    if shift is not None:
        x = x + per_channel(shift, x)
    if norm.pools_batch:
        y = F.batch_norm(x, *running, gain, offset, True, norm.momentum, norm.eps)
    else:
        gain = x.new_ones(x.shape[1]) if gain is None else gain  # torch 2.11's backward fails on an offset alone
        y = F.group_norm(x, x.shape[1] // norm.width, gain, offset, norm.eps)
    return norm.epilogue.apply(y, residual)


def make_norm(width=1, activation="none", dtype=torch.float32, pools_batch=False):
    from autolayout.implementations.cuda.kernels.norm_forward import Norm

    return Norm(width, 1e-3, epilogue(activation), dtype, pools_batch, 0.3)


def normalize(*arguments):
    from autolayout.implementations.cuda.kernels import norm

    return norm.normalize(*arguments)


def compare_norm(norm, tensors, tolerance, running=(None, None), ours=normalize):
    """Compare the result, the running statistics and every gradient."""
    leaves = [t.requires_grad_() for t in tensors if t is not None]
    twins, twin_running = in_float64(tensors), in_float64(running)
    got, want = ours(norm, *tensors, running), norm_by_torch(norm, *twins, twin_running)
    assert got.dtype == norm.dtype and has_channels_innermost(got.shape, got.stride())
    assert_close(in_float64([got, *running]), [want, *twin_running], tolerance)
    grad = torch.randn_like(got)
    found = torch.autograd.grad(got, leaves, grad)
    theirs = torch.autograd.grad(want, [t for t in twins if t is not None], grad.double())
    for leaf, a, b in zip(leaves, found, theirs, strict=True):
        # A bias before InstanceNorm has no gradient but for rounding, in a sum over all pixels.
        cancels = leaf is tensors[1] and norm.width == 1
        assert_close(a.double(), b, 1e-3 if cancels and tolerance < 1e-3 else tolerance)


@pytest.mark.parametrize("dtype", toolkit.DTYPES, ids=str)
@pytest.mark.parametrize("pools_batch", [False, True], ids=["group", "batch"])
@on_every_device
def test_norms_match_torch_over_random_shapes(pools_batch, dtype, device):
    draw = random.Random(f"{pools_batch} {dtype}")

    def maybe(tensor):
        return tensor.to(device) if draw.random() < 0.7 else None

    # Small tiles give these small images several splits, strips and turns of each loop.
    with tiled(TILE=256, WIDEST=16, REDUCING=6, STREAMING=4):
        for _ in range(6):
            width = 1 if pools_batch else draw.choice([1, 2, 3, 5, 8, 12])
            shape = random_shape(draw, width * draw.randint(1, 24 // width))
            x, channels = image(shape, dtype, device, mean=1), shape[1]
            result = draw.choice([dtype, torch.float32])
            norm = make_norm(width, draw.choice(["none", "relu", "silu"]), result, pools_batch)
            shift = None if pools_batch else maybe(torch.randn(draw.choice([1, shape[0]]), channels))
            vectors = [maybe(torch.randn(channels)) for _ in range(2)]
            running = [torch.rand(channels, device=device) if pools_batch else None for _ in range(2)]
            compare_norm(norm, [x, shift, *vectors, maybe(image(shape, result))], TOLERANCES[dtype], running)


@pytest.mark.parametrize(("shape", "width"), [((1, 96, 9, 15), 3), ((2, 72, 11, 7), 72), ((1, 1024, 3, 9), 1024)])
@on_every_device
def test_norms_match_torch_with_the_real_tiles(shape, width, device):
    vectors = [torch.randn(size, device=device) for size in ((1, shape[1]), shape[1], shape[1])]
    compare_norm(make_norm(width, "silu"), [image(shape, device=device), *vectors, None], 2e-5)


@on_every_device
def test_more_splits_than_one_program_adds_at_once(device):
    with tiled(TILE=256, WIDEST=256):  # nine splits of one row, and eight at once
        compare_norm(make_norm(256), [image((1, 256, 9), device=device), None, None, None, None], 2e-5)


@pytest.mark.parametrize("name", sorted(toolkit.ACTIVATIONS))
@on_every_device
def test_activations_and_their_derivatives_match_torch(name, device):
    # With a gain of zero, the offsets are the activation's inputs, and their gradients its derivatives.
    points = [-90, -30, -6, -3, -1, -0.5, -0.21, -0.19, -0.03, -1e-4, 0, 1e-4, 0.03, 0.19, 0.21, 1, 2.5, 3, 6, 30, 90]
    offset = torch.tensor(points, device=device, requires_grad=True)
    x = image((1, len(points), 2), device=device)
    got = normalize(make_norm(1, name), x, None, torch.zeros_like(offset), offset, None)[0, :, 0]
    want = epilogue(name).apply(offset.double())
    torch.testing.assert_close(got.double(), want, rtol=2e-5, atol=3e-7)
    ours, theirs = (torch.autograd.grad(y.sum(), offset)[0] for y in (got, want))
    smooth = offset.abs() != 3 if name == "hardswish" else slice(None)  # torch's side of that kink has changed
    torch.testing.assert_close(ours[smooth], theirs[smooth], rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("dtype", toolkit.DTYPES, ids=str)
@on_every_device
def test_the_epilogue_matches_torch_over_random_shapes(dtype, device):
    from autolayout.implementations.cuda.kernels.epilogue import finish

    draw = random.Random(str(dtype))
    with tiled(TILE=256, WIDEST=16, STREAMING=4):
        for name in sorted(toolkit.ACTIVATIONS):
            shape, factor = random_shape(draw, draw.randint(1, 40)), draw.choice([1.0, 0.7])
            y, bias = image(shape, dtype, device), torch.randn(shape[1]).to(device, dtype)
            residual = draw.choice([None, torch.randn(shape).to(device, dtype)])
            total = y.double() + per_channel(bias, y) + (0 if residual is None else residual)
            got = finish(y, bias, residual, epilogue(name), factor)
            assert got is y
            assert_close(got.double(), epilogue(name).apply(total * factor), TOLERANCES[dtype])


@on_every_device
def test_no_activation_hides_nan_or_infinity(device):
    from autolayout.implementations.cuda.kernels.epilogue import finish

    y = torch.tensor([math.nan, math.inf, -math.inf, 1.0], device=device).view(1, 4, 1, 1)
    for name in sorted(toolkit.ACTIVATIONS):
        got, want = finish(y.clone(), y.new_zeros(4), None, epilogue(name)), epilogue(name).apply(y.double())
        assert torch.equal(got.isfinite(), want.isfinite()), name
        assert got[0, 0].isnan().all(), name


@pytest.mark.parametrize("pools_batch", [False, True], ids=["group", "batch"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@on_every_device
def test_one_bad_value_spoils_exactly_its_group(poison, pools_batch, device):
    norm, x = make_norm(1 if pools_batch else 2, "relu", pools_batch=pools_batch), image((2, 6, 5, 3), device=device)
    x[1, 3, 4, 1] = poison
    want = norm_by_torch(norm, x.contiguous(), *[None] * 4)
    assert want.isnan().any() and not want.isnan().all()
    assert_close(normalize(norm, x, *[None] * 4), want)


@pytest.mark.parametrize("pools_batch", [False, True], ids=["group", "batch"])
@on_every_device
def test_the_variance_is_stable_when_the_mean_is_large(pools_batch, device):
    # E[x²] - E[x]² would be wrong by about 6% here. What remains is the rounding of the mean itself.
    x = image((2, 8, 24, 24), device=device, mean=1000)
    x[:, :, 0, 0] = 990  # the first pixel, being a corner, is often unlike the rest
    compare_norm(make_norm(1 if pools_batch else 4, pools_batch=pools_batch), [x, *[None] * 4], 1e-4)


@on_every_device
def test_half_precision_is_summed_in_float32(device):
    x = image((1, 8, 40, 40), torch.float16, device, mean=3) * 100  # the sums pass float16's 65,504
    compare_norm(make_norm(8, dtype=torch.float16), [x, *[None] * 4], 2e-3)


@pytest.mark.parametrize("dtype", toolkit.DTYPES, ids=str)
@on_every_device
def test_widening_matches_torch(dtype, device):
    from autolayout.implementations.portable.stem import widened

    draw = random.Random(str(dtype))
    for channels, wide in [(1, 4), (3, 4), (3, 8), (10, 12), (13, 16)]:
        x = torch.randn(*random_shape(draw, channels)[:3], draw.randint(1, 150), device=device)
        got = widened(x, wide, dtype, with_triton=True)
        assert got.stride() == to_channels_last(got).stride() and not got[:, channels:].any()
        assert_close(got[:, :channels], x.to(dtype), TOLERANCES[dtype])
    assert device == "cuda" or launches == ["widen_channels"] * 5


@on_every_device
def test_inputs_may_be_slices_and_misaligned(device):
    x = torch.randn(2 * 3 * 5 * 4 + 1, device=device)[1:].view(2, 3, 5, 4).movedim(-1, 1)
    gain, residual = torch.randn(9, device=device)[1::2], torch.randn(2, 8, 3, 5, device=device)[:, ::2]
    compare_norm(make_norm(2, "relu"), [x, None, gain, None, residual], 2e-5)


@pytest.mark.parametrize(("activation", "adds"), [("silu", False), ("relu", True), ("gelu", True)])
@pytest.mark.parametrize("pools_batch", [False, True], ids=["group", "batch"])
@on_every_device
def test_double_backward_and_batched_gradients_match_torch(pools_batch, activation, adds, device):
    norm = make_norm(1 if pools_batch else 2, activation, pools_batch=pools_batch)
    shapes = (2, 4, 3, 3), (1, 4), (4,), (4,), (2, 4, 3, 3)
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    tensors[1], tensors[4] = None if pools_batch else tensors[1], tensors[4] if adds else None
    grads = torch.randn(3, *shapes[0], device=device)

    def derivatives(function, tensors):
        leaves = [t for t in tensors if t is not None]
        y = function(norm, function(norm, *tensors), *tensors[1:])  # twice, so that the gain is reached by two paths
        batched = torch.autograd.grad(y, leaves, grads.to(y.dtype), retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y, leaves, grads[0].to(y.dtype), create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), leaves, materialize_grads=True)
        return [g.double() for g in (*batched, *first, *second)]

    assert_close(derivatives(normalize, tensors), derivatives(norm_by_torch, in_float64(tensors)), 2e-4)


@on_every_device
def test_saved_tensor_hooks_may_change_strides(device):
    tensors = [image((2, 4, 3, 3), device=device), None, torch.randn(4, device=device), None]
    packed = []

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.detach().transpose(0, -1).contiguous()

    def hooked(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.transpose(0, -1)):
            return normalize(*arguments)

    compare_norm(make_norm(2, "relu"), [*tensors, image((2, 4, 3, 3), device=device)], 2e-5, ours=hooked)
    assert (2, 6, 4) in packed  # the table of statistics


@pytest.mark.parametrize("shape", [(600, 64, 256, 256), (1, 128, 5000, 5000), (1, 1, 70000, 70000)], ids=str)
@interpreted
def test_offsets_reach_past_32_bits(shape):
    from autolayout.implementations.cuda.kernels.epilogue import finish
    from autolayout.implementations.cuda.kernels.norm_backward import backward
    from autolayout.implementations.cuda.kernels.norm_forward import forward
    from autolayout.implementations.portable.stem import widened

    x = torch.empty(shape, device="meta", memory_format=torch.channels_last)
    with tiled(TILE=2**15, REDUCING=2**13, STREAMING=2**20):  # so that the one program that runs is short
        finish(x, x.new_empty(shape[1]), x, Epilogue())
        assert touched[0] == touched[2] == x.numel() - 1 > 2**31
        _, table = forward(make_norm(), (None, None), x, *[None] * 4)
        assert touched[0] == touched[3] == x.numel() - 1
        backward(make_norm(), x, x, None, table, True)
        assert touched[0] == touched[4] == x.numel() - 1
    planes = torch.empty(shape[0], 3, shape[1] * shape[2], shape[3], device="meta")
    wide = widened(planes, 4, torch.float16, with_triton=True)
    assert (touched[0], touched[1]) == (planes.numel() - 1, wide.numel() - 1)


@interpreted
def test_the_bounds_check_catches_one_element_too_many():
    from autolayout.implementations.cuda.kernels.epilogue import finish

    with pytest.raises(Exception, match="a load reaches outside its tensor"):
        finish(image((1, 8, 2, 2)), torch.zeros(8)[:7], None, Epilogue())
