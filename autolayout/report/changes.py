"""Find what a model gained since a baseline. Moved lines, reworded lines and renamed layers are not gains."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from autolayout.report.schema import Record

Gains = dict[str, tuple[int, int]]  # for each layer, the baseline's count and the report's


def new_entries(structure: Record, baseline: Record, part: str, conversions_may_move: bool = False) -> list[Record]:
    """Return the entries of `structure[part]` that have no counterpart in the baseline.

    Args:
        structure, baseline: The `structure` of a call, and that of the same call in the baseline.
        part: `"barriers"`, `"conversions"` or `"untraced"`.
        conversions_may_move: Pair any two conversions to the same layout that are left over. A layer that is added at
            the edge of a region takes the conversion there over from its neighbour.
    """

    def what(entry: Record) -> Hashable:
        if part == "untraced":
            return entry["type"]
        if part == "conversions":
            return entry["op"], entry["to"]
        return entry["op"]

    def code(entry: Record) -> str:
        return "".join(entry["source"]["code"].split()) if entry["source"] else ""

    # Surest match first, so that of two views in one module the one that is blamed is the new one.
    keys: list[Callable[[Record], Hashable]] = [
        lambda entry: (what(entry), entry["module"], code(entry)),
        lambda entry: (what(entry), entry["module"]),
        lambda entry: (what(entry), code(entry)),
    ]
    if part == "conversions" and conversions_may_move:
        keys.append(lambda entry: entry["to"])
    new, old = structure[part], baseline[part]
    for key in keys:
        new, old = _unmatched(new, old, key), _unmatched(old, new, key)
    return new


def _unmatched(entries: list[Record], others: list[Record], key: Callable[[Record], Hashable]) -> list[Record]:
    """Return the entries that are left once each of `others` has cancelled one with the same key."""
    available = Counter(map(key, others))
    left = []
    for entry in entries:
        available[key(entry)] -= 1
        if available[key(entry)] < 0:
            left.append(entry)
    return left


def gained_counts(report: Record, baseline: Record, part: str, side: str) -> Gains:
    """Return the layers whose `"transposes"` or `"copies"` rose, in the `"before"` or the `"after"` profile."""
    new, old = report[side][part], baseline[side][part]
    named = all(set(each["by_module"]) - {"unknown"} or not each["count"] for each in (new, old))
    if not named and part == "copies":
        return {}
    table = "by_module" if named else "by_op"  # most recorded traces name no modules
    former = former_names(report, baseline)
    gains = {}
    for name, stat in new[table].items():
        count = old[table].get(former.get(name, name), {"count": 0})["count"]
        if stat["count"] > count:
            gains[name] = count, stat["count"]
    return gains


def former_names(report: Record, baseline: Record) -> dict[str, str]:
    """Return the baseline's name for each renamed layer, such as those after an insertion in a Sequential.

    Layers are paired by their type and shapes, in run order.
    """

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
