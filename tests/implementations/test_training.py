import itertools

import pytest
import torch
from torch import nn

import autolayout
from autolayout.core.layout import to_channels_last
from autolayout.implementations.onednn import passes
from autolayout.implementations.patterns.geometry import Geometry
from tests.implementations.test_inference import Shuffle
from tests.support import (
    Between,
    assert_close,
    assert_fast,
    assert_same,
    conv,
    forced,
    image,
    operators,
    optimized_pair,
    plan_of,
)

LAYERS = {
    "dense": (lambda: conv(24, 32), (2, 24, 9, 12)),
    "unpadded": (lambda: nn.Conv2d(32, 24, 3), (1, 32, 14, 13)),
    "pointwise": (lambda: conv(16, 8, 1), (1, 16, 5, 6)),
    "strided": (lambda: conv(16, 8, 3, stride=2), (2, 16, 8, 9)),
    "subsampling": (lambda: conv(16, 8, 1, stride=2), (2, 16, 7, 8)),
    "few_outputs": (lambda: nn.Conv2d(8, 3, (3, 5), padding=(0, 2)), (2, 8, 6, 8)),
    "grouped": (lambda: conv(8, 12, groups=2), (1, 8, 6, 6)),
    "depthwise": (lambda: conv(8, 8, 5, groups=8, stride=2), (3, 8, 10, 9)),
    "dilated": (lambda: conv(8, 8, groups=8, dilation=2), (2, 8, 9, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 6, 3, 2, 1, 1), (1, 8, 5, 5)),
    "3d": (lambda: nn.Conv3d(24, 24, 3, padding=1), (1, 24, 3, 8, 7)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_kernel_of_every_pass_equals_autograd(name):
    make, shape = LAYERS[name]
    m = make()
    geometry = Geometry(m.kernel_size, m.stride, m.padding, m.dilation, m.output_padding, m.groups, m.transposed)
    problem = passes.Problem(geometry, shape, m.out_channels, torch.float32)
    for batch, growth in itertools.product((1, 3), (0, 1)):
        x = torch.randn(batch, shape[1], *[size + growth for size in shape[2:]], requires_grad=True)
        y = m(x)
        grad = torch.randn_like(y)
        dx, dw = torch.autograd.grad(y, (x, m.weight), grad)
        with torch.no_grad():
            x, grad = to_channels_last(x.detach()), to_channels_last(grad)
            backward = (grad, x, m.weight)
            table = (
                (passes.FORWARD, (x, m.weight, m.bias), y),
                (passes.INPUT, backward, dx),
                (passes.WEIGHT, backward, dw),
            )
            for makers, operands, want in table:
                for kernel in filter(None, (maker(problem) for maker in makers.values())):
                    assert_close(kernel(*operands), want.detach())


@pytest.mark.parametrize("name", ["relaid_conv", "linear_conv", "split_conv"])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_gradients_their_strides_and_double_backward(name, kind):
    model = nn.Sequential(kind(8, 8, 1), nn.Tanh(), kind(8, 8, 3), nn.ReLU(inplace=True))
    extent = [5] * len(model[0].kernel_size)
    fast, twin = optimized_pair(model, torch.randn(2, 8, *extent), pin={"*": name})
    assert name in fast.code
    assert_same(fast, twin, torch.randn(1, 8, *extent))
    x = torch.randn(3, 8, *extent, requires_grad=True)

    def penalty_gradients(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    got, want = penalty_gradients(fast), penalty_gradients(twin)
    assert_close(got, want)
    first_order = torch.autograd.grad(fast(x).sum(), list(fast.parameters()))
    assert [grad.stride() for grad in first_order] == [weight.stride() for weight in fast.parameters()]
    assert_fast(fast)


def test_tuning_names_a_kernel_for_each_pass_and_replays():
    model, x = nn.Sequential(conv(24, 24), nn.ReLU(), conv(24, 24)), image(4, 24)
    fast = autolayout.optimize(model, x, budget=3, pin={nn.Conv2d: "split_conv"})
    data = autolayout.report_of(fast).data
    last = [layer for layer in data["plan"]["layers"] if layer["implementation"] == "split_conv"][-1]
    assert [part.partition("=")[0] for part in last["tuning"].split()] == ["forward", "input", "weight"]
    last["tuning"] = "forward=winograd input=winograd weight=matmul"
    replayed = autolayout.optimize(model, x, plan=data)
    assert last["tuning"] in [layer["tuning"] for layer in plan_of(replayed)["layers"]]
    assert_same(replayed, model, x)


def with_tuning(model, x, tuning):
    """Stands for a measured plan that chose these kernels."""
    data = autolayout.report_of(forced(model, x, pin={nn.Conv2d: "split_conv"})).data
    for layer in data["plan"]["layers"]:
        if layer["implementation"] == "split_conv":
            layer["tuning"] = tuning
    return autolayout.optimize(model, x, plan=data)


def test_tuned_kernels_take_a_batch_of_gradients_and_spread_no_nan():
    model, x = nn.Sequential(conv(24, 24), nn.Tanh(), conv(24, 24), nn.Tanh(), conv(24, 24)), image(2, 24)
    fast = with_tuning(model, x, "forward=winograd input=winograd weight=matmul")
    assert operators(fast, x)["aten::embedding_bag"]
    vectors, weights = torch.randn(3, *x.shape), list(model.parameters())
    assert_close(*(torch.autograd.grad(each(x), weights, vectors, is_grads_batched=True) for each in (fast, model)))
    x[0, 0, 0, 0] = torch.nan
    assert_close(fast(x), model(x))


def test_tuned_kernels_serve_only_sizes_near_the_sample_and_obey_the_onednn_switch():
    model, x = nn.Sequential(conv()), image(1)
    fast = with_tuning(model, x, "forward=onednn weight=blocked")
    assert operators(fast, x)["aten::mkldnn_convolution"]
    assert not operators(fast, image(1, size=40))["_Split"]
    with torch.backends.mkldnn.flags(enabled=False):
        assert not [name for name in operators(lambda: fast(x).sum().backward()) if "mkldnn" in name]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="centred_norm declines to train there")
@pytest.mark.parametrize("frozen", ["first", "middle"])
def test_group_norm_beside_frozen_weights(frozen):
    model, x = Between(nn.GroupNorm(2, 8)), image()
    getattr(model, frozen).requires_grad_(False)
    fast = autolayout.optimize(model, x, budget=0, pin={"middle": "centred_norm"})
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    assert "centred_norm" in fast.code
    assert_close(*(torch.autograd.grad(each(x).square().sum(), weights) for each in (fast, model)))


@pytest.mark.parametrize("groups", [2, 4])
def test_a_shuffle_trains_without_leaving_the_region(groups):
    fast, twin = optimized_pair(Between(Shuffle(groups)), image())
    assert len([region for region in plan_of(fast)["regions"] if region["mode"] == "training"]) == 1
    assert_same(fast, twin, image(1))
