"""The part of a strategy that a layer's operators depend on.

Each field has the name of a key of `Strategy`, and grids are built and taken apart by those names alone.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from simulator.spec import Strategy


class DenseGrid(NamedTuple):
    """How attention, dense MLPs and the ends of the model are split."""

    tp: int = 1
    cp: int = 1
    micro_batch: int = 1
    sequence_parallel: bool = False
    cp_mode: str = "ring"
    overlap_tp: bool = False


class ExpertGrid(NamedTuple):
    """How the routed experts are split, over the same ranks."""

    ep: int = 1
    etp: int = 1
    overlap_ep: bool = False

    @property
    def ranks(self) -> int:
        """Those that together hold one copy of the experts."""
        return self.ep * self.etp


class Grid(NamedTuple):
    dense: DenseGrid = DenseGrid()
    experts: ExpertGrid = ExpertGrid()

    @classmethod
    def of(cls, strategy: Strategy) -> "Grid":
        # Without TP there is nothing for sequence parallelism to split.
        splits_sequence = strategy.sequence_parallel and strategy.tp > 1
        return cls.from_values({**vars(strategy), "sequence_parallel": splits_sequence})

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "Grid":
        dense = DenseGrid(**{name: values[name] for name in DenseGrid._fields})
        experts = ExpertGrid(**{name: values[name] for name in ExpertGrid._fields})
        return cls(dense, experts)

    def values(self) -> dict[str, Any]:
        return self.dense._asdict() | self.experts._asdict()
