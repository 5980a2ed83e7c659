"""A simulated step, divided up in the way that a real trace is."""

from typing import NamedTuple

from planner.evidence.traces.measurement import ACTIVITIES, TimeSpan
from simulator.cost.table import LayerRun, durations
from simulator.schedules import FORWARD, WEIGHT
from simulator.step.estimate import Step
from simulator.step.graph import end_times, graph


class Predicted(NamedTuple):
    busy_s: list[dict[str, float]]  # by pipeline rank, then by activity
    passes_s: list[dict[str, float]]  # by stage: one micro-batch's forward and backward
    spans: list[list[TimeSpan]]  # by pipeline rank


def predict(step: Step, *, kernels_only: bool) -> Predicted:
    """With `kernels_only`, a pass's exposed traffic counts as communication and its wait for the host as idle."""
    table = step.table
    stages = step.table.shape.stages
    times = durations(table, step.stages)
    passes_s = [{"forward": times[n], "backward": times[stages + n] + times[2 * stages + n]} for n in range(stages)]
    busy_s = [dict.fromkeys(ACTIVITIES, 0.0) for _ in range(table.shape.pp)]
    spans: list[list[TimeSpan]] = [[] for _ in busy_s]
    rank_of = {stage: rank for rank, own in enumerate(table.stages_by_rank) for stage in own}
    work = graph(table.shape)
    delays = [*table.hops_s, 0.0, 0.0]
    ends = end_times(work, times, table.hops_s)
    for node in range(1, len(ends)):
        direction, stage = divmod(work.slot[node], stages)
        rank = rank_of[stage]
        start_s = ends[node] - times[work.slot[node]]
        # Of a wait, only the part during which the tensor is under way is communication.
        if (wait_s := min(start_s - ends[work.previous[node]], delays[work.link[node]])) > 1e-9:
            spans[rank].append(TimeSpan(start_s - wait_s, start_s, "communication", "receive"))
            busy_s[rank]["communication"] += wait_s
        if direction == WEIGHT and table.shape.pairs_passes:  # a pair's wait for its input
            continue
        activity = "forward" if direction == FORWARD else "backward"
        spans[rank].append(
            TimeSpan(start_s, ends[node], activity, ("forward", "backward", "weight gradient")[direction])
        )
    for stage, runs in enumerate(step.stages):
        if kernels_only:
            shares = [_kernel_times(step, run) for run in runs]
            forward_s, backward_s, traffic_s = (sum(column) for column in zip(*shares, strict=True))
            passes_s[stage] = {"forward": forward_s, "backward": backward_s}
            busy_s[rank_of[stage]]["communication"] += table.shape.micro_batches * traffic_s
        for activity, time_s in passes_s[stage].items():
            busy_s[rank_of[stage]][activity] += table.shape.micro_batches * time_s
    for rank, own in enumerate(spans):
        tails = [(run.layers, step.costing.tail(step.layer(run), table.shape.vpp)) for run in step.rank_runs(rank)]
        clock_s = max(ends)
        for part, (activity, name) in enumerate((("communication", "gradient sync"), ("optimizer", "optimizer"))):
            if time_s := sum(layers * tail[part] for layers, tail in tails):
                own.append(TimeSpan(clock_s, clock_s + time_s, activity, name))
                busy_s[rank][activity] += time_s
                clock_s += time_s
    return Predicted(busy_s, passes_s, spans)


def _kernel_times(step: Step, run: LayerRun) -> tuple[float, float, float]:
    """The forward's kernels, the backward's with its recompute, and the exposed traffic of both."""
    totals = step.layer(run).totals
    passes = step.costing.passes
    forward_s = passes.slowdown * totals.forward.kernels_s
    backward_s = passes.slowdown * totals.backward.kernels_s
    rerun = passes.straggling * step.pass_causes(run)["recompute"] / (passes.slowdown * totals.forward.total_s or 1)
    host_s = passes.slowdown * (totals.forward.host * (1 + rerun) + totals.backward.host)
    backward_s += rerun * forward_s
    traffic_s = max(0.0, run.cost.forward_s + run.cost.backward_s - forward_s - backward_s - host_s)
    return run.layers * forward_s, run.layers * backward_s, run.layers * traffic_s
