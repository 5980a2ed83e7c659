"""What a script leaves to its caller: the defaults that were taken, and the arguments that unknowns come from."""

import re
from collections.abc import Sequence
from dataclasses import replace

from planner.frameworks.scripts.agreement import dependence_on
from planner.inputs.caller import LeftToCaller
from planner.inputs.reading import Reading
from planner.inputs.shell.branches import Way
from planner.inputs.shell.interpreter import Shell
from planner.inputs.shell.values import known_part, origin, shown

_SHORT_VALUE = re.compile(r"\w{1,12}")  # a longer one is a path or a name, and decides no cost
_NO_BEARING_ON_COST = re.compile("MASTER|PORT|RANK|ADDR|WANDB|PYTHON|NAME")
_MAY_HOLD_FLAGS = re.compile(r"(?i)arg|opt|flag|extra|[@*]")
_PARAMETER = re.compile(r"\$(\w+)")


def assumptions(way: Way) -> list[str]:
    """Notes on what was taken for granted."""
    notes = []
    if taken := _defaults_taken(way.shell):
        notes.append(f"the script's own defaults are taken for what its caller may set: {', '.join(taken)}")
    presumed = [cause for asked in way.shell.asked.values() if asked.presumed for cause in asked.causes]
    if presumed := [cause for cause in presumed if not _NO_BEARING_ON_COST.search(cause)]:
        notes.append(f"taken as unset, since --env does not give them: {', '.join(dict.fromkeys(presumed))}")
    words = way.launches[0].chars
    wholly_unknown = dict.fromkeys(shown(word) for word in words if origin(word) and not known_part(word))
    if loose := [word for word in wholly_unknown if _MAY_HOLD_FLAGS.search(word) and word not in ("$@", "$*")]:
        notes.append(f"{', '.join(loose)} may hold more flags, and {'is' if len(loose) == 1 else 'are'} read as empty")
    if "#" in words or any(word.startswith("#-") for word in words):
        notes.append("a # inside a quoted string starts no comment: the shell passes it on, and Megatron refuses it")
    return notes


def _defaults_taken(shell: Shell) -> list[str]:
    taken = []
    for parameter, default in shell.defaults.items():
        name = parameter.removeprefix("$")
        value = default or shell.variables.text(name).chars
        if _SHORT_VALUE.fullmatch(value) and not _NO_BEARING_ON_COST.search(name):
            taken.append(f"{parameter if name.isdecimal() else name}={value}")
    return taken


def blaming_the_caller(reading: Reading, ways: Sequence[Way]) -> Reading:
    """The reading, with each unknown value that `--arg` or `--env` would settle marked as such."""
    unknown = {key: _blamed(why, ways) for key, why in reading.unknown.items()}
    refine = reading.refine
    return replace(reading, unknown=unknown, refine=refine and (lambda given: blaming_the_caller(refine(given), ways)))


def _blamed(why: str, ways: Sequence[Way]) -> str:
    causes = re.findall(r"comes from (\$\w+)", why)
    for way in ways:
        if way.changed in way.shell.asked and dependence_on(way.changed) in why:
            causes += way.shell.asked[way.changed].causes
    shell = ways[0].shell
    scripts = "\n".join(ways[0].launches[0].scripts)
    parameters = {}
    for cause in causes:
        if (parameter := _PARAMETER.fullmatch(cause)) and not _is_set_by_script(parameter[1], scripts):
            parameters[cause] = shell.names_of_unknowns.get(cause, "")
    return LeftToCaller(why, parameters) if parameters else why


def _is_set_by_script(name: str, scripts: str) -> bool:
    """Then it is unknown only because a branch was not taken, and that branch's condition is the cause."""
    return name == "0" or bool(re.search(rf"""(?m)^[^#\n]*(?<![\w-]){name}=(?!["']?\$\{{?{name}\b)""", scripts))
