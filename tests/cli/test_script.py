"""`autolayout run` runs a program as Python would, and its models run fast."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FLAGS = "--plan-after", "0", "--strategy", "channels_last", "--out", "../out", "--name", "program"
PROGRAM = """
import copy, os, sys
assert "torch" not in sys.modules
import torch
from torch import nn
from torch.utils.data import DataLoader

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Conv2d(8, 2, 1))

    def forward(self, x):
        print("called", len(x))
        return self.body(x)

torch.manual_seed(0)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in DataLoader(torch.randn(47, 3, 8, 8), batch_size=2, shuffle=True, num_workers=1):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())
with torch.no_grad():
    print(copy.deepcopy(model).eval()(batch).mean().item())
torch.save(model, "whole.pt")
print(b"autolayout" in open("whole.pt", "rb").read(), type(model), torch.rand(1).item(), sys.argv)
sys.exit(5)
"""


def python(folder, *arguments, **options):
    folder.mkdir(exist_ok=True)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, env=environment, capture_output=True, text=True
    )


def both(tmp_path, *program, **options):
    plain = python(tmp_path / "plain", *program, **options)
    return python(tmp_path / "ours", "-m", "autolayout", "run", *FLAGS, *program, **options), plain


def numbers(text):
    return [
        pytest.approx(float(word), abs=1e-4) if "." in word and word[-1].isdigit() else word for word in text.split()
    ]


def test_a_training_script_behaves_the_same_and_runs_fast(tmp_path, command):
    (script := tmp_path / "train.py").write_text(PROGRAM)
    ours, plain = both(tmp_path, script, "--out", "mine", "-m", "--", "x")
    assert ours.returncode == plain.returncode == 5, ours.stderr
    assert numbers(ours.stdout) == numbers(plain.stdout) and "False <class '__main__.Net'>" in ours.stdout
    assert os.listdir(tmp_path / "ours") == ["whole.pt"]
    assert [line.startswith("autolayout: ") for line in ours.stderr.splitlines()] == [True] * 3
    program = json.loads((tmp_path / "out/program.json").read_text())["program"]
    assert program["convolution_calls"] == {"optimized": 42, "total": 50} and program["exit_code"] == 5
    trained, averaged = program["models"]
    assert [(kind["calls"], kind["optimized_calls"], kind["reason"]) for kind in trained["kinds"]] == [(23, 21, None)]
    assert trained["untraced"] == [] and averaged["convolution_calls"] == {"optimized": 0, "total": 2}
    assert "Net" in (tmp_path / "out/program.html").read_text()


WHERE = """
import atexit, os, sys
atexit.register(lambda: print(hasattr(sys.modules["__main__"], "atexit")))
print(__name__, __file__, sys.argv, os.path.basename(sys.path[0]).replace("ours", "plain"), __spec__ and __spec__.name)
"""


@pytest.mark.parametrize("program", [["../tool/main.py"], ["../tool"], ["-m", "tool"], ["-m", "tool.main"]])
def test_the_program_cannot_tell_who_started_it(tmp_path, program):
    (tmp_path / "tool").mkdir()
    for name in ("main", "__main__"):
        (tmp_path / f"tool/{name}.py").write_text(WHERE)
    ours, plain = both(tmp_path, *program, "-h", env={"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"})
    tidy = [[os.path.normpath(word) for word in done.stdout.split()] for done in (ours, plain)]
    assert tidy[0] == tidy[1] and ours.returncode == plain.returncode == 0


@pytest.mark.parametrize(
    ("source", "code"),
    [("1 / 0", 1), ("raise SystemExit('why')", 1), ("def (", 1), ("raise KeyboardInterrupt", -signal.SIGINT)],
)
def test_a_failure_ends_as_under_python(tmp_path, source, code):
    (script := tmp_path / "fails.py").write_text(source)
    ours, plain = both(tmp_path, script)
    assert ours.returncode == plain.returncode == code
    assert [
        line for line in ours.stderr.splitlines() if not line.startswith("autolayout: ")
    ] == plain.stderr.splitlines()
    assert json.loads((tmp_path / "out/program.json").read_text())["program"]["exit_code"] != 0


def test_each_further_rank_has_a_report_of_its_own(tmp_path):
    (script := tmp_path / "empty.py").write_text("")
    both(tmp_path, script, env={"RANK": "1"})
    assert (tmp_path / "out/program-rank1.json").exists()


def test_nothing_runs_if_the_report_would_replace_another_file(command):
    Path("job.py").write_text("open('ran', 'w')")
    Path("job.json").write_text("{}")
    assert command("run", "--out", ".", "job.py").code == 1 and not Path("ran").exists()
    assert "no such file" in command("run", "missing.py").err and command("run").code == 2


SHORT = """
import sys, torch
for _ in range(2):
    torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1))(torch.ones(1, 1, 2, 2))
print("autolayout.implementations" in sys.modules)
"""


def test_a_short_program_does_not_wait_for_the_kernels_to_be_imported(tmp_path):
    (tmp_path / "short.py").write_text(SHORT)
    done = python(tmp_path, "-m", "autolayout", "run", "--out", ".", "short.py")
    assert done.stdout == "False\n"
    models = json.loads((tmp_path / "short.json").read_text())["program"]["models"]
    assert [model["name"] for model in models] == ["Sequential", "Sequential 2"]
