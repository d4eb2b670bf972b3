"""A batch over replicas. Only this process writes files, so a sample that has to run again is still written once."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from typing import Any, NamedTuple

from tqdm import tqdm

from cosmos3.batch.destinations import Unfinished
from cosmos3.batch.planning import input_digests
from cosmos3.batch.runner import Tally, control_clips
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.cluster.router import Router
from cosmos3.engine.client import Client
from cosmos3.engine.interface import MediaJob
from cosmos3.engine.local import Capacity
from cosmos3.engine.pool import BLOCK_TOKENS
from cosmos3.pipelines.inputs import read_inputs

# No shared passes and no cached prefixes. Either changes the last bits of a sum, and so the files.
EXACT = Capacity(batch_tokens=0, cache_tokens=BLOCK_TOKENS)


class _Running(NamedTuple):
    job: Unfinished
    submitted: MediaJob
    digests: dict[str, str]


def generate_across(router: Router, checkpoint: Checkpoint, jobs: Sequence[Unfinished]) -> int:
    """Like `generate_all`. It closes `router`."""
    tally, left = Tally(), deque(jobs)
    running: dict[Future[Sequence[Any]], _Running] = {}
    with closing(Client(router)) as client, tqdm(total=len(jobs), unit="sample", disable=None) as bar:
        while running or (left and router.alive and not tally.disk_is_full):
            if left and len(running) < len(router.alive) and not tally.disk_is_full:  # One each, so all end together.
                job = left.popleft()
                try:
                    digests, suffix = input_digests(job.request), job.destination.media.suffix.lower()
                    submitted = MediaJob(*read_inputs(job.request, checkpoint), output=suffix)
                    running[client.start(submitted)] = _Running(job, submitted, digests)
                except Exception as error:
                    tally.fail(job, error)
            elif running:
                future = wait(running, return_when=FIRST_COMPLETED).done.pop()
                _write(running.pop(future), future, tally)
            bar.update(len(jobs) - len(left) - len(running) - bar.n)
    return tally.report(len(jobs))


def _write(running: _Running, future: Future[Sequence[Any]], tally: Tally) -> None:
    job, submitted, digests = running
    try:
        [media] = future.result()
        media.record["run"]["input_sha256"] = digests
        content = {} if media.action is None else {"action": media.action.tolist()}
        job.write(media.content, control_clips(job.request, submitted.inputs, media.record), media.record, content)
    except Exception as error:
        tally.fail(job, error)
    else:
        tally.succeed(job)
