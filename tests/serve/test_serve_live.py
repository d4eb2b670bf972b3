"""The live socket, on a loopback server with a real client."""

import asyncio
import base64
import dataclasses
import gc
import socket
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import msgpack
import msgspec
import numpy as np
import psutil
import pytest
import uvicorn
from engine_rig import eventually, png, serving
from PIL import Image
from sglang_oracle import definitions
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from cosmos3.serve.live import LiveSession
from cosmos3.serve.service import Limits

PATH, PATIENCE = "/v1/realtime_video/generate", 60  # The bound only keeps a failure from hanging.
PROMPT, RIGHT = "A red ball.", [1.0, 0.0]
ROWS = np.random.default_rng(0).uniform(-1, 1, (12, 2)).tolist()


class Client:
    def __init__(self, connection):
        self.connection = connection

    def send(self, **message):
        self.connection.send(msgpack.packb(message))
        return self

    def init(self, **fields):
        return self.send(**{"type": "init", "prompt": PROMPT, "lock_step": True} | fields)

    def act(self, payload, kind="action", **fields):
        return self.send(type="event", kind=kind, payload=payload, **fields)

    def receive(self, kind):
        message = msgpack.unpackb(self.connection.recv(PATIENCE))
        if message["type"] == "frame_batch_header":
            message |= {"type": "frame_batch", "payload": self.connection.recv(PATIENCE)}
        assert message["type"] == kind, message.get("content")
        return message

    def batch(self):
        self.header = header = self.receive("frame_batch")
        return np.frombuffer(header["payload"], np.uint8).reshape(-1, header["height"], header["width"], 3)

    def chunks(self, count=1):
        frames = []
        for _ in range(count):
            frames.append(self.batch())
            self.stats = self.receive("chunk_stats")
        return np.concatenate(frames)

    def error(self):
        return self.receive("error")["content"]

    def close_code(self):
        with pytest.raises(ConnectionClosed) as closed:
            self.connection.recv(PATIENCE)
        return closed.value.rcvd.code


class Checker:
    blocks_frames = False

    def check_text_safety(self, prompt):
        return "forbidden" not in prompt

    def check_video_safety(self, frames):
        return None if self.blocks_frames else frames


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("allowed")).joinpath("start.png").write_bytes(png(size=(64, 64)))
    settings = {"checker": (checker := Checker()), "limits": Limits(sessions=3), "allowed_folders": (folder,)}
    with serving("tiny-sim", tmp_path_factory.mktemp("jobs"), **settings) as server:
        server.checker, server.image = checker, folder / "start.png"
        yield server


@pytest.fixture
def dial():
    with ExitStack() as stack:
        yield lambda server, **options: Client(
            stack.enter_context(connect(server.url.replace("http", "ws") + PATH, close_timeout=0.1, **options))
        )


@pytest.fixture(scope="module")
def pipe(load):
    return load("tiny-sim")


def test_python_a_fork_and_lock_step_give_the_same_frames(server, dial, pipe):
    rollout = pipe.rollout(PROMPT, image=Image.open(server.image), seed=7)
    first, early = rollout.frame, rollout.step(ROWS[:6])
    forked, late = rollout.fork().step(ROWS[6:], "A blue square."), rollout.step(ROWS[6:], "A blue square.")
    assert np.array_equal(forked, late)

    client = dial(server).init(first_frame=server.image.read_bytes(), seed=7, max_chunks=3)
    assert np.array_equal(client.batch(), first[None])
    assert (client.header["chunk_shape"], client.header["is_final_frame_batch"]) == ([4, 2], False)
    for row in ROWS[:6]:
        client.act(row)
    client.act("A blue square.", "prompt").act(ROWS[6:], event_id=9)
    assert np.array_equal(client.chunks(3), np.concatenate([early, late]))
    assert (client.stats["chunk_index"], client.stats["event_id"], client.close_code()) == (2, 9, 1000)


