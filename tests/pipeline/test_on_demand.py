"""Calls get plans as they come, and the program cannot tell. An untouched twin takes the same steps."""

import copy
import logging
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autolayout
from autolayout.guards import state_guard
from autolayout.pipeline import call_kinds, on_demand
from autolayout.pipeline.call_kinds import MOST_PLANS, KindHistory, is_worth_planning
from autolayout.rewrite.plan_table import table_of
from tests.support import assert_close, conv, image, norm

pytestmark = pytest.mark.filterwarnings("error::autolayout.FallbackWarning")
SEEN = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last, self.gain = conv(), norm(), conv(kernel=1), 1.0

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh()) * self.gain + x


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(Block(), nn.Dropout(0.1), conv(8, 4, 1))

    def decode(self, x):
        return self[2](self[0](x) * 2)


class Logged(Model):
    def forward(self, x):
        SEEN.append(sum(1 for _ in range(len(x))))
        open(__file__).close()
        return super().forward(x)


def pair(model, *sample, **options):
    twin = copy.deepcopy(model)
    return autolayout.optimize(model, *sample, **{"strategy": "channels_last", "plan_after": 0, **options}), twin


@torch.no_grad()
def infer(model):
    return model(image())


def train(model, call=lambda model, x: model(x)):
    model.zero_grad()
    x = image().requires_grad_()
    call(model, x).square().mean().backward()
    return x.grad, [weight.grad for weight in model.parameters()], list(model.buffers())


def same(step, fast, twin, seed=0):
    """Take one step on each, compare the results and the next random number, and return the coverage."""
    torch.manual_seed(seed)
    with autolayout.coverage() as seen:
        got = step(fast), torch.rand(1)
    torch.manual_seed(seed)
    assert_close(got, (step(twin), torch.rand(1)), 1e-3)
    return seen


def assert_fast_by_the_fourth_call(step, fast, twin):
    calls = [same(step, fast, twin, seed) for seed in range(4)]
    assert calls[-1].optimized == calls[-1].total > 0, str(calls[-1])
    assert calls[2].total == calls[1].total  # planning's own runs are not counted


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return infer(model).float().round(decimals=-2)


STEPS = {
    "inference": (False, infer),
    "inference mode": (False, torch.inference_mode()(infer)),
    "autocast": (False, under_autocast),
    "gradients in eval mode": (False, train),
    "another method": (False, torch.no_grad()(lambda model: model.decode(image()))),
    "training": (True, train),
    "checkpoint": (True, lambda model: train(model, lambda model, x: checkpoint(model, x, use_reentrant=False))),
}


@pytest.mark.parametrize("name", STEPS)
def test_no_sample_is_needed(name):
    training, step = STEPS[name]
    fast, twin = pair(Model().train(training))
    assert "No call has been planned" in str(autolayout.report_of(fast))
    assert_fast_by_the_fourth_call(step, fast, twin)
    assert sum(autolayout.fallbacks(fast).values()) == 3 and autolayout.report_of(fast).plan["applied"]


CHANGES = {
    "attribute": lambda model: setattr(model[0], "gain", 2.0),
    "mode": lambda model: model[0].norm.train(),
    "layer": lambda model: model.__setitem__(2, (torch.manual_seed(0), conv(8, 5))[1]),
    "hook": lambda model: model[0].register_forward_hook(lambda module, args, output: -output),
}


@pytest.mark.parametrize("kind", [Model, Logged])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_gets_a_new_plan(kind, name):
    fast, twin = pair(kind().eval(), image())
    for each in (fast, twin):
        CHANGES[name](each)
    assert_fast_by_the_fourth_call(infer, fast, twin)


def test_earlier_plans_stay_and_the_report_lists_each():
    fast, twin = pair(Model().eval(), image())
    assert_fast_by_the_fourth_call(train, fast.train(), twin.train())
    assert same(infer, fast.eval(), twin.eval()).optimized == 3
    report = autolayout.report_of(fast)
    assert [call["mode"] for call in report.plan["calls"]] == ["inference", "training"]
    assert "training" in report.to_html()
    replayed, twin = pair(Model(), image(), plan=report)
    assert same(train, replayed, twin).optimized == 3


