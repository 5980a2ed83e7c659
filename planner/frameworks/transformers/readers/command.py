"""A launch script's command that fine-tunes: a tool's own program, or any script with the Trainer's flags."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from planner.frameworks.scripts.command import Command, CommandReader
from planner.frameworks.scripts.program import program_index
from planner.frameworks.transformers.readers.file import reader_of, tool_of
from planner.frameworks.transformers.readers.place import Place, read_twice
from planner.inputs.merging import amended
from planner.inputs.reading import DATA_SUFFIXES, Reading, Source, Unknown
from planner.inputs.settings import Settings
from simulator.errors import InputError

_PROGRAMS = {
    "llama-factory": r"(llamafactory-cli|lmf) train\b|llamafactory[./](launcher|cli)\b",
    "axolotl": r"axolotl train\b|axolotl[./]cli[./]train\b",
    "ms-swift": r"swift (sft|pt|rlhf)\b|swift[./]cli[./](sft|pt|rlhf)\b",
    "trl": r"trl (sft|dpo|kto|reward|grpo|rloo)\b|trl[./]scripts[./]\w+",
}
_TRAINER_FLAG = re.compile(r"--(per[-_]device[-_]train[-_]batch[-_]size|num[-_]train[-_]epochs|use[-_]peft)\b")
_METHOD = re.compile(r"(?<![a-z])(online_dpo|nash_md|sft|dpo|kto|orpo|cpo|reward|grpo|rloo|ppo|xpo)(?![a-z])")
# What the command line says of the launch, and not of the training.
_LAUNCH_ARGUMENTS = {"program", "world_size", "nproc_per_node", "nnodes", "num_processes", "num_machines", "launcher"}
_LAUNCH_ARGUMENTS |= {"machine_rank", "main_process_ip", "main_process_port", "config_file", "config"}
_ACCELERATE_OPTION = re.compile(
    r"(fsdp|parallelism_config|deepspeed|dynamo|offload|zero3?)_\w+|use_(fsdp|deepspeed)"
    r"|mixed_precision|num_processes|num_machines"
)
_TRL_PROFILE = re.compile(r"single_gpu|multi_gpu|fsdp[12]|zero[123]")
_TRL_PROFILE_GPUS = 8


class Parts(NamedTuple):
    """Where a command keeps its settings."""

    tool: str
    flags: dict[str, Any]  # on the command line; they overrule the file
    file: Source | None  # the tool's own config
    accelerate: Source | None  # Accelerate's


def _named_tool(words: Sequence[str]) -> str | None:
    start = " ".join(words[program_index(words) :][:2])
    return next((tool for tool, program in _PROGRAMS.items() if re.match(rf"(\S*/)?({program})", start)), None)


def claims(words: Sequence[str]) -> bool:
    if _named_tool(words):
        return True
    if re.match(r"(\S*/)?(megatron|swift|llamafactory-cli|lmf|axolotl|trl)$", words[program_index(words)]):
        return False  # their other commands, or ms-swift's Megatron back end
    launches_with_config = "launch" in words and any(word.startswith("--config_file") for word in words)
    return launches_with_config or any(_TRAINER_FLAG.match(word) for word in words)


def parts_of(command: Command) -> Parts:
    flags = {name: value for name, value in command.arguments.items() if name not in _LAUNCH_ARGUMENTS}
    for name in [name for name in flags if name.startswith("no_") and flags[name] is True and name != "no_cuda"]:
        flags[name.removeprefix("no_")] = not flags.pop(name)
    file = _own_config(command, flags)
    tool = _named_tool(command.words) or tool_of({*flags, *(file.keys_at() if file else ())}) or "trl"
    if tool == "llama-factory" and file:
        flags = {**command.overrides}
    return Parts(tool, flags, file, _accelerate_config(command, flags if tool == "trl" else {}))


def _own_config(command: Command, flags: Mapping[str, Any]) -> Source | None:
    """The file that follows the program, or TRL's --config."""
    own_words = command.words[program_index(command.words) + 1 :]
    positional = [word for word in own_words[:2] if word.endswith(DATA_SUFFIXES) and not own_words[0].startswith("-")]
    name = command.arguments.get("config") or next((word for word in positional if "=" not in word), None)
    needs_one = _named_tool(command.words) in ("llama-factory", "axolotl") and "model_name_or_path" not in flags
    if name is None and not needs_one:
        return None
    if not isinstance(name, str) or "$" in name:
        raise InputError("only running the script would say which config it trains with; give that file, or --arg")
    if (source := command.config(name)) is None:
        raise InputError(f"the script names {name}, which was not found; put it beside the script")
    if not isinstance(source.data, Mapping):
        raise InputError(f"{name}: expected keys and values")
    return source


