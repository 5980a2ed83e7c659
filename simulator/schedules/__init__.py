"""The order of work on each pipeline rank."""

from functools import lru_cache

from simulator.schedules import dualpipev, gpipe, one_f_one_b, zero_bubble
from simulator.schedules.schedule import BACKWARD, DIRECTIONS, FORWARD, WEIGHT, Schedule, Shape

__all__ = ["BACKWARD", "DIRECTIONS", "FORWARD", "SCHEDULES", "WEIGHT", "Schedule", "Shape", "stages_by_rank"]

SCHEDULES = {
    "1f1b": one_f_one_b.PLAIN,
    "interleaved": one_f_one_b.INTERLEAVED,
    "gpipe": gpipe.GPIPE,
    "zb-h1": zero_bubble.H1,
    "zbv": zero_bubble.V,
    "dualpipev": dualpipev.DUALPIPEV,
}


@lru_cache(maxsize=1024)
def stages_by_rank(schedule: str, pp: int, vpp: int) -> list[list[int]]:
    """For each pipeline rank, the stage of each of its chunks. The lists are shared, so leave them as they are."""
    if SCHEDULES[schedule].folded:
        return [[rank, 2 * pp - 1 - rank] for rank in range(pp)]
    return [list(range(rank, pp * vpp, pp)) for rank in range(pp)]
