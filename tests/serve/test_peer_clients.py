"""What the clients of vLLM-Omni, vLLM and OpenAI send means here what it means there."""

import base64
import json
import shutil
from contextlib import closing
from itertools import pairwise

import openai
import pytest
from engine_rig import eventually, mp4, png, serving
from helpers import edit_json
from hypothesis import given
from hypothesis import strategies as st

from cosmos3.engine.text.language import Language
from cosmos3.pipelines.prompts import action_texts, scene_texts, transfer_texts
from cosmos3.pipelines.resolve import resolve
from cosmos3.request.profile import ModelProfile
from cosmos3.request.sources import parse_source
from cosmos3.serve.bodies import ChatBody
from cosmos3.serve.jobs import JobStore, StoredJob
from cosmos3.serve.text import CallReader

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # OpenAI's client, of its video methods.

NANO = ModelProfile("nano", action_dim=64, action_domains=32)
STALE = {"scene": "a cat", "duration": "9s", "fps": 30.0, "resolution": {"H": 1, "W": 2}, "aspect_ratio": "9,16"}
CLIP = {"num_frames": 49, "height": 480, "width": 832}
FRESH = {"scene": "a cat", "duration": "2s", "fps": 24.0, "resolution": {"H": 480, "W": 832}, "aspect_ratio": "16,9"}
ROBOT = {"action_mode": "policy", "domain_name": "av", "num_inference_steps": 1, "seed": 0}
SMALL = {"size": "32x32", "num_frames": 5, "num_inference_steps": 1, "seed": 0}
HELLO = [{"role": "user", "content": "hello"}]
# As Edge's, it thinks unless it is told not to.
THINKING = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{{ tone }}{{ (tools or []) | length }}"
    "{{ '<think>' if enable_thinking | default(true) else '<think></think>' }}"
)


def request(fields, entry_point="http"):
    return resolve(parse_source(fields, "test"), entry_point, NANO)


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    root = shutil.copytree(checkpoints() / "dense", tmp_path_factory.mktemp("peers") / "model")
    (root / "text_tokenizer" / "chat_template.jinja").write_text(THINKING)
    edit_json(root / "text_tokenizer" / "tokenizer_config.json", lambda config: config.pop("chat_template", None))
    (adapters := root.parent / "adapters").mkdir()
    (adapters / "my style.safetensors").touch()
    with serving(root, root.parent / "jobs", max_tokens=2, lora_folder=adapters) as server:
        yield server


def finished(server, upload=None, **fields):
    more = {"input_reference": upload} if upload else {}
    job = server.openai.videos.create(prompt="go", extra_body=fields, **more)
    return eventually(lambda: (now := server.openai.videos.retrieve(job.id)).completed_at and now)


def chat(server, **fields):
    raw = server.openai.chat.completions.with_raw_response.create(model="tiny", messages=HELLO, extra_body=fields)
    return raw.parse().choices[0].message.content, json.loads(raw.headers.get("X-Warnings", "[]"))


# The expected texts are those of vLLM-Omni 0.30's `_format_and_tokenize_prompts`.
@pytest.mark.parametrize(
    ("caption", "fields", "expected"),
    [
        (STALE, CLIP, FRESH),
        ({"scene": "a cat"}, CLIP, {key: FRESH[key] for key in ("scene", "duration", "fps", "resolution")}),
        (STALE, {"num_frames": 1}, {"scene": "a cat", "resolution": {"H": 1024, "W": 1024}, "aspect_ratio": "1,1"}),
    ],
)
def test_a_json_caption_describes_the_clip_that_is_made(caption, fields, expected):
    assert scene_texts(request(fields | {"prompt": json.dumps(caption)})).positive == json.dumps(expected)


