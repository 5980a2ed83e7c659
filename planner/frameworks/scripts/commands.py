"""From the commands that a script would start to a reading."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from planner.frameworks.deepspeed import read_config as deepspeed
from planner.frameworks.megatron.read_arguments import from_arguments
from planner.frameworks.megatron.read_flags import MAX_RANKS, TELLING, arguments_of, from_ranks
from planner.frameworks.scripts.launch_size import directives, launch_size, slurm_variables
from planner.inputs.formats import config_readers, first_reading
from planner.inputs.merging import amended, merge
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import Settings, UnknownAfterFlag
from planner.inputs.shell.branches import ways
from planner.inputs.shell.interpreter import Shell, beside
from planner.inputs.shell.values import known_part, origin, shown
from planner.inputs.shell.words import Budget, Value
from simulator.errors import InputError

_CONFIG = re.compile(r"(?:^|=)([^=]+\.(?:toml|ya?ml|json))$")
_ASCEND = re.compile(r"(?m)^(export )?(NPUS_PER_NODE|HCCL_\w+|PYTORCH_NPU_\w+)=")
_OVERRIDE = re.compile(r"[+]{0,2}(\w+(?:\.\w+)+)=(.*)", re.S)


def read_script(source: Source) -> Reading:
    slurm, budget = directives(source.text), Budget()

    def follow(variables: dict[str, Value]) -> tuple[dict[str, Any], list[tuple[str, Shell, list[list[str]]]]]:
        for find in (_megatron_commands, _config_commands, _flag_variables):
            if found := list(ways(source.text, source.path, slurm_variables(slurm) | variables, budget, find)):
                runs = [
                    (why if words is commands[0] else "", _arguments(words) | launch_size(words, slurm))
                    for why, _, commands in found
                    for words in commands
                ]
                return _agreed(runs) | {"on_ascend": bool(_ASCEND.search(source.text)) or None}, found
        raise InputError("no command in the script has Megatron's flags or names a launcher's config file")

    arguments, found = follow({})
    _, shell, (words, *_) = found[0]
    if not arguments.keys() & TELLING:
        reading = _from_config(shell, words, arguments)
    else:
        reading = from_arguments(arguments)
        pp, world = reading.values["strategy"].get("pp", 1), reading.values.get("cluster", {}).get("gpus")
        if added := re.findall(r"(?m)^# Pipeline rank \d+ adds: ([\w -]*)$", source.text):  # as `export` writes
            reading = from_ranks([arguments | arguments_of(shlex.split(own)) for own in added[: MAX_RANKS + 1]])
        elif "strategy.recompute_layers" in reading.unknown and world and 1 < pp <= MAX_RANKS and "RANK" in source.text:
            per_node = reading.values["cluster"].get("gpus_per_node", world)
            firsts = range(0, world, world // pp)
            reading = from_ranks([follow({"RANK": str(at), "NODE_RANK": str(at // per_node)})[0] for at in firsts])
        reading = _with_deepspeed_config(reading, shell, arguments)
    notes = [*shell.notes, *_assumptions(shell, words)]
    return amended(reading, Reading({}, notes))


def _megatron_commands(shell: Shell) -> list[list[str]]:
    """Where some commands train, those that only convert a checkpoint or prepare data are left out."""
    commands = [(words, arguments_of(words).keys()) for words in shell.commands]
    training = [words for words, flags in commands if "micro_batch_size" in flags]
    return training or [words for words, flags in commands if flags & TELLING]


def _config_commands(shell: Shell) -> list[list[str]]:
    def launches(words: list[str]) -> bool:
        return any(re.search(r"(\.py|\.sh|torchrun|msrun|deepspeed|accelerate|-cli)$", word) for word in words)

    configured = [words for words in shell.commands if any(_CONFIG.search(x) or _OVERRIDE.match(x) for x in words)]
    return list(filter(launches, configured))[-1:]


def _flag_variables(shell: Shell) -> list[list[str]]:
    """A script that starts nothing may be meant for another to source."""
    words: list[str] = []
    for value in shell.variables.values():
        own = value.split() if isinstance(value, str) else list(value.values())
        words += own if own and own[0].startswith("--") else []
    return [words] if arguments_of(words).keys() & TELLING else []


def _arguments(words: list[str]) -> dict[str, Any]:
    """Flags, Hydra's `a.b=c` overrides, and under "" the config files that are named."""
    overrides = {found[1]: found[2] for word in words if (found := _OVERRIDE.fullmatch(word))}
    flags = arguments_of([word for word in words if not _OVERRIDE.fullmatch(word)])
    flags |= {
        key: Unknown(f"comes from {cause}") if (cause := origin(text)) else text for key, text in overrides.items()
    }
    return flags | {"": [found[1] for word in words if (found := _CONFIG.search(word))]}


