"""Overrides for a Megatron-Bridge recipe, as YAML. Each is stated, so that none of the recipe's own layout survives."""

from collections.abc import Iterator
from typing import Any

from planner.frameworks.megatron import write_choices as choices
from planner.frameworks.megatron import write_model as megatron_model
from planner.frameworks.writing.target import Export, Run, Target
from planner.frameworks.writing.text import block_yaml, heading
from planner.frameworks.writing.unplanned import source_note
from searchspaces.rules.megatron import is_hybrid
from searchspaces.rules.rules import recomputes_layers
from simulator.scenario import Scenario

VERSION = "megatron-bridge 0.8.0"
PACKAGE = "megatron.bridge"


def _torch(dtype: str) -> dict[str, Any]:
    """A dtype, as Bridge's YAML names an object."""
    names = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
    return {"_target_": f"torch.{names[dtype]}", "_call_": False}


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


def _kernels(run: Run) -> dict[str, Any]:
    job, model = run.job, run.model
    kernels: dict[str, Any] = {
        "attention_backend": "unfused" if job.attention == "unfused" else "auto",
        "cross_entropy_loss_fusion": job.fused_cross_entropy,
        "cross_entropy_fusion_impl": "te" if job.fused_cross_entropy else "native",
        "cuda_graph_impl": "transformer_engine" if job.cuda_graphs else "none",
        "cpu_offloading": job.activation_offload,
        "cpu_offloading_num_layers": choices.offloaded_layers(run) or 0,
    }
    if job.cuda_graphs:
        kernels |= {"cuda_graph_scope": None, "cuda_graph_modules": list(choices.graphed_modules(run))}
        kernels["use_te_rng_tracker"] = True
    if model.moe:
        flex = job.moe_dispatcher != "alltoall"
        kernels |= {"moe_grouped_gemm": True, "moe_permute_fusion": True, "moe_shared_expert_overlap": False}
        kernels["moe_token_dispatcher_type"] = "flex" if flex else "alltoall"
        kernels["moe_router_force_load_balancing"] = False  # benchmark recipes turn it on
        if flex:
            kernels |= {"moe_flex_dispatcher_backend": job.moe_dispatcher, "moe_router_dtype": "fp32"}
    if model.encoders:
        kernels["freeze_language_model"] = model.frozen
        keys = {"vision": "freeze_vision_model", "projector": "freeze_vision_projection"}
        kernels |= {keys[encoder.kind]: encoder.frozen for encoder in model.encoders if encoder.kind in keys}
    return kernels


def _precision(run: Run) -> dict[str, Any]:
    job, fp8 = run.job, run.job.precision == "fp8"
    half = "fp16" if job.precision == "fp16" else "bf16"
    return {
        "_target_": f"{PACKAGE}.training.mixed_precision.MixedPrecisionConfig",
        "bf16": half == "bf16",
        "fp16": half == "fp16",
        "params_dtype": _torch(half),
        "pipeline_dtype": _torch(half),
        "grad_reduce_in_fp32": job.grad_dtype == "fp32",
        "fp8": choices.fp8_format(run) if fp8 else None,
        "fp8_recipe": job.fp8_recipe,
        "fp8_param": choices.gathers_fp8(run),
        "fp8_param_gather": choices.gathers_fp8(run),
        "reuse_grad_buf_for_mxfp8_param_ag": choices.gathers_fp8(run) and job.fp8_recipe == "mxfp8",
    }


def _config(run: Run) -> dict[str, Any]:
    s, job = run.strategy, run.job
    overlaps = {"overlap_grad_reduce": s.overlap_dp, "overlap_param_gather": s.overlap_dp and s.zero > 0}
    config: dict[str, Any] = {
        "model": _layout(run) | _kernels(run),
        "train": {"global_batch_size": job.global_batch, "micro_batch_size": s.micro_batch},
        "dataset": {"seq_length": job.seq_len},
        "mixed_precision": _precision(run),
        "optimizer": {
            "use_distributed_optimizer": s.zero > 0,
            "use_precision_aware_optimizer": job.optimizer_dtype == "bf16" or job.optimizer_offload,
            **{f"{moment}_dtype": _torch(job.optimizer_dtype) for moment in ("exp_avg", "exp_avg_sq")},
            **{f"main_{kind}_dtype": _torch("fp32") for kind in ("params", "grads")},
            "optimizer_cpu_offload": job.optimizer_offload,
            "optimizer_offload_fraction": float(job.optimizer_offload),
        },
        "ddp": {
            "use_distributed_optimizer": s.zero > 0,
            "num_distributed_optimizer_instances": choices.optimizer_instances(run),
            "use_megatron_fsdp": s.zero >= 2,
            **overlaps,
        },
        "comm_overlap": {
            "_target_": f"{PACKAGE}.training.comm_overlap.CommOverlapConfig",
            "tp_comm_overlap": s.overlap_tp and s.tp > 1,
            "tp_comm_overlap_cfg": None,
            "overlap_moe_expert_parallel_comm": s.overlap_ep,
            "delay_wgrad_compute": False,
            **overlaps,
        },
        "env_vars": choices.environment(run),
    }
    if s.zero >= 2:
        config["ddp"]["data_parallel_sharding_strategy"] = choices.FSDP_SHARDING[s.zero]
        if job.grad_dtype == "fp32":
            config["ddp"]["megatron_fsdp_main_grads_dtype"] = _torch("fp32")
        config["checkpoint"] = {"ckpt_format": "fsdp_dtensor"}
    if job.cuda_graphs:
        config["rng"] = {"te_rng_tracker": True}
    if job.lora_rank:
        config["peft"] = {"_target_": f"{PACKAGE}.peft.lora.LoRA", "dim": job.lora_rank}
    return config


def _write(run: Run) -> Export:
    config = _config(run)
    notes = [source_note(run.model, "your recipe"), *megatron_model.notes(run.model), *choices.notes(run)]
    usage = (
        f"Apply it with process_config_with_overrides(recipe, config_filepath=THIS_FILE), on {run.strategy.gpus} ranks."
    )
    return Export(heading(run, VERSION, usage, notes) + block_yaml(config), config, tuple(notes))


def _limits(scenario: Scenario) -> Iterator[str]:
    yield from choices.limits(scenario)
    if not scenario.model.encoders:
        yield from megatron_model.pattern_limits(scenario.model)


def _objections(run: Run) -> Iterator[str]:
    s = run.strategy
    if run.model.encoders:
        if any((s.encoder_layers_per_stage or ())[1:]):
            yield "its recipes keep sub-models on the first stage"
        if recomputes_layers(s):
            yield "its recompute settings count only the language model's layers, and the plan's count sub-models too"
        if s.pp > 1 and is_hybrid(run.model):
            yield "it has no pipeline for this kind of model"
    if len(choices.recompute_by_rank(run)) > 1:
        yield "one recompute setting serves all ranks; use --to megatron with `planner launch`"
    if s.overlap_ep and (any(run.recomputed) or run.model.mtp_layers > 1):
        yield "its overlap_ep excludes recomputing whole layers, and more than one MTP layer"


TARGET = Target(
    "megatron",
    _write,
    job_keys=choices.JOB_KEYS | {"lora_rank"},
    reasons=choices.REASONS,
    limits=_limits,
    objections=_objections,
)
