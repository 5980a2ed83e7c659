"""MindFormers' YAML for PyNative mode, which has a schema of its own. Defaults are those of mindformers 2.1.0."""

import re
from collections import Counter

from planner.frameworks.mindformers.read_model import fill_shape
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import DIFFERS, FASTER, LESS_MEMORY, Settings, whole
from planner.inputs.stages import one_or_each, stage_count, uneven
from simulator.errors import InputError
from simulator.soundness import even_split
from simulator.spec.record import MAX_LAYERS

_SHARDING = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_UNMODELLED = {
    "recompute.select_module recompute_comm.enable swap.enable parallelism.cpu_offload": LESS_MEMORY,
    "parallelism.enable_mc2 parallelism.pipeline_parallel_overlap_b_f": FASTER,
    "parallelism.dense_fsdp_shard_size parallelism.pipeline_parallel_enable_dxdw_split recompute.exclude_op "
    "model.experimental_attention_variant model.enable_hyper_connections": DIFFERS,
}


def read(source: Source) -> Reading | None:
    if not (source.keys_at("parallelism") and source.keys_at("training")):
        return None
    file = Settings(source.data)
    split = file.section("parallelism")
    reading = Reading({"framework": "mindformers"}, file.unmodelled(_UNMODELLED))
    fill_shape(reading, file, "model")
    reading.unknown["cluster.gpus"] = "the file does not say how many devices run it"
    pp = split.count("pipeline_parallel", default=1)
    vpp = split.count("pipeline_parallel_interleave_num", default=1) if pp > 1 else 1

    def sizes() -> list[int]:
        """The file lists each rank's layers, with a range for each chunk."""
        if pp > 1 and split.word("pipeline_parallel_layers_per_stage", default="auto") != "auto":
            return [len(layers) for layers in sorted(_ranges(split, "pipeline_parallel_layers_per_stage"), key=min)]
        if not (layers := reading.values.get("model", {}).get("layers")):
            raise Unknown("the model's layers are not known")
        return list(even_split(layers, stage_count(pp, vpp)))

    def recomputed() -> int | list[int]:
        if not (file.uses("recompute.mode") and file.has("recompute.full_recompute_layer")):
            return 0
        stage_of = dict(enumerate(stage for stage, size in enumerate(sizes()) for _ in range(size)))
        chosen = {layer for layers in _ranges(file, "recompute.full_recompute_layer") for layer in layers}
        counts = Counter(stage_of.get(layer) for layer in chosen)
        return one_or_each([counts[stage] for stage in range(len(sizes()))])

    reading.fill(
        "strategy",
        tp=lambda: split.count("tensor_parallel", default=1),
        pp=lambda: pp,
        vpp=lambda: vpp,
        cp=lambda: split.count("context_parallel", default=1),
        ep=lambda: split.count("expert_parallel", default=1),
        schedule=lambda: "gpipe" if pp > 1 and split.word("pipeline_parallel_schedule") == "gpipe" else None,
        micro_batch=lambda: file.count("training.local_batch_size", default=1),
        sequence_parallel=lambda: split.on("sequence_parallel"),
        cp_mode=lambda: "a2a" if split.word("context_parallel_method") == "ulysses" else "all_gather",
        zero=lambda: split.choice("data_parallel_shard_strategy", _SHARDING, "optim_grads_params"),
        zero_group=lambda: (
            max(split.count("data_parallel_shard", default=0, least=-1), 0) * split.count("context_parallel", default=1)
            or None
        ),
        layers_per_stage=lambda: uneven(sizes()) if pp > 1 else None,
        recompute_layers=recomputed,
    )
    reading.fill(
        "job",
        seq_len=lambda: file.need("model.seq_length", "train_dataset.dataloader.config.seq_length"),
        global_batch=lambda: file.count("training.global_batch_size", default=1),
        precision=lambda: "fp16" if file.word("model.compute_dtype") == "float16" else "bf16",
        attention=lambda: "flash" if file.on("model.use_flash_attention", default=True) else "unfused",
    )
    reading.notes.append("PyNative mode is priced as graph mode, and any objection is by the rules of graph mode")
    return reading


def _ranges(file: Settings, name: str) -> list[range]:
    """Layers written as `0-3,8-11`."""
    found = []
    for item in file.items(name):
        if not (ends := re.fullmatch(r"(\d+)(?:-(\d+))?", item)):
            raise InputError(f"{file.spell(name)}: expected layers such as 0-3, not {item[:40]!r}")
        first = whole(ends[1], file.spell(name), most=MAX_LAYERS)
        found.append(range(first, whole(ends[2] or first, file.spell(name), first, MAX_LAYERS) + 1))
    if not found or sum(map(len, found)) > MAX_LAYERS:
        raise Unknown(f"{file.spell(name)} names {'too many' if found else 'no'} layers")
    return found
