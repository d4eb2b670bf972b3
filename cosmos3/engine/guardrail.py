"""Prompts and frames are checked for safety by NVIDIA's `cosmos-guardrail`, which also blurs faces.

Install the extra `guardrail`, accept the licence of `nvidia/Cosmos-1.0-Guardrail` on the Hub, and log in. Our tests use
a stand-in written from version 0.3.2, and **the real checker has not been run**. In Python, any object with its methods
`check_text_safety` and `check_video_safety` can take its place.

The checks are on whenever the package is installed, and `--no-guardrails` turns them off. With `--guardrails`, a
missing package is an error, and an output that was made without the checks is not skipped as finished.

A batch names all its blocked prompts before it generates anything. Of a `reasoner` sample, only the prompt is checked.
A clip stays in memory until all of it has passed, and if a check itself fails, so does the request. The checker waits
in the host's memory, and moves to the GPU for a check if it fits there.
"""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.media.pixels import to_bytes
from cosmos3.request.schema import Request

FRAMES_PER_CHECK = 16  # NVIDIA's checker looks at frames one by one, but first copies all that it is given as floats.


class Guardrail:
    def __init__(self, checker: Any = None, device: torch.device | None = None) -> None:
        self.checker, self.device = checker, device
        self._cleared: set[str] = set()
        self._lock = threading.Lock()
        # The package's `is_safe` answers yes when this method raises, and logging may be turned off.
        for model in getattr(getattr(checker, "text_guardrail", None), "safety_models", None) or ():
            if hasattr(model, "extract_label_and_categories"):
                model.is_safe = model.extract_label_and_categories

    @classmethod
    def load(cls, enabled: bool | None, checker: Any = None, device: torch.device | None = None) -> "Guardrail":
        """On if asked for, off if refused, and otherwise on when the package is installed."""
        if enabled is False or checker is not None:
            return cls(None if enabled is False else checker, device)
        if find_spec("cosmos_guardrail") is None:
            if enabled:
                raise InputError("The safety checker needs cosmos-guardrail. Install the extra `guardrail`.")
            _say_unchecked()
            return cls()
        try:
            from cosmos_guardrail import CosmosSafetyChecker

            return cls(CosmosSafetyChecker(), device)
        except Exception as error:  # It downloads gated weights, and fails in many ways.
            reason = " ".join(str(error).split())[:300]
            raise InputError(
                f"cosmos-guardrail cannot load ({reason}). Accept its licence on the Hub and log in, or turn it off "
                "with enable_safety_checker=False or --no-guardrails."
            ) from error

    @property
    def is_on(self) -> bool:
        return self.checker is not None

    def refusals(self, requests: Sequence[Request]) -> dict[str, str]:
        """The message for each blocked request of a batch, by name. Prompts that pass are not checked again."""
        refusals = self._refusals(requests)
        self._cleared = {prompt for request in requests if request.name not in refusals for prompt in request.prompts}
        return refusals

    def check_prompt(self, request: Request) -> None:
        if not self._cleared.issuperset(request.prompts) and (refusals := self._refusals([request])):
            raise InputError(refusals[request.name])

    def check_frames(self, chunks: Iterator[Tensor]) -> Iterator[Tensor]:
        """The checker may blur faces. No frame is let out until all have passed."""
        if not self.is_on:
            yield from chunks
            return
        frames = [frame for chunk in chunks for frame in to_bytes(chunk)]
        with self._on_device():
            for start in range(0, len(frames), FRAMES_PER_CHECK):
                part = slice(start, start + FRAMES_PER_CHECK)
                checked = self._ask(self.checker.check_video_safety, np.stack(frames[part]))
                if checked is None:
                    raise GenerationError("The guardrail blocked the generated video. Change the prompt or the input.")
                frames[part] = checked
        yield from (torch.from_numpy(frame[None]).permute(0, 3, 1, 2) / 255 for frame in frames)

    def _refusals(self, requests: Sequence[Request]) -> dict[str, str]:
        # NVIDIA's blocklist refuses an empty prompt, which modes that start from media may well have.
        prompts = dict.fromkeys(prompt for request in requests for prompt in request.prompts if prompt.strip())
        if not self.is_on or not prompts:
            return {}
        with self._on_device():
            blocked = {prompt for prompt in prompts if not self._ask(self.checker.check_text_safety, prompt)}
        names = [request.name for request in requests if blocked.intersection(request.prompts)]
        return {name: f"{name}: the guardrail blocked this prompt. Change it." for name in names}

    def _ask(self, check: Callable[[Any], Any], subject: Any) -> Any:
        """A check that fails has passed nothing."""
        try:
            try:
                return _strictly(check, subject)
            except torch.OutOfMemoryError:
                if not self._visits_gpu:
                    raise
            self.checker.to("cpu")
            return _strictly(check, subject)
        except Exception as error:
            raise GenerationError(
                f"The guardrail failed ({type(error).__name__}: {' '.join(str(error).split())[:300]}), so nothing "
                "was passed as safe. Try again, or turn it off with enable_safety_checker=False or --no-guardrails."
            ) from error

    @property
    def _visits_gpu(self) -> bool:
        return self.device is not None and self.device.type != "cpu" and hasattr(self.checker, "to")

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """The memory plan has no room for the checker, so it visits the GPU only for a check, and only if it fits."""
        with self._lock:
            if not self._visits_gpu:
                yield
                return
            try:
                self.checker.to(self.device)  # Unlike a module's, this `to` returns nothing.
            except torch.OutOfMemoryError:
                self.checker.to("cpu")
            try:
                yield
            finally:
                self.checker.to("cpu")


class _Swallowed(logging.Handler):
    """The exceptions that this thread catches and only logs, as the package does for a frame that it cannot judge."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.thread, self.outer = threading.get_ident(), sys.exception()
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if threading.get_ident() == self.thread and (error := sys.exception()) and error is not self.outer:
            self.errors.append(error)


def _strictly(check: Callable[[Any], Any], subject: Any) -> Any:
    logger, swallowed = logging.getLogger("cosmos_guardrail"), _Swallowed()
    logger.addHandler(swallowed)
    try:
        answer = check(subject)
    finally:
        logger.removeHandler(swallowed)
    if swallowed.errors:
        raise swallowed.errors[0]
    return answer


@functools.cache
def _say_unchecked() -> None:
    warn("cosmos-guardrail is not installed, so prompts and videos are not checked for safety.")
