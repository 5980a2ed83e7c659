"""A plan in a user's own nanotron YAML."""

from planner.frameworks.editing.dialect import Dialect, Values, Written
from planner.frameworks.writing.target import Run

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _settings(run: Run, written: Written) -> Values:
    """It has no key for the layers of each stage: nanotron splits them itself."""
    strategy = run.strategy
    job = run.job
    return {
        "parallelism.dp": strategy.dp // strategy.ep,
        "parallelism.tp": strategy.tp,
        "parallelism.pp": strategy.pp,
        "parallelism.context_parallel_size": strategy.cp,
        "parallelism.expert_parallel_size": strategy.ep,
        "parallelism.pp_engine": "afab" if run.schedule == "gpipe" else "1f1b",
        "parallelism.tp_mode": "ALL_REDUCE" if strategy.tp > 1 and not run.sequence_parallel else "REDUCE_SCATTER",
        "parallelism.tp_linear_async_communication": strategy.overlap_tp,
        "parallelism.recompute_layer": run.recomputes_all,
        "optimizer.zero_stage": strategy.zero,
        "optimizer.accumulate_grad_in_fp32": job.grad_dtype == "fp32",
        "tokens.micro_batch_size": strategy.micro_batch,
        "tokens.batch_accumulation_per_replica": run.micro_batches,
        "tokens.sequence_length": job.seq_len,
        "model.dtype": _DTYPES.get(job.precision, "bfloat16"),
    }


DIALECT = Dialect(
    lambda written: written.framework == "nanotron" and written.has("parallelism"),
    _settings,
    topics={
        "strategy.pp strategy.schedule": "parallelism.pp_engine",  # its default is afab
        "strategy.tp strategy.sequence_parallel": "parallelism.tp_mode",
    },
)
