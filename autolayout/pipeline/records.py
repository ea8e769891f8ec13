"""The records that pass between the stages. Each stage returns a new one, and changes none that it was given."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from autolayout.capture.frames import GraphBreak
from autolayout.capture.program import Program
from autolayout.capture.recording import Capture
from autolayout.capture.watch import Watched
from autolayout.layers.partition import Partition
from autolayout.measure.autotune import SearchSpace
from autolayout.plan.records import AS_WRITTEN, Choice, Choices, Decisions
from autolayout.profiling.records import Profile
from autolayout.rewrite.variant import Variant
from autolayout.sandbox.subject import Workload
from autolayout.verify.check import Verdict
from autolayout.verify.race import Race


@dataclass(frozen=True, eq=False)
class Request:
    """A call that the user wants planned.

    Attributes:
        workload: The call.
        kind: Equal for recorded calls that differ only in their sizes or numbers.
        count: How many recorded calls it stands for.
        other_sizes: The ``graph_calls`` of those among them that have another size.
        implied: True for the inference of a model in train mode, which the user did not ask for by name.
        refusal: Why it cannot be planned, or None.
        watched: What its one whole run showed.
        repeats_whole: Whether the whole call is profiled and raced, rather than only its ``graph_calls``.
        fills_caches: Whether the model's first call fills caches, so that ``workload`` has a copy that has made one.
    """

    workload: Workload
    kind: Hashable = None
    count: int = 1
    other_sizes: tuple[Workload, ...] = ()
    implied: bool = False
    refusal: str | None = None
    watched: Watched = field(default_factory=Watched)
    repeats_whole: bool = False
    fills_caches: bool = False

    @property
    def graph_calls(self) -> Workload:
        """The calls of the model's modules that have no effects. These are traced and verified."""
        return self.workload.only(self.watched.calls)

    @property
    def timed(self) -> Workload:
        """What is profiled and raced."""
        return self.workload if self.repeats_whole else self.graph_calls


@dataclass(frozen=True, eq=False)
class PlannedProgram:
    """One captured graph, cut into layers.

    Attributes:
        prefix: Makes its layers' names unique in the report.
        partition: Its layers.
        parts: Its submodules' own Programs, each with the names that its nodes have in the whole.
        base: The variant with every layer as written.
        wanted: The choices that ``pin=`` or a saved plan has made, by layer.
    """

    prefix: str
    partition: Partition
    parts: tuple[tuple[Program, dict[str, str]], ...]
    base: Variant
    wanted: Mapping[str, Choice] = field(default_factory=dict)

    @property
    def program(self) -> Program:
        """The graph as it was captured."""
        return self.base.program


Plan = Mapping[PlannedProgram, Decisions]
SearchSpaces = Mapping[PlannedProgram, SearchSpace]


@dataclass(frozen=True)
class SavedLayer:
    """One layer of a saved plan: the module of its graph, its own module, its operations and how it was computed."""

    graph: str
    module: str
    ops: tuple[str, ...]
    choice: Choice


@dataclass(frozen=True)
class SavedCall:
    """What a saved plan says about one kind of call.

    ``proven_here`` is true if it passed every check, its submodules' too, with this software on this kind of device.
    """

    method: str
    mode: str
    inputs: tuple[str, ...]
    applied: bool
    sample_size_only: bool
    layers: tuple[SavedLayer, ...]
    untraced: frozenset[str]
    autocast: str | None = None
    proven_here: bool = False
    missing: tuple[str, ...] = ()  # the implementations that it names, and that are not registered
    compiled: str | None = None  # the compiled form that it used


@dataclass(frozen=True, eq=False)
class Traced:
    """A call and its graphs.

    Attributes:
        request: The call.
        capture: What the tracer found.
        programs: The graphs.
        in_python: The classes that were not traced, each with the reason.
        saved: The part of a saved plan that is replayed for it, if any.
        budget_s: The seconds to spend on timing it. None if nothing is timed.
    """

    request: Request
    capture: Capture = field(default_factory=Capture)
    programs: tuple[PlannedProgram, ...] = ()
    in_python: Mapping[type, GraphBreak] = field(default_factory=dict)
    saved: SavedCall | None = None
    budget_s: float | None = None

    @property
    def workload(self) -> Workload:
        """The call, as it is run."""
        return self.request.workload


@dataclass(frozen=True, eq=False)
class Tuned:
    """A traced call, with the original's profile and every layer's candidates."""

    traced: Traced
    before: Profile
    spaces: SearchSpaces = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class CandidatePlan:
    """A plan that passed verification. ``is_default`` marks the one that takes every layer's default implementation."""

    name: str
    plan: Plan
    verdict: Verdict
    is_default: bool


@dataclass(frozen=True, eq=False)
class Verified:
    """The plans that may be used.

    Attributes:
        tuned: As before, without the candidates that verification ruled out.
        first_plan: What the strategy chose, whether or not it passed.
        candidate_plans: The distinct plans that passed and that change something.
        failures: Why each other plan did not pass, by its name.
        second: The second size that they were verified at, if the model accepts one.
        sought_second: False if no second size was looked for.
    """

    tuned: Tuned
    first_plan: Plan
    candidate_plans: tuple[CandidatePlan, ...] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    second: Workload | None = None
    sought_second: bool = True


@dataclass(frozen=True, eq=False)
class Raced:
    """The best plan, and its races where the strategy times anything.

    Attributes:
        verified: The plans that took part.
        winner: The best, which may still have lost to the original. None if there was none, or none finished.
        race: Its race at the sample's size.
        second_race: Its race at the second size.
        second_failure: Why that could not be run.
        failures: Why each plan that did not finish was taken out, by its name.
        from_cache: Whether the plan and its races were read from the cache.
    """

    verified: Verified
    winner: CandidatePlan | None = None
    race: Race | None = None
    second_race: Race | None = None
    second_failure: str | None = None
    failures: Mapping[str, str] = field(default_factory=dict)
    from_cache: bool = False


@dataclass(frozen=True, eq=False)
class ModeResult:
    """What became of one kind of call, in its mode.

    Attributes:
        tuned: Its graphs and their candidates.
        reason: Why the plan is used or not, for the report.
        plan: The best plan.
        applied: Whether that is used.
        sample_size_only: Whether it is used at the sample's size only.
        variants: What to install.
        raced: The verification and the races, if it got that far.
        parts_passed: Whether every submodule's share of the plan passed verification.
        compiled: The compiled form that is used, if any.
    """

    tuned: Tuned
    reason: str = ""
    plan: Plan = field(default_factory=dict)
    applied: bool = False
    sample_size_only: bool = False
    variants: tuple[Variant, ...] = ()
    raced: Raced | None = None
    parts_passed: bool = False
    compiled: str | None = None

    @property
    def traced(self) -> Traced:
        """The call and its graphs."""
        return self.tuned.traced


def choices_of(decisions: Decisions) -> Choices:
    """Return the choices for the layers that do not stay as written."""
    return {name: decision.choice for name, decision in decisions.items() if decision.choice != AS_WRITTEN}


def changes_of(plan: Plan) -> list[Choices]:
    """Return each graph's ``choices_of``. Two plans for the same graphs do the same if these are equal."""
    return [choices_of(decisions) for decisions in plan.values()]


def variants_of(plan: Plan, enabled: bool = True) -> list[Variant]:
    """Return one Variant for each graph.

    A variant with no changed layer is disabled, because its guards would only cost time.
    """
    return [
        dataclasses.replace(planned.base, choices=choices, enabled=enabled and bool(choices))
        for planned, choices in zip(plan, changes_of(plan), strict=True)
    ]
