"""When a plan gives wrong results, find the layer to blame, rule its choice out, and keep the rest."""

from __future__ import annotations

import bisect
import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from autolayout.measure.autotune import SearchSpace
from autolayout.pipeline.records import Plan, PlannedProgram, SearchSpaces, changes_of, choices_of, variants_of
from autolayout.plan.decide import rule_out
from autolayout.plan.records import TORCH, Candidates, Choice
from autolayout.rewrite.variant import Variant
from autolayout.verify.check import Verdict

logger = logging.getLogger(__name__)
_REPAIRS = 8
_STRIKES = 3  # an implementation that is blamed this often is ruled out on every layer
Check = Callable[[Sequence[Variant]], Verdict]


class NotReproduced(Exception):
    """Even with every layer as written, a graph does not do what its module does. ``module`` is that one's path."""

    def __init__(self, module: str, problem: str) -> None:
        super().__init__(problem)
        self.module = module


@dataclass(frozen=True, eq=False)
class Repaired:
    """The last plan that was tried, its verdict, and the search spaces without the candidates that were blamed."""

    plan: Plan
    verdict: Verdict
    spaces: SearchSpaces


def _first_failing(count: int, fails: Callable[[int], bool]) -> int:
    """Return the index of the item that breaks it, given that none works and all ``count`` together do not."""
    return bisect.bisect_left(range(1, count), True, key=fails)


def _is_wrong(verdict: Verdict) -> bool:
    return verdict.problem is not None and verdict.blames_a_layer


def _check_graphs(check: Check, programs: Sequence[PlannedProgram]) -> None:
    """Raise NotReproduced if the graphs are wrong even as written."""
    bases = [planned.base for planned in programs]
    if _is_wrong(verdict := check(bases)):
        index = _first_failing(len(bases), lambda count: _is_wrong(check(bases[:count])))
        raise NotReproduced(programs[index].program.module, str(verdict.problem))


def _culprit(check: Check, plan: Plan) -> tuple[PlannedProgram, str]:
    """Return the first changed layer with which the plan fails, and its graph."""
    changed = [(planned, name) for planned, decisions in plan.items() for name in choices_of(decisions)]

    def fails(count: int) -> bool:
        partial: dict[PlannedProgram, dict] = {planned: {} for planned in plan}
        for planned, name in changed[:count]:
            partial[planned][name] = plan[planned][name]
        return _is_wrong(check(variants_of(partial)))

    return changed[_first_failing(len(changed), fails)]


def _without(space: SearchSpace, layers: Collection[str], blamed: Choice, reason: str) -> SearchSpace:
    def is_blamed(choice: Choice) -> bool:
        if choice.implementation != blamed.implementation:
            return False
        return blamed.implementation != TORCH or choice.layout == blamed.layout

    def cleared(table: dict[str, Candidates]) -> dict[str, Candidates]:
        return {**table, **{name: rule_out(table[name], is_blamed, reason) for name in layers}}

    return dataclasses.replace(space, options=cleared(space.options), untimed_options=cleared(space.untimed_options))


def repaired(check: Check, spaces: SearchSpaces, make_plan: Callable[[SearchSpaces], Plan]) -> Repaired:
    """Plan and verify until a plan passes, ruling out one wrong candidate each time.

    Args:
        check: Compares some variants with the original.
        spaces: Every layer's candidates.
        make_plan: Chooses among them.

    Raises:
        NotReproduced: The fault lies in a graph itself.
    """
    strikes: Counter[str] = Counter()
    while True:
        plan = make_plan(spaces)
        verdict = check(variants_of(plan)) if any(changes_of(plan)) else Verdict()
        if not _is_wrong(verdict) or strikes.total() == _REPAIRS:
            return Repaired(plan, verdict, spaces)
        if not strikes:
            _check_graphs(check, list(plan))
        planned, name = _culprit(check, plan)
        choice = plan[planned][name].choice
        strikes[choice.implementation] += 1
        reason = f"with {choice.implementation} here the model failed verification: {verdict.problem}"
        logger.info("%s: %s", planned.partition.by_name[name].module or "the root module", reason)
        spaces = {**spaces, planned: _without(spaces[planned], [name], choice, reason)}
        if choice.implementation != TORCH and strikes[choice.implementation] == _STRIKES:
            reason = f"it failed verification on {_STRIKES} other layers"
            spaces = {other: _without(space, space.options, choice, reason) for other, space in spaces.items()}
