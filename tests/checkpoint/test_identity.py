"""A result is finished while all that it depends on is the same, and files that change under a model are an error."""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch
from helpers import SMALL, SMALL_FLAGS, edit_json
from safetensors.torch import save_file

from cosmos3 import Cosmos3Engine, Cosmos3Pipeline, GenerationError
from cosmos3.checkpoint import source
from cosmos3.checkpoint.source import locate

WEIGHTS = "diffusion_pytorch_model.safetensors"
CALL = SMALL | {"num_inference_steps": 2, "seed": 0, "output_type": "latent"}


def overwrite(path, offset=-2):
    """Flip a low bit in place. The size and the date stay."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END)
        [byte] = file.read(1)
        file.seek(offset, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def put(path, content=b"{}"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content)


def save_adapter(path, value):
    name = "layers.1.mlp_moe_gen.up_proj"
    factors = {f"{name}.lora_A.weight": torch.full((2, 64), value), f"{name}.lora_B.weight": torch.ones(128, 2)}
    save_file(factors, path)


@pytest.fixture
def generate(cli):
    flags = ("--no-guardrails", "--prompt=a cube", "--seed=0", *SMALL_FLAGS, "-o", "a.mp4")
    return lambda model, *more: cli("generate", "--model", model, *flags, *more)


def test_every_file_that_a_result_can_depend_on_counts_and_no_other(editable):
    path = editable("dense", "b")
    used = [file.relative_to(path) for file in path.rglob("*") if file.is_file()]
    used += [f"smoothing/{WEIGHTS}", "vision_encoder/model.safetensors", "vision_encoder/config.json", "config.json"]
    used += ["preprocessor_config.json", "text_tokenizer/merges.txt", "cosmos3_defaults.json", "stats/actions.json"]
    edit_json(path / "transformer/config.json", lambda config: config.update(manifest={"file": "stats/actions.json"}))
    seen = {locate(path).digest}
    for name in used:
        put(path / name, b" " if (path / name).exists() else b"{}")
        assert locate(path).digest not in seen, name
        seen.add(last := locate(path).digest)
    for name in ("README.md", "clip.json", "outputs/a.json", "transformer/cosmos_framework_model.safetensors"):
        put(path / name)
    assert locate(shutil.copytree(path, path.with_name("copy"))).digest == last


def test_a_change_between_the_samples_of_a_large_file_is_seen_and_the_file_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(source, "SETTLED_SECONDS", 0)
    read, plain = [], source.digest
    monkeypatch.setattr(source, "digest", lambda path: read.append(path) or plain(path))
    put(file := tmp_path / "model/transformer" / WEIGHTS)
    os.truncate(file, 40 * 2**20)
    first = locate(tmp_path / "model")
    before = first.commit, first.digest
    source._settled_digest.cache_clear()  # As in a new process.
    assert locate(tmp_path / "model").digest == first.digest and read == [file]
    overwrite(file)
    second = locate(tmp_path / "model")
    assert second.commit == before[0] and second.digest != before[1]


def test_a_batch_is_not_skipped_after_a_change_but_an_older_record_still_matches(generate, editable):
    path = editable("dense")
    assert generate(path).code == 0 and "skipped 1" in generate(path).err
    put(path / "text_tokenizer/chat_template.jinja", b" cube")
    assert "was made with another checkpoint" in generate(path).err
    edit_json(Path("a.json"), lambda record: record["run"].pop("checkpoint_digest"))
    assert "skipped 1" in generate(path).err
    overwrite(path / "transformer" / WEIGHTS)
    assert "was made with another checkpoint" in generate(path).err


def test_an_adapters_config_is_an_input_but_an_older_record_still_matches(generate, checkpoints, tmp_path):
    save_adapter(tmp_path / "adapter.safetensors", 0.1)
    command = (checkpoints() / "dense", "--set=lora_path=adapter.safetensors")
    assert generate(*command).code == 0
    for alpha in (4, 8):
        Path("adapter_config.json").write_text(json.dumps({"lora_alpha": alpha}))
        assert "made 1" in generate(*command).err
    assert "skipped 1" in generate(*command).err
    edit_json(Path("a.json"), lambda record: record["run"]["input_sha256"].pop("lora_config"))
    assert "skipped 1" in generate(*command).err


def test_a_loaded_adapter_is_known_by_its_content(checkpoints, load, tmp_path):
    pipe, file = load(checkpoints() / "dense"), tmp_path / "a.safetensors"
    save_adapter(file, 0.1)
    save_adapter(other := tmp_path / "b.safetensors", 0.2)
    first, loaded = pipe("x", **CALL, lora_path=file).video, pipe.engine.model.lora(str(file), 1.0)
    date = file.stat().st_mtime_ns
    file.write_bytes(other.read_bytes())
    os.utime(file, ns=(date, date))
    assert loaded.generator[1]["up"]["up"].down.max() < 0.15  # A running job keeps the one that it began with.
    second = pipe("x", **CALL, lora_path=file).video
    assert torch.equal(second, pipe("x", **CALL, lora_path=other).video) and not torch.equal(first, second)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (f"transformer/{WEIGHTS}", overwrite),
        (f"transformer/{WEIGHTS}", lambda file: os.truncate(file, 0)),  # To touch its mapping would end the process.
        (f"vae/{WEIGHTS}", overwrite),
        (f"sound_tokenizer/{WEIGHTS}", Path.unlink),
    ],
)
@pytest.mark.parametrize("step", [0, 1])
def test_a_checkpoint_that_changes_during_a_clip_is_an_error(editable, name, change, step):
    path = editable("dense")
    pipe = Cosmos3Pipeline.from_pretrained(path, enable_safety_checker=False)

    def after_step(pipe, index, timestep, tensors):
        if index == step:
            change(path / name)
        return tensors

    with pytest.raises(GenerationError, match=f"{name}: has changed since"):
        pipe("a cube", **CALL, callback_on_step_end=after_step)


def test_an_engine_minds_contents_and_not_dates(editable):
    path = editable("dense")
    file = path / "transformer" / WEIGHTS
    with closing(Cosmos3Engine.from_pretrained(path, enable_safety_checker=False)) as engine:
        file.touch()
        file.chmod(0o400)
        assert engine.generate("a cube", **SMALL).result()
        shutil.copy(file, newer := path / "newer")
        newer.chmod(0o600)
        overwrite(newer)
        newer.replace(file)
        with pytest.raises(GenerationError, match="has changed since"):
            engine.generate("a cube", **SMALL).result()


def test_a_part_that_appears_after_loading_is_not_used(editable):
    path = editable("dense")
    weights = (path / "sound_tokenizer" / WEIGHTS).rename(path / "aside")
    pipe = Cosmos3Pipeline.from_pretrained(path, enable_safety_checker=False)
    weights.rename(path / "sound_tokenizer" / WEIGHTS)
    with pytest.raises(GenerationError, match=f"sound_tokenizer/{WEIGHTS}: has changed since"):
        pipe("a bell", **SMALL, enable_sound=True)


def test_quantize_writes_nothing_from_a_source_that_changes_at_the_last_moment(cli, editable, monkeypatch):
    path, copy = editable("dense"), shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *files: put(path / "vae/config.json", b" ") or copy(*files))
    done = cli("quantize", path, "out", "--format", "int8")
    assert done.code and "has changed since" in done.err and not Path("out").exists()
