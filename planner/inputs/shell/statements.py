"""The shell's control flow and assignments, followed on paper."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tree_sitter import Node

from planner.inputs.shell.syntax import parse
from planner.inputs.shell.values import holds, matches, origin, shown, unknown
from planner.inputs.shell.words import Budget, Value, Words, text_of

MAX_ROUNDS = 1000  # of one loop
Verdict = bool | None  # None: only running it would tell
_TESTS = ("binary_expression", "unary_expression", "parenthesized_expression")


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""


@contextmanager
def _until(*jumps: str) -> Iterator[None]:
    try:
        yield
    except Jump as jump:
        if jump.args[0] not in jumps:
            raise


class Statements(Words):
    """One way through a script. A condition that it cannot decide takes its answer from `answers`, or is false."""

    def __init__(self, variables: dict[str, Value], answers: dict[str, bool], budget: Budget) -> None:
        super().__init__(dict(variables), budget)
        self.answers = answers
        self.asked: dict[str, bool] = {}  # the conditions met, in order
        self.files: dict[str, str] = {}  # those that the script writes from here-documents
        self.notes: list[str] = []
        self._functions: dict[str, Node] = {}
        self._hidden: list[dict[str, Value | None]] = []  # for each running function, what its locals hide
        self._printed: list[str] = []
        self._input: str | None = None

    def follow(self, text: str, *ends: str) -> Verdict:
        self.budget.spend(20 + len(text) // 16)
        with _until(*ends):
            return self._block(parse(text).named_children)
        return None

    def output(self, substitution: Node) -> str:
        saved, self._printed = (dict(self.variables), self._printed), []
        self.budget.spend(len(self.variables) // 64)
        with _until("exit", "return"):
            self._block(substitution.named_children)
        printed = "".join(self._printed).rstrip("\n")
        self.variables, self._printed = saved
        return unknown(text_of(substitution)) if "\0" in printed else printed

    def _decide(self, verdict: Verdict, question: str) -> bool:
        if verdict is not None:
            return verdict
        question = " ".join(question.split())
        return self.asked.setdefault(question, self.answers.get(question, False))

    def _passes(self, nodes: Sequence[Node]) -> bool:
        return self._decide(self._block(nodes), "; ".join(text_of(node) for node in nodes if node.is_named))

    def _block(self, nodes: Sequence[Node]) -> Verdict:
        verdict: Verdict = True
        for node in nodes:
            if node.is_named and node.type != "comment":
                self.budget.spend(2)
                handler: Callable[[Node], Verdict] = getattr(self, f"_on_{node.type}", self._on_group)
                verdict = handler(node)
        return verdict

    # Statements, by their names in the grammar.

    def _on_group(self, node: Node) -> Verdict:
        if node.children and node.children[0].type == "((":
            result = self.calculate(self.interpolate(node, 2, 2))
            return None if origin(result) else result != "0"
        return self._block(node.children)

    def _on_subshell(self, node: Node) -> Verdict:
        saved = dict(self.variables)
        with _until("exit"):
            self._block(node.children)
        self.variables = saved
        return None

    def _on_list(self, node: Node, extra: Sequence[Node] = ()) -> Verdict:
        left, *others = [child for child in node.children if child.type != "comment"]
        passed = self._passes([left])
        return self._redirected(others[-1], extra) if others and passed == (others[0].type == "&&") else passed

    def _on_negated_command(self, node: Node) -> Verdict:
        return None if (verdict := self._block(node.children)) is None else not verdict

    def _on_pipeline(self, node: Node) -> Verdict:
        saved, before = self._printed, self._input
        for stage in node.named_children:
            self._printed = []
            self._block([stage])
            self._input = "".join(self._printed)
        saved += self._printed
        self._printed, self._input = saved, before
        return None

    def _on_test_command(self, node: Node) -> Verdict:
        def flatten(part: Node) -> list[str]:
            return (
                [word for child in part.children for word in flatten(child)]
                if part.type in _TESTS
                else [self.text(part)]
            )

        words = [word for child in node.children[1:-1] for word in flatten(child)]
        if unset := self._awaits_default(node, words):
            self.defaults.setdefault(unset, "")
            words[-1] = ""
        self.budget.spend(len(words) ** 2)
        return holds(words, self._operand)

    def _awaits_default(self, test: Node, words: list[str]) -> str | None:
        """The variable of `[ -z "$X" ] && X=4`, which is the long way to write `${X:-4}`."""
        name = re.fullmatch(r"\$(\w+)", origin(words[-1]) or "") if words[-2:-1] in (["-z"], ["-n"]) else None
        return name[1] if name and re.search(rf"\b{name[1]}=", text_of(test.parent)) else None

    def _on_if_statement(self, node: Node) -> Verdict:
        kinds = [child.type for child in node.children]
        body = kinds.index("then") if "then" in kinds else 0
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        if node.type == "else_clause" or self._passes(node.children[:body]):
            self._block([child for child in node.children[body:] if child not in clauses])
            return True
        taken = any(map(self._on_if_statement, clauses))
        return taken or node.type == "if_statement"

    def _on_case_statement(self, node: Node) -> Verdict:
        subject = self.text(node.child_by_field_name("value"))
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            for pattern in map(self.text, patterns):
                if self._decide(matches(subject, pattern), shown(f"case {subject} in {pattern}")):
                    return self._block([child for child in item.children if child not in patterns])
        return True

    def _on_for_statement(self, node: Node) -> Verdict:
        name, listed = text_of(node.child_by_field_name("variable")), node.children_by_field_name("value")
        with _until("break"):
            for value in self.words(listed) if listed else self.arguments or []:
                if origin(value) not in ("$@", "$*"):
                    self.variables[name] = value
                    self._round(node)
        return True

    def _round(self, loop: Node) -> None:
        with _until("continue"):
            self._block(loop.children_by_field_name("body"))

    def _on_c_style_for_statement(self, node: Node) -> Verdict:
        def calculate(field: str) -> list[str]:
            return [
                self.calculate(self.interpolate(part)) for part in node.children_by_field_name(field) if part.is_named
            ]

        calculate("initializer")
        with _until("break"):
            for _ in range(MAX_ROUNDS):
                if (verdict := "".join(calculate("condition"))) == "0":
                    break
                self._round(node)
                calculate("update")
                if verdict != "1":
                    break
        return True

    def _on_while_statement(self, node: Node) -> Verdict:
        condition = node.children_by_field_name("condition")
        question = " ".join(text_of(part) for part in condition if part.is_named)
        with _until("break"):
            for _ in range(MAX_ROUNDS):
                verdict = self._block(condition)
                if verdict is None and re.search(r"getopts|\$\{?[#1]", question):
                    self.notes.append("the script takes options; it is read as if started without any")
                    break
                if self._decide(verdict, question) == (node.children[0].type == "until"):
                    break
                self._round(node)
                if verdict is None or question in ("true", ":"):  # such as a loop that restarts a failed run
                    break
        return True

    def _on_function_definition(self, node: Node) -> Verdict:
        self._functions[text_of(node.child_by_field_name("name"))] = node
        return True

    def _on_unset_command(self, node: Node) -> Verdict:
        self.variables |= {name: {} for name in self.words(node.named_children)}
        return True

    def _on_declaration_command(self, node: Node) -> Verdict:
        options = "".join(text_of(child) for child in node.named_children if child.type == "word")
        for child in node.named_children:
            name = text_of(child.child_by_field_name("name") or child)
            if node.children[0].type == "local" and self._hidden:
                self._hidden[-1].setdefault(name, self.variables.get(name))
            if "A" in options:
                self.variables[f"-A {name}"] = ""
            if child.type == "variable_assignment":
                self._on_variable_assignment(child)
                if "i" in options:
                    self.variables[name] = self.calculate(self.lookup(name))
            elif child.type == "variable_name" and node.children[0].type != "export":
                self.variables.setdefault(name, {})
        return True

    def _on_variable_assignment(self, node: Node) -> Verdict:
        target, given = node.child_by_field_name("name"), node.child_by_field_name("value")
        name, adds = text_of(target).partition("[")[0], any(child.type == "+=" for child in node.children)
        old = self.variables.get(name, {})
        array = {"0": old} if isinstance(old, str) else dict(old)
        self.budget.spend(len(array) // 16)
        if given and given.type == "array":
            array = array if adds else {}
            for word in self.words(given.named_children):
                keyed = re.fullmatch(r"\[([^]]+)]=(.*)", word, re.S)
                array[keyed[1] if keyed else str(len(array))] = keyed[2] if keyed else word
        elif target and target.type == "subscript":
            key = self.key(name, self.text(target.child_by_field_name("index")))
            array[key] = array.get(key, "") * adds + self.text(given)
        else:
            array["0"] = array.get("0", "") * adds + self.text(given)
        self.budget.spend(0, "".join(array.values()))
        self.variables[name] = array["0"] if list(array) == ["0"] and not (given and given.type == "array") else array
        return None if given and given.type == "command_substitution" else True

    def _on_redirected_statement(self, node: Node) -> Verdict:
        redirects = [child for child in node.children if child.type.endswith("redirect")]
        inner = [part for redirect in redirects for part in redirect.named_children]
        saved, target, extra = self._input, None, list[Node]()
        for part in redirects + inner:
            if part.type == "file_redirect" and (places := part.children_by_field_name("destination")):
                extra += places[1:]  # the grammar takes the command's later arguments for more files
                target = self.text(places[0]) if part.children[0].type in (">", ">>") else target
            elif part.type == "heredoc_body":
                quoted = any(set(text_of(start)) & set("'\"\\") for start in inner if start.type == "heredoc_start")
                self._input = text_of(part) if quoted else self.interpolate(part)
        start, body = len(self._printed), node.child_by_field_name("body")
        verdict = self._redirected(body, extra) if body else True
        if target is not None:
            self.files[target] = "".join(self._printed[start:])
            del self._printed[start:]
        self._input = saved
        return verdict

    def _redirected(self, node: Node, extra: Sequence[Node]) -> Verdict:
        if node.type == "list":
            return self._on_list(node, extra)
        return self._on_command(node, extra) if node.type == "command" else self._block([node])

    @abstractmethod
    def _on_command(self, node: Node, extra: Sequence[Node] = ()) -> Verdict:
        """`extra` holds arguments that stand after a redirection."""
