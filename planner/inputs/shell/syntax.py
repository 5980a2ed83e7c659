"""A script's syntax tree."""

import re
from functools import lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from planner.inputs.shell.words import text_of
from simulator.errors import InputError

MAX_SCRIPT_BYTES = 2**18
MAX_BARS = 5000  # the time to parse a pipeline grows with the square of its length
# Text that cannot be parsed is passed over, unless it may hold a flag, an assignment or a branch.
_MATTERS = r"""--[a-z]|\w=|["']|\b(if|then|else|elif|fi|case|esac|do|done)\b"""
# Forms that tree-sitter-bash 0.25 misreads, each with one that means the same.
_MISREAD = (
    (r"`#[^`\n]*`", ""),  # a comment among continued lines
    (r"(?<=[\w,/.:=}-])\$([A-Za-z_]\w*|\d)", r"${\1}"),  # $a,$b,1
    (r"(:[-=])(\$\(\([^\n\"]{1,200}?\)\))}", r'\1"\2"}'),  # ${a:-$((b*2))}
)


class Unparsed(InputError):
    """The grammar cannot make sense of a text."""


@lru_cache(maxsize=8)
def parse(text: str) -> Node:
    if len(text) > MAX_SCRIPT_BYTES:
        raise InputError(f"larger than the limit of {MAX_SCRIPT_BYTES // 1024} KiB for a script")
    if text.count("|") > MAX_BARS:
        raise InputError(f"more than the limit of {MAX_BARS:,} vertical bars in a script")
    for pattern, plainer in _MISREAD:
        text = re.sub(pattern, plainer, text)
    root = Parser(Language(tree_sitter_bash.language())).parse(text.encode() + b"\n").root_node
    pending = [root]
    while pending:
        node = pending.pop()
        if node.is_missing or (node.is_error and re.search(_MATTERS, text_of(node))):
            first, last = node.start_point[0], node.end_point[0]
            if last > first:  # the grammar gives up on a whole stretch, and the fault may be anywhere in it
                raise Unparsed(f"the text from line {first + 1} on cannot be read as shell; `bash -n` may say why")
            line = "".join(text.split("\n")[first : first + 1])
            raise Unparsed(f"line {first + 1}: cannot be read as shell: {line.strip()[:60]}")
        pending += [child for child in reversed(node.children) if child.has_error and not _only_prints(child)]
    return root


def _only_prints(node: Node) -> bool:
    return node.type == "command" and text_of(node).startswith("echo ") and node.start_point[0] == node.end_point[0]
