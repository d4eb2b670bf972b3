"""The transformer's training: flow matching on a mix of video and action tasks."""

import random
from functools import partial
from pathlib import Path

import torch
from diffusers import Cosmos3OmniPipeline
from torch import Tensor

from training.dataset import Clips, Dataset
from training.loop import Plan, fit
from training.prompts import TRAINING_LABELS, casual
from training.scenes import FPS, FRAMES, SIZE
from training.transformer import Inputs, predict

PROMPTS_PER_STEP, CLIPS_PER_PROMPT, ACTION_CLIPS = 8, 2, 8
TRAINING_SHIFT = 4.0  # Colour, shape and path are all settled at high noise, so most samples go there.
OTHER_FPS = 24  # What a diffusers call uses unless told otherwise.


def random_sigmas(count: int) -> Tensor:
    """One noise level from each of `count` equal strata, which steadies the gradient of a small batch."""
    uniform = 0.01 + 0.99 * (torch.randperm(count) + torch.rand(count)) / count
    return TRAINING_SHIFT * uniform / (1 + (TRAINING_SHIFT - 1) * uniform)


def pick(clips: Clips, rows: Tensor) -> Clips:
    columns = torch.randint(clips.latents.shape[1], rows.shape)
    return Clips(clips.latents[rows, columns], clips.actions[rows, columns])


def flow_loss(
    pipe: Cosmos3OmniPipeline,
    prompts: list[list[int]],
    latents: Tensor,
    noisy_frames: Tensor,
    fps: float,
    actions: Tensor | None = None,
    noisy_actions: bool = False,
) -> Tensor:
    sigmas = random_sigmas(len(latents))
    mask = noisy_frames[:, None, :, None, None]
    velocity = torch.randn_like(latents) - latents
    latents = latents + mask * sigmas.view(-1, 1, 1, 1, 1) * velocity
    action_velocity = None
    if actions is not None and noisy_actions:
        action_velocity = torch.randn_like(actions) - actions
        actions = actions + sigmas.view(-1, 1, 1) * action_velocity
    inputs = Inputs(prompts, latents, noisy_frames, (1000 * sigmas).floor(), fps, actions, noisy_actions)
    predicted, predicted_actions = predict(pipe.transformer, inputs)
    loss = (mask * (predicted - velocity).square()).mean()
    return loss if action_velocity is None else loss + 0.3 * (predicted_actions - action_velocity).square().mean()


def video_loss(pipe: Cosmos3OmniPipeline, data: Dataset, rng: random.Random, still: bool = False) -> Tensor:
    """Text-to-video, with some clips given their first one or two latent frames; or text-to-image."""
    templated = rng.random() < (0.5 if still else 0.2)
    fps = OTHER_FPS if rng.random() < (0.5 if templated else 0.05) else FPS
    rows = rng.sample(range(len(TRAINING_LABELS)), PROMPTS_PER_STEP)
    prompts = []
    for row in rows:
        text = rng.choice(TRAINING_LABELS[row].prompts())
        if still and rng.random() < 0.5:
            text = " ".join(text.split()[:3]) + "."
        described, empty = pipe.tokenize_prompt(
            casual(text, rng),
            num_frames=1 if still else FRAMES,
            height=SIZE,
            width=SIZE,
            fps=fps,
            add_duration_template=templated,
            add_resolution_template=templated,
        )
        prompts.append(empty if rng.random() < 0.1 else described)
    latents = pick(data.described, torch.tensor(rows).repeat_interleave(CLIPS_PER_PROMPT)).latents
    latents = latents[:, :, :1] if still else latents
    given = torch.tensor(rng.choices([0, 1, 2], [1, 0, 0] if still else [82, 15, 3], k=len(latents)))
    return flow_loss(pipe, prompts, latents, torch.arange(latents.shape[2]) >= given[:, None], fps)


def action_loss(pipe: Cosmos3OmniPipeline, data: Dataset, rng: random.Random) -> Tensor:
    """One action task under one caption. Only a policy's caption describes its clips; the others must ignore theirs."""
    mode = rng.choices(["forward_dynamics", "inverse_dynamics", "policy"], [76, 14, 10])[0]
    fps = OTHER_FPS if rng.random() < 0.1 else FPS
    row = rng.randrange(len(TRAINING_LABELS))
    label = TRAINING_LABELS[row]
    text = rng.choice(label.prompts())
    if mode == "policy":
        clips = pick(data.described, torch.full((ACTION_CLIPS,), row))
    else:
        source = data.pushed if rng.random() < 0.85 else data.described
        clips = pick(source, torch.randint(len(TRAINING_LABELS), (ACTION_CLIPS,)))
        text = rng.choice([text, f"Push the {label.colour} {label.shape}.", f"The {label.shape} is pushed.", ""])
    canvas = rng.choice([256, 256, 640])
    view = rng.choices(["ego_view", "third_person_view", "wrist_view", "concat_view"], [14, 4, 1, 1])[0]
    caption, empty = pipe.tokenize_prompt(
        text, num_frames=FRAMES, height=canvas, width=canvas, fps=fps, action_mode=mode, action_view_point=view
    )
    frames = clips.latents.shape[2]
    noisy_frames = (torch.arange(frames) >= (frames if mode == "inverse_dynamics" else 1)).expand(ACTION_CLIPS, -1)
    prompt = empty if rng.random() < 0.25 else caption
    return flow_loss(pipe, [prompt], clips.latents, noisy_frames, fps, clips.actions, mode != "forward_dynamics")


def step_loss(pipe: Cosmos3OmniPipeline, data: Dataset, step: int, rng: random.Random) -> Tensor:
    loss = video_loss(pipe, data, rng) + 0.6 * action_loss(pipe, data, rng)
    return loss + 0.3 * video_loss(pipe, data, rng, still=True) if step % 8 == 0 else loss


def train_transformer(pipe: Cosmos3OmniPipeline, data: Dataset, plan: Plan, file: Path) -> None:
    matrices = [weight for weight in pipe.transformer.layers.parameters() if weight.ndim == 2]
    fit(pipe.transformer, matrices, partial(step_loss, pipe, data), plan, file)
