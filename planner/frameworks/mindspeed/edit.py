"""A plan in a user's own MindSpeed flags, in the YAML of its FSDP2 trainer, and in MindSpeed-MM's model.json."""

from planner.frameworks.editing.dialect import ABSENT, RECOMPUTE, STAGES, Dialect, Values, Written
from planner.frameworks.megatron.edit_flags import TOPICS, run_flags
from planner.frameworks.megatron.write_choices import recompute_by_rank
from planner.frameworks.mindspeed.write_flags import flag_list
from planner.frameworks.writing.target import Run

_TOWER = "image_encoder.vision_encoder"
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


def _multimodal(run: Run, written: Written) -> Values:
    """MindSpeed-MM's `model.json` holds the stages and the recompute. Its launch script holds the degrees."""
    strategy = run.strategy
    setting = recompute_by_rank(run)[0]
    values: Values = {
        "text_decoder.pipeline_num_layers": _by_chunk(run, list(run.layers)),
        "text_decoder.recompute_granularity": setting.granularity or ABSENT,
        "text_decoder.recompute_method": setting.method or ABSENT,
        "text_decoder.recompute_num_layers": setting.num_layers or ABSENT,
    }
    if written.has(_TOWER) and strategy.encoder_layers_per_stage:
        tower = list(strategy.encoder_layers_per_stage)
        last = max(stage for stage, count in enumerate(tower) if count)
        tower[last] -= len(run.model.encoders) - 1  # the projector follows the tower, and is not listed
        values[f"{_TOWER}.pipeline_num_layers"] = _by_chunk(run, tower)
    return values


def _by_chunk(run: Run, counts: list[int]) -> list[int] | list[list[int]]:
    pp = run.strategy.pp
    return counts if run.strategy.vpp == 1 else [counts[first : first + pp] for first in range(0, len(counts), pp)]


MULTIMODAL = Dialect(
    lambda written: written.has("text_decoder"),
    _multimodal,
    only_holds=f"{STAGES} {RECOMPUTE} strategy.encoder_layers_per_stage",
)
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