def test_only_so_many_plans_are_kept_and_a_dropped_one_is_made_again(monkeypatch):
    monkeypatch.setattr(on_demand, "MOST_PLANS", 2)
    fast, twin = pair(Model().eval())
    for gain in (1.0, 2.0, 3.0, 1.0):
        fast[0].gain = twin[0].gain = gain
        assert_fast_by_the_fourth_call(infer, fast, twin)
    assert len(table_of(fast).plans) == len(autolayout.report_of(fast).plan["calls"]) == 2


@pytest.mark.parametrize("sample", [(), (image(),)], ids=["no sample", "sample"])
@pytest.mark.parametrize("training", [False, True])
def test_code_with_effects_runs_once_for_each_call_and_at_most_once_for_the_sample(sample, training):
    SEEN.clear()
    fast, twin = pair(Logged().train(training), *sample, strategy="measured", budget=0, pin={"2": "torch"})
    assert len(SEEN) == len(sample)
    for seed in range(4):
        same(train if training else infer, fast, twin, seed)
    assert [2] * (8 + len(sample)) == SEEN and table_of(fast).plans


class Cached(Model):
    def __init__(self):
        super().__init__()
        self.table, self.cache = nn.Parameter(torch.randn(4)), {}

    def forward(self, x):
        if "gain" not in self.cache:
            self.cache["gain"] = self.table.sum()
        return super().forward(x) * self.cache["gain"]


@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_sample_is_planned_for_the_calls_after_the_one_that_fills_a_cache(is_pickled):
    model = Cached().eval()
    twin, fast = copy.deepcopy(model), autolayout.optimize(model, image(), strategy="channels_last", plan_after=None)
    assert model.cache == {} and not autolayout.report_of(fast).data["structure"]["untraced"]
    if is_pickled:
        fast = pickle.loads(pickle.dumps(fast))
    for seed in range(3):
        same(infer, fast, twin, seed)
    with autolayout.coverage() as seen:
        torch.no_grad()(infer)(fast)
    assert seen.optimized == seen.total > 0 and autolayout.fallbacks(fast) == {}
    for each in (fast, twin):
        each.cache["gain"].mul_(2)
    same(infer, fast, twin, 4)


def test_a_cache_outside_the_model_is_filled_only_once_for_a_sample():
    class Shared(Model):
        def forward(self, x):
            SEEN.append(len(x))
            return super().forward(x) * len(SEEN)

    SEEN.clear()
    autolayout.optimize(Shared().eval(), image(), strategy="channels_last", plan_after=None)
    assert SEEN == [2]


def test_a_cache_that_the_first_call_fills_costs_only_the_first_plan():
    class Lazy(Model):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = 2.0
            return super().forward(x) * self.scale

    fast, twin = pair(Lazy().eval(), image())
    for seed in range(4):
        same(infer, fast, twin, seed)
    assert table_of(fast).dispatcher() is not None and autolayout.fallbacks(fast) == {}


def test_an_import_in_the_first_call_is_no_graph_break(tmp_path, monkeypatch):
    (tmp_path / "lately.py").write_text("print(end='')\nGAIN = 2.0\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Importing(Model):
        def forward(self, x):
            import lately

            return super().forward(x) * lately.GAIN

    fast, _ = pair(Importing().eval(), image())
    del sys.modules["lately"]
    assert autolayout.report_of(fast).structure["untraced"] == []


def test_a_plan_that_arrives_in_the_midst_of_a_checkpoint():
    def thrice(model, x):
        return checkpoint(lambda x: sum(model(x * gain) for gain in range(1, 6)), x, use_reentrant=False)

    fast, twin = pair(Logged())
    assert same(lambda model: train(model, thrice), fast, twin).optimized > 0


def test_threads_meet_a_new_kind_of_call_together():
    (fast, twin), start, images = pair(Model().eval()), threading.Barrier(3), torch.randn(3, 8, 2, 8, 12, 12)

    @torch.no_grad()
    def serve(batches):
        start.wait()
        return [fast(x) for x in batches]

    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(serve, images))
    assert_close(got, [[twin(x).detach() for x in batches] for batches in images])
    assert_fast_by_the_fourth_call(infer, fast, twin)


