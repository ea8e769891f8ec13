"""Install a wheel or a source archive into a temporary folder, and run `autolayout profile` from there.

The Python that runs this needs pip and autolayout's dependencies, and is left unchanged.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def install(archive, target, with_compiler):
    environment = dict(os.environ, PIP_ROOT_USER_ACTION="ignore")
    if not with_compiler:
        environment.pop("CC", None)
        environment["PATH"] = str(target)  # which holds no program
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir", "--no-compile"]
    subprocess.run([*pip, "--target", target, archive], env=environment, check=True)


def profile(target):
    """Return the report of the built-in model, from the installation in ``target``."""
    environment = dict(os.environ, PYTHONPATH=str(target), AUTOLAYOUT_CACHE="0", AUTOLAYOUT_STRICT="1")

    def run(*command):
        return subprocess.check_output(command, cwd=target.parent, env=environment, text=True)

    imported = Path(run(sys.executable, "-c", "import autolayout; print(autolayout.__file__)").strip())
    if target not in imported.parents:
        sys.exit(f"another copy of autolayout was imported: {imported}")
    run(shutil.which("autolayout", path=target / "bin"), "profile", "--strategy", "channels_last", "--out", "out")
    return json.loads((target.parent / "out" / "detector.json").read_text(encoding="utf-8"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--no-compiler", action="store_true", help="hide every compiler, and expect no kernels")
    options = parser.parse_args()
    os.environ.pop("AUTOLAYOUT_NATIVE", None)
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder).resolve() / "installed"
        install(options.archive, target, with_compiler=not options.no_compiler)
        report = profile(target)
    used = {layer["implementation"] for layer in report["plan"]["layers"]}
    expected = "packed_conv" if options.no_compiler else "native_conv"
    if expected not in used:
        sys.exit(f"{options.archive.name} ran no {expected}, only {used}")
    print(f"{options.archive.name} ran {expected} under Python {sys.version.split()[0]}")


if __name__ == "__main__":
    main()
