"""The shell's control flow, followed on paper."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tree_sitter import Node

from planner.inputs.shell.assignments import Assignments
from planner.inputs.shell.budget import MAX_ROUNDS, ScriptBudget
from planner.inputs.shell.conditions import Verdict, matches, negated
from planner.inputs.shell.fields import as_text
from planner.inputs.shell.lexing import Token, Unparsed
from planner.inputs.shell.syntax import Code
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import origin, origins, shown, unknown
from planner.inputs.shell.variables import Variables

_COMPOUNDS = ("compound_statement", "subshell", "for_statement", "while_statement", "if_statement", "case_statement")
_WITH_A_FILE = ("<", ">", ">>", ">|", "&>", "&>>")
_STEPS_A_STATEMENT = 4
_PARSING_STEPS = 10
_READS_OPTIONS = re.compile(r"getopts|\$\{?[#1]")


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`, with the word that follows it."""

    def __init__(self, kind: str, argument: str = "") -> None:
        self.kind = kind
        self.argument = argument


@contextmanager
def until(*kinds: str) -> Iterator[None]:
    try:
        yield
    except Jump as jump:
        if jump.kind not in kinds:
            raise


@dataclass(frozen=True)
class Question:
    """A condition that only running the script would settle."""

    answer: bool
    causes: tuple[str, ...]  # the origins of the unknown values in it
    presumed: bool = False  # it asks whether a variable is set, and the user's --env does not set it


@dataclass(frozen=True)
class Executed:
    """A command that runs a program, and not a script or a function."""

    words: list[Text]
    folder: str  # that it runs in, from the script's first one
    is_fed: bool  # by a pipe


@dataclass(frozen=True)
class Redirection:
    """Of a command's input or output, from or to a file."""

    written: Text  # such as `2>> "$LOG"`
    writes: bool
    target: str
    folder: str
    commands: range  # their numbers among those executed


