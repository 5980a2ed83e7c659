"""A script's syntax tree."""

import re
from functools import lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from planner.readers.shell_words import text_of
from simulator.errors import InputError

MAX_SCRIPT_BYTES = 2**18


@lru_cache(maxsize=8)
def parse(text: str) -> Node:
    if len(text) > MAX_SCRIPT_BYTES:
        raise InputError(f"larger than the limit of {MAX_SCRIPT_BYTES // 1024} KiB for a script")
    text = re.sub(r"`#[^`\n]*`", "", text)  # a comment among continued lines, which the grammar misreads
    root = Parser(Language(tree_sitter_bash.language())).parse(text.encode() + b"\n").root_node
    pending = [root]
    while pending:
        node = pending.pop()
        if node.is_missing or (node.is_error and re.search(r"""--[a-z]|\w=|["']""", text_of(node))):
            line = text.splitlines()[node.start_point[0] :][:1]
            raise InputError(f"line {node.start_point[0] + 1}: cannot be read as shell: {''.join(line).strip()[:60]}")
        pending += [child for child in reversed(node.children) if child.has_error and not _only_prints(child)]
    return root


def _only_prints(node: Node) -> bool:
    return node.type == "command" and text_of(node).startswith("echo ") and node.start_point[0] == node.end_point[0]
