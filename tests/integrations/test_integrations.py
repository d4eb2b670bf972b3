"""What the two hosts' adapters do without their hosts. The real servers are in tests/hosts."""

import asyncio
import base64
import io
import json
import tempfile
import tomllib
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, SMALL, policy
from PIL import Image

from cosmos3 import InputError
from cosmos3.engine.interface import TextJob
from cosmos3.engine.loader import Loader
from cosmos3.integrations.triton import INPUTS, OUTPUTS, read_version
from cosmos3.integrations.triton.model import answer
from cosmos3.integrations.vllm_omni.fields import FOR_OTHER_MODELS, SAME_NAMES, sent_fields
from cosmos3.media.read import read_video, video_timing
from cosmos3.request.sources import parse_source
from cosmos3.request.text import Sampling
from cosmos3.runtime.placement import Placement
from cosmos3.serve.errors import ApiError
from cosmos3.serve.rendering import render
from cosmos3.serve.service import Settings, cancel_when, start_hosted, until

PROMPT = "A red ball moves left."
CLIP = SMALL | {"num_inference_steps": 2, "seed": 1}


@pytest.fixture(scope="module")
def service():
    started = start_hosted(Loader.open(None, None, Placement.choose("cpu"), False), Settings("cosmos3"))
    yield started
    started.engine.close()


@pytest.fixture(scope="module")
def writer(checkpoints):
    """Unlike the built-in model, it has a text head, if a random one."""
    started = start_hosted(
        Loader.open(checkpoints() / "fp8", None, Placement.choose("cpu"), False), Settings("cosmos3")
    )
    yield started
    started.engine.close()


def ask(service, **given):
    """Every response of the Triton model."""
    inputs = {"text_input": PROMPT} | {k: json.dumps(v) if isinstance(v, dict) else v for k, v in given.items()}
    responses = []
    responses.append(asyncio.run(answer(service, inputs, responses.append)))
    assert inputs.keys() <= INPUTS.keys() and all(response.keys() <= OUTPUTS.keys() for response in responses)
    return responses


def parsed(**given):
    """The attributes of vLLM-Omni's sampling parameters, as they are when a client sets nothing."""
    unset = dict.fromkeys((*SAME_NAMES, *FOR_OTHER_MODELS, "latents", "fps", "frame_rate"))
    filled = {"seed": 0, "num_frames": 1, "guidance_scale": 1.0, "guidance_scale_provided": False, "extra_args": {}}
    return SimpleNamespace(**unset | filled | given)


def test_the_repository_keeps_what_the_command_was_told(cli):
    flags = ("--steps", 9, "--additional-config", json.dumps(policy(2, 1)), "--dtype", "bfloat16", "--no-guardrails")
    assert cli("triton", "models", "--name", "world", *flags).code == 0
    options, loras = read_version(Path("models/world/1"))
    fields = parse_source(options.defaults, "model.json").fields
    assert (options.model, options.revision, options.dtype, options.guardrails) == (
        "tiny-world",
        "fp8",
        "bfloat16",
        False,
    )
    assert (fields["num_inference_steps"], fields["policy"].first_steps, loras) == (9, 2, {})
    assert [path.name for path in Path("models").iterdir()] == ["world"]


def test_a_model_is_never_overwritten(cli):
    cli("triton", "models", "--steps", 9)
    done = cli("triton", "models")
    assert done.code == 2 and "exists" in done.err
    assert read_version(Path("models/cosmos3/1"))[0].defaults == {"num_inference_steps": 9}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--name", "../world"], "must consist of"),
        (["--lora", "unnamed"], "NAME=PATH"),
        (["--lora", "gone=gone.safetensors"], "lora_path must be"),
        (["--dtype", "float8"], "dtype is"),
        (["--model", "tiny-world", "--additional-config", json.dumps(policy())], "cosmos3 quantize"),
    ],
)
def test_a_bad_command_writes_nothing(cli, flags, message):
    done = cli("triton", "models", *flags)
    assert done.code == 2 and message in done.err and not list(Path().iterdir())


def test_options_of_a_later_format_are_refused(tmp_path):
    (tmp_path / "model.json").write_text('{"format_version": 2, "model": "tiny-world"}')
    with pytest.raises(InputError, match="format_version"):
        read_version(tmp_path)


def test_triton_text_is_the_engines(writer):
    sampling = {"temperature": 0.7, "seed": 5, "max_tokens": 6}
    [expected] = writer.engine.submit(TextJob(PROMPT, Sampling(**sampling))).result()
    sampling |= {"ignore_eos": False, "n": 1, "frequency_penalty": 0}  # The OpenAI frontend always sends these.
    counts = {"return_num_input_tokens": True, "return_num_output_tokens": True}
    *pieces, last = ask(writer, sampling_parameters=sampling, stream=True, **counts)
    assert pieces and "".join(piece["text_output"] for piece in [*pieces, last]) == expected.text
    assert (last["num_input_tokens"], last["num_output_tokens"]) == (expected.prompt_tokens, expected.completion_tokens)


