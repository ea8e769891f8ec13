"""The native training layers inside optimized models."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from tests.implementations.native.training.support import needs_library
from tests.support import assert_close, assert_fast, assert_same, conv, forced, layers_of, norm

pytestmark = needs_library


class Mixed(nn.Module):
    """One of each native layer."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(3, 18), norm(18), nn.SiLU(inplace=True), nn.MaxPool2d(3, 2, 1, ceil_mode=True))
        self.body = nn.Sequential(conv(18, 18, 5, groups=18), norm(18).eval(), nn.Tanh(), conv(18, 18, 1), norm(18))
        self.up = nn.Sequential(nn.ConvTranspose2d(18, 34, 2, 2), nn.InstanceNorm2d(34), nn.PReLU())
        self.skip, self.group, self.mix = conv(18, 18), nn.GroupNorm(3, 18), nn.Linear(34, 160)
        self.last = nn.LayerNorm(160)

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(self.body(x) + x)
        x = F.mish(self.group(F.relu(self.skip(x) + x)) + x)
        x = F.interpolate(self.up(x), size=(x.shape[2] * 2 + 1, x.shape[3] * 2), mode="bilinear")
        x = x * x.mean((2, 3), keepdim=True).sigmoid()
        x = F.pixel_shuffle(F.pixel_unshuffle(F.pad(x, (0, 0, 0, 1)), 2), 2)[:, :, 1:]
        return F.gelu(self.last(self.mix(x.permute(0, 2, 3, 1))))


NAMES = "conv depthwise batch_norm group_norm layer_norm max_pool resample linear activation scale pixel_shuffle"


@pytest.fixture(scope="module")
def optimized():
    torch.manual_seed(0)
    return forced(Mixed(), torch.randn(2, 3, 24, 24))


@pytest.fixture
def pair(optimized):
    twin = Mixed()
    twin.load_state_dict(optimized.state_dict())
    return copy.deepcopy(optimized), twin


def test_every_native_layer_is_a_default(optimized):
    used = {layer["implementation"] for layer in layers_of(optimized)}
    assert used >= {f"native_train_{name}" for name in NAMES.split()} | {"summed_mean"}


@pytest.mark.parametrize("shape", [(2, 3, 24, 24), (1, 3, 9, 31), (3, 3, 2, 2)])
def test_results_gradients_and_statistics_match_at_any_size(pair, shape):
    assert_same(*pair, torch.randn(shape), tolerance=3e-4)
    assert_fast(pair[0])


def test_double_backward(pair):
    x = torch.randn(2, 3, 24, 24, requires_grad=True)

    def penalty_gradients(model):
        (slope,) = torch.autograd.grad(model(x).square().mean(), x, create_graph=True)
        found = torch.autograd.grad(slope.square().sum(), list(model.parameters()))
        return torch.cat([grad.flatten() for grad in found]) * 1e4, list(model.buffers())

    assert_close(*map(penalty_gradients, pair), tolerance=1e-3)
    assert_fast(pair[0])


def test_a_batch_of_gradients(pair):
    x, vectors = torch.randn(2, 3, 24, 24), torch.randn(2, 2, 27, 26, 160)

    def gradients(model):
        found = torch.autograd.grad(model(x), list(model.parameters()), vectors, is_grads_batched=True)
        return torch.cat([grad.flatten(1) for grad in found], 1)

    assert_close(*map(gradients, pair), tolerance=3e-4)
    assert_fast(pair[0])


def test_a_gradient_of_zeros_that_has_no_memory(pair):
    pair[0](torch.randn(2, 3, 24, 24)).sgn().sum().backward()
    assert all(not parameter.grad.any() for parameter in pair[0].parameters())


def test_a_shared_weight_is_not_counted_twice_in_double_backward():
    shared = norm()
    model = nn.Sequential(conv(), shared, nn.Tanh(), conv(), shared, nn.Tanh())
    x, twin, fast = torch.randn(2, 8, 5, 5), copy.deepcopy(model), forced(model, torch.randn(2, 8, 5, 5))
    assert "native_train_batch_norm" in {layer["implementation"] for layer in layers_of(fast)}
    assert_close(*(torch.autograd.grad(m(x).square().sum(), m[1].weight, create_graph=True) for m in (fast, twin)))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: norm(8), (1, 8, 1, 1)),
        (lambda: nn.InstanceNorm2d(8), (2, 8, 1, 1)),
        (lambda: nn.Conv2d(8, 8, 3), (2, 8, 2, 9)),
        (lambda: nn.Conv2d(8, 8, 3, groups=8), (2, 8, 2, 9)),
        (lambda: nn.MaxPool2d(3), (2, 8, 2, 9)),
        (lambda: nn.ReflectionPad2d(3), (2, 8, 2, 9)),
    ],
)
def test_what_torch_refuses_is_refused_in_its_words(layer, shape):
    model = nn.Sequential(conv(), layer())
    fast = forced(model, torch.randn(2, 8, 48, 48))
    assert all(
        layer["implementation"].startswith("native_train") for layer in layers_of(fast) if layer["ops"] != ["add"]
    )
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        model(torch.randn(shape))
    with pytest.raises(theirs.type) as ours:
        fast(torch.randn(shape))
    assert str(ours.value) == str(theirs.value)


def test_running_statistics_reach_the_cached_inference_weights():
    model, x = nn.Sequential(conv(), norm(), nn.ReLU()), torch.randn(2, 8, 6, 6)
    fast = forced(model, x)
    with torch.no_grad():
        before = fast.eval()(x)
    fast.train()(x * 5)
    with torch.no_grad():
        after = fast.eval()(x)
        assert_close(after, model.eval()(x))
    assert not torch.allclose(before, after)
    assert autolayout.fallbacks(fast) == {}


def test_threads_do_not_share_scratch_memory(optimized):
    inputs, found = torch.randn(3, 2, 3, 24, 24), {}

    def step(index):
        found[index] = torch.autograd.grad(optimized(inputs[index % 3]).square().sum(), list(optimized.parameters()))

    threads = [threading.Thread(target=step, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for index, thread in enumerate(threads):
        thread.join()
        step(index + 3)
        assert_close(found[index], found[index + 3], tolerance=0)
