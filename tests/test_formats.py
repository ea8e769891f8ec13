"""What earlier releases stored still opens. Never regenerate these fixtures: add new ones beside them."""

import warnings
from pathlib import Path

import pytest
import torch

import autolayout
from autolayout.demo import detector
from tests.support import assert_close, assert_same, operators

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


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_format_1_pickle_runs(mode):
    stored = torch.load(FIXTURES / "model-format-1.pt", weights_only=False)
    fast, x = getattr(stored["model"], mode)(), stored["input"]
    with torch.set_grad_enabled(mode == "train"):
        assert_close(fast(x), stored[mode])
        assert ("relaid_conv" if mode == "train" else "packed_conv") in fast.code
        if stored["torch"] == torch.__version__:  # in another, a layer's own code may differ, and then it runs
            assert not operators(fast, x)["aten::conv2d"] and autolayout.fallbacks(fast) == {}
