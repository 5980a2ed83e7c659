"""Evidence that cannot be true of its plan. The cause is a wrong plan, device or unit, or a run that did not train."""

from collections.abc import Callable, Mapping

from planner.evidence.fitting.measured_run import MeasuredRun, by_plan
from planner.evidence.fitting.run_factors import fit_memory
from planner.evidence.fitting.verdicts import MOST_UNEXPLAINED
from planner.inputs.defaults import is_fine_tuning
from planner.measurements import is_misfit, memory_ratio
from simulator.layers.counts import sequence_flops
from simulator.scenario import Scenario
from simulator.step.prediction import Prediction

ROUNDING = 1.02  # logs round, and drivers report slightly different capacities for one device
DOUBTFUL_OVERHEAD = 0.1  # of the memory, added outside tensors
MOST_RUNS_NAMED = 5
SECONDING_RATIO = 1.2  # another plan's memory that is this far off, the same way, bears a misfit out
_HELD_APART = "left out of the fit, and held against its own plan only"


def possible(runs: list[MeasuredRun], notes: list[str]) -> list[MeasuredRun]:
    """Those whose peaks and speed a device can have. The others are named in `notes`."""

    def fault(run: MeasuredRun) -> str | None:
        if run.measured.oom or not run.measured.step_time_s:
            return _impossible_peak(run)
        return _impossible_peak(run) or impossible_time(run.measured.step_time_s, run.scenario)

    return _sifted(runs, fault, "left out", notes)


def impossible_time(step_s: float, scenario: Scenario) -> str | None:
    """Says so if the model's own arithmetic takes longer, even at the datasheet's rate."""
    job = scenario.job
    lengths_vary = not job.packing and job.padding != "max_length"
    if is_fine_tuning(scenario.framework.name, job) and lengths_vary and job.sample_tokens is None:
        return None  # `seq_len` is only a limit, so the step's work is unknown
    device = scenario.device
    narrow_tflops = {"fp8": device.fp8_tflops, "nvfp4": max(device.fp4_tflops, device.fp8_tflops)}
    peak_tflops = max(device.bf16_tflops, narrow_tflops.get(job.precision, 0))
    step_flops = job.global_batch * sequence_flops(scenario.model, job, scenario.hook)
    tflops = step_flops / step_s / scenario.cluster.gpus / 1e12
    if tflops <= peak_tflops:
        return None
    return (
        f"a step of {step_s:.3g} s would take {tflops:,.0f} TFLOP/s of a device whose peak is {peak_tflops:,.0f}; "
        "check the unit, and that the plan is the run's"
    )


def overruled(runs: list[MeasuredRun]) -> list[MeasuredRun]:
    """The failures of plans that also finished. A failure may have another cause, but a plan that finished did fit."""
    both = (repeats for repeats in by_plan(runs) if not all(run.measured.oom for run in repeats))
    return [run for repeats in both for run in repeats if run.measured.oom]


def of_their_plans(runs: list[MeasuredRun], notes: list[str]) -> list[MeasuredRun]:
    """Without those whose memory is so far off that the config is likely another run's, unless another plan agrees."""
    if not any(run.measured.peak_allocated_gib or run.measured.peak_reserved_gib for run in runs):
        return runs
    predictions = {id(run): run.predicted({}) for run in runs}
    plan_numbers = {id(run): number for number, repeats in enumerate(by_plan(runs)) for run in repeats}

    def fault(run: MeasuredRun) -> str | None:
        ratio = memory_ratio(run.measured, predictions[id(run)])
        if not is_misfit(ratio):
            return None
        others = (other for other in runs if plan_numbers[id(other)] != plan_numbers[id(run)])
        if any(_bears_out(ratio, other, predictions[id(other)]) for other in others):
            return None
        return (
            f"its memory is {ratio:.2g} times its plan's, so the config is probably not the run's; check the "
            "micro-batch, recompute and sharding. If they are right, add a run of another plan"
        )

    return _sifted(runs, fault, _HELD_APART, notes)


