"""Sets and removes keys in TOML text. tomlkit keeps the rest as it is written."""

from collections.abc import MutableMapping, Sequence
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from planner.frameworks.editing.dialect import ABSENT
from planner.frameworks.editing.draft import Uneditable


def with_key(text: str, path: Sequence[str], value: Any) -> str:
    """The text with a key set, or removed if the value is ABSENT or None. Missing tables are added."""
    try:
        document = tomlkit.parse(text)
    except TOMLKitError:
        raise Uneditable("its layout cannot be followed") from None
    removes = value is ABSENT or value is None
    table: Any = document
    for depth, step in enumerate(path[:-1]):
        if step not in table and removes:
            return text
        if step not in table:
            holds_only_tables = depth < len(path) - 2
            table[step] = tomlkit.table(is_super_table=holds_only_tables)
        table = table[step]
        if not isinstance(table, MutableMapping):
            raise Uneditable(f"{step} is not a table")
    if removes:
        table.pop(path[-1], None)
    else:
        table[path[-1]] = _item(value)
    return tomlkit.dumps(document)


def _item(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(row, list) for row in value):
        rows = tomlkit.array()
        rows.extend(value)
        return rows.multiline(True)
    return value
