"""`autolayout profile MODEL` through the real pipeline."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from autolayout.report import Report
from tests.report import records

ROOT = Path(__file__).parents[2]
NET = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.head = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x):
        x = self.stem(x)
        return self.head(x)

    def decode(self, z, scale):
        return self.head(z * scale)

def build():
    return Net(), torch.randn(2, 3, 32, 32)

def other():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()), torch.randn(2, 3, 32, 32)

def dense():
    return nn.Linear(8, 8)
"""
UNTIMED = ("--strategy", "channels_last")


@pytest.fixture
def profile(command, workplace):
    (workplace / "réseau 1.py").write_text(NET)

    def run(name, *flags, model="build"):
        result = command("profile", f"{workplace / 'réseau 1.py'}:{model}", "--device", "cpu", "--name", name, *flags)
        assert result.code == 0, result.err
        return Report.load(f"reports/{name}.json")

    return run


def fresh_process(*arguments):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, "-m", "autolayout", *arguments], capture_output=True, encoding="utf-8", env=env
    )


def test_a_measured_run_writes_a_portable_report(profile, command, workplace):
    report = profile("r", "--budget", "1")
    assert (report.kind, report.mode, report.plan["strategy"]) == ("optimize", "inference", "measured")
    assert report.before["measured"] and report.model["inputs"] == ["float32[2,3,32,32]"]
    for path in Path("reports").iterdir():
        assert not any(place in path.read_text("utf-8") for place in (str(workplace), sys.prefix, str(ROOT)))
    assert "stem.1  BatchNorm2d" in command("show", "reports/r.json", "--steps").out


@pytest.mark.parametrize("runs", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_fresh_runs_of_an_unchanged_model_pass_against_one_baseline(command, runs):
    Path("net.py").write_text(NET)
    for run in range(runs + 1):
        result = fresh_process("profile", "net.py:build", "--device", "cpu", "--budget", "1", "--name", f"run{run}")
        assert (result.returncode, result.stderr) == (0, "")
        checked = command("check", f"reports/run{run}.json", "--baseline", "reports/run0.json")
        assert checked.code == 0, checked.out


def test_an_added_view_fails_with_its_line_and_moved_lines_do_not(profile, command):
    profile("old", *UNTIMED)
    Path("réseau 1.py").write_text("# A new comment.\n\n" + NET)
    profile("moved", *UNTIMED)
    assert command("check", "reports/moved.json", "--baseline", "reports/old.json").code == 0
    view = "x = x.view(x.shape[0], -1).view(x.shape)"
    Path("réseau 1.py").write_text(NET.replace("        return self.head", f"        {view}\n        return self.head"))
    profile("new", *UNTIMED)
    result = command("check", "reports/new.json", "--baseline", "reports/old.json")
    assert result.code == 3
    assert f"réseau 1.py:12: {view}" in result.out and "reshape" in result.out


def test_remaining_only_passes_an_added_convolution_and_fails_an_added_view(profile, command):
    def gate(name, *flags):
        return command("check", f"reports/{name}.json", "--baseline", "reports/old.json", *flags).code

    profile("old", *UNTIMED)
    longer = NET.replace("nn.ReLU())\n", "nn.ReLU(), nn.Conv2d(width, width, 5, padding=2))\n", 1)
    Path("réseau 1.py").write_text(longer)
    profile("longer", *UNTIMED)
    assert (gate("longer"), gate("longer", "--remaining-only")) == (3, 0)
    Path("réseau 1.py").write_text(longer.replace("self.head(x)", "self.head(x.view(x.shape[0], -1).view(x.shape))"))
    profile("viewed", *UNTIMED)
    assert gate("viewed", "--remaining-only") == 3


def test_method_plans_another_entry_point(command):
    Path("net.py").write_text(NET)
    shapes = ("--input-shape", "scale=[]", "--input-shape", "z=2,16,8,8")
    result = command("profile", "net.py:Net", "--device", "cpu", "--method", "decode", *shapes, *UNTIMED)
    assert "method decode" in result.out, result.err
    report = Report.load("reports/Net-decode.json")
    assert report.plan["applied"] and report.model["convolutions_in_graph"] == 1


def test_a_plan_replays_to_the_same_code_and_fits_only_its_model(profile, command):
    saved = profile("saved", *UNTIMED)
    replayed = profile("replayed", "--plan", "reports/saved.json")
    assert replayed.plan["strategy"] == "replayed" and replayed.speedup is None
    assert replayed.before["measured"] and replayed.after["measured"]
    assert replayed.plan["code"] == saved.plan["code"] != []
    result = command("profile", "réseau 1.py:other", "--device", "cpu", "--plan", "reports/saved.json")
    assert result.code == 1 and "plan" in result.err


def test_train_amp_and_shape_reach_the_pipeline(profile):
    report = profile("r", "--train", "--amp", "--input-shape", "(3, 3, 16, 16)", *UNTIMED)
    assert report.mode == "training" and set(report.plan["modes"]) == {"training", "inference"}
    assert "bfloat16" in report.environment["autocast"]
    assert report.model["inputs"] == ["float32[3,3,16,16]"]


def test_tensorboard_gets_two_runs(profile):
    profile("r", "--tensorboard", "tb é", *UNTIMED)
    assert len({path.parent for path in Path("tb é").rglob("*.pt.trace.json*")}) == 2


def test_a_model_with_nothing_to_gain_says_so(profile):
    assert "runs its own code" in str(profile("r", model="dense"))


def test_with_no_arguments_the_detector_runs(command):
    result = command("profile", *UNTIMED)
    assert result.code == 0 and result.out.startswith("detector: ")
    assert sorted(os.listdir("reports")) == ["detector.html", "detector.json", "detector.md"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--input-shape", "2,5,8,8"], "channels"),
        (["--method", "decod", "--input-shape", "z=1"], "did you mean 'decode'"),
        (["--device", "tpu"], "unknown device"),
        (["--device", "cuda:99"], "CUDA device"),
        (["--weights", "w.pt"], "do not fit"),
    ],
)
def test_bad_input_gets_one_line_and_keeps_the_previous_report(command, flags, cause):
    Path("net.py").write_text(NET)
    previous = Report(records.traced()).save("r").with_suffix(".json").read_bytes()
    torch.save({"other": torch.ones(1)}, "w.pt")
    result = command("profile", "net.py:build", "--out", ".", "--name", "r", *flags)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert cause in result.err
    assert Path("r.json").read_bytes() == previous
