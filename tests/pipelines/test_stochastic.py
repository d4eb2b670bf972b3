"""Stochastic steps for reinforcement learning, against SGLang's controller and diffusers' transformer."""

import json
import math
import pickle

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang_oracle import definitions

from cosmos3 import Cosmos3Replicas, Cosmos3Warning, InputError
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.cluster.replica import Replica
from cosmos3.cluster.router import Router
from cosmos3.engine.loader import Capacity, Loader
from cosmos3.pipelines import loop
from cosmos3.runtime.placement import Placement
from training.checker import read_clip
from training.checkpoint import CHECKPOINT
from training.prompts import Label
from training.transformer import Inputs, predict

PROMPT = "A red ball falls."
SMALL = {"height": 32, "width": 32, "num_frames": 9, "seed": 3, "output_type": "latent", "rollout": True}


@pytest.fixture(scope="module")
def pipe(load):
    return load("tiny-world")


@st.composite
def step_settings(draw):
    steps, kind = draw(st.integers(1, 5)), draw(st.sampled_from(["sde", "cps", "ode"]))
    chosen = draw(st.none() | st.lists(st.integers(0, steps - 1)))
    no_density = kind == "ode" or (kind == "cps" and (chosen is None or steps - 1 in chosen))
    fields = {"sde_type": kind, "log_prob_no_const": no_density or draw(st.booleans())}
    drawing = {"noise_level": draw(st.floats(0.05, 0.95)), "sde_step_indices": chosen}
    return steps, fields | (drawing if kind != "ode" else {})


@settings(max_examples=25, deadline=None, derandomize=True)
@given(step_settings(), st.sampled_from([1.0, 3.0, 10.0]))
def test_steps_equal_sglangs(pipe, drawn, shift):
    path = "runtime/post_training/flow_rollout_controller.py"
    sglang = definitions(path, "FlowRolloutController", "_LOG_SQRT_2PI", math=math)
    (steps, fields), velocities, compute = drawn, [], loop.velocities
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "velocities", lambda *args: velocities.append(compute(*args)) or velocities[-1])
        named = {f"rollout_{name}": value for name, value in fields.items()}
        out = pipe(PROMPT, num_inference_steps=steps, flow_shift=shift, **SMALL, **named)

    generator, sigmas = torch.Generator().manual_seed(SMALL["seed"]), out.trajectory.sigmas
    latents = [torch.randn(out.video.shape, generator=generator)]
    controller = sglang.FlowRolloutController(
        **{"noise_level": 0.7, "sde_step_indices": None} | fields,
        **dict.fromkeys(["shard_for_sp", "gather_for_sp"], lambda _, tensor: tensor),
        debug_mode=False,
        generator=generator,
        return_dit_trajectory=False,
        return_step_indices=None,
        sigmas=sigmas,
        latents_shape=out.video.shape,
    )
    for step, [[velocity]] in enumerate(velocities):
        latents.append(controller.flow_sde_sampling(None, velocity, latents[-1], *sigmas[step : step + 2], step))
    torch.testing.assert_close(out.trajectory.latents, dict(enumerate(latents)), atol=1e-4, rtol=0)
    torch.testing.assert_close(out.trajectory.log_probs, controller.collect_rollout_log_probs()[0], atol=1e-5, rtol=0)
    assert torch.equal(out.video, out.trajectory.latents[steps])


@pytest.mark.parametrize(
    ("fields", "given_frames"),
    [
        ({}, 0),
        ({"rollout_sde_type": "cps", "rollout_log_prob_no_const": True}, 0),
        ({"rollout_sde_step_indices": [1, 2], "image": torch.zeros(3, 32, 32)}, 1),
    ],
)
def test_a_trainer_recomputes_the_log_probs_with_its_own_model(pipe, fields, given_frames):
    trainer, path = oracle.load(CHECKPOINT), pipe(PROMPT, num_inference_steps=4, **SMALL, **fields).trajectory
    noisy = (torch.arange(3) >= given_frames).expand(2, -1)

    def log_prob(step):
        latents, timesteps = path.latents[step].repeat(2, 1, 1, 1, 1), path.timesteps[step].repeat(2)
        prompted, negative = predict(trainer.transformer, Inputs(path.token_ids, latents, noisy, timesteps, 12))[0]
        return path.log_prob(step, (negative + 2 * (prompted - negative))[None])

    torch.testing.assert_close(torch.stack([log_prob(step) for step in range(4)]), path.log_probs, atol=1e-4, rtol=0)
    log_prob(1).backward()
    weight = trainer.transformer.proj_out.weight
    with torch.no_grad():
        weight += 0.01 * weight.grad / weight.grad.norm()
    assert log_prob(1) > path.log_probs[1] + 1e-4


