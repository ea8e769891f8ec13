"""What autotuning tries, holds and spends. Time is a fake clock's, which the test's kernels advance."""

import io
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import autolayout
from autolayout import devices
from autolayout.measure import autotune, benchmark
from autolayout.measure.budget import COMPILE_S, Budget, Kind
from autolayout.measure.progress import Progress
from autolayout.profiling import clock
from autolayout.profiling.records import LabelCost
from tests.support import Between, assert_fast, conv, forced, image, layers_of


class Double(nn.Module):
    def forward(self, x):
        return x * 2


@pytest.fixture
def time(monkeypatch):
    """A clock that moves only when something adds to ``time.s``. Every timed task also takes 100 µs."""
    fake = types.SimpleNamespace(s=0.0)

    def time_us(self, function):
        start = fake.s
        function()
        fake.s += 1e-4
        return (fake.s - start) * 1e6

    monkeypatch.setattr(clock, "now", lambda: fake.s)
    monkeypatch.setattr(devices.Cpu, "time_us", time_us)
    return fake


def was_timed(layer):
    return any(candidate["time_us"] for candidate in layer["candidates"])


def middle_of(fast):
    (layer,) = [layer for layer in layers_of(fast) if layer["module"] == "middle"]
    return layer, {c["implementation"]: c for c in layer["candidates"] if c["layout"] == "channels_last"}


def noting(tried, name, function=lambda x: x * 2):
    def build(site):
        tried.extend([name] * site.alone)
        return function

    return build


def test_without_timing_the_next_candidate_is_tried_only_if_the_first_fails(register):
    tried = []
    register("third", Double, noting(tried, "third"))
    register("second", Double, noting(tried, "second"))
    register("first", Double, noting(tried, "first", lambda x: x * 3))
    fast = forced(Between(Double()).eval(), image())
    assert tried == ["first", "second"] and middle_of(fast)[0]["implementation"] == "second"


def test_a_replay_tries_only_the_saved_choice(register, tmp_path):
    tried, model = [], Between(Double()).eval()
    register("saved", Double, noting(tried, "saved"))
    plan = autolayout.report_of(forced(model, image()))
    register("newer", Double, noting(tried, "newer"))
    tried.clear()
    assert_fast(autolayout.optimize(model, image(), plan=plan, report=tmp_path / "replayed"))
    assert tried == ["saved"]


def test_few_derived_weights_are_alive_at_once_and_all_are_timed(register, monkeypatch, time):
    monkeypatch.setattr(benchmark, "_HELD_WEIGHT_BYTES", 0)
    alive, most = weakref.WeakSet(), []

    def build(site, seconds):
        def derive():
            alive.add(weight := site.modules[0].weight * 1)
            most.extend([len(alive)] * site.alone)
            return weight

        def kernel(x):
            time.s += seconds
            return torch.prelu(x, weight())

        weight = site.cached(derive)
        return kernel

    for number, seconds in enumerate([3e-4, 1e-4, 5e-4, 2e-4, 4e-4]):
        register(f"packed_{number}", nn.PReLU, lambda site, seconds=seconds: build(site, seconds))
    _, found = middle_of(autolayout.optimize(Between(nn.PReLU()).eval(), image(), budget=600))
    assert [found[f"packed_{number}"]["time_us"] for number in range(5)] == [400, 200, 600, 300, 500]
    assert max(most) == 1  # torch wins each time, and derives nothing


def test_a_negative_unseen_time_leaves_a_positive_one(register, time):
    register("joined", Double, noting([], "joined"), unseen_us=-1e6)
    _, found = middle_of(autolayout.optimize(Between(Double()).eval(), image(), budget=600))
    assert 0 < found["joined"]["time_us"] < found["torch"]["time_us"]


def test_a_slow_first_run_does_not_use_up_the_budget(register, time):
    compile_s = [COMPILE_S - 1]

    def kernel(x):
        time.s += compile_s.pop() if compile_s else 0
        return x * 2

    register("compiled", Double, lambda site: kernel)
    model = nn.Sequential(Between(Double()), nn.Conv2d(8, 16, 1)).eval()
    assert was_timed(layers_of(autolayout.optimize(model, image(), budget=80))[-1]) and not compile_s


def test_compiling_has_a_limit_too(time):
    budget = Budget(5, {})
    with budget.compiling(usual_s=0):
        time.s += COMPILE_S + 2
    assert budget.left_s() == 3


def test_when_timing_proves_slow_the_rest_of_the_budget_goes_to_the_costliest_layer(time):
    kinds = {name: Kind(10_000, total_us, runs=4) for name, total_us in (("first", 2e4), ("cheap", 1e4), ("last", 9e4))}
    budget = Budget(5, kinds)
    assert budget.rounds("first")
    with budget.timing():
        time.s += 3.7
    assert budget.rounds("cheap") == 0 < budget.rounds("last")


def test_what_the_costliest_layer_leaves_of_the_budget_goes_to_an_earlier_one(monkeypatch, time):
    """The estimates allow for one of the two layers, but on this clock timing takes next to nothing."""
    monkeypatch.setattr(Kind, "effort_us", 20e6)
    monkeypatch.setattr(autotune._JobState, "charge", lambda graph, layer: LabelCost(10.0 + int(layer.module or 0)))
    fast = autolayout.optimize(nn.Sequential(conv(8, 16), conv(16, 8)).eval(), image(), budget=65)
    assert [was_timed(layer) for layer in layers_of(fast)] == [True, True]


class Clamp(nn.Module):
    def forward(self, x):
        return x.clamp(0, 6)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt() + x.sqrt().mean()


@pytest.mark.parametrize(("kind", "wrong"), [(Clamp, torch.relu), (Root, lambda x: Root()(x) * 2)])
def test_a_candidate_check_sees_past_a_bend_and_inside_a_domain(register, kind, wrong):
    """The sample never reaches 6, and for signed inputs every result of Root would be NaN."""
    register("wrong", kind, lambda site: wrong)
    model = Between(kind()).eval()
    model.first = nn.Sequential(model.first, nn.Sigmoid())
    assert middle_of(forced(model, image()))[1]["wrong"]["unavailable"].startswith("its result differs")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(1 << 60, dtype=torch.uint8), lambda: bytearray(1 << 60)])
def test_running_out_of_memory_on_the_cpu_rules_out_the_candidate(register, allocate):
    register("greedy", Double, lambda site: lambda x: allocate())
    fast = forced(Between(Double()).eval(), image())
    assert middle_of(fast)[1]["greedy"]["unavailable"] == "it ran out of memory"
    assert_fast(fast)


@pytest.mark.parametrize(("module", "shown"), [("ipykernel.iostream", True), ("io", False)])
def test_progress_shows_in_a_notebook_and_not_in_a_file(monkeypatch, module, shown):
    monkeypatch.setattr(sys, "stderr", type("OutStream", (io.StringIO,), {"__module__": module})())
    progress = Progress()
    progress.stage("tracing")
    progress.close()
    assert ("autolayout: tracing" in sys.stderr.getvalue()) == shown
