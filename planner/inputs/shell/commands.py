"""Simple commands: assignments, tests, and the builtins that steer a script."""

import re
from abc import abstractmethod

from tree_sitter import Node

from planner.inputs.shell.assignments import DECLARERS
from planner.inputs.shell.conditions import Verdict, holds
from planner.inputs.shell.fields import as_pattern
from planner.inputs.shell.lexing import ASSIGNMENT, condition_words, line_of
from planner.inputs.shell.programs import FILTERS, PRINTERS, printf
from planner.inputs.shell.statements import Jump, Statements
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import known_part, origin, shown, unknown

# These succeed, and start nothing.
_QUIET = {"mkdir", "rm", "cp", "mv", "touch", "chmod", "sleep", "ulimit", "trap", "module", "shopt", "wait"}
_OUTSIDE_VARIABLE = re.compile(r"\$(\w+)")


class Commands(Statements):
    @abstractmethod
    def _start_program(self, words: list[Text], settings: list[Text]) -> Verdict:
        """A command that is no builtin. `settings` are the `NAME=value` words ahead of it."""

    @abstractmethod
    def _source(self, name: str) -> None: ...

    @abstractmethod
    def _follow_line(self, line: Text) -> Verdict:
        """Follow a command line that the script has built."""

    def _on_command(self, node: Node) -> Verdict:
        written = self._code.words(node.children)
        assignments = []
        while written and (target := ASSIGNMENT.match(written[0].chars)):
            assignments.append((written.pop(0), target))
        head = written[0].chars if written else ""
        if head.startswith("(("):
            result = self._arithmetic(written[0][2:-2]).chars
            return None if origin(result) else result != "0"
        if re.match(r"\[\[\s", head):
            return self._test(self._extended_test_words(written[0]), node, extended=True)
        if head in DECLARERS:
            self.declare(head, written[1:])
            return True
        words = self.arguments(written)
        if not words:
            used_before = len(self.unknowns_used)
            for word, target in assignments:
                self.assign(word, target)
            ran_a_program = any(cause.startswith(("$(", "`")) for cause in self.unknowns_used[used_before:])
            return None if ran_a_program else True
        if words[0].chars.startswith("--") and node.start_byte > 0:
            self.notes.append(
                f"line {line_of(self._code.text.chars, node.start_byte)}: {shown(words[0].chars)} and what follows "
                "never reach the command, which a comment, a blank line or a missing backslash has ended"
            )
            return False
        return self._run_with(assignments, words, node)

    def _run_with(self, assignments: list[tuple[Text, re.Match[str]]], words: list[Text], node: Node) -> Verdict:
        """Assignments ahead of a command hold for that command alone."""
        hidden = {target["name"]: self.variables.values.get(target["name"]) for _, target in assignments}
        newly_exported = hidden.keys() - self.variables.exported
        for word, target in assignments:
            self.assign(word, target)
        self.variables.exported |= newly_exported
        settings = [word[: target.end()] + self.variables.text(target["name"]) for word, target in assignments]
        try:
            return self._run(words, settings, node)
        finally:
            self.variables.restore(hidden)
            self.variables.exported -= newly_exported

    def _run(self, words: list[Text], settings: list[Text], node: Node) -> Verdict:
        name, *rest = (word.chars for word in words)
        if name in self._functions:
            return self._call(name, words[1:])
        match [name, *rest]:
            case ["exit" | "return" | "break" | "continue", *_]:
                raise Jump(name, "".join(rest[:1]))
            case ["true" | ":" | "false", *_]:
                return name != "false"
            case ["[", *operands, "]"] | ["test", *operands]:
                return self._test(operands, node, extended=False)
            case ["eval", *_]:
                return self._follow_line(Text.joined(words[1:], " "))
            case ["source" | ".", file, *_]:
                self._source_with(file, words[2:])
            case ["exec", _, *_]:
                self._run(words[1:], settings, node)
                raise Jump("exit")
            case ["time" | "builtin", _, *_]:
                return self._run(words[1:], settings, node)
            case ["set", *_]:
                self._set(words[1:])
            case ["cd" | "pushd" | "popd", *_]:
                self.variables.change_folder(name, rest)
            case ["shift", *_]:
                return self._shift("".join(rest[:1]) or "1")
            case ["unset", *_]:
                self.unset(rest)
            case ["let", *_]:
                results = [self.calculate(expression) for expression in rest] or ["0"]
                return None if origin(results[-1]) else results[-1] != "0"
            case ["read" | "mapfile" | "readarray", *_]:
                return self.read(name, rest)
            case ["getopts", letters, variable]:
                return self._getopts(letters, variable)
            case ["printf", "-v", variable, *_]:
                printed = printf(words[3:])
                self.variables.set(variable, Text(unknown(f"printf -v {variable}")) if printed is None else printed)
            case _ if name in DECLARERS:
                for argument in words[1:]:
                    self._declare_expanded(name, "x" if name == "export" else "", argument)
            case _:
                return self._run_program(words, settings)
        return True

    def _run_program(self, words: list[Text], settings: list[Text]) -> Verdict:
        """The programs whose effect is known are followed too."""
        name, *rest = (word.chars for word in words)
        match [name, *rest]:
            case _ if name in PRINTERS:
                printed = PRINTERS[name](words[1:])
                self._printed.append(printed and self.budget.spend_on(printed))
            case _ if name in FILTERS and self._input and not origin(self._input.chars + "".join(rest)):
                self._printed.append(FILTERS[name](rest, self.budget.spend_on(self._input)))
            case ["expr", *_]:
                self._printed.append(self._whole_number(" ".join(rest)))
            case ["bc"] if self._input is not None:
                self._printed.append(self._whole_number(self._input.chars.replace("^", "**")))
            case ["cat"] | ["cat", "-"]:
                self._printed.append(self._input)
            case ["cat", file]:
                self._printed.append(self.files.get(file))
            case ["tee", file]:
                self.files[file] = self._input
                self._printed.append(self._input)
            case ["mv" | "cp", *_, old, new] if old in self.files:
                self.files[new] = self.files[old]
            case _ if name not in _QUIET and name != "exec":
                return self._start_program(words, settings)
        self._note_executed(words)
        return True

    def _whole_number(self, expression: str) -> Text | None:
        """`expr` and `bc` agree with the shell's arithmetic on plain numbers."""
        if not re.fullmatch(r"[-+*/%()\d\s]*", known_part(expression)) or re.search(r"\b0\d", expression):
            return None
        return Text(self.calculate(expression) + "\n")

    def _source_with(self, file: str, arguments: list[Text]) -> None:
        before = self.variables.arguments
        if arguments:
            self.variables.arguments = arguments
        self._source(file)
        if arguments:
            self.variables.arguments = before

    def _set(self, words: list[Text]) -> None:
        options = " ".join(word.chars for word in words)
        if words and words[0].chars == "--":
            passes_unknown_ones = len(words) > 1 and origin(words[1].chars) == "$@"
            self.variables.arguments = None if passes_unknown_ones else words[1:]
        elif switch := re.search(r"(?:^| )([-+])(?:[a-z]*a[a-z]*|o allexport)\b", options):
            self.variables.exports_all = switch[1] == "-"

    def _shift(self, count: str) -> Verdict:
        if not re.fullmatch(r"[0-9]{1,3}", count):
            return None
        if self.variables.arguments is None:
            self.variables.shifted += int(count)
        elif int(count) > len(self.variables.arguments):
            return False
        else:
            self.variables.arguments = self.variables.arguments[int(count) :]
        return True

    def _getopts(self, letters: str, variable: str) -> Verdict:
        """Options that are joined in one word, as in `-ab`, are left unknown."""
        if (arguments := self.variables.arguments) is None:
            return None
        position = self.variables.text("OPTIND").chars
        index = int(position) if re.fullmatch(r"[1-9][0-9]{0,2}", position) else 1
        self.variables.set("OPTIND", Text(str(index)))
        if index > len(arguments) or not re.match(r"-\w", arguments[index - 1].chars):
            return False
        option = arguments[index - 1]
        letter = option.chars[1]
        value = option[2:]
        if f"{letter}:" not in letters and value:
            return None
        if f"{letter}:" in letters and not value:
            value = Text.joined(arguments[index : index + 1])
            index += 1
        self.variables.set(variable, Text(letter if letter in letters else "?"))
        self.variables.set("OPTARG", value)
        self.variables.set("OPTIND", Text(str(index + 1)))
        return True

    def _extended_test_words(self, test: Text) -> list[str]:
        words: list[str] = []
        for stretch in condition_words(test.chars)[1:-1]:
            previous = words[-1] if words else ""
            if previous == "=~":
                words.append(as_pattern(self.expand(test[stretch]), re.escape))
            elif previous in ("=", "==", "!="):
                words.append(self.pattern(test[stretch]))
            else:
                words.append(self.text(test[stretch]).chars)
        return words

    def _test(self, words: list[str], node: Node, extended: bool) -> Verdict:
        self.budget.spend(len(words) ** 2)
        if name := _variable_tested_for_emptiness(words):
            statement = node.parent or node
            if re.search(rf"\b{name}=", self._code.quote(statement, statement)):
                # `[ -z "$X" ] && X=4` is the long way to write `${X:-4}`.
                self.defaults.setdefault(f"${name}", "")
                words = [*words[:-1], ""]
            elif self.described and not name.startswith("SLURM_"):
                self._presumption = holds([*words[:-1], ""])
        return holds(words, self.calculate if extended else None)


def _variable_tested_for_emptiness(words: list[str]) -> str | None:
    """The name in `[ -z "$NAME" ]` or `[ -n "$NAME" ]`, if its value comes from outside the script."""
    if words[-2:-1] not in (["-z"], ["-n"]) or known_part(words[-1]):
        return None
    variable = _OUTSIDE_VARIABLE.fullmatch(origin(words[-1]) or "")
    return variable[1] if variable else None
