"""The policy service over its three protocols. tests/request/test_framework.py runs NVIDIA's own clients against it."""

import base64
import io
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engine_rig import mp4, picture, png, serving
from episodes import observe
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from sglang_oracle import definitions
from websockets.sync.client import connect

from cosmos3.errors import Cosmos3Warning, InputError
from cosmos3.model import generator
from cosmos3.pipelines import loop, solver
from cosmos3.pipelines.observations import as_bytes
from cosmos3.request.sources import parse_source
from cosmos3.serve.robot import pack, unpack
from training.scenes import Scene, push, render

STAGES = {"read", "wait", "prepare", "denoise", "decode", "infer"}
STATISTICS = {"global": {"q01": [-1] * 10, "q99": [1] * 10}, "global_raw": {"q01": [100] * 10, "q99": [104] * 10}}
LIBERO = {"domain_name": "libero", "action_chunk_size": 4, "num_inference_steps": 2}
SMALL = {"height": 32, "width": 48}


def item(seed=0, **fields):
    image = base64.b64encode(png(seed, (64, 32))).decode()
    return {"image": image, "prompt": "Lift it", "domain_name": "libero", "image_size": 32} | fields


def seen(position):
    return (render(Scene("red", "ball", position[None]))[0].permute(1, 2, 0) * 255).round().byte().numpy()


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with serving("tiny-world", tmp_path_factory.mktemp("jobs")) as server:
        yield server


@pytest.fixture(scope="module")
def libero(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("libero")
    (folder / "stats.json").write_text(json.dumps(STATISTICS))
    defaults = parse_source(LIBERO | {"action_stats_path": "stats.json"}, "test", folder)
    with serving(checkpoints() / "dense", folder / "jobs", defaults=defaults) as server:
        yield server


def ask(server, *messages, path=""):
    """The greeting, and the reply to each."""
    with connect(server.url.replace("http", "ws") + path) as socket:
        replies = [socket.recv()]
        for message in messages:
            socket.send(pack(message))
            replies.append(socket.recv())
    return [reply if isinstance(reply, str) else unpack(reply) for reply in replies]


@pytest.mark.parametrize(("way", "start", "step"), [("right", (13, 30), (1, 0)), ("up", (32, 50), (0, -1))])
def test_tiny_world_steers_its_shape_over_the_socket(world, way, start, step):
    position = first = torch.tensor(start).float()
    for _ in range(2):
        observation = {"prompt": f"A red ball moves {way}.", "observation/image": seen(position)}
        about, reply = ask(world, observation)
        position = push(position, torch.from_numpy(reply["action"][:8]))[-1]
    moved, step = position - first, torch.tensor(step).float()
    assert moved @ step > 20 and moved @ step > 0.95 * moved.norm()
    assert (about["domain_name"], about["action_chunk_size"], about["raw_action_dim"]) == ("pusht", 16, 2)
    assert reply["server_timing"].keys() == {f"{stage}_ms" for stage in STAGES} and not reply["warnings"]


def test_tiny_world_steers_over_the_other_protocols(world):
    Image.fromarray(seen(torch.tensor([50.0, 30.0]))).save(file := io.BytesIO(), "PNG")
    image, prompt = base64.b64encode(file.getvalue()).decode(), "A red ball moves left."
    nvidia = world.http.post("/predict", json=item(image=image, prompt=prompt, domain_name="pusht", image_size=64))
    body = {"input": {"task": prompt, "image": {"b64_json": image}}, "parameters": {"num_inference_steps": 8}}
    sglang = world.http.post("/v1/actions/generations", json=body)
    for rows in (nvidia.json()["action"], sglang.json()["data"][0]["action"]["values"]):
        across, down = np.mean(rows[:8], axis=0)
        assert across < -0.25 and abs(down) < 0.15


def test_cameras_are_joined_and_actions_are_raw_as_over_http(libero):
    image = np.asarray(picture(0, (64, 32)))
    cameras = {"observation/agentview_image": image[:, :32], "observation/wrist_image": image[:, 32:] / 255}
    _, reply = ask(libero, {"prompt": "Lift it", "seed": 0} | cameras)
    posted = libero.http.post("/predict", json=item()).json()
    assert np.allclose(reply["action"], posted["action"]) and posted["video"] == []
    assert reply["action"].shape == (4, 10) and abs(reply["action"].mean() - 102) < 10
    assert libero.http.post("/", json=item(state=[102] * 10)).json()["action"] != posted["action"]
    info = libero.http.get("/info").json()
    assert (info["num_steps"], info["fps"], info["raw_action_dim"]) == (2, 20, 10)
    assert info["action_stats_path"] == "stats.json"


def test_bad_observations_name_their_cause(libero):
    view = np.zeros((32, 32, 3), np.uint8)
    cases = {
        "each camera: observation/agentview_image, observation/wrist_image": {},
        "observation/wrist_image is missing": {"agentview_image": view},
        "32 and 16 pixels high": {"agentview_image": view, "wrist_image": view[:16]},
        "observation/state has 8 values. Give one row of 10": {"image": view, "state": np.zeros(8)},
        "over the limit of 9,437,184 pixels": {"image": np.zeros((2305, 4096, 3), np.uint8)},
        "holds float64 from -1": {"image": view - 1.0},
    }
    messages = [{"prompt": "x"} | {f"observation/{k}": v for k, v in case.items()} for case in cases.values()]
    for expected, reply in zip(cases, ask(libero, *messages)[1:], strict=True):
        assert expected in reply


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "AAAA"}, "image"),
        ({"image": None}, "image is missing"),
        ({"image_size": "256"}, "image_size is '256'"),
        ({"image_size": 2048}, "over the limit"),
        ({"domain_name": "umi"}, "this server is set to 'libero'"),
        ({"state": [0] * 3}, "has 3 values"),
    ],
)
def test_a_failed_prediction_is_a_200_with_its_cause(libero, change, message):
    reply = libero.http.post("/predict", json=item(**change))
    assert (reply.status_code, reply.json()["action"]) == (200, []) and message in reply.json()["error"]
    batch = libero.http.post("/predict_batch", json={"items": [item(), item(**change)]}).json()
    assert batch["actions"] == [] and batch["error"].startswith("items.1: ") and "/tmp" not in batch["error"]


