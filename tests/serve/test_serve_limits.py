"""One client must not stall or fill the server: `cosmos3 serve` itself, with small limits and few files."""

import base64
import gc
import http.client
import json
import re
import resource
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import parse_qsl, urlencode
from urllib.request import urlopen

import httpx
import msgpack
import psutil
import pytest
from engine_rig import eventually, png, serving
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.server import ServerProtocol
from websockets.sync.client import connect

from cosmos3 import InputError
from cosmos3.checkpoint.shards import open_safetensors
from cosmos3.checkpoint.source import WEIGHTS_FILE
from cosmos3.serve import rendering
from cosmos3.serve.intake import url_fields
from cosmos3.serve.jobs import MAX_CRASHES, JobStore
from cosmos3.serve.server import Server
from cosmos3.serve.service import Limits

SMALL = {"prompt": "a cat", "size": "32x32", "num_frames": 5, "num_inference_steps": 2, "seed": 0}
ENDLESS = SMALL | {"size": "256x256", "num_frames": 101, "num_inference_steps": 200}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
ROUTES = ("videos", "videos/sync", "images/generations", "images/edits", "chat/completions", "completions")
FILES, QUEUE, MIB = 200, 4, 2**20
PATIENCE = 20  # Seconds. It only keeps a failure from hanging.


@pytest.fixture(scope="module", autouse=True)
def starting(checkpoints, tmp_path_factory):
    """The command loads while the first tests, which need only `strict`, wait for its limits."""
    folder, model = tmp_path_factory.mktemp("limits"), checkpoints() / "fp8"
    command = ["sh", "-c", f'ulimit -n {FILES} && exec "$@"', "sh", sys.executable, "-m", "cosmos3", "serve"]
    command += ["--model", model, "--port", "0", "--jobs-dir", folder, "--no-guardrails", "--max-queue", str(QUEUE)]
    command += ["--served-model-name", "tiny"]
    with (log := folder / "log").open("w") as file, subprocess.Popen(command, stderr=file) as child:
        yield child, log
        child.kill()


@pytest.fixture(scope="module")
def process(starting):
    child, log = starting
    [url] = eventually(lambda: re.findall(r"(http://\S+)\n", log.read_text()) or child.poll())
    with httpx.Client(base_url=url, timeout=PATIENCE, headers={"Connection": "close"}) as client:
        yield SimpleNamespace(url=url, http=client, log=log, folder=log.parent, child=psutil.Process(child.pid))


@pytest.fixture(scope="module")
def strict(checkpoints, tmp_path_factory):
    limits = Limits(idle_seconds=1, body_bytes=4 * MIB, upload_bytes=9 * MIB, socket_bytes=9 * MIB, connections=8)
    with serving(checkpoints() / "fp8", tmp_path_factory.mktemp("strict"), limits=limits) as server:
        server.http.headers["Connection"] = "close"
        yield server


@pytest.fixture
def dial():
    with ExitStack() as stack:

        def dial(server, sent=b""):
            address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
            (connection := stack.enter_context(socket.create_connection(address, PATIENCE))).sendall(sent)
            return connection

        yield dial


def head(route, length, *more):
    lines = [f"POST /v1/{route} HTTP/1.1", "Host: localhost", "Content-Type: application/json", *more]
    return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()


def invited(dial, server, length):
    """A connection whose headers the server has accepted, and whose body it waits for."""
    connection = dial(server, head("videos/sync", length, "Expect: 100-continue"))
    assert connection.recv(99).startswith(b"HTTP/1.1 100")
    return connection


def reply(connection):
    (response := http.client.HTTPResponse(connection)).begin()
    return response.status, response.read()


def padded(fields, size):
    return json.dumps(fields).encode().ljust(size)


def test_large_bodies_take_turns_in_memory(strict, monkeypatch):
    inside, seen, translate = [], [], rendering.translate

    def slowly(sent, uploads):
        inside.append(sent)
        time.sleep(0.2)
        seen.append(len(inside))
        inside.pop()
        return translate(sent, uploads)

    def post(_):
        return strict.http.post("/v1/videos/sync", json=SMALL | {"user": "a" * (5 * MIB // 2)}).status_code

    monkeypatch.setattr(rendering, "translate", slowly)
    with ThreadPoolExecutor(3) as clients:
        assert (list(clients.map(post, range(3))), seen) == ([200] * 3, [1] * 3)


def test_the_bytes_in_flight_are_bounded(strict, dial):
    uploads = [invited(dial, strict, 4 * MIB) for _ in range(3)]
    for connection in uploads:
        connection.sendall(b" " * (4 * MIB - 1))
    time.sleep(0.2)
    for connection in uploads:
        connection.sendall(b" ")
    assert sorted(reply(connection)[0] for connection in uploads) == [400, 400, 429]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text(), st.text()), max_size=4), st.sampled_from(["", "é %" * 9000]))
