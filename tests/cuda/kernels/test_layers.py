"""What each CUDA implementation takes in, and how it behaves beyond its sample, on the stand-in GPU."""

import contextlib
import copy
import math
import subprocess
import sys
import threading
from concurrent import futures
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from autolayout.implementations import registry
from autolayout.implementations.cuda import convolutions
from tests.cuda import standin
from tests.cuda.child import scenario
from tests.cuda.kernels.interpreter import interpreted, launches
from tests.cuda.kernels.networks import Attention, Function, Resnet, chosen, on_standin, with_statistics
from tests.cuda.standin import OnGpu
from tests.support import Net, assert_close, assert_fast, conv, image, layers_of, norm

NAMES = "cudnn_conv triton_conv triton_group_norm triton_batch_norm upsampled_conv reflect_pad padded_stem".split()  # noqa: SIM905
FUSED = torch.ops.aten.cudnn_convolution_relu.default, torch.ops.aten.cudnn_convolution_add_relu.default


def call(fast, *inputs, dtype=None):
    """The result on the host, and the names of the kernels."""
    with torch.no_grad(), torch.autocast("cuda", dtype, dtype is not None), standin.kernels() as launched:
        return fast(*map(OnGpu, inputs)).host, [kernel.name for kernel in launched]


def assert_right(fast, model, *inputs, dtype=None):
    got, names = call(fast, *inputs, dtype=dtype)
    with torch.no_grad():
        assert_close(got.float(), model(*inputs), 0.04 if dtype else 1e-4)
    return names


def operations(fast, name):
    return [layer["ops"] for layer in layers_of(fast) if layer["implementation"] == name]


def reasons(fast, name):
    found = [candidate for layer in layers_of(fast) for candidate in layer["candidates"]]
    return {candidate["unavailable"] for candidate in found if candidate["implementation"] == name}


def test_the_seven_are_registered_without_importing_triton():
    code = "import autolayout, sys; print(*[e.name for e in autolayout.registered()], 'triton' in sys.modules)"
    *names, imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert set(NAMES) <= set(names) and imported == "False"


@scenario
def test_without_triton_its_entries_decline_and_the_others_run():
    model = nn.Sequential(conv(), norm(), nn.ReLU(), nn.GroupNorm(2, 8), nn.Upsample(scale_factor=2), conv())
    model.append(nn.ReflectionPad2d(1)).append(conv()).eval()
    with mock.patch.dict(sys.modules, triton=None):
        convolutions.toolkit.why_no_triton.cache_clear()
        fast = on_standin(model, image())
        assert_right(fast, model, image(1))
    convolutions.toolkit.why_no_triton.cache_clear()
    assert chosen(fast) == {"cudnn_conv": 1, "folded_conv": 1, "upsampled_conv": 1, "reflect_pad": 1}
    assert reasons(fast, "triton_conv") == reasons(fast, "triton_group_norm") == {"Triton is not installed"}


@pytest.mark.parametrize(("rank", "dtype"), [(1, None), (2, torch.bfloat16), (3, None)], ids=str)
@interpreted
def test_triton_conv_takes_any_geometry_and_activation(rank, dtype):
    plain, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    layers = (
        plain(3, 6, 3, 2, 2, 2),
        norm(6, getattr(nn, f"BatchNorm{rank}d")),
        nn.GELU("tanh"),
        plain(6, 6, 1, groups=3),
    )
    model = nn.Sequential(*layers, nn.Mish(), transposed(6, 5, 2, 2), nn.ReLU6(), plain(5, 4, 1, bias=False)).eval()
    fast = on_standin(model, torch.randn(2, 3, *[4] * rank), autocast=dtype, cache_weights="frozen")
    for shape in [(2, 3, *[4] * rank), (1, 3, *[3] * rank)]:
        names = assert_right(fast, model, torch.randn(shape), dtype=dtype)
    assert chosen(fast) == {"triton_conv": 4}
    assert [name for name in names if "copy" not in name] == ["convolution", "conv_epilogue"] * 3 + ["convolution"]


@interpreted
def test_a_residual_that_broadcasts_at_another_size_is_left_to_torch():
    def forward(self, x, other):
        return F.relu(self.norm(self.second((self.first(x) + other) * 0.5)) + other)

    model = with_statistics(Function(forward, first=conv(), second=conv(), norm=nn.GroupNorm(2, 8)))
    fast = on_standin(model, (image(), image()))
    assert operations(fast, "triton_conv") == [["conv2d", "add", "mul"]]
    assert operations(fast, "triton_group_norm") == [["conv2d", "group_norm", "add", "relu"]]
    for batches in [(2, 2), (2, 1), (1, 3), (0, 0)]:
        assert_right(fast, model, *map(image, batches))
    with pytest.raises(RuntimeError, match="must match the size"):
        call(fast, image(2), image(3))
    with pytest.raises(RuntimeError, match="to have 8 channels, but got 4"):
        call(fast, image(2, 4), image(2))