def test_bodies_that_are_not_requests(libero):
    assert libero.http.post("/predict", content="{}").status_code == 415
    assert libero.http.post("/predict", content="{", headers={"Content-Type": "application/json"}).status_code == 400
    for items in ([], [{}] * 65, "a"):
        assert "1 to 64" in libero.http.post("/predict_batch", json={"items": items}).json()["error"]


def test_a_batch_equals_its_items_and_decodes_nothing(libero, monkeypatch):
    alone = [libero.http.post("/predict", json=item(seed, return_video=True)).json() for seed in range(5)]
    assert [Image.open(io.BytesIO(base64.b64decode(frame))).size for frame in alone[0]["video"]] == [(64, 32)] * 5
    sizes, step = [], loop.step
    monkeypatch.setattr(libero.engine.model.video, "decode", None)
    monkeypatch.setattr(libero.engine.model.video, "encode", None)  # They are encoded together.
    monkeypatch.setattr(loop, "step", lambda model, states: sizes.append(len(states)) or step(model, states))
    batch = libero.http.post("/predict_batch", json={"items": [item(seed) for seed in range(5)]}).json()
    assert np.allclose(batch["actions"], [reply["action"] for reply in alone], atol=1e-3) and sizes == [5, 5]
    families = text_string_to_metric_families(libero.http.get("/metrics").text)
    [seconds] = [family for family in families if family.name == "cosmos3_policy_seconds"]
    assert {sample.labels["stage"] for sample in seconds.samples} == STAGES


def test_pictures_that_cannot_be_encoded_together_are_encoded_alone(libero, monkeypatch):
    body = {"items": [item(seed) for seed in range(2)]}
    expected = libero.http.post("/predict_batch", json=body).json()["actions"]
    monkeypatch.setattr(libero.engine.model.video, "encode_images", None)
    assert np.allclose(libero.http.post("/predict_batch", json=body).json()["actions"], expected, atol=1e-3)


@pytest.mark.parametrize("keeps_video", [True, False])
def test_like_requests_run_as_one_batch_and_a_broken_one_fails_alone(checkpoints, load, monkeypatch, keeps_video):
    model = load(checkpoints() / "dense").engine.model
    given = parse_source(LIBERO | {"guidance_scale": 1, "action_canvas": "size"} | SMALL, "test")

    def prepare(seed):
        observation = {
            "prompt": "Go",
            "seed": seed,
            "observation/image": picture(seed),
            "observation/state": [seed] * 10,
        }
        return replace(loop.prepare(model, *observe(observation, model.checkpoint, given)), keeps_video=keeps_video)

    def run(states):
        for _ in range(2):
            loop.step(model, states)
        return states

    alone = [run([prepare(seed)])[0] for seed in range(5)]
    broken = prepare(5)
    broken.streams[0].latents[:, :, 0] = torch.nan
    monkeypatch.setattr(generator, "attend_branch", None)
    *together, _ = run([*map(prepare, range(5)), broken])
    assert "not finite" in str(broken.error)
    for ours, expected in zip(together, alone, strict=True):
        assert ours.error is None
        for stream, other in zip(ours.streams, expected.streams, strict=True):
            torch.testing.assert_close(stream.latents, other.latents, atol=1e-4, rtol=0)


