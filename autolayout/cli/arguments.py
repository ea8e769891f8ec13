"""The command line's grammar. A usage error exits with 2."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from typing import NoReturn

from autolayout import __version__
from autolayout.cli.shapes import InputSpec, parse_input
from autolayout.errors import InputError
from autolayout.report.gate import SHARE_DROP
from autolayout.report.wording import printable

_NEEDS_A_MODEL = (
    "input_shape",
    "method",
    "train",
    "amp",
    "device",
    "weights",
    "strategy",
    "budget",
    "compile",
    "plan",
    "tensorboard",
)
_LEAD_WITH_CHANGES = "start the report with what changed since this one"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}\nRun `{self.prog} --help` for the options.\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the parsed arguments. Raises SystemExit after a usage error, `--help` or `--version`."""
    parser = _Parser(
        prog="autolayout",
        description="Find the layout transposes in a PyTorch model and plan them away.",
        epilog="Exit codes: 0 fine, 1 error, 2 usage, 3 a gate failed.",
    )
    parser.add_argument("--version", action="version", version=f"autolayout {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose, add_arguments in (
        ("run", "run a Python program, and optimize its models as it calls them", _run),
        ("profile", "optimize a model, or read a recorded trace, and write a report", _profile),
        ("show", "print a saved report", _show),
        ("check", "gate a saved report; exit with 3 if it fails", _check),
        ("cache", "show the cache of measured plans, or clear it", _cache),
    ):
        add_arguments(commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}."))
    args = parser.parse_args(argv)
    try:
        _check_together(args)
    except InputError as error:
        commands.choices[args.command].error(str(error))
    return args


def _run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--plan-after",
        type=_number("a number of seconds, such as 5", "s"),
        metavar="SECONDS",
        help="how long a kind of call runs unplanned (default: as long as planning would take)",
    )
    add("--strategy", choices=("measured", "channels_last"), help="as for profile")
    add("--out", metavar="DIR", help="the report's folder (default: a new temporary one)")
    add("--name", help="writes NAME.html, NAME.json and NAME.md (default: the program's name)")
    add("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the program, and then its own arguments")


def _profile(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="file.py:name, package.module:name, torchvision:NAME, timm:NAME or hf:NAME (default: a small detector)",
    )
    add(
        "--input-shape",
        action="append",
        type=_input,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="such as 8,3,224,224 or mask=8x128:int64; repeat it for several inputs",
    )
    add("--method", metavar="NAME", help="plan this method of the model, such as decode (default: forward)")
    add("--train", action="store_true", help="plan a training step as well as inference")
    add("--amp", action="store_true", help="run under autocast: bfloat16 on the CPU, float16 on CUDA")
    add("--device", help="cpu, cuda or cuda:N (default: CUDA when there is one)")
    add("--weights", metavar="FILE", help="a .pt or .safetensors checkpoint to load")
    add(
        "--strategy",
        choices=("measured", "channels_last"),
        help="time each layer and race the result (the default), or use channels_last wherever it is legal",
    )
    add(
        "--budget",
        type=_number("a number of seconds, such as 30", "s"),
        metavar="SECONDS",
        help="time to spend measuring",
    )
    add("--compile", action="store_true", help="race the plan under torch.compile too, which can take minutes")
    add("--plan", metavar="REPORT.json", help="apply a saved report's plan without measuring")
    add("--tensorboard", metavar="DIR", help="write the before and after traces for TensorBoard")
    add(
        "--trace",
        metavar="FILE",
        help="read a torch.profiler trace, an Nsight kernel summary (CSV) or a folder of them, and run no model",
    )
    add("--baseline", metavar="OLD.json", help=_LEAD_WITH_CHANGES)
    add("--out", default="reports", metavar="DIR", help="the report's folder (default: reports)")
    add("--name", help="writes NAME.html, NAME.json and NAME.md (default: from the model or the trace)")
    add("-v", "--verbose", action="store_true", help="show autolayout's log on stderr, with tracebacks")


