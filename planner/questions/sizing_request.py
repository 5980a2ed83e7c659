"""From the settings of a sizing, as a user types them, to a grid of jobs and a goal."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from planner import catalog
from planner.inputs.loading import Input
from planner.inputs.quantities import DAYS, MAX_POINTS, SECONDS, TOKENS, counts, quantity
from planner.optimize.request import load_job
from planner.plan import Plan
from planner.questions.goodput import Reliability
from planner.questions.sizing import Goal, counts_for_deadline
from searchspaces.space import Space
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.spec import Cluster, Job

Inputs = Input | Sequence[Input]
Settings = dict[str, Any]

LARGEST_ROUNDING = 3  # a default batch is made divisible by every GPU count only if it grows less than this


class GoalFlags(NamedTuple):
    """Each is the text of the flag of that name."""

    tokens: str | None = None
    price_per_gpu_hour: str | None = None
    deadline: str | None = None
    gpu_hours_per_failure: str | None = None
    checkpoint_pause: str | None = None
    restart_time: str | None = None


def sizing_of(
    inputs: Inputs, settings: Settings, space: Space, asked: GoalFlags, hook: Hook | None
) -> tuple[list[Plan], Goal]:
    """With a deadline and no GPU count, the counts are those that might meet it."""
    gpu_counts = counts("--gpus", settings["gpus"]) if "gpus" in settings else []
    grid = _grid(inputs, settings, space, gpu_counts)
    goal = _goal(grid, asked)
    if goal.deadline_days and "cluster.gpus" in grid[0].assumed:
        gpu_counts = counts_for_deadline(grid, goal, hook)
        smallest = _grid(inputs, settings, space, gpu_counts[:1])  # the batch suits the likely answer
        grid = [plan.replace(cluster=plan.cluster.replace(gpus=count)) for plan in smallest for count in gpu_counts]
        _check_points(len(grid))
    return grid, goal


def _devices(settings: Settings) -> list[Any]:
    """A list of them, or names and files between commas. None stands for the input's own."""
    given = settings.get("device")
    if isinstance(given, list | tuple):
        return list(given)
    if not isinstance(given, str) or Path(given).is_file():
        return [given]
    return [name.strip() for name in given.split(",") if name.strip()] or [given]


def _check_points(points: int) -> None:
    if points > MAX_POINTS:
        raise InputError(f"devices x GPU counts x batches pass the limit of {MAX_POINTS} points")


def _grid(inputs: Inputs, settings: Settings, space: Space, gpu_counts: list[int]) -> list[Plan]:
    """Every device at every count and batch. They all train the same job, but for a batch that is listed."""
    batches = counts("--global-batch", settings["global_batch"]) if "global_batch" in settings else []
    devices = _devices(settings)
    _check_points(len(devices) * max(1, len(gpu_counts)) * max(1, len(batches)))

    fixed = dict(settings)
    if gpu_counts:
        fixed["gpus"] = gpu_counts[-1]
    if batches:
        fixed["global_batch"] = batches[0]
    jobs = [load_job(inputs, fixed | {"device": device}, space) for device in devices]
    by_device = {job.cluster.device_name: job for job in jobs}
    if any(by_device[job.cluster.device_name].cluster != job.cluster for job in jobs):
        raise InputError("two of the devices have the same name; give each file a `name` of its own")

    largest = max(jobs, key=lambda job: job.cluster.gpus)
    gpu_counts = gpu_counts or [largest.cluster.gpus]
    batches = batches or [_batch(inputs, fixed | {"device": devices[0]}, space, largest, gpu_counts)]
    return [_resized(job, gpus, batch) for job in by_device.values() for gpus in gpu_counts for batch in batches]


def _resized(plan: Plan, gpus: int, batch: int) -> Plan:
    # A copy, and not the job's own values again, so that what the input left open stays open.
    checked_batch = Job.parse({"seq_len": plan.job.seq_len, "global_batch": batch}, "job").global_batch
    return plan.replace(
        cluster=Cluster.parse(vars(plan.cluster) | {"gpus": gpus}, "cluster"),
        job=plan.job.replace(global_batch=checked_batch),
        strategy=None,
    )


def _batch(inputs: Inputs, settings: Settings, space: Space, largest: Plan, gpu_counts: list[int]) -> int:
    """The input's own, or else the largest cluster's default, made divisible by all counts if it stays near."""
    try:  # a launcher's batch may follow from its own device count
        own = load_job(inputs, {key: value for key, value in settings.items() if key != "gpus"}, space)
    except InputError:
        own = largest
    if "job.global_batch" not in own.assumed:
        return own.job.global_batch
    batch = largest.job.global_batch
    common = math.lcm(*gpu_counts)
    if common > LARGEST_ROUNDING * batch:
        return batch
    return max(1, round(batch / common)) * common


def _goal(grid: Sequence[Plan], asked: GoalFlags) -> Goal:
    job = grid[0].job
    if asked.deadline is not None and not (asked.tokens or job.samples or job.max_steps):
        raise InputError("--deadline needs the length of the training run, such as --tokens 15T or --samples 50000")
    tokens = prices = deadline_days = None
    if asked.tokens is not None:
        tokens = quantity("--tokens", asked.tokens, TOKENS, "15T, 300B or 1e12")
    if asked.price_per_gpu_hour is not None:
        prices = _prices(asked.price_per_gpu_hour, list(dict.fromkeys(plan.cluster.device_name for plan in grid)))
    if asked.deadline is not None:
        deadline_days = quantity("--deadline", asked.deadline, DAYS, "30 (days), 36h or 4w")
    return Goal(tokens, prices, deadline_days, _reliability(asked))


def _reliability(asked: GoalFlags) -> Reliability:
    given = {}
    if (hours := asked.gpu_hours_per_failure) is not None:
        if hours.strip().lower() in ("never", "inf"):
            given["gpu_hours_per_failure"] = math.inf
        else:
            given["gpu_hours_per_failure"] = quantity("--gpu-hours-per-failure", hours, TOKENS, "50k or never")
    if asked.checkpoint_pause is not None:
        given["checkpoint_pause_s"] = quantity("--checkpoint-pause", asked.checkpoint_pause, SECONDS, "10s or 2min")
    if asked.restart_time is not None:
        given["restart_s"] = quantity("--restart-time", asked.restart_time, SECONDS, "600s or 10min")
    return Reliability(**given)


def _prices(text: str, devices: list[str]) -> Mapping[str, float]:
    """One for all, one for each device in order, or `a100=1.5,h100=2.5`."""
    names = []
    amounts = []
    for item in text.split(","):
        name, _, amount = item.strip().rpartition("=")
        amounts.append(quantity("--price-per-gpu-hour", amount.strip("$€£¥ "), {"": 1}, "2.5"))
        if name:
            names.append(name.strip())
    if not names and len(amounts) == 1:
        return dict.fromkeys(devices, amounts[0])
    owners = [name if name in devices else catalog.device(name).name for name in names] or devices
    if len(owners) != len(amounts) or len(set(owners)) != len(owners) or not set(owners) >= set(devices):
        raise InputError(
            f"--price-per-gpu-hour takes one price, such as 2.5, or one for each of {', '.join(devices)}: "
            "in that order, or as device=price"
        )
    return dict(zip(owners, amounts, strict=True))
