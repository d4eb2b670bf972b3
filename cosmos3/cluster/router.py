"""A request goes to the least busy replica and, among equals, to the one that has seen most of its prompt.

`generate` writes the same bytes as one process with as many threads, except for `run.replica` in the records.

If a replica dies, its requests start again on the others, except that one which has begun to write text fails. After
two such deaths a request gets a replica to itself, and a third fails it. `serve` replaces a dead replica, while
requests wait and `/health` stays at 200. `generate` and `Cosmos3Replicas` do not, as a new replica would lack a
trainer's weights. `/metrics` adds up all replicas, and has `cosmos3_replicas` and `cosmos3_replicas_alive`.
"""

import functools
import itertools
import logging
import threading
import time
import uuid
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from cosmos3.cluster.replica import HISTORY_GONE, Ended, Lost, Replica, history_in, swap_history
from cosmos3.engine.cache import HashChain
from cosmos3.engine.interface import (
    Cancelled,
    Conversation,
    Engine,
    EngineStopped,
    Job,
    JobFuture,
    OnProgress,
    Overloaded,
    Picture,
    Progress,
    TextDelta,
    TextJob,
    TimedOut,
    outcome_of,
)
from cosmos3.engine.loader import Loader
from cosmos3.engine.scheduler import reportable
from cosmos3.errors import GenerationError

POLL_SECONDS = 0.2
MAX_LOSSES = 3  # A job that was on this many dying replicas may be what kills them.
PREFIX_LENGTH = 8192  # In bytes or token ids. Prompts that agree this far count as the same.
REMEMBERED_BLOCKS = 16_384  # Of 16 bytes each: about twice the text that the default cache holds.

# Starts the replica of that index anew. It gives up, and raises, when the function that it is handed says so.
Respawn = Callable[[int, Callable[[], bool]], Replica]

logger = logging.getLogger("cosmos3")


@dataclass(eq=False)
class Member:
    """What the router knows of a replica."""

    index: int
    replica: Replica
    is_replaceable: bool = False  # If it dies, another will be started in its place.
    is_alive: bool = True
    load: int = 0  # Samples, of all its jobs.
    last_turn: int = -1
    totals: dict[str, int] = field(default_factory=dict)  # As last seen. They outlive it, as totals only grow.
    unused: deque[str] = field(default_factory=deque)  # Histories that it is yet to be told to forget.
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # A guess at its cache, oldest first.

    def shared_blocks(self, prefix: Sequence[bytes]) -> int:
        return len(list(itertools.takewhile(self.prefixes.__contains__, prefix)))

    def remember(self, prefix: Sequence[bytes]) -> None:
        for block in reversed(prefix):  # The tail is forgotten first, as in the cache.
            self.prefixes[block] = None
            self.prefixes.move_to_end(block)
        while len(self.prefixes) > REMEMBERED_BLOCKS:
            self.prefixes.popitem(last=False)


class HistoryHandle:
    """Stands in for a history in a replica, which forgets it once this is dropped."""

    def __init__(self, member: Member, name: str) -> None:
        self.member, self.name = member, name
        weakref.finalize(self, member.unused.append, name)  # It may run inside any lock, so it must take none.


@dataclass(eq=False)
class RoutedJob:
    id: str
    job: Job
    future: JobFuture
    prefix: list[bytes]
    since: float = field(default_factory=time.monotonic)
    member: Member | None = None  # None while it waits here.
    is_placing: bool = True  # It is still in the hands of whoever submitted it.
    has_spoken: bool = False  # Some of its text has gone out, which another replica would repeat.
    losses: int = 0

    @property
    def home(self) -> Member | None:
        """With a history, it can run only where that lies."""
        handle = history_in(self.job)
        return handle and handle.member

    @property
    def runs_alone(self) -> bool:
        """On its last attempt, so that no job fails for another's fault."""
        return self.losses >= MAX_LOSSES - 1

    @property
    def time_left(self) -> float | None:
        return None if self.job.timeout is None else self.job.timeout - (time.monotonic() - self.since)


