"""The GPU check's own machinery, with steps that misbehave."""

import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

pytest.importorskip("torchvision")
from benchmarks import gpu_check, gpu_steps
from benchmarks.gpu_check import Step
from benchmarks.gpu_steps import Outcome, missed_promises
from tests.cuda.child import scenario
from tests.cuda.test_standin import optimized, registered
from tests.support import Between


def record(left_in=(), measured=True):
    layers = [
        {"mode": "inference", "module": module, "ops": ["conv2d"], "layout": layout}
        for module, layout in (("inside", "channels_last"), ("outside", "original"))
    ]
    after = {"measured": measured, "reason": "no CUPTI", "transposes": {"by_module": dict.fromkeys(left_in)}}
    return {"mode": "inference", "after": after, "plan": {"applied": True, "layers": layers}}


@pytest.mark.parametrize(
    ("times", "found", "failure"),
    [
        ([1.0] * 12, record(["outside"]), None),
        ([0.9, 1.2] * 6, record(), None),
        ([1.1] * 12, record(), "0.91x of the one-liner"),
        ([0.5] * 12, record(["inside", "outside"]), "inside a region, in 'inside'"),
        ([0.5] * 12, record(measured=False), "could not be counted: no CUPTI"),
    ],
)
def test_it_fails_on_speed_and_on_transposes(times, found, failure):
    failures = missed_promises(times, [1.0] * 12, found)
    assert [failure in text for text in failures] == [True] * (failure is not None)


@pytest.mark.parametrize("transposes", [False, True])
@scenario
def test_transposes_inside_a_region_are_found_in_a_real_report(transposes):
    def in_nchw(site):
        module = site.modules[0]
        return lambda x: torch.conv2d(x.contiguous(), module.weight, module.bias, padding=1)

    with registered("in_nchw", nn.Conv2d, in_nchw, default=transposes):
        _, report = optimized(Between(nn.Tanh()), strategy="channels_last", autocast=torch.float16)
    failures = missed_promises([1.0] * 12, [1.0] * 12, report.data)
    assert failures == ["library transposes remain inside a region, in 'first', 'last'"] * transposes, failures


def test_only_the_files_that_it_runs_have_cases_for_a_gpu():
    root = Path(__file__).parents[2]
    pattern = r"mark\.cuda|on_every_device|parametrize\(\s*.device.,.*cuda"
    files = [path.relative_to(root) for path in root.glob("tests/**/test_*.py") if re.search(pattern, path.read_text())]
    assert files and [path for path in files if not any(map(path.is_relative_to, gpu_steps.TESTS))] == []
    assert all(Path(path) in files for path in gpu_steps._LONG_TESTS)


def test_every_case_that_is_given_a_gpu_is_selected():
    program = (
        "import pytest, torch, torch._dynamo; torch.cuda.is_available = lambda: True; "
        "pytest.main(['--collect-only', '-q', '-p', 'no:cacheprovider', '-m', 'cuda', "
        "'tests/cuda/kernels/test_portable.py'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    selected, collected = map(int, re.search(r"(\d+)/(\d+) tests collected", done.stdout).groups())
    assert selected == collected / 2 > 0


def test_tests_that_run_out_of_time_keep_their_output(tmp_path, monkeypatch, capsys):
    class Timer(threading.Timer):
        def run(self):  # the time runs out just when the second test has begun
            while not (tmp_path / "begun").exists() and not self.finished.wait(0.05):
                pass
            self.interval -= 540
            super().run()

    (tmp_path / "test_hanging.py").write_text(
        "import pathlib, time, pytest\npytestmark = pytest.mark.cuda\n"
        "def test_wrong(): assert 'left' == 'right'\n"
        "def test_hangs(): pathlib.Path(__file__).with_name('begun').touch(); time.sleep(3600)\n"
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(threading, "Timer", Timer)
    monkeypatch.setattr(gpu_steps, "TESTS", (str(tmp_path),))
    monkeypatch.setattr(gpu_steps, "_SUMMARY_S", 20)
    (failure,) = gpu_steps.tests("cpu", 560).failures
    assert "stopped at its limit of 560 s" in failure
    assert "test_wrong FAILED" in capsys.readouterr().out


def test_the_small_batches_and_both_modes_of_torch_compile_come_early(tmp_path):
    names = [step.name for step in gpu_check.schedule("cuda", tmp_path, rehearsal=False)]
    batch_1 = "resnet50-inference-batch-1"
    assert {batch_1, f"{batch_1}-compile", f"{batch_1}-reduce_overhead", "resnet50-training-batch-8"} <= set(names[:8])
    assert len(set(names)) == len(names)


def dies():
    os._exit(7)


def raises():
    raise KeyError("spoiled")


def works():
    return Outcome(cells={"Error": "0.25"})


def hangs():
    print("so far, so good")
    time.sleep(3600)


@pytest.mark.slow
def test_it_carries_on_after_a_crash_and_stops_at_its_limit(tmp_path, monkeypatch):
    def hurry(results, step, outcome, add=gpu_check.Results.add):
        add(results, step, outcome)
        if step.name == "works":  # leave one second for the next step
            monkeypatch.setattr(gpu_check, "_CLOSING_S", deadline - time.monotonic() - 1)

    monkeypatch.setattr(gpu_check.Results, "add", hurry)
    monkeypatch.setattr(gpu_check, "_FEWEST_S", 0.1)
    steps = [Step(function.__name__, function, "row") for function in (dies, raises, works, hangs, works)]
    deadline, out, reports = time.monotonic() + 600, tmp_path / "out", tmp_path / "reports"
    out.mkdir(), reports.mkdir()
    results = gpu_check.run(steps, "Title", deadline, out, reports)
    assert results.failures == [
        "dies: its process ended with status 7; see log.txt",
        "raises: it raised KeyError; see log.txt",
    ]
    assert results.not_run == ["hangs", "works"]
    assert "0.25" in (out / "results.md").read_text() and "spoiled" in (out / "log.txt").read_text()
    assert re.search(r"(?s)so far, so good.*in hangs", (out / "log.txt").read_text())
    assert sorted(path.name for path in out.iterdir()) == ["log.txt", "reports.zip", "results.md"]
