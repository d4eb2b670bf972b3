"""Checkpoints as they really are, and as they get damaged."""

import pickle
import shutil
import warnings

import oracle
import pytest
import torch
from helpers import SMALL, edit_json, edit_tensors
from peft import LoraConfig
from safetensors.torch import save_file

from cosmos3 import Cosmos3Pipeline, Cosmos3Warning, GenerationError, InputError
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.names import EMBEDDING, REDUNDANT_SUFFIXES, TEXT_HEAD
from cosmos3.checkpoint.source import locate
from cosmos3.checkpoint.weights import Weights

LINEAR = "layers.1.mlp_moe_gen.up_proj"


def generate(path):
    pipe = Cosmos3Pipeline.from_pretrained(path, enable_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    return pipe("a cube", **SMALL, seed=0, output_type="latent")


def refusal(path):
    with pytest.raises(InputError) as error:
        Cosmos3Pipeline.from_pretrained(path, enable_safety_checker=False)
    return str(error.value)


def edit_quantization(path, change):
    edit_json(path / "transformer" / "config.json", lambda config: change(config["quantization_config"]))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded.",)


def stray_weights(path):
    save_file({"net.scale": torch.ones(1)}, path / "transformer" / "cosmos_framework_model.safetensors")
    (path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "absent.safetensors"}}')


def old_class_names(path):
    old = {"_class_name": "Cosmos3OmniDiffusersPipeline", "text_tokenizer": ["transformers", "Qwen2TokenizerFast"]}
    vision = {"vision_encoder": ["transformers", "Qwen3VLVisionModel"]}
    edit_json(path / "model_index.json", lambda index: index.update(old | vision))
    edit_json(path / "text_tokenizer/tokenizer_config.json", lambda c: c.update(tokenizer_class="Qwen2TokenizerFast"))


def generic_tokenizer_class(path):
    edit_json(
        path / "text_tokenizer/tokenizer_config.json", lambda c: c.update(tokenizer_class="PreTrainedTokenizerFast")
    )


def unused_config_keys(path):
    unused = {
        "qk_norm": False,
        "use_moe": True,
        "freeze_und": False,
        "dtype": "bfloat16",
        "model_type": "qwen3_vl_text",
        "joint_attn_implementation": "two_way",
        "position_embedding_type": "unified_3d_mrope",
        "qk_norm_for_diffusion": True,
        "temporal_compression_factor_sound": 1,
        "video_temporal_causal": False,
    }
    edit_json(path / "transformer/config.json", lambda config: config.update(unused, rope_axes_dim=None))
    rope = {"mrope_interleaved": True, "rope_type": "default"}
    edit_json(path / "transformer/config.json", lambda config: config["rope_scaling"].update(rope))
    (path / "checkpoint.json").write_text("{}")


def code_and_pickles(path):
    (path / "modelopt_state.pth").write_bytes(pickle.dumps(Trap()))
    (path / "text_tokenizer" / "custom.py").write_text("raise SystemExit('Code from the checkpoint ran.')")
    auto_map = {"AutoTokenizer": ["custom.Tokenizer", None]}
    edit_json(path / "text_tokenizer/tokenizer_config.json", lambda config: config.update(auto_map=auto_map))


def scales_of_one_element(path):
    edit_tensors(path, lambda tensors: tensors.update({k: v[None] for k, v in tensors.items() if v.ndim == 0}))


def symlinked_files(path):
    for index, file in enumerate([file for file in path.rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(path.parent / f"blob{index}"))


@pytest.mark.parametrize(
    "quirk",
    [
        *(stray_weights, old_class_names, generic_tokenizer_class, unused_config_keys),
        *(code_and_pickles, scales_of_one_element, symlinked_files),
    ],
)
def test_quirks_of_real_repositories_change_nothing(checkpoints, load, editable, quirk):
    quirk(path := editable())
    expected = load(checkpoints() / "fp8")("a cube", **SMALL, seed=0, output_type="latent")
    assert torch.equal(generate(path).video, expected.video)


def test_a_stray_file_beside_an_index_is_not_read(editable):
    path = editable(shape="b")
    (path / "transformer" / "diffusion_pytorch_model.safetensors").write_bytes(b"not listed in the index")
    with pytest.warns(Cosmos3Warning, match="diffusion_pytorch_model.safetensors: is not read"):
        assert generate(path).precision_trace[3] == "W8A8"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("transformer/diffusion_pytorch_model.bin", "safetensors"),
        ("transformer/diffusion_pytorch_model.ema.safetensors", "safetensors"),
        ("transformer/diffusion_pytorch_model-00001-of-00002.safetensors", "safetensors"),
        ("vae/diffusion_pytorch_model.bin", "safetensors"),
        ("transformer/adapter_model.safetensors", "lora_path"),
        ("transformer/pytorch_lora_weights.safetensors", "lora_path"),
        ("adapter_model.safetensors", "lora_path"),
    ],
)
def test_weights_that_are_passed_over_are_named_before_any_load(editable, name, advice):
    stray_weights(path := editable())
    with warnings.catch_warnings(action="error"):
        open_checkpoint(locate(path))
    (path / name).write_bytes(b"newer")
    with pytest.warns(Cosmos3Warning, match=f"{name}: is not read.*{advice}"):
        open_checkpoint(locate(path))


