"""Takes back the part of a framework's fitted margin of memory that turns good plans down and prevents no failure.

A smooth loss stops halfway to a failed run that lies far out. So the margin is also sized by counting verdicts, as in a
user's calibration. That one is taken if it is narrower, and calls no more failed runs safe.
"""

from planner import catalog
from planner.evidence.fitting.verdicts import Verdict, margin_factor
from planner.plan import Plan
from planner.refit.scoring import score
from simulator.spec import Constants

MARGIN = "margin_share"


def without_useless_margins(fitted: catalog.Fitted, runs: list[Plan]) -> catalog.Fitted:
    for framework in fitted.measured_frameworks:
        scope = f"framework {framework}"
        fitted_factor = fitted.factors.get(scope, {}).get(MARGIN, 1)
        if fitted_factor <= 1:
            continue
        own_runs = [run for run in runs if run.framework == framework]
        counted_factor = margin_factor(_verdicts(_with_margin(fitted, scope, 1), own_runs), Constants())
        counted = _with_margin(fitted, scope, round(counted_factor, 3))
        if counted_factor < fitted_factor and _called_safe(counted, own_runs) <= _called_safe(fitted, own_runs):
            fitted = counted
    return fitted


def _with_margin(fitted: catalog.Fitted, scope: str, factor: float) -> catalog.Fitted:
    return fitted._replace(factors=fitted.factors | {scope: fitted.factors[scope] | {MARGIN: factor}})


def _verdicts(fitted: catalog.Fitted, runs: list[Plan]) -> list[Verdict]:
    sources = score(runs, lambda _: fitted).values()
    return [Verdict(each.ran_out, each.predicted) for source in sources for each in source.scored]


def _called_safe(fitted: catalog.Fitted, runs: list[Plan]) -> int:
    """Of the runs that ran out of memory."""
    failed = [run for run in runs if run.measured["oom"]]
    return sum(verdict.predicted.safe for verdict in _verdicts(fitted, failed))
