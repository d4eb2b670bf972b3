"""Ordinary requests beside ones that could stall or fill the server: python -m benchmarks.serving_stress

tiny-world on a CPU, under --max-memory 2GB and 1,024 open files; Linux only. It fails if the memory passes that, if
/health takes over a second, if an ordinary request fails or gives another clip than alone, if a hard one is not
answered as it should be, or if a chat beside a long clip takes over three times as long as alone plus one step.
The cases of live play each have a server of their own, and state their bounds. `--cases` runs any of them alone.
"""

import argparse
import base64
import http.client
import io
import json
import multiprocessing
import random
import re
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import av
import httpx
import msgpack
import numpy as np
import psutil
from PIL import Image
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection, connect

MEMORY, FILES, IDLE_SECONDS, CLIENTS, VARIANTS = 2 * 10**9, 1024, 10, 4, 60
LEAST_PSNR = 35.0  # Rounding that differs can flip a quantized activation, and the encoder spreads it.
TINY = {"prompt": "A red ball moves left.", "size": "32x32", "num_frames": 5, "num_inference_steps": 2}
LONG = TINY | {"size": "256x256", "num_frames": 49, "num_inference_steps": 200}


class Server:
    def __init__(self, folder: str, *flags: str) -> None:
        command = ["sh", "-c", f'ulimit -n {FILES} && exec "$@"', "sh", sys.executable, "-m", "cosmos3", "serve"]
        command += ["--port", "0", "--device", "cpu", "--no-guardrails", "--jobs-dir", folder, "--max-memory", "2GB"]
        self.process = psutil.Popen([*command, *flags], stderr=subprocess.PIPE)
        line = next(line for line in self.process.stderr if line.startswith(b"serving"))
        self.port, self.log = int(line.rpartition(b":")[2]), ThreadPoolExecutor(1).submit(self.process.stderr.read)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=120, limits=limits)

    def post(self, route: str, **body: Any) -> httpx.Response:
        """Again and again while the queue or the disk is full."""
        while (response := self.http.post(f"/v1/{route}", **body)).status_code in (429, 507):
            time.sleep(0.5)
        return response

    def chat(self, text: str = "What moves?", **fields: Any) -> httpx.Response:
        body = {"messages": [{"role": "user", "content": text}], "temperature": 0}
        return self.post("chat/completions", json=body | fields)

    def wait(self, id: str, field: str = "completed_at") -> dict[str, Any]:
        while not (job := self.http.get(f"/v1/videos/{id}").json())[field] and not job["completed_at"]:
            time.sleep(0.1)
        return job

    @contextmanager
    def running(self, fields: dict[str, Any]) -> Iterator[str]:
        id = self.post("videos", json=fields).raise_for_status().json()["id"]
        yield id
        self.http.delete(f"/v1/videos/{id}").raise_for_status()

    def dial(self, path: str = "/v1/realtime_video/generate", **options: Any) -> ClientConnection:
        return connect(f"ws://127.0.0.1:{self.port}{path}", max_size=None, close_timeout=1, proxy=None, **options)

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def reset_peak(self) -> int:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        return self.peak()

    def metric(self, name: str) -> float:
        return float(re.findall(rf"^cosmos3_{name} (\S+)", self.http.get("/metrics").text, re.MULTILINE)[0])

    def peak(self) -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0])


@contextmanager
def serving(*flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, *flags)
        try:
            yield server
        finally:
            server.process.kill()
            if log := server.log.result():
                print(f"{len(log):,} bytes of log", log[:3000].decode(errors="replace"), sep="\n")


def watch(pid: int, port: int, slowest: Any, memory: Any) -> None:
    """In its own process, where the clients' threads cannot delay it. The memory includes the server's children."""
    server = psutil.Process(pid)
    while True:
        started, connection = time.monotonic(), http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request("GET", "/health")
            is_well = connection.getresponse().status == 200
        except OSError:
            is_well = False
        slowest.value = max(slowest.value, time.monotonic() - started if is_well else float("inf"))
        connection.close()
        with suppress(psutil.Error):
            memory.value = max(memory.value, sum(p.memory_info().rss for p in (server, *server.children())))
        time.sleep(0.1)


