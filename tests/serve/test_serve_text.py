"""The text routes through OpenAI's client, and the reasoner through `cosmos3 generate`."""

import base64
import json
from itertools import pairwise

import jsonschema
import openai
import pydantic
import pytest
from engine_rig import eventually, mp4, png, serving, with_vision
from helpers import SMALL
from hypothesis import given
from hypothesis import strategies as st

from cosmos3.engine.text import upsample
from cosmos3.serve.bodies import ChatBody
from cosmos3.serve.text import CallReader

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # OpenAI's client, of /v1/completions.

HELLO = [{"role": "user", "content": "hello"}]
DEEP = json.loads('{"a":' * 130 + "1" + "}" * 130)
NEVER_ENDS = {"logit_bias": {"70": 100}}


class Place(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    floor: int = pydantic.Field(ge=0, le=9)


class Move(pydantic.BaseModel):
    to: Place  # Its schema has a `$ref`.
    gently: bool


TOOLS = [openai.pydantic_function_tool(Move, name="move"), {"type": "function", "function": {"name": "halt"}}]


@pytest.fixture(scope="module")
def model(checkpoints, tmp_path_factory):
    with_vision(checkpoints() / "dense", root := tmp_path_factory.mktemp("text") / "model")
    (root.parent / "clip.mp4").write_bytes(mp4(17))
    (root.parent / "frame.png").write_bytes(png())
    return root


@pytest.fixture(scope="module")
def server(model):
    with serving(model, model.parent / "jobs", max_tokens=6, allowed_folders=(model.parent,)) as server:
        yield server


@pytest.fixture
def chat(server):
    return lambda **fields: server.openai.chat.completions.create(**{"model": "tiny", "messages": HELLO} | fields)


@pytest.fixture
def short_captions(monkeypatch):
    """A random model fills every text to its limit."""
    monkeypatch.setattr(upsample, "MAX_CHARACTERS", 3)
    monkeypatch.setattr(upsample, "MAX_ITEMS", 1)


def test_a_stream_adds_up_to_the_whole_reply(server, chat):
    fields = {"n": 2, "seed": 0, "max_tokens": 12, "top_p": 0.9, "logprobs": True, "top_logprobs": 2}
    whole, options = chat(**fields), {"stream_options": {"include_usage": True}}
    with server.openai.chat.completions.stream(model="tiny", messages=HELLO, **fields, **options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        assert {len(token.top_logprobs) for token in theirs.logprobs.content} == {2}
    written = sum(len(choice.logprobs.content) for choice in whole.choices)
    assert streamed.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + written
    texts = [choice.message.content for choice in whole.choices]
    assert texts[0] != texts[1] == chat(**fields | {"n": 1, "seed": 1}).choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "written"),
    [
        ({}, 6),
        ({"max_tokens": 3}, 3),
        ({"max_tokens": 0}, 0),
        ({"max_tokens": 3, "max_completion_tokens": 9}, 9),
        ({"max_tokens": 3, "max_completion_tokens": 0}, 0),
    ],
)
def test_the_strongest_limit_wins_even_at_zero(chat, fields, written):
    reply = chat(**fields, **NEVER_ENDS)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (written, "length")


def test_zero_temperature_and_zero_top_p_are_greedy(chat):
    greedy = [{"temperature": 0}, {"top_p": 0}, {"extra_body": {"top_k": 1}}]
    texts = [chat(seed=seed, **fields).choices[0].message.content for seed, fields in enumerate([*greedy, {}])]
    assert texts[0] == texts[1] == texts[2] != texts[3]


