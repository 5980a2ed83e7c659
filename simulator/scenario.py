"""Everything that a prediction depends on, but for the strategy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from simulator.layers.hook import NO_HOOK, Hook
from simulator.spec import Cluster, Constants, Device, Framework, Job, Model


@dataclass(frozen=True)
class Scenario:
    model: Model
    job: Job
    cluster: Cluster
    device: Device
    framework: Framework
    constants: Constants = field(default_factory=Constants)
    hook: Hook = NO_HOOK
    device_validated: bool = False  # real runs on this device went into the constants
    framework_validated: bool = False
    margin_gib: float | None = None  # replaces the margin that is sized to the estimate's uncertainty

    def calibrated(self, factors: Mapping[str, float]) -> "Scenario":
        return replace(self, constants=self.constants.scaled(factors))
