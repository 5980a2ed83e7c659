"""Overrides for a Megatron-Bridge recipe, as YAML. Each is stated, so that none of the recipe's own layout survives."""

from collections.abc import Iterator
from typing import Any

from planner.frameworks.megatron import write_choices as choices
from planner.frameworks.megatron import write_model as megatron_model
from planner.frameworks.megatron import write_numerics as numerics
from planner.frameworks.megatron.write_environment import environment
from planner.frameworks.writing.environment import CUDA_ALLOCATOR
from planner.frameworks.writing.target import Export, Run, Target
from planner.frameworks.writing.text import block_yaml, heading
from planner.frameworks.writing.unplanned import source_note
from searchspaces.rules.megatron import is_hybrid, is_precision_aware
from searchspaces.rules.rules import recomputes_layers
from simulator.scenario import Scenario
from simulator.spec import Job, Model

VERSION = "megatron-bridge 0.8.0"
PACKAGE = "megatron.bridge"
FUSED_MATRICES = {
    "linear_qkv": {"q", "k", "v"},
    "linear_proj": {"o"},
    "linear_fc1": {"gate", "up"},
    "linear_fc2": {"down"},
}
SINGLE_MATRICES = {
    "q": "linear_q",
    "k": "linear_k",
    "v": "linear_v",
    "o": "linear_proj",
    "gate": "linear_fc1_gate",
    "up": "linear_fc1_up",
    "down": "linear_fc2",
}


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


def _numerics(model: Model) -> dict[str, Any]:
    """Those that the plan knows. The activation and the kind of positions stay the recipe's."""
    values = numerics.fields(model)
    if model.numerics.window_rotary_base or model.numerics.unexpressed:  # such a recipe has rotary keys of its own
        rotary = numerics.rotary_fields(model)
        return {name: value for name, value in values.items() if name not in rotary}
    return values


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
    }
    if choices.unfuses_activation(run):
        kernels["bias_activation_fusion"] = False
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
    dispatcher = run.job.moe_dispatcher
    experts: dict[str, Any] = {
        "moe_grouped_gemm": True,
        "moe_permute_fusion": True,
        "moe_shared_expert_overlap": False,
        "moe_token_dispatcher_type": "alltoall" if dispatcher == "alltoall" else "flex",
        "moe_router_force_load_balancing": False,  # benchmark recipes turn it on
    }
    if dispatcher != "alltoall":
        experts["moe_flex_dispatcher_backend"] = dispatcher
    if dispatcher == "hybridep":
        experts["moe_flex_dispatcher_num_sms"] = choices.HYBRIDEP_SMS
    if choices.pads_in_router(run):
        experts["moe_router_padding_for_quantization"] = True
    if choices.has_fp32_router(run):
        experts["moe_router_dtype"] = "fp32"
    if choices.graph_impl(run) == "full_iteration":
        experts |= choices.GRAPHED_EXPERT_FIELDS
        experts["offload_modules"] = []  # the recipes' null makes the check of the paged stash raise
    return experts


def _precision(run: Run) -> dict[str, Any]:
    job = run.job
    dtype = job.precision if job.precision in ("fp16", "fp32") else "bf16"
    gathers_fp8 = job.precision == "fp8" and choices.gathers_quantized(run)
    gathers_fp4 = job.precision == "nvfp4" and choices.gathers_quantized(run)
    return {
        "_target_": f"{PACKAGE}.training.mixed_precision.MixedPrecisionConfig",
        **{name: name == dtype for name in ("bf16", "fp16", "fp32")},
        "params_dtype": _torch(dtype),
        "pipeline_dtype": _torch(dtype),
        "grad_reduce_in_fp32": job.grad_dtype == "fp32",
        "fp8": choices.fp8_format(run) if job.precision == "fp8" else None,
        "fp8_recipe": job.fp8_recipe,
        "fp8_param": gathers_fp8,
        "fp8_param_gather": gathers_fp8,
        "fp8_dot_product_attention": job.fp8_attention,
        "reuse_grad_buf_for_mxfp8_param_ag": choices.reuses_gradient_buffer(run),
        "fp4": "e2m1" if job.precision == "nvfp4" else None,
        "fp4_param": gathers_fp4,
        "fp4_param_gather": gathers_fp4,
    }


def _optimizer(run: Run) -> dict[str, Any]:
    job = run.job
    return {
        "use_distributed_optimizer": run.strategy.zero > 0,
        "use_precision_aware_optimizer": is_precision_aware(job),
        **{f"{moment}_dtype": _torch(job.optimizer_dtype) for moment in ("exp_avg", "exp_avg_sq")},
        **{f"main_{kind}_dtype": _torch("fp32") for kind in ("params", "grads")},
        "optimizer_cpu_offload": job.optimizer_offload,
        "optimizer_offload_fraction": float(job.optimizer_offload),
        "optimizer": job.optimizer,
    }


