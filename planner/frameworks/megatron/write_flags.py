"""Flags and environment for Megatron-LM's training scripts."""

from collections.abc import Iterator

from planner.frameworks.megatron import write_choices as choices
from planner.frameworks.megatron import write_model as megatron_model
from planner.frameworks.writing.flag_list import FlagList
from planner.frameworks.writing.target import Run, Target
from planner.frameworks.writing.text import Flags
from searchspaces.rules.megatron import is_hybrid
from simulator.scenario import Scenario


def flag_list(run: Run) -> FlagList:
    recompute = [recompute_flags(setting) for setting in choices.recompute_by_rank(run)]
    shared = recompute.pop() if len(recompute) == 1 else {}
    flags = megatron_model.shape_flags(run) | batch_flags(run) | degree_flags(run) | _stage_flags(run)
    flags |= shared | _sharding_flags(run) | _kernel_flags(run) | _saver_flags(run)
    script = "pretrain_hybrid.py" if is_hybrid(run.model) else "pretrain_gpt.py"
    notes = [*megatron_model.notes(run.model), *choices.notes(run)]
    if run.model.mamba:
        notes.append(
            "the flags assume rotary positions, and SwiGLU or GELU. Mamba hybrids often have neither: "
            "for Nemotron-H, add --position-embedding-type none --squared-relu"
        )
    return FlagList(script, flags, choices.environment(run), notes, recompute)


def batch_flags(run: Run) -> Flags:
    job, fp16 = run.job, run.job.precision == "fp16"
    return {
        "--seq-length": job.seq_len,
        "--global-batch-size": job.global_batch,
        "--micro-batch-size": run.strategy.micro_batch,
        "--fp16" if fp16 else "--bf16": True,
        # Gradients default to fp32 under bf16, and to 16 bits under fp16.
        "--accumulate-allreduce-grads-in-fp32": fp16 and job.grad_dtype == "fp32",
        "--grad-reduce-in-bf16": not fp16 and job.grad_dtype == "bf16",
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
    return flags


def _kernel_flags(run: Run) -> Flags:
    job, fp8 = run.job, run.job.precision == "fp8"
    flags: Flags = {
        "--transformer-impl": "transformer_engine",
        "--attention-backend": job.attention == "unfused" and "unfused",
        "--fp8-format": fp8 and choices.fp8_format(run),
        "--fp8-recipe": fp8 and job.fp8_recipe,
        "--fp8-param-gather": choices.gathers_fp8(run),
        "--cross-entropy-loss-fusion": job.fused_cross_entropy,
        "--cross-entropy-fusion-impl": job.fused_cross_entropy and "te",  # the one that works in place
        "--cuda-graph-impl": job.cuda_graphs and "transformer_engine",
        "--cuda-graph-modules": job.cuda_graphs and choices.graphed_modules(run),
        "--te-rng-tracker": job.cuda_graphs,
    }
    if run.model.moe:
        flex = job.moe_dispatcher != "alltoall"
        flags["--moe-grouped-gemm"] = flags["--moe-permute-fusion"] = True
        flags["--moe-token-dispatcher-type"] = "flex" if flex else "alltoall"
        flags["--moe-flex-dispatcher-backend"] = flex and job.moe_dispatcher
        flags["--moe-router-dtype"] = flex and "fp32"  # these dispatchers take only fp32 probabilities
    return flags


def _saver_flags(run: Run) -> Flags:
    job, narrow = run.job, run.job.optimizer_dtype == "bf16"
    return {
        "--use-precision-aware-optimizer": narrow or job.optimizer_offload,
        "--exp-avg-dtype": narrow and "bf16",
        "--exp-avg-sq-dtype": narrow and "bf16",
        "--optimizer-cpu-offload": job.optimizer_offload,
        "--cpu-offloading-num-layers": choices.offloaded_layers(run),
    }


def _limits(scenario: Scenario) -> Iterator[str]:
    yield from megatron_model.limits(scenario.model)
    yield from choices.limits(scenario)


TARGET = Target(
    "megatron",
    lambda run: flag_list(run).export(run),
    job_keys=choices.JOB_KEYS,
    model_keys=megatron_model.KEYS,
    reasons=megatron_model.REASONS | choices.REASONS,
    limits=_limits,
    start=lambda run: flag_list(run).start(run),
)
