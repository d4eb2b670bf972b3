"""The load option `quantization`."""

import json
import shutil
from unittest import mock

import pytest
import torch
from engine_rig import adapter
from helpers import SMALL, SMALL_FLAGS, edit_tensors, tensors_of
from oracle import relative_l2

from cosmos3 import Cosmos3Pipeline, InputError
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.checkpoint.weights import Weights
from cosmos3.engine.loader import Loader
from cosmos3.quant.fp8 import DynamicFp8Linear
from cosmos3.runtime.placement import Placement
from cosmos3.runtime.residency import load_block
from cosmos3.runtime.update import UpdatableWeights

UP = "layers.1.mlp_moe_gen.up_proj.weight"
TRACE = ["W8A16"] * 3 + ["W8A8"] * 2 + ["W8A16"] * 3


@pytest.fixture(scope="module")
def dense(checkpoints):
    return checkpoints() / "dense"


def run(pipe, **call):
    return pipe("a cube", seed=0, output_type="latent", **SMALL | call)


def test_int8_gives_the_latents_of_a_stored_checkpoint(cli, load, dense, tmp_path, monkeypatch):
    monkeypatch.setattr("cosmos3.quant.int8.TILE_ROWS", 48)
    assert cli("quantize", dense, "int8", "--format", "int8").code == 0
    at_load, stored = load(dense, quantization="int8"), load(tmp_path / "int8")
    assert torch.equal(run(at_load).video, run(stored).video)
    lora = adapter(tmp_path / "adapter.safetensors")
    adapted = run(at_load, lora_path=lora).video
    assert torch.equal(adapted, run(stored, lora_path=lora).video)
    assert not torch.equal(adapted, run(stored).video)


def test_fp8_runs_three_and_three_with_paired_rounding_and_stays_near_dense(load, dense):
    out = run(load(dense, quantization="fp8"))
    assert (out.precision_trace, out.record["guidance_rounding"]) == (TRACE, "paired")
    assert 0 < relative_l2(out.video, run(load(dense)).video) < 0.15


def test_fp8_weights_are_modelopts_but_for_those_that_one_scale_would_crush(dense):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    weight = tensors_of(dense)[UP].float()
    weight[3] /= 2**15
    weight[4] = 0
    theirs, scale = qtensor.FP8QTensor.quantize(weight)
    codes = theirs._quantized_data.float()
    packed = DynamicFp8Linear.pack(weight, torch.ones(()))
    ours = packed["weight"].float() * packed["weight_scale"]
    is_normal = codes.abs() > torch.finfo(torch.float8_e4m3fn).smallest_normal
    assert is_normal.float().mean() > 0.9 and torch.equal(ours[is_normal], (codes * scale)[is_normal])
    assert relative_l2(ours[3], weight[3]) < 0.04 < relative_l2(codes[3] * scale, weight[3])
    assert not ours[4].any()


def test_a_block_that_streams_is_not_quantized_again(dense):
    with mock.patch.object(DynamicFp8Linear, "pack", wraps=DynamicFp8Linear.pack) as pack:
        weights = Weights(open_checkpoint(locate(dense), "fp8"))
        assert pack.call_count == 2 * 2 * 7
        first, again = (load_block(weights, "generator", 1, torch.device("cpu"), torch.float32) for _ in range(2))
        assert pack.call_count == 2 * 2 * 7
    assert torch.equal(first.up.up.weight.float(), again.up.up.weight.float())


def test_a_replica_quantizes_the_files_and_a_trainers_weights_alike(dense):
    loader = Loader.open(dense, None, Placement.choose("cpu"), quantization="fp8").reopen()
    weights = UpdatableWeights(loader.checkpoint)
    weights.check({UP: (128, 64)})
    packed = weights.pack(UP, tensors_of(dense)[UP])
    assert packed.keys() == {UP, f"{UP}_scale"}
    assert all(torch.equal(x.float(), packed[key].float()) for key, x in weights.shards.read(packed).items())


def test_the_choice_is_part_of_a_result_and_is_replayed(cli, dense, tmp_path):
    command = ("generate", "--model", dense, "--prompt", "a cube", *SMALL_FLAGS, "-o", "a.mp4")
    assert cli(*command, "--quantization", "FP8", "--dry-run").lines[0]["precision_trace"] == TRACE
    assert cli(*command, "--quantization", "fp8").code == 0
    assert json.loads((tmp_path / "a.json").read_text())["run"]["quantization"] == "fp8"
    assert cli(*command, "--quantization", "fp8").code == 0
    assert "was made with another quantization" in cli(*command, "--quantization", "int8").err
    assert "was made with another" in cli(*command).err
    assert cli("generate", "-i", "a.json", "-o", "b.mp4").code == 0
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()


def test_compare_sets_it_against_its_own_dense_weights(cli, dense):
    flags = ("--model", dense, "--quantization", "fp8", "--prompt", "a cube", *SMALL_FLAGS)
    [figures] = cli("compare", *flags, "--policy", "a16", "--json").lines
    assert figures["reference"].endswith("(dense)")
    assert figures["samples"][0]["policies"]["a16"]["psnr"] < 70


def test_a_triton_model_stores_it(cli, tmp_path):
    assert cli("triton", "models", "--quantization", "int8").code == 0
    stored = json.loads((tmp_path / "models/cosmos3/1/model.json").read_text())
    assert (stored["model"], stored["revision"], stored["quantization"]) == ("tiny-world", None, "int8")


@pytest.mark.parametrize(
    ("variant", "value", "words"),
    [("fp8", "int8", "is quantized. Remove it"), ("dense", "nvfp4", "cosmos3 quantize"), ("dense", {}, "is {}")],
)
def test_a_choice_that_cannot_apply_is_refused(checkpoints, variant, value, words):
    with pytest.raises(InputError, match=words):
        Cosmos3Pipeline.from_pretrained(checkpoints() / variant, quantization=value)


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_named(editable, quantization, value):
    folder = editable("dense")
    edit_tensors(folder, lambda tensors: tensors[UP][3, 5].fill_(value))
    with pytest.raises(InputError, match=f"{UP} is not finite"):
        Weights(open_checkpoint(locate(folder), quantization))


def test_a_full_disk_is_refused_with_the_variable_to_set(dense, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=1000))
    with pytest.raises(InputError, match="TMPDIR"):
        Weights(open_checkpoint(locate(dense), "fp8"))
