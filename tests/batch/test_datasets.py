"""From a table to a folder that the real `datasets` loads: bad rows, edited labels, the index, and kills."""

import gc
import itertools
import json
import multiprocessing
import os
import re
import shutil
import signal
import socket
from functools import partial
from pathlib import Path

import httpx
import pytest
import torch
from helpers import MIXED, ROOT, decode
from hypothesis import given
from hypothesis import strategies as st

from cosmos3 import Cosmos3Review
from cosmos3.batch.decisions import DECISIONS
from cosmos3.batch.index import CARD, INDEX, FinishedSample, Index
from cosmos3.cli import serve
from cosmos3.engine import local
from tests.api.test_guardrail import package  # noqa: F401
from tests.batch.test_batch import PATIENCE, QUICK, files, made


@pytest.fixture
def generate(cli, checkpoints):
    return lambda *args: cli("generate", "--model", checkpoints() / "fp8", "--no-guardrails", "-i", "b.jsonl", *args)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The rows, each with the path of its file. Decoding a video would need torchcodec."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    datasets.disable_progress_bars()

    def load(folder="outputs", column="video"):
        [(split, rows)] = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache")).items()
        assert split == "train"
        return rows.cast_column(column, datasets.Video(decode=False)) if column == "video" else rows

    return load


def write(*lines):
    lines = [line if isinstance(line, str) else json.dumps(QUICK | {"prompt": "A cube."} | line) for line in lines]
    Path("b.jsonl").write_text("\n".join(lines))


def rows(folder="outputs"):
    return [json.loads(line) for line in Path(folder, INDEX).read_bytes().splitlines()]


def reject(*names, folder="outputs"):
    review = Cosmos3Review(folder)
    review.decide([clip for clip in review.clips() if clip.name in names], "rejected")


def last_line(done):
    """Without the time."""
    return re.sub(r" in [\d.:]+( s)?$", "", done.err.splitlines()[-1])


# Batches that go on


def test_keep_going_passes_over_every_kind_of_bad_sample(generate, package):  # noqa: F811
    Path("text.png").write_text("not a picture")
    Path("outputs/taken").mkdir(parents=True)
    Path("outputs/taken/vision.mp4").write_text("mine")
    Path("c.csv").write_text("name,prompt,seed,num_frames,height,width,steps\nrow,a,1,1,32,32,1\nbad,a,x,1,32,32,1\n")
    write(
        {"name": "first"},
        "{",
        {"sede": 1, "fps": "fast"},
        {"vision_path": "text.png"},
        {"name": "FIRST"},
        {"name": "taken"},
        {"name": "blocked", "prompt": "forbidden"},
        {"name": "wordy", "prompt_upsampling": True, "prompt_upsampler_max_tokens": 1},
        {"name": "last"},
    )
    command = ("c.csv", "absent.json", "--guardrails")
    assert generate(*command).code == 2 and list(files()) == ["taken/vision.mp4"]
    done = generate(*command, "--keep-going")
    assert (done.code, made(done), last_line(done)) == (1, ["first", "last", "row"], "made 3, skipped 0, failed 9")
    for fault in (
        *("line 2: is not valid JSON", "line 3: unknown field", "line 3: fps", "line 4: vision_path", "line 5: name"),
        *("taken/vision.mp4: exists", "blocked: the guardrail", "wordy: the caption was cut off", "c.csv, "),
        "absent.json: cannot be read",
    ):
        assert fault in done.err
    assert [row["name"] for row in rows()] == ["first", "last", "row"] and files()["taken/vision.mp4"] == b"mine"
    assert last_line(generate(*command, "--keep-going")) == "made 0, skipped 3, failed 9"


def test_with_no_valid_sample_it_is_bad_input(generate):
    write({"height": 100})
    assert generate("--keep-going").code == generate("--keep-going", "--dry-run").code == 2


