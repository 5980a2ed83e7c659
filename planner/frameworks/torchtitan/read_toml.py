"""torchtitan's TOML, which 0.2.2 was the last release to read. Absent keys take that release's defaults."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from planner.frameworks.torchtitan.flavors import shape
from planner.inputs.accounting import account
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import DIFFERS, SLOWER, Settings, whole
from planner.inputs.stages import chunks_per_rank, dealt, one_or_each, stage_count, uneven
from simulator.arithmetic import ceil_div
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS

VERSION = "torchtitan 0.2.2"
_SCHEDULES = {
    "1f1b": "1f1b",
    "gpipe": "gpipe",
    "interleaved1f1b": "interleaved",
    "flexibleinterleaved1f1b": "interleaved",
    "loopedbfs": "interleaved",
    "interleavedzerobubble": "interleaved",
    "zbvzerobubble": "zbv",
    "dualpipev": "dualpipev",
}
_CP_MODES = {"allgather": "all_gather", "alltoall": "ring"}
_DISPATCHERS = {"standard": "alltoall", "deepep": "deepep", "hybridep": "hybridep"}
_RECOMPUTE_MODES = {mode: mode for mode in ("none", "full", "selective", "memory_budget")}
_ONLY_IN_ITS_TRAINING_TABLE = {"local_batch_size", "seq_len", "max_norm", "tensor_parallel_degree"}
_FLOAT8_TABLES = ("quantize.linear.float8", "float8")  # the second is the name before 0.2


def read(source: Source) -> Reading | None:
    if not is_torchtitan(source):
        return None
    file = Settings(source.data)
    return replace(_Config(file, {}).reading(), refine=lambda given: _Config(file, given).reading())


def is_torchtitan(source: Source) -> bool:
    if source.suffix != ".toml":
        return False
    if "flavor" in source.keys_at("model") or "activation_checkpoint" in source.keys_at():
        return True
    has_degrees = any(str(key).endswith("_degree") for key in source.keys_at("parallelism"))
    return has_degrees or bool(source.keys_at("training") & _ONLY_IN_ITS_TRAINING_TABLE)


class _Config:
    """`given` holds what all the inputs say, for the model's layers and the GPU count."""

    def __init__(self, file: Settings, given: Mapping[str, Any]) -> None:
        self.file = file
        # Before 0.1 the degrees stood under [training] and [experimental].
        self.parallelism = file.flattened("training", "experimental", "parallelism")
        self.name = file.word("model.name", default="llama3")
        self.flavor = file.word("model.flavor", default="debugmodel")
        self.model = shape(self.name, self.flavor) if file.has("model") else None
        self.given = Settings({"model": self.model, **given})

    def reading(self) -> Reading:
        reading = Reading({"framework": "torchtitan"})
        if not self.given.has("framework_version") or self.given.peek("framework_version") == VERSION:
            reading.values["framework_version"] = VERSION
        if self.model:
            reading.values["model"] = self.model
        else:
            reading.unknown["model"] = f"{VERSION} has no {self.name[:40]} of flavor {self.flavor[:40]}"
        reading.fill("cluster", gpus=self.gpus)
        self.fill_strategy(reading)
        self.fill_job(reading)
        with suppress(Unknown):
            reading.notes += self.notes()
        account(reading, self.file, "torchtitan")
        return reading

    def fill_strategy(self, reading: Reading) -> None:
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
            cp_mode=self.cp_mode,
            zero=lambda: 3,
            zero_group=self.zero_group,
            layers_per_stage=lambda: uneven(self.stage_sizes()),
            recompute_layers=self.recompute_layers,
            recompute_modules=lambda: ["per_op"] if self.recompute() in ("op", "memory_budget") else [],
            overlap_tp=lambda: self.parallelism.on("enable_async_tensor_parallel"),
            overlap_ep=self.overlaps_experts,
        )

    def fill_job(self, reading: Reading) -> None:
        file = self.file
        reading.fill(
            "job",
            seq_len=lambda: file.count("training.seq_len", default=2048),
            global_batch=self.global_batch,
            precision=self.precision,
            fp8_recipe=lambda: "mxfp8" if self.converts("mx") else "tensorwise",
            fp8_param_gather=self.gathers_fp8,
            master_weights=lambda: "none" if self.is_pure_bf16() else None,
            optimizer_dtype=lambda: "bf16" if self.is_pure_bf16() else None,
            fused_optimizer=lambda: file.word("optimizer.implementation", default="fused") == "fused",
            compile=lambda: self.compiles("model"),
            fused_cross_entropy=lambda: self.compiles("loss"),
            moe_dispatcher=self.dispatcher,
            moe_routing=lambda: "balanced" if file.on("debug.moe_force_load_balance") else "dropless",
            # FSDP's one policy for offload covers the weights, their gradients and the optimizer.
            optimizer_offload=lambda: file.on("training.enable_cpu_offload"),
            weight_offload=lambda: file.on("training.enable_cpu_offload"),
        )
        if "global_batch" not in reading.values["job"] and not self.states_global_batch():
            reading.count_micro_batches(lambda: self.local_batch() // self.micro_batch())

    # Degrees.

    def degree(self, kind: str) -> int:
        return self.parallelism.count(f"{kind}_parallel_degree", default=1)

    def ranks_of_one_replica(self) -> int:
        return math.prod(map(self.degree, ("tensor", "pipeline", "context")))

    def shards(self) -> int | None:
        """The shard degree, unless it is -1 for all the ranks that remain."""
        degree = self.parallelism.count("data_parallel_shard_degree", "data_parallel_degree", default=-1, least=-1)
        return degree if degree > 0 else None

    def replicas(self) -> int:
        return self.parallelism.count("data_parallel_replicate_degree", default=1)

    def gpus(self) -> int:
        shards = self.shards()
        if not shards:
            raise Unknown("the file shards over however many GPUs run it")
        return shards * self.replicas() * self.ranks_of_one_replica()

    def zero_group(self) -> int | None:
        if self.replicas() == 1:
            return None
        if shards := self.shards():
            return shards * self.degree("context")
        if gpus := self.given.count("cluster.gpus"):
            return max(1, gpus // (self.replicas() * self.degree("tensor") * self.degree("pipeline")))
        return None

    def etp(self) -> int:
        if self.degree("expert") > 1:
            return self.degree("expert_tensor")
        return self.degree("tensor") if self.given.has("model.moe") else 1

    def cp_mode(self) -> str:
        if self.degree("context") == 1:
            return "ring"
        return self.parallelism.choice("context_parallel_rotate_method", _CP_MODES, "allgather")

    def dispatcher(self) -> str:
        return self.parallelism.choice("expert_parallel_comm_backend", _DISPATCHERS, "standard")

    def overlaps_experts(self) -> bool:
        if self.schedule() != "dualpipev" or self.degree("expert") == 1:
            return False
        return self.parallelism.on("pipeline_parallel_expert_parallel_overlap", default=True)

    # The batch.

    def local_batch(self) -> int:
        return self.file.count("training.local_batch_size", "training.batch_size", default=8)

    def micro_batch(self) -> int:
        if self.degree("pipeline") == 1:
            return self.local_batch()
        if count := self.parallelism.count("pipeline_parallel_microbatches"):  # the form before 0.1
            size = max(1, self.local_batch() // count)
        else:
            size = self.parallelism.count("pipeline_parallel_microbatch_size", default=1)
        if self.local_batch() % size:
            raise InputError(f"pipeline_parallel_microbatch_size {size} does not divide local_batch_size")
        return size

    def states_global_batch(self) -> bool:
        return str(self.file.peek("training.global_batch_size")) not in ("None", "-1")

    def global_batch(self) -> int | None:
        if self.states_global_batch():
            return self.file.need("training.global_batch_size")
        shards = self.shards()
        return shards * self.replicas() * self.local_batch() if shards else None

    # The pipeline.

    def schedule(self) -> str:
        if self.degree("pipeline") == 1:
            return "1f1b"
        return self.parallelism.choice("pipeline_parallel_schedule", _SCHEDULES, "1f1b")

    def listed_sizes(self) -> list[int] | None:
        """The stages' layers, where the file lists each stage's modules, or the layers at which stages start."""
        if self.degree("pipeline") == 1:
            return None
        if (stages := self.parallelism.raw("module_fqns_per_model_part")) is not None:
            if not isinstance(stages, list):
                raise InputError("parallelism.module_fqns_per_model_part: expected a list for each stage")
            return [str(stage).count("layers.") for stage in stages]
        points = self.parallelism.items("pipeline_parallel_split_points")  # such as layers.4
        layers = self.given.count("model.layers", most=MAX_LAYERS)
        if not points or not layers:
            return None
        name = self.parallelism.spell("pipeline_parallel_split_points")
        starts = [0, *(whole(point.removeprefix("layers."), name, most=layers) for point in points), layers]
        if starts != sorted(starts):
            raise InputError(f"{name}: the layers should be in order")
        return [end - start for start, end in pairwise(starts)]

    def end_slots(self) -> tuple[int, int]:
        """How many layers the embedding and the head count as."""
        first = self.parallelism.count("pipeline_parallel_first_stage_less_layers", default=1, least=0)
        last = self.parallelism.count("pipeline_parallel_last_stage_less_layers", default=1, least=0)
        return first, last

    def chunks(self) -> int:
        pp = self.degree("pipeline")
        if listed := self.listed_sizes():
            return chunks_per_rank(len(listed), pp, "the list of stages")
        size = self.parallelism.count("pipeline_parallel_layers_per_stage")
        layers = self.given.count("model.layers")
        if size and layers and pp > 1:
            stages = ceil_div(layers + sum(self.end_slots()), size)
            return chunks_per_rank(stages, pp, "pipeline_parallel_layers_per_stage")
        return 1 if self.schedule() in ("1f1b", "gpipe") else 2

    def stage_sizes(self) -> list[int] | None:
        layers = self.given.count("model.layers", most=MAX_LAYERS)
        if self.listed_sizes() or not layers:
            return self.listed_sizes()
        stages = stage_count(self.degree("pipeline"), self.chunks())
        first, last = self.end_slots()
        sizes = dealt([layers + first + last], stages)
        sizes[0] -= first
        sizes[-1] -= last
        if min(sizes) < 0:
            raise InputError(f"{layers} layers are too few for {stages} pipeline stages")
        return sizes

    # Recompute.

    def recompute(self) -> str:
        """none, full, memory_budget, op, or the N of every Nth layer."""
        mode = self.file.choice("activation_checkpoint.mode", _RECOMPUTE_MODES, "selective")
        if mode == "selective":
            return self.file.word("activation_checkpoint.selective_ac_option", default="2")
        return mode

    def recompute_layers(self) -> int | list[int] | str:
        mode = self.recompute()
        if mode in ("none", "op", "memory_budget"):
            return 0
        if mode == "full":
            return "all"
        period = self.file.count("activation_checkpoint.selective_ac_option", default=2, least=0)
        if period <= 1:
            return "all"
        return one_or_each([size // period for size in self.stage_sizes() or [0]])

    # Kernels and number formats.

    def converts(self, kind: str) -> bool:
        if kind == "float8" and self.file.on("float8.enable_float8_linear"):  # the form before 0.1
            return True
        return any(name.rpartition(".")[2] == kind for name in self.file.items("model.converters"))

    def precision(self) -> str:
        if self.converts("float8") or self.converts("mx"):
            return "fp8"
        is_fp32 = self.file.word("training.mixed_precision_param") == "float32" and not self.is_pure_bf16()
        return "fp32" if is_fp32 else "bf16"

    def gathers_fp8(self) -> bool | None:
        if not self.converts("float8"):
            return None
        return self.file.on(*(f"{table}.enable_fsdp_float8_all_gather" for table in _FLOAT8_TABLES))

    def is_pure_bf16(self) -> bool:
        return self.file.word("training.dtype") == "bfloat16"

    def compiles(self, part: str) -> bool:
        parts = self.file.items("compile.components") if self.file.has("compile.components") else ["model", "loss"]
        return self.file.on("compile.enable", "training.compile") and part in parts

    def notes(self) -> list[str]:
        notes = []
        schedule = self.parallelism.word("pipeline_parallel_schedule")
        is_pipelined = self.degree("pipeline") > 1
        if is_pipelined and schedule in ("loopedbfs", "interleavedzerobubble"):
            notes.append(f"the {schedule} schedule is priced as interleaved 1F1B ({DIFFERS})")
        dp = self.given.count_or_zero("cluster.gpus") // self.ranks_of_one_replica()
        if is_pipelined and self.states_global_batch() and 0 < dp * self.local_batch() < (self.global_batch() or 0):
            notes.append(f"gradients accumulate over several runs of the pipeline, which are priced as one ({SLOWER})")
        if self.recompute() == "memory_budget":
            notes.append(f"a memory budget is priced as per-op recompute ({DIFFERS})")
        recipe = self.file.word(*(f"{table}.recipe_name" for table in _FLOAT8_TABLES))
        if self.converts("float8") and "rowwise" in recipe:
            notes.append(f"row-wise float8 is priced as tensorwise ({SLOWER})")
        for name in self.file.items("model.converters"):
            if name.rpartition(".")[2] not in ("float8", "mx"):
                notes.append(f"not modelled: the converter {name[:60]} ({DIFFERS})")
        return notes
