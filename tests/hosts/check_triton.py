"""The real Triton server, from the binaries in `nvidia-pytriton`. Run by `make test-triton`."""

import base64
import json
import os
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, policy
from hosting import AS_OVER_HTTP, data_url, engine, frames_of, running
from safetensors.torch import save_file

from cosmos3.cli import main

PROMPT = "A red ball moves left."
CLIP = SMALL | {"seed": 3, "num_inference_steps": 4, "flow_shift": 3}
GREEDY = {"temperature": 0, "max_tokens": 12}
TRITON = Path(distribution("nvidia-pytriton").locate_file("pytriton/tritonserver"))


@pytest.fixture(scope="module")
def model(checkpoints):
    """Unlike the built-in model, it has a text head, if a random one."""
    return checkpoints() / "fp8"


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("triton")
    config, rng = json.loads((model / "transformer/config.json").read_text()), torch.Generator().manual_seed(0)
    shapes = {"lora_A": (4, config["hidden_size"]), "lora_B": (config["intermediate_size"], 4)}
    factors = {f"layers.0.mlp.up_proj.{name}.weight": torch.randn(size, generator=rng) for name, size in shapes.items()}
    save_file(factors, folder / "odd.safetensors")
    flags = ["--no-guardrails", f"--lora=odd={folder}/odd.safetensors", "--additional-config", json.dumps(policy(1, 0))]
    assert main(["triton", str(folder / "models"), f"--model={model}", *flags]) == 0

    def command(port):
        where = [f"--model-repository={folder / 'models'}", f"--backend-directory={TRITON / 'backends'}"]
        listeners = [
            "--http-address=127.0.0.1",
            f"--http-port={port}",
            "--allow-grpc=false",
            "--allow-metrics=false",
        ]
        return [
            TRITON / "bin/tritonserver",
            *where,
            *listeners,
            "--disable-auto-complete-config",
        ]  # It would import twice.

    # Triton embeds Python, which finds its library by the one and the venv by the other.
    python = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"), "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    with running(command, "/v2/health/ready", folder / "log", **python) as started:
        yield started


def ask(server, route="generate", status=200, **inputs):
    body = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in inputs.items()}
    code, reply = server.request(f"/v2/models/cosmos3/{route}", {"text_input": PROMPT} | body)
    assert code == status, reply
    return [json.loads(line.removeprefix(b"data: ")) for line in reply.splitlines() if line]


def render(server, **fields):
    [reply] = ask(server, generation_parameters=CLIP | fields)
    return base64.b64decode(reply["media_output"]), json.loads(reply["media_info"])


def test_the_clip_is_our_engines_under_the_stored_policy(server, model):
    content, info = render(server)
    with engine(model) as ours:
        fields = CLIP | AS_OVER_HTTP | {"additional_config": policy(1, 0)}
        [expected] = ours.generate(PROMPT, output=".mp4", **fields).result()
    assert np.array_equal(frames_of(content), frames_of(expected.content))
    assert (info["media_type"], info["precision_trace"]) == ("video/mp4", ["W8A16", "W8A8", "W8A8", "W8A8"])


def test_a_request_brings_its_own_policy_and_first_frame(server):
    image, info = render(server, num_frames=1, seed=8)
    assert info["media_type"] == "image/png"
    _, info = render(server, input_reference=data_url(image, "image/png"), additional_config=policy(0, 1), style="x")
    assert (info["mode"], info["precision_trace"]) == ("image2video", ["W8A8", "W8A8", "W8A8", "W8A16"])
    assert info["warnings"][0].startswith("style has no effect")


def test_text_is_the_same_whole_and_streamed(server):
    counts = {"return_num_input_tokens": True, "return_num_output_tokens": True, "sampling_parameters": GREEDY}
    [whole] = ask(server, exclude_input_in_output=True, **counts)
    *pieces, last = ask(server, "generate_stream", stream=True, **counts)
    [echoed] = ask(server, sampling_parameters=GREEDY)
    assert len(pieces) > 1 and "".join(piece["text_output"] for piece in [*pieces, last]) == whole["text_output"]
    assert echoed["text_output"] == PROMPT + whole["text_output"] and "num_input_tokens" not in echoed
    assert last["num_output_tokens"] == whole["num_output_tokens"] == 12
    assert last["num_input_tokens"] == whole["num_input_tokens"] > 1


def test_an_adapter_is_chosen_by_name(server):
    assert render(server, lora={"name": "odd"})[0] != render(server)[0]
    assert ask(server, sampling_parameters=GREEDY | {"lora_name": "odd"}) != ask(server, sampling_parameters=GREEDY)


def test_text_is_answered_while_a_clip_runs(server):
    with ThreadPoolExecutor(1) as pool:
        clip = pool.submit(render, server, num_inference_steps=100, num_frames=17)
        for _ in range(3):
            ask(server, sampling_parameters={"max_tokens": 1})
        assert not clip.done()
        assert len(clip.result()[1]["precision_trace"]) == 100


def test_bad_input_is_refused_and_the_model_lives_on(server):
    [reply] = ask(server, status=400, generation_parameters={"num_frame": 5})
    assert "Did you mean 'num_frames'" in reply["error"]
    [reply] = ask(server, status=400, generation_parameters={"input_reference": str(server.log)})
    assert "not read here" in reply["error"]
    assert render(server)[1]["seed"] == 3


def test_it_listens_on_loopback_alone(server):
    assert server.listening_on() == {"127.0.0.1"}
