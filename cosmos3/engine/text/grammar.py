"""Text that follows a JSON schema: llguidance says which tokens may come next."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.errors import GenerationError, InputError

# Free whitespace would let a model fill all its tokens with blanks. These are the separators that it knows best.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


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
            raise GenerationError(f"The JSON schema cannot be followed further: {self.matcher.get_error():.200}")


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
            matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise InputError(f"json_schema cannot be followed ({str(error).splitlines()[0]:.200}).") from None
        return Guide(matcher)

    @functools.cached_property
    def _vocabulary(self) -> Any:
        from llguidance import LLTokenizer

        width = max(self.vocab_size, self.tokenizer.get_vocab_size())
        return LLTokenizer(self.tokenizer.to_str(), n_vocab=width, eos_token=self.ending)
