"""Batches that survive bad samples, changed inputs, kills and full disks."""

import errno
import gc
import itertools
import json
import multiprocessing
import os
import re
import signal
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import oracle
import pytest
import torch
from helpers import MIXED, SMALL

from cosmos3.batch import planning, runner
from cosmos3.batch.index import CARD, INDEX
from cosmos3.engine import local, tasks
from cosmos3.engine.local import LocalEngine
from cosmos3.engine.text.language import Language
from cosmos3.errors import GenerationError
from cosmos3.media import write
from cosmos3.pipelines import loop
from cosmos3.runtime.codecs import VideoCodec

QUICK = SMALL | {"num_inference_steps": 1, "guidance": 1}
PATIENCE = 120  # Seconds before a wait counts as a deadlock.


@pytest.fixture
def generate(cli, checkpoints):
    return lambda *args: cli("generate", "--model", checkpoints() / "fp8", "--no-guardrails", "-i", "b.jsonl", *args)


def write_batch(count, **fields):
    lines = [QUICK | {"name": f"s{index}", "prompt": f"Cube {index}."} | fields for index in range(count)]
    Path("b.jsonl").write_text("\n".join(map(json.dumps, lines)))


def files(folder="outputs"):
    """Those of the samples."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name not in (INDEX, CARD))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def made(done):
    return [Path(line).parent.name for line in done.out.split()]


def test_all_faults_of_all_files_are_listed_at_once(generate):
    Path("outputs/taken").mkdir(parents=True)
    Path("outputs/taken/vision.mp4").touch()
    lines = [
        {"name": "good"},
        {"sede": 1, "fps": "fast"},
        {"height": 100},
        {"vision_path": "absent.png"},
        {"name": "GOOD"},
        {"name": "taken"},
    ]
    Path("b.jsonl").write_text("\n".join([*map(json.dumps, lines), "{", *['{"seed": -1}'] * 60]))
    Path("c.yaml").write_text("a: [")
    done = generate("c.yaml", "absent.json")
    assert (done.code, done.out, done.err.count("error: ")) == (2, "", 70)
    for fault in (
        "line 2: unknown field 'sede'",
        "line 2: fps is 'fast'",
        "line 3: height is 100",
        f"line 4: vision_path {Path.cwd()}/absent.png: no such file",
        "line 5: name 'GOOD' is also used by b.jsonl, line 1",
        "taken/vision.mp4: exists",
        "line 7: is not valid JSON",
        "line 67: seed",
        "c.yaml: is not valid YAML",
        "absent.json: cannot be read",
        "Pass --keep-going to go on with the 1 valid",
    ):
        assert fault in done.err
    assert list(files()) == ["taken/vision.mp4"]


def test_media_that_samples_share_is_read_once(generate):
    oracle.frames(1, 32, 32)[0].save("first.png")
    write_batch(300, vision_path="first.png", num_outputs=2)
    spies = {name: mock.Mock(wraps=getattr(planning, name)) for name in ("read_inputs", "digest")}
    with mock.patch.multiple(planning, **spies):
        assert len({line["seed"] for line in generate("--dry-run").lines}) == 600
    assert [spy.call_count for spy in spies.values()] == [1, 1]


def test_a_mixed_batch_loads_the_model_once_and_its_clips_are_those_made_alone(generate, monkeypatch):
    """Under a memory limit, too: the cache that text needs takes nothing from a clip's plan."""
    Path("b.jsonl").write_text("\n".join(map(json.dumps, MIXED)))
    monkeypatch.setattr(local, "Model", loads := mock.Mock(wraps=local.Model))
    done = generate("--max-memory", "2GB")
    assert (done.code, made(done), loads.call_count) == (0, ["answer", "clip", "upsampled"], 1), done.err
    assert loads.call_args.args[1].max_memory == 2 * 10**9
    assert "skipped 3" in generate("--max-memory", "2GB").err
    Path("b.jsonl").write_text(json.dumps(MIXED[0]))
    assert generate("--max-memory", "2GB", "-o", "alone").code == 0 and files("alone/clip") == files("outputs/clip")


