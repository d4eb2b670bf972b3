"""Which rows of actions go into a session's next chunk."""

from collections import deque
from typing import NamedTuple

from cosmos3.serve.errors import bad

MAX_WAITING_ROWS, MAX_WAITING_PROMPTS = 4096, 64
Row = list[float]


class Chunk(NamedTuple):
    rows: list[Row]
    event_id: int | None  # Of the latest event that has rows in it.
    prompt: str | None  # If it changes here.


class FreeRunning:
    """There is always a next chunk: of a script, or of the row that is held. Each replaces the other."""

    def __init__(self, size: int, idle: Row) -> None:
        self.size, self.idle = size, idle
        self._script: deque[Row] = deque()
        self._held, self._tap = idle, list[Row]()
        self._script_id: int | None = None
        self._held_id: int | None = None
        self._prompt: str | None = None

    def add_row(self, row: Row, event_id: int | None) -> None:
        self.add_states([row], event_id)

    def add_states(self, rows: list[Row], event_id: int | None) -> None:
        self._script.clear()
        for row in rows:
            self._held, self._held_id = row, event_id
            if row != self.idle:  # A key that goes down and up between two chunks still counts for one frame.
                self._tap = [row]

    def add_script(self, rows: list[Row], event_id: int | None) -> None:
        self._script, self._script_id = deque(rows), event_id
        self._held, self._held_id, self._tap = self.idle, None, []

    def add_prompt(self, prompt: str) -> None:
        self._prompt = prompt

    def take(self) -> Chunk | None:
        if self._script:
            rows = [self._script.popleft() if self._script else self.idle for _ in range(self.size)]
            chunk = Chunk(rows, self._script_id, self._prompt)
        else:
            chunk = Chunk((self._tap + [self._held] * self.size)[: self.size], self._held_id, self._prompt)
        self._tap, self._prompt = [], None
        return chunk


class LockStep:
    """Each row is played once, in order. What a chunk holds never depends on when the events came."""

    def __init__(self, size: int) -> None:
        self.size, self._taken = size, 0
        self._rows: deque[tuple[Row, int | None]] = deque()
        self._prompts: dict[int, str] = {}  # By the chunk that each begins with.

    def add_row(self, row: Row, event_id: int | None) -> None:
        self.add_script([row], event_id)

    def add_states(self, rows: list[Row], event_id: int | None) -> None:
        raise bad("payload", "holds states, which depend on the clock. In lock-step, send a row or a list of rows.")

    def add_script(self, rows: list[Row], event_id: int | None) -> None:
        if (count := len(self._rows) + len(rows)) > MAX_WAITING_ROWS:
            raise bad(
                "payload", f"would leave {count} rows waiting, but the limit is {MAX_WAITING_ROWS}. Send it later."
            )
        self._rows.extend((row, event_id) for row in rows)

    def add_prompt(self, prompt: str) -> None:
        index = self._taken + len(self._rows) // self.size
        if len(self._prompts.keys() | {index}) > MAX_WAITING_PROMPTS:
            raise bad("payload", f"is a prompt, but {MAX_WAITING_PROMPTS} already wait. Send it later.")
        self._prompts[index] = prompt

    def take(self) -> Chunk | None:
        if len(self._rows) < self.size:
            return None
        taken, prompt = [self._rows.popleft() for _ in range(self.size)], self._prompts.pop(self._taken, None)
        self._taken += 1
        return Chunk([row for row, _ in taken], taken[-1][1], prompt)

    def clear(self) -> None:
        self._rows.clear()
        self._prompts.clear()
