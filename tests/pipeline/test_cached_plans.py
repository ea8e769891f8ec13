"""What a second `optimize` takes from the cache. Races are won by decree, and layers are timed by a fake clock."""

import contextlib
import json
import types

import pytest
import torch
from torch import nn

import autolayout
from autolayout import devices, disk_cache
from autolayout.measure import benchmark
from autolayout.pipeline import call_kinds, stages
from autolayout.verify.race import ORIGINAL_MODEL, PLAN, Race, Ranking, Ratio
from tests.support import Between, Net, assert_fast, assert_same, conv, image, layers_of, plan_of


@pytest.fixture
def work(monkeypatch, cache):
    """Counts the races and lists the layers that are timed. ``work.speedup`` is what each race finds."""
    done = types.SimpleNamespace(races=0, layers=[], speedup=Ratio(2.5, 2.0, 3.0))

    def race(*args, second=False, **options):
        done.races += not second
        return Race(done.speedup, done.speedup.median, None, "not run", 6, {ORIGINAL_MODEL: 250.0, PLAN: 100.0})

    def try_all(self, *args):
        done.layers.append(self._checker.layer.module)
        return real(self, *args)

    real = benchmark.LayerBenchmark.try_all
    monkeypatch.setattr(benchmark.LayerBenchmark, "try_all", try_all)
    monkeypatch.setattr(devices.Cpu, "time_us", lambda self, function: 50_000.0)
    monkeypatch.setattr(stages, "race", race)
    monkeypatch.setattr(stages, "rank", lambda workload, plans, *_: Ranking(dict.fromkeys(plans, 1.0), {}))
    return done


def measured(model, sample=None, **options):
    return autolayout.optimize(model, image() if sample is None else sample, **{"budget": 600, **options})


def from_cache(fast):
    return [call["from_cache"] for call in plan_of(fast)["calls"]]


@pytest.mark.parametrize("training", [False, True])
def test_a_second_model_gets_the_plan_and_its_report_without_any_timing(work, cache, training):
    cold = measured(Net().train(training))
    work.races, work.layers = 0, []
    model = Net().train(training)
    warm = measured(model)
    assert (work.races, work.layers) == (0, []) and all(from_cache(warm)) and not any(from_cache(cold))
    assert plan_of(warm)["layers"] == plan_of(cold)["layers"] and warm.code == cold.code
    report = autolayout.report_of(warm)
    assert report.data["speedup"]["vs_original"]["median"] == 2.5 and "cache" in report.plan["reason"]
    assert report.structure == autolayout.report_of(cold).structure
    twin = Net().train(training)
    twin.load_state_dict(model.state_dict())
    assert_same(warm, twin, image(3))
    assert_fast(warm)
    assert not any("def " in path.read_text() for path in cache.iterdir())


@contextlib.contextmanager
def other_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1)
    yield
    torch.set_num_threads(before)


def test_whatever_a_timing_depends_on_is_in_the_key(work, register, monkeypatch):
    def is_new(model=None, sample=None, **options):
        return not any(from_cache(measured((model or nn.Sequential(conv())).eval(), sample, **options)))

    assert is_new() and not is_new() and not is_new(budget=300)
    assert is_new(budget=700)
    assert is_new(sample=image(3))
    assert is_new(sample=image().to(memory_format=torch.channels_last))
    assert is_new(nn.Sequential(conv(padding_mode="reflect")))
    assert is_new(nn.Sequential(conv(stride=2)))
    assert is_new(cache_weights=False)
    assert is_new(pin={"0": "torch"})
    with other_threads():
        assert is_new()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert is_new()
    with monkeypatch.context() as patch:
        patch.setattr(autolayout, "__version__", "99")
        assert is_new()
    assert not is_new()
    register("other", nn.Tanh, lambda site: torch.tanh)
    assert is_new()


def test_a_model_with_other_classes_times_only_its_new_layers(work):
    measured(Net().eval())
    work.layers.clear()
    model = Net().eval()
    model.head = nn.Linear(16, 3)
    fast = measured(model)
    assert work.layers == ["head"] and work.races == 2
    assert all(layer["cost_us"]["original"] for layer in layers_of(fast))
    assert_same(fast, model, image())
    assert_fast(fast)


