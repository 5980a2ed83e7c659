"""Checks a plan's memory against the framework itself, by a dry run of each pipeline rank that may be the fullest."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import Field

from planner import catalog
from planner.frameworks.tracing import limits
from planner.frameworks.tracing.allocator import replay
from planner.frameworks.tracing.records import REFUSED, Alive, Trace
from planner.plan import Plan
from planner.scenarios import priced, scenario_of
from simulator.errors import InputError, PlannerError
from simulator.spec import GIB, Record
from simulator.step.headroom import outside_allocator_bytes
from simulator.step.prediction import Prediction

NEAR_FULLEST = 0.9  # a rank with this share of the fullest one's estimate is traced too
MOST_ALIVE_KEPT = 12
ERROR_LINES_SHOWN = 6
WORKER_ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


class TracedRank(Record):
    rank: int = Field(description="In the pipeline")
    peak_allocated_gib: float
    peak_reserved_gib: float
    fits: bool
    peak_phase: str
    alive: tuple[Alive, ...] = Field(description="The largest groups of tensors at the peak")


class TracedMemory(Record):
    peak_allocated_gib: float
    peak_reserved_gib: float
    fits: bool = Field(description="The allocator served every request, beside the estimated context and communicators")
    ranks: tuple[TracedRank, ...]
    stand_ins: tuple[str, ...] = Field(
        description="What cannot run on a CPU, and was replaced by code that allocates alike"
    )


class Verification(Record):
    plan: Plan = Field(description="With its estimate")
    traced: TracedMemory


def verify(plan: Plan) -> Verification:
    """Run the framework's real training step on fake tensors, and report its memory beside the plan's estimate.

    Needs the extra `verify`, and no GPU. Raises InputError for a plan that cannot be traced.
    """
    if reasons := list(limits.obstacles(plan)):
        raise _untraceable(plan, reasons)
    # The installed release is what runs, so the estimate is for that one and no other.
    plan = priced(plan.replace(assumed=tuple(key for key in plan.assumed if key != "framework_version")))
    if plan.objections:
        raise InputError(f"{plan.framework} would refuse this plan: {'; '.join(plan.objections)}")
    _require_packages(plan)
    assert plan.predicted is not None
    traces = {rank: _run_worker(plan, rank) for rank in ranks_to_trace(plan.predicted)}
    ranks = tuple(traced_rank(plan, rank, trace) for rank, trace in traces.items())
    traced = TracedMemory(
        peak_allocated_gib=max(rank.peak_allocated_gib for rank in ranks),
        peak_reserved_gib=max(rank.peak_reserved_gib for rank in ranks),
        fits=all(rank.fits for rank in ranks),
        ranks=ranks,
        stand_ins=tuple(sorted({name for trace in traces.values() for name in trace.stand_ins})),
    )
    return Verification(plan=plan, traced=traced)


def ranks_to_trace(predicted: Prediction) -> list[int]:
    """Of ranks with the very same estimate, the first stands for all."""
    fullest_gib = max(memory.needed_gib for memory in predicted.memory_by_rank)
    return [
        rank
        for rank, memory in enumerate(predicted.memory_by_rank)
        if memory.needed_gib >= NEAR_FULLEST * fullest_gib and predicted.memory_by_rank.index(memory) == rank
    ]


def traced_rank(plan: Plan, rank: int, trace: Trace) -> TracedRank:
    scenario = scenario_of(plan)
    room_bytes = GIB * scenario.device.memory_gib - outside_allocator_bytes(scenario, plan.chosen)
    usage = replay(trace.events, room_bytes, expandable=bool(plan.job.expandable_segments))
    return TracedRank(
        rank=rank,
        peak_allocated_gib=usage.allocated_bytes / GIB,
        peak_reserved_gib=usage.reserved_bytes / GIB,
        fits=usage.fits,
        peak_phase=trace.peak_phase,
        alive=tuple(trace.alive[:MOST_ALIVE_KEPT]),
    )


def _untraceable(plan: Plan, reasons: list[str]) -> InputError:
    return InputError(f"a dry run cannot trace this plan: {'; '.join(reasons)}.\n{limits.one_gpu_way(plan.framework)}")


def _require_packages(plan: Plan) -> None:
    if missing := limits.missing_packages(plan):
        raise InputError(f"a dry run needs {', '.join(missing)}; run: pip install 'parallel-planner[verify]'")
    if plan.framework == "torchtitan":
        installed = limits.installed("torchtitan")
        if catalog.framework("torchtitan", installed).version != scenario_of(plan).framework.version:
            raise InputError(
                f"the plan is for {plan.framework_version}, and {installed} is installed; "
                f"install that release, or give --framework-version {installed}"
            )


def _run_worker(plan: Plan, rank: int) -> Trace:
    """In a process of its own, because a dry run patches torch, and a framework may crash on fake tensors."""
    with TemporaryDirectory(prefix="planner-verify-") as folder:
        plan_file = Path(folder, "plan.json")
        result_file = Path(folder, "result.json")
        plan.replace(id=None, measured=None, meta=None).save(plan_file)
        # -P keeps the working folder off the path, where a user's own torch.py or planner/ would be imported.
        command = [sys.executable, "-P", "-m", "planner.frameworks.tracing.worker"]
        command += [str(plan_file), str(rank), str(result_file)]
        done = subprocess.run(
            command, env=os.environ | WORKER_ENVIRONMENT, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode == 0:
            return Trace.model_validate_json(result_file.read_bytes())
        if done.returncode == REFUSED:
            raise _untraceable(plan, [result_file.read_text(encoding="utf-8")])
    ending = "\n".join(done.stderr.splitlines()[-ERROR_LINES_SHOWN:])
    raise PlannerError(
        f"the dry run of rank {rank} ended with status {done.returncode}:\n{ending}\n"
        f"It is tested with the versions that the extra `verify` pins. {limits.one_gpu_way(plan.framework)}"
    )
