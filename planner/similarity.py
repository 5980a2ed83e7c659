"""How alike two plans are. The unit of distance is one doubling of a size, or one option switched."""

import math
from functools import lru_cache
from typing import NamedTuple

from planner.plan import MeasuredJob, Plan
from simulator.layers.counts import stored_parameters
from simulator.spec import Job, Model, Strategy

# On published sweeps, what the simulator's errors on two plans have in common falls to 1/e at these distances.
CORRELATION_DISTANCE = 4  # between strategies; fits give 2 to 6
JOB_CORRELATION_DISTANCE = 6
JOB_SHARE = 0.5  # of an error's variance: what all layouts of a job share, such as the speed of its model's kernels
OTHER_KIND_DISTANCE = 2  # another model, precision or network
JOB_SWITCH_DISTANCE = 0.5
IDLE_JOB_KEYS = ("samples", "epochs", "max_steps")  # how long the training lasts, which no step depends on
SAME_MODEL_TOLERANCE = 0.01  # of the parameters: a log and a script may pad the vocabulary differently

_parameters = lru_cache(maxsize=256)(stored_parameters)


class LayoutTraits(NamedTuple):
    """A strategy without its layer split and recompute. Options that have no effect on it are levelled."""

    sizes: tuple[int, ...]
    options: tuple[object, ...]


class Identity(NamedTuple):
    """Equal for strategies that run alike, however they are written."""

    layout: LayoutTraits
    layers: tuple[int, ...]  # on each stage
    recomputed: tuple[int, ...]  # on each stage
    modules: tuple[str, ...]
    offload_share: float


def layout_traits(strategy: Strategy) -> LayoutTraits:
    s = strategy
    replicas = s.dp * s.cp
    is_plain_schedule = s.pp == 1 or (s.schedule == "interleaved" and s.vpp == 1)
    options = (
        s.zero if replicas > 1 else None,
        None if s.zero_group == replicas else s.zero_group,
        "1f1b" if is_plain_schedule else s.schedule,
        s.cp_mode if s.cp > 1 else "ring",
        s.sequence_parallel or s.tp == 1,
        s.overlap_dp or replicas == 1,
        s.overlap_tp and s.tp > 1,
        s.overlap_ep and s.ep > 1,
    )
    return LayoutTraits((s.tp, s.pp, s.cp, s.ep, s.etp, s.vpp, s.micro_batch), options)


def identity(strategy: Strategy) -> Identity:
    """For a strategy whose layer split is written out."""
    layers = strategy.layers_per_stage or ()
    if strategy.encoder_layers_per_stage:
        layers = tuple(own + ahead for own, ahead in zip(layers, strategy.encoder_layers_per_stage, strict=True))
    recomputed = strategy.recomputed(layers)
    modules = () if recomputed == layers else strategy.recompute_modules
    return Identity(layout_traits(strategy), layers, recomputed, modules, strategy.activation_offload_share)


def recomputes_no_more(strategy: Strategy, other: Strategy) -> bool:
    """Whether it is the other strategy with the same or less recompute, and so needs at least its memory."""
    mine = identity(strategy)
    theirs = identity(other)
    if (mine.layout, mine.layers, mine.offload_share) != (theirs.layout, theirs.layers, theirs.offload_share):
        return False
    if theirs.recomputed == theirs.layers:
        return True
    no_more_layers = all(own <= others for own, others in zip(mine.recomputed, theirs.recomputed, strict=True))
    return no_more_layers and set(mine.modules) <= set(theirs.modules)


def layout_distance(one: LayoutTraits, other: LayoutTraits) -> float:
    switched = [a for a, b in zip(one.options, other.options, strict=True) if a != b]
    return _doublings(one.sizes, other.sizes) + len(switched)


def strategy_distance(one: Identity, other: Identity) -> float:
    """Recomputing every layer, against none, counts as one option."""
    distance = layout_distance(one.layout, other.layout)
    distance += abs(sum(one.recomputed) / sum(one.layers) - sum(other.recomputed) / sum(other.layers))
    return distance if one.modules == other.modules else distance + 1


def job_distance(one: Plan | MeasuredJob, other: Plan | MeasuredJob) -> float:
    """Zero for the same job on the same cluster. Names and numerics do not count, since they cost nothing."""
    distance = _doublings(_job_sizes(one), _job_sizes(other))
    for is_same in (_same_model(one.model, other.model), _same_wiring(one, other)):
        if not is_same:
            distance += OTHER_KIND_DISTANCE
    return distance + _switches_distance(one.job, other.job)


def is_variant(one: Plan | MeasuredJob, other: Plan | MeasuredJob) -> bool:
    """Whether they are one job but for a few switches such as CUDA graphs, which a search may turn."""
    return job_distance(one, other) == _switches_distance(one.job, other.job) < OTHER_KIND_DISTANCE


def has_more_switches(one: Job, other: Job) -> bool:
    """Whether it departs from a default in a way that the other job does not."""
    return any(getattr(one, key) != getattr(other, key) for key in one.model_dump(exclude_defaults=True))


def likeness(jobs_apart: float, layouts_apart: float) -> float:
    """The correlation between the simulator's errors on two plans, from `job_distance` and `layout_distance`."""
    in_one_job = JOB_SHARE + (1 - JOB_SHARE) * math.exp(-layouts_apart / CORRELATION_DISTANCE)
    return in_one_job * math.exp(-jobs_apart / JOB_CORRELATION_DISTANCE)


def _doublings(sizes: tuple[int, ...], others: tuple[int, ...]) -> float:
    return sum(abs(math.log2(size / other)) for size, other in zip(sizes, others, strict=True))


def _job_sizes(plan: Plan | MeasuredJob) -> tuple[int, ...]:
    return plan.cluster.gpus, plan.job.seq_len, plan.job.global_batch, plan.model.hidden, plan.model.layers


def _same_model(one: Model, other: Model) -> bool:
    if one.replace(name=other.name, numerics=other.numerics) == other:
        return True
    shape = ("heads", "kv_heads", "ffn_hidden", "sliding_window", "frozen", "encoders", "measured_layers", "dropout")
    if any(getattr(one, key) != getattr(other, key) for key in shape) or one.layer_kinds() != other.layer_kinds():
        return False
    if one.moe and other.moe and one.moe.top_k != other.moe.top_k:
        return False
    return abs(_parameters(one) / _parameters(other) - 1) < SAME_MODEL_TOLERANCE


def _switches_distance(one: Job, other: Job) -> float:
    distance = 0.0
    for key in Job.model_fields.keys() - {"seq_len", "global_batch", *IDLE_JOB_KEYS}:
        pair = (getattr(one, key), getattr(other, key))
        is_unstated = None in pair and any(isinstance(value, bool) for value in pair)
        if pair[0] != pair[1] and not is_unstated:
            distance += OTHER_KIND_DISTANCE if key in ("precision", "lora_rank") else JOB_SWITCH_DISTANCE
    return distance


def _same_wiring(one: Plan | MeasuredJob, other: Plan | MeasuredJob) -> bool:
    ignored = {key: getattr(other.cluster, key) for key in ("device", "gpus", "host_memory_gib")}
    return one.cluster.replace(**ignored) == other.cluster
