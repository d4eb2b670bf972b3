import json
import resource
import shutil
from collections import namedtuple

import oracle
import pytest
import torch
from helpers import ALL_A16, SMALL, SMALL_FLAGS, edit_json, tensors_of

# With these the command line makes the very run that diffusers makes by default.
AS_DIFFUSERS = {
    "noise_source": "torch",
    "sigma_grid": "scheduler",
    "shift": 5.0,
    "use_system_prompt": True,
    "negative_metadata_mode": "inverse",
}


def files_of(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("fmt", ["fp8", "nvfp4"])
def test_tensors_equal_modelopts(checkpoints, cli, tmp_path, fmt):
    """ModelOpt calibrates diffusers' model on the same generation, and its exporter packs each linear."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight

    dense = checkpoints("b") / "dense"
    (tmp_path / "sample.json").write_text(json.dumps({"prompt": "A red cube", "seed": 0} | SMALL | AS_DIFFUSERS))
    assert cli("quantize", dense, "out", "--format", fmt, "-i", "sample.json").code == 0
    ours, pipe = tensors_of(tmp_path / "out"), oracle.load(dense)
    config = {"fp8": mtq.FP8_DEFAULT_CFG, "nvfp4": mtq.NVFP4_DEFAULT_CFG}[fmt]
    mtq.quantize(pipe.transformer.layers, config, lambda _: oracle.generate(pipe, prompt="A red cube", **SMALL))
    linears = {
        n: m for n, m in pipe.transformer.layers.named_modules(prefix="layers") if hasattr(m, "weight_quantizer")
    }
    assert len(linears) == 3 * 14
    for name, module in linears.items():
        _export_quantized_weight(module, torch.float32)
        for suffix in ("weight", "weight_scale", *(["weight_scale_2"] if fmt == "nvfp4" else [])):
            mine, theirs = ours[f"{name}.{suffix}"], getattr(module, suffix)
            assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
            assert torch.equal(mine.float(), theirs.float()), f"{name}.{suffix}"
        # Each engine sums in its own order, so the largest activation can differ in its last bits.
        assert float(ours[f"{name}.input_scale"]) == pytest.approx(float(module.input_scale), rel=1e-4)


@pytest.mark.parametrize("fmt", ["fp8", "nvfp4"])
def test_the_layout_is_the_published_one(checkpoints, cli, tmp_path, fmt):
    assert cli("quantize", checkpoints() / "dense", "out", "--format", fmt, *SMALL_FLAGS).code == 0
    ours, published = tmp_path / "out", checkpoints() / fmt
    layouts = [{key: (t.dtype, t.shape) for key, t in tensors_of(path).items()} for path in (ours, published)]
    assert layouts[0] == layouts[1]
    assert files_of(ours).keys() == files_of(published).keys()
    mine, theirs = (
        json.loads((p / "transformer/config.json").read_text())["quantization_config"] for p in (ours, published)
    )
    assert {key: mine[key] for key in mine if key != "producer"}.items() <= theirs.items()


def test_int8_runs_close_to_dense_and_keeps_stored_defaults(editable, cli, load, tmp_path, monkeypatch):
    dense = editable("dense")
    (dense / "cosmos3_defaults.json").write_text(json.dumps({"format_version": 1, "defaults": SMALL}))
    before = files_of(dense)
    monkeypatch.setattr("cosmos3.checkpoint.shards.SHARD_BYTES", 2**17)
    assert cli("quantize", dense, "out", "--format", "int8", "--set", "cosmos3_mixed_precision.first_steps=1").code == 0
    assert files_of(dense) == before
    assert len(list((tmp_path / "out" / "transformer").glob("*-of-*.safetensors"))) > 1
    pipe, expected = load(tmp_path / "out"), oracle.generate(load(dense), prompt="a cube").latents
    assert pipe("a cube").precision_trace == ["W8A16"] + ["W8A8"] * 4 + ["W8A16"] * 3
    mixed, a16 = (oracle.generate(pipe, prompt="a cube", additional_config=c).latents for c in (None, ALL_A16))
    assert 0 < oracle.relative_l2(mixed, a16) < 0.03
    assert oracle.relative_l2(a16, expected) < 0.04

    edit_json(tmp_path / "out/transformer/config.json", lambda c: c["quantization_config"].update(format_version=2))
    assert "format_version is 2" in cli("generate", "--model", "out", "--prompt", "a").err


def test_streaming_blocks_calibrates_alike(checkpoints, cli, tmp_path, monkeypatch):
    from dataclasses import replace

    from cosmos3.pipelines import loop

    command = ("quantize", checkpoints() / "dense", "--format", "fp8", *SMALL_FLAGS, "--steps", "8")
    assert cli(*command, "resident").code == 0
    plan, nothing = loop.plan_memory, {"reasoner_stays": False, "blocks_preparing": 0, "blocks_denoising": 0}
    monkeypatch.setattr(loop, "plan_memory", lambda *args: replace(plan(*args), **nothing))
    assert cli(*command, "streamed").code == 0
    assert files_of(tmp_path / "resident") == files_of(tmp_path / "streamed")


def test_refusals_leave_nothing_behind(checkpoints, editable, cli, tmp_path, monkeypatch):
    dense = editable("dense")
    (tmp_path / "taken").mkdir()
    for source, destination, words in (
        (dense, "taken", "taken: exists"),
        (dense, dense / "inside", "inside the source"),
        (checkpoints() / "fp8", "out", "already quantized"),
    ):
        finished = cli("quantize", source, destination, "--format", "int8")
        assert (finished.code, words in finished.err) == (2, True)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
        assert "its disk has 0.00 GB" in cli("quantize", dense, "out", "--format", "int8").err
    assert "--format is 'dense'" in cli("quantize", dense, "out", "--format", "dense").err

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full_disk)
    assert cli("quantize", dense, "out", "--format", "int8").code == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "taken"]


def test_a_failed_write_is_an_error_and_a_killed_runs_folder_is_cleared(checkpoints, cli, tmp_path):
    (tmp_path / ".other.0123abcd.partial" / "transformer").mkdir(parents=True)
    dense, limits = checkpoints() / "dense", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, limits[1]))
    try:
        finished = cli("quantize", dense, "out", "--format", "int8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert finished.code == 1 and "out: cannot be written" in finished.err and "too large" in finished.err
    assert not list(tmp_path.iterdir())


def test_calibration_sees_every_step_and_is_never_compiled(checkpoints, cli, tmp_path, monkeypatch):
    monkeypatch.delattr(torch, "compile")
    command = ("quantize", checkpoints() / "dense", "--format", "fp8", *SMALL_FLAGS)
    assert cli(*command, "plain").code == 0
    assert "--compile has no effect" in cli(*command, "--compile", "--sea-cache", 10, "hurried").err
    assert files_of(tmp_path / "plain") == files_of(tmp_path / "hurried")
