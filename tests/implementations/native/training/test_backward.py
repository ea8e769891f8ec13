"""What the backward pass saves, computes and leaves undefined, and what an interrupted step leaves behind."""

import copy
import gc
import sys

import pytest
import torch
from torch import nn

from autolayout.core.layout import to_channels_last
from autolayout.implementations.aten import shuffle
from autolayout.implementations.native import library
from autolayout.implementations.native.training.launches import Launches
from autolayout.implementations.portable import stem
from tests.implementations.native.training.support import needs_library
from tests.implementations.native.training.test_layers import Mixed
from tests.support import assert_close, assert_fast, conv, forced, layers_of, norm, optimized_pair

pytestmark = needs_library


@pytest.fixture(scope="module")
def optimized():
    torch.manual_seed(0)
    return forced(Mixed(), torch.randn(2, 3, 24, 24))


@pytest.fixture
def pair(optimized):
    twin = Mixed()
    twin.load_state_dict(optimized.state_dict())
    return copy.deepcopy(optimized), twin


class Undefined(torch.autograd.Function):
    """Passes an undefined gradient on, as DistributedDataParallel does for an output that the loss leaves out."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def test_an_undefined_gradient_stays_undefined(pair):
    x = torch.randn(2, 3, 24, 24, requires_grad=True)
    Undefined.apply(pair[0](x)).sum().backward()
    assert x.grad is None and all(parameter.grad is None for parameter in pair[0].parameters())
    assert_fast(pair[0])


@pytest.mark.parametrize(
    "function",
    [
        to_channels_last,
        lambda x: shuffle._Shuffle.apply(x, 2),
        lambda x: stem._Widen.apply(x, 8, x.dtype, False),
        lambda x: stem._Narrow.apply(x, 2, False),
    ],
)
def test_an_undefined_gradient_stays_undefined_in_the_functions_that_move_data(function):
    x = torch.randn(2, 4, 3, 3, requires_grad=True)
    Undefined.apply(function(x)).sum().backward()
    assert x.grad is None


def test_an_input_gradient_computes_no_gradient_of_a_weight(pair, monkeypatch):
    x, computed, call = torch.randn(2, 3, 24, 24, requires_grad=True), set(), library.call

    def recording(name, arguments, *rest):
        computed.update((name, field) for field in ("dweight", "dbias", "sums") if getattr(arguments, field, None))
        call(name, arguments, *rest)

    torch.autograd.grad(pair[0](x).sum(), x)  # which shows that the tapes, with all their gradients, do not suit
    monkeypatch.setattr(library, "call", recording)
    assert_close(*(torch.autograd.grad(model(x).square().sum(), x) for model in pair), tolerance=3e-4)
    assert not computed
    pair[0](x).sum().backward()
    assert {name for name, _ in computed} >= {
        "al_train_weight_gradient",
        "al_train_depthwise",
        "al_train_norm_backward",
    }
    assert_fast(pair[0])


def test_each_gradient_is_right_when_it_is_asked_for_alone(pair):
    x = torch.randn(2, 3, 24, 24)
    got, want = (model(x).square().mean() for model in pair)
    alone = [torch.autograd.grad(got, parameter, retain_graph=True)[0] for parameter in pair[0].parameters()]
    together = torch.autograd.grad(want, list(pair[1].parameters()))
    assert_close(*(torch.cat([grad.flatten() for grad in found]) for found in (alone, together)), tolerance=3e-4)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("layers", "written"),
    [
        (lambda: [norm()], "bias"),
        (lambda: [norm(), nn.SiLU()], "bias"),
        (lambda: [nn.GroupNorm(2, 8), nn.ReLU()], "bias"),
        (lambda: [norm(kind=nn.InstanceNorm2d), nn.Tanh()], "weight"),
    ],
)
def test_what_torch_does_not_save_of_a_norm_may_change_before_backward(layers, written, create_graph):
    x = torch.randn(2, 8, 5, 5)
    fast, twin = optimized_pair(nn.Sequential(conv(bias=False), *layers()), x)
    assert {"native_train_batch_norm", "native_train_group_norm"} & {x["implementation"] for x in layers_of(fast)}

    def gradients(model):
        y = model(x)
        with torch.no_grad():
            getattr(model[1], written).add_(0.3)
        return torch.autograd.grad((y * x).sum(), list(model.parameters()), create_graph=create_graph)

    assert_close(gradients(fast), gradients(twin))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_linear_layer_saves_only_what_its_gradients_need(frozen, create_graph):
    x = torch.randn(2, 4, 64, 128, requires_grad=frozen)
    fast, twin = optimized_pair(nn.Sequential(nn.Linear(128, 128).requires_grad_(not frozen), conv(4, 8)), x)
    assert "native_train_linear" in fast.code

    def gradient(model):
        hidden = x * 1
        y = model(hidden)
        with torch.no_grad():
            (hidden if frozen else model[0].weight).add_(1)
        return torch.autograd.grad(y.square().sum(), x if frozen else model[0].weight, create_graph=create_graph)

    assert_close(gradient(fast), gradient(twin))


def test_a_call_in_inference_mode_leaves_nothing_that_breaks_a_gradient_penalty(pair):
    x = torch.randn(2, 3, 28, 20, requires_grad=True)
    library.release_scratch()

    def penalty_gradient(model):
        with torch.inference_mode():
            model(x)
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.mix.weight)

    assert_close(*map(penalty_gradient, pair), tolerance=1e-3)


def test_the_plans_of_old_sizes_are_freed_without_the_garbage_collector():
    fast = forced(nn.Sequential(nn.Conv1d(2, 4, 3, padding=1)), torch.randn(2, 2, 30))

    def alive_after(lengths):
        for length in lengths:
            fast(torch.randn(2, 2, length)).sum().backward()
        return sum(type(value) is Launches for value in gc.get_objects())

    gc.disable()
    try:
        assert 0 < alive_after(range(30, 45)) == alive_after(range(45, 60))
    finally:
        gc.enable()


def interrupted(function, nth):
    """Raise KeyboardInterrupt at the nth line that runs in the native package. Return whether there were as many."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        if "implementations.native" not in frame.f_globals.get("__name__", ""):
            return None
        count += 1
        if count == nth:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("training", [False, True])
def test_a_call_is_right_after_an_interrupt_at_any_point(training):
    x = torch.randn(2, 16, 6, 6)
    fast, twin = optimized_pair(nn.Sequential(conv(16, 16, bias=False), nn.GroupNorm(2, 16)).train(training), x)

    def run(model, x):
        with torch.set_grad_enabled(training):
            y = model(x)
            return y, training and torch.autograd.grad((y * x).sum(), model[0].weight)

    for index, nth in enumerate(range(1, 100_000, 23 if training else 11)):
        x = torch.randn(2, 16, 3 + index % 9, 3 + index // 9)  # a new size, so that planning is interrupted too
        library.release_scratch()
        was_interrupted = interrupted(lambda x=x: run(fast, x), nth)
        assert_close(run(fast, x), run(twin, x))
        if not was_interrupted:
            break
    assert index > 10
