"""What a policy's answer costs beside the model, and what a batch saves: python -m benchmarks.policy"""

import base64
import io
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
import numpy as np
from PIL import Image
from websockets.sync.client import connect

from benchmarks.random_checkpoint import THIN_VAE, random_checkpoint
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import BUILT_IN, locate
from cosmos3.cli.serve import listen
from cosmos3.engine.loader import Loader
from cosmos3.engine.local import LocalEngine
from cosmos3.pipelines import loop
from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.observations import Droid
from cosmos3.quant.formats import Format
from cosmos3.request.sources import parse_source
from cosmos3.runtime.placement import Placement
from cosmos3.serve.app import create_app
from cosmos3.serve.jobs import JobStore
from cosmos3.serve.robot import pack, unpack
from cosmos3.serve.server import Server
from cosmos3.serve.service import Settings
from cosmos3.tools.doctor.published import NANO

ROUNDS, ENVIRONMENTS = 20, 8
# The passes are left out of the figure, so their blocks are not run. The depth, picture and latents are Nano's.
THIN = replace(NANO, hidden_size=128, intermediate_size=128, vocab_size=1024)
THIN = replace(THIN, num_attention_heads=1, num_key_value_heads=1)


@contextmanager
def serving(model: Path | str, **defaults: Any) -> Iterator[tuple[str, LocalEngine]]:
    engine = LocalEngine(Loader(open_checkpoint(locate(model)), Placement.choose("cpu"), guardrails=False))
    settings, listener = Settings("policy", defaults=parse_source(defaults, "the benchmark")), listen("127.0.0.1", 0)
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        server = Server(create_app(engine, JobStore(Path(folder)), settings), listener, settings.limits)
        thread = threading.Thread(target=server.run_until)
        thread.start()
        try:
            yield address, engine
        finally:
            server.should_exit = True
            thread.join()


def counted(function: Callable[..., Any], total: np.ndarray) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        began = time.process_time()
        result = function(*args)
        total[:] += time.process_time() - began
        return result

    return call


def overhead(steps: int) -> None:
    """From the client's send to its receipt, less the time inside the passes and the VAE."""
    image = np.random.default_rng(0).integers(256, size=(*Droid.picture_size, 3), dtype=np.uint8)
    sensors = {"image": image, "joint_position": np.zeros(7), "gripper_position": np.zeros(1)}
    message = pack({"prompt": "Lift the cup."} | {f"observation/{name}": value for name, value in sensors.items()})
    in_model, in_solver, times = np.zeros(1), np.zeros(1), []
    with ExitStack() as stack:
        checkpoint = random_checkpoint("thin", THIN, Format.DENSE, THIN_VAE)
        address, engine = stack.enter_context(serving(checkpoint, num_inference_steps=steps))
        stack.enter_context(patch.object(engine.model.generator, "run_blocks", lambda x, *_: x))
        for owner, name, total in (
            (engine.model.generator, "evaluate", in_model),
            (engine.model.video, "encode", in_model),
            (Guidance, "combine", in_solver),
            (loop, "advance", in_solver),
        ):
            stack.enter_context(patch.object(owner, name, counted(getattr(owner, name), total)))
        socket = stack.enter_context(connect(f"ws://{address}", compression=None))  # As openpi's client connects.
        socket.recv()
        for _ in range(ROUNDS):
            time.sleep(0.1)  # The robot moves.
            in_model[:] = in_solver[:] = 0
            began = time.process_time()
            socket.send(message)
            reply: Any = socket.recv()
            outside = time.process_time() - began - in_model[0]
            times.append([outside, outside - in_solver[0]])
            assert unpack(reply)["action"].shape == (32, 8)
    outside, host = 1000 * np.min(times[1:], axis=0)
    print(f"DROID in {steps} steps: {outside:.1f} ms outside the passes and the VAE, {host:.1f} without the solver")


def batching(steps: int) -> None:
    items = []
    for index in range(ENVIRONMENTS):
        image, file = Image.new("RGB", (64, 64), "navy"), io.BytesIO()
        image.paste("red", (5 * index, 26, 5 * index + 12, 38))
        image.save(file, "PNG")
        fields = {"prompt": "A red square moves right.", "domain_name": "pusht", "image_size": 64}
        items.append({"image": base64.b64encode(file.getvalue()).decode(), **fields})
    alone, together = [], []
    with (
        serving(BUILT_IN, num_inference_steps=steps) as (address, _),
        httpx.Client(base_url=f"http://{address}", timeout=120) as http,
    ):
        for _ in range(ROUNDS // 5):
            began = time.process_time()
            assert all(http.post("/predict", json=item).json()["action"] for item in items)
            between = time.process_time()
            assert http.post("/predict_batch", json={"items": items}).json()["actions"]
            alone.append(between - began)
            together.append(time.process_time() - between)
    calls, batch = (min(times[1:]) for times in (alone, together))
    print(
        f"tiny-world in {steps} steps: {ENVIRONMENTS} calls {calls:.2f} s, a batch {batch:.2f} s: {batch / calls:.2f}"
    )


if __name__ == "__main__":
    print("The least CPU time of any round, the client's included.")
    overhead(steps=4)
    overhead(steps=2)
    batching(steps=8)
