import random

import pytest
import torch
from torch import nn

import autolayout
from autolayout.pipeline import stages
from autolayout.profiling import clock
from autolayout.verify import race
from tests.support import Between, conv, convolutions_of, image, plan_of

pytestmark = pytest.mark.filterwarnings("error::autolayout.FallbackWarning")


@pytest.mark.parametrize("rounds", [3, 5, 12])
def test_the_interval_covers_the_truth(rounds):
    draw, hits = random.Random(0), 0
    for _ in range(400):
        found = race.ratio(*([scale * draw.lognormvariate(0, 0.1) for _ in range(rounds)] for scale in (1.3, 1)))
        hits += found.low <= 1.3 <= found.high
    assert 0.93 <= hits / 400 < 1


class Clock:
    """Stands in for the timer. A model costs 100 ms, or what the last of the test's kernels that ran in it says."""

    def __init__(self, register, monkeypatch):
        self.register, self.cost, self.running = register, None, False
        monkeypatch.setattr(clock, "time_once", self.time_once)

    def time_once(self, task, device):
        self.cost, self.running = 100.0, True
        try:
            task()
        finally:
            self.running = False
        return self.cost * 1000

    def offer(self, name, cost, alone=50.0, **options):
        """Register a tanh that costs `alone` by itself, and `cost(x)` inside a model."""

        def build(site):
            def kernel(x):
                self.cost = alone if site.alone else cost(x)
                return x.tanh()

            return kernel

        self.register(name, nn.Tanh, build, **options)


@pytest.fixture
def timer(register, monkeypatch):
    return Clock(register, monkeypatch)


def optimized(budget=0, **options):
    return autolayout.optimize(Between(nn.Tanh()).eval(), image(), budget=budget, **options)


def runs_a_kernel(timer, fast, x):
    timer.cost = None
    with torch.no_grad():
        fast(x)
    return timer.cost is not None


@pytest.mark.parametrize(("cost", "applied"), [(50.0, True), (100.5, False), (200.0, False)])
def test_only_a_plan_that_wins_is_used(timer, cost, applied):
    timer.offer("mine", lambda x: cost)
    fast = optimized()
    assert plan_of(fast)["applied"] is applied
    assert autolayout.report_of(fast).speedup["vs_original"]["median"] == pytest.approx(100 / cost)
    assert runs_a_kernel(timer, fast, image()) is applied


def test_a_real_gain_survives_noise_and_a_real_loss_does_not():
    draw = random.Random(0)

    def is_used(speedup):
        def times(scale):  # two rounds in five are hit by another process
            return [scale * draw.lognormvariate(0, 0.03) * draw.choice([1, 1, 1, 1.5, 2]) for _ in range(24)]

        original, plan = times(speedup), times(1)
        found = race.Race(race.ratio(original, plan), race.likely_ratio(original, plan), None, None, 24, {})
        return found.is_worth_using

    assert sum(is_used(1.12) for _ in range(200)) >= 190
    assert sum(is_used(0.93) for _ in range(200)) <= 6


@pytest.mark.parametrize("small_caches", [1 << 26, 0])
def test_the_defaults_win_although_their_layers_lose_alone(timer, monkeypatch, small_caches):
    monkeypatch.setattr(stages, "_SMALL_CACHES", small_caches)
    monkeypatch.setattr(stages, "_CACHES_OVER_WEIGHTS", 0)
    timer.offer("quick_alone", lambda x: 70.0, alone=1.0, default=False)
    timer.offer("quick_together", lambda x: 40.0, alone=60.0)
    fast = optimized(budget=5)
    assert "quick_together" in fast.code
    assert autolayout.report_of(fast).speedup["vs_original"]["median"] == pytest.approx(2.5)


def test_when_the_defaults_win_the_report_keeps_the_times_of_their_layers(timer):
    timer.offer("quick_alone", lambda x: 70.0, alone=1.0, default=False)
    timer.offer("quick_together", lambda x: 40.0, alone=60.0)
    (layer,) = [row for row in plan_of(optimized(budget=5))["layers"] if row["implementation"] == "quick_together"]
    assert layer["cost_us"] == {"original": 100_000, "channels_last": 60_000}
    assert layer["reason"].startswith("60,000 µs in channels_last against 100,000 µs when timed alone.")


def test_a_wrong_rival_is_never_raced(timer, register):
    def build(site):
        def kernel(x):
            assert site.alone or not timer.running, "an unverified plan was timed"
            return x.tanh() if site.alone else -x

        return kernel

    timer.offer("right", lambda x: 70.0, alone=1.0, default=False)
    register("wrong", nn.Tanh, build)
    fast = optimized(budget=5)
    assert "right" in fast.code and "ruled out" not in plan_of(fast)["reason"]