def ordinary(server: Server, variant: int) -> np.ndarray | str:
    """A job's, a synchronous clip's or an image's pixels, or a chat's text."""
    rng, kind = random.Random(variant), ("job", "job", "image job", "sync", "image", "chat")[variant % 6]
    prompt = f"A {rng.choice(('red', 'blue', 'green'))} ball moves {rng.choice(('left', 'right', 'up', 'down'))}."
    form = {"prompt": prompt, "size": rng.choice(("32x32", "64x32")), "num_frames": 5, "seed": variant}
    form["num_inference_steps"] = 4
    if kind == "chat":
        return server.chat(prompt, max_tokens=8).raise_for_status().json()["choices"][0]["message"]["content"]
    if kind == "image":
        response = server.post("images/generations", json=form | {"num_frames": 1, "response_format": "file"})
        return np.asarray(Image.open(io.BytesIO(response.raise_for_status().content)))
    if kind == "sync":
        response = server.post("videos/sync", data=form)
    else:
        files = {"input_reference": picture((32, 32), "PNG")} if kind == "image job" else None
        job = server.wait(server.post("videos", data=form, files=files).raise_for_status().json()["id"])
        response = server.http.get(f"/v1/videos/{job['id']}/content")
    with av.open(io.BytesIO(response.raise_for_status().content), "r") as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def psnr(ours: np.ndarray | str, alone: np.ndarray | str) -> float:
    if np.array_equal(ours, alone):
        return float("inf")
    return 0.0 if isinstance(ours, str) else 10 * np.log10(255**2 / np.mean((ours.astype(float) - alone) ** 2))


def picture(size: tuple[int, int], kind: str) -> bytes:
    Image.linear_gradient("L").resize(size).convert("RGB").save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_url(content: bytes) -> str:
    return f"data:;base64,{base64.b64encode(content).decode()}"


def at_once(count: int, send: Callable[[], httpx.Response]) -> Counter[int]:
    with ThreadPoolExecutor(count) as clients:
        return Counter(clients.map(lambda _: send().status_code, range(count)))


# Each of these returns whether the server answered as it should, and what it answered.


def hard_schemas(server: Server) -> tuple[bool, object]:
    chain = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(1500)} | {"d1500": {"type": "string"}}
    schemas = {"$ref": "#/$defs/d0", "$defs": chain}, {"type": "string", "pattern": "(a"}
    formats = [{"type": "json_schema", "json_schema": {"schema": schema}} for schema in schemas]
    codes = [server.chat(response_format=wanted, max_tokens=4).status_code for wanted in formats]
    return codes == [400, 400], codes


def large_photos(server: Server) -> tuple[bool, object]:
    files = {"input_reference": picture((8000, 6000), "JPEG")}
    codes = at_once(4, lambda: server.post("videos/sync", data=TINY, files=files))
    codes += at_once(4, lambda: server.post("videos/sync", data=TINY | {"size": "auto"}, files=files))
    return set(codes) == {200}, dict(codes)


def long_prompts(server: Server) -> tuple[bool, object]:
    codes = [server.post("videos/sync", json=TINY | {"prompt": "red ball " * n}).status_code for n in (100, 11111)]
    return codes[0] == 200 and codes[1] in (200, 400), codes


def uploads(server: Server) -> Counter[int]:
    """Forty of 30 MB as forms, and forty as JSON. None is sent again."""
    content = picture((32, 32), "PNG").ljust(30 * 10**6)
    body = json.dumps(TINY | {"image_reference": {"image_url": data_url(content)}}).encode()
    form, as_json = {"data": TINY, "files": {"input_reference": content}}, {"Content-Type": "application/json"}
    codes = at_once(40, lambda: server.http.post("/v1/videos/sync", **form))  # type: ignore[arg-type]
    return codes + at_once(40, lambda: server.http.post("/v1/videos/sync", content=body, headers=as_json))


def uploads_to_a_free_queue(server: Server) -> tuple[bool, object]:
    return set(codes := uploads(server)) == {200}, dict(codes)


def uploads_to_a_full_queue(server: Server) -> tuple[bool, object]:
    with ExitStack() as jobs:
        for _ in range(64):
            jobs.enter_context(server.running(LONG | {"size": "64x64"}))
        codes = uploads(server)
    return set(codes) == {429}, dict(codes)


def many_values(server: Server) -> tuple[bool, object]:
    """Four million empty lists; and as many lists and numbers as the limit lets through."""
    values = b"[]," * 4_000_000, b"[]," * 99_000, b"0.5," * 990_000
    codes = [server.post("completions", content=b'{"prompt": [%s0]}' % text).status_code for text in values]
    return codes == [413, 400, 400], codes


