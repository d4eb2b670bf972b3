"""The one runner: samples of any kind go through the engine that it is handed, and one that fails stops no other."""

import errno
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

from cosmos3.batch.destinations import Unfinished
from cosmos3.batch.index import Index
from cosmos3.batch.planning import Plan, Planner, input_digests
from cosmos3.batch.reasoning import read_question
from cosmos3.batch.samples import Faults
from cosmos3.batch.tally import Tally
from cosmos3.engine.interface import Engine, MediaJob, Progress
from cosmos3.engine.loader import Loader
from cosmos3.engine.text.upsample import caption_job, with_caption
from cosmos3.errors import GenerationError, InputError
from cosmos3.media.atomic import locked
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.request.schema import Request

T = TypeVar("T")
Write = Callable[[], None]
RETRY_SECONDS = 0.5  # Between looks at the samples that another command is making.
TEXTS_AT_ONCE = 16  # On each replica, where they share passes. A clip has its replica to itself.


class Runner:
    """`start` is called at most once, when a sample first needs the engine, with the most samples that may follow."""

    def __init__(self, loader: Loader, start: Callable[[int], Engine], replicas: int, tally: Tally) -> None:
        self.loader, self._start, self.replicas, self.tally = loader, start, replicas, tally
        self._engine: Engine | None = None
        self._disk_is_full = False
        self._locks: set[ExitStack] = set()

    def close(self) -> None:
        while self._locks:  # Of samples that were interrupted.
            self._locks.pop().close()
        if self._engine is not None:
            self._engine.close()

    def upsample(self, plans: Sequence[Plan], planner: Planner, faults: Faults) -> list[Plan]:
        """Captions follow from their seed, so a second run finds its outputs finished."""
        engine, by_name = self._connect(len(plans)), {plan.request.name: plan for plan in plans}

        def fail(request: Request, error: Exception) -> None:
            del by_name[request.name]
            faults.add(f"{request.name}: {str(error).removeprefix(f'{request.name}: ')}")

        def ask() -> Iterator[tuple[Future[Any], Request]]:
            for plan in plans:
                try:
                    if plan.upsampling is not None:
                        media = MediaJob(*read_inputs(plan.request, self.loader.checkpoint))
                        if job := caption_job(media, plan.upsampling):
                            yield engine.submit(job), plan.request
                except InputError as error:
                    fail(plan.request, error)

        for future, request in as_ended(ask(), TEXTS_AT_ONCE * self.replicas, in_order=True):
            try:
                upsampled = with_caption(MediaJob(request), *future.result()).request
                by_name[request.name] = planner.request(upsampled, request.name)
            except (InputError, GenerationError) as error:
                if not (faults.keep_going or isinstance(error, InputError)):
                    raise
                fail(request, error)
        return list(by_name.values())

    def screen(self, samples: Sequence[Unfinished], faults: Faults) -> list[Unfinished]:
        """Those whose prompts the guardrail lets through."""
        refusals = self.loader.guardrail.refusals([sample.plan.request for sample in samples if not sample.only_labels])
        for message in refusals.values():
            faults.add(message)
        return [sample for sample in samples if sample.plan.request.name not in refusals]

    def run(self, samples: Sequence[Unfinished], index: Index | None) -> None:
        """Print each file's path as it is finished, and count every sample in the tally.

        Only this process writes files, so a sample that moves to another replica is still written once.
        A sample is locked from its start to its last file, so commands that share a folder share the work.
        """
        total, done_before, failed_before = len(samples), self.tally.done, self.tally.failed
        if to_make := sum(not sample.only_labels for sample in samples):
            self._connect(to_make)
        samples = sorted(samples, key=lambda sample: not sample.only_labels)
        texts, clips = ([sample for sample in samples if sample.plan.is_text == kind] for kind in (True, False))
        with (
            tqdm(total=total, unit="sample", disable=self.replicas == 1 or None) as self._bar,
            ThreadPoolExecutor(1, "writer") as writer,
        ):
            writing: list[Future[None]] = []
            for group, at_once, in_order in ((texts, TEXTS_AT_ONCE, True), (clips, 1, False)):
                while group:
                    taken: list[Unfinished] = []
                    for _, write in as_ended(self._begin_all(group, taken), at_once * self.replicas, in_order):
                        wait(writing)  # So that results do not pile up in memory.
                        writing = [writer.submit(write)]
                        if index is not None:
                            writer.submit(index.update_if_due)
                    if group := taken:
                        time.sleep(RETRY_SECONDS)
        missing = total - (self.tally.done - done_before)
        self.tally.failed = failed_before + missing  # With those that were never begun.
        if self._disk_is_full:
            _say(f"error: the disk is full. Free some space and run again to make the {missing} missing sample(s).")
        elif missing and total > 1:
            _say(f"error: {missing} of {total} samples failed. Running again retries only those.")

    def _connect(self, most: int) -> Engine:
        self._engine = self._engine or self._start(most)
        return self._engine

    def _begin_all(self, samples: Sequence[Unfinished], taken: list[Unfinished]) -> Iterator[tuple[Future[Any], Write]]:
        """Those that another command has locked go to `taken`."""
        for number, sample in enumerate(samples, 1):
            if self._disk_is_full or (self._engine and self._engine.failure):  # It would be computed only to be lost.
                return
            self._locks.add(lock := ExitStack())
            try:
                lock.enter_context(locked(sample.destination.record))
                if (left := sample.check_again()) is None:  # Another command has made it.
                    self.tally.skipped += 1
                elif left.only_labels:
                    left.relabel()
                    self.tally.relabelled += 1
                else:
                    yield self._begin(left, f" ({number}/{len(samples)})" if len(samples) > 1 else "", lock)
                    continue
                self._bar.update()
            except BlockingIOError:
                taken.append(sample)
            except (InputError, OSError) as error:
                self._fail(sample, error)
                self._bar.update()
            self._unlock(lock)

    def _unlock(self, lock: ExitStack) -> None:
        self._locks.discard(lock)
        lock.close()

    def _fail(self, sample: Unfinished, error: Exception) -> str:
        self.tally.failed += 1
        self._disk_is_full |= getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        message = str(error).removeprefix(f"{sample.plan.request.name}: ") or type(error).__name__
        _say(f"error: {sample.plan.request.name} failed: {message}")
        return message

    def _begin(self, sample: Unfinished, count: str, lock: ExitStack) -> tuple[Future[Any], Write]:
        """The future of its outputs, and what to do once that has ended."""
        plan, suffix = sample.plan, sample.destination.media.suffix.lower()
        future: Future[list[Any]] = Future()
        steps, hidden = plan.request.total_steps, plan.is_text or self.replicas > 1
        bar = tqdm(desc=plan.request.name + count, total=steps, unit="step", leave=not count, disable=hidden or None)
        try:
            # The files are hashed again, as the plan may be hours old.
            facts = {"input_sha256": input_digests(plan.request), "guardrails": self.loader.guardrail.is_on}
            if plan.is_text:
                job: Any = read_question(plan)
            else:
                job = MediaJob(*read_inputs(plan.request, self.loader.checkpoint), output=suffix)
            future = self._connect(1).submit(job, partial(_show, bar))
        except Exception as error:
            future.set_exception(error)
        future.add_done_callback(lambda _: bar.close())

        def write() -> None:
            try:
                [output] = future.result()
                left = sample.check_again() if sample.replaces_rejected else sample
                if left is None or left.only_labels:  # Someone has accepted the old clip meanwhile.
                    self.tally.skipped += 1
                else:
                    sample.write(job, output, facts)
                    self.tally.count_made(sample)
                    _print_paths(sample)
            except Exception as error:
                sample.write_failure(self._fail(sample, error), error)
            finally:
                self._unlock(lock)
            self._bar.update()

        return future, write


def as_ended(started: Iterator[tuple[Future[Any], T]], at_once: int, in_order: bool) -> Iterable[tuple[Future[Any], T]]:
    """Reading `started` starts a job, so it is read only while fewer than `at_once` run."""
    running: dict[Future[Any], T] = {}
    while True:
        running.update(itertools.islice(started, at_once - len(running)))
        if not running:
            return
        future = wait(list(running)[: 1 if in_order else None], return_when=FIRST_COMPLETED).done.pop()
        yield future, running.pop(future)


def _show(bar: tqdm, progress: object) -> None:
    if not isinstance(progress, Progress):
        return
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
