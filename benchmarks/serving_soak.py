"""Mixed requests with cancellations, and a SIGKILL half way: python -m benchmarks.serving_soak

It fails if an accepted job is lost, if a request fails, or if the engine still holds anything at the end.
"""

import argparse
import io
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import av
import httpx
import psutil
from PIL import Image

from benchmarks.random_checkpoint import THIN_VAE, random_checkpoint
from cosmos3.quant.formats import Format
from cosmos3.tools.doctor.published import NANO

SMALL_MODEL = replace(
    NANO, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1,
    head_dim=64, rope_axes_dim=(12, 10, 10), vocab_size=1024,
)  # fmt: skip
KINDS = {"job": 5, "action job": 2, "sync": 2, "image": 3, "chat": 3}  # With their weights.
KINDS |= {"deleted job": 2, "dropped chat": 2, "dropped sync": 1}
CLIENTS, ROUND = 8, 25


class Server:
    def __init__(self, model: Path, folder: str) -> None:
        command = [sys.executable, "-m", "cosmos3", "serve", "--model", str(model), "--port", "0", "--no-guardrails"]
        command += ["--jobs-dir", folder, "--cache-tokens", "2048", "--max-queue", "32"]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert self.process.stderr is not None
        [url] = re.findall(r"http://\S+", next(line for line in self.process.stderr if line.startswith("serving")))
        self.log = ThreadPoolExecutor(1).submit(self.process.stderr.read)
        self.http = httpx.Client(base_url=url, timeout=600)

    def metric(self, name: str) -> float:
        return float(re.findall(rf"^cosmos3_{name} (\S+)", self.http.get("/metrics").text, re.MULTILINE)[0])

    def megabytes(self) -> int:
        return psutil.Process(self.process.pid).memory_info().rss // 10**6

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def send(http: httpx.Client, number: int, kept: dict[str, int]) -> str:
    """One request. Jobs that were accepted and not deleted go into `kept`, with their number of frames."""
    rng = random.Random(number)
    [kind] = rng.choices(list(KINDS), list(KINDS.values()))
    prompt, frames = f"{number} balls roll {'far ' * rng.randrange(20)}", rng.choice((5, 9))
    form = {"prompt": prompt, "size": rng.choice(("32x32", "64x32")), "num_frames": frames, "num_inference_steps": 8}
    chat = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 16, "n": rng.choice((1, 2))}

    def post(path: str, **options: object) -> httpx.Response:
        while (response := http.post(f"/v1/{path}", **options)).status_code == 429:  # type: ignore[arg-type]
            time.sleep(0.2)
        return response.raise_for_status()

    if kind == "job":
        kept[post("videos", data=form).json()["id"]] = frames
    elif kind == "action job":
        Image.new("RGB", (32, 32), rng.getrandbits(24)).save(image := io.BytesIO(), "PNG")
        form |= {"action_mode": "policy", "domain_name": "av", "action_chunk_size": frames - 1}
        kept[post("videos", data=form, files={"input_reference": image.getvalue()}).json()["id"]] = frames
    elif kind == "deleted job":
        id = post("videos", data=form | {"num_inference_steps": 200}).json()["id"]
        time.sleep(rng.random() / 5)
        http.delete(f"/v1/videos/{id}").raise_for_status()
    elif kind == "sync":
        post("videos/sync", data=form)
    elif kind == "image":
        post("images/generations", json=form | {"num_frames": 1, "n": rng.choice((1, 2))})
    elif kind == "chat":
        post("chat/completions", json=chat)
    elif kind == "dropped chat":
        with http.stream("POST", "/v1/chat/completions", json=chat | {"stream": True, "max_tokens": 200}) as stream:
            next(stream.iter_lines())
    else:
        with suppress(httpx.ReadTimeout):
            post("videos/sync", data=form | {"num_inference_steps": 200}, timeout=httpx.Timeout(600, read=0.2))
    return kind


def load(server: Server, numbers: range, kept: dict[str, int], kill: bool) -> Counter[str]:
    """With `kill`, the server dies as the last request is sent, while the other clients wait for theirs."""
    memory, is_dead = [], False

    def one(number: int) -> str:
        nonlocal is_dead
        if number % ROUND == ROUND - 1:
            memory.append(server.megabytes())
        if kill and number == numbers[-1]:
            is_dead = True
            server.kill()
        try:
            return send(server.http, number, kept)
        except httpx.TransportError:
            if not is_dead:
                raise
            return "cut off by the kill"

    with ThreadPoolExecutor(CLIENTS) as clients:
        kinds = Counter(clients.map(one, numbers))
    print(f"resident MB, every {ROUND} requests:", *memory, flush=True)
    return kinds


def is_whole(http: httpx.Client, id: str, frames: int) -> bool:
    if (response := http.get(f"/v1/videos/{id}/content")).status_code != 200:
        return False
    with av.open(io.BytesIO(response.content), "r") as container:
        return sum(1 for _ in container.decode(video=0)) == frames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500)
    count, model = parser.parse_args().requests, random_checkpoint("soak", SMALL_MODEL, Format.FP8, THIN_VAE)
    kept: dict[str, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        server = Server(model, folder)
        try:
            kinds = load(server, range(count // 2), kept, kill=True)
            unfinished = sum(not (Path(folder) / id / "video.mp4").exists() for id in kept)
            print(server.log.result(), end="")
            server = Server(model, folder)
            kinds += load(server, range(count // 2, count), kept, kill=False)
            while any(not job["completed_at"] for job in server.http.get("/v1/videos").json()["data"]):
                time.sleep(0.5)
            lost = [id for id, frames in kept.items() if not is_whole(server.http, id, frames)]
            names = ("requests_failed_total", "requests_running", "cache_blocks_held", "memory_reserved_bytes")
            left = {name: server.metric(name) for name in names}
            print(dict(kinds), f"{server.metric('cache_evictions_total'):.0f} evictions since the restart")
        finally:
            server.kill()
            print(server.log.result(), end="")
    print(f"{len(kept)} jobs accepted and kept, {unfinished} of them unfinished at the kill, {len(lost)} lost;", left)
    sys.exit(bool(lost) or any(left.values()))


if __name__ == "__main__":
    main()
