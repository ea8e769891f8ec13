"""What merely happened to be true of the sample is guarded, and numbers that change keep the fast path."""

import math
from math import sqrt

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from tests.capture.support import Middle, assert_one_graph, captured, sample
from tests.support import Net, assert_fast, assert_same, convolutions_of, forced, image


def assert_equal_calls(fast, model, *args, **kwargs):
    results = []
    for each in (fast, model):
        torch.manual_seed(1)
        with torch.set_grad_enabled(model.training):
            results.append((each(*args, **kwargs), torch.rand(1)))
    torch.testing.assert_close(*results)


@torch.library.custom_op("autolayout_tests::squeezed", mutates_args=())
def squeezed(x: torch.Tensor) -> torch.Tensor:
    return x.squeeze(0).clone()


@squeezed.register_fake
def _(x):
    return x.squeeze(0).clone()


class Squeezed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h[0] * 1 if len(h) == 1 else h * 1


class Untraced(nn.Module):
    """Stays in Python, as a call of its caller's graph."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h):
        return self.function(h) if h.is_contiguous() else None


def hooked(function):
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, output: function(output))
    return layer


class Reacts(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, h):
        y = self.child(h)
        if not isinstance(y, torch.Tensor):
            return h + len(y or ())
        return h * y.dim() * y.element_size()


def caught(h):
    try:
        return h.view(2, 2, 4, 4) * 2
    except RuntimeError:
        return h


RESULTS = {
    "rank": lambda h: h.squeeze(0),
    "dtype": lambda h: h.double() if len(h) == 1 else h * 1,
    "type": lambda h: (h,) if len(h) == 1 else h * 1,
    "none": lambda h: None if len(h) == 1 else h * 1,
    "length": lambda h: h.split(1),
}
FACTS = {
    **{f"{name} of an untraced call": lambda f=f: Reacts(Untraced(f)) for name, f in RESULTS.items()},
    **{f"{name} from a hook": lambda f=f: Reacts(hooked(f)) for name, f in RESULTS.items()},
    "rank from a custom function": lambda: Reacts(Squeezed.apply),
    "rank from a custom operator": lambda: Reacts(squeezed),
    "split_with_sizes": lambda: lambda h: h * len(h.split_with_sizes([1] * h.shape[0])),
    "vsplit": lambda: lambda h: h * len(torch.vsplit(h, h.shape[0])),
    "aten split": lambda: lambda h: h * len(torch.ops.aten.split.Tensor(h, 1)),
    "aten squeeze": lambda: lambda h: h * torch.ops.aten.squeeze.dim(h, 0).dim(),
    "type": lambda: lambda h: h * (h.shape[0] if type(h.shape[0]) is int else 2),
    "type in": lambda: lambda h: h * (h.shape[0] if type(h.numel() / 2) in (float, bool) else 2),
    "type as a value": lambda: lambda h: h * (h.shape[0] if set(map(type, h.shape)) == {int} else 2),
    "SymInt": lambda: lambda h: h * (2 if isinstance(h.shape[0], torch.SymInt) else h.shape[0]),
    "type of a maximum": lambda: lambda h: h * (2 if isinstance(max(h.shape[0], 1.5), int) else 1),
    "try": lambda: caught,
}


@pytest.mark.parametrize("name", FACTS)
def test_other_sizes_give_the_originals_results(name):
    model = Middle(FACTS[name]()).eval()
    fast, capture = captured(model, sample())
    assert capture.convolutions_in_graph == 2
    for batch in (2, 1, 3):
        assert_equal_calls(fast, model, sample(batch))


def test_an_untraced_call_without_effects_stays_inside_its_callers_graph():
    fast, capture = captured(Middle(Untraced(torch.tanh)).eval(), sample())
    with torch.no_grad():
        fast(sample(3))
    assert [entry.module for entry in capture.untraced] == ["middle"]
    assert [unit.program.module for unit in capture.units] == [""] and autolayout.fallbacks(fast) == {}


RATES = {
    "dropout": lambda h, rate: F.dropout(h, rate),
    "in place": lambda h, rate: F.dropout2d(h, rate, inplace=True),
    "builtin": lambda h, rate: torch.dropout(h, rate, True),
    "written after": lambda h, rate: F.dropout(h, rate).add_(1) + h,
    "attention": lambda h, rate: F.scaled_dot_product_attention(h, h, h, dropout_p=rate),
    "branch": lambda h, rate: h * rate if rate else h,
}


@pytest.mark.parametrize("first", [0.0, 0.3])
@pytest.mark.parametrize("name", RATES)
def test_a_number_that_is_zero_in_only_some_calls(name, first):
    model = Middle(RATES[name]).eval()
    fast, _ = captured(model, sample(), first)
    for rate in (0.0, 0.5):
        assert_equal_calls(fast, model, sample(), rate)
    assert sum(autolayout.fallbacks(fast).values()) == 1


NUMBERS = {
    "tensor": lambda h, t: h * torch.tensor([t], dtype=torch.float32) + torch.as_tensor(t) + torch.full((1,), t),
    "float": lambda h, t: h * float(t) + int(t / 2),
    "math": lambda h, t: h * math.exp(-t) / sqrt(t + 1) + math.floor(t / 2),
    "bounds": lambda h, t: h * min(max(t, 0), 100),
    "checks": lambda h, t: h * t if isinstance(t, (int, float)) and not torch.is_tensor(t) and t >= 0 else h,
}


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_changes_on_each_call_keeps_the_fast_path(name, kind):
    model = Middle(lambda h, step, options: NUMBERS[name](NUMBERS[name](h, step), options["scales"][0])).eval()
    fast, capture = captured(model, sample(), kind(3), options={"scales": [kind(2)]})
    for step in map(kind, (1, 7, 20)):
        assert_equal_calls(fast, model, sample(), step, options={"scales": [step + 1]})
    assert_one_graph(fast, capture)


def test_a_change_of_the_default_dtype_is_seen():
    model = Middle(lambda h: h * torch.ones(1).element_size()).eval()
    fast, _ = captured(model, x := sample())
    torch.set_default_dtype(torch.float64)
    try:
        assert_equal_calls(fast, model, x)
    finally:
        torch.set_default_dtype(torch.float32)


class Starts(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.a, self.b, self.start = nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3), start
        self.register_buffer("shift", torch.zeros(1))

    def forward(self, x):
        h = self.start(self.a(x)) + self.shift
        return self.b(h), h


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
@pytest.mark.parametrize("name", ["requires_grad_", "factory", "buffer"])
def test_a_gradient_that_starts_inside_a_frozen_model(name):
    starts = {"requires_grad_": torch.Tensor.requires_grad_, "factory": lambda h: h + torch.ones(1, requires_grad=True)}
    model, x = Starts(starts.get(name, torch.tanh)).eval().requires_grad_(False), image()
    fast = forced(model, x)
    fast(x)
    model.shift.requires_grad_(name == "buffer")
    got, want = (torch.autograd.grad(y.sum(), h) for y, h in (fast(x), model(x)))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("decomposed", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_aten_convolutions_of_an_exported_model_get_kernels(decomposed):
    model, x = Net().eval(), image()
    program = torch.export.export(model, (x,))
    fast = forced((program.run_decompositions() if decomposed else program).module(), x)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert_fast(fast)
    assert len(convolutions_of(fast)) == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_child_stays_in_python_and_its_neighbours_get_graphs():
    model = Middle(torch.jit.script(nn.Sequential(nn.BatchNorm2d(2), nn.Tanh())))
    fast, capture = captured(model, sample())
    assert capture.convolutions_in_graph == 2
    assert "TorchScript" in capture.untraced[-1].reason
    assert_equal_calls(fast, model, sample(3))


def test_a_frozen_part_of_a_training_model_stays_inside_its_graph():
    class Teacher(nn.Conv2d):
        @torch.no_grad()
        def forward(self, h):
            return super().forward(h)

    model = Middle(nn.Sequential(nn.BatchNorm2d(2), Teacher(2, 2, 1)))
    fast, capture = captured(model, sample())
    assert [entry.module for entry in capture.untraced] == ["middle.1"]
    assert_same(fast, model, sample(3))
    assert autolayout.fallbacks(fast) == {}


class Tokens(nn.Module):
    def __init__(self, layer, inputs=1):
        super().__init__()
        self.layer, self.inputs = layer, inputs

    def forward(self, h):
        y = self.layer(*[h.flatten(2).transpose(1, 2)] * self.inputs)
        return (y[0] if isinstance(y, tuple) else y).transpose(1, 2).reshape(h.shape)


WHOLE = {
    "attention": lambda: Tokens(nn.MultiheadAttention(2, 2, batch_first=True), 3),
    "encoder": lambda: Tokens(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True)),
    "recurrent": lambda: Tokens(nn.GRU(2, 2, batch_first=True)),
}


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", WHOLE)
def test_torchs_fused_modules_are_called_from_their_callers_graph(name, training):
    model = Middle(WHOLE[name]()).train(training)
    fast, capture = captured(model, sample())
    assert capture.units[0].program.module == "", capture.untraced
    for size in (4, 3):
        assert_equal_calls(fast, model, sample(2, size))
    assert autolayout.fallbacks(fast) == {}
