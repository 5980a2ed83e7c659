"""Where the shell's words, quotes, expansions and here-documents begin and end."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from simulator.errors import InputError

ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?:\[(?P<index>.+?)])?(?P<adds>\+?)=", re.ASCII)
CONTINUATION = "\\\n"
_BLANKS = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_OPERATOR = re.compile(r";;&|;;|;&|&&|\|\||\|&|[;&|()\n]")
_REDIRECTION = re.compile(r"\d*(?P<sign><<<|<<-|<<|&>>|&>|>>|>&|<&|>\||<>|[<>](?!\())(?:[ \t]|\\\n)*")
_PLAIN = re.compile(r"""[^ \t\n;&|<>()'"\\$`]+""")
_SPECIAL = re.compile(r"""['"\\$`]""")
_PARAMETER = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!-])", re.ASCII)
_BACKQUOTED = re.compile(r"`(?:[^`\\]|\\.)*+`", re.S)
_SINGLE_QUOTED = re.compile(r"'[^']*'|\$'(?:[^'\\]|\\.)*+'", re.S)
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_TEST_OPENS = re.compile(r"\[\[\s")
_NAME_FOLLOWS = ("for", "select", "case", "function")
_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "in", "esac", "{", "}", "!"}
_KEYWORDS.update(_NAME_FOLLOWS)


class Unparsed(InputError):
    """A text is not valid shell."""


@dataclass
class Token:
    kind: Literal["word", "keyword", "operator", "redirection"]
    start: int
    end: int
    sign: str = ""  # a keyword or an operator, or a redirection's arrows
    target_start: int = 0  # of a redirection's word
    body: slice | None = None  # of a here-document


