"""A plan in SimuMax's strategy file."""

from planner.frameworks.editing.dialect import RECOMPUTE, Dialect, Values, Written
from planner.frameworks.megatron.write_choices import CP_COMM
from planner.frameworks.writing.target import Run

# Its switches for selective recompute, each with the modules of ours that it stands for.
_SELECTIVE = {
    "attn_recompute": {"core_attn", "mla_up_proj"},
    "mlp_recompute": {"mlp", "moe"},
    "mla_rms_recompute": {"layernorm"},
    "mlp_rms_recompute": {"layernorm"},
}


def _settings(run: Run, written: Written) -> Values:
    strategy = run.strategy
    job = run.job
    is_even = len(set(run.layers)) == 1
    values: Values = {f"{name}_size": getattr(strategy, name) for name in ("tp", "pp", "cp", "ep", "etp")}
    return (
        values
        | _recompute(run)
        | {
            "world_size": strategy.gpus,
            "interleaving_size": strategy.vpp,
            "num_layers_in_first_pipeline_stage": None if is_even else sum(run.layers[:: strategy.pp]),
            "num_layers_in_last_pipeline_stage": None if is_even else sum(run.layers[strategy.pp - 1 :: strategy.pp]),
            "micro_batch_size": strategy.micro_batch,
            "micro_batch_num": run.micro_batches,
            "seq_len": job.seq_len,
            "enable_sequence_parallel": run.sequence_parallel,
            "cp_comm_type": CP_COMM[strategy.cp_mode],
            "zero_state": strategy.zero,
            "fp8": job.precision == "fp8",
            "dtype": "fp16" if job.precision == "fp16" else "bf16",
            "use_flash_sdp": job.attention != "unfused",
            "use_fp32_accum_grad": job.grad_dtype == "fp32",
            "cross_entropy_loss_fusion": job.fused_cross_entropy,
        }
    )


def _recompute(run: Run) -> Values:
    modules = set(run.strategy.recompute_modules)
    if any(run.recomputed):
        return {
            "enable_recompute": True,
            "recompute_granularity": "full_block",
            "recompute_layer_num": max(run.recomputed),
        }
    if not modules:
        return {"enable_recompute": False, "recompute_granularity": None, "recompute_layer_num": 0}
    switches = {name: bool(modules & own) for name, own in _SELECTIVE.items()}
    return switches | {
        "enable_recompute": True,
        "recompute_granularity": "selective_recompute",
        "recompute_layer_num": max(run.layers),
    }


STRATEGY = Dialect(
    lambda written: written.has("tp_size", "pp_size", "micro_batch_num"),
    _settings,
    topics={RECOMPUTE: "enable_recompute recompute_granularity recompute_layer_num"},
)
