"""What both of torchtitan's formats need: the name of the model, the degrees and the stages."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from planner.launchers.target import Run
from planner.launchers.text import model_note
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


class Flavor(NamedTuple):
    family: str
    name: str
    assets: str  # the folder that torchtitan's download script makes for the tokenizer


# By layers, hidden, heads, the width of the MLP or of an expert, experts and vocabulary.
FLAVORS = {
    (16, 2048, 32, 8192, 0, 128256): Flavor("llama3", "1B", "Llama-3.2-1B"),
    (28, 3072, 24, 8192, 0, 128256): Flavor("llama3", "3B", "Llama-3.2-3B"),
    (32, 4096, 32, 14336, 0, 128256): Flavor("llama3", "8B", "Llama-3.1-8B"),
    (80, 8192, 64, 28672, 0, 128256): Flavor("llama3", "70B", "Llama-3.1-70B"),
    (126, 16384, 128, 53248, 0, 128256): Flavor("llama3", "405B", "Llama-3.1-405B"),
    (28, 1024, 16, 3072, 0, 151936): Flavor("qwen3", "0.6B", "Qwen3-0.6B"),
    (28, 2048, 16, 6144, 0, 151936): Flavor("qwen3", "1.7B", "Qwen3-1.7B"),
    (36, 2560, 32, 9728, 0, 151936): Flavor("qwen3", "4B", "Qwen3-4B"),
    (36, 4096, 32, 12288, 0, 151936): Flavor("qwen3", "8B", "Qwen3-8B"),
    (40, 5120, 40, 17408, 0, 151936): Flavor("qwen3", "14B", "Qwen3-14B"),
    (64, 5120, 64, 25600, 0, 151936): Flavor("qwen3", "32B", "Qwen3-32B"),
    (48, 2048, 32, 768, 128, 151936): Flavor("qwen3", "30B-A3B", "Qwen3-30B-A3B"),
    (94, 4096, 64, 1536, 128, 151936): Flavor("qwen3", "235B-A22B", "Qwen3-235B-A22B"),
    (27, 2048, 16, 1408, 64, 102400): Flavor("deepseek_v3", "16B", "deepseek-moe-16b-base"),
    (60, 5120, 128, 1536, 160, 102400): Flavor("deepseek_v3", "236B", "DeepSeek-V2"),
    (61, 7168, 128, 2048, 256, 129280): Flavor("deepseek_v3", "671B", "DeepSeek-V3.1-Base"),
    (24, 2880, 64, 2880, 32, 201088): Flavor("gpt_oss", "20b", "gpt-oss-20b"),
    (36, 2880, 64, 2880, 128, 201088): Flavor("gpt_oss", "120b", "gpt-oss-120b"),
}


def flavor_of(model: Model) -> Flavor | None:
    """The stock model of these sizes, if there is one."""
    width, experts = (model.moe.expert_ffn_hidden, model.moe.experts) if model.moe else (model.ffn_hidden, 0)
    flavor = FLAVORS.get((model.layers, model.hidden, model.heads, width, experts, model.vocab))
    if flavor is None or model.encoders or model.mamba or model.linear_attention:
        return None
    if flavor.family == "deepseek_v3":
        return flavor if model.mla and not model.mla.index_heads else None
    kv_heads = 4 if flavor.family == "qwen3" and model.moe else 8
    return flavor if model.kv_heads == kv_heads and not (model.mla or model.mtp_layers) else None


def flavor_note(run: Run, flavor: Flavor | None, remedy: str) -> str:
    if flavor:
        return model_note(run, f"torchtitan's {flavor.family} {flavor.name}, which has the plan's main sizes")
    return model_note(run, f"your own code, as torchtitan ships none of these sizes: {remedy}")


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
