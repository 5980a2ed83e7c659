"""The one loop of trials: ask the sampler, evaluate what the trial holds, and tell the study."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

Distributions = dict[str, BaseDistribution]
Parameters = dict[str, Any]


class FiniteSampler(optuna.samplers.BaseSampler):
    """A sampler that proposes all of a trial's parameters at once, and that can run out of proposals.

    Optuna creates a trial before it consults the sampler. So that none is created in vain, `has_next` works the
    proposal out beforehand, and the next trial takes it.
    """

    def __init__(self, distributions: Distributions) -> None:
        self.distributions = distributions
        self._next: Parameters | None = None

    @abstractmethod
    def propose(self, study: optuna.Study) -> Parameters | None:
        """The next trial's parameters, or None if nothing is worth a trial now."""

    def has_next(self, study: optuna.Study) -> bool:
        if self._next is None:
            self._next = self.propose(study)
        return self._next is not None

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> Distributions:
        return self.distributions

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Distributions) -> Parameters:
        if not self.has_next(study):
            raise optuna.TrialPruned("the sampler has nothing left to propose")
        proposal = self._next
        self._next = None
        assert proposal is not None
        return proposal

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"the sampler's proposal has no {param_name}")


def ask(study: optuna.Study, distributions: Distributions) -> optuna.Trial | None:
    """The next trial, with its parameters; None if the sampler has run out."""
    if isinstance(study.sampler, FiniteSampler):
        if not study.sampler.has_next(study):
            return None
        # Optuna consults no sampler about a parameter with one value, so a space of one point would never move on.
        if all(distribution.single() for distribution in distributions.values()):
            trial = study.ask(distributions)
            trial.relative_params  # noqa: B018 (reading it takes the proposal)
            return trial
    return study.ask(distributions)


def tell(study: optuna.Study, trial: optuna.Trial, value: float | None) -> None:
    """A trial without a value is pruned."""
    if value is None:
        study.tell(trial, state=TrialState.PRUNED)
    else:
        study.tell(trial, value)


def run_trials(
    study: optuna.Study,
    distributions: Distributions,
    evaluate: Callable[[optuna.Trial], float | None],
    should_stop: Callable[[], bool],
    after_each: Callable[[], None] | None = None,
) -> None:
    """Until the sampler runs out, or `should_stop`."""
    while not should_stop() and (trial := ask(study, distributions)):
        tell(study, trial, evaluate(trial))
        if after_each:
            after_each()
