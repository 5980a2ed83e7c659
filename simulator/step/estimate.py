"""Step time and memory of one strategy."""

from collections.abc import Sequence
from functools import lru_cache

from simulator.cost import recompute
from simulator.cost.costing import FULL, PLAIN, Costing, Layer
from simulator.cost.passes import Passes, unsized
from simulator.cost.table import LayerRun, shape_of, split_of, stage_runs
from simulator.cost.totals import CAUSES
from simulator.layers.counts import sequence_flops
from simulator.samples import real_tokens
from simulator.scenario import Scenario
from simulator.spec import GIB, Strategy
from simulator.step.headroom import Headroom, headroom, reserved_bytes
from simulator.step.memory import Peak, peaks
from simulator.step.prediction import Prediction, RankMemory
from simulator.step.timing import time_step
from simulator.step.trust import step_time_range_s, unvalidated_plan

STEP_CAUSES = (*CAUSES, "recompute", "dp", "offload", "bubble", "optimizer", "data")
NEGLIGIBLE_SHARE = 1e-9  # of the step; a cause below it is rounding

_unsized_passes = lru_cache(maxsize=256)(Passes)


@lru_cache(maxsize=256)
def _passes(scenario: Scenario) -> Passes:
    """Strategies of one job share most of their parts, and so do jobs that differ only in size."""
    return _unsized_passes(unsized(scenario)).resized(scenario)


class Step:
    """A strategy laid out over its stages: what the estimate and every view of the step are read from."""

    def __init__(self, scenario: Scenario, strategy: Strategy, costing: Costing | None = None) -> None:
        """`costing` is the strategy's, where the caller has it."""
        self.scenario = scenario
        self.strategy = strategy
        self.costing = costing or Costing.of(_passes(scenario), strategy)
        self.table = self.costing.table(shape_of(strategy, scenario.job.global_batch), strategy.recompute_modules)
        self.stages = stage_runs(self.table, split_of(strategy))
        self.timing = time_step(self.table, self.stages)
        rows = (*self.table.rows, self.table.first, self.table.last)
        layers = (*self.costing.body, self.costing.first, self.costing.last)
        # By identity, as hashing a row would read all its figures.
        self._layers = {id(row): layer for row, layer in zip(rows, layers, strict=True)}
        self._rank_runs = [[run for stage in own for run in self.stages[stage]] for own in self.table.stages_by_rank]

    def layer(self, run: LayerRun) -> Layer:
        return self._layers[id(run.row)]

    def modules(self, run: LayerRun) -> tuple[str, ...] | None:
        """What these layers recompute; None for everything."""
        if run.option == FULL:
            return None
        holds_mtp_layers = run.row is self.table.last and self.scenario.model.mtp_layers
        if run.option == PLAIN or holds_mtp_layers:
            return self.strategy.recompute_modules
        return ()

    def rank_runs(self, rank: int) -> list[LayerRun]:
        return self._rank_runs[rank]

    def idle_bytes(self, rank: int, peak: Peak) -> float:
        """What the allocator has cached, and cannot use, at a rank's peak."""
        runs = self.rank_runs(rank)
        held = [(run.layers, self.layer(run)) for run in runs]
        memory_scale = self.scenario.constants.memory_scale
        spare_bytes = peak.in_backward_bytes - sum(run.layers * run.row.update_bytes for run in runs)
        return memory_scale * self.costing.transients.idle_bytes(held, spare_bytes / memory_scale)

    def reserved_bytes(self, room: Headroom, peak_by_rank: list[Peak]) -> float:
        return max(
            reserved_bytes(self.scenario, room, peak.allocated_bytes, self.idle_bytes(rank, peak))
            for rank, peak in enumerate(peak_by_rank)
        )

    def cause_beyond_operators(self, run: LayerRun) -> str:
        """Of the time that a pass takes beyond its operators'."""
        if self.strategy.zero >= 2:
            return "dp"
        if run.cost.host_bytes:
            return "offload"
        return "elementwise" if self.layer(run).state.copy_s else "dp"  # autocast's casts of the weights

    def pass_causes(self, run: LayerRun) -> dict[str, float]:
        """Where the time of one layer's forward and backward goes."""
        totals = self.layer(run).totals
        time_scale = self.scenario.constants.time_scale
        causes = {
            cause: time_scale * (forward_s + backward_s)
            for cause, forward_s, backward_s in zip(CAUSES, totals.forward, totals.backward, strict=True)
        }
        modules = self.modules(run)
        recomputed = recompute.full(totals) if modules is None else recompute.selective(totals, modules)
        causes["recompute"] = time_scale * (recomputed.rerun_s + self.costing.reference_s(self.layer(run)))

        # What the pass takes beyond that is the handling of its weights or of offloaded tensors, and stragglers.
        whole_s = run.cost.forward_s + run.cost.backward_s
        own_s = whole_s / self.costing.straggling
        rest_s = own_s - sum(causes.values())
        rest_cause = self.cause_beyond_operators(run)
        causes[rest_cause] = causes.get(rest_cause, 0) + rest_s
        causes["imbalance"] += whole_s - own_s
        return causes

    def time_by_cause(self) -> dict[str, float]:
        """The mean rank's time in the pipeline, and the slowest rank's after it."""
        shape = self.table.shape
        times_s = dict.fromkeys(STEP_CAUSES, 0.0)
        for run, layers in counted([run for runs in self.stages for run in runs]):
            passes_per_rank = layers * shape.micro_batches / shape.pp
            for cause, time_s in self.pass_causes(run).items():
                times_s[cause] += passes_per_rank * time_s
        times_s["host"] += 2 * self.table.pass_s * shape.vpp * shape.micro_batches
        times_s["bubble"] = self.timing.pipeline_s - sum(times_s.values())

        slowest_rank = self.timing.tails_s.index(max(self.timing.tails_s))
        for run, layers in counted(self.rank_runs(slowest_rank)):
            tail = self.costing.tail(self.layer(run), shape.vpp)
            times_s["dp"] += layers * tail.sync_s
            times_s["optimizer"] += layers * tail.optimizer_s
        times_s["optimizer"] += self.table.step_s - self.table.loader_s
        times_s["data"] = self.table.loader_s
        return {cause: time_s for cause, time_s in times_s.items() if time_s > NEGLIGIBLE_SHARE * self.timing.step_s}


