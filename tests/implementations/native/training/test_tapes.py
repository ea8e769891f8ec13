"""Layers that run from tapes give what they give one by one, and behave under autograd as torch's own do."""

import copy
import itertools
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import convnext, densenet, efficientnet, resnet, shufflenetv2

from autolayout.implementations.native import recorder
from autolayout.implementations.native.training import tape, taped
from tests.implementations.native.training.support import needs_library
from tests.implementations.native.training.test_layers import Mixed
from tests.support import assert_close, assert_fast, assert_same, conv, image, norm, optimized_pair

pytestmark = needs_library


@pytest.fixture
def runs(monkeypatch):
    """Counts the passes that ran from a tape, and the recordings that were given up."""
    counts, run = Counter(), tape.Tape.__call__
    monkeypatch.setattr(tape.Tape, "__call__", lambda *args: counts.update(["taped"]) or run(*args))
    monkeypatch.setattr(taped, "swallowed", lambda logger, error, doing: counts.update([str(error)]))
    return counts


class Block(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.first, self.norm, self.second, self.between = conv(bias=False), norm(), conv(kernel=1), between

    def forward(self, x):
        return self.second(self.between(F.relu(self.norm(self.first(x))))) + x


def step(model, x):
    model.zero_grad()
    torch.manual_seed(0)
    x = x.detach().requires_grad_()
    y = model(x)
    y.square().mean().backward()
    return y, x.grad, [parameter.grad for parameter in model.parameters()], list(model.buffers())


MODELS = {
    "one of each": (Mixed, (2, 3, 24, 24)),
    "bottlenecks": (lambda: nn.Sequential(*[resnet.Bottleneck(64, 16) for _ in range(3)]), (2, 64, 9, 9)),
    "shuffles": (lambda: nn.Sequential(*[shufflenetv2.InvertedResidual(36, 36, s) for s in (2, 1, 1)]), (2, 36, 9, 9)),
    "dense block": (lambda: densenet._DenseBlock(5, 16, 2, 16, 0), (2, 16, 8, 8)),
    "convnext": (lambda: nn.Sequential(*[convnext.CNBlock(64, 0.5, 0.3) for _ in range(2)]), (4, 64, 12, 12)),
    "excitation": (
        lambda: efficientnet.MBConv(efficientnet.MBConvConfig(4, 5, 1, 16, 16, 1), 0.2, nn.BatchNorm2d),
        (3, 16, 14, 14),
    ),
    "few outputs": (lambda: nn.Sequential(conv(3, 32), nn.ReLU(), conv(32, 2), norm(2), conv(2, 5)), (1, 3, 9, 9)),
}


@pytest.mark.parametrize("name", MODELS)
def test_tapes_give_what_the_layers_give(name, runs, monkeypatch):
    build, shape = MODELS[name]
    fast, twin = optimized_pair(build(), torch.randn(shape, requires_grad=True))
    layered = copy.deepcopy(fast)
    for _ in range(3):
        x = torch.randn(shape)
        runs.clear()
        got = step(fast, x)
        assert set(runs) == {"taped"}
        with monkeypatch.context() as patch:
            patch.setattr(taped, "_may_replay", lambda: False)
            assert_close(got, step(layered, x), tolerance=1e-6)
        assert_close(got, step(twin, x), tolerance=2e-3)
        for model in (fast, layered, twin):
            torch.optim.SGD(model.parameters(), 0.01).step()
    assert_fast(fast)


def test_another_size_is_recorded_once_it_repeats(runs):
    fast, twin = optimized_pair(Block(), image())
    assert_same(fast, twin, image())
    runs.clear()
    for taped_passes in (0, 0, 2, 4):
        assert_same(fast, twin, image(3, 8, 7))
        assert runs["taped"] == taped_passes


def test_frozen_replaced_and_converted_weights_are_followed():
    pair = optimized_pair(Block(), image())
    changes = [
        lambda model: model.first.requires_grad_(False),
        lambda model: setattr(model.second, "weight", nn.Parameter(model.second.weight.detach() * 2)),
        lambda model: setattr(model.norm.bias, "data", model.norm.bias.data + 1),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.first.requires_grad_(True),
    ]
    for change in changes:
        for model in pair:
            change(model)
        for _ in range(4):
            assert_same(*pair, image())


@pytest.mark.parametrize("learns", [False, True])
def test_requires_grad_may_change_between_forward_and_backward(learns):
    x = image().requires_grad_()
    pair, found = optimized_pair(Block().requires_grad_(learns), x), []
    for model in pair:
        y = model(x)
        model.requires_grad_(not learns)
        y.square().sum().backward()
        found.append((x.grad, [parameter.grad for parameter in model.parameters()]))
        x.grad = None
    assert_close(*found)


def test_layers_that_learn_nothing_save_nothing(runs):
    model = nn.Sequential(Block().requires_grad_(False), nn.Dropout(), conv())
    fast, twin = optimized_pair(model, x := image())
    runs.clear()
    torch.manual_seed(0)
    got = fast(x)
    torch.manual_seed(0)
    assert_close((got, list(fast.buffers())), (twin(x), list(twin.buffers())))
    assert runs == {"taped": 1}


def test_calls_that_overlap_keep_their_own_saved_tensors():
    pair = optimized_pair(Block(), image())
    batches = [image() for _ in range(3)]

    def gradients(model):
        losses = [model(x).square().mean() for x in batches]
        found = [torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for loss in losses * 2]
        return found, list(model.buffers())

    assert_close(*map(gradients, pair))


def test_threads_share_a_tape():
    fast, twin = optimized_pair(Block(), image())
    batches, barrier = [image() for _ in range(4)], threading.Barrier(4)

    def gradients(model, x):
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    def repeated(x):
        barrier.wait()
        return [gradients(fast, x) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(repeated, batches)), [[gradients(twin, x)] * 10 for x in batches], tolerance=5e-4)


