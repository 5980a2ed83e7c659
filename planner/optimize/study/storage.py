"""Keeps a search's trials in an Optuna study, which other processes and later runs can share."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from planner.optimize.objective import Objective, Solved
from planner.optimize.result import Options
from searchspaces.layouts import Layout, Layouts, Sharding
from simulator.cost.passes import Grid
from simulator.errors import InputError
from simulator.spec import Strategy

FORMAT = 1
STALE_LOCK_S = 5  # a journal's lock that is this old belongs to a killed process


def parameters(layout: Layout) -> dict[str, Any]:
    return layout.values() | {"recompute_modules": ",".join(layout.recompute_modules)}


def layout_of(values: dict[str, Any]) -> Layout:
    grid, sharding = Grid(*map(values.__getitem__, Grid._fields)), Sharding(*map(values.__getitem__, Sharding._fields))
    return Layout(
        grid, sharding, values["schedule"], values["vpp"], tuple(filter(None, values["recompute_modules"].split(",")))
    )


def distributions(layouts: Layouts) -> dict[str, BaseDistribution]:
    """Every value that each dimension takes anywhere in the space, since Optuna needs them fixed across trials."""
    shardings = {sharding for grid in layouts.dense_grids for sharding in layouts.shardings(grid)}
    pairs = {pair for pp in {sharding.pp for sharding in shardings} for pair in layouts.schedules(pp)}
    columns = [
        *list(zip(*layouts.dense_grids, strict=True))[:6],
        *zip(*layouts.expert_grids, strict=True),
        *zip(*shardings, strict=True),
        *zip(*pairs, strict=True),
        [",".join(modules) for modules in layouts.module_sets],
    ]
    names = (*Grid._fields, *Sharding._fields, "schedule", "vpp", "recompute_modules")
    ordered = (sorted(set(column), key=lambda value: (value is not None, value)) for column in columns)
    return {name: CategoricalDistribution(values) for name, values in zip(names, ordered, strict=True)}


@contextmanager
def quiet() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


class Journal:
    """A study, and the results in it that this process has not seen yet."""

    def __init__(self, objective: Objective, options: Options, sampler: optuna.samplers.BaseSampler) -> None:
        self.running: set[Layout] = set()
        self._shared, self._seen = options.storage is not None, set[int]()
        scenario = objective.scenario
        inputs = {
            name: getattr(scenario, name).model_dump(mode="json", exclude_defaults=True)
            for name in ("model", "job", "cluster")
        }
        # A preset may gain keys after a study was made from it, so those keys do not name the study's inputs.
        inputs["model"].pop("name", None)
        inputs["model"].pop("numerics", None)
        routing = [inputs["model"].get("moe", {}).pop(key, None) for key in ("balancing", "groups", "top_groups")]
        inputs["space"] = {name: values for name, values in options.space.to_dict().items() if values != "auto"}
        inputs |= {
            "framework": scenario.framework.name,
            "margin": scenario.margin_gib,
            "hook": scenario.hook.name,
            "recompute": objective.granularity,
        }
        self.study = _open(options, sampler)
        made_for = self.study.user_attrs.get("inputs")
        if made_for is None and not self.study.trials:
            self.study.set_user_attr("format", FORMAT)
            self.study.set_user_attr("inputs", made_for := inputs)
        if differing := [name for name, value in inputs.items() if (made_for or {}).get(name, "absent") != value]:
            raise InputError(
                f"the study {options.study!r} in {options.storage} was made for other inputs "
                f"({', '.join(differing)} differ); "
                "give another --study or --storage"
            )
        # Times depend on the constants, the calibration and the formulas too. Trials priced otherwise stay, unused.
        probe = objective.costing(objective.layouts.dense_grids[0], Sharding(1, 1, None, True), "1f1b")
        costs = [probe.cost(layer, ()) for layer in probe.body]
        device = scenario.device.to_dict()
        self._pricing = _digest([scenario.constants, device, scenario.framework.version, routing, costs])

    def finish(self, trial: optuna.Trial, solved: Solved) -> None:
        self._seen.add(trial.number)
        bound_s = solved.bound_s if solved.bound_s < math.inf else None
        result = {"pricing": self._pricing, "layout": parameters(solved.layout), "bound_s": bound_s}
        trial.set_user_attr("result", result | {"strategy": solved.strategy and solved.strategy.to_dict()})
        if solved.strategy:
            self.study.tell(trial, solved.step_s)
            return
        if solved.bound_s < math.inf:
            trial.report(solved.bound_s, 0)  # TPE ranks pruned trials by this
        self.study.tell(trial, state=TrialState.PRUNED)

    def news(self) -> Iterator[Solved]:
        """What other processes, or earlier runs, have finished. Also notes which layouts they are working on."""
        self.running.clear()
        for trial in self.study.get_trials(deepcopy=False) if self._shared else ():
            if trial.number in self._seen:
                continue
            if trial.state.is_finished():
                self._seen.add(trial.number)
                if trial.user_attrs.get("result", {}).get("pricing") == self._pricing:
                    yield _solved(trial)
            elif "recompute_modules" in trial.params:  # the last parameter to be written
                self.running.add(layout_of(trial.params))


def _solved(trial: FrozenTrial) -> Solved:
    result = trial.user_attrs["result"]
    solved = Solved(layout_of(result["layout"]), result["bound_s"] or math.inf)
    if trial.state != TrialState.COMPLETE or trial.value is None:
        return solved
    return solved._replace(step_s=trial.value, strategy=Strategy.parse(result["strategy"]))


def _open(options: Options, sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    try:
        storage = options.storage and open_storage(options.storage)
        return optuna.create_study(storage=storage, sampler=sampler, study_name=options.study, load_if_exists=True)
    except InputError:
        raise
    except Exception as error:  # each storage has errors of its own
        raise InputError(f"cannot open the storage {options.storage}: {str(error).splitlines()[0]}") from error


def open_storage(given: str) -> str | optuna.storages.BaseStorage:
    """A database's URL as it is, or a journal file."""
    if "://" in given:
        return given
    lock = JournalFileOpenLock(given, grace_period=STALE_LOCK_S)
    if (path := Path(given)).is_file():
        lock.acquire()
        try:
            _mend_journal(path)
        finally:
            lock.release()
    return optuna.storages.JournalStorage(JournalFileBackend(given, lock_obj=lock))


def _mend_journal(path: Path) -> None:
    """Optuna would append to any file that it is given, and to a line that a kill cut short."""
    with path.open("r+b") as file:
        if not b'{"op_code"'.startswith(file.read(10)):
            raise InputError(f"{path} exists and is no Optuna journal; for SQLite write sqlite:///{path}")
        file.seek(0)
        file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
