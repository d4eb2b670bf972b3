"""The built-in causal model, and the code that trains it."""

import json
import random

import pytest
import torch
from diffusers import Cosmos3OmniTransformer
from sglang_oracle import definitions
from transformers import AutoTokenizer

from cosmos3 import InputError
from cosmos3.checkpoint.source import locate
from cosmos3.pipelines import loop
from training import scenes
from training.checker import read_look
from training.checkpoint import CHECKPOINT as TINY_WORLD
from training.sim import flow, train
from training.sim.checkpoint import CHECKPOINT
from training.sim.episodes import CENTRE, random_actions, random_start
from training.sim.evaluate import as_video, begin, distances
from training.sim.model import RECENT, SINKS, Frames, predict, read_prompt


@pytest.fixture(scope="module")
def pipe(load):
    return load("tiny-sim")


@pytest.mark.parametrize("look", [("green", "triangle"), ("white", "square")])
def test_it_follows_actions_and_keeps_its_look(pipe, look):
    rng = random.Random(str(look))
    start, actions = random_start(rng), random_actions(48, rng)
    video = as_video(begin(pipe, look, start, seed=0).step(actions))
    assert distances(video, look, scenes.push(start, actions)[1:]).mean() < 4
    assert distances(video, look, start.expand(48, 2)).mean() > 8
    assert read_look(video[-4:]) == look


@pytest.mark.parametrize(
    ("prompt", "look"),
    [
        ("A cyan box.", ("cyan", "square")),
        ("Push the red ball.", ("red", "ball")),
        ("blue square", ("blue", "square")),
        ("A GREEN Triangle", ("green", "triangle")),
    ],
)
def test_with_no_image_the_prompts_shape_stands_in_the_centre(pipe, prompt, look):
    for seed in range(3):
        video = pipe(prompt, num_frames=9, seed=seed, output_type="pt").video
        assert read_look(video) == look
        assert distances(video, look, CENTRE.expand(9, 2)).max() < 2


@pytest.mark.parametrize("has_actions", [True, False])
def test_the_engines_cached_steps_equal_the_masked_pass_of_training(pipe, monkeypatch, has_actions):
    seen, compute = [], loop.velocities

    def watched(model, states, plan):
        [[velocity]] = result = compute(model, states, plan)
        seen.append((states[0].streams[0].latents[:, :, 0], states[0].sigma, velocity[:, :, 0]))
        return result

    monkeypatch.setattr(loop, "velocities", watched)
    actions = random_actions(24, random.Random(0))
    given = {"actions": actions} if has_actions else {"num_frames": 25}
    clean = pipe("A red ball.", seed=0, output_type="latent", **given).video.transpose(1, 2)
    noisy, sigmas, velocities = zip(*seen, strict=True)

    numbers = torch.cat([torch.arange(7), torch.arange(7).repeat_interleave(4)])[None]
    latents, levels = torch.cat([clean, torch.stack(noisy, 1)], 1), torch.tensor([[0.0] * 7 + list(sigmas)])
    frames = Frames(latents, actions.view(6, 4, 2)[numbers - 1], (numbers == 0) | (not has_actions), numbers, levels)
    model = Cosmos3OmniTransformer.from_pretrained(CHECKPOINT / "transformer", torch_dtype=torch.float32)
    ids = flow.tokenize(AutoTokenizer.from_pretrained(CHECKPOINT / "text_tokenizer"), "A red ball.", scenes.SIZE)
    predicted = predict(model, [read_prompt(model, ids)], frames, scenes.FPS)[:, 7:]
    torch.testing.assert_close(torch.stack(velocities, 1), predicted, atol=1e-4, rtol=0)


def test_it_is_small_and_has_one_revision():
    assert sum(path.stat().st_size for path in locate("tiny-sim").root.rglob("*") if path.is_file()) <= 5_000_000
    with pytest.raises(InputError, match="tiny-sim has no revision 'fp8'"):
        locate("tiny-sim", "fp8")


def test_sglang_reads_its_manifest_as_it_was_trained():
    sglang = definitions("configs/models/dits/cosmos_dreams.py")
    manifest = sglang.load_cosmos_dreams_manifest(json.loads((CHECKPOINT / "transformer/config.json").read_text()))
    window = json.loads((CHECKPOINT / "config.json").read_text())["model"]["config"]
    profile = sglang.resolve_inference_profile(manifest, history_mode="sliding", history_max_frames=901, **window)
    assert (profile.sink_frames, profile.window_frames) == (SINKS, RECENT)


def test_training_writes_a_checkpoint_that_runs(load, tmp_path, monkeypatch):
    monkeypatch.setattr(flow, "CAPTIONS", flow.STARTS)
    train.main(["--work", str(tmp_path / "work"), "--out", str(tmp_path / "out"), "--paths", "1", "--steps", "1"])
    shipped, made = ({path.relative_to(root) for path in root.rglob("*")} for root in (CHECKPOINT, tmp_path / "out"))
    assert made == shipped
    before, after = (
        Cosmos3OmniTransformer.from_pretrained(root / "transformer") for root in (TINY_WORLD, tmp_path / "out")
    )
    assert not torch.equal(before.layers[0].mlp_moe_gen.up_proj.weight, after.layers[0].mlp_moe_gen.up_proj.weight)
    assert torch.equal(before.layers[0].mlp.up_proj.weight, after.layers[0].mlp.up_proj.weight)
    assert len(load(tmp_path / "out")("A red ball.", num_frames=5).video) == 5
