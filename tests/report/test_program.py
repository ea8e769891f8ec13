"""The report of a whole program."""

import json

import pytest

from autolayout.errors import InputError
from autolayout.report import Report
from autolayout.report.program import program_summary, write_program_report
from tests.report import records


def test_the_three_files_are_written_and_read_back(tmp_path):
    record = {key: records.program()[key] for key in ("environment", "program")}
    for _ in range(2):
        assert write_program_report(record, tmp_path / "new", "train") == tmp_path / "new/train.html"
    report = Report.load(tmp_path / "new/train.json")
    assert report.data == records.program()
    assert report.to_html() == (tmp_path / "new/train.html").read_text("utf-8")
    assert report.to_markdown() == (tmp_path / "new/train.md").read_text("utf-8")


@pytest.mark.parametrize("render", [str, Report.to_markdown, Report.to_html])
def test_each_rendering_says_what_stayed_slow_and_why(render):
    text = render(Report(records.program(exit_code=-2)))
    for fact in ("90.0%", "31.2 s", "380 of 400", "2.90x", "too briefly", "ResNet.layer1.0", "net.py:12", "code -2"):
        assert fact in text
    assert text.index("decode(") < text.index("forward(")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (records.program(), "90.0% of the convolution calls ran fast (900 of 1,000)"),
        (records.program(), "saved about 31.2 s, after 9.10 s of planning"),
        (records.program(saved_seconds=2.1), "7.00 s longer"),
        (records.program(saved_seconds=-0.9), "10.0 s longer"),
        (records.program(saved_seconds=None), "not measured"),
        (records.program(0, planning_seconds=0), "Nothing was planned. It ran too briefly"),
        (records.program(convolution_calls={"optimized": 99_999, "total": 100_000}), "99.9%"),
        (records.program(convolution_calls={"optimized": 0, "total": 0}, models=[]), "No convolution ran"),
    ],
)
def test_the_summary_is_three_lines_and_counts_planning(record, expected):
    text = program_summary(record, "out/train.html")
    assert expected in text
    assert text.splitlines()[2:] == ["autolayout: Report: out/train.html"]


def test_a_configuration_of_the_same_name_is_kept(tmp_path):
    (tmp_path / "train.json").write_text('{"epochs": 3}')
    with pytest.raises(InputError, match="not a report"):
        write_program_report(records.program(), tmp_path, "train")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.json": '{"epochs": 3}'}


def test_the_command_is_saved_without_absolute_paths_and_passwords(tmp_path):
    command = [str(tmp_path / "train.py"), "--hub_token", "abc", "--api-key=abc", "db.password=abc", "--tokens", "5"]
    write_program_report(records.program(command=command), tmp_path, "r")
    saved = json.loads((tmp_path / "r.json").read_text("utf-8"))["program"]["command"]
    assert saved == ["train.py", "--hub_token", "***", "--api-key=***", "db.password=***", "--tokens", "5"]


def test_the_program_s_text_stays_text():
    report = Report(records.renamed(records.program(), "<img src=x>|\x1b"))
    for text in (report.to_html(), report.to_markdown()):
        assert "<img" not in text and "\x1b" not in text
    assert "\x1b" not in str(report)
