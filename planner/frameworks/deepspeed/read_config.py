"""DeepSpeed's JSON config. It holds no model, sequence length or GPU count."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from planner import catalog
from planner.frameworks.deepspeed import sizes
from planner.frameworks.writing.tf32 import PYTORCHS_SWITCH, tf32_note
from planner.inputs.accounting import account
from planner.inputs.merging import merge
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import LESS_MEMORY, MORE_MEMORY, Cases, Settings
from simulator.errors import InputError

_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_GLOBAL_BATCH = "train_batch_size"
_STEPS = "gradient_accumulation_steps"
_PRECISION_SWITCHES = {"bf16.enabled": "bf16", "bfloat16.enabled": "bf16", "fp16.enabled": "fp16"}
_SPLIT_HEAD = "tensor_parallel.vocab_parallel_lm_head"
_SPLIT_LOSS = "tensor_parallel.vocab_parallel_ce_backend"
_DEEPEST_AUTO = 3  # levels of sections

_OFFLOAD_RATIO = "zero_optimization.offload_optimizer.ratio"
_PARTLY_OFFLOADED: Cases = [
    (
        lambda config: 0 < config.number(_OFFLOAD_RATIO, default=1) < 1,
        f"a partly offloaded optimizer is priced as wholly offloaded ({MORE_MEMORY})",
    ),
]
_CAVEATS: Cases = [
    (
        lambda config: (
            "nvme" in (config.word(f"zero_optimization.offload_{part}.device") for part in ("optimizer", "param"))
        ),
        "offload to NVMe is priced as offload to the host's memory (the real run is slower)",
    ),
    (
        lambda config: config.word("optimizer.type").endswith(("sgd", "lion", "adagrad")),
        f"the optimizer is priced as Adam ({LESS_MEMORY})",
    ),
]


def read(source: Source) -> Reading | None:
    if not _is_deepspeed(source):
        return None
    config = _settings(source.data)
    reading = _sharding(config)
    reading.values["framework"] = "deepspeed"
    reading.fill(
        "strategy",
        tp=lambda: config.count_or_zero("tensor_parallel.autotp_size") or None,
        ep=lambda: config.count("expert_parallel.autoep_size") if config.on("expert_parallel.enabled") else None,
        dp=lambda: _replicas(config),
        micro_batch=lambda: config.need(_MICRO_BATCH),
        sequence_parallel=lambda: False,
        recompute_layers=lambda: "all" if config.has("activation_checkpointing") else None,
    )
    reading.fill(
        "job",
        precision=lambda: _precision(config, reading),
        grad_dtype=lambda: _grad_dtype(config),
        immediate_grad_update=lambda: _updates_gradients_at_once(config),
        fused_cross_entropy=lambda: config.word(_SPLIT_LOSS) in ("liger", "fused_linear"),
        loss_kernel=lambda: "linear" if config.word(_SPLIT_LOSS) == "fused_linear" else None,
        moe_dispatcher=lambda: "deepep" if config.word("expert_parallel.comm_backend") == "deepep" else None,
    )
    _fill_batch(reading, config)
    reading.unknown["job.seq_len"] = "a DeepSpeed config has no sequence length"
    if "dp" not in reading.values["strategy"]:
        reading.unknown["cluster.gpus"] = "a DeepSpeed config has no GPU count"
    if config.has("activation_checkpointing"):
        reading.notes.append("activation_checkpointing is read as recomputing every layer; the training code decides")
    if reading.values["strategy"].get("tp", 1) > 1 and not config.on(_SPLIT_HEAD):
        note = f"without {_SPLIT_HEAD}, TP splits the logits only of a tied head; they are priced as split"
        reading.warn_of_more_memory(_SPLIT_HEAD, f"{note} ({MORE_MEMORY})")
    sizes.check(config)
    account(reading, config, "deepspeed")
    return replace(reading, refine=lambda given: merge([reading, _warnings(config, given)]))


def _warnings(config: Settings, given: Mapping[str, Any]) -> Reading:
    """Those that depend on the other inputs."""
    settled = Settings(given)
    reading = sizes.warnings(config, settled)
    if settled.word("job.precision") == "fp32" and settled.has("cluster.device"):
        device = catalog.device_of(catalog.cluster_device(settled.raw("cluster.device")))
        if device.has_bf16:
            reading.notes.append(tf32_note(PYTORCHS_SWITCH))
    return reading


def _is_deepspeed(source: Source) -> bool:
    """Many trainers have a `train_batch_size` or accumulation steps, so those alone prove nothing."""
    keys = source.keys_at()
    if keys & {"model", "layers", "job", "strategy", "cluster"}:
        return False
    if keys & {"zero_optimization", _MICRO_BATCH}:
        return True
    has_precision_section = any("enabled" in source.keys_at(name) for name in ("bf16", "fp16"))
    return bool(keys & {_GLOBAL_BATCH, _STEPS}) and (has_precision_section or keys <= {_GLOBAL_BATCH, _STEPS})


def _settings(data: Mapping[str, Any]) -> Settings:
    values = _with_autos(data, _DEEPEST_AUTO)
    if isinstance(values.get("zero_optimization"), bool):  # the oldest form
        values["zero_optimization"] = {"stage": 1 if values["zero_optimization"] else 0}
    return Settings(values)


def _with_autos(data: Any, depth: int) -> Any:
    """Hugging Face's Trainer replaces each "auto" by a value of its own."""
    if isinstance(data, Mapping) and depth:
        return {key: _with_autos(value, depth - 1) for key, value in data.items()}
    return Unknown('is "auto"') if data == "auto" else data


