"""A plan in the YAML of Megatron-Bridge, of NeMo 1, and of Megatron's own `--yaml-cfg`."""

from planner.frameworks.editing.dialect import ABSENT, ALWAYS, RECOMPUTE, Dialect, Values, Written, flattened
from planner.frameworks.megatron.dependent_flags import NEEDS
from planner.frameworks.megatron.read_bridge import MATRIX_VARIANTS
from planner.frameworks.megatron.write_bridge import TARGET
from planner.frameworks.writing.target import Run
from simulator.errors import InputError

_DEGREES = (
    "tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size expert_model_parallel_size "
    "expert_tensor_parallel_size sequence_parallel"
)
_STAGES = (
    "virtual_pipeline_model_parallel_size pipeline_model_parallel_layout num_layers_in_first_pipeline_stage "
    "num_layers_in_last_pipeline_stage account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split"
)
_RECOMPUTE = "recompute_granularity recompute_method recompute_num_layers recompute_modules"


def _fields(run: Run) -> Values:
    """Megatron's settings by their sections in Bridge's config."""
    return flattened(TARGET.write(run).data)


def _under(prefix: str, names: str) -> str:
    return " ".join(prefix + name for name in names.split())


def _bridge(prefix: str) -> Dialect:
    def settings(run: Run, written: Written) -> Values:
        values = _fields(run)
        if isinstance(written.get(f"{prefix}mixed_precision"), str):  # the name of one of its recipes
            values = {name: value for name, value in values.items() if not name.startswith("mixed_precision.")}
            values["mixed_precision"] = _precision_recipe(run)
        for flag, is_accepted in NEEDS.items():
            name = "model." + flag.removeprefix("--").replace("-", "_")
            if written.get(prefix + name) is True:
                values[name] = is_accepted(run)
        if written.has(f"{prefix}dataset.sequence_length"):
            values["dataset.sequence_length"] = values.pop("dataset.seq_length")
        return {prefix + name: value for name, value in values.items()}

    def recognises(written: Written) -> bool:
        return written.framework == "megatron" and written.has(f"{prefix}model", f"{prefix}train")

    # A key that the file lacks has the recipe's value, which is not known. So the layout is always written out.
    layout = _under(f"{prefix}model.", f"{_DEGREES} {_STAGES} {_RECOMPUTE}")
    batch = _under(f"{prefix}train.", "micro_batch_size global_batch_size")
    topics = {ALWAYS: f"{layout} {batch}", "job.seq_len": f"{prefix}model.seq_length"}
    return Dialect(recognises, settings, "megatron-bridge", topics)


def _precision_recipe(run: Run) -> str:
    if run.job.precision != "fp8":
        return {"nvfp4": "bf16_with_nvfp4_mixed"}.get(run.job.precision, f"{run.job.precision}_mixed")
    kinds = {
        "tensorwise": "fp8_current_scaling",
        "delayed": "fp8_delayed_scaling",
        "blockwise": "fp8_subchannel_scaling",
    }
    return f"bf16_with_{kinds.get(run.job.fp8_recipe, run.job.fp8_recipe)}_mixed"


# NeMo's names under `model`, by Bridge's.
_NEMO_NAMES = {
    **{f"model.{name}": name for name in _DEGREES.split()},
    "model.virtual_pipeline_model_parallel_size": "virtual_pipeline_model_parallel_size",
    "model.recompute_granularity": "activations_checkpoint_granularity",
    "model.recompute_method": "activations_checkpoint_method",
    "model.recompute_num_layers": "activations_checkpoint_num_layers",
    "model.seq_length": "encoder_seq_length",
    "train.micro_batch_size": "micro_batch_size",
    "train.global_batch_size": "global_batch_size",
    "comm_overlap.tp_comm_overlap": "ub_tp_comm_overlap",
    "comm_overlap.overlap_grad_reduce": "optim.overlap_grad_sync",
    "comm_overlap.overlap_param_gather": "optim.overlap_param_sync",
}


