"""The media routes, driven over loopback by OpenAI's client, by openpi's, and as NVIDIA's cookbook does."""

import base64
import http.client
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import av
import httpx
import numpy as np
import openai
import pytest
from engine_rig import adapter, eventually, load_model, mp4, picture, png, serving
from episodes import observe
from helpers import policy
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from cosmos3.pipelines import loop
from cosmos3.pipelines.observations import Droid
from cosmos3.request.sources import parse_source
from cosmos3.serve.service import Limits

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # OpenAI's client, of its video methods.

SMALL = {"prompt": "a cat", "size": "32x32", "num_frames": 5, "num_inference_steps": 2, "seed": 0}
ENDLESS = SMALL | {"size": "256x256", "num_frames": 101, "num_inference_steps": 200}
OBSERVATION = {
    "prompt": "pick up the cup",
    "observation/image": np.asarray(picture(size=(64, 54))),
    "observation/joint_position": np.linspace(0, 1, 7),
    "observation/gripper_position": np.float32(0.25),
}


class Checker:
    def check_text_safety(self, prompt):
        return "forbidden" not in prompt

    def check_video_safety(self, frames):
        return None if len(frames) == 13 else frames


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for name in ("allowed", "private", "adapters"):
        (root / name).mkdir()
    for name in ("allowed", "private"):
        (root / name / "frame.png").write_bytes(png())
    (root / "allowed" / "link.png").symlink_to(root / "private" / "frame.png")
    (root / "allowed" / "actions.json").write_text(json.dumps([[0.1] * 9] * 4))
    adapter(root / "adapters" / "stýle 猫.safetensors")
    return root