@pytest.mark.parametrize(
    "name",
    [
        "transformer/diffusion_pytorch_model.ema.safetensors",
        "transformer/diffusion_pytorch_model.bin",
        "vae/diffusion_pytorch_model.fp16.safetensors",
    ],
)
def test_a_folder_with_only_other_weights_names_them(editable, name):
    variant = (path := editable()) / name
    variant.with_name("diffusion_pytorch_model.safetensors").rename(variant)
    message = refusal(path)
    assert f"holds {variant.name}" in message and "ownload" not in message


def test_a_transformer_saved_with_its_lora_layers_is_told_to_fuse_them(editable):
    theirs = oracle.load(path := editable("dense")).transformer
    theirs.add_adapter(LoraConfig(r=2, target_modules=["add_q_proj"]))
    theirs.save_pretrained(path / "transformer")
    message = refusal(path)
    assert "fuse_lora" in message and "ownload" not in message


def in_fp8_blocks(tensors):
    tensors[f"{LINEAR}.weight"] = tensors[f"{LINEAR}.weight"].to(torch.float8_e4m3fn)
    tensors[f"{LINEAR}.weight_scale_inv"] = torch.ones(1, 1)


@pytest.mark.parametrize(
    "change",
    [
        in_fp8_blocks,
        lambda t: t.update({f"{LINEAR}.weight": t[f"{LINEAR}.weight"].to(torch.float8_e5m2)}),
        lambda t: t.update({f"{LINEAR}.qweight": t.pop(f"{LINEAR}.weight").to(torch.int32)}),
    ],
)
def test_weights_that_are_quantized_without_saying_so_get_the_formats_that_are_read(editable, change):
    edit_tensors(path := editable("dense"), change)
    message = refusal(path)
    assert "ModelOpt FP8 and NVFP4" in message and "config that came" not in message and "ownload" not in message


# The tensor names of nvidia/Cosmos3-Nano-FP8 and -Edge-FP8, as recorded by the unsloth project.
PUBLISHED_LINEARS = [
    *(f"self_attn.{name}" for name in "to_q to_k to_v to_out add_q_proj add_k_proj add_v_proj to_add_out".split()),
    *(f"{mlp}.{name}_proj" for mlp in ("mlp", "mlp_moe_gen") for name in ("up", "down")),
]
PUBLISHED_NORMS = [
    *(f"{norm}_layernorm{tower}" for norm in ("input", "post_attention") for tower in ("", "_moe_gen")),
    *("self_attn.norm_added_q", "self_attn.norm_added_k"),
]
PUBLISHED_TOP = [
    *("embed_tokens.weight", "lm_head.weight", "norm.weight", "norm_moe_gen.weight", "action_modality_embed"),
    *(f"action_proj_{end}.{part}.weight" for end in ("in", "out") for part in ("fc", "bias")),
    *(f"proj_{end}.{part}" for end in ("in", "out") for part in ("weight", "bias")),
    *(f"time_embedder.linear_{number}.{part}" for number in (1, 2) for part in ("weight", "bias")),
]
NANO = {
    "linears": ["mlp.gate_proj", "mlp_moe_gen.gate_proj"],
    "norms": ["self_attn.norm_q", "self_attn.norm_k"],
    "top": [
        "audio_modality_embed",
        *(f"audio_proj_{end}.{part}" for end in ("in", "out") for part in ("weight", "bias")),
    ],
}
EDGE = {"linears": [], "norms": ["self_attn.k_norm_und_for_gen"], "top": []}


@pytest.mark.parametrize(("shape", "own"), [("a", NANO), ("edge", EDGE)])
def test_the_loader_expects_exactly_the_published_tensors(checkpoints, shape, own):
    suffixes = "weight weight_scale input_scale input_quantizer._amax weight_quantizer._amax weight_quantizer._scale"
    in_block = [f"{linear}.{suffix}" for linear in PUBLISHED_LINEARS + own["linears"] for suffix in suffixes.split()]
    in_block += [f"{norm}.weight" for norm in PUBLISHED_NORMS + own["norms"]]
    published = {*PUBLISHED_TOP, *own["top"], *(f"layers.{i}.{name}" for i in range(2) for name in in_block)}
    weights = Weights(open_checkpoint(locate(checkpoints(shape) / "fp8")))
    assert set(weights.shards.entries) == published
    assert set(weights._expected()) == {
        key for key in published - set(TEXT_HEAD) if not key.endswith(REDUNDANT_SUFFIXES)
    }