def _nemo(prefix: str) -> Dialect:
    def settings(run: Run, written: Written) -> Values:
        fields = _fields(run)
        values = {f"model.{name}": fields[field] for field, name in _NEMO_NAMES.items()}
        values["model.fp8"] = run.job.precision == "fp8"
        if str(written.get(f"{prefix}model.data.seq_length")).isdecimal():
            values["model.data.seq_length"] = run.job.seq_len
        optimizer = str(written.get(f"{prefix}model.optim.name"))
        is_sharded = run.strategy.zero > 0
        if is_sharded != ("distributed" in optimizer):
            optimizer = "distributed_fused_adam" if is_sharded else "fused_adam"
        values["model.optim.name"] = optimizer
        cluster = run.scenario.cluster
        values["trainer.devices"] = min(cluster.gpus, cluster.gpus_per_node)
        values["trainer.num_nodes"] = cluster.gpus // values["trainer.devices"]
        return {prefix + name: value for name, value in values.items()}

    def recognises(written: Written) -> bool:
        telling = _under(f"{prefix}model.", "encoder_seq_length mcore_gpt micro_batch_size global_batch_size")
        return written.framework == "megatron" and written.has(*telling.split())

    topics = {
        RECOMPUTE: _under(f"{prefix}model.activations_checkpoint_", "granularity method num_layers"),
        "cluster.gpus": _under(f"{prefix}trainer.", "devices num_nodes"),
    }
    return Dialect(recognises, settings, topics=topics)


_ARGUMENT_SECTIONS = ("", "language_model.", "model_parallel.")
_TOP_LEVEL_FIELDS = "train.micro_batch_size train.global_batch_size model.seq_length ddp.use_distributed_optimizer "
_TOP_LEVEL_FIELDS += "ddp.overlap_grad_reduce ddp.overlap_param_gather"


def _arguments(run: Run, written: Written) -> Values:
    """Each setting goes wherever the file has it, which may be in several sections."""
    fields = _fields(run)
    homes = dict.fromkeys(_TOP_LEVEL_FIELDS.split(), "")
    homes |= {f"model.{name}": "model_parallel." for name in f"{_DEGREES} {_STAGES}".split()}
    homes |= {f"model.{name}": "language_model." for name in _RECOMPUTE.split()}
    homes["comm_overlap.tp_comm_overlap"] = "model_parallel."
    named = {field.partition(".")[2]: (fields[field], home) for field, home in homes.items()}
    named["num_layers_per_virtual_pipeline_stage"] = (run.layers[0] if run.strategy.vpp > 1 else None, "")
    cluster = run.scenario.cluster
    per_node = min(cluster.gpus, cluster.gpus_per_node)
    sizes = {"world_size": cluster.gpus, "nproc_per_node": per_node, "nnodes": cluster.gpus // per_node}
    values = {name: size for name, size in sizes.items() if written.has(name)}
    for name, (value, home) in named.items():
        sections = [section for section in _ARGUMENT_SECTIONS if written.get(section + name) is not ABSENT]
        values |= {section + name: value for section in sections or [home]}
    return values


_MATRIX_NAMES = {
    "mbs": "train.micro_batch_size",
    "gbs": "train.global_batch_size",
    "seq_length": "model.seq_length",
    "tp": "model.tensor_model_parallel_size",
    "pp": "model.pipeline_model_parallel_size",
    "cp": "model.context_parallel_size",
    "vp": "model.virtual_pipeline_model_parallel_size",
    "ep": "model.expert_model_parallel_size",
    "etp": "model.expert_tensor_parallel_size",
}


def _matrix(run: Run, written: Written) -> Values:
    """The entry for the plan's device and GPU count. A key stays with the precision if it is there."""
    device = run.scenario.device
    entry = f"perf_matrix.{(device.like or device.name).partition('-')[0]}.num_gpus_{run.strategy.gpus}"
    if not written.has(entry):
        raise InputError(f"it has no {entry} to change")
    variant = MATRIX_VARIANTS[run.job.fp8_recipe] if run.job.precision == "fp8" else "bf16"
    fields = _fields(run)
    named = {name: fields[field] for name, field in _MATRIX_NAMES.items()}
    named |= {"recompute_num_layers": max(run.recomputed), "cuda_graphs": run.job.cuda_graphs}
    values = {}
    for name, value in named.items():
        section = variant if written.get(f"{entry}.{variant}.{name}") is not ABSENT else "common"
        values[f"{entry}.{section}.{name}"] = value
    return values


BRIDGE_MATRIX = Dialect(lambda written: written.has("perf_matrix"), _matrix)
BRIDGE = _bridge("")
BRIDGE_RUN = _bridge("ConfigContainer.")
NEMO = _nemo("")
NEMO_LAUNCHER = _nemo("training.")
ARGUMENTS = Dialect(lambda written: written.has("language_model") and written.has("model_parallel"), _arguments)
