"""The ways that a script may go, where its conditions depend on what only running it would tell."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from planner.inputs.shell.interpreter import Shell
from planner.inputs.shell.words import Budget, Value
from simulator.errors import InputError

MAX_WAYS = 256
Found = TypeVar("Found")


def ways(
    text: str, path: Path, variables: dict[str, Value], budget: Budget, find: Callable[[Shell], list[Found]]
) -> Iterator[tuple[str, Shell, list[Found]]]:
    """Each way in which `find` finds something, with the condition that was changed to take it.

    Every open condition is tried both ways, one at a time, so the work grows with their number and not its power.
    """
    pending, tried = deque([("", dict[str, bool]())]), set[str]()
    for _ in range(MAX_WAYS):
        if not pending:
            return
        changed, answers = pending.popleft()
        shell = Shell(path, variables, answers, budget)
        try:
            shell.follow(text, "exit", "return", "break", "continue")
        except RecursionError:
            raise InputError("the script nests or calls itself too deeply") from None
        free = [question for question in shell.asked if question not in answers]
        if found := find(shell):
            yield changed, shell, found
            free = [question for question in free if question not in tried]
            tried.update(free)
        elif free and tried and free[-1] in tried:
            continue
        else:
            free = free[-1:]  # most often a check that ends the script: pass it
        pending += [
            (question if found else changed, answers | {question: not shell.asked[question]}) for question in free
        ]
    if pending:
        raise InputError(
            f"the script has more than the limit of {MAX_WAYS} conditions that only running it would settle"
        )
