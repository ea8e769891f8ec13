"""On the stand-in GPU a call follows every write and never waits, inside a graph capture as outside."""

import copy

import pytest
import torch
from torch import nn

import autolayout
from tests.cuda import standin
from tests.cuda.child import scenario
from tests.cuda.standin import OnGpu, gpu
from tests.support import Net, assert_close, assert_fast, conv, forced, image, norm, plan_of, runners


def blocks(count):
    return nn.Sequential(*[layer for _ in range(count) for layer in (conv(bias=False), norm(), nn.ReLU())]).eval()


def on_gpu(model, **options):
    return forced(standin.move(copy.deepcopy(model)), OnGpu(image()), **options)


def launched(function, *arguments):
    with standin.kernels() as kernels:
        function(*arguments)
    return kernels


@pytest.mark.parametrize("pin", ["cudnn_conv", "folded_conv"])
@scenario
@torch.no_grad()
def test_a_write_that_leaves_no_sign_is_followed_without_a_wait(pin):
    model, x = blocks(3), image()
    fast = on_gpu(model, pin={nn.Sequential: pin})
    fast(OnGpu(x))
    waits = gpu.synchronizations
    for name in ("0.weight", "4.running_mean", "7.weight"):
        for values in (fast.state_dict()[name].host.numpy(), model.state_dict()[name].numpy()):
            values *= -1
        assert_close(fast(OnGpu(x)).host, model(x))
    assert gpu.synchronizations == waits and plan_of(fast)["cached_weight_bytes"] == 0
    assert_fast(fast)


@pytest.mark.parametrize("cache_weights", [True, "frozen"])
@scenario
@torch.no_grad()
def test_a_capture_launches_what_an_ordinary_call_does(cache_weights):
    model, x = Net().eval(), image()
    fast = on_gpu(model, cache_weights=cache_weights)
    fast(OnGpu(x))
    usual = launched(fast, OnGpu(x))
    with standin.capturing():
        assert launched(fast, OnGpu(x)) == usual
        assert_close(fast(OnGpu(x)).host, model(x))
    assert ("sqrt_" in {kernel.name for kernel in usual}) == (cache_weights is True)
    assert_fast(fast)


@scenario
@torch.no_grad()
def test_folding_takes_the_same_few_launches_for_any_number_of_layers():
    x, extra = OnGpu(image()), []
    for count in (3, 6):
        default, frozen = on_gpu(blocks(count)), on_gpu(blocks(count), cache_weights="frozen")
        default(x), frozen(x)
        extra.append(len(launched(default, x)) - len(launched(frozen, x)))
    assert extra[0] == extra[1] <= 7
    one_liner = standin.move(autolayout.apply_channels_last(blocks(6)))
    theirs = launched(lambda: one_liner(x.contiguous(memory_format=torch.channels_last)).contiguous())
    assert len(launched(default, x)) <= len(theirs)


@scenario
@torch.no_grad()
def test_a_frozen_cache_waits_twice_at_most_for_a_refresh():
    model, x = blocks(6), image()
    fast = on_gpu(model, cache_weights="frozen")
    fast(OnGpu(x))
    for weight in (*fast.parameters(), *model.parameters()):
        weight.mul_(0.9)
    waits = gpu.synchronizations
    assert_close(fast(OnGpu(x)).host, model(x))
    assert gpu.synchronizations - waits <= 2


@scenario
@torch.no_grad()
def test_loading_weights_updates_what_a_graph_captured_from_a_frozen_cache():
    fast = on_gpu(blocks(1), cache_weights="frozen")
    fast(OnGpu(image()))
    with standin.capturing():
        fast(OnGpu(image()))
    ((prepacked,),) = [runner.cache.sections[0].weights for runner in runners(fast)]
    captured = prepacked.value[0].host
    before = captured.clone()
    fast.load_state_dict({**fast.state_dict(), "0.weight": -fast[0].weight})
    assert torch.equal(captured, -before)


class Mixed(nn.Module):
    """Layers that fold alike, and others that differ in one way each."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(conv(8, 16), norm(16), conv(16, 8, 1), norm(8), conv(8, 24), norm(24), nn.ReLU()),
            *(conv(24, 8, bias=False), norm(8), conv(8, 8), nn.BatchNorm2d(8, 0.5), conv(8, 6), norm(6)),
            *(nn.ConvTranspose2d(6, 8, 3, padding=1), norm(8), conv(), conv(), conv(8, 8, 1), conv(8, 8, groups=8)),
            *(nn.BatchNorm2d(8, affine=False), conv(bias=False), conv(bias=False)),
        )
        self.scaled = nn.ModuleList([conv(), conv(bias=False), conv()])
        self.gain = nn.Parameter(torch.rand(8, 1, 1))

    def forward(self, x):
        first, second, third = self.scaled
        return third(second(first(self.layers(x)) * 0.5) * self.gain + 1) * 0.5


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
@scenario
@torch.no_grad()
def test_layers_of_many_kinds_are_folded_together(dtype):
    model, x = Mixed().eval(), image()
    fast = on_gpu(model, autocast=dtype)
    with torch.autocast("cuda", dtype, dtype is not None):
        fast(OnGpu(x))
        with standin.capturing(), standin.kernels() as kernels:
            got = fast(OnGpu(x))
    assert_close(got.host.float(), model(x), 0.03 if dtype else 1e-4)
    assert not any("batch_norm" in kernel.name for kernel in kernels)
    assert_fast(fast)
