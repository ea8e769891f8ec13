"""The shape of a format-1 report, as data, and the one function that checks a record against it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from autolayout.errors import InputError

FORMAT = 1
Record = dict[str, Any]


@dataclass(frozen=True)
class _Optional:
    """A value that may be null or absent, and then reads as `default`."""

    shape: Any
    default: Any = None


@dataclass(frozen=True)
class _ByName:
    """An object with any keys."""

    shape: Any


@dataclass(frozen=True)
class _Signed:
    """A number that may be below 0."""

    kind: type


def _list(shape: Any) -> _Optional:
    return _Optional([shape], [])


# A shape is a type, a tuple of allowed strings, [item shape], {key: shape}, or one of the classes above.
_TEXT = _Optional(str, "")
_TIME = _Optional(float)
_COUNT = _Optional(int)
_STAT = {"count": int, "time_us": float}
_STATS = _Optional(_ByName(_STAT), {})
_DIMENSIONS = _Optional([int])
_SOURCE = _Optional({"file": _TEXT, "line": _COUNT, "code": _TEXT})
_BLAME = {"module": _TEXT, "source": _SOURCE, "reason": _TEXT, "suggestion": _TEXT}
_CONVERSION = {**_BLAME, "op": _TEXT, "to": _TEXT, "shape": _DIMENSIONS}
_RATIO = {"median": float, "low": float, "high": float}
_SPEEDUP = _Optional({
    "vs_original": _RATIO,
    "vs_one_liner": _Optional(_RATIO),
    "one_liner_error": _TEXT,
    "rounds": _COUNT,
    "times_us": _Optional({"original": _TIME, "one_liner": _TIME, "torch_compile": _TIME, "autolayout": _TIME}, {}),
})  # fmt: skip
_PROFILE = {
    "measured": bool,
    "reason": _TEXT,
    "kernels": _Optional(_STAT),
    "transposes": _Optional({**_STAT, **{f"by_{x}": _STATS for x in ("kernel", "op", "phase", "shape", "module")}}),
    "copies": _Optional({**_STAT, "by_module": _STATS}),
    "other_layout": _Optional({**_STAT, "by_kernel": _STATS}),
}
_LAYER = {
    "id": str, "mode": str, "module": _TEXT, "ops": _list(str), "source": _SOURCE, "inputs": _list(str),
    "shape": _DIMENSIONS, "layout": str, "implementation": _TEXT, "tuning": _TEXT, "region": _COUNT,
    "time_us": _TIME, "transposes": _Optional(_STAT), "reason": _TEXT,
    "cost_us": _Optional({"original": _TIME, "channels_last": _TIME}, {}),
    "candidates": _list({"implementation": str, "layout": _TEXT, "time_us": _TIME, "unavailable": _TEXT}),
}  # fmt: skip
_SECTIONS = {
    "layers": _list(_LAYER),
    "regions": _list(
        {"id": int, "mode": str, "layers": _list(str), "transposes_removed": _Optional(_STAT), "reason": _TEXT}
    ),
    "conversions": _list(
        {**_CONVERSION, "mode": str, "producer": _Optional(str), "consumer": _Optional(str), "time_us": _TIME}
    ),
    "implementations": _list({"name": str, "mode": str, "layers": int, "reason": _TEXT}),
    "code": _list({"graph": _TEXT, "mode": str, "module": _TEXT, "code": str}),
}
SECTIONS = tuple(_SECTIONS)  # the lists that describe a plan
_METHOD = _Optional(str, "forward")
_VERDICT = {
    "applied": bool,
    "reason": _TEXT,
    "speedup": _SPEEDUP,
    "second_size": _Optional({"inputs": _list(str), "reason": _TEXT, "speedup": _SPEEDUP}),
    "sample_size_only": _Optional(bool, False),
    "compiled": _Optional(str),
    "from_cache": _Optional(bool, False),
    "unchecked": _list(str),
}
_STRUCTURE = _Optional({
    "barriers": _list({**_BLAME, "op": _TEXT}),
    "untraced": _list({**_BLAME, "type": _TEXT, "time_us": _TIME}),
    "conversions": _list(_CONVERSION),
})  # fmt: skip
_TONE = _Optional(("good", "plain", "warning"), "plain")
_CHANGES = _Optional({
    "headline": str,
    "tone": _TONE,
    "figures": _list({"label": str, "old": str, "new": str, "tone": _TONE}),
    "regressions": _list({"message": str, "layer": _TEXT, "source": _SOURCE, "suggestion": _TEXT}),
    "notes": _list(str),
})  # fmt: skip
_CALL = {
    **_VERDICT,
    "method": _METHOD,
    "mode": str,
    "inputs": _list(str),
    "autocast": _TEXT,
    "count": _Optional(int, 1),
    "convolutions": _COUNT,
    "convolutions_in_graph": _COUNT,
    "untraced": _list(str),
    "structure": _STRUCTURE,
    "details": _Optional(_SECTIONS),
}
_PLAN = {
    **_SECTIONS,
    "strategy": _TEXT,
    "applied": bool,
    "reason": _TEXT,
    "seconds": _TIME,
    "cached_weight_bytes": _COUNT,
    "modes": _Optional(_ByName(_VERDICT), {}),
    "calls": _list(_CALL),
    "unavailable": _list({"name": str, "reason": _TEXT}),
}
_ENVIRONMENT = {
    "device": _TEXT, "device_name": _TEXT, "torch": _TEXT, "threads": _COUNT, "dtype": _TEXT, "autocast": _TEXT,
    "libraries": _Optional(dict, {}), "cudnn": _Optional(dict, {}),
}  # fmt: skip
_REPORT = {
    "kind": _Optional(("optimize", "profile", "trace"), "optimize"),
    "command": _TEXT,
    "model": _Optional({
        "name": _Optional(str, "model"), "method": _METHOD, "parameters": _COUNT, "inputs": _list(str),
        "convolutions": _COUNT, "convolutions_in_graph": _COUNT,
    }, {}),
    "mode": _Optional(("inference", "training")),
    "environment": _ENVIRONMENT,
    "before": _PROFILE,
    "after": _Optional(_PROFILE),
    "speedup": _SPEEDUP,
    "trace": _Optional({
        "files": _list({
            "name": str, "rank": _COUNT, "device_name": _TEXT,
            "kernels": _Optional(_STAT), "transposes": _Optional(_STAT),
        }),
        "advice": _list(str),
    }),
    "structure": _STRUCTURE,
    "changes": _CHANGES,
    "steps": _list({
        "name": str, "type": _TEXT, "inputs": _list(str), "outputs": _list(str),
        "parameters": _COUNT, "layout": _TEXT, "time_us": _TIME,
    }),
    "plan": _Optional(_PLAN),
}  # fmt: skip
_CONVOLUTION_CALLS = {"optimized": int, "total": int}
_KIND_OF_CALL = {
    "method": _METHOD, "description": _TEXT, "calls": int, "optimized_calls": int, "seconds": _TIME,
    "speedup": _Optional(float), "planning_seconds": _TIME, "reason": _TEXT,
}  # fmt: skip
_PROGRAM_REPORT = {
    "kind": ("program",),
    "changes": _CHANGES,
    "environment": _Optional(_ENVIRONMENT, {}),
    "program": {
        "command": _list(str),
        "exit_code": _Optional(_Signed(int)),
        "seconds": _TIME,
        "planning_seconds": _Optional(float, 0.0),
        "saved_seconds": _Optional(_Signed(float)),
        "convolution_calls": _CONVOLUTION_CALLS,
        "models": _list({
            "name": str,
            "convolution_calls": _CONVOLUTION_CALLS,
            "kinds": _list(_KIND_OF_CALL),
            "untraced": _list({"module": _TEXT, "reason": _TEXT, "source": _TEXT}),
        }),
    },
}  # fmt: skip
_NOUNS = {
    str: "text", bool: "true or false", int: "a whole number from 0", float: "a number from 0",
    dict: "an object", list: "a list",
}  # fmt: skip


def complete(data: Any) -> Record:
    """Return a copy of a report with every optional key present, as the renderers and the gate expect it.

    Unknown keys are kept.

    Raises:
        InputError: A value is missing or of the wrong type. The message names the first one.
    """
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise InputError("not an autolayout report: it has no format number")
    if version > FORMAT:
        raise InputError(
            f"the report has format {version}, newer than this release reads ({FORMAT}); upgrade autolayout"
        )
    if data.get("kind") == "program" or ("program" in data and "before" not in data):
        return _complete_program(data)
    report: Record = _conform(data, _REPORT, "")
    for side in ("before", "after"):
        profile = report[side]
        if profile and not profile["measured"]:
            # Zeros beside `measured: false` must never be shown or gated as figures.
            profile.update(kernels=None, transposes=None, copies=None, other_layout=None)
        elif profile and not (profile["kernels"] and profile["transposes"]):
            raise _damaged(f"{side} is marked as measured but lacks kernels or transposes")
    return report


def _complete_program(data: Record) -> Record:
    report: Record = _conform(data, _PROGRAM_REPORT, "")
    counts = report["program"]["convolution_calls"]
    if counts["optimized"] > counts["total"]:
        raise _damaged("program.convolution_calls has more optimized calls than calls")
    return report


def _conform(value: Any, shape: Any, where: str) -> Any:
    """Return a value with its defaults filled in. `where` is its path in the report, for an error."""
    if isinstance(shape, _Optional):
        if value is None or (shape.shape is float and isinstance(value, float) and not math.isfinite(value)):
            value = shape.default
        if value is None:
            return None
        return _conform(value, shape.shape, where)
    if isinstance(shape, _Signed):
        _expect(abs(value) if type(value) in (int, float) else value, shape.kind, where)
        return value
    if isinstance(shape, _ByName):
        _expect(value, dict, where)
        return {key: _conform(item, shape.shape, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(shape, dict):
        _expect(value, dict, where)
        known = {key: _conform(value.get(key), item, f"{where}.{key}".lstrip(".")) for key, item in shape.items()}
        return {**value, **known}
    if isinstance(shape, list):
        _expect(value, list, where)
        return [_conform(item, shape[0], f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(shape, tuple):
        if value not in shape:
            raise _damaged(f"{where} should be one of {', '.join(shape)}, not {value!r:.40}")
        return value
    _expect(value, shape, where)
    return value


def _expect(value: Any, kind: type, where: str) -> None:
    """Raise InputError unless a value is of one type."""
    if kind in (int, float):
        # The comparison also rejects NaN, which would pass every gate.
        fits = isinstance(value, (int, kind)) and not isinstance(value, bool) and 0 <= value < 1e30
    elif kind is list:
        fits = isinstance(value, (list, tuple))
    else:
        fits = isinstance(value, kind)
    if value is None:
        raise _damaged(f"{where} is missing")
    if not fits:
        raise _damaged(f"{where} should be {_NOUNS[kind]}, not {value!r:.40}")


def _damaged(problem: str) -> InputError:
    return InputError(f"not a valid report: {problem}")
