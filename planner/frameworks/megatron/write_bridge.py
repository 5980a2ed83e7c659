"""Overrides for a Megatron-Bridge recipe, as YAML. Each is stated, so that none of the recipe's own layout survives."""

from collections.abc import Iterator
from typing import Any

from planner.frameworks.megatron import write_bridge_model as bridge_model
from planner.frameworks.megatron import write_choices as choices
from planner.frameworks.megatron import write_model as megatron_model
from planner.frameworks.megatron.write_environment import CONNECTIONS, environment
from planner.frameworks.writing.environment import CUDA_ALLOCATOR
from planner.frameworks.writing.target import Export, Run, Target
from planner.frameworks.writing.text import block_yaml, heading
from planner.frameworks.writing.unplanned import source_note
from searchspaces.rules.megatron import fp8_recipe, is_hybrid, is_precision_aware
from searchspaces.rules.rules import recomputes_layers
from simulator.scenario import Scenario
from simulator.spec import Job

VERSION = "megatron-bridge 0.8.0"
PACKAGE = "megatron.bridge"
DEFAULT_CONNECTIONS = "8"  # CUDA's own, which the recipes replace with 1 or 32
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


def _precision(run: Run) -> dict[str, Any]:
    job = run.job
    dtype = job.precision if job.precision in ("fp16", "fp32") else "bf16"
    gathers_fp8 = job.precision == "fp8" and choices.gathers_quantized(run)
    gathers_fp4 = job.precision == "nvfp4" and choices.gathers_quantized(run)
    precision = {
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
    if fp8_recipe(job) == "delayed":  # which refuses it. Otherwise it is the recipe's choice of numerics
        precision["first_last_layers_bf16"] = False
    return precision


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
    config["ddp"]["megatron_fsdp_version"] = 1
    config["ddp"]["expert_data_parallel_sharding_strategy"] = None  # as the other weights
    config["ddp"]["outer_dp_sharding_strategy"] = "no_shard"
    config["ddp"]["data_parallel_sharding_strategy"] = choices.FSDP_SHARDING[run.strategy.zero]
    config["ddp"]["fsdp_double_buffer"] = run.job.fsdp_double_buffer
    config["ddp"]["megatron_fsdp_main_grads_dtype"] = _torch("fp32") if run.job.grad_dtype == "fp32" else None
    config["checkpoint"] = {"ckpt_format": "fsdp_dtensor"}


def _remove_fsdp(config: dict[str, Any]) -> None:
    """What a recipe for FSDP sets, and nothing else can run with."""
    config["model"]["init_model_with_meta_device"] = False
    config["checkpoint"] = {"ckpt_format": "torch_dist"}


def _config(run: Run) -> dict[str, Any]:
    s, job = run.strategy, run.job
    overlaps = {"overlap_grad_reduce": s.overlap_dp, "overlap_param_gather": s.overlap_dp and s.zero > 0}
    config: dict[str, Any] = {
        "model": bridge_model.fields(run),
        "train": {"global_batch_size": job.global_batch, "micro_batch_size": s.micro_batch},
        "dataset": {"seq_length": job.seq_len, "create_attention_mask": job.dataloader_mask},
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
        "env_vars": {CONNECTIONS: DEFAULT_CONNECTIONS} | environment(run),
    }
    if job.expandable_segments is False:  # the recipes turn them on
        config["env_vars"].setdefault(CUDA_ALLOCATOR, "expandable_segments:False")
    if s.zero >= 2:
        _add_fsdp(config, run)
    else:
        _remove_fsdp(config)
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
        yield (
            "the plan keeps the data loader's dense attention mask; --no-dataloader-mask saves its cost. "
            "The figures also count a copy to the GPU, which Bridge skips by default"
        )
    if fp8_recipe(job) == "delayed":
        yield "first_last_layers_bf16 is switched off, because delayed scaling refuses it"
    elif job.is_quantised:
        yield (
            "a first_last_layers_bf16 in the recipe's MixedPrecisionConfig stays, and is not priced: the figures "
            "quantize every layer. A mixed_precision that is only a name is replaced whole, and loses that setting"
        )
    if job.document_tokens:
        yield "the figures assume attention masked by document, which the recipe's dataset must provide"
    yield from bridge_model.notes(run)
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
