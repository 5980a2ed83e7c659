"""From a merged trace, a folder of per-rank traces or one rank's profile to a measurement."""

from pathlib import Path
from statistics import median

from planner.evidence import streams
from planner.evidence.traces import chrome, kernels, megatron, profiler, scopes
from planner.evidence.traces.measurement import MeasuredRank, Measurement
from planner.evidence.traces.merge import find_ranks
from simulator.errors import InputError
from simulator.spec import Strategy


def measure(path: Path, progress: streams.Progress | None = None) -> Measurement:
    notes: list[str] = []
    try:
        measurement = _measure(path, notes, progress)
        if not median(measurement.steps_s.values()) > 1e-6:
            raise InputError("its steps take no time")
    except InputError as error:
        causes = "; ".join([str(error), *(note for note in notes[:3] if note not in str(error))])
        raise InputError(causes if causes.startswith(str(path)) else f"{path}: {causes}") from None
    return measurement


def _measure(path: Path, notes: list[str], progress: streams.Progress | None) -> Measurement:
    if path.is_dir():
        ranks, _ = find_ranks(path, notes)
        if isinstance(ranks, megatron.MegatronRanks):
            return scopes.measure(ranks.events(progress), ranks.durations_s, notes)
        return kernels.measure(ranks.events(progress), ranks.top, notes)
    if megatron.is_rank_file(path):
        raise InputError("the trace of a single rank; merge its folder with `planner trace merge`")
    if chrome.is_array(streams.head(path)):
        return scopes.measure(chrome.events(path, notes, progress), (), notes)
    top = chrome.header(path)
    if top is None:
        raise InputError("not a Chrome trace: it is neither an array of events nor an object with traceEvents")
    if profiler.MERGED_KEY in top:
        return kernels.measure(chrome.events(path, notes, progress), top, notes)
    if "iteration" in chrome.arguments(next(chrome.events(path, []), {})):  # as a viewer saves a bare array
        return scopes.measure(chrome.events(path, notes, progress), (), notes)
    single = profiler.ProfilerRanks({path: top}, notes)
    return kernels.measure(single.events(progress), single.top, notes)


def by_pipeline_rank(measurement: Measurement, strategy: Strategy, micro_batches: int) -> dict[int, list[MeasuredRank]]:
    """The measured ranks on each pipeline rank, or an InputError if the trace is of another layout."""
    world = max(measurement.world_size or 0, len(measurement.ranks))
    if world > strategy.gpus or (measurement.world_size or 0) not in (0, 1, strategy.gpus):
        raise InputError(f"the trace is of {world} ranks, but the plan has {strategy.gpus} GPUs; give the run's plan")
    groups: dict[int, list[MeasuredRank]] = {}
    for rank in measurement.ranks:
        if measurement.format == "profiler":  # every supported framework numbers the pipeline outermost
            place = rank.number // (strategy.gpus // strategy.pp)
        else:
            place = rank.number % strategy.pp if rank.pipeline_rank is None else rank.pipeline_rank
        if place >= strategy.pp:
            raise InputError(f"the trace has pipeline rank {place}, but the plan has pp {strategy.pp}; give --pp")
        if rank.forward_passes not in (0, micro_batches * strategy.vpp):
            raise InputError(
                f"{rank.name} runs {rank.forward_passes} forward passes a step, but the plan has {micro_batches} "
                f"micro-batches x vpp {strategy.vpp}; check --global-batch, --micro-batch and --vpp"
            )
        groups.setdefault(place, []).append(rank)
    return dict(sorted(groups.items()))
