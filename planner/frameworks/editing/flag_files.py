"""Flags that are not in a script: a plain file of them, a `MODEL_ARGS` map, or the `args` of an export's JSON."""

import re
from pathlib import Path

from planner.frameworks.editing.command_line import CommandLine, command_line, normal
from planner.frameworks.editing.dialect import ABSENT, Values, Written
from planner.frameworks.editing.documents import Document, flag_dialect, with_key
from planner.frameworks.editing.draft import Draft
from planner.frameworks.editing.flags import FlagEditor, words_of
from planner.frameworks.megatron.read_flags import arguments_of
from planner.inputs.reading import DATA_SUFFIXES, Source
from planner.inputs.shell.text import Text

_WORD_OR_COMMENT = re.compile(r"""#.*|(?:[^\s'"\\]|\\\S|'[^']*'|"[^"]*")+""")
_UNQUOTED = re.compile(r"""[^'"\\]+""")
_MAP = "MODEL_ARGS"


def flag_file(source: Source, framework: str) -> Document | None:
    kind: type[Document]
    if source.suffix not in DATA_SUFFIXES:
        kind = _PlainFlags
        words = [word.chars for word in _words_in(source.path, source.text)]
    elif source.keys_at(_MAP):
        kind = _FlagMap
        given = {flag: value for flag, value in source.data[_MAP].items() if value is not None and value is not False}
        words = [word for flag, value in given.items() for word in (str(flag), *words_of(value))]
    elif "args" in source.keys_at() and isinstance(source.data["args"], list):
        kind = _ExportedArguments
        words = [str(word) for word in source.data["args"]]
    else:
        return None
    if not words or not words[0].startswith("--"):
        return None
    written = Written(framework, arguments_of(words), source.suffix)
    dialect = flag_dialect(written)
    return kind(source.path, dialect, written) if dialect else None


def _words_in(path: Path, chars: str) -> list[Text]:
    text = Text.of_file(path, chars)
    words = []
    for found in _WORD_OR_COMMENT.finditer(chars):
        if not found[0].startswith("#"):
            stretches = _UNQUOTED.finditer(chars, found.start(), found.end())
            words.append(Text.joined(text[stretch.start() : stretch.end()] for stretch in stretches))
    return words


class _PlainFlags(Document):
    def edit(self, draft: Draft, changes: Values, usual: Values) -> list[str]:
        def follow() -> CommandLine:
            return command_line(_words_in(self.path, draft.text(self.path)))

        # Bare words also suit `$(cat FILE)`, which would keep any quotes.
        FlagEditor(draft, follow, bare_first=True).apply(changes, list(usual))
        return []


class _FlagMap(Document):
    def edit(self, draft: Draft, changes: Values, usual: Values) -> list[str]:
        spellings = {normal(str(flag)): flag for flag in Source(self.path).keys_at(_MAP)}
        for flag, value in changes.items():
            key = f"{_MAP}.{spellings.get(normal(flag), flag)}"
            stated = list(value) if isinstance(value, tuple) else value
            draft.texts[self.path] = with_key(draft.text(self.path), self.written.suffix, key, stated)
        return []


class _ExportedArguments(Document):
    def edit(self, draft: Draft, changes: Values, usual: Values) -> list[str]:
        with draft.in_force():
            data = Source(self.path).data
        line = command_line([Text(str(word)) for word in data["args"]])
        words = line.without([setting for name in changes for setting in line.named(name)])
        for flag, value in changes.items():
            words += [] if value is ABSENT else [flag, *words_of(value)]
        draft.texts[self.path] = with_key(draft.text(self.path), self.written.suffix, "args", words)
        return []
