"""The other tests here skip themselves without the library, so this one fails where it should have been there."""

import os
import re
import shutil

import pytest

from autolayout.implementations.native import abi, library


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


@pytest.mark.parametrize("name", ["al_size_of_Conv", "al_value_of_MOST_TILES"])
def test_a_build_that_disagrees_about_a_size_or_a_limit_is_refused(name, monkeypatch):
    if library.why_unavailable():
        pytest.skip(library.why_unavailable())
    monkeypatch.setitem(abi.EXPECTED, name, abi.EXPECTED[name] + 8)
    with pytest.raises(library.Unavailable, match=name):
        library.load.__wrapped__()


def test_each_struct_has_the_fields_of_the_c_in_their_order():
    source = re.sub("//.*", "", "".join(path.read_text() for path in library._SOURCES.rglob("*.[ch]")))
    source = re.sub(r"union {\s*struct {[^}]*};([^}]*)};", r"\1", source)  # other names for an array's items
    structs = re.findall(r"typedef struct {([^}]*)} (\w+);", source)
    bodies = {name: body for body, name in structs}
    assert len(bodies) == len(structs), "two structs have one name"
    names = re.findall(r"^EXPORT_SIZE\((\w+)\)", source, re.MULTILINE)
    assert {f"al_size_of_{name}" for name in names} == {name for name in abi.EXPECTED if "size_of" in name}
    for name in names:
        body = re.sub(r"\(\*(\w+)\)\(.*\)", r"\1", bodies[name])  # a pointer to a function
        body = re.sub(r"\[.*\]", "", body)  # an array
        assert [field.rstrip("_") for field, _ in getattr(abi, name)._fields_] == re.findall(r"(\w+)[,;]", body)


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError):
        abi.Interleave(pixels=1, chanels=2)
