"""One point of a search."""

from typing import Any, NamedTuple

from searchspaces.knobs import Choices, strategy_settings
from simulator.cost.grid import Grid
from simulator.spec import Strategy

BLANK = Strategy()


class Sharding(NamedTuple):
    pp: int
    zero: int
    zero_group: int | None
    overlap_dp: bool


class Layout(NamedTuple):
    """A plan but for its layer split and whole-layer recompute, which the balancer chooses."""

    grid: Grid
    sharding: Sharding
    schedule: str = "1f1b"
    vpp: int = 1
    recompute_modules: tuple[str, ...] = ()
    choices: Choices = ()  # of the job's open knobs

    def values(self) -> dict[str, Any]:
        """Its keys of the strategy, by name."""
        own = {"schedule": self.schedule, "vpp": self.vpp, "recompute_modules": self.recompute_modules}
        return self.grid.values() | self.sharding._asdict() | own

    def strategy(self, gpus: int) -> Strategy:
        dp = gpus // (self.grid.dense.tp * self.grid.dense.cp * self.sharding.pp)
        return BLANK.replace(dp=dp, **self.values(), **strategy_settings(self.choices))

    def without_modules(self) -> "Layout":
        return self._replace(recompute_modules=()) if self.recompute_modules else self
