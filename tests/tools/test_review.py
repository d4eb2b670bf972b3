"""Rejecting clips, by hand, by the reasoner and by a function, and what the next `generate` does about it."""

import json
import shutil
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from engine_rig import with_vision
from helpers import decode
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cosmos3 import Cosmos3Review, InputError
from cosmos3.batch.decisions import DECISIONS, Decision, Decisions
from cosmos3.engine import local
from cosmos3.pipelines import loop
from tests.batch.test_batch import files, made
from tests.batch.test_datasets import generate, last_line, reject, rows, write  # noqa: F401

# ruff: noqa: F811


def record(name):
    return json.loads(Path("outputs", name, "sample_args.json").read_text())


def rejected():
    return [clip.name for clip in Cosmos3Review("outputs").clips() if clip.is_rejected]


def decision(name="a", verdict="rejected"):
    return Decision(name=name, seed=1, sha256="0", verdict=verdict)


# Replacing


def test_a_rejected_clip_is_made_again_with_a_new_seed_and_set_aside(generate, cli):
    write({"name": "bad", "seed": 7}, {"name": "good", "seed": 8})
    generate()
    clips, seeds = [], [7]
    for flags in ((), ("--overwrite",)):
        clips.append(files()["bad/vision.mp4"])
        reject("bad")
        done = generate(*flags)
        assert (made(done), last_line(done)) == (["bad"], "made 1 (1 in place of rejected ones), skipped 1, failed 0")
        seeds.append(record("bad")["seed"])
        assert record("bad")["run"]["original_seed"] == 7 and rows()[0]["seed"] == seeds[-1] and rejected() == []
        assert last_line(generate(*flags)) == "made 0, skipped 2, failed 0"
    assert seeds == [7, 3853125883, 3713662673]  # The same on every machine.
    assert {path.read_bytes() for path in Path("outputs/bad").glob("vision.old-*")} == set(clips)
    assert len({*clips, last := files()["bad/vision.mp4"]}) == 3
    assert cli("generate", "-i", "outputs/bad/sample_args.json", "-o", "a.mp4").code == 0
    assert Path("a.mp4").read_bytes() == last
    shutil.rmtree("outputs/bad")  # Neither rejected clip comes back.
    assert made(generate()) == ["bad"] and files()["bad/vision.mp4"] == last


def test_a_new_seed_is_no_other_samples(generate):
    write({"name": "bad", "seed": 7})
    generate()
    reject("bad")

    def next_seed(*others):
        write({"name": "bad", "seed": 7}, *others)
        return generate("--dry-run").lines[0]["seed"]

    first = next_seed()
    twin = {"name": "twin", "seed": first + 2**32, "noise_source": "torch"}  # A CPU draws the same noise for both.
    assert first != (second := next_seed(twin))
    write(twin)
    generate()
    assert next_seed() == second  # The twin is now in the folder, and not in the batch.


def test_a_rejected_clip_gives_way_to_an_edited_sample(generate):
    write({"name": "a", "num_frames": 1})
    generate()
    old = files()["a/vision.jpg"]
    reject("a")
    write({"name": "a", "prompt": "A better cube."})
    assert made(generate()) == ["a"] and rows()[0]["file_name"] == "a/vision.mp4"
    assert [path.read_bytes() for path in Path("outputs/a").glob("*.jpg")] == [old] and "a/vision.jpg" not in files()


@pytest.mark.parametrize("event", ["accepted", "failed"])
def test_the_old_clip_stays_if_it_is_accepted_meanwhile_or_its_replacement_fails(generate, monkeypatch, event):
    write({"name": "a"})
    generate()
    reject("a")
    before, review, finish = files("outputs/a"), Cosmos3Review("outputs"), loop.finish

    def meanwhile(*args):
        review.decide(review.clips(), event)
        return finish(*args)

    monkeypatch.setattr(loop, "finish", meanwhile)
    done = generate()
    assert (done.code, files("outputs/a"), len(rows())) == (event == "failed", before, event == "accepted")


def test_a_decision_on_a_replaced_clip_is_refused(generate):
    write({"name": "a"})
    generate()
    listed = (review := Cosmos3Review("outputs")).clips()
    reject("a")
    generate()
    with pytest.raises(InputError, match="a: has been replaced"):
        review.decide(listed, "accepted")


# Scores


def test_any_function_scores_and_a_person_beats_it(generate):
    write(*({"name": name, "extra": {"worth": worth}} for worth, name in enumerate("abc")))
    generate()
    a, _, c = (review := Cosmos3Review("outputs")).clips()
    assert review.score(lambda clip: np.float32(clip.labels["worth"]), 2, "worth") == {"a": 0, "b": 1, "c": 2}
    assert rejected() == ["a", "b"] and [row["name"] for row in rows()] == ["c"]
    review.decide([a], "accepted")
    review.decide([c], "rejected")
    review.score(lambda clip: torch.tensor(len(decode(clip.path)) == 5), name="length")
    assert rejected() == ["b", "c"] and review.clips()[1].scores == {"worth": 1, "length": 1}
    review.decide([a, c], None)
    assert rejected() == ["a", "b"]
    with pytest.raises(InputError, match="b: worth gave None"):
        review.score(lambda clip: 9 if clip.name == "a" else None, name="worth")
    assert rejected() == ["b"] and len(rows()) == 2


