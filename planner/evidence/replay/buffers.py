"""The most memory that a device's buffers hold at once, each from its first use to its last."""

from collections import defaultdict
from collections.abc import Iterator

from planner.evidence.replay.call_log import Lifetime, Member, ProcessLog
from planner.evidence.replay.job import LoggedJob, Worker


def peak_bytes(job: LoggedJob) -> dict[Worker, int]:
    changes: dict[Worker, list[tuple[int, int]]] = defaultdict(list)
    by_process = defaultdict(list)
    for worker in job.workers:
        by_process[worker.process].append(worker)
    for process, workers in by_process.items():
        log = job.call_log.processes[process]
        for size_bytes, life in (*_used(log), *log.freed, *log.allocated.values()):
            if isinstance(life.owner, Member):
                worker = job.worker_of[life.owner]
            else:
                worker = next((own for own in workers if own.device == life.owner), workers[0])
            changes[worker] += (
                (life.first, size_bytes),
                ((log.clock if life.last is None else life.last) + 1, -size_bytes),
            )
    peaks = dict.fromkeys(job.workers, 0)
    for worker, own in changes.items():
        held = 0
        for _, change in sorted(own):
            held += change
            peaks[worker] = max(peaks[worker], held)
    return peaks


def _used(log: ProcessLog) -> Iterator[tuple[int, Lifetime]]:
    """Debug lines give only the ranges that calls touch. Those that overlap are parts of one allocation."""
    if log.exact:
        yield from ((size_bytes, life) for (_, size_bytes), life in log.used.items())
        return
    start = end = 0
    joined = None
    for (address, size_bytes), life in sorted(log.used.items(), key=lambda item: item[0]):
        if joined and int(address) < end:
            end = max(end, int(address) + size_bytes)
            joined = Lifetime(min(joined.first, life.first), max(joined.last or 0, life.last or 0), joined.owner)
            continue
        if joined:
            yield end - start, joined
        start = int(address)
        end = int(address) + size_bytes
        joined = life
    if joined:
        yield end - start, joined
