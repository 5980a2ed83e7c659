"""The plans that trials are chosen from: the user's own list, or what searches of one job turn up."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from planner.optimize.result import Options
from planner.plan import Calibration, Plan
from planner.runs import estimate_runs
from searchspaces.space import Space
from simulator.errors import InputError, PlannerError
from simulator.layers.hook import Hook

MOST_CANDIDATES = 500
MOST_ERRORS_SHOWN = 5
FIRST_ALTERNATIVES = 8
LATER_ALTERNATIVES = 2
PROBE_GAP = 0.03  # a plan of another family need only be near that family's best
VARIED = ("tp", "pp", "cp", "ep", "vpp", "micro_batch")


class Pool(Protocol):
    example: Plan  # any of its plans; its calibration is the one that the tuning starts from
    notes: list[str]
    favourite: Plan | None  # the plan to try first, whatever its odds

    def fingerprints(self) -> list[str]:
        """The first is equal for pools whose trials belong in one study. Earlier releases may have stored another."""

    def plans(self, calibration: Calibration | None) -> list[Plan]:
        """Those worth considering, given what has been learnt so far."""


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def _job_data(plan: Plan) -> list[object]:
    """Without the keys at their defaults, so that a release that adds one still resumes a study."""
    parts = (plan.model, plan.cluster, plan.job)
    return [plan.framework, *(part.model_dump(mode="json", exclude_defaults=True) for part in parts)]


def plan_key(plan: Plan) -> str:
    return digest([plan.id, _job_data(plan), plan.chosen.model_dump(mode="json", exclude_defaults=True)])


class Listed:
    """Whole plans, one on each line of a file."""

    def __init__(self, path: Path, settings: Mapping[str, Any], hook: Hook | None) -> None:
        self._plans: list[Plan] = []
        errors = []
        for outcome in estimate_runs(path, settings, hook):
            if outcome.plan:
                self._plans.append(outcome.plan.replace(measured=None))
            else:
                errors.append(f"{path}, line {outcome.line}: {outcome.error}")
            if len(self._plans) > MOST_CANDIDATES:
                raise InputError(f"{path}: more than {MOST_CANDIDATES} candidates")
        if not self._plans:
            raise InputError(errors[0] if errors else f"{path}: holds no plans")
        if len(devices := sorted({plan.cluster.device_name for plan in self._plans})) > 1:
            raise InputError(f"{path}: the candidates are for several devices ({', '.join(devices)}); tune each alone")
        self.example = self._plans[0]
        self.favourite: Plan | None = None
        self.notes = [f"left out {error}" for error in errors[:MOST_ERRORS_SHOWN]]
        if len(errors) > MOST_ERRORS_SHOWN:
            self.notes.append(f"left out {len(errors):,} candidates in all")

    def fingerprints(self) -> list[str]:
        return [digest(sorted(map(plan_key, self._plans)))]

    def plans(self, calibration: Calibration | None) -> list[Plan]:
        return self._plans


class Searched:
    """The first search is wide. Each later one adds what the new calibration favours."""

    def __init__(self, plan: Plan, space: Space, hook: Hook | None) -> None:
        self.example = plan.replace(id=None, measured=None, meta=None)
        self.notes = plan.cautions()
        self._options = Options(space)
        self._hook = hook
        self._found: list[Plan] = []
        self.favourite: Plan | None = None  # what `search` recommends

    def fingerprints(self) -> list[str]:
        """Studies of a Megatron-Bridge config may be from a release that did not read its loader's mask."""
        without_mask = self.example.replace(job=self.example.job.replace(dataloader_mask=False))
        return [digest(_job_data(plan)) for plan in (self.example, without_mask)]

    def plans(self, calibration: Calibration | None) -> list[Plan]:
        plan = self.example.replace(calibration=calibration)
        if self._found:
            with suppress(PlannerError):  # after running out of memory, nothing may be safe any more
                self._found += self._search(plan, LATER_ALTERNATIVES)
        else:
            self._found = self._search(plan, FIRST_ALTERNATIVES)
            self.favourite = self._found[0]
            self._found += self._other_families(plan, self.favourite)
        if plan.margin_gib is None:  # a margin that the user asked for is kept
            with suppress(PlannerError):
                past_margin = self._search(plan.replace(margin_gib=0), LATER_ALTERNATIVES)
                self._found += [found.replace(margin_gib=None) for found in past_margin]
        return self._found

    def _search(self, plan: Plan, alternatives: int) -> list[Plan]:
        from planner.optimize.run import search

        result = search(plan, replace(self._options, alternatives=alternatives), self._hook)
        found = [result.plan, *result.alternatives]
        if result.baseline and not result.baseline.objections and self._is_in_space(result.baseline):
            found.append(result.baseline)
        return found

    def _is_in_space(self, plan: Plan) -> bool:
        pinned = self._options.space.values
        return all(getattr(plan.chosen, name) in values for name, values in pinned.items())

    def _other_families(self, plan: Plan, favourite: Plan) -> Iterator[Plan]:
        """The best plan with the other kind of sharding, and with each size halved and doubled.

        The favourite's runners-up are often its twins, and share its errors.
        """
        from planner.optimize.winner import best_plan

        strategy = favourite.chosen
        changes = [("zero", 1 if strategy.zero > 1 else 3)]
        for name in VARIED:
            size = getattr(strategy, name)
            changes += [(name, other) for other in (size // 2, 2 * size) if other]
        space = self._options.space
        for name, value in changes:
            if name in space.values and value not in space.values[name]:
                continue
            with suppress(PlannerError):  # no such layout is legal
                found = best_plan(plan, Options(space.narrowed({name: value}), gap=PROBE_GAP), self._hook)
                if found.plan:
                    yield found.plan
