"""The reasoner as a judge: it looks at a clip, and its score is how likely it is to answer yes rather than no."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from cosmos3.batch.planning import picture_at
from cosmos3.batch.runner import as_ended
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.tokenizer import Tokenizer
from cosmos3.engine.interface import Completion, Conversation, Engine, TextJob
from cosmos3.engine.loader import Loader
from cosmos3.engine.local import LocalEngine
from cosmos3.engine.text.language import THINKING
from cosmos3.errors import GenerationError, InputError
from cosmos3.request.text import Sampling
from cosmos3.runtime.vision import VisionEncoder
from cosmos3.tools.review import ReviewedClip, ReviewFolder

INSTRUCTION = "Answer yes or no."
YES, NO = ("Yes", "yes"), ("No", "no")
CLIPS_AT_ONCE = 4  # The next are decoded while the reasoner looks at one. Each holds its sampled frames.


class Judge:
    """`{prompt}` in the question stands for each clip's own."""

    def __init__(self, loader: Loader, question: str, model_flag: str = "--model") -> None:
        self.loader, self.question = loader, question
        _require_eyes(loader.checkpoint, model_flag)
        tokenizer = Tokenizer(loader.checkpoint.source).inner
        # The answer's first token decides. It is the whole word in the published tokenizers.
        self._yes, self._no = (
            {tokenizer.encode(word, add_special_tokens=False)[0] for word in words} for words in (YES, NO)
        )

    def scores(
        self, folder: ReviewFolder, clips: Sequence[ReviewedClip], fail: Callable[[ReviewedClip, Exception], None]
    ) -> Iterator[tuple[ReviewedClip, float]]:
        """A clip is not shown again to a checkpoint that has answered this question about it."""
        source = self.loader.checkpoint.source
        unseen = []
        for clip in clips:
            last = folder.last_score(clip, self.question)
            if last and last.score is not None and last.commit in (source.digest, source.commit):
                yield clip, last.score
            else:
                unseen.append(clip)
        if not unseen:
            return
        with closing(LocalEngine(self.loader)) as engine:
            for future, clip in as_ended(self._ask(engine, unseen, fail), CLIPS_AT_ONCE, in_order=True):
                try:
                    yield clip, self.probability_of_yes(*future.result())
                except (InputError, GenerationError) as error:
                    fail(clip, error)

    def _ask(
        self, engine: Engine, clips: Sequence[ReviewedClip], fail: Callable[[ReviewedClip, Exception], None]
    ) -> Iterator[tuple[Future[Any], ReviewedClip]]:
        for clip in clips:
            try:
                yield engine.submit(self.job(clip.path, clip.prompt)), clip
            except InputError as error:
                fail(clip, error)

    def job(self, clip: Path, prompt: str) -> TextJob:
        text = f"{self.question.replace('{prompt}', prompt)}\n{INSTRUCTION}"
        message = {"role": "user", "content": [picture_at(str(clip)), text]}
        conversation = Conversation([message], variables={THINKING: False})
        sampling = Sampling(max_tokens=1, temperature=0, logprobs=0)
        return TextJob(conversation, sampling, scored_tokens=[*self._yes, *self._no])

    def probability_of_yes(self, answer: Completion) -> float:
        tokens = answer.tokens[0].likeliest
        shares = torch.tensor([token.logprob for token in tokens], dtype=torch.float64).softmax(0)
        return float(shares[[token.id in self._yes for token in tokens]].sum())


def _require_eyes(checkpoint: Checkpoint, model_flag: str) -> None:
    try:
        VisionEncoder(checkpoint)
    except InputError as error:
        problem = str(error).removesuffix(" Remove the pictures.")
        raise InputError(f"--judge: {problem} Name a checkpoint that can see with {model_flag}.") from None
