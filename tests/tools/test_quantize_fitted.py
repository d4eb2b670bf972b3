"""`cosmos3 quantize` with --gptq, --smoothing, --text and --max-size."""

import json
import shutil
import weakref
from pydoc_data.topics import topics

import oracle
import pytest
import torch
from helpers import ALL_A16, SMALL, edit_json, edit_tensors, tensors_of
from safetensors.torch import load_file, save_file

from cosmos3 import InputError
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.cli import main
from cosmos3.pipelines import loop
from cosmos3.quant import torch_ops
from cosmos3.quant.formats import Format
from cosmos3.runtime.update import UpdatableWeights
from cosmos3.tools.quantize import calibrate, convert, fit
from cosmos3.tools.quantize.calibrate import PIECE, distinct_tokens, read_texts

CALL = SMALL | {"num_inference_steps": 4}
FLAGS = [f"--set={name}={value}" for name, value in CALL.items()]
NORM, LINEAR = "layers.0.input_layernorm_moe_gen.weight", "layers.0.self_attn.add_v_proj"


@pytest.fixture(scope="module")
def folder(checkpoints, tmp_path_factory):
    """A dense model whose norms make outliers, as trained ones do, and one of whose linears matters most."""
    folder = tmp_path_factory.mktemp("fitted")

    def change(tensors):
        for name in tensors:
            if "layernorm" in name:
                tensors[name][::16] *= 8
        tensors["layers.1.mlp_moe_gen.down_proj.weight"] *= 30

    edit_tensors(shutil.copytree(checkpoints() / "dense", folder / "dense"), change)
    (folder / "prose.txt").write_text(topics["execmodel"][:1500], "utf-8")
    (folder / "one.json").write_text('{"prompt": "A red cube"}')
    return folder


@pytest.fixture(scope="module")
def made(folder):
    def make(name, *flags):
        if not (folder / name).exists():
            command = "quantize", folder / "dense", folder / name, "-i", folder / "one.json", *FLAGS, *flags
            assert main([str(part) for part in command]) == 0
        return folder / name

    return make


@pytest.fixture(scope="module")
def plain(made):
    return made("plain", "--format", "nvfp4")


@pytest.fixture(scope="module")
def fitted(made, folder):
    return made("fitted", "--format", "nvfp4", "--gptq", "--smoothing", "--text", folder / "prose.txt")


def config_of(checkpoint):
    return json.loads((checkpoint / "transformer" / "config.json").read_text())["quantization_config"]


def size_of(checkpoint):
    return sum(file.stat().st_size for file in (checkpoint / "transformer").glob("*.safetensors"))


def changed(first, second):
    first, second = tensors_of(first), tensors_of(second)
    assert {key: (t.dtype, t.shape) for key, t in first.items()} == {k: (t.dtype, t.shape) for k, t in second.items()}
    return {key for key in first if not torch.equal(first[key].float(), second[key].float())}


def latents(pipe, **call):
    return oracle.generate(pipe, prompt="a blue ball", **CALL, **call).latents


def test_modelopt_and_diffusers_read_a_closer_model_from_the_same_layout(folder, plain, fitted, load):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    assert {NORM, "layers.0.input_layernorm.weight", f"{LINEAR}.weight_scale"} <= changed(plain, fitted)
    assert config_of(fitted) == config_of(plain) | {"producer": {"name": "cosmos3", "smoothing_version": 1}}
    theirs, stored = oracle.load(folder / "dense"), tensors_of(fitted)
    for name, parameter in theirs.transformer.state_dict().items():
        if (tensor := stored[name]).dtype == torch.uint8:
            scales = {"scale": stored[f"{name}_scale"], "double_scale": stored[f"{name}_scale_2"]}
            tensor = NVFP4QTensor(parameter.shape, torch.float32, tensor).dequantize(**scales, block_sizes={-1: 16})
        parameter.copy_(tensor)
    ours, dense = latents(load(fitted), additional_config=ALL_A16), latents(load(folder / "dense"))
    assert oracle.relative_l2(ours, latents(theirs)) < 1e-3
    assert oracle.relative_l2(ours, dense) < oracle.relative_l2(latents(load(plain), additional_config=ALL_A16), dense)


def test_input_scales_suit_the_smoothed_inputs(plain, fitted):
    ours, before = (float(tensors_of(path)[f"{LINEAR}.input_scale"]) for path in (fitted, plain))
    factors = load_file(fitted / "smoothing" / "diffusion_pytorch_model.safetensors")[NORM]
    assert before / factors.max() <= ours * (1 + 1e-5) < 0.8 * before


