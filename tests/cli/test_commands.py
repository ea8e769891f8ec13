"""The commands that read files and run no model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from autolayout.report import Report
from tests.report import records

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def saved(workplace):
    Report(records.optimized()).save("r")
    kernel = {"ph": "X", "cat": "kernel", "pid": 0, "tid": 7, "args": {}}
    events = [
        {**kernel, "name": "nchwToNhwcKernel", "ts": 0, "dur": 25},
        {**kernel, "name": "gemm", "ts": 30, "dur": 75},
    ]
    Path("été 1.json").write_text(json.dumps({"traceEvents": events}))


def python(*arguments, **environment):
    env = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    return subprocess.run([sys.executable, *arguments], capture_output=True, encoding="utf-8", env=env)


def test_show_renders_each_format(command):
    assert "1.50x faster" in command("show", "r.json").out
    assert "body.1  Conv2d" in command("show", "r.json", "--steps").out
    assert command("show", "r.json", "--format", "markdown").out == Path("r.md").read_text("utf-8")
    assert command("show", "r.json", "--format", "html").out.strip() == Path("r.html").read_text("utf-8")


def test_check_exits_with_3_and_lists_every_failure(command):
    assert (
        command("check", "r.json", "--baseline", "r.json", "--max-transpose-share", "5%", "--min-speedup", "1.4x").code
        == 0
    )
    result = command("check", "r.json", "--max-transpose-share", "0", "--min-speedup", "2")
    assert (result.code, result.out.count("FAIL")) == (3, 2)


def test_a_program_s_report_is_shown_and_gated(command):
    Report(records.program()).save("old")
    Report(records.program(700)).save("new")
    assert "90.0% of the convolution calls ran fast" in command("show", "old.json").out
    assert command("show", "old.json", "--steps").code == 1
    assert command("show", "new.json", "--baseline", "old.json").out.startswith("1 regression")
    assert [command("check", "old.json", "--min-share", share).code for share in ("90%", "91")] == [0, 3]
    assert command("check", "new.json", "--baseline", "old.json").code == 3
    assert command("check", "new.json", "--baseline", "old.json", "--max-share-drop", "25").code == 0


def test_a_gate_that_cannot_be_applied_passes_only_with_the_flag(command):
    data = records.optimized()
    data["environment"]["device_name"] = "Another CPU"
    Report(data).save("other")
    assert command("check", "r.json", "--baseline", "other.json").code == 3
    assert command("check", "r.json", "--baseline", "other.json", "--allow-skipped").code == 0


def test_profile_compares_with_the_report_that_it_replaces(command):
    command("profile", "--trace", "été 1.json", "--name", "t")
    Path("more.json").write_text(Path("été 1.json").read_text().replace("gemm", "nhwcToNchwKernel"))
    command("profile", "--trace", "more.json", "--name", "t", "--baseline", "reports/t.json")
    text = Path("reports/t.md").read_text("utf-8")
    assert text.index("| Transposes | 1 | **2** (worse) |") < text.index("Transposes take")


def test_a_trace_is_reported_with_no_absolute_path(command, workplace):
    result = command("profile", "--trace", workplace / "été 1.json", f"--out={workplace.parent / 'out'}")
    assert result.code == 0
    assert "25.0% of kernel time" in result.out and "1.33x" in result.out and "What to do next" in result.out
    written = sorted((workplace.parent / "out").iterdir())
    assert [path.name for path in written] == ["été-1-trace.html", "été-1-trace.json", "été-1-trace.md"]
    assert not any(str(workplace.parent) in path.read_text("utf-8") for path in written)
    assert Report.load(written[1]).command == "autolayout profile --trace 'été 1.json' --out=out"
    assert command("check", written[1], "--max-transpose-share", "24").code == 3


def test_an_nsight_summary_is_reported_and_gated(command):
    Path("run.csv").write_text("Time (%),Total Time (ns),Instances,Name\n75,7500,2,gemm\n25,2500,6,nchwToNhwcKernel\n")
    result = command("profile", "--trace", "run.csv")
    assert "25.0% of kernel time" in result.out and "6 transposes among 8 kernels" in result.out
    assert command("check", "reports/run-trace.json", "--max-transpose-share", "24").code == 3


def test_verbose_shows_the_log_and_an_error_s_traceback_for_that_run_only(command):
    assert "INFO autolayout.profiling.traces: read 2 kernels" in command("profile", "-v", "--trace", "été 1.json").err
    failed = command("profile", "--verbose", "--trace", "absent\x1b.json")
    assert failed.code == 1 and "Traceback" in failed.err and "\x1b" not in failed.err
    assert command("profile", "--trace", "été 1.json").err == ""


def test_markdown_is_appended_to_the_step_summary(command, monkeypatch):
    Path("summary").write_text("earlier step\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary")
    command("profile", "--trace", "été 1.json", "--name", "t")
    command("check", "r.json", "--min-speedup", "2")
    text = Path("summary").read_text("utf-8")
    assert text.startswith("earlier step\n")
    assert text.index(Path("reports/t.md").read_text("utf-8")) < text.index("Check failed")


def test_an_unwritable_step_summary_does_not_change_the_result(command, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "absent/summary")
    result = command("check", "r.json", "--min-speedup", "1")
    assert result.code == 0 and "warning" in result.err


def test_reading_reports_and_traces_does_not_import_torch():
    script = """if True:
        import sys
        from autolayout.cli import main
        assert main(["show", "r.json"]) == main(["check", "r.json", "--baseline", "r.json"]) == 0
        assert main(["profile", "--trace", sys.argv[1]]) == 0
        assert "torch" not in sys.modules
    """
    result = python("-c", script, "été 1.json")
    assert result.returncode == 0, result.stderr


def test_python_m_works_on_an_ascii_terminal():
    result = python("-m", "autolayout", "show", "r.json", PYTHONIOENCODING="ascii")
    assert result.returncode == 0 and "1.50x faster" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ([], 2, "required"),
        (["profile", "--input-shape", "8,3,big"], 2, "not a shape"),
        (["profile", "--input-shape", "x=1", "--input-shape", "x=2"], 2, "more than once"),
        (["profile", "--budget", "-1"], 2, "seconds"),
        (["profile", "net.py:Net", "--trace", "t.json", "--budget", "0"], 2, "does not take MODEL, --budget"),
        (["check", "r.json", "--min-speedup", "nan"], 2, "not a ratio"),
        (["check", "r.json", "--baseline", ""], 2, "--baseline is empty"),
        (["check", "r.json", "--max-slowdown", "5"], 2, "needs --baseline"),
        (["check", "r.json", "--remaining-only"], 2, "needs --baseline"),
        (["profile", "--trace", "t.csv", "--method", "decode"], 2, "does not take --method"),
        (["profile", "--trace", "r.md"], 1, "not a trace"),
        (["show", "absent\x1b.json"], 1, r"absent\x1b.json"),
        (["check", "r.json", "--baseline", "r.md"], 1, "r.json"),
        (["show", "été 1.json"], 1, "--trace"),
        (["profile", "--trace", "absent.json"], 1, "absent.json"),
        (["profile", "--trace", "été 1.json", "--out", ".", "--name", "été 1"], 1, "is not a report"),
        (["profile", "--out", "r.md/reports"], 1, "not a folder"),
        (["profile", "--tensorboard", "r.md"], 1, "--tensorboard"),
        (["profile", "--weights", "absent.pt"], 1, "absent.pt"),
        (["profile", "--plan", "absent.json"], 1, "absent.json"),
    ],
)
def test_bad_input_gets_one_error_and_writes_nothing(command, arguments, code, cause):
    before = sorted(os.listdir())
    result = command(*arguments)
    assert (result.code, result.out, result.err.count("error:")) == (code, "", 1)
    assert cause in result.err
    assert sorted(os.listdir()) == before
