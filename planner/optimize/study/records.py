"""What a search writes into its study, and reads back from other processes and earlier runs."""

import hashlib
import json
import math
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from planner.optimize.objective import Objective, Solved
from planner.optimize.result import Options
from planner.optimize.study.findings import Findings
from planner.optimize.study.parameters import LayoutParameters
from searchspaces.layout import Layout, Sharding
from simulator.cost.grid import Grid
from simulator.errors import InputError
from simulator.spec import Strategy

FORMAT = 1
ROUTING_KEYS = ("balancing", "groups", "top_groups")  # of `model.moe`


class TrialRecords:
    """Each trial carries a user attribute `result`: its layout, its bound, its strategy, and how it was priced."""

    def __init__(self, objective: Objective, parameters: LayoutParameters, findings: Findings, *, shared: bool) -> None:
        self._parameters = parameters
        self._findings = findings
        self._shared = shared
        self._pricing = _pricing_digest(objective, parameters) if shared else None
        self._seen: set[int] = set()  # trial numbers

    def write(self, trial: optuna.Trial, solved: Solved) -> None:
        self._findings.record(solved)
        self._seen.add(trial.number)
        has_bound = solved.bound_s < math.inf  # JSON has no infinity
        result = {
            "pricing": self._pricing,
            "layout": self._parameters.of(solved.layout),
            "bound_s": solved.bound_s if has_bound else None,
            "strategy": solved.strategy and solved.strategy.to_dict(),
        }
        trial.set_user_attr("result", result)
        if has_bound and solved.strategy is None:
            trial.report(solved.bound_s, 0)  # TPE ranks pruned trials by this

    def catch_up(self, study: optuna.Study) -> set[Layout]:
        """Adds the trials that others have finished to the findings. Returns the layouts that they are working on."""
        running: set[Layout] = set()
        if not self._shared:
            return running
        for trial in study.get_trials(deepcopy=False):
            if trial.number in self._seen:
                continue
            if trial.state.is_finished():
                self._seen.add(trial.number)
                if trial.user_attrs.get("result", {}).get("pricing") == self._pricing:
                    self._findings.record(self._solved_in(trial))
            elif self._parameters.are_complete(trial.params):
                running.add(self._parameters.layout_in(trial.params))
        return running

    def _solved_in(self, trial: FrozenTrial) -> Solved:
        result = trial.user_attrs["result"]
        solved = Solved(self._parameters.layout_in(result["layout"]), bound_in(trial))
        if trial.state != TrialState.COMPLETE or trial.value is None:
            return solved
        return solved._replace(step_s=trial.value, strategy=Strategy.parse(result["strategy"]))


def bound_in(trial: FrozenTrial) -> float:
    bound_s: float | None = trial.user_attrs["result"]["bound_s"]
    return math.inf if bound_s is None else bound_s


def _pricing_digest(objective: Objective, parameters: LayoutParameters) -> str:
    """Times depend on the constants, the calibration and the formulas too. Trials priced otherwise stay, unused."""
    layouts = objective.layouts
    scenario = layouts.scenario
    probe = Layout(Grid(layouts.dense_grids[0], layouts.expert_grids[-1]), Sharding(1, 1, None, True))
    costings = [objective.tables.costing(probe._replace(choices=choices)) for choices in layouts.variants.all]
    calibration = objective.plan.calibration
    pricing = [
        scenario.constants,
        scenario.device.to_dict(),
        scenario.framework.version,
        [getattr(scenario.model.moe, key, None) for key in ROUTING_KEYS],
        [costing.cost(layer, ()) for costing in costings for layer in (*costing.body, costing.last)],
        [job.to_dict() for job in calibration.jobs] if calibration else None,
        list(parameters.distributions),
    ]
    return hashlib.sha256(json.dumps(pricing, sort_keys=True).encode()).hexdigest()[:16]


def claim(study: optuna.Study, objective: Objective, options: Options) -> None:
    """Marks a new study with the search's inputs, and refuses one that was made for others."""
    if options.storage is None:
        return
    inputs = _inputs(objective, options)
    has_trials = bool(study.get_trials(deepcopy=False))  # first: another process marks a study before its first trial
    made_for = study.user_attrs.get("inputs")
    if made_for is None and not has_trials:
        study.set_user_attr("format", FORMAT)
        study.set_user_attr("inputs", inputs)
        return
    differing = [name for name, value in inputs.items() if (made_for or {}).get(name, "absent") != value]
    if differing:
        raise InputError(
            f"the study {options.study!r} in {options.storage} was made for other inputs "
            f"({', '.join(differing)} differ); give another --study or --storage"
        )


def _inputs(objective: Objective, options: Options) -> dict[str, Any]:
    scenario = objective.layouts.scenario
    # A preset may gain these keys after a study was made from it, so they do not name the study's inputs.
    left_out: dict[str, Any] = {"name": True, "numerics": True, "moe": set(ROUTING_KEYS)}
    return {
        "model": scenario.model.model_dump(mode="json", exclude_defaults=True, exclude=left_out),
        "job": scenario.job.model_dump(mode="json", exclude_defaults=True),
        "cluster": scenario.cluster.model_dump(mode="json", exclude_defaults=True),
        "space": {name: values for name, values in options.space.to_dict().items() if values != "auto"},
        "framework": scenario.framework.name,
        "margin": scenario.margin_gib,
        "hook": scenario.hook.name,
        "recompute": objective.granularity,
    }
