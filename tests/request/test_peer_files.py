"""Files, flags and calls as the users of vLLM-Omni, diffusers and NVIDIA's framework write them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from engine_rig import mp4, picture, png
from helpers import SMALL, SMALL_FLAGS

from cosmos3 import Cosmos3Warning, InputError
from cosmos3.pipelines.resolve import resolve
from cosmos3.request.files import read_config
from cosmos3.request.profile import ModelProfile
from cosmos3.request.sources import parse_source

DEPLOY = """
pipeline: cosmos3_omni_deploy
async_chunk: false
stages:
  - stage_id: 0
    model_class_name: Cosmos3OmniDiffusersPipeline
    engine_extras: {additional_config: {cosmos3_mixed_precision: {first_steps: 5, last_steps: 5, reasoner: native}}}
    additional_config: {cosmos3_mixed_precision: {first_steps: 4, last_steps: 2}}
    engine_args: {additional_config: {cosmos3_mixed_precision: {first_steps: 1}}}
    default_sampling_params: {guidance_scale: 2, extra_args: {flow_shift: 4, use_duration_template: false}}
"""


@pytest.fixture
def plan(cli, checkpoints):
    return lambda *args, model="fp8": cli("generate", "--model", checkpoints() / model, "--dry-run", *args)


def test_a_deploy_file_gives_its_policy_and_defaults(plan):
    Path("deploy.yaml").write_text(DEPLOY)
    done = plan("--prompt", "a", "--negative-prompt", "b", "--config", "deploy.yaml", *SMALL_FLAGS)
    assert done.code == 0 and "warning" not in done.err
    [record] = done.lines
    assert (
        record["cosmos3_mixed_precision"].items() >= {"first_steps": 1, "last_steps": 2, "reasoner": "native"}.items()
    )
    assert (record["guidance_scale"], record["flow_shift"], record["add_duration_template"]) == (2, 4, False)


def test_a_deploy_file_amends_its_base_and_names_what_is_not_used(tmp_path):
    (tmp_path / "base.yaml").write_text(DEPLOY)
    stage = {"stage_id": 0, "devices": "0,1", "model_config": {"guardrails": False}}
    stage["default_sampling_params"] = {"max_sequence_length": 512, "extra_args": {"format_prompt_as_json": False}}
    (path := tmp_path / "own.json").write_text(
        json.dumps({"base_config": "base.yaml", "dtype": "x", "stages": [stage]})
    )
    with pytest.warns(Cosmos3Warning) as caught:
        fields = read_config(path).fields
    assert (fields["policy"].first_steps, fields["flow_shift"], fields["action_caption"]) == (1, 4, "text")
    said = " ".join(str(warning.message) for warning in caught)
    assert all(word in said for word in ("--no-guardrails", "--dtype", "devices", "max_sequence_length"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stages: [{stage_id: 0}, {stage_id: 1}]", "one stage"),
        ("stages: {stage_id: 0}", "one stage"),
        ("base_config: a.yaml", "leads back"),
        ("stages: [{additional_config: {cosmos3_mixed_precision: {first_step: 1}}}]", "first_step"),
        ("stages: [{engine_args: 3}]", "engine_args"),
    ],
)
def test_a_bad_deploy_file_is_named(tmp_path, text, message):
    (path := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=f"a.yaml: .*{message}"):
        read_config(path)


@pytest.mark.parametrize(
    ("fields", "entry_point", "size"),
    [
        ({"num_frames": 1}, "files", (1024, 1024)),
        ({"vision_path": "a.png"}, "files", (480, 832)),
        ({"vision_path": "a.png", "aspect_ratio": "3,4"}, "files", (736, 544)),
        ({"vision_path": "a.png", "resolution": "720"}, "files", (720, 1280)),
        ({"vision_path": "a.png"}, "http", (720, 1280)),
        ({"num_frames": 1}, "python", (720, 1280)),
    ],
)
def test_distilled_models_have_the_frameworks_tiers(fields, entry_point, size):
    model = replace(ModelProfile("4step"), is_super=True, fixed_sigmas=(1, 0.9375, 0.83, 0.625))
    assert resolve(parse_source(fields, "test"), entry_point, model).size == size


@pytest.mark.parametrize(
    ("mode", "domain", "own", "width"),
    [
        ("policy", "hand_pose", {}, 57),
        ("inverse_dynamics", "hand_pose", {}, 57),
        ("policy", "droid_lerobot", {"raw_action_dim": 8}, 8),
    ],
)
def test_diffusers_action_brings_its_width(load, checkpoints, mode, domain, own, width):
    from diffusers import CosmosActionCondition

    action = CosmosActionCondition(mode, 4, domain, 256, video=[picture()] * 5)
    output = load(checkpoints() / "dense")("a", action=action, num_inference_steps=1, output_type="latent", **own)
    assert output.action[0].shape == (4, width)


def test_a_missing_default_negative_prompt_is_named_once(plan, cli, checkpoints, editable):
    Path("a.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    assert plan("-i", "a.jsonl").err.count("assets/negative_prompt.json") == 1
    assert "assets/negative_prompt.json" in plan("--prompt", "a").err
    small = ("generate", "--model", checkpoints() / "dense", "--no-guardrails", "-i", "a.jsonl", *SMALL_FLAGS)
    assert cli(*small).err.count("assets/negative_prompt.json") == 1
    for needless in ("negative_prompt=", "guidance_scale=1", "num_frames=1", "model_mode=reasoner"):
        assert "negative_prompt" not in plan("-i", "a.jsonl", "--set", needless).err
    ((root := editable()) / "assets").mkdir(exist_ok=True)
    (root / "assets" / "negative_prompt.json").write_text('{"style": "blurred"}')
    for model in (root, "tiny-world"):
        done = cli("generate", "--model", model, "--dry-run", "-i", "a.jsonl", "-o", "elsewhere")
        assert done.err.startswith("dry run:")


@pytest.mark.parametrize(
    ("key", "name", "mode"),
    [("image", "a.png", "image2video"), ("video", "a.mp4", "video2video"), ("image_path", "a.png", "image2video")],
)
def test_a_sample_file_takes_the_flags_names(plan, key, name, mode):
    Path("in").mkdir()
    (media := Path("in", name)).write_bytes(mp4(fps=24) if key == "video" else png())
    Path("in/a.json").write_text(json.dumps({"prompt": "a", key: name, "steps": 3}))
    [record] = plan("-i", "in/a.json").lines
    assert (record["mode"], record["vision_path"], record["num_inference_steps"]) == (mode, str(media.absolute()), 3)
    assert plan("--prompt", "a", "--set", f"{key}={media}").lines[0]["mode"] == mode
    Path("in/a.json").write_text(json.dumps({"prompt": "a", key: name, "vision_path": name}))
    assert f"{key} and vision_path are two names of one field" in plan("-i", "in/a.json").err


@pytest.mark.parametrize("kind", ["pictures", "paths", "batch", "videos"])
def test_each_prompt_gets_its_own_media(load, checkpoints, tmp_path, kind):
    pipe, key = load(checkpoints() / "dense"), "video" if kind == "videos" else "image"
    for seed in range(2):
        picture(seed).save(tmp_path / f"{seed}.png")
    media = {
        "pictures": [picture(0), picture(1)],
        "paths": [tmp_path / "0.png", str(tmp_path / "1.png")],
        "batch": torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)),
        "videos": [[picture(0)] * 5, [picture(1)] * 5],
    }[kind]
    fields = SMALL | {"num_frames": 9, "num_inference_steps": 1, "output_type": "latent"}
    both = pipe(["a", "b"], seed=0, **{key: media}, **fields)
    for index, prompt in enumerate("ab"):
        assert torch.equal(both[index].video, pipe(prompt, seed=index, **{key: media[index]}, **fields).video)
    with pytest.raises(InputError, match=f"{key} has 2 entries for 3 prompt"):
        pipe(["a", "b", "c"], **{key: media}, **fields)


def test_a_list_of_frames_is_one_video_for_all_prompts(load, checkpoints):
    pipe, frames = load(checkpoints() / "dense"), [picture(seed) for seed in range(5)]
    fields = SMALL | {"num_frames": 9, "num_inference_steps": 1, "output_type": "latent", "video": frames}
    assert torch.equal(pipe(list("abcde"), seed=0, **fields)[4].video, pipe("e", seed=4, **fields).video)


@pytest.mark.parametrize(
    ("ranks", "setting", "steps"),
    [(2, "guidance_scale=1", 8), (3, "guidance_scale=2", 8), (2, "guidance_interval=[0,900]", 5), (2, "seed=0", 0)],
)
def test_a_dry_run_warns_of_idle_guidance_ranks(plan, ranks, setting, steps):
    done = plan("--prompt", "a", "--parallel", f"guidance={ranks}", "--set", setting, *SMALL_FLAGS)
    assert done.code == 0 and ("--parallel" in done.err) == bool(steps)
    assert not steps or f"idle in {steps} of 8 steps" in done.err
