"""Megatron's flags as words: from a command line, a plain file of flags, or the JSON that `export` prints."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planner.frameworks.megatron.read_arguments import from_arguments
from planner.inputs.accounting import listed
from planner.inputs.merging import amended
from planner.inputs.reading import DATA_SUFFIXES, Reading, Source
from planner.inputs.settings import UnknownAfterFlag
from planner.inputs.shell.values import known_part, origin, unknown
from planner.inputs.stages import one_or_each, stage_count
from simulator.errors import InputError
from simulator.soundness import even_split

MAX_FLAG_BYTES = 2**18
MAX_RANKS = 128  # that have flags of their own
# A command with one of these is Megatron's.
TELLING = {
    "num_layers",
    "hidden_size",
    "micro_batch_size",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
}
_TELLING_IN_A_DUMP = {"num_layers", "hidden_size", "micro_batch_size", "tensor_model_parallel_size"}
_TELLING_IN_SWIFTS_YAML = {"tuner_type", "train_type", "split_dataset_ratio", "dataset_num_proc", "mcore_model"}
_KEYS_BESIDE_A_LIST = {"args", "args_by_pipeline_rank", "world_size", "env", "warnings"}
_KEYS_BESIDE_A_MAP = {"MODEL_ARGS", "ENV_VARS", "TEST_TYPE", "METRICS", "MODE", "BEFORE_SCRIPT", "AFTER_SCRIPT"}


def read_text(source: Source) -> Reading | None:
    """A file whose first word is a flag."""
    if source.suffix in DATA_SUFFIXES:
        return None
    lines = [line for line in source.text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    if not lines or not re.match(r"""\s*["']?--[a-z]""", lines[0]):
        return None
    if len(source.text) > MAX_FLAG_BYTES:
        raise InputError(f"larger than the limit of {MAX_FLAG_BYTES // 1024} KiB for a file of flags")
    try:
        words = shlex.split(re.sub(r"(?m)\\[ \t]*$", " ", "\n".join(lines)), comments=True)
    except ValueError as error:
        raise InputError(f"cannot be read as flags: {str(error).lower()}") from None
    return from_arguments(arguments_of([_with_unknowns(word) for word in words]))


def read_data(source: Source) -> Reading | None:
    """`{"args": [...]}`, the `MODEL_ARGS` map of Megatron's own test configs, or arguments by name at top level."""
    if any(str(key).startswith("--") for key in source.keys_at("MODEL_ARGS")):
        arguments = _arguments_of_map(source.data["MODEL_ARGS"]) | _from_environment(source, "ENV_VARS")
        return _with_other_keys(from_arguments(arguments), source, _KEYS_BESIDE_A_MAP)
    if source.keys_at() >= _TELLING_IN_A_DUMP:
        return from_arguments(source.data, str)
    if source.keys_at() >= {"model", "micro_batch_size"} and source.keys_at() & _TELLING_IN_SWIFTS_YAML:
        return from_arguments({**source.data, "program": "megatron sft"})
    if not _holds_a_list_of_flags(source):
        return None
    shared = source.data["args"]
    by_rank = source.data.get("args_by_pipeline_rank") or [[]]
    if not isinstance(by_rank, list) or not all(isinstance(words, list) for words in (shared, *by_rank)):
        raise InputError("args and each entry of args_by_pipeline_rank should be lists of words")
    common = arguments_of(list(map(str, shared))) | {"world_size": source.data.get("world_size")}
    common |= _from_environment(source, "env")
    reading = from_ranks([common | arguments_of(list(map(str, own))) for own in by_rank])
    return _with_other_keys(reading, source, _KEYS_BESIDE_A_LIST)


def _holds_a_list_of_flags(source: Source) -> bool:
    """Many files have an `args`, such as a debugger's or a container's."""
    if "args" not in source.keys_at():
        return False
    if source.keys_at() <= _KEYS_BESIDE_A_LIST:
        return True
    words = source.data["args"]
    return isinstance(words, list) and bool(arguments_of(list(map(str, words))).keys() & TELLING)


