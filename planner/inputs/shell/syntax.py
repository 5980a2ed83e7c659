"""A script's syntax tree.

tree-sitter-bash knows the shell's statements, but misreads many of its words: `$a,$b`, `[0]*$n`, a variable after a
continuation in a string, a here-document ahead of a pipe. So it is given the script's skeleton, in which every word
is a run of `x` of the same length and redirections are blank. A node's position then leads to the real text.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from planner.inputs.shell.lexing import Lexer, Token, Unparsed, line_of
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import shown
from simulator.errors import InputError

MAX_SCRIPT_BYTES = 2**18
MAX_BARS = 5000  # the time to parse a pipeline grows with the square of its length
_SAME_STRUCTURE = {"|&": "|", ";&": ";;", ";;&": ";;"}
_CLOSERS = ("fi", "done", "esac", "}", ")")


@dataclass(frozen=True)
class Tree:
    root: Node
    word_ends: dict[int, int]  # by the word's start
    redirections: dict[int, list[Token]]  # by the end of the word or keyword that they follow


@dataclass(frozen=True)
class Code:
    """Shell commands: a file, or a text that a script has built."""

    text: Text
    tree: Tree

    @classmethod
    def of(cls, text: Text) -> "Code":
        return cls(text, _parse(text.chars))

    def words(self, nodes: list[Node]) -> list[Text]:
        """The words, as written, that these nodes stand for."""
        ends = self.tree.word_ends
        return [self.text[node.start_byte : ends[node.start_byte]] for node in nodes if node.start_byte in ends]

    def quote(self, first: Node, last: Node) -> str:
        """The code from one node to another, on one line, for a message."""
        return " ".join(shown(self.text.chars[first.start_byte : last.end_byte]).split())


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


@lru_cache(maxsize=256)
def _parse(text: str) -> Tree:
    if len(text) > MAX_SCRIPT_BYTES:
        raise InputError(f"larger than the limit of {MAX_SCRIPT_BYTES // 1024} KiB for a script")
    if text.count("|") > MAX_BARS:
        raise InputError(f"more than the limit of {MAX_BARS:,} vertical bars in a script")
    skeleton = bytearray(b" " * len(text))
    word_ends = {}
    redirections: dict[int, list[Token]] = {}
    last: Token | None = None  # the last token that the skeleton shows
    for token in Lexer(text).read_all():
        if token.kind == "redirection":
            if last and (last.kind in ("word", "redirection") or last.sign in _CLOSERS):
                redirections.setdefault(last.end, []).append(token)
                continue
            redirections[token.end] = [token]  # it opens a command, and stays as a word that says nothing
        elif token.kind == "word":
            word_ends[token.start] = token.end
        elif token.sign in ("then", "do") and last and last.kind == "word" and last.end - last.start > len("[[]]"):
            skeleton[last.end - 1] = ord(";")  # bash needs none after `]]` and `))`, but the grammar does
        shape = _shape(token)
        skeleton[token.start : token.start + len(shape)] = shape.encode()
        last = token
    root = _parser().parse(bytes(skeleton) + b"\n").root_node
    if root.has_error:
        raise _syntax_error(root, text)
    return Tree(root, word_ends, redirections)


def _shape(token: Token) -> str:
    if token.kind in ("word", "redirection"):
        return "x" * (token.end - token.start)
    return _SAME_STRUCTURE.get(token.sign, token.sign)


def _syntax_error(node: Node, text: str) -> Unparsed:
    while not node.is_error and (faulty := [child for child in node.children if child.has_error]):
        node = faulty[0]
    first = line_of(text, node.start_byte)
    if line_of(text, node.end_byte) > first:  # the grammar gives up on a whole stretch, and the fault is anywhere in it
        return Unparsed(f"the text from line {first} on cannot be read as shell; `bash -n` may say why")
    line = shown(text.split("\n")[first - 1]).strip()
    return Unparsed(f"line {first}: cannot be read as shell: {line[:60]}")