@pytest.mark.parametrize("cache_weights", [True, False])
@interpreted
def test_group_norm_takes_in_the_bias_and_the_time_embedding(cache_weights):
    model = with_statistics(Resnet(8))
    fast = on_standin(model, (image(size=4), torch.randn(2, 8)), cache_weights=cache_weights)
    assert operations(fast, "triton_group_norm") == [["group_norm", "silu"], ["conv2d", "add", "group_norm", "silu"]]
    for batch, embeddings in [(2, 2), (3, 1), (1, 3)]:
        assert_right(fast, model, image(batch, size=5), torch.randn(embeddings, 8))
    for edited in (model, fast):
        with torch.no_grad():
            edited.norm2.weight.mul_(2), edited.conv1.bias.mul_(-9)
    assert_right(fast, model, image(size=4), torch.randn(2, 8))
    assert_fast(fast)


@interpreted
def test_under_autocast_a_norm_writes_half_precision_only_for_a_convolution():
    def forward(self, x):
        return self.last(self.second(F.silu(self.norm(self.first(x)))))

    model = with_statistics(
        Function(forward, first=conv(), norm=nn.GroupNorm(2, 8), second=conv(), last=nn.GroupNorm(2, 8))
    )
    fast = on_standin(model, image(size=4), autocast=torch.float16, cache_weights="frozen")
    assert_right(fast, model, image(size=4), dtype=torch.float16)
    result, names = call(fast, image(size=4), dtype=torch.float16)
    assert names[names.index("norm_apply") + 1] == "convolution" and result.dtype == torch.float32


@interpreted
def test_instance_norm_in_three_dimensions_and_attention_at_other_sizes():
    volume = nn.Sequential(nn.Conv3d(8, 6, 1), nn.InstanceNorm3d(6, affine=True), nn.LeakyReLU(), nn.Conv3d(6, 2, 1))
    fast = on_standin(with_statistics(volume), torch.randn(2, 8, 2, 3, 4))
    (ops,) = operations(fast, "triton_group_norm")  # with the module's check of its channels between
    assert (ops[0], *ops[-2:]) == ("conv3d", "instance_norm", "leaky_relu")
    assert_right(fast, volume, torch.randn(1, 8, 1, 5, 1))
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        call(fast, torch.randn(2, 8, 1, 1, 1))
    model = with_statistics(nn.Sequential(conv(), Attention(8), conv()))
    fast = on_standin(model, image(size=4))
    assert chosen(fast) == {"triton_conv": 2, "flatten_pixels": 1, "triton_group_norm": 1}
    for shape in [(1, 8, 3, 5), (3, 8, 1, 1)]:
        assert_right(fast, model, torch.randn(shape))


@interpreted
def test_a_write_to_the_input_inside_a_block_is_respected():
    def forward(self, x):
        x = self.first(x)
        y = self.second(x)
        x.neg_()
        return self.last(F.silu(self.norm(y))) + x

    model = with_statistics(Function(forward, first=conv(), second=conv(), norm=nn.GroupNorm(2, 8), last=conv()))
    fast = on_standin(model, image(size=4))
    assert operations(fast, "triton_group_norm") == [["group_norm", "silu"]]
    assert_right(fast, model, image(size=4))


@interpreted
def test_float64_is_declined():
    fast = on_standin(nn.Sequential(conv(), nn.GroupNorm(2, 8), conv()).double().eval(), image().double())
    assert reasons(fast, "triton_group_norm") == {"it is for float16, bfloat16 and float32 only"} and not launches


@interpreted
def test_cudnn_conv_is_one_call_unless_a_switch_or_the_size_forbids_it():
    model, x = Net().eval(), image(size=4)
    fast = on_standin(model, x, pin={nn.Conv2d: "cudnn_conv"})
    assert_right(fast, model, x)

    def fused_calls(x):
        return [name for name in assert_right(fast, model, x) if name.startswith("cudnn_convolution")]

    assert fused_calls(x) == ["cudnn_convolution_relu"] * 2 + ["cudnn_convolution_add_relu"]
    assert fused_calls(image(3, size=4)) == []
    for flags in ({"enabled": False}, {"enabled": True, "deterministic": True}):
        with torch.backends.cudnn.flags(**flags):
            assert fused_calls(x) == []
    with mock.patch("torch.are_deterministic_algorithms_enabled", return_value=True):
        assert fused_calls(x) == []
    x[0, 0, 0, 0] = math.nan
    assert len(fused_calls(x)) == 3