@pytest.mark.parametrize("kind", ["sde", "cps"])
def test_clips_still_show_the_prompt(pipe, kind):
    out = pipe(PROMPT, seed=0, output_type="pt", rollout=True, rollout_sde_type=kind, rollout_log_prob_no_const=True)
    assert read_clip(out.video) == Label("red", "ball", "down")
    assert max(latents.std() for latents in out.trajectory.latents.values()) < 1.1


def test_only_the_latents_asked_for_are_kept(pipe):
    whole, thin = (
        pipe(PROMPT, num_inference_steps=3, rollout_return_step_indices=kept, **SMALL).trajectory
        for kept in (None, [2, 3])
    )
    torch.testing.assert_close(thin.latents, {step: whole.latents[step] for step in (2, 3)}, atol=0, rtol=0)
    assert torch.equal(thin.log_probs, whole.log_probs)
    with pytest.raises(InputError, match=r"needs latents 1 and 2, but those kept are \[2, 3\]"):
        thin.log_prob(1, thin.latents[2])
    with pytest.raises(InputError, match="velocity has shape"):
        thin.log_prob(2, thin.latents[2][0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pass_budget": 0.5}, "pass_budget cannot go with rollout"),
        ({"sea_cache": 0.2}, "sea_cache cannot go with rollout"),
        ({"callback_on_step_end": lambda *_: {}}, "callback_on_step_end"),
        ({"rollout_sde_type": "cps"}, "last step draws no noise"),
        ({"rollout_sde_type": "cps", "rollout_noise_level": 1.5}, "replaces all the noise"),
        ({"rollout_noise_level": 0}, "no step has a density"),
        ({"rollout_sde_step_indices": [35]}, "from 0 to 34"),
        ({"rollout_return_step_indices": [36]}, "from 0 to 35"),
        ({"mode": "policy", "domain_name": "pusht", "image": torch.zeros(3, 32, 32), "num_frames": None}, "not policy"),
        ({"control_videos": {"edge": torch.zeros(9, 3, 32, 32)}}, "not transfer"),
        ({"scheduler": {"_class_name": "UniPCMultistepScheduler"}, "sigma_grid": "scheduler"}, "scheduler"),
    ],
)
@pytest.mark.filterwarnings("ignore::cosmos3.Cosmos3Warning")
def test_what_would_make_them_wrong_is_refused(pipe, fields, message):
    with pytest.raises(InputError, match=message):
        pipe(PROMPT, **SMALL | fields)


def test_sound_and_fixed_samplers_are_refused(load, checkpoints):
    with pytest.raises(InputError, match="not sound"):
        load(checkpoints() / "dense")(PROMPT, enable_sound=True, **SMALL)
    with pytest.raises(InputError, match="its own sampler"):
        load("tiny-sim")(PROMPT, **SMALL)


def test_its_settings_do_nothing_without_it(pipe):
    with pytest.warns(Cosmos3Warning, match="rollout_sde_type has no effect without rollout"):
        out = pipe(PROMPT, num_inference_steps=1, rollout_sde_type="cps", **SMALL | {"rollout": False})
    assert out.trajectory is None


def test_its_record_makes_the_same_picture(pipe, cli, tmp_path):
    out = pipe(PROMPT, num_inference_steps=3, **SMALL | {"num_frames": 1, "output_type": "pil"})
    out.save(tmp_path / "first.png")
    out.save(tmp_path / "record.json")
    finished = cli("generate", "--model", "tiny-world", "-i", "record.json", "-o", "again.png")
    assert "only in Python" in finished.err and json.loads((tmp_path / "record.json").read_text())["rollout"]
    assert (tmp_path / "again.png").read_bytes() == (tmp_path / "first.png").read_bytes()


def test_replicas_return_each_samples_trajectory(pipe):
    loader = Loader(open_checkpoint(locate("tiny-world")), Placement.choose("cpu"), False, Capacity(cache_tokens=1024))
    router = Router([Replica(loader, 0, 0)], loader)
    fields = {"num_frames": 5, "num_inference_steps": 3, "rollout": True}
    with Cosmos3Replicas(router, loader) as replicas:
        group = replicas.generate(PROMPT, n=2, seed=7, **fields).result()
    for seed, media in enumerate(pickle.loads(pickle.dumps(group)), 7):
        alone = pipe(PROMPT, seed=seed, output_type="latent", **fields).trajectory
        torch.testing.assert_close(media.trajectory.latents, alone.latents, atol=1e-4, rtol=0)
        assert torch.equal(media.trajectory.log_probs, alone.log_probs)
    assert not torch.equal(*(media.trajectory.log_probs for media in group))