def counted(runs: list[LayerRun]) -> list[tuple[LayerRun, int]]:
    """One run of each kind and option, with the number of layers that are like it."""
    alike: dict[tuple[int, int], list[LayerRun]] = {}
    for run in runs:
        alike.setdefault((id(run.row), run.option), []).append(run)
    return [(own[-1], sum(run.layers for run in own)) for own in alike.values()]


def predict(scenario: Scenario, strategy: Strategy) -> Prediction:
    """For a strategy that `soundness.checked_strategy` returned."""
    return _prediction(Step(scenario, strategy))


def predict_all(cases: Sequence[tuple[Scenario, Strategy]]) -> list[Prediction]:
    """`predict` for each. They go through each part of the work together, so its code stays in the CPU's caches."""
    costings = [Costing.of(_passes(scenario), strategy) for scenario, strategy in cases]
    steps = [Step(scenario, strategy, costing) for (scenario, strategy), costing in zip(cases, costings, strict=True)]
    return [_prediction(step) for step in steps]


def _prediction(step: Step) -> Prediction:
    scenario = step.scenario
    strategy = step.strategy
    job = scenario.job
    capacity_gib = scenario.device.memory_gib
    step_s = step.timing.step_s

    peak_by_rank = peaks(step.table, step.stages)
    room = headroom(scenario, step.costing.grid, strategy.pp)
    memory = tuple(_rank_memory(step, room, rank, peak) for rank, peak in enumerate(peak_by_rank))
    fullest = max(memory, key=lambda rank: rank.allocated_gib)

    unvalidated = unvalidated_plan(scenario, strategy)
    model_flops = job.global_batch * sequence_flops(scenario.model, job, scenario.hook)
    peak_flops_per_s = scenario.cluster.gpus * 1e12 * scenario.device.bf16_tflops
    host_gib = _host_memory_gib(step, peak_by_rank)
    resume_gib = _resume_needed_gib(step, room, peak_by_rank)
    node_gib = scenario.cluster.host_memory_gib
    host_fits = host_gib <= node_gib if host_gib and node_gib else None
    keeps_margin = all(rank.needed_gib + rank.margin_gib <= capacity_gib for rank in memory)
    return Prediction(
        step_time_s=step_s,
        step_time_range_s=step_time_range_s(scenario.constants, step_s, unvalidated),
        tokens_per_s=job.global_batch * real_tokens(job) / step_s,
        mfu=model_flops / (step_s * peak_flops_per_s),
        peak_allocated_gib=fullest.allocated_gib,
        peak_reserved_gib=step.reserved_bytes(room, peak_by_rank) / GIB,
        capacity_gib=capacity_gib,
        host_memory_gib=host_gib,
        host_fits=host_fits,
        resume_needed_gib=resume_gib if resume_gib > fullest.needed_gib else None,
        fits=fullest.needed_gib <= capacity_gib,
        safe=keeps_margin and host_fits is not False,
        micro_batches=step.table.shape.micro_batches,
        time_by_cause_s=step.time_by_cause(),
        memory_by_rank=memory,
        unvalidated=unvalidated,
    )


