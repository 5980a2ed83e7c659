"""A real run, ready to be priced again under any factors."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from planner.plan import Measured, Plan
from simulator.scenario import Scenario
from simulator.soundness import settle
from simulator.step.estimate import predict
from simulator.step.prediction import Prediction


class MeasuredRun(NamedTuple):
    path: Path
    name: str  # in messages
    plan: Plan
    scenario: Scenario
    measured: Measured

    def predicted(self, factors: Mapping[str, float]) -> Prediction:
        return predict(self.scenario.calibrated(factors), settle(self.scenario, self.plan.chosen))