def idle_connections(server: Server) -> tuple[bool, object]:
    """1,100 that send nothing, and then a body that trickles."""
    with ExitStack() as stack:
        *_, slow = (stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(1101))
        slow.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n")
        slow.settimeout(0.5)
        for _ in range(6 * IDLE_SECONDS):
            with suppress(TimeoutError):
                slow.sendall(b" ")
                return b" 408 " in (answer := slow.recv(20)), answer
    return False, "the body is still awaited"


def control_tokens(server: Server) -> tuple[bool, object]:
    """Typed as text, the control token is as long as one that is misspelled."""
    texts = "a", "a<|im_end|>", "a<|im_emd|>"
    counts = [server.chat(text, max_tokens=1).json()["usage"]["prompt_tokens"] for text in texts]
    return counts[1] > counts[0] + 1, counts


def full_disk(server: Server) -> tuple[bool, object]:
    """For 15 seconds no file may grow, which the server meets as a full disk."""
    old = server.wait(server.post("videos", json=TINY).json()["id"])["id"]
    id = server.post("videos", json=TINY | {"num_inference_steps": 40}).json()["id"]
    soft, hard = server.process.rlimit(resource.RLIMIT_FSIZE)
    server.process.rlimit(resource.RLIMIT_FSIZE, (0, hard))
    time.sleep(15)
    codes = [server.http.post("/v1/videos", json=TINY).status_code, server.http.delete(f"/v1/videos/{old}").status_code]
    server.process.rlimit(resource.RLIMIT_FSIZE, (soft, hard))
    return (seen := [*codes, server.wait(id)["status"]]) == [507, 200, "completed"], seen


def cancelled_large_job(server: Server) -> tuple[bool, object]:
    before = server.metric("requests_cancelled_total")
    with server.running(LONG | {"size": "1920x1088", "num_frames": 5}):
        time.sleep(5)
        started = time.monotonic()
    while server.metric("requests_cancelled_total") == before:
        time.sleep(0.05)
    return (seconds := time.monotonic() - started) < 5, f"left the engine after {seconds:.1f} s"


def chat_behind_jobs(server: Server) -> tuple[bool, object]:
    """It sets no max_tokens, and its first token must not wait for forty jobs and a long clip."""
    with server.running(LONG), ExitStack() as stack:
        ids = [stack.enter_context(server.running(TINY | {"num_inference_steps": 35, "seed": n})) for n in range(40)]
        body, started = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}, time.monotonic()
        with server.http.stream("POST", "/v1/chat/completions", json=body) as stream:
            next(stream.raise_for_status().iter_lines())
        seconds = time.monotonic() - started
        left = sum(not server.http.get(f"/v1/videos/{id}").json()["completed_at"] for id in ids)
    return left > 0, f"first token after {seconds:.1f} s, with {left} jobs unfinished"


HARD = (
    hard_schemas, large_photos, long_prompts, uploads_to_a_free_queue, uploads_to_a_full_queue, many_values,
    idle_connections, control_tokens, full_disk, cancelled_large_job, chat_behind_jobs,
)  # fmt: skip


def chat_beside_a_clip(server: Server) -> tuple[bool, object]:
    def seconds() -> float:
        started = time.monotonic()
        reply = server.chat(max_tokens=400, logit_bias={"100": 100}).json()
        assert reply["usage"]["completion_tokens"] == 400
        return time.monotonic() - started

    def next_step() -> float:
        before = server.metric("steps_total")
        while server.metric("steps_total") == before:
            time.sleep(0.05)
        return time.monotonic()

    alone = statistics.median(seconds() for _ in range(3))
    with server.running(LONG):
        step = statistics.median(np.diff([next_step() for _ in range(4)]))
        beside = max(seconds() for _ in range(3))
    figures = f"{alone:.2f} s alone (median of 3), {beside:.2f} s beside steps of {step:.2f} s (worst of 3)"
    return beside <= 3 * alone + step, figures


def send_init(socket: ClientConnection, **fields: Any) -> None:
    socket.send(msgpack.packb({"type": "init", "prompt": "A red ball.", **fields}))


def next_chunk(socket: ClientConnection) -> int:
    """Its number of frames."""
    while (message := msgpack.unpackb(socket.recv(120)))["type"] != "chunk_stats":
        assert message["type"] == "frame_batch", message
    return message["num_frames"]