def test_triton_text_follows_a_forced_tools_schema(service):
    schema = {"enum": ["left", "right"]}
    sampling = {"structured_outputs": json.dumps({"json": json.dumps(schema), "regex": None})}
    [response] = ask(service, sampling_parameters=sampling, exclude_input_in_output=True)
    assert json.loads(response["text_output"]) in schema["enum"]


def test_triton_returns_one_frame_as_a_png(service):
    [response] = ask(service, generation_parameters=CLIP | {"num_frames": 1, "size": "64x32"})
    image = Image.open(io.BytesIO(base64.b64decode(response["media_output"])))
    assert (image.format, image.size, json.loads(response["media_info"])["mode"]) == ("PNG", (64, 32), "text2image")


@pytest.mark.parametrize(
    ("inputs", "param"),
    [
        ({"sampling_parameters": {"n": 2}}, "n"),
        ({"sampling_parameters": {"lora_name": "absent"}}, "lora"),
        ({"sampling_parameters": {"structured_outputs": {"regex": "a+"}}}, "structured_outputs"),
        ({"return_logprobs": True}, "return_logprobs"),
        ({"sampling_parameters": {}, "generation_parameters": {}}, "sampling_parameters"),
        ({"generation_parameters": "[1"}, "generation_parameters"),
        ({"generation_parameters": {"num_frames": 1001}}, "num_frames"),
        ({"generation_parameters": {"lora_path": __file__}}, "lora_path"),
        ({"generation_parameters": {"input_reference": __file__}}, "input_reference"),
        ({"generation_parameters": {"depth": {"control_path": f"file://{__file__}"}}}, "depth"),
    ],
)
def test_triton_refuses_and_names_the_field(service, inputs, param):
    with pytest.raises(ApiError) as refusal:
        ask(service, **inputs)
    assert (refusal.value.status, refusal.value.param) == (400, param)


def test_a_request_whose_client_has_gone_leaves_the_engine(service):
    stats = service.engine.stats
    before = stats()["requests_cancelled_total"]

    async def abandon():
        rendering = render(service, CLIP | {"prompt": PROMPT, "num_inference_steps": 200, "num_frames": 101})
        with pytest.raises(ApiError, match="cancelled"):
            await cancel_when(until(lambda: stats()["requests_running"]), rendering)
        while stats()["requests_running"]:
            await asyncio.sleep(0.01)

    asyncio.run(abandon())
    assert stats()["requests_cancelled_total"] == before + 1


def test_vllm_omnis_placeholders_give_way_to_the_checkpoints_defaults(service):
    sent = sent_fields({"prompt": PROMPT, "modalities": ["video"]}, parsed(num_inference_steps=1))
    [media] = asyncio.run(render(service, sent))
    stored = service.engine.checkpoint.profile.defaults.fields
    assert (len(media.content), media.record["guidance_scale"]) == (stored["num_frames"], stored["guidance_scale"])


def test_vllm_omnis_frames_arrive_unchanged(tmp_path):
    class Frames(list):
        fps = 30000 / 1001

    pixels = np.random.default_rng(0).integers(0, 256, (3, 17, 31, 3), np.uint8)
    sent = sent_fields(
        {"prompt": PROMPT, "multi_modal_data": {"video": Frames(map(Image.fromarray, pixels))}}, parsed()
    )
    (path := tmp_path / "clip.mp4").write_bytes(sent["input_reference"])
    assert np.array_equal(read_video(str(path), 3), pixels)
    assert video_timing(str(path)).fps == pytest.approx(Frames.fps, rel=1e-3)
    floats = {"prompt": PROMPT, "multi_modal_data": {"image": Image.new("F", (8, 8), 0.2)}}
    path.write_bytes(sent_fields(floats, parsed())["input_reference"])
    assert Image.open(path).getpixel((0, 0)) == (51, 51, 51)


def test_only_vllm_omnis_own_uploads_are_read(service, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def controlled(name):
        Image.new("RGB", (32, 32), "gray").save(path := tmp_path / name)
        params = parsed(**CLIP, extra_args={"depth": {"control_path": str(path)}})
        return asyncio.run(render(service, sent_fields(PROMPT, params)))

    assert controlled("vllm_omni_control_reference_x1.png")[0].record["depth"]
    with pytest.raises(ApiError, match="not read here"):
        controlled("private.png")


def test_the_entry_points_load_without_vllm_omni():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert callable(resolve_name(points["vllm_omni.general_plugins"]["cosmos3"]))
    resolve_name(points["vllm.general_plugins"]["cosmos3"])()  # As plain vLLM would call it.
