"""From the commands that a script would start to the reader that knows one of them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from planner.frameworks.registry import FRAMEWORKS
from planner.frameworks.scripts import read_megatron
from planner.frameworks.scripts.agreement import agreed
from planner.frameworks.scripts.assumptions import assumptions, blaming_the_caller
from planner.frameworks.scripts.command import Command, CommandReader
from planner.frameworks.scripts.launch_size import slurm_variables
from planner.frameworks.scripts.written_configs import config_source
from planner.inputs.merging import amended
from planner.inputs.reading import Reading, Source
from planner.inputs.refusals import refuse_known_command
from planner.inputs.shell.branches import Find, Script, Way
from planner.inputs.shell.fields import Chunk, as_arguments
from planner.inputs.shell.interpreter import SCRIPT_NAME, Launch, Shell
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import shown
from simulator.errors import InputError


@dataclass(frozen=True)
class Training:
    """The command of a script that trains, on each way through the script."""

    source: Source
    reader: CommandReader
    find: Find
    ways: list[Way]

    def command(self) -> Command:
        parts = agreed(self.ways)
        first = self.ways[0]
        return Command(
            script=self.source,
            words=tuple(map(shown, first.launches[0].chars)),
            arguments=parts.arguments,
            overrides=parts.overrides,
            launcher=parts.launcher,
            environment=parts.environment,
            config_names=parts.config_names,
            config=partial(config_source, first.shell),
            with_environment=self._with_environment,
        )

    def _with_environment(self, more: Mapping[str, str]) -> Command:
        caller = replace(self.source.caller, environment={**self.source.caller.environment, **more})
        script = Script(self.source.path, self.source.text, caller, slurm_variables)
        return replace(self, ways=list(script.ways(self.find)) or self.ways).command()


def read_script(source: Source) -> Reading:
    training = find_training(source)
    first = training.ways[0]
    notes = [*dict.fromkeys(first.shell.notes), *assumptions(first)]
    reading = amended(training.reader.read(training.command()), Reading({}, notes))
    return blaming_the_caller(reading, training.ways)


def find_training(source: Source) -> Training:
    script = Script(source.path, source.text, source.caller, slurm_variables)
    list(script.ways(_refuse_known))
    for thorough in (False, True):
        for reader in _readers():
            find = partial(_claimed, reader)
            if ways := list(script.ways(find, thorough)):
                return Training(source, reader, find, ways)
    if ways := list(script.ways(_flag_variables)):
        return Training(source, read_megatron.ANY, _flag_variables, ways)
    raise InputError(_why_nothing_trains(script.follow({})))


def _readers() -> Iterator[CommandReader]:
    for support in FRAMEWORKS:
        yield from map(support.load, support.command_readers)


def _refuse_known(shell: Shell) -> list[Launch]:
    for launch in shell.launches:
        refuse_known_command(list(map(shown, launch.chars)))
    return []


def _claimed(reader: CommandReader, shell: Shell) -> list[Launch]:
    claimed = [launch for launch in shell.launches if reader.claims(list(map(shown, launch.chars)))]
    return claimed[-1:] if reader.only_last else claimed


def _flag_variables(shell: Shell) -> list[Launch]:
    """A script that starts nothing may be meant for another to source. Its lists of flags then stand for a command."""
    words: list[Text] = []
    for name, value in shell.variables.values.items():
        if isinstance(value, Text):
            own = as_arguments([Chunk("expanded", value)], " \t\n")
        else:
            own = shell.variables.elements(name) or []
        if own and own[0].chars.startswith("--"):
            words += own
    launch = Launch(tuple(words), shell.variables.environment(), ())
    return [launch] if read_megatron.ANY.claims(launch.chars) else []


def _why_nothing_trains(shell: Shell) -> str:
    why = "no command in the script has Megatron's flags or names a launcher's config file"
    words = [word for launch in shell.launches for word in launch.chars]
    if missing := [word for word in words if SCRIPT_NAME.fullmatch(word) and not shell.find(word)]:
        return f"{why}; it calls {shown(missing[-1])}, which was not found beside it"
    if any(re.fullmatch(r"\$[\d@*]", shown(word)) for word in words):
        return f"{why}; if its arguments say what to run, give them with --arg"
    if shell.described and not shell.launches:
        return f"{why}; with these --arg and --env it starts nothing"
    return why
