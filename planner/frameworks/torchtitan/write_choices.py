"""What both of torchtitan's formats need: the name of the model, the degrees and the stages."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any

from planner.frameworks.torchtitan import write_numerics as numerics
from planner.frameworks.torchtitan.flavors import FLAVORS, Flavor
from planner.frameworks.writing.environment import allocator
from planner.frameworks.writing.target import Run
from planner.frameworks.writing.text import routing_notes
from planner.frameworks.writing.unplanned import source_note
from searchspaces.rules.rules import parts_of
from simulator.scenario import Scenario
from simulator.spec import Model

SCHEDULES = {
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "gpipe": "GPipe",
    "zbv": "ZBVZeroBubble",
    "dualpipev": "DualPipeV",
}
JOB_KEYS = frozenset(
    {
        *("seq_len", "global_batch", "precision", "fp8_recipe", "grad_dtype", "master_weights", "fused_optimizer"),
        *("fused_cross_entropy", "moe_routing", "moe_dispatcher", "compile", "expandable_segments"),
        *("optimizer_dtype", "optimizer_offload", "weight_offload"),
    }
)
JOB_VALUES = {
    "grad_dtype": ("fp32", "bf16"),
    "master_weights": ("fp32", "none"),
    "optimizer_dtype": ("fp32", "bf16"),
    "moe_routing": ("dropless", "balanced"),
    "moe_dispatcher": ("alltoall", "deepep", "hybridep"),
}
REASONS = {
    "job.loss_kernel": "its fused loss is the compiled one; cross_entropy_chunks runs that in pieces",
    "job.attention_kernel": "no key of its config picks the attention kernel's generation",
    "job.optimizer": "it is exported only with AdamW",
    "job.meta_device_init": "it always builds the model on the meta device",
}
OFFLOAD_NOTE = "its offload moves weights and gradients to the host too, so expect a slower step than the figures say"
MAX_SEQ_LEN = {"llama3": 131072, "qwen3": 40960, "deepseek_v3": 16384, "gpt_oss": 131072}


def _shape(model: Model) -> dict[str, Any]:
    """What a flavor fixes. A recipe can change the rest: the numerics, the routing, MTP and what is frozen."""
    shape = model.model_dump(exclude={"name", "numerics", "mtp_layers", "frozen", "layer_pattern", "moe"})
    shape["layer_kinds"] = model.layer_kinds()
    if model.moe:
        shape["moe"] = model.moe.model_dump(exclude={"balancing", "groups", "top_groups", "dense_layers"})
    if "mlp" not in parts_of(model):
        del shape["ffn_hidden"], shape["mlp_bias"]
    if model.mla:
        del shape["kv_heads"], shape["head_dim"]
    return shape


@lru_cache(maxsize=8)
def flavor_of(model: Model) -> Flavor | None:
    """The stock model of this shape, if there is one."""
    for flavor in FLAVORS:
        stock = flavor.model()
        if flavor.assets and stock["hidden"] == model.hidden and _shape(Model.parse(stock)) == _shape(model):
            has_routing_of_deepseek = model.mtp_layers or (model.moe and model.moe.groups)
            return flavor if flavor.family == "deepseek_v3" or not has_routing_of_deepseek else None
    return None


def flavor_note(run: Run, flavor: Flavor | None, remedy: str) -> str:
    if flavor:
        return source_note(run.model, f"torchtitan's {flavor.family} {flavor.name}, which has the plan's shape")
    return source_note(run.model, f"your own code, as torchtitan ships none of this shape: {remedy}")


def limits(scenario: Scenario) -> Iterator[str]:
    job = scenario.job
    if job.grad_dtype == "bf16" and job.master_weights != "none":
        yield "job.grad_dtype: its sharded gradients take the type of its fp32 weights"
    if job.precision == "fp32" and job.master_weights == "none":
        yield "job.master_weights: none means 16-bit weights, and the precision is fp32"
    if job.weight_offload and not job.optimizer_offload:
        yield "job.weight_offload: one switch offloads the weights and the optimizer together"
    if flavor := flavor_of(scenario.model):
        yield from numerics.limits(scenario.model, flavor)


def notes(run: Run) -> list[str]:
    is_underpriced = run.job.optimizer_offload and not run.job.weight_offload
    return [*routing_notes(run), OFFLOAD_NOTE] if is_underpriced else routing_notes(run)


def dtypes(run: Run) -> dict[str, str]:
    """The keys of `training` that differ from mixed precision."""
    if run.job.precision == "fp32":
        return {"mixed_precision_param": "float32"}
    return {"dtype": "bfloat16"} if run.job.master_weights == "none" else {}


def command(run: Run, arguments: str) -> str:
    """How to start the job, for the comment at the top of a config."""
    env = "".join(f"{name}={value} " for name, value in allocator(run).items())
    return f"{env}torchrun ... -m torchtitan.train {arguments}"


def degrees(run: Run) -> dict[str, Any]:
    s = run.strategy
    shards = (s.zero_group or s.dp * s.cp) // s.cp  # CP ranks share shards too, and are not counted here
    return {
        "data_parallel_replicate_degree": s.dp // shards,
        "data_parallel_shard_degree": shards,
        "tensor_parallel_degree": s.tp,
        "context_parallel_degree": s.cp,
        "expert_parallel_degree": s.ep,
        "pipeline_parallel_degree": s.pp,
        "pipeline_parallel_schedule": SCHEDULES[run.schedule],
    }


def stage_modules(run: Run, head: str) -> list[list[str]]:
    ends = zip(run.layers, accumulate(run.layers), strict=True)
    stages = [[f"layers.{index}" for index in range(end - size, end)] for size, end in ends]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", head]
    return stages
