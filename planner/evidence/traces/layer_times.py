"""Turns measured stage times into the balancer's costs for each layer kind."""

import numpy as np

from planner.evidence.traces.compare import PASSES, Comparison
from simulator.cost.costing import PLAIN
from simulator.cost.table import LayerRun, Row, Table
from simulator.errors import InputError
from simulator.step.estimate import Step

# Stages that hold the same layers cannot tell kinds apart. This weak pull keeps those in the simulator's proportions.
PULL = 1e-3
LEAST_FACTOR = 0.05  # of the overall one; noise must not make a layer free


def measured_table(step: Step, comparison: Comparison) -> Table:
    """The simulator's table, with each kind's forward and backward scaled so that the stages add up as measured."""
    table = step.table
    rows = [*table.rows, table.first, table.last]
    if comparison.stages:
        units = [([stage.stage], stage.passes) for stage in comparison.stages]
    else:
        units = [(table.stages_by_rank[row.pipeline_rank], row.times) for row in comparison.pipeline_ranks]
    # For each measured unit and each kind: the time in forward, in plain backward, and in rerunning the forward.
    parts = np.zeros((3, len(units), len(rows)))
    targets = np.zeros((2, len(units)))
    for unit, (stages, pairs) in enumerate(units):
        for run in (run for stage in stages for run in step.stages[stage]):
            kind = next(index for index, row in enumerate(rows) if row is run.row)
            parts[:, unit, kind] += run.layers * np.array(_parts(run))
        for side, name in enumerate(PASSES):
            predicted_s = (parts[0] if side == 0 else parts[1] + parts[2])[unit].sum() + table.pass_s * len(stages)
            # As a ratio, since a profiler's trace measures the kernels alone and a layer's cost holds its traffic too.
            targets[side, unit] = predicted_s * (pairs[name].measured_s or 0) / (pairs[name].predicted_s or 1)
    if not targets.any(axis=1).all():
        raise InputError("the trace does not time both forward and backward, so it gives no layer costs")
    forward = _factors(parts[0], targets[0])
    backward = _factors(parts[1], np.maximum(targets[1] - parts[2] @ forward, LEAST_FACTOR * targets[1]))
    *body, first, last = (_scaled(row, float(a), float(b)) for row, a, b in zip(rows, forward, backward, strict=True))
    return table._replace(rows=tuple(body), first=first, last=last, pass_s=0)


def _plain_backward_s(row: Row) -> float:
    return row.under(min(PLAIN, len(row.options) - 1)).backward_s


def _parts(run: LayerRun) -> tuple[float, float, float]:
    plain_s = _plain_backward_s(run.row)
    return run.cost.forward_s, plain_s, run.cost.backward_s - plain_s


def _factors(predicted_s: np.ndarray, measured_s: np.ndarray) -> np.ndarray:
    """Least squares on the relative errors. A kind that would fall below the floor is held there."""
    overall = measured_s.sum() / (predicted_s.sum() or 1)
    shares = overall * predicted_s[measured_s > 0] / measured_s[measured_s > 0, None]
    factors = np.ones(shares.shape[1])
    free = np.ones(shares.shape[1], dtype=bool)
    while free.any():
        own = shares[:, free]
        gaps = 1 - shares @ np.where(free, 1, factors)
        factors[free] = 1 + np.linalg.solve(own.T @ own + PULL**2 * np.eye(free.sum()), own.T @ gaps)
        if factors.min() >= LEAST_FACTOR:
            break
        lowest = factors.argmin()
        factors[lowest] = LEAST_FACTOR
        free[lowest] = False
    return np.asarray(overall * factors)


def _scaled(row: Row, forward: float, backward: float) -> Row:
    plain_s = _plain_backward_s(row)
    options = tuple(
        cost
        and cost._replace(
            forward_s=forward * cost.forward_s,
            backward_s=backward * plain_s + forward * (cost.backward_s - plain_s),
            weight_s=backward * cost.weight_s,
        )
        for cost in row.options
    )
    return row._replace(options=options)
