"""Replicas as one engine: it deals out jobs, holds them back when asked, and moves those of a replica that dies."""

import itertools
import logging
import queue
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from cosmos3.cluster.affinity import Prefixes, prefix_of
from cosmos3.cluster.histories import GONE, with_histories, with_history
from cosmos3.cluster.replica import Lost, Replica
from cosmos3.cluster.routing import MAX_LOSSES, Held, Member, RoutedJob
from cosmos3.engine.interface import Ended, EngineStopped, Event, Job, Overloaded, Piece, Status
from cosmos3.engine.scheduler import reportable
from cosmos3.errors import GenerationError

POLL_SECONDS = 0.2

# Starts the replica of that index anew. It gives up, and raises, when the function that it is handed says so.
Respawn = Callable[[int, Callable[[], bool]], Replica]

logger = logging.getLogger("cosmos3")


class Router:
    """It implements `Engine`. `on_close` frees what the replicas ran on. With `respawn`, dead ones are replaced."""

    def __init__(
        self,
        replicas: Sequence[Replica],
        max_queue: int,
        on_close: Callable[[], object] = lambda: None,
        respawn: Respawn | None = None,
    ) -> None:
        self.members = [Member(index, replica, respawn is not None) for index, replica in enumerate(replicas)]
        self._max_queue, self._on_close, self._respawn = max_queue * len(replicas), on_close, respawn
        self._routed: dict[str, RoutedJob] = {}
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._counts: Counter[str] = Counter()
        self._turns, self._changed = itertools.count(), threading.Condition()
        self._holds, self._is_closed = 0, False
        self._threads = [threading.Thread(target=self._follow, args=(m,), daemon=True) for m in self.members]
        self._threads.append(threading.Thread(target=self._tend, daemon=True))
        for thread in self._threads:
            thread.start()

    @property
    def alive(self) -> list[Member]:
        return [member for member in self.members if member.is_alive]

    def submit(self, id: str, job: Job) -> None:
        """A job that has to wait here is checked when it leaves, so its `InputError` comes in its `Ended`."""
        routed = RoutedJob(id, job, prefix_of(job))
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

    def cancel(self, id: str) -> None:
        with self._changed:
            if (routed := self._routed.get(id)) is None:
                return
            routed.is_cancelled, member = True, routed.member
            self._changed.notify_all()
        if member is not None:
            member.replica.cancel(id)

    def poll(self, timeout: float) -> list[Event]:
        is_running = any(thread.is_alive() for thread in self._threads)
        try:
            first = self._events.get(is_running, timeout)
        except queue.Empty:
            if is_running:
                return []
            raise GenerationError(self._why_stopped) from None
        return [first, *(self._events.get() for _ in range(self._events.qsize()))]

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

    def require_running(self) -> None:
        if self._is_closed or not self._can_run:
            raise EngineStopped(self._why_stopped)

    def hold(self) -> None:
        """Keep new jobs here until `release`, and return once the replicas have finished theirs."""
        with self._changed:
            self._holds += 1
            try:
                self._changed.wait_for(lambda: not any(member.load for member in self.members))
            except BaseException:
                self._holds -= 1
                raise

    def release(self) -> None:
        with self._changed:
            self._holds -= 1
            self._changed.notify_all()

    @contextmanager
    def quiet(self) -> Iterator[None]:
        self.hold()
        try:
            yield
        finally:
            self.release()

    def forget_prefixes(self) -> None:
        for member in self.members:
            member.prefixes = Prefixes()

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

    @property
    def _can_run(self) -> bool:
        return any(member.is_alive or member.is_replaceable for member in self.members)

    @property
    def _why_stopped(self) -> str:
        return "The replicas were closed." if self._is_closed else "Every replica has stopped."

    def _place(self, routed: RoutedJob) -> None:
        """Hand it to a replica, or leave it to `_tend`. The lock is free meanwhile, as checking a job takes time."""
        full: set[Member] = set()
        job = routed.job if routed.held is None else with_history(routed.job, routed.held.name)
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
                if routed.is_cancelled:  # The replica may have been told before it knew the job.
                    member.replica.cancel(routed.id)
                return

    def _assign(self, routed: RoutedJob, full: Collection[Member]) -> Member | None:
        with self._changed:
            if self._holds or not (members := [member for member in self._open_to(routed) if member not in full]):
                return None
            member = min(members, key=lambda m: (m.load, -m.prefixes.shared(routed.prefix), m.last_turn))
            member.prefixes.add(routed.prefix)
            member.load, member.last_turn, routed.member = member.load + routed.weight, next(self._turns), member
            return member

    def _open_to(self, routed: RoutedJob) -> list[Member]:
        if routed.held is not None:
            return [routed.held.member] if routed.held.member.is_alive else []
        if routed.runs_alone:
            return [member for member in self.alive if not member.load]
        taken = {other.member for other in self._routed.values() if other.runs_alone}
        members = sorted((member for member in self.alive if member not in taken), key=lambda member: member.load)
        return members[1:] if None in taken else members  # One is left to empty, for the job that waits to be alone.

    def _unassign(self, routed: RoutedJob) -> None:
        with self._changed:
            if routed.member is not None:
                routed.member.load -= routed.weight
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
                for event in member.replica.poll(POLL_SECONDS):
                    self._pass_on(member, event)
        except Exception as error:
            self.retire(member, error)

    def _forget_unused(self, member: Member) -> None:
        with self._changed:
            names = [member.unused.popleft() for _ in range(len(member.unused))]
        if names:
            member.replica.forget(names)

    def _pass_on(self, member: Member, event: Event) -> None:
        with self._changed:
            if (routed := self._routed.get(event.id)) is None or routed.member is not member:
                return  # The last words of a replica whose jobs have moved.
            routed.has_spoken |= isinstance(event, Piece)
            if isinstance(event, Ended):
                self._unassign(self._routed.pop(event.id))
                event = with_histories(event, lambda name: Held(member, name))
            self._events.put(event)

    def _tend(self) -> None:
        """Place or end the jobs that wait here, oldest first."""
        while self._routed or (self._can_run and not self._is_closed):
            with self._changed:
                self._changed.wait(POLL_SECONDS)
                waiting = [t for t in self._routed.values() if t.member is None and not t.is_placing]
            while waiting:  # No variable is left with a job, and so with a rollout's history.
                self._place_or_end(waiting.pop(0))

    def _place_or_end(self, routed: RoutedJob) -> None:
        if (ending := self._ending(routed)) is not None:
            return self._end(routed, *ending)
        try:
            self._place(routed)
        except Exception as error:
            self._end(routed, "failed", reportable(error))

    def _ending(self, routed: RoutedJob) -> tuple[Status, Exception] | None:
        if routed.is_cancelled or self._is_closed:
            return "cancelled", GenerationError("The request was cancelled.")
        if (left := routed.time_left) is not None and left <= 0:
            return "timed_out", GenerationError("The request timed out.")
        if not self._can_run:
            return "failed", EngineStopped(self._why_stopped)
        if routed.held is not None and not routed.held.member.is_alive:
            return "failed", GenerationError(GONE.format("has stopped"))
        if routed.has_spoken or routed.losses >= MAX_LOSSES:
            return "failed", GenerationError("The replica that ran this request has stopped. Send it again.")
        return None

    def _end(self, routed: RoutedJob, status: Status, error: Exception) -> None:
        with self._changed:
            del self._routed[routed.id]
            self._counts[f"requests_{status}_total"] += 1
        self._events.put(Ended(routed.id, status, error=error))
