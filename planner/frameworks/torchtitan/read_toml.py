"""torchtitan's TOML, which 0.2.2 was the last release to read. Absent keys take that release's defaults."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner.frameworks.torchtitan.flavors import shape
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import DIFFERS, LESS_MEMORY, MORE_MEMORY, SLOWER, Settings
from planner.inputs.stages import chunks_per_rank, one_or_each, stage_count, uneven
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS

_SCHEDULES = {
    "1f1b": "1f1b",
    "gpipe": "gpipe",
    "interleaved1f1b": "interleaved",
    "loopedbfs": "interleaved",
    "interleavedzerobubble": "interleaved",
    "zbvzerobubble": "zbv",
    "dualpipev": "dualpipev",
}
_UNMODELLED = {
    "disable_loss_parallel": MORE_MEMORY,
    "pipeline_parallel_schedule_csv pipeline_parallel_split_points": DIFFERS,
}


def read(source: Source) -> Reading | None:
    if source.suffix != ".toml":
        return None
    if not source.keys_at() & {"parallelism", "training", "activation_checkpoint"} and "flavor" not in source.keys_at(
        "model"
    ):
        return None
    file = Settings(source.data)
    return replace(_Job(file, {}).reading(), refine=lambda given: _Job(file, given).reading())


class _Job:
    """`given` holds what all the inputs say, for the model's layers and the GPU count."""

    def __init__(self, file: Settings, given: Mapping[str, Any]) -> None:
        self.file = file
        # Before 0.1 the degrees stood under [training] and [experimental].
        tables = [file.section(name).values for name in ("training", "experimental", "parallelism")]
        self.split = Settings({**tables[0], **tables[1], **tables[2]}, "parallelism.{}".format)
        self.name, self.flavor = (
            file.word("model.name", default="llama3"),
            file.word("model.flavor", default="debugmodel"),
        )
        self.model = shape(self.name, self.flavor) if file.has("model") else None
        self.given = Settings({"model": self.model, **given})

    def degree(self, kind: str) -> int:
        return self.split.count(f"{kind}_parallel_degree", default=1)

    def reading(self) -> Reading:
        file, split = self.file, self.split
        reading = Reading({"framework": "torchtitan"}, split.unmodelled(_UNMODELLED))
        if self.model:
            reading.values["model"] = self.model
        else:
            reading.unknown["model"] = f"torchtitan 0.2.2 has no {self.name[:40]} of flavor {self.flavor[:40]}"
        reading.fill("cluster", gpus=self.gpus)
        reading.fill(
            "strategy",
            tp=lambda: self.degree("tensor"),
            pp=lambda: self.degree("pipeline"),
            cp=lambda: self.degree("context"),
            ep=lambda: self.degree("expert"),
            etp=self.etp,
            vpp=self.chunks,
            schedule=self.schedule,
            micro_batch=self.micro_batch,
            cp_mode=lambda: (
                "all_gather"
                if self.degree("context") > 1 and split.word("context_parallel_rotate_method") != "alltoall"
                else "ring"
            ),
            zero=lambda: 3,
            zero_group=self.zero_group,
            layers_per_stage=lambda: uneven(self.sizes()),
            recompute_layers=self.recompute_layers,
            recompute_modules=lambda: ["per_op"] if self.recompute() in ("op", "memory_budget") else [],
            overlap_tp=lambda: split.on("enable_async_tensor_parallel"),
            overlap_ep=lambda: (
                self.schedule() == "dualpipev"
                and self.degree("expert") > 1
                and split.on("pipeline_parallel_expert_parallel_overlap", default=True)
            ),
        )
        reading.fill(
            "job",
            seq_len=lambda: file.count("training.seq_len", default=2048),
            global_batch=self.global_batch,
            precision=lambda: "fp8" if self.converts("float8") or self.converts("mx") else "bf16",
            fp8_recipe=lambda: "mxfp8" if self.converts("mx") else "tensorwise",
            compile=lambda: self.compiles("model"),
            fused_cross_entropy=lambda: self.compiles("loss"),
            moe_dispatcher=lambda: "deepep" if split.word("expert_parallel_comm_backend") == "deepep" else "alltoall",
            moe_routing=lambda: "balanced" if file.on("debug.moe_force_load_balance") else "dropless",
            optimizer_offload=lambda: file.on("training.enable_cpu_offload"),
        )
        if "global_batch" not in reading.values["job"] and not self.stated_batch():
            reading.count_micro_batches(lambda: self.local_batch() // self.micro_batch())
        with suppress(Unknown):
            reading.notes += self.notes()
        return reading

    def shards(self) -> int | None:
        """The shard degree, unless it is -1 for all the ranks that remain."""
        degree = self.split.count("data_parallel_shard_degree", default=-1, least=-1)
        return degree if degree > 0 else None

    def replicas(self) -> int:
        return self.split.count("data_parallel_replicate_degree", default=1)

    def gpus(self) -> int:
        if not (shards := self.shards()):
            raise Unknown("the file shards over however many GPUs run it")
        return shards * self.replicas() * math.prod(map(self.degree, ("tensor", "pipeline", "context")))

    def zero_group(self) -> int | None:
        if self.replicas() == 1:
            return None
        if shards := self.shards():
            return shards * self.degree("context")
        gpus = self.given.count("cluster.gpus")
        return gpus and max(1, gpus // (self.replicas() * self.degree("tensor") * self.degree("pipeline")))

    def etp(self) -> int:
        if self.degree("expert") > 1:
            return self.degree("expert_tensor")
        return self.degree("tensor") if self.given.has("model.moe") else 1

    def schedule(self) -> str:
        if self.degree("pipeline") == 1:
            return "1f1b"
        return str(self.split.choice("pipeline_parallel_schedule", _SCHEDULES, "1f1b"))

    def local_batch(self) -> int:
        return self.file.count("training.local_batch_size", "training.batch_size", default=8)

    def micro_batch(self) -> int:
        if self.degree("pipeline") == 1:
            return self.local_batch()
        size = self.split.count("pipeline_parallel_microbatch_size", default=1)
        if self.local_batch() % size:
            raise InputError(f"pipeline_parallel_microbatch_size {size} does not divide local_batch_size")
        return size

    def stated_batch(self) -> bool:
        return str(self.file.section("training").values.get("global_batch_size", -1)) != "-1"

    def global_batch(self) -> int | None:
        if self.stated_batch():
            return self.file.need("training.global_batch_size")
        return (shards := self.shards()) and shards * self.replicas() * self.local_batch()

    def listed(self) -> list[int] | None:
        stages = self.split.raw("module_fqns_per_model_part")
        if stages is None or self.degree("pipeline") == 1:
            return None
        if not isinstance(stages, list):
            raise InputError("parallelism.module_fqns_per_model_part: expected a list for each stage")
        return [str(stage).count("layers.") for stage in stages]

    def ends(self) -> list[int]:
        """How many layers the embedding and the head count as."""
        return [
            self.split.count(f"pipeline_parallel_{end}_stage_less_layers", default=1, least=0)
            for end in ("first", "last")
        ]

    def chunks(self) -> int:
        pp, size = self.degree("pipeline"), self.split.count("pipeline_parallel_layers_per_stage")
        if listed := self.listed():
            return chunks_per_rank(len(listed), pp, "module_fqns_per_model_part")
        if size and pp > 1 and (layers := self.given.count("model.layers")):
            return chunks_per_rank(-(-(layers + sum(self.ends())) // size), pp, "pipeline_parallel_layers_per_stage")
        return 1 if self.schedule() in ("1f1b", "gpipe") else 2

    def sizes(self) -> list[int] | None:
        layers = self.given.count("model.layers", most=MAX_LAYERS)
        if self.listed() or not layers:
            return self.listed()
        stages, (first, last) = stage_count(self.degree("pipeline"), self.chunks()), self.ends()
        size, spare = divmod(layers + first + last, stages)
        sizes = [size + (stage < spare) for stage in range(stages)]
        sizes[0] -= first
        sizes[-1] -= last
        if min(sizes) < 0:
            raise InputError(f"{layers} layers are too few for {stages} pipeline stages")
        return sizes

    def recompute(self) -> str:
        """none, full, memory_budget, op, or the N of every Nth layer."""
        modes = {mode: mode for mode in ("none", "full", "selective", "memory_budget")}
        mode = self.file.choice("activation_checkpoint.mode", modes, "selective")
        return (
            self.file.word("activation_checkpoint.selective_ac_option", default="2")
            if mode == "selective"
            else str(mode)
        )

    def recompute_layers(self) -> Any:
        if (mode := self.recompute()) in ("none", "op", "memory_budget"):
            return 0
        every = (
            1 if mode == "full" else self.file.count("activation_checkpoint.selective_ac_option", default=2, least=0)
        )
        return "all" if every <= 1 else one_or_each([size // every for size in self.sizes() or [0]])

    def converts(self, kind: str) -> bool:
        return any(name.rpartition(".")[2] == kind for name in self.file.items("model.converters"))

    def compiles(self, part: str) -> bool:
        parts = self.file.items("compile.components") if self.file.has("compile.components") else ["model", "loss"]
        return self.file.on("compile.enable", "training.compile") and part in parts

    def notes(self) -> list[str]:
        file, schedule = self.file, self.split.word("pipeline_parallel_schedule")
        piped = self.degree("pipeline") > 1
        replicas = self.given.count("cluster.gpus", default=0) // math.prod(
            map(self.degree, ("tensor", "pipeline", "context"))
        )
        accumulates = self.stated_batch() and 0 < replicas * self.local_batch() < file.need(
            "training.global_batch_size"
        )
        notes = {
            f"the {schedule} schedule is priced as interleaved 1F1B ({DIFFERS})": piped
            and schedule in ("loopedbfs", "interleavedzerobubble"),
            f"gradients accumulate over several runs of the pipeline, which are priced as one ({SLOWER})": piped
            and accumulates,
            f"a memory budget is priced as per-op recompute ({DIFFERS})": self.recompute() == "memory_budget",
            f"not modelled: fsdp_reshard_after_forward ({DIFFERS})": self.split.word("fsdp_reshard_after_forward")
            in ("always", "never"),
            f"not modelled: training.dtype bfloat16 ({LESS_MEMORY})": file.word("training.dtype") == "bfloat16",
            f"not modelled: training.mixed_precision_param float32 ({MORE_MEMORY})": file.word(
                "training.mixed_precision_param"
            )
            == "float32",
            f"enable_cpu_offload is priced for the optimizer alone ({DIFFERS})": file.on("training.enable_cpu_offload"),
            f"row-wise float8 is priced as tensorwise ({SLOWER})": self.converts("float8")
            and "rowwise" in file.word("quantize.linear.float8.recipe_name", "float8.recipe_name"),
        }
        return [note for note, applies in notes.items() if applies]
