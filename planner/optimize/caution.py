"""What a plan must gain before the search takes a risk with it.

A few choices cost their user more than a gap's worth of speed can repay. The search counts a plan with one of them as
slower than it is, by a *handicap*. The gap is proven for those times, and the output says so.
"""

from typing import NamedTuple

from planner.plan import Plan
from searchspaces.knobs import job_settings
from searchspaces.layout import Layout
from searchspaces.layouts import Layouts

OFFLOAD_HANDICAP = 0.10  # no published run has tested its estimate, and hosts' links differ widely
# A running job's checkpoints would have to be converted. A new job would get a format that fewer tools read, and an
# estimate that rests on few published runs and that a slower network hurts most.
CHECKPOINT_HANDICAP = 0.05


class Handicap(NamedTuple):
    what: str
    share: float
    flags: str  # that ask for it, and so lift the handicap


class Caution:
    def __init__(self, given: Plan, layouts: Layouts) -> None:
        self._given = given
        self._offload = None
        self._checkpoints = None
        may_offload = any(job_settings(choices).get("activation_offload") for choices in layouts.variants.all)
        if may_offload and not given.job.activation_offload:
            self._offload = Handicap("offload activations", OFFLOAD_HANDICAP, "--activation-offload")
        if given.framework == "megatron" and "zero" not in layouts.space.values:
            self._checkpoints = _fsdp_handicap(given)

    @property
    def handicaps(self) -> tuple[Handicap, ...]:
        return tuple(filter(None, (self._offload, self._checkpoints)))

    def factor(self, layout: Layout) -> float:
        """On the layout's step time."""
        factor = 1.0
        if self._offload and layout.choices and job_settings(layout.choices).get("activation_offload"):
            factor *= 1 + self._offload.share
        if self._checkpoints and changes_checkpoints(self._given, layout.sharding.zero):
            factor *= 1 + self._checkpoints.share
        return factor


def _fsdp_handicap(given: Plan) -> Handicap:
    if given.strategy is None:
        return Handicap("use Megatron FSDP", CHECKPOINT_HANDICAP, "--zero 2,3")
    flags = "--zero 1" if given.strategy.zero >= 2 else "--zero 2,3"
    return Handicap("change the checkpoint format", CHECKPOINT_HANDICAP, flags)


def changes_checkpoints(given: Plan, zero: int) -> bool:
    """Megatron FSDP, which is zero 2 and 3, has a checkpoint format of its own."""
    given_zero = given.strategy.zero if given.strategy else 1
    return given.framework == "megatron" and (zero >= 2) != (given_zero >= 2)
