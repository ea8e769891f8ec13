"""The other tests here skip themselves without the library, so this one fails where it should have been there."""

import os
import shutil

import pytest

from autolayout.implementations.native import library


def test_the_library_is_built_wherever_there_is_a_compiler():
    if not os.environ.get(library.OVERRIDE) and shutil.which("cc") is None:
        pytest.skip("there is no C compiler")
    assert library.why_unavailable() is None and library.lanes() in (4, 8, 16)


def test_a_file_that_is_no_library_gives_a_reason(tmp_path, monkeypatch):
    (tmp_path / "broken.so").write_text("not a library")
    monkeypatch.setenv(library.OVERRIDE, str(tmp_path / "broken.so"))
    with pytest.raises(library.Unavailable, match="did not load"):
        library.load.__wrapped__()


def test_a_build_of_other_sources_is_refused(tmp_path, monkeypatch):
    if library.why_unavailable() or not library.load().al_source_checksum():
        pytest.skip("only an installed build knows its sources")
    (tmp_path / "newer.c").write_text("// changed since the build")
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    with pytest.raises(library.Unavailable, match="other sources"):
        library.load.__wrapped__()
