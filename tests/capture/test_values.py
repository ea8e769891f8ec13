"""Shapes, rates and memory that follow from a tensor's values or strides, which no guard on Python state can see."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from tests.support import Between, assert_close, assert_fast, assert_same, conv, image, layers_of, norm, optimized_pair


class Set(nn.Module):
    """Applies a function to its input and to a buffer, after a norm whose update must happen exactly once."""

    def __init__(self, function, setting):
        super().__init__()
        self.function, self.norm = function, norm()
        self.register_buffer("setting", torch.tensor(setting))

    def forward(self, h):
        return self.function(self.norm(h), self.setting)


def blur(h, line):
    return F.conv2d(h, (line[:, None] * line).softmax(1).expand(8, 1, -1, -1), padding="same", groups=8)


def written_after_dropout(h, rate):
    F.dropout(h, rate).add_(1)  # which is h itself at a rate of zero
    return h


# A function, and the values that its buffer takes in turn.
SETTINGS = {
    "radius": (lambda h, radius: blur(h, torch.arange(-radius, radius + 1)), [1.0, 3.0, 0.0]),
    "slice": (lambda h, size: blur(h, torch.ones(7)[:size]), [3, 5, 1]),
    "mask": (lambda h, taps: blur(h, taps[taps > 0]), [[1.0, 2, 3, 0, 0], [1.0, 2, 3, 4, 5], [1.0, 0, 0, 0, 0]]),
    "unique": (lambda h, taps: blur(h, taps.unique()), [[1.0, 2, 3, 3, 3], [1.0, 2, 3, 4, 5]]),
    "rate from zero": (lambda h, rate: F.dropout(h, rate), [0.0, 0.5, 0.0]),
    "rate to zero": (written_after_dropout, [0.5, 0.0]),
    "rate in place": (lambda h, rate: h + F.dropout(h, rate, inplace=True), [0.0, 0.5]),
    "rate of channels": (lambda h, rate: F.dropout2d(h, rate), [0.0, 0.5]),
    "slope": (lambda h, slope: F.leaky_relu(h, slope), [0.1, 0.5]),
    "window": (lambda h, size: F.avg_pool2d(h, (size, size)), [2, 3]),
}


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_in_a_buffer_takes_effect(name, training):
    function, values = SETTINGS[name]
    fast, twin = optimized_pair(Between(Set(function, values[0])).train(training), image())
    for value in values:
        for each in (fast, twin):
            each.middle.setting.copy_(torch.tensor(value))
        assert_same(fast, twin, image(), tolerance=3e-4)
    assert_fast(fast)


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_an_instance_attribute_that_hides_a_weight_or_a_module_is_used(training):
    fast, twin = optimized_pair(Between(nn.ReLU()).train(training), image())
    assert_same(fast, twin, image())
    weight, layer = torch.randn(8, 8, 3, 3), conv().train(training).requires_grad_(False)
    for each in (fast, twin):
        object.__setattr__(each.last, "weight", weight)
        object.__setattr__(each, "first", layer)
    assert_same(fast, twin, image())


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
@pytest.mark.parametrize("name", ["weight", "bias"])
@torch.no_grad()
def test_a_write_to_an_argument_that_is_a_parameter_is_seen(name):
    class Model(Between):
        def forward(self, x, own):
            own[:4] = 0
            return super().forward(x)

    model, x = Model(nn.ReLU()).eval(), image()
    other = torch.ones_like(getattr(model.last, name))
    fast, twin = optimized_pair(model, (x, other))
    assert_same(fast, twin, x, other)
    assert_fast(fast)
    assert_close(fast(x, getattr(fast.last, name).data), twin(x, getattr(twin.last, name).data))


@pytest.mark.parametrize("transposed", [False, True])
def test_torch_convolution_is_a_convolution(transposed):
    def middle(h):
        settings = {"dilation": [1, 1], "transposed": transposed, "output_padding": [0, 0], "groups": 1}
        return torch.convolution(h, torch.arange(576.0).view(8, 8, 3, 3).sin(), None, [2, 1], [1, 1], **settings)

    fast, twin = optimized_pair(Between(middle).eval(), image())
    assert_same(fast, twin, image(3, size=9))
    assert_fast(fast)
    assert sum(op.startswith("conv") for layer in layers_of(fast) for op in layer["ops"]) == 3


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("select", "inputs"),
    [
        (lambda x: x[:, ::2], lambda: [channels_last(2, 4, 6, 6)[:, :3], channels_last(2, 3, 6, 6)]),
        (lambda x: x[:, :2, :, ::2], lambda: [channels_last(2, 3, 6, 6), channels_last(2, 3, 6, 7)]),
        (lambda x: x[:, :2], lambda: [channels_last(2, 3, 6, 6), channels_last(2, 3, 6, 11)[..., ::2]]),
    ],
    ids=["channels", "odd width", "input with a step"],
)
@torch.no_grad()
def test_output_strides_follow_the_gaps_in_a_slice(select, inputs):
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(select(x))

    fast, twin = optimized_pair(Model(conv(2, 8)).eval(), image(channels=3, size=6))
    for x in inputs() * 2:
        assert fast(x).stride() == twin(x).stride()
    assert autolayout.fallbacks(fast) == {}


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
@torch.no_grad()
def test_a_tensor_that_was_kept_from_inside_torch_func():
    kept = []
    fast, twin = optimized_pair(Between(nn.ReLU()).eval(), image())
    torch.func.grad(lambda x: kept.append(x * 2) or x.sum())(image())
    assert_close(fast(kept[0]), twin(kept[0]))
