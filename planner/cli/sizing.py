"""The flags of a sizing search, as a grid of jobs and a goal."""

import math
from collections.abc import Sequence
from pathlib import Path

from planner import catalog
from planner.cli.options import Settings
from planner.cli.quantities import DAYS, MAX_POINTS, TOKENS, counts, quantity
from planner.optimize.request import load_job
from planner.plan import Plan
from planner.questions.sizing import Goal, counts_for_deadline
from searchspaces.space import Space
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.spec import Cluster, Job

GoalFlags = tuple[str | None, str | None, str | None]  # tokens, price and deadline


def device_names(settings: Settings) -> list[str]:
    given = settings.get("device", "")
    return [given] if Path(given).is_file() else [name.strip() for name in given.split(",") if name.strip()]


def sizing_of(
    inputs: list[str], settings: Settings, space: Space, asked: GoalFlags, hook: Hook | None
) -> tuple[list[Plan], Goal]:
    """With a deadline and no GPU count, the counts are those that might meet it."""
    grid = _grid(inputs, settings, space, counts("--gpus", settings["gpus"]) if "gpus" in settings else [])
    goal = _goal(grid, *asked)
    if goal.deadline_days and "cluster.gpus" in grid[0].assumed:
        fewest, *more = counts_for_deadline(grid, goal, hook)
        grid = _grid(inputs, settings, space, [fewest])  # the batch suits the likely answer, not the largest count
        grid = [plan.replace(cluster=plan.cluster.replace(gpus=count)) for plan in grid for count in (fewest, *more)]
        _check_points(len(grid))
    return grid, goal


def _check_points(points: int) -> None:
    if points > MAX_POINTS:
        raise InputError(f"devices x GPU counts x batches pass the limit of {MAX_POINTS} points")


def _grid(inputs: list[str], settings: Settings, space: Space, gpus: list[int]) -> list[Plan]:
    """Every device at every count and batch. They all train the same job, but for a batch that is listed."""
    batches = counts("--global-batch", settings["global_batch"]) if "global_batch" in settings else []
    devices: Sequence[str | None] = device_names(settings) or [settings.get("device")]
    _check_points(len(devices) * max(1, len(gpus)) * max(1, len(batches)))
    fixed = settings | ({"gpus": gpus[-1]} if gpus else {}) | ({"global_batch": batches[0]} if batches else {})
    bases = [load_job(inputs, fixed | {"device": device}, space) for device in devices]
    named = {base.cluster.device_name: base for base in bases}
    if any(named[base.cluster.device_name].cluster != base.cluster for base in bases):
        raise InputError("two of the devices have the same name; give each file a `name` of its own")
    largest = max(bases, key=lambda base: base.cluster.gpus)
    gpus = gpus or [largest.cluster.gpus]
    batches = batches or [_batch(inputs, fixed | {"device": devices[0]}, space, largest, gpus)]
    return [
        base.replace(
            cluster=Cluster.parse(vars(base.cluster) | {"gpus": count}, "cluster"),
            job=Job.parse(base.job.to_dict() | {"global_batch": batch}, "job"),
            strategy=None,
        )
        for base in named.values()
        for count in gpus
        for batch in batches
    ]


def _batch(inputs: list[str], settings: Settings, space: Space, largest: Plan, gpus: list[int]) -> int:
    """The input's own, or else the largest cluster's default, made divisible by all counts if it stays near."""
    try:  # a launcher's batch may follow from its own device count
        own = load_job(inputs, {key: value for key, value in settings.items() if key != "gpus"}, space)
    except InputError:
        own = largest
    if "job.global_batch" not in own.assumed:
        return own.job.global_batch
    batch, common = largest.job.global_batch, math.lcm(*gpus)
    return max(1, round(batch / common)) * common if common <= 3 * batch else batch


def _goal(grid: Sequence[Plan], tokens: str | None, price: str | None, deadline: str | None) -> Goal:
    if deadline is not None and tokens is None:
        raise InputError("--deadline needs --tokens, the length of the training run, such as --tokens 15T")
    return Goal(
        None if tokens is None else quantity("--tokens", tokens, TOKENS, "15T, 300B or 1e12"),
        None if price is None else _prices(price, list(dict.fromkeys(plan.cluster.device_name for plan in grid))),
        None if deadline is None else quantity("--deadline", deadline, DAYS, "30 (days), 36h or 4w"),
    )


def _prices(text: str, devices: list[str]) -> dict[str, float]:
    """One for all, one for each device in order, or `a100=1.5,h100=2.5`."""
    pairs = [item.strip().rpartition("=") for item in text.split(",")]
    amounts = [quantity("--price-per-gpu-hour", amount.strip("$€£¥ "), {"": 1}, "2.5") for *_, amount in pairs]
    names = [name.strip() for name, *_ in pairs if name]
    if not names and len(amounts) in (1, len(devices)):
        return dict(zip(devices, amounts * len(devices), strict=False))
    owners = [name if name in devices else catalog.device(name).name for name in names]
    if len(owners) != len(amounts) or len(set(owners)) != len(owners) or not set(owners) >= set(devices):
        raise InputError(
            f"--price-per-gpu-hour takes one price, such as 2.5, or one for each of {', '.join(devices)}: "
            "in that order, or as device=price"
        )
    return dict(zip(owners, amounts, strict=True))
