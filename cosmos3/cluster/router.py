"""Replicas as one engine: it deals out orders, holds them back when asked, and moves those of a replica that dies."""

import itertools
import logging
import queue
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from cosmos3.cluster.affinity import Prefixes, prefix_of
from cosmos3.cluster.replica import Lost, Replica
from cosmos3.cluster.tickets import Member, Ticket
from cosmos3.engine.interface import Ended, Event, Order, Overloaded, Piece, Status
from cosmos3.engine.scheduler import reportable
from cosmos3.errors import GenerationError

POLL_SECONDS = 0.2
MAX_LOSSES = 3  # An order that was on this many dying replicas may be what kills them.

logger = logging.getLogger("cosmos3")


class Router:
    """It implements `Engine`. `on_close` frees what the replicas ran on."""

    def __init__(self, replicas: Sequence[Replica], max_queue: int, on_close: Callable[[], object] = lambda: None):
        self.members = [Member(index, replica) for index, replica in enumerate(replicas)]
        self._max_queue, self._on_close = max_queue * len(replicas), on_close
        self._tickets: dict[str, Ticket] = {}
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._counts: Counter[str] = Counter()
        self._turns, self._changed = itertools.count(), threading.Condition()
        self._holds, self._is_closed = 0, False
        self._threads = [threading.Thread(target=self._listen, args=(m,), daemon=True) for m in self.members]
        self._threads.append(threading.Thread(target=self._tend, daemon=True))
        for thread in self._threads:
            thread.start()

    @property
    def alive(self) -> list[Member]:
        return [member for member in self.members if member.is_alive]

    def submit(self, id: str, order: Order) -> None:
        """An order that has to wait here is checked when it leaves, so its `InputError` comes in its `Ended`."""
        ticket = Ticket(id, order, prefix_of(order))
        with self._changed:
            self.require_running()
            if len(self._tickets) >= self._max_queue:
                raise Overloaded(f"The queue is full, with {self._max_queue} requests. Try again later.")
            self._tickets[id] = ticket
        try:
            self._place(ticket)
        except BaseException:
            with self._changed:
                self._tickets.pop(id, None)
            raise
        ticket.is_placing = False

    def cancel(self, id: str) -> None:
        with self._changed:
            if (ticket := self._tickets.get(id)) is None:
                return
            ticket.is_cancelled, member = True, ticket.member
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
        sums = self._counts.copy()
        for member in self.members:
            stats = member.totals
            with suppress(Lost):
                stats = member.replica.stats() if member.is_alive else stats
            member.totals = {name: value for name, value in stats.items() if name.endswith("_total")}
            sums.update(stats)
        sums["requests_waiting"] += sum(ticket.member is None for ticket in list(self._tickets.values()))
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
        if self._is_closed or not self.alive:
            raise GenerationError(self._why_stopped)

    def hold(self) -> None:
        """Keep new orders here until `release`, and return once the replicas have finished theirs."""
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
        """Its orders go to the others."""
        with self._changed:
            if member.is_alive and not self._is_closed:
                logger.warning("Replica %d has stopped, and %d remain. %s", member.index, len(self.alive) - 1, reason)
            member.is_alive = False
            for ticket in [ticket for ticket in self._tickets.values() if ticket.member is member]:
                self._unassign(ticket)
                ticket.losses += 1
            self._changed.notify_all()

    @property
    def _why_stopped(self) -> str:
        return "The replicas were closed." if self._is_closed else "Every replica has stopped."

    def _place(self, ticket: Ticket) -> None:
        """Hand it to a replica, or leave it to `_tend`. The lock is free meanwhile, as checking an order takes time."""
        full: set[Member] = set()
        while member := self._assign(ticket, full):
            try:
                member.replica.submit(ticket.id, replace(ticket.order, timeout=ticket.time_left))
            except Lost as error:
                self.retire(member, error)
                return
            except BaseException as error:
                self._unassign(ticket)
                if not isinstance(error, Overloaded):
                    raise
                full.add(member)
            else:
                if ticket.is_cancelled:  # The replica may have been told before it knew the order.
                    member.replica.cancel(ticket.id)
                return

    def _assign(self, ticket: Ticket, full: Collection[Member]) -> Member | None:
        with self._changed:
            if self._holds or not (members := [member for member in self.alive if member not in full]):
                return None
            member = min(members, key=lambda m: (m.load, -m.prefixes.shared(ticket.prefix), m.last_turn))
            member.prefixes.add(ticket.prefix)
            member.load, member.last_turn, ticket.member = member.load + ticket.weight, next(self._turns), member
            return member

    def _unassign(self, ticket: Ticket) -> None:
        with self._changed:
            if ticket.member is not None:
                ticket.member.load -= ticket.weight
                ticket.member = None
                self._changed.notify_all()

    def _listen(self, member: Member) -> None:
        try:
            while member.is_alive:
                for event in member.replica.poll(POLL_SECONDS):
                    self._pass_on(member, event)
        except Exception as error:
            self.retire(member, error)

    def _pass_on(self, member: Member, event: Event) -> None:
        with self._changed:
            if (ticket := self._tickets.get(event.id)) is None or ticket.member is not member:
                return  # The last words of a replica whose orders have moved.
            ticket.has_spoken |= isinstance(event, Piece)
            if isinstance(event, Ended):
                self._unassign(self._tickets.pop(event.id))
            self._events.put(event)

    def _tend(self) -> None:
        """Place or end the orders that wait here, oldest first."""
        while self._tickets or (self.alive and not self._is_closed):
            with self._changed:
                self._changed.wait(POLL_SECONDS)
                waiting = [t for t in self._tickets.values() if t.member is None and not t.is_placing]
            for ticket in waiting:
                if (ending := self._ending(ticket)) is not None:
                    self._end(ticket, ending[0], GenerationError(ending[1]))
                    continue
                try:
                    self._place(ticket)
                except Exception as error:
                    self._end(ticket, "failed", reportable(error))

    def _ending(self, ticket: Ticket) -> tuple[Status, str] | None:
        if ticket.is_cancelled or self._is_closed:
            return "cancelled", "The request was cancelled."
        if (left := ticket.time_left) is not None and left <= 0:
            return "timed_out", "The request timed out."
        if not self.alive:
            return "failed", self._why_stopped
        if ticket.has_spoken or ticket.losses >= MAX_LOSSES:
            return "failed", "The replica that ran this request has stopped. Send it again."
        return None

    def _end(self, ticket: Ticket, status: Status, error: Exception) -> None:
        with self._changed:
            del self._tickets[ticket.id]
            self._counts[f"requests_{status}_total"] += 1
        self._events.put(Ended(ticket.id, status, error=error))