def _is_stated(config: Settings, name: str) -> bool:
    return config.has(name) and not isinstance(config.peek(name), Unknown)


def sharding(data: Mapping[str, Any]) -> Reading:
    """What the config decides when the flags of Megatron-DeepSpeed decide the batch."""
    config = _settings(data)
    reading = _beside_flags(config)
    return merge([reading, sizes.warnings(config, Settings(reading.values))])


def trainer_sharding(data: Mapping[str, Any]) -> Reading:
    """The same for a Trainer. `refine` gives only the warnings about the config's sizes."""
    config = _settings(data)
    return replace(_beside_flags(config), refine=lambda given: sizes.warnings(config, Settings(given)))


def _beside_flags(config: Settings) -> Reading:
    sizes.check(config)
    reading = _sharding(config)
    for name in ("tensor_parallel.autotp_size", "expert_parallel.autoep_size"):
        if str(config.peek(name)) not in ("None", "0", "1"):
            reading.notes.append(f"{name} of the DeepSpeed config is left out; give it with --tp or --ep")
            reading.doubts.append(name)
    account(reading, config, "deepspeed")
    return reading


def _sharding(config: Settings) -> Reading:
    zero = config.section("zero_optimization")
    reading = Reading({}, config.notes(_CAVEATS))
    for note in config.notes(_PARTLY_OFFLOADED):
        reading.warn_of_more_memory(config.spell(_OFFLOAD_RATIO), note)
    reading.fill(
        "strategy",
        zero=lambda: _stage(config),
        zero_group=lambda: max(zero.count("mics_shard_size", default=0, least=-1), 0) or None,
        overlap_dp=lambda: zero.on("overlap_comm") if _is_stated(zero, "overlap_comm") else _stage(config) == 3,
    )
    reading.fill(
        "job",
        optimizer_offload=lambda: zero.uses("offload_optimizer.device", "cpu_offload") or None,
        weight_offload=lambda: _offloads_weights(config) or None,
        optimizer=lambda: "muon" if config.word("optimizer.type") == "muon" else None,
    )
    return reading


def _stage(config: Settings) -> int:
    return config.count("zero_optimization.stage", default=0, least=0, most=3)