def test_the_judge_scores_as_transformers_does(cli, checkpoints, tmp_path, monkeypatch):
    theirs = with_vision(checkpoints() / "dense", model := tmp_path / "model")
    write(*({"name": f"s{n}", "prompt": f"Cube {n}.", "num_frames": 1} for n in range(3)), {"name": "video"})
    cli("generate", "--model", model, "--no-guardrails", "-i", "b.jsonl")
    judge = ("review", "outputs", "--judge", "Is this so: {prompt}")
    good = files()["video/vision.mp4"]
    Path("outputs/video/vision.mp4").write_text("damaged")
    done = cli(*judge)
    assert done.code == 1 and "video failed" in done.err and "1 could not be scored" in done.err
    Path("outputs/video/vision.mp4").write_bytes(good)
    assert cli(*judge).code == 0

    tokenizer = transformers.AutoTokenizer.from_pretrained(model / "text_tokenizer")
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(
        model, patch_size=4, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    *stills, _ = clips = Cosmos3Review("outputs").clips()
    scores = [clip.scores[judge[-1]] for clip in clips]
    for clip, score in zip(stills, scores, strict=False):
        pictures = processor(images=[Image.open(clip.path)], return_tensors="pt")
        pads = "<|image_pad|>" * (int(pictures["image_grid_thw"].prod()) // 4)
        text = f"<|vision_start|>{pads}<|vision_end|>Is this so: {clip.prompt}\nAnswer yes or no."
        chat = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        with torch.no_grad():
            out = theirs(input_ids=ids, mm_token_type_ids=(ids == theirs.config.image_token_id).long(), **pictures)
        chances = out.logits[0, -1].softmax(0)[[tokenizer.encode(word)[0] for word in ("Yes", "yes", "No", "no")]]
        assert score == pytest.approx(float(chances[:2].sum() / chances.sum()), abs=1e-5)
    assert np.diff(sorted(scores)).min() > 1e-4

    monkeypatch.setattr(local, "Model", mock.Mock(side_effect=AssertionError("The scores are stored.")))
    done = cli(*judge, "--threshold", middle := np.median(scores))
    assert done.out.splitlines() == [f"{score:.4f}\t{clip.path}" for clip, score in zip(clips, scores, strict=True)]
    assert rejected() == [clip.name for clip, score in zip(clips, scores, strict=True) if score < middle]
    assert "4 clip(s), 2 rejected" in done.err and len(rows()) == 2


def test_bad_input_to_review(generate, cli):
    write({"name": "a"})
    generate()
    for args, message in (
        (["absent"], "absent: is not a folder"),
        (["."], "holds no finished clip"),
        (["outputs", "--judge", " "], "--judge is empty"),
        (["outputs", "--judge", "Good?", "--threshold", 50], "from 0 to 1"),
        (["outputs", "--judge", "Good?"], "has no vision_encoder, so its reasoner reads text alone. Name a"),
        (["outputs", "--port", 99999], "Change --port"),
    ):
        done = cli("review", *args)
        assert done.code == 2 and message in done.err
    Path("outputs", DECISIONS).write_text('{"format_version": 2, "new": 1}\n')
    assert all(done.code == 2 and "Upgrade" in done.err for done in (generate(), cli("review", "outputs")))


# The log


VERSION_1 = (
    '{"format_version":1,"name":"a","seed":1,"sha256":"0","verdict":"rejected","scorer":"Good?","score":0.2,"commit":"c"}\n'
    '{"format_version":1,"name":"é","seed":1,"sha256":"0","verdict":"rejected","scorer":null,"score":null,"commit":null}\n'
).encode()


@given(st.integers(0, len(VERSION_1)))
def test_a_log_cut_off_anywhere_keeps_its_whole_lines_and_takes_more(tmp_path_factory, length):
    (folder := tmp_path_factory.mktemp("log")).joinpath(DECISIONS).write_bytes(kept := VERSION_1[:length])
    reader = Decisions(folder)
    reader.check()
    Decisions(folder).add([decision("next")])
    expected = [kept.count(b"}") >= 1, kept.count(b"}") == 2, True]
    for log in (reader, Decisions(folder)):
        assert [log.of(name, "0").is_rejected for name in ("a", "é", "next")] == expected


def test_an_edited_log_is_read_again_and_a_damaged_one_is_named(tmp_path):
    (log := Decisions(tmp_path)).path.write_bytes(VERSION_1)
    assert log.of("a", "0").is_rejected
    log.path.write_bytes(b"\xef\xbb\xbf" + VERSION_1.splitlines()[1] + b"\r\n\r\n" * 99)
    assert not log.of("a", "0").is_rejected and log.of("é", "0").is_rejected
    for damage in (b"{\n", b"notes", b'{"name": "a"}\n'):
        log.path.write_bytes(VERSION_1 + damage)
        with pytest.raises(InputError, match=f"{DECISIONS}, line 3: is not a decision"):
            log.add([decision()])
        assert log.path.read_bytes() == VERSION_1 + damage


def test_writers_side_by_side_lose_nothing(tmp_path):
    def add(first):
        log = Decisions(tmp_path)
        for number in range(first, 60, 4):
            log.add([decision(str(number))])

    for thread in (threads := [threading.Thread(target=add, args=(first,)) for first in range(4)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert all(Decisions(tmp_path).of(str(number), "0").is_rejected for number in range(60))
    assert [path.name for path in tmp_path.iterdir()] == [DECISIONS]
