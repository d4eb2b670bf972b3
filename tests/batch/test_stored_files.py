"""Files as earlier releases wrote them open, resume and replay.

tests/data/version-1 is from commit 63f24d5, and tests/data/second-release from 6d982d6. Decoding and encoding differ
in their last bits between releases and machines, so a replay is close to the stored clip, not equal to it.
"""

import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from engine_rig import eventually, serving
from helpers import ROOT, decode, edit_json

from cosmos3 import Cosmos3Review, Cosmos3Warning
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.integrations.triton.model import TritonPythonModel

SEPARATE = "--guidance-rounding=separate"


@pytest.fixture
def stored(cli, tmp_path):
    def copy(folder):
        shutil.copytree(ROOT / "tests/data" / folder, tmp_path, dirs_exist_ok=True)
        return lambda *args: cli("generate", "--no-guardrails", *args)

    return copy


@pytest.fixture
def first(stored):
    return stored("version-1")


@pytest.fixture
def first_batch(stored):
    """Its samples have media, much of which that release read otherwise."""
    generate = stored("version-1/batch")
    return lambda *args: generate("-i", "samples.jsonl", "-o", "made", *args)


@pytest.fixture
def second(stored):
    return stored("second-release")


def distance(one, other):
    return np.abs(decode(one).astype(int) - decode(other)).mean()


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def read(path):
    return json.loads(Path(path).read_text())


def trace(record):
    return read(record)["precision_trace"]


# The first release


def test_a_mixed_batch_is_skipped_and_resumed(first):
    old, batch = shutil.copytree("mixed", Path("old")), ("-i", "mixed.jsonl", "-o", "mixed")
    done = first(*batch)
    assert (done.code, done.out) == (0, "") and "\nmade 0, skipped 3, failed 0 in " in done.err
    assert Path("mixed/metadata.jsonl").read_text().count("\n") == 3
    assert first(*batch, "--set=max_new_tokens=3").err.count("another max_new_tokens") == 2
    Path("mixed/sampled/reasoner_text.txt").unlink()
    Path("mixed/clip/sample_outputs.json").unlink()
    assert first(*batch).out.split() == ["mixed/sampled/reasoner_text.txt", "mixed/clip/vision.mp4"]
    assert Path("mixed/sampled/reasoner_text.txt").read_bytes() == (old / "sampled/reasoner_text.txt").read_bytes()
    assert distance("mixed/clip/vision.mp4", old / "clip/vision.mp4") < 2


def test_a_reasoner_record_replays(first):
    assert first("-i", "mixed/answer/sample_args.json", "-o", "again.txt").code == 0
    assert Path("again.txt").read_bytes() == Path("mixed/answer/reasoner_text.txt").read_bytes() != b""


@pytest.mark.parametrize(
    ("name", "flags", "labels"),
    [
        ("tuned", ("--config", "policy.yaml"), ["W8A8", "W8A8", "W8A16", "W8A16"]),
        ("int8", ("--model", "int8"), ["W8A16", "W8A8", "W8A8", "W8A16"]),
    ],
)
def test_a_tuned_policy_and_an_int8_checkpoint_give_their_clips_again(first, name, flags, labels):
    assert "skipped 1" in first("-i", "clip.json", *flags, "-o", f"{name}.mp4").err
    model = flags if name == "int8" else ()  # The record names the folder in which it lay then.
    for output, args in (("fresh", ("-i", "clip.json", *flags, SEPARATE)), ("replay", ("-i", f"{name}.json", *model))):
        done = first(*args, "-o", f"{output}.mp4")
        assert done.code == 0 and "will differ" not in done.err
        assert trace(f"{output}.json") == trace(f"{name}.json") == labels
    assert Path("fresh.mp4").read_bytes() == Path("replay.mp4").read_bytes()
    assert first("-i", "clip.json", *flags, "--seed", 1, "-o", "other.mp4").code == 0
    assert distance("replay.mp4", f"{name}.mp4") < distance("other.mp4", f"{name}.mp4") / 3