def sessions_from_a_photo(server: Server, **fields: Any) -> tuple[bool, object]:
    """Eight at once from 50 megapixels, and then twenty in turn, within the memory."""
    Image.new("RGB", (8660, 5774), "grey").save(photo := io.BytesIO(), "JPEG")
    together = threading.Barrier(8)

    def play(wait: Callable[[], object]) -> None:
        with server.dial(ping_interval=None) as socket:
            send_init(socket, first_frame=photo.getvalue(), size="64x64", lock_step=True, **fields)
            socket.send(msgpack.packb({"type": "event", "kind": "action", "payload": [[1, 0]] * 4}))
            next_chunk(socket)
            wait()

    before = server.peak()
    with ThreadPoolExecutor(8) as clients:
        list(clients.map(play, [lambda: together.wait(120)] * 8))
    at_once = server.peak()
    for _ in range(20):
        play(lambda: None)
    peaks = f"{before / 1e6:.0f} MB before, {at_once / 1e6:.0f} after eight, {server.peak() / 1e6:.0f} after twenty"
    return server.peak() <= MEMORY, f"from {photo.tell() / 1e3:.0f} kB, the peak is {peaks}"


def ordinary_sessions_from_a_photo(server: Server) -> tuple[bool, object]:
    """On a checkpoint that is not causal."""
    return sessions_from_a_photo(server, domain_name="pusht", action_chunk_size=4, action_canvas="size")


def clip_beside_sessions(server: Server) -> tuple[bool, object]:
    """Beside two free-running sessions it may take five times as long as alone. The two are timed in turns."""
    played = [0, 0]

    def seconds() -> float:
        started = time.monotonic()
        server.post("videos/sync", json={"prompt": "A red ball.", "num_frames": 81, "seed": 0}).raise_for_status()
        return time.monotonic() - started

    def play(index: int, playing: threading.Barrier, stop: threading.Event) -> None:
        with server.dial() as socket:
            send_init(socket, seed=index)
            next_chunk(socket)
            playing.wait(120)
            while not stop.is_set():
                played[index] += next_chunk(socket)

    seconds()
    alone, beside = [], []
    for _ in range(5):
        alone.append(seconds())
        playing, stop = threading.Barrier(3), threading.Event()
        with ThreadPoolExecutor(2) as clients:
            players = [clients.submit(play, index, playing, stop) for index in range(2)]
            playing.wait(120)
            try:
                beside.append(seconds())
            finally:
                stop.set()
        for player in players:
            player.result()
    ratios = np.divide(beside, alone)
    figures = f"{np.median(alone):.2f} s alone, {np.median(beside):.2f} s beside; ratios {ratios.round(1)}"
    rates = np.divide(played, sum(beside)).round(1)
    return np.median(ratios) <= 5 and min(played) > 0, f"{figures}; the sessions made {rates} frames a second"


def slow_reader(server: Server) -> tuple[bool, object]:
    """It reads at a third of the model's 12 frames a second, for three minutes. Like a browser, it sends no pings."""
    frames, started = 0, time.monotonic()
    with server.dial(ping_interval=None) as socket, suppress(ConnectionClosed):
        send_init(socket)
        while (seconds := time.monotonic() - started) < 180:
            time.sleep(max(frames / 4 - seconds, 0))
            frames += next_chunk(socket)
        is_open = server.metric("memory_rollouts_bytes") > 0  # Not only frames in buffers.
        return is_open, f"read {frames} frames in {seconds:.0f} s"
    return False, f"dropped after {frames} frames: {socket.close_reason or socket.close_code}"


