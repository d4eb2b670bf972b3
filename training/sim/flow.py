"""tiny-sim's training: flow matching on one latent frame at a time, given a history that may be flawed."""

import json
import random
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers import Cosmos3OmniTransformer
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from training.loop import Plan, fit
from training.prompts import NOUNS, Label, casual
from training.scenes import FPS, MOTIONS, SIZE
from training.sim.episodes import IDLE_EVERY, LOOKS, Episodes
from training.sim.model import ACTIONS, SIGMAS, Frames, Prompt, predict, read_prompt

CLIPS, RUN = 7, 4  # A step learns from runs of this many consecutive latent frames.
STARTS = 24  # And from this many first frames.
CAPTIONS = 3000
OPENINGS = ("A ", "The ", "Push the ", "Push a ", "Steer a ", "Move the ", "")
OTHER_FPS = 24
LATEST = 100_000  # The highest frame number trained on: nine hours of play.
FRAMING = "This video is captured from a first-person perspective looking at the scene."


class Caption(NamedTuple):
    prompt: Prompt
    look: int  # In LOOKS.


def random_text(rng: random.Random) -> tuple[str, int]:
    """A prompt and the look that it asks for. What it leaves unsaid is red, or a ball."""
    colour, shape = rng.choice(LOOKS)
    noun = rng.choice(NOUNS[shape])
    choices = (
        (casual(f"{rng.choice(OPENINGS)}{colour} {noun}.", rng), (colour, shape)),
        (casual(rng.choice(Label(colour, shape, rng.choice(MOTIONS)).prompts()), rng), (colour, shape)),
        (casual(f"{rng.choice(('A', 'The', 'Push the'))} {noun}.", rng), ("red", shape)),
        (rng.choice(("", "A shape.", "Push it.", "A robot arm picks up a cup.")), LOOKS[0]),
    )
    text, look = rng.choices(choices, (62, 28, 6, 4))[0]
    return text, LOOKS.index(look)


def tokenize(tokenizer: PreTrainedTokenizerBase, text: str, side: int | None) -> list[int]:
    """Inside the JSON caption of a square picture, or with no `side`, as it is."""
    if side:
        caption = {
            "cinematography": {"framing": FRAMING},
            "actions": [{"description": text.removesuffix(".") + "."}],
            "resolution": {"H": side, "W": side},
            "aspect_ratio": "1,1",
        }
        text = json.dumps(caption)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
    )
    return tokenizer.encode(f"{chat}{tokenizer.eos_token}<|vision_start|>")


def random_caption(model: Cosmos3OmniTransformer, tokenizer: PreTrainedTokenizerBase, rng: random.Random) -> Caption:
    text, look = random_text(rng)
    side = rng.choice((SIZE, SIZE, SIZE, 256, 640)) if text and rng.random() < 0.9 else None
    return Caption(read_prompt(model, tokenize(tokenizer, text, side)), look)


def noised(clean: Tensor, sigmas: Tensor) -> tuple[Tensor, Tensor]:
    """The noisy latents, and their velocities."""
    velocity = torch.randn_like(clean) - clean
    return clean + sigmas[..., None, None, None] * velocity, velocity


def random_sigmas(*shape: int) -> Tensor:
    return torch.tensor(SIGMAS)[torch.randint(len(SIGMAS), shape)]


def start_loss(model: Cosmos3OmniTransformer, data: Episodes, captions: list[Caption], fps: float) -> Tensor:
    """Frame 0 from the prompt alone. It is always centred, as four undistilled steps cannot choose among places."""
    sigmas = random_sigmas(len(captions), 1)
    sigmas[::2] = 1  # The look is chosen in the first step, where only the prompt can tell it.
    noisy, velocity = noised(data.centred[[caption.look for caption in captions]][:, None], sigmas)
    zeros = torch.zeros_like(sigmas)
    frames = Frames(noisy, torch.zeros(len(captions), 1, ACTIONS, 2), zeros == 0, zeros, sigmas)
    return (predict(model, [caption.prompt for caption in captions], frames, fps) - velocity).square().mean()


