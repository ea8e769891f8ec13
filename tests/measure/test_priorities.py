import dataclasses

import pytest
import torch
from torch import nn

import autolayout
from autolayout.measure import priorities
from autolayout.pipeline import stages
from autolayout.profiling import clock
from autolayout.profiling.records import LabelCost, Total
from tests.support import Net, conv, convolutions_of, image, layers_of, plan_of


def was_timed(layer):
    return any(candidate["time_us"] for candidate in layer["candidates"])


@pytest.mark.parametrize("costly", ["0", "2"])
def test_a_different_profile_leads_to_different_work(monkeypatch, tmp_path, costly):
    real = stages.observe

    def observe(*args):
        profile, label = real(*args), "inference.0.conv2d_" + {"0": "1", "2": "2"}[costly]
        charges = dict.fromkeys(profile.by_label, LabelCost(0.01)) | {label: LabelCost(900.0, Total(2, 400.0))}
        return dataclasses.replace(profile, by_label=charges)

    class Sort(nn.Module):  # parts the graph into two subgraphs
        def forward(self, x):
            return x.cumsum(1)

    monkeypatch.setattr(stages, "observe", observe)
    model = nn.Sequential(conv(), Sort(), conv()).eval()
    fast = autolayout.optimize(model, image(), budget=2, report=tmp_path / "report")
    assert [layer["module"] for layer in convolutions_of(fast) if was_timed(layer)] == [costly]


def test_the_budget_goes_to_the_costliest_layers_first():
    spent, effort = {"small": 1, "large": 9, "middle": 5}, dict.fromkeys(("small", "large", "middle"), 1e6)
    assert priorities.affordable(spent, effort, 2.5) == {"large", "middle"}


def test_a_budget_of_zero_times_no_layer_but_still_races():
    fast = autolayout.optimize(Net().eval(), image(), budget=0)
    assert not any(map(was_timed, layers_of(fast)))
    assert autolayout.report_of(fast).speedup["rounds"] >= 6


def test_the_untimed_strategy_times_nothing_and_repeats(monkeypatch):
    monkeypatch.setattr(clock, "time_once", lambda *args: pytest.fail("something was timed"))
    plans = [plan_of(autolayout.optimize(Net(), image(), strategy="channels_last")) for _ in range(2)]
    assert plans[0]["code"] == plans[1]["code"]


def test_a_candidate_that_runs_out_of_memory_is_dropped(register):
    def greedy(x):
        raise torch.OutOfMemoryError("out of memory")

    register("greedy", nn.Conv2d, lambda site: greedy)
    fast = autolayout.optimize(Net().eval(), image(), strategy="channels_last")
    assert plan_of(fast)["applied"]
    for layer in convolutions_of(fast):
        assert {c["implementation"]: c["unavailable"] for c in layer["candidates"]}["greedy"] == "it ran out of memory"
