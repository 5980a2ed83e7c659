"""Finds evidence that contradicts other evidence. A fit would average it into something that is true of neither."""

from collections.abc import Iterator, Sequence
from statistics import median

from planner.evidence.fitting import links
from planner.evidence.fitting.measured_run import MeasuredRun, by_plan
from planner.evidence.fitting.setting import Files
from planner.evidence.observations import collective_s
from simulator.spec import Cluster, Constants, Device

STEP_RATIO = 1.15  # runs of one plan repeat within a few percent
COLLECTIVE_RATIO = 1.8


def run_disagreements(runs: Sequence[MeasuredRun]) -> Iterator[str]:
    for repeats in by_plan(runs):
        failed = [run for run in repeats if run.measured.oom]
        finished = [run for run in repeats if not run.measured.oom]
        if failed and finished:
            yield (
                f"{failed[0].name} and {finished[0].name} disagree: the same plan ran out of memory, and finished. "
                "So it fits, and the failure is left out of the fit"
            )
        times = sorted((time_s, run.name) for run in finished if (time_s := run.measured.step_time_s))
        if times and times[-1][0] > STEP_RATIO * times[0][0]:
            fast_s, fast = times[0]
            slow_s, slow = times[-1]
            yield f"{fast} and {slow} disagree: a step of the same plan took {fast_s:.3g} s and {slow_s:.3g} s"


def collective_disagreements(files: Files, cluster: Cluster, device: Device, constants: Constants) -> Iterator[str]:
    """Files may time other sizes on other ranks, so each is judged by how much slower than predicted it was."""
    slowdowns: dict[tuple[str, bool], dict[str, list[float]]] = {}  # by kind and link, and then by file
    for path, evidence in files:
        for *_, largest in links.curves(evidence.collectives):
            if largest.size_bytes >= links.LARGE_BYTES:
                predicted_s = collective_s(cluster, device, *largest.group, largest.size_bytes, constants)
                by_file = slowdowns.setdefault((largest.kind, links.crosses_network(largest, cluster)), {})
                by_file.setdefault(str(path), []).append(largest.time_s / predicted_s)
    for (kind, is_network), by_file in slowdowns.items():
        typical = {name: median(own) for name, own in by_file.items()}
        fast = min(typical, key=typical.__getitem__)
        slow = max(typical, key=typical.__getitem__)
        if (ratio := typical[slow] / typical[fast]) > COLLECTIVE_RATIO:
            link = "between nodes" if is_network else "within a node"
            yield (
                f"{fast} and {slow} disagree: {kind} {link} is {ratio:.2g} times slower in the second. "
                "Calibrate on the one that shows the cluster as it is now"
            )
