"""Safety checks on prompts and frames, by NVIDIA's `cosmos-guardrail` or any object with its two methods."""

import functools
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.media.pixels import to_bytes
from cosmos3.request.schema import Request


class Guardrail:
    def __init__(self, checker: Any = None) -> None:
        self.checker = checker
        self._lock = threading.Lock()

    @classmethod
    def load(cls, enabled: bool | None, checker: Any = None) -> "Guardrail":
        """On if asked for, off if refused, and otherwise on when the package is installed."""
        if enabled is False or checker is not None:
            return cls(None if enabled is False else checker)
        if find_spec("cosmos_guardrail") is None:
            if enabled:
                raise InputError("The safety checker needs cosmos-guardrail. Install the extra `guardrail`.")
            _say_unchecked()
            return cls()
        try:
            from cosmos_guardrail import CosmosSafetyChecker

            return cls(CosmosSafetyChecker())
        except Exception as error:  # It downloads gated weights, and fails in many ways.
            raise InputError(
                f"cosmos-guardrail cannot load ({error}). Accept its licence on the Hub and log in, or turn it off "
                "with enable_safety_checker=False or --no-guardrails."
            ) from error

    @property
    def is_on(self) -> bool:
        return self.checker is not None

    def check_prompt(self, request: Request) -> None:
        with self._lock:
            if self.is_on and not self.checker.check_text_safety(request.prompt):
                raise InputError(f"{request.name}: the guardrail blocked this prompt. Change the prompt.")

    def check_frames(self, chunks: Iterator[Tensor]) -> Iterator[Tensor]:
        """The checker takes a whole clip, and may blur faces in it."""
        if not self.is_on:
            yield from chunks
            return
        clip = np.concatenate([to_bytes(chunk) for chunk in chunks])
        with self._lock:
            checked = self.checker.check_video_safety(clip)
        if checked is None:
            raise GenerationError("The guardrail blocked the generated video. Change the prompt or the input.")
        yield from (torch.from_numpy(frame[None]).permute(0, 3, 1, 2) / 255 for frame in checked)


@functools.cache
def _say_unchecked() -> None:
    warn("cosmos-guardrail is not installed, so prompts and videos are not checked for safety.")
