"""A MindFormers YAML for graph mode, to lay over the model's own config."""

from collections.abc import Iterator
from typing import Any

from planner.frameworks.writing.target import Export, Run, Target
from planner.frameworks.writing.text import block_yaml, heading, routing_notes
from planner.frameworks.writing.unplanned import source_note
from searchspaces.rules.mindformers import compresses_mask
from searchspaces.rules.rules import parts_of
from simulator.arithmetic import ceil_div
from simulator.spec import Model

# `select_recompute` names the cells of a layer by regular expressions.
CELLS = {
    "core_attn": r"self_attention\.core_attention",
    "mlp": "mlp",
    "moe": "mlp",
    "shared_experts": r"mlp\.shared_experts",
}
DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
DATASET_COLUMNS = 4  # tokens, labels, the loss's mask and positions
LOSS_TYPES: dict[str | None, str] = {
    "micro_batch": "sub_seq_aux_loss",
    "sequence": "seq_aux_loss",
    "global_batch": "gbs_aux_loss",
}
LEFT_TO_THE_BASE = (
    *("rotary_share", "rotary_interleaved", "window_rotary_base", "no_rotary_period", "zero_centered_norm"),
    *("activation_limit", "gate_offset", "attention_scale", "attention_softcap", "logit_softcap", "embedding_scale"),
    "unexpressed",
)


def _by_chunk(run: Run, values: list[int]) -> list[int] | list[list[int]]:
    """One list for the pipeline, or one for each chunk when it is interleaved."""
    pp = run.strategy.pp
    return values if run.strategy.vpp == 1 else [values[first : first + pp] for first in range(0, len(values), pp)]


def _is_deepseek_like(model: Model) -> bool:
    return bool(model.mla or (model.moe and model.moe.dense_layers))


def _shape(model: Model) -> dict[str, Any]:
    shape: dict[str, Any] = {
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn_hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied_embeddings,
    }
    if mla := model.mla:
        shape |= {"multi_latent_attention": True, "q_lora_rank": mla.q_lora_rank or None}
        shape |= mla.model_dump(include={"kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"})
    else:
        shape["head_dim"] = model.head_dim
    if model.mtp_layers or model.mla:  # its DeepSeek has one MTP layer unless told otherwise
        shape["num_nextn_predict_layers"] = model.mtp_layers
    if moe := model.moe:
        # Each family's config class has Hugging Face's names for it.
        deepseek_like = _is_deepseek_like(model)
        shape["n_routed_experts" if deepseek_like else "num_experts"] = moe.experts
        shape |= {"num_experts_per_tok": moe.top_k, "moe_intermediate_size": moe.expert_ffn_hidden}
        if deepseek_like:
            shape["first_k_dense_replace"] = moe.dense_layers
            shape["n_shared_experts"] = ceil_div(moe.shared_ffn_hidden, moe.expert_ffn_hidden)
        if moe.shared_ffn_hidden:
            shape["moe_shared_expert_intermediate_size"] = moe.shared_ffn_hidden
    return shape


def _numerics(model: Model) -> dict[str, Any]:
    """Those that the plan knows, under the names of its config classes."""
    numerics = model.numerics
    values: dict[str, Any] = {
        "rope_theta": numerics.rotary_base,
        "rms_norm_eps": numerics.norm_epsilon,
        "initializer_range": numerics.init_std,
        "hidden_dropout": numerics.hidden_dropout if model.dropout else 0.0,
        "attention_dropout": numerics.attention_dropout if model.dropout else 0.0,
        "mtp_loss_factor": numerics.mtp_loss_weight if model.mtp_layers else None,
    }
    scaling = numerics.rotary_scaling
    if model.mla and scaling and scaling.kind == "yarn":
        values["rope_scaling"] = {
            "type": "yarn",
            "original_max_position_embeddings": scaling.original_positions,
            **scaling.model_dump(include={"factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"}),
        }
    return {name: value for name, value in (values | _router(model)).items() if value is not None}


def _router(model: Model) -> dict[str, Any]:
    moe = model.moe
    numerics = model.numerics
    if not moe:
        return {}
    values: dict[str, Any] = {
        "moe_router_score_function": numerics.router_score,
        "norm_topk_prob": numerics.router_normalized,
        "routed_scaling_factor": numerics.router_scale,
        "moe_aux_loss_coeff": numerics.router_loss_weight,
        "moe_router_load_balancing_type": LOSS_TYPES.get(numerics.router_loss_scope),
        "moe_z_loss_coeff": numerics.router_z_loss_weight,
        "moe_router_bias_update_rate": numerics.router_bias_rate,
    }
    if numerics.router_score:  # then what the plan leaves out is off, and the base config's must not survive
        values["routed_scaling_factor"] = numerics.router_scale or 1.0
    if numerics.router_score or moe.balancing == "bias":
        values["moe_router_enable_expert_bias"] = moe.balancing == "bias"
    if _is_deepseek_like(model) and (numerics.router_score or moe.groups):
        values |= {"n_group": moe.groups or 1, "topk_group": moe.top_groups or 1}
    elif moe.groups:
        values |= {"moe_router_num_groups": moe.groups, "moe_router_group_topk": moe.top_groups}
    return values


def _unwritten_numerics(model: Model) -> list[str]:
    """What the plan states, and no key that this export knows can say."""
    numerics = model.numerics
    keys = [key for key in LEFT_TO_THE_BASE if getattr(numerics, key) not in (None, False)]
    if numerics.rotary_scaling and "rope_scaling" not in _numerics(model):
        keys.append("rotary_scaling")
    if numerics.activation not in (None, "silu"):
        keys.append("activation")
    return keys


