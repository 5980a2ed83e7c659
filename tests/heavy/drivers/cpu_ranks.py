"""Runs a function on several CPU ranks over gloo. The ranks are forked, so that a framework is imported only once."""

import faulthandler
import json
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch

TIMEOUT_S = 600


def _rank(function, request, rank, folder):
    world_size = request["world_size"]
    os.environ.update(request.get("env", {}), RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.chdir(folder)
    log = os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(TIMEOUT_S - 5)
    try:
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/store", timedelta(seconds=TIMEOUT_S), world_size, rank
        )
        answer = function(request)
        torch.distributed.barrier()
    except BaseException:
        Path(f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    Path(f"{rank}.json").write_text(json.dumps(answer))
    os._exit(0)


def run(function, request):
    """Each rank's answer, or the first error."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank, args=(function, request, rank, folder))
            for rank in range(request["world_size"])
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + TIMEOUT_S
        running = ranks
        while running and time.monotonic() < deadline and not any(process.exitcode for process in ranks):
            multiprocessing.connection.wait([process.sentinel for process in running], timeout=1)
            running = [process for process in running if process.is_alive()]
        for process in running:
            process.kill()
            process.join()
        errors = sorted(Path(folder).glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        if errors or any(process.exitcode for process in ranks):
            return {"error": errors[0].read_text()[-4000:] if errors else Path(folder, "0.log").read_text()[-4000:]}
        return {"ranks": [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(len(ranks))]}


def serve(function):
    """Answer each request on standard input."""
    for line in sys.stdin.readlines():
        print("verdict:", json.dumps(run(function, json.loads(line))), flush=True)
