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

import asyncio
import json
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.background import BackgroundTask

from cosmos3.engine.interface import Completion, Engine, TextDelta, TextJob, Token
from cosmos3.errors import GenerationError, InputError, collect_warnings
from cosmos3.pipelines.resolve import resolve_defaults
from cosmos3.request.sources import parse_source, stack
from cosmos3.request.text import Sampling, parse_sampling
from cosmos3.serve.bodies import ChatBody, CompletionBody, TextBody, read_conversation
from cosmos3.serve.errors import EXPECTED, SOURCE, ApiError, bad, warnings_header
from cosmos3.serve.intake import Body, Intake
from cosmos3.serve.parsing import parse_object, without_nulls
from cosmos3.serve.service import Limits, Service, Settings, Submission, cancel_when
from cosmos3.serve.tool_calls import CallReader, call_schema, forced_tools

UNLIMITED = 10**9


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
        warnings: list[str] = []
        with collect_warnings(warnings):
            async with intake.parsed(body) as sent:
                reply = await _start(service, sent, is_chat)
            if reply.body.stream:
                cancel = BackgroundTask(reply.cancel)  # Its client may have left.
                return StreamingResponse(reply.stream(), 200, warnings_header(warnings), "text/event-stream", cancel)
            whole = await cancel_when(body.disconnected(), reply.whole())
        return JSONResponse(whole, headers=warnings_header(warnings))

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
    body, sampling, prompts = await asyncio.to_thread(_read_chat if is_chat else _read_completion, service, sent)
    options = service.choose_adapter(body.model, body.lora)
    options |= {"reasoner": reasoner_precision(service, body.extra_params), "timeout": service.settings.timeout}
    submission = Submission(service.engine)
    try:
        await submission.start([TextJob(prompt, sampling, body.n, **options) for prompt in prompts])
    except InputError as error:
        if not str(error).startswith("json_schema"):
            raise
        param = "tools" if body.response_format.type == "text" else "response_format"
        raise ApiError(400, f"{param}: {error}", param) from None
    kind = ChatReply if is_chat else Reply
    return kind(service, body, submission, has_logprobs=sampling.logprobs is not None)


def _read_chat(service: Service, sent: dict[str, Any]) -> tuple[TextBody, Sampling, Sequence[Any]]:
    body, rest = ChatBody.parse(sent)
    if body.top_logprobs and not body.logprobs:
        raise bad("top_logprobs", "needs logprobs to be true.")
    forced = forced_tools(body)
    sampling = _sampling(service, body, rest | {"logprobs": (body.top_logprobs or 0) if body.logprobs else None})
    if forced and sampling.json_schema is not None:
        raise bad("response_format", "cannot be followed, as tool_choice forces a call. Keep one.")
    if body.tools and sampling.echo:
        raise bad("echo", "cannot be used with tools.")
    if forced:
        sampling = sampling.model_copy(update={"json_schema": {"anyOf": list(map(call_schema, forced))}})
    conversation = read_conversation(body, service.settings)
    body.messages = []  # The reply keeps the body, and has no use for its data URLs.
    return body, sampling, [conversation]


def _read_completion(service: Service, sent: dict[str, Any]) -> tuple[TextBody, Sampling, Sequence[Any]]:
    body, rest = CompletionBody.parse(sent)
    sampling = _sampling(service, body, rest)
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts: Sequence[Any] = [body.prompt] if is_one else body.prompt
    if len(prompts) * body.n > service.settings.limits.n:
        raise bad("prompt", f"and n ask for more than {service.settings.limits.n} choices. Send fewer.")
    return body, sampling, prompts


def _sampling(service: Service, body: TextBody, rest: dict[str, Any]) -> Sampling:
    service.check_n(body.n)
    if internal := rest.keys() & {"json_schema", "default_max_tokens"}:
        raise bad(internal.pop(), "is not a field of this route. Use response_format and max_tokens.")
    fields = rest | {"default_max_tokens": service.settings.max_tokens}
    spelled = {}
    if body.max_completion_tokens is not None:
        fields["max_tokens"] = body.max_completion_tokens
        spelled["max_tokens"] = "max_completion_tokens"
    wanted = body.response_format
    if wanted.type == "json_object":
        fields["json_schema"] = {"type": "object"}
    elif wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise bad("response_format", "has the type json_schema, but no json_schema.")
        fields["json_schema"] = wanted.json_schema.content
    return parse_sampling(fields, SOURCE, spelled)


def reasoner_precision(service: Service, additional_config: dict[str, Any]) -> Literal["a16", "native"] | None:
    """Of a policy, text needs only the reasoner's precision."""
    given = parse_source({"additional_config": additional_config}, SOURCE)
    if "policy" in given.fields:
        resolve_defaults(given, "http", service.engine.checkpoint.profile)  # Refuses a policy on dense weights.
    policy = stack([service.settings.defaults, given], SOURCE).fields.get("policy")
    return policy and policy.reasoner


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

    async def cancel(self) -> None:
        self.submission.cancel()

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
        with collect_warnings([]):  # Those of a stream come too late for its header.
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


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
