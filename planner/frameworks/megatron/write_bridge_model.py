"""The `model` section of the overrides for a Megatron-Bridge recipe.

A key that is not written keeps the recipe's value. So what the plan does not use is switched off by name.
"""

from collections.abc import Iterator
from typing import Any

from planner.frameworks.megatron import write_choices as choices
from planner.frameworks.megatron import write_model as megatron_model
from planner.frameworks.megatron import write_numerics as numerics
from planner.frameworks.writing.target import Run
from searchspaces.rules.megatron import is_hybrid
from simulator.spec import Model

_UNGRAPHED_EXPERT_FIELDS = {
    "moe_expert_rank_capacity_factor": None,
    "moe_paged_stash": False,
    "use_transformer_engine_op_fuser": False,
    "moe_mlp_glu_interleave_size": None,
}


def fields(run: Run) -> dict[str, Any]:
    fusions = {name: is_on for name, is_on in _fusions(run).items() if is_on is not None}
    return _layout(run) | _kernels(run) | fusions | _experts(run) | _numerics(run.model)


def notes(run: Run) -> Iterator[str]:
    if left := [name for name, is_on in _fusions(run).items() if is_on is None]:
        yield f"left to the recipe, whose model may not allow it, but priced as on: {', '.join(left)}"


def _layout(run: Run) -> dict[str, Any]:
    s, (recompute,) = run.strategy, choices.recompute_by_rank(run)
    hybrid = is_hybrid(run.model) and not run.model.encoders
    layout: dict[str, Any] = {
        "seq_length": run.job.seq_len,
        "tensor_model_parallel_size": s.tp,
        "sequence_parallel": run.sequence_parallel,
        "context_parallel_size": s.cp,
        "cp_comm_type": choices.CP_COMM[s.cp_mode] if s.cp > 1 else None,
        "expert_model_parallel_size": s.ep,
        "expert_tensor_parallel_size": s.etp if run.model.moe else None,
        "pipeline_model_parallel_size": s.pp,
        "virtual_pipeline_model_parallel_size": s.vpp if s.vpp > 1 else None,
        "microbatch_group_size_per_vp_stage": None,  # one micro-batch for each pipeline rank
        "pipeline_model_parallel_layout": None if hybrid or choices.is_even(run) else choices.layout(run),
        "num_layers_in_first_pipeline_stage": None,
        "num_layers_in_last_pipeline_stage": None,
        "account_for_embedding_in_pipeline_split": False,
        "account_for_loss_in_pipeline_split": False,
        "mtp_num_layers": run.model.mtp_layers or None,
        "recompute_granularity": recompute.granularity,
        "recompute_method": recompute.method,
        "recompute_num_layers": recompute.num_layers,
        "recompute_modules": list(recompute.modules) if recompute.modules else None,
    }
    if hybrid:
        layout["hybrid_layer_pattern"] = megatron_model.hybrid_pattern(run.model, run.layers)
    return layout


def _has_own_rotary(model: Model) -> bool:
    """Whether the model's recipe has rotary keys of its own."""
    return bool(model.numerics.window_rotary_base or model.numerics.unexpressed)


def _numerics(model: Model) -> dict[str, Any]:
    """Those that the plan knows. The activation and the kind of positions stay the recipe's."""
    values = numerics.fields(model)
    if _has_own_rotary(model):
        rotary = numerics.rotary_fields(model)
        return {name: value for name, value in values.items() if name not in rotary}
    return values


def _fusions(run: Run) -> dict[str, bool | None]:
    """Megatron's flags turn these on, but its config does not. None where the plan cannot tell that one is legal."""
    return {"bias_activation_fusion": _fuses_activation(run), "apply_rope_fusion": _fuses_rotary(run.model)}


def _fuses_activation(run: Run) -> bool | None:
    if choices.unfuses_activation(run):
        return False
    activation = run.model.numerics.activation
    # Recipes spell GELU in ways that the kernel refuses, and fusing the exact one would make it the tanh form.
    if not run.model.gated_mlp or activation not in ("silu", "quick_gelu"):
        return None
    return activation == "quick_gelu" or not run.model.numerics.gate_offset


