"""The real vLLM-Omni server, on a CPU platform of our own. Run by `make test-vllm-omni`."""

import base64
import io
import json
import sys
import time
from pathlib import Path

import av
import httpx
import numpy as np
import pytest
from helpers import SMALL, policy
from hosting import AS_OVER_HTTP, engine, frames_of, running
from PIL import Image
from vllm_omni.entrypoints.openai.video_api_utils import _encode_video_bytes

from cosmos3 import InputError
from cosmos3.tools.bench import time_server

PROMPT = "A red ball moves left."
CLIP = SMALL | {"seed": 3, "num_inference_steps": 4, "guidance_scale": 2.0, "fps": 12}
STANDING = policy(1, 0)
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="module")
def model(checkpoints):
    """Unlike the built-in model, it has sound and actions."""
    return checkpoints() / "fp8"


@pytest.fixture(scope="module")
def ours(model):
    with engine(model) as local:
        yield lambda **fields: local.generate(
            PROMPT, **AS_OVER_HTTP | {"flow_shift": 10, "additional_config": STANDING} | fields
        ).result()[0]


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("vllm-omni")
    (info := folder / "cpu_platform-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: cpu_platform\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm_omni.platform_plugins]\ncpu = cpu_platform:activate\n")

    def command(port):
        choice = ["--model-class-name", "Cosmos3EnginePipeline", "--additional-config", json.dumps(STANDING)]
        rest = ["--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--no-guardrails"]
        patience = ["--init-timeout", 1200, "--stage-init-timeout", 1200]
        return [Path(sys.executable).with_name("vllm"), "serve", model, "--omni", *choice, *rest, *patience]

    with running(
        command, "/health", folder / "log", PYTHONPATH=f"{folder}:{Path(__file__).parent}", **PRIVATE
    ) as started:
        yield started


def post(server, route="/v1/videos/sync", status=200, files=None, **fields):
    form = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in fields.items()}
    reply = httpx.post(server.url + route, data={"prompt": PROMPT} | form, files=files, timeout=600, trust_env=False)
    assert reply.status_code == status, reply.text
    return reply


def is_clip_of(reply, media):
    """The host encodes the frames, so ours go through the same encoder."""
    encoded = _encode_video_bytes(
        media.content, fps=media.record["fps"], video_codec_options={"preset": "ultrafast", "threads": "0"}
    )
    return np.array_equal(frames_of(reply.content), frames_of(encoded))


def picture():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    image.save(file := io.BytesIO(), "png")
    return image, ("first.png", file.getvalue(), "image/png")


def test_the_clip_is_our_engines_under_the_servers_policy(server, ours):
    reply = post(server, **CLIP)
    assert is_clip_of(reply, ours(**CLIP))
    assert not is_clip_of(reply, ours(**CLIP, additional_config=policy(3, 3)))  # The checkpoint's own.
    assert "cosmos3 ran W8A16,W8A8,W8A8,W8A8" in server.log.read_text()


def test_a_request_brings_its_own_policy(server, ours):
    reply = post(server, extra_params={"additional_config": policy(0, 2)}, **CLIP)
    assert is_clip_of(reply, ours(**CLIP, additional_config=policy(0, 2)))


def test_a_clip_starts_from_an_image(server, ours):
    image, upload = picture()
    assert is_clip_of(post(server, files={"input_reference": upload}, **CLIP), ours(image=image, **CLIP))


def test_a_clip_continues_the_end_of_a_video(server, ours):
    video, longer = post(server, **CLIP | {"num_frames": 13}).content, CLIP | {"num_frames": 9}
    upload, keep = {"input_reference": ("clip.mp4", video, "video/mp4")}, {"condition_video_keep": "last"}
    expected = ours(video=list(map(Image.fromarray, frames_of(video))), use_system_prompt=True, **keep, **longer)
    assert is_clip_of(post(server, files=upload, extra_params=keep, **longer), expected)


def test_an_uploaded_control_steers_the_clip(server):
    def steered(seed):
        control = ("depth.mp4", post(server, **CLIP | {"seed": seed}).content, "video/mp4")
        return frames_of(post(server, files={"control_reference": control}, control_type="depth", **CLIP).content)

    assert not np.array_equal(steered(1), steered(2))


