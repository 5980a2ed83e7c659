"""Sets and removes keys in YAML and JSON text.

Loading and dumping would restyle a whole file: its indents, its `True`s, its long lines. So ruamel.yaml only says where
each key and value stands, and the new text goes into that place.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from planner.frameworks.editing.dialect import ABSENT
from planner.frameworks.editing.draft import Uneditable

_INDENT = "  "
_ANCHOR_AND_TAG = re.compile(r"(?:[&!]\S*[ \t]*)*")
_COLON = re.compile(r"\s*:")
_PLAIN_TEXT = re.compile(r"(?!(true|false|null|yes|no|on|off|y|n)$)(--)?[a-z_][\w./-]*|1f1b", re.I)


@dataclass
class _Node:
    start: int
    end: int
    is_mapping: bool = False
    is_block: bool = False  # a collection without brackets
    entries: list[tuple[str, "_Node", "_Node"]] = field(default_factory=list)  # each name, its key and its value


def _tree(text: str) -> _Node:
    try:
        stream = YAML(typ="safe", pure=True).parse(text.replace("\t", " "))  # JSON may be indented with tabs
        return _node(next(event for event in stream if isinstance(event, events.NodeEvent)), stream)
    except (YAMLError, StopIteration):
        raise Uneditable("its layout cannot be followed") from None


def _node(event: Any, stream: Iterator[Any]) -> _Node:
    node = _Node(event.start_mark.index, event.end_mark.index)
    if not isinstance(event, events.CollectionStartEvent):
        return node
    node.is_mapping = isinstance(event, events.MappingStartEvent)
    node.is_block = not event.flow_style
    while not isinstance(inner := next(stream), events.CollectionEndEvent):
        last = _node(inner, stream)
        if node.is_mapping:
            value = _node(next(stream), stream)
            if value.start == value.end:  # nothing follows the colon
                value = _Node(last.end + 1, last.end + 1)
            node.entries.append((str(getattr(inner, "value", "")), last, value))
            last = value
        node.end = last.end
    if not node.is_block:
        node.end = inner.end_mark.index
    return node


def with_key(text: str, path: Sequence[str], value: Any, is_json: bool) -> str:
    """The text with a key set, or removed if the value is ABSENT. Missing sections are added."""
    editor = _Editor(text, is_json)
    mapping = _tree(text)
    for depth, step in enumerate(path):
        if not mapping.is_mapping:
            raise Uneditable(f"{'.'.join(path[:depth]) or 'the file'} is not written as keys and values")
        nested = _nested(path[depth + 1 :], value)
        index = next((index for index, (name, _, _) in enumerate(mapping.entries) if name == step), None)
        if index is None:
            return text if value is ABSENT else editor.added(mapping, step, nested)
        _, key, node = mapping.entries[index]
        is_last = depth == len(path) - 1
        if is_last and value is ABSENT:
            return editor.removed(mapping, index)
        if is_last or text[node.start : node.end] in ("", "null", "~"):
            return text if value is ABSENT else editor.replaced(key, node, nested)
        mapping = node
    return text


def _nested(path: Sequence[str], value: Any) -> Any:
    return {path[0]: _nested(path[1:], value)} if path else value


class _Editor:
    def __init__(self, text: str, is_json: bool) -> None:
        self.text = text
        self.is_json = is_json
        self.capitalises = len(re.findall(r"\b(True|False)\b", text)) > len(re.findall(r"\b(true|false)\b", text))

    def _spliced(self, start: int, end: int, new: str) -> str:
        return self.text[:start] + new + self.text[end:]

    def _ahead_of(self, node: _Node) -> str:
        return self.text[: node.start].rpartition("\n")[2]

    def _end_of_line(self, at: int) -> int:
        if self.text[at - 1] == "\n":  # a block of text includes its last line's end
            return at - 1
        return at + len(self.text[at:].partition("\n")[0])

    def _spelt(self, value: Any) -> str:
        if self.is_json:
            return json.dumps(value)
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{self._spelt(key)}: {self._spelt(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            return "[" + ", ".join(map(self._spelt, value)) + "]"
        if isinstance(value, bool) and self.capitalises:
            return str(value)
        return value if isinstance(value, str) and _PLAIN_TEXT.fullmatch(value) else json.dumps(value)

    def replaced(self, key: _Node, old: _Node, value: Any) -> str:
        anchor = _ANCHOR_AND_TAG.match(self.text, old.start, old.end)
        start = anchor.end() if anchor else old.start
        new = self._spelt(value)
        written = self.text[start : old.end]
        if isinstance(value, str) and re.fullmatch(r"[\w.-]*", value) and written.startswith(("'", '"')):
            new = written[0] + value + written[0]
        if old.is_block or not written:  # the new value goes on the key's own line
            colon = _COLON.match(self.text, key.end)
            start = start if start > old.start else colon.end() if colon else key.end
            return self._spliced(start, max(start, old.end), f" {new}")
        return self._spliced(start, old.end, new)

    def added(self, mapping: _Node, name: str, value: Any) -> str:
        entry = f"{self._spelt(name)}: {self._spelt(value)}"
        if not mapping.entries:
            return self._spliced(mapping.end - 1, mapping.end - 1, entry)
        _, last_key, last_value = mapping.entries[-1]
        indent = self._ahead_of(last_key)
        if mapping.is_block:
            at = self._end_of_line(last_value.end)
            return self._spliced(at, at, self._block(name, value, " " * len(indent)))
        separator = ", " if indent.strip() else f",\n{indent}"
        return self._spliced(last_value.end, last_value.end, separator + entry)

    def _block(self, name: str, value: Any, indent: str) -> str:
        if isinstance(value, Mapping) and value:
            return f"\n{indent}{name}:" + "".join(
                self._block(key, item, indent + _INDENT) for key, item in value.items()
            )
        return f"\n{indent}{name}: {self._spelt(value)}"

    def removed(self, mapping: _Node, index: int) -> str:
        _, key, value = mapping.entries[index]
        if mapping.is_block and len(mapping.entries) == 1:
            return self._spliced(key.start, value.end, "{}")
        if mapping.is_block:
            return self._spliced(key.start - len(self._ahead_of(key)), self._end_of_line(value.end) + 1, "")
        if index:
            return self._spliced(mapping.entries[index - 1][2].end, value.end, "")
        following = mapping.entries[1][1].start if mapping.entries[1:] else value.end
        return self._spliced(key.start, following, "")