def test_a_reasoner_sample_is_resumed_as_a_clip_is(generate, monkeypatch):
    write_batch(2, model_mode="reasoner", max_new_tokens=2)
    with monkeypatch.context() as patch:
        patch.setattr(Language, "logits", mock.Mock(side_effect=GenerationError("no head")))
        assert "2 of 2 samples failed" in generate().err
    summary = json.loads(files()["s1/sample_outputs.json"])
    assert (summary["status"], summary["message"], summary["args"]["mode"]) == ("error", "no head", "reasoner")
    assert made(generate()) == ["s0", "s1"]
    Path("outputs/s0/reasoner_text.txt").unlink()
    assert made(generate()) == ["s0"]
    Path("outputs/s1/reasoner_text.txt").write_text("edited")
    assert "is not the file that its record describes" in generate().err


def test_a_name_means_one_folder_and_one_seed_however_it_is_spelled(generate):
    lines = []
    for name in ("caf\u00e9", " cafe\u0301 "):
        write_batch(1, name=name, prompt="")
        done = generate("--dry-run")
        lines += done.lines
    assert lines[0] == lines[1] and "b.jsonl, line 1: the prompt is empty" in done.err


@pytest.mark.parametrize("stage", ["denoising", "decoding", "encoding"])
def test_a_failed_sample_is_reported_and_retried_and_stops_no_other(generate, monkeypatch, stage):
    owner, name, spoil, message = {
        "denoising": (loop, "velocities", lambda v: [[v[0][0] * torch.nan]], "after step 0 .* at W8A16"),
        "decoding": (VideoCodec, "decode", lambda v: [next(v), next(v) * torch.nan], "VAE decoded"),
        "encoding": (write, "encode", lambda _: 1 / 0, "division by zero"),
    }[stage]
    write_batch(3)
    with monkeypatch.context() as patch:
        real, count = getattr(owner, name), itertools.count()
        patch.setattr(owner, name, lambda *args: spoil(real(*args)) if next(count) == 1 else real(*args))
        done = generate()
    assert (done.code, made(done)) == (1, ["s0", "s2"]) and "Traceback" not in done.err
    assert "error: s1 failed: " in done.err and "1 of 3 samples failed" in done.err
    summary = json.loads(files("outputs/s1").pop("sample_outputs.json"))
    assert list(files("outputs/s1")) == ["sample_outputs.json"]
    assert (summary["status"], summary["args"]["name"], summary["outputs"]) == ("error", "s1", [])
    assert re.search(message, summary["message"]) and "Traceback" in summary["stack_trace"]
    done = generate()
    assert (done.code, made(done)) == (0, ["s1"])
    assert json.loads(files()["s1/sample_outputs.json"])["status"] == "success"


def test_a_sample_whose_input_changed_is_redone_and_the_old_result_kept(generate):
    write_batch(1)
    robot = {"name": "robot", "model_mode": "wam", "domain_name": "av", "action_chunk_size": 4, "num_steps": 1}
    with Path("b.jsonl").open("a") as file:
        file.write("\n" + json.dumps(robot | {"vision_path": "seen.png"}))
    oracle.frames(1, 32, 32)[0].save("seen.png")
    assert made(generate()) == ["s0", "robot"]
    before = files("outputs/robot")

    oracle.frames(1, 32, 48)[0].save("seen.png")  # The output's size changes with it.
    done = generate()
    after = files("outputs/robot")
    (kept,) = Path("outputs/robot").glob("vision.old-*.mp4")
    assert made(done) == ["robot"] and str(kept) in done.err
    assert after[kept.name] == before["vision.mp4"] != after["vision.mp4"]
    assert before["sample_args.json"] in after.values()
    assert made(generate()) == []

    oracle.frames(1, 48, 32)[0].save("seen.png")
    assert made(generate("--overwrite")) == ["robot"] and files("outputs/robot").keys() == after.keys()


