"""Checkpoints that other tools quantized, against those tools."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
from helpers import SMALL, SMALL_FLAGS, edit_json, edit_tensors, tensors_of
from oracle import relative_l2
from safetensors.torch import load_file
from scipy.linalg import hadamard

from benchmarks import random_checkpoint, transplant
from cosmos3 import InputError
from cosmos3.checkpoint.community import CONCLUSIVE, swizzling_score
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.names import linear_places
from cosmos3.checkpoint.quantization import quantized_tensors
from cosmos3.checkpoint.source import locate
from cosmos3.checkpoint.weights import Weights
from cosmos3.parallel.splits import split_block
from cosmos3.quant.formats import Format
from cosmos3.quant.registry import LINEARS
from cosmos3.runtime.residency import load_block
from cosmos3.runtime.update import UpdatableWeights
from cosmos3.tools.checks import compare_with_diffusers

CPU = torch.device("cpu")
DOWN = "layers.1.mlp_moe_gen.down_proj"


def opened(path):
    return open_checkpoint(locate(path))


def latents(pipe):
    return pipe("a cube", seed=0, output_type="latent", **SMALL | {"num_inference_steps": 2}).video


def declare(folder, **fields):
    edit_json(folder / "transformer/config.json", lambda config: config["quantization_config"].update(fields))


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def nf4(weight, name, blocksize=64, nested=True):
    """The tensors that bitsandbytes saves, and the weight that it computes with."""
    bnb = pytest.importorskip("bitsandbytes.functional")
    codes, state = bnb.quantize_4bit(weight, blocksize=blocksize, compress_statistics=nested, quant_type="nf4")
    saved = {f"weight.{key}": tensor.clone() for key, tensor in state.as_dict(packed=True).items()}
    state.shape = weight.view(-1, blocksize).shape  # Its AVX-512 kernel is wrong where a block spans two rows.
    return saved | {"weight": codes}, bnb.dequantize_4bit(codes, state).view(weight.shape)


def convrot_int8(weight, name):
    layout = pytest.importorskip("comfy_kitchen.tensor.int8").TensorWiseINT8Layout
    group = 16 if "moe_gen" in name else 64
    codes, params = layout.quantize(weight, per_channel=True, convrot=True, convrot_groupsize=group)
    said = marker(format="int8_tensorwise", convrot=True, convrot_groupsize=group)
    return {"weight": codes, "weight_scale": params.scale, "comfy_quant": said}, layout.dequantize(codes, params)


def convrot_int4(weight, name):
    """As published, attention is INT8. comfy-kitchen only decodes this layout, and leaves the rotation to ComfyUI."""
    if "mlp" not in name:
        return convrot_int8(weight, name)
    layout = pytest.importorskip("comfy_kitchen.tensor.awq_w4a16").TensorCoreAWQW4A16Layout
    group = 64 if "up_proj" in name else 32
    rotation = torch.tensor(hadamard(group)).float() / group**0.5
    turned = weight.unflatten(1, (-1, group)) @ rotation
    zeros, scale = turned.mean(-1).bfloat16(), (turned.std(-1) / 3).bfloat16()
    codes = (((turned - zeros[..., None]) / scale[..., None]).round() + 8).clamp(0, 15).to(torch.uint8).flatten(1)
    codes = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)
    shape = tuple(weight.shape)
    params = layout.Params(scale.T, torch.float32, shape, zeros=zeros.T, group_size=group)
    said = marker(format="awq_w4a16", group_size=group, orig_shape=shape)
    saved = {"weight": codes, "weight_scale": scale.T, "weight_zeros": zeros.T, "comfy_quant": said}
    return saved, (layout.dequantize(codes, params).unflatten(1, (-1, group)) @ rotation).flatten(1)


WRITERS = {
    "nf4": nf4,
    "nf4, plain scales": lambda weight, name: nf4(weight, name, blocksize=128, nested=False),
    "int8": convrot_int8,
    "int4": convrot_int4,
}


@pytest.fixture(scope="module")
def written(checkpoints, tmp_path_factory):
    """A checkpoint in that format, and a dense twin with the weights that the format's own tool decodes."""
    root, dense = tmp_path_factory.mktemp("community"), checkpoints() / "dense"

    def write(kind):
        folders = root / kind, root / f"{kind} twin"
        if folders[0].exists():
            return folders
        blocks = linear_places(opened(dense).model)
        others = ["proj_out", "lm_head", *(["proj_in", "audio_proj_in"] if "nf4" in kind else [])]
        saved, twin, tensors = {}, {}, tensors_of(dense)
        for name in (*blocks, *others):
            own, decoded = WRITERS[kind](tensors[f"{name}.weight"].float(), name)
            saved |= {f"{name}.{suffix}": tensor.contiguous() for suffix, tensor in own.items()}
            twin[f"{name}.weight"] = decoded if name in blocks else decoded.bfloat16()
        edit_tensors(shutil.copytree(dense, folders[0]), lambda stored: stored.update(saved))
        edit_tensors(shutil.copytree(dense, folders[1]), lambda stored: stored.update(twin))
        if "nf4" in kind:
            from diffusers import BitsAndBytesConfig

            config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
            edit_json(folders[0] / "transformer/config.json", lambda own: own.update(quantization_config=config))
        return folders

    return write