def test_sglangs_client_plays_a_script_and_then_rests(server, pipe):
    names = "RealtimeChunkStats RealtimeCollectionResult build_realtime_event_payload parse_realtime_chunk_stats"
    names += " decode_realtime_raw_rgb_frames collect_realtime_output build_realtime_init_payload"
    scope = {"asyncio": asyncio, "time": time, "msgspec": msgspec, "pytest": pytest, "np": np}
    scope |= {"dataclass": dataclasses.dataclass, "_REALTIME_WS_TIMEOUT_SECS": PATIENCE}
    scope |= {"RAW_RGB_CONTENT_TYPE": "application/x-raw-rgb"}
    theirs = definitions("test/server/realtime_consistency.py", *names.split(), **scope)
    extras = {"max_chunks": 3, "condition_inputs": {"domain_name": "pusht", "action_rows": ROWS[:6]}}
    sampling = SimpleNamespace(
        prompt=PROMPT, seconds=4, fps=12, num_frames=9, realtime_output_format="raw", extras=extras
    )
    init = theirs.build_realtime_init_payload(
        model_path="tiny", sampling_params=sampling, output_size="64x64", first_frame=str(server.image)
    )
    url = server.url.replace("http", "ws") + PATH
    got = asyncio.run(
        theirs.collect_realtime_output(ws_url=url, init_payload=init, events=[], num_chunks=3, require_chunk_stats=True)
    )
    rollout = pipe.rollout(PROMPT, image=Image.open(server.image), seed=42, height=64, width=64)
    assert np.array_equal(got.frames, [rollout.frame, *rollout.step(ROWS[:6] + [[0, 0]] * 6)])
    assert [stats.num_frames for stats in got.chunk_stats] == [5, 4, 4]


def test_a_paced_session_runs_unasked_and_follows_a_held_row(server, dial, pipe):
    client = dial(server).init(lock_step=False, realtime_output_pacing=True, num_frames=9)
    frames = [client.chunks()]
    client.act({"mode": "state", "transitions": [{"actions": RIGHT, "client_ts_ms": 5}]}, event_id=1)
    assert client.stats["warnings"] == ["num_frames has no effect: max_chunks sets the length."]
    while client.stats["event_id"] != 1:
        frames.append(client.chunks())
    resting = len(frames) - 1
    frames.append(client.chunks())
    client.connection.close()
    expected = pipe.rollout(PROMPT, seed=42).step([[0, 0]] * 4 * resting + [RIGHT] * 8)
    assert np.array_equal(np.concatenate(frames)[1:], expected)


def test_a_bad_init_is_named_and_another_may_follow(server, dial, tmp_path):
    (outside := tmp_path / "outside.png").write_bytes(png())
    client = dial(server)
    for fields, message in (
        ({"type": "event"}, "type is 'event'"),
        ({"prompt": None}, "prompt is missing"),
        ({"prompt": "forbidden"}, "the guardrail blocked this prompt"),
        ({"max_chunks": 0}, "max_chunks is 0"),
        ({"realtime_output_format": "png"}, "realtime_output_format is 'png'"),
        ({"sead": 1}, "unknown field 'sead'. Did you mean 'seed'?"),
        ({"seed": b"x"}, "seed"),
        ({"a" * 2**17: 1}, "The message has a key of more than 65,536"),
        ({"seed": bytes(2**23)}, "The message is over the limit"),
        ({"size": "4096x4096"}, "size asks for 16,777,216 pixels"),
        ({"window_frames": 1000}, "window_frames is 1000"),
        ({"condition_inputs": {"domain_name": "av"}}, "domain_name is 'av'"),
        ({"condition_inputs": {"action_rows": [[1]]}}, "condition_inputs.action_rows: row 0 has 1 values"),
        ({"first_frame": b"no picture"}, "first_frame"),
        ({"first_frame": str(outside)}, "first_frame is a path outside"),
        ({"first_frame": outside.as_uri()}, "first_frame is a path outside"),
        ({"first_frame": f"{server.url}/health"}, "first_frame is on a host that is not in"),
        ({"vision_path": str(outside)}, "vision_path is not accepted"),
        ({"input_reference": str(server.image)}, "input_reference is not taken"),
    ):
        assert client.init(**fields).error()[: len(message)] == message
    for message in ("text", b"\xc1", msgpack.packb([])):
        client.connection.send(message)
        assert "not a map in binary msgpack" in client.error()
    large = base64.b64encode(png().ljust(2**23)).decode()
    assert len(client.init(first_frame=f"data:image/png;base64,{large}").batch()) == 1


