import copy
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import autolayout
from autolayout.pipeline import stages
from autolayout.sandbox.subject import Workload
from tests.support import (
    CONV,
    Between,
    Net,
    assert_close,
    assert_fast,
    assert_same,
    conv,
    forced,
    image,
    plan_of,
    runners,
)


def everything(model, x):
    tensors = [(t.clone(), t.stride(), t.grad, t._version) for t in (*model.parameters(), *model.buffers(), x)]
    modules = [(type(m), m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()]
    generators = torch.get_rng_state().float(), hash(random.getstate()[1]), np.random.get_state()[2]
    flags = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_num_threads()
    return [tensors, modules, generators, flags, torch.autograd._profiler_enabled(), nn.Module.__call__]


def test_optimize_changes_nothing_and_prints_nothing(capfd):
    model, x = nn.Sequential(nn.ReLU(inplace=True), spectral_norm(conv()), Net(), nn.Dropout()), image()
    before = everything(model, x)
    autolayout.optimize(model, x, budget=1)
    assert_close(everything(model, x), before, 0)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("call", range(1, 9))
def test_ctrl_c_at_any_stage_changes_nothing(monkeypatch, call):
    calls, sample = itertools.count(1), Workload.sample

    def interrupt(x):
        if float(x.detach().sum()) and next(calls) == call:
            raise KeyboardInterrupt
        return x

    monkeypatch.setattr(Workload, "sample", lambda self: (interrupt(torch.ones(1)), sample(self))[1])
    model, x = Between(interrupt), image()
    before = everything(model, x)
    with pytest.raises(KeyboardInterrupt):
        autolayout.optimize(model, x, budget=0, autocast=torch.bfloat16)
    assert_close(everything(model, x), before, 0)
    assert plan_of(forced(Net().eval(), x))["applied"]


def test_the_report_shows_fewer_transposes_and_regions_cite_them(tmp_path):
    fast = forced(Net(16).eval(), image(4, 16, 32), report=tmp_path / "net.html")
    report = autolayout.report_of(fast)
    assert report.before["transposes"]["count"] > report.after["transposes"]["count"] == 0
    (region,) = report.plan["regions"]
    assert f"Removes the {report.before['transposes']['count']} transposes" in region["reason"]
    assert autolayout.Report.load(tmp_path / "net.json").data == report.data


def test_profile_rewrites_nothing():
    report = autolayout.profile(Net(16), image(4, 16, 32))
    assert report.plan is None and report.before["transposes"]["by_phase"].keys() == {"forward", "backward"}


def test_a_model_with_nothing_to_gain_works_and_says_so():
    model = nn.Sequential(nn.Embedding(9, 4)).eval()  # with no layer to time, no noise can lead to a race
    fast = autolayout.optimize(model, torch.arange(5))
    assert "Nothing to gain" in plan_of(fast)["reason"]
    assert_same(fast, model, torch.arange(7))


@pytest.mark.parametrize(
    ("model", "sample", "options", "error", "words"),
    [
        (Net, image(), {}, TypeError, "the class Net"),
        (torch.relu, image(), {}, TypeError, "torch.nn.Module"),
        (Net(), image(channels=3), {}, ValueError, r"rejects the sample \(\(2, 3, 12, 12\)\)"),
        (Net(), image().to("meta"), {}, ValueError, "meta device"),
        (Net(), image(), {"strategy": "fast"}, ValueError, "strategy"),
        (Net(), image(), {"budget": -1}, ValueError, "budget"),
        (Net(), image(), {"autocast": True}, ValueError, "autocast"),
        (Net(), image(), {"cache_weights": "always"}, ValueError, "frozen"),
        (Net(), image(), {"inplace": "yes"}, TypeError, "inplace"),
        (Net(), image(), {"method": "feature"}, ValueError, "no method 'feature'; did you mean 'features'"),
        (Net(), image(), {"method": "training"}, ValueError, "no method 'training'"),
        (Net(), image(), {"method": "body"}, ValueError, "submodule"),
        (Net(), image(), {"method": Net.features}, TypeError, "name"),
        (Net(), image(), {"only": "bodi"}, ValueError, "did you mean 'body'"),
        (Net(), image(), {"pin": {"body": "magic"}}, ValueError, "magic"),
        (Net(), image(), {"report": f"{__file__}/report.html"}, ValueError, "test_api.py"),
        (Net(), image(), {"plan": "missing.json"}, ValueError, "missing.json"),
        (nn.DataParallel(Net()), image(), {}, ValueError, "before wrapping"),
    ],
)
def test_bad_input_is_refused_before_any_long_work(monkeypatch, model, sample, options, error, words):
    monkeypatch.setattr(stages, "record", lambda *args: pytest.fail("tracing began"))
    with pytest.raises(error, match=words):
        autolayout.optimize(model, sample, **options)


def test_the_one_liner_takes_mixed_ranks():
    model = nn.ModuleList([nn.Conv1d(4, 4, 3), conv(), nn.Conv3d(4, 4, 3)])
    twin = copy.deepcopy(model)
    assert autolayout.apply_channels_last(model) is model
    assert [layer.weight.stride(1) for layer in model] == [3, 1, 1]
    assert_close(model.state_dict(), twin.state_dict(), 0)


def test_a_pin_that_fits_no_layer_is_refused_before_anything_is_measured(monkeypatch):
    monkeypatch.setattr(stages, "observe", lambda *args: pytest.fail("profiling began"))
    with pytest.raises(ValueError, match="matmul_conv cannot be pinned there"):
        autolayout.optimize(Net().eval(), image(), pin={"head": "matmul_conv"})


def test_a_change_to_the_original_fails_loudly():
    class Leaky(nn.Module):
        reached = None

        def forward(self, x):
            type(self).reached.add_(1)
            return x

    model = Between(Leaky()).eval()
    Leaky.reached = model.last.bias.data
    with pytest.raises(RuntimeError, match=r"the model changed.*last\.bias"):
        forced(model, image())


def test_inplace_keeps_every_reference_and_handle():
    model, seen = Net().eval(), []
    twin, stem = copy.deepcopy(model), model.stem
    handle = model.register_forward_hook(lambda *args: seen.append(1))
    assert forced(model, image(), inplace=True) is model and model.stem is stem
    assert isinstance(model, torch.fx.GraphModule) and CONV in model.code
    assert_same(model, twin, image())
    handle.remove()
    assert_same(model, twin, image())
    assert seen == [1]
    assert_fast(model)
    assert type(autolayout.unwrap(model)) is Net


def test_a_failed_inplace_leaves_the_model_untouched(monkeypatch, tmp_path):
    def full_disk(self, path):
        raise OSError("no space left")

    monkeypatch.setattr(autolayout.Report, "save", full_disk)
    model, x = Net().eval(), image()
    before = everything(model, x)
    with pytest.raises(OSError, match="no space"):
        forced(model, x, inplace=True, report=tmp_path / "net")
    assert_close(everything(model, x), before, 0)


def test_frozen_weights_are_cached_in_shared_memory():
    model = Net().eval().share_memory()
    fast = forced(model, image(), cache_weights="frozen")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(fast, model, image())
    assert sum(runner.nbytes() for runner in runners(fast)) > 0
    assert_fast(fast)


def test_every_public_name_loads():
    assert all(getattr(autolayout, name).__name__ == name for name in autolayout.__all__)