def test_a_plan_that_runs_out_of_memory_in_the_race_gives_way_to_the_next(timer):
    def cost(x):
        if timer.running:
            raise torch.OutOfMemoryError("out of memory")
        return 10.0

    timer.offer("greedy", cost, alone=1.0, default=False)
    timer.offer("modest", lambda x: 60.0, alone=60.0)
    fast = optimized(budget=5)
    assert plan_of(fast)["applied"] and "modest" in fast.code
    assert "plan was ruled out: it ran out of memory" in plan_of(fast)["reason"]


def test_the_second_size_is_raced_and_reported(timer):
    timer.offer("mine", lambda x: 50.0 if len(x) == 2 else 80.0)
    second = plan_of(optimized())["modes"]["inference"]["second_size"]
    assert second["inputs"] == ["float32[3,8,8,8]"]
    assert second["speedup"]["vs_original"]["median"] == pytest.approx(1.25)


def test_a_plan_that_is_slower_at_the_second_size_is_kept_to_the_samples(timer):
    timer.offer("mine", lambda x: 50.0 if len(x) == 2 else 300.0)
    first = optimized(plan_after=None)
    for fast in (first, optimized(plan=autolayout.report_of(first), plan_after=None)):
        assert plan_of(fast)["applied"] and "sample's size only" in plan_of(fast)["reason"]
        assert runs_a_kernel(timer, fast, image())
        with pytest.warns(autolayout.FallbackWarning, match="size"):
            assert not runs_a_kernel(timer, fast, image(5))


@pytest.mark.parametrize(("speedup", "rounds", "second_rounds"), [(3.0, 6, 3), (0.3, 6, 3), (1.1, 12, 12)])
def test_a_race_stops_once_it_is_decided(monkeypatch, speedup, rounds, second_rounds):
    monkeypatch.setattr(race, "_SLOW_S", 1e9)
    timed = []

    def time_model(models, name):
        timed.append(name)
        models.times.setdefault(name, []).append(1000 / speedup if name == race.PLAN else 1000)

    monkeypatch.setattr(race._Models, "_time", time_model)
    found = plan_of(optimized(budget=300))["modes"]["inference"]
    assert (found["speedup"]["rounds"], found["second_size"]["speedup"]["rounds"]) == (rounds, second_rounds)
    assert timed.count(race.ONE_LINER) == second_rounds
    assert found["speedup"]["vs_one_liner"]["median"] == pytest.approx(speedup)


def test_a_decided_race_of_slow_steps_is_refined_only_for_a_report(timer, monkeypatch, tmp_path):
    monkeypatch.setattr(race, "_SLOW_S", 0)
    timer.offer("mine", lambda x: 50.0)
    rounds = [autolayout.report_of(optimized(report=path)).speedup["rounds"] for path in (None, tmp_path / "a")]
    assert rounds == [3, 6]


@pytest.mark.parametrize(
    ("mine", "layouts_only", "used", "is_slower"),
    [
        (80.0, 50.0, "torch", False),
        (150.0, 55.0, "torch", True),
        (60.0, 70.0, "mine", True),
        (40.0, None, "mine", False),
    ],
)
def test_a_plan_that_loses_to_the_one_liner_gives_way_to_the_layouts_alone(
    timer, monkeypatch, mine, layouts_only, used, is_slower
):
    def time_model(models, name):
        timer.cost = None
        models.running[name]()
        cost = {race.ORIGINAL_MODEL: 100.0, race.ONE_LINER: 50.0}.get(name, timer.cost or layouts_only)
        models.times.setdefault(name, []).append(cost * 1000)  # raises if a plan is raced that should not be

    timer.offer("mine", lambda x: mine)
    monkeypatch.setattr(race._Models, "_time", time_model)
    fast = optimized(budget=5)
    assert plan_of(fast)["applied"] and {layer["layout"] for layer in convolutions_of(fast)} == {"channels_last"}
    assert runs_a_kernel(timer, fast, image()) is (used == "mine")
    assert ("The one-liner was faster" in plan_of(fast)["reason"]) is is_slower


def test_a_one_liner_that_fails_is_reported():
    fast = autolayout.optimize(Between(lambda x: x.view(2, -1).view(x.shape)).eval(), image(), budget=0)
    speedup = autolayout.report_of(fast).speedup
    assert speedup["vs_one_liner"] is None and "view" in speedup["one_liner_error"]


def test_the_crashing_convolution_is_never_run_in_channels_last():
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 16, 1, stride=2), torch.nn.Conv2d(16, 16, 3))
    fast = autolayout.optimize(model, image(channels=4), budget=0)
    assert plan_of(fast)["layers"][0]["layout"] == "original"
    assert "can crash" in autolayout.report_of(fast).speedup["one_liner_error"]


def test_the_one_liner_is_not_run_where_a_narrow_image_could_crash_it():
    model = nn.Sequential(nn.Conv2d(8, 8, 2, stride=4, dilation=5, padding=3), conv(), nn.ReLU()).eval()
    fast = autolayout.optimize(model, image(size=24), budget=0)
    assert "land in the padding" in autolayout.report_of(fast).speedup["one_liner_error"]
