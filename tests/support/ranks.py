"""Runs checks in real processes on loopback, and reports each one's outcome."""

import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.runs import python


def launch(module, world, folder, device="cpu"):
    """Returns each check's tracebacks, or None where it passed on every rank."""
    python(
        "-m",
        module,
        world,
        folder,
        device,
        env={"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
    )
    reports = [
        json.loads(Path(folder, f"{world}-{rank}.json").read_text()) for rank in range(world)
    ]
    # Every rank's, since most only say that the one at fault has gone.
    return {
        name: "\n".join(filter(None, (r.get(name, "not reached") for r in reports))) or None
        for name in reports[0]
    }


def _give_gloo_one_worker():
    """With two, a race inside torch's gloo now and then corrupts the heap, even without gpuopt."""
    start = dist.ProcessGroupGloo.__init__

    def start_with_one(group, store, rank, size, timeout, **rest):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        options._threads, options._timeout = 1, timeout
        start(group, store, rank, size, options)

    dist.ProcessGroupGloo.__init__ = start_with_one


def _run_rank(rank, world, folder, device, checks):
    _give_gloo_one_worker()
    if device == "cuda":
        torch.cuda.set_device(rank)
    store, backend = (
        f"file://{folder}/store-{world}",
        "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl",
    )
    dist.init_process_group(
        backend, init_method=store, rank=rank, world_size=world, timeout=timedelta(seconds=60)
    )
    report = {}
    for check in checks:
        try:
            report[check.__name__] = check(device, Path(folder))
        except BaseException:
            report[check.__name__] = traceback.format_exc()
            break  # The ranks may no longer be in step.
    Path(folder, f"{world}-{rank}.json").write_text(json.dumps(report))
    os._exit(0)


def main(checks_for):
    world, folder, device = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    # Forking saves each rank the imports. Nothing has used threads or a GPU yet.
    arguments = world, folder, device, checks_for(world, device)
    torch.multiprocessing.start_processes(
        _run_rank, arguments, world, start_method="fork" if device == "cpu" else "spawn"
    )