def test_a_checkpoint_describes_its_own_robot(editable, load):
    robot = {"domain_name": "mine", "domain_id": 3, "raw_action_dim": 3, "num_inference_steps": 1, "num_frames": 9}
    robot |= {"observation_cameras": ["left", "right"], "observation_state": ["arm", "hand"], "action_chunk_size": 4}
    path = editable("dense")
    (path / "cosmos3_defaults.json").write_text(json.dumps({"format_version": 1, "defaults": robot}))
    view, rollout = np.asarray(picture()), load(path).rollout("Lift it", seed=0)
    sensors = {"left": view, "right": view, "arm": [1, 2], "hand": 3}
    assert rollout.act({f"observation/{name}": value for name, value in sensors.items()}).shape == (4, 3)
    assert (rollout.record["action_state"], rollout.record["width"]) == ([[1, 2, 3]], 96)


def test_a_schedule_without_a_native_step_is_pointed_out_once(checkpoints, load, recwarn):
    pipe, robot = load(checkpoints() / "fp8"), {"domain_name": "av", "action_chunk_size": 4, "num_inference_steps": 4}
    rollout = pipe.rollout("Go", **robot, **SMALL, action_canvas="size")
    with pytest.warns(Cosmos3Warning, match="3/3 schedule leaves no native step.* first_steps 1 and last_steps 1"):
        rollout.act(picture())
    rollout.act(picture())
    schedule = {"cosmos3_mixed_precision": {"first_steps": 1, "last_steps": 1}}
    advised = pipe.rollout("Go", **robot, **SMALL, **schedule, action_canvas="size")
    advised.act(picture())
    assert advised.record["precision_trace"].count("W8A8") == 2
    assert not [warning for warning in recwarn if "native step" in str(warning.message)]


@pytest.mark.parametrize(
    ("weights", "fields", "skips"),
    [
        ("dense", {"guidance_scale": 1}, True),
        ("fp8", {"cosmos3_mixed_precision": {"first_steps": 0, "last_steps": 0}}, True),  # Its branches are paired.
        ("dense", {"normalize_cfg": True}, False),
    ],
)
def test_the_last_block_skips_a_video_that_nothing_reads(checkpoints, load, monkeypatch, weights, fields, skips):
    model = load(checkpoints() / weights).engine.model
    given = parse_source(LIBERO | {"guidance_scale": 3, "action_canvas": "size"} | SMALL | fields, "test")
    jobs = [observe({"prompt": "Go", "observation/image": picture(seed)}, model.checkpoint, given) for seed in range(3)]
    rows, after_attention = [], model.generator.after_attention
    monkeypatch.setattr(model.generator, "after_attention", lambda *a: rows.append(len(a[1])) or after_attention(*a))

    def run(keeps):
        rows.clear()
        states = [replace(loop.prepare(model, *job), keeps_video=keep) for job, keep in zip(jobs, keeps, strict=True)]
        while not states[0].done:
            loop.step(model, states)
        return [loop.finish(model, state) for state in states], sum(rows)

    (whole, all_rows), (mixed, fewer_rows) = run([True] * 3), run([False, True, False])
    assert all(torch.allclose(a.action, b.action, atol=1e-4) for a, b in zip(whole, mixed, strict=True))
    assert torch.allclose(whole[1].latents, mixed[1].latents, atol=1e-4)
    video_tokens = 2 * 1 * 2
    assert all_rows - fewer_rows == skips * 2 * jobs[0][0].num_branches * video_tokens


def test_noise_that_is_drawn_ahead_is_not_drawn_again(libero):
    model = libero.engine.model
    observation = {"prompt": "Go", "observation/image": picture(), "seed": 77}
    request, inputs = observe(observation, model.checkpoint, parse_source(LIBERO, "test"))
    solver.draw_ahead(model.checkpoint, request, 77)
    misses = solver._numpy_noise.cache_info().misses
    video, _ = loop.prepare(model, request, inputs).streams
    assert solver._numpy_noise.cache_info().misses <= misses + 1  # The actions' is small.
    expected = np.random.RandomState(77).standard_normal(video.latents.shape)
    assert np.allclose(video.latents[:, :, 1:], expected[:, :, 1:])