@pytest.mark.parametrize("kind", WRITERS)
def test_latents_equal_those_of_the_weights_that_its_own_tool_decodes(load, checkpoints, written, kind):
    folder, twin = written(kind)
    ours = latents(load(folder))
    assert relative_l2(ours, latents(load(twin))) < 1e-4
    assert 1e-3 < relative_l2(ours, latents(load(checkpoints() / "dense"))) < 0.5
    head = load(folder).engine.model.weights.shards.read(["lm_head.weight"])["lm_head.weight"]
    assert relative_l2(head, tensors_of(twin)["lm_head.weight"]) < 1e-4


def test_nf4_decodes_to_bitsandbytes_bits(written):
    folder, twin = written("nf4")
    linear = load_block(Weights(opened(folder)), "generator", 1, CPU, torch.float32).down.down
    assert torch.equal(linear.decode(slice(None), torch.float32), tensors_of(twin)[f"{DOWN}.weight"])


@pytest.mark.parametrize(("kind", "label"), [("nf4", "W4A16"), ("int8", "W8A16"), ("int4", "W4A16")])
def test_a_dry_run_plans_for_the_format_and_doctor_agrees_with_diffusers(cli, load, written, kind, label):
    folder, _ = written(kind)
    [record] = cli("generate", "--model", folder, "--prompt", "a cube", *SMALL_FLAGS, "--dry-run").lines
    assert record["precision_trace"] == [label] * 8
    model = load(folder).engine.model
    assert model.checkpoint.declared_formats == model.weights.formats
    assert compare_with_diffusers(model).passed
    assert "already quantized" in cli("quantize", folder, "again", "--format", "int8").err
    with pytest.raises(InputError, match="cannot quantize to"):
        UpdatableWeights(model.checkpoint).check({})


def test_nf4_without_the_action_heads_that_it_declares_makes_clips(load, written, tmp_path):
    folder = shutil.copytree(written("nf4")[0], tmp_path / "nano")
    edit_tensors(folder, lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith("action_")])
    assert opened(folder).profile.action_domains == 0
    assert torch.equal(latents(load(folder)), latents(load(written("nf4")[0])))


def test_a_tensor_split_cuts_between_groups_or_is_refused(written):
    weights = Weights(opened(written("nf4")[0]))
    weights.check_split(2)
    whole = load_block(weights, "generator", 1, CPU, torch.float32)
    part = split_block(mock.Mock(rank=1, size=2), whole, weights.config, CPU)
    halves = whole.down.down.decode(slice(None), torch.float32).chunk(2, 1)
    assert torch.equal(part.down.down.decode(slice(None), torch.float32), halves[1])
    for kind, ranks in ("nf4", 4), ("int4", 2):
        with pytest.raises(InputError, match=f"tensor={ranks}.*in groups of"):
            Weights(opened(written(kind)[0])).check_split(ranks)


@pytest.mark.parametrize(
    ("dropped", "declared", "words"),
    [
        (".comfy_quant", False, "quantization_config is missing"),
        (".comfy_quant", True, "may be rotated"),
        (f"{DOWN}.comfy_quant", False, "may be rotated"),
    ],
)
def test_convrot_without_its_markers_never_passes_for_our_int8(written, tmp_path, dropped, declared, words):
    def change(tensors):
        tensors |= {key: x for key, x in tensors_of(twin).items() if key in ("proj_out.weight", "lm_head.weight")}
        for key in list(tensors):
            if key.endswith(dropped) or ("layers" not in key and key.endswith(("_scale", ".comfy_quant"))):
                del tensors[key]

    source, twin = written("int8")
    edit_tensors(folder := shutil.copytree(source, tmp_path / "stripped"), change)
    if declared:
        ours = {"quant_method": "cosmos3", "quant_algo": "INT8", "format_version": 1}
        edit_json(folder / "transformer/config.json", lambda config: config.update(quantization_config=ours))
    with pytest.raises(InputError, match=words):
        Weights(opened(folder))


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"comfy_quant": marker(format="int8_tensorwise")}, "convrot is missing.*not plain INT8"),
        ({"comfy_quant": marker(format="int8_tensorwise", convrot=True, convrot_groupsize=32)}, "convrot_groupsize"),
        ({"comfy_quant": marker(format="int8_tensorwise", convrot=True)}, "needs a multiple of 256"),
        ({"comfy_quant": marker(format="nvfp4")}, "swizzled NVFP4"),
        ({"comfy_quant": torch.zeros(3)}, "comfy_quant"),
        ({"weight_scale": torch.ones(3)}, "weight_scale is torch.float32"),
        ({"weight_scale": torch.full((64, 1), torch.nan)}, "not finite"),
        ({"pre_quant_scale": torch.ones(128)}, "does not know"),
        ({"weight_block_scale": torch.ones(1)}, "Blockwise.*--quantization"),
        ({"SCB": torch.ones(1)}, "bitsandbytes' 8-bit"),
        ({"weight.quant_state.bitsandbytes__fp4": torch.ones(1)}, "bitsandbytes' FP4"),
    ],
)
def test_other_layouts_and_damage_are_named(written, tmp_path, tensors, words):
    folder = shutil.copytree(written("int8")[0], tmp_path / "other")
    edit_tensors(folder, lambda stored: stored.update({f"{DOWN}.{suffix}": x for suffix, x in tensors.items()}))
    with pytest.raises(InputError, match=words):
        Weights(opened(folder))