def test_a_jobs_folder_is_served_and_its_queued_job_finished(first, tmp_path):
    """It holds one request twice: finished, to be kept for a century, and still queued."""
    [clip] = (folder := tmp_path / "jobs").glob("*/video.mp4")
    content, [queued] = clip.read_bytes(), {path.name for path in folder.glob("video_*")} - {clip.parent.name}
    with serving("tiny-world", folder) as server:
        assert {job["id"] for job in server.http.get("/v1/videos").json()["data"]} == {clip.parent.name, queued}
        assert server.http.get(f"/v1/videos/{clip.parent.name}/content").content == content
        eventually(lambda: server.http.get(f"/v1/videos/{queued}").json()["status"] in ("completed", "failed"))
        Path("resumed.mp4").write_bytes(server.http.get(f"/v1/videos/{queued}/content").content)
    assert distance("resumed.mp4", clip) < 2


def test_a_batch_whose_media_now_resolve_otherwise_stays_finished(first_batch):
    before = files("made")
    for flags in ((), ("--overwrite",)):
        done = first_batch(*flags)
        assert (done.code, done.out) == (0, "") and "skipped 17," in done.err
    assert files("made").items() >= before.items()


@pytest.mark.parametrize(("change", "field"), [("seed=1", "seed"), ("fps=15", "fps")])
def test_another_request_is_still_refused(first_batch, change, field):
    done = first_batch("--set", change)
    assert done.code == 2 and done.err.count(f"was made with another {field}") == 17


def test_a_result_that_lacks_a_file_and_would_now_differ_is_made_again_and_kept(first_batch):
    old = Path("made/short/vision.mp4").read_bytes()
    Path("made/short/sample_outputs.json").unlink()
    assert first_batch().out.split() == ["made/short/vision.mp4"]
    assert [path.read_bytes() for path in Path("made/short").glob("vision.old-*")] == [old]
    assert len(read("made/short/sample_args.json")["run"]["action"]) == 8


@pytest.mark.parametrize("name", ["long", "short", "fast", "control", "continued", "adobe"])
def test_a_record_replays_with_the_values_it_holds(first_batch, cli, name):
    text = re.sub(r'(_path": ")/[^"]*/', r"\1", Path(f"made/{name}/sample_args.json").read_text())
    Path("record.json").write_text(text)
    assert cli("generate", "--no-guardrails", "-i", "record.json", "-o", "again.mp4").code == 0
    then, now = json.loads(text), read("again.json")
    assert all(then[key] == now[key] for key in ("num_frames", "fps", "precision_trace"))
    assert np.allclose(then["run"].get("action", 0), now["run"].get("action", 0), atol=0.05)


def test_a_distilled_checkpoints_old_default_size_stays_finished(cli, editable):
    """The stored batch's model is not distilled, so a record of today is turned into that release's."""
    model = editable("dense")
    steps = {"_class_name": "FlowMatchEulerDiscreteScheduler", "fixed_step_sampler_config": {"t_list": [1.0]}}
    (model / "scheduler/scheduler_config.json").write_text(json.dumps(steps))
    command = ("generate", "--no-guardrails", "--model", model, "--prompt=x", "--set=mode=text2video", "-o", "a.png")
    assert cli(*command).code == 0
    edit_json(Path("a.json"), lambda record: record.update(height=720, width=1280))
    assert "another height" in cli(*command).err
    edit_json(Path("a.json"), lambda record: record.pop("pass_budget"))
    assert "skipped 1" in cli(*command).err


def test_a_causal_checkpoints_clip_stays_finished_though_it_had_other_defaults(cli):
    command = ("generate", "--no-guardrails", "--model=tiny-sim", "--prompt=x", "--set=num_frames=1", "-o", "a.png")
    assert cli(*command).code == 0
    edit_json(Path("a.json"), lambda record: record.update(latent_chunk_size=None, guidance_scale=6.0))
    assert "was made with another" in cli(*command).err
    edit_json(Path("a.json"), lambda record: record.pop("pass_budget"))
    assert "skipped 1" in cli(*command).err
    assert "another seed" in cli(*command, "--seed=1").err


