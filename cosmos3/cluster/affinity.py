"""A guess at which prompts a replica has in its prefix cache, made without a tokenizer."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from cosmos3.engine.interface import Conversation, Job, MediaJob, Picture, StepJob
from cosmos3.engine.pool import Chain

PREFIX_LENGTH = 8192  # In bytes or token ids. Prompts that agree this far count as the same.
REMEMBERED_BLOCKS = 16_384  # Of 16 bytes each: about twice the text that the default cache holds.


def prefix_of(job: Job) -> list[bytes]:
    """A hash for each block of the prompt, covering all before it."""
    if isinstance(job, MediaJob | StepJob):
        prompt: Conversation | str | Sequence[int] = job.request.prompt
        adapter = job.request.lora_path
    else:
        prompt, adapter = job.prompt, job.lora_path
    if isinstance(prompt, Conversation):
        contents = [message.get("content") for message in prompt.messages]
        prompt = "".join(_text(part) for one in contents for part in (one if isinstance(one, list) else [one]))
    start = prompt[:PREFIX_LENGTH]
    return Chain(repr(adapter).encode()).extend(start.encode(errors="replace") if isinstance(start, str) else start)


def _text(part: object) -> str:
    return part.frames[0].resize((4, 4), 0).tobytes().hex() if isinstance(part, Picture) else str(part)


class Prefixes:
    def __init__(self) -> None:
        self._blocks: OrderedDict[bytes, None] = OrderedDict()  # Least recently used first.

    def shared(self, prefix: Sequence[bytes]) -> int:
        return sum(1 for _ in takewhile(self._blocks.__contains__, prefix))

    def add(self, prefix: Sequence[bytes]) -> None:
        for block in reversed(prefix):  # The tail is forgotten first, as in the cache.
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > REMEMBERED_BLOCKS:
            self._blocks.popitem(last=False)