def test_blockwise_checkpoints_and_cosmos_lite_are_refused_before_weights_load(editable, tmp_path):
    folder = editable("dense")
    edit_tensors(folder, lambda tensors: tensors.update({f"{DOWN}.weight_quantizer._scale": torch.ones(1, 1)}))
    with pytest.raises(InputError, match="Blockwise"):
        opened(folder)
    next(folder.glob("transformer/*.safetensors")).unlink()
    edit_json(folder / "transformer/config.json", lambda config: config.update(quant_recipe="nvfp4_blockwise_mixed_v1"))
    with pytest.raises(InputError, match="quant_recipe names the Blockwise"):
        opened(folder)
    (tmp_path / "manifest.json").write_text('{"artifact_type": "cosmos3_robolab_quantized_policy"}')
    with pytest.raises(InputError, match="cosmos-lite"):
        opened(tmp_path)


def swizzle(folder):
    edit_tensors(folder, pytest.importorskip("modelopt.torch.export.diffusers_utils").swizzle_nvfp4_scales)


@pytest.mark.parametrize("swapped", [False, True])
def test_padded_swizzled_scales_are_refused_until_the_config_marks_them(load, checkpoints, editable, swapped):
    def swap(tensors):
        tensors |= {key: x << 4 | x >> 4 for key, x in tensors.items() if x.dtype == torch.uint8}

    swizzle(folder := editable("nvfp4"))
    with pytest.raises(InputError, match="look swizzled"):
        Weights(opened(folder))
    if swapped:
        edit_tensors(folder, swap)
    declare(folder, checkpoint_weight_scale_layout="swizzled", swap_weight_nibbles=swapped)
    assert torch.equal(latents(load(folder)), latents(load(checkpoints() / "nvfp4")))


def test_a_marker_that_the_shapes_contradict_is_refused(editable):
    declare(folder := editable("nvfp4"), checkpoint_weight_scale_layout="swizzled")
    with pytest.raises(InputError, match="is not swizzled"):
        Weights(opened(folder))


def test_trained_layers_that_modelopt_swizzled_are_told_from_flat_ones(load, editable, tmp_path):
    """Their sides are multiples of the tile's, so the shapes give nothing away."""
    try:
        trained = load_file(transplant.download() / "model.safetensors")
    except OSError as error:
        pytest.skip(f"{transplant.SOURCE} cannot be downloaded: {error}")
    flat = editable("nvfp4")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = replace(opened(flat).model, **sizes)
    tensors = {key: x.clone() for part in random_checkpoint._tensors(config, Format.NVFP4) for key, x in part.items()}
    edit_json(flat / "transformer/config.json", lambda stored: stored.update(sizes))
    edit_tensors(flat, lambda stored: (stored.clear(), stored.update(tensors)))
    Weights(opened(flat))  # Random weights are inconclusive.
    for index, (name, place) in enumerate(linear_places(config).items()):
        theirs = transplant.LLAMA_NAMES[f"{place.group}.{place.linear}.weight"]
        weight = trained[f"model.layers.{index // 7}.{theirs}.weight"][: place.shape[1], : place.shape[0]]
        tensors |= quantized_tensors(name, weight, torch.tensor(50.0), Format.NVFP4)
    edit_tensors(flat, lambda stored: stored.update(tensors))
    swizzle(tiled := shutil.copytree(flat, tmp_path / "tiled"))
    with pytest.raises(InputError, match="look swizzled"):
        Weights(opened(tiled))
    declare(tiled, checkpoint_weight_scale_layout="linear")
    Weights(opened(tiled))
    declare(tiled, checkpoint_weight_scale_layout="swizzled")
    assert torch.equal(latents(load(tiled)), latents(load(flat)))


@pytest.mark.parametrize("shape", [(128, 128), (256, 1024)])
def test_the_score_of_random_weights_is_about_standard_normal(shape):
    weights = torch.randn(40, *shape, generator=torch.Generator().manual_seed(0))
    packed = (LINEARS[Format.NVFP4].pack(weight, torch.ones(()))["weight_scale"] for weight in weights)
    scores = torch.tensor([swizzling_score(scale) for scale in packed])
    assert scores.std() < 1.4
    assert scores.sum().abs() / 40**0.5 < CONCLUSIVE / 2
