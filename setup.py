"""Build the native kernels: one shared library for each vector width that the processor may have.

The libraries use neither Python's nor torch's headers and are loaded through ctypes, so a wheel is tagged `py3-none`.

- A release wheel sets AUTOLAYOUT_PLATFORM to a key of PLATFORMS. Zig's Clang then compiles for it, on any machine.
- A source install uses this machine's compiler. If it has none, or AUTOLAYOUT_NATIVE is 0, the kernels are left out and
  the wheel is tagged `py3-none-any`.

Kernels that fail to compile are an error in both cases, so a wheel that names a platform always has them.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

PACKAGE = "autolayout.implementations.native"
SOURCES = Path(*PACKAGE.split("."), "csrc")
FLAGS = ["-std=gnu11", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
X86_WIDTHS = {4: [], 8: ["-mavx2", "-mfma"], 16: ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]}

ZIG = "ziglang==0.16.0"  # pinned, so that warnings can be errors
PLATFORMS = {  # a wheel's platform tag, and Zig's name for it
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "win_amd64": "x86_64-windows-gnu",
}
RELEASE_PLATFORM = os.environ.get("AUTOLAYOUT_PLATFORM")
PLATFORM = RELEASE_PLATFORM or sysconfig.get_platform()
WINDOWS = PLATFORM.startswith("win")
WIDTHS = X86_WIDTHS if PLATFORM.endswith(("x86_64", "amd64")) else {4: []}
LIBRARIES = [] if WINDOWS else ["-lm"]
if not WINDOWS:
    FLAGS.append("-fPIC")
if RELEASE_PLATFORM:
    X86_WIDTHS[16].append("-mevex512")  # which Clang's own driver implies, and Zig's does not


def works(compiler: list[str]) -> bool:
    """Return whether this command can build a library that uses vector extensions, which MSVC lacks."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text("#include <string.h>\nfloat __attribute__((vector_size(16))) vector;\n")
        command = [*compiler, *FLAGS, "-shared", "-o", str(source.with_suffix(".so")), str(source), *LIBRARIES]
        try:
            return subprocess.run(command, capture_output=True).returncode == 0
        except OSError:
            return False


def find_compiler() -> list[str] | None:
    """Return the command that compiles the kernels, or None if they are to be left out."""
    if RELEASE_PLATFORM is not None:
        if RELEASE_PLATFORM not in PLATFORMS:
            sys.exit(f"AUTOLAYOUT_PLATFORM is {RELEASE_PLATFORM!r}, and must be one of {', '.join(PLATFORMS)}")
        return [sys.executable, "-m", "ziglang", "cc", "-target", PLATFORMS[PLATFORM], "-Wall", "-Wextra", "-Werror"]
    if os.environ.get("AUTOLAYOUT_NATIVE") == "0":
        return None
    if chosen := os.environ.get("CC"):
        candidates = [[chosen] if shutil.which(chosen) else shlex.split(chosen)]
    elif WINDOWS:
        candidates = [["clang"]]  # GCC does not align the stack for AVX there
    else:
        candidates = [["cc"], ["gcc"], ["clang"]]
    for compiler in candidates:
        if works(compiler):
            return [*compiler, *shlex.split(os.environ.get("CFLAGS", "")), *shlex.split(os.environ.get("LDFLAGS", ""))]
    print("warning: found no working C compiler, so autolayout is built without its CPU kernels", file=sys.stderr)
    return None


COMPILER = find_compiler()


def run_compiler(*arguments: str) -> None:
    if subprocess.run([*COMPILER, *arguments]).returncode != 0:
        advice = "" if RELEASE_PLATFORM else "; set CC to another compiler, or AUTOLAYOUT_NATIVE=0 to go without"
        raise CompileError(f"the CPU kernels failed to compile for {PLATFORM}{advice}")


class BuildKernels(build_ext):
    """Builds each width as a plain shared library, and compiles its files side by side."""

    def get_ext_filename(self, name):
        return os.path.join(*name.split(".")) + (".dll" if WINDOWS else ".so")

    def build_extension(self, ext):
        checksum = zlib.crc32(b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.[ch]"))))
        flags = [*FLAGS, *ext.extra_compile_args, f"-DSOURCE_CHECKSUM={checksum}u"]
        destination = Path(self.get_ext_fullpath(ext.name))
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = [os.path.join(folder, f"{number}.o") for number in range(len(ext.sources))]
            list(pool.map(lambda source, out: run_compiler(*flags, "-c", "-o", out, source), ext.sources, objects))
            # Linked without the width's flags, for each of which Zig would build its C runtime again. The library is
            # then copied, because Windows linkers leave other files beside it.
            library = os.path.join(folder, destination.name)
            run_compiler(*FLAGS, "-shared", "-o", library, *objects, *LIBRARIES)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, destination)


class BuildWheel(bdist_wheel):
    """Tags the wheel for every Python, and keeps the files of earlier builds out of it."""

    def run(self):
        shutil.rmtree(Path(self.get_finalized_command("build").build_lib, "autolayout"), ignore_errors=True)
        super().run()

    def get_tag(self):
        return "py3", "none", RELEASE_PLATFORM or super().get_tag()[2]


kernels = [
    Extension(
        f"{PACKAGE}._lanes{lanes}",
        sorted(path.as_posix() for path in SOURCES.rglob("*.c")),
        extra_compile_args=[f"-DLANES={lanes}", *instructions],
    )
    for lanes, instructions in WIDTHS.items()
]
setup(
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": BuildWheel},
    ext_modules=kernels if COMPILER else [],
    setup_requires=[ZIG] if RELEASE_PLATFORM else [],
)
