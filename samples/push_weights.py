"""Train tiny-world for a few steps, and push the weights to two sleeping FP8 replicas.

Run it from the repository's root, for the training code: python -m samples.push_weights
"""

import shutil
import tempfile
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import torch
from diffusers import Cosmos3OmniPipeline
from safetensors.torch import load_file, save_file

from cosmos3 import Cosmos3Engine, Cosmos3Replicas, InputError
from training.checkpoint import CHECKPOINT
from training.flow import flow_loss

PROMPT = "The red circle moves left."


def rollout(engine: Cosmos3Engine) -> Future:
    return engine.generate(PROMPT, seed=0, num_inference_steps=10, output="latents")


def train(latents: np.ndarray, steps: int = 3) -> dict[str, torch.Tensor]:
    """Flow matching on one rollout, played backwards."""
    pipe = Cosmos3OmniPipeline.from_pretrained(CHECKPOINT, enable_safety_checker=False)
    tokens, _ = pipe.tokenize_prompt(PROMPT, num_frames=17, height=64, width=64, fps=12)
    target = torch.from_numpy(latents).flip(2).repeat(4, 1, 1, 1, 1)
    optimizer = torch.optim.Adam(pipe.transformer.parameters(), lr=1e-3)
    for step in range(steps):
        loss = flow_loss(pipe, [tokens], target, torch.ones(4, target.shape[2], dtype=torch.bool), fps=12)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")
    return pipe.transformer.state_dict()


def save_as_fp8(weights: dict[str, torch.Tensor], folder: Path) -> Path:
    """The FP8 checkpoint with these weights in place of its own. Like an update, it keeps the input scales."""
    shutil.copytree(CHECKPOINT.with_name("fp8"), folder)
    file = folder / "transformer" / "diffusion_pytorch_model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, weight in weights.items():
        stored[name] = weight = weight.bfloat16()
        if f"{name}_scale" in stored:
            stored[f"{name}_scale"] = scale = weight.abs().max().float() / 448
            stored[name] = (weight.float() / scale).to(torch.float8_e4m3fn)
    save_file(stored, file)
    return folder


def main(replicas: Cosmos3Replicas) -> None:
    replicas.init_weight_update_communicator()
    before = rollout(replicas).result()[0].content

    replicas.sleep(level=2)  # The trainer has the devices to itself.
    weights = train(before)
    replicas.update_named_weights(weights)
    replicas.wake_up()

    zeros = {"proj_in.weight": torch.zeros_like(weights["proj_in.weight"])}
    for wrong in ({"proj_inn.weight": torch.zeros(1)}, {"proj_out.weight": torch.zeros(3, 3)}):
        try:
            replicas.update_named_weights(zeros | wrong)
        except InputError as error:
            print(f"refused: {error}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = save_as_fp8(weights, Path(scratch) / "fp8")
        with Cosmos3Engine.from_pretrained(folder, enable_safety_checker=False) as fresh:
            expected = rollout(fresh).result()[0].content
    assert not np.array_equal(expected, before), "Training changed nothing."

    replicas.pause_generation()  # So that both requests are there at once, and each replica takes one.
    futures = [rollout(replicas), rollout(replicas)]
    replicas.resume_generation()
    for [media] in (future.result() for future in futures):
        assert np.array_equal(media.content, expected), "A replica differs from the fresh load."
        print(f"replica {media.record['run']['replica']} equals a fresh load of the trained weights")


if __name__ == "__main__":
    with Cosmos3Replicas.from_pretrained("tiny-world", revision="fp8", replicas=2, enable_safety_checker=False) as fp8:
        main(fp8)