def test_sound_is_in_the_file(server, ours):
    rate = ours(enable_sound=True, **CLIP).record["run"]["sound_sampling_rate"]
    with av.open(io.BytesIO(post(server, generate_sound=True, **CLIP).content)) as container:
        assert container.streams.audio[0].rate == rate and next(container.decode(audio=0)).to_ndarray().any()


def test_a_job_returns_actions(server, ours):
    image, upload = picture()
    robot, fields = (
        {"domain_name": "av", "action_chunk_size": 4, "image_size": "256"},
        {"seed": 3, "num_inference_steps": 2, "guidance_scale": 1.0},
    )
    job = post(
        server,
        "/v1/videos",
        files={"input_reference": upload},
        extra_params=robot | {"action_mode": "policy"},
        **fields,
    ).json()
    while job["status"] in ("queued", "in_progress"):
        time.sleep(0.2)
        job = json.loads(server.request(f"/v1/videos/{job['id']}")[1])
    assert job["status"] == "completed", job
    assert np.array_equal(
        job["action"]["data"], ours(image=image, mode="policy", flow_shift=5, **robot, **fields).action
    )
    assert (job["action"]["domain_id"], job["action"]["raw_action_dim"]) == (1, 9)


def test_images_count_their_seeds_up(server, ours):
    fields = {"num_inference_steps": 2, "guidance_scale": 1.0, "flow_shift": 3}
    status, reply = server.request(
        "/v1/images/generations", {"prompt": PROMPT, "size": "32x32", "n": 2, "seed": 3} | fields
    )
    assert status == 200, reply
    _, second = (Image.open(io.BytesIO(base64.b64decode(item["b64_json"]))) for item in json.loads(reply)["data"])
    expected = ours(num_frames=1, height=32, width=32, seed=4, additional_config=STANDING, **fields).content[0]
    assert np.abs(np.asarray(second).astype(int) - expected).mean() < 1


def test_a_deleted_job_frees_the_worker(server):
    job = post(
        server, "/v1/videos", **CLIP | {"num_inference_steps": 200, "num_frames": 61, "height": 256, "width": 256}
    ).json()
    while json.loads(server.request(f"/v1/videos/{job['id']}")[1])["status"] == "queued":
        time.sleep(0.2)
    assert httpx.delete(f"{server.url}/v1/videos/{job['id']}", timeout=600, trust_env=False).status_code == 200
    post(server, **CLIP)
    assert ",".join(["W8A8"] * 199) not in server.log.read_text()


def test_bad_input_is_the_clients_fault(server):
    assert "Did you mean 'flow_shift'" in post(server, status=400, extra_params={"flow_shif": 3}, **CLIP).text
    control = {"depth": {"control_path": str(server.log)}}
    assert "not read here" in post(server, status=400, extra_params=control, **CLIP).text
    assert "lora is not supported" in post(server, status=400, lora={"name": "a", "path": str(server.log)}, **CLIP).text


def test_bench_times_it(server):
    timing = time_server(server.url, CLIP | {"prompt": PROMPT, "negative_prompt": "", "add_duration_template": True})
    assert timing.peak_bytes and 0 < max(timing.stages.values()) < timing.seconds  # So they are in seconds too.


def test_it_listens_on_loopback_alone(server):
    assert server.listening_on() == {"127.0.0.1"}


def test_the_built_in_pipeline_stays():
    from vllm_omni.diffusion.registry import DiffusionModelRegistry
    from vllm_omni.plugins import load_omni_general_plugins

    load_omni_general_plugins()
    modules = {name: entry.module_name for name, entry in DiffusionModelRegistry.models.items() if "Cosmos3" in name}
    assert modules.pop("Cosmos3EnginePipeline").startswith("cosmos3.")
    assert modules and all(module.startswith("vllm_omni.") for module in modules.values())


@pytest.mark.parametrize("asked", [{"enable_cpu_offload": True}, {"cache_backend": "tea_cache"}, {"lora_path": "a"}])
def test_the_hosts_own_speed_ups_are_refused_at_start(asked):
    from vllm_omni.diffusion.data import OmniDiffusionConfig

    from cosmos3.integrations.vllm_omni.pipeline import Cosmos3OmniPipeline

    with pytest.raises(InputError, match="cannot run with"):
        Cosmos3OmniPipeline(od_config=OmniDiffusionConfig(model="tiny-world", **asked))