def test_reports_and_deterministic_programs_measure_for_themselves(work, tmp_path):
    measured(Between(torch.tanh).eval())
    layers = list(work.layers)
    assert from_cache(measured(Between(torch.tanh).eval(), report=tmp_path / "report")) == [False]
    torch.use_deterministic_algorithms(True)
    try:
        assert from_cache(measured(Between(torch.tanh).eval())) == [False]
    finally:
        torch.use_deterministic_algorithms(False)
    assert work.layers == 3 * layers


@pytest.mark.parametrize("is_wrong", [lambda x: True, lambda x: len(x) != 2], ids=["always", "at another size"])
def test_a_cached_kernel_that_has_become_wrong_is_not_used(work, register, is_wrong):
    broken = []
    register("mine", nn.Tanh, lambda site: lambda x: x.tanh() * (2 if broken and is_wrong(x) else 1))
    model = Between(nn.Tanh()).eval()
    assert "mine" in measured(model).code and from_cache(measured(model)) == [True]
    broken.append(True)
    fast = measured(model)
    assert from_cache(fast) == [False] and "mine" not in fast.code
    assert_same(fast, model, image(3))


def test_a_cached_plan_is_compared_with_the_original(work, monkeypatch):
    measured(Net().eval())
    verdicts = [stages.Checker.check, lambda *args, **kwargs: types.SimpleNamespace(problem="wrong", unchecked=())]
    monkeypatch.setattr(stages.Checker, "check", lambda self, *a, **k: verdicts[self._one_pass](self, *a, **k))
    assert from_cache(measured(Net().eval())) == [False]


@pytest.mark.parametrize(
    "edit", [lambda text: "[]", lambda text: text.replace("_conv", "_gone"), lambda text: text.replace("conv2d", "x")]
)
def test_an_entry_that_does_not_fit_is_ignored(work, cache, edit):
    measured(Net().eval())
    for entry in disk_cache.entries():
        data = json.loads(edit(json.dumps(json.loads(entry.path.read_text())["data"])))
        disk_cache.write(data, *entry.path.stem.split("-")[1:])
    model = Net().eval()
    fast = measured(model)
    assert from_cache(fast) == [False]
    assert_same(fast, model, image())
    assert_fast(fast)


def test_a_loss_is_remembered_only_if_it_was_clear(work):
    work.speedup = Ratio(1.0, 0.8, 1.3)
    assert from_cache(measured(Net().eval())) == from_cache(measured(Net().eval())) == [False]
    work.speedup = Ratio(0.5, 0.4, 0.6)
    measured(Net().eval())
    fast = measured(Net().eval())
    assert from_cache(fast) == [True] and not plan_of(fast)["applied"]


def test_on_demand_a_cached_plan_is_found_among_calls_of_other_sizes(work, monkeypatch):
    monkeypatch.setattr(call_kinds, "_MEASURING", (1e9, 0))
    monkeypatch.setattr(call_kinds, "_REPLAYING", (0, 0))
    measured(Between(torch.tanh).eval(), image(size=12))
    fast = autolayout.optimize(Between(torch.tanh).eval())
    with torch.no_grad():
        for size in (8, 9, 10, 11, 12, 13):
            fast(image(size=size))
    assert from_cache(fast) == [True] and work.races == 1


def test_on_demand_a_cached_plan_comes_sooner_and_is_looked_for_once(work, monkeypatch):
    monkeypatch.setattr(call_kinds, "_MEASURING", (1e9, 0))
    monkeypatch.setattr(call_kinds, "_REPLAYING", (0, 0))
    asked, has = [], disk_cache.has
    monkeypatch.setattr(disk_cache, "has", lambda *key: asked.append(key) or has(*key))

    def calls_from_cache():
        fast = autolayout.optimize(Between(torch.tanh).eval())
        with torch.no_grad():
            for _ in range(5):
                fast(image())
        return from_cache(fast)

    assert calls_from_cache() == [] and len(asked) == 1
    measured(Between(torch.tanh).eval())
    assert calls_from_cache() == [True]
