"""Finds evidence that contradicts other evidence. A fit would average it into something that is true of neither."""

from collections.abc import Iterator, Sequence

from planner import similarity
from planner.evidence import links
from planner.evidence.measured_run import MeasuredRun
from planner.evidence.setting import Files

STEP_RATIO = 1.15  # runs of one plan repeat within a few percent
COLLECTIVE_RATIO = 1.5


def run_disagreements(runs: Sequence[MeasuredRun]) -> Iterator[str]:
    by_plan: dict[object, list[MeasuredRun]] = {}
    for run in runs:
        plan = run.plan
        model = plan.model.replace(name="")
        key = (plan.framework, model, plan.cluster, plan.job, similarity.identity(plan.chosen))
        by_plan.setdefault(key, []).append(run)
    for repeats in by_plan.values():
        failed = [run for run in repeats if run.measured.oom]
        finished = [run for run in repeats if not run.measured.oom]
        if failed and finished:
            yield f"{failed[0].name} and {finished[0].name} disagree: the same plan ran out of memory, and finished"
        times = sorted((time_s, run.name) for run in finished if (time_s := run.measured.step_time_s))
        if times and times[-1][0] > STEP_RATIO * times[0][0]:
            fast_s, fast = times[0]
            slow_s, slow = times[-1]
            yield f"{fast} and {slow} disagree: a step of the same plan took {fast_s:.3g} s and {slow_s:.3g} s"


def collective_disagreements(files: Files) -> Iterator[str]:
    """Each file's rate for a collective on a group of ranks, at the largest size that all those files timed."""
    by_group: dict[tuple[str, int, int], dict[str, dict[int, float]]] = {}
    for path, evidence in files:
        for curve in links.curves(evidence.collectives):
            times_s = {timing.size_bytes: timing.time_s for timing in curve}
            by_group.setdefault(curve[0].group, {})[str(path)] = times_s
    for (kind, ranks, _), by_file in by_group.items():
        common = set.intersection(*map(set, by_file.values()))
        rates = []
        for name, times_s in by_file.items():
            size_bytes = max(common or times_s)
            if common or size_bytes >= links.LARGE_BYTES:  # large messages have one rate, whatever their size
                rates.append((size_bytes / times_s[size_bytes] / 1e9, name))
        if rates and max(rates)[0] > COLLECTIVE_RATIO * min(rates)[0]:
            fast_rate, fast = max(rates)
            slow_rate, slow = min(rates)
            yield (
                f"{fast} and {slow} disagree: {kind} on {ranks} ranks moved {fast_rate:.3g} and {slow_rate:.3g} GB/s. "
                "Calibrate on the one that shows the cluster as it is now"
            )