def test_errors_leave_the_session_as_it_was(server, dial, pipe, monkeypatch):
    (client := dial(server).init()).batch()
    client.act(ROWS[:2])
    for payload, kind, message in (
        ([1, 2, 3], "action", "payload: row 0 has 3 values, but must have 2."),
        ([RIGHT, [float("nan"), 0]], "action", "payload: row 1 holds something other than finite numbers."),
        ([RIGHT, 1], "action", "payload must be a list of rows"),
        ([], "action", "payload has 0 rows"),
        ([RIGHT] * 4095, "action", "payload would leave 4097 rows waiting"),
        ({"mode": "state", "transitions": []}, "action", "payload holds states"),
        (3, "prompt", "payload is 3"),
        (RIGHT, "camera", "kind is 'camera'"),
    ):
        error = client.act(payload, kind, event_id=5).receive("error")
        assert error["content"].startswith(message) and error["event_id"] == 5
    assert client.init().error().startswith("type is 'init'")
    assert client.act(bytes(2**23)).error().startswith("The message is over the limit")
    assert "blocked this prompt" in client.act("forbidden", "prompt").act(ROWS[2:4]).error()
    frames = client.chunks()
    with monkeypatch.context() as patch:
        patch.setattr(server.checker, "blocks_frames", True)
        assert "blocked the generated video" in client.act([RIGHT] * 6).error()
    frames = np.concatenate([frames, client.act(ROWS[4:8]).chunks()])
    assert np.array_equal(frames, pipe.rollout(PROMPT, seed=42).step(ROWS[:8]))
    assert client.stats["chunk_index"] == 1


def test_blocked_frames_end_a_free_running_session(server, dial, monkeypatch):
    (client := dial(server).init(lock_step=False, realtime_output_pacing=True)).chunks()
    monkeypatch.setattr(server.checker, "blocks_frames", True)
    while (message := msgpack.unpackb(client.connection.recv(PATIENCE)))["type"] != "error":
        pass
    assert "blocked the generated video" in message["content"] and client.close_code() == 1011


def test_sessions_share_the_model_up_to_the_limit(server, dial, pipe, monkeypatch):
    clients = [dial(server).init(seed=seed) for seed in range(3)]
    for client in clients:
        client.batch()
    with monkeypatch.context() as patch:
        patch.setattr("cosmos3.serve.live.PLACE_SECONDS", 0.01)
        late = dial(server).init()
        assert (late.error(), late.close_code()) == ("The server is at its limit of 3 live sessions.", 1008)
    for seed, client in enumerate(clients):
        client.act(ROWS[4 * seed :][:4])
    for seed, client in enumerate(clients):
        alone = pipe.rollout(PROMPT, seed=seed).step(ROWS[4 * seed :][:4])
        assert np.abs(client.chunks() - alone.astype(int)).max() <= 1  # Shared passes add in another order.
    clients[0].act([RIGHT] * 4096).connection.socket.shutdown(socket.SHUT_RDWR)
    dial(server).init(max_chunks=1).batch()


