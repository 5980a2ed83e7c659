"""Pieces of text that several formats share. Users' names stay text in all of them."""

import hashlib
import shlex
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from planner.frameworks.writing.environment import KEPT_IF_SET
from planner.frameworks.writing.target import Run

# A flag's value is one word, several words, True for a bare switch, or False or None to leave the flag out.
Flags = dict[str, str | int | bool | tuple[str, ...] | None]

BALANCED = (
    "the figures assume evenly loaded experts (moe_routing: balanced). The export does not force that: "
    "forced routing is for benchmarks, and padding to capacity drops tokens"
)


def routing_notes(run: Run) -> list[str]:
    return [BALANCED] if run.model.moe and run.job.moe_routing == "balanced" else []


def uneven_nodes(run: Run) -> str | None:
    gpus = run.scenario.cluster.gpus
    per_node = run.scenario.cluster.gpus_per_node
    if gpus <= per_node or gpus % per_node == 0:
        return None
    return (
        f"{gpus} GPUs do not fill nodes of {per_node}. "
        f"The figures are for {per_node} ranks on each node and {gpus % per_node} on the last"
    )


def comments(lines: Iterable[str]) -> str:
    """Lines behind `#`, as shell, YAML, TOML and Python all have them."""
    printable = ("".join(letter if letter.isprintable() else " " for letter in line) for line in lines)
    wrapped = (textwrap.wrap(line, 116, break_on_hyphens=False) for line in printable)
    return "".join(f"# {piece}\n" for pieces in wrapped for piece in pieces)


def heading(run: Run, version: str, usage: str, notes: Iterable[str] = ()) -> str:
    """The comment at the top of an export."""
    cluster = run.scenario.cluster
    # Python reads an encoding out of a comment on the first two lines, so the user's names come after them.
    names = f"Plan: {run.model.name} on {cluster.gpus} x {cluster.device_name}, in nodes of {cluster.gpus_per_node}."
    return comments([f"Written by planner for {version}.", usage, names, *(f"Note: {note}." for note in notes)])


class _BlockDumper(yaml.SafeDumper):
    def represent_row(self, items: list[Any]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


_BlockDumper.add_representer(list, _BlockDumper.represent_row)


def block_yaml(config: Mapping[str, Any]) -> str:
    """A key to a line, as these frameworks' own configs are written and edited."""
    return yaml.dump(config, Dumper=_BlockDumper, sort_keys=False, width=120)


def groups(flags: Flags) -> list[list[str]]:
    """Each flag that is in use, followed by its values."""
    return [
        [flag, *(() if value is True else value if isinstance(value, tuple) else (str(value),))]
        for flag, value in flags.items()
        if value is not None and value is not False
    ]


def words(flags: Flags) -> list[str]:
    return [word for group in groups(flags) for word in group]


def shell_array(name: str, flags: Flags) -> str:
    return f"{name}=(\n" + "".join(f"  {shlex.join(group)}\n" for group in groups(flags)) + ")\n"


def shell_exports(env: Mapping[str, str]) -> str:
    lines = []
    for name, value in env.items():
        text = f'"${{{name}:-{value}}}"' if name in KEPT_IF_SET else shlex.quote(value)
        lines.append(f"export {name}={text}\n")
    return "".join(lines)


def shell_file(name: str, text: str) -> str:
    """Bash that writes a file into the working folder. Every node may do so at once, on a shared disk too."""
    draft = "draft=$(mktemp ./.planner.XXXXXX)"
    return f'{draft}\ncat > "$draft" <<\'END_OF_FILE\'\n{text}END_OF_FILE\nmv "$draft" {name}\n'


def content_name(stem: str, text: str) -> str:
    """A file name that differs with the contents, so that two queued jobs cannot replace each other's."""
    return f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
