"""The one runner: it plans samples of any kind, skips the finished ones, and makes the rest on any engine."""

import errno
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import Timeout
from tqdm import tqdm

from cosmos3.batch.destinations import Work
from cosmos3.batch.planning import BatchPlanner, PlannedSample, Planner, input_digests
from cosmos3.batch.report import BatchReport, SampleOutcome
from cosmos3.batch.resume import BatchOutput, refuse_output_in_dataset
from cosmos3.batch.samples import Faults, Overrides
from cosmos3.engine.interface import Engine, Job, MediaJob, OnProgress, Overloaded
from cosmos3.engine.loader import Loader
from cosmos3.engine.text.upsample import caption_job, with_caption
from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.media.atomic import locked
from cosmos3.media.write import Clip, encode_clip
from cosmos3.pipelines.resolve import read_inputs
from cosmos3.request.files import Sample

T = TypeVar("T")
Write = Callable[[], None]
RETRY_SECONDS = 0.5  # Between looks at a full queue, or at the samples that another command is making.
TEXTS_AT_ONCE = 16  # On each replica, where they share passes. A clip has its replica to itself.
MAX_WAITING_BYTES = 256 * 2**20  # Of frames that are decoded but not yet encoded.
STATUS_AFTER = {"done": "skipped", "to relabel": "relabelled", "to make": "made", "to replace": "replaced"}


