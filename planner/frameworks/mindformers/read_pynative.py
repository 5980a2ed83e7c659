"""MindFormers' YAML for PyNative mode, which has a schema of its own. Defaults are those of mindformers 2.1.0."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from planner.frameworks.megatron.read_strategy import ZERO_OF_STRATEGY
from planner.frameworks.mindformers.read_model import fill_shape, refuse_inference
from planner.inputs.accounting import account
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import Settings, whole
from planner.inputs.stages import one_or_each, stage_count, uneven
from simulator.errors import InputError
from simulator.soundness import even_split
from simulator.spec.record import MAX_LAYERS

_DEGREES = {"data_parallel_shard", "tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel"}
_SPLIT = "parallelism.pipeline_parallel_layers_per_stage"


def read(source: Source) -> Reading | None:
    if not (source.keys_at("parallelism") & _DEGREES and source.keys_at("training")):
        return None
    file = Settings(source.data)
    refuse_inference(file)
    return replace(_read(file, {}), refine=lambda given: _read(file, given))


def _read(file: Settings, given: Mapping[str, Any]) -> Reading:
    split = file.section("parallelism")
    reading = Reading({"framework": "mindformers"})
    fill_shape(reading, file, "model")
    model = Settings(given.get("model") or reading.values.get("model", {}))
    reading.unknown["cluster.gpus"] = "the file does not say how many devices run it"
    is_pipelined = _pp(file) > 1
    reading.fill(
        "strategy",
        tp=lambda: split.count("tensor_parallel", default=1),
        pp=lambda: _pp(file),
        vpp=lambda: _vpp(file),
        cp=lambda: split.count("context_parallel", default=1),
        ep=lambda: split.count("expert_parallel", default=1),
        schedule=lambda: "gpipe" if is_pipelined and split.word("pipeline_parallel_schedule") == "gpipe" else None,
        micro_batch=lambda: file.count("training.local_batch_size", default=1),
        sequence_parallel=lambda: split.on("sequence_parallel"),
        cp_mode=lambda: "a2a" if split.word("context_parallel_method") == "ulysses" else "all_gather",
        zero=lambda: split.choice("data_parallel_shard_strategy", ZERO_OF_STRATEGY, "optim_grads_params"),
        zero_group=lambda: _zero_group(split),
        layers_per_stage=lambda: uneven(_stage_sizes(file, model)) if is_pipelined else None,
        recompute_layers=lambda: _recomputed(file, model),
    )
    reading.fill(
        "job",
        seq_len=lambda: file.need("model.seq_length", "train_dataset.dataloader.config.seq_length"),
        global_batch=lambda: file.count("training.global_batch_size", default=1),
        precision=lambda: "fp16" if file.word("model.compute_dtype") == "float16" else "bf16",
        attention=lambda: "flash" if file.on("model.use_flash_attention", default=True) else "unfused",
        fused_cross_entropy=lambda: False,
        moe_routing=lambda: "balanced" if file.on("model.moe_router_force_expert_balance") else None,
        optimizer=lambda: "muon" if file.word("optimizer.type") == "muon" else None,
        lora_rank=lambda: file.count("lora_config.lora_rank", default=8) if file.has("lora_config") else None,
    )
    reading.notes.append("PyNative mode is priced as graph mode, and any objection is by the rules of graph mode")
    account(reading, file.flattened("", "model"), "mindformers-pynative")
    return reading


def _pp(file: Settings) -> int:
    return file.count("parallelism.pipeline_parallel", default=1)


def _vpp(file: Settings) -> int:
    return file.count("parallelism.pipeline_parallel_interleave_num", default=1) if _pp(file) > 1 else 1


def _zero_group(split: Settings) -> int | None:
    shards = split.count("data_parallel_shard", default=-1, least=-1)  # -1: all the ranks that remain
    return shards * split.count("context_parallel", default=1) if shards > 0 else None


def _stage_sizes(file: Settings, model: Settings) -> list[int]:
    """The file lists each rank's layers, with a range for each chunk."""
    if _pp(file) > 1 and file.word(_SPLIT, default="auto") != "auto":
        return [len(layers) for layers in sorted(_ranges(file, _SPLIT), key=min)]
    layers = model.count("layers", most=MAX_LAYERS)
    if not layers:
        raise Unknown("the model's layers are not known")
    return list(even_split(layers, stage_count(_pp(file), _vpp(file))))


def _recomputed(file: Settings, model: Settings) -> int | list[int]:
    if not (file.uses("recompute.mode") and file.has("recompute.full_recompute_layer")):
        return 0
    sizes = _stage_sizes(file, model)
    stage_of_layer = dict(enumerate(stage for stage, size in enumerate(sizes) for _ in range(size)))
    chosen = {layer for layers in _ranges(file, "recompute.full_recompute_layer") for layer in layers}
    counts = Counter(stage_of_layer.get(layer) for layer in chosen)
    return one_or_each([counts[stage] for stage in range(len(sizes))])


def _ranges(file: Settings, name: str) -> list[range]:
    """Layers written as `0-3,8-11`."""
    found = []
    for item in file.items(name):
        ends = re.fullmatch(r"(\d+)(?:-(\d+))?", item)
        if not ends:
            raise InputError(f"{file.spell(name)}: expected layers such as 0-3, not {item[:40]!r}")
        first = whole(ends[1], file.spell(name), most=MAX_LAYERS)
        last = whole(ends[2] or first, file.spell(name), least=first, most=MAX_LAYERS)
        found.append(range(first, last + 1))
    if not found or sum(map(len, found)) > MAX_LAYERS:
        raise Unknown(f"{file.spell(name)} names {'too many' if found else 'no'} layers")
    return found
