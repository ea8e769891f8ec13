"""`autolayout run`: run a program as Python would, optimize its models as it calls them, and write a report."""

from __future__ import annotations

import argparse
import atexit
import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import tempfile
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autolayout.errors import InputError
from autolayout.report import check_writable
from autolayout.report.program import program_summary, write_program_report


class _AfterImport:
    """Calls a function once a package has been imported.

    torch reads ``OMP_NUM_THREADS`` and its like as it is imported, so the program must be the one that imports it.
    """

    def __init__(self, package: str, then: Callable[[], None]) -> None:
        self.package, self.then, self.is_searching = package, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self.package or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                del spec.loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                self.then()

            spec.loader.exec_module = exec_module
        return spec


class _Run:
    """One run of a program, from its start to its report."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.start, self.pid = args, time.perf_counter(), os.getpid()
        self.exit_code = 0
        self.models: Any = None
        first = args.program[0]
        self.name = args.name or (first if args.module else Path(first).resolve().stem)
        if (rank := os.environ.get("RANK", "0")) != "0":
            self.name += f"-rank{rank}"
        self.folder = None if args.out is None else Path(args.out).expanduser().absolute()
        if self.folder is not None:
            check_writable(self.folder / self.name)

    def attach(self) -> None:
        from autolayout.cli.program_models import ProgramModels

        self.models = ProgramModels(self.args.strategy, self.args.plan_after)

    def report(self) -> None:
        if os.getpid() != self.pid:  # a process that the program forked
            return
        found: dict[str, Any] = {"environment": {}, "program": {"convolution_calls": {"optimized": 0, "total": 0}}}
        if self.models is not None:
            found = self.models.finish()
        command = ["-m"] * self.args.module + self.args.program
        found["program"].update(command=command, exit_code=self.exit_code, seconds=time.perf_counter() - self.start)
        path = None
        try:
            path = write_program_report(found, self.folder or Path(tempfile.mkdtemp(prefix="autolayout-")), self.name)
        except (InputError, OSError) as error:
            print(f"autolayout: the report was not written: {error}", file=sys.stderr)
        print(program_summary(found, path), file=sys.stderr)


def _execute(program: list[str], is_module: bool) -> None:
    """Run a script, a folder or a module as ``__main__``."""
    first, main = program[0], types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"], sys.argv = main, list(program)
    is_folder = not is_module and pkgutil.get_importer(first) is not None
    if not getattr(sys.flags, "safe_path", False):
        folder = os.path.abspath(first) if is_folder else os.path.dirname(os.path.realpath(first))
        sys.path[0] = os.getcwd() if is_module else folder
    if is_module or is_folder:
        runpy._run_module_as_main(first if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    path = os.path.abspath(first)
    vars(main).update(__file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def prepare(args: argparse.Namespace) -> Callable[[], int]:
    """Return the function that runs the program. Raises InputError if it cannot start."""
    if not args.module and not os.path.exists(args.program[0]):
        raise InputError(f"cannot run {args.program[0]}: there is no such file")
    run = _Run(args)

    def start() -> int:
        atexit.register(run.report)  # the first, so it runs after the program's own handlers and threads
        if "torch" in sys.modules:
            run.attach()
        else:
            sys.meta_path.insert(0, _AfterImport("torch", run.attach))
        try:
            _execute(args.program, args.module)
        except SystemExit as stop:
            run.exit_code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
            raise
        except BaseException as error:
            run.exit_code = 130 if isinstance(error, KeyboardInterrupt) else 1
            _show_without_our_frames(error)
            raise  # so that Python ends as it would have, after Ctrl-C by the signal
        return 0

    return start


def _show_without_our_frames(error: BaseException) -> None:
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
    sys.excepthook = lambda *_: None