def test_a_batch_that_moved_with_its_media_is_still_finished(generate, monkeypatch):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    oracle.frames(1, 32, 32)[0].save("first.png")
    write_batch(1, vision_path="first.png")
    assert made(generate()) == ["s0"]
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("there")))
    assert "skipped 1" in generate().err


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_batch_killed_between_any_two_writes_ends_with_the_same_files(generate):
    def killed_at(fatal):
        real, count = Path.replace, itertools.count()

        def replace(scratch, path):
            if path.name not in (INDEX, CARD) and next(count) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(scratch, path)

        Path.replace = replace
        torch.set_num_threads(1)  # A forked process has lost the pool.
        generate()

    write_batch(5)
    assert generate("-o", "unbroken").code == 0
    gc.collect()  # In a child, freeing a filter graph of FFmpeg would wait for threads that the fork has lost.
    for fatal in (3, 4, 5):  # Each run finishes one sample, and dies before the next one's record, video or summary.
        process = multiprocessing.get_context("fork").Process(target=killed_at, args=(fatal,), daemon=True)
        process.start()
        process.join(PATIENCE)
        assert process.exitcode == -signal.SIGKILL and any(name.endswith(".partial") for name in files())
    assert made(generate()) == ["s3", "s4"]
    assert files() == files("unbroken")


def test_an_interrupted_clip_is_not_saved_short(generate, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    real, count = tasks.to_bytes, itertools.count()

    closing, close = threading.Event(), LocalEngine.close
    monkeypatch.setattr(LocalEngine, "close", lambda self: (closing.set(), close(self)))

    def interrupted(chunk):
        if next(count) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert closing.wait(PATIENCE)
        return real(chunk)

    write_batch(3)
    monkeypatch.setattr(tasks, "to_bytes", interrupted)
    done = generate()
    assert (done.code, made(done)) == (130, ["s0"]) and files("outputs/s1") == {}


@pytest.mark.parametrize("room", [3, 4, 5])
def test_a_full_disk_loses_no_finished_sample(generate, monkeypatch, room):
    """It fills while the second sample's files are replaced, at each of the three in turn."""
    write_batch(4)
    assert generate().code == 0
    before, count = files(), itertools.count()

    def fsync(_):
        if next(count) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        done = generate("--seed", 5, "--overwrite")
    assert (done.code, made(done)) == (1, ["s0"])
    assert "disk is full" in done.err and "3 missing" in done.err and "s3 failed" not in done.err
    assert {name for name, data in files().items() if data != before[name]} == {n for n in before if "s0" in n}
    assert made(generate("--seed", 5, "--overwrite")) == ["s1", "s2", "s3"]


def test_encoding_overlaps_the_next_generation(generate, monkeypatch):
    second_began, encode, step = threading.Event(), write.encode, loop.step

    def slow_encode(*args):
        assert second_began.wait(PATIENCE)
        encode(*args)

    def watched_step(model, states):
        if states[0].request.name == "s1":
            second_began.set()
        step(model, states)

    monkeypatch.setattr(write, "encode", slow_encode)
    monkeypatch.setattr(loop, "step", watched_step)
    write_batch(2)
    assert made(generate()) == ["s0", "s1"]


def test_the_decoder_waits_for_a_slow_encoder_and_stops_for_a_failed_one(monkeypatch):
    decoded = []
    chunks = (decoded.append(index) or np.full((1, 100), index, np.uint8) for index in range(200))

    def encode(clip, suffix):
        for index, [frame] in zip(range(100), clip.chunks, strict=False):
            assert frame[0] == index and len(decoded) <= index + 5
        raise OSError("no room")

    monkeypatch.setattr(runner, "MAX_WAITING_BYTES", 300)
    monkeypatch.setattr(runner, "encode_clip", encode)
    file = runner.BackgroundEncoder()(write.Clip(chunks, 24), ".mp4")
    assert str(file.exception(PATIENCE)) == "no room" and len(decoded) <= 104


@pytest.mark.parametrize("stem", ["a" * 243, "\N{ROBOT FACE}" * 60], ids=["letters", "wide"])
def test_a_long_name_loses_no_result(generate, stem):
    Path("b.jsonl").write_text(json.dumps({"mode": "policy", "domain_name": "av", "action_chunk_size": 4}))
    flags = ("--steps=1", "--image=seen.png", "-o")
    for width in (32, 48):
        oracle.frames(1, 32, width)[0].save("seen.png")
        assert generate(*flags, f"clips/{stem}.mp4").code == 0
    assert len(set(files("clips").values())) == 6
    refused = generate(*flags, f"new/{stem}aaaaaaa.mp4")  # Only its actions' name is too long.
    assert refused.code == 2 and "too long" in refused.err and not Path("new").exists()
