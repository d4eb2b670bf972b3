"""OpenAI's chats and completions: as functions of a body, and as routes."""

import asyncio
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from cosmos3.engine.interface import TextJob
from cosmos3.errors import InputError, collect_warnings
from cosmos3.request.resolve import resolve_defaults
from cosmos3.request.sampling import Sampling, parse_sampling
from cosmos3.request.sources import parse_source, stack
from cosmos3.serve import neutral
from cosmos3.serve.bodies import ChatBody, CompletionBody, TextBody, parse_body
from cosmos3.serve.calls import call_schema, forced_tools
from cosmos3.serve.conversation import read_conversation
from cosmos3.serve.errors import SOURCE, ApiError, bad
from cosmos3.serve.intake import Intake
from cosmos3.serve.replies import ChatReply, Reply
from cosmos3.serve.service import Run, Service, warnings_header


def text_routes(service: Service, intake: Intake) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        async with intake.json(request) as sent:
            reply = await start_chat(service, sent, request)
        return await _respond(reply)

    @router.post("/v1/completions")
    async def complete(request: Request) -> Response:
        async with intake.json(request) as sent:
            reply = await start_completion(service, sent, request)
        return await _respond(reply)

    return router


async def start_chat(service: Service, sent: dict[str, Any], http: Request | None = None) -> Reply:
    with collect_warnings(warnings := list[str]()):
        body, sampling = await asyncio.to_thread(_check_chat, service, sent)
        conversation = await asyncio.to_thread(read_conversation, body, service.settings, warnings)
    body.messages = []  # The reply keeps the body, and has no use for its data URLs.
    run = await _place(service, body, [conversation], sampling, http)
    return ChatReply(body, run, body.model or service.settings.name, body.logprobs, warnings)


async def start_completion(service: Service, sent: dict[str, Any], http: Request | None = None) -> Reply:
    with collect_warnings(warnings := list[str]()):
        body, sampling, prompts = await asyncio.to_thread(_check_completion, service, sent)
    run = await _place(service, body, prompts, sampling, http)
    return Reply(body, run, body.model or service.settings.name, sampling.logprobs is not None, warnings)


def _check_chat(service: Service, sent: dict[str, Any]) -> tuple[ChatBody, Sampling]:
    body, rest = parse_body(ChatBody, neutral.CHAT.remove(sent))
    if body.top_logprobs and not body.logprobs:
        raise bad("top_logprobs", "needs logprobs to be true.")
    forced = forced_tools(body)
    sampling = _sampling(service, body, rest | {"logprobs": (body.top_logprobs or 0) if body.logprobs else None})
    if forced and sampling.json_schema is not None:
        raise bad("response_format", "cannot be followed, as tool_choice forces a call. Keep one.")
    if body.tools and sampling.echo:
        raise bad("echo", "cannot be used with tools.")
    if forced:
        sampling = sampling.model_copy(update={"json_schema": call_schema(forced)})
    return body, sampling


def _check_completion(service: Service, sent: dict[str, Any]) -> tuple[CompletionBody, Sampling, Sequence[Any]]:
    body, rest = parse_body(CompletionBody, neutral.COMPLETION.remove(sent))
    sampling = _sampling(service, body, rest)
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts: Sequence[Any] = [body.prompt] if is_one else body.prompt
    if len(prompts) * body.n > service.settings.limits.n:
        raise bad("prompt", f"and n ask for more than {service.settings.limits.n} choices. Send fewer.")
    return body, sampling, prompts


async def _respond(reply: Reply) -> Response:
    if reply.body.stream:
        return StreamingResponse(reply.stream(), 200, warnings_header(reply.warnings), "text/event-stream")
    return JSONResponse(await reply.whole(), headers=warnings_header(reply.warnings))


async def _place(
    service: Service, body: TextBody, prompts: Sequence[Any], sampling: Sampling, http: Request | None
) -> Run:
    options: dict[str, Any] = service.choose_adapter(body.model, body.lora) | {"reasoner": _reasoner(service, body)}
    jobs = [TextJob(prompt, sampling, body.n, timeout=service.settings.timeout, **options) for prompt in prompts]
    try:
        await (run := Run(service, http)).place(jobs)
    except InputError as error:
        if not str(error).startswith("json_schema"):
            raise
        param = "tools" if body.response_format.type == "text" else "response_format"
        raise ApiError(400, f"{param}: {error}", param) from None
    return run


def _sampling(service: Service, body: TextBody, rest: dict[str, Any]) -> Sampling:
    service.check_n(body.n)
    if internal := rest.keys() & {"json_schema", "default_max_tokens"}:
        raise bad(internal.pop(), "is not a field of this route. Use response_format and max_tokens.")
    fields, spelled = rest | {"default_max_tokens": service.settings.max_tokens}, {}
    if body.max_completion_tokens is not None:
        fields["max_tokens"], spelled["max_tokens"] = body.max_completion_tokens, "max_completion_tokens"
    if (wanted := body.response_format).type == "json_object":
        fields["json_schema"] = {"type": "object"}
    elif wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise bad("response_format", "has the type json_schema, but no json_schema.")
        fields["json_schema"] = wanted.json_schema.content
    return parse_sampling(fields, SOURCE, spelled)


def _reasoner(service: Service, body: TextBody) -> str | None:
    """Of a policy, text needs only the reasoner's precision."""
    given = parse_source({"additional_config": body.extra_params}, SOURCE)
    if "policy" in given.fields:
        resolve_defaults(given, "http", service.checkpoint.profile)  # Refuses a policy on dense weights.
    policy = stack([service.settings.defaults, given], SOURCE).fields.get("policy")
    return policy and policy.reasoner
