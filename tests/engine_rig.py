"""What the engine's and the server's tests share."""

import io
import json
import shutil
import ssl
import threading
import time
from collections import defaultdict
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from helpers import SMALL
from PIL import Image
from safetensors.torch import load_file, save_file

from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.engine.cache import PagedReasoner
from cosmos3.engine.guardrail import Guardrail
from cosmos3.engine.interface import JobFuture, MediaJob, TextJob, outcome_of
from cosmos3.engine.loader import Capacity, Loader
from cosmos3.engine.local import LocalEngine, video_task
from cosmos3.engine.scheduler import RETURN_SECONDS, MemoryBudget, Scheduler
from cosmos3.engine.tasks import Resources
from cosmos3.engine.text.language import Language
from cosmos3.engine.text.task import TextTask
from cosmos3.errors import collect_warnings
from cosmos3.media.write import Clip, encode
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.request.sources import parse_source
from cosmos3.request.text import Sampling
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement

ACTION = {"mode": "policy", "domain_name": "av", "action_chunk_size": 4}
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Else each client loads them all, even for plain HTTP.


def load_model(path, max_memory=None):
    return Model(open_checkpoint(locate(path)), Placement.choose("cpu", max_memory=max_memory))


def picture(seed=0, size=(48, 32)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def png(seed=0, size=(48, 32)):
    picture(seed, size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def mp4(frames=9, size=(48, 32), fps=8):
    encode(Clip([np.stack([picture(seed, size) for seed in range(frames)])], fps), file := io.BytesIO(), ".mp4")
    return file.getvalue()


def adapter(path, seed=0):
    """It changes both towers of shape "a"."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name in ("layers.0.self_attn.to_v", "layers.0.self_attn.add_v_proj"):
        tensors[f"{name}.lora_A.weight"] = torch.randn(2, 64, generator=generator) / 4
        tensors[f"{name}.lora_B.weight"] = torch.randn(64, 2, generator=generator)
    save_file(tensors, path)
    return str(path)


class Inline(Executor):
    def submit(self, function, /, *args):
        (future := Future()).set_result(function(*args))
        return future


class Rig:
    """The engine without its threads, so that a test takes each step itself."""

    def __init__(self, model, cache_tokens=2048):
        self.model, self.events, self.tasks, self.ended = model, defaultdict(list), {}, {}
        self.cache, self.budget = PagedReasoner(model.reasoner, cache_tokens), MemoryBudget(model, Language(model))
        self.scheduler = Scheduler(Inline(), lambda: None)
        self.step_seconds, self.idle_seconds, self.scheduler.clock = {}, 0, self.now

    def now(self):
        """A step takes a second, or what `step_seconds` says of its task."""
        return self.idle_seconds + sum(task.steps * self.step_seconds.get(id, 1) for id, task in self.tasks.items())

    def media(self, prompt="a cat", *, image=None, n=1, timeout=None, output="latents", **fields):
        fields = {"prompt": prompt, "seed": 0} | ({} if "domain_name" in fields else SMALL) | fields
        request = resolve(parse_source(fields, "test"), "http", self.model.checkpoint.profile, image and "image")
        read = read_inputs(request, self.model.checkpoint, Inputs(frames=image and [image]))
        return self.add(MediaJob(*read, n, output, timeout=timeout))

    def text(self, prompt, *, n=1, options=None, **sampling):
        sampling = Sampling(**{"seed": 0, "max_tokens": 8, "temperature": 0} | sampling)
        return self.add(replace(TextJob(prompt, sampling, n), **options or {}))

    def add(self, job):
        def note_ending(future):
            error = future.exception()
            with collect_warnings([]):
                outputs = [] if error else future.result()
            self.ended[id] = SimpleNamespace(status=outcome_of(error), error=error, outputs=outputs)

        id = str(len(self.tasks))
        future = JobFuture(self.events[id].append)
        future.add_done_callback(note_ending)
        if not isinstance(job, TextJob):
            task = video_task(job, future, Resources(Guardrail(), self.budget, self.cache.read))
        else:
            task = TextTask(job, future, self.budget.language, self.cache, self.budget)
        assert task.claim.own > 0
        self.tasks[id] = task
        self.scheduler.tasks.append(task)
        return id

    @torch.no_grad()
    def step(self, count=1):
        return all(self.scheduler.step() or self._step_later() for _ in range(count))

    def _step_later(self):
        self.idle_seconds += RETURN_SECONDS
        return self.scheduler.step()

    def finish(self, id=None):
        """Run everything to its end, and return the outputs of `id`."""
        while self.step():
            pass
        if id is not None:
            assert self.ended[id].status == "finished", self.ended[id].error
            return self.ended[id].outputs

    @property
    def is_empty(self):
        pool = self.cache.pool
        return self.budget.reserved == 0 and pool.available == pool.count and not any(pool.references)


def with_vision(dense, root):
    """Copy a tiny checkpoint and give it a random vision encoder, laid out as NVIDIA's converter does.

    Returns transformers' model of it, loaded from the same tensors by transformers' own renaming.
    """
    import transformers

    shutil.copytree(dense, root)
    ours = json.loads((root / "transformer" / "config.json").read_text())
    vocabulary = transformers.AutoTokenizer.from_pretrained(root / "text_tokenizer").get_vocab()
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{key}_token_id": vocabulary[f"<|{name}|>"] for key, name in names.items()}
    same = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
    text = {name: ours[name] for name in [*same.split(), "rms_norm_eps", "hidden_act"]}
    rope = {"rope_type": "default", "rope_theta": ours["rope_theta"], "mrope_section": ours["rope_axes_dim"]}
    text["rope_parameters"], vision = rope, {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
    if is_edge := ours["hidden_act"] == "relu2":
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_patches": 16}
        config = transformers.Cosmos3EdgeConfig(text_config=text, vision_config=vision, projector_hidden_size=40, **ids)
        kind = transformers.Cosmos3EdgeForConditionalGeneration
    else:
        vision |= {"depth": 3, "num_heads": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
        vision |= {"out_hidden_size": ours["hidden_size"]}
        config = transformers.Cosmos3OmniConfig(text_config=text, vision_config=vision, **ids)
        kind = transformers.Cosmos3OmniForConditionalGeneration
    generator = torch.Generator().manual_seed(0)
    seeing = {
        name if is_edge else name.removeprefix("model.visual."): torch.randn(like.shape, generator=generator) / 5
        + (like.ndim == 1 and name.endswith("weight"))
        for name, like in kind(config).state_dict().items()
        if name.startswith(("model.visual.", "model.projector."))
    }
    config.save_pretrained(root)
    config.vision_config.save_pretrained(root / "vision_encoder")
    save_file(seeing, root / "vision_encoder" / "model.safetensors")
    for name, most in (("preprocessor_config.json", 48 * 48), ("video_preprocessor_config.json", 4 * 32 * 32)):
        (root / name).write_text(json.dumps({"size": {"shortest_edge": 16 * 16, "longest_edge": most}}))
    config.save_pretrained(flat := root.with_name(f"{root.name}-flat"))
    tensors = load_file(root / "transformer" / "diffusion_pytorch_model.safetensors") | seeing
    save_file(tensors, flat / "model.safetensors", {"format": "pt"})
    model, report = kind.from_pretrained(flat, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@contextmanager
def serving(model, folder, *, device="cpu", checker=None, max_queue=64, cache_tokens=8192, listener=None, **settings):
    """The real server on loopback, in a thread."""
    import httpx
    import openai

    from cosmos3.cli.serve import listen
    from cosmos3.serve.app import create_app
    from cosmos3.serve.jobs import JobStore
    from cosmos3.serve.server import Server
    from cosmos3.serve.service import Settings

    checkpoint, capacity = open_checkpoint(locate(model)), Capacity(max_queue, cache_tokens=cache_tokens)
    store, chosen = JobStore(folder), Settings("tiny", **settings)
    engine = LocalEngine(Loader(checkpoint, Placement.choose(device), checker is not None, capacity, checker))
    server = Server(create_app(engine, store, chosen), listener or listen("127.0.0.1", 0), chosen.limits)
    (thread := threading.Thread(target=server.run_until)).start()
    url, key = f"http://127.0.0.1:{server.listener.getsockname()[1]}", settings.get("api_key") or "none"
    headers = {"Authorization": f"Bearer {key}"}
    transport = openai.DefaultHttpxClient(verify=NO_CERTIFICATES)
    try:
        with (
            httpx.Client(base_url=url, headers=headers, timeout=120, verify=NO_CERTIFICATES) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=transport) as client,
        ):
            yield SimpleNamespace(url=url, http=http, openai=client, engine=engine, folder=folder)
    finally:
        server.should_exit = True
        thread.join()


def eventually(condition):
    """Wait for another thread or process. The bound only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value
