"""Flags and environment for Megatron-LM's training scripts."""

from collections.abc import Iterator

from planner.frameworks.megatron import write_choices as choices
from planner.frameworks.megatron import write_model as megatron_model
from planner.frameworks.megatron import write_numerics as numerics
from planner.frameworks.megatron.write_environment import environment
from planner.frameworks.writing.flag_list import FlagList
from planner.frameworks.writing.target import Run, Target
from planner.frameworks.writing.text import Flags
from searchspaces.rules.megatron import is_hybrid, is_precision_aware
from simulator.scenario import Scenario

FP8_ATTENTION_NOTE = (
    "Megatron has no flag for fp8 attention. Set fp8_dot_product_attention in your training script's config, or "
    "export --to megatron-bridge; otherwise attention runs in 16 bits, and slower than the figures say"
)
DIRECT_QUERY_NOTE = (
    "under latent attention without a q_lora_rank, Megatron's flags add a norm before the query projection, which "
    "the model lacks. To load its published weights, export --to megatron-bridge"
)


def flag_list(run: Run) -> FlagList:
    recompute = [recompute_flags(setting) for setting in choices.recompute_by_rank(run)]
    shared = recompute.pop() if len(recompute) == 1 else {}
    flags = megatron_model.shape_flags(run) | numerics.flags(run.model)
    flags |= batch_flags(run) | degree_flags(run) | _stage_flags(run) | shared | _sharding_flags(run)
    flags |= _data_flags(run) | _quantization_flags(run) | _kernel_flags(run) | _expert_flags(run) | _graph_flags(run)
    flags |= _optimizer_flags(run)
    script = "pretrain_hybrid.py" if is_hybrid(run.model) else "pretrain_gpt.py"
    notes = [*megatron_model.notes(run.model), *choices.notes(run)]
    if run.model.mla and not run.model.mla.q_lora_rank:
        notes.append(DIRECT_QUERY_NOTE)
    if run.job.fp8_attention:
        notes.append(FP8_ATTENTION_NOTE)
    if run.job.dataloader_mask:
        notes.append("the plan keeps the data loader's dense attention mask; --no-dataloader-mask saves its cost")
    return FlagList(script, flags, environment(run), notes, recompute)


def batch_flags(run: Run) -> Flags:
    job = run.job
    is_fp16 = job.precision == "fp16"
    is_bf16 = job.precision not in ("fp16", "fp32")  # fp8 and fp4 run inside a bf16 model
    return {
        "--seq-length": job.seq_len,
        "--global-batch-size": job.global_batch,
        "--micro-batch-size": run.strategy.micro_batch,
        "--bf16": is_bf16,
        "--fp16": is_fp16,
        # Gradients default to fp32 under bf16, and to 16 bits under fp16.
        "--accumulate-allreduce-grads-in-fp32": is_fp16 and job.grad_dtype == "fp32",
        "--grad-reduce-in-bf16": is_bf16 and job.grad_dtype == "bf16",
    }


def degree_flags(run: Run) -> Flags:
    s, routed = run.strategy, run.model.moe is not None
    return {
        "--tensor-model-parallel-size": s.tp,
        "--sequence-parallel": run.sequence_parallel,
        "--context-parallel-size": s.cp,
        "--expert-model-parallel-size": routed and s.ep,
        "--expert-tensor-parallel-size": routed and s.etp,  # it would default to tp
        "--pipeline-model-parallel-size": s.pp,
    }


def recompute_flags(setting: choices.Recompute) -> Flags:
    return {f"--recompute-{key.replace('_', '-')}": value for key, value in setting._asdict().items()}


def _stage_flags(run: Run) -> Flags:
    s = run.strategy
    if is_hybrid(run.model):
        return {"--hybrid-layer-pattern": megatron_model.hybrid_pattern(run.model, run.layers)}
    if choices.is_even(run):
        return {"--num-virtual-stages-per-pipeline-rank": s.vpp > 1 and s.vpp}
    return {"--pipeline-model-parallel-layout": choices.layout(run)}


def _sharding_flags(run: Run) -> Flags:
    s, instances = run.strategy, choices.optimizer_instances(run)
    flags: Flags = {
        "--cp-comm-type": s.cp > 1 and choices.CP_COMM[s.cp_mode],
        "--use-distributed-optimizer": s.zero > 0,
        "--num-distributed-optimizer-instances": instances > 1 and instances,
        "--overlap-grad-reduce": s.overlap_dp,
        "--overlap-param-gather": s.overlap_dp and s.zero > 0,
        "--tp-comm-overlap": s.overlap_tp and s.tp > 1,
        "--overlap-moe-expert-parallel-comm": s.overlap_ep,
    }
    if s.zero >= 2:
        flags["--use-megatron-fsdp"] = True
        flags["--data-parallel-sharding-strategy"] = choices.FSDP_SHARDING[s.zero]
        flags["--megatron-fsdp-main-grads-dtype"] = run.job.grad_dtype == "fp32" and "fp32"
        flags["--ckpt-format"] = "fsdp_dtensor"
        flags["--init-model-with-meta-device"] = run.job.meta_device_init
        flags["--fsdp-double-buffer"] = run.job.fsdp_double_buffer
    return flags


