"""Completions in OpenAI's two shapes, whole or as server-sent events."""

import json
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from cosmos3.engine.interface import Completion, TextDelta, Token
from cosmos3.serve.bodies import ChatBody, TextBody
from cosmos3.serve.calls import CallReader
from cosmos3.serve.errors import ApiError
from cosmos3.serve.service import Run


class Reply:
    """For /v1/completions."""

    prefix, kind, streamed_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: TextBody, run: Run, model: str, has_logprobs: bool, warnings: list[str]) -> None:
        self.body, self.run, self.has_logprobs, self.warnings = body, run, has_logprobs, warnings
        self.head = {"id": f"{self.prefix}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}
        self._offsets: dict[int, int] = defaultdict(int)

    async def whole(self) -> dict[str, Any]:
        outputs = await self.run.finish()
        self.warnings += self.run.warnings
        choices = [self.choice(index, output) for index, output in enumerate(outputs)]
        return self.head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    async def stream(self) -> AsyncIterator[str]:
        head, with_usage = self.head | {"object": self.streamed_kind}, self.body.stream_options.include_usage
        try:
            async for position, event in self.run.events():
                if isinstance(event, TextDelta):
                    choice = self.choice(position * self.body.n + event.index, event)
                    yield _event(head | {"choices": [choice]} | ({"usage": None} if with_usage else {}))
            if with_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        except ApiError as error:  # The status line has been sent.
            yield _event(error.body)
        yield "data: [DONE]\n\n"

    def choice(self, index: int, part: TextDelta | Completion) -> dict[str, Any]:
        logprobs = self.logprobs(index, part.tokens) if self.has_logprobs else None
        return {"index": index, "text": part.text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def logprobs(self, index: int, tokens: Sequence[Token]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                None if token.logprob is None else {t.text: t.logprob for t in (*token.likeliest, token)}
                for token in tokens
            ],
            "text_offset": offsets,
        }

    def _usage(self) -> dict[str, Any]:
        jobs: list[Sequence[Completion]] = list(self.run.outputs.values())
        prompt = sum(choices[0].prompt_tokens for choices in jobs)
        written = sum(choice.completion_tokens for choices in jobs for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(choices[0].cached_tokens for choices in jobs)},
        }


class ChatReply(Reply):
    prefix, kind, streamed_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, *rest: Any) -> None:
        super().__init__(body, *rest)
        self._readers: dict[int, CallReader] = defaultdict(lambda: CallReader(body))

    def choice(self, index: int, part: TextDelta | Completion) -> dict[str, Any]:
        message: dict[str, Any] = {} if index in self._readers else {"role": "assistant"}
        reader = self._readers[index]
        content = reader.read(part.text, is_last=part.finish_reason is not None)
        message["content"] = content or (None if reader.calls or reader.is_forced else "")
        if reader.calls:
            message["tool_calls"] = [{"index": i, **call} for i, call in enumerate(reader.calls)]
        return {
            "index": index,
            "delta" if isinstance(part, TextDelta) else "message": message,
            "logprobs": self.logprobs(index, part.tokens) if self.has_logprobs else None,
            "finish_reason": "tool_calls" if reader.calls else part.finish_reason,
        }

    def logprobs(self, index: int, tokens: Sequence[Token]) -> dict[str, Any]:
        def scored(token: Token) -> dict[str, Any]:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}

        known = [token for token in tokens if token.logprob is not None]
        return {"content": [scored(token) | {"top_logprobs": list(map(scored, token.likeliest))} for token in known]}


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