def test_independent_results_have_independent_backward_passes():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = Block(), Block()

        def forward(self, x):
            return self.left(x), self.right(x)

    x, pair = image(), optimized_pair(Two(), image())
    for model in pair:
        first, second = model(x)
        first.sum().backward()
        assert model.right.first.weight.grad is None
        second.sum().backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in pair), tolerance=1e-3)


@pytest.mark.parametrize("target", ["weight", "input", "result"])
def test_overwriting_what_backward_needs_raises_as_in_torch(target):
    x = image().contiguous(memory_format=torch.channels_last).requires_grad_()
    layers = nn.Sequential(conv(), norm(), conv(), nn.ReLU()).to(memory_format=torch.channels_last)
    for model in optimized_pair(layers, x):
        y = model(hidden := x * 1)
        with torch.no_grad():
            {"weight": model[2].weight, "input": hidden, "result": y}[target].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("create_graph", [False, True])
def test_what_backward_does_not_need_may_be_overwritten(create_graph, runs):
    class Added(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(conv(), norm(), nn.SiLU(), conv())

        def forward(self, x, other):
            return (self.body(x) + other).tanh() * 2

    x, other = (image().contiguous(memory_format=torch.channels_last).requires_grad_() for _ in range(2))

    def gradients(model):
        y = model(x, hidden := other * 1)
        hidden.mul_(3), y.add_(1)
        with torch.no_grad():
            model.body[0].bias.add_(1), model.body[1].bias.add_(1)
        found = torch.autograd.grad(y.square().sum(), (x, other), create_graph=create_graph)
        again = torch.autograd.grad(found[0].square().sum(), other) if create_graph else ()
        return found, again, list(model.buffers())

    fast, twin = optimized_pair(Added(), (x, other))
    runs.clear()
    assert_close(gradients(fast), gradients(twin), tolerance=1e-3)
    assert runs["taped"]


def test_two_weights_with_one_gradient_get_memory_of_their_own(runs):
    class Shifted(Block):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.Parameter(image().contiguous(memory_format=torch.channels_last)) for _ in range(2))

        def forward(self, x):
            return self.second(self.first(x) + self.a + self.b)

    fast, twin = optimized_pair(Shifted(), x := image())
    for model in (fast, twin, fast, twin):
        model(x).square().mean().backward()
    assert runs["taped"]
    assert_close((fast.a.grad, fast.b.grad), (twin.a.grad, twin.b.grad))


