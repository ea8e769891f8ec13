"""What a model gained since a baseline. Moved lines, reworded lines and renamed layers are not gains."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from autolayout.report.schema import Record


def new_entries(report: Record, baseline: Record, part: str) -> list[Record]:
    """The barriers, conversions or untraced modules that have no counterpart in the baseline."""

    def what(entry: Record) -> Hashable:
        return entry["type"] if part == "untraced" else (entry["op"], entry["to"] if part == "conversions" else "")

    def code(entry: Record) -> str:
        return "".join(entry["source"]["code"].split()) if entry["source"] else ""

    # Surest match first, so that of two views in one module the one that is blamed is the new one.
    keys: list[Callable[[Record], Hashable]] = [
        lambda entry: (what(entry), entry["module"], code(entry)),
        lambda entry: (what(entry), entry["module"]),
        lambda entry: (what(entry), code(entry)),
    ]
    new, old = report["structure"][part], baseline["structure"][part]
    for key in keys:
        new, old = _unmatched(new, old, key), _unmatched(old, new, key)
    return new


def _unmatched(entries: list[Record], others: list[Record], key: Callable[[Record], Hashable]) -> list[Record]:
    available = Counter(map(key, others))
    left = []
    for entry in entries:
        available[key(entry)] -= 1
        if available[key(entry)] < 0:
            left.append(entry)
    return left


def gained_counts(report: Record, baseline: Record, part: str) -> dict[str, tuple[int, int]]:
    """{layer: (baseline's count, report's count)} where the original's transposes or copies rose."""
    new, old = report["before"][part], baseline["before"][part]
    named = all(set(side["by_module"]) - {"unknown"} or not side["count"] for side in (new, old))
    if not named and part == "copies":
        return {}
    table = "by_module" if named else "by_op"  # most recorded traces name no modules
    former = _former_names(report, baseline)
    gains = {}
    for name, stat in new[table].items():
        count = old[table].get(former.get(name, name), {"count": 0})["count"]
        if stat["count"] > count:
            gains[name] = count, stat["count"]
    return gains


def _former_names(report: Record, baseline: Record) -> dict[str, str]:
    """Pair renamed layers, such as those after an insertion in a Sequential, by type and shapes in run order."""

    def signatures(run: Record) -> dict[str, Hashable]:
        return {
            step["name"]: (step["type"], step["parameters"], *step["inputs"], *step["outputs"]) for step in run["steps"]
        }

    new, old = signatures(report), signatures(baseline)
    vacated = defaultdict(list)
    for name, signature in old.items():
        if new.get(name) != signature:
            vacated[signature].append(name)
    return {
        name: vacated[signature].pop(0)
        for name, signature in new.items()
        if old.get(name) != signature and vacated[signature]
    }
