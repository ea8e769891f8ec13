"""Putting a plan into the user's own object, and getting a plain model back out."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import autolayout
from autolayout.copies.fingerprint import fingerprint
from tests.support import Net, assert_close, assert_fast, assert_same, conv, forced, image, runners


def assert_ran_a_graph(model, method, twin):
    x = image()
    with torch.no_grad(), autolayout.coverage() as seen:
        got = getattr(model, method)(x)
    assert_close(got, getattr(twin, method)(x).detach())
    assert seen.optimized == seen.total > 0


def test_references_and_handles_stay_good():
    model, calls = Net().eval(), []
    twin, stem = copy.deepcopy(model), model.stem
    handle = model.register_forward_hook(lambda *_: calls.append(1))
    assert forced(model, image(), inplace=True) is model and model.stem is stem
    assert_ran_a_graph(model, "__call__", twin)
    handle.remove()
    assert_ran_a_graph(model, "__call__", twin)
    assert calls == [1]


def test_optimizing_again_replaces_one_methods_plan_and_keeps_the_others():
    model = Net().eval()
    twin = copy.deepcopy(model)
    forced(model, image(), inplace=True, method="features")
    for cache_weights in (True, False):
        forced(model, image(), inplace=True, cache_weights=cache_weights)
    plans = {r.variant.program.method: [r.variant.cache_weights] for r in runners(model) if not r.variant.is_part}
    assert plans == {"features": [True], "forward": [False]}
    for each in (model, pickle.loads(pickle.dumps(model))):
        for method in plans:
            with torch.no_grad():
                getattr(each, method)(image())
            assert_ran_a_graph(each, method, twin)


@pytest.mark.parametrize("optimized", [False, True])
def test_an_interruption_changes_nothing(monkeypatch, optimized):
    model = Net().eval()
    twin = copy.deepcopy(model)
    if optimized:
        forced(model, image(), inplace=True)
    before, kind, keys = fingerprint(model), type(model), [list(vars(each)) for each in model.modules()]

    def interrupted(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("autolayout.pipeline.run.optimize_record", interrupted)
    with pytest.raises(KeyboardInterrupt):
        forced(model, image(), inplace=True)
    assert before.difference(fingerprint(model)) is None and type(model) is kind
    assert [list(vars(each)) for each in model.modules()] == keys
    assert_same(model, twin, image())


@pytest.fixture(scope="module")
def planned():
    return forced(Net().eval(), image())


def test_unwrap_gives_the_users_class_over_the_same_weights(planned):
    plain = autolayout.unwrap(planned)
    assert type(plain) is Net and list(map(id, plain.parameters())) == list(map(id, planned.parameters()))
    stored = pickle.dumps(plain)
    assert b"autolayout" not in stored
    assert_same(pickle.loads(stored), planned, image())
    assert_fast(planned)


def test_unwrap_of_a_parent_and_of_a_wrapped_forward(planned):
    fast, x = copy.deepcopy(planned), image()
    plain = autolayout.unwrap(nn.Sequential(fast))
    assert type(plain[0]) is Net and b"autolayout" not in pickle.dumps(plain)
    fast.saved_forward = fast.forward  # as accelerate's hooks do
    fast.forward = functools.partial(lambda self, x: -self.saved_forward(x), fast)
    for each in (fast, copy.deepcopy(fast)):
        with torch.no_grad(), autolayout.coverage() as seen:
            got = each(x)
        assert seen.optimized == seen.total > 0
        assert_close(got, -plain(x).detach())


@pytest.mark.parametrize("value", [Net(), None, "model"], ids=["module", "none", "text"])
def test_unwrap_of_anything_else_is_refused(value):
    with pytest.raises(ValueError, match="did not come from"):
        autolayout.unwrap(value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript(planned):
    scripted, x = torch.jit.script(planned), image()
    with torch.no_grad():
        assert_close(scripted(x), planned(x))
    assert_ran_a_graph(planned, "forward", scripted)


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
def test_a_root_that_is_parametrized_later_can_still_be_copied():
    model = conv().eval()
    twin, fast = copy.deepcopy(model), forced(model, image())
    for each in (fast, twin):
        parametrize.register_parametrization(each, "weight", nn.Tanh())
    for each in (fast, copy.deepcopy(fast), autolayout.unwrap(fast)):
        assert_same(each, twin, image())
