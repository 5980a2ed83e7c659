"""What a calibration read and learnt, as text."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from planner.evidence.fitting.appraisal import Appraisal, Outlier
from planner.evidence.learning import Learnt
from planner.report import words
from planner.report.terminal import table
from planner.report.trials.measured import signed_error

LABELS = {
    "step_time_s": "step time",
    "peak_allocated_gib": "allocated memory",
    "peak_reserved_gib": "reserved memory",
    "oom": "wrong memory verdicts",
    "collectives": "collectives",
    "kernels": "kernels",
}
MOST_OUTLIERS_SHOWN = 10
MOST_READINGS_SHOWN = 30


def calibration_text(learnt: Learnt, output: Path) -> str:
    calibration = learnt.calibration
    title = f"Calibrated {calibration.device}"
    if calibration.framework:
        title += f" with {calibration.framework}"
    if calibration.inter_node_gbit_per_gpu:
        title += f", at {calibration.inter_node_gbit_per_gpu:g} Gbit/s a GPU between nodes,"
    heading = [f"{title} on", *(f"  {line}" for line in calibration.fitted_on)]
    blocks = [
        "\n".join(map(words.printable, heading)),
        _readings_text(learnt.comparisons),
        _errors_text(learnt),
        _factors_text(learnt),
        _outliers_text(learnt.outliers),
        f"Next: add --calibration {shlex.quote(str(output))} to any command",
    ]
    return "\n\n".join(filter(None, blocks))


def _readings_text(comparisons: Sequence[Appraisal]) -> str:
    """Each run under a line that says what it was taken to be. A collective is shown at its largest size only."""
    shown = _worth_showing(comparisons)
    lines = table([("", "measured", "before", "after"), *map(_reading_row, shown[:MOST_READINGS_SHOWN])]).split("\n")
    text = ["What was read, and the error of each prediction (+ is too slow or too large):", lines[0]]
    heading = None
    for one, line in zip(shown, lines[1:], strict=False):
        if heading != _heading(one):
            heading = _heading(one)
            text.append(words.printable(f"  {heading}"))
        text.append(line)
    if len(shown) > MOST_READINGS_SHOWN:
        text.append(f"  and {len(shown) - MOST_READINGS_SHOWN:,} more; --json lists them")
    return "\n".join(text) if shown else ""


def _worth_showing(comparisons: Sequence[Appraisal]) -> list[Appraisal]:
    with_figures = {one.source for one in comparisons if one.key != "oom"}
    shown: dict[object, Appraisal] = {}
    for index, one in enumerate(comparisons):
        if one.key == "collectives":
            shown[one.source, str(one.subject).rpartition(",")[0]] = one
        elif one.key != "oom" or one.measured or one.before or one.source not in with_figures:
            shown[index] = one
    return list(shown.values())


def _heading(one: Appraisal) -> str:
    if isinstance(one.subject, str):
        return one.source
    plan = one.subject
    job = f"{plan.job.global_batch:,} x {plan.job.seq_len:,} tokens, {plan.job.precision}"
    model = f"{plan.model.layers} layers of {plan.model.hidden} on {plan.cluster.gpus:,} x {plan.cluster.device_name}"
    return f"{one.source}: {model}, {job}; {words.layout(plan.chosen)}; recompute {words.recompute(plan.chosen)}"


def _reading_row(one: Appraisal) -> tuple[str, ...]:
    if one.key == "oom":
        verdicts = ("does not fit" if is_over else "fits" for is_over in (one.before, one.after))
        return "  memory", "ran out" if one.measured else "finished", *verdicts
    errors = (signed_error(one.before, one.measured), signed_error(one.after, one.measured))
    if isinstance(one.subject, str):
        return f"  {one.subject}", f"{1e3 * one.measured:,.3f} ms", *errors
    return f"  {LABELS[one.key]}", _figure(one.key, one.measured), *errors


def _errors_text(learnt: Learnt) -> str:
    rows: list[Sequence[object]] = [("Mean error on this evidence", "readings", "before", "after")]
    for key, error in learnt.errors.items():
        if key == "oom":
            wrong = (round(share * error.readings) for share in (error.before, error.after))
            rows.append((LABELS[key], error.readings, *wrong))
        else:
            rows.append((LABELS[key], error.readings, f"{error.before:.1%}", f"{error.after:.1%}"))
    return table(rows) if learnt.errors else ""


def _factors_text(learnt: Learnt) -> str:
    if factors := learnt.calibration.factors:
        return table([("Constant", "factor"), *((name, f"{factor:.3f}") for name, factor in factors.items())])
    if learnt.outliers or learnt.notes:
        return "No constant moved."
    return "The shipped constants already agree with this evidence."


def _outliers_text(outliers: Sequence[Outlier]) -> str:
    if not outliers:
        return ""
    lines = [f"  {words.printable(one.run)}: {_disagreement(one)}" for one in outliers[:MOST_OUTLIERS_SHOWN]]
    if len(outliers) > len(lines):
        lines.append(f"  and {len(outliers) - len(lines):,} more; --json lists them")
    return "\n".join(["The factors do not explain these; each still holds for its own plan:", *lines])


def _disagreement(outlier: Outlier) -> str:
    if outlier.key == "oom":
        return "ran out of memory, but still fits" if outlier.measured else "finished, but still does not fit"
    measured = _figure(outlier.key, outlier.measured)
    return f"{LABELS[outlier.key]} {measured}, against {_figure(outlier.key, outlier.predicted)} predicted"


def _figure(key: str, value: float) -> str:
    return words.seconds(value) if key == "step_time_s" else f"{value:.1f} GiB"