@pytest.fixture(scope="module")
def hosts():
    """Two servers of our own with an image each. The first is allowed, and can redirect to the second."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.visits += 1
            self.send_response(302 if self.path == "/away" else 200)
            self.send_header("Location", f"http://{servers[1].name}/")
            self.end_headers()
            self.wfile.write(png())

        def log_message(self, *_):
            pass

    servers = [HTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in servers:
        server.name, server.visits = f"127.0.0.1:{server.server_port}", 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def server(checkpoints, files, hosts):
    with serving(
        checkpoints() / "fp8",
        files / "jobs",
        checker=Checker(),
        max_queue=3,
        api_key="sesame",
        lora_folder=files / "adapters",
        allowed_folders=(files / "allowed",),
        allowed_hosts=(hosts[0].name,),
        limits=Limits(body_bytes=2**20, input_pixels=100_000),
    ) as server:
        yield server


def post(server, path="/sync", upload=None, extra=None, **fields):
    data = {name: str(value) for name, value in (SMALL | fields).items() if value is not None}
    data |= {"extra_params": json.dumps(extra)} if extra else {}
    parts = {name: (None, value) for name, value in data.items()} | ({"input_reference": upload} if upload else {})
    return server.http.post(f"/v1/videos{path}", files=parts)


def ended(server, response):
    assert response.status_code == 200, response.text
    id = response.json()["id"]
    return eventually(lambda: (job := server.http.get(f"/v1/videos/{id}").json())["completed_at"] and job)


def frames(content):
    with av.open(io.BytesIO(content)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def test_openais_client_makes_lists_and_deletes_videos(server):
    videos, extra = server.openai.videos, {"num_inference_steps": 4, "fps": 5, "extra_params": policy(1, 1)}
    first = videos.create_and_poll(prompt="a cat", model="tiny", size="48x32", seconds="1", extra_body=extra)
    assert (first.status, first.progress, first.size) == ("completed", 100, "48x32")
    assert first.precision_trace == ["W8A16", "W8A8", "W8A8", "W8A16"]
    content = videos.download_content(first.id).read()
    assert frames(content).shape == (5, 32, 48, 3)
    again = post(server, size="48x32", seed=first.seed, fps=5, num_inference_steps=4, extra=policy(1, 1))
    assert again.content == content and again.headers["X-Precision-Trace"] == ",".join(first.precision_trace)

    second = videos.create_and_poll(prompt="x", input_reference=("../a.png", png()), extra_body=SMALL)
    assert [video.id for video in videos.list(limit=1)][:2] == [second.id, first.id]
    assert [video.id for video in videos.list(order="asc", after=first.id)] == [second.id]
    assert videos.delete(first.id).deleted and not (server.folder / first.id).exists()
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(first.id)


def test_openais_client_makes_and_edits_images(server):
    def pixels(image):
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(image.b64_json)))).astype(int)

    call = {"prompt": "a cat", "size": "48x32", "extra_body": {"num_inference_steps": 2, "seed": 7}}
    pair = server.openai.images.generate(**call, n=2, quality="high")
    [alone] = server.openai.images.generate(**call | {"extra_body": {"num_inference_steps": 2, "seed": 8}}).data
    assert pixels(alone).shape == (32, 48, 3) and "quality has no effect" in pair.warnings[0]
    assert np.abs(pixels(pair.data[1]) - pixels(alone)).max() <= 1 < np.abs(pixels(pair.data[0]) - pixels(alone)).max()
    edits = [server.openai.images.edit(**call, image=png(seed), n=1).data[0] for seed in (0, 1)]
    assert not np.array_equal(*map(pixels, edits))
    body = SMALL | {"num_frames": 1, "n": 2, "response_format": "file", "output_format": "webp"}
    archive = zipfile.ZipFile(io.BytesIO(server.http.post("/v1/images/generations", json=body).content))
    assert [Image.open(archive.open(name)).format for name in archive.namelist()] == ["WEBP"] * 2


def test_the_cookbooks_audiovisual_requests(server):
    switches = {"use_resolution_template": False, "use_duration_template": False, "guardrails": True}
    common = {"negative_prompt": "blurry; distorted", "guidance_scale": 6.0, "flow_shift": 10.0}
    plain = post(server, fps=24, extra=switches, **common)
    assert plain.headers["content-type"] == "video/mp4" and "X-Warnings" not in plain.headers
    assert plain.content != post(server, fps=24, extra=switches | {"use_duration_template": True}, **common).content
    loud = post(server, upload=("a.png", png()), generate_sound="true", sound_duration="0.208", **common)
    with av.open(io.BytesIO(loud.content)) as container:
        assert container.streams.audio[0].codec_context.name == "aac"
    kept = {"condition_frame_indexes_vision": [0, 1], "condition_video_keep": "last"}
    continued = post(server, upload=("a.mp4", mp4()), num_frames=9, max_sequence_length=512, extra=kept)
    assert len(frames(continued.content)) == 9 and "max_sequence_length" in continued.headers["X-Warnings"]
    body = {"prompt": "x", "size": "32x32", "n": 1, "num_inference_steps": 2, "extra_args": switches, **common}
    assert server.http.post("/v1/images/generations", json=body).json()["warnings"] == []


def test_the_cookbooks_action_requests(server, files):
    robot = {"domain_name": "av", "action_chunk_size": 4, "image_size": 480, "view_point": "ego_view"}
    robot |= {"guardrails": False}
    forward = [
        post(server, upload=("a.png", png()), prompt=" ", extra=robot | {"action_mode": "forward_dynamics"} | actions)
        for actions in ({"action": [[0.1] * 9] * 4}, {"action_path": str(files / "allowed" / "actions.json")})
    ]
    assert forward[0].content == forward[1].content and frames(forward[0].content).shape == (5, 32, 32, 3)
    for mode, upload in (("inverse_dynamics", ("a.mp4", mp4())), ("policy", ("a.png", png()))):
        extra = robot | {"action_mode": mode, "raw_action_dim": 9}
        action = ended(server, post(server, "", upload, extra, size=None, fps=10, guidance_scale=1.0))["action"]
        assert np.shape(action.pop("data")) == (4, 9)
        assert action == {"shape": [4, 9], "dtype": "float32", "raw_action_dim": 9, "action_mode": mode, "domain_id": 1}


def test_one_preset_gives_one_clip_through_python_the_command_line_and_http(server, checkpoints, load, cli, tmp_path):
    model, fields = checkpoints() / "fp8", {"num_frames": 5, "height": 32, "width": 32, "num_inference_steps": 2}
    flags = [word for name, value in fields.items() for word in ("--set", f"{name}={value}")]
    clips = {}
    for preset in ("diffusers", "framework", "vllm-omni"):
        clips[preset] = frames(post(server, preset=preset).content)
        load(model)("a cat", seed=0, preset=preset, **fields).save(called := tmp_path / f"called-{preset}.mp4")
        options = ["--preset", preset, "--seed", 0, "-o", typed := tmp_path / f"typed-{preset}.mp4", *flags]
        assert cli("generate", "--model", model, "--prompt", "a cat", *options).code == 0
        assert all(np.array_equal(frames(path.read_bytes()), clips[preset]) for path in (called, typed))
    assert len({clip.tobytes() for clip in clips.values()}) == 3
    assert np.array_equal(frames(post(server).content), clips["vllm-omni"])


def test_a_control_video_is_uploaded(server):
    data = {name: str(value) for name, value in SMALL.items()} | {"control_type": "depth"}
    response = server.http.post("/v1/videos/sync", data=data, files={"control_reference": ("a.mp4", mp4(5))})
    assert frames(response.content).shape == (5, 32, 32, 3)


def test_an_adapter_is_chosen_by_name(server):
    assert [(model.id, model.parent) for model in server.openai.models.list()] == [("tiny", None), ("stýle 猫", "tiny")]
    plain, named = post(server).content, post(server, model="stýle 猫").content
    assert plain != named == post(server, lora=json.dumps({"name": "stýle 猫"})).content
    assert plain == post(server, lora=json.dumps({"name": "stýle 猫", "scale": 0})).content
    assert plain == post(server, model="stýle 猫", lora_scale=0).content


def test_a_form_takes_switches_and_a_policy_at_its_top_level(server):
    schedule = json.dumps({"first_steps": 1, "last_steps": 0})
    response = post(server, prompt="forbidden", guardrails="false", cosmos3_mixed_precision=schedule)
    assert response.headers["X-Precision-Trace"] == "W8A16,W8A8"


def test_an_images_quality_has_two_names_and_its_seeds_must_fit(server):
    def image(**fields):
        body = SMALL | {"num_frames": 1, "response_format": "file", "output_format": "jpeg"} | fields
        return server.http.post("/v1/images/generations", json=body)

    assert image().content != image(image_save_quality=5).content == image(output_compression=5).content
    assert image(seed=2**64 - 2, n=2).status_code == 200
    assert image(seed=2**64 - 1, n=2).json()["error"]["param"] == "seed"


def test_overlapping_chunks_cannot_multiply_the_frames(server):
    data = SMALL | {"control_type": "depth", "num_frames": 45}
    data |= {"num_video_frames_per_chunk": 21, "num_conditional_frames": 20}
    error = server.http.post("/v1/videos", data=data, files={"control_reference": ("a.mp4", mp4(45))}).json()["error"]
    assert error["param"] == "num_conditional_frames" and "480 repeated frames" in error["message"]


def test_actions_that_json_cannot_hold_fail_their_job_alone(server):
    statistics = base64.b64encode(json.dumps(dict.fromkeys(("mean", "std"), [9.9e37] * 9)).encode()).decode()
    extra = {"action_mode": "policy", "domain_name": "av", "raw_action_dim": 9, "action_chunk_size": 64}
    extra |= {"action_stats_path": f"data:;base64,{statistics}", "action_normalization": "meanstd"}
    job = ended(server, post(server, "", ("a.png", png()), extra, size=None, num_frames=None))
    assert job["error"]["code"] == 400 and "action_stats_path" in job["error"]["message"]
    assert server.http.get("/v1/videos").status_code == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": "forbidden"}, "prompt"),
        ({"model": "../adapters/stýle 猫"}, "model"),
        ({"lora": '{"name": "stýle 猫", "path": "a"}'}, "lora"),
        ({"size": "big"}, "size"),
        ({"size": "33x32"}, "size"),
        ({"size": "4096x4096"}, "size"),
        ({"num_frames": 405}, "num_frames"),
        ({"num_frames": None, "seconds": "nan"}, "seconds"),
        ({"fps": 1e-320}, "fps"),
        ({"fps": 0.01, "generate_sound": "true"}, "fps"),
        ({"extra" + "[a]" * 200: 1}, "extra"),
        ({"extra[a]": "[" * 200 + "]" * 200}, "body"),
        ({"prompt_upsampling": "true", "prompt_upsampler_stop": "a"}, "prompt_upsampler_stop"),
        ({"lora": '{"name": "stýle 猫", "scale": 1}', "lora_scale": 2}, "lora"),
        ({"num_inference_steps": 201}, "num_inference_steps"),
        ({"guidance_scale": "high"}, "guidance_scale"),
        ({"generate_sound": "maybe"}, "generate_sound"),
        ({"colour": "red"}, "colour"),
        ({"extra_params": "{"}, "extra_params"),
        ({"extra": policy(first=-1)}, "cosmos3_mixed_precision"),
        ({"extra": {"action_mode": "policy", "domain_id": 99}, "upload": ("a.png", png())}, "domain_id"),
        ({"extra": {"action_mode": "policy", "domain_name": "av"}}, "input_reference"),
        ({"extra": {"scheduler": {"_class_name": "DDIMScheduler"}}}, "scheduler"),
        ({"upload": ("a.png", b"\x89PNG and no more")}, "input_reference"),
        ({"upload": ("a.mp4", b"#EXTM3U"), "num_frames": 9}, "input_reference"),
        ({"upload": ("a.mp4", mp4(5, (256, 128))), "num_frames": 9}, "input_reference"),
        ({"image_reference": '{"file_id": "1"}'}, "image_reference"),
        ({"image_reference": '{"image_url": "data:image/png;base64,A"}'}, "image_reference"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(server, fields, param):
    before = set(server.folder.iterdir())
    response = post(server, "", **fields)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (400, 400, "invalid_request_error")
    assert error["param"] == param and str(server.folder) not in error["message"]
    assert set(server.folder.iterdir()) == before


def test_only_allowed_folders_and_hosts_are_read(server, files, hosts):
    def by(location):
        return post(server, image_reference=json.dumps({"image_url": str(location)}))

    expected, private = post(server, upload=("a.png", png())).content, files / "private" / "frame.png"
    data = f"data:image/png;base64,{base64.b64encode(png()).decode()}"
    for location in (data, (files / "allowed" / "frame.png").as_uri(), f"http://{hosts[0].name}/a"):
        assert by(location).content == expected
    paths = (
        private,
        private.as_uri(),
        files / "allowed" / "link.png",
        files / "allowed" / ".." / "private" / "frame.png",
    )
    urls = (f"http://{hosts[1].name}/", f"http://{hosts[0].name}/away", f"http://{hosts[0].name}@{hosts[1].name}/")
    assert all("--allowed-" in by(location).json()["error"]["message"] for location in (*paths, *urls))
    assert hosts[1].visits == 0
    for name in "vision_path lora_path prompt_path negative_prompt_file defaults_file action_path sound_path".split():
        assert post(server, extra={name: str(private)}).json()["error"]["param"] == name
    for hint in (str(private), {"control_path": str(private)}):
        assert "--allowed-" in post(server, extra={"depth": hint}).json()["error"]["message"]


def test_the_key_the_origin_and_the_size_guard_every_route(server):
    assert httpx.get(f"{server.url}/health").json() == {"status": "healthy"}
    for path in ("/", "/metrics", "/v1/models", "/v1/videos", "/nowhere"):
        for headers in ({}, {"Authorization": "Bearer sesam"}):
            assert httpx.get(server.url + path, headers=headers).status_code == 401
    assert httpx.get(server.url, auth=("", "sesame")).status_code == 200
    assert server.http.get("/nowhere").json()["error"]["code"] == 404
    assert server.http.get("/v1/videos?limit=101").json()["error"]["param"] == "limit"
    assert server.http.get("/v1/models", headers={"Origin": "null"}).status_code == 403
    for content in (b" " * (2**20 + 1), iter([b" " * 2**20, b" "])):  # With a declared length, and without.
        assert server.http.post("/v1/images/generations", content=content).status_code == 413


def test_without_a_key_loopback_answers_to_no_other_name(server, checkpoints, tmp_path):
    def status(server, host):
        return server.http.get("/v1/videos", headers={"Host": host}).status_code

    with serving(checkpoints() / "fp8", tmp_path) as keyless:
        assert {status(keyless, host) for host in ("localhost", "LOCALHOST:80", "127.0.0.1:80", "[::1]:80")} == {200}
        assert {status(keyless, host) for host in ("a.test", "localhost.test:80", "127.0.0.1.test")} == {403}
    assert status(server, "a.test") == 200


def test_guardrails_can_be_declined_and_a_blocked_video_fails_its_job(server):
    assert post(server, prompt="forbidden", extra={"guardrails": False}).status_code == 200
    job = server.openai.videos.create_and_poll(prompt="x", extra_body=SMALL | {"num_frames": 13})
    assert job.status == "failed" and "guardrail" in job.error.message
    assert server.http.get(f"/v1/videos/{job.id}/content").status_code == 422


def test_a_full_queue_says_when_to_retry_and_deleting_frees_it(server):
    jobs = [post(server, "", **ENDLESS).json()["id"] for _ in range(3)]
    refused = post(server)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "2")
    eventually(lambda: server.http.get(f"/v1/videos/{jobs[0]}").json()["status"] == "in_progress")
    assert server.http.get(f"/v1/videos/{jobs[0]}/content").status_code == 404
    for id in jobs:
        server.openai.videos.delete(id)
    eventually(lambda: server.engine.stats()["memory_reserved_bytes"] == server.engine.stats()["requests_waiting"] == 0)
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = {(s.name, s.labels.get("status")): s.value for family in families for s in family.samples}
    assert samples["cosmos3_requests_cancelled_total", None] >= 3 and samples["cosmos3_http_seconds_count", "429"] == 1


def test_a_disconnect_cancels_a_synchronous_request(server):
    before = server.engine.stats()
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    headers = {"Authorization": "Bearer sesame", "Content-Type": "application/json"}
    connection.request("POST", "/v1/videos/sync", json.dumps(ENDLESS), headers)
    eventually(lambda: server.engine.stats()["requests_running"])
    connection.close()
    eventually(lambda: not server.engine.stats()["requests_running"])
    eventually(lambda: server.engine.stats()["requests_cancelled_total"] == before["requests_cancelled_total"] + 1)


def test_a_request_times_out_and_a_job_expires(checkpoints, tmp_path):
    with serving(checkpoints() / "dense", tmp_path, timeout=0.01, keep_seconds=0.05) as server:
        late = post(server, **ENDLESS)
        assert (late.status_code, late.headers["X-Should-Retry"]) == (504, "false")
        assert "cosmos3 quantize" in post(server, extra=policy()).json()["error"]["message"]
        id = post(server, "").json()["id"]
        eventually(lambda: not (tmp_path / id).exists())
        assert server.http.get(f"/v1/videos/{id}").status_code == 404
        assert server.engine.stats()["requests_finished_total"] == 1


def test_openpis_client_in_both_dialects(checkpoints, tmp_path):
    openpi = pytest.importorskip("openpi_client.websocket_client_policy")
    from websockets.exceptions import InvalidStatus

    path, small = checkpoints() / "dense", parse_source({"image_size": 256, "action_chunk_size": 4}, "test")
    model, observation = load_model(path), OBSERVATION | {"seed": np.int64(3)}
    state = loop.prepare(model, *observe(observation, model.checkpoint, small))
    while not state.done:
        loop.step(model, [state])
    expected = Droid.actions(state.request, loop.finish(model, state).action.numpy())
    with serving(path, tmp_path, api_key="sesame", defaults=small) as server:
        url = server.url.replace("http", "ws")
        with pytest.raises(InvalidStatus, match="401"):
            openpi.WebsocketClientPolicy(url)
        nvidia = openpi.WebsocketClientPolicy("127.0.0.1", int(url.rpartition(":")[2]), api_key="sesame")
        with pytest.raises(RuntimeError, match="joint_position has shape"):
            nvidia.infer(observation | {"observation/joint_position": np.zeros(6)})
        with pytest.raises(RuntimeError, match="not numbers"):
            nvidia.infer({"a": {b"__ndarray__": True, b"data": bytes(8), b"dtype": "O", b"shape": [1]}})
        np.testing.assert_allclose(nvidia.infer(observation)["action"], expected, atol=1e-4)
        omni = openpi.WebsocketClientPolicy(f"{url}/v1/realtime/robot/openpi", api_key="sesame")
        assert omni.get_server_metadata()["model"] == "tiny"
        assert omni.infer({"endpoint": "reset"}) == {"status": "reset successful"}
        assert omni.infer({"prompt": "x"})["type"] == "error"
        actions = omni.infer(observation | {"endpoint": "infer", "session_id": "a"})
        assert (actions.dtype, actions.shape) == (np.float32, (4, 8)) and np.allclose(actions, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--limit", "step=5"], "Did you mean 'steps'"),
        (["--lora-dir", "missing"], "no such folder"),
        (["--api-key", ""], "empty"),
        (["--api-key", " "], "empty"),
        (["--set", "cosmos3_mixed_precision.first_steps=1"], "cosmos3 quantize"),
        (["--port", "70000"], "Cannot listen"),
    ],
)
def test_bad_flags_stop_it_before_it_starts(checkpoints, cli, flags, message):
    finished = cli("serve", "--model", checkpoints() / "dense", *flags)
    assert finished.code == 2 and message in finished.err
