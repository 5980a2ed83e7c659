"""A command with Megatron's flags, whatever its program is called."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from planner.frameworks.deepspeed import read_config as deepspeed
from planner.frameworks.megatron.read_arguments import from_arguments
from planner.frameworks.megatron.read_flags import MAX_RANKS, TELLING, arguments_of, from_ranks
from planner.frameworks.megatron.read_strategy import has_deepspeeds_bf16_pipeline
from planner.frameworks.scripts.command import Command, CommandReader
from planner.frameworks.scripts.program import program_index, program_name
from planner.inputs.merging import amended
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings
from simulator.errors import InputError

_ASCEND = re.compile(r"(?m)^(export )?(NPUS_PER_NODE|HCCL_\w+|PYTORCH_NPU_\w+)=")
_ALLOCATOR = re.compile(r"PYTORCH_(CUDA_|NPU_|HIP_)?ALLOC_CONF")
_SWIFT = re.compile(r"megatron (sft|pt|rlhf)$")
_EXPORTED_RANK = re.compile(r"(?m)^# Pipeline rank \d+ adds: ([\w -]*)$")  # as `planner export` writes it


def _arguments(command: Command) -> dict[str, Any]:
    arguments = dict(command.arguments)
    if _ASCEND.search(command.script.text):
        arguments["on_ascend"] = True
    for name, value in command.environment.items():
        if _ALLOCATOR.fullmatch(name) and isinstance(value, str):
            arguments["expandable_segments"] = "expandable_segments:true" in value.lower().replace(" ", "")
    return arguments


def read(command: Command) -> Reading:
    arguments = _arguments(command)
    if added := _EXPORTED_RANK.findall(command.script.text):
        reading = from_ranks([arguments | arguments_of(shlex.split(own)) for own in added[: MAX_RANKS + 1]])
    else:
        reading = _with_each_ranks_recompute(from_arguments(arguments), command)
    if "deepspeed_config" in arguments:
        sharding = _deepspeed_sharding(command)
        strategy = sharding.values.get("strategy", {})
        if strategy.get("zero") == 0 and has_deepspeeds_bf16_pipeline(Settings(arguments)):
            strategy["zero"] = 1
        return amended(reading, sharding)
    return reading


def _with_each_ranks_recompute(reading: Reading, command: Command) -> Reading:
    """Where recompute depends on $RANK or $NODE_RANK, the script is followed once for each pipeline rank."""
    if "strategy.recompute_layers" not in reading.unknown or "RANK" not in command.script.text:
        return reading
    pp = reading.values["strategy"].get("pp", 1)
    cluster = reading.values.get("cluster", {})
    gpus = cluster.get("gpus")
    if not gpus or not 1 < pp <= MAX_RANKS:
        return reading
    per_node = cluster.get("gpus_per_node", gpus)
    by_rank = []
    for first_rank in range(0, gpus, gpus // pp):
        place = {"RANK": str(first_rank), "NODE_RANK": str(first_rank // per_node)}
        by_rank.append(_arguments(command.with_environment(place)))
    return from_ranks(by_rank)


def _deepspeed_sharding(command: Command) -> Reading:
    names = [] if isinstance(command.config_names, Unknown) else command.config_names
    for name in names:
        source = command.config(name) if name.endswith(".json") else None
        try:
            if source and deepspeed.read(source):
                return deepspeed.sharding(source.data)
        except InputError as error:
            return Reading({}, [f"the DeepSpeed config was left out: {error}"])
    return Reading({}, ["the DeepSpeed config was not found, so only the flags are read"])


def _trains(words: Sequence[str]) -> bool:
    """A line that only converts a checkpoint or prepares data has no batch."""
    if _SWIFT.search(program_name(words[program_index(words) :])):
        return True
    return "micro_batch_size" in arguments_of(words)


def _has_telling_flag(words: Sequence[str]) -> bool:
    return bool(arguments_of(words).keys() & TELLING)


TRAINING = CommandReader(_trains, read)
ANY = CommandReader(_has_telling_flag, read)
