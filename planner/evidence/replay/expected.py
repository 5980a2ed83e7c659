"""The traffic that the simulator expects of a plan, against what a log holds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from planner.evidence.replay.job import LoggedJob
from planner.evidence.replay.traffic import transfers
from simulator.cost.sharding import layer_state
from simulator.cost.table import LayerRun
from simulator.hardware.network import Network, Placement
from simulator.layers.ends import padded_vocab
from simulator.step.estimate import Step

Key = tuple[str, int | None]  # the kind and the communicator's size, which for messages is None
SENDS: Key = ("send", None)
TOLERANCE = 0.1
# Shares of all the bytes. Logs also hold the loss, gradient norms and set-up, which no plan expects.
NEGLIGIBLE_EXPECTED = 0.001
NEGLIGIBLE_UNEXPECTED = 0.01


@dataclass(frozen=True)
class TrafficRow:
    kind: str
    ranks: int | None
    logged_bytes: float  # on the average device, in a step
    expected_bytes: float
    verdict: str  # agrees, differs, unexpected, absent or negligible


@dataclass(frozen=True)
class PlanCheck:
    steps: int
    steps_estimated: bool
    agrees: bool
    rows: list[TrafficRow]


class _Meter(Network):
    """Answers with the bytes of one kind of collective where a network gives its time, and notes the other kinds."""

    def __init__(self, step: Step) -> None:
        super().__init__(step.scenario.cluster, step.scenario.device, step.scenario.constants)
        self.wanted: Key | None = None
        self.seen: dict[Key, None] = {}

    def collective_s(self, kind: str, group: Placement, size_bytes: float) -> float:
        if group.ranks > 1:
            self.seen[kind, group.ranks] = None
        return size_bytes if (kind, group.ranks) == self.wanted else 0


def expected_bytes(step: Step) -> dict[Key, float]:
    """On the average device, in one step."""
    shape = step.table.shape
    model = step.scenario.model
    job = step.scenario.job
    totals: dict[Key, float] = defaultdict(float)
    for run in (run for runs in step.stages for run in runs):
        for key, size_bytes in (*_in_passes(step, run), *_between_replicas(step, run)):
            totals[key] += run.layers * size_bytes / shape.pp
    crossings = sum(hop_s > 0 for hop_s in step.table.hops_s)
    totals[SENDS] += 2 * crossings * shape.micro_batches * step.costing.hop_bytes() / shape.pp
    ends_apart = shape.stages - 1 not in step.table.stages_by_rank[0]
    if ends_apart and (model.tied_embeddings or model.mtp_layers) and not (model.frozen or job.lora_rank):
        weights = padded_vocab(step.costing.passes.shard(step.costing.grid)) // step.strategy.tp * model.hidden
        totals["all_reduce", 2] += 2 * weights * (4 if job.grad_dtype == "fp32" else 2) / shape.pp
    return {key: size_bytes for key, size_bytes in totals.items() if size_bytes}


def _in_passes(step: Step, run: LayerRun) -> Iterator[tuple[Key, float]]:
    grid = step.costing.grid
    modules = step.modules(run)
    for part in step.layer(run).kind.parts:
        for op in step.costing.passes.stack.ops(part, step.costing.passes.shard(grid)):
            if modules is None:
                reruns = True
            elif "per_op" in modules:
                reruns = op.kernel != "attention" and not op.per_op_keeps_traffic
            else:
                reruns = bool(set(op.rerun_by) & set(modules))
            for collective in (*op.forward_comm * (1 + (reruns and part.has_backward)), *op.backward_comm):
                if (ranks := getattr(step.strategy, collective.group)) > 1:
                    key = SENDS if collective.kind == "send_recv" else (collective.kind, ranks)
                    yield key, step.table.shape.micro_batches * collective.calls * collective.size_bytes


def _between_replicas(step: Step, run: LayerRun) -> Iterator[tuple[Key, float]]:
    totals = step.layer(run).totals
    meter = _Meter(step)
    layer_state(step.scenario, meter, step.costing.replicas, totals.parameters)
    for key in list(meter.seen):
        meter.wanted = key
        state = layer_state(step.scenario, meter, step.costing.replicas, totals.parameters)
        each_pass = state.gather_s + any(totals.backward) * (state.regather_s + state.scatter_s)
        yield key, step.table.shape.micro_batches * each_pass + state.reduce_s + state.broadcast_s


def check(job: LoggedJob, step: Step, steps: int | None) -> PlanCheck:
    """Without `steps`, the logs are taken to hold the number that most of the expected bytes point to."""
    expected = expected_bytes(step)
    logged = defaultdict[Key, float](float)
    devices = sum(bool(worker.program) for worker in job.workers)
    for group, uses in zip(job.groups, job.uses, strict=True):
        for communicator, _, kind, size_bytes, _ in transfers(group):
            if kind != "recv" and communicator.size > 1:
                logged[SENDS if kind == "send" else (kind, communicator.size)] += uses * size_bytes / devices
    count = steps or _likely_steps(logged, expected)
    total = max(sum(expected.values()), sum(logged.values()) / count)
    rows = []
    for key in {**expected, **logged}:
        seen = logged.get(key, 0) / count
        wanted = expected.get(key, 0)
        if abs(seen - wanted) <= TOLERANCE * wanted:
            verdict = "agrees"
        elif max(seen, wanted) < total * (NEGLIGIBLE_EXPECTED if wanted else NEGLIGIBLE_UNEXPECTED):
            verdict = "negligible"
        else:
            verdict = "differs" if seen and wanted else "unexpected" if seen else "absent"
        rows.append(TrafficRow(*key, seen, wanted, verdict))
    rows.sort(key=lambda row: -max(row.logged_bytes, row.expected_bytes))
    return PlanCheck(count, steps is None, all(row.verdict in ("agrees", "negligible") for row in rows), rows)


def _likely_steps(logged: dict[Key, float], expected: dict[Key, float]) -> int:
    """The median ratio, weighted by bytes."""
    ratios = sorted((logged[key] / wanted, wanted) for key, wanted in expected.items() if logged.get(key))
    left = sum(wanted for _, wanted in ratios) / 2
    for ratio, wanted in ratios:
        if (left := left - wanted) <= 0:
            return max(1, round(ratio))
    return 1