def _agreed(runs: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    """The values that all the runs share. The others are unknown."""
    agreed = dict(runs[0][1])
    for why, run in runs[1:]:
        for name in agreed.keys() | run.keys():
            pair = agreed.get(name), run.get(name)
            if all(value is True or isinstance(value, UnknownAfterFlag) for value in pair):
                continue
            if repr(pair[0]) != repr(pair[1]) and type(pair[0]) is not Unknown:
                agreed[name] = Unknown(f"depends on `{why[:80]}`" if why else "differs between the script's runs")
    return agreed


def _assumptions(shell: Shell, words: list[str]) -> list[str]:
    notes = []
    values = {name: value or shell.lookup(name) for name, value in shell.defaults.items()}
    taken = [
        f"{'$' * name.isdecimal()}{name}={value}"
        for name, value in values.items()
        if re.fullmatch(r"\w{1,12}", value) and not re.search("MASTER|PORT|RANK|ADDR|WANDB|PYTHON|NAME", name)
    ]
    if taken:
        notes.append(f"the script's own defaults are taken for what its caller may set: {', '.join(taken)}")
    loose = [
        shown(word)
        for word in words
        if origin(word) and not known_part(word) and re.search(r"(?i)arg|opt|flag|extra|[@*]", shown(word))
    ]
    if loose := [word for word in dict.fromkeys(loose) if word not in ("$@", "$*")]:
        notes.append(f"{', '.join(loose)} may hold more flags, and {'is' if len(loose) == 1 else 'are'} read as empty")
    if "#" in words or any(word.startswith("#-") for word in words):
        notes.append("a # inside a quoted string starts no comment: the shell passes it on, and Megatron refuses it")
    return notes


def _config(shell: Shell, name: str) -> Source | None:
    """A config file that the script writes itself, or that is there to be read."""
    written = next(
        (text for path, text in shell.files.items() if path.rpartition("/")[2] == name.rpartition("/")[2]), None
    )
    if written is not None and "\0" not in written:
        # An unknown value in a JSON text is as good as DeepSpeed's "auto".
        return Source.of_text(name, re.sub('"?\ue000[^\ue001]*\ue001"?', '"auto"', written))
    return Source(path) if (path := beside(shell.path, name)) else None


def _with_deepspeed_config(reading: Reading, shell: Shell, arguments: Mapping[str, Any]) -> Reading:
    if "deepspeed_config" not in arguments:
        return reading
    names = arguments[""] if isinstance(arguments[""], list) else []
    for source in filter(None, (_config(shell, name) for name in names if name.endswith(".json"))):
        try:
            if deepspeed.read(source):
                return amended(reading, deepspeed.sharding(source.data))
        except InputError as error:
            return amended(reading, Reading({}, [f"the DeepSpeed config was left out: {error}"]))
    return amended(reading, Reading({}, ["the DeepSpeed config was not found, so only the flags are read"]))


def _from_config(shell: Shell, words: list[str], arguments: Mapping[str, Any]) -> Reading:
    """A launcher's config file, with the command line's dotted overrides laid over it."""
    if isinstance(names := arguments[""], Unknown):
        raise InputError(f"the script's config file {names}; give that file instead")
    overrides = {name: value for name, value in arguments.items() if "." in name}
    sources = [source for name in names if (source := _config(shell, name))]
    if names and not sources:
        raise InputError(f"the script names {shown(names[0])}, which was not found; put it beside the script")
    for source in sources or [Source.of_text("overrides.json", "{}")]:
        for name, value in overrides.items():
            source.data = _overridden(source.data, name.split(".")[:16], value)
        if reading := first_reading(source, config_readers()):
            size = _size(Settings(arguments, lambda _: "the launcher's process count"))
            if reading.values.get("framework") == "deepspeed":
                size = merge([size, deepspeed.trainer_flags(Settings(arguments), source.data)])
            return amended(reading, replace(size, unknown={}))
    raise InputError(
        f"the script's command has neither Megatron's flags nor a known config: {shown(' '.join(words))[:80]}"
    )


def _size(launch: Settings) -> Reading:
    size = Reading({})
    size.fill("cluster", gpus=lambda: launch.count("world_size"), gpus_per_node=lambda: launch.count("nproc_per_node"))
    return size


def _overridden(data: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    data, key = dict(data) if isinstance(data, Mapping) else {}, path[0]
    if len(path) == 1 and value is True and key.startswith("no_"):
        return data | {key[3:]: False}
    return data | {key: _overridden(data.get(key), path[1:], value)}