def has_expandable_segments(environment: Mapping[Any, Any]) -> bool | None:
    """None if the environment does not configure PyTorch's allocator."""
    stated = [str(value) for name, value in environment.items() if str(name).endswith("ALLOC_CONF")]
    return "expandable_segments:true" in stated[0].lower() if stated else None


def _from_environment(source: Source, key: str) -> dict[str, Any]:
    environment = source.data[key] if source.keys_at(key) else {}
    return {"expandable_segments": has_expandable_segments(environment)}


def _with_other_keys(reading: Reading, source: Source, known: set[str]) -> Reading:
    others = sorted(str(key)[:60] for key in source.keys_at() - known)
    if not others:
        return reading
    return amended(reading, Reading({}, [f"unknown beside Megatron's flags, and left out: {listed(others)}"]))


def _arguments_of_map(flags: Mapping[Any, Any]) -> dict[str, Any]:
    words = []
    for flag, value in flags.items():
        if value is None or value is False:  # by identity, as 0 and 0.0 are values
            continue
        words.append(str(flag))
        if value is not True:
            words.append(str(value))
    return arguments_of([_with_unknowns(word) for word in words])


def _with_unknowns(word: str) -> str:
    return re.sub(r"\$(\{[^}]*}?|\w+|\(.*)", lambda variable: unknown(variable[0]), word)


def arguments_of(words: Sequence[str]) -> dict[str, Any]:
    """Flags and their values, as argparse groups them. A later flag replaces an earlier one."""
    grouped: dict[str, list[str]] = {}
    values: list[str] = []
    for word in filter(None, map(str.strip, words)):
        if flag := re.fullmatch(r"--([^\s=]+)(?:[\s=]\s*(.*))?", word, re.S):  # one word may hold both
            grouped[known_part(flag[1]).replace("-", "_")] = values = [flag[2]] if flag[2] else []
        elif word != "#":
            values.append(word)
    return {name: _value(values) for name, values in grouped.items()}


def _value(words: list[str]) -> Any:
    if words and (cause := origin(words[0])):
        return UnknownAfterFlag(f"comes from {cause}")
    known = [word for word in words if not origin(word)]  # the others are most likely further flags
    if not known:
        return True
    return known[0] if len(known) == 1 else known


def from_ranks(by_rank: Sequence[Mapping[str, Any]]) -> Reading:
    """One run whose pipeline ranks have their own recompute flags."""
    if len(by_rank) > MAX_RANKS:
        raise InputError(f"more than the limit of {MAX_RANKS} pipeline ranks have flags of their own")
    readings = [from_arguments(arguments) for arguments in by_rank]
    first = readings[0]
    if len(readings) == 1:
        return first
    strategy = first.values["strategy"]
    layers = first.values.get("model", {}).get("layers")
    if len(readings) != strategy.get("pp") or not layers or "vpp" not in strategy:
        raise InputError(
            f"{len(readings)} ranks have their own flags, which needs that many pipeline ranks and a model"
        )
    if lacking := {key: why for rank in readings for key, why in rank.unknown.items() if ".recompute" in key}:
        return replace(first, unknown=first.unknown | lacking, refine=None)
    strategies = [rank.values["strategy"] for rank in readings]
    sizes = strategy.get("layers_per_stage") or even_split(layers, stage_count(len(readings), strategy["vpp"]))
    counts = [_recomputed(strategies[stage % len(readings)], stage, size) for stage, size in enumerate(sizes)]
    modules = sorted({name for rank in strategies for name in rank["recompute_modules"]})
    recompute = Reading({"strategy": {"recompute_layers": one_or_each(counts), "recompute_modules": modules}})
    for rank in readings[1:]:
        recompute.notes += [note for note in rank.notes if note not in first.notes]
        recompute.doubts += rank.doubts
    return amended(first, recompute)


def _recomputed(strategy: Mapping[str, Any], stage: int, size: int) -> int:
    count = strategy["recompute_layers"]
    if count == "all":
        return size
    return min(size, int(count[stage] if isinstance(count, list) else count))