# The second release


@pytest.mark.parametrize(
    ("folder", "flags", "name"),
    [
        ("fp8", ("-i", "table.csv"), "blue"),  # A replacement, with a seed of its own.
        ("dense", ("-i", "table.csv", "--model", "tiny-world"), "red"),
    ],
)
def test_a_batch_stays_finished_and_a_deleted_clip_is_made_as_it_was(second, folder, flags, name):
    before = files(folder)
    done = second(*flags, "-o", folder)
    assert (done.code, done.out) == (0, "") and files(folder) == before  # The index too.
    clip = Path(folder, name, "vision.mp4")
    old = clip.rename("old.mp4")
    assert second(*flags, "-o", folder).out.split() == [str(clip)]
    record = read(clip.with_name("sample_args.json"))
    assert record["seed"] == json.loads(before[clip.with_name("sample_args.json")])["seed"]
    assert record["guidance_rounding"] == "separate" and distance(clip, old) < 2


def test_a_batch_of_a_built_in_model_stays_finished_though_that_was_retrained(second):
    before, batch = files("sim"), ("-i", "push.json", "--model", "tiny-sim", "-o", "sim")
    done = second(*batch)
    assert (done.code, done.out) == (0, "") and files("sim") == before
    assert "other weights than tiny-sim" in second("-i", "sim/push/sample_args.json", "--dry-run").err
    copy = shutil.copytree(locate("tiny-sim").root, Path("copy"))
    assert "another checkpoint" in second("-i", "push.json", "--model", copy, "-o", "sim").err
    Path("sim/push/sample_outputs.json").unlink()
    assert second(*batch).out.split() == ["sim/push/vision.mp4"]
    assert [path.read_bytes() for path in Path("sim/push").glob("vision.old-*")] == [
        before[Path("sim/push/vision.mp4")]
    ]


def test_a_record_without_guidance_rounding_means_separate(second):
    batch = ("-i", "table.csv", "-o", "fp8")
    assert "skipped 2" in second(*batch, SEPARATE).err
    assert second(*batch, "--set=guidance_rounding=paired").err.count("another guidance_rounding") == 2
    assert second("-i", "fp8/red/sample_args.json", "-o", "again.mp4").code == 0
    assert second("-i", "table.csv", "-o", "fresh").code == 0
    rounding = [read(record)["guidance_rounding"] for record in ("again.json", "fresh/red/sample_args.json")]
    assert rounding == ["separate", "paired"]
    # Native steps flip a rounding on another processor, so the clip is only far closer than another seed's.
    assert second("-i", "fp8/red/sample_args.json", "--seed", 1, "-o", "other.mp4").code == 0
    assert distance("again.mp4", "fp8/red/vision.mp4") < distance("other.mp4", "fp8/red/vision.mp4") / 3


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("planned", ("--config", "plan.yaml")),
        ("smoothed", ("--model", "smoothed", "--steps", 8, "--set=lora_path=adapter.safetensors")),
    ],
)
def test_a_plan_and_a_smoothed_checkpoint_give_their_clips_again(second, name, flags):
    assert "skipped 1" in second("-i", "clip.json", *flags, "-o", f"{name}.mp4").err
    assert second("-i", "clip.json", *flags, SEPARATE, "-o", "fresh.mp4").code == 0
    done = second("-i", f"{name}.json", "-o", "replay.mp4")
    assert done.code == 0 and "will differ" not in done.err and trace("replay.json") == trace(f"{name}.json")
    assert Path("fresh.mp4").read_bytes() == Path("replay.mp4").read_bytes()
    assert distance("replay.mp4", f"{name}.mp4") < 2


def test_decisions_hold_and_another_rejection_takes_the_next_seed(second):
    review = Cosmos3Review("fp8")
    blue, red = review.clips()
    assert (blue.decision, blue.scores, red.decision, list(red.scores)) == (None, {}, "accepted", ["bytes"])
    review.decide([blue], "rejected")
    assert "made 1 (1 in place of rejected ones), skipped 1" in second("-i", "table.csv", "-o", "fp8").err
    records = [read(path) for path in Path("fp8/blue").glob("sample_args*")]
    assert len({record["seed"] for record in records}) == 3
    assert review.clips()[0].run["original_seed"] == blue.run["original_seed"]