def test_a_form_is_read_as_urllib_reads_it(items, long):
    text = urlencode([*items, ("long", long)]) + "&&bare&odd=%zz=%"
    assert url_fields(text.encode()) == parse_qsl(text, keep_blank_values=True)


def test_a_client_that_falls_silent_or_trickles_is_dropped(strict, dial):
    silent, header, body = dial(strict), dial(strict, b"GET /"), dial(strict, head("videos", 999))
    with suppress(ConnectionError):
        for _ in range(15):  # Never silent for as long as the limit.
            time.sleep(0.1)
            body.sendall(b" ")
            header.sendall(b"a")
        pytest.fail("The header may trickle.")
    assert reply(body)[0] == 408 and silent.recv(1) == b""


def test_a_slow_upload_and_a_long_wait_are_not_idle(strict, dial):
    waiting = dial(strict, head("videos/sync", 999) + padded(ENDLESS, 999))
    upload, content = dial(strict, head("videos/sync", 5 * 2**15)), padded(SMALL, 5 * 2**15)
    for start in range(0, len(content), 2**13):  # It takes longer than `idle_seconds` in all.
        time.sleep(0.075)
        upload.sendall(content[start : start + 2**13])
    assert reply(upload)[0] == 200
    crowd = [dial(strict) for _ in range(12)]  # More than the limit, so the first of them make way.
    assert crowd[0].recv(1) == b""
    waiting.setblocking(False)
    with pytest.raises(BlockingIOError):
        waiting.recv(1)
    waiting.close()


def test_a_reply_that_nobody_reads_is_dropped(strict, dial):
    id = strict.http.post("/v1/videos", json=SMALL).json()["id"]
    eventually(lambda: strict.http.get(f"/v1/videos/{id}").json()["completed_at"])
    (strict.folder / id / "video.mp4").write_bytes(bytes(32 * MIB))
    connection = dial(strict, f"GET /v1/videos/{id}/content HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    address = connection.getsockname()
    connection.recv(1, socket.MSG_PEEK)
    eventually(lambda: all(each.raddr != address for each in psutil.Process().net_connections()))
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        reply(connection)


def test_robots_leave_half_of_the_connections_to_others(strict, dial):
    with ExitStack() as stack:
        robots = [stack.enter_context(connect(strict.url.replace("http", "ws"))) for _ in range(4)]
        with pytest.raises(InvalidStatus, match="429"):
            connect(strict.url.replace("http", "ws"))
        assert dial(strict).recv(1) == b""  # The limit has passed, but a robot may rest for longer.
        robots[0].send(msgpack.packb({"endpoint": "reset"}))
        assert b"reset successful" in [robots[0].recv() for _ in range(2)][1]


def test_the_largest_arriving_message_makes_way_past_the_limit_on_all(strict, caplog):
    def reset(size):
        return msgpack.packb({"endpoint": "reset", "padding": bytes(size)})

    def unfinished(size):
        yield reset(size)
        may_end.wait(PATIENCE)

    may_end = threading.Event()
    with ExitStack() as stack, ThreadPoolExecutor(3) as senders:
        robots = [stack.enter_context(connect(strict.url.replace("http", "ws"))) for _ in range(3)]
        for robot in robots:
            robot.recv(PATIENCE)
            robot.send(reset(4 * MIB - 99))  # Those that have been answered count no more.
            assert b"reset successful" in robot.recv(PATIENCE)
        for robot, size in zip(robots, (4 * MIB - 99, 3 * MIB, 3 * MIB), strict=True):
            senders.submit(robot.send, unfinished(size))
        eventually(lambda: "--limit socket_bytes" in caplog.text)
        may_end.set()
        answered = 0
        for robot in robots:
            with suppress(ConnectionClosed):
                answered += b"reset successful" in robot.recv(PATIENCE)
        assert answered == 2


def test_messages_that_never_end_leave_nothing_in_memory(strict):
    def parsers():
        return sum(type(each) is ServerProtocol for each in gc.get_objects())

    gc.collect()
    before = parsers()
    gc.disable()
    try:
        for _ in range(2):
            with connect(strict.url.replace("http", "ws")) as robot:
                robot.recv(PATIENCE)
                robot.socket.sendall(b"\x82\xff" + (4 * MIB - 1).to_bytes(8) + bytes(3 * MIB))  # Most of a frame.
                robot.socket.shutdown(socket.SHUT_WR)
        eventually(lambda: parsers() <= before)
    finally:
        gc.enable()


def test_a_slow_reader_gets_all_of_a_large_reply():
    """One that is sent in one message, as an MP4 from /v1/videos/sync is."""
    listening, content = socket.create_server(("127.0.0.1", 0)), bytes(range(256)) * 4097
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Or the kernel would take it all.
    address = listening.getsockname()
    server = Server(Starlette(routes=[Route("/", Response(content))]), listening, Limits(idle_seconds=1))
    (thread := threading.Thread(target=server.run_until)).start()
    try:
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**15)
            connection.connect(address)
            connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            (response := http.client.HTTPResponse(connection)).begin()
            assert b"".join(time.sleep(0.15) or response.read(2**17) for _ in range(9)) == content
    finally:
        server.should_exit = True
        thread.join()