def _fuses_rotary(model: Model) -> bool | None:
    if numerics.position_type(model) != "rope":
        return False
    if model.sparse_attention or (model.mla and model.mla.index_heads):  # Megatron refuses it beside an indexer
        return False
    if model.encoders or _has_own_rotary(model):
        return None
    if model.mla and not model.numerics.rotary_scaling:  # its kernel needs YaRN, which the recipe may lack
        return None
    return True


def _kernels(run: Run) -> dict[str, Any]:
    job, model = run.job, run.model
    kernels: dict[str, Any] = {
        "attention_backend": choices.attention_backend(run),
        "flash_attention_version": choices.flash_version(run),
        "cross_entropy_loss_fusion": job.fused_cross_entropy,
        "cross_entropy_fusion_impl": choices.loss_fusion(run) if job.fused_cross_entropy else "native",
        "cuda_graph_impl": choices.graph_impl(run) or "none",
        "cpu_offloading": job.activation_offload,
        "cpu_offloading_num_layers": choices.offloaded_layers(run) or 0,
        "fine_grained_activation_offloading": False,
        "offload_modules": [],  # the recipes' null makes the check of the paged stash raise
    }
    if job.cuda_graphs:
        modules = choices.graphed_modules(run) if job.cuda_graph_scope == "layers" else ()
        kernels |= {"cuda_graph_scope": None, "cuda_graph_modules": list(modules), "use_te_rng_tracker": True}
    if model.encoders:
        kernels["freeze_language_model"] = model.frozen
        keys = {"vision": "freeze_vision_model", "projector": "freeze_vision_projection"}
        kernels |= {keys[encoder.kind]: encoder.frozen for encoder in model.encoders if encoder.kind in keys}
    return kernels


def _experts(run: Run) -> dict[str, Any]:
    if not run.model.moe:
        return {}
    experts: dict[str, Any] = {
        "moe_grouped_gemm": True,
        "moe_permute_fusion": True,
        "moe_shared_expert_overlap": False,
        "moe_router_force_load_balancing": False,  # benchmark recipes turn it on
        "moe_router_padding_for_quantization": choices.pads_in_router(run),
        "moe_router_padding_for_fp8": False,  # an older name, which would turn the one above on
        **_dispatcher(run),
    }
    if run.job.moe_routing == "dropless":
        experts["moe_expert_capacity_factor"] = None
    if run.job.moe_routing == "dropless" or run.job.moe_dispatcher == "deepep":  # DeepEP refuses the padding
        experts["moe_pad_expert_input_to_capacity"] = False
    if run.strategy.overlap_ep:  # the two overlaps exclude each other
        experts["overlap_dispatch_backward_with_experts_wgrad"] = False
    if choices.has_fp32_router(run):
        experts["moe_router_dtype"] = "fp32"
    is_graphed = choices.graph_impl(run) == "full_iteration"
    return experts | (choices.GRAPHED_EXPERT_FIELDS if is_graphed else _UNGRAPHED_EXPERT_FIELDS)


def _dispatcher(run: Run) -> dict[str, Any]:
    dispatcher = run.job.moe_dispatcher
    is_fused = dispatcher != "alltoall"
    return {
        "moe_token_dispatcher_type": "flex" if is_fused else "alltoall",
        "moe_flex_dispatcher_backend": dispatcher if is_fused else None,
        "moe_flex_dispatcher_num_sms": choices.HYBRIDEP_SMS if dispatcher == "hybridep" else None,
        # Older names, which would fill in a null above.
        "moe_deepep_num_sms": None,
        "moe_hybridep_num_sms": None,
        # Only the ncclep back end sends anything narrower.
        "moe_dispatch_fwd_dtype": "bf16",
        "moe_combine_bwd_dtype": "bf16",
    }