def random_runs(data: Episodes, rng: random.Random) -> tuple[Frames, Tensor]:
    """Frame 0 and RUN + 1 consecutive frames, all clean; and the same latents with the other look."""
    rows = []
    for _ in range(CLIPS):
        path, look = rng.randrange(len(data.latents)), rng.randrange(2)
        first = 1 if rng.random() < 0.15 else rng.randint(2, data.latents.shape[2] - 1 - RUN)
        picked = torch.tensor([0, *range(first, first + RUN + 1)])
        latents = data.latents[path, look, picked]
        if rng.random() < 0.5:
            latents[0] = data.padded[path, look]
        # Eviction never renumbers, so a run can lie at any distance from frame 0 and the prompt.
        later = 0 if first == 1 else rng.choice((0, rng.randrange(300), rng.randrange(LATEST)))
        actions = data.actions[path].unflatten(0, (-1, ACTIONS))[picked - 1]
        null = (picked == 0) | (path % IDLE_EVERY == 0 and rng.random() < 0.7)
        rows.append((latents, actions, null, picked + later * (picked > 0), data.latents[path, 1 - look, picked]))
    latents, actions, null, numbers, others = map(torch.stack, zip(*rows, strict=True))
    return Frames(latents, actions, null, numbers, torch.zeros(numbers.shape)), others


def velocities(
    model: Cosmos3OmniTransformer, prompts: list[Prompt], runs: Frames, history: Tensor, sigmas: Tensor, fps: float
) -> tuple[Tensor, Tensor]:
    """Predicted and true, for the last RUN frames of each run; or its first RUN if it follows frame 0."""
    made = torch.arange(1, RUN + 1) + (runs.numbers[:, 1:2] > 1)
    order = torch.arange(CLIPS)[:, None], torch.cat([torch.arange(RUN + 1).expand(CLIPS, -1), made], dim=1)
    noisy, velocity = noised(runs.latents[order][:, -RUN:], sigmas)
    frames = Frames(
        torch.cat([history[:, :-1], noisy], dim=1),
        runs.actions[order],
        runs.null[order],
        runs.numbers[order],
        torch.cat([runs.sigmas[:, :-1], sigmas], dim=1),
    )
    return predict(model, prompts, frames, fps)[:, -RUN:], velocity


def step_loss(
    model: Cosmos3OmniTransformer, data: Episodes, captions: list[Caption], step: int, rng: random.Random
) -> Tensor:
    fps = OTHER_FPS if rng.random() < 0.08 else FPS
    prompts = [caption.prompt for caption in rng.sample(captions, CLIPS)]  # Unrelated: frame 0 decides the look.
    runs, others = random_runs(data, rng)
    # A history that has faded towards another look teaches it to restore frame 0's, so that errors never add up.
    fade = (1.2 * torch.rand(CLIPS, 1) - 0.6).clamp(min=0) * (runs.numbers > 0)
    history = runs.latents.lerp(others, fade[..., None, None, None])
    history += 0.2 * torch.rand(CLIPS, 1, 1, 1, 1).square() * torch.randn_like(history)
    predicted, velocity = velocities(model, prompts, runs, history, random_sigmas(CLIPS, RUN), fps)
    return (predicted - velocity).square().mean() + 0.5 * start_loss(model, data, rng.sample(captions, STARTS), fps)


def train_generator(
    model: Cosmos3OmniTransformer, tokenizer: PreTrainedTokenizerBase, data: Episodes, plan: Plan, file: Path
) -> None:
    """The reasoner stays as it is, so each prompt is read once."""
    rng = random.Random(plan.seed)
    captions = [random_caption(model, tokenizer, rng) for _ in range(CAPTIONS)]
    generator = ("add_", "to_add_out", "moe_gen")
    matrices = [w for name, w in model.layers.named_parameters() if w.ndim == 2 and any(p in name for p in generator)]
    fit(model, matrices, partial(step_loss, model, data, captions), plan, file)