@pytest.mark.parametrize("output", ["outputs", "a.mp4"])
def test_an_edited_label_only_updates_the_record(generate, monkeypatch, output):
    write({"name": "a", "extra": {"good": 1, "gone": "x"}})
    clip = Path(generate("-o", output).out.strip())
    before = clip.stat()
    with monkeypatch.context() as patch:
        patch.delattr(local, "Model")  # No weights are loaded.
        for extra in ({"good": True, "gone": "x"}, {"good": True}):
            write({"name": "a", "extra": extra})
            done = generate("-o", output)
            assert (done.code, done.out, last_line(done)) == (0, "", "made 0, relabelled 1, skipped 0, failed 0")
        assert last_line(generate("-o", output)) == "made 0, skipped 1, failed 0"
    assert (clip.stat().st_ino, clip.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    if output == "outputs":
        assert generate("-o", "fresh").code == 0 and files() == files("fresh") and rows() == rows("fresh")
    else:
        assert json.loads(Path("a.json").read_text())["extra"] == {"good": True} and not Path(INDEX).exists()


def test_a_dry_run_says_what_is_done_and_left_and_writes_nothing(generate):
    names = ("done", "label", "rejected", "changed", "remote")
    write(*({"name": name} for name in names), MIXED[1])
    generate()
    reject("rejected")
    write(
        *({"name": "done"}, {"name": "label", "extra": {"a": 1}}, {"name": "rejected"}, {"name": "changed", "seed": 1}),
        *({"name": "remote", "vision_path": "absent.png"}, {"name": "new"}, {"seed": -1}, MIXED[1]),
    )
    before, done = files(), generate("--dry-run", "--keep-going")
    assert last_line(done) == "dry run: 2 done, 1 to make, 1 to relabel, 1 to replace, 1 not compared, 2 would fail"
    assert (done.code, files()) == (1, before) and "changed/vision.mp4: exists" in done.err
    generate("--keep-going")
    planned, used = ({row["name"]: row["seed"] for row in each}["rejected"] for each in (done.lines, rows()))
    assert planned == used


# The index


def test_the_recipes_table_has_90_rows(cli):
    done = cli("generate", "-i", ROOT / "samples" / "shapes.csv", "--dry-run")
    assert done.err == "dry run: 0 done, 90 to make\n" and done.lines[0]["extra"]["colour"] == "red"


def test_datasets_loads_the_folder_as_it_is(generate, load):
    shutil.copy(ROOT / "tests/data/version-1/batch/short.mp4", "depth.mp4")
    write(
        {"name": "train", "extra": {"n": 1, "mixed": 1, "name": "mine", "x_file_name": "a", "tags": ["a"]}},
        {"name": "test_1", "prompt": '<b>"é"</b>\u2028\n', "extra": {"n": 2.5, "mixed": "one", "ok": True}},
        {"name": "val/control", "depth": {"control_path": "depth.mp4"}, "num_video_frames_per_chunk": 5},
        *({"name": "replaced"}, {"name": "rejected"}, {"name": "still", "num_frames": 1}, MIXED[1]),
    )
    assert generate().code == 0 and len(load()) == 5
    reject("replaced")
    assert made(generate()) == ["replaced"]
    reject("rejected")
    assert [row["name"] for row in rows()] == ["answer", "replaced", "still", "test_1", "train", "val/control"]
    for folder in ("outputs", "moved/test"):
        os.renames("outputs", folder)
        loaded = {row["name"]: row for row in load(folder)}
        assert list(loaded) == ["replaced", "test_1", "train", "val/control"]
        for name, row in loaded.items():
            record = json.loads(Path(folder, name, "sample_args.json").read_text())
            assert Path(row["video"]["path"]) == Path(folder, name, "vision.mp4").absolute()
            assert (row["prompt"], row["seed"]) == (record["prompt"], record["seed"])
            assert len(decode(row["video"]["path"])) == record["num_frames"]
    labels = ("n", "mixed", "ok", "extra.name", "x_file_name", "tags")
    assert [loaded["train"][label] for label in labels] == [1.0, "1", None, "mine", "a", '["a"]']
    assert [loaded["test_1"][label] for label in labels] == [2.5, "one", True, None, None, None]


def test_datasets_decodes_a_folder_of_images(generate, load):
    write({"name": "train", "num_frames": 1}, {"name": "test", "num_frames": 1, "width": 48})
    generate()
    assert [(row["name"], row["image"].size) for row in load(column="image")] == [
        ("test", (48, 32)),
        ("train", (32, 32)),
    ]


LABELS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('a1"\n\\é') | st.lists(st.integers(), max_size=2)
)


@given(st.lists(st.dictionaries(st.sampled_from(["a", "b", "seed", "extra.seed"]), LABELS), min_size=1, max_size=4))
def test_arrow_reads_any_labels_and_none_is_lost(labels):
    import pyarrow as pa
    import pyarrow.json

    results = [
        FinishedSample(f"s{n}", Path(f"s{n}/vision.mp4"), "", 2**63 * (n % 2), own, "", {})
        for n, own in enumerate(labels)
    ]
    read = pyarrow.json.read_json(pa.BufferReader(Index(Path())._files(results)[INDEX])).to_pylist()
    for row, result in zip(read, results, strict=True):
        assert int(row["seed"]) == result.seed
        for label, value in result.labels.items():
            assert row[f"extra.{label}" if "seed" in label else label] in (value, json.dumps(value))


