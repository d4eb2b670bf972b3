"""Stopping a pass part-way. Until it returns, a pass has changed nothing, so there is nothing to restore."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

LONG_PASS = 2**14  # In tokens. A block then takes so long that waiting for the GPU costs nothing.

_condition: ContextVar[Callable[[], bool] | None] = ContextVar("interrupt", default=None)


class Interrupted(Exception):
    """Not a `RuntimeError`, which would be taken for a fault of the GPU."""


@contextmanager
def interrupt_when(condition: Callable[[], bool] | None) -> Iterator[None]:
    """For this thread alone. None lets everything inside run to its end."""
    token = _condition.set(condition)
    try:
        yield
    finally:
        _condition.reset(token)


def check_interrupt(tokens: Tensor | None = None) -> None:
    if (condition := _condition.get()) is None:
        return
    if tokens is not None and tokens.is_cuda and len(tokens) >= LONG_PASS:
        torch.cuda.current_stream(tokens.device).synchronize()  # Or the host would have launched the whole pass.
    if condition():
        raise Interrupted
