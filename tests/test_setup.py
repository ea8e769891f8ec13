"""setup.py builds the right wheel, or fails. One short C file stands in for the kernels."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NATIVE = "autolayout/implementations/native"

needs_compiler = pytest.mark.skipif(shutil.which("cc") is None, reason="there is no C compiler")


@pytest.fixture
def project(tmp_path):
    (tmp_path / NATIVE / "csrc").mkdir(parents=True)
    (tmp_path / NATIVE / "csrc/kernel.c").write_text("int lanes(void) { return LANES; }\n")
    for name in ("setup.py", "pyproject.toml", "README.md", "autolayout/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def build(project, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "CC" and "AUTOLAYOUT" not in name}
    command = [sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"]
    return subprocess.run(command, cwd=project, env=inherited | variables, capture_output=True, text=True)


def build_wheel(project, **variables):
    """Return the wheel's tag, and the names of its files in the kernels' folder."""
    result = build(project, **variables)
    assert result.returncode == 0, result.stderr
    (wheel,) = project.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {Path(name).name for name in archive.namelist() if Path(name).parent == Path(NATIVE)}
    wheel.unlink()
    return wheel.stem.split("-", 2)[2], names


@needs_compiler
def test_a_wheel_serves_every_python_and_holds_nothing_of_an_earlier_build(project):
    (project / NATIVE / "removed.py").touch()
    assert "removed.py" in build_wheel(project)[1]
    (project / NATIVE / "removed.py").unlink()
    tag, names = build_wheel(project)
    assert tag.startswith("py3-none-") and tag != "py3-none-any"
    assert names == {f"_lanes{lanes}.so" for lanes in ((4, 8, 16) if tag.endswith("x86_64") else (4,))}


@pytest.mark.parametrize(
    "variables", [{"PATH": "no-such-folder"}, {"CC": "false"}, {"AUTOLAYOUT_NATIVE": "0"}], ids=str
)
def test_without_a_compiler_the_wheel_names_no_platform(project, variables):
    assert build_wheel(project, **variables) == ("py3-none-any", set())


@needs_compiler
def test_one_width_that_fails_to_compile_is_an_error(project):
    (project / NATIVE / "csrc/broken.c").write_text("#if LANES == 4\n#error broken kernel\n#endif\n")
    result = build(project)
    assert result.returncode != 0 and not list(project.glob("dist/*.whl"))
    assert "broken kernel" in result.stderr and "AUTOLAYOUT_NATIVE=0" in result.stderr


def test_a_release_never_goes_without_its_kernels(project):
    (project / NATIVE / "csrc/broken.c").write_text("#error broken kernel\n")
    result = build(project, AUTOLAYOUT_PLATFORM="win_amd64", AUTOLAYOUT_NATIVE="0")
    assert result.returncode != 0 and not list(project.glob("dist/*.whl"))
    assert "failed to compile for win_amd64" in result.stderr


def test_an_unknown_platform_is_refused(project):
    result = build(project, AUTOLAYOUT_PLATFORM="linux")
    assert result.returncode != 0 and "must be one of manylinux_2_28_x86_64" in result.stderr