class Statements(Assignments):
    """One way through a script. A condition that it cannot decide takes its answer from `answers`, or is false."""

    def __init__(self, variables: Variables, answers: Mapping[str, bool], budget: ScriptBudget) -> None:
        super().__init__(variables, budget)
        self.answers = answers
        self.asked: dict[str, Question] = {}  # by their text, in order
        self.files: dict[str, Text | None] = {}  # those that the script writes; None if their text is not known
        self.executed: list[Executed] = []
        self._is_fed = False
        self.redirections: list[Redirection] = []
        self.in_background: set[int] = set()  # the numbers of the programs that are started with `&`
        self._code = Code.of(Text())
        self._functions: dict[str, tuple[Code, Node]] = {}
        self._printed: list[Text | None] = []  # None is output that is not known
        self._presumption: bool | None = None  # the likely answer of the test that was just met

    @abstractmethod
    def _on_command(self, node: Node) -> Verdict: ...

    def follow(self, text: Text, *ends: str) -> Verdict:
        """Follow commands, up to their end or to a jump of one of these kinds."""
        self.budget.spend(_PARSING_STEPS + len(text) // 64)
        code = Code.of(text)
        with until(*ends):
            return self._block_of(code, code.tree.root.children)
        return None

    def output(self, commands: Text, written: str) -> Text:
        with self._capturing() as printed, self._in_subshell():
            try:
                self.follow(commands)
            except Unparsed:  # bash too finds that out only now, and goes on
                printed.append(None)
        text = _whole(printed)
        if text is None:
            return Text(unknown(written))
        return text[: len(text.chars.rstrip("\n"))]

    @contextmanager
    def _capturing(self) -> Iterator[list[Text | None]]:
        before = self._printed
        self._printed = []
        try:
            yield self._printed
        finally:
            self._printed = before

    @contextmanager
    def _in_subshell(self, variables: Variables | None = None) -> Iterator[None]:
        before = self.variables
        self.budget.spend(len(before.values) // 64)
        self.variables = variables or before.copy()
        try:
            with until("exit", "return", "break", "continue"):
                yield
        finally:
            self.variables = before

    def _note_executed(self, words: list[Text]) -> None:
        self.executed.append(Executed(words, self.variables.folders[-1], self._is_fed))

    def _decide(self, verdict: Verdict, question: str, causes: Sequence[str]) -> bool:
        if verdict is not None:
            return verdict
        answer = self.answers.get(question, bool(self._presumption))
        asked = Question(answer, tuple(dict.fromkeys(causes)), presumed=self._presumption is not None)
        return self.asked.setdefault(question, asked).answer

    def _condition(self, nodes: Sequence[Node]) -> tuple[Verdict, str, list[str]]:
        """A condition's verdict, its text, and the origins of the unknown values in it."""
        self._presumption = None
        used_before = len(self.unknowns_used)
        verdict = self._block(nodes)
        named = [node for node in nodes if node.is_named]
        if [node.type for node in named] != ["command"]:
            self._presumption = None
        return verdict, self._code.quote(named[0], named[-1]), self.unknowns_used[used_before:]

    def _passes(self, nodes: Sequence[Node]) -> bool:
        return self._decide(*self._condition(nodes))

    def _block_of(self, code: Code, nodes: Sequence[Node]) -> Verdict:
        before = self._code
        self._code = code
        try:
            return self._block(nodes)
        finally:
            self._code = before

    def _block(self, nodes: Sequence[Node]) -> Verdict:
        verdict: Verdict = True
        for node in nodes:
            if not node.is_named:
                continue
            self.budget.spend(_STEPS_A_STATEMENT)
            handler: Callable[[Node], Verdict] = getattr(self, f"_on_{node.type}", self._on_group)
            launched_before = self.launched()
            if redirections := self._redirections_of(node):
                with self._redirected(redirections):
                    verdict = handler(node)
            else:
                verdict = handler(node)
            if self.launched() > launched_before and node.next_sibling and node.next_sibling.type == "&":
                self.in_background.update(range(launched_before, self.launched()))
        return verdict

    def _redirections_of(self, node: Node) -> list[Token]:
        following = self._code.tree.redirections
        if node.type == "command":
            return [token for word in node.children for token in following.get(word.end_byte, [])]
        return following.get(node.end_byte, []) if node.type in _COMPOUNDS else []

    @contextmanager
    def _redirected(self, redirections: list[Token]) -> Iterator[None]:
        code = self._code.text
        input_before = self._input
        reads = [token for token in redirections if token.sign.startswith("<")]
        writes = [token for token in redirections if re.match(r"1?>(?!&)|&>", code.chars[token.start : token.end])]
        if reads:
            self._input = self._read_from(reads[-1])
        to_files = [token for token in redirections if token.sign in _WITH_A_FILE]
        targets = {token.start: self.text(code[token.target_start : token.end]).chars for token in to_files}
        start = len(self._printed)
        folder = self.variables.folders[-1]
        executed_before = len(self.executed)
        try:
            yield
        finally:
            if reads:
                self._input = input_before
            commands = range(executed_before, len(self.executed))
            for token in to_files:
                written = code[token.start : token.end]
                self.redirections.append(
                    Redirection(written, token.sign != "<", targets[token.start], folder, commands)
                )
        if writes:
            name = targets[writes[-1].start]
            kept = [self.files.get(name)] if writes[-1].sign.endswith(">>") else []
            self.files[name] = _whole([*kept, *self._printed[start:]])
        if writes or any(re.fullmatch(r"1?>&2", code.chars[token.start : token.end]) for token in redirections):
            del self._printed[start:]

    def _read_from(self, redirection: Token) -> Text | None:
        target = self._code.text[redirection.target_start : redirection.end]
        if redirection.sign == "<<<":
            return self.text(target) + Text("\n")
        if redirection.body is None:
            return self.files.get(self.text(target).chars)
        body = self._code.text[redirection.body]
        if redirection.sign == "<<-":
            body = Text.joined(body[slice(*line.span(1))] for line in re.finditer(r"\t*(.*\n)", body.chars))
        if set(target.chars) & set("'\"\\"):
            return body
        return as_text(self.expand(body, in_quotes=True, escapable="$`\\"))

    # Statements, by their names in the grammar.

    def _on_group(self, node: Node) -> Verdict:
        return self._block(node.children)

    def _on_subshell(self, node: Node) -> Verdict:
        with self._in_subshell():
            return self._block(node.children)
        return None

    def _on_list(self, node: Node) -> Verdict:
        left, joint, right = node.children
        passed = self._passes([left])
        goes_on = passed if joint.type == "&&" else not passed
        return self._block([right]) if goes_on else passed

    def _on_negated_command(self, node: Node) -> Verdict:
        return negated(self._block(node.children))

    def _on_pipeline(self, node: Node) -> Verdict:
        input_before = self._input
        was_fed = self._is_fed
        for stage in node.named_children:
            with self._capturing() as printed, self._in_subshell():
                self._block([stage])
            self._input = _whole(printed)
            self._is_fed = True
        self._is_fed = was_fed
        self._printed.append(self._input)
        self._input = input_before
        return None

    def _on_if_statement(self, node: Node) -> Verdict:
        others = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        for clause in (node, *others):
            own = [child for child in clause.children if child not in others]
            if clause.type == "else_clause":
                return self._block(own)
            body_start = [child.type for child in own].index("then")
            if self._passes(own[:body_start]):
                return self._block(own[body_start:])
        return True

    def _on_case_statement(self, node: Node) -> Verdict:
        subject = self.text(Text.joined(self._code.words(node.children_by_field_name("value")))).chars
        self._presumption = None
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            for pattern in map(self.pattern, self._code.words(patterns)):
                if self._decide(matches(subject, pattern), shown(f"case {subject} in {pattern}"), origins(subject)):
                    return self._block([child for child in item.children if child not in patterns])
        return True

    def _on_for_statement(self, node: Node) -> Verdict:
        head = Text.joined(self._code.words(node.children_by_field_name("variable")))
        if head.chars.startswith("(("):
            self._count(node, head[2:-2])
            return True
        has_list = any(child.type == "in" for child in node.children)
        listed = self.arguments(self._code.words(node.children_by_field_name("value")))
        for value in listed if has_list else self.variables.arguments or []:
            if origin(value.chars) not in ("$@", "$*"):
                self.variables.set(head.chars, value)
                if not self._round(node):
                    break
        return True

    def _count(self, loop: Node, head: Text) -> None:
        """`for ((start; condition; step))`. With an unknown condition it is followed once."""
        start, condition, step, *_ = [*head.chars.split(";"), "", ""]

        def value(expression: str) -> str:
            return self.calculate(self.text(Text(expression), in_quotes=True).chars)

        value(start)
        for _ in range(MAX_ROUNDS):
            goes_on = value(condition.strip() or "1")
            if goes_on == "0" or not self._round(loop) or origin(goes_on):
                break
            value(step)

    def _round(self, loop: Node) -> bool:
        """Follow a loop's body, and say whether the loop goes on."""
        try:
            self._block(loop.children_by_field_name("body"))
        except Jump as jump:
            if jump.kind not in ("break", "continue"):
                raise
            if jump.argument.isdecimal() and int(jump.argument) > 1:  # it is meant for an outer loop
                raise Jump(jump.kind, str(int(jump.argument) - 1)) from None
            return jump.kind == "continue"
        return True

    def _on_while_statement(self, node: Node) -> Verdict:
        ends_when = node.children[0].type == "until"
        for _ in range(MAX_ROUNDS):
            launched_before = self.launched()
            verdict, question, causes = self._condition(node.children_by_field_name("condition"))
            if verdict is None and _READS_OPTIONS.search(question):
                self.notes.append("the script takes options; it is read as if started without any. --arg gives them")
                break
            if self._decide(verdict, question, causes) == ends_when or not self._round(node):
                break
            restarts_a_run = question in ("true", ":") and self.launched() > launched_before
            if verdict is None or restarts_a_run:
                break
        return True

    @abstractmethod
    def launched(self) -> int:
        """How many programs have been started so far."""

    def _on_function_definition(self, node: Node) -> Verdict:
        name = Text.joined(self._code.words(node.children_by_field_name("name")))
        self._functions[name.chars] = (self._code, node)
        return True

    def _call(self, name: str, arguments: list[Text]) -> Verdict:
        code, definition = self._functions[name]
        before = self.variables.arguments
        passes_unknown_ones = bool(arguments) and origin(arguments[0].chars) == "$@"
        self.variables.arguments = None if passes_unknown_ones else arguments
        self._hidden.append({})
        try:
            return self._block_of(code, definition.children_by_field_name("body"))
        except Jump as jump:
            if jump.kind != "return":
                raise
            return jump.argument == "0" if jump.argument.isdecimal() else None
        finally:
            self.variables.restore(self._hidden.pop())
            self.variables.arguments = before


def _whole(printed: Sequence[Text | None]) -> Text | None:
    known = [text for text in printed if text is not None]
    return Text.joined(known) if len(known) == len(printed) else None