def generate(server, observation, **parameters):
    body = {"input": {"task": "Lift it", "observation": observation}, "parameters": SMALL | parameters}
    return server.http.post("/v1/actions/generations", json=body)


def test_sglangs_forms_of_an_image_are_one_image(libero):
    array, encoded = np.asarray(picture()), {"b64_json": base64.b64encode(png()).decode()}
    flat = {"values": array.ravel().tolist(), "dtype": "uint8", "shape": array.shape}
    batch = generate(libero, {"image": [encoded, flat, array.tolist(), (array / 255).tolist()]}).json()
    chunks = [entry["action"]["values"] for entry in batch["data"]]
    chunks += [generate(libero, {"image": array.tolist()}).json()["data"][0]["action"]["values"]]
    form = libero.http.post(
        "/v1/actions/generations", data={"prompt": "Lift it", "num_frames": 5} | SMALL, files={"input_reference": png()}
    )
    chunks += [form.json()["data"][0]["action"]["values"]]
    body = {"input": {"task": "Lift it", "image": array[None]}, "parameters": SMALL}
    about, reply, refusal = ask(libero, body, {"input": {}}, path="/v1/actions/realtime")
    chunks += [reply["data"][0]["action"]["values"]]
    raw = pack(body | {"runtime": {"response_format": "raw"}})
    packed = libero.http.post("/v1/actions/generations", content=raw, headers={"Content-Type": "application/msgpack"})
    chunks += [unpack(packed.content)["actions"]]
    assert np.shape(chunks) == (8, 4, 10) and np.allclose(chunks, chunks[0], atol=1e-3)
    assert about == libero.http.get("/v1/actions/metadata").json() and about["output"]["action_horizon"] == 4
    assert "must hold one observation" in refusal["error"]
    odd = [body | {"parameters": {name: array}} for name in ("action_mode", "domain_name", "seed")]
    assert all("error" in reply for reply in ask(libero, *odd, path="/v1/actions/realtime")[1:])


def test_a_long_array_of_images_is_refused_before_it_is_split(libero):
    body = {"input": {"task": "Lift it", "image": np.empty((2**62, 0, 1, 1), np.uint8)}}
    _, reply = ask(libero, body, path="/v1/actions/realtime")
    assert "1 to 64" in reply["error"]


def test_the_reply_is_sglangs_envelope(libero):
    video = f"data:video/mp4;base64,{base64.b64encode(mp4(5)).decode()}"
    ours = generate(libero, {"video": video}, action_mode="inverse_dynamics", raw_action_dim=10).json()
    scope = {"np": np, "time": SimpleNamespace(time=lambda: ours["created"]), "Cosmos3Config": int}
    theirs = definitions("runtime/entrypoints/action/protocol.py", "action_generation_response", **scope)
    output = {"actions": ours["data"][0]["action"]["values"], "request_id": ours["id"]}
    output |= {"action_mode": "inverse_dynamics", "domain_id": 5, "raw_action_dim": 10}
    server = SimpleNamespace(served_model_name="tiny", pipeline_config=SimpleNamespace(default_num_inference_steps=2))
    expected = theirs.action_generation_response(output, server)
    assert {key: ours[key] for key in expected} == expected and ours["usage"]["action_horizon"] == 4


@pytest.mark.parametrize(
    ("observation", "parameters", "message"),
    [
        ({"image": "frame.png"}, {}, "allowed-local-media-path"),
        ({"image": {"values": [0] * 5, "shape": [2, 2, 3]}}, {}, "do not fill its shape"),
        ({"image": [[[0, 0, 0]]]}, {"action_horizon": 6}, "multiple of 4"),
        ({"image": [[[0, 0, 0]]]}, {"action_mode": "forward_dynamics"}, "/v1/videos"),
        ({"image": [[[0, 0, 0]]]}, {"height": 4096, "width": 4096}, "limit"),
    ],
)
def test_sglangs_route_refuses_with_400(libero, observation, parameters, message):
    reply = generate(libero, observation, **parameters)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_a_long_text_among_numbers_is_refused_before_numpy_widens_them_all():
    observation = {"observation/image": [0] * 100_000 + ["a" * 10_000_000]}  # As text, they would take 4 TB.
    with pytest.raises(InputError, match="array of finite numbers"):
        as_bytes(observation, "image")