@contextlib.contextmanager
def engines(fault):
    """Give the fused calls a fault, and forget what was probed before and meanwhile."""
    with (
        mock.patch.dict(standin.EMULATED, {op: fault(standin.EMULATED[op]) for op in FUSED}),
        mock.patch.object(convolutions._Probes, "shared", {}),
        mock.patch.object(convolutions, "_probes", convolutions._Probes()),
    ):
        yield


def hides_nan(emulated):
    return lambda *arguments: emulated(*arguments).nan_to_num(0)


def reads_garbage(emulated):
    return lambda *arguments: emulated(*arguments).fill_(math.nan)


def has_no_engine(emulated):
    return mock.Mock(side_effect=RuntimeError("GET was unable to find an engine"))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("hides_nan", "turns NaN into zero"), ("reads_garbage", "uninitialized"), ("has_no_engine", "no fused engine")],
)
@interpreted
def test_a_faulty_cudnn_engine_is_never_chosen(fault, reason):
    model, x = Net().eval(), image(size=4)
    with engines(globals()[fault]):
        fast = autolayout.optimize(standin.move(copy.deepcopy(model)), OnGpu(x), budget=300)
        x[1, 0, 0, 0] = math.nan
        assert_right(fast, model, x)
    assert "cudnn_conv" not in chosen(fast) and all(reason in text for text in reasons(fast, "cudnn_conv"))


@contextlib.contextmanager
def pinned_to_cudnn(hides_nan_if):
    """Yield a function that runs one fused layer on NaN, checks that NaN comes out, and says if the call was fused."""

    def fault(emulated):
        return lambda x, *rest: emulated(x, *rest).nan_to_num(0) if hides_nan_if(x) else emulated(x, *rest)

    def is_fused(offset=0):
        x = torch.full((offset + 2 * 8 * 4 * 4,), math.nan)[offset:].view(2, 4, 4, 8).permute(0, 3, 1, 2)
        assert call(fast, x)[0].isnan().all()
        waits = standin.gpu.synchronizations
        got, names = call(fast, x)
        assert got.isnan().all() and standin.gpu.synchronizations == waits
        assert_fast(fast)
        return "cudnn_convolution_relu" in names

    with engines(fault):
        sample = image(size=4).contiguous(memory_format=torch.channels_last)
        fast = on_standin(nn.Sequential(conv(), nn.ReLU()).eval(), sample, pin={nn.Conv2d: "cudnn_conv"})
        yield is_fused


@interpreted
def test_nan_survives_when_the_tf32_flag_picks_another_engine():
    with pinned_to_cudnn(lambda x: not torch.backends.cudnn.allow_tf32) as is_fused:
        assert is_fused()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert not is_fused()
        assert is_fused()


@interpreted
def test_nan_survives_when_an_unaligned_input_picks_another_engine():
    with pinned_to_cudnn(lambda x: x.data_ptr() % 16) as is_fused:
        assert [is_fused(offset) for offset in (0, 2, 4)] == [True, False, True]


@interpreted
def test_nan_survives_when_another_thread_benchmarks_its_own_engine():
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=True),
        pinned_to_cudnn(lambda x: threading.current_thread().name.startswith("unlucky")) as is_fused,
    ):
        assert is_fused()
        for name in ("lucky", "unlucky"):
            with futures.ThreadPoolExecutor(1, name) as thread:
                assert thread.submit(is_fused).result() is (name == "lucky")
        assert is_fused()


@interpreted
def test_a_plan_from_before_these_implementations_still_replays():
    model = with_statistics(nn.Sequential(conv(), Resnet(8), nn.Upsample(scale_factor=2), conv(), nn.ReLU()))
    earlier = [entry for entry in autolayout.registered() if entry.name not in (*NAMES, "flatten_pixels")]
    with mock.patch.object(registry, "_entries", earlier):
        old = on_standin(model, image(size=4))
    assert chosen(old) == {"folded_conv": 4}
    fast = autolayout.optimize(standin.move(copy.deepcopy(model)), OnGpu(image(size=4)), plan=autolayout.report_of(old))
    assert_right(fast, model, image(size=4))
    assert_fast(fast)
