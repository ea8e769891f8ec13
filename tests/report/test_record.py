import copy
import json
import os
import pickle
import re

import pytest

from autolayout.errors import InputError
from autolayout.report import Report, check_writable, files
from tests.report import records


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_keys_read_as_attributes_and_survive_pickle_and_deepcopy():
    report = Report(records.optimized())
    for twin in (report, pickle.loads(pickle.dumps(report)), copy.deepcopy(report)):
        assert twin.data == records.optimized()
        assert twin.speedup["vs_original"]["median"] == 1.5
        assert not hasattr(twin, "speed")


@pytest.mark.parametrize("suffix", ["", ".html", ".json", ".md"])
def test_save_writes_all_three_files_whichever_is_named(tmp_path, suffix):
    folder = tmp_path / "mes modèles" / "new"
    assert Report(records.optimized()).save(folder / f"net.a1{suffix}") == folder / "net.a1.html"
    assert sorted(contents(folder)) == ["net.a1.html", "net.a1.json", "net.a1.md"]
    assert Report.load(folder / "net.a1.json").data == records.optimized()


def test_an_infinite_cost_is_saved_as_null(tmp_path):
    data = records.optimized()
    data["plan"]["layers"][0]["cost_us"]["channels_last"] = float("inf")
    Report(data).save(tmp_path / "r")
    assert Report.load(tmp_path / "r.json").plan["layers"][0]["cost_us"]["channels_last"] is None


@pytest.mark.parametrize("previous", [True, False])
@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("failing_call", [1, 2, 3])
def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path, monkeypatch, previous, error, failing_call):
    if previous:
        Report(records.traced()).save(tmp_path / "r")
    before, replace, calls = contents(tmp_path), os.replace, []

    def flaky(source, target):
        calls.append(target)
        if len(calls) == failing_call:
            raise error
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises((InputError, KeyboardInterrupt)):
        Report(records.optimized()).save(tmp_path / "r")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.json", b'{"channels": 8}'),
        ("r.json", b'{"format": 1, "kind": "dataset"}'),
        ("r.json", b"\xff\xfe\x00"),
        ("r.md", b"## autolayout: my notes\n"),
        ("r.md", b"## autolayout: `optimize` is what we use\n"),
        ("r.html", b"<!DOCTYPE html><title>Home</title>"),
    ],
)
def test_a_file_that_is_no_report_is_never_replaced(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    for write in (check_writable, Report(records.optimized()).save):
        with pytest.raises(InputError, match=f"{name}: it exists and is not a report"):
            write(tmp_path / "r.html")
    assert contents(tmp_path) == {name: content}


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text[:3000].encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: b"",
    ],
    ids=["cut short", "UTF-16", "byte-order mark", "empty"],
)
def test_a_damaged_or_resaved_report_is_replaced(tmp_path, resave):
    Report(records.optimized()).save(tmp_path / "r")
    for path in tmp_path.iterdir():
        path.write_bytes(resave(path.read_text("utf-8")))
    Report(records.traced()).save(tmp_path / "r")
    assert Report.load(tmp_path / "r.json").kind == "trace"


@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize("make", [records.optimized, records.traced, records.program])
def test_a_large_file_is_parsed_only_if_it_starts_like_a_report(tmp_path, monkeypatch, make, sort_keys):
    monkeypatch.setattr(files, "_HEAD_BYTES", 200)
    (tmp_path / "r.json").write_text(json.dumps(make(), sort_keys=sort_keys, indent=2))
    assert Report.load(tmp_path / "r.json").data == make()
    (tmp_path / "r.json").write_text(json.dumps({"format": 1, "events": [{}] * 100}))
    monkeypatch.setattr(json, "loads", lambda _: pytest.fail("it was parsed"))
    with pytest.raises(InputError, match="not an autolayout report"):
        Report.load(tmp_path / "r.json")


def test_check_writable_leaves_nothing_behind(tmp_path):
    check_writable(tmp_path / "a" / "b" / "r.html")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("path", "cause"),
    [("file/sub/r", "is a file"), ("taken", "not a file"), ("new/" + "x" * 300, "too long"), ("new/", "no file name")],
)
def test_check_writable_refuses_what_save_would(tmp_path, path, cause):
    (tmp_path / "file").touch()
    (tmp_path / "taken.md").mkdir()
    with pytest.raises(InputError, match=cause):
        check_writable(f"{tmp_path}/{path}")
    assert sorted(os.listdir(tmp_path)) == ["file", "taken.md"]
    with pytest.raises(InputError):
        Report(records.optimized()).save(f"{tmp_path}/{path}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("indent", [None, 4, "\t"])
def test_a_resaved_report_reads_the_same(tmp_path, encoding, indent):
    data = records.optimized(("tête", "corps"))
    text = json.dumps(data, indent=indent, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "r.json").write_bytes(text.encode(encoding))
    assert Report.load(tmp_path / "r.json").data == data


def edited(**changes):
    return json.dumps({**records.optimized(), **changes}).encode()


BAD = {
    "is empty": b" \n",
    "truncated": edited()[:500],
    "not UTF-8": b'{"format": "\xff\xfe"}',
    "nested too deeply": b"[" * 200_000,
    "no format number": b"[1, 2]",
    "profile --trace": b'{"traceEvents": []}',
    "format 2, newer": b'{"format": 2}',
    "environment is missing": b'{"format": 1}',
    "before should be an object": edited(before=[]),
    "before.measured should be true or false": edited(before={"measured": "false"}),
    "lacks kernels": edited(before={"measured": True}),
    "kind should be one of": edited(kind=["trace"]),
    "steps[0].name should be text": edited(steps=[{"name": 3}]),
    "vs_original.median should be a number": edited(speedup={"vs_original": records.ratio(float("nan"))}),
}


@pytest.mark.parametrize("cause", BAD)
def test_load_names_the_file_and_the_cause(tmp_path, cause):
    (tmp_path / "bad.json").write_bytes(BAD[cause])
    with pytest.raises(InputError, match=r"bad\.json.*" + re.escape(cause)):
        Report.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("name", "cause"), [("absent.json", "No such file"), ("r.html", "JSON beside"), ("", "cannot read")]
)
def test_load_refuses_the_wrong_path(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        Report.load(tmp_path / name)