def line_of(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1


def _unclosed(text: str, at: int) -> Unparsed:
    return Unparsed(f"line {line_of(text, at)}: cannot be read as shell: {text[at]} is never closed")


def end_of_part(text: str, at: int, in_quotes: bool = False) -> int:
    """The end of the escape, quoted string or expansion that starts here. It is `at` if none does."""
    if text[at] == "\\":
        return min(at + 2, len(text))
    if text[at] == "`":
        return _end_of_match(_BACKQUOTED, text, at)
    if text.startswith("$(", at):
        return _end_of_substitution(text, at + 1)
    if text.startswith(("${", "$["), at):
        return _end_of_brackets(text, at + 1)
    if parameter := _PARAMETER.match(text, at):
        return parameter.end()
    if in_quotes:
        return at
    if text.startswith(("'", "$'"), at):
        return _end_of_match(_SINGLE_QUOTED, text, at)
    if text.startswith(('"', '$"'), at):
        return _end_of_double_quotes(text, text.index('"', at))
    return at


@lru_cache(maxsize=1024)  # `$((` is tried both ways, which would double the work at each depth
def _end_of_substitution(text: str, opening: int) -> int:
    return end_of_arithmetic(text, opening) or Lexer(text, opening).read_bracketed()


def _end_of_match(pattern: re.Pattern[str], text: str, at: int) -> int:
    if match := pattern.match(text, at):
        return match.end()
    raise _unclosed(text, at)


def _end_of_double_quotes(text: str, opening: int) -> int:
    at = opening + 1
    while special := _SPECIAL.search(text, at):
        if special[0] == '"':
            return special.end()
        at = max(end_of_part(text, special.start(), in_quotes=True), special.end())
    raise _unclosed(text, opening)


def _end_of_brackets(text: str, opening: int) -> int:
    closer = {"(": ")", "[": "]", "{": "}"}[text[opening]]
    depth = 1
    at = opening + 1
    while at < len(text):
        if text[at] == closer:
            depth -= 1
        elif text[at] == text[opening] and closer != "}":
            depth += 1
        if depth == 0:
            return at + 1
        at = max(end_of_part(text, at), at + 1)
    raise _unclosed(text, opening)


def end_of_arithmetic(text: str, at: int) -> int | None:
    """The end of the `((...))` that starts here. `((a); b)` is none: it is a subshell in a subshell."""
    if not text.startswith("((", at):
        return None
    inner_end = _end_of_brackets(text, at + 1)
    return inner_end + 1 if text.startswith(")", inner_end) else None


def parts(text: str, in_quotes: bool = False) -> Iterator[tuple[slice, bool]]:
    """A word's stretches, each with whether it is an escape, a quoted string or an expansion."""
    start = 0
    at = 0
    while special := _SPECIAL.search(text, at):
        end = end_of_part(text, special.start(), in_quotes)
        if end == special.start():
            at = special.end()
            continue
        if start < special.start():
            yield slice(start, special.start()), False
        yield slice(special.start(), end), True
        start = at = end
    if start < len(text):
        yield slice(start, len(text)), False


def bare(text: str) -> str:
    """The text with all that is quoted or expanded hidden, for finding the signs that stand outside it."""
    return "".join("\0" * len(text[stretch]) if special else text[stretch] for stretch, special in parts(text))


def end_of_word(text: str, start: int) -> int:
    at = start
    while at < len(text):
        if plain := _PLAIN.match(text, at):
            at = plain.end()
        elif _SPECIAL.match(text, at):
            at = max(end_of_part(text, at), at + 1)
        elif text.startswith(("<(", ">("), at):
            at = Lexer(text, at + 1).read_bracketed()
        elif text[at] == "(" and ASSIGNMENT.fullmatch(text, start, at):
            at = Lexer(text, at, commands=False).read_bracketed()
        elif text[at] == "(" and at > start and text[at - 1] in "?*+@!":  # a pattern such as @(a|b)
            at = _end_of_brackets(text, at)
        else:
            break
    return at


def condition_words(text: str, opening: int = 0) -> list[slice]:
    """The words of the `[[ ... ]]` that starts here, with its brackets. Inside it, `<` and `&&` are words."""
    words = [slice(opening, opening + 2)]
    while text[words[-1]] != "]]":
        at = words[-1].stop
        while text.startswith((" ", "\t", "\n", CONTINUATION), at):
            at += 1
        if at == len(text):
            raise _unclosed(text, opening)
        if text[words[-1]] == "=~":
            end = _end_of_regular_expression(text, at)
        elif operator := _TEST_OPERATOR.match(text, at):
            end = operator.end()
        else:
            end = max(end_of_word(text, at), at + 1)
        words.append(slice(at, end))
    return words


def _end_of_regular_expression(text: str, at: int) -> int:
    while at < len(text) and not text[at].isspace():
        at = _end_of_brackets(text, at) if text[at] == "(" else max(end_of_part(text, at), at + 1)
    return at


class Lexer:
    """Cuts commands into tokens. Without `commands`, the text is a list of words, as in an array."""

    def __init__(self, text: str, at: int = 0, commands: bool = True) -> None:
        self.text = text
        self.at = at
        self.commands = commands
        self.tokens: list[Token] = []
        self._awaiting_body: list[Token] = []

    def read_all(self) -> list[Token]:
        while self._read_token():
            pass
        return self.tokens

    def read_bracketed(self) -> int:
        """Read from an opening bracket to its closing one, and return the position after that."""
        opening = self.at
        depth = 0
        depths_of_cases = []  # in a `case`, a bracket closes each pattern
        while token := self._read_token():
            if token.sign == "case":
                depths_of_cases.append(depth)
            elif token.sign == "esac" and depths_of_cases:
                depths_of_cases.pop()
            elif token.sign == "(":
                depth += 1
            elif token.sign == ")" and depth not in depths_of_cases[-1:]:
                depth -= 1
            if depth == 0:
                return self.at
        raise _unclosed(self.text, opening)

    def _read_token(self) -> Token | None:
        while blanks := _BLANKS.match(self.text, self.at):
            self.at = blanks.end()
        if self.at >= len(self.text):
            return None
        token = self._compound_word() or self._redirection() or self._operator() or self._word()
        self.tokens.append(token)
        self.at = token.end
        if token.sign == "\n":
            self._read_bodies()
        return token

    def _sign_before(self, distance: int) -> str:
        return self.tokens[-distance].sign if len(self.tokens) >= distance else ""

    def _starts_command(self) -> bool:
        if not self.commands or not self.tokens:
            return self.commands
        last = self.tokens[-1]
        if last.kind == "word":  # `function name {`, and `if [[ x ]] then`
            return self._sign_before(2) == "function" or self.text.startswith(("((", "[[ "), last.start)
        return last.kind != "redirection" and last.sign not in (*_NAME_FOLLOWS, "in")

    def _compound_word(self) -> Token | None:
        """`((...))` and `[[ ... ]]` have grammars of their own, and count as one word."""
        if not self.tokens and self.at > 0:  # the opening bracket of a substitution
            return None
        if not (self._starts_command() or self._sign_before(1) == "for"):
            return None
        if end := end_of_arithmetic(self.text, self.at):
            return Token("word", self.at, end)
        if _TEST_OPENS.match(self.text, self.at):
            return Token("word", self.at, condition_words(self.text, self.at)[-1].stop)
        return None

    def _redirection(self) -> Token | None:
        if not (arrows := _REDIRECTION.match(self.text, self.at)):
            return None
        token = Token("redirection", self.at, end_of_word(self.text, arrows.end()), arrows["sign"], arrows.end())
        if token.sign in ("<<", "<<-"):
            self._awaiting_body.append(token)
        return token

    def _operator(self) -> Token | None:
        operator = _OPERATOR.match(self.text, self.at)
        return Token("operator", self.at, operator.end(), operator[0]) if operator else None

    def _word(self) -> Token:
        end = max(end_of_word(self.text, self.at), self.at + 1)
        word = self.text[self.at : end].replace(CONTINUATION, "")
        follows_name = self._sign_before(2) in ("for", "select", "case") and self.tokens[-1].kind == "word"
        if (follows_name and word in ("in", "do")) or (word in _KEYWORDS and self._starts_command()):
            return Token("keyword", self.at, end, word)
        return Token("word", self.at, end)

    def _read_bodies(self) -> None:
        for token in self._awaiting_body:
            delimiter = re.sub(r"""['"\\]""", "", self.text[token.target_start : token.end])
            indent = r"\t*" if token.sign == "<<-" else ""
            last_line = re.compile(rf"^{indent}{re.escape(delimiter)}$", re.M).search(self.text, self.at)
            token.body = slice(self.at, last_line.start() if last_line else len(self.text))
            self.at = last_line.end() if last_line else len(self.text)
            self.at = min(self.at + 1, len(self.text))
        self._awaiting_body.clear()
