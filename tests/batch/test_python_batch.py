"""`cosmos3.generate_batch`: what it returns, and that it is the command's batch on any engine."""

import json
from pathlib import Path

import pytest
from helpers import MIXED

from cosmos3 import Cosmos3Engine, Cosmos3Review, InputError, generate_batch
from tests.batch.test_batch import QUICK, files
from tests.cluster.test_replicas import start  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::cosmos3.Cosmos3Warning")
ROWS = [{"prompt": "A cube."}, {"name": "ball", "prompt": "A ball.", "extra": {"round": True}}]


@pytest.fixture
def pipe(load, checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return load(checkpoints() / "fp8")


def statuses(report):
    return [outcome.status for outcome in report]


def test_a_name_a_pipeline_an_engine_and_the_command_write_the_same_files(pipe, checkpoints, cli):
    model = checkpoints() / "fp8"
    rows = [row | {"num_inference_steps": 1} if "height" in row else row for row in MIXED[:2]]
    Path("b.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert cli("generate", "--model", model, "--no-guardrails", "-i", "b.jsonl", "-o", "command").code == 0
    generate_batch("b.jsonl", "name", model=model, enable_safety_checker=False)
    generate_batch(rows, "pipeline", model=pipe)
    with Cosmos3Engine.from_pretrained(model, enable_safety_checker=False, max_queue=1) as engine:
        assert statuses(generate_batch(iter(rows), "engine", model=engine)) == ["made", "made"]
        assert engine.chat("Why?", max_tokens=1).result()  # It is still open.
    assert files("name") == files("command") == files("pipeline") == files("engine") and len(files("name")) == 6


def test_loaded_replicas_share_a_batch_that_a_pipeline_then_finds_finished(pipe, start):  # noqa: F811
    rows = [{"prompt": f"Cube {index}."} for index in range(4)]
    report = generate_batch(rows, model=start(), **QUICK)
    assert {outcome.record["run"]["replica"] for outcome in report} == {0, 1}
    assert statuses(generate_batch(rows, model=pipe, **QUICK)) == ["skipped"] * 4


def test_the_report_says_what_became_of_each_sample(pipe, capsys):
    seen = []
    report = generate_batch(ROWS, model=pipe, on_sample=seen.append, **QUICK)
    assert report.paths == [Path("outputs/sample_0/vision.mp4"), Path("outputs/ball/vision.mp4")]
    assert seen == list(report) and str(report).startswith("made 2, skipped 0, failed 0 in ")
    assert seen[1].record == json.loads(Path("outputs/ball/sample_args.json").read_text())
    assert capsys.readouterr().out == ""

    review = Cosmos3Review("outputs")
    review.decide([clip for clip in review.clips() if clip.name == "sample_0"], "rejected")
    rows = [ROWS[0], {"sede": 1}, ROWS[1] | {"extra": {}}, {"name": "new", "prompt": "New."}]
    preview = generate_batch(rows, model=pipe, keep_going=True, dry_run=True, **QUICK)
    assert statuses(preview) == ["to replace", "to relabel", "to make", "invalid"]
    report = generate_batch(rows, model=pipe, keep_going=True, **QUICK)
    assert statuses(report) == ["replaced", "relabelled", "made", "invalid"]
    assert [outcome.error[:32] for outcome in report.failed] == ["samples[1]: unknown field 'sede'"]
    assert report.outcomes[0].record["seed"] == preview.outcomes[0].record["seed"] != seen[0].record["seed"]
    again = generate_batch(rows[2], model=pipe, **QUICK)
    assert statuses(again) == ["skipped"] and again.outcomes[0].record == report.outcomes[1].record


def test_an_outcomes_record_is_a_sample_that_gives_the_same_clip(pipe):
    [first] = generate_batch(ROWS[0], model=pipe, preset="diffusers", **QUICK)
    [again] = generate_batch(first.record, "again.mp4", model=pipe)
    assert again.path.read_bytes() == first.path.read_bytes()


def test_fields_beat_samples_which_beat_the_config_and_what_the_model_was_loaded_with(checkpoints, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("fps: 7\nseed: 1\nnum_steps: 3")
    native = {"cosmos3_mixed_precision": {"enabled": False}}
    with Cosmos3Engine.from_pretrained(checkpoints() / "fp8", additional_config=native) as engine:
        sample = {"prompt": "a", "seed": 2, "num_steps": 4}
        [outcome] = generate_batch(sample, tmp_path, model=engine, config=config, steps=2, dry_run=True)
    assert [outcome.record[name] for name in ("fps", "seed", "precision_trace")] == [7, 2, ["W8A8"] * 2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"device": "cpu"}, "device says how to load"),
        ({"model": object()}, "Give a checkpoint's name"),
        ({"sede": 1}, "generate_batch: unknown field 'sede'"),
        ({"samples": [*ROWS, 3, {"seed": -1}]}, r"(?s)samples\[2\].*samples\[3\]: seed"),
        ({"episodes": [0]}, "choose from a LeRobot dataset"),
        ({"output": "a.mp4"}, "is one file, but there are 2 samples"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(pipe, arguments, words):
    with pytest.raises(InputError, match=words):
        generate_batch(**{"samples": ROWS, "model": pipe} | QUICK | arguments)
    assert not list(Path().iterdir())


def test_no_samples_are_no_work(pipe):
    assert not list(generate_batch([], model=pipe)) and not list(Path().iterdir())


def test_an_error_in_the_callback_stops_the_batch_and_keeps_what_is_made(pipe):
    rows = [{"prompt": f"Cube {index}."} for index in range(4)]
    with pytest.raises(ZeroDivisionError):
        generate_batch(rows, model=pipe, on_sample=lambda outcome: 1 / 0, **QUICK)
    assert len(files()) == 3  # No lock is left.
    assert statuses(generate_batch(rows, model=pipe, **QUICK)) == ["skipped", "made", "made", "made"]