@pytest.mark.parametrize("variant", ["dense", "fp8", "nvfp4", "nvfp4-mixed"])
def test_weights_stay_in_their_stored_format(checkpoints, load, variant):
    model = load(checkpoints("b") / variant).engine.model
    assert model.weights.formats == model.checkpoint.declared_formats
    stored = model.weights.shards.read(model.weights.shards.entries)
    in_blocks = sum(t.nbytes for k, t in stored.items() if k.startswith("layers.") and "quantizer" not in k)
    assert sum(t.nbytes for blocks in model.blocks.values() for block in blocks for t in block.buffers()) == in_blocks
    assert model.reasoner.embedding.dtype == stored[EMBEDDING].dtype


@pytest.mark.parametrize(
    ("variant", "change", "words"),
    [
        ("fp8", lambda t: t.pop(f"{LINEAR}.weight_scale"), f"{LINEAR}.weight_scale is missing"),
        ("fp8", lambda t: t.pop(f"{LINEAR}.weight"), f"{LINEAR}.weight is missing"),
        ("fp8", lambda t: t[f"{LINEAR}.input_scale"].zero_(), f"{LINEAR}.input_scale is zero"),
        ("fp8", lambda t: t[f"{LINEAR}.weight_scale"].fill_(torch.inf), "weight_scale is zero, negative or not finite"),
        ("nvfp4", lambda t: t[f"{LINEAR}.weight_scale_2"].fill_(torch.nan), "weight_scale_2 is zero"),
        ("nvfp4", lambda t: t[f"{LINEAR}.weight_scale"][3, 1:2].view(torch.uint8).fill_(0x7F), "weight_scale is zero"),
        ("nvfp4", lambda t: t[f"{LINEAR}.weight_scale"].view(torch.uint8).zero_(), "weight_scale is zero"),
        ("fp8", lambda t: t.update({f"{LINEAR}.pre_quant_scale": torch.ones(64)}), "pre_quant_scale, a tensor"),
        ("fp8", lambda t: t.update({f"{LINEAR}.weight_scale": torch.ones(128)}), "weight_scale is torch.float32 [128]"),
        ("dense", lambda t: t.update({"proj_in.bias": torch.ones(3)}), "proj_in.bias is torch.float32 [3]"),
    ],
)
def test_bad_tensors_are_named(editable, variant, change, words):
    edit_tensors(path := editable(variant), change)
    message = refusal(path)
    assert words in message
    assert str(path / "transformer") in message


@pytest.mark.parametrize("damage", ["missing", "truncated"])
@pytest.mark.parametrize("name", ["transformer/diffusion_pytorch_model-00002-of-00003", "vae/diffusion_pytorch_model"])
def test_a_damaged_shard_is_named(editable, name, damage):
    path = editable(shape="b")
    file = path / f"{name}.safetensors"
    file.unlink() if damage == "missing" else file.write_bytes(file.read_bytes()[:-100])
    assert f"{file}: is {damage}" in refusal(path)


def test_an_index_cannot_name_files_elsewhere(editable):
    path = editable(shape="b")
    index = path / "transformer" / "diffusion_pytorch_model.safetensors.index.json"
    edit_json(index, lambda value: value["weight_map"].update(x="../vae/diffusion_pytorch_model.safetensors"))
    assert "outside its folder" in refusal(path)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("schema_version", 2), ("schema_version", True), ("type", "every_other"), ("index_space", "timestep")),
        *(("default_mode", "a16"), ("overlap", "native"), ("reasoner", "fp8"), ("scope", ["vae"]), ("surprise", 1)),
        *(("first_steps", {"count": -1, "mode": "a16"}), ("last_steps", {"count": 1.5, "mode": "a16"})),
    ],
)
def test_an_unknown_policy_schema_is_refused(editable, field, value):
    edit_quantization(path := editable(), lambda q: q["runtime"]["diffusion_step_policy"].update({field: value}))
    message = refusal(path)
    assert "config.json" in message
    assert f"diffusion_step_policy.{field}" in message


@pytest.mark.parametrize(
    ("field", "value"), [("quant_method", "torchao"), ("quant_algo", "AWQ"), ("weight_only", True)]
)
def test_an_unknown_quantization_is_refused(editable, field, value):
    edit_quantization(path := editable(), lambda config: config.update({field: value}))
    assert f"quantization_config.{field} is {value!r}" in refusal(path)


def test_the_config_must_agree_with_the_weights(editable):
    edit_json((path := editable()) / "transformer/config.json", lambda config: config.pop("quantization_config"))
    assert "quantization_config is missing" in refusal(path)


