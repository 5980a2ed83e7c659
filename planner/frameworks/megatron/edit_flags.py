"""A plan in the flags of a user's own Megatron command, or of Megatron-DeepSpeed."""

from planner.frameworks.editing.dialect import RECOMPUTE, SHARDING, STAGES, Dialect, Values, Written
from planner.frameworks.megatron import write_numerics as numerics
from planner.frameworks.megatron.dependent_flags import NEEDS
from planner.frameworks.megatron.write_flags import flag_list
from planner.frameworks.megatron.write_model import shape_flags
from planner.frameworks.writing.flag_list import FlagList
from planner.frameworks.writing.target import Run
from planner.inputs.reading import Unknown
from simulator.errors import InputError

LAYERS_A_CHUNK = "--num-layers-per-virtual-pipeline-stage"
CHUNKS = "--num-virtual-stages-per-pipeline-rank"
LAYOUT = "--pipeline-model-parallel-layout"
FIRST = "--decoder-first-pipeline-num-layers"
LAST = "--decoder-last-pipeline-num-layers"
_GROUPED_GEMM = "--moe-grouped-gemm"
# Every way that Megatron and its forks have to make each choice.
TOPICS = {
    STAGES: f"--num-layers {LAYERS_A_CHUNK} {CHUNKS} {LAYOUT} {FIRST} {LAST} --virtual-pipeline-model-parallel-size "
    "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split --standalone-embedding-stage "
    "--microbatch-group-size-per-virtual-pipeline-stage --num-layer-list --noop-layers --schedules-method "
    "--pipeline-num-transformer-layers",
    RECOMPUTE: "--recompute-granularity --recompute-method --recompute-num-layers --recompute-modules "
    "--recompute-activations --checkpoint-activations --moe-layer-recompute "
    "--recompute-norm --recompute-norm-num-layers --recompute-activation-function "
    "--recompute-activation-function-num-layers --enable-recompute-layers-per-pp-rank",
    SHARDING: "--use-distributed-optimizer --num-distributed-optimizer-instances --use-megatron-fsdp --use-custom-fsdp "
    "--use-torch-fsdp2 --data-parallel-sharding-strategy --overlap-param-gather --enable-zero3 "
    "--layer-wise-param-layout",
    "strategy.tp": "--sequence-parallel --tp-comm-overlap",
    "strategy.cp strategy.cp_mode": "--cp-comm-type --hierarchical-context-parallel-sizes",
    "strategy.overlap_dp": "--overlap-grad-reduce --overlap-param-gather",
    "strategy.ep strategy.etp": "--expert-model-parallel-size --expert-tensor-parallel-size --moe-tp-extend-ep",
    "strategy.micro_batch": "--micro-batch-size",
    "job.seq_len": "--seq-length",
    "job.global_batch": "--global-batch-size",
    "job.precision": "--bf16 --fp16 --fp8-format --fp8-recipe --fp8-param-gather --fp8-hybrid --fp8-e4m3 --fp4-format",
    "job.cuda_graphs": "--cuda-graph-impl --enable-cuda-graph --external-cuda-graph --cuda-graph-scope",
}


def run_flags(run: Run, listed: FlagList, written: Written) -> Values:
    """An export's flags and environment, less those that build the model, which the user's command does."""
    if listed.by_pipeline_rank:
        raise InputError(
            "the plan's recompute differs by pipeline rank, which one list of flags cannot hold. Put "
            "`planner launch PLAN --` ahead of the training program, or search without --per-stage-recompute"
        )
    of_model = shape_flags(run) | numerics.flags(run.model)
    values: Values = {flag: value for flag, value in listed.flags.items() if flag not in of_model}
    if written.has("--num-layers"):  # empty layers that padded the old split are counted in it
        values["--num-layers"] = of_model["--num-layers"]
    positions = str(written.get("--max-position-embeddings"))
    if positions.isdecimal() and not run.model.learned_positions:
        values["--max-position-embeddings"] = max(int(positions), run.job.seq_len)
    if values.get(_GROUPED_GEMM):  # a script may do without, unless the experts' activation is recomputed
        values[_GROUPED_GEMM] = written.has(_GROUPED_GEMM) or "moe_act" in run.strategy.recompute_modules
    for flag, is_accepted in NEEDS.items():
        if written.has(flag):
            own = written.get(flag)
            values.setdefault(flag, is_accepted(run) and (isinstance(own, Unknown) or own))
    return values | {f"${name}": value for name, value in listed.env.items()}