def _offloads_weights(config: Settings) -> bool:
    asked = config.section("zero_optimization").uses("offload_param.device", "cpu_offload_param", "cpu_offload_params")
    return asked and _stage(config) == 3


def _fill_batch(reading: Reading, config: Settings) -> None:
    """Any two of the three batch sizes give the third, once the number of replicas is known."""
    if not config.has(_GLOBAL_BATCH, _MICRO_BATCH):
        reading.unknown["job.global_batch"] = f"{_GLOBAL_BATCH} is not set"
    elif _is_stated(config, _GLOBAL_BATCH) or (config.has(_GLOBAL_BATCH) and not _is_stated(config, _STEPS)):
        reading.fill("job", global_batch=lambda: config.need(_GLOBAL_BATCH))
    else:
        reading.count_micro_batches(lambda: config.count(_STEPS, default=1))


def _replicas(config: Settings) -> int | None:
    if not all(_is_stated(config, name) for name in (_GLOBAL_BATCH, _MICRO_BATCH, _STEPS)):
        return None
    replicas, rest = divmod(config.need(_GLOBAL_BATCH), config.need(_MICRO_BATCH) * config.need(_STEPS))
    if rest:
        raise InputError(f"{_GLOBAL_BATCH} is no multiple of {_MICRO_BATCH} x {_STEPS}")
    return replicas


def _precision(config: Settings, reading: Reading) -> str | None:
    try:
        enabled = {precision for name, precision in _PRECISION_SWITCHES.items() if config.on(name)}
    except Unknown as why:
        reading.notes.append(f"{why}, so the device's usual 16-bit type is assumed")
        return None
    if len(enabled) > 1:
        raise InputError("both bf16 and fp16 are enabled")
    if enabled:
        return enabled.pop()
    if config.on("torch_autocast.enabled"):
        note = f"torch_autocast is priced as 16-bit weights with fp32 masters ({MORE_MEMORY})"
        reading.warn_of_more_memory("torch_autocast", note)
        return None
    reading.notes.append("the config enables neither bf16 nor fp16, so it trains in fp32")
    return "fp32"


def _grad_dtype(config: Settings) -> str:
    is_16_bit = config.uses(*_PRECISION_SWITCHES, "torch_autocast.enabled")
    if is_16_bit and config.word("data_types.grad_accum_dtype") != "fp32":
        return "bf16"
    return "fp32"


def _updates_gradients_at_once(config: Settings) -> bool | None:
    """Only the optimizer that bf16 with fp32 gradients gets at stage 1, on the device, has this choice."""
    if _stage(config) != 1 or _grad_dtype(config) != "fp32" or not config.uses("bf16.enabled", "bfloat16.enabled"):
        return None
    if config.uses("zero_optimization.offload_optimizer.device", "zero_optimization.cpu_offload"):
        return None
    return config.on("bf16.immediate_grad_update", "bfloat16.immediate_grad_update")


def trainer_flags(flags: Settings, data: Mapping[str, Any]) -> Reading:
    """The flags of Hugging Face's Trainer, which fill a config's "auto" values."""

    def precision() -> str | None:
        return next((name for name in ("bf16", "fp16") if flags.on(name)), None)

    def global_batch() -> int | None:
        if data.get(_GLOBAL_BATCH) != "auto":
            return None
        return flags.need("per_device_train_batch_size") * flags.count(_STEPS, default=1) * flags.need("world_size")

    reading = Reading({})
    reading.fill(
        "strategy",
        micro_batch=lambda: flags.count("per_device_train_batch_size"),
        recompute_layers=lambda: "all" if flags.on("gradient_checkpointing") else None,
    )
    reading.fill(
        "job",
        seq_len=lambda: flags.count("cutoff_len", "model_max_length", "max_seq_length", "max_length", "block_size"),
        precision=precision,
        global_batch=global_batch,
    )
    return reading