def test_recording_calls_no_hook_and_backward_frees_what_was_saved():
    fast, _ = optimized_pair(Block(), image())
    calls = []
    fast.first.weight.register_hook(calls.append)
    hidden = image().contiguous(memory_format=torch.channels_last).requires_grad_() * 1
    for _ in range(3):
        loss = fast(hidden.detach()).sum()
        loss.backward()
    loss, storage = fast(hidden).sum(), weakref.ref(hidden.untyped_storage())
    del hidden
    loss.backward()
    assert len(calls) == 4 and storage() is None


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints(use_reentrant):
    x = image().requires_grad_()
    pair = optimized_pair(Block(), x)
    for model in pair:
        checkpoint(model, x, use_reentrant=use_reentrant).square().sum().backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in pair), tolerance=1e-3)


def test_a_backward_pass_under_autocast_stays_in_float32(runs):
    model = nn.Sequential(conv(), norm(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    fast, twin = optimized_pair(model, x := image())
    loss = fast(x).square().sum()
    with torch.autocast("cpu", torch.bfloat16):
        loss.backward()
    twin(x).square().sum().backward()
    assert runs["taped"]
    assert_close(fast[1].bias.grad, twin[1].bias.grad)


def test_code_that_depends_on_values_is_not_taped(runs):
    fast, twin = optimized_pair(Block(lambda x: x * x[x > 1].mean()), image())
    for scale in (1, 3):
        assert_same(fast, twin, image() * scale, tolerance=1e-3)
    assert any("depends on more than shapes" in reason for reason in runs)


def test_an_operator_may_change_its_strides_after_it_was_recorded():
    notes, x, layouts = recorder.Recorder(), image(), [torch.channels_last, torch.contiguous_format]
    notes.add(x)
    row = notes.record(recorder.as_one_step(lambda x: x.clone(memory_format=layouts.pop(0))), x)[1, 2, 3]
    x = image()
    (got,) = tape.Tape(notes.take_steps(), [notes.view_of(row)], {})([x, None])
    assert torch.equal(got, x[1, 2, 3])


def test_large_tensors_are_not_taped(runs, monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_BYTES", 20_000)
    assert_same(*optimized_pair(Block(), image()), image())
    assert set(runs) == {"its tensors are too large to gain"}


def test_a_recorder_refuses_tensors_and_memory_that_it_was_not_given():
    given, other, notes = torch.ones(4), torch.ones(4), recorder.Recorder()
    notes.add(given)
    with pytest.raises(recorder.Unrecordable, match="tensor that it was not given"):
        notes.record(other.add_, given)
    with pytest.raises(recorder.Unrecordable, match="memory that it was not given"):
        notes.note_launches([], [other.data_ptr()])
    assert other.tolist() == [1] * 4 and recorder.active() is None


def test_an_interrupt_at_any_line_of_a_recording_leaves_no_recorder_behind():
    def is_interrupted(nth):
        notes, x, lines = recorder.Recorder(), torch.ones(4), itertools.count()
        notes.add(x)

        def trace(frame, event, arg):
            if event in ("call", "line") and next(lines) == nth:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        try:
            sys.settrace(trace)
            notes.record(lambda: recorder.as_one_step(torch.neg)(x + 1))
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        assert recorder.active() is None and torch._C._len_torch_dispatch_stack() == 0
        return next(lines) > nth

    assert sum(itertools.takewhile(bool, map(is_interrupted, itertools.count()))) > 50