def test_state_that_never_repeats_is_not_planned_and_warns():
    fast, twin = pair(Model().eval(), image())
    with pytest.warns(autolayout.FallbackWarning, match="gain.*from call to call"):
        for step in range(70):
            fast[0].gain = twin[0].gain = 2 + step / 70
            infer(fast)
    assert len(table_of(fast).plans) == 1
    same(infer, fast, twin)


def test_a_value_that_keeps_changing_costs_no_walk_over_the_model(monkeypatch):
    (fast, twin), walks, walk_from = pair(Model().eval(), image()), [], state_guard.walk_from
    monkeypatch.setattr(state_guard, "walk_from", lambda *args: walks.append(1) or walk_from(*args))
    for step in range(10):
        fast[0].gain = 2.0 + step
        infer(fast)
    assert len(walks) == 2 and "to 11.0" in str(autolayout.fallbacks(fast))  # the model's graph and the block's
    fast[0].gain = 1.0
    assert same(infer, fast, twin).optimized == 3


def test_a_failure_of_ours_is_logged_and_the_calls_go_on(monkeypatch, caplog):
    monkeypatch.setattr("autolayout.pipeline.run.plan_watched", lambda *args: 1 / 0)
    fast, twin = pair(Model().eval())
    with caplog.at_level(logging.INFO, "autolayout"):
        for seed in range(3):
            same(infer, fast, twin, seed)
    assert "ZeroDivisionError" in caplog.text
    with pytest.warns(autolayout.FallbackWarning):
        for _ in range(threading.active_count()):  # each other thread might have begun a call before the planning
            same(infer, fast, twin)


def test_the_models_own_error_passes_through_a_watched_call():
    fast, twin = pair(Model().eval())
    infer(fast), infer(fast)
    with torch.no_grad(), pytest.raises(RuntimeError, match="channels"):
        fast(image(channels=3))
    assert "forward" not in vars(fast[0]) and sys.gettrace() is None
    assert [same(infer, fast, twin, seed).optimized for seed in range(4)][-1] == 3


def test_planning_can_be_switched_off():
    fast, twin = pair(Model().eval(), image(), plan_after=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [same(train, fast.train(), twin.train(), seed).optimized for seed in range(4)] == [0] * 4
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "words"),
    [({"plan_after": None}, "nothing would ever"), ({"plan_after": -1}, "seconds"), ({"only": "nope"}, "no module")],
)
def test_options_that_cannot_work_are_refused_at_once(options, words):
    with pytest.raises(ValueError, match=words):
        autolayout.optimize(Model(), **options)


def calls_until_planned(seconds, plan_after="auto", plans_made=0, is_cached=False):
    for calls in range(1, 100_000):
        if is_worth_planning(KindHistory(calls, calls * seconds), False, plan_after, 150, plans_made, is_cached):
            return calls


def test_the_threshold_follows_the_cost_of_planning():
    assert calls_until_planned(0.1, 0) == 2 and calls_until_planned(0.125, 5) == 40
    assert 10 < calls_until_planned(0.1) < calls_until_planned(0.001)
    assert calls_until_planned(0.1, is_cached=True) < calls_until_planned(0.1) < calls_until_planned(0.1, plans_made=5)
    assert calls_until_planned(0.1, 0, plans_made=MOST_PLANS + 3) == 32


def test_with_deterministic_algorithms_no_clock_decides(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert calls_until_planned(10.0) == calls_until_planned(1e-6) == call_kinds._CALLS_WHEN_DETERMINISTIC
    fast, twin = pair(Model().eval(), strategy="measured")
    assert_fast_by_the_fourth_call(infer, fast, twin)
    assert autolayout.report_of(fast).plan["strategy"] == "channels_last"


def test_the_reason_comes_from_the_plan_for_the_same_mode():
    fast, _ = pair(Model().train(), image())
    torch.optim.swa_utils.update_bn([image()], fast)
    assert "momentum" in next(iter(autolayout.fallbacks(fast)))