def _kernels(run: Run) -> dict[str, Any]:
    """The stock configs leave off some that the figures assume."""
    job = run.job
    model = run.model
    kernels: dict[str, Any] = {
        "use_flash_attention": job.attention == "flash",
        "use_attn_mask_compression": compresses_mask(run.scenario, run.strategy),
        "fp32_residual_connection": False,
        "compute_dtype": DTYPES[job.precision],
        "params_dtype": "float32",
    }
    if model.gated_mlp and model.numerics.activation in (None, "silu"):
        is_fused = job.fused_activation is not False
        kernels |= {"hidden_act": "swiglu" if is_fused else "silu", "bias_swiglu_fusion": is_fused}
    return kernels


def _recompute(run: Run) -> dict[str, Any]:
    full = run.recomputed
    parts = parts_of(run.model)
    modules = [name for name in run.strategy.recompute_modules if name not in {"mlp", "moe"} - parts]
    return {
        "recompute": run.recomputes_all or (any(full) and _by_chunk(run, list(full))),
        # A list of patterns applies to every layer that is not recomputed whole.
        "select_recompute": list(dict.fromkeys(CELLS[name] for name in modules)) or False,
        "select_comm_recompute": False,
        "mp_comm_recompute": True,
    }


def _config(run: Run) -> dict[str, Any]:
    s = run.strategy
    job = run.job
    floor = run.model.layers // run.strategy.stages
    pipelined = s.pp > 1  # without a pipeline, micro-batches are steps of gradient accumulation
    degrees: dict[str, Any] = {
        "data_parallel": s.dp,
        "model_parallel": s.tp,
        "pipeline_stage": s.pp,
        "context_parallel": s.cp,
        "expert_parallel": s.ep,
        "use_seq_parallel": run.sequence_parallel,
        "micro_batch_num": run.micro_batches if pipelined else 1,
    }
    model = _shape(run.model) | _numerics(run.model) | _kernels(run)
    model["seq_length"] = job.seq_len
    model["offset"] = _by_chunk(run, [size - floor for size in run.layers]) if pipelined else 0
    model["pp_interleave_num"] = s.vpp
    if s.cp > 1:
        degrees["context_parallel_algo"] = "ulysses_cp" if s.cp_mode == "a2a" else "colossalai_cp"
        # Its attention goes by this key alone, and with the default of 1 gathers the keys.
        degrees["ulysses_degree_in_cp"] = s.cp if s.cp_mode == "a2a" else 1
        model["use_ring_attention"] = s.cp_mode == "ring"
    return {
        "use_parallel": True,
        "runner_config": {
            "batch_size": s.micro_batch,
            "gradient_accumulation_steps": 1 if pipelined else run.micro_batches,
        },
        "parallel_config": degrees,
        "micro_batch_interleave_num": 1,
        "parallel": {
            "parallel_mode": 1,  # semi-automatic
            # The stock configs fix their own dp here, through an anchor that is resolved before files are merged.
            "full_batch": False,
            "dataset_strategy": [[s.dp, 1] for _ in range(DATASET_COLUMNS)],
            "enable_alltoall": True,
            "enable_parallel_optimizer": s.zero > 0,
            "parallel_optimizer_config": {"gradient_accumulation_shard": False, "optimizer_weight_shard_size": -1},
            "pipeline_config": {"pipeline_interleave": s.vpp > 1, "pipeline_scheduler": "1f1b"},
        },
        "recompute_config": _recompute(run),
        "optimizer": {"swap": job.optimizer_offload},
        "model": {"model_config": model},
    }


def _notes(run: Run) -> Iterator[str]:
    job = run.job
    dp = run.strategy.dp
    yield source_note(run.model, "the base config, but for the sizes and numerics given here")
    if unwritten := _unwritten_numerics(run.model):
        yield f"this export has no key for the model's {', '.join(unwritten)}, so the base config must have them"
    yield (
        f"the base config's dataset must have seq_length {job.seq_len}, and the {DATASET_COLUMNS} columns of "
        f"dataset_strategy; add [{dp}, 1] for a compressed end-of-document mask, or [{dp}, 1, 1, 1] for a full one"
    )
    yield "the figures assume a 16-bit residual, so fp32_residual_connection is turned off"
    yield from routing_notes(run)


def _write(run: Run) -> Export:
    config = _config(run)
    notes = list(_notes(run))
    usage = "Add a line `base_config: THE_MODELS_OWN.yaml`, and pass this file to run_mindformer.py --config."
    return Export(heading(run, run.scenario.framework.version, usage, notes) + block_yaml(config), config, tuple(notes))


TARGET = Target(
    "mindformers",
    _write,
    job_keys=frozenset(
        {
            *("seq_len", "global_batch", "precision", "attention", "fused_cross_entropy", "fused_activation"),
            *("moe_routing", "optimizer_offload"),
        }
    ),
    job_values={
        "precision": tuple(DTYPES),
        "attention": ("flash", "unfused"),
        "moe_routing": ("dropless", "balanced"),
    },
    reasons={
        "job.loss_kernel": "it has only the plain loss",
        "job.grad_dtype": "its gradients take the type of its fp32 weights",
        "job.compile": "it compiles its own graphs, and has no torch.compile",
        "job.lora_rank": "its pet_config needs the model's own module names; export without it, and add that yourself",
        "job.activation_offload": "its swap_config is not exported",
    },
)
