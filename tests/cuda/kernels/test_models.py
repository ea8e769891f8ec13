"""Whole models through ``optimize`` on the stand-in GPU, with Triton's kernels in the interpreter.

The bytes that these tests count say how much memory traffic a plan removes. They are not times, nor speeds.
"""

import copy
import importlib.util

import pytest
import torch
from torch import nn

import autolayout
from tests.cuda import standin
from tests.cuda.kernels.interpreter import interpreted, launches, tiled
from tests.cuda.kernels.networks import Decoder, chosen, on_standin, with_statistics
from tests.cuda.standin import OnGpu
from tests.support import assert_close, assert_fast


def kernels_of(model, x, dtype):
    """The result of a warm call, and its kernels."""
    with torch.no_grad(), torch.autocast("cuda", dtype, dtype is not None), standin.kernels() as launched:
        result = model(x)
    return result, launched


def outside_convolutions(launched):
    """Matrix products are left out too: they are the same on both sides, and mostly weights."""
    products = ("convolution", "mm", "attention")
    return sum(kernel.nbytes for kernel in launched if not any(word in kernel.name for word in products))


def compare(model, x, share, autocast=None, pin=None):
    """Optimize, and check the result, the layout copies, and the share of the one-liner's bytes that is left."""
    model = with_statistics(model)
    with tiled(narrowest=64, TILE=8192, WIDEST=2048):  # fewer programs for the interpreter
        fast = on_standin(model, x, autocast=autocast, pin=pin, cache_weights="frozen")
        kernels_of(fast, OnGpu(x), autocast)  # fills the weight cache
        with standin.capturing():  # so that waiting for the device raises
            got, ours = kernels_of(fast, OnGpu(x), autocast)
    one_liner = standin.move(autolayout.apply_channels_last(model))
    want, theirs = kernels_of(one_liner, OnGpu(x.contiguous(memory_format=torch.channels_last)), autocast)
    assert_close(got.host, want.host, 0.02 if autocast else 1e-4)
    assert_fast(fast)
    convolutions = [at for at, kernel in enumerate(ours) if "convolution" in kernel.name]
    assert [kernel for kernel in ours[convolutions[0] : convolutions[-1]] if kernel.changes_layout] == []
    counts = outside_convolutions(ours), outside_convolutions(theirs)
    print(f"bytes moved outside convolutions (a count, not a speed): {counts[0]:,} against {counts[1]:,}")
    assert counts[0] < share * counts[1], counts
    return fast


@interpreted
def test_resnet50():
    from torchvision.models import resnet50

    fast = compare(resnet50(), torch.randn(1, 3, 32, 32), 0.45, pin={"layer[234]": "cudnn_conv"})
    # The convolutions on the shortcuts end in no ReLU, so they keep triton_conv.
    assert chosen(fast) == {"cudnn_conv": 39, "triton_conv": 14}
    assert "conv_epilogue" in launches


@interpreted
def test_a_group_norm_unet_under_autocast():
    from benchmarks.models import UNet

    pin = {"down.0": "padded_stem", "up.5": "padded_stem"}
    fast = compare(UNet(16, 1), torch.randn(1, 3, 32, 32), 0.4, torch.float16, pin)
    assert chosen(fast) == {"padded_stem": 2, "triton_group_norm": 8, "triton_conv": 4}
    assert {"widen_channels", "norm_apply", "conv_epilogue"} <= set(launches)


def vae_decoder():
    """diffusers' own where it is installed, and otherwise one with the same operations."""
    if importlib.util.find_spec("diffusers") is None:
        return Decoder()
    from diffusers.models.autoencoders import vae

    return vae.Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (16, 32), 1, 8)


@interpreted
def test_a_vae_decoder_with_its_attention_block():
    decoder = vae_decoder()
    found = chosen(compare(decoder, torch.randn(1, 4, 12, 12), 0.6))
    norms = sum(isinstance(module, nn.GroupNorm) for module in decoder.modules())
    assert (found["triton_group_norm"], found["upsampled_conv"], found["flatten_pixels"]) == (norms, 1, 1), found
    assert found["triton_conv"] > 0


@pytest.mark.slow
@interpreted
def test_a_measured_plan_chooses_the_kernels_by_itself():
    """The stand-in's clock follows the bytes that each kernel moves. On so small an image, weights must be cached."""
    layers = [nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)]
    layers += [nn.InstanceNorm2d(16), nn.SiLU(), nn.Upsample(scale_factor=2), nn.Conv2d(16, 8, 3), nn.GELU()]
    model, x = with_statistics(nn.Sequential(*layers)), torch.randn(1, 8, 12, 12)
    fast = autolayout.optimize(standin.move(copy.deepcopy(model)), OnGpu(x), budget=300, cache_weights="frozen")
    assert chosen(fast) == {"cudnn_conv": 1, "triton_group_norm": 1, "upsampled_conv": 1}
    with torch.no_grad():
        assert_close(fast(OnGpu(x)).host, model(x))
    assert_fast(fast)
