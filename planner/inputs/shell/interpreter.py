"""Follows a shell script on paper, to learn which commands it would start. No command is ever run."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tree_sitter import Node

from planner.files import naming, read_text
from planner.inputs.reading import LAUNCH_FLAG
from planner.inputs.shell.statements import Jump, Statements, Verdict
from planner.inputs.shell.syntax import Unparsed
from planner.inputs.shell.values import holds, known_part, origin, shown, unknown
from planner.inputs.shell.words import Budget, Value, text_of
from simulator.errors import InputError

_QUIET = {"set", "export", "mkdir", "cd", "rm", "cp", "mv", "touch", "chmod", "sleep", "ulimit", "trap", "module"}


def beside(script: Path, name: str) -> Path | None:
    """A file that a script names. Where the script will be run from is unknown, so its own folder is tried too."""
    tail = known_part(name).lstrip("/") if origin(name) else name
    places = (script.parent / tail, Path(tail), script.parent / Path(tail).name)
    return next((place for place in places if os.path.isfile(place)), None)


class Shell(Statements):
    """Collects the commands that one way through a script would start."""

    def __init__(self, path: Path, variables: dict[str, Value], answers: dict[str, bool], budget: Budget) -> None:
        super().__init__(variables, answers, budget)
        self.path = path
        self.commands: list[list[str]] = []
        self._outer: list[str] = []  # the command that was given this text to run

    def _on_command(self, node: Node, extra: Sequence[Node] = ()) -> Verdict:
        before = [child for child in node.children if child.type == "variable_assignment"]
        words = self.words([*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *extra])
        hidden = {name: self.variables.get(name) for name in (text_of(x.child_by_field_name("name")) for x in before)}
        self._block(before)
        if not words:
            return True
        if words[0].startswith("--") and node.prev_named_sibling:
            self.notes.append(
                f"line {node.start_point[0] + 1}: {shown(words[0])} and what follows never reach the command, "
                "which a comment, a blank line or a missing backslash has ended"
            )
            return False
        verdict = self._start(words, [f"{name}={self.lookup(name)}" for name in hidden])
        self._restore(hidden)
        return verdict

    def _restore(self, hidden: dict[str, Value | None]) -> None:
        for name, value in hidden.items():
            self.variables.pop(name, None)
            if value is not None:
                self.variables[name] = value

    def _start(self, words: list[str], environment: list[str]) -> Verdict:
        name, *rest = words
        if name in self._functions:
            return self._call(self._functions[name], rest)
        match words:
            case ["exit" | "return" | "break" | "continue", *_]:
                raise Jump(name, rest)
            case ["true" | ":" | "false", *_]:
                return name != "false"
            case ["test", *_]:
                return holds(rest, self._operand)
            case ["eval", *_]:
                return self._follow_line(" ".join(rest))
            case ["source" | ".", file, *_]:
                self._source(file)
            case ["set", "--", *arguments]:
                self.arguments = arguments
            case ["exec", _, *_]:
                self._start(rest, environment)
                raise Jump("exit", [])
            case ["mv" | "cp", *_, old, new] if old in self.files:
                self.files[new] = self.files[old]
            case ["let", *_]:
                for expression in rest:
                    self.calculate(expression)
            case ["shift", *_]:
                self.arguments = self.arguments and self.arguments[2 if rest == ["2"] else 1 :]
            case ["read" | "mapfile" | "readarray", *_]:
                for variable in filter(str.isidentifier, rest):
                    whole = name == "read" and "-d" in rest and self._input is not None
                    self.variables[variable] = str(self._input) if whole else unknown(f"{name} {variable}")
                return None
            case ["echo", *_]:
                self._printed.append(" ".join(rest[rest[:1] in (["-n"], ["-e"]) :]) + "\n" * (rest[:1] != ["-n"]))
            case ["expr", *_] | ["bc"] | ["cat"] | ["seq", *_] | ["printf", *_]:
                self._printed.append(self._result(name, rest))
            case _ if name not in _QUIET:
                self._launch([*environment, *words])
                return None
        return True

    def _result(self, name: str, rest: list[str]) -> str:
        """What a harmless program prints. A null stands for output that is not known."""
        if name in ("cat", "bc") and self._input is not None:
            return self._input if name == "cat" else self.calculate(self._input.replace("^", "**"))
        if name == "seq" and re.fullmatch(r"\d{1,3}( \d{1,3})?", " ".join(rest)):
            return " ".join(map(str, range(int(rest[0]) if rest[1:] else 1, int(rest[-1]) + 1)))
        return self.calculate(" ".join(rest)) if name == "expr" else "\0"

    def _call(self, function: Node, arguments: list[str]) -> Verdict:
        saved, self.arguments = self.arguments, None if "$@" in map(origin, arguments[:1]) else arguments
        self._hidden.append({})
        try:
            return self._block(function.children_by_field_name("body"))
        except Jump as jump:
            if jump.args[0] != "return":
                raise
            return {"0": True, "1": False}.get("".join(jump.args[1]))
        finally:
            self._restore(self._hidden.pop())
            self.arguments = saved

    def _source(self, name: str) -> None:
        if path := beside(self.path, name):
            with naming(path):
                self.follow(read_text(path), "return")
        elif not re.search(r"activate|conda|set_env|bashrc|profile", name):
            self.notes.append(f"the script sources {shown(name)}, which was not found beside it")

    def _launch(self, words: list[str]) -> None:
        """Record a command, and follow any command line that it is given as one word, as `bash -c` is."""
        self._printed.append("\0")
        at, line, arguments = self._inner_line(words)
        if line is None:
            self.commands.append(self._outer + words)
            return
        saved = self._outer, dict(self.variables), self._input, self.arguments
        self._outer, self._input, self.arguments = self._outer + words[:at], None, arguments
        self._follow_line(line, "exit")
        self._outer, self.variables, self._input, self.arguments = saved

    def _follow_line(self, line: str, *ends: str) -> Verdict:
        try:
            return self.follow(line, *ends)
        except Unparsed:
            if LAUNCH_FLAG.search(line):
                raise InputError(
                    f"a command line that the script builds is not valid shell: {shown(line)[:60]}"
                ) from None
            return None  # it may be a message, or another language

    def _inner_line(self, words: list[str]) -> tuple[int, str | None, list[str]]:
        for at, word in enumerate(words):
            if at > 1 and words[at - 2].endswith("sh") and re.fullmatch(r"-[a-z]*c", words[at - 1]):
                return at - 2, word, words[at + 2 :]
            if word.endswith(".py") and " " not in word:
                break
            if re.match(r"\s*[^\s-].*\s--\w", line := word.removeprefix("--wrap="), re.S) and not re.match(
                r"\w+=", word
            ):
                return at, line, []
        if self._input and {"bash", "sh", "sbatch", "ssh"} & set(words) and "\0" not in self._input:
            return len(words), self._input, []
        return 0, None, []
