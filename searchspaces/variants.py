"""The variants of one job that a search covers: the combinations of its open knobs' choices."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import product

from searchspaces.knobs import Choice, Choices, Knob, Reach, with_choices
from simulator.scenario import Scenario

Options = Mapping[Knob, Sequence[Choice | None]]  # None leaves the job as it is


class Variants:
    def __init__(
        self, scenario: Scenario, options: Options | None = None, accepts: Callable[[Scenario], bool] | None = None
    ) -> None:
        """`accepts` says whether the framework and its export take a job, whatever the strategy."""
        self.options = options or {}
        self.scenario_of = cache(lambda choices: with_choices(scenario, choices) if choices else scenario)
        self._accepts = accepts
        self._reach_of = {choice: knob.reach for knob, own in self.options.items() for choice in own}
        combinations = (tuple(filter(None, combination)) for combination in product(*self.options.values()))
        self.all: list[Choices] = [
            choices for choices in combinations if not choices or not accepts or accepts(self.scenario_of(choices))
        ]

    def without(self, choices: Choices, *reaches: Reach) -> Choices:
        """All but the choices of the knobs with these reaches."""
        return tuple(choice for choice in choices if self._reach_of[choice] not in reaches)

    def grouped(self, variants: Sequence[Choices], *reaches: Reach) -> dict[Choices, list[Choices]]:
        """Those that differ only in knobs with these reaches, under what they have in common."""
        groups: dict[Choices, list[Choices]] = {}
        for choices in variants:
            groups.setdefault(self.without(choices, *reaches), []).append(choices)
        return groups
