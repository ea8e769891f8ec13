"""The examples in the manual run as they are written."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import autolayout
from tests.support import assert_fast, assert_same

ROOT = Path(__file__).parents[1]


def first_example(page):
    namespace = {"__name__": "example"}
    exec(compile(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1], page, "exec"), namespace)
    return namespace


def test_the_worked_implementation(register):
    example = first_example("docs/implementations.md")
    fast, model = example["fast"], example["model"]
    assert "channel_norm_rows" in fast.code
    for _ in range(2):
        assert_same(fast, model, torch.randn(2, 3, 20, 20))
        model[1].gain.data.uniform_()
    assert_fast(fast)


def test_digits_train_to_the_same_accuracy():
    pytest.importorskip("sklearn")
    before, after, fast = runpy.run_path(str(ROOT / "examples/digits.py"))["main"](strategy="channels_last")
    assert before > 0.97 and after == pytest.approx(before, abs=0.01)
    assert_fast(fast)


def test_every_built_in_implementation_is_listed():
    built_in = (ROOT / "docs/implementations.md").read_text().partition("## Adding one")[0]
    listed = re.findall(r"^\| `(\w+)` \|", built_in, re.M)
    assert sorted(listed) == sorted(entry.name for entry in autolayout.registered())


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
