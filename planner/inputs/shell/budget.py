"""Limits on the work of following a script."""

from dataclasses import dataclass

from planner.inputs.shell.text import Text
from simulator.errors import InputError

MAX_STEPS = 500_000
MAX_VALUE_LENGTH = 2**17
MAX_ROUNDS = 1000  # of one loop
MAX_WORDS = 4000  # of one command or list
MAX_EXPRESSION = 1000  # characters of arithmetic, or of a pattern and its subject
# Copying this much takes about as long as one step.
_CHARACTERS_A_STEP = 64
_PIECES_A_STEP = 8


@dataclass
class ScriptBudget:
    """The work left for a whole script, over all its branches."""

    steps: int = MAX_STEPS

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise InputError(f"following the script takes more than the limit of {MAX_STEPS:,} steps")

    def spend_on(self, text: Text) -> Text:
        if len(text) > MAX_VALUE_LENGTH:
            raise InputError(f"a value grows past the limit of {MAX_VALUE_LENGTH:,} characters")
        self.spend(1 + len(text) // _CHARACTERS_A_STEP + len(text.pieces) // _PIECES_A_STEP)
        return text
