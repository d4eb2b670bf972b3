"""Text to the token ids that the reasoner reads."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

from tokenizers import normalizers
from transformers import AutoTokenizer

from cosmos3.checkpoint.source import TOKENIZER_FILES, Source
from cosmos3.errors import InputError, warn

START_OF_GENERATION = "<|vision_start|>"
MAX_KEPT_CHARACTERS = 4096
BREAK = "\ufdd0"  # Unicode keeps it for a program's own use.


class Tokenizer:
    def __init__(self, source: Source, max_tokens: int | None = None) -> None:
        self.max_tokens = max_tokens
        source.fetch(TOKENIZER_FILES)
        folder = source.root / "text_tokenizer"
        try:
            self.inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # The tokenizers library raises plain `Exception` for a damaged file.
            raise InputError(f"{folder}: cannot be loaded ({str(error)[:200]}). Download it again.") from None
        start = self.inner.get_vocab().get(START_OF_GENERATION)
        if start is None or not self.inner.chat_template:
            raise InputError(f"{folder}: lacks a chat template or {START_OF_GENERATION}. Download it again.")
        self._ending = (self.inner.eos_token_id, start)
        self._recently_encoded = functools.lru_cache(64)(self._encode)  # A robot repeats its prompt.
        self._lock = threading.Lock()  # A fast tokenizer changes its own settings during a call.
        # Control tokens are found before the text is normalized. So a `BREAK` hides one, and is then gone.
        backend, removal = self.inner.backend_tokenizer, normalizers.Replace(BREAK, "")
        backend.normalizer = normalizers.Sequence([removal, *filter(None, [backend.normalizer])])
        controls = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
        self._openings = {control[:3] for control in controls}

    def as_text(self, value: Any) -> Any:
        """What a user wrote, such that no control token is read in it, whatever a template puts after it."""
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_text(item) for item in value]
        if not isinstance(value, str):
            return value
        for opening in self._openings:
            value = value.replace(opening, opening[0] + BREAK + opening[1:])
        end = len(value.rstrip())  # Templates may trim it.
        is_open = any(value.endswith((opening[0], opening[:2]), 0, end) for opening in self._openings)
        return value[:end] + BREAK + value[end:] if is_open else value

    def __call__(self, text: str, system_prompt: str | None) -> tuple[int, ...]:
        encode = self._recently_encoded if len(text) <= MAX_KEPT_CHARACTERS else self._encode
        whole = encode(text, system_prompt)
        tokens = whole[: self.max_tokens]
        if len(tokens) < (count := len(whole)):
            warn(f"The prompt has {count:,} tokens, and is cut to the {len(tokens):,} that this model was trained on.")
        return (*tokens, *self._ending)

    def _encode(self, text: str, system_prompt: str | None) -> list[int]:
        turns = [{"role": "system", "content": system_prompt}] if system_prompt else []
        with self._lock:
            encoding = self.inner.apply_chat_template(
                [*turns, {"role": "user", "content": self.as_text(text)}],
                add_generation_prompt=True,
                add_vision_id=False,
                return_dict=True,
            )
        return encoding["input_ids"]
