import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import autolayout
from autolayout.pipeline import stages
from autolayout.profiling import clock
from tests.fixtures.stored_models import Trained
from tests.support import CONV, Between, Net, assert_fast, assert_same, conv, forced, image, layers_of, plan_of

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_saved_plan_gives_the_same_code_without_timing(monkeypatch, tmp_path):
    saved = autolayout.optimize(Net().eval(), image(), budget=1, pin={"body.3": "matmul_conv"}, report=tmp_path / "a")
    monkeypatch.setattr(clock, "time_once", lambda *args: pytest.fail("something was timed"))
    model = Net().eval()
    fast = autolayout.optimize(model, image(4), plan=tmp_path / "a.json")
    assert fast.code == saved.code and "matmul_conv" in fast.code
    assert_same(fast, model, image())


def test_a_plan_that_does_not_fit_is_refused_and_a_foreign_one_warns():
    data = autolayout.report_of(forced(Between(torch.tanh).eval(), image())).data
    for other in (Net().eval(), Between(torch.sin).eval(), Between(torch.tanh).train()):
        with pytest.raises(ValueError, match="does not fit"):
            autolayout.optimize(other, image(), plan=data)
    data["environment"]["torch"] = "2.0.0"
    data["plan"]["code"][0]["code"] = "raise SystemExit"
    with pytest.warns(UserWarning, match="2.0.0"):
        assert CONV in autolayout.optimize(Between(torch.tanh).eval(), image(), plan=data).code
    data["plan"]["layers"][0]["implementation"] = "__import__('os')"
    with pytest.warns(UserWarning, match="2.0.0"):
        assert "__import__" not in autolayout.optimize(Between(torch.tanh).eval(), image(), plan=data).code


def test_a_replay_profiles_only_for_a_report(monkeypatch, tmp_path):
    saved = autolayout.report_of(forced(Net().eval(), image()))
    reported = autolayout.report_of(autolayout.optimize(Net().eval(), image(), plan=saved, report=tmp_path / "a"))
    assert reported.before["measured"] and reported.after["measured"]
    assert reported.structure["conversions"] == saved.structure["conversions"]
    monkeypatch.setattr(stages, "observe", lambda *args: pytest.fail("something was profiled"))
    fast = autolayout.optimize(Net().eval(), image(), plan=saved)
    assert "report=" in autolayout.report_of(fast).before["reason"] and autolayout.report_of(fast).to_html()
    assert_fast(fast)


def test_a_replay_tries_only_what_the_plan_names_and_still_verifies(register):
    built, gain = [], [1.0]
    register("named", nn.Tanh, lambda site: lambda x: x.tanh() * (1.0 if site.alone else gain[0]))
    model = Between(nn.Tanh()).eval()
    saved = autolayout.report_of(forced(model, image()))
    register("newer", nn.Tanh, lambda site: built.append(site) or torch.tanh)
    assert "named" in autolayout.optimize(model, image(), plan=saved).code and not built
    gain[0] = 2.0
    fast = autolayout.optimize(model, image(), plan=saved)
    assert "named" not in fast.code
    assert_same(fast, model, image())
    assert_fast(fast)


def test_only_a_plan_that_was_proven_here_skips_its_trials(register):
    tried = []
    register("named", nn.Tanh, lambda site: tried.append(site.alone) or torch.tanh)
    model = Between(nn.Tanh()).eval()
    first = forced(model, image())
    data = autolayout.report_of(first).data
    tried.clear()
    assert autolayout.optimize(model, image(), plan=data).code == first.code and not any(tried)
    data["environment"]["device_name"] = "another processor"
    again = autolayout.optimize(model, image(), plan=data)
    assert again.code == first.code and any(tried) and plan_of(again)["calls"][0]["second_size"]["inputs"]


def test_an_unavailable_implementation_gives_way_to_the_next_default(register):
    missing = [None]
    register("optional", nn.Conv2d, lambda site: site.modules[0], available=lambda: missing[0])
    model = Between(torch.sin).eval()
    saved = forced(model, image())
    assert "optional" in saved.code and plan_of(saved)["unavailable"] == []
    missing[0] = "its library is not installed"
    fast = autolayout.optimize(model, image(), plan=autolayout.report_of(saved))
    assert "optional" not in fast.code and CONV in fast.code
    assert {"name": "optional", "reason": missing[0]} in plan_of(fast)["unavailable"]
    assert_same(fast, model, image())


def test_a_plan_replays_where_layers_are_cut_shorter_or_longer(register):
    model = nn.Sequential(conv(), nn.Tanh(), nn.Sigmoid(), conv()).eval()
    short = autolayout.report_of(forced(model, image()))
    missing = [None]
    register("pair", (nn.Tanh, nn.Sigmoid), lambda site: nn.Sequential(*site.modules), available=lambda: missing[0])
    longer = autolayout.optimize(model, image(), plan=short)
    assert ["tanh", "sigmoid"] in [layer["ops"] for layer in layers_of(longer)]
    long = autolayout.report_of(forced(model, image()))
    missing[0] = "it is gone"
    shorter = autolayout.optimize(model, image(), plan=long)
    assert "pair" in long.plan["code"][0]["code"] and "pair" not in shorter.code
    for fast in (longer, shorter):
        assert {layer["layout"] for layer in layers_of(fast)} == {"channels_last"}
        assert_same(fast, model, image())
        assert_fast(fast)


def test_choices_follow_the_occurrence_and_not_the_name():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = conv()

        def forward(self, x):
            return self.conv(self.conv(x).erf())

    data = autolayout.report_of(forced(Twice().eval(), image())).data
    for number, layer in enumerate(data["plan"]["layers"]):
        layer["id"] = f"renamed_{number}"
    data["plan"]["layers"][-1].update(layout="original", implementation="torch")
    fast = autolayout.optimize(Twice().eval(), image(), plan=data)
    assert [layer["implementation"] for layer in layers_of(fast)] == [CONV, "torch", "torch"]


def test_a_plan_replays_where_a_module_now_stays_in_python():
    model = nn.Sequential(Net(), nn.Tanh()).eval()
    saved = autolayout.report_of(forced(model, image()))
    model[0].stem[1].register_forward_hook(lambda module, args, output: output * float(output.detach().sum() != 0))
    fast = autolayout.optimize(model, image(), plan=saved)
    assert autolayout.report_of(fast).structure["untraced"]
    assert_same(fast, model, image())
    assert_fast(fast)


@pytest.mark.filterwarnings("ignore:.*was made on")
def test_a_released_training_plan_keeps_its_convolutions():
    data = json.loads((FIXTURES / "report-format-1-training.json").read_text())
    model, x = Trained(), torch.randn(2, 3, 16, 16)
    twin, fast = copy.deepcopy(model), autolayout.optimize(model, x, plan=data)
    for mode, name in {"training": "relaid_conv", "inference": "packed_conv"}.items():
        found = {layer["module"]: layer["implementation"] for layer in layers_of(fast, mode)}
        assert found["stem.0"] == found["body.3"] == name and plan_of(fast)["modes"][mode]["applied"]
    assert_same(fast, twin, x, tolerance=1e-3)


@pytest.mark.parametrize("calls", [[1], [{"mode": "inference"}], [{"applied": True}], "text"])
def test_a_damaged_list_of_calls_is_refused(calls):
    data = autolayout.report_of(forced(conv().eval(), image())).data
    data["plan"]["calls"] = calls
    with pytest.raises(ValueError, match="valid"):
        autolayout.optimize(conv().eval(), image(), plan=data)
