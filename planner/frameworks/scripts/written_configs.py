"""The config files that a script names: those beside it, and those that it writes itself."""

import re
from collections.abc import Mapping
from typing import Any

from planner.frameworks.scripts.agreement import known
from planner.inputs.reading import Source
from planner.inputs.shell.interpreter import Shell
from planner.inputs.shell.values import UNKNOWN_PART, shown
from simulator.errors import InputError

_UNQUOTED_UNKNOWN = re.compile(rf"(?m)([:=,\[][ \t]*)({UNKNOWN_PART.pattern})(?=[ \t]*([,\]}}]|$))")


def config_source(shell: Shell, name: str) -> Source | None:
    if (written := shell.written(name)) is not None:
        return _with_unknown_values(name, written.chars)
    path = shell.find(name)
    return Source(path) if path else None


def _with_unknown_values(name: str, text: str) -> Source:
    source = Source.of_text(name, shown(text))
    if source.text != text:
        try:
            source.data = _marked(Source.of_text(name, _UNQUOTED_UNKNOWN.sub(r'\1"\2"', text)).data)
        except InputError:
            raise InputError(f"the script writes {name} from values that only running it would give") from None
    return source


def _marked(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {shown(key) if isinstance(key, str) else key: _marked(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_marked(item) for item in data]
    return known(data) if isinstance(data, str) else data
