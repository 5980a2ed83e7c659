"""Further processes that work on the same study."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from planner.optimize.objective import Objective
from planner.optimize.result import Options
from planner.optimize.study.search import LayoutSearch


@contextmanager
def workers(objective: Objective, options: Options) -> Iterator[None]:
    """They end between trials, since ending them at once could leave the storage locked."""
    context = multiprocessing.get_context("fork")
    dismissed = context.Event()
    parent = os.getpid()

    def should_stop() -> bool:
        return dismissed.is_set() or os.getppid() != parent  # a killed parent leaves its children to another

    def work(seed: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        LayoutSearch(objective, options, seed=seed).run(should_stop)

    processes = [context.Process(target=work, args=(seed,), daemon=True) for seed in range(1, options.jobs)]
    for process in processes:
        process.start()
    try:
        yield
    except BaseException:
        dismissed.set()
        raise
    finally:
        for process in processes:
            process.join()