def test_a_written_dataset_is_read_and_written_again(second, cli):
    assert cli("lerobot", "sim", "-o", "again").code == 0
    for name in ("meta/cosmos3.json", "meta/info.json"):
        assert read(f"again/{name}") == read(f"dataset/{name}")
    done = second("-i", "dataset", "--set=mode=forward_dynamics", "--model", "tiny-sim", "--dry-run")
    assert [(line["prompt"], line["num_frames"]) for line in done.lines] == [("A green square.", 5)]


def test_a_step_cache_record_stays_finished_and_replays_without_skipping(second):
    assert "cached" in trace("skipping.json")
    plain = ("-i", "clip.json", "--model", "tiny-world", "--steps", 16)
    assert "skipped 1" in second(*plain, "-o", "skipping.mp4").err
    assert "skipping.json: step_cache has been removed" in second("-i", "skipping.json", "-o", "replay.mp4").err
    assert second(*plain, "-o", "plain.mp4").code == 0 and "cached" not in trace("replay.json")
    assert Path("replay.mp4").read_bytes() == Path("plain.mp4").read_bytes()


def test_step_cache_in_a_plan_a_sample_or_a_table_is_a_warning_and_as_a_field_an_error(second):
    Path("a.yaml").write_text("prompt: a\nstep_cache: 0.2")
    Path("a.csv").write_text("prompt,step_cache\na,0.2\nb,0\nc,")
    for flags in (("-i", "clip.json", "--config", "skipping-plan.yaml"), ("-i", "a.yaml"), ("-i", "a.csv")):
        done = second(*flags, "--dry-run")
        assert done.code == 0 and done.err.count("step_cache has been removed") == 1
        assert "cached" not in done.lines[0]["precision_trace"]
    assert "unknown field 'step_cache'" in second("-i", "clip.json", "--set=step_cache=0.2").err


def test_step_cache_in_a_checkpoints_defaults_is_a_warning(editable):
    model = editable()
    (model / "cosmos3_defaults.json").write_text(json.dumps({"defaults": {"step_cache": 0.2, "fps": 7}}))
    with pytest.warns(Cosmos3Warning, match="step_cache has been removed"):
        assert open_checkpoint(locate(model)).profile.defaults.fields == {"fps": 7}


def test_a_queued_job_with_step_cache_is_finished_without_skipping(second, tmp_path):
    """The finished job is the same request without it."""
    [clip] = tmp_path.glob("jobs/*/video.mp4")
    content = clip.read_bytes()
    with serving("tiny-world", tmp_path / "jobs") as server:
        assert server.http.get(f"/v1/videos/{clip.parent.name}/content").content == content
        [queued] = {job["id"] for job in server.http.get("/v1/videos").json()["data"]} - {clip.parent.name}
        eventually(lambda: server.http.get(f"/v1/videos/{queued}").json()["status"] in ("completed", "failed"))
        job = server.http.get(f"/v1/videos/{queued}").json()
        Path("resumed.mp4").write_bytes(server.http.get(f"/v1/videos/{queued}/content").content)
    assert "step_cache has been removed" in job["warnings"][-1] and "cached" not in job["precision_trace"]
    assert distance("resumed.mp4", clip) < 2


def test_a_triton_model_with_step_cache_loads(second, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", SimpleNamespace())
    place = {"model_repository": "triton/cosmos3", "model_version": "1", "model_name": "cosmos3"}
    model = TritonPythonModel()
    with pytest.warns(Cosmos3Warning, match="model.json: step_cache has been removed"):
        model.initialize(place | {"model_instance_kind": "CPU", "model_instance_device_id": "0"})
    model.service.engine.close()
    assert model.service.settings.defaults.fields == {"num_inference_steps": 4}
