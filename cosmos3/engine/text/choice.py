"""One continuation of a prompt: drawing each token, perhaps within a JSON schema, and spelling it out."""

import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from cosmos3.engine.interface import TextJob, Token
from cosmos3.engine.text.language import Language
from cosmos3.errors import GenerationError, InputError
from cosmos3.request.text import Sampling

COLDEST = 1e-5  # Below this temperature, the division could overflow.
# Free whitespace would let a model fill all its tokens with blanks. These are the separators that it knows best.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_SCHEMA_CHARACTERS = 1_000_000
SMALL_SCHEMA_CHARACTERS = 4000  # Below it, only the keywords that follow can make a schema costly.
COSTLY = re.compile(r'"(\$ref|pattern\w*|\w+Of|x-guidance)"')
# llguidance bounds neither stack nor time: a long chain of `$ref`s overflows the one, and 3 kB of patterns can take
# minutes. So this script tries a costly grammar first, with a second and half of the least stack that a thread gets.
TRIAL = """
import resource, sys, threading
from llguidance import LLMatcher, LLTokenizer
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, (1, 2))
threading.stack_size(2**20)
threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode())).start()
"""
_trying = threading.Lock()  # One trial at a time bounds their memory.


def schema_matcher(schema: Mapping[str, Any], language: Language) -> Any:
    """llguidance's matcher, which keeps one choice's place in the grammar, and says which tokens may come next."""
    try:
        from llguidance import LLMatcher
    except ImportError:
        raise InputError("Following a JSON schema needs llguidance. Install the extra `serve`.") from None
    try:
        grammar = LLMatcher.grammar_from_json_schema(dict(schema), overrides=LAYOUT)  # type: ignore[arg-type]
        _try_apart(grammar)
        matcher = LLMatcher(language.grammar_vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
    except ValueError as error:
        raise _refusal(str(error)) from None
    return matcher


class Choice:
    def __init__(
        self, language: Language, prompt: Sequence[int], job: TextJob, seed: int, limit: int, matcher: Any
    ) -> None:
        self.language, self.prompt, self.limit = language, prompt, limit
        self.matcher = matcher and matcher.deep_copy()
        self.sampling, self.scored_tokens = job.sampling, job.scored_tokens
        self.generator = torch.Generator().manual_seed(seed % 2**64)  # On the host, so that devices draw alike.
        self.tokens: list[Token] = []
        self.text = ""
        self.finish_reason: Literal["stop", "length"] | None = None if limit else "length"
        self._counts: Counter[int] = Counter()
        self._undecoded: list[int] = []  # They end inside a character.
        self._sent = 0

    def extend(self, logits: Tensor) -> str:
        """Draw a token, and return the text that is now certain."""
        if not logits.isfinite().all():
            raise GenerationError("The reasoner's logits are not finite. Try bfloat16 or float32.")
        token = draw(self._scores(logits), self.sampling, self.generator)
        self.tokens.append(describe(self.language, token, logits, self.sampling.logprobs, self.scored_tokens))
        self._counts[token] += 1
        if self.matcher and (not self.matcher.consume_token(token) or self.matcher.is_error()):
            raise _refusal(self.matcher.get_error())
        if token in self.language.stop_tokens or (self.matcher and self.matcher.is_stopped()):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.limit:
            self.finish_reason = "length"
        return self._spell(token)

    def _scores(self, logits: Tensor) -> Tensor:
        """After the penalties, the bias and the grammar."""
        sampling, scores = self.sampling, logits.clone()
        if (penalty := sampling.repetition_penalty) != 1:
            seen = list({*self.prompt, *self._counts})
            scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = scores.new_tensor(list(self._counts.values()))
            scores[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += scores.new_tensor(list(sampling.logit_bias.values()))
        if self.matcher:
            allowed = np.unpackbits(np.frombuffer(self.matcher.compute_bitmask(), np.uint8), bitorder="little")
            scores.masked_fill_(torch.from_numpy(allowed[: len(scores)] == 0).to(scores.device), -torch.inf)
        return scores

    def _spell(self, token: int) -> str:
        self._undecoded.append(token)
        text = self.language.tokenizer.decode(self._undecoded)
        if self.finish_reason or not text.endswith("\ufffd"):
            self.text += text
            self._undecoded.clear()
        found = {self.text.find(stop, self._sent) for stop in self.sampling.stop} - {-1}
        if found:
            self.text = self.text[: min(found)]
            self.finish_reason = "stop"
        start = self._sent
        self._sent = len(self.text) if self.finish_reason else certain_length(self.text, self.sampling.stop)
        return self.text[start : self._sent]


def certain_length(text: str, markers: Sequence[str]) -> int:
    """How much of `text` cannot turn out to be the start of a marker."""
    held = (size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size]))
    return len(text) - max(held, default=0)


def draw(scores: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """Temperature, then top-k, then the nucleus (Holtzman et al., 2020), which always holds the likeliest token."""
    if sampling.temperature < COLDEST:
        return int(scores.argmax())
    tokens = None
    if sampling.top_k > 0 or sampling.top_p < 1:
        count = sampling.top_k if 0 < sampling.top_k < len(scores) else len(scores)
        scores, tokens = scores.topk(count)
    mass = (scores.double() / sampling.temperature).softmax(0).cumsum(0)
    if sampling.top_p < 1:
        mass = mass[: int(torch.searchsorted(mass, sampling.top_p)) + 1]
    point = float(torch.rand((), dtype=torch.float64, generator=generator)) * float(mass[-1])
    index = min(int(torch.searchsorted(mass, point, right=True)), len(mass) - 1)
    return index if tokens is None else int(tokens[index])


def describe(
    language: Language, token: int, logits: Tensor | None, alternatives: int | None, scored: Sequence[int] = ()
) -> Token:
    def spelled(token: int) -> str:
        return language.tokenizer.decode([token], skip_special_tokens=False)

    if logits is None or alternatives is None:
        return Token(token, spelled(token))
    logprobs = logits.log_softmax(0)
    others = list(scored) or logprobs.topk(alternatives).indices.tolist()
    values = logprobs[others].tolist()
    likeliest = [Token(other, spelled(other), value) for other, value in zip(others, values, strict=True)]
    return Token(token, spelled(token), float(logprobs[token]), likeliest)


def _try_apart(grammar: str) -> None:
    """Compile it first in another process, which may die of it."""
    if len(grammar) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"it has over {MAX_SCHEMA_CHARACTERS:,} characters")
    if len(grammar) > SMALL_SCHEMA_CHARACTERS or COSTLY.search(grammar):
        with _trying:
            ended = subprocess.run([sys.executable, "-P", "-c", TRIAL], input=grammar.encode(), capture_output=True)
        if ended.returncode < 0:
            is_slow = -ended.returncode in (signal.SIGXCPU, signal.SIGKILL)
            raise ValueError("it takes too long to compile" if is_slow else "its chain of $refs is too deep")
        ended.check_returncode()


def _refusal(reason: str) -> InputError:
    """llguidance gives the cause first, but a pattern's last. Its other lines show its own state."""
    lines = reason.splitlines() or ["no token suits it"]
    cause = f"{lines[0]} {lines[-1].removeprefix('error: ')}" if reason.startswith("regex parse") else lines[0]
    return InputError(f"json_schema cannot be followed ({cause:.200}). Simplify it.")