def test_the_negative_prompts_sentences():
    both = {"negative_prompt": "Blur.", "add_duration_template": True, "add_resolution_template": True}
    assert scene_texts(request(both | CLIP)).negative == (
        "Blur. The video is not 2.0 seconds long and is not of 24 FPS. This video is not of 480x832 resolution."
    )
    assert scene_texts(request(both | {"num_frames": 1})).negative == "Blur. This image is not of 1024x1024 resolution."
    assert transfer_texts(request({"depth": "d.mp4", "height": 480, "width": 832})).negative == (
        "The video is 3.9 seconds long and is of 24 FPS. This video is of 480x832 resolution."
    )
    assert scene_texts(request({"negative_prompt": "Blur."})).negative == "Blur."


def test_an_action_caption_is_not_wrapped_twice():
    fields = {"vision_path": "a.png", "mode": "policy", "domain_name": "av", "action_chunk_size": 48}
    assert json.loads(action_texts(request(fields | {"prompt": json.dumps(STALE)}), (480, 832)).positive) == FRESH
    plain = json.loads(action_texts(request(fields | {"prompt": "[1]"}), (480, 832)).positive)
    assert plain["actions"][0]["description"] == "[1]."
    for entry_point in ("files", "python"):  # Their peers do wrap it.
        with pytest.warns(UserWarning, match="prompt is JSON already.*prompt_format"):
            request(fields | {"prompt": json.dumps(STALE)}, entry_point)


def test_actions_default_to_tier_480():
    assert request({"vision_path": "a.png", "mode": "policy", "domain_name": "av"}).image_size == "480"


