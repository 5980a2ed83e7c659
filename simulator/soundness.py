"""The arithmetic that any strategy must satisfy, whatever the framework."""

from simulator.errors import InputError
from simulator.scenario import Scenario
from simulator.schedules import SCHEDULES
from simulator.spec import Model, Strategy
from simulator.spec.record import MAX_LAYERS, MAX_MICRO_BATCHES, suggest


def even_split(layers: int, stages: int) -> tuple[int, ...]:
    """As even as can be. The ends, which hold the embedding and the head, are the first to go short."""
    size, spare = divmod(layers, stages)
    sizes = [size] * stages
    first_served = [*range(stages - 2, -1, -1), stages - 1]
    for stage in first_served[:spare]:
        sizes[stage] += 1
    return tuple(sizes)


def _all_on_first(layers: int, stages: int) -> tuple[int, ...]:
    return (layers,) + (0,) * (stages - 1)


def default_split(model: Model, stages: int) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The language model's layers on each stage, and the sub-models'."""
    if not model.encoders:
        return even_split(model.layers, stages), None
    if any(encoder.kind != "text" for encoder in model.encoders):  # launchers keep a vision tower on the first stage
        return even_split(model.layers, stages), _all_on_first(model.encoder_layers, stages)
    # An encoder-decoder is one stack of like layers.
    own = []
    ahead = []
    left = model.encoder_layers
    for size in even_split(model.encoder_layers + model.layers, stages):
        ahead.append(min(size, left))
        own.append(size - ahead[-1])
        left -= ahead[-1]
    return tuple(own), tuple(ahead)


def check_job(scenario: Scenario) -> None:
    job = scenario.job
    device = scenario.device
    if job.precision == "fp8" and not device.fp8_tflops:
        raise InputError(f"{device.name} has no fp8; use --precision {'bf16' if device.has_bf16 else 'fp16'}")
    if scenario.model.traced and not scenario.framework.hugging_face:
        raise InputError(
            "this model is known only from a trace of transformers' code; "
            "give --framework transformers or transformers-deepspeed"
        )
    if job.precision == "bf16" and not device.has_bf16:
        raise InputError(f"{device.name} has no bf16; use --precision fp16")


def checked_strategy(scenario: Scenario, strategy: Strategy) -> Strategy:
    """The strategy with its layer split written out, or an InputError that says why it is impossible."""
    check_job(scenario)
    _check_degrees(scenario, strategy)
    model = scenario.model
    stages = strategy.stages
    if strategy.layers_per_stage is None and strategy.encoder_layers_per_stage is None:
        own, ahead = default_split(model, stages)
        strategy = strategy.replace(layers_per_stage=own, encoder_layers_per_stage=ahead)
    if strategy.layers_per_stage is None:
        strategy = strategy.replace(layers_per_stage=even_split(model.layers, stages))
    if model.encoders and strategy.encoder_layers_per_stage is None:
        strategy = strategy.replace(encoder_layers_per_stage=_all_on_first(model.encoder_layers, stages))
    totals = {"layers_per_stage": model.layers, "encoder_layers_per_stage": model.encoder_layers}
    for name in (*totals, "recompute_layers"):
        counts = getattr(strategy, name)
        if isinstance(counts, tuple) and len(counts) != stages:
            raise InputError(f"{name} has {len(counts)} entries, but pp x vpp is {stages} stages")
        if counts is not None and name in totals and sum(counts) != totals[name]:
            raise InputError(f"{name} adds up to {sum(counts)}, but the model has {totals[name]} such layers")
    if model.encoders and strategy.layers_per_stage and strategy.encoder_layers_per_stage:
        begins = next(stage for stage, count in enumerate(strategy.layers_per_stage) if count)
        if any(strategy.encoder_layers_per_stage[begins + 1 :]):
            raise InputError("encoder_layers_per_stage puts sub-model layers after the language model's first layer")
    return strategy


def _check_degrees(scenario: Scenario, s: Strategy) -> None:
    gpus = scenario.cluster.gpus
    batch = scenario.job.global_batch
    moe = scenario.model.moe
    if s.schedule not in SCHEDULES:
        raise InputError(f"unknown schedule {s.schedule!r}; {suggest(s.schedule, SCHEDULES)}")
    if (chunks := SCHEDULES[s.schedule].chunks) not in (None, s.vpp):
        raise InputError(f"the {s.schedule} schedule needs vpp {chunks}, not {s.vpp}")
    if s.stages > MAX_LAYERS:
        raise InputError(f"pp x vpp is {s.stages} stages, above the limit of {MAX_LAYERS}")
    if gpus % (s.tp * s.pp * s.cp):
        raise InputError(f"tp {s.tp} x pp {s.pp} x cp {s.cp} = {s.tp * s.pp * s.cp} does not divide the {gpus} GPUs")
    if s.gpus != gpus:
        raise InputError(f"tp {s.tp} x pp {s.pp} x dp {s.dp} x cp {s.cp} is {s.gpus} GPUs, but the cluster has {gpus}")
    if batch % (step := s.dp * s.micro_batch):
        nearest = " or ".join(str(size) for size in (batch // step * step, batch // step * step + step) if size)
        raise InputError(
            f"dp {s.dp} x micro_batch {s.micro_batch} does not divide global_batch {batch}; {nearest} would work"
        )
    if batch // step > MAX_MICRO_BATCHES:
        raise InputError(f"{batch // step:,} micro-batches a step pass the limit of {MAX_MICRO_BATCHES:,}")
    if moe is None and s.ep > 1:
        raise InputError(f"ep {s.ep} needs a model with experts")
    if moe and moe.experts % s.ep:
        raise InputError(f"ep {s.ep} does not divide the {moe.experts} experts")
    if moe and gpus % (s.ep * s.etp * s.pp):
        raise InputError(f"ep {s.ep} x etp {s.etp} x pp {s.pp} does not divide the {gpus} GPUs")
    if s.zero_group and (s.dp * s.cp) % s.zero_group:
        raise InputError(f"zero_group {s.zero_group} does not divide dp x cp = {s.dp * s.cp}")