def test_an_exhausted_file_limit_is_not_called_damage(checkpoints):
    path, limit = checkpoints() / "fp8" / "transformer" / WEIGHTS_FILE, resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(InputError, match="Too many open files"), ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limit[1]))
        stack.enter_context(open_safetensors(path))


def test_the_servers_own_trouble_is_not_the_clients_fault_and_shows_no_path(checkpoints, tmp_path, monkeypatch, caplog):
    def no_files(*_, **__):
        raise FileNotFoundError("No such file or directory")  # What safetensors says for any file that it cannot open.

    def too_many(path, *_, **__):
        raise OSError(24, "Too many open files", str(path))

    with serving(model := checkpoints() / "fp8", tmp_path) as server:
        monkeypatch.setattr("cosmos3.checkpoint.shards.safe_open", no_files)
        for route, body in (("videos/sync", SMALL), ("chat/completions", CHAT)):
            error = server.http.post(f"/v1/{route}", json=body).json()["error"]
            assert error["code"] == 500 and not re.search("/|damaged", error["message"]), error
        assert str(model) in caplog.text
        monkeypatch.setattr("PIL.Image.open", too_many)
        picture = {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(png()).decode()}"}}
        response = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": [picture]}]})
        error = response.json()["error"]
        assert error["code"] == 503 and "open files" in error["message"] and "/" not in error["message"]


def test_a_full_queue_refuses_before_the_body_is_sent(process, dial):
    jobs = [process.http.post("/v1/videos", json=ENDLESS).json()["id"] for _ in range(QUEUE)]
    try:
        assert {reply(dial(process, head(route, 30 * MIB)))[0] for route in ROUTES} == {429}
        with pytest.raises(HTTPError, match="429"):
            urlopen(f"{process.url}/v1/videos", bytes(30 * MIB), PATIENCE)
    finally:
        for id in jobs:
            process.http.delete(f"/v1/videos/{id}")
        eventually(lambda: process.http.post("/v1/chat/completions", json=CHAT).status_code == 200)


def test_uploads_hold_places_but_leave_half_to_small_requests(process, dial):
    uploads = [invited(dial, process, MIB) for _ in range(QUEUE)]
    assert reply(dial(process, head("videos", MIB)))[0] == 429
    assert process.http.post("/v1/chat/completions", json=CHAT).status_code == 200
    for connection in uploads:
        connection.sendall(padded(SMALL, MIB))
    assert [reply(connection)[0] for connection in uploads] == [200] * QUEUE


def test_bodies_wait_on_the_disk(process, dial):
    size, before = 40 * MIB, process.child.memory_info().rss
    uploads = [invited(dial, process, size) for _ in range(QUEUE)]
    for connection in uploads:
        connection.sendall(json.dumps(ENDLESS | {"user": "a" * (size - 999)}).encode().ljust(size - 1))
    assert process.child.memory_info().rss - before < size
    for connection in uploads:
        connection.close()
    eventually(lambda: process.http.post("/v1/videos/sync", data=SMALL | {"user": "a" * MIB}).status_code == 200)


@pytest.mark.parametrize(
    "body",
    [
        {"json": CHAT | {"metadata": [[]] * 100_001}},
        {"json": CHAT | {"metadata": [0] * 1_000_001}},
        {"json": CHAT | {"metadata": dict.fromkeys(range(100_001))}},
        {"json": CHAT | {"metadata": json.dumps([[]] * 100_001)}},  # As a tool call's arguments are sent.
        {"content": b'{"metadata": "%s"}' % (b"\\u005b\\u005d\\u002c" * 100_001)},
        {"data": SMALL | {f"metadata[{key}]": json.dumps([[]] * 60_000) for key in "ab"}},
        {"files": {f"metadata[{key}]": (None, json.dumps([[]] * 60_000)) for key in "ab"}},
    ],
)
def test_too_many_values_are_refused_unparsed(process, body):
    response = process.http.post(
        "/v1/videos/sync" if body.keys() & {"data", "files"} else "/v1/chat/completions", **body
    )
    assert response.status_code == 413 and "--limit values" in response.json()["error"]["message"]


