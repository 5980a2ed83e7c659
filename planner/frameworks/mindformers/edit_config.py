"""A plan in a user's own MindFormers YAML, for graph mode or for PyNative mode."""

from itertools import accumulate

from planner.frameworks.editing.dialect import RECOMPUTE, STAGES, Dialect, Values, Written, flattened
from planner.frameworks.mindformers.write_config import TARGET
from planner.frameworks.writing.target import Run

_MODEL = "model.model_config."
# The keys of the model's section that describe the run. The others are the model's shape.
_OF_THE_RUN = (
    "seq_length",
    "offset",
    "pp_interleave_num",
    "use_flash_attention",
    "compute_dtype",
    "use_ring_attention",
)
_DATA_LENGTH = "train_dataset.data_loader.config.seq_length"
_SHARDING = ("no_shard", "optim", "optim_grads", "optim_grads_params")


def _graph(run: Run, written: Written) -> Values:
    values = {
        name: value
        for name, value in flattened(TARGET.write(run).data).items()
        if not name.startswith("model.") or name.removeprefix(_MODEL) in _OF_THE_RUN
    }
    if written.has(_DATA_LENGTH):
        values[_DATA_LENGTH] = run.job.seq_len
    return values


def _ranges(run: Run, counts: tuple[int, ...]) -> list[str]:
    """The leading layers of each stage, as `0-3`."""
    starts = accumulate(run.layers, initial=0)
    return [f"{start}-{start + count - 1}" if count else "" for start, count in zip(starts, counts, strict=False)]


def _pynative(run: Run, written: Written) -> Values:
    strategy = run.strategy
    stages = _ranges(run, run.layers)
    by_rank = [",".join(filter(None, stages[rank :: strategy.pp])) for rank in range(strategy.pp)]
    recomputed = list(filter(None, _ranges(run, run.recomputed)))
    return {
        "parallelism.tensor_parallel": strategy.tp,
        "parallelism.pipeline_parallel": strategy.pp,
        "parallelism.pipeline_parallel_interleave_num": strategy.vpp,
        "parallelism.pipeline_parallel_layers_per_stage": by_rank if strategy.pp > 1 else "auto",
        "parallelism.context_parallel": strategy.cp,
        "parallelism.context_parallel_method": "ulysses" if strategy.cp_mode == "a2a" else "colossal",
        "parallelism.expert_parallel": strategy.ep,
        "parallelism.sequence_parallel": run.sequence_parallel,
        "parallelism.data_parallel_shard_strategy": _SHARDING[strategy.zero],
        "parallelism.data_parallel_shard": strategy.zero_group // strategy.cp if strategy.zero_group else -1,
        "training.local_batch_size": strategy.micro_batch,
        "training.global_batch_size": run.job.global_batch,
        "model.seq_length": run.job.seq_len,
        "recompute.mode": "full" if recomputed else "None",
        "recompute.full_recompute_layer": recomputed or None,
    }


GRAPH = Dialect(
    lambda written: (
        written.framework == "mindformers" and written.has("model.model_config", "parallel_config", "runner_config")
    ),
    _graph,
    "mindformers",
    {
        STAGES: f"{_MODEL}offset",
        RECOMPUTE: "recompute_config.recompute recompute_config.select_recompute",
        "strategy.micro_batch job.global_batch": "runner_config.batch_size micro_batch_interleave_num",
    },
)
PYNATIVE = Dialect(lambda written: written.framework == "mindformers" and written.has("parallelism"), _pynative)
