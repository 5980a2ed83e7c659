"""What both of torchtitan's formats need: the name of the model, the degrees and the stages."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from planner.frameworks.torchtitan.flavors import FLAVORS, Flavor
from planner.frameworks.writing.target import Run
from planner.frameworks.writing.unplanned import source_note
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
        *("seq_len", "global_batch", "precision", "fp8_recipe", "fused_cross_entropy"),
        *("moe_routing", "moe_dispatcher", "compile", "optimizer_offload"),
    }
)
OFFLOAD_NOTE = "its offload moves weights and gradients to the host too, so expect a slower step than the figures say"
MAX_SEQ_LEN = {"llama3": 131072, "qwen3": 40960, "deepseek_v3": 16384, "gpt_oss": 131072}


def _main_sizes(model: Mapping[str, Any]) -> tuple[int, ...]:
    """Layers, hidden, heads, the width of the MLP or of an expert, experts and vocabulary."""
    moe = model.get("moe", {})
    width = moe.get("expert_ffn_hidden", model["ffn_hidden"])
    return model["layers"], model["hidden"], model["heads"], width, moe.get("experts", 0), model["vocab"]


BY_SIZES = {_main_sizes(flavor.model()): flavor for flavor in FLAVORS if flavor.assets}


def flavor_of(model: Model) -> Flavor | None:
    """The stock model of these sizes, if there is one."""
    flavor = BY_SIZES.get(_main_sizes(model.to_dict()))
    if flavor is None or model.encoders or model.mamba or model.linear_attention:
        return None
    if flavor.family == "deepseek_v3":
        return flavor if model.mla and not model.mla.index_heads else None
    return flavor if model.kv_heads == flavor.model()["kv_heads"] and not (model.mla or model.mtp_layers) else None


def flavor_note(run: Run, flavor: Flavor | None, remedy: str) -> str:
    if flavor:
        return source_note(run.model, f"torchtitan's {flavor.family} {flavor.name}, which has the plan's main sizes")
    return source_note(run.model, f"your own code, as torchtitan ships none of these sizes: {remedy}")


def limits(scenario: Scenario) -> Iterator[str]:
    job = scenario.job
    if job.precision == "fp16":
        yield "job.precision: it has no fp16"
    if job.precision == "fp8" and job.fp8_recipe == "mxfp8" and scenario.device.generation in ("hopper", "ada"):
        yield f"job.fp8_recipe: mxfp8 needs Blackwell, not {scenario.device.name}"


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