def _data_flags(run: Run) -> Flags:
    return {
        "--no-create-attention-mask-in-dataloader": not run.job.dataloader_mask,
        "--dataloader-inter-document-masking": run.job.document_tokens is not None,
    }


def _quantization_flags(run: Run) -> Flags:
    job = run.job
    is_fp8 = job.precision == "fp8"
    is_fp4 = job.precision == "nvfp4"
    gathers = choices.gathers_quantized(run)
    flags: Flags = {
        "--fp8-format": is_fp8 and choices.fp8_format(run),
        "--fp8-recipe": is_fp8 and job.fp8_recipe,
        "--fp8-param-gather": is_fp8 and gathers,
        "--fp4-format": is_fp4 and "e2m1",
        "--fp4-param-gather": is_fp4 and gathers,
    }
    if run.scenario.framework.is_before("0.21"):  # which does this by itself
        flags["--reuse-grad-buf-for-mxfp8-param-ag"] = choices.reuses_gradient_buffer(run)
    return flags


def _kernel_flags(run: Run) -> Flags:
    job = run.job
    backend = choices.attention_backend(run)
    is_swiglu = run.model.gated_mlp and run.model.numerics.activation != "quick_gelu"
    return {
        "--transformer-impl": "transformer_engine",
        "--attention-backend": backend != "auto" and backend,
        "--flash-attention-version": choices.flash_version(run),
        "--no-bias-swiglu-fusion" if is_swiglu else "--no-bias-gelu-fusion": choices.unfuses_activation(run),
        "--cross-entropy-loss-fusion": job.fused_cross_entropy,
        "--cross-entropy-fusion-impl": job.fused_cross_entropy and choices.loss_fusion(run),
        "--cpu-offloading-num-layers": choices.offloaded_layers(run),
    }


def _expert_flags(run: Run) -> Flags:
    if not run.model.moe:
        return {}
    dispatcher = run.job.moe_dispatcher
    is_fused = dispatcher != "alltoall"
    flags: Flags = {
        "--moe-grouped-gemm": True,
        "--moe-permute-fusion": True,
        "--moe-token-dispatcher-type": "flex" if is_fused else "alltoall",
        "--moe-flex-dispatcher-backend": is_fused and dispatcher,
        "--moe-router-dtype": choices.has_fp32_router(run) and "fp32",
        "--moe-router-padding-for-quantization": choices.pads_in_router(run),
    }
    if dispatcher == "hybridep":
        flags["--moe-flex-dispatcher-num-sms"] = choices.HYBRIDEP_SMS
    return flags


def _graph_flags(run: Run) -> Flags:
    impl = choices.graph_impl(run)
    flags: Flags = {
        "--cuda-graph-impl": impl,
        "--cuda-graph-modules": impl == "transformer_engine" and choices.graphed_modules(run),
        "--te-rng-tracker": run.job.cuda_graphs,
    }
    if impl == "full_iteration":
        flags["--no-check-for-nan-in-loss-and-grad"] = True  # the check reads the loss on the host
        if run.model.moe:
            flags |= numerics.as_flags(choices.GRAPHED_EXPERT_FIELDS)
    return flags


def _optimizer_flags(run: Run) -> Flags:
    job = run.job
    has_narrow_moments = job.optimizer_dtype == "bf16"
    flags: Flags = {
        "--use-precision-aware-optimizer": is_precision_aware(job),
        "--exp-avg-dtype": has_narrow_moments and "bf16",
        "--exp-avg-sq-dtype": has_narrow_moments and "bf16",
        "--optimizer-cpu-offload": job.optimizer_offload,
    }
    if job.optimizer == "muon":
        flags["--optimizer"] = "muon"
    if choices.shards_muon(run) and run.scenario.framework.is_before("0.21"):
        flags["--no-use-layer-wise-param-layout"] = True
    elif choices.shards_muon(run):
        flags["--layer-wise-param-layout"] = "compact"
    return flags


def _limits(scenario: Scenario) -> Iterator[str]:
    yield from megatron_model.limits(scenario.model)
    yield from numerics.limits(scenario.model, scenario.framework)
    yield from choices.limits(scenario)
    if scenario.job.document_tokens and scenario.job.cuda_graphs:
        yield "job.document_tokens: the flags' data loader gives shapes that vary, and CUDA graphs need fixed ones"


def _objections(run: Run) -> Iterator[str]:
    # `GPTDataset` passes on the documents' own lengths, at which the gated delta net's `_resolve_cu_seqlens` raises.
    if run.model.linear_attention and run.job.document_tokens and run.strategy.cp > 1:
        yield (
            f"linear attention needs cp {run.strategy.cp} to divide each document's length, and the flags' data loader "
            "does not pad them; give --cp 1, or export --to megatron-bridge and set its pad_seq_to_mult to 2 x cp"
        )


TARGET = Target(
    "megatron",
    lambda run: flag_list(run).export(run),
    job_keys=choices.JOB_KEYS,
    job_values=choices.JOB_VALUES,
    model_keys=megatron_model.KEYS,
    reasons=megatron_model.REASONS | choices.REASONS,
    limits=_limits,
    objections=_objections,
    start=lambda run: flag_list(run).start(run),
)