class Router(Engine):
    """`on_close` frees what the replicas ran on. With `respawn`, dead ones are replaced."""

    def __init__(
        self,
        replicas: Sequence[Replica],
        loader: Loader,
        on_close: Callable[[], object] = lambda: None,
        respawn: Respawn | None = None,
        host: str = "127.0.0.1",  # This machine, as the replicas reach it.
    ) -> None:
        self.checkpoint, self.host = loader.checkpoint, host
        self.members = [Member(index, replica, respawn is not None) for index, replica in enumerate(replicas)]
        self._max_queue = loader.capacity.max_queue * len(replicas)
        self._on_close, self._respawn = on_close, respawn
        self._routed: dict[str, RoutedJob] = {}
        self._counts: Counter[str] = Counter()
        self._turns = itertools.count()
        self._changed = threading.Condition()
        self._holds: set[str] = set()  # Why new jobs wait here.
        self._is_closed = False
        self._threads = [threading.Thread(target=self._follow, args=(m,), daemon=True) for m in self.members]
        self._threads.append(threading.Thread(target=self._tend, daemon=True))
        for thread in self._threads:
            thread.start()

    @property
    def alive(self) -> list[Member]:
        return [member for member in self.members if member.is_alive]

    @property
    def failure(self) -> EngineStopped | None:
        if self._is_closed:
            return EngineStopped("The replicas were closed.")
        if not any(member.is_alive or member.is_replaceable for member in self.members):
            return EngineStopped("Every replica has stopped.")
        return None

    def submit(self, job: Job, on_progress: OnProgress | None = None) -> JobFuture:
        """A job that has to wait here is checked when it leaves, so its `InputError` comes in its future."""
        id = uuid.uuid4().hex
        future = JobFuture(on_progress, functools.partial(self._stop, id))
        routed = RoutedJob(id, job, future, _prefix_of(job))
        with self._changed:
            self.require_running()
            if len(self._routed) >= self._max_queue:
                raise Overloaded(f"The queue is full, with {self._max_queue} requests. Try again later.")
            self._routed[id] = routed
        try:
            self._place(routed)
        except BaseException:
            with self._changed:
                self._routed.pop(id, None)
            raise
        routed.is_placing = False
        return future

    def stats(self) -> dict[str, int]:
        with self._changed:
            sums, members = self._counts.copy(), list(self.members)
        for member in members:
            stats = member.totals
            with suppress(Lost):
                stats = member.replica.stats() if member.is_alive else stats
            member.totals = {name: value for name, value in stats.items() if name.endswith("_total")}
            sums.update(stats)
        sums["requests_waiting"] += sum(routed.member is None for routed in list(self._routed.values()))
        return dict(sums, replicas=len(self.members), replicas_alive=len(self.alive))

    def close(self) -> None:
        with self._changed:
            if self._is_closed:
                return
            self._is_closed = True
            self._changed.notify_all()
        try:
            for member in self.alive:
                with suppress(Lost):
                    member.replica.close()
            for thread in self._threads:
                thread.join()
        finally:
            self._on_close()

    def hold(self, reason: str) -> None:
        """Keep new jobs here until `release`, and return once the replicas have finished theirs."""
        with self._changed:
            self._holds.add(reason)
            try:
                self._changed.wait_for(lambda: not any(member.load for member in self.members))
            except BaseException:
                self.release(reason)
                raise

    def release(self, reason: str) -> None:
        with self._changed:
            self._holds.discard(reason)
            self._changed.notify_all()

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """While no job runs, for what empties the replicas' prefix caches."""
        self.hold("quiet")
        try:
            yield
            for member in self.members:
                member.prefixes = OrderedDict()
        finally:
            self.release("quiet")

    def retire(self, member: Member, reason: object) -> None:
        """Its jobs go to the others."""
        with self._changed:
            if member.is_alive and not self._is_closed:
                logger.warning("Replica %d has stopped, and %d remain. %s", member.index, len(self.alive) - 1, reason)
            member.is_alive = False
            for routed in [routed for routed in self._routed.values() if routed.member is member]:
                self._unassign(routed)
                routed.losses += 1
            self._changed.notify_all()

    def _stop(self, id: str) -> None:
        with self._changed:
            member = self._routed[id].member if id in self._routed else None
            self._changed.notify_all()
        if member is not None:
            member.replica.cancel(id)

    def _place(self, routed: RoutedJob) -> None:
        """Hand it to a replica, or leave it to `_tend`. The lock is free meanwhile, as checking a job takes time."""
        full: set[Member] = set()
        job = swap_history(routed.job, lambda handle: handle.name)
        while member := self._assign(routed, full):
            try:
                self._forget_unused(member)  # Their memory may be what this job needs.
                member.replica.submit(routed.id, replace(job, timeout=routed.time_left))
            except Lost as error:
                self.retire(member, error)
                return
            except BaseException as error:
                self._unassign(routed)
                if not isinstance(error, Overloaded):
                    raise
                full.add(member)
            else:
                if routed.future.is_stopping:  # The replica may have been told before it knew the job.
                    member.replica.cancel(routed.id)
                return

    def _assign(self, routed: RoutedJob, full: Collection[Member]) -> Member | None:
        with self._changed:
            members = [member for member in self._open_to(routed) if member not in full]
            if self._holds or not members:
                return None
            member = min(members, key=lambda m: (m.load, -m.shared_blocks(routed.prefix), m.last_turn))
            member.remember(routed.prefix)
            member.load += routed.job.n
            member.last_turn = next(self._turns)
            routed.member = member
            return member

    def _open_to(self, routed: RoutedJob) -> list[Member]:
        if routed.home is not None:
            return [routed.home] if routed.home.is_alive else []
        if routed.runs_alone:
            return [member for member in self.alive if not member.load]
        taken = {other.member for other in self._routed.values() if other.runs_alone}
        members = sorted((member for member in self.alive if member not in taken), key=lambda member: member.load)
        return members[1:] if None in taken else members  # One is left to empty, for the job that waits to be alone.

    def _unassign(self, routed: RoutedJob) -> None:
        with self._changed:
            if routed.member is not None:
                routed.member.load -= routed.job.n
                routed.member = None
                self._changed.notify_all()

    def _follow(self, member: Member) -> None:
        """Listen to it, and then to each replica that takes its place."""
        self._listen(member)
        while self._respawn is not None and not self._is_closed:
            try:
                replica = self._respawn(member.index, lambda: self._is_closed)
            except Exception as error:
                if not self._is_closed:
                    logger.error("Replica %d could not be replaced. %s", member.index, error)
                break
            with self._changed:
                self._counts.update(member.totals)
                member = Member(member.index, replica, is_replaceable=True)
                self.members[member.index] = member
                is_late = self._is_closed
                self._changed.notify_all()
            if is_late:
                with suppress(Lost):
                    replica.close()
            self._listen(member)
        member.is_replaceable = False

    def _listen(self, member: Member) -> None:
        try:
            while member.is_alive:
                self._forget_unused(member)
                events = member.replica.poll(POLL_SECONDS)
                while events:  # No variable is left with an output.
                    self._pass_on(member, *events.pop(0))
        except Exception as error:
            self.retire(member, error)

    def _forget_unused(self, member: Member) -> None:
        with self._changed:
            names = [member.unused.popleft() for _ in range(len(member.unused))]
        if names:
            member.replica.forget(names)

    def _pass_on(self, member: Member, id: str, event: Progress | TextDelta | Ended) -> None:
        with self._changed:
            routed = self._routed.get(id)
            if routed is None or routed.member is not member:
                return  # The last words of a replica whose jobs have moved.
            routed.has_spoken |= isinstance(event, TextDelta)
            if isinstance(event, Ended):
                self._unassign(self._routed.pop(id))
        if isinstance(event, Ended):
            outputs = [swap_history(output, functools.partial(HistoryHandle, member)) for output in event.outputs]
            routed.future.warnings += event.warnings
            routed.future.end(outputs, event.error)
        else:
            routed.future.report(event)

    def _tend(self) -> None:
        """Place or end the jobs that wait here, oldest first."""
        while self._routed or self.failure is None:
            with self._changed:
                self._changed.wait(POLL_SECONDS)
                waiting = [each for each in self._routed.values() if each.member is None and not each.is_placing]
            while waiting:  # No variable is left with a job, and so with a rollout's history.
                self._place_or_end(waiting.pop(0))

    def _place_or_end(self, routed: RoutedJob) -> None:
        error = self._reason_to_end(routed)
        if error is None:
            try:
                return self._place(routed)
            except Exception as raised:
                error = reportable(raised)
        with self._changed:
            del self._routed[routed.id]
            self._counts[f"requests_{outcome_of(error)}_total"] += 1
        routed.future.end(error=error)

    def _reason_to_end(self, routed: RoutedJob) -> Exception | None:
        if routed.future.is_stopping or self._is_closed:
            return Cancelled("The request was cancelled.")
        if routed.time_left is not None and routed.time_left <= 0:
            return TimedOut("The request timed out.")
        if self.failure is not None:
            return self.failure
        if routed.home is not None and not routed.home.is_alive:
            return GenerationError(HISTORY_GONE.format("has stopped"))
        if routed.has_spoken or routed.losses >= MAX_LOSSES:
            return GenerationError("The replica that ran this request has stopped. Send it again.")
        return None


def _prefix_of(job: Job) -> list[bytes]:
    """A hash for each block of the prompt, covering all before it. It is made without a tokenizer."""
    asked = job if isinstance(job, TextJob) else job.request
    prompt = asked.prompt
    if isinstance(prompt, Conversation):
        prompt = "".join(_as_text(message.get("content")) for message in prompt.messages)
    start = prompt[:PREFIX_LENGTH]
    contents = start.encode(errors="replace") if isinstance(start, str) else start
    return HashChain(repr(asked.lora_path).encode()).extend(contents)


def _as_text(content: object) -> str:
    if isinstance(content, list):
        return "".join(map(_as_text, content))
    return content.frames[0].resize((4, 4), 0).tobytes().hex() if isinstance(content, Picture) else str(content)