def _bears_out(ratio: float, other: MeasuredRun, predicted: Prediction) -> bool:
    """Whether another plan's run also took more memory than predicted, or also less."""
    if other.measured.oom:  # with room to spare, which the misfit helps to explain
        spare = 1 - max(rank.needed_gib for rank in predicted.memory_by_rank) / predicted.capacity_gib
        added = (ratio - 1) * predicted.peak_allocated_gib / predicted.capacity_gib
        return added > 0 and DOUBTFUL_OVERHEAD < spare <= added + MOST_UNEXPLAINED
    other_ratio = memory_ratio(other.measured, predicted)
    return other_ratio > SECONDING_RATIO if ratio > 1 else other_ratio < 1 / SECONDING_RATIO


def believable(runs: list[MeasuredRun], notes: list[str]) -> list[MeasuredRun]:
    """Those fit to move constants. A failure is judged once the finished runs have said how memory differs here."""
    if not any(run.measured.oom for run in runs):
        return runs
    dropped = {id(run) for run in overruled(runs)}  # `run_disagreements` names them
    runs = [run for run in runs if id(run) not in dropped]
    factors = fit_memory([(run.plan, run.scenario) for run in runs if not run.measured.oom])

    def fault(run: MeasuredRun) -> str | None:
        return _unexplained(run, run.predicted(factors)) if run.measured.oom else None

    return _sifted(runs, fault, _HELD_APART, notes)


def memory_doubts(runs: list[MeasuredRun], factors: Mapping[str, float]) -> list[str]:
    """About a calibration with these factors."""
    unexplained = []
    added_gib = 0.0
    for run in runs:
        after = run.predicted(factors)
        added_gib = max(added_gib, _overhead_gib(after) - _overhead_gib(run.predicted({})))
        if why := _unexplained(run, after):
            unexplained.append(f"{run.name}: {why}")
    notes = _first(unexplained)
    if runs and added_gib > DOUBTFUL_OVERHEAD * runs[0].scenario.device.memory_gib:
        notes.append(
            f"to agree with these runs, a plan now needs up to {added_gib:.0f} GiB more outside its tensors; "
            "check that each plan is its run's, and that each run had the device to itself"
        )
    return notes


def _impossible_peak(run: MeasuredRun) -> str | None:
    if run.measured.oom:  # its peaks are never used
        return None
    allocated = run.measured.peak_allocated_gib
    reserved = run.measured.peak_reserved_gib
    capacity_gib = run.scenario.device.memory_gib
    for key, peak in (("peak_allocated_gib", allocated), ("peak_reserved_gib", reserved)):
        if peak and peak > ROUNDING * capacity_gib:
            return f"{key} is {peak:g}, but the device has {capacity_gib:g} GiB; check the unit and the device"
    if allocated and reserved and allocated > ROUNDING * reserved:
        return f"peak_allocated_gib is {allocated:g}, above the {reserved:g} reserved; check that they are not swapped"
    return None


def _unexplained(run: MeasuredRun, predicted: Prediction) -> str | None:
    needed_gib = max(rank.needed_gib for rank in predicted.memory_by_rank)
    spare = 1 - needed_gib / predicted.capacity_gib
    if (spare if run.measured.oom else -spare) <= MOST_UNEXPLAINED:
        return None
    doubt = f"but its plan needs {needed_gib:.1f} of {predicted.capacity_gib:g} GiB; check that the plan is its own"
    if run.measured.oom:
        return f"it ran out of memory, {doubt}, and that it had the device to itself"
    return f"it finished, {doubt}"


def _overhead_gib(predicted: Prediction) -> float:
    return max(rank.needed_gib - rank.allocated_gib for rank in predicted.memory_by_rank)


def _sifted(
    runs: list[MeasuredRun], fault: Callable[[MeasuredRun], str | None], fate: str, notes: list[str]
) -> list[MeasuredRun]:
    judged = [(run, fault(run)) for run in runs]
    notes += _first([f"{run.name}: {fate}: {why}" for run, why in judged if why])
    return [run for run, why in judged if not why]


def _first(notes: list[str]) -> list[str]:
    if len(notes) <= MOST_RUNS_NAMED:
        return notes
    return [*notes[:MOST_RUNS_NAMED], f"and {len(notes) - MOST_RUNS_NAMED:,} more like these"]