def _show(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", metavar="REPORT.json")
    parser.add_argument("--baseline", metavar="OLD.json", help=_LEAD_WITH_CHANGES)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--steps", action="store_true", help="list the model's layers in run order")
    what.add_argument("--format", choices=("text", "markdown", "html"), default="text", help="default: text")


def _check(parser: argparse.ArgumentParser) -> None:
    add, percent = parser.add_argument, _number("a percentage, such as 5 or 2.5%", "%")
    add("report", metavar="REPORT.json")
    add(
        "--baseline",
        metavar="OLD.json",
        help="fail if a layer gained a transpose, copy, conversion or barrier, or is no longer traced",
    )
    add(
        "--remaining-only",
        action="store_true",
        help="compare only what is left after optimizing, not the transposes that the plan removes",
    )
    add(
        "--max-transpose-share",
        type=percent,
        metavar="PERCENT",
        help="the most of kernel time that transposes may take",
    )
    add(
        "--min-share",
        type=percent,
        metavar="PERCENT",
        help="for the report of `autolayout run`: the least share of convolution calls that must run fast",
    )
    add(
        "--min-speedup",
        type=_number("a ratio, such as 1.2", "x"),
        metavar="RATIO",
        help="fail if the speed-up's whole interval is below this",
    )
    add(
        "--max-slowdown",
        type=percent,
        metavar="PERCENT",
        help="also compare times with the baseline's; the environments must be alike",
    )
    add(
        "--max-share-drop",
        type=percent,
        metavar="POINTS",
        help=f"how far a program's share may fall below the baseline's (default: {SHARE_DROP:g})",
    )
    add(
        "--allow-skipped",
        action="store_true",
        help="pass although part of the baseline cannot be compared, as on another processor",
    )


def _cache(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove its entries, and no other file in its folder")


def _check_together(args: argparse.Namespace) -> None:
    """Raise InputError for an empty value, or for flags that contradict each other."""
    for key, value in vars(args).items():
        # An unset shell variable must not quietly switch a gate off.
        if value == "":
            raise InputError(f"{_spelling(key)} is empty")
    if args.command == "run":
        args.program = args.program[args.program[:1] == ["--"] :]
        if not args.program:
            raise InputError("name the script to run, or -m and a module")
    if args.command == "check" and not args.baseline:
        for key in ("max_slowdown", "max_share_drop"):
            if vars(args)[key] is not None:
                raise InputError(f"{_spelling(key)} needs --baseline")
        if args.remaining_only and args.max_transpose_share is None and args.min_speedup is None:
            raise InputError("--remaining-only needs --baseline")
    if args.command == "show" and args.steps and args.baseline:
        raise InputError("--steps lists one report's layers, so it does not take --baseline")
    if args.command != "profile":
        return
    given = [key for key in ("model", *_NEEDS_A_MODEL) if vars(args)[key] is not None and vars(args)[key] is not False]
    if args.trace and given:
        flags = ", ".join(map(_spelling, given))
        raise InputError(f"--trace reads a recording and runs no model, so it does not take {flags}")
    names = [spec.name for spec in args.input_shape or [] if spec.name]
    if len(names) > len(set(names)):
        raise InputError(f"--input-shape names '{max(names, key=names.count)}' more than once")


def _spelling(key: str) -> str:
    """Return an argument's name as the usage line spells it."""
    if key in ("model", "report"):
        return key.upper()
    return "--" + key.replace("_", "-")


def _input(text: str) -> InputSpec:
    try:
        return parse_input(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _number(expected: str, unit: str) -> Callable[[str], float]:
    """Return a parser for a finite number from 0, which may be followed by its unit."""

    def convert(text: str) -> float:
        try:
            value = float(text.strip().lower().removesuffix(unit))
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise argparse.ArgumentTypeError(f"'{text}' is not {expected}")
        return value

    return convert
