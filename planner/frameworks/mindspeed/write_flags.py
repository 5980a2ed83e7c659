"""Flags for MindSpeed-LLM: those of Megatron 0.12.1, with its own for stages, recompute and Ascend's kernels."""

import json
from collections.abc import Iterator

from planner.frameworks.megatron import write_choices as megatron_choices
from planner.frameworks.megatron import write_flags as megatron
from planner.frameworks.megatron import write_model as megatron_model
from planner.frameworks.writing.flag_list import FlagList
from planner.frameworks.writing.target import Run, Target
from planner.frameworks.writing.text import Flags, routing_notes
from searchspaces.rules.megatron import is_hybrid
from searchspaces.rules.rules import parts_of
from simulator.scenario import Scenario

CP_ALGORITHMS = {"ring": "megatron_cp_algo", "a2a": "ulysses_cp_algo"}
UNEXPORTED_KEYS = {"attention_sinks", "attention_gate", "sliding_window", "mamba", "linear_attention"}


def flag_list(run: Run) -> FlagList:
    s, notes = run.strategy, routing_notes(run)
    flags = megatron_model.shape_flags(run) | megatron.batch_flags(run) | megatron.degree_flags(run)
    flags |= _stage_flags(run) | _recompute_flags(run) | _kernel_flags(run)
    flags |= {
        "--context-parallel-algo": s.cp > 1 and CP_ALGORITHMS[s.cp_mode],
        "--use-distributed-optimizer": s.zero > 0,
        "--overlap-grad-reduce": s.overlap_dp,
        "--overlap-param-gather": s.overlap_dp and s.zero > 0,
    }
    if flags.get("--num-layer-list"):
        notes.append("--num-layer-list is MindSpeed-LLM's; MindSpeed alone does not apply it")
    return FlagList("pretrain_gpt.py", flags, {megatron_choices.CONNECTIONS: "1"}, notes)


def _stage_flags(run: Run) -> Flags:
    s, layers = run.strategy, run.layers
    if megatron_choices.is_even(run):
        return {"--num-layers-per-virtual-pipeline-stage": s.vpp > 1 and layers[0]}
    if s.vpp == 1:
        return {"--num-layer-list": ",".join(map(str, layers))}
    by_rank = [layers[rank :: s.pp] for rank in range(s.pp)]
    return {"--pipeline-num-transformer-layers": json.dumps(by_rank, separators=(",", ":"))}


def _recompute_flags(run: Run) -> Flags:
    (setting,) = megatron_choices.recompute_by_rank(run)
    modules = () if run.recomputes_all else run.strategy.recompute_modules
    return (megatron.recompute_flags(setting) if setting.granularity == "full" else {}) | {
        "--recompute-norm": "layernorm" in modules,
        "--recompute-activation-function": "moe_act" in modules,
    }


def _kernel_flags(run: Run) -> Flags:
    model, routed = run.model, run.model.moe is not None
    return {
        "--use-mcore-models": True,
        "--transformer-impl": "local",
        "--use-flash-attn": run.job.attention == "flash",
        "--use-fused-rmsnorm": model.norm == "rmsnorm",
        "--use-fused-swiglu": model.gated_mlp,
        "--use-fused-rotary-pos-emb": not model.learned_positions,
        "--cross-entropy-loss-fusion": run.job.fused_cross_entropy,
        "--moe-grouped-gemm": routed,
        "--moe-token-dispatcher-type": routed and "alltoall",
    }


def _limits(scenario: Scenario) -> Iterator[str]:
    model, job = scenario.model, scenario.job
    yield from megatron_model.limits(model)
    if is_hybrid(model) or parts_of(model) - {"attention", "window", "mlp", "moe"}:
        yield "model.layer_pattern: it is exported only with attention and an MLP or experts in each layer"
    if model.moe and model.moe.shared_gate:
        yield "model.moe.shared_gate: this export has no flag for it"
    if job.precision == "fp8":
        yield "job.precision: it is exported in bf16 or fp16 only"
    if job.attention == "flash1":
        yield "job.attention: Ascend has no FlashAttention 1"
    yield from megatron_choices.position_limits(scenario)


TARGET = Target(
    "mindspeed",
    lambda run: flag_list(run).export(run),
    job_keys=frozenset(
        {
            *("seq_len", "global_batch", "precision", "fp8_recipe", "attention", "grad_dtype"),
            *("fused_cross_entropy", "moe_routing"),
        }
    ),
    model_keys=megatron_model.KEYS - UNEXPORTED_KEYS,
    reasons={f"model.{key}": "this export has no flag for it" for key in UNEXPORTED_KEYS}
    | {"model.encoders": "sub-models are MindSpeed-MM's, which is not exported"}
    | dict.fromkeys(
        ("job.lora_rank", "job.optimizer_offload", "job.activation_offload"),
        "its flags for this are not exported; export without it, and add them yourself",
    ),
    limits=_limits,
    start=lambda run: flag_list(run).start(run),
)
