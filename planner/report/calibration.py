"""What a calibration learnt, as text."""

import shlex
from pathlib import Path

from planner.evidence.learning import Learnt, Outlier
from planner.report import words
from planner.report.terminal import table

LABELS = {
    "step_time_s": "step time",
    "peak_allocated_gib": "allocated memory",
    "peak_reserved_gib": "reserved memory",
    "oom": "wrong memory verdicts",
    "collectives": "collectives",
}
MOST_OUTLIERS_SHOWN = 10


def skipped_text(path: Path, lines: int) -> str:
    return f"{path}: lines skipped: {lines:,}"


def calibration_text(learnt: Learnt, output: Path) -> str:
    calibration, outliers = learnt.calibration, learnt.outliers
    title = f"Calibrated {calibration.device}" + (f" with {calibration.framework}" if calibration.framework else "")
    if calibration.inter_node_gbit_per_gpu:
        title += f", at {calibration.inter_node_gbit_per_gpu:g} Gbit/s a GPU between nodes,"
    errors: list[list[object]] = [["Error on this evidence", "readings", "before", "after"]]
    for key, (readings, *both) in learnt.errors.items():
        errors.append([LABELS[key], readings, *(round(e * readings) if key == "oom" else f"{e:.1%}" for e in both)])
    factors = [("Constant", "factor"), *((name, f"{factor:.3f}") for name, factor in calibration.factors.items())]
    unmoved = "No constant moved." if outliers else "The shipped constants already agree with this evidence."
    blocks = [
        "\n".join(map(words.printable, [f"{title} on", *(f"  {line}" for line in calibration.fitted_on)])),
        table(errors),
        table(factors) if calibration.factors else unmoved,
    ]
    if outliers:
        lines = [f"  {words.printable(o.run)}: {_disagreement(o)}" for o in outliers[:MOST_OUTLIERS_SHOWN]]
        lines += [f"  and {len(outliers) - len(lines):,} more; --json lists them"] * (len(outliers) > len(lines))
        blocks.append("\n".join(["Treated as outliers:", *lines]))
    return "\n\n".join([*blocks, f"Next: add --calibration {shlex.quote(str(output))} to any command"])


def _disagreement(outlier: Outlier) -> str:
    if outlier.key == "oom":
        return "ran out of memory, but still fits" if outlier.measured else "finished, but still does not fit"
    show = words.seconds if outlier.key == "step_time_s" else "{:.1f} GiB".format
    return f"{LABELS[outlier.key]} {show(outlier.measured)}, against {show(outlier.predicted)} predicted"
