"""Chats and completions follow OpenAI's API, as vLLM extends it.

They take `stream`, `stream_options.include_usage`, `n`, `stop`, `seed`, `echo`, `temperature`, `top_p`, `top_k`,
`logit_bias`, `presence_penalty`, `frequency_penalty`, `repetition_penalty`, `logprobs` and `top_logprobs`.
Log-probabilities are the model's own, before any of these settings changes them.

- `max_completion_tokens` beats `max_tokens`, which beats the server's `--max-tokens`.
- With a `response_format`, or a named or `required` `tool_choice`, the reply is JSON that follows the schema, unless
  `finish_reason` is `length`. A forced choice makes one call.
- With `tool_choice: "auto"`, calls are read from the model's `<tool_call>` tags. A stream sends each call whole.
- `chat_template_kwargs` go to the chat template. Cosmos3-Edge thinks by default, in `content` up to `</think>`.
  `{"enable_thinking": false}`, `reasoning_effort: "none"`, a schema or a forced call turns that off.
- `image_url` and `video_url` parts need a checkpoint with a `vision_encoder/`. A video is sampled at 2 frames a second.
  `media_io_kwargs.video` and `mm_processor_kwargs` can set `fps` or `num_frames`, and the latter also `size`. A photo
  is scaled down to 17 million pixels, and a video's sampled frames to 67 million in all.
- `extra_params.cosmos3_mixed_precision.reasoner` sets the precision.

Control tokens such as `<|im_end|>` stay plain text in messages and tools. In the `prompt` of `/v1/completions` they act
as control tokens. A stream's `X-Warnings` header lacks the warnings about thinking and the template's variables.
"""

import ast
import asyncio
import json
import re
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.background import BackgroundTask

from cosmos3.engine.interface import Completion, Engine, TextDelta, Token
from cosmos3.engine.text.task import certain_length
from cosmos3.errors import GenerationError, InputError
from cosmos3.serve.bodies import ChatBody, CompletionBody
from cosmos3.serve.errors import EXPECTED, ApiError, warnings_header
from cosmos3.serve.intake import Body, Intake
from cosmos3.serve.parsing import parse_object, without_nulls
from cosmos3.serve.service import Limits, Service, Settings, Submission, cancel_when

UNLIMITED = 10**9
OPENING = "<tool_call>"  # How Cosmos3's chat templates ask for calls.
TAGGED = re.compile(rf"{OPENING}(.*?)</tool_call>\s*", re.DOTALL)
# Between those tags Nano writes JSON, and Edge writes these.
FUNCTION = re.compile(r"\s*<function=([^<>]+)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^<>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
THOUGHT = re.compile(r".*?</think>", re.DOTALL)


def text_routes(service: Service, intake: Intake) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat(body: Annotated[Body, Depends(intake.admit)]) -> Response:
        """Answer a chat, which may hold pictures, videos and tools. See [Text](#text)."""
        return await respond(body, is_chat=True)

    @router.post("/v1/completions")
    async def complete(body: Annotated[Body, Depends(intake.admit)]) -> Response:
        """Continue a `prompt` of text or token ids, without a chat template."""
        return await respond(body, is_chat=False)

    async def respond(body: Body, is_chat: bool) -> Response:
        async with intake.parsed(body) as sent:
            reply = await _start(service, sent, is_chat)
        if reply.body.stream:
            cancel = BackgroundTask(reply.submission.cancel)  # Its client may have left.
            return StreamingResponse(reply.stream(), 200, warnings_header(body.warnings), "text/event-stream", cancel)
        whole = await cancel_when(body.disconnected(), reply.whole())
        return JSONResponse(whole, headers=warnings_header(body.warnings))

    return router


def answer(engine: Engine, body: Mapping[str, Any], is_chat: bool) -> Future[dict[str, Any]]:
    """For a caller that has no server and no event loop. Cancelling the future cancels the request."""
    if not isinstance(body, Mapping) or body.get("stream"):
        raise InputError("body must be a dict of OpenAI's fields without stream. To stream, use `cosmos3 serve`.")
    try:
        sent = json.dumps(dict(body))  # A copy, which the caller cannot change while it waits.
    except (TypeError, ValueError) as error:
        raise InputError(f"body is not JSON ({error}). Give pictures as data URLs.") from None
    # The caller is the operator, and a request may wait out a long pause.
    service = Service(engine, Settings(engine.checkpoint.source.name, timeout=UNLIMITED, limits=Limits(n=UNLIMITED)))

    async def run() -> dict[str, Any]:
        try:
            reply = await _start(service, without_nulls(parse_object(sent, "body")), is_chat)
            return await reply.whole()
        except ApiError as error:
            raise (InputError if error.status == 400 else GenerationError)(error.message) from None

    return asyncio.run_coroutine_threadsafe(run(), _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="cosmos3-openai", daemon=True).start()
    return loop


async def _start(service: Service, sent: dict[str, Any], is_chat: bool) -> "Reply":
    body, jobs = await asyncio.to_thread((ChatBody if is_chat else CompletionBody).read, service, sent)
    submission = Submission(service.engine)
    try:
        await submission.start(jobs)
    except InputError as error:
        if not str(error).startswith("json_schema"):
            raise
        param = "tools" if body.response_format.type == "text" else "response_format"
        raise ApiError(400, f"{param}: {error}", param) from None
    kind = ChatReply if is_chat else Reply
    return kind(service, body, submission, has_logprobs=jobs[0].sampling.logprobs is not None)


class Reply:
    """For /v1/completions."""

    prefix = "cmpl"
    kind = streamed_kind = "text_completion"

    def __init__(self, service: Service, body: Any, submission: Submission, has_logprobs: bool) -> None:
        self.service = service
        self.body = body
        self.submission = submission
        self.has_logprobs = has_logprobs
        model = body.model or service.settings.name
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}
        self._offsets: dict[int, int] = defaultdict(int)
        self._readers: dict[int, CallReader] = defaultdict(lambda: CallReader(body))

    async def whole(self) -> dict[str, Any]:
        completions = await self.submission.outputs()
        choices = [self.choice(index, completion) for index, completion in enumerate(completions)]
        return self._head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    async def stream(self) -> AsyncIterator[str]:
        with_usage = self.body.stream_options.include_usage
        head = self._head | {"object": self.streamed_kind} | ({"usage": None} if with_usage else {})
        try:
            async for prompt_index, event in self.submission.progress():
                if isinstance(event, TextDelta):
                    choice = self.choice(prompt_index * self.body.n + event.index, event)
                    yield _event(head | {"choices": [choice]})
            if with_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        except EXPECTED as error:  # The status line has been sent.
            yield _event(self.service.public(error).body)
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
        jobs = [future.result() for future in self.submission.futures]
        prompt = sum(choices[0].prompt_tokens for choices in jobs)
        written = sum(choice.completion_tokens for choices in jobs for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(choices[0].cached_tokens for choices in jobs)},
        }


