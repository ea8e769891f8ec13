"""``compile=True``. Inductor is slow, so most tests put a backend in its place that only makes graphs functional."""

import copy
import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

import autolayout
from autolayout.pipeline import compiling
from autolayout.rewrite.compiled import executor
from autolayout.verify.race import Ranking
from tests.support import assert_close, assert_same, conv, forced, image, norm, optimized_pair, plan_of


class Backend:
    """Counts what it compiles and runs, and passes each result through ``spoil``."""

    def __init__(self):
        self.compiled = self.calls = 0
        self.spoil = lambda result: result

    def __call__(self, module, examples, options=None):
        self.compiled += 1
        function = aot_eager(module, examples)

        def run(*inputs):
            self.calls += 1
            return [self.spoil(result) for result in function(*inputs)]

        return run


@pytest.fixture
def backend(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(executor, "BACKEND", found := Backend())
    return found


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.gain = nn.Sequential(conv(groups=8), norm(), nn.SiLU()), conv(), 1.0

    def forward(self, x):
        return self.last(F.dropout(self.first(x).sin() * self.gain, 0.2, self.training))


def form_of(fast):
    return plan_of(fast)["calls"][0]["compiled"]


@pytest.mark.parametrize("training", [False, True])
def test_the_sample_size_runs_compiled_code_that_follows_every_change(backend, training):
    fast, twin = optimized_pair(Net().train(training), image().requires_grad_(training), compile=True)
    assert form_of(fast) == "kernels" and backend.compiled == 1 + training
    for model in (fast, copy.deepcopy(fast)):
        calls = backend.calls
        assert_same(model, copy.deepcopy(twin), image())
        assert backend.calls == calls + 1
    twin.load_state_dict(fast.state_dict())
    for parameter in (*fast.parameters(), *twin.parameters()):
        parameter.data.mul_(0.9)
    fast.last.bias, twin.last.bias = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))
    for x in (image(), image(3, size=9)):
        assert_same(fast, twin, x)
    assert backend.calls == calls + 2 and backend.compiled == 1 + training and autolayout.fallbacks(fast) == {}
    fast.gain = twin.gain = 0.5
    with pytest.warns(autolayout.FallbackWarning):
        assert_same(fast, twin, image())


def test_random_draws_are_checked_while_another_thread_lives(backend):
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        assert form_of(forced(Net(), image(), compile=True)) == "kernels"
    finally:
        done.set()


def test_a_saved_plan_and_a_pickle_compile_again(backend):
    fast, twin = optimized_pair(Net().eval(), image(), compile=True)
    torch.save(fast, stream := io.BytesIO())
    stream.seek(0)
    replayed = autolayout.optimize(copy.deepcopy(twin), image(), plan=autolayout.report_of(fast))
    for model in (replayed, torch.load(stream, weights_only=False)):
        assert_same(model, twin, image())
        calls = backend.calls
        assert_same(model, twin, image())
        assert backend.calls == calls + 1


def test_a_wrong_result_is_ruled_out(backend):
    backend.spoil = lambda result: result * 1.1
    fast, twin = optimized_pair(Net().eval(), image(), compile=True)
    assert form_of(fast) is None and "outputs differ" in plan_of(fast)["reason"] and plan_of(fast)["applied"]
    assert_same(fast, twin, image())


def test_a_compiler_that_fails_is_named(monkeypatch):
    def broken(module, examples, options):
        raise OSError("no C++ compiler")

    monkeypatch.setattr(executor, "BACKEND", broken)
    fast, twin = optimized_pair(Net().eval(), image(), compile=True)
    assert form_of(fast) is None and "no C++ compiler" in plan_of(fast)["reason"]
    assert_same(fast, twin, image())


def test_a_compiler_that_is_switched_off_is_named(backend):
    with torch.compiler.set_stance("force_eager"):
        assert "switched off" in plan_of(forced(Net().eval(), image(), compile=True))["reason"]


class TwoHeads(Net):
    def forward(self, x):
        return self.first(x), self.last(x)


def test_an_output_that_the_loss_leaves_out_gives_no_gradient(backend):
    fast = forced(TwoHeads(), image(), compile=True)
    fast(image())[0].sum().backward()
    assert fast.last.weight.grad is None and "zero gradients" in plan_of(fast)["reason"]


@pytest.mark.parametrize(
    ("speeds", "form"),
    [
        ({"kernels": 1.01, "layouts": 0.5, "torch_compile": 0.4}, None),
        ({"kernels": 1.2, "layouts": 1.5, "torch_compile": 0.4}, "layouts"),
        ({"kernels": 1.2, "layouts": 1.5, "torch_compile": 2.0, "as_written": 1.9}, "as_written"),
    ],
)
def test_the_fastest_form_wins_and_the_report_shows_torch_compile(backend, monkeypatch, tmp_path, speeds, form):
    def rank(workload, makers, seconds, at_once):
        return Ranking({name: speeds.get(name, 1.0) for name in makers}, {})

    monkeypatch.setattr(compiling, "rank", rank)
    twin = copy.deepcopy(model := Net().eval())
    options = {"pin": {"last": "packed_conv"}, "budget": 0.1, "report": tmp_path / "report.html"}
    fast = autolayout.optimize(model, image(), compile=True, **options)
    assert form_of(fast) == form and "torch.compile(model) ran at" in plan_of(fast)["reason"]
    assert autolayout.report_of(fast).data["speedup"]["times_us"]["torch_compile"] > 0
    assert ">torch.compile<" in (tmp_path / "report.html").read_text()
    calls = backend.calls
    assert_same(fast, twin, image())
    assert backend.calls == calls + (form is not None)


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="compile must be True or False"):
        autolayout.optimize(Net(), image(), compile="max-autotune")


@pytest.mark.slow
def test_inductor_draws_as_the_original_does_and_keeps_its_graph():
    fast, twin = optimized_pair(Net(), image(), compile=True)
    assert form_of(fast) == "kernels"
    assert_same(fast, twin, x := image())
    for model in (fast, twin):
        torch.manual_seed(0)
        loss = model(x).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_close(fast.last.weight.grad, twin.last.weight.grad)
