"""Text to the token ids that the reasoner reads."""

import threading

from transformers import AutoTokenizer

from cosmos3.checkpoint.source import Source
from cosmos3.errors import InputError

START_OF_GENERATION = "<|vision_start|>"


class Tokenizer:
    def __init__(self, source: Source) -> None:
        source.fetch([f"text_tokenizer/*.{suffix}" for suffix in ("json", "jinja", "txt")])
        folder = source.root / "text_tokenizer"
        try:
            self.inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # The tokenizers library raises plain `Exception` for a damaged file.
            raise InputError(f"{folder}: cannot be loaded ({str(error)[:200]}). Download it again.") from None
        start = self.inner.get_vocab().get(START_OF_GENERATION)
        if start is None or not self.inner.chat_template:
            raise InputError(f"{folder}: lacks a chat template or {START_OF_GENERATION}. Download it again.")
        self._ending = (self.inner.eos_token_id, start)
        self._lock = threading.Lock()  # A fast tokenizer changes its own settings during a call.

    def __call__(self, text: str, system_prompt: str | None) -> tuple[int, ...]:
        turns = [{"role": "system", "content": system_prompt}] if system_prompt else []
        with self._lock:
            encoding = self.inner.apply_chat_template(
                [*turns, {"role": "user", "content": text}],
                add_generation_prompt=True,
                add_vision_id=False,
                return_dict=True,
            )
        return (*encoding["input_ids"], *self._ending)