class ChatReply(Reply):
    prefix = "chatcmpl"
    kind = "chat.completion"
    streamed_kind = "chat.completion.chunk"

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


class CallReader:
    """Splits one choice into content, which streams, and calls, which are sent whole at its end."""

    def __init__(self, body: ChatBody) -> None:
        self.schemas = {tool.function.name: tool.function.parameters or {} for tool in body.offered_tools}
        self.is_forced = bool(body.forced_tools())
        self.max_calls = None if body.parallel_tool_calls else 1
        self.calls: list[dict[str, Any]] = []
        self._held = ""

    def read(self, text: str, is_last: bool) -> str:
        """Return the content that is now certain. What does not parse as a call stays content."""
        if not self.schemas:
            return text
        held = self._held + text
        if is_last and self.is_forced:
            return "" if self._take(held) else held
        if is_last:
            thought = THOUGHT.match(held)
            start = thought.end() if thought else 0  # A call in a thought is not made.
            return held[:start] + TAGGED.sub(lambda match: "" if self._take(match[1]) else match[0], held[start:])
        free = 0 if self.is_forced else certain_length(held.partition(OPENING)[0], [OPENING])
        self._held = held[free:]
        return held[:free]

    def _take(self, text: str) -> bool:
        with suppress(ValueError, RecursionError):
            match self._from_xml(text) or json.loads(text):
                case {"name": str(name), "arguments": dict(arguments)} if (
                    name in self.schemas and len(self.calls) != self.max_calls
                ):
                    function = {"name": name, "arguments": json.dumps(arguments)}
                    self.calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
                    return True
        return False

    def _from_xml(self, text: str) -> dict[str, Any] | None:
        call = FUNCTION.fullmatch(text)
        if not call or PARAMETER.sub("", call[2]).strip():
            return None
        name = call[1].strip()
        root = self.schemas.get(name, {})
        declared = root["properties"] if isinstance(root.get("properties"), dict) else {}
        written = {key.strip(): value for key, value in PARAMETER.findall(call[2])}
        if any("<parameter=" in value for value in written.values()):  # One was left open, and swallowed the next.
            return None
        arguments = {key: _typed(value, _types(declared.get(key), root)) for key, value in written.items()}
        return {"name": name, "arguments": arguments}


def _typed(text: str, types: set[str]) -> Any:
    """XML does not tell "5" from 5, so the schema must. Templates write `True` and `None` as Python does."""
    if "null" in types and text.strip() in ("null", "None"):
        return None
    for parse in () if "string" in types else (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return json.loads(json.dumps(parse(text.strip()), allow_nan=False))
    return text


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    """The JSON types that `schema` allows, where it says so."""
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"type": list(names)}:
            return set(map(str, names))
        case {"enum": list(values)}:
            return {"null" if value is None else "string" for value in values if isinstance(value, str | None)}
        case {"const": str()}:
            return {"string"}
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
            return {name for option in options for name in _types(option, root)}
        case {"$ref": str(reference)}:
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return _types(target, root)
    return set()


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