@pytest.mark.parametrize("fmt", ["fp8", "nvfp4"])
def test_the_reasoner_is_fitted_only_to_enough_text(folder, made, capsys, monkeypatch, fmt):
    flags = "--format", fmt, "--gptq"
    monkeypatch.setattr(fit, "enough_text", lambda config: 200)
    few = made(f"few-{fmt}", *flags)
    assert "and needs 200. Add more by --text" in capsys.readouterr().err
    enough = made(f"enough-{fmt}", *flags, "--text", folder / "prose.txt")
    assert "The reasoner is fitted to" in capsys.readouterr().err
    linears = {key.replace("input_scale", "weight") for key in tensors_of(few) if key.endswith(".input_scale")}
    generators = {key for key in linears if "add_" in key or "moe_gen" in key}
    assert {key for key in changed(few, enough) if key.endswith(".weight")} == linears - generators
    weights = {
        key
        for key in changed(made("plain" if fmt == "nvfp4" else fmt, "--format", fmt), few)
        if key.endswith(".weight")
    }
    assert weights == (linears if fmt == "nvfp4" else generators)  # Scales are searched without any text.
    assert not (enough / "smoothing").exists()


@pytest.mark.parametrize("is_causal", [False, True])
def test_held_passes_give_the_runs_inputs_and_one_blocks_grams_exist_at_once(folder, cli, monkeypatch, is_causal):
    live, largest, real = weakref.WeakValueDictionary(), [], convert.calibrate

    def watched(*args, **kwargs):
        found = real(*args, **kwargs)
        largest.extend([found.largest.copy(), found.largest])
        found.largest.clear()  # Its hooks now hear only from the held passes.
        return found

    def add(self, x, add=fit.Activations.add):
        live[id(self.gram)] = self.gram
        assert len(live) <= 4
        add(self, x)

    monkeypatch.setattr(convert, "calibrate", watched)
    monkeypatch.setattr(fit.Activations, "add", add)
    source = ("tiny-sim", "--num-frames", 9) if is_causal else (folder / "dense", *FLAGS)
    assert cli("quantize", *source, "-i", folder / "one.json", "--format", "fp8", "--gptq", "out").code == 0
    torch.testing.assert_close(*largest, rtol=1e-4, atol=1e-4)


def test_past_their_budget_the_held_passes_are_spread_over_the_run(made, monkeypatch):
    kept, every, keep = [], [], calibrate.RecordingGenerator._keep

    def watch(self, rank, new):
        keep(self, rank, new)
        every.append((self._count, new))
        kept[:] = [count for count, each in every if each in self.passes]
        assert self._held_bytes() <= calibrate.MAX_HELD_BYTES

    monkeypatch.setattr(calibrate.RecordingGenerator, "_keep", watch)
    monkeypatch.setattr(calibrate.GeneratorPass, "held", lambda self: {id(self): 1})
    monkeypatch.setattr(calibrate, "MAX_HELD_BYTES", 8)
    made("short", "--format", "fp8", "--gptq", "--set=num_inference_steps=20")
    assert (len(kept), {count % 2 for count in kept}) == (8, {0, 1})  # Both guidance branches.
    assert max(b - a for a, b in zip([0, *kept], [*kept, 40], strict=True)) <= 8


def test_an_adapter_for_the_dense_model_does_the_same_on_a_smoothed_one(folder, fitted, load, tmp_path):
    """The first matrix reads the norm's output, so it must grow by what the norm shrank."""
    rng, factors = torch.Generator().manual_seed(0), load_file(next((fitted / "smoothing").iterdir()))[NORM]
    outputs, inputs = tensors_of(folder / "dense")[f"{LINEAR}.weight"].shape
    down, up = torch.randn(2, inputs, generator=rng) / 4, torch.randn(outputs, 2, generator=rng) / 4
    for name, first in (("made", down), ("folded", down * factors)):
        save_file({f"{LINEAR}.lora_A.weight": first, f"{LINEAR}.lora_B.weight": up}, tmp_path / f"{name}.safetensors")
    unaware = shutil.copytree(fitted, tmp_path / "unaware")
    edit_json(unaware / "transformer/config.json", lambda config: config["quantization_config"].pop("producer"))
    ours, expected, wrong = (
        latents(load(path), lora_path=tmp_path / f"{name}.safetensors", additional_config=ALL_A16)
        for path, name in ((fitted, "made"), (unaware, "folded"), (unaware, "made"))
    )
    assert oracle.relative_l2(ours, expected) < 1e-5 < 1e-2 < oracle.relative_l2(wrong, expected)

    shutil.rmtree((lost := shutil.copytree(fitted, tmp_path / "lost")) / "smoothing")
    with pytest.raises(InputError, match="smoothing.*is missing"):
        latents(load(lost), lora_path=tmp_path / "made.safetensors")