@pytest.mark.parametrize(
    ("change", "trace"),
    [
        (lambda q: q.pop("runtime"), "nnnnnnnn"),
        (lambda q: q.update(runtime=None), "nnnnnnnn"),
        (lambda q: q["runtime"]["diffusion_step_policy"]["first_steps"].update(count=1), "AnnnnAAA"),
        (lambda q: q["runtime"]["diffusion_step_policy"]["last_steps"].update(mode="native"), "AAAnnnnn"),
    ],
)
def test_the_stored_policy_is_followed(editable, change, trace):
    edit_quantization(path := editable(), change)
    assert generate(path).precision_trace == [{"A": "W8A16", "n": "W8A8"}[step] for step in trace]


@pytest.mark.parametrize("given", [".", "checkpoints/iter_000000100", "checkpoints/iter_000000100/model"])
def test_a_dcp_checkpoint_is_not_unpickled_and_gets_the_export_command(tmp_path, given):
    (folder := tmp_path / "checkpoints/iter_000000100/model").mkdir(parents=True)
    for name in (".metadata", "__0_0.distcp"):
        (folder / name).write_bytes(pickle.dumps(Trap()))
    assert "cosmos_framework.scripts.export_model --checkpoint-path" in refusal(tmp_path / given)


@pytest.mark.parametrize("part", ["text_tokenizer", "scheduler", "vae"])
def test_a_missing_part_is_named(editable, part):
    shutil.rmtree((path := editable()) / part)
    assert str(path / part) in refusal(path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loading_leaves_torch_as_other_threads_expect_it(editable, dtype):
    path, plain, seen = editable(), torch.nn.Module.register_parameter, set()

    def note(*_):
        seen.add((torch.get_default_dtype(), torch.nn.Module.register_parameter))

    with torch.nn.modules.module.register_module_module_registration_hook(note):
        pipe = Cosmos3Pipeline.from_pretrained(path, dtype=dtype, enable_safety_checker=False)
        pipe("a cube", **SMALL, enable_sound=True)
    assert seen == {(torch.float32, plain)}


def test_a_sound_tokenizer_need_not_say_that_it_has_no_encoder(editable):
    edit_json((path := editable()) / "sound_tokenizer/config.json", lambda config: config.pop("encoder_enabled"))
    pipe = Cosmos3Pipeline.from_pretrained(path, enable_safety_checker=False)
    assert pipe("a cube", **SMALL, enable_sound=True).sound.abs().max() > 0


@pytest.mark.parametrize(("change", "words"), [({"base_dim": 24}, "calls for"), ({"dropout": 7}, "cannot build")])
def test_a_vae_must_agree_with_its_config(editable, change, words):
    edit_json((path := editable()) / "vae/config.json", lambda config: config.update(change))
    message = refusal(path)
    assert words in message
    assert str(path / "vae") in message


def test_non_finite_latents_name_the_step_and_its_precision(editable):
    # An input scale this large is finite, and harmless at A16, but it overflows the first native matmul.
    def overflow(tensors):
        tensors[f"{LINEAR}.weight_scale"].fill_(1e-38)
        tensors["layers.1.mlp_moe_gen.down_proj.input_scale"].fill_(3e38)

    edit_tensors(path := editable(), overflow)
    with pytest.raises(GenerationError, match=r"after step 3 .* ran at W8A8"):
        generate(path)


@pytest.mark.parametrize(
    ("file", "settings", "named"),
    [
        ("transformer/config.json", {"video_temporal_causal": True}, "video_temporal_causal: true"),
        (
            "transformer/config.json",
            {"joint_attn_implementation": "three_way", "cosmos3_nano_sim_auto": {"chunk_size": 3}},
            'joint_attn_implementation: "three_way", cosmos3_nano_sim_auto',
        ),
        ("transformer/config.json", {"backbone_type": "cosmos3_multiview"}, "backbone_type"),
        ("transformer/config.json", {"position_embedding_type": "3d_rope"}, "position_embedding_type"),
        ("transformer/config.json", {"qk_norm_for_diffusion": False}, "qk_norm_for_diffusion: false"),
        ("transformer/config.json", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_scaling.rope_type"),
        ("model_index.json", {"_class_name": "Cosmos3MultiviewPipeline"}, "_class_name: Cosmos3MultiviewPipeline"),
    ],
)
def test_a_model_with_other_maths_is_refused_by_name(cli, editable, file, settings, named):
    edit_json((path := editable()) / file, lambda config: config.update(settings))
    done = cli("generate", "--model", path, "--prompt", "a cube", "--dry-run")
    assert done.code == 2 and f"{file}: cosmos3 does not implement {named}" in done.err
    assert "nvidia/Cosmos3-Nano" in done.err
