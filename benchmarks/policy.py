"""What a policy's answer costs beside the model, and what a batch saves: python -m benchmarks.policy"""

import base64
import io
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from PIL import Image
from websockets.sync.client import connect

from benchmarks.random_checkpoint import NANO, THIN_VAE, random_checkpoint
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import BUILT_IN, locate
from cosmos3.cli.serve import listen
from cosmos3.engine.loader import Loader
from cosmos3.engine.local import LocalEngine
from cosmos3.pipelines import droid
from cosmos3.quant.formats import Format
from cosmos3.runtime.placement import Placement
from cosmos3.serve.app import create_app
from cosmos3.serve.jobs import JobStore
from cosmos3.serve.robot import pack, unpack
from cosmos3.serve.server import Server
from cosmos3.serve.service import Settings

ROUNDS, ENVIRONMENTS = 20, 8
# The passes are left out of the figure, so they may be small. The picture and the latents have their real sizes.
THIN = replace(NANO, hidden_size=128, intermediate_size=128, num_hidden_layers=1, vocab_size=1024)
THIN = replace(THIN, num_attention_heads=1, num_key_value_heads=1)


@contextmanager
def serving(model: Path | str) -> Iterator[tuple[str, LocalEngine]]:
    engine = LocalEngine(Loader(open_checkpoint(locate(model)), Placement.choose("cpu"), guardrails=False))
    settings, listener = Settings("policy"), listen("127.0.0.1", 0)
    with tempfile.TemporaryDirectory() as folder:
        server = Server(create_app(engine, JobStore(Path(folder)), settings), listener, settings.limits)
        thread = threading.Thread(target=server.run_until)
        thread.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", engine
        finally:
            server.should_exit = True
            thread.join()


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def counted(function: Callable[..., Any], total: np.ndarray) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        began = clocks()
        result = function(*args)
        total[:] += clocks() - began
        return result

    return call


def overhead() -> None:
    """From the client's send to its receipt, less the time inside the passes and the VAE."""
    image = np.random.default_rng(0).integers(256, size=(*droid.IMAGE_SIZE, 3), dtype=np.uint8)
    sensors = {"image": image, "joint_position": np.zeros(7), "gripper_position": np.zeros(1)}
    message = pack({"prompt": "Lift the cup."} | {f"observation/{name}": value for name, value in sensors.items()})
    inside, times = np.zeros(2), []
    with serving(random_checkpoint("policy", THIN, Format.DENSE, THIN_VAE)) as (address, engine):
        generator: Any = engine.model.generator
        video: Any = engine.model.video
        generator.evaluate, video.encode = counted(generator.evaluate, inside), counted(video.encode, inside)
        with connect(f"ws://{address}", compression=None) as socket:  # As openpi's client connects.
            socket.recv()
            for _ in range(ROUNDS):
                inside[:] = 0
                began = clocks()
                socket.send(message)
                reply: Any = socket.recv()
                times.append(clocks() - began - inside)
                assert unpack(reply)["action"].shape == (32, 8)
    wall, cpu = 1000 * np.array(times[1:]).T
    print(f"DROID, outside the passes and the VAE: {wall.min():.1f} ms at best; median CPU time {np.median(cpu):.1f} ms")


def batching() -> None:
    items = []
    for index in range(ENVIRONMENTS):
        image, file = Image.new("RGB", (64, 64), "navy"), io.BytesIO()
        image.paste("red", (5 * index, 26, 5 * index + 12, 38))
        image.save(file, "PNG")
        fields = {"prompt": "A red square moves right.", "domain_name": "pusht", "image_size": 64}
        items.append({"image": base64.b64encode(file.getvalue()).decode(), **fields})
    alone, together = [], []
    with serving(BUILT_IN) as (address, _), httpx.Client(base_url=f"http://{address}", timeout=120) as http:
        for _ in range(ROUNDS // 2):
            began = clocks()
            assert all(http.post("/predict", json=item).json()["action"] for item in items)
            between = clocks()
            assert http.post("/predict_batch", json={"items": items}).json()["actions"]
            alone.append(between - began)
            together.append(clocks() - between)
    calls, batch = (np.median(times[1:], axis=0)[1] for times in (alone, together))
    print(f"tiny-world, median CPU time: {ENVIRONMENTS} calls {calls:.3f} s, one batch {batch:.3f} s: {batch / calls:.2f}")


if __name__ == "__main__":
    overhead()
    batching()
