"""What earlier releases stored still opens. Never regenerate these fixtures: add new ones beside them."""

import copy
import io
import json
import pickle
import pickletools
import warnings
from pathlib import Path

import pytest
import torch

import autolayout
from autolayout.demo import detector
from autolayout.implementations.native import library
from tests.fixtures.stored_models import Trained
from tests.support import CONV, assert_close, assert_fast, assert_same, runners

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_format_1_report_renders():
    report = autolayout.Report.load(FIXTURES / "report-format-1.json")
    assert report.format == 1 and report.speedup["vs_original"]["median"] > 0
    assert "stem.0.0" in report.to_html() and "transposes" in report.to_markdown().lower()


def test_a_format_1_plan_replays():
    model, x = detector()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was made on")
        fast = autolayout.optimize(model, x, plan=FIXTURES / "report-format-1.json")
    assert "packed_conv" in fast.code
    assert_same(fast, model, x)


def load(name):
    return torch.load(FIXTURES / name, weights_only=False)


def assert_fast_after_one_call(call, want):
    assert_close(call(), want)
    with autolayout.coverage() as seen:
        assert_close(call(), want)
    assert seen.optimized == seen.total > 0, str(seen)


def reloaded(model):
    stream = io.BytesIO()
    torch.save(model, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_format_1_pickle_runs(mode):
    stored = load("model-format-1.pt")
    fast, x = getattr(stored["model"], mode)(), stored["input"]
    with torch.set_grad_enabled(mode == "train"):
        assert_fast_after_one_call(lambda: fast(x), stored[mode])
    assert ("relaid_conv" if mode == "train" else "packed_conv") in fast.code
    assert autolayout.fallbacks(fast) == {}


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_pickle_with_a_guard_a_function_and_an_output_class_runs(mode):
    stored = load("model-format-1-guarded.pt")
    fast, x = getattr(stored["model"], mode)(), stored["input"]
    with torch.set_grad_enabled(mode == "train"):
        assert_fast_after_one_call(lambda: fast(x).feature, stored[mode])
        if mode == "eval":
            assert_close(fast(stored["small_input"]).feature, stored["small_eval"])
            assert "another branch" in str(autolayout.fallbacks(fast))


@pytest.mark.parametrize("name", ["inference", "training", "frozen"])
@pytest.mark.parametrize("again", [False, True], ids=["as stored", "stored again"])
def test_a_format_2_pickle_runs(name, again):
    stored = load(f"model-format-2-{name}.pt")
    fast = reloaded(stored["model"]) if again else stored["model"]
    assert isinstance(fast, Trained) and isinstance(fast, torch.fx.GraphModule)
    assert vars(fast).keys() == vars(Trained()).keys() and autolayout.report_of(fast).plan["applied"]
    with torch.set_grad_enabled(name == "training"):
        assert_fast_after_one_call(lambda: fast(stored["input"]), stored["output"])
    assert library.why_unavailable() or "native" in fast.code
    variant = next(runners(fast)).variant
    assert (variant.cache_weights == "frozen") == ("head.1" in variant.untouchable) == (name == "frozen")


@torch.no_grad()
def test_format_2_pickles_of_methods_a_graph_module_and_a_submodule():
    stored = load("model-format-2-methods.pt")
    fast, x = stored["model"], stored["input"]
    assert_fast_after_one_call(lambda: fast(x), stored["output"])
    assert_fast_after_one_call(lambda: fast.decode(stored["latent"]), stored["decoded"])
    assert fast.calls == 2
    assert_fast_after_one_call(lambda: stored["graph_module"](x), stored["graph_output"])
    assert_fast_after_one_call(lambda: stored["submodule"](x), stored["submodule_output"])


@pytest.mark.filterwarnings("ignore:.*was made on")
@pytest.mark.parametrize("name", ["inference", "training"])
def test_a_plan_with_native_kernels_replays(name):
    model, x = Trained().train(name == "training"), torch.randn(2, 3, 16, 16)
    twin, fast = (
        copy.deepcopy(model),
        autolayout.optimize(model, x, plan=FIXTURES / f"report-format-1-native-{name}.json"),
    )
    assert_same(fast, twin, x, tolerance=1e-3)
    assert_fast(fast)
    assert library.why_unavailable() or "native" in fast.code


def test_a_pickle_holds_the_model_its_options_and_its_report_alone():
    model, x = Trained().eval(), torch.randn(1, 3, 8, 8)
    fast = autolayout.optimize(model, x, strategy="channels_last", cache_weights="frozen")
    stored = pickle.dumps((fast, model), protocol=2)
    names = {argument for code, argument, _ in pickletools.genops(stored) if code.name == "GLOBAL"}
    assert {name for name in names if "autolayout" in name} == {"autolayout _load"}
    fast, model = pickle.loads(stored)
    assert vars(fast) is vars(model) and type(model) is Trained
    with torch.no_grad():
        assert_fast_after_one_call(lambda: fast(x), model(x))
    assert next(runners(fast)).variant.cache_weights == "frozen"


@pytest.mark.filterwarnings("ignore:.*was made on")
def test_a_layer_whose_implementation_is_gone_is_planned_anew():
    text = (FIXTURES / "report-format-1-native-inference.json").read_text().replace("native_conv", "retired_conv")
    model, x = Trained().eval(), torch.randn(2, 3, 16, 16)
    fast = autolayout.optimize(model, x, plan=json.loads(text))
    assert_same(fast, model, x)
    assert_fast(fast)
    assert CONV in fast.code and "retired_conv" in autolayout.report_of(fast).plan["reason"]


def test_a_format_1_training_plan_replays():
    model, x = Trained(), torch.randn(2, 3, 16, 16)
    twin = copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was made on")
        fast = autolayout.optimize(model, x, plan=FIXTURES / "report-format-1-training.json")
    assert "relaid_conv" in fast.code
    assert_same(fast, twin, x, tolerance=1e-3)
    assert "packed_conv" in fast.eval().code
    assert_same(fast, twin.eval(), x)
    assert autolayout.fallbacks(fast) == {}