def _accelerate_name(command: Command, flags: Mapping[str, Any]) -> Any:
    name = command.launcher.get("config_file") or command.arguments.get("config_file")
    if _named_tool(command.words) == "trl":  # its command gives the Trainer's flag of this name another meaning
        return flags.get("accelerate_config", name)
    return name


def _accelerate_config(command: Command, flags: Mapping[str, Any]) -> Source | None:
    name = _accelerate_name(command, flags)
    if not isinstance(name, str):
        return None
    source = command.config(name)
    if source is None and _TRL_PROFILE.fullmatch(name):
        source = Source.of_text(f"{name}.yaml", "")
        source.data = _trl_profile(name)
    return source


def _trl_profile(name: str) -> dict[str, Any]:
    """The configs of Accelerate that TRL ships."""
    config: dict[str, Any] = {"distributed_type": "MULTI_GPU", "num_processes": _TRL_PROFILE_GPUS}
    if name == "single_gpu":
        return {"distributed_type": "NO"}
    if name.startswith("zero"):
        return config | {"distributed_type": "DEEPSPEED", "zero_stage": int(name[-1])}
    if name.startswith("fsdp"):
        return config | {"distributed_type": "FSDP", "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    return config


def _launcher(command: Command, parts: Parts) -> Settings | None:
    from planner.frameworks.transformers.readers.accelerate import launcher_settings

    options = {}
    if str(command.environment.get("ACCELERATE_USE_PARALLELISM_CONFIG")).lower() == "true":
        mesh = [name for name in command.environment if name.startswith("PARALLELISM_CONFIG_")]
        options = {name.lower(): command.environment[name] for name in mesh}
    options |= {name: value for name, value in command.launcher.items() if _ACCELERATE_OPTION.fullmatch(name)}
    # `trl` and `axolotl` pass these on to Accelerate.
    options |= {name: value for name, value in command.arguments.items() if name in ("num_processes", "num_machines")}
    if not options and parts.accelerate is None:
        return None
    return launcher_settings(parts.accelerate.data if parts.accelerate else {}, options)


def _cluster(command: Command, tool: str) -> Reading:
    """Plain `python` starts one process, and so does `swift` without NPROC_PER_NODE."""
    cluster = command.cluster()
    launchers = command.words[: program_index(command.words)]
    is_plain = all(re.search(r"python[\d.]*$|^-|=", word) for word in launchers)
    starts_its_own = _named_tool(command.words) in ("llama-factory", "axolotl", "trl")
    if not cluster.values and not cluster.unknown and is_plain and not starts_its_own:
        cluster.values["cluster"] = {"gpus": 1}
        if "," in str(command.environment.get("CUDA_VISIBLE_DEVICES", "")):
            cluster.notes.append(f"one process on several GPUs is planned as one GPU; {tool} may spread the model")
    return cluster


def read(command: Command) -> Reading:
    parts = parts_of(command)
    values = {**(parts.file.data if parts.file else {}), **parts.flags}
    if _named_tool(command.words) == "trl":
        values.pop("accelerate_config", None)
    keys = set(values)

    def spell(name: str) -> str:
        is_flag = name.partition(".")[0] in parts.flags or parts.file is None
        return f"--{name}" if is_flag and not (parts.tool == "llama-factory" and parts.file) else name

    reader = reader_of(parts.tool)
    program = str(command.arguments.get("program", ""))
    if parts.tool == "trl":
        method = _METHOD.search(program.rpartition("/")[2].lower())
        reader = partial(reader, method=method[1] if method else "", is_trl=_named_tool(command.words) == "trl")
    if parts.tool == "ms-swift" and "rlhf" in program and "rlhf_type" not in keys:
        values["rlhf_type"] = "dpo"

    place = Place(command.script.path, command.config, _launcher(command, parts), _cluster(command, program))
    if _named_tool(command.words) or tool_of(keys) or any(map(_TRAINER_FLAG.match, command.words)):
        reading = read_twice(partial(reader, Settings(values, spell)), place)
    else:
        from planner.frameworks.transformers.readers.accelerate import read_alone

        note = f"{program} has none of the Trainer's flags, so only Accelerate's settings are read"
        reading = amended(read_twice(read_alone, place), Reading({}, [note], doubts=[program]))
    name = _accelerate_name(command, parts.flags)
    if name is None or parts.accelerate:
        return reading
    why = f"Accelerate's config {name}" if isinstance(name, Unknown) else f"Accelerate's config {name} was not found"
    return amended(reading, Reading({}, [f"{why}, so its sharding is left out"], doubts=["--config_file"]))


READER = CommandReader(claims, read)
