"""Text that follows a JSON schema: llguidance says which tokens may come next."""

import functools
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.engine.text import trial
from cosmos3.errors import InputError

# Free whitespace would let a model fill all its tokens with blanks. These are the separators that it knows best.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_SCHEMA_CHARACTERS = 1_000_000
SMALL_SCHEMA_CHARACTERS = 4000  # Below it, only the keywords that follow can make a schema costly.
COSTLY = re.compile(r'"(\$ref|pattern\w*|\w+Of|x-guidance)"')
_trying = threading.Lock()  # One trial at a time bounds their memory.


class Guide:
    """One choice's place in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self.matcher = matcher

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_stopped()

    def copy(self) -> "Guide":
        return Guide(self.matcher.deep_copy())

    def restrict(self, logits: Tensor) -> Tensor:
        bits = np.unpackbits(np.frombuffer(self.matcher.compute_bitmask(), np.uint8), bitorder="little")
        return logits.masked_fill(torch.from_numpy(bits[: len(logits)] == 0).to(logits.device), -torch.inf)

    def accept(self, token: int) -> None:
        if not self.matcher.consume_token(token) or self.matcher.is_error():
            raise _refusal(self.matcher.get_error())


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, ending: int) -> None:
        self.tokenizer, self.vocab_size, self.ending = tokenizer, vocab_size, ending

    def guide(self, schema: Mapping[str, Any]) -> Guide:
        try:
            from llguidance import LLMatcher
        except ImportError:
            raise InputError("Following a JSON schema needs llguidance. Install the extra `serve`.") from None
        try:
            grammar = LLMatcher.grammar_from_json_schema(dict(schema), overrides=LAYOUT)  # type: ignore[arg-type]
            _try_apart(grammar)
            matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise _refusal(str(error)) from None
        return Guide(matcher)

    @functools.cached_property
    def _vocabulary(self) -> Any:
        from llguidance import LLTokenizer

        width = max(self.vocab_size, self.tokenizer.get_vocab_size())
        return LLTokenizer(self.tokenizer.to_str(), n_vocab=width, eos_token=self.ending)


def _try_apart(grammar: str) -> None:
    """Compile it first in another process, which may die of it."""
    if len(grammar) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"it has over {MAX_SCHEMA_CHARACTERS:,} characters")
    if len(grammar) > SMALL_SCHEMA_CHARACTERS or COSTLY.search(grammar):
        with _trying:
            ended = subprocess.run([sys.executable, "-P", trial.__file__], input=grammar.encode(), capture_output=True)
        if ended.returncode < 0:
            is_slow = -ended.returncode in (signal.SIGXCPU, signal.SIGKILL)
            raise ValueError("it takes too long to compile" if is_slow else "its chain of $refs is too deep")
        ended.check_returncode()


def _refusal(reason: str) -> InputError:
    """llguidance gives the cause first, but a pattern's last. Its other lines show its own state."""
    lines = reason.splitlines() or ["no token suits it"]
    cause = f"{lines[0]} {lines[-1].removeprefix('error: ')}" if reason.startswith("regex parse") else lines[0]
    return InputError(f"json_schema cannot be followed ({cause:.200}). Simplify it.")
