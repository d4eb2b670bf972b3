"""One continuation of a prompt: drawing each token, and turning tokens into text that is safe to send."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from cosmos3.engine.interface import TextJob, Token
from cosmos3.engine.text.grammar import Guide
from cosmos3.engine.text.language import Language
from cosmos3.errors import GenerationError
from cosmos3.request.sampling import Sampling

COLDEST = 1e-5  # Below this temperature, the division could overflow.


class Choice:
    def __init__(
        self, language: Language, prompt: Sequence[int], job: TextJob, seed: int, limit: int, guide: Guide | None
    ) -> None:
        self.language, self.prompt, self.limit, self.guide = language, prompt, limit, guide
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
        scores = self._penalized(logits)
        token = draw(self.guide.restrict(scores) if self.guide else scores, self.sampling, self.generator)
        self.tokens.append(describe(self.language, token, logits, self.sampling.logprobs, self.scored_tokens))
        self._counts[token] += 1
        if self.guide:
            self.guide.accept(token)
        if token in self.language.endings or (self.guide and self.guide.is_complete):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.limit:
            self.finish_reason = "length"
        return self._spell(token)

    def _penalized(self, logits: Tensor) -> Tensor:
        sampling, scores = self.sampling, logits.clone()
        if (penalty := sampling.repetition_penalty) != 1:
            seen = list({*self.prompt, *self._counts})
            scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = scores.new_tensor(list(self._counts.values()))
            scores[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += scores.new_tensor(list(sampling.logit_bias.values()))
        return scores

    def _spell(self, token: int) -> str:
        self._undecoded.append(token)
        text = self.language.tokenizer.decode(self._undecoded)
        if self.finish_reason or not text.endswith("\ufffd"):
            self.text += text
            self._undecoded.clear()
        if found := [at for stop in self.sampling.stop if (at := self.text.find(stop, self._sent)) >= 0]:
            self.text, self.finish_reason = self.text[: min(found)], "stop"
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
        scores, tokens = scores.topk(min(sampling.top_k, len(scores)) if sampling.top_k > 0 else len(scores))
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
