"""The places where a script might be edited to change, remove or add words, and the text to put there.

Each function only proposes edits, the most natural first. Whether one does what it should depends on the quotes,
variables and `eval`s on the way to the command, so the editor follows the script again to find out.
"""

import re
import shlex
from collections.abc import Iterator, Sequence

from planner.frameworks.editing.draft import Draft, Edit
from planner.inputs.shell.text import Piece, Span, Text

_QUOTES = ("'", '"', '\\"')
_APPENDS_NOTHING = re.compile(r"""\s*(\w+)(\+=(\( *\)|" *"|' *')|="\$(\1|\{\1}) *")\s*""")
_OPENS_BLOCK = re.compile(r"(\b(then|else|do)|[{(&|\\])[ \t]*(#.*)?\n([ \t]*(#.*)?\n)*\Z")
_TRAILING_BACKSLASH = re.compile(r"[ \t]*\\\n[ \t]*\Z")


def _sites(piece: Piece) -> list[Span]:
    return [piece.written, *piece.through] if piece.written else list(piece.through)


def spans(draft: Draft, words: Sequence[Text]) -> list[Span]:
    """The stretches that yield these words, from where they are written out to the expansion that the command uses."""
    pieces = [piece for word in words for piece in word.pieces]
    if not pieces:
        return []
    shared = [site for site in _sites(pieces[0]) if all(site in _sites(piece) for piece in pieces)]
    firsts = [site for site in _sites(pieces[0]) if site not in shared]
    lasts = [site for site in _sites(pieces[-1]) if site not in shared]
    found = list(shared)
    if firsts and lasts and firsts[-1].file == lasts[-1].file and firsts[-1].start < lasts[-1].end:
        found.insert(0, Span(firsts[-1].file, firsts[-1].start, lasts[-1].end))
    return [span for span in found if draft.may_edit(span.file)]


def _with_quotes(text: str, span: Span) -> list[Span]:
    """The span as it is and with the quotes at its ends, in the forms in which quotes come in pairs."""
    opening = [len(quote) for quote in _QUOTES if text.endswith(quote, 0, span.start)]
    closing = [len(quote) for quote in _QUOTES if text.startswith(quote, span.end)]
    forms = [
        Span(span.file, span.start - before, span.end + after) for before in (0, *opening) for after in (0, *closing)
    ]
    return [form for form in forms if all(text.count(quote, form.start, form.end) % 2 == 0 for quote in "'\"")]


def spellings(words: Sequence[str], bare_first: bool = False) -> list[str]:
    """Ways to write these words: quoted for the shell, bare as in a string of flags, and quoted inside quotes."""
    forms = [shlex.join(words), " ".join(words)]
    if bare_first:
        forms.reverse()
    for quote in ('"', '\\"'):
        forms.append(" ".join(word if shlex.quote(word) == word else f"{quote}{word}{quote}" for word in words))
    return list(dict.fromkeys(forms))


def replacements(draft: Draft, old: Sequence[Text], new: Sequence[str], bare_first: bool = False) -> Iterator[Edit]:
    for span in spans(draft, old):
        text = draft.text(span.file)
        for form in _with_quotes(text, span):
            is_quoted = text[form.start - 1 : form.start] == text[form.end : form.end + 1] in ("'", '"')
            for spelling in spellings(new, bare_first or is_quoted):
                yield Edit(*form, spelling)


def removals(draft: Draft, words: Sequence[Text]) -> Iterator[Edit]:
    for span in spans(draft, words):
        text = draft.text(span.file)
        forms = _with_quotes(text, span)
        is_whole_value = text.endswith(('="', "='"), 0, span.start)  # X="--flag" keeps its quotes
        for form in forms if is_whole_value else reversed(forms):
            yield from _erased_statement(text, form)
            yield _erased(text, form)


def _line_around(text: str, span: Span) -> tuple[str, str]:
    """What stands ahead of a span on its first line, and after it on its last."""
    return text[: span.start].rpartition("\n")[2], text[span.end :].partition("\n")[0]


def _erased_statement(text: str, span: Span) -> Iterator[Edit]:
    """A line such as `ARGS+=(--flag)` goes whole, unless it may be all that a block holds."""
    before, after = _line_around(text, span)
    line_start = span.start - len(before)
    if _APPENDS_NOTHING.fullmatch(before + after) and not _OPENS_BLOCK.search(text[:line_start]):
        yield Edit(span.file, line_start, span.end + len(after) + 1, "")


def _erased(text: str, span: Span) -> Edit:
    """With the blanks beside it, or with its line if nothing else is there."""
    before, after = _line_around(text, span)
    line_start = span.start - len(before)
    blanks_after = len(after) - len(after.lstrip())
    if before.strip():
        blanks_before = len(before) - len(before.rstrip())
        return Edit(span.file, span.start - blanks_before, span.end + (0 if blanks_before else blanks_after), "")
    continued = _TRAILING_BACKSLASH.search(text[: span.start])
    if continued and after.strip() in ("", '"', "'", ")"):  # the line above now ends the list
        return Edit(span.file, continued.start(), span.end + blanks_after, "")
    if after.strip() in ("", "\\"):
        return Edit(span.file, line_start, span.end + len(after) + 1, "")
    return Edit(span.file, span.start, span.end + blanks_after, "")


def insertions(draft: Draft, anchor: Sequence[Text], new: Sequence[str], bare_first: bool = False) -> Iterator[Edit]:
    """After these words: on a line of their own if the anchor has one, and otherwise on the same line."""
    for span in spans(draft, anchor):
        text = draft.text(span.file)
        forms = _with_quotes(text, span)
        is_array_element = not text.endswith(('="', "='"), 0, span.start)
        for form in reversed(forms) if is_array_element else forms:
            for spelling in spellings(new, bare_first):
                yield from _placed_after(text, form, spelling)


def _placed_after(text: str, anchor: Span, new: str) -> Iterator[Edit]:
    indent, after = _line_around(text, anchor)
    line_end = anchor.end + len(after)
    rest = after.strip()
    if not indent.strip():
        if rest == "\\":
            yield Edit(anchor.file, line_end, line_end, f"\n{indent}{new} \\")
        elif _TRAILING_BACKSLASH.search(text[: anchor.start]) and not rest.startswith(("-", "$")):
            yield Edit(anchor.file, anchor.end, anchor.end, f" \\\n{indent}{new}")
        elif not rest or rest.startswith("#"):
            yield Edit(anchor.file, line_end, line_end, f"\n{indent}{new}")
    yield Edit(anchor.file, anchor.end, anchor.end, f" {new}")
