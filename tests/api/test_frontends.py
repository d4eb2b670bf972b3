"""What a pipeline and an engine have in common. Replicas on Ray meet them in tests/cluster/test_cluster.py."""

import json
from concurrent.futures import CancelledError, wait

import numpy as np
import pytest
from helpers import SMALL, decode, policy
from PIL import Image

from cosmos3 import Cosmos3Engine, Cosmos3Pipeline, Cosmos3Warning, GenerationError, InputError
from cosmos3.pipelines import loop
from tests.cluster.test_replicas import gate  # noqa: F401

CLIP = SMALL | {"seed": 0, "num_inference_steps": 3}


@pytest.fixture(scope="module", params=[Cosmos3Pipeline, Cosmos3Engine])
def frontend(request, checkpoints):
    options = {"additional_config": policy(1, 0), "enable_safety_checker": False}
    with request.param.from_pretrained(checkpoints() / "fp8", **options) as loaded:
        yield loaded


def test_the_policy_of_loading_holds_until_a_call_gives_another(frontend):
    future = frontend.generate("a cat", **CLIP)
    [other] = frontend.generate("a cat", additional_config=policy(0, 1), **CLIP).result()
    trace = future.result()[0].precision_trace
    assert trace[0] != trace[1] == trace[2] and other.precision_trace == trace[::-1]
    assert (future.progress.step, future.progress.total, future.progress.label) == (3, 3, trace[-1])


def test_every_output_can_be_saved(frontend, tmp_path):
    frames, file, latents = (
        frontend.generate("a", output=o, **CLIP).result()[0] for o in ("frames", ".mp4", "latents")
    )
    assert frames.video is frames.content and frames.content.shape == (5, 32, 32, 3)
    assert file.save(tmp_path / "file.mp4").read_bytes() == file.content
    assert np.array_equal(decode(frames.save(tmp_path / "frames.mp4")), decode(tmp_path / "file.mp4"))
    assert json.loads(latents.save(tmp_path / "record.json").read_text())["seed"] == 0
    for output, message in ((file, "is a .mp4 file already"), (latents, "latents cannot be saved")):
        with pytest.raises(InputError, match=message):
            output.save(tmp_path / "never.gif")
    with pytest.raises(InputError, match="Did you mean 'frames'"):
        frontend.generate("a", output="frame", **CLIP)


def test_predicted_actions_are_saved_with_the_clip_and_in_the_record(frontend, tmp_path):
    asked = {"mode": "policy", "domain_name": "av", "action_chunk_size": 4, "num_inference_steps": 1}
    asked["image"] = np.zeros((32, 32, 3), np.uint8)
    output = frontend("a", **asked) if callable(frontend) else frontend.generate("a", **asked).result()[0]
    expected = np.reshape(output.action, (4, 9)).tolist()
    assert json.loads(output.save(tmp_path / "a.json").read_text())["run"]["action"] == expected
    output.save(tmp_path / "a.mp4").unlink()
    assert json.loads((tmp_path / "a.action.json").read_text()) == expected
    with pytest.raises(InputError, match=r"a\.action\.json: exists"):
        output.save(tmp_path / "a.mp4")


def test_a_float_picture_in_a_chat_is_not_black(frontend, monkeypatch):
    jobs = []
    monkeypatch.setattr(frontend.engine, "submit", lambda job, *_: jobs.append(job))
    frontend.chat([{"role": "user", "content": [Image.new("F", (32, 32), 0.2), "What is it?"]}])
    [picture, _] = jobs[0].prompt.messages[0]["content"]
    assert picture.frames[0].convert("RGB").getpixel((0, 0)) == (51, 51, 51)


def test_a_timeout_is_the_futures_error(frontend):
    before = frontend.stats()["requests_timed_out_total"]
    assert "timed out" in str(frontend.generate("a", timeout=0, **CLIP).exception())
    assert frontend.stats()["requests_timed_out_total"] == before + 1


def test_a_warning_from_the_run_reaches_the_caller(frontend, monkeypatch):
    from cosmos3.errors import warn

    finish = loop.finish
    monkeypatch.setattr(loop, "finish", lambda *args: warn("Late news.") or finish(*args))
    with pytest.warns(Cosmos3Warning, match="Late news"):
        frontend.generate("a", **CLIP).result()


def test_a_cancelled_future_is_done_once_the_engine_has_let_go(checkpoints, gate):  # noqa: F811
    with Cosmos3Engine.from_pretrained(checkpoints() / "dense", enable_safety_checker=False) as engine:
        future = engine.generate("a", **CLIP)
        assert gate.reached.wait(120) and future.cancel()
        gate.open.set()
        assert wait([future], 120).done and engine.stats()["memory_reserved_bytes"] == 0
        with pytest.raises(CancelledError):
            future.result()


def test_a_scheduler_that_fails_ends_its_jobs_and_takes_no_more(checkpoints, gate, caplog):  # noqa: F811
    with Cosmos3Engine.from_pretrained(checkpoints() / "dense", enable_safety_checker=False) as engine:
        future = engine.generate("a", **CLIP)
        assert gate.reached.wait(120)
        engine.engine.scheduler.step = lambda: 1 / 0
        gate.open.set()
        assert "scheduler failed" in str(future.exception(120)) and "division by zero" in caplog.text
        with pytest.raises(GenerationError, match="scheduler failed"):
            engine.chat("a")


def test_what_only_replicas_take_is_refused_before_anything_is_read():
    for kind in (Cosmos3Pipeline, Cosmos3Engine):
        with pytest.raises(TypeError, match="'replicas'"):
            kind.from_pretrained("/no/such/folder", replicas=2)