def _adapters(job: Job) -> dict[str, Any]:
    """LoRA puts one adapter on a fused matrix. CanonicalLoRA can adapt a part of one."""
    targets = set(job.lora_targets)
    fused = [name for name, parts in FUSED_MATRICES.items() if targets >= parts]
    if targets == set().union(*(FUSED_MATRICES[name] for name in fused)):
        kind, modules = "lora.LoRA", fused
    else:
        kind, modules = "canonical_lora.CanonicalLoRA", [SINGLE_MATRICES[target] for target in job.lora_targets]
    values = {"dim": job.lora_rank, "dropout": job.lora_dropout, "target_modules": modules}
    return {"_target_": f"{PACKAGE}.peft.{kind}", **values}


def _add_fsdp(config: dict[str, Any], run: Run) -> None:
    config["model"]["init_model_with_meta_device"] = run.job.meta_device_init
    config["ddp"]["data_parallel_sharding_strategy"] = choices.FSDP_SHARDING[run.strategy.zero]
    config["ddp"]["fsdp_double_buffer"] = run.job.fsdp_double_buffer
    if run.job.grad_dtype == "fp32":
        config["ddp"]["megatron_fsdp_main_grads_dtype"] = _torch("fp32")
    config["checkpoint"] = {"ckpt_format": "fsdp_dtensor"}


def _config(run: Run) -> dict[str, Any]:
    s, job = run.strategy, run.job
    overlaps = {"overlap_grad_reduce": s.overlap_dp, "overlap_param_gather": s.overlap_dp and s.zero > 0}
    config: dict[str, Any] = {
        "model": _layout(run) | _kernels(run) | _experts(run) | _numerics(run.model),
        "train": {"global_batch_size": job.global_batch, "micro_batch_size": s.micro_batch},
        "dataset": {"seq_length": job.seq_len},
        "mixed_precision": _precision(run),
        "optimizer": _optimizer(run),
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
        "env_vars": environment(run),
    }
    if job.expandable_segments is False:  # the recipes turn them on
        config["env_vars"].setdefault(CUDA_ALLOCATOR, "expandable_segments:False")
    if s.zero >= 2:
        _add_fsdp(config, run)
    if s.cp > 1:  # its fine-tuning recipes insist, since a rank's tokens may all be masked
        config["model"]["calculate_per_token_loss"] = True
        config["ddp"]["average_in_collective"] = False
    if job.cuda_graphs:
        config["rng"] = {"te_rng_tracker": True}
    if choices.graph_impl(run) == "full_iteration":  # these checks read values on the host
        config["ddp"]["check_for_nan_in_grad"] = False
        config["rerun_state_machine"] = {"check_for_nan_in_loss": False}
    if job.lora_rank:
        config["peft"] = _adapters(job)
    return config


def _notes(run: Run) -> Iterator[str]:
    s, job = run.strategy, run.job
    yield source_note(run.model, "your recipe, but for the numerics given here")
    yield "a recipe may size the vocabulary from its tokenizer, which is often a null one of 32,000 tokens"
    if s.overlap_tp and s.tp > 1:
        yield "the recipe's tuned tp_comm_overlap_cfg is dropped; delete that line if it was tuned for this layout"
    if job.lora_rank:
        yield (
            "a recipe that packs sequences needs a micro-batch of 1, and "
            f"dataset.offline_packing_specs.packed_sequence_size {s.micro_batch * job.seq_len}"
        )
    if job.dataloader_mask:
        yield "the figures count a dense attention mask, which its recipes do not build"
    if job.document_tokens:
        yield "the figures assume attention masked by document, which the recipe's dataset must provide"
    yield from megatron_model.notes(run.model)
    yield from choices.notes(run)


def _write(run: Run) -> Export:
    config = _config(run)
    notes = tuple(_notes(run))
    usage = (
        f"Apply it with process_config_with_overrides(recipe, config_filepath=THIS_FILE), on {run.strategy.gpus} ranks."
    )
    return Export(heading(run, VERSION, usage, notes) + block_yaml(config), config, notes)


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
    job_keys=choices.JOB_KEYS | {"lora_rank", "lora_targets", "lora_dropout"},
    job_values=choices.JOB_VALUES,
    version="0.21",
    reasons=choices.REASONS,
    limits=_limits,
    objections=_objections,
)
