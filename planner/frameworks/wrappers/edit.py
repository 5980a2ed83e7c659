"""A plan in the commands and configs of the programs that wrap Megatron. Each has Megatron's settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from planner.frameworks.editing.dialect import ABSENT, RECOMPUTE, STAGES, Dialect, Values, Written
from planner.frameworks.megatron.edit_flags import CHUNKS, LAYERS_A_CHUNK, TOPICS, megatron_flags
from planner.frameworks.writing.target import Run

# These are on in ms-swift and in Primus's presets, so leaving them out would not turn them off.
_ON_UNLESS_STATED = (
    "--use-distributed-optimizer --sequence-parallel --cross-entropy-loss-fusion --overlap-grad-reduce "
    "--overlap-param-gather"
)
_PRIMUS_TRAINERS = ("pre_trainer", "post_trainer", "sft_trainer")
_NOT_IN_SWIFT = ("--transformer-impl", "--no-create-attention-mask-in-dataloader", "--ckpt-format", CHUNKS)


def _key(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _sizes(run: Run) -> tuple[int, int]:
    """Nodes, and GPUs on each."""
    cluster = run.scenario.cluster
    per_node = min(cluster.gpus, cluster.gpus_per_node)
    return cluster.gpus // per_node, per_node


def _swift(run: Run, written: Written) -> Values:
    """ms-swift spells Megatron's flags with underscores, and gives each switch a value."""
    flags = megatron_flags(run, written)
    flags.pop(LAYERS_A_CHUNK, None)
    is_interleaved = run.strategy.vpp > 1 and not flags.get("--pipeline-model-parallel-layout")
    flags["--virtual-pipeline-model-parallel-size"] = is_interleaved and run.strategy.vpp
    flags["--packing-length" if written.has("--packing-length") else "--max-length"] = flags.pop("--seq-length")
    flags["--recompute-granularity"] = flags["--recompute-granularity"] or "none"  # its default is selective
    values = {name: value for name, value in flags.items() if name.startswith("$")}
    for flag, value in flags.items():
        if flag.startswith("--") and flag not in _NOT_IN_SWIFT:
            is_stated = value is True or (value is False and flag in _ON_UNLESS_STATED.split())
            values[f"--{_key(flag)}"] = str(value).lower() if is_stated else value
    return values


def _is_swift(written: Written) -> bool:
    program = str(written.values.get("program", ""))
    return written.framework == "megatron" and ("swift" in program or program.startswith("megatron "))


def _slime(run: Run, written: Written) -> Values:
    """slime always shards the optimizer, and takes its size from its own flags."""
    flags = megatron_flags(run, written)
    del flags["--use-distributed-optimizer"]
    if written.has("--use-dynamic-batch-size"):  # a micro-batch is then a number of tokens on each rank
        del flags["--micro-batch-size"]
        flags["--max-tokens-per-gpu"] = flags.pop("--seq-length") // run.strategy.cp
    nodes, per_node = _sizes(run)
    return flags | {"--actor-num-nodes": nodes, "--actor-num-gpus-per-node": per_node}


def _sections(data: Any, path: str) -> Iterator[str]:
    """The dotted names of a section and of all that lie in it."""
    if isinstance(data, Mapping):
        yield path
        for key, value in data.items():
            yield from _sections(value, f"{path}.{key}")


def _as_keys(run: Run, written: Written, home: str, others: list[str], stated_off: str = "") -> Values:
    """Megatron's flags as keys. Each stays in the section that has it, and a new one goes to `home`."""
    sections = [name for top in (home, *others) for name in _sections(written.get(top), top)]
    present = {key: value for section in sections for key, value in written.get(section).items()}
    flags = megatron_flags(run, Written(written.framework, present))
    rivals = {flag: None for names in TOPICS.values() for flag in names.split() if flag != "--num-layers"}
    values = {name: value for name, value in flags.items() if name.startswith("$")}
    for flag, value in (rivals | flags).items():
        if not flag.startswith("--"):
            continue
        key = _key(flag)
        if value is None or value is False:
            value = False if present.get(key) is True or flag in stated_off.split() else ABSENT
        section = next((section for section in sections if key in written.get(section)), home)
        values[f"{section}.{key}"] = list(value) if isinstance(value, tuple) else value
    return values


def _keyed_topics(*homes: str) -> dict[str, str]:
    """Only what decides the stages and the recompute has rivals to clear in a config."""
    return {
        keys: " ".join(f"{home}.{_key(flag)}" for home in homes for flag in flags.split())
        for keys, flags in TOPICS.items()
        if keys in (STAGES, RECOMPUTE)
    }


def _flagscale(prefix: str) -> Dialect:
    home = f"{prefix}system"

    def settings(run: Run, written: Written) -> Values:
        values = _as_keys(run, written, home, [f"{prefix}model", f"{prefix}data"])
        if written.has("experiment.runner.nproc_per_node"):
            values["experiment.runner.nnodes"], values["experiment.runner.nproc_per_node"] = _sizes(run)
        return values

    def recognises(written: Written) -> bool:
        return written.framework == "megatron" and written.has(home) and written.has(f"{prefix}model")

    return Dialect(recognises, settings, "megatron", _keyed_topics(home, f"{home}.recompute"))


def _primus_overrides(written: Written) -> str | None:
    trainers = (name for name in _PRIMUS_TRAINERS if written.get(f"modules.{name}.framework") == "megatron")
    return next((f"modules.{name}.overrides" for name in trainers), None)


def _primus(run: Run, written: Written) -> Values:
    return _as_keys(run, written, str(_primus_overrides(written)), [], _ON_UNLESS_STATED)


_SWIFT_TOPICS = {keys: " ".join(f"--{_key(flag)}" for flag in flags.split()) for keys, flags in TOPICS.items()}
SWIFT = Dialect(_is_swift, _swift, topics=_SWIFT_TOPICS)
SLIME = Dialect(lambda written: written.has("--actor-num-nodes", "--rollout-batch-size"), _slime, topics=TOPICS)
FLAGSCALE = _flagscale("")
FLAGSCALE_EXPERIMENT = _flagscale("train.")
PRIMUS = Dialect(
    lambda written: _primus_overrides(written) is not None,
    _primus,
    "megatron",
    _keyed_topics(*(f"modules.{name}.overrides" for name in _PRIMUS_TRAINERS)),
)
