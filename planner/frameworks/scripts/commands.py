"""From the commands that a script would start to the reader that knows one of them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from planner.frameworks.megatron.read_flags import arguments_of
from planner.frameworks.registry import FRAMEWORKS
from planner.frameworks.scripts import read_megatron
from planner.frameworks.scripts.command import CONFIG_NAME, Command, CommandReader
from planner.frameworks.scripts.launch_size import directives, launch_size, launcher_options, slurm_variables
from planner.frameworks.scripts.program import ASSIGNMENT, program_index, program_name
from planner.inputs.merging import amended
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.refusals import refuse_known_command
from planner.inputs.settings import UnknownAfterFlag
from planner.inputs.shell.branches import ways
from planner.inputs.shell.interpreter import Shell, beside
from planner.inputs.shell.values import known_part, origin, shown
from planner.inputs.shell.words import Budget
from simulator.errors import InputError

_OVERRIDE = re.compile(r"[+]{0,2}([A-Za-z_]\w*(?:\.\w+)*)=(.*)", re.S)
Find = Callable[[Shell], list[list[str]]]


def _finders() -> Iterator[tuple[CommandReader, Find]]:
    for support in FRAMEWORKS:
        for name in support.command_readers:
            reader = support.load(name)

            def find(shell: Shell, reader: CommandReader = reader) -> list[list[str]]:
                claimed = [words for words in shell.commands if reader.claims(list(map(shown, words)))]
                return claimed[-1:] if reader.only_last else claimed

            yield reader, find
    yield read_megatron.ANY, _flag_variables


def read_script(source: Source) -> Reading:
    _command(source, _refuse_known, {})
    for reader, find in _finders():
        if found := _command(source, find, {}):
            command, notes = found
            return amended(reader.read(command), Reading({}, notes))
    raise InputError("no command in the script has Megatron's flags or names a launcher's config file")


def _refuse_known(shell: Shell) -> list[list[str]]:
    for words in shell.commands:
        refuse_known_command(list(map(shown, words)))
    return []


def _command(source: Source, find: Find, environment: Mapping[str, str]) -> tuple[Command, list[str]] | None:
    slurm = directives(source.text)
    found = list(ways(source.text, source.path, slurm_variables(slurm) | dict(environment), Budget(), find))
    if not found:
        return None
    runs = [(why if words is lines[0] else "", _parts(words, slurm)) for why, _, lines in found for words in lines]
    parts = {name: _agreed([(why, own[name]) for why, own in runs]) for name in runs[0][1]}
    _, shell, (words, *_) = found[0]
    exported = {name: _known(value) for name, value in shell.variables.items() if isinstance(value, str)}
    command = Command(
        source,
        tuple(map(shown, words)),
        parts["arguments"],
        parts["overrides"],
        parts["launcher"],
        exported | parts["environment"],
        parts["configs"]["names"],
        lambda name: _config(shell, name),
        lambda more: (_command(source, find, more) or (command,))[0],
    )
    return command, [*shell.notes, *_assumptions(shell, words)]


def _known(text: str) -> Any:
    return Unknown(f"comes from {cause}") if (cause := origin(text)) else text


def _parts(words: list[str], slurm: dict[str, Any]) -> dict[str, dict[str, Any]]:
    start = program_index(words)
    own = words[start:]
    overrides = {found[1]: _known(found[2]) for word in own if (found := _OVERRIDE.fullmatch(word))}
    dotted = [word for word in own if (found := _OVERRIDE.fullmatch(word)) and "." in found[1]]
    return {
        "arguments": arguments_of([word for word in own if word not in dotted])
        | launch_size(words, slurm)
        | {"program": program_name(own)},
        "overrides": overrides,
        "launcher": launcher_options(words[:start]),
        "environment": {found[1]: _known(found[2]) for word in words[:start] if (found := ASSIGNMENT.fullmatch(word))},
        "configs": {"names": [shown(found[1]) for word in words if (found := CONFIG_NAME.search(word))]},
    }


def _flag_variables(shell: Shell) -> list[list[str]]:
    """A script that starts nothing may be meant for another to source."""
    words: list[str] = []
    for value in shell.variables.values():
        own = value.split() if isinstance(value, str) else list(value.values())
        words += own if own and own[0].startswith("--") else []
    return [words] if read_megatron.ANY.claims(words) else []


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
        (text for path, text in shell.files.items() if shown(path).rpartition("/")[2] == name.rpartition("/")[2]), None
    )
    if written is not None and "\0" not in written:
        # An unknown value in a JSON text is as good as DeepSpeed's "auto".
        return Source.of_text(name, re.sub('"?\ue000[^\ue001]*\ue001"?', '"auto"', written))
    return Source(path) if (path := beside(shell.path, name)) else None