def _in_the_users_spelling(run: Run, written: Written, values: Values) -> Values:
    """The older flags for a pipeline's split are kept where they can say it, as the user's release may lack others."""
    first, *inner = run.layers
    if values.get(CHUNKS) and not written.has(CHUNKS):
        return _replaced(values, CHUNKS, {LAYERS_A_CHUNK: first})
    only_ends_differ = run.strategy.vpp == 1 and len(set(inner[:-1])) <= 1 and all(run.layers)
    if values.get(LAYOUT) and only_ends_differ and written.has(FIRST, LAST):
        return _replaced(values, LAYOUT, {FIRST: first, LAST: inner[-1]})
    return values


def _replaced(values: Values, flag: str, others: Values) -> Values:
    """With other flags in this one's place in the order."""
    replaced: Values = {}
    for name, value in values.items():
        replaced |= others if name == flag else {name: value}
    return replaced


def megatron_flags(run: Run, written: Written) -> Values:
    values = _in_the_users_spelling(run, written, run_flags(run, flag_list(run), written))
    if "--ckpt-format" not in values and written.get("--ckpt-format") == "fsdp_dtensor":
        values["--ckpt-format"] = False  # only FSDP can write it
    return values


_SHARED_WITH_DEEPSPEED = (
    "--num-layers --max-position-embeddings --seq-length --global-batch-size --micro-batch-size --bf16 --fp16 "
    f"--tensor-model-parallel-size --sequence-parallel --pipeline-model-parallel-size {LAYERS_A_CHUNK} "
    "--recompute-granularity --recompute-method --recompute-num-layers $CUDA_DEVICE_MAX_CONNECTIONS"
)


def _megatron_deepspeed(run: Run, written: Written) -> Values:
    """It forked from Megatron in 2023, and DeepSpeed does its sharding."""
    strategy = run.strategy
    values = {
        name: value for name, value in megatron_flags(run, written).items() if name in _SHARED_WITH_DEEPSPEED.split()
    }
    if run.recomputes_all:
        values = {name: value for name, value in values.items() if not name.startswith("--recompute")}
        values["--checkpoint-activations"] = True
    if strategy.zero >= 2 or strategy.pp > 1:  # its pipeline engine shards only the optimizer
        values["--no-pipeline-parallel"] = strategy.pp == 1
    elif written.has("--no-pipeline-parallel"):
        values["--no-pipeline-parallel"] = True
    return values | {
        "--zero-stage": strategy.zero,
        "--ds-sequence-parallel-size": strategy.cp > 1 and strategy.cp,
        "--moe-expert-parallel-size": run.model.moe is not None and strategy.ep,
        "--cpu-optimizer": run.job.optimizer_offload,
    }


def _is_megatron(written: Written) -> bool:
    return written.framework == "megatron" and written.has("--micro-batch-size", "--num-layers", *_DEGREES)


_DEGREES = ("--tensor-model-parallel-size", "--pipeline-model-parallel-size", "--hidden-size")
MEGATRON_DEEPSPEED = Dialect(
    lambda written: _is_megatron(written) and written.has("--deepspeed"),
    _megatron_deepspeed,
    topics=TOPICS | {RECOMPUTE: f"{TOPICS[RECOMPUTE]} --partition-activations --deepspeed-activation-checkpointing"},
)
MEGATRON = Dialect(_is_megatron, megatron_flags, "megatron", TOPICS)