@pytest.mark.parametrize(
    ("upload", "fields", "size", "warning"),
    [
        (png(), {"size": "640x480"}, "640x480", None),
        (png(), {"size": "1024x32"}, "1024x32", None),  # Wider than any shape of the tier.
        (png(), {"size": "400x32", "image_size": 256}, "400x32", "image_size has no effect"),
        (png(), {"size": "64x40"}, "64x32", "height is rounded to 32"),
        (mp4(5), {"size": "96x64", "action_mode": "inverse_dynamics", "fps": 8}, "96x64", None),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_an_action_request_gets_its_size(server, upload, fields, size, warning):
    job = server.openai.videos.create(
        prompt="go", input_reference=upload, extra_body=ROBOT | {"action_chunk_size": 4} | fields
    )
    server.openai.videos.delete(job.id)
    assert job.size == size
    assert [warning in text for text in job.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("fields", "rows"),
    [({"num_frames": 61}, 60), ({"seconds": 1, "fps": 8}, 8), ({"num_frames": 4, "action_chunk_size": 4}, 4)],
)
def test_an_action_requests_length_sets_its_chunk(server, fields, rows):
    job = finished(server, png(), size="32x32", **ROBOT, **fields)
    assert (job.action["shape"], job.num_frames) == ([rows, 9], rows + 1)


def test_inverse_dynamics_takes_its_frames_as_one_chunk(server):
    job = finished(server, mp4(61), size="32x32", num_frames=61, **ROBOT | {"action_mode": "inverse_dynamics"})
    assert (job.action["shape"], job.warnings) == ([60, 9], [])


def test_a_servers_defaults_for_clips_leave_actions_alone(checkpoints, tmp_path):
    defaults = parse_source({"num_frames": 9, "height": 64, "width": 64, "image_size": 256}, "--set")
    with serving(checkpoints() / "dense", tmp_path, defaults=defaults) as server:
        job = server.openai.videos.create(prompt="go", input_reference=png(), extra_body=ROBOT)
    assert (job.size, job.num_frames) == ("48x32", 17)


def test_a_job_of_the_first_release_resumes_as_it_was_accepted(checkpoints, tmp_path):
    clip = {"prompt": json.dumps(STALE), "num_frames": 5, "height": 32, "width": 32, "add_duration_template": True}
    robot = {"prompt": "go", "mode": "policy", "domain_name": "av", "num_frames": 9, "height": 16, "width": 400}
    common, names = {"model": "tiny", "seed": 0, "num_inference_steps": 1}, [f"video_gen_{c * 32}" for c in "ab"]
    with closing(JobStore(tmp_path)) as store:
        for name, fields in zip(names, (clip, robot | {"vision_path": "a.png"}), strict=True):
            (tmp_path / name).mkdir()
            (tmp_path / name / "a.png").write_bytes(png())
            view = {"id": name, "status": "queued", "warnings": [], "file_name": "a.mp4", "completed_at": None}
            store.add(StoredJob(name, common | fields, view))
    with serving(checkpoints() / "dense", tmp_path) as server:
        eventually(lambda: all(server.openai.videos.retrieve(name).completed_at for name in names))
        then = {"prompt_format": "framework", "negative_metadata_mode": "none"}
        sent = robot | {"input_reference": f"data:image/png;base64,{base64.b64encode(png()).decode()}"}
        sent |= {"image_size": 256, "action_canvas": "tier", "action_chunk_size": 16}
        for name, fields in zip(names, (clip, sent), strict=True):
            expected = server.http.post("/v1/videos/sync", json=common | fields | then).content
            assert server.openai.videos.download_content(name).content == expected


def test_media_fields_at_their_neutral_values(server):
    video = {"num_outputs_per_prompt": 1, "enable_frame_interpolation": False, "frame_interpolation_exp": 1}
    video |= {"frame_interpolation_scale": 1.0, "start_time_seconds": 0, "true_cfg_scale": 1.0}
    job = finished(server, **SMALL, **video)
    assert (job.status, job.warnings) == ("completed", [])
    nested = {"prompt": "go", "num_inference_steps": 1, "video_params": {"width": 48, "height": 32, "num_frames": 5}}
    assert server.http.post("/v1/videos", json=nested | video).json()["size"] == "48x32"
    assert server.http.post("/v1/videos/sync", data=SMALL | {"prompt": "go", "flow_shift": ""}).status_code == 200
    extra = {"num_inference_steps": 1, "vae_use_slicing": False, "vae_use_tiling": False, "generator_device": "cpu"}
    common = {"prompt": "go", "size": "32x32", "partial_images": 0, "extra_body": extra}
    assert server.openai.images.generate(**common).warnings == []
    assert server.openai.images.edit(image=png(), input_fidelity="low", **common).warnings == []


def test_text_fields_at_their_neutral_values(server):
    vllm = {"min_p": 0.0, "use_beam_search": False, "length_penalty": 1.0, "stop_token_ids": [], "min_tokens": 0}
    vllm |= {"ignore_eos": False, "skip_special_tokens": True, "priority": 0, "bad_words": [], "request_id": "a"}
    own = {"service_tier": "auto", "modalities": ["text"], "top_logprobs": 0, "safety_identifier": "me"}
    own |= {"prompt_cache_key": "k", "add_generation_prompt": True, "add_special_tokens": False}
    assert chat(server, seed=0, **vllm, **own) == (chat(server, seed=0)[0], [])
    options = {"include_usage": True, "include_obfuscation": False, "continuous_usage_stats": False}
    chunks = server.openai.completions.create(
        model="tiny", prompt="a", best_of=1, suffix="", stream=True, stream_options=options,
        extra_body=vllm | {"add_special_tokens": True},
    )  # fmt: skip
    assert list(chunks)[-1].usage.completion_tokens


def test_other_values_are_refused_or_named(server):
    assert chat(server, service_tier="flex")[1] == ["service_tier has no effect: this server has no such setting."]
    assert "guidance_scale_2 has no effect" in finished(server, guidance_scale_2=4, **SMALL).warnings[0]
    for name, value in (("min_p", 0.1), ("modalities", ["audio"]), ("add_special_tokens", True), ("cache_salt", "a")):
        with pytest.raises(openai.BadRequestError, match="does not implement") as refusal:
            chat(server, **{name: value})
        assert refusal.value.param == name
    with pytest.raises(openai.BadRequestError, match=r"num_outputs_per_prompt is .* does not implement"):
        finished(server, num_outputs_per_prompt=2, **SMALL)


def test_each_listed_model_can_be_retrieved(server):
    listed = server.openai.models.list().data
    assert len(listed) == 2 and [server.openai.models.retrieve(model.id) for model in listed] == listed
    with pytest.raises(openai.NotFoundError, match="nvidia/other"):
        server.openai.models.retrieve("nvidia/other")


@pytest.fixture
def prompts(monkeypatch):
    """The texts that the reasoner reads."""
    seen, read = [], Language.read

    def noting(self, *args):
        seen.append(self.tokenizer.decode((prompt := read(self, *args)).tokens))
        return prompt

    monkeypatch.setattr(Language, "read", noting)
    return seen


PROPERTIES = {
    "label": {"type": "string"},
    "steps": {"type": "integer"},
    "gently": {"type": "boolean"},
    "path": {"type": "array"},
    "room": {"$ref": "#/$defs/Room"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"Room": {"enum": ["101", "102"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "move", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "halt"}},
]


@pytest.mark.parametrize(
    ("fields", "ending", "warning"),
    [
        ({"chat_template_kwargs": {}}, "hello0<think>", None),
        ({"chat_template_kwargs": {"enable_thinking": False, "tone": "dry"}}, "hellodry0<think></think>", None),
        ({"reasoning_effort": "none"}, "</think>", None),
        ({"chat_template_kwargs": {"enable_thinkin": False}}, "0<think>", "enable_thinkin has no effect"),
        ({"response_format": {"type": "json_object"}}, "</think>", None),
        ({"tools": TOOLS, "tool_choice": "required"}, "2<think></think>", None),
        ({"response_format": {"type": "json_object"}, "reasoning_effort": "high"}, "</think>", "Thinking is off"),
    ],
)
def test_thinking_follows_the_request_unless_a_schema_is_enforced(server, prompts, fields, ending, warning):
    _, warnings = chat(server, **fields)
    assert prompts[-1].endswith(ending)
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_upsampling_does_not_think(server, prompts):
    finished(server, prompt_upsampling=True, prompt_upsampler_max_tokens=1, **SMALL)
    assert prompts[-1].endswith("<think></think>")


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "add_generation_prompt"])
def test_template_variables_cannot_replace_the_template_or_the_conversation(server, name):
    with pytest.raises(openai.BadRequestError, match=f"cannot set {name}"):
        chat(server, chat_template_kwargs={name: "x"})


def as_xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>\n"


@given(st.lists(st.integers(0, 600), max_size=6))
def test_calls_in_xml_are_read_with_the_types_of_their_schema(cuts):
    thought = f"Perhaps {as_xml('halt')}No.\n</think>\n"
    written = {"label": " 007\n<b> ", "steps": 3, "gently": True, "path": '[1, {"x": null}]', "room": 101, "note": None}
    broken = as_xml("fly") + as_xml("move", steps=1).replace("</parameter>", "")
    text = thought + as_xml("move", **written) + as_xml("halt") + broken
    reader, ends = CallReader(ChatBody(messages=HELLO, tools=TOOLS)), [0, *sorted(cuts), 1000]
    content = "".join(reader.read(text[a:b], is_last=False) for a, b in pairwise(ends)) + reader.read("", is_last=True)
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reader.calls]
    assert calls == [("move", written | {"path": [1, {"x": None}], "room": "101"}), ("halt", {})]
    assert content == thought + broken


@pytest.mark.parametrize(
    ("upload", "fields", "expected"),
    [
        (mp4(fps=8), {}, (17, 8)),
        (mp4(fps=8), {"fps": 12}, (25, 12)),
        (mp4(25, fps=8), {"action_mode": "inverse_dynamics", "domain_name": "av"}, (17, 8)),
        (png(), {}, (49, 24)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_seconds_are_counted_at_the_rate_that_the_clip_gets(server, upload, fields, expected):
    job = server.openai.videos.create(prompt="go", input_reference=upload, seconds="2", size="32x32", extra_body=fields)
    server.openai.videos.delete(job.id)
    assert (job.num_frames, job.fps) == expected