def test_completions_echo_score_and_take_several_prompts(server):
    def complete(prompt, **fields):
        return server.openai.completions.create(model="tiny", prompt=prompt, temperature=0, **fields)

    [plain], [echoed] = complete("a cat sat").choices, complete("a cat sat", echo=True, logprobs=1).choices
    assert echoed.text == "a cat sat" + plain.text and echoed.logprobs.token_logprobs[0] is None
    assert echoed.logprobs.token_logprobs[-1] == max(echoed.logprobs.top_logprobs[-1].values()) < 0
    assert "".join(chunk.choices[0].text for chunk in complete("a cat sat", echo=True, stream=True)) == echoed.text
    several = complete(["a dog", "a cat sat"], n=2).choices
    assert [choice.text == plain.text for choice in several] == [False, False, True, True]
    assert complete([5, 6, 7], stop=plain.text[0] + "never").usage.prompt_tokens == 3
    assert complete("a cat sat", stop=plain.text[:1]).choices[0].text == ""


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_is_held_to_the_schema(server, chat, seed):
    fields = {"seed": seed, "max_tokens": 200}
    parse = server.openai.chat.completions.parse
    assert isinstance(
        parse(model="tiny", messages=HELLO, response_format=Move, **fields).choices[0].message.parsed, Move
    )
    named = {"type": "function", "function": {"name": "move"}}
    with server.openai.chat.completions.stream(
        model="tiny", messages=HELLO, tools=TOOLS[:1], tool_choice=named, **fields
    ) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Move)
    choices = chat(tools=TOOLS, tool_choice="required", n=8, **fields).choices
    calls = [choice.message.tool_calls[0].function for choice in choices]
    assert {call.name for call in calls} == {"move", "halt"} and {c.finish_reason for c in choices} == {"tool_calls"}
    for call in calls:
        jsonschema.validate(
            json.loads(call.arguments), Move.model_json_schema() if call.name == "move" else {"const": {}}
        )
    result = {"role": "tool", "tool_call_id": choices[0].message.tool_calls[0].id, "content": "done"}
    assert chat(messages=[*HELLO, choices[0].message, result], tools=TOOLS).usage.completion_tokens


@given(st.lists(st.integers(0, 150), max_size=6))
def test_calls_that_the_model_chooses_are_found_however_they_are_cut(cuts):
    text = 'Yes <t <tool_call>{"name": "halt", "arguments": {}}</tool_call>\n<tool_call>{"name": "fly"}</tool_call>'
    reader, ends = CallReader(ChatBody(messages=HELLO, tools=TOOLS)), [0, *sorted(cuts), 150]
    content = "".join(reader.read(text[a:b], is_last=False) for a, b in pairwise(ends)) + reader.read("", is_last=True)
    assert content == 'Yes <t <tool_call>{"name": "fly"}</tool_call>'
    assert [call["function"] for call in reader.calls] == [{"name": "halt", "arguments": "{}"}]


def test_the_cookbooks_reasoner_requests(model, chat):
    def tokens(kind, url, **extra):
        content = [{"type": kind, kind: {"url": url}}, {"type": "text", "text": "Describe it."}]
        messages = [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": content}]
        return chat(messages=messages, max_tokens=2, seed=0, extra_body=extra).usage.prompt_tokens

    image, clip = f"data:image/png;base64,{base64.b64encode(png()).decode()}", (model.parent / "clip.mp4").as_uri()
    small = {"size": {"shortest_edge": 64, "longest_edge": 400}}
    assert tokens("image_url", image) - tokens("image_url", image, mm_processor_kwargs=small) == 4 * 6 - 2 * 3
    sampled = tokens("video_url", clip, top_k=20, mm_processor_kwargs={"fps": 4, "do_sample_frames": True})
    assert (
        tokens("video_url", clip) < sampled == tokens("video_url", clip, media_io_kwargs={"video": {"num_frames": 8}})
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "fly"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "cat"}]}, "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "/"}}]}]},
            "messages.0.content.0",
        ),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, "prompt"),
        (
            {"tools": [{"type": "function", "function": {"name": "f", "parameters": DEEP}}], "tool_choice": "required"},
            "body",
        ),
        ({"model": "other"}, "model"),
        ({"n": 0}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"max_tokens": 10**6}, "max_tokens"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"extra_body": {"temprature": 1}}, "temprature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(chat, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(**fields)
    assert caught.value.param == param


@pytest.mark.parametrize("draft", ["04", "07"])
def test_a_forced_tools_references_start_at_its_own_root(chat, draft):
    parameters = {"$schema": f"http://json-schema.org/draft-{draft}/schema#", "$ref": "#/definitions/Only"}
    parameters["definitions"] = {"Only": {"const": {"a": 1}}}
    tools = [{"type": "function", "function": {"name": "go", "parameters": parameters}}]
    [call] = chat(tools=tools, tool_choice="required", max_tokens=99).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"a": 1}


