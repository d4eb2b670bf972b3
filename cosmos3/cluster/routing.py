"""What the router keeps about each replica and each job."""

import time
import weakref
from collections import deque
from dataclasses import dataclass, field

from cosmos3.cluster.affinity import Prefixes
from cosmos3.cluster.histories import history_of
from cosmos3.cluster.replica import Replica
from cosmos3.engine.interface import Job

MAX_LOSSES = 3  # A job that was on this many dying replicas may be what kills them.


@dataclass(eq=False)
class Member:
    index: int
    replica: Replica
    is_replaceable: bool = False  # If it dies, another will be started in its place.
    prefixes: Prefixes = field(default_factory=Prefixes)
    totals: dict[str, int] = field(default_factory=dict)  # As last seen. They outlive it, as totals only grow.
    load: int = 0  # Samples, of all its jobs.
    last_turn: int = -1
    is_alive: bool = True
    unused: deque[str] = field(default_factory=deque)  # Histories that it is yet to be told to forget.


class Held:
    """Stands in for a history in a replica, which forgets it once this is dropped."""

    def __init__(self, member: Member, name: str) -> None:
        self.member, self.name = member, name
        weakref.finalize(self, member.unused.append, name)  # It may run inside any lock, so it must take none.


@dataclass(eq=False)
class RoutedJob:
    id: str
    job: Job
    prefix: list[bytes]
    since: float = field(default_factory=time.monotonic)
    member: Member | None = None  # None while it waits here.
    is_placing: bool = True  # It is still in the hands of whoever submitted it.
    is_cancelled: bool = False
    has_spoken: bool = False  # Some of its text has gone out, which another replica would repeat.
    losses: int = 0

    @property
    def held(self) -> Held | None:
        """With a history, it can run only where that lies."""
        return history_of(self.job)

    @property
    def weight(self) -> int:
        return max(self.job.n, 1)

    @property
    def runs_alone(self) -> bool:
        """On its last attempt, so that no job fails for another's fault."""
        return self.losses >= MAX_LOSSES - 1

    @property
    def time_left(self) -> float | None:
        return None if self.job.timeout is None else self.job.timeout - (time.monotonic() - self.since)
