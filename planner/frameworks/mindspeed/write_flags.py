"""Flags for MindSpeed-LLM: those of Megatron 0.12.1, with its own for stages, recompute and Ascend's kernels."""

import json
from collections.abc import Iterator

from planner.frameworks.megatron import write_choices as megatron_choices
from planner.frameworks.megatron import write_flags as megatron
from planner.frameworks.megatron import write_model as megatron_model
from planner.frameworks.megatron import write_numerics as numerics
from planner.frameworks.megatron.write_environment import CONNECTIONS
from planner.frameworks.writing.environment import allocator
from planner.frameworks.writing.flag_list import FlagList
from planner.frameworks.writing.target import Run, Target
from planner.frameworks.writing.text import Flags, routing_notes
from searchspaces.rules.megatron import is_hybrid
from searchspaces.rules.mindspeed import leading_dense_layers
from searchspaces.rules.rules import parts_of
from simulator.scenario import Scenario
from simulator.spec import Model
from simulator.spec.numerics import RotaryScaling

CP_ALGORITHMS = {"ring": "megatron_cp_algo", "a2a": "ulysses_cp_algo"}
UNEXPORTED_KEYS = {"attention_sinks", "attention_gate", "sliding_window", "mamba", "linear_attention"}
SPECS = "mindspeed_llm.tasks.models.spec"
# Its YaRN's betas keep their defaults, as the flags for them differ between its releases.
FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def flag_list(run: Run) -> FlagList:
    s = run.strategy
    notes = [*routing_notes(run), *numerics.notes(run.model)]
    flags = _model_flags(run) | megatron.batch_flags(run) | megatron.degree_flags(run)
    flags |= _stage_flags(run) | _recompute_flags(run) | _kernel_flags(run)
    flags |= {
        "--context-parallel-algo": s.cp > 1 and CP_ALGORITHMS[s.cp_mode],
        "--use-distributed-optimizer": s.zero > 0,
        "--overlap-grad-reduce": s.overlap_dp,
        "--overlap-param-gather": s.overlap_dp and s.zero > 0,
    }
    if flags.get("--num-layer-list"):
        notes.append("--num-layer-list is MindSpeed-LLM's; MindSpeed alone does not apply it")
    return FlagList("pretrain_gpt.py", flags, {CONNECTIONS: "1", **allocator(run)}, notes)


def _model_flags(run: Run) -> Flags:
    model = run.model
    flags = megatron_model.shape_flags(run) | numerics.flags(_unscaled(model))
    flags |= _scaling_flags(model.numerics.rotary_scaling)
    if model.moe and model.numerics.router_fp32:
        flags["--moe-router-dtype"] = "fp32"
    # Without a spec it accepts the flags for latent attention and the QK norm, and builds neither.
    if model.mla:
        flags["--spec"] = (f"{SPECS}.deepseek_spec", "layer_spec")
    elif model.qk_norm == "head":
        flags["--spec"] = (f"{SPECS}.qwen3_spec", "layer_spec")
    if dense := leading_dense_layers(model):  # it ignores a list in --moe-layer-freq
        flags |= {"--moe-layer-freq": 1, "--first-k-dense-replace": dense}
    return flags


def _unscaled(model: Model) -> Model:
    """For Megatron's flags, as MindSpeed-LLM has its own for rotary scaling."""
    return model.replace(numerics=model.numerics.replace(rotary_scaling=None))


def _scaling_flags(scaling: RotaryScaling | None) -> Flags:
    if scaling is None:
        return {}
    flags: Flags = {"--rope-scaling-type": scaling.kind, "--rope-scaling-factor": str(scaling.factor)}
    if scaling.kind == "llama3":
        return flags | {
            "--low-freq-factor": str(scaling.low_frequency_factor),
            "--high-freq-factor": str(scaling.high_frequency_factor),
            "--original-max-position-embeddings": scaling.original_positions,
        }
    return flags | {
        "--rope-scaling-original-max-position-embeddings": scaling.original_positions,
        "--rope-scaling-mscale": str(scaling.mscale),
        "--rope-scaling-mscale-all-dim": str(scaling.mscale_all_dim),
    }


