"""A plan in a user's own MindSpeed flags, and in the YAML of MindSpeed-LLM's FSDP2 trainer."""

from planner.frameworks.editing.dialect import STAGES, Dialect, Values, Written
from planner.frameworks.megatron.edit_flags import TOPICS, run_flags
from planner.frameworks.mindspeed.write_flags import flag_list
from planner.frameworks.writing.target import Run

_DENSE = "--first-k-dense-replace"
_CONTEXT = "--context-parallel-algo --cp-comm-type --ulysses-degree-in-cp --cp-window-size"


def _flags(run: Run, written: Written) -> Values:
    listed = flag_list(run)
    values = run_flags(run, listed, written)
    if written.has(_DENSE):  # it counts the empty layers that padded the old split
        values[_DENSE] = listed.flags.get(_DENSE, 0)
    return values


def _fsdp2(run: Run, written: Written) -> Values:
    strategy = run.strategy
    return {
        "parallel.tp_size": strategy.tp,
        "parallel.cp_size": strategy.cp,
        "parallel.cp_type": "ring" if strategy.cp > 1 and strategy.cp_mode == "ring" else "ulysses",
        "parallel.ep_size": strategy.ep,
        "parallel.fsdp_size": strategy.zero_group or strategy.dp * strategy.cp,
        "parallel.recompute": run.recomputes_all,
        "training.per_device_train_batch_size": strategy.micro_batch,
        "training.gradient_accumulation_steps": run.micro_batches,
        "data.cutoff_len": run.job.seq_len,
    }


FLAGS = Dialect(
    lambda written: written.framework == "mindspeed" and written.has("--micro-batch-size", "--num-layers"),
    _flags,
    "mindspeed",
    TOPICS | {"strategy.cp strategy.cp_mode": _CONTEXT, STAGES: f"{TOPICS[STAGES]} {_DENSE}"},
)
FSDP2 = Dialect(
    lambda written: written.framework == "fsdp" and written.has("parallel"),
    _fsdp2,
    topics={
        "strategy.micro_batch": "training.per_device_train_batch_size",
        "job.seq_len": "data.cutoff_len",
    },
)
