"""Sets a measured step against the simulator's."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from planner.evidence.traces import chrome
from planner.evidence.traces.measurement import ACTIVITIES, MeasuredRank, Measurement
from planner.evidence.traces.predicted import Predicted, predict
from planner.evidence.traces.reading import by_pipeline_rank
from simulator.step.estimate import Step

STRAGGLING = 1.1  # against ranks that do the same work
STRAGGLING_ALONE = 1.2  # against other stages, where the simulator's error adds to the noise
PASSES = ("forward", "backward")


@dataclass(frozen=True)
class Pair:
    measured_s: float | None  # None: the trace does not record it
    predicted_s: float


@dataclass(frozen=True)
class PipelineRank:
    pipeline_rank: int
    times: dict[str, Pair]  # a step's forward, backward, optimizer, communication and idle time, and the whole step
    passes: dict[str, Pair]  # the median forward and backward pass of one micro-batch


@dataclass(frozen=True)
class Stage:
    stage: int
    pipeline_rank: int
    passes: dict[str, Pair]


@dataclass(frozen=True)
class Difference:
    pipeline_rank: int
    activity: str
    measured_s: float
    predicted_s: float


@dataclass(frozen=True)
class Straggler:
    rank: str
    pipeline_rank: int
    slowdown: float  # of its forward and backward time
    against: str  # "peers" on its pipeline rank, or the other "stages", each relative to its prediction


@dataclass(frozen=True)
class Comparison:
    format: str
    steps: int
    step: Pair
    pipeline_ranks: list[PipelineRank]
    stages: list[Stage]  # those whose passes the trace tells apart
    largest_difference: Difference
    stragglers: list[Straggler]
    notes: list[str]


class Comparer:
    def __init__(self, step: Step, measurement: Measurement) -> None:
        self._step = step
        self._measurement = measurement
        self._groups = by_pipeline_rank(measurement, step.strategy, step.table.shape.micro_batches)
        self._predicted: Predicted = predict(step, kernels_only=measurement.format == "profiler")

    def comparison(self) -> Comparison:
        measurement = self._measurement
        notes = list(self._measurement.notes)
        step = Pair(median(measurement.steps_s.values()), self._step.timing.step_s)
        recorded = [
            activity
            for activity in ACTIVITIES
            if activity in PASSES or any(self._busy_s(rank, activity) for rank in measurement.ranks)
        ]
        rows = [self._row(place, step, recorded) for place in self._groups]
        if absent := [str(place) for place in range(self._step.strategy.pp) if place not in self._groups]:
            notes.append(f"the trace has nothing of pipeline rank {', '.join(absent)}")
        if measurement.format == "profiler" or "communication" in recorded:
            notes.append("measured communication includes waiting for peers, which the prediction counts as idle")
        differences = [
            Difference(row.pipeline_rank, activity, pair.measured_s, pair.predicted_s)
            for row in rows
            for activity, pair in row.times.items()
            if activity != "step" and pair.measured_s is not None
        ]
        largest = max(differences, key=lambda found: abs(found.measured_s - found.predicted_s))
        stragglers = self._stragglers(rows)
        steps = len(measurement.steps_s)
        return Comparison(measurement.format, steps, step, rows, self._stages(), largest, stragglers, notes)

    def _busy_s(self, rank: MeasuredRank, *activities: str) -> float:
        return median(sum(rank.busy_s[step][name] for name in activities) for step in self._measurement.steps_s)

    def _pass_s(self, place: int, activity: str, chunk: int | None) -> float | None:
        steps = (rank.passes_s.get(step, {}) for rank in self._groups[place] for step in self._measurement.steps_s)
        times = [time_s for passes in steps for time_s in passes.get((activity, chunk), ())]
        return median(times) if times else None

    def _row(self, place: int, step: Pair, recorded: list[str]) -> PipelineRank:
        """What the trace does not record is part of its idle time, and so of the predicted idle time too."""
        assert step.measured_s is not None
        measured = {name: median(self._busy_s(rank, name) for rank in self._groups[place]) for name in recorded}
        predicted = self._predicted.busy_s[place]
        times = {name: Pair(measured.get(name), predicted[name]) for name in ACTIVITIES}
        idle_s = max(0.0, step.measured_s - sum(measured.values()))
        times |= {"idle": Pair(idle_s, step.predicted_s - sum(predicted[name] for name in recorded)), "step": step}
        own = [self._predicted.passes_s[stage] for stage in self._step.table.stages_by_rank[place]]
        passes = {name: Pair(self._pass_s(place, name, None), median(stage[name] for stage in own)) for name in PASSES}
        return PipelineRank(place, times, passes)

    def _stages(self) -> list[Stage]:
        stages = []
        for place in self._groups:
            own = self._step.table.stages_by_rank[place]
            for chunk, stage in enumerate(own):
                measured = {name: self._pass_s(place, name, chunk if len(own) > 1 else None) for name in PASSES}
                if None not in measured.values():
                    passes = {name: Pair(measured[name], self._predicted.passes_s[stage][name]) for name in PASSES}
                    stages.append(Stage(stage, place, passes))
        return sorted(stages, key=lambda found: found.stage)

    def _stragglers(self, rows: list[PipelineRank]) -> list[Straggler]:
        found = []
        for place, ranks in self._groups.items():
            times = [self._busy_s(rank, *PASSES) for rank in ranks]
            for rank, slowdown in zip(ranks, _against_the_rest(times), strict=True):
                if slowdown > STRAGGLING:
                    found.append(Straggler(rank.name, place, slowdown, "peers"))
        # The median pass, where there is one, is not swayed by a mispredicted embedding or head.
        basis = [row.passes if row.passes["forward"].measured_s else row.times for row in rows]
        ratios = [
            sum(own[name].measured_s or 0 for name in PASSES) / (sum(own[name].predicted_s for name in PASSES) or 1)
            for own in basis
        ]
        for row, slowdown in zip(rows, _against_the_rest(ratios), strict=True):
            if slowdown > STRAGGLING_ALONE and len(ranks := self._groups[row.pipeline_rank]) == 1:
                found.append(Straggler(ranks[0].name, row.pipeline_rank, slowdown, "stages"))
        return sorted(found, key=lambda straggler: -straggler.slowdown)

    def timelines(self) -> Iterator[chrome.Event]:
        """One step of each pipeline rank's slowest device, above its prediction. Both start at 0."""
        for place, predicted in enumerate(self._predicted.spans):
            sides = {"predicted": predicted}
            if place in self._groups:
                slowest = max(self._groups[place], key=lambda rank: self._busy_s(rank, *PASSES))
                sides = {f"measured ({slowest.name})": slowest.shown, **sides}
            for pid, (side, spans) in enumerate(sides.items(), 2 * place + 3 - len(sides)):
                yield chrome.lane_name(pid, None, f"pipeline rank {place}, {side}")
                yield from (chrome.lane_name(pid, tid, activity) for tid, activity in enumerate(ACTIVITIES))
                for span in spans:
                    event = chrome.span(span.name, pid, ACTIVITIES.index(span.activity), span.start_s, span.end_s)
                    yield event | {"cat": side.split()[0]}


def _against_the_rest(values: list[float]) -> list[float]:
    """Each value over the median of the others."""
    if len(values) < 2:
        return [1.0] * len(values)
    ordered = sorted(values)
    # Taking one value out moves the median only by which side of the middle that value is on.
    middle = (len(ordered) - 1) // 2
    low, at, high = (median(ordered[:n] + ordered[n + 1 :]) for n in (0, middle, len(ordered) - 1))
    rests = [low if value < ordered[middle] else high if value > ordered[middle] else at for value in values]
    return [value / rest if rest else 1.0 for value, rest in zip(values, rests, strict=True)]
