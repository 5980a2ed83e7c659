"""DeepSpeed's JSON config. It holds no model, sequence length or GPU count."""

from collections.abc import Mapping
from typing import Any

from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import DIFFERS, FASTER, LESS_MEMORY, Settings
from simulator.errors import InputError

_TELLING = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"}
_MICRO, _TOTAL, _STEPS = "train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps"
_UNMODELLED = {
    "zero_optimization.offload_param.device activation_checkpointing.partition_activations "
    "activation_checkpointing.cpu_checkpointing": LESS_MEMORY,
    "zero_optimization.zero_quantized_weights zero_optimization.zero_quantized_gradients": FASTER,
    "pipeline compile.deepcompile amp.enabled torch_autocast.enabled": DIFFERS,
}


def read(source: Source) -> Reading | None:
    keys = source.keys_at()
    if not keys & _TELLING or keys & {"model", "layers", "job", "strategy", "cluster"}:
        return None
    config, reading = Settings(_with_autos(source.data)), sharding(source.data)
    reading.values["framework"] = "deepspeed"
    reading.fill(
        "strategy",
        tp=lambda: _tp(config),
        ep=lambda: config.count("expert_parallel.autoep_size") if config.on("expert_parallel.enabled") else None,
        dp=lambda: _dp(config),
        micro_batch=lambda: config.need(_MICRO),
        sequence_parallel=lambda: False,
        recompute_layers=lambda: "all" if config.has("activation_checkpointing") else None,
    )
    reading.fill(
        "job",
        precision=lambda: _precision(config, reading.notes),
        grad_dtype=lambda: "fp32" if config.word("data_types.grad_accum_dtype") == "fp32" else "bf16",
        fused_cross_entropy=lambda: False,
        moe_dispatcher=lambda: "deepep" if config.word("expert_parallel.comm_backend") == "deepep" else None,
        global_batch=lambda: config.count(_TOTAL) if _stated(config, _TOTAL) or not _stated(config, _STEPS) else None,
    )
    if not _stated(config, _TOTAL) and "job.global_batch" not in reading.unknown:
        reading.count_micro_batches(lambda: config.count(_STEPS, default=1))
    reading.unknown["job.seq_len"] = "a DeepSpeed config has no sequence length"
    if "dp" not in reading.values["strategy"]:
        reading.unknown["cluster.gpus"] = "a DeepSpeed config has no GPU count"
    if config.has("activation_checkpointing"):
        reading.notes.append("activation_checkpointing is read as recomputing every layer; the training code decides")
    if not config.has(_TOTAL, _MICRO):
        reading.unknown["job.global_batch"] = f"{_TOTAL} is not set"
        reading.micro_batches = None
    return reading


def _with_autos(data: Any, depth: int = 3) -> Any:
    if isinstance(data, Mapping) and depth:
        return {key: _with_autos(value, depth - 1) for key, value in data.items()}
    return Unknown('is "auto"') if data == "auto" else data


def _stated(config: Settings, name: str) -> bool:
    return config.has(name) and not isinstance(config.values[name], Unknown)


def sharding(data: Mapping[str, Any]) -> Reading:
    """What the config decides when Megatron-DeepSpeed's flags decide the rest."""
    config = Settings(_with_autos(data))
    if isinstance(config.values.get("zero_optimization"), bool):  # the oldest form
        config = config.with_values({"zero_optimization": {"stage": int(config.values["zero_optimization"])}})
    zero, reading = config.section("zero_optimization"), Reading({}, config.unmodelled(_UNMODELLED))

    def stage() -> int:
        return zero.count("stage", default=0, least=0, most=3)

    reading.fill(
        "strategy",
        zero=stage,
        zero_group=lambda: max(zero.count("mics_shard_size", default=0, least=-1), 0) or None,
        overlap_dp=lambda: zero.on("overlap_comm") if _stated(zero, "overlap_comm") else stage() == 3,
    )
    reading.fill("job", optimizer_offload=lambda: zero.uses("offload_optimizer.device", "cpu_offload") or None)
    if str(zero.values.get("zero_hpz_partition_size", 1)) != "1":
        reading.notes.append(f"not modelled: zero_optimization.zero_hpz_partition_size ({DIFFERS})")
    return reading


def trainer_flags(flags: Settings, data: Mapping[str, Any]) -> Reading:
    """The flags of Hugging Face's Trainer, which fill a config's "auto" values."""
    reading = Reading({})
    reading.fill(
        "strategy",
        micro_batch=lambda: flags.count("per_device_train_batch_size"),
        recompute_layers=lambda: "all" if flags.on("gradient_checkpointing") else None,
    )
    reading.fill(
        "job",
        seq_len=lambda: flags.count("cutoff_len", "model_max_length", "max_seq_length", "max_length", "block_size"),
        precision=lambda: "bf16" if flags.on("bf16") else "fp16" if flags.on("fp16") else None,
        global_batch=lambda: (
            flags.need("per_device_train_batch_size") * flags.count(_STEPS, default=1) * flags.need("world_size")
            if data.get(_TOTAL) == "auto"
            else None
        ),
    )
    return reading


def _tp(config: Settings) -> int | None:
    return config.count("tensor_parallel.autotp_size", least=0) or None


def _dp(config: Settings) -> int | None:
    """The three batch sizes together fix the number of replicas."""
    if not all(_stated(config, name) for name in (_TOTAL, _MICRO, _STEPS)):
        return None
    replicas, rest = divmod(config.need(_TOTAL), config.need(_MICRO) * config.need(_STEPS))
    if rest:
        raise InputError(f"{_TOTAL} is no multiple of {_MICRO} x {_STEPS}")
    return replicas


def _precision(config: Settings, notes: list[str]) -> str | None:
    names = {"bf16.enabled": "bf16", "bfloat16.enabled": "bf16", "fp16.enabled": "fp16"}
    try:
        enabled = {precision for name, precision in names.items() if config.on(name)}
    except Unknown as why:
        notes.append(f"{why}, so the device's usual 16-bit type is assumed")
        return None
    if len(enabled) > 1:
        raise InputError("both bf16 and fp16 are enabled")
    if not enabled:
        notes.append("the config enables neither bf16 nor fp16; fp32 is not modelled, so 16 bits are assumed")
    return enabled.pop() if enabled else None
