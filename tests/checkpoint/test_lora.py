"""Adapters saved by the real PEFT and diffusers, against the same adapters merged into diffusers' model."""

import json
import warnings

import oracle
import pytest
import torch
from helpers import ALL_A16, SMALL, edit_json, tensors_of
from oracle import CASES, relative_l2
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from cosmos3 import Cosmos3Warning, InputError
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.lora import read_adapters
from cosmos3.checkpoint.source import locate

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
    ours = oracle.generate(
        load(path), **CALL, lora_path=tmp_path, additional_config=native, guidance_rounding="separate"
    )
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


# Other trainers' files

QUERY = "layers.1.self_attn.add_q_proj"


@pytest.fixture
def strength(checkpoints, tmp_path):
    """Write a rank-4 adapter of `linear` under another name, and find what its product is multiplied by."""
    config = open_checkpoint(locate(checkpoints() / "dense")).model
    weights = tensors_of(checkpoints() / "dense")

    def find(module=QUERY, linear=QUERY, factors=("lora_A.weight", "lora_B.weight"), header=None, beside=None, **more):
        outputs, inputs = weights[f"{linear}.weight"].shape
        tensors = dict(zip(factors, (torch.ones(4, inputs), torch.ones(outputs, 4)), strict=True)) | more
        save_file({f"{module}.{k}": v for k, v in tensors.items()}, file := tmp_path / "a.safetensors", header)
        if beside:
            (tmp_path / "adapter_config.json").write_text(json.dumps(beside))
        ((name, (down, up)),) = read_adapters(str(file), config).items()
        assert name == linear
        return float((up @ down).mean()) / 4

    return find


@pytest.mark.filterwarnings("error::cosmos3.errors.Cosmos3Warning")
@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (dict(header={"lora_alpha": "16"}), 4),
        (dict(header={"alpha": "2.0"}), 0.5),
        (dict(header={"lora_alpha": "16", "use_rslora": "True", "use_qalora": "False"}), 8),
        (dict(header={"lora_alpha": "16"}, alpha=torch.tensor(8)), 2),
        (dict(beside={"lora_alpha": "16"}), 4),
        (dict(header={"transformer.lora_alpha": "16"}), 4),
        (dict(header={"base_model.model.alpha": "16", "unet.use_rslora": "true"}), 8),
        (dict(header={"lora_alpha": "4", "transformer.alpha_pattern": '{"add_q_proj": 16}'}), 4),
        (dict(header={"transformer.lora_adapter_metadata": '{"lora_alpha": 16}'}), 4),
        (dict(header={"lora_adapter_metadata": '{"unet.lora_alpha": 16, "text_encoder.lora_alpha": 1}'}), 4),
        (dict(header={"lora_adapter_metadata": '{"transformer.r": 4}', "lora_alpha": "16"}), 4),
        (dict(header={"lora_adapter_metadata": '{"transformer.r": 4}'}, beside={"lora_alpha": 16}), 4),
        (dict(beside={"transformer.lora_alpha": 16}), 4),
        (dict(beside={"network_alpha": 16}), 4),
        (dict(module=f"diffusion_model.{QUERY}"), 1),
        (dict(module=f"model.diffusion_model.{QUERY}", factors=("lora_A", "lora_B")), 1),
        (dict(module="diffusion_model.gen_layers.1.cross_attention.to_q"), 1),
        (
            dict(
                module="lora_unet_layers_1_self_attn_add_q_proj",
                factors=("lora_down.weight", "lora_up.weight"),
                alpha=torch.tensor(1.0),
                header={"ss_network_alpha": "1.0"},
            ),
            0.25,
        ),
    ],
)
def test_the_strength_of_other_trainers_adapters(strength, file, expected):
    assert strength(**file) == expected


@pytest.mark.parametrize(
    ("module", "linear"),
    [
        ("net.language_model.model.layers.1.self_attn.q_proj_moe_gen", QUERY),
        ("language_model.model.layers.0._checkpoint_wrapped_module.self_attn.o_proj", "layers.0.self_attn.to_out"),
        ("model.net.language_model.model.layers.1.self_attn.o_proj_moe_gen", "layers.1.self_attn.to_add_out"),
        ("net.llm2vae", "proj_out"),
        ("net.time_embedder.mlp.2", "time_embedder.linear_2"),
    ],
)
def test_the_frameworks_names_and_its_unstored_alpha(strength, module, linear):
    with pytest.warns(Cosmos3Warning, match="does not store its alpha.*32 by default"):
        assert strength(module, linear) == 1
    with warnings.catch_warnings(action="error"):
        assert strength(module, linear, beside={"lora_alpha": 32}) == 8


def test_an_alpha_that_is_not_used_gets_a_warning(strength):
    with pytest.warns(Cosmos3Warning, match="ss_network_alpha is 16"):
        assert strength(header={"ss_network_alpha": "16"}) == 1
    with pytest.warns(Cosmos3Warning, match="trainer.lora_alpha is 16"):
        assert strength(header={"trainer.lora_alpha": "16"}) == 1
    with pytest.warns(Cosmos3Warning, match="adapter_config.json: lora_alpha has no effect"):
        assert strength(header={"lora_alpha": "16"}, beside={"lora_alpha": 8}) == 4


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (dict(header={"lora_alpha": "high"}), "a.safetensors: lora_alpha is 'high'"),
        (dict(beside={"alpha_pattern": {"(": 1}}), "adapter_config.json: alpha_pattern"),
        (dict(beside={"init_lora_weights": "pissa_niter_4"}), "base weights that it altered"),
        (dict(header={"transformer.init_lora_weights": "pissa"}), "base weights that it altered"),
        (dict(header={"use_qalora": "True"}), "use_qalora is set"),
        (dict(beside={"alora_invocation_tokens": [1]}), "alora_invocation_tokens is set"),
        ({"lora_A.other.weight": torch.ones(4, 64)}, "twice"),
        (dict(alpha=torch.ones(2)), r"alpha has the shape \[2\]"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(strength, file, message):
    with pytest.raises(InputError, match=message):
        strength(**file)


def test_a_change_to_the_config_is_seen_by_the_next_call(checkpoints, load, strength, tmp_path):
    def latents(scale=1):
        call = SMALL | {"num_inference_steps": 2, "seed": 0, "output_type": "latent"}
        return load(checkpoints() / "dense")("x", **call, lora_path=tmp_path / "a.safetensors", lora_scale=scale).video

    strength(beside={"lora_alpha": 1})
    doubled, without = latents(2), latents(4)
    assert not torch.equal(latents(), doubled)
    edit_json(tmp_path / "adapter_config.json", lambda config: config.update(lora_alpha=2))
    assert torch.equal(latents(), doubled)
    (tmp_path / "adapter_config.json").unlink()
    assert torch.equal(latents(), without)
