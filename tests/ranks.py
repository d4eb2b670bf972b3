"""Gloo ranks on this machine. They fork from one process that has done the imports, so a world starts at once."""

import functools
import multiprocessing
import os
import pickle
import threading
import warnings

import torch
import torch.distributed as dist
from tqdm.auto import tqdm

from cosmos3.parallel.workers import WorkerGroup

PATIENCE = 240  # Seconds, after which a rank counts as hanging.
forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["cosmos3.api.pipeline", "cosmos3.api.engine", "diffusers.schedulers"])


class World:
    """`call` runs a function on rank 0, and the others follow it. Each of those reports how that ended."""

    def __init__(self, size, folder, timeout=PATIENCE):
        self.pipes, theirs = zip(*(forks.Pipe() for _ in range(size)), strict=True)
        self.processes = [
            forks.Process(target=_rank, args=(rank, size, folder / "rendezvous", timeout, pipe))
            for rank, pipe in enumerate(theirs)
        ]

    def __enter__(self):
        for process in self.processes:
            process.start()
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def call(self, function, *args, **options):
        self.pipes[0].send_bytes(pickle.dumps(functools.partial(function, *args, **options)))
        return self.outcome(0)

    def outcome(self, rank):
        assert self.pipes[rank].poll(PATIENCE), f"rank {rank} hangs"
        if isinstance(result := pickle.loads(self.pipes[rank].recv_bytes()), Exception):
            raise result
        return result


def _rank(rank, size, rendezvous, timeout, pipe):
    def report(work):
        try:
            result = work()
        except Exception as error:
            result = error
        pipe.send_bytes(pickle.dumps(result))

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed rank would leak.
    dist.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=size)
    dist.barrier()  # So that a short timeout does not count the start.
    workers = WorkerGroup.join(torch.device("cpu"), timeout)
    while rank == 0:
        report(pickle.loads(pipe.recv_bytes()))
    report(workers.follow)


@functools.cache
def pipeline(path, parallel, **options):
    from cosmos3 import Cosmos3Pipeline

    pipe = Cosmos3Pipeline.from_pretrained(path, parallel=parallel, enable_safety_checker=False, **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe
