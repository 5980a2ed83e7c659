"""Ends what a tuning started, however the tuning itself ends.

A process that is killed cannot clean up. So `tune` starts this file as a program of its own, and holds the other end
of its standard input. When that closes, for any reason, it ends every process and Slurm job that bears the tuning's
mark. It needs only the standard library, so that it starts at once.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

MARK_VARIABLE = "PLANNER_TRIAL_MARK"
GRACE_S = 5  # for torchrun and srun to pass the signal on
POLL_S = 0.02


def marked_processes(mark: str) -> list[int]:
    """Found by their environment, since torchrun's workers leave their parent's process group."""
    wanted = f"\0{MARK_VARIABLE}={mark}".encode()
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or it is another user's
            if wanted in b"\0" + (process / "environ").read_bytes():
                found.append(int(process.name))
    return found


def end_processes(mark: str) -> None:
    """Those whose mark begins with this one."""
    for request in (signal.SIGTERM, signal.SIGKILL):
        signalled: set[int] = set()
        deadline = time.monotonic() + GRACE_S
        while (found := marked_processes(mark)) and time.monotonic() < deadline:
            for process in set(found) - signalled:
                with suppress(ProcessLookupError):
                    os.kill(process, request)
            signalled.update(found)
            time.sleep(POLL_S)


def end_jobs(mark: str) -> None:
    subprocess.run(["scancel", f"--name={mark}"], check=False, capture_output=True)


if __name__ == "__main__":
    launcher, own_mark = sys.argv[1:]
    sys.stdin.read()
    if launcher == "slurm":
        end_jobs(own_mark)
    else:
        end_processes(own_mark)
