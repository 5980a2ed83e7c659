"""MindFormers' YAML for graph mode, with Hugging Face's names for the model's sizes or the legacy ones."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner import catalog
from planner.frameworks.mindformers.read_model import fill_shape
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import DIFFERS, FASTER, LESS_MEMORY, MORE_MEMORY, Settings, convert, whole
from planner.inputs.stages import one_or_each, stage_count, uneven
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS

MAX_BASES = 16
# The cells that `select_recompute` may name, where they are one of our modules.
_CELLS = {
    "self_attention.core_attention": "core_attn",
    "mlp": "mlp",
    "feed_forward": "mlp",
    "mlp.shared_experts": "shared_experts",
}
_PRECISIONS = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "float32": None}
_UNMODELLED = {
    "recompute_config.select_comm_recompute swap_config.swap model.model_config.cpu_offloading": LESS_MEMORY,
    "model.model_config.fp32_residual_connection": MORE_MEMORY,
}


def read(source: Source) -> Reading | None:
    if "model_config" not in source.keys_at("model") and not source.keys_at() & {"parallel_config", "runner_config"}:
        return None
    file = Settings(_with_bases(source, [MAX_BASES]))
    return replace(_read(file, {}), refine=lambda given: _read(file, given))


def _with_bases(source: Source, allowed: list[int]) -> dict[str, Any]:
    """The file laid over those that its `base_config` names."""
    if not source.keys_at():
        raise InputError(f"base_config: {source.path} holds no keys")
    bases, data = source.data.get("base_config") or [], dict[str, Any]()
    for name in bases if isinstance(bases, list) else [bases]:
        allowed[0] -= 1
        if allowed[0] < 0:
            raise InputError(f"base_config leads to more than the limit of {MAX_BASES} files")
        if not os.path.isfile(path := source.path.parent / str(name)):
            raise InputError(f"base_config: {path} is not there")
        data = _overlaid(data, _with_bases(Source(path), allowed))
    return _overlaid(data, source.data)


def _overlaid(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    both = [key for key in top if isinstance(top[key], Mapping) and isinstance(base.get(key), Mapping)]
    return {**base, **top, **{key: _overlaid(base[key], top[key]) for key in both}}


def _read(file: Settings, given: Mapping[str, Any]) -> Reading:
    reading = Reading({"framework": "mindformers"}, file.unmodelled(_UNMODELLED))
    model, split = file.section("model.model_config"), file.section("parallel_config")
    fill_shape(reading, file)
    stages = _Stages(file, Settings(reading.values.get("model") or given.get("model", {})))

    def degree(name: str) -> int:
        return split.count(name, default=1) if file.on("use_parallel", default=True) else 1

    def replicas() -> int | None:
        if not file.on("use_parallel", default=True):
            return 1
        pure = file.word("parallel.parallel_mode") in ("0", "data_parallel")  # then every device is a replica
        return None if pure else split.count("data_parallel")

    def gpus() -> int:
        if not (count := replicas()):
            raise Unknown("the file does not say how many devices run it")
        return count * degree("model_parallel") * degree("pipeline_stage") * degree("context_parallel")

    def micro_batch() -> int:
        return file.count("runner_config.batch_size", default=1) * file.count("micro_batch_interleave_num", default=1)

    def micro_batches() -> int:
        piped = degree("pipeline_stage") > 1
        return file.count(
            "parallel_config.micro_batch_num" if piped else "runner_config.gradient_accumulation_steps", default=1
        )

    def cp_mode() -> str:
        if degree("context_parallel") == 1 or model.on("use_ring_attention"):
            return "ring"
        return "a2a" if split.word("context_parallel_algo") == "ulysses_cp" else "all_gather"

    def zero_group() -> int | None:
        size = file.count("parallel.parallel_optimizer_config.optimizer_weight_shard_size", default=-1, least=-1)
        return size if 0 < size < (replicas() or 0) * degree("context_parallel") else None

    reading.count_micro_batches(micro_batches)
    reading.fill("cluster", gpus=gpus)
    reading.fill(
        "job",
        seq_len=lambda: file.need("model.model_config.seq_length", "train_dataset.data_loader.config.seq_length"),
        global_batch=lambda: (count := replicas()) and count * micro_batch() * micro_batches(),
        precision=lambda: model.choice("compute_dtype", _PRECISIONS, "float16" if model.has("type") else "bfloat16"),
        attention=lambda: "flash" if model.on("use_flash_attention", default=not model.has("type")) else "unfused",
        grad_dtype=lambda: "bf16" if "16" in model.word("params_dtype", "param_init_type") else "fp32",
        lora_rank=lambda: file.count("model.model_config.pet_config.lora_rank", "model.pet_config.lora_rank"),
        optimizer_offload=lambda: file.on("optimizer.swap"),
    )
    reading.fill(
        "strategy",
        tp=lambda: degree("model_parallel"),
        pp=lambda: stages.pp,
        cp=lambda: degree("context_parallel"),
        ep=lambda: degree("expert_parallel"),
        vpp=lambda: stages.vpp,
        schedule=lambda: (
            "zbv" if stages.folds else "gpipe" if stages.scheduler == "gpipe" and stages.vpp == 1 else None
        ),
        micro_batch=micro_batch,
        sequence_parallel=lambda: split.on("use_seq_parallel"),
        cp_mode=cp_mode,
        zero=lambda: _zero(file),
        zero_group=zero_group,
        layers_per_stage=lambda: uneven(stages.sizes()),
        recompute_layers=stages.recomputed,
        recompute_modules=lambda: _modules(file, reading),
    )
    with suppress(Unknown):
        reading.notes += _notes(file, stages)
        _cap_memory(reading, file, given)
    return reading


class _Stages:
    """Its lists are [chunk][stage]: row after row, that is model order, but for the way back of a V."""

    def __init__(self, file: Settings, model: Settings) -> None:
        self.file, self.model = file, model

    @property
    def pp(self) -> int:
        return (
            self.file.count("parallel_config.pipeline_stage", default=1)
            if self.file.on("use_parallel", default=True)
            else 1
        )

    @property
    def vpp(self) -> int:
        interleaves = self.pp > 1 and self.file.on("parallel.pipeline_config.pipeline_interleave")
        return self.file.count("model.model_config.pp_interleave_num", default=1) if interleaves else 1

    @property
    def scheduler(self) -> str:
        return self.file.word("parallel.pipeline_config.pipeline_scheduler") if self.pp > 1 else ""

    @property
    def folds(self) -> bool:
        return self.scheduler == "zero_bubble_v" and self.vpp == 2

    def _in_model_order(self, counts: list[int]) -> list[int]:
        return counts[: self.pp] + counts[: self.pp - 1 : -1] if self.folds else counts

    def _table(self) -> list[int] | None:
        layers, stages = self.model.count("layers", most=MAX_LAYERS), stage_count(self.pp, self.vpp)
        if not layers or self.file.word("model.model_config.offset") == "auto":
            return None
        offsets = self.file.counts("model.model_config.offset", least=-MAX_LAYERS) if self.pp > 1 else []
        if len(offsets) not in (0, 1, self.pp, stages):
            raise InputError(f"offset has {len(offsets)} entries for {self.pp} stages of {self.vpp} chunks")
        sizes = [layers // stages + offset for offset in (offsets or [0]) * stages][:stages]
        if sum(sizes) != layers or min(sizes) < 0:
            raise Unknown(f"offset leaves the stages with {sum(sizes)} layers, but the model has {layers}")
        return sizes

    def sizes(self) -> list[int] | None:
        return (table := self._table()) and self._in_model_order(table)

    def recomputed(self) -> Any:
        name = "recompute_config.recompute"
        if not str(given := self.file.raw(name)).startswith("["):
            return "all" if self.file.on(name) else 0
        words = [{"true": MAX_LAYERS, "false": 0}.get(word.lower(), word) for word in self.file.items(name)]
        counts, stages = [whole(word, name) for word in words], stage_count(self.pp, self.vpp)
        sizes = self._table() or [MAX_LAYERS // stages] * stages
        if self.file.on("swap_config.swap"):
            raise Unknown("with swap, recompute lists name layers, which is not modelled")
        if len(counts) == self.pp and "[" not in str(given)[1:]:  # totals, dealt in turn to the chunks with room
            totals, counts = counts, [0] * stages
            for rank, total in enumerate(totals):
                turns = sorted(
                    (turn, at) for at in range(rank, stages, self.pp) for turn in range(min(sizes[at], total))
                )
                for _, at in turns[:total]:
                    counts[at] += 1
        elif len(counts) != stages:
            raise InputError(f"{name} has {len(counts)} entries for {self.pp} stages of {self.vpp} chunks")
        return one_or_each(self._in_model_order(list(map(min, counts, sizes))))


def _zero(file: Settings) -> int:
    if not file.on("parallel.enable_parallel_optimizer"):
        return 0
    level = file.choice(
        "parallel.parallel_optimizer_config.optimizer_level", {f"level{n}": n for n in (1, 2, 3)}, "level1"
    )
    return max(int(level), 1 + file.on("parallel.parallel_optimizer_config.gradient_accumulation_shard"))


def _modules(file: Settings, reading: Reading) -> list[str]:
    name = "recompute_config.select_recompute"
    given = file.raw(name)
    cells = [str(cell).replace("\\", "") for cell in given] if isinstance(given, list) else []
    modules = {_CELLS[cell] for cell in cells if cell in _CELLS}
    if file.uses(name) and not (cells and set(cells) <= _CELLS.keys()):
        reading.notes.append(f"not modelled: {name} of single operators ({LESS_MEMORY})")
    if "mlp" in modules and (moe := reading.values.get("model", {}).get("moe")):
        modules = modules - (set() if moe["dense_layers"] else {"mlp"}) | {"moe"}
    return sorted(modules)


def _notes(file: Settings, stages: _Stages) -> list[str]:
    sliced = max(
        file.count(name, default=1)
        for name in ("micro_batch_interleave_num", "model.model_config.fine_grain_interleave")
    )
    notes = {
        f"the {stages.scheduler} schedule is priced as 1F1B ({DIFFERS})": stages.scheduler.startswith("seq"),
        f"not modelled: overlapping the slices of a micro-batch ({FASTER})": sliced > 1,
        "pp_interleave_num has no effect without parallel.pipeline_config.pipeline_interleave": stages.pp > 1
        and file.count("model.model_config.pp_interleave_num", default=1) > stages.vpp,
        f"not modelled: hybrid context parallelism ({DIFFERS})": file.word("parallel_config.context_parallel_algo")
        == "hybrid_cp",
        "fp32 is not modelled, so 16 bits are assumed": file.word("model.model_config.compute_dtype") == "float32",
        "offset auto is priced as the most even split": file.word("model.model_config.offset") == "auto",
        "the optimizer is priced as Adam": "adam" not in file.word("optimizer.type", default="adam"),
    }
    return [note for note, applies in notes.items() if applies]


def _cap_memory(reading: Reading, file: Settings, given: Mapping[str, Any]) -> None:
    """MindSpore uses no more than its cap, so the rest of the device becomes the margin."""
    name, device = "context.max_device_memory", given.get("cluster", {}).get("device")
    if not file.has(name) or device is None or "margin_gib" in given:
        return
    cap, named = convert("a size in GB", file.raw(name), name), catalog.cluster_device(device)
    if (spare := catalog.device_of(named).memory_gib - cap) > 0:
        reading.values["margin_gib"] = round(spare, 2)
        reading.notes.append(f"{name} is {cap:g} GB, so a safe plan leaves the rest of the device free; see --margin")
