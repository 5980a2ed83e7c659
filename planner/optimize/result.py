"""What a search is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from planner.plan import Plan
from searchspaces.space import Space
from simulator.errors import InputError
from simulator.spec import Job, Strategy

if TYPE_CHECKING:
    from planner.optimize.caution import Handicap

MAX_JOBS = 256
Stop = Literal["time limit", "trial limit", "effort limit", "interrupt"]


@dataclass(frozen=True)
class Options:
    space: Space = field(default_factory=Space)
    per_stage_recompute: bool = False
    gap: float = 0.01
    time_limit_s: float | None = None
    exhaustive: bool = False
    sampler: str = "bound"
    trials: int | None = None
    storage: str | None = None
    study: str = "planner"
    jobs: int = 1
    alternatives: int = 3

    def __post_init__(self) -> None:
        limits = {
            "gap": (0, 10),
            "time_limit_s": (1e-3, 1e9),
            "trials": (1, 10**7),
            "jobs": (1, MAX_JOBS),
            "alternatives": (0, 100),
        }
        for name, (least, most) in limits.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise InputError(
                    f"{name.removesuffix('_s').replace('_', ' ')} should be between {least:g} and {most:g}, not {value}"
                )
        if self.sampler not in ("bound", "tpe"):
            raise InputError(f"unknown sampler {self.sampler!r}; expected bound or tpe")
        if self.exhaustive and self.sampler != "bound":
            raise InputError("an exhaustive search takes no sampler")


class Progress(NamedTuple):
    trials: int
    best_s: float  # infinite until a plan is found
    bound_s: float


OnProgress = Callable[[Progress], None]


class Candidate(NamedTuple):
    """A layout that the balancer worked on."""

    strategy: Strategy
    step_time_s: float | None  # of the best split found; None if none was
    needed_gib: float | None  # on its fullest rank
    bound_s: float | None  # no split of it is faster; None if none fits
    outcome: Literal["best", "slower", "ruled out", "too large"]  # ruled out: its bound shows that it cannot win
    job: Job | None = None  # with the search's choices for this layout


class Suggestion(NamedTuple):
    """A change to the job that the search may not make by itself."""

    flags: str
    gain: float  # in throughput, on the winner's layout
    changes_numerics: bool
    library: str | None = None
    keeps_layout: bool = True  # or else the gain is that of the best plan that a short search found


class Reversal(NamedTuple):
    """With half the assumed speed of the network or of the host, a runner-up would win."""

    cause: str  # network or host
    alternative: int  # its place among the runners-up, from 0
    gain: float


@dataclass(frozen=True)
class SearchResult:
    plan: Plan
    alternatives: tuple[Plan, ...]  # each differs from the others in a degree or in ZeRO
    gap: float  # no plan in the space is faster by more than this share
    layouts: int  # in the space
    space: Space
    candidates: tuple[Candidate, ...] = ()
    stopped: Stop | None = None  # why it ended early
    baseline: Plan | None = None  # the strategy that the input held
    per_stage_gain: float | None = None  # what a recompute count for each rank would gain, if 1% or more
    better_batches: tuple[int, ...] = ()  # nearby batches that would let more of the devices be data-parallel
    notes: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # in words: what the search turned on, of all that the input left open
    libraries: tuple[str, ...] = ()  # that those choices need
    without_libraries: Plan | None = None
    suggestions: tuple[Suggestion, ...] = ()
    reversals: tuple[Reversal, ...] = ()
    fewer_gpus: Plan | None = None  # on fewer whole nodes, and no slower
    changes_checkpoints: bool = False  # the plan's checkpoint format is not the input's, or not the usual one
    handicaps: tuple["Handicap", ...] = ()  # plans with these count as that much slower, in the gap too
    limits_touched: dict[str, int] = field(default_factory=dict)  # degrees at the edge of `auto`, and the next value

    def to_dict(self) -> dict[str, Any]:
        names = ("layouts", "gap", "stopped", "per_stage_gain", "better_batches", "choices", "libraries")
        search = {name: getattr(self, name) for name in (*names, "changes_checkpoints", "limits_touched")}
        search |= {
            "suggestions": [suggestion._asdict() for suggestion in self.suggestions],
            "handicaps": [handicap._asdict() for handicap in self.handicaps],
            "reversals": [reversal._asdict() for reversal in self.reversals],
            "balanced": len(self.candidates),
            "space": self.space.to_dict(),
        }
        return {
            "plan": self.plan.to_dict(),
            "alternatives": [plan.to_dict() for plan in self.alternatives],
            "without_libraries": self.without_libraries and self.without_libraries.to_dict(),
            "fewer_gpus": self.fewer_gpus and self.fewer_gpus.to_dict(),
            "baseline": self.baseline and self.baseline.to_dict(),
            "search": search,
        }
