"""A MindFormers YAML for graph mode, to lay over the model's own config."""

from collections.abc import Iterator
from typing import Any

from planner.frameworks.writing.target import Export, Run, Target
from planner.frameworks.writing.text import block_yaml, heading, routing_notes
from planner.frameworks.writing.unplanned import source_note
from searchspaces.rules.rules import parts_of
from simulator.scenario import Scenario
from simulator.spec import Model

# `select_recompute` names the cells of a layer by regular expressions.
CELLS = {
    "core_attn": r"self_attention\.core_attention",
    "mlp": "mlp",
    "moe": "mlp",
    "shared_experts": r"mlp\.shared_experts",
}


def _by_chunk(run: Run, values: list[int]) -> list[int] | list[list[int]]:
    """One list for the pipeline, or one for each chunk when it is interleaved."""
    pp = run.strategy.pp
    return values if run.strategy.vpp == 1 else [values[first : first + pp] for first in range(0, len(values), pp)]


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
    if model.mtp_layers:
        shape["num_nextn_predict_layers"] = model.mtp_layers
    if moe := model.moe:
        # Each family's config class has Hugging Face's names for it.
        deepseek_like = model.mla or moe.dense_layers
        shape["n_routed_experts" if deepseek_like else "num_experts"] = moe.experts
        shape |= {"num_experts_per_tok": moe.top_k, "moe_intermediate_size": moe.expert_ffn_hidden}
        if deepseek_like:
            shape["first_k_dense_replace"] = moe.dense_layers
            shape["n_shared_experts"] = -(-moe.shared_ffn_hidden // moe.expert_ffn_hidden)
        if moe.shared_ffn_hidden:
            shape["moe_shared_expert_intermediate_size"] = moe.shared_ffn_hidden
    return shape


def _recompute(run: Run) -> dict[str, Any]:
    full, parts = run.recomputed, parts_of(run.model)
    modules = [name for name in run.strategy.recompute_modules if name not in {"mlp", "moe"} - parts]
    return {
        "recompute": run.recomputes_all or (any(full) and _by_chunk(run, list(full))),
        # A list of patterns applies to every layer that is not recomputed whole.
        "select_recompute": list(dict.fromkeys(CELLS[name] for name in modules)) or False,
        "select_comm_recompute": False,
        "mp_comm_recompute": True,
    }


def _config(run: Run) -> dict[str, Any]:
    s, job, floor = run.strategy, run.job, run.model.layers // run.strategy.stages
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
    model = _shape(run.model) | {
        "seq_length": job.seq_len,
        "offset": _by_chunk(run, [size - floor for size in run.layers]) if pipelined else 0,
        "pp_interleave_num": s.vpp,
        "use_flash_attention": job.attention == "flash",
        "compute_dtype": "bfloat16" if job.precision == "bf16" else "float16",
        "params_dtype": "float32",
    }
    if s.cp > 1:
        degrees["context_parallel_algo"] = "ulysses_cp" if s.cp_mode == "a2a" else "colossalai_cp"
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
            "enable_alltoall": True,
            "enable_parallel_optimizer": s.zero > 0,
            "parallel_optimizer_config": {"gradient_accumulation_shard": False, "optimizer_weight_shard_size": -1},
            "pipeline_config": {"pipeline_interleave": s.vpp > 1, "pipeline_scheduler": "1f1b"},
        },
        "recompute_config": _recompute(run),
        "optimizer": {"swap": job.optimizer_offload},
        "model": {"model_config": model},
    }


def _write(run: Run) -> Export:
    job, config = run.job, _config(run)
    loss = "a fused" if job.fused_cross_entropy else "the plain"
    notes = [
        source_note(run.model, "the base config, but for the sizes given here"),
        f"the base config's dataset must have seq_length {job.seq_len}",
        f"the loss kernel is the model's own, and the figures assume {loss} one",
        *routing_notes(run),
    ]
    usage = "Add a line `base_config: THE_MODELS_OWN.yaml`, and pass this file to run_mindformer.py --config."
    return Export(heading(run, run.scenario.framework.version, usage, notes) + block_yaml(config), config, tuple(notes))


def _limits(scenario: Scenario) -> Iterator[str]:
    if scenario.job.precision == "fp8":
        yield "job.precision: it is exported in bf16 or fp16 only"
    if scenario.job.attention == "flash1":
        yield "job.attention: Ascend has no FlashAttention 1"


TARGET = Target(
    "mindformers",
    _write,
    job_keys=frozenset(
        {
            *("seq_len", "global_batch", "precision", "fp8_recipe", "attention", "fused_cross_entropy"),
            *("moe_routing", "optimizer_offload"),
        }
    ),
    reasons={
        "job.grad_dtype": "its gradients take the type of its fp32 weights",
        "job.compile": "it compiles its own graphs, and has no torch.compile",
        "job.lora_rank": "its pet_config needs the model's own module names; export without it, and add that yourself",
        "job.activation_offload": "its swap_config is not exported",
    },
    limits=_limits,
)
