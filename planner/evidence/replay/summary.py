"""Replays a job on the network model, and sums up what it did."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from planner.evidence.replay.buffers import peak_bytes
from planner.evidence.replay.communicators import Communicator
from planner.evidence.replay.expected import PlanCheck, check
from planner.evidence.replay.job import LoggedJob
from planner.evidence.replay.matching import Matching, Mismatch
from planner.evidence.replay.meetings import KernelLaunch, Walk
from planner.evidence.replay.traffic import Pricing, ReplayedTransfer, transfers
from planner.evidence.traces import chrome
from planner.inputs.loading import complete
from planner.inputs.reading import Reading
from planner.scenarios import scenario_of
from simulator.arithmetic import ceil_div
from simulator.errors import InputError
from simulator.hardware.network import Network
from simulator.layers.hook import Hook
from simulator.soundness import checked_strategy
from simulator.step.estimate import Step

MOST_SLICES = 500_000  # trace viewers stall above this
_ANY_MODEL = {"layers": 1, "hidden": 1, "ffn_hidden": 1, "heads": 1, "vocab": 1}


@dataclass
class CallSummary:
    """One kind of call on one communicator, on its average rank."""

    kind: str
    calls: float = 0
    size_bytes: float = 0  # of all those calls, as nccl-tests counts them
    time_s: float | None = None


@dataclass(frozen=True)
class CommunicatorSummary:
    number: int
    ranks: int
    devices: dict[int, int]  # the logged ranks, each with its index in `Summary.devices`
    nodes: int
    inferred: bool
    traffic: list[CallSummary]


@dataclass(frozen=True)
class DeviceSummary:
    name: str
    peak_buffer_bytes: int
    time_s: float | None  # at which its last call ends


@dataclass(frozen=True)
class Summary:
    calls: int  # that ran, on all ranks together
    setup_calls: int
    groups: int  # launches of more than one call
    graph_launches: int
    skipped_lines: int
    time_s: float | None  # of all calls back to back; None without a cluster
    devices: list[DeviceSummary]
    communicators: list[CommunicatorSummary]
    mismatches: list[Mismatch]
    plan_check: PlanCheck | None
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        for side in (side for mismatch in data["mismatches"] for side in mismatch["sides"]):
            side["call"] = side["call"] and side["call"].to_dict()
        return data


def pricing_for(job: LoggedJob, given: Reading) -> Pricing | None:
    """On the cluster that the user gave, if any. It needs no model."""
    cluster = given.values.get("cluster", {})
    if "device" not in cluster:
        return None
    gpus = max(len(job.workers), *(communicator.size for communicator in job.communicators))
    values: dict[str, Any] = {key: given.values[key] for key in ("framework", "calibration") if key in given.values}
    plan = complete(
        Reading({**values, "model": _ANY_MODEL, "cluster": {**cluster, "gpus": gpus}, "job": {"global_batch": 1}})
    )
    job.notes += plan.cautions()
    scenario = scenario_of(plan)
    stated = {f"cluster.{key}" for key in cluster} - set(given.values.get("assumed", ()))
    by_number = stated & {"cluster.gpus_per_node", "cluster.nvlink_domain"} or scenario.device.nvlink_domain
    unnamed = not all(worker.process[0] for worker in job.workers)
    network = Network(plan.cluster, scenario.device, scenario.constants)
    return Pricing(job, network, plan.cluster.nvlink_domain if by_number or unnamed else None)


def check_plan(job: LoggedJob, given: Reading, hook: Hook | None, steps: int | None) -> PlanCheck:
    plan = complete(given)
    scenario = scenario_of(plan, hook)
    step = Step(scenario, checked_strategy(scenario, plan.chosen))
    job.notes += plan.notes
    if len(job.workers) > plan.cluster.gpus:
        raise InputError(f"the logs are of {len(job.workers)} devices, but the plan has {plan.cluster.gpus}")
    if sum(bool(worker.program) for worker in job.workers) < plan.cluster.gpus and step.strategy.pp > 1:
        job.notes.append("the logs lack some of the plan's devices, and the pipeline's ends differ from its average")
    if step.strategy.overlap_tp or plan.job.moe_dispatcher != "alltoall":
        job.notes.append("overlapped tensor-parallel traffic, DeepEP and HybridEP bypass NCCL, and so its logs")
    return check(job, step, steps)


def summarise(
    job: LoggedJob, pricing: Pricing | None, plan_check: PlanCheck | None, trace: Path | None = None
) -> Summary:
    matching = Matching(job)
    moved = [transfers(group) for group in job.groups]
    costs_s = [pricing.group_s(own) if pricing else 0 for own in moved]
    walk = Walk(job, matching, costs_s)
    launches = (item for item in walk if isinstance(item, KernelLaunch))
    if trace:
        chrome.write(trace, _events(job, launches, moved, costs_s), {"displayTimeUnit": "ms"})
    for _ in launches:
        pass
    peaks = peak_bytes(job)
    traffic = _traffic(job, moved, pricing)
    logs = job.call_log.processes.values()
    return Summary(
        calls=sum(uses for _, uses in job.issued()),
        setup_calls=job.call_log.setup_calls,
        groups=sum(uses for group, uses in zip(job.groups, job.uses, strict=True) if len(group.calls) > 1),
        graph_launches=sum(
            ceil_div(ran, log.captured[graph] or ran) for log in logs for graph, ran in log.launched.items()
        ),
        skipped_lines=job.call_log.skipped_lines,
        time_s=max(walk.clocks_s.values()) if pricing else None,
        devices=[DeviceSummary(own.name, peaks[own], walk.clocks_s[own] if pricing else None) for own in job.workers],
        communicators=[
            CommunicatorSummary(
                own.number,
                own.size,
                {rank: job.worker_of[member].number for rank, member in own.members.items()},
                len({member.process[0] for member in own.members.values()}),
                own.inferred,
                sorted(traffic[own].values(), key=lambda row: -row.size_bytes),
            )
            for own in job.communicators
        ],
        mismatches=matching.mismatches + walk.circles,
        plan_check=plan_check,
        notes=job.notes,
    )


def _traffic(
    job: LoggedJob, moved: list[list[ReplayedTransfer]], pricing: Pricing | None
) -> dict[Communicator, dict[str, CallSummary]]:
    found: dict[Communicator, dict[str, CallSummary]] = defaultdict(dict)
    active = {own: sum(bool(job.worker_of[m].program) for m in own.members.values()) for own in job.communicators}
    for own, uses in zip(moved, job.uses, strict=True):
        for transfer in own:
            row = found[transfer.communicator].setdefault(transfer.kind, CallSummary(transfer.kind))
            share = uses / active[transfer.communicator]
            row.calls += share
            row.size_bytes += share * transfer.size_bytes
            if pricing:
                row.time_s = (row.time_s or 0) + share * pricing.time_s(transfer)
    return found


def _events(
    job: LoggedJob, launches: Iterator[KernelLaunch], moved: list[list[ReplayedTransfer]], costs_s: list[float]
) -> Iterator[chrome.Event]:
    yield from (chrome.lane_name(worker.number, None, worker.name) for worker in job.workers)
    for own in job.communicators:
        for member in own.members.values():
            yield chrome.lane_name(
                job.worker_of[member].number, own.number, f"communicator {own.number} ({own.size} ranks)"
            )
    for count, launch in enumerate(launches):
        if count == MOST_SLICES:
            job.notes.append(f"the trace holds only the first {MOST_SLICES:,} launches")
            return
        parts = moved[launch.group]
        end_s = launch.start_s + costs_s[launch.group]
        name = "+".join(dict.fromkeys(part.kind for part in parts))
        size_bytes = sum(part.size_bytes for part in parts)
        lane = launch.worker.number, parts[0].communicator.number
        yield chrome.span(name, *lane, launch.start_s, end_s, size_bytes=size_bytes)
