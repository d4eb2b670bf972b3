"""Adapters saved by the real PEFT and diffusers, against the same adapters merged into diffusers' model."""

import oracle
import pytest
import torch
from helpers import ALL_A16, SMALL
from oracle import CASES, relative_l2
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from cosmos3 import InputError

TARGETS = ["to_k", "to_out", "add_q_proj", "add_v_proj", "to_add_out", "gate_proj", "down_proj", "proj_out", "linear_1"]
CALL = CASES["t2v"] | {"num_inference_steps": 4}


def adapt(pipe, folder, layout, **options):
    """Give diffusers' pipeline a random adapter, and save it."""
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=2, target_modules=TARGETS, init_lora_weights=False, **options)
    if layout == "peft":
        model = get_peft_model(pipe.transformer, config)
        model.save_pretrained(folder, save_embedding_layers=False)
        return model
    pipe.transformer.add_adapter(config)
    pipe.transformer.save_lora_adapter(folder)
    return pipe.transformer


@pytest.mark.parametrize(
    ("layout", "options"),
    [("peft", {}), ("diffusers", {}), ("peft", {"use_rslora": True, "alpha_pattern": {"down_proj": 1}})],
)
@pytest.mark.parametrize("variant", ["dense", "nvfp4"])
def test_matches_the_merged_model(checkpoints, load, tmp_path, layout, options, variant):
    theirs = oracle.load(checkpoints() / ("dense" if variant == "dense" else "nvfp4-dequantized"))
    adapted = adapt(theirs, tmp_path, layout, **options)
    adapted.merge_and_unload() if layout == "peft" else adapted.fuse_lora()
    expected = oracle.generate(theirs, **CALL).latents
    pipe, call = load(checkpoints() / variant), CALL | ({} if variant == "dense" else {"additional_config": ALL_A16})
    assert relative_l2(oracle.generate(pipe, **call, lora_path=tmp_path).latents, expected) < 1e-4
    plain = oracle.generate(pipe, **call).latents
    assert relative_l2(plain, expected) > 0.05
    assert relative_l2(oracle.generate(pipe, **call, lora_path=tmp_path, lora_scale=0).latents, plain) < 1e-6


def test_native_steps_apply_it_to_unquantized_inputs(checkpoints, load, tmp_path):
    path = checkpoints("a", 0.1) / "fp8"
    theirs = oracle.load_mixed(path, lambda step: True)  # Its hooks stay on the base layers.
    adapt(theirs, tmp_path, "diffusers")
    native = {"cosmos3_mixed_precision": {"first_steps": 0, "last_steps": 0}}
    ours = oracle.generate(load(path), **CALL, lora_path=tmp_path, additional_config=native)
    assert relative_l2(ours.latents, oracle.generate(theirs, **CALL).latents) < 0.01


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"layers.0.mlp.up_proj.lora_A.weight": (2, 64)}, "factors of layers.0.mlp.up_proj"),
        ({"layers.9.mlp.up_proj.lora_A.weight": (2, 64)}, "adapts layers.9"),
        ({"layers.0.mlp.up_proj.lora_magnitude_vector": (128,)}, "DoRA"),
    ],
)
def test_a_wrong_adapter_is_refused(checkpoints, load, tmp_path, tensors, message):
    save_file({name: torch.ones(shape) for name, shape in tensors.items()}, tmp_path / "bad.safetensors")
    with pytest.raises(InputError, match=f"bad.safetensors.*{message}"):
        load(checkpoints() / "dense")("x", **SMALL, lora_path=tmp_path / "bad.safetensors")
