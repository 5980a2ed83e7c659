"""Step time and memory of one strategy."""

import math
from functools import lru_cache

from simulator.cost.costing import FULL, Costing, Layer, shape_of, split_of
from simulator.cost.passes import CAUSES, Passes, selective
from simulator.cost.table import Run, stage_runs, time_step
from simulator.layers.counts import sequence_flops
from simulator.scenario import Scenario
from simulator.spec import GIB, Strategy
from simulator.step.headroom import Headroom, headroom, unvalidated
from simulator.step.memory import Peak, peaks
from simulator.step.prediction import Prediction, RankMemory

UNVALIDATED_SPREAD = 0.15  # added in quadrature to the 80% interval, for each untested part

_passes = lru_cache(maxsize=256)(Passes)  # strategies of one job share most of their parts


class Step:
    """A settled strategy laid out over its stages: what the estimate and every view of the step are read from."""

    def __init__(self, scenario: Scenario, strategy: Strategy) -> None:
        self.scenario, self.strategy = scenario, strategy
        self.costing = costing = Costing.of(_passes(scenario), strategy)
        self.table = table = costing.table(shape_of(strategy, scenario.job.global_batch), strategy.recompute_modules)
        self.stages = stage_runs(table, split_of(strategy))
        self.timing = time_step(table, self.stages)
        rows, layers = (*table.rows, table.first, table.last), (*costing.body, costing.first, costing.last)
        self._layers = {id(row): layer for row, layer in zip(rows, layers, strict=True)}

    def layer(self, run: Run) -> Layer:
        return self._layers[id(run.row)]

    def modules(self, run: Run) -> tuple[str, ...] | None:
        """What these layers recompute; None for everything."""
        if run.option == FULL:
            return None
        has_layers = run.option > FULL or (run.row is self.table.last and self.scenario.model.mtp_layers)
        return self.strategy.recompute_modules if has_layers else ()

    def rank_runs(self, rank: int) -> list[Run]:
        return [run for stage in self.table.stages_by_rank[rank] for run in self.stages[stage]]

    def pass_causes(self, run: Run) -> dict[str, float]:
        """Where the time of one layer's forward and backward goes."""
        totals, modules = self.layer(run).totals, self.modules(run)
        scale = self.scenario.constants.time_scale
        causes = {name: scale * (a + b) for name, a, b in zip(CAUSES, totals.forward_s, totals.backward_s, strict=True)}
        rerun_s = sum(totals.forward_s) * any(totals.backward_s) if modules is None else selective(totals, modules)[0]
        causes["recompute"] = scale * rerun_s
        whole_s = run.cost.forward_s + run.cost.backward_s
        waits = "offload" if run.cost.host_bytes and self.strategy.zero < 2 else "dp"
        causes[waits] = whole_s / self.costing.straggling - sum(causes.values())
        causes["imbalance"] += whole_s * (1 - 1 / self.costing.straggling)
        return causes

    def time_by_cause(self) -> dict[str, float]:
        shape, timing = self.table.shape, self.timing
        times = dict.fromkeys((*CAUSES, "recompute", "dp", "offload", "bubble", "optimizer"), 0.0)
        alike: dict[tuple[int, int], list[Run]] = {}
        for runs in self.stages:
            for run in runs:
                alike.setdefault((id(run.row), run.option), []).append(run)
        for runs in alike.values():
            passes = sum(run.layers for run in runs) * shape.micro_batches / shape.pp
            for name, time_s in self.pass_causes(runs[0]).items():
                times[name] += passes * time_s
        times["host"] += 2 * self.table.pass_s * shape.vpp * shape.micro_batches
        times["bubble"] = timing.pipeline_s - sum(times.values())
        for run in self.rank_runs(timing.tails_s.index(max(timing.tails_s))):
            sync_s, optimizer_s = self.costing.tail(self.layer(run), shape.vpp)
            times["dp"] += run.layers * sync_s
            times["optimizer"] += run.layers * optimizer_s
        times["optimizer"] += self.table.step_s
        return {name: time_s for name, time_s in times.items() if time_s > 1e-9 * timing.step_s}


def predict(scenario: Scenario, strategy: Strategy) -> Prediction:
    """For a strategy that `soundness.settle` returned."""
    step = Step(scenario, strategy)
    job, device, step_s = scenario.job, scenario.device, step.timing.step_s
    by_rank = peaks(step.table, step.stages)
    room = headroom(scenario, step.costing.grid, strategy.pp)
    memory = tuple(_rank_memory(step, room, rank, peak) for rank, peak in enumerate(by_rank))
    worst = max(memory, key=lambda rank: rank.allocated_gib)
    untested = unvalidated(scenario)
    if scenario.model.moe and strategy.ep == 1 and strategy.zero >= 2 and strategy.dp * strategy.cp > 1:
        untested += ("experts under ZeRO-2 or 3 without EP",)
    spread = math.exp(math.hypot(scenario.constants.time_spread, UNVALIDATED_SPREAD * math.sqrt(len(untested))))
    flops = job.global_batch * sequence_flops(scenario.model, job, scenario.hook)
    on_host = [
        peak.host_bytes + sum(run.layers * step.layer(run).state.host_bytes for run in step.rank_runs(rank))
        for rank, peak in enumerate(by_rank)
    ]
    return Prediction(
        step_time_s=step_s,
        step_time_range_s=(step_s / spread, step_s * spread),
        tokens_per_s=job.global_batch * job.seq_len / step_s,
        mfu=flops / (step_s * scenario.cluster.gpus * 1e12 * device.bf16_tflops),
        peak_allocated_gib=worst.allocated_gib,
        peak_reserved_gib=reserved_gib(scenario, worst.allocated_gib, worst.needed_gib),
        capacity_gib=device.memory_gib,
        host_memory_gib=max(on_host) * min(scenario.cluster.gpus, scenario.cluster.gpus_per_node) / GIB,
        fits=worst.needed_gib <= device.memory_gib,
        safe=all(rank.needed_gib + rank.margin_gib <= device.memory_gib for rank in memory),
        micro_batches=step.table.shape.micro_batches,
        time_by_cause_s=step.time_by_cause(),
        memory_by_rank=memory,
        unvalidated=untested,
    )


def reserved_gib(scenario: Scenario, allocated_gib: float, needed_gib: float) -> float:
    """The allocator caches what it has room for, and gives it back before it fails."""
    tight_gib = allocated_gib * (1 + scenario.constants.fragmentation)
    room_gib = scenario.device.memory_gib - (needed_gib - tight_gib)
    return max(tight_gib, min(room_gib, allocated_gib * (1 + scenario.constants.cache_slack)))


def _rank_memory(step: Step, room: Headroom, rank: int, peak: Peak) -> RankMemory:
    states = [(run.layers, step.layer(run).state) for run in step.rank_runs(rank)]
    scale = step.scenario.constants.memory_scale
    weights, gradients, optimizer = (scale * sum(n * state[kind] for n, state in states) for kind in range(3))
    allocated = peak.allocated_bytes
    has_head = step.strategy.stages - 1 in step.table.stages_by_rank[rank]
    return RankMemory(
        weights_gib=weights / GIB,
        gradients_gib=gradients / GIB,
        optimizer_gib=optimizer / GIB,
        activations_gib=peak.saved_bytes / GIB,
        temporary_gib=(allocated - weights - gradients - optimizer - peak.saved_bytes) / GIB,
        allocated_gib=allocated / GIB,
        needed_gib=room.needed_bytes(allocated) / GIB,
        margin_gib=room.margin(allocated, has_head=has_head) / GIB,
    )