class Runner(ExitStack):
    """Use it in a `with` block. `start` is called once a sample needs the engine, with the replicas that are of use."""

    def __init__(
        self, loader: Loader, start: Callable[[int], AbstractContextManager[Engine]], replicas: int, report: BatchReport
    ) -> None:
        super().__init__()
        self.loader, self._start, self.replicas, self.report = loader, start, replicas, report
        self._engine: Engine | None = None
        self._disk_is_full = False

    def run(
        self, samples: list[Sample], overrides: Overrides, path: Path, faults: Faults, overwrite: bool, keep_going: bool
    ) -> None:
        """Nothing is made while `faults` holds any, unless `keep_going` lets them count as failed samples."""
        is_dry_run = self.report.is_dry_run
        sources = _sources(samples, overrides)
        refuse_output_in_dataset(path, sources)
        planner = BatchPlanner(self.loader.checkpoint, self.loader.placement, is_dry_run, overrides)
        planned = faults.flat(samples, planner.sample)
        if not is_dry_run and (keep_going or not faults.messages):
            planned = self._upsample(planned, planner, faults, keep_going)
        self.output = BatchOutput(path, planned, sources, overwrite, bool(self.loader.guardrails))
        names = [sample.name for sample in planned]
        if is_dry_run:
            if self._pass_over(faults, len(planned), keep_going):
                for sample in planned:
                    planner.check_default_negative(sample.request)
                    self.report.add(self._preview(sample))
        else:
            self.output.check()
            works = faults.each(names, self.output.work_for)
            if keep_going or not faults.messages:
                works = self._screen(works, faults)
            if self._pass_over(faults, len(works), keep_going):
                for work in works:
                    if work.needs_engine:
                        planner.check_default_negative(work.sample.request)
                self._do_all(works)
        self.report.finish(names)

    # Before anything is made

    def _upsample(
        self, samples: list[PlannedSample], planner: Planner, faults: Faults, keep_going: bool
    ) -> list[PlannedSample]:
        """Captions follow from their seed, so a second run finds its outputs finished."""
        by_name = {sample.name: sample for sample in samples}

        def fail(name: str, error: Exception) -> None:
            del by_name[name]
            faults.messages.append(f"{name}: {str(error).removeprefix(f'{name}: ')}")

        def ask() -> Iterator[tuple[Future[Any], PlannedSample]]:
            for sample in samples:
                if sample.upsampling is None:
                    continue
                self._connect(len(samples))
                try:
                    media = MediaJob(*read_inputs(sample.request, self.loader.checkpoint))
                    if job := caption_job(media, sample.upsampling):
                        yield self._submit(job), sample
                except InputError as error:
                    fail(sample.name, error)

        for future, sample in as_ended(ask(), TEXTS_AT_ONCE * self.replicas, in_order=True):
            try:
                upsampled = with_caption(MediaJob(sample.request), *future.result()).request
                by_name[sample.name] = planner.request(upsampled, sample.name)
            except (InputError, GenerationError) as error:
                if not (keep_going or isinstance(error, InputError)):
                    raise
                fail(sample.name, error)
        return list(by_name.values())

    def _screen(self, works: list[Work], faults: Faults) -> list[Work]:
        """Those whose prompts the guardrail lets through. It is loaded only if something is to be made."""
        requests = [work.sample.request for work in works if work.needs_engine]
        refusals = self.loader.guardrail.refusals(requests) if requests else {}
        faults.messages.extend(refusals.values())
        return [work for work in works if work.sample.name not in refusals]

    def _pass_over(self, faults: Faults, valid: int, keep_going: bool) -> bool:
        """Whether the batch goes on."""
        if valid and keep_going:
            for message in faults.messages:
                self.report.add(SampleOutcome(None, "invalid", error=message))
            faults.messages.clear()
        elif valid and faults.messages:
            faults.messages.append(f"Nothing was made. Pass --keep-going to go on with the {valid} valid sample(s).")
        return not faults.messages

    def _preview(self, sample: PlannedSample) -> SampleOutcome:
        try:
            self.output.check()
            if not sample.is_complete:
                stored = self.output.stored_record(sample.name)
                record = self.output.with_current_seed(sample, stored).record
                return SampleOutcome(sample.name, "not compared" if stored else "to make", record=record)
            work = self.output.work_for(sample.name)
        except InputError as error:
            warn(str(error))
            return SampleOutcome(sample.name, "would fail", record=sample.record, error=str(error))
        path = None if work.needs_engine else work.destination.media
        return SampleOutcome(sample.name, work.status, path, work.sample.record)

    # Making the samples

    def _do_all(self, works: list[Work]) -> None:
        for work in works:
            if work.status == "done":
                self._succeed(work, work.stored)
        if self.output.index is not None:
            self.output.index.update()  # The last run may have been killed, and so may this one.
            self.callback(self.output.index.update)
        left = sorted((work for work in works if work.status != "done"), key=lambda work: work.needs_engine)
        if to_make := sum(work.needs_engine for work in left):
            self._connect(to_make)
        self._bar = tqdm(total=len(left), unit="sample", disable=self.replicas == 1 or None)
        with self._bar, ThreadPoolExecutor(1, "writer") as writer:
            self._do([work for work in left if work.sample.is_text], writer, TEXTS_AT_ONCE, in_order=True)
            self._do([work for work in left if not work.sample.is_text], writer, 1, in_order=False)
        ended = {outcome.name for outcome in self.report}
        for name in (work.sample.name for work in left if work.sample.name not in ended):
            self.report.outcomes.append(SampleOutcome(name, "failed", error="it was not begun"))
        missing = sum(outcome.status == "failed" for outcome in self.report)
        if self._disk_is_full:
            self.report.advice = (
                f"the disk is full. Free some space and run again to make the {missing} missing sample(s)."
            )
        elif missing and len(left) > 1:
            self.report.advice = f"{missing} of {len(left)} samples failed. Running again retries only those."

    def _do(self, works: list[Work], writer: ThreadPoolExecutor, at_once: int, in_order: bool) -> None:
        """Only this process writes files, so a sample that moves to another replica is still written once."""
        writing: Future[None] = writer.submit(lambda: None)
        while works:
            taken: list[Work] = []
            for _, write in as_ended(self._begin_all(works, taken), at_once * self.replicas, in_order):
                writing.result()  # So that results do not pile up in memory.
                writing = writer.submit(write)
                if self.output.index is not None:
                    writer.submit(self.output.index.update_if_due)
            works = taken
            if taken:
                time.sleep(RETRY_SECONDS)
        writing.result()

    def _begin_all(self, works: Sequence[Work], taken: list[Work]) -> Iterator[tuple[Future[Any], Write]]:
        """A sample is locked until its last file is written. Those that another command has locked go to `taken`."""
        for number, work in enumerate(works, 1):
            if self._disk_is_full or (self._engine and self._engine.failure):  # It would be computed only to be lost.
                return
            held = self.enter_context(ExitStack())
            try:
                held.enter_context(locked(work.destination.record))
                work = self.output.work_for(work.sample.name)  # Another command may have made it.
                record = work.relabel() if work.status == "to relabel" else work.stored
            except Timeout:
                taken.append(work)
            except (InputError, OSError) as error:
                self._fail(work, error)
            else:
                if work.needs_engine:
                    yield self._begin(work, f" ({number}/{len(works)})" if len(works) > 1 else "", held)
                    continue
                self._succeed(work, record)
                self._bar.update()
            held.close()

    def _begin(self, work: Work, count: str, held: ExitStack) -> tuple[Future[Any], Write]:
        """The future of its outputs, and what to do once that has ended."""
        sample, request = work.sample, work.sample.request
        future: Future[Any] = Future()
        is_hidden = sample.is_text or self.replicas > 1
        bar = tqdm(
            desc=sample.name + count, total=request.total_steps, unit="step", leave=not count, disable=is_hidden or None
        )
        try:
            # The files are hashed again, as they may have been planned hours ago.
            facts = {"input_sha256": input_digests(request), "guardrails": self.loader.guardrail.is_on}
            if sample.is_text:
                job: Job = sample.read_question()
            else:
                suffix = work.destination.media.suffix.lower()
                job = MediaJob(*read_inputs(request, self.loader.checkpoint), output=suffix)
            future = self._submit(job, None if is_hidden else partial(_show, bar))
        except Exception as error:
            future.set_exception(error)
        future.add_done_callback(lambda _: bar.close())
        held.callback(future.cancel)  # The engine may outlive a batch that is interrupted.

        def write() -> None:
            with held:
                try:
                    [output] = future.result()
                    now = self.output.work_for(sample.name) if work.status == "to replace" else work
                    if now.needs_engine:
                        ended, record = work, work.write(job, output, facts)
                    else:  # Someone has accepted the old clip meanwhile.
                        ended, record = replace(now, status="done"), now.stored
                except Exception as error:
                    message = self._fail(work, error)
                    work.write_failure(message, error)
                    return
            self._succeed(ended, record)
            self._bar.update()

        return future, write

    def _connect(self, most: int) -> Engine:
        if self._engine is None:
            self._engine = self.enter_context(self._start(min(self.replicas, most)))
        return self._engine

    def _submit(self, job: Job, on_progress: OnProgress | None = None) -> Future[Any]:
        while True:
            with suppress(Overloaded):  # Others may be using the engine too.
                return self._connect(1).submit(job, on_progress)
            time.sleep(RETRY_SECONDS)

    def _succeed(self, work: Work, record: dict[str, Any]) -> None:
        to = work.destination
        self.report.add(SampleOutcome(work.sample.name, STATUS_AFTER[work.status], to.media, record, None, to.actions))

    def _fail(self, work: Work, error: Exception) -> str:
        self._disk_is_full |= getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        message = str(error).removeprefix(f"{work.sample.name}: ") or type(error).__name__
        self.report.add(SampleOutcome(work.sample.name, "failed", error=message))
        self._bar.update()
        return message


