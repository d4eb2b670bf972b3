"""A training export of NVIDIA's framework against its twin in diffusers' layout."""

import json
import shutil

import oracle
import pytest
import torch
from engine_rig import with_vision
from exports import exported_name, write_export
from helpers import SMALL, edit_json, edit_tensors
from oracle import CASES, relative_l2
from peft import LoraConfig
from safetensors.torch import load_file

from cosmos3 import Cosmos3Pipeline, GenerationError, InputError
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.runtime.update import UpdatableWeights
from cosmos3.runtime.vision import VisionEncoder
from cosmos3.tools.checks import compare_with_diffusers

CALL = SMALL | {"num_inference_steps": 2, "seed": 0, "output_type": "latent"}
QUERY = "layers.1.self_attn.add_q_proj"


def pipeline(path, **options):
    return Cosmos3Pipeline.from_pretrained(path, enable_safety_checker=False, **options)


def without_weights(checkpoint, root):
    """A base model that has nothing of the export's: no transformer weights, and other settings."""
    shutil.copytree(checkpoint, root)
    for file in root.glob("transformer/*.safetensors*"):
        file.unlink()
    other = {"base_fps": 7, "timestep_scale": 0.5, "action_dim": 3, "sound_gen": False, "qk_norm_for_text": None}
    edit_json(root / "transformer/config.json", lambda config: config.update(other))
    return root


@pytest.mark.parametrize("shape", ["a", "b", "edge"])
def test_an_export_gives_its_twins_results(checkpoints, load, tmp_path, shape):
    twin, base = checkpoints(shape) / "dense", without_weights(checkpoints(shape) / "fp8", tmp_path / "base")
    pipe = pipeline(write_export(twin, tmp_path / "export", "../base"))
    assert pipe.engine.model.config == load(twin).engine.model.config
    call = CALL | {"enable_sound": shape != "edge"}
    made, expected = pipe("a cube", **call), load(twin)("a cube", **call)
    assert torch.equal(made.video, expected.video)
    assert shape == "edge" or torch.equal(made.sound, expected.sound)
    assert made.record["run"]["base_model"] == str(base)
    assert compare_with_diffusers(pipe.engine.model).passed


def test_unmerged_lora_gives_what_peft_merges(checkpoints, load, tmp_path):
    twin = checkpoints() / "dense"
    theirs = oracle.load(twin)
    torch.manual_seed(0)
    targets = ["add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
    theirs.transformer.add_adapter(LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False))
    state = theirs.transformer.state_dict()
    factors = {exported_name(name.replace(".default", "")): state[name] for name in state if ".lora_" in name}
    theirs.transformer.fuse_lora()
    theirs.transformer.unload_lora()
    merged = shutil.copytree(twin, tmp_path / "merged")
    edit_tensors(merged, lambda t: t.update({k: v.bfloat16() for k, v in theirs.transformer.state_dict().items()}))
    export = write_export(twin, tmp_path / "export", twin, factors, lora_enabled=True, lora_rank=4, lora_alpha=8)
    call = CASES["t2v"] | {"num_inference_steps": 2}
    expected = oracle.run(merged, **call).latents
    assert relative_l2(oracle.generate(pipeline(export), **call).latents, expected) < 1e-4
    assert relative_l2(oracle.generate(load(twin), **call).latents, expected) > 0.05
    ours, twins = (pipeline(path, quantization="int8")("a cube", **CALL).video for path in (export, merged))
    assert torch.equal(ours, twins)
    held = UpdatableWeights(open_checkpoint(locate(export)))  # As a replica has them.
    assert f"{QUERY}.weight" in held.shapes and not any("lora" in name for name in held.shapes)


def test_a_distilled_export_has_its_schedule_and_a_policy_its_defaults(checkpoints, editable, tmp_path):
    fixed = {"t_list": [1.0, 0.5, 0.0], "sample_type": "sde"}
    base, twin = checkpoints() / "dense", editable("dense")
    scheduler = {"_class_name": "FlowMatchEulerDiscreteScheduler", "stochastic_sampling": True}
    scheduler["fixed_step_sampler_config"] = fixed | {"t_list": [1.0, 0.5]}
    (twin / "scheduler/scheduler_config.json").write_text(json.dumps(scheduler))
    export = write_export(twin, tmp_path / "export", base, fixed_step_sampler_config=fixed)
    (export / "checkpoint.json").write_text(json.dumps({"policy": {"action_chunk_size": 12}}))
    pipe, call = pipeline(export), CALL | {"num_inference_steps": None}
    assert torch.equal(pipe("a cube", **call).video, pipeline(twin)("a cube", **call).video)
    assert pipe.engine.checkpoint.profile.action_defaults.fields == {"action_chunk_size": 12}
    with pytest.raises(InputError, match="is not distilled"):
        pipeline(write_export(base, tmp_path / "plain", twin))


def test_the_exports_own_vision_weights_come_before_the_base_models(checkpoints, tmp_path):
    with_vision(checkpoints() / "dense", base := tmp_path / "base")
    stored = load_file(base / "vision_encoder/model.safetensors")
    trained = {f"model.net.language_model.visual.{name}": 2 * tensor for name, tensor in stored.items()}
    for name, more, factor in (("without", {}, 1), ("with", trained, 2)):
        model = pipeline(write_export(base, tmp_path / name, base, more)).engine.model
        loaded = VisionEncoder(model.checkpoint).load(model.device, torch.float32)["visual"].state_dict()
        assert all(torch.equal(loaded[key], factor * tensor) for key, tensor in stored.items())


def test_the_base_model_is_part_of_an_exports_identity(checkpoints, editable, tmp_path):
    export = write_export(base := editable("dense"), tmp_path / "export", base)
    pipe, seen = pipeline(export), {locate(export).digest}
    for file in (base / "vae/config.json", export / "config.json", max(export.glob("*.safetensors"))):
        file.write_bytes(file.read_bytes() + b" ")
        seen.add(locate(export).digest)
        with pytest.raises(GenerationError, match="has changed since"):
            pipe("a cube", **CALL)
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"base": None, "vlm_config": {}}, "base model is unknown.*cosmos3_defaults.json"),
        ({"base": "/no/such/folder"}, "needs its base model.*no such folder"),
        ({"video_temporal_causal": True}, "export/config.json: cosmos3 does not implement video_temporal_causal"),
        ({"lidar_state_ch": 8}, "model.config.lidar_state_ch is 8"),
        ({"diffusion_expert_config": {"enable_media_modality_embedding": True}}, "enable_media_modality_embedding"),
        ({"more": {exported_name(f"{QUERY}.lora_A.weight"): torch.ones(2, 64)}}, f"{QUERY} lacks"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(checkpoints, tmp_path, options, words):
    twin = checkpoints() / "dense"
    with pytest.raises(InputError, match=words):
        pipeline(write_export(twin, tmp_path / "export", **{"base": twin} | options))


def test_quantize_says_what_to_do_with_an_export(checkpoints, cli, tmp_path):
    export = write_export(checkpoints() / "dense", tmp_path / "export", checkpoints() / "dense")
    done = cli("quantize", export, "out", "--format", "int8")
    assert done.code == 2 and "is a training export" in done.err