def _stage_flags(run: Run) -> Flags:
    s = run.strategy
    layers = run.layers
    if megatron_choices.is_even(run):
        return {"--num-layers-per-virtual-pipeline-stage": s.vpp > 1 and layers[0]}
    if s.vpp == 1:
        return {"--num-layer-list": ",".join(map(str, layers))}
    by_rank = [layers[rank :: s.pp] for rank in range(s.pp)]
    return {
        "--num-virtual-stages-per-pipeline-rank": s.vpp,  # the list does not set the number of chunks
        "--pipeline-num-transformer-layers": json.dumps(by_rank, separators=(",", ":")),
    }


def _recompute_flags(run: Run) -> Flags:
    (setting,) = megatron_choices.recompute_by_rank(run)
    modules = () if run.recomputes_all else run.strategy.recompute_modules
    return (megatron.recompute_flags(setting) if setting.granularity == "full" else {}) | {
        "--recompute-norm": "layernorm" in modules,
        "--recompute-activation-function": "moe_act" in modules,
    }


def _kernel_flags(run: Run) -> Flags:
    model = run.model
    routed = run.model.moe is not None
    return {
        "--use-mcore-models": True,
        "--transformer-impl": "local",
        "--use-flash-attn": run.job.attention == "flash",
        "--use-fused-rmsnorm": model.norm == "rmsnorm",
        "--use-fused-swiglu": model.gated_mlp,
        "--use-fused-rotary-pos-emb": numerics.position_type(_unscaled(model)) == "rope",
        "--cross-entropy-loss-fusion": run.job.fused_cross_entropy,
        "--moe-grouped-gemm": routed,
        "--moe-permute-fusion": routed,
        "--moe-token-dispatcher-type": routed and "alltoall",
    }


def _limits(scenario: Scenario) -> Iterator[str]:
    model = scenario.model
    yield from megatron_model.limits(model)
    if is_hybrid(model) or parts_of(model) - {"attention", "window", "mlp", "moe"}:
        yield "model.layer_pattern: it is exported only with attention and an MLP or experts in each layer"
    for key in ("shared_gate", "latent_hidden"):
        if model.moe and getattr(model.moe, key):
            yield f"model.moe.{key}: this export has no flag for it"
    kinds = model.layer_kinds()
    if model.moe and any(kind.endswith("mlp") for kind in kinds[leading_dense_layers(model) :]):
        yield "model.layer_pattern: dense layers can only come before those with experts"
    yield from numerics.limits(_unscaled(model), scenario.framework)
    yield from _numerics_limits(model)
    yield from megatron_choices.position_limits(scenario)


def _numerics_limits(model: Model) -> Iterator[str]:
    """What came to Megatron after 0.12.1, and the scalings that are not exported."""
    own = model.numerics
    scaling = model.numerics.rotary_scaling
    for key in ("attention_softcap", "activation_limit", "gate_offset", "no_rotary_period"):
        if getattr(own, key):
            yield f"model.numerics.{key}: Megatron 0.12.1 has no flag for it"
    if own.activation == "quick_gelu":
        yield "model.numerics.activation: Megatron 0.12.1 has no quick_gelu"
    if model.moe and own.router_loss_scope == "global_batch":
        yield "model.numerics.router_loss_scope: Megatron 0.12.1 has no loss over the global batch"
    if scaling and scaling.kind == "linear":
        yield "model.numerics.rotary_scaling: it is exported only as llama3 or yarn"
    if scaling and any(getattr(scaling, key) != value for key, value in FIXED_YARN.items()):
        yield "model.numerics.rotary_scaling: yarn is exported only with the usual betas and rounding"


TARGET = Target(
    "mindspeed",
    lambda run: flag_list(run).export(run),
    job_keys=frozenset(
        {
            *("seq_len", "global_batch", "precision", "attention", "grad_dtype"),
            *("fused_cross_entropy", "loss_kernel", "moe_routing", "expandable_segments"),
        }
    ),
    job_values={
        "precision": ("bf16", "fp16"),
        "attention": ("flash", "unfused"),
        "grad_dtype": ("fp32", "bf16"),
        "loss_kernel": ("best", "native"),  # which are the same here
        "moe_routing": ("dropless", "balanced"),
    },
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
