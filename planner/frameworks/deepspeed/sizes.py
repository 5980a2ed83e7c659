"""What ZeRO's sizes add to the estimate, by deepspeed 0.20.3's source. They all count parameters, and not bytes.

A plan has no keys for them. It is priced with DeepSpeed's defaults or, under Hugging Face's Trainer, with the values
that "auto" gets. Each figure here is an upper one: the buffers need not all be full at the step's peak.
`allgather_bucket_size` is not among them, since stages 1 and 2 gather the weights in place.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from planner.inputs.added_memory import given_model, parameters_of, warn_of_bytes, weight_width
from planner.inputs.defaults import is_hugging_face
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings
from simulator.cost.transients.deepspeed import ZERO3_LIVE_PARAMETERS, ZERO3_SUB_GROUP, ZERO_BUCKET
from simulator.layers.shard import FP32
from simulator.spec import Model

DEFAULTS = {
    "reduce_bucket_size": ZERO_BUCKET,
    "sub_group_size": ZERO3_SUB_GROUP,
    "prefetch_bucket_size": 5e7,
    "max_live_parameters": ZERO3_LIVE_PARAMETERS,
    "max_reuse_distance": 1e9,
    "param_persistence_threshold": 1e5,
    "model_persistence_threshold": math.inf,
}
# The usual spellings. DeepSpeed takes both, and prefers these.
_ALIASES = {
    "prefetch_bucket_size": "stage3_prefetch_bucket_size",
    "max_live_parameters": "stage3_max_live_parameters",
    "max_reuse_distance": "stage3_max_reuse_distance",
    "param_persistence_threshold": "stage3_param_persistence_threshold",
    "model_persistence_threshold": "stage3_model_persistence_threshold",
}
# Stages 1 and 2 have their buckets only during the backward. In a dry run of Llama 3.1 8B, a lone one of this size
# fitted into blocks that were free by then, and one of 5e8 reserved 0.9 GiB more.
ABSORBED_BUCKET = 2e8
SMALLEST_USUAL_MATRIX = 1e6  # parameters; for when the model is not known


def check(config: Settings) -> None:
    """Raises an InputError for a size that is no number."""
    for key in DEFAULTS:
        _size(config.section("zero_optimization"), key)


def _name(zero: Settings, key: str) -> str:
    alias = _ALIASES.get(key, key)
    return key if zero.has(key) and not zero.has(alias) else alias


def _size(zero: Settings, key: str) -> float:
    """0 for "auto", which the Trainer never fills with more than the estimate assumes."""
    try:
        return zero.number(_name(zero, key), default=DEFAULTS[key])
    except Unknown:
        return 0


@dataclass(frozen=True)
class _Engine:
    zero: Settings  # the config's zero_optimization
    given: Settings  # what all the inputs say
    model: Model | None
    reading: Reading

    @property
    def stage(self) -> int:
        return self.given.count_or_zero("strategy.zero")

    @property
    def width(self) -> int:
        return weight_width(self.given)

    @property
    def parameters(self) -> float:
        return parameters_of(self.model)

    @property
    def has_adapters(self) -> bool:
        return self.given.uses("job.lora_rank")

    def size(self, key: str) -> float:
        return _size(self.zero, key)

    def warn(self, key: str, assumed: str, added_bytes: float) -> None:
        name = _name(self.zero, key)
        value = f"{self.size(key):,.0f}" if self.zero.has(name) else f"{self.size(key):,.0f} by default"
        if self.model is None and key != "reduce_bucket_size" and added_bytes > 0:
            added_bytes = math.inf  # the model is what bounds it
        cause = f"DeepSpeed's {name} is {value}, where the estimate assumes {assumed}"
        warn_of_bytes(self.reading, name, cause, added_bytes)


def warnings(config: Settings, given: Settings) -> Reading:
    engine = _Engine(config.section("zero_optimization"), given, given_model(given), Reading({}))
    if engine.stage:
        _warn_of_bucket(engine)
    if engine.stage == 3:
        _warn_of_gathered_weights(engine)
        _warn_of_prefetch(engine)
        _warn_of_persistence(engine)
        _warn_of_sub_group(engine)
    return engine.reading


def _warn_of_bucket(engine: _Engine) -> None:
    """The bucket is allocated whole, however few weights are trained. What it holds is copied to be reduced."""
    given = engine.given
    sums_in_fp32 = engine.stage == 1 and given.word("job.grad_dtype") == "fp32"
    if sums_in_fp32 and given.word("job.precision") in ("bf16", "") and not given.uses("job.optimizer_offload"):
        return  # BF16_Optimizer, which has no bucket
    assumed = ZERO_BUCKET
    described = f"{assumed:,.0f}"
    if is_hugging_face(given.word("framework")):
        assumed = engine.model.hidden**2 if engine.model else 0
        described = f'"auto", or {assumed:,.0f}' if assumed else '"auto"'
    size = engine.size("reduce_bucket_size")
    if size <= assumed:
        return
    assumed_buckets = 1 if engine.stage == 3 else 2
    buckets = assumed_buckets if given.uses("strategy.overlap_dp") else 1
    if engine.stage < 3 and buckets == 1 and size <= ABSORBED_BUCKET:
        return
    copied = 0 if engine.has_adapters else min(size, engine.parameters) - min(assumed, engine.parameters)
    width = FP32 if sums_in_fp32 else engine.width
    engine.warn("reduce_bucket_size", described, width * (buckets * size - assumed_buckets * assumed + copied))


def _warn_of_gathered_weights(engine: _Engine) -> None:
    """Prefetching runs ahead until `max_live_parameters` are gathered.

    That limit frees nothing, though. A weight stays if the backward needs it within `max_reuse_distance`, which counts
    the way to the end of the model and back, so half that many stay.
    """
    prefetched = engine.size("max_live_parameters")
    kept = engine.size("max_reuse_distance") / 2
    key = "max_live_parameters" if prefetched >= kept else "max_reuse_distance"
    added = min(max(prefetched, kept), engine.parameters) - ZERO3_LIVE_PARAMETERS
    engine.warn(key, f"{DEFAULTS[key]:,.0f}", engine.width * added)


def _warn_of_prefetch(engine: _Engine) -> None:
    """A bucket is gathered flat, and then put together in tensors of their own, so for a moment it is there twice."""
    assumed = DEFAULTS["prefetch_bucket_size"]
    size = min(engine.size("prefetch_bucket_size"), engine.size("max_live_parameters"), engine.parameters)
    engine.warn("prefetch_bucket_size", f'"auto" or {assumed:,.0f}', engine.width * (size - assumed))


def _warn_of_persistence(engine: _Engine) -> None:
    """Each tensor up to the threshold stays whole on every rank."""
    threshold = engine.size("param_persistence_threshold")
    if engine.model is None:
        persistent = math.inf if threshold > SMALLEST_USUAL_MATRIX else 0
    else:
        persistent = sum(count * size for count, size in _matrices(engine.model) if size <= threshold)
    persistent = min(persistent, engine.size("model_persistence_threshold"))
    engine.warn("param_persistence_threshold", '"auto", which keeps no matrix whole', engine.width * persistent)


def _matrices(model: Model) -> Iterator[tuple[int, float]]:
    """How many there are of each size in Hugging Face's modules, which keep the projections apart.

    Layers of other kinds count as attention. A layer's experts are two stacks.
    """
    hidden = model.hidden
    mlp_matrices = 3 if model.gated_mlp else 2
    yield 1 if model.tied_embeddings else 2, model.vocab * hidden
    yield 2 * model.layers, model.heads * model.head_dim * hidden
    yield 2 * model.layers, model.kv_heads * model.head_dim * hidden
    if (moe := model.moe) is None:
        yield mlp_matrices * model.layers, model.ffn_hidden * hidden
        return
    routed_layers = model.layers - moe.dense_layers
    stack = moe.experts * moe.expert_ffn_hidden * hidden
    yield mlp_matrices * moe.dense_layers, model.ffn_hidden * hidden
    yield mlp_matrices * routed_layers, moe.shared_ffn_hidden * hidden
    yield routed_layers, moe.experts * hidden  # the router
    yield routed_layers, stack
    yield routed_layers, (mlp_matrices - 1) * stack


def _warn_of_sub_group(engine: _Engine) -> None:
    """The optimizer steps a sub-group of a rank's shard at a time, on an fp32 copy of its gradients."""
    given = engine.given
    if engine.has_adapters or given.uses("job.optimizer_offload"):
        return
    ranks = given.count("strategy.zero_group", "cluster.gpus", "strategy.dp", default=1)
    added = min(engine.size("sub_group_size"), engine.parameters / ranks) - ZERO3_SUB_GROUP
    width = FP32 if given.word("job.grad_dtype") == "fp32" else FP32 + engine.width
    engine.warn("sub_group_size", f"{ZERO3_SUB_GROUP:,.0f}", width * added)