def _resume_needed_gib(step: Step, room: Headroom, peak_by_rank: list[Peak]) -> float:
    """On the fullest rank. It is 0 for a framework that is not known to make copies as it loads."""
    most_bytes = 0.0
    for rank, peak in enumerate(peak_by_rank):
        if copied_bytes := sum(run.layers * step.layer(run).state.resume_bytes for run in step.rank_runs(rank)):
            most_bytes = max(most_bytes, room.needed_bytes(peak.static_bytes + copied_bytes))
    return most_bytes / GIB


def _host_memory_gib(step: Step, peak_by_rank: list[Peak]) -> float:
    """What offloading takes from a node whose devices all belong to the rank that offloads most."""
    most_bytes = 0.0
    for rank, peak in enumerate(peak_by_rank):
        state_bytes = sum(run.layers * step.layer(run).state.host_bytes for run in step.rank_runs(rank))
        most_bytes = max(most_bytes, peak.host_bytes + state_bytes)
    cluster = step.scenario.cluster
    return most_bytes * min(cluster.gpus, cluster.gpus_per_node) / GIB


def _rank_memory(step: Step, room: Headroom, rank: int, peak: Peak) -> RankMemory:
    weight_bytes = gradient_bytes = optimizer_bytes = 0.0
    for run in step.rank_runs(rank):
        state = step.layer(run).state
        copies = run.layers * step.scenario.constants.memory_scale
        weight_bytes += copies * state.weight_bytes
        gradient_bytes += copies * state.gradient_bytes
        optimizer_bytes += copies * state.optimizer_bytes
    allocated_bytes = peak.allocated_bytes
    temporary_bytes = allocated_bytes - weight_bytes - gradient_bytes - optimizer_bytes - peak.saved_bytes
    has_head = step.strategy.stages - 1 in step.table.stages_by_rank[rank]
    return RankMemory(
        weights_gib=weight_bytes / GIB,
        gradients_gib=gradient_bytes / GIB,
        optimizer_gib=optimizer_bytes / GIB,
        activations_gib=peak.saved_bytes / GIB,
        temporary_gib=temporary_bytes / GIB,
        allocated_gib=allocated_bytes / GIB,
        needed_gib=room.needed_bytes(allocated_bytes) / GIB,
        margin_gib=room.margin(allocated_bytes, has_head=has_head) / GIB,
    )