class BackgroundEncoder:
    """Lets an engine in this process begin the next clip: a job ends once decoded, with the future of its file."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._encoding: list[Future[bytes]] = []

    def __call__(self, clip: Clip, suffix: str) -> Future[bytes]:
        wait(self._encoding)  # One clip at a time bounds the memory.
        frames = itertools.chain.from_iterable(clip.chunks)
        first = next(frames)
        waiting: queue.Queue[Any] = queue.Queue(max(MAX_WAITING_BYTES // first.nbytes, 1))
        has_ended = threading.Event()

        def encode() -> bytes:
            received = iter(waiting.get, None)
            try:
                return encode_clip(replace(clip, chunks=received), suffix)
            finally:
                has_ended.set()
                for _ in received:  # Or the decoder would wait for room for ever.
                    pass

        self._encoding = [self._thread.submit(encode)]
        try:
            for frame in itertools.chain([first], frames):
                waiting.put([frame])
                if has_ended.is_set():
                    break
        finally:
            waiting.put(None)
        return self._encoding[0]


def as_ended(started: Iterator[tuple[Future[Any], T]], at_once: int, in_order: bool) -> Iterable[tuple[Future[Any], T]]:
    """Reading `started` starts a job, so it is read only while fewer than `at_once` run."""
    running: dict[Future[Any], T] = {}
    while True:
        running.update(itertools.islice(started, at_once - len(running)))
        if not running:
            return
        awaited = list(running)[:1] if in_order else list(running)
        future = wait(awaited, return_when=FIRST_COMPLETED).done.pop()
        yield future, running.pop(future)


def _sources(samples: list[Sample], overrides: Overrides) -> set[str | Path]:
    configs = (overrides.config, overrides.flags, *(sample.config for sample in samples))
    files = (overrides.config_file, *(sample.file for sample in samples))
    return {*(path for config in configs for path in config.paths), *filter(None, files)}


def _show(bar: tqdm, progress: Any) -> None:
    bar.total = progress.total  # Its media may have set its length.
    bar.set_postfix_str(progress.label, refresh=False)
    bar.update(progress.step - bar.n)
