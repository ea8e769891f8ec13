"""Keep small JSON entries in the user's cache folder. Nothing that goes wrong there is an error, except when clearing.

An entry is one file, which appears whole or not at all, so processes need no lock. Only files that are named like
entries are ever read or removed, whatever else the folder holds.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
import sys
import uuid
from pathlib import Path
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

VARIABLE = "AUTOLAYOUT_CACHE"  # this environment variable names the folder, or is "0" for no cache
LIMIT_BYTES = 64 << 20
PLAN, LAYER = "plan", "layer"
_BLOCK_BYTES = 4096  # the least that a file takes on disk
_NAME = re.compile(rf"autolayout-({PLAN}|{LAYER})(?:-[0-9a-f]{{32}})+\.json(\.\w+\.tmp)?")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Entry(NamedTuple):
    """A file of the cache. ``kind`` is ``PLAN``, ``LAYER``, or None for one whose writer has not finished."""

    path: Path
    kind: str | None
    nbytes: int
    last_used: float


def folder() -> Path | None:
    """Return the cache's folder, which need not exist. None if the cache is off, or the user has no home."""
    chosen = os.environ.get(VARIABLE)
    if chosen:
        return None if chosen == "0" else Path(os.path.expanduser(chosen))
    if sys.platform == "win32":
        variable, usual = "LOCALAPPDATA", "~/AppData/Local"
    else:
        variable, usual = "XDG_CACHE_HOME", "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    bases = [Path(os.environ.get(variable, "")), Path(os.path.expanduser(usual))]
    return next((base / "autolayout" for base in bases if base.is_absolute()), None)


def digest(value: object) -> str:
    """Return a part of a key, made from a value's ``repr`` without the addresses in it."""
    return _hash(_ADDRESS.sub("", repr(value)))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _stem(kind: str, key: tuple[str, ...]) -> str:
    return "-".join(("autolayout", kind, *key))


def _checksum(stem: str, data: Any) -> str:
    return _hash(stem + json.dumps(data))


def read(kind: str, *key: str) -> Any:
    """Return what was written under a key of digests, or None if that is missing or damaged."""
    place, stem = folder(), _stem(kind, key)
    if place is None:
        return None
    path = place / f"{stem}.json"
    try:
        if not path.is_file() or path.stat().st_size > LIMIT_BYTES:
            return None
        stored = json.loads(path.read_bytes())
        if stored["checksum"] != _checksum(stem, stored["data"]):
            raise ValueError("its checksum does not match")
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        logger.info("the cache entry %s is ignored: %s", path, error)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # ``trim`` goes by this
    return stored["data"]


def write(data: Any, kind: str, *key: str) -> None:
    """Store JSON data under a key of digests, if the folder allows it."""
    place, stem = folder(), _stem(kind, key)
    if place is None:
        return
    unfinished = place / f"{stem}.json.{uuid.uuid4().hex[:8]}.tmp"
    try:
        text = json.dumps({"checksum": _checksum(stem, data), "data": data}, separators=(",", ":"))
        place.mkdir(parents=True, exist_ok=True)
        with unfinished.open("x", encoding="ascii") as file:
            file.write(text)
        unfinished.replace(place / f"{stem}.json")
    except (OSError, TypeError) as error:  # a user's ``tune`` may have returned something other than text
        logger.info("nothing is cached in %s: %s", place, error)
        with contextlib.suppress(OSError):
            unfinished.unlink()


def _names() -> list[str]:
    place = folder()
    try:
        return [] if place is None else os.listdir(place)
    except OSError:
        return []


def has(kind: str, *start: str) -> bool:
    """Return whether some entry's key starts with these digests. It reads no file."""
    stem = _stem(kind, start)
    return any(name.startswith(stem) and name.endswith(".json") for name in _names())


def entries() -> list[Entry]:
    """Return the cache's files, the most recently used first."""
    place, found = folder(), []
    for name in _names():
        if place is not None and (match := _NAME.fullmatch(name)) and not os.path.isdir(place / name):
            with contextlib.suppress(OSError):  # another process has just removed it
                status = (place / name).lstat()
                kind = None if match[2] else match[1]
                found.append(Entry(place / name, kind, max(status.st_size, _BLOCK_BYTES), status.st_mtime))
    return sorted(found, key=lambda entry: -entry.last_used)


def trim() -> None:
    """Remove the entries that have gone unused for the longest, until the rest fit in ``LIMIT_BYTES``."""
    total = 0
    for entry in entries():
        total += entry.nbytes
        if total > LIMIT_BYTES:
            with contextlib.suppress(OSError):
                entry.path.unlink()


def clear() -> None:
    """Remove every entry. Raises OSError if one cannot be removed."""
    for entry in entries():
        entry.path.unlink(missing_ok=True)
