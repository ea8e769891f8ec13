"""Go through a mode's graphs and find every layer's candidates, with their costs where the budget allows."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from autolayout import devices
from autolayout.capture.operands import in_channels_last
from autolayout.capture.program import info, tensor_meta
from autolayout.core.layout import channels_last
from autolayout.implementations.cuda import toolkit
from autolayout.layers.partition import Layer
from autolayout.layers.rules import multiplications
from autolayout.measure import priorities
from autolayout.measure.benchmark import LayerBenchmark, time_together
from autolayout.measure.budget import Budget, Kind
from autolayout.measure.cached_timings import CachedTimings
from autolayout.measure.check_candidates import CandidateCheck, signature
from autolayout.measure.conversions import DISPATCH_US, ConversionCosts
from autolayout.measure.offers import Job, fastest_first, offers, outrun, preferences, without_timing
from autolayout.measure.progress import Progress
from autolayout.plan.decide import rule_out
from autolayout.plan.records import AS_WRITTEN, TORCH, Candidate, Candidates, Value
from autolayout.profiling import clock
from autolayout.profiling.records import LabelCost
from autolayout.sandbox.subject import Workload, perturb_weights

__all__ = ["Job", "SearchSpace", "autotune"]

logger = logging.getLogger(__name__)
_TUNING_RUNS = 2  # tuning takes about as long as timing this many candidates
_BATCH_LAYERS = 16  # at most, in one profiler session
# Without a profile: how often a layer moves each byte of its output, and the multiplications that cost one move.
_MOVES_PER_BYTE, _PER_MOVE = 2, 8
_CONVERSIONS_S = 1.0  # conversions may be timed for this long after the budget has run out


@dataclass(frozen=True)
class SearchSpace:
    """One graph's layers and tensors, as the planner wants them.

    Attributes:
        options: Each layer's candidates, with their times.
        values: The tensors between the layers, with the measured costs of converting them.
        untimed_options: The candidates without their times.
        untimed_values: The tensors, with costs that are estimated from their sizes.
        timed: Whether there was a budget for timing.
    """

    options: dict[str, Candidates]
    values: list[Value]
    untimed_options: dict[str, Candidates]
    untimed_values: list[Value]
    timed: bool


def autotune(
    workload: Workload,
    jobs: Sequence[Job],
    budget_s: float | None,
    progress: Progress,
    cached: CachedTimings | None = None,
) -> list[SearchSpace]:
    """Try every candidate that could be chosen. With a budget, time those that the profile points to.

    Args:
        workload: The call that is being planned.
        jobs: Its graphs.
        budget_s: The seconds for timing, or None to time nothing. Compiling does not count.
        progress: Advances once for each layer.
        cached: Where to look for a layer's times before measuring them, and to store them afterwards.

    Returns:
        One SearchSpace for each job.
    """
    timed = budget_s is not None
    progress.stage(
        f"measuring {workload.mode}" if timed else "trying layers", sum(len(job.partition.layers) for job in jobs)
    )
    model = workload.copy()
    perturb_weights(model)
    with toolkit.compile_limit():
        graphs = [_JobState(job, model.get_submodule(job.partition.program.module)) for job in jobs]
        if timed:
            step_us = sum(charge.time_us for job in jobs for charge in (job.charges or {}).values())
            for graph in graphs:
                graph.worth = graph.worth_timing(step_us)
        # The last session of the layers and the one of the conversions are paid for in advance.
        budget = Budget((budget_s or 0.0) - 2 * clock.batch_cost_s(workload.device), _kinds(graphs))
        with torch.set_grad_enabled(workload.training):
            _Benchmarks(workload, budget, cached).run(graphs, progress)
    logger.info("tried the layers with %.1f s left, and %.1f s of compiling", budget.left_s(), budget.compiled_s)

    costs = ConversionCosts(workload.device, workload.training)
    spaces = [graph.untimed_space(costs) for graph in graphs]
    if not timed:
        return spaces
    deadline = clock.now() + max(budget.left_s(), 0.0) + _CONVERSIONS_S
    costs.measure(lambda: clock.now() < deadline)
    return [graph.timed_space(untimed, costs) for graph, untimed in zip(graphs, spaces, strict=True)]


@dataclass
class _JobState:
    """What is known about one job's layers while they are being tried."""

    job: Job
    root: nn.Module
    worth: set[str] = field(default_factory=set)  # the layers that the profile points to
    benchmarks: dict[str, LayerBenchmark] = field(default_factory=dict)
    converted: dict[fx.Node, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.partition = self.job.partition
        self.offers = {layer.name: offers(self.job, layer, self.root) for layer in self.partition.layers}

    def charge(self, layer: Layer) -> LabelCost:
        """Return what the profile shows for a layer, or else a guess from its output and its arithmetic."""
        if self.job.charges is not None:
            return self.job.charges.get(layer.name, LabelCost())
        meta, device = tensor_meta(layer.output), devices.of(self.partition.program.conditions.device_type)
        work = _MOVES_PER_BYTE * (meta.nbytes if meta else 0) + sum(map(multiplications, layer.nodes)) / _PER_MOVE
        return LabelCost(work / device.bytes_per_us * (3 if self.partition.analysis.training else 1))

    def worth_timing(self, step_us: float) -> set[str]:
        """Return the layers that have a choice, and lie in a subgraph with enough to gain."""
        charges, tunable = {}, set()
        for layer in self.partition.layers:
            names = {c.choice.implementation for c in self.offers[layer.name][1:] if not c.unavailable}
            if names:
                charges[layer.name] = self.charge(layer)
                if layer.output in self.partition.analysis.images or names != {TORCH}:
                    tunable.add(layer.name)
        if self.job.charges is None:
            return set(charges)
        return priorities.worth_measuring(charges, tunable, self.partition.values(), step_us)

    def arriving(self, value: fx.Node) -> Any:
        """Return a node's value with the strides that it has inside a region."""
        if value in self.converted:
            return self.converted[value]
        if value in self.partition.analysis.images:
            return in_channels_last(info(value).value)
        return info(value).value

    def _values(self, costs: ConversionCosts) -> list[Value]:
        def price(value: fx.Node) -> tuple[float, float]:
            meta: Any = tensor_meta(value)
            leave_us = costs(self.arriving(value), meta.order)
            if value in self.partition.analysis.images:
                return costs(meta, channels_last(len(meta.shape))), leave_us
            # A tensor that is not an image is not converted on entry. Charge a dispatch anyway, so that regions do
            # not grow for free.
            return DISPATCH_US, leave_us

        return self.partition.values(price)

    def untimed_space(self, costs: ConversionCosts) -> SearchSpace:
        options = {}
        for layer in self.partition.layers:
            meta, output_cost_us = tensor_meta(layer.output), 0.0
            if meta and layer.output in self.partition.analysis.images:
                output_cost_us = costs(meta, channels_last(len(meta.shape)))
            found = [dataclasses.replace(c, time_us=None, noise_us=0.0) for c in self.benchmarks[layer.name].candidates]
            options[layer.name] = Candidates(
                tuple(found), layer.is_convolution, 0.0, output_cost_us, "the strategy takes no timings"
            )
        values = self._values(costs)
        return SearchSpace(options, values, dict(options), values, timed=False)

    def timed_space(self, untimed: SearchSpace, costs: ConversionCosts) -> SearchSpace:
        options = {layer.name: self._timed(layer, untimed.options[layer.name]) for layer in self.partition.layers}
        return dataclasses.replace(untimed, options=options, values=self._values(costs), timed=True)

    def _timed(self, layer: Layer, untimed: Candidates) -> Candidates:
        if layer.name in self.worth:
            found = tuple(self.benchmarks[layer.name].candidates)
            gain_us = priorities.stake(self.charge(layer), any(c.default and not c.unavailable for c in found))
            note = "the budget did not stretch to it"
            return dataclasses.replace(untimed, candidates=found, expected_gain_us=gain_us, note=note)
        if layer.name in self.job.wanted:
            return untimed
        note = "the profile shows too little to gain in its subgraph"
        return rule_out(Candidates(untimed.candidates, note=note), lambda choice: choice != AS_WRITTEN, note)


def _kinds(graphs: Sequence[_JobState]) -> dict[str, Kind]:
    """Return the kinds of layer that are worth timing, by their signatures."""
    kinds: dict[str, Kind] = {}
    for graph in graphs:
        for layer in map(graph.partition.by_name.__getitem__, sorted(graph.worth)):
            key, time_us = signature(graph.partition, layer, []), graph.charge(layer).time_us
            offered = graph.offers[layer.name]
            losers = outrun(graph.job, layer, offered)
            names = [c.choice.implementation for n, c in enumerate(offered) if not c.unavailable and n not in losers]
            tuned = [name for name in names if name != TORCH and layer.matches[name][0].tune]
            others_us = kinds[key].total_us if key in kinds else 0.0
            kinds[key] = Kind(time_us, others_us + time_us, len(names) + _TUNING_RUNS * len(tuned))
    return kinds


class _Benchmarks:
    """Holds one benchmark for each distinct layer. On a GPU, several wait to be timed in one profiler session."""

    def __init__(self, workload: Workload, budget: Budget, cached: CachedTimings | None) -> None:
        self._workload, self._budget, self._cached = workload, budget, cached
        self._measured: dict[str, list[Candidate]] = {}  # what was offered for each layer that is timed now
        self._timed: dict[str, LayerBenchmark] = {}
        self._untimed: dict[str, LayerBenchmark] = {}
        self._waiting: list[LayerBenchmark] = []

    def run(self, graphs: Sequence[_JobState], progress: Progress) -> None:
        """Fill in each graph's ``benchmarks`` and ``converted``, layer by layer."""
        for graph in graphs:
            for layer in graph.partition.layers:
                progress.advance()
                benchmark = graph.benchmarks[layer.name] = self._benchmark(graph, layer)
                if benchmark.converted is not None:
                    graph.converted[layer.output] = benchmark.converted
        self._time_waiting()
        # Early layers were passed over on estimates of what the later ones would need. Some of that may be left.
        if self._budget.reconsider():
            layers = [(g, layer) for g in graphs for layer in g.partition.layers if layer.name in g.worth]
            for graph, layer in sorted(layers, key=lambda pair: -pair[0].charge(pair[1]).time_us):
                graph.benchmarks[layer.name] = self._benchmark(graph, layer)
            self._time_waiting()
        if self._cached is not None:
            for key, offered in self._measured.items():
                self._cached.write(key, offered, self._timed[key].candidates)

    def _benchmark(self, graph: _JobState, layer: Layer) -> LayerBenchmark:
        job, inputs = graph.job, [graph.arriving(value) for value in layer.inputs]
        offered, wanted, rounds = graph.offers[layer.name], job.wanted.get(layer.name), 0
        key = signature(job.partition, layer, inputs) + repr((offered, wanted, job.partition.cache_weights))
        if key in self._timed:
            return self._timed[key]

        def start(candidates: Sequence[Candidate]) -> LayerBenchmark:
            return LayerBenchmark(
                CandidateCheck(self._workload, job.partition, layer, graph.root, inputs, self._budget), candidates
            )

        if layer.name in graph.worth:
            kind = signature(job.partition, layer, [])
            if self._cached is not None and (known := self._cached.read(key, offered)):
                self._budget.skip(kind)
                benchmark = self._timed[key] = start(known)
                benchmark.try_in_order([*preferences(known, wanted), *fastest_first(known)])
                return benchmark
            rounds = self._budget.rounds(kind)
        if key in self._untimed and not rounds:
            return self._untimed[key]

        def run() -> LayerBenchmark:
            if rounds:
                benchmark = start(offered)
                with self._budget.timing():
                    benchmark.try_all(rounds, outrun(job, layer, offered))
            else:
                benchmark = start(without_timing(offered, wanted, job.only_wanted))
                benchmark.try_in_order(preferences(benchmark.candidates, wanted))
            return benchmark

        benchmark = run()
        if benchmark.ran_out_of_memory() and self._waiting:  # those hold memory that the model would not
            if rounds:
                benchmark.finish()
            self._time_waiting()
            benchmark = run()
        if not rounds:
            return self._untimed.setdefault(key, benchmark)
        self._waiting.append(benchmark)
        self._measured[key] = offered
        held_bytes = sum(other.held_bytes() for other in self._waiting)
        if held_bytes >= devices.of(self._workload.device).batch_bytes or len(self._waiting) >= _BATCH_LAYERS:
            self._time_waiting()
        return self._timed.setdefault(key, benchmark)

    def _time_waiting(self) -> None:
        with self._budget.timing():
            time_together(self._waiting, self._workload.device)
        self._waiting.clear()
