"""From files of evidence to a calibration, with its errors before and after.

The fit goes from the most direct evidence to the least: timed kernels and collectives, then step times, then readings
of memory, then verdicts. Each stage starts from the factors of those before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from planner import catalog
from planner.evidence.fit import Observation
from planner.evidence.fitting import kernel_timings, links, setting
from planner.evidence.fitting.appraisal import (
    Appraisal,
    Error,
    Outlier,
    Timed,
    compare_runs,
    compare_timings,
    errors_of,
    outliers_of,
)
from planner.evidence.fitting.bottlenecks import Bottleneck, parts_timed_by
from planner.evidence.fitting.disagreements import collective_disagreements, run_disagreements
from planner.evidence.fitting.factors import Factors, before_step_times, product, step_time_fit
from planner.evidence.fitting.measured_run import MeasuredRun, jobs_of, kept_plans
from planner.evidence.fitting.plausibility import believable, memory_doubts, of_their_plans, overruled, possible
from planner.evidence.fitting.run_factors import fit_memory, fit_time, suspects_of
from planner.evidence.fitting.setting import Files
from planner.evidence.fitting.verdicts import Verdict, margin_factor, verdict_factors
from planner.evidence.observations import MARGINS, MEMORY, measured_of
from planner.evidence.records import Evidence
from planner.files import naming
from planner.inputs.reading import Reading
from planner.plan import RUNS_THAT_VALIDATE, Calibration, Plan
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.scenario import Scenario
from simulator.soundness import checked_strategy
from simulator.spec import Constants, Device

DOUBTFUL_RATIOS = {"time_scale": 2, "memory_scale": 1.3}  # more often a wrong plan or unit than a real difference
COLLECTIVE_OUTLIER_RATIO = 2
MOST_RUNS_KEPT = 200  # every plan that uses a calibration carries a copy of it
MOST_NOTES_OF_A_KIND = 5
NOTABLE_WORSENING = 0.02  # of the mean error; factors that lose less than this are dropped without a word


@dataclass
class Learnt:
    calibration: Calibration
    comparisons: list[Appraisal]
    notes: list[str]
    skipped_lines: int = 0
    suspects: Sequence[Bottleneck] = ()  # that may be why the runs were slow, and that no factor stands for

    @property
    def errors(self) -> dict[str, Error]:
        """By the key of `measured`, and `collectives` and `kernels`."""
        return errors_of(self.comparisons)

    @property
    def outliers(self) -> list[Outlier]:
        return outliers_of(self.comparisons)

    def to_dict(self) -> dict[str, Any]:
        readings = []
        for one in self.comparisons:
            subject = one.subject if isinstance(one.subject, str) else one.subject.chosen.to_dict()
            readings.append(one._asdict() | {"subject": subject})
        return {
            "calibration": self.calibration.to_dict(),
            "readings": readings,
            "errors": {key: error._asdict() for key, error in self.errors.items()},
            "outliers": [outlier._asdict() for outlier in self.outliers],
            "notes": self.notes,
            "skipped_lines": self.skipped_lines,
        }


def learn(
    files: Files,
    context: Reading,
    hook: Hook | None = None,
    start: Calibration | None = None,
    *,
    plans_are_certain: bool = False,
) -> Learnt:
    """`start` is an earlier calibration to add to. One that a record carries is set aside, as is its margin.

    `plans_are_certain` if the runs were started from their plans, and not matched with them afterwards.
    """
    notes: list[str] = []
    skipped_lines = sum(evidence.skipped_lines for _, evidence in files)
    device = setting.device_of(files, context)
    files = setting.on_device(files, device, notes)
    start = start or Calibration(device=device.name)
    if not start.is_for(device.name):
        raise InputError(f"the calibration to add to is for {start.device}, and the evidence is from {device.name}")
    start = before_step_times(start)  # the kept runs are fitted again, and would count twice

    found = _runs(files, start, hook)
    if _overrules_a_kept_failure(found):
        notes.append("an earlier failure is overruled, so memory is fitted anew on the runs that the calibration keeps")
        others = {name: factor for name, factor in start.factors.items() if name not in (*MEMORY, *MARGINS)}
        start = start.replace(factors=others)
        found = _runs(files, start, hook)
    traced = [run for run in found if run.is_traced]
    real = possible([run for run in found if not run.is_traced], notes)
    runs = believable(real if plans_are_certain else of_their_plans(real, notes), notes)
    base = _base_constants([*runs, *traced], device, context, start)
    cluster = setting.cluster_of(device, context, [run.plan for run in runs])
    collectives = links.timed_collectives(files, cluster, device, base)
    kernels = kernel_timings.timed_kernels(files, device, base)
    if not (real or traced or collectives or kernels):
        raise InputError("\n".join([f"nothing is left to learn from for {device.name}", *notes[:3]]))
    notes += [*run_disagreements(real), *collective_disagreements(files, cluster, device, base)][:MOST_NOTES_OF_A_KIND]

    factors = _fit_timings(kernels, kernel_timings.fit_kernels, notes)
    factors |= _fit_timings(collectives, links.fit_links, notes)
    timings = [timing.observation for timing in (*kernels, *collectives)]
    settled = [seen._replace(base=seen.base.scaled(factors)) for seen in timings]
    timed_parts = sorted({*(start.timed_parts or ()), *parts_timed_by(settled)})
    by_step_times, suspects = _fit_step_times(runs, factors, settled, timed_parts, notes)
    factors = product(factors, by_step_times)
    factors = product(factors, _fit_peaks(runs, traced, factors, notes))
    timed_runs = _timed_runs(runs, factors)
    if timed_runs >= RUNS_THAT_VALIDATE:  # which narrows the margin, so it comes before the verdicts
        runs = [run._replace(scenario=replace(run.scenario, device_validated=True)) for run in runs]
    elif timed_runs:
        notes.append(f"fewer than {RUNS_THAT_VALIDATE} timed runs cannot tell a slow cluster from a slow run")
    factors = product(factors, verdict_factors(_verdicts(runs, factors), base.scaled(factors)))
    factors = product(factors, {"margin_share": margin_factor(_verdicts(runs, factors), base.scaled(factors))})

    comparisons = [*compare_runs([*runs, *traced], factors), *compare_timings([*kernels, *collectives], factors)]
    notes += [*memory_doubts(runs, factors), *_doubts(factors, comparisons), *_suspicions(suspects)]
    network_gbit = start.inter_node_gbit_per_gpu
    if any(links.crosses_network(timing, cluster) for _, evidence in files for timing in evidence.collectives):
        network_gbit = cluster.inter_node_gbit_per_gpu
        if base.scaled(factors).network_efficiency > 1:
            notes.append(
                f"the network is faster than {network_gbit:g} Gbit/s a GPU; "
                "give its rate with --inter-node-gbit-per-gpu"
            )
    frameworks = {run.plan.framework for run in (*real, *traced)}
    described = (_described(path, evidence, [*real, *traced]) for path, evidence in files)
    all_factors = product(start.factors, factors)
    calibration = start.replace(
        framework=frameworks.pop() if len(frameworks) == 1 else None,
        inter_node_gbit_per_gpu=network_gbit,
        timed_runs=max(start.timed_runs, timed_runs),
        fitted_on=tuple(dict.fromkeys((*start.fitted_on, *filter(None, described)))),
        factors=all_factors,
        step_time_fit=step_time_fit(all_factors, by_step_times) or None,
        timed_parts=tuple(timed_parts) or None,
        jobs=jobs_of(_worth_keeping(real, notes)),
    )
    return Learnt(calibration, comparisons, notes, skipped_lines, suspects)


def _runs(files: Files, start: Calibration, hook: Hook | None) -> list[MeasuredRun]:
    """Those that `start` kept, unless they are given again, and those of the files. All on the factors of `start`."""
    earlier = start.replace(jobs=(), timed_runs=0)

    def prepared(path: Path | None, name: str, plan: Plan, *, is_traced: bool = False) -> MeasuredRun:
        plan = plan.replace(calibration=earlier, margin_gib=None)
        with naming(name):
            scenario = scenario_of(plan, hook)
            plan = plan.replace(strategy=checked_strategy(scenario, plan.chosen))
            return MeasuredRun(path, name, plan, scenario, measured_of(plan), is_traced)

    runs = []
    for path, evidence in files:
        for number, plan in enumerate(evidence.runs, 1):
            label = number if plan.id is None else plan.id
            runs.append(prepared(path, f"{path}, run {label}" if len(evidence.runs) > 1 else str(path), plan))
        runs += [prepared(path, str(path), plan, is_traced=True) for plan in evidence.traced]
    given = {jobs_of([run]) for run in runs} if start.jobs else set()
    kept = [prepared(None, f"earlier run {number}", plan) for number, plan in enumerate(kept_plans(start), 1)]
    return [*(run for run in kept if jobs_of([run]) not in given), *runs]


def _overrules_a_kept_failure(runs: Sequence[MeasuredRun]) -> bool:
    """Whether a new run finished where an earlier one did not. The earlier factors were bent to that failure."""
    kept = [run for run in runs if run.path is None]
    if not any(run.measured.oom for run in kept):
        return False
    now = [run for run in overruled([run for run in runs if not run.is_traced]) if run.path is None]
    return len(now) > len(overruled(kept))


def _base_constants(runs: Sequence[MeasuredRun], device: Device, context: Reading, start: Calibration) -> Constants:
    if runs:
        return runs[0].scenario.constants
    framework = catalog.framework(str(context.values.get("framework", "megatron")))
    return catalog.fitted().constants(device, framework.name).scaled(start.factors)


def _fit_timings(timings: Sequence[Timed], fit: Callable[[Sequence[Timed]], Factors], notes: list[str]) -> Factors:
    factors = fit(timings) if timings else {}
    return factors if _is_no_worse(compare_timings(timings, factors), notes) else {}


def _fit_step_times(
    runs: list[MeasuredRun], factors: Factors, settled: list[Observation], timed_parts: list[str], notes: list[str]
) -> tuple[Factors, list[Bottleneck]]:
    """Further factors, and the bottlenecks that the runs leave in doubt. `settled` are the direct timings."""
    suspects = [suspect for suspect in suspects_of(_cases(runs, factors)) if suspect.part.name not in timed_parts]
    sure = next((suspect for suspect in suspects if suspect.is_sure), None)
    slowdown = sure.factors if sure else {}
    further = product(slowdown, fit_time(_cases(runs, product(factors, slowdown)), settled))
    comparisons = compare_runs(_rebased(runs, factors), further)
    if not _is_no_worse([one for one in comparisons if one.key == "step_time_s"], notes):
        return {}, suspects
    if sure:
        notes.append(f"the slow runs point to {sure.part.words}, which is now priced {sure.severity:.2g} times slower")
        return further, []
    return further, suspects


def _fit_peaks(runs: list[MeasuredRun], traced: list[MeasuredRun], factors: Factors, notes: list[str]) -> Factors:
    further = fit_memory(_cases(runs, factors), _cases(traced, factors))
    comparisons = compare_runs(_rebased([*runs, *traced], factors), further)
    return further if _is_no_worse([one for one in comparisons if one.key.startswith("peak_")], notes) else {}


def _rebased(runs: Sequence[MeasuredRun], factors: Factors) -> list[MeasuredRun]:
    return [run._replace(scenario=run.scenario.calibrated(factors)) for run in runs]


def _cases(runs: Sequence[MeasuredRun], factors: Factors) -> list[tuple[Plan, Scenario]]:
    return [(run.plan, run.scenario) for run in _rebased(runs, factors)]


def _is_no_worse(comparisons: Sequence[Appraisal], notes: list[str]) -> bool:
    """Whether factors fit their own evidence as well as none do. Evidence that contradicts itself can defeat them."""
    errors = errors_of(comparisons)
    loss = sum(error.after - error.before for error in errors.values())
    if loss > NOTABLE_WORSENING:
        notes.append(f"the readings of {' and '.join(errors)} disagree so much that no constant is moved for them")
    return loss <= 0


def _timed_runs(runs: Sequence[MeasuredRun], factors: Factors) -> int:
    """Those that the fit agrees with."""
    times = [one for one in compare_runs(runs, factors) if one.key == "step_time_s"]
    return len(times) - len(outliers_of(times))


def _verdicts(runs: Sequence[MeasuredRun], factors: Factors) -> list[Verdict]:
    return [Verdict(run.measured.oom, run.predicted(factors)) for run in runs]


def _doubts(factors: Factors, comparisons: Sequence[Appraisal]) -> list[str]:
    notes = []
    for name, ratio in DOUBTFUL_RATIOS.items():
        if not 1 / ratio < factors.get(name, 1) < ratio:
            notes.append(f"{name} is {factors[name]:g}; check that each plan is its run's, in seconds and GiB")
    ratios = [one.after / one.measured for one in comparisons if one.key == "collectives"]
    if far := [ratio for ratio in ratios if max(ratio, 1 / ratio) >= COLLECTIVE_OUTLIER_RATIO]:
        notes.append(f"{len(far)} of {len(ratios)} collective timings are outliers, over twice or under half the fit's")
    return notes


def _suspicions(suspects: Sequence[Bottleneck]) -> list[str]:
    if not suspects:
        return []
    parts = " or ".join(suspect.part.words for suspect in suspects)
    return [f"the slow runs may have waited for {parts}; `planner measure`, or a run of an unlike plan, would tell"]


def _worth_keeping(runs: list[MeasuredRun], notes: list[str]) -> list[MeasuredRun]:
    if len(runs) > MOST_RUNS_KEPT:
        notes.append(f"all {len(runs):,} runs were fitted, and the calibration keeps the last {MOST_RUNS_KEPT}")
    return runs[-MOST_RUNS_KEPT:]


def _described(path: Path, evidence: Evidence, runs: Sequence[MeasuredRun]) -> str | None:
    """A line for `fitted_on`, if anything of the file was used."""
    real = [run.measured for run in runs if run.path == path and not run.is_traced]
    finished = [measured for measured in real if not measured.oom]
    kinds: dict[str, Sequence[object]] = {
        "timed run": [measured for measured in finished if measured.step_time_s],
        "memory reading": [one for one in finished if one.peak_allocated_gib or one.peak_reserved_gib],
        "out-of-memory run": [measured for measured in real if measured.oom],
        "traced step": evidence.traced,
        "timed collective": evidence.collectives,
        "timed kernel": evidence.kernels,
    }
    if not any(kinds.values()):
        kinds = {"finished run": finished}
    counts = [f"1 {kind}" if len(some) == 1 else f"{len(some)} {kind}s" for kind, some in kinds.items() if some]
    name = (path.name or path.resolve().name).encode(errors="replace").decode()
    return f"{name}: {', '.join(counts)}" if counts else None
