"""The ways that a script may go, where its conditions depend on what only running it would tell."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from planner.inputs.caller import Caller
from planner.inputs.shell.budget import ScriptBudget
from planner.inputs.shell.interpreter import Launch, Scheduler, Shell
from planner.inputs.shell.text import Text
from simulator.errors import InputError

MAX_WAYS = 256
Find = Callable[[Shell], list[Launch]]


@dataclass(frozen=True)
class Way:
    shell: Shell
    launches: list[Launch]  # those that were looked for
    changed: str  # the condition that was answered otherwise to come here; empty for the first way


class Script:
    """A script and its caller. Each way through it is followed once, however often it is asked for."""

    def __init__(self, path: Path, text: str, caller: Caller, scheduler: Scheduler = lambda *_: {}) -> None:
        self.path = path
        self.text = text
        self.caller = caller
        self.scheduler = scheduler
        self._budget = ScriptBudget()
        self._followed: dict[frozenset[tuple[str, bool]], Shell] = {}

    def follow(self, answers: Mapping[str, bool]) -> Shell:
        """The way on which these conditions have these answers."""
        key = frozenset(answers.items())
        if key not in self._followed:
            shell = Shell(self.path, self.caller, answers, self._budget, self.scheduler)
            try:
                shell.run_script(Text.of_file(self.path, self.text))
            except RecursionError:
                raise InputError("the script nests or calls itself too deeply") from None
            self._followed[key] = shell
        return self._followed[key]

    def ways(self, find: Find, thorough: bool = False) -> Iterator[Way]:
        """Each way on which `find` finds something.

        Every open condition is tried both ways, one at a time, so the work grows with their number and not its power.
        Where a way finds nothing, only its last condition is changed, unless the search is `thorough`.
        """
        pending: deque[tuple[str, dict[str, bool]]] = deque([("", {})])
        tried: set[str] = set()
        for _ in range(MAX_WAYS):
            if not pending:
                return
            changed, answers = pending.popleft()
            shell = self.follow(answers)
            launches = find(shell)
            still_open = [question for question in shell.asked if question not in answers]
            if launches:
                yield Way(shell, launches, changed)
                for question in still_open:
                    if question not in tried and not shell.asked[question].presumed:
                        pending.append((question, _otherwise(shell, question)))
                tried.update(still_open)
            elif thorough and not answers:
                pending += [(changed, _otherwise(shell, question)) for question in still_open[: MAX_WAYS // 2]]
            elif still_open and still_open[-1] not in tried:
                # The last condition is most often a check that ended the script: pass it.
                pending.append((changed, _otherwise(shell, still_open[-1])))
        if pending:
            raise InputError(
                f"the script has more than the limit of {MAX_WAYS} conditions that only running it would settle"
            )


def _otherwise(shell: Shell, question: str) -> dict[str, bool]:
    return {**shell.answers, question: not shell.asked[question].answer}
