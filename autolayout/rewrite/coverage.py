"""Count the convolution calls that ran in an optimized graph, and say why each of the others did not."""

from __future__ import annotations

import contextlib
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType

from torch import nn

from autolayout.core.locks import REBUILDING
from autolayout.core.modules import original_of
from autolayout.rewrite import listeners
from autolayout.rewrite.fallbacks import count
from autolayout.rewrite.methods import current_call, runs_own_code_only
from autolayout.rewrite.plan_table import PlanTable

_NO_MODULE = "(no module)"


@dataclass
class ModuleCoverage:
    """The convolution calls that one module's own code made."""

    optimized: int = 0
    reasons: Counter[str] = field(default_factory=Counter)  # the other calls, by why no graph ran them

    @property
    def total(self) -> int:
        return self.optimized + self.reasons.total()


class Coverage:
    """The counts of a ``coverage()`` block. ``print`` shows them by module, with each reason.

    Attributes:
        modules: The counts of each module that ran a convolution, under its model's class name and its path there,
            such as ``"ResNet.layer1.0.conv1"``.
    """

    def __init__(self) -> None:
        self.modules: dict[str, ModuleCoverage] = {}

    @property
    def optimized(self) -> int:
        """The number of convolution calls that ran in an optimized graph."""
        return sum(counts.optimized for counts in list(self.modules.values()))

    @property
    def total(self) -> int:
        """The number of all convolution calls."""
        return sum(counts.total for counts in list(self.modules.values()))

    def __repr__(self) -> str:
        return f"Coverage(optimized={self.optimized}, total={self.total})"

    def __str__(self) -> str:
        if not self.total:
            return "No convolution ran."
        models: dict[str, dict[str, ModuleCoverage]] = defaultdict(dict)
        for name, counts in list(self.modules.items()):
            model, _, path = name.partition(".")
            models[model][path or model] = counts
        share = 100 * self.optimized // self.total  # rounded down, so that 100% means all
        lines = [f"{self.optimized} of {self.total} convolution calls ran in an optimized graph ({share}%)."]
        for model, modules in models.items():
            lines += _model_lines(model, modules)
        return "\n".join(lines)


def _model_lines(model: str, modules: dict[str, ModuleCoverage]) -> list[str]:
    optimized = sum(counts.optimized for counts in modules.values())
    lines = [f"{model}: {optimized} of {sum(counts.total for counts in modules.values())}"]
    by_reason: dict[str, Counter[str]] = defaultdict(Counter)
    for path, counts in modules.items():
        for reason, calls in counts.reasons.items():
            by_reason[reason][path] = calls
    for reason, paths in sorted(by_reason.items(), key=lambda pair: -pair[1].total()):
        lines.append(f"  {paths.total()} did not, because {reason}:")
        lines += textwrap.wrap(
            ", ".join(paths), 116, initial_indent="    ", subsequent_indent="    ", break_long_words=False
        )
    return lines


class _Counter:
    """The listener that fills a Coverage. It holds on to the models that it has seen, and ends with the block."""

    def __init__(self, seen: Coverage) -> None:
        self.seen = seen
        self.paths: dict[int, tuple[nn.Module, dict[int, str]]] = {}

    def in_graph(self, frame: FrameType, module: nn.Module, counts: Mapping[str, int]) -> None:
        model, path = self._locate([module, *_modules_on_stack(frame)])
        with REBUILDING:
            for inner, calls in counts.items():
                self._entry(type(model).__name__, path, inner).optimized += calls

    def outside_graph(self, frame: FrameType, reason: str) -> None:
        stack = _modules_on_stack(frame)
        name: tuple[str, ...] = (_NO_MODULE,)
        if stack:
            model, path = self._locate(stack)
            name = type(model).__name__, path
        reason = reason or self._why_no_graph(stack)
        with REBUILDING:
            count(self._entry(*name).reasons, reason)

    def _entry(self, *parts: str) -> ModuleCoverage:
        return self.seen.modules.setdefault(".".join(filter(None, parts)), ModuleCoverage())

    def _paths_in(self, model: nn.Module) -> dict[int, str]:
        if id(model) not in self.paths:
            self.paths[id(model)] = model, {id(original_of(module)): path for path, module in model.named_modules()}
        return self.paths[id(model)][1]

    def _locate(self, stack: list[nn.Module]) -> tuple[nn.Module, str]:
        """Return the outermost calling module that contains the innermost, and the innermost's path in it."""
        model = next(model for model in reversed(stack) if id(stack[0]) in self._paths_in(model))
        return model, self._paths_in(model)[id(stack[0])]

    def _why_no_graph(self, stack: list[nn.Module]) -> str:
        """Explain a convolution that no dispatcher sent to Python."""
        if not stack:
            return "it was called outside any module"
        call = current_call.get()
        table = None if call is None else call.plans
        if runs_own_code_only():
            return "the call was being watched, in order to plan it"
        if not isinstance(table, PlanTable):
            return "its module was not optimized, or was called apart from the model that was"
        model = table.model
        if id(stack[0]) not in self._paths_in(model):
            outsider = type(self._locate(stack)[0]).__name__
            return f"the {outsider} is not a submodule of the optimized {type(model).__name__}; optimize it instead"
        structures = [(plan.record or {}).get("structure") or {} for plan in reversed(table.plans)]
        untraced = {entry["module"]: entry for structure in structures for entry in structure.get("untraced", ())}
        for module in stack:
            entry = untraced.get(self._paths_in(model).get(id(module)))
            if entry is not None:
                where = repr(entry["module"]) if entry["module"] else "the model"
                return f"{where} stays in Python: it {entry['reason']}"
        return "no plan has been made for it"


def _modules_on_stack(frame: FrameType) -> list[nn.Module]:
    """Return the modules whose methods are running, innermost first."""
    methods = (outer for outer in listeners.outwards(frame) if outer.f_code.co_varnames[:1] == ("self",))
    owners = (method.f_locals.get("self") for method in methods)
    return [original_of(owner) for owner in owners if isinstance(owner, nn.Module) and "_modules" in vars(owner)]


@contextlib.contextmanager
def coverage() -> Iterator[Coverage]:
    """Count the convolution calls that any code and any thread of this process makes during the block.

    Counting changes no result and causes no fallback. It adds about 0.1 ms to each convolution, so do not
    time a model inside the block. Blocks may be nested.

    Yields:
        The counts, which grow until the block ends.

    Example:
        >>> with autolayout.coverage() as seen:
        ...     pipe("a prompt")
        >>> print(seen)
    """
    seen = Coverage()
    with listeners.listening(_Counter(seen)):
        yield seen
