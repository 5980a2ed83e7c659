"""Whether the steps of a log trained. Those that did not are too fast, so their times must not count.

A step that loss scaling skips runs no optimizer. On NaNs a device draws less power and clocks higher, and a router
sends every token to the same experts.
"""

from collections.abc import Mapping
from typing import Literal

from planner.evidence.records import SpoiltRunError

Health = Literal["trained", "skipped", "not finite"]
NOT_FINITE = r"[-+]?(?i:nan|inf)\b"  # as Python's formats print it
ALL_SKIPPED = (
    "every step after the warm-up overflowed and was skipped, so no optimizer step was timed; "
    "fp16 does so until its loss scale has come down, so run more steps, or start from a lower scale"
)


def check_trained(steps: Mapping[int, Health]) -> None:
    """Of the steps after the warm-up, in their order. A run may recover from a few bad ones, as fp16 does."""
    bad = [step for step, health in steps.items() if health == "not finite"]
    if bad and (bad[-1] == list(steps)[-1] or 2 * len(bad) > len(steps)):
        raise SpoiltRunError(f"its loss or gradients are not finite at step {bad[0]}, so its times mean nothing")
    if steps and "trained" not in steps.values():
        raise SpoiltRunError(ALL_SKIPPED)
