"""The Optuna sampler of real trials: it recalibrates on those that have ended, and proposes the best chance."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import optuna
from optuna.distributions import IntDistribution

from planner.evidence.fitting.bottlenecks import Bottleneck
from planner.evidence.fitting.factors import before_step_times, product
from planner.evidence.learning import learn
from planner.evidence.records import Evidence
from planner.inputs.reading import Reading
from planner.optimize.study.loop import Distributions, FiniteSampler, Parameters
from planner.plan import Calibration, Plan
from planner.scenarios import priced
from planner.trials.tuning import odds
from planner.trials.tuning.pools import Pool, plan_key
from planner.trials.tuning.request import Stop, Trial, seconds_a_token
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.spec.record import MAX_SIZE

LEAST_CHANCE = 0.02  # of a gain; below it for every plan, the tuning ends
LEAST_CHANCE_TO_FIT = 1e-6  # before any plan has finished
MOST_PREEMPTIONS = 2  # of one plan
SHOWN_SIZES = ("tp", "pp", "cp", "ep", "vpp", "micro_batch", "zero")  # only for whoever opens the study with Optuna
DISTRIBUTIONS: Distributions = {name: IntDistribution(0, MAX_SIZE) for name in ("prospect", *SHOWN_SIZES)}


class BestChanceSampler(FiniteSampler):
    """`trials` lists those that count, ended or not. A plan is proposed only if `can_afford` and `can_try` allow."""

    def __init__(
        self,
        pool: Pool,
        hook: Hook | None,
        trials: Callable[[], Sequence[Trial]],
        can_afford: Callable[[Plan], bool],
        can_try: Callable[[Plan], bool],
    ) -> None:
        super().__init__(DISTRIBUTIONS)
        self.calibration = pool.example.calibration
        self.notes: list[str] = []  # of the latest calibration
        self.refusal: Stop = "no plan left"  # why nothing was proposed
        self._pool = pool
        self._hook = hook
        self._trials = trials
        self._can_afford = can_afford
        self._can_try = can_try
        self._learnt_from = 0  # measured trials
        self._priced_after: int | None = None
        self._prospects: dict[str, odds.Prospect] = {}
        self._suspects: Sequence[Bottleneck] = ()
        self._suspicions: list[odds.Suspicion] = []  # one for each suspect

    def plan_of(self, trial: optuna.Trial) -> Plan:
        place: int = trial.params["prospect"]
        return list(self._prospects.values())[place].plan

    def propose(self, study: optuna.Study) -> Parameters | None:
        trials = self._trials()
        self._refresh_prospects(trials)
        keys = list(self._prospects)
        prospects = list(self._prospects.values())
        tried = [(keys.index(plan_key(trial.plan)), trial) for trial in trials]
        chances, gains = odds.odds_of(prospects, tried, self._suspicions)
        is_first = all(trial.outcome and trial.outcome.ending == "pre-empted" for trial in trials)
        if is_first and self._pool.favourite:
            first = keys.index(plan_key(self._pool.favourite))
            chances[first] = gains[first] = math.inf
        has_time_to_beat = any(trial.step_s or trial.outcome is None for trial in trials)
        least_chance = LEAST_CHANCE if has_time_to_beat else LEAST_CHANCE_TO_FIT
        closed = _settled(trials) | self._beaten_earlier(trials)
        untried = [place for place, key in enumerate(keys) if key not in closed]
        promising = [place for place in untried if chances[place] >= least_chance]
        affordable = [place for place in promising if self._can_afford(prospects[place].plan)]
        # A plan that avoids a suspect has a small chance of a large gain, so then the size of the gain counts too.
        merits = gains if self._suspects else chances
        for place in sorted(affordable, key=lambda place: -merits[place]):
            plan = prospects[place].plan
            if self._can_try(plan):
                return {"prospect": place} | {name: getattr(plan.chosen, name) for name in SHOWN_SIZES}
        self.refusal = "no plan left"
        if promising and not affordable:
            self.refusal = "budget"
        elif untried and not promising and has_time_to_beat:
            self.refusal = "nothing to gain"
        return None

    def recalibrate(self, trials: Sequence[Trial]) -> Calibration | None:
        """On all that the trials measured, starting from the input's calibration."""
        runs = [t.measured_plan().replace(id=t.number) for t in trials if t.outcome and t.outcome.measured]
        if len(runs) != self._learnt_from:
            self._learnt_from = len(runs)
            start = self._pool.example.calibration
            if start and not start.is_for(runs[0].cluster.device_name):
                start = None
            try:
                files = [(Path("trials"), Evidence(runs))]
                learnt = learn(files, Reading({}), self._hook, start, plans_are_certain=True)
            except InputError as error:  # what a trial reported cannot be true; its time still counts
                self.notes = [str(error)]
            else:
                self.calibration = learnt.calibration
                self.notes = learnt.notes
                self._suspects = learnt.suspects
        return self.calibration

    def _refresh_prospects(self, trials: Sequence[Trial]) -> None:
        calibration = self.recalibrate(trials)
        if self._priced_after == self._learnt_from:
            return
        self._priced_after = self._learnt_from
        if_guilty = []
        if calibration:
            before = before_step_times(calibration)
            if_guilty = [before.replace(factors=product(before.factors, each.factors)) for each in self._suspects]
        found = [plan for each in (calibration, *if_guilty) for plan in self._pool.plans(each)]
        for key, plan in {plan_key(plan): plan for plan in (*found, *(t.plan for t in trials))}.items():
            plan = self._priced(plan, calibration)
            known = self._prospects.get(key)
            sensitivity = known.sensitivity if known else odds.sensitivity_of(plan, self._hook)
            self._prospects[key] = odds.Prospect(plan, sensitivity)
        self._suspicions = []
        for suspect, its_calibration in zip(self._suspects, if_guilty, strict=True):
            plans = [self._priced(prospect.plan, its_calibration) for prospect in self._prospects.values()]
            self._suspicions.append(odds.Suspicion(suspect.probability, plans))

    def _priced(self, plan: Plan, calibration: Calibration | None) -> Plan:
        if calibration:  # `odds` passes on the trials' residuals itself, with their doubt
            start = self._pool.example.calibration
            calibration = calibration.replace(jobs=start.jobs if start else ())
        return priced(plan.replace(calibration=calibration), self._hook)

    def _beaten_earlier(self, trials: Sequence[Trial]) -> set[str]:
        """The plans that the first calibration has timed, but for the fastest that still runs: the time to beat."""
        failed = {plan_key(trial.plan) for trial in trials if trial.outcome and not trial.step_s}
        times_s = {}
        for key, (plan, _) in self._prospects.items():
            assert plan.predicted
            if "step_time_s" in plan.predicted.measured and key not in failed and self._can_try(plan):
                times_s[key] = seconds_a_token(plan, plan.predicted.step_time_s)
        return set(sorted(times_s, key=times_s.__getitem__)[1:])


def _settled(trials: Sequence[Trial]) -> set[str]:
    """The plans not to try again. Being pre-empted says nothing of a plan, so it gets another turn."""
    preempted = Counter(plan_key(t.plan) for t in trials if t.outcome and t.outcome.ending == "pre-empted")
    others = {plan_key(t.plan) for t in trials if not (t.outcome and t.outcome.ending == "pre-empted")}
    return others | {key for key, count in preempted.items() if count >= MOST_PREEMPTIONS}
