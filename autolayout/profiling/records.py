"""What a profile found, as plain records. Times are microseconds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
UNKNOWN = "unknown"


class Labeller(Protocol):
    """Runs `function(*args, **kwargs)` under the label `name`. Labels nest, and the innermost wins."""

    def __call__(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...


@dataclass(frozen=True, slots=True)
class Stat:
    count: int = 0
    time_us: float = 0.0

    def __add__(self, other: Stat) -> Stat:
        return Stat(self.count + other.count, self.time_us + other.time_us)

    def as_json(self) -> dict[str, Any]:
        return {"count": self.count, "time_us": round(self.time_us, 3)}


@dataclass(frozen=True, slots=True)
class Charge:
    """The work of one label, forward and backward. `time_us` includes its transposes and copies."""

    time_us: float = 0.0
    transposes: Stat = Stat()
    copies: Stat = Stat()


@dataclass(frozen=True, slots=True)
class Work:
    """One transpose, copy or other layout kernel. `owner` is a label in a live run and a module in a trace."""

    name: str
    time_us: float
    op: str = UNKNOWN
    phase: str = UNKNOWN
    shape: str | None = None
    owner: str | None = None


@dataclass(frozen=True)
class Profile:
    """The result of one profiled run. When `reason` is set nothing was measured, and `by_label` is empty."""

    reason: str | None = None
    kernels: Stat = Stat()
    transposes: tuple[Work, ...] = ()
    copies: tuple[Work, ...] | None = None  # None: the trace has no strides to recognise them by
    other_layout: tuple[Work, ...] = ()
    by_label: dict[str, Charge] = field(default_factory=dict)

    @property
    def measured(self) -> bool:
        return self.reason is None

    def summary(self, module_of: Callable[[str], str]) -> dict[str, Any]:
        """The report's `before` or `after` object. Work outside every label is left out of `by_module` only."""
        if not self.measured:
            nothing = dict.fromkeys(("kernels", "transposes", "copies", "other_layout"))
            return {"measured": False, "reason": self.reason, **nothing}
        keys: dict[str, Callable[[Work], str | None]] = {
            "by_kernel": lambda work: work.name,
            "by_op": lambda work: work.op,
            "by_phase": lambda work: work.phase,
            "by_shape": lambda work: work.shape,
            "by_module": lambda work: None if work.owner is None else module_of(work.owner),
        }

        def table(works: Sequence[Work], *columns: str) -> dict[str, Any]:
            result = total(works).as_json()
            for column in columns:
                result[column] = {name: stat.as_json() for name, stat in grouped(works, keys[column]).items()}
            return result

        return {
            "measured": True,
            "kernels": self.kernels.as_json(),
            "transposes": table(self.transposes, *keys),
            "copies": None if self.copies is None else table(self.copies, "by_module"),
            "other_layout": table(self.other_layout, "by_kernel"),
        }


def total(works: Sequence[Work]) -> Stat:
    return Stat(len(works), math.fsum(work.time_us for work in works))


def grouped(works: Iterable[Work], key: Callable[[Work], str | None]) -> dict[str, Stat]:
    """Totals per key, the most expensive first. Work whose key is None is left out."""
    groups: dict[str, list[Work]] = defaultdict(list)
    for work in works:
        if (name := key(work)) is not None:
            groups[name].append(work)
    totals = ((name, total(group)) for name, group in groups.items())
    return dict(sorted(totals, key=lambda item: (-item[1].time_us, item[0])))
