"""The one runner: samples of any kind go through the engine that it is handed, and one that fails stops no other."""

import errno
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

from cosmos3.api.loader import Loader
from cosmos3.batch.destinations import Unfinished
from cosmos3.batch.planning import Plan, Planner, input_digests
from cosmos3.batch.reasoning import read_question
from cosmos3.engine.client import Client
from cosmos3.engine.interface import Engine, MediaJob, Progress
from cosmos3.engine.text.upsample import caption_job, with_caption
from cosmos3.pipelines.inputs import read_inputs

T = TypeVar("T")
Write = Callable[[], None]
TEXTS_AT_ONCE = 16  # On each replica, where they share passes. A clip has its replica to itself.


class Runner:
    """`start` is called at most once, when a sample first needs the engine, with the most samples that may follow."""

    def __init__(self, loader: Loader, start: Callable[[int], Engine], replicas: int) -> None:
        self.loader, self._start, self.replicas = loader, start, replicas
        self._client: Client | None = None
        self._finished, self._disk_is_full = 0, False

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def upsample(self, plans: Sequence[Plan], planner: Planner) -> list[Plan]:
        """Captions follow from their seed, so a second run finds its outputs finished."""
        asked = (
            (self._connect(len(plans)).start(job), plan.request)
            for plan in plans
            if plan.upsampling is not None
            if (job := caption_job(MediaJob(*read_inputs(plan.request, self.loader.checkpoint)), plan.upsampling))
        )
        upsampled = {
            request.name: planner.request(with_caption(MediaJob(request), *future.result()).request, request.name)
            for future, request in _as_ended(asked, TEXTS_AT_ONCE * self.replicas, in_order=True)
        }
        return [upsampled.get(plan.request.name, plan) for plan in plans]

    def run(self, samples: Sequence[Unfinished]) -> int:
        """Print each file's path as it is finished, and return how many samples are still missing.

        Only this process writes files, so a sample that moves to another replica is still written once.
        """
        client, total = self._connect(len(samples)), len(samples)
        texts, clips = ([sample for sample in samples if sample.plan.is_text == kind] for kind in (True, False))
        with (
            tqdm(total=total, unit="sample", disable=self.replicas == 1 or None) as self._bar,
            ThreadPoolExecutor(1, "writer") as writer,
        ):
            writing: list[Future[None]] = []
            for group, at_once in ((texts, TEXTS_AT_ONCE), (clips, 1)):
                started = (
                    self._begin(client, sample, f" ({number}/{len(group)})" if len(group) > 1 else "")
                    for number, sample in enumerate(group, 1)
                    if not (self._disk_is_full or client.failure)  # It would be computed only to be lost.
                )
                for _, write in _as_ended(started, at_once * self.replicas, in_order=group is texts):
                    wait(writing)  # So that results do not pile up in memory.
                    writing = [writer.submit(write)]
        missing = total - self._finished
        if self._disk_is_full:
            _say(f"error: the disk is full. Free some space and run again to make the {missing} missing sample(s).")
        elif missing and total > 1:
            _say(f"error: {missing} of {total} samples failed. Running again retries only those.")
        return missing

    def _connect(self, most: int) -> Client:
        self._client = self._client or Client(self._start(most))
        return self._client

    def _begin(self, client: Client, sample: Unfinished, count: str) -> tuple[Future[Any], Write]:
        """The future of its outputs, and what to do once that has ended."""
        plan, suffix = sample.plan, sample.destination.media.suffix.lower()
        future: Future[Sequence[Any]] = Future()
        steps, hidden = plan.request.total_steps, plan.is_text or self.replicas > 1
        bar = tqdm(desc=plan.request.name + count, total=steps, unit="step", leave=not count, disable=hidden or None)
        try:
            # The files are hashed again, as the plan may be hours old.
            facts = {"input_sha256": input_digests(plan.request), "guardrails": self.loader.guardrail.is_on}
            if plan.is_text:
                job: Any = read_question(plan)
            else:
                job = MediaJob(*read_inputs(plan.request, self.loader.checkpoint), output=suffix)
            future = client.start(job, partial(_show, bar))
        except Exception as error:
            future.set_exception(error)
        future.add_done_callback(lambda _: bar.close())

        def write() -> None:
            try:
                [output] = future.result()
                sample.write(job, output, facts)
            except Exception as error:
                self._disk_is_full |= getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                message = str(error).removeprefix(f"{plan.request.name}: ") or type(error).__name__
                sample.write_failure(message, error)
                _say(f"error: {plan.request.name} failed: {message}")
            else:
                self._finished += 1
                _print_paths(sample)
            self._bar.update()

        return future, write


def _as_ended(
    started: Iterator[tuple[Future[Any], T]], at_once: int, in_order: bool
) -> Iterable[tuple[Future[Any], T]]:
    """Reading `started` starts a job, so it is read only while fewer than `at_once` run."""
    running: dict[Future[Any], T] = {}
    while True:
        running.update(itertools.islice(started, at_once - len(running)))
        if not running:
            return
        future = wait(list(running)[: 1 if in_order else None], return_when=FIRST_COMPLETED).done.pop()
        yield future, running.pop(future)


def _show(bar: tqdm, progress: Progress) -> None:
    bar.total = progress.total  # Its media may have set its length.
    bar.set_postfix_str(progress.label, refresh=False)
    bar.update(progress.step - bar.n)


def _print_paths(sample: Unfinished) -> None:
    try:
        for path in filter(None, (sample.destination.media, sample.destination.actions)):
            tqdm.write(str(path), sys.stdout)
        sys.stdout.flush()
    except BrokenPipeError:  # The batch matters more than whoever stopped reading about it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _say(text: str) -> None:
    tqdm.write(text, sys.stderr)  # Above the progress bar.