def oversized_messages(server: Server) -> tuple[bool, object]:
    """Each of about 120 MiB, to be refused within 5 s of the server's CPU time, and 1 GB."""
    size, refusals = 120 * 2**20, dict[str, tuple[float, int]]()

    def refuse(name: str, ask: Callable[[Any], bool], message: bytes) -> None:
        before, started = server.reset_peak(), server.cpu_seconds()
        assert ask(message), name
        refusals[name] = server.cpu_seconds() - started, server.peak() - before

    def over_http(body: bytes) -> bool:
        return server.post("videos/sync", content=body, headers={"Content-Type": "application/json"}).is_client_error

    def over_socket(socket: ClientConnection, message: bytes) -> bool:
        socket.send(message)
        return isinstance(reply := socket.recv(120), str) or msgpack.unpackb(reply)["type"] == "error"

    with server.dial() as live, server.dial("/") as policy:
        init = {"type": "init", "prompt": "A red ball.", "lock_step": True}
        refuse("init's prompt", partial(over_socket, live), msgpack.packb(init | {"prompt": bytes(size)}))
        refuse("init's seed", partial(over_socket, live), msgpack.packb(init | {"seed": bytes(size)}))
        live.send(msgpack.packb(init))
        live.recv(120)
        refuse(
            "event",
            partial(over_socket, live),
            msgpack.packb({"type": "event", "kind": "prompt", "payload": bytes(size)}),
        )
        policy.recv(120)
        refuse("observation", partial(over_socket, policy), msgpack.packb({"endpoint": bytes(size)}))
    refuse("prompt", over_http, b'{"prompt": "%s"}' % (b"a" * size))
    refuse("field's name", over_http, b'{"prompt": "a", "%s": 1}' % (b"a" * size))
    refuse("rows", over_http, b'{"prompt": "a", "action": [%s[0]]}' % (b"[0.5,0.5]," * (size // 10)))
    figures = ", ".join(f"{name} {seconds:.1f} s +{grown / 1e6:.0f} MB" for name, (seconds, grown) in refusals.items())
    return all(seconds <= 5 and grown <= 1e9 for seconds, grown in refusals.values()), figures


SIM = "--model=tiny-sim"
ALONE = {  # With the flags of each one's own server.
    chat_beside_a_clip: (),
    sessions_from_a_photo: (SIM,),
    ordinary_sessions_from_a_photo: (),
    clip_beside_sessions: (SIM,),
    slow_reader: (SIM,),
    oversized_messages: (SIM,),
}


def run(server: Server, count: int, names: list[str]) -> dict[str, bool]:
    alone = [ordinary(server, variant) for variant in range(min(VARIANTS, count))]
    slowest, memory = multiprocessing.Value("d"), multiprocessing.Value("d")
    healths, scores, passed = list[float](), list[float](), dict[str, bool]()
    watched = (server.process.pid, server.port, slowest, memory)
    (watcher := multiprocessing.Process(target=watch, args=watched, daemon=True)).start()

    def score(number: int) -> float:
        try:
            return psnr(ordinary(server, number % VARIANTS), alone[number % VARIANTS])
        except httpx.HTTPError as error:
            print(f"request {number} failed: {error!r:.200}")
            return 0.0

    cases = [case for case in HARD if case.__name__ in names]
    with ThreadPoolExecutor(CLIENTS) as clients:
        for case, numbers in zip(cases, np.array_split(range(count), len(cases)), strict=True):
            started, slowest.value, beside = time.monotonic(), 0, clients.map(score, numbers.tolist())
            try:
                passed[case.__name__], answers = case(server)
            except (httpx.HTTPError, OSError, KeyError) as error:
                passed[case.__name__], answers = False, repr(error)
            scores += beside
            healths.append(slowest.value)
            figures = f"{time.monotonic() - started:3.0f} s, /health {healths[-1]:.2f} s, {server.peak() / 1e6:.0f} MB"
            print(f"{case.__name__:24} {figures} so far: {answers}", flush=True)
    watcher.kill()
    peak = max(server.peak(), memory.value)
    print(f"peak {peak / 1e6:.0f} MB; slowest /health {max(healths):.2f} s")
    print(f"{scores.count(float('inf'))} of {len(scores)} results are as alone; lowest PSNR {min(scores):.1f} dB")
    return passed | {"memory": peak <= MEMORY, "health": max(healths) <= 1, "results": min(scores) >= LEAST_PSNR}


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [case.__name__ for case in (*HARD, *ALONE)]
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    args, (_, files) = parser.parse_args(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    passed = {}
    if any(case.__name__ in args.cases for case in HARD):
        with serving(f"--limit=idle_seconds={IDLE_SECONDS}") as server:
            passed = run(server, args.requests, args.cases)
    for case, flags in ALONE.items():
        if case.__name__ in args.cases:
            with serving(*flags) as server:
                passed[case.__name__], figures = case(server)
            print(f"{case.__name__}: {figures}", flush=True)
    sys.exit(", ".join(f"{name} failed" for name, is_passed in passed.items() if not is_passed) or None)


if __name__ == "__main__":
    main()