def test_closing_a_stream_frees_its_blocks(server, chat):
    with chat(stream=True, max_tokens=8000, **NEVER_ENDS) as stream:
        next(stream)
        assert server.engine.stats()["cache_blocks_held"] > 500
    eventually(lambda: server.engine.stats()["requests_cancelled_total"] == 1)
    assert server.engine.stats()["cache_blocks_held"] == 0


def test_a_caption_uses_up_its_requests_time(server, short_captions, monkeypatch):
    timeouts, submit = [], server.engine.submit_together
    monkeypatch.setattr(server.engine, "submit_together", lambda *a: timeouts.append(a[0][0].timeout) or submit(*a))
    fields = {"num_inference_steps": 1, "num_frames": 5, "prompt_upsampling": True}
    assert server.http.post("/v1/videos/sync", data={"prompt": "a cat", "size": "32x32"} | fields).status_code == 200
    assert timeouts[0] == 600 > timeouts[1] > 0


def test_upsampling_over_http_is_opt_in(server, short_captions):
    def image(prompt, **extra):
        return server.openai.images.generate(prompt=prompt, size="32x32", extra_body=fields | extra).data[0]

    fields = {"num_inference_steps": 2, "seed": 0}
    plain, upsampled = image("a cat"), image("a cat", prompt_upsampling=True)
    jsonschema.validate(json.loads(upsampled.revised_prompt), upsample.caption_schema(moves=False))
    assert (
        plain.revised_prompt is None
        and plain.b64_json != upsampled.b64_json == image(upsampled.revised_prompt).b64_json
    )


def test_reasoner_samples_say_what_the_server_says(model, chat, cli, tmp_path):
    ask = {"model_mode": "reasoner", "prompt": "Describe it.", "max_new_tokens": 5}
    media = {"text": None, "image": str(model.parent / "frame.png"), "video": str(model.parent / "clip.mp4")}
    samples = [ask | {"name": name, "vision_path": path} for name, path in media.items()] + [SMALL | {"prompt": "x"}]
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, samples)))
    command = ("generate", "--model", model, "--no-guardrails", "-i", "all.jsonl")
    assert [line["mode"] for line in cli(*command, "--dry-run").lines] == ["reasoner"] * 3 + ["text2video"]
    assert cli(*command).code == 0 and (tmp_path / "outputs" / "all_3" / "vision.mp4").exists()
    for name, path in media.items():
        content = [{"type": f"{name}_url", f"{name}_url": {"url": path}}] if path else []
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": "Describe it."}]}]
        expected = chat(messages=messages, temperature=0, max_tokens=5).choices[0].message.content
        assert (tmp_path / "outputs" / name / "reasoner_text.txt").read_bytes().decode() == expected
    assert "skipped 4" in cli(*command).err
    assert "--overwrite" in cli(*command, "--set", "max_new_tokens=4").err
    assert cli("generate", "-i", "outputs/video/sample_args.json", "-o", "again.txt").code == 0
    assert (tmp_path / "again.txt").read_bytes().decode() == expected
    refused = cli(*command, "--set", "max_new_tokens=-1")
    assert refused.code == 2 and "line 1: max_new_tokens is -1" in refused.err


def test_an_upsampled_sample_records_its_caption(model, cli, tmp_path, short_captions):
    sample = SMALL | {"prompt": "a cat", "vision_path": str(model.parent / "frame.png"), "prompt_upsampling": True}
    (tmp_path / "cat.json").write_text(json.dumps(sample))
    command = ("generate", "--model", model, "--no-guardrails", "-i")
    assert cli(*command, "cat.json", "-o", "a.mp4").code == cli(*command, "a.json", "-o", "b.mp4").code == 0
    record = json.loads((tmp_path / "a.json").read_text())
    jsonschema.validate(json.loads(record["prompt"]), upsample.caption_schema(moves=True))
    assert record["extra"] == {"prompt_before_upsampling": "a cat"}
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()
    assert "cut off" in cli(*command, "cat.json", "--set", "prompt_upsampler_max_tokens=3").err
