"""The simulator, the pixel checker and the training code behind tiny-world."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition

from training import scenes, vae
from training.checker import read_clip, track
from training.checkpoint import CHECKPOINT, DEFAULTS, build_pipeline
from training.dataset import Clips, Dataset
from training.flow import step_loss
from training.loop import Plan, fit
from training.prompts import LABELS, TRAINING_LABELS, Label, held_out_prompts
from training.tokenizer import build_tokenizer
from training.transformer import Inputs, predict

SAMPLES = Path(__file__).parents[2] / "samples"


def clip_of(label, seed=0):
    return scenes.render(scenes.Scene(label.colour, label.shape, scenes.random_path(label.motion, random.Random(seed))))


def test_pushes_move_the_shape_until_a_wall_stops_it():
    path = scenes.push(torch.tensor([30.0, 30.0]), torch.tensor([[1.0, -0.25]] * 10))
    assert path[1].tolist() == [34, 29]
    assert path[-1].tolist() == [scenes.HIGHEST[0], 20]


def test_a_scenes_actions_reproduce_its_pixels():
    scene = scenes.Scene("red", "ball", scenes.random_pushes(random.Random(1)))
    assert scene.actions.abs().max() <= 1.001
    torch.testing.assert_close(track(scenes.render(scene)), scenes.push(scene.path[0], scene.actions), atol=0.4, rtol=0)


def test_checker_reads_every_label_from_the_simulator():
    assert [read_clip(clip_of(label, seed)) for seed, label in enumerate(LABELS)] == LABELS


def test_checker_does_not_pass_the_wrong_clip():
    label = Label("red", "ball", "left")
    clip = clip_of(label)
    assert read_clip(clip.flip(0)) == replace(label, motion="right")
    assert read_clip(clip.flip(1)).colour != "red"
    assert read_clip(clip[:1].expand_as(clip)).motion == "unclear"
    assert read_clip(clip[[0] * 8 + [-1] * 9]).motion == "unclear"
    assert read_clip(torch.maximum(clip, clip.flip(0))) is None
    assert read_clip(scenes.empty_room().expand_as(clip)) is None
    assert read_clip(torch.rand_like(clip)) is None


def test_sample_prompts_are_distinct_and_unseen():
    seen = {prompt for label in TRAINING_LABELS for prompt in label.prompts()}
    unseen = dict(held_out_prompts()).keys()
    assert len(unseen) >= 100 and not unseen & seen
    files = [SAMPLES / "tiny-world.jsonl", SAMPLES / "tiny-world-tuning.jsonl"]
    prompts = [json.loads(line)["prompt"] for file in files for line in file.read_text().splitlines()]
    assert len(prompts) == len(set(prompts) & unseen) == 48


def test_known_words_are_one_token_and_others_survive():
    tokenizer = build_tokenizer()
    for prompt in (prompt for label in LABELS for prompt in label.prompts()):
        assert len(tokenizer.encode(prompt)) == len(prompt.split()) + 1
    assert tokenizer.decode(tokenizer.encode("Ein Würfel 🎲")) == "Ein Würfel 🎲"


def test_the_checkpoint_stores_the_defaults_that_are_measured():
    assert json.loads((CHECKPOINT / "cosmos3_defaults.json").read_text())["defaults"] == DEFAULTS


@torch.no_grad()
def test_whole_clip_vae_equals_diffusers():
    model, pixels = vae.build_vae(0), torch.rand(2, 3, 13, 16, 24) * 2 - 1
    latents = vae.encode(model, pixels)
    torch.testing.assert_close(latents, model.encode(pixels).latent_dist.mode(), atol=1e-4, rtol=0)
    torch.testing.assert_close(vae.decode(model, latents).clamp(-1, 1), model.decode(latents).sample, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["video", "image", "forward_dynamics", "policy"])
@torch.no_grad()
def test_batched_forward_equals_diffusers(mode):
    pipe = build_pipeline(vae.build_vae(0), seed=0)
    for weight in pipe.transformer.parameters():
        weight.add_(0.05 * torch.randn_like(weight))
    calls = []
    pipe.transformer.register_forward_hook(lambda _, args, kwargs, out: calls.append((kwargs, out)), with_kwargs=True)
    acting = mode not in ("video", "image")
    if acting:
        action = CosmosActionCondition(mode, 4, "pusht", 256, torch.randn(4, 2), image=torch.rand(3, 32, 48))
        settings = {"action": action}
    else:
        settings = {"height": 32, "width": 48, "num_frames": 9 if mode == "video" else 1}
    pipe("A red ball falls.", fps=12, num_inference_steps=1, output_type="latent", **settings)

    # The two guidance passes have prompts of different lengths, so as one batch they also exercise the padding.
    given = calls[0][0]
    latents = given["vision_tokens"][0].repeat(2, 1, 1, 1, 1)
    inputs = Inputs(
        prompts=[kwargs["input_ids"].tolist() for kwargs, _ in calls],
        latents=latents,
        noisy_frames=(torch.arange(latents.shape[2]) >= int(acting)).expand(2, -1),
        timesteps=given["vision_timesteps"][:2],
        fps=12,
        actions=given["action_tokens"][0][:, :2].repeat(2, 1, 1) if acting else None,
        noisy_actions=mode == "policy",
    )
    video, actions = predict(pipe.transformer, inputs)
    expected = torch.cat([out[0][0] for _, out in calls])
    torch.testing.assert_close(video[:, :, int(acting) :], expected[:, :, int(acting) :], atol=1e-4, rtol=0)
    if mode == "policy":
        torch.testing.assert_close(actions, torch.stack([out[2][0][:, :2] for _, out in calls]), atol=1e-4, rtol=0)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    rows = len(TRAINING_LABELS)
    clips = Clips(torch.randn(rows, 2, vae.CHANNELS, 3, 2, 2), torch.randn(rows, 2, 8, 2))
    data = Dataset(clips, clips, torch.zeros(vae.CHANNELS), torch.ones(vae.CHANNELS))
    steps_run = []

    def train(name, stop_at=None):
        pipe = build_pipeline(vae.build_vae(0), seed=0)

        def loss_at(step, rng):
            if step == stop_at:
                raise InterruptedError
            steps_run.append(step)
            return step_loss(pipe, data, step, rng)

        matrices = [pipe.transformer.layers[0].mlp_moe_gen.up_proj.weight]
        fit(pipe.transformer, matrices, loss_at, Plan(4, 1e-2, save_every=2), tmp_path / name)
        return pipe.transformer.state_dict()

    unbroken = train("unbroken.pt")
    with pytest.raises(InterruptedError):
        train("broken.pt", stop_at=3)
    torch.testing.assert_close(train("broken.pt"), unbroken, atol=0, rtol=0)
    assert steps_run == [0, 1, 2, 3, 0, 1, 2, 2, 3]
    assert unbroken["proj_out.weight"].any()
