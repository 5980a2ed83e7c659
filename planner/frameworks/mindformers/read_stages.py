"""The pipeline of a MindFormers config in graph mode: its stages' layers, and those that are recomputed."""

from planner.inputs.reading import Unknown
from planner.inputs.settings import Settings, whole
from planner.inputs.stages import one_or_each, stage_count
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS

_OFFSET = "model.model_config.offset"
_RECOMPUTE = "recompute_config.recompute"


class Stages:
    """The file's lists are [chunk][stage]. Row after row, that is model order, but for the way back of a V."""

    def __init__(self, file: Settings, model: Settings) -> None:
        self.file = file
        self.model = model

    @property
    def pp(self) -> int:
        if not self.file.on("use_parallel", default=True):
            return 1
        return self.file.count("parallel_config.pipeline_stage", default=1)

    @property
    def vpp(self) -> int:
        if self.pp == 1 or not self.file.on("parallel.pipeline_config.pipeline_interleave"):
            return 1
        return self.file.count("model.model_config.pp_interleave_num", default=1)

    @property
    def scheduler(self) -> str:
        return self.file.word("parallel.pipeline_config.pipeline_scheduler") if self.pp > 1 else ""

    @property
    def schedule(self) -> str | None:
        if self.scheduler == "zero_bubble_v" and self.vpp == 2:
            return "zbv"
        if self.scheduler == "gpipe" and self.vpp == 1:
            return "gpipe"
        return None

    def sizes(self) -> list[int] | None:
        sizes = self._sizes_in_file_order()
        return self._in_model_order(sizes) if sizes else None

    def recomputed(self) -> int | list[int] | str:
        given = str(self.file.raw(_RECOMPUTE))
        if not given.startswith("["):
            return "all" if self.file.on(_RECOMPUTE) else 0
        if self.file.on("swap_config.swap"):
            raise Unknown("with swap, recompute lists name layers, which is not modelled")
        switches = {"true": MAX_LAYERS, "false": 0}
        counts = [whole(switches.get(word.lower(), word), _RECOMPUTE) for word in self.file.items(_RECOMPUTE)]
        stages = stage_count(self.pp, self.vpp)
        sizes = self._sizes_in_file_order() or [MAX_LAYERS // stages] * stages
        is_flat = "[" not in given[1:]
        if is_flat and len(counts) == self.pp:
            counts = self._dealt_to_chunks(counts, sizes)
        elif len(counts) != stages:
            raise InputError(f"{_RECOMPUTE} has {len(counts)} entries for {self.pp} stages of {self.vpp} chunks")
        return one_or_each(self._in_model_order(list(map(min, counts, sizes))))

    def _dealt_to_chunks(self, totals: list[int], sizes: list[int]) -> list[int]:
        """Each rank's total goes to its chunks in turn, a layer at a time, while they have layers left."""
        counts = [0] * len(sizes)
        for rank, total in enumerate(totals):
            own_stages = range(rank, len(sizes), self.pp)
            turns = sorted((turn, stage) for stage in own_stages for turn in range(min(sizes[stage], total)))
            for _, stage in turns[:total]:
                counts[stage] += 1
        return counts

    def _in_model_order(self, counts: list[int]) -> list[int]:
        if self.schedule != "zbv":
            return counts
        return counts[: self.pp] + list(reversed(counts[self.pp :]))

    def _sizes_in_file_order(self) -> list[int] | None:
        layers = self.model.count("layers", most=MAX_LAYERS)
        if not layers or self.file.word(_OFFSET) == "auto":
            return None
        stages = stage_count(self.pp, self.vpp)
        offsets = self.file.counts(_OFFSET, least=-MAX_LAYERS) if self.pp > 1 else []
        if len(offsets) not in (0, 1, self.pp, stages):
            raise InputError(f"offset has {len(offsets)} entries for {self.pp} stages of {self.vpp} chunks")
        offsets = offsets or [0]
        sizes = [layers // stages + offsets[stage % len(offsets)] for stage in range(stages)]
        if sum(sizes) != layers or min(sizes) < 0:
            raise Unknown(f"offset leaves the stages with {sum(sizes)} layers, but the model has {layers}")
        return sizes