def test_a_trainers_dense_tensors_are_smoothed_alike(folder, fitted):
    weights, dense, stored = (
        UpdatableWeights(open_checkpoint(locate(fitted))),
        tensors_of(folder / "dense"),
        tensors_of(fitted),
    )
    torch.testing.assert_close(weights.pack(NORM, dense[NORM])[NORM], stored[NORM].float())
    pushed = weights.pack(f"{LINEAR}.weight", dense[f"{LINEAR}.weight"])
    scales = (pushed[f"{LINEAR}.{suffix}"] for suffix in ("weight", "weight_scale", "weight_scale_2"))
    product = torch_ops.decode_nvfp4(*scales, torch.float32) * stored[NORM]
    assert oracle.relative_l2(product, dense[f"{LINEAR}.weight"] * dense[NORM]) < 0.12


def test_the_most_sensitive_layers_stay_in_fp8_within_the_size(folder, made, plain, load, monkeypatch):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    def most_sensitive(model, calibration, spare):
        with_room_for_one = fit.most_sensitive(model, calibration, 2 * fit.extra_bytes(model.config, "down"))
        assert {key for key in with_room_for_one if key[0] == "generator"} == {("generator", 1, "down")}
        return fit.most_sensitive(model, calibration, spare)

    monkeypatch.setattr(convert, "most_sensitive", most_sensitive)
    limit = size_of(plain) + (size_of(made("fp8", "--format", "fp8")) - size_of(plain)) // 2
    mixed = made("mixed", "--format", "nvfp4", "--max-size", limit)
    assert size_of(plain) < size_of(mixed) <= limit
    checkpoint, config = open_checkpoint(locate(mixed)), config_of(mixed)
    formats = UpdatableWeights(checkpoint).formats
    assert (formats, formats["generator"][1]["down"]) == (checkpoint.declared_formats, Format.FP8)
    assert Format.FP8 in {fmt for block in formats["reasoner"] for fmt in block.values()}
    layers = {"quant_algo": "MIXED_PRECISION", "quantized_layers": config["quantized_layers"]}
    theirs = convert_hf_quant_config_format({"quantization": layers})
    assert all(group in config["config_groups"].values() for group in theirs["config_groups"].values())
    assert not any("quantizer" in key for key in tensors_of(mixed))
    dense = latents(load(folder / "dense"))
    errors = [oracle.relative_l2(latents(load(path), additional_config=ALL_A16), dense) for path in (mixed, plain)]
    assert errors[0] < errors[1]


def test_bad_input_is_refused_before_anything_runs(folder, cli, tmp_path, monkeypatch):
    monkeypatch.delattr(loop, "prepare")
    for name, data in {"empty": b" \n", "latin": b"caf\xe9 au lait", "long": b"a " * 2**19 + b"b"}.items():
        (tmp_path / name).write_bytes(data)
    for flags, words in (
        ("int8 --gptq", "--gptq works with fp8 and nvfp4"),
        ("fp8 --max-size 1GB", "but --format is fp8"),
        ("nvfp4 --max-size big", "--max-size is 'big'"),
        ("nvfp4 --max-size 1KB", "Give a size between them"),
        ("nvfp4 --max-size 1GB", "Give a size between them"),
        ("nvfp4 --text absent", "absent: cannot be read"),
        ("nvfp4 --text empty", "empty: holds no plain text"),
        ("nvfp4 --text latin", "latin: line 1 is not UTF-8"),
        ("nvfp4 --text long", "limit of 1,048,576 characters"),
    ):
        finished = cli("quantize", folder / "dense", "out", *FLAGS, "--format", *flags.split())
        assert (finished.code, words in finished.err, (tmp_path / "out").exists()) == (2, True, False), flags


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_whole_in_pieces(tmp_path, encoding):
    text = "Café au lait.\n\n" * 300 + "字" * 3000
    (tmp_path / "prose").write_text(text, encoding, newline="\r\n")
    pieces = read_texts([tmp_path / "prose"])
    assert ("".join("".join(pieces).split()), max(map(len, pieces))) == ("".join(text.split()), PIECE)


def test_a_shared_beginning_counts_once():
    assert distinct_tokens([(1, 2, 3), (1, 2, 4, 3), (1, 2, 3), (2,)]) == 6
