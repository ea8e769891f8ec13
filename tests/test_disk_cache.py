"""The files of the cache: where they go, how they fail, and what may be removed."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from autolayout import disk_cache
from autolayout.cli import main
from autolayout.disk_cache import LAYER, PLAN, digest

A, B = digest("a"), digest("b")


@pytest.mark.skipif(sys.platform != "linux", reason="the folders are Linux's")
def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("AUTOLAYOUT_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    for base, expected in (("relative", tmp_path / ".cache"), (tmp_path / "other", tmp_path / "other")):
        monkeypatch.setenv("XDG_CACHE_HOME", str(base))
        assert disk_cache.folder() == expected / "autolayout"


def test_nothing_is_written_when_it_is_off(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    disk_cache.write([1], PLAN, A)
    assert disk_cache.read(PLAN, A) is None and not list(tmp_path.iterdir())
    assert main(["cache", "--clear"]) == 0 and "is off" in capsys.readouterr().out


def test_a_key_does_not_depend_on_addresses():
    first, second = object(), object()
    assert digest(first) == digest(second) != A


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace(b"12.5", b"13.5"),
        lambda text: b"",
        lambda text: b"null",
        lambda text: b"\xff\xfe\xfd",
        lambda text: b"[" * 100_000,
    ],
)
def test_a_damaged_entry_is_ignored_and_replaced(cache, damage):
    disk_cache.write({"time": 12.5}, PLAN, A, B)
    (path,) = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert disk_cache.read(PLAN, A, B) is None
    disk_cache.write({"time": 1}, PLAN, A, B)
    assert disk_cache.read(PLAN, A, B) == {"time": 1} and disk_cache.has(PLAN, A) and not disk_cache.has(PLAN, B)


def test_an_entry_under_another_name_is_ignored(cache):
    disk_cache.write([1], PLAN, A)
    (path,) = cache.iterdir()
    path.rename(path.with_name(path.name.replace(A, B)))
    assert disk_cache.read(PLAN, B) is None


def test_a_folder_that_cannot_be_made_costs_nothing(cache):
    cache.write_text("a file")
    disk_cache.write([1], PLAN, A)
    disk_cache.trim()
    assert disk_cache.read(PLAN, A) is None and not disk_cache.has(PLAN, A) and cache.read_text() == "a file"


def test_readers_see_whole_entries_while_others_write(cache):
    def write_and_read(number):
        disk_cache.write([number] * 5000, PLAN, A)
        return len(set(disk_cache.read(PLAN, A)))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) == {1}
    (path,) = cache.iterdir()
    assert json.loads(path.read_text())


def test_the_least_recently_used_entries_make_way(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", 2 * 4096)
    for number in range(4):
        disk_cache.write([number], LAYER, digest(number))
        os.utime(disk_cache.entries()[0].path, (number, number))
    disk_cache.read(LAYER, digest(0))
    disk_cache.trim()
    assert [disk_cache.read(LAYER, digest(number)) for number in range(4)] == [[0], None, None, [3]]


def test_the_command_shows_and_clears_only_our_entries(cache, capsys):
    for kind, key in ((PLAN, A), (LAYER, A), (LAYER, B)):
        disk_cache.write([1], kind, key)
    (cache / f"autolayout-plan-{B}.json.0badf00d.tmp").write_text("left by a writer that was killed")
    (cache / f"autolayout-plan-{B}.json").mkdir()
    theirs = {cache / name for name in ("thesis.json", "autolayout-plan-mine.json", f"autolayout-plan-{B}.json/a")}
    for path in theirs:
        path.write_text("{}")
    assert main(["cache"]) == 0
    assert f"{cache} holds 1 plan and 2 layers, in 0.0 of at most 64 MiB" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert {path for path in cache.rglob("*") if path.is_file()} == theirs
