"""Memory evidence that cannot be true of its plan. The cause is a wrong plan, device or unit."""

from collections.abc import Callable, Mapping

from planner.evidence.fitting.measured_run import MeasuredRun
from planner.evidence.fitting.run_factors import fit_memory
from planner.evidence.fitting.verdicts import MOST_UNEXPLAINED
from simulator.step.prediction import Prediction

ROUNDING = 1.02  # logs round, and drivers report slightly different capacities for one device
DOUBTFUL_OVERHEAD = 0.1  # of the memory, added outside tensors
MOST_RUNS_NAMED = 5


def possible(runs: list[MeasuredRun], notes: list[str]) -> list[MeasuredRun]:
    """Those whose peaks a device can have. The others are named in `notes`."""
    return _sifted(runs, _impossible_peak, "left out", notes)


def believable(runs: list[MeasuredRun], notes: list[str]) -> list[MeasuredRun]:
    """Those fit to move constants. A failure is judged once the finished runs have said how memory differs here."""
    if not any(run.measured.oom for run in runs):
        return runs
    factors = fit_memory([(run.plan, run.scenario) for run in runs if not run.measured.oom])

    def fault(run: MeasuredRun) -> str | None:
        return _unexplained(run, run.predicted(factors)) if run.measured.oom else None

    return _sifted(runs, fault, "left out of the fit, and held against its own plan only", notes)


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
