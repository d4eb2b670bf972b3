"""A text job as it runs: the prompt in parts, once, and then one token of each choice in every step.

A choice is one continuation. It draws each token, perhaps within a JSON schema, and spells it out.
"""

import functools
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from cosmos3.engine.cache import BLOCK_TOKENS, Context, PagedReasoner, Segment, blocks_for, text_positions
from cosmos3.engine.interface import Completion, Conversation, JobFuture, TextDelta, TextJob, Token
from cosmos3.engine.scheduler import PASS_TOKENS, Claim, MemoryBudget, Task, reportable
from cosmos3.engine.text.language import Language, without_thinking
from cosmos3.errors import GenerationError, InputError
from cosmos3.model.lora import Lora
from cosmos3.quant.precision import A16, NATIVE, Precision
from cosmos3.request.text import Sampling

PREFILL_TOKENS = 512  # A long prompt takes several steps, so that others keep streaming.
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


class TextTask(Task):
    lane = "text"

    def __init__(
        self, job: TextJob, future: JobFuture, language: Language, cache: PagedReasoner, budget: MemoryBudget
    ) -> None:
        super().__init__(future, job.timeout, budget)
        self.language, self.cache = language, cache
        model, sampling = budget.model, job.sampling
        policy = model.checkpoint.profile.policy
        self.precision = NATIVE if policy is not None and (job.reasoner or policy.reasoner) == "native" else A16
        given = job.prompt
        if isinstance(given, Conversation) and sampling.json_schema is not None:
            given = without_thinking(given)
        self.prompt = self.language.read(given, cache.capacity)
        self.job = replace(job, prompt="")  # Its pictures are at their full size.
        self.length = len(self.prompt.tokens)
        self.limit = self._limit()
        if max(sampling.logit_bias, default=0) >= model.config.vocab_size:
            raise InputError(f"logit_bias must name token ids below {model.config.vocab_size}.")
        matcher = None if sampling.json_schema is None else schema_matcher(sampling.json_schema, language)
        assert sampling.seed is not None
        seeds = range(sampling.seed, sampling.seed + job.n)
        self.choices = [Choice(language, self.prompt.tokens, job, seed, self.limit, matcher) for seed in seeds]
        self.scores_prompt = sampling.echo and sampling.logprobs is not None
        self.lora: Lora | None = None
        self.contexts: list[Context] = []  # The prompt's, and once that is read, one for each choice.
        self.features: list[tuple[Tensor, list[Tensor]]] = []  # Pictures' token indexes, and what goes there.
        self.echoed: list[Token] = []
        self.cached_tokens = 0

    @functools.cached_property
    def claim(self) -> Claim:
        """Generous bounds, at 4 bytes a value, on one step's activations and logits, and on looking at a picture."""
        config = self.model.config
        rows = min(self.length, PREFILL_TOKENS) + self.job.n
        values = rows * 6 * (config.intermediate_size + config.hidden_size)
        values += (self.length + self.limit) * config.num_attention_heads * config.head_dim
        values += config.vocab_size * (rows if self.scores_prompt else 8 + self.job.n)
        for vision_input, indexes in self.prompt.vision_inputs:
            vision = self.language.vision.config
            patches = len(indexes) * vision_input.patching.merge**2
            values += 2 * vision_input.pixels.numel() + patches * (2 * vision.intermediate_size + config.hidden_size)
        claim = self.budget.claim_for_text(4 * values)
        if claim.alone > self.budget.room:
            raise InputError(f"The prompt needs {claim.alone / 1e9:.1f} GB, which can never fit. Send less.")
        return claim

    @property
    def unread(self) -> int:
        return max(self.length - (self.contexts[0].length if self.contexts else 0), 0)

    @property
    def tokens(self) -> int:
        return min(self.unread, PREFILL_TOKENS) or sum(not choice.finish_reason for choice in self.choices)

    @property
    def remaining(self) -> int:
        steps = self.limit - max(len(choice.tokens) for choice in self.choices)
        return self.unread + steps * (self.job.n + PASS_TOKENS)

    @property
    def is_done(self) -> bool:
        return not self.unread and all(choice.finish_reason for choice in self.choices)

    def may_ride_with(self, leader: Task) -> bool:
        return isinstance(leader, TextTask)

    def reserve(self) -> bool:
        blocks = self.length // BLOCK_TOKENS + self.job.n * self._blocks_per_choice
        if not self.budget.fits(self.claim):
            return False
        lora = self.model.lora(self.job.lora_path, self.job.lora_scale)
        context = self.cache.open(self.prompt.contents, blocks, self.precision, lora, reuse=not self.scores_prompt)
        if context is not None:
            self.lora, self.contexts, self.cached_tokens = lora, [context], context.length
            self.budget.take(self.claim)
        return context is not None

    def start(self) -> None:
        for vision_input, indexes in self.prompt.vision_inputs:
            if indexes[-1] >= self.cached_tokens:
                self.features.append((indexes, self.language.see(vision_input)))
        if self.job.sampling.echo:
            plain = self.prompt.tokens[: 1 if self.scores_prompt else None]
            self.echoed = [describe(self.language, token, None, None) for token in plain]

    @classmethod
    def advance(cls, batch: Sequence[Self]) -> None:
        compatible: dict[tuple[Precision, Lora | None], list[Self]] = {}
        for task in batch:
            compatible.setdefault((task.precision, task.lora), []).append(task)
        cache, budget = batch[0].cache, batch[0].budget
        budget.model.residency.for_text(budget.reasoner_stays)
        for (precision, lora), group in compatible.items():
            segments = [task._segments() for task in group]
            outputs = cache.run([segment for own in segments for segment in own], precision, lora)
            logits = batch[0].language.logits(torch.stack([x[-1] for x in outputs]))
            first = 0
            for task, own in zip(group, segments, strict=True):
                try:
                    task._accept(own, outputs[first], logits[first : first + len(own)])
                except Exception as error:
                    task.error = reportable(error)
                first += len(own)

    def conclude(self) -> list[Completion]:
        prompt = (self.length, self.cached_tokens)
        return [
            Completion(self._echo + c.text, self.echoed + c.tokens, reason, len(c.tokens), *prompt)
            for c in self.choices
            if (reason := c.finish_reason)
        ]

    def release(self) -> None:
        for context in self.contexts:
            self.cache.close(context)
        self.features = []
        super().release()

    @property
    def _blocks_per_choice(self) -> int:
        """Choices share the prompt's full blocks."""
        return blocks_for(self.length % BLOCK_TOKENS + self.limit)

    @property
    def _echo(self) -> str:
        return self.language.tokenizer.decode([token.id for token in self.echoed], skip_special_tokens=False)

    def _limit(self) -> int:
        asked = self.job.sampling.max_tokens
        blocks = self.cache.pool.count - self.length // BLOCK_TOKENS
        most = blocks // self.job.n * BLOCK_TOKENS - self.length % BLOCK_TOKENS
        if most < (1 if asked is None else asked):
            raise InputError(
                f"max_tokens and the prompt can never fit: the cache holds {self.cache.capacity} tokens, and the "
                f"prompt's {self.length} leave {max(most, 0)} for each of {self.job.n} choice(s). Ask for less."
            )
        return min(most, self.job.sampling.default_max_tokens) if asked is None else asked

    def _segments(self) -> list[Segment]:
        if self.unread:
            return [self._prompt_segment()]
        clock = int(self.prompt.positions.max())  # Pictures take fewer positions than tokens.
        return [
            Segment(context, self.cache.embed([choice.tokens[-1].id]), text_positions(clock + len(choice.tokens), 1))
            for choice, context in zip(self.choices, self.contexts, strict=True)
            if not choice.finish_reason
        ]

    def _prompt_segment(self) -> Segment:
        start = self.contexts[0].length
        stop = min(start + PREFILL_TOKENS, self.length)
        x = self.cache.embed(self.prompt.tokens[start:stop])
        deep = [torch.zeros_like(x) for _, features in self.features[:1] for _ in features[1:]]
        for indexes, features in self.features:
            inside = (start <= indexes) & (indexes < stop)
            for target, feature in zip((x, *deep), features, strict=True):
                target[indexes[inside] - start] = feature[inside]
        return Segment(self.contexts[0], x, self.prompt.positions[start:stop], deep)

    def _accept(self, segments: Sequence[Segment], x: Tensor, logits: Tensor) -> None:
        """`x` is the output for the first segment, and `logits` has a row for each."""
        self.steps += 1
        was_reading = self.unread > 0
        if was_reading and self.scores_prompt:
            following = self.prompt.tokens[len(self.echoed) :]
            for token, row in zip(following, self.language.logits(x), strict=False):
                self.echoed.append(describe(self.language, token, row, self.job.sampling.logprobs))
        for segment in segments:
            self.cache.commit(segment)
        if self.unread:
            return
        if was_reading:
            self._fan_out()
        live = [index for index, choice in enumerate(self.choices) if not choice.finish_reason]
        for index, row in zip(live, logits.expand(len(live), -1), strict=True):
            choice = self.choices[index]
            text = choice.extend(row)
            self.contexts[index].contents.append(choice.tokens[-1].id)
            self.future.report(TextDelta(index, text, choice.tokens[-1:], choice.finish_reason))

    def _fan_out(self) -> None:
        self.features = []
        for _ in self.choices[1:]:
            self.contexts.append(self.cache.fork(self.contexts[0], self._blocks_per_choice))
        for index, choice in enumerate(self.choices):
            if self.echoed or choice.finish_reason:
                self.future.report(TextDelta(index, self._echo, self.echoed, choice.finish_reason))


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