def test_the_index_covers_the_whole_folder_and_only_what_is_finished(generate):
    write({"name": "row_10"}, {"name": "row_2"}, {"name": "damaged"}, {"name": "deleted"})
    generate()
    Path("outputs/damaged/sample_args.json").write_text("[")
    Path("outputs/deleted/vision.mp4").unlink()
    Path("outputs", INDEX).unlink()
    write({"name": "other"})
    assert generate("-o", "outputs/inner").code == generate().code == 0
    assert [row["file_name"] for row in rows()] == ["other/vision.mp4", "row_2/vision.mp4", "row_10/vision.mp4"]


@pytest.mark.parametrize(
    ("name", "text"), [(INDEX, '{"file_name": "a"}'), (INDEX, '{"index_version": 2,'), (CARD, "a:")]
)
def test_an_index_that_is_not_ours_is_left_alone(generate, name, text):
    write({"name": "a"})
    Path("outputs").mkdir()
    Path("outputs", name).write_text(text)
    done = generate()
    assert done.code == 0 and "no index is written" in done.err and Path("outputs", name).read_text() == text


# Kills


def test_a_kill_at_any_write_loses_no_clip_and_no_decision(generate, monkeypatch):
    """A copy of the folder before each rename and each flush is what a kill at that point would leave."""
    shutil.copy(ROOT / "tests/data/version-1/batch/short.mp4", "depth.mp4")
    control = {"name": "bad", "depth": {"control_path": "depth.mp4"}, "num_video_frames_per_chunk": 5, "max_frames": 5}
    count, states = itertools.count(), []

    def watched(action):
        def before(real):
            def call(*args):
                if (state := {**files(), **dict.fromkeys(Path("outputs").glob("*"))}) not in seen:
                    seen.append(state)
                    copies.append(shutil.copytree("outputs", f"killed-{next(count)}"))
                return real(*args)

            return call

        seen, copies, start = [], [], files()
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", before(Path.replace))
            patch.setattr(os, "fsync", before(os.fsync))
            action("outputs")
        end = shutil.copytree("outputs", f"whole-{next(count)}")
        for copy in copies:
            assert {data for name, data in start.items() if name.endswith(".mp4")} <= set(files(copy).values())
            assert files(copy).get(DECISIONS, b"").startswith(start.get(DECISIONS, b""))
            action(copy)
            left = {name: data for name, data in files(copy).items() if not name.endswith(".lock")}
            assert (left, rows(copy)) == (files(end), rows(end))
        states.append(len(copies))

    def rejected_once(folder):
        if not any(clip.is_rejected for clip in Cosmos3Review(folder).clips()):
            return reject("bad", folder=folder)
        Index(Path(folder)).update()

    write(control, {"name": "good"})
    watched(lambda folder: generate("-o", folder))
    watched(rejected_once)
    write(control, {"name": "good", "extra": {"edited": 1}})
    watched(lambda folder: generate("-o", folder))
    assert len(list(Path("outputs/bad").glob("*.old-*"))) == 4 and all(map(int.__ge__, states, (9, 3, 12)))


def forked(action):
    gc.collect()  # In a child, freeing a filter graph of FFmpeg would wait for threads that the fork has lost.
    process = multiprocessing.get_context("fork").Process(target=action, daemon=True)
    process.start()
    return process


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_real_kills_while_reviewing_and_replacing(generate, cli, monkeypatch):
    def replace_until(fatal):
        real = Path.replace

        def replace(scratch, path):
            if re.fullmatch(fatal, path.name):
                os.kill(os.getpid(), signal.SIGKILL)
            return real(scratch, path)

        Path.replace = replace
        torch.set_num_threads(1)  # A forked process has lost the pool.
        generate()

    write({"name": "bad"}, {"name": "good"})
    generate()
    clips = {data for name, data in files().items() if name.endswith(".mp4")}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(serve, "listen", lambda *_: listener)
        server, url = forked(lambda: cli("review", "outputs")), f"http://127.0.0.1:{listener.getsockname()[1]}"
    for clip, verdict in zip(Cosmos3Review("outputs").clips(), ("rejected", "accepted"), strict=True):
        body = {"clips": [[clip.name, clip.sha256]], "verdict": verdict}
        httpx.post(f"{url}/decisions", json=body, timeout=PATIENCE).raise_for_status()
    server.kill()
    server.join()
    assert [clip.decision for clip in Cosmos3Review("outputs").clips()] == ["rejected", "accepted"]

    assert made(generate("-o", shutil.copytree("outputs", "unbroken"))) == ["bad"]
    # Each run starts from what the last one left, and dies just before this file would get its name.
    for fatal in (r"sample_args\.old.*", r"vision\.old.*", "sample_args.json", "vision.mp4", "sample_outputs.json"):
        (process := forked(partial(replace_until, fatal))).join(PATIENCE)
        assert process.exitcode == -signal.SIGKILL and clips <= set(files().values())
    assert made(generate()) == ["bad"] and (files(), rows()) == (files("unbroken"), rows("unbroken"))