@pytest.mark.parametrize("value", ["9" * 400, "1e999", "NaN", '"\\ud800"', '{"\\ud800": 0}'])
def test_what_json_cannot_carry_back_is_refused(process, value):
    response = process.http.post("/v1/completions", content='{"prompt": "a", "max_tokens": 1, "user": [%s]}' % value)  # noqa: UP031
    assert (response.status_code, response.json()["error"]["param"]) == (400, "body")


def test_a_robots_message_has_a_bounded_number_of_values(process):
    with connect(process.url.replace("http", "ws")) as robot:
        robot.recv()
        robot.send(msgpack.packb({"endpoint": "reset", "a": [[[]] * 50_000] * 30}))
        assert "values" in str(robot.recv())


@pytest.mark.parametrize("sent", [b"", b"GET / HT", head("videos", 99)], ids=["nothing", "half a line", "no body"])
def test_more_idle_connections_than_files_stop_nobody(process, dial, sent):
    for _ in range(FILES + 20):
        dial(process, sent)
    assert process.http.get("/health").status_code == 200
    assert process.http.post("/v1/videos/sync", data=SMALL, files={"input_reference": png()}).status_code == 200
    assert process.log.stat().st_size < 5000


def test_bad_requests_cannot_fill_the_log(process, dial):
    for _ in range(50):
        assert reply(dial(process, b"\0\r\n\r\n"))[0] == 400
    assert 0 < process.log.read_text().count("Invalid HTTP request") <= 10


def test_a_job_outlives_a_full_temporary_folder(process):
    """No file may grow, so the disk is full for the encoder and for uploads too."""
    id = process.http.post("/v1/videos", json=SMALL | {"num_inference_steps": 100}).json()["id"]
    limit = process.child.rlimit(psutil.RLIMIT_FSIZE)
    process.child.rlimit(psutil.RLIMIT_FSIZE, (0, limit[1]))
    try:
        eventually(lambda: "requests_failed_total 1.0" in process.http.get("/metrics").text)
        for files in (None, {"input_reference": png()}):
            error = process.http.post("/v1/videos/sync", data=SMALL, files=files).json()["error"]
            assert error["code"] == 507 and "/" not in error["message"]
    finally:
        process.child.rlimit(psutil.RLIMIT_FSIZE, limit)
    job = eventually(lambda: (view := process.http.get(f"/v1/videos/{id}").json())["completed_at"] and view)
    assert job["status"] == "completed"


def test_a_sigkill_loses_no_job_and_changes_no_result(process, checkpoints):
    """It comes last, as it ends the shared process."""
    model, folder, http, upload = checkpoints() / "fp8", process.folder, process.http, {"input_reference": png()}
    done = http.post("/v1/videos", data=SMALL).json()["id"]
    eventually(lambda: http.get(f"/v1/videos/{done}").json()["status"] == "completed")
    content = http.get(f"/v1/videos/{done}/content").content
    with pytest.raises(InputError, match="another server"):
        JobStore(folder)
    endless = http.post("/v1/videos", data=ENDLESS).json()["id"]
    eventually(lambda: http.get(f"/v1/videos/{endless}").json()["status"] == "in_progress")
    form = SMALL | {"num_inference_steps": 20, "seed": ""}
    last = http.post("/v1/videos", data=form, files=upload).json()
    process.child.kill()
    process.child.wait()
    (stray := folder / f"video_gen_{'0' * 32}").mkdir()
    with serving(model, folder) as server:
        assert server.http.get(f"/v1/videos/{done}/content").content == content and not stray.exists()
        eventually(lambda: server.http.get(f"/v1/videos/{last['id']}").json()["status"] == "completed")
        expected = server.http.post("/v1/videos/sync", data=form | {"seed": last["seed"]}, files=upload).content
        assert server.http.get(f"/v1/videos/{last['id']}/content").content == expected
        eventually(lambda: server.http.get(f"/v1/videos/{endless}").json()["status"] == "in_progress")

    with closing(JobStore(folder)) as store:  # The kill counted against it, and the orderly stop did not.
        [job] = store.unfinished()
        assert (job.id, job.crashes, job.view["status"]) == (endless, 1, "queued")
        job.crashes = MAX_CRASHES
        store.update(job)
    with serving(model, folder) as server:
        assert "died" in eventually(lambda: server.http.get(f"/v1/videos/{endless}").json()["error"])["message"]
