"""Build the optional native kernels: one shared library for each vector width that this kind of processor may have.

The libraries use neither Python's nor torch's headers, and are loaded through ctypes. If compiling fails, as it does
where there is no compiler, the package installs without them.
"""

import os
import platform
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "autolayout.implementations.native"
SOURCES = Path(*PACKAGE.split("."), "csrc")
CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.[ch]"))))
FLAGS = ["-std=gnu11", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
if platform.machine().lower() in ("x86_64", "amd64"):
    WIDTHS = {4: [], 8: ["-mavx2", "-mfma"], 16: ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]}
else:
    WIDTHS = {4: []}


class BuildWidths(build_ext):
    """Compiles the files side by side, and keeps each width's object files apart."""

    def build_extension(self, ext):
        compile_files = self.compiler.compile

        def compile_in_parallel(sources, output_dir, **options):
            folder = os.path.join(output_dir, ext.name)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return [files[0] for files in pool.map(lambda file: compile_files([file], folder, **options), sources)]

        self.compiler.compile = compile_in_parallel
        try:
            super().build_extension(ext)
        finally:
            del self.compiler.compile

    def get_export_symbols(self, ext):
        return []  # not a Python module, so it has no init function


setup(
    cmdclass={"build_ext": BuildWidths},
    ext_modules=[
        Extension(
            f"{PACKAGE}._lanes{lanes}",
            sorted(path.as_posix() for path in SOURCES.rglob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
            define_macros=[("LANES", str(lanes)), ("SOURCE_CHECKSUM", f"{CHECKSUM}u")],
            extra_compile_args=FLAGS + instructions,
            libraries=["m"],
            optional=True,
        )
        for lanes, instructions in WIDTHS.items()
    ],
)
