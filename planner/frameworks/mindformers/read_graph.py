"""MindFormers' YAML for graph mode, with Hugging Face's names for the model's sizes or the legacy ones."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner import catalog
from planner.frameworks.mindformers.read_model import fill_shape, refuse_inference
from planner.frameworks.mindformers.read_stages import Stages
from planner.inputs.accounting import account
from planner.inputs.interpolation import overlaid
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import DIFFERS, FASTER, LESS_MEMORY, Settings, convert, whole
from planner.inputs.stages import uneven
from simulator.errors import InputError

MAX_BASES = 16
MODEL = "model.model_config"
_ONLY_ITS_OWN = {"recompute_config", "runner_wrapper", "train_dataset_task", "run_mode"}
_DEGREES = {"data_parallel", "model_parallel", "pipeline_stage", "micro_batch_num"}
# The cells that `select_recompute` may name, where they are one of our modules.
_CELLS = {
    "self_attention.core_attention": "core_attn",
    "mlp": "mlp",
    "feed_forward": "mlp",
    "mlp.shared_experts": "shared_experts",
}
_PRECISIONS = {
    "bfloat16": "bf16",
    "bf16": "bf16",
    "float16": "fp16",
    "fp16": "fp16",
    "float32": "fp32",
    "fp32": "fp32",
}
_CP_MODES = {"colossalai_cp": "all_gather", "ulysses_cp": "a2a", "hybrid_cp": "all_gather"}
_ZERO_OF_LEVEL = {"level1": 1, "level2": 2, "level3": 3}


def read(source: Source) -> Reading | None:
    if not _is_mindformers(source):
        return None
    file = Settings(_with_bases(source, []))
    refuse_inference(file)
    return replace(_read(file, {}), refine=lambda given: _read(file, given))


def _is_mindformers(source: Source) -> bool:
    """A `model.model_config` alone is no proof: nanotron has one too."""
    if source.keys_at("parallel_config") & _DEGREES or source.keys_at() & {"runner_config", "base_config"}:
        return True
    has_only_a_model = source.keys_at() == {"model"}
    has_own_keys = source.keys_at() & _ONLY_ITS_OWN or "arch" in source.keys_at("model")
    return "model_config" in source.keys_at("model") and bool(has_own_keys or has_only_a_model)


def _with_bases(source: Source, opened: list[Source]) -> dict[str, Any]:
    """The file laid over those that its `base_config` names. `opened` collects those, for the limit."""
    if not source.keys_at():
        raise InputError(f"base_config: {source.path} holds no keys")
    bases = source.data.get("base_config") or []
    data: dict[str, Any] = {}
    for name in bases if isinstance(bases, list) else [bases]:
        path = source.path.parent / str(name)
        if len(opened) >= MAX_BASES:
            raise InputError(f"base_config leads to more than the limit of {MAX_BASES} files")
        if not os.path.isfile(path):
            raise InputError(f"base_config: {path} is not there")
        opened.append(Source(path))
        data = overlaid(data, _with_bases(opened[-1], opened))
    return overlaid(data, source.data)


def _read(file: Settings, given: Mapping[str, Any]) -> Reading:
    reading = Reading({"framework": "mindformers"})
    fill_shape(reading, file, MODEL)
    model = Settings(given.get("model") or reading.values.get("model", {}))
    stages = Stages(file, model)
    reading.count_micro_batches(lambda: _micro_batches(file))
    reading.fill("cluster", gpus=lambda: _gpus(file))
    _fill_job(reading, file)
    reading.fill(
        "strategy",
        tp=lambda: _degree(file, "model_parallel"),
        pp=lambda: stages.pp,
        cp=lambda: _degree(file, "context_parallel"),
        ep=lambda: _degree(file, "expert_parallel"),
        etp=lambda: _etp(file),
        vpp=lambda: stages.vpp,
        schedule=lambda: stages.schedule,
        micro_batch=lambda: _micro_batch(file),
        sequence_parallel=lambda: file.on("parallel_config.use_seq_parallel"),
        cp_mode=lambda: _cp_mode(file),
        zero=lambda: _zero(file),
        zero_group=lambda: _zero_group(file),
        layers_per_stage=lambda: uneven(stages.sizes()),
        recompute_layers=stages.recomputed,
        recompute_modules=lambda: _recomputed_modules(file, model, reading.notes),
    )
    with suppress(Unknown):
        reading.notes += _caveats(file, stages)
        _cap_memory(reading, file, given)
    account(reading, file.flattened("", "model", MODEL), "mindformers")
    return reading


def _fill_job(reading: Reading, file: Settings) -> None:
    model = file.section(MODEL)
    is_legacy = model.has("type")

    def global_batch() -> int | None:
        replicas = _replicas(file)
        return replicas * _micro_batch(file) * _micro_batches(file) if replicas else None

    def fused_activation() -> bool | None:
        if is_legacy or model.word("hidden_act") == "fusedswiglu":
            return None
        return None if model.word("hidden_act") == "swiglu" and model.on("bias_swiglu_fusion") else False

    reading.fill(
        "job",
        seq_len=lambda: _seq_len(file),
        global_batch=global_batch,
        precision=lambda: model.choice("compute_dtype", _PRECISIONS, "float16" if is_legacy else "bfloat16"),
        attention=lambda: "flash" if model.on("use_flash_attention", default=not is_legacy) else "unfused",
        grad_dtype=lambda: "bf16" if "16" in model.word("params_dtype", "param_init_type") else "fp32",
        fused_cross_entropy=lambda: False,  # it has no fused loss
        fused_activation=fused_activation,
        moe_routing=lambda: "balanced" if model.on("moe_router_force_expert_balance") else None,
        lora_rank=lambda: file.count(f"{MODEL}.pet_config.lora_rank", "model.pet_config.lora_rank"),
        lora_dropout=lambda: file.number(f"{MODEL}.pet_config.lora_dropout", "model.pet_config.lora_dropout") or None,
        optimizer=lambda: "muon" if file.word("optimizer.type") == "muon" else None,
        optimizer_offload=lambda: file.on("optimizer.swap"),
    )


def _seq_len(file: Settings) -> int:
    """A fine-tuning config may give it only to the handlers that tokenize and pack its samples."""
    handlers = file.peek("train_dataset.data_loader.handler")
    if isinstance(handlers, list) and not file.has(f"{MODEL}.seq_length"):
        for handler in reversed(handlers):
            if isinstance(handler, Mapping) and "seq_length" in handler:
                return whole(handler["seq_length"], "train_dataset.data_loader.handler: seq_length", least=1)
    return file.need(f"{MODEL}.seq_length", "train_dataset.data_loader.config.seq_length")


def _degree(file: Settings, name: str) -> int:
    if not file.on("use_parallel", default=True):
        return 1
    return file.count(f"parallel_config.{name}", default=1)


def _replicas(file: Settings) -> int | None:
    if not file.on("use_parallel", default=True):
        return 1
    if file.word("parallel.parallel_mode") in ("0", "data_parallel"):  # every device is a replica
        return None
    return file.count("parallel_config.data_parallel")


def _gpus(file: Settings) -> int:
    gpus = _replicas(file)
    if not gpus:
        raise Unknown("the file does not say how many devices run it")
    for name in ("model_parallel", "pipeline_stage", "context_parallel"):
        gpus *= _degree(file, name)
    return gpus


def _etp(file: Settings) -> int:
    """The legacy experts are split as the dense layers are, unless TP's ranks extend EP. Today's are never split."""
    legacy = file.section("moe_config")
    if legacy.count("expert_num", default=1, least=0) <= 1 or not file.has(f"{MODEL}.type"):
        return 1
    if legacy.on("use_gmm") and legacy.on("ep_extend_tp", default=True):
        return 1
    return legacy.count("expert_model_parallel") or _degree(file, "model_parallel")


def _micro_batch(file: Settings) -> int:
    return file.count("runner_config.batch_size", default=1) * file.count("micro_batch_interleave_num", default=1)


def _micro_batches(file: Settings) -> int:
    if _degree(file, "pipeline_stage") > 1:
        return file.count("parallel_config.micro_batch_num", default=1)
    return file.count("runner_config.gradient_accumulation_steps", default=1)


def _cp_mode(file: Settings) -> str:
    if _degree(file, "context_parallel") == 1 or file.on(f"{MODEL}.use_ring_attention"):
        return "ring"
    return file.choice("parallel_config.context_parallel_algo", _CP_MODES, "colossalai_cp")


def _zero(file: Settings) -> int:
    if not file.on("parallel.enable_parallel_optimizer"):
        return 0
    sharding = file.section("parallel.parallel_optimizer_config")
    zero = sharding.choice("optimizer_level", _ZERO_OF_LEVEL, "level1")
    return max(zero, 2) if sharding.on("gradient_accumulation_shard") else zero


def _zero_group(file: Settings) -> int | None:
    size = file.count("parallel.parallel_optimizer_config.optimizer_weight_shard_size", default=-1, least=-1)
    ranks = (_replicas(file) or 0) * _degree(file, "context_parallel")
    return size if 0 < size < ranks else None


def _recomputed_modules(file: Settings, model: Settings, notes: list[str]) -> list[str]:
    name = "recompute_config.select_recompute"
    given = file.raw(name)
    cells = [str(cell).replace("\\", "") for cell in given] if isinstance(given, list) else []
    modules = {_CELLS[cell] for cell in cells if cell in _CELLS}
    if file.uses(name) and not (cells and set(cells) <= _CELLS.keys()):
        notes.append(f"not modelled: {name} of single operators ({LESS_MEMORY})")
    if "mlp" in modules and model.has("moe"):  # a layer's experts go by the same name
        modules.add("moe")
        if not model.count_or_zero("moe.dense_layers"):
            modules.remove("mlp")
    return sorted(modules)


def _caveats(file: Settings, stages: Stages) -> list[str]:
    notes = []
    if stages.scheduler not in ("", "1f1b") and stages.schedule is None:
        notes.append(f"the {stages.scheduler} schedule is priced as 1F1B ({DIFFERS})")
    if any(
        file.count(name, default=1) > 1 for name in ("micro_batch_interleave_num", f"{MODEL}.fine_grain_interleave")
    ):
        notes.append(f"not modelled: overlapping the slices of a micro-batch ({FASTER})")
    if stages.pp > 1 and file.count(f"{MODEL}.pp_interleave_num", default=1) > stages.vpp:
        notes.append("pp_interleave_num has no effect without parallel.pipeline_config.pipeline_interleave")
    if file.word("parallel_config.context_parallel_algo") == "hybrid_cp":
        notes.append(f"not modelled: hybrid context parallelism ({DIFFERS})")
    if file.word(f"{MODEL}.offset") == "auto":
        notes.append("offset auto is priced as the most even split")
    if not any(name in file.word("optimizer.type", default="adam") for name in ("adam", "muon")):
        notes.append("the optimizer is priced as Adam")
    if file.on("swap_config.swap"):
        notes.append(f"not modelled: swap_config.swap ({LESS_MEMORY})")
    return notes


def _cap_memory(reading: Reading, file: Settings, given: Mapping[str, Any]) -> None:
    """MindSpore uses no more than its cap, so the rest of the device becomes the margin."""
    name = "context.max_device_memory"
    device = given.get("cluster", {}).get("device")
    if not file.has(name) or device is None or "margin_gib" in given:
        return
    cap_gib = convert("a size in GB", file.raw(name), name)
    spare_gib = catalog.device_of(catalog.cluster_device(device)).memory_gib - cap_gib
    if spare_gib > 0:
        reading.values["margin_gib"] = round(spare_gib, 2)
        reading.notes.append(
            f"{name} is {cap_gib:g} GB, so a safe plan leaves the rest of the device free; see --margin"
        )
