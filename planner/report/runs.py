"""A table of priced records, row by row. Its columns have fixed widths, as later rows are not yet known."""

from planner.report import words
from planner.report.words import printable
from planner.runs import Outcome

_ROW = "{:<24} {:>9} {:>9} {:>6} {:>9} {:>9}  {}"
HEADER = _ROW.format("id", "step", "tokens/s", "MFU", "alloc GiB", "resv GiB", "memory")


def row(outcome: Outcome) -> str:
    name = printable(outcome.id)
    if not outcome.plan or not (p := outcome.plan.predicted):
        return f"{name:<24} error on line {outcome.line}: {printable(outcome.error)}"
    verdict = "safe" if p.safe else "fits, inside the margin" if p.fits else "does not fit"
    if p.fits and p.overfills_host:
        verdict = "does not fit the host"
    return _ROW.format(
        name,
        words.seconds(p.step_time_s),
        words.count(p.tokens_per_s),
        f"{p.mfu:.1%}",
        f"{p.peak_allocated_gib:.1f}",
        f"{p.peak_reserved_gib:.1f}",
        verdict
        + (f"; {outcome.plan.framework} would refuse it" if outcome.plan.objections else "")
        + printable(outcome.plan.doubt()),
    )


def failures(failed: int, records: int) -> str:
    return f"{failed:,} of {records:,} records could not be priced"
