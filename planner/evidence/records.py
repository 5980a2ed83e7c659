"""What a file of measurements ends in, whatever its format."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from planner.plan import Plan
from simulator.errors import InputError
from simulator.layers.op import CollectiveKind
from simulator.spec import Constants, Device

T = TypeVar("T")
KernelKind = Literal["memory", "matmul", "grouped", "flash2", "vendor", "launch"]
WARM_UP_STEPS = 2  # the first builds kernels and communicators; the second, the optimizer's state


class SpoiltRunError(InputError):
    """The log is well formed, but what befell its run makes it no evidence of the plan."""


class CollectiveTiming(NamedTuple):
    kind: CollectiveKind
    ranks: int
    nodes: int
    size_bytes: int  # as nccl-tests counts it: the whole tensor
    time_s: float

    @property
    def group(self) -> tuple[str, int, int]:
        """The timings of one curve differ only in size."""
        return self.kind, self.ranks, self.nodes


class KernelTiming(NamedTuple):
    kind: KernelKind
    subject: str  # what was timed, in words
    predict: Callable[[Device, Constants], float]  # the simulator's seconds for it
    time_s: float


@dataclass
class Evidence:
    # Complete plans. `measured` is a dict with any of oom, step_time_s, peak_allocated_gib and peak_reserved_gib.
    runs: list[Plan] = field(default_factory=list)
    collectives: list[CollectiveTiming] = field(default_factory=list)
    device: str | None = None  # a shipped device, if the file names one
    skipped_lines: int = 0  # those that looked like evidence, but could not be used
    notes: list[str] = field(default_factory=list)
    traced: list[Plan] = field(default_factory=list)  # as `runs`, with the peaks that `planner verify` found
    kernels: list[KernelTiming] = field(default_factory=list)
    spoilt: list[str] = field(default_factory=list)  # why runs were left out, from each SpoiltRunError

    @property
    def is_empty(self) -> bool:
        return not (self.runs or self.collectives or self.traced or self.kernels)

    def add_runs(self, logged: Iterable[T], plan_of: Callable[[T, list[str]], Plan]) -> list[str]:
        """`plan_of` also gets the notes. Returns why any run could not be read."""
        errors = []
        for run in logged:
            try:
                self.runs.append(plan_of(run, self.notes))
            except SpoiltRunError as error:
                self.spoilt.append(str(error))
            except InputError as error:
                errors.append(str(error))
        return errors