def test_other_origins_and_wrong_keys_are_refused(dial, tmp_path):
    with serving("tiny-world", tmp_path, api_key="sesame") as server:
        offer = ["cosmos3", f"key.{b'sesame'.hex()}"]
        for options, status in (
            ({}, 401),
            ({"subprotocols": ["cosmos3", "key.00"]}, 401),
            ({"subprotocols": offer, "origin": "http://elsewhere.invalid"}, 403),
        ):
            with pytest.raises(InvalidStatus) as refusal:
                dial(server, **options)
            assert refusal.value.response.status_code == status
        client = dial(server, subprotocols=offer)
        assert client.connection.subprotocol == "cosmos3"

        assert not server.http.get("/v1/models/tiny").json()["playable"]
        assert client.init(lock_step=False).error().startswith("lock_step must be true")
        fields = {"domain_name": "pusht", "action_chunk_size": 4, "num_inference_steps": 201, "image_size": 256}
        assert client.init(**fields).error().startswith("first_frame is missing")
        assert client.init(first_frame=png(), **fields).error().startswith("num_inference_steps asks for 201")
        client.init(first_frame=png(), **fields | {"num_inference_steps": 1}).batch()
        assert client.act(ROWS[:4]).chunks().shape == (4, 32, 48, 3)


def test_silent_and_stalled_clients_are_dropped(dial, tmp_path):
    limits, listening = Limits(idle_seconds=1, sessions=2), socket.create_server(("127.0.0.1", 0))
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Or the kernel would hold a hundred chunks.
    address = listening.getsockname()
    with serving("tiny-sim", tmp_path, limits=limits, listener=listening) as server:
        engine = server.engine
        mute, thinking = dial(server), dial(server).init()
        (narrow := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        narrow.connect(address)
        dial(server, sock=narrow, max_queue=1).init(lock_step=False)  # It never reads.
        assert (mute.error(), mute.close_code()) == ("No init came for 1 s.", 1008)
        thinking.batch()
        assert (thinking.error(), thinking.close_code()) == ("No action came for 1 s.", 1008)
        eventually(lambda: not any(c.raddr and c.laddr == address for c in psutil.Process().net_connections()))
        eventually(lambda: engine.stats()["memory_rollouts_bytes"] == 0)
        assert engine.stats()["requests_finished_total"] < 16


@pytest.mark.parametrize("ending", ["leaves", "leaves in a step", "is done"])
def test_a_session_holds_no_photo_and_is_freed_without_the_garbage_collector(server, dial, ending):
    def alive():
        return [each for each in gc.get_objects() if type(each) is LiveSession or is_photo(each)]

    def is_photo(value):
        return issubclass(type(value), Image.Image) and value.size == (1536, 1024)

    photo = png(size=(1536, 1024))
    eventually(lambda: gc.collect() >= 0 and not alive())
    gc.disable()
    try:
        client = dial(server).init(first_frame=photo, size="64x64", max_chunks=1 if ending == "is done" else None)
        client.batch()
        assert [type(each) for each in alive()] == [LiveSession]
        if ending != "leaves":
            client.act([RIGHT] * 400).chunks()
        client.connection.close()
        eventually(lambda: not alive() and server.engine.stats()["memory_rollouts_bytes"] == 0)
    finally:
        gc.enable()


def test_a_steady_slow_reader_stays_and_lags_little(dial, tmp_path, monkeypatch):
    monkeypatch.setattr(uvicorn, "Config", partial(uvicorn.Config, ws_ping_interval=0.05, ws_ping_timeout=0.01))
    with serving("tiny-sim", tmp_path) as server:
        # Room for one of loopback's segments: with less, TCP itself can stall.
        (narrow := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        narrow.connect(("127.0.0.1", server.http.base_url.port))
        client = dial(server, sock=narrow, max_queue=1).init(lock_step=False)
        client.chunks()

        def has_stalled():
            before = server.engine.stats()
            time.sleep(0.3)
            return server.engine.stats() == before and not before["requests_running"] and before

        made = eventually(has_stalled)["requests_finished_total"]
        assert made < 16  # The kernel could take a hundred.
        client.chunks(made + 1)
        narrow.shutdown(socket.SHUT_RDWR)
        narrow.close()
