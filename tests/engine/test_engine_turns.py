"""Turns count time, here on the rig's clock, and unwanted work stops inside a step."""

import numpy as np
import pytest
import torch
from engine_rig import ACTION, Rig, load_model, picture
from ranks import World

from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.engine.interface import StepJob
from cosmos3.engine.scheduler import RETURN_SECONDS
from cosmos3.model.attention import dense
from cosmos3.model.block import Block
from cosmos3.model.interrupt import Interrupted, interrupt_when
from cosmos3.pipelines.stepping import first_state
from cosmos3.request.sources import parse_source
from cosmos3.runtime import vae
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement

TINY = {"num_frames": 1, "guidance_scale": 1}
CANVAS = {"height": 32, "width": 32, "action_canvas": "size"}
TALKATIVE = {"logit_bias": {5: 100}}


@pytest.fixture(scope="module")
def model(checkpoints):
    return load_model(checkpoints() / "dense")


def seconds_until_end(rig, id):
    start = rig.now()
    while id not in rig.ended:
        assert rig.step()
    return rig.now() - start


@pytest.mark.parametrize("step_seconds", [5, 70, 1000])
@pytest.mark.parametrize("clip_steps", [6, 100])  # With less work left than the chat, and with more.
def test_beside_a_clip_a_chat_takes_twice_as_long_at_most(model, step_seconds, clip_steps):
    rig = Rig(model)
    clip = rig.media(num_inference_steps=clip_steps, **TINY)
    rig.step_seconds[clip] = step_seconds
    rig.step()  # The step under way when the chat comes.
    assert seconds_until_end(rig, rig.text([1], max_tokens=80, **TALKATIVE)) <= 2 * 80


def test_chats_that_keep_coming_leave_a_clip_half_of_the_time(model):
    rig = Rig(model)
    clip = rig.media(num_inference_steps=4, **TINY)
    rig.step_seconds[clip] = 10
    while clip not in rig.ended:
        assert rig.now() <= 2 * 4 * 10
        rig.text([1], max_tokens=1)
        rig.step()


def test_a_chat_without_max_tokens_does_not_wait_for_small_jobs(model, monkeypatch):
    monkeypatch.setattr("cosmos3.engine.scheduler.BATCH_TOKENS", 1)  # As with jobs too large to share a pass.

    def seconds(max_tokens):
        rig = Rig(model)
        for seed in range(40):
            rig.media(seed=seed, num_inference_steps=2, **TINY)
        stop = rig.budget.language.tokenizer.decode([5] * 10)
        chat = rig.text([1], max_tokens=max_tokens, stop=[stop], **TALKATIVE)
        return seconds_until_end(rig, chat), rig.ended[chat].outputs[0].completion_tokens

    assert seconds(None) == seconds(10) <= (20, 10)


def test_a_long_clip_takes_no_more_than_half_of_the_time_from_short_ones(model):
    rig = Rig(model)
    clip = rig.media(num_frames=33, height=128, width=128, num_inference_steps=50)
    rig.step_seconds[clip] = 60
    rig.step()
    assert seconds_until_end(rig, rig.media(num_inference_steps=100, **TINY)) <= 2 * 100
    assert rig.tasks[clip].steps == 2


def keep_coming(rig, until, *clients):
    """Each client sends its next request when it has the answer to the last. Returns how many each has had."""
    latest, answers = [client() for client in clients], [0] * len(clients)
    while not until():
        assert rig.step() and rig.now() < 500
        for index, client in enumerate(clients):
            if latest[index] in rig.ended:
                latest[index] = client()
                answers[index] += 1
    return answers


def session(rig):
    fields = {"prompt": "a cat", "seed": 0, "domain_name": "av", "action_chunk_size": 4, "num_inference_steps": 1}
    state = first_state(rig.model.checkpoint, parse_source(fields | CANVAS, "test"), picture())
    return lambda: rig.add(StepJob(state, torch.zeros(1, 4, 9)))


def policy_loop(rig):
    return lambda: rig.media(image=picture(), num_inference_steps=1, **ACTION, **CANVAS)


def images(rig):
    return lambda: rig.media(num_inference_steps=1, **TINY)


def chats(rig):
    return lambda: rig.text([1], max_tokens=1)


@pytest.mark.parametrize(
    ("clients", "slowdown"),
    [([session] * 2, 2.5), ([policy_loop], 2.5), ([images], 3), ([session, chats], 3.5)],
)
def test_a_clip_keeps_its_share_beside_requests_that_keep_coming(model, clients, slowdown):
    rig = Rig(model)
    clip = rig.media(num_frames=9, height=64, width=64, num_inference_steps=4)
    rig.step_seconds[clip] = 3
    rig.step()
    answers = keep_coming(rig, lambda: clip in rig.ended, *(client(rig) for client in clients))
    assert rig.now() <= 3 + slowdown * 3 * 3 and sum(answers) >= 8


def test_sessions_do_not_hold_a_short_clip_behind_a_long_one(model):
    rig = Rig(model)
    rig.media(num_frames=33, height=128, width=128, num_inference_steps=200)
    short = rig.media(num_inference_steps=4)
    keep_coming(rig, lambda: short in rig.ended, session(rig))
    assert rig.now() <= 4 * 4


def test_a_long_step_waits_for_a_session_to_come_back_but_not_for_ever(model):
    rig = Rig(model)
    clip = rig.media(num_frames=9, height=64, width=64, num_inference_steps=3)
    rig.step_seconds[clip] = 10
    rig.step()
    session(rig)()
    assert rig.scheduler.step() and not rig.scheduler.step()  # Its frames are on their way.
    rig.idle_seconds += RETURN_SECONDS
    assert rig.scheduler.step() and rig.tasks[clip].steps == 2


def cancel(task):
    task.future.stop()


def time_out(task):
    task.deadline = 0


def after_each_call(monkeypatch, owner, name, act):
    """Return a list that grows with the calls."""
    function, calls = getattr(owner, name), []

    def watched(*args):
        calls.append(act())
        return function(*args)

    monkeypatch.setattr(owner, name, watched)
    return calls


@pytest.mark.parametrize(("stop", "status"), [(cancel, "cancelled"), (time_out, "timed_out")])
@pytest.mark.parametrize("where", ["generator", "reasoner", "chat", "encoder", "decoder"])
def test_unwanted_work_stops_at_the_next_block(model, monkeypatch, caplog, where, stop, status):
    rig, fields = Rig(model), {"num_inference_steps": 1, "output": "frames"}
    fields["image"] = picture() if where == "encoder" else None
    id = rig.text([1, 2]) if where == "chat" else rig.media(**fields)
    owner, name = {
        "generator": (model.generator, "before_attention"),
        "reasoner": (Block, "before_attention"),
        "chat": (Block, "before_attention"),
    }.get(where, (vae, "_conv2d"))
    with monkeypatch.context() as patch:
        calls = after_each_call(patch, owner, name, lambda: stop(rig.tasks[id]))
        rig.finish()
    assert len(calls) == 1 and rig.ended[id].status == status and rig.is_empty and not caplog.records
    untouched = Rig(model)
    again, expected = (each.finish(each.media(**fields))[0].content for each in (rig, untouched))
    assert np.array_equal(again, expected)


def test_a_pass_goes_on_for_those_that_still_want_it(model, monkeypatch):
    rig, alone = Rig(model), Rig(model)
    expected = alone.finish(alone.media(seed=1, num_inference_steps=1))[0].content
    gone, kept = (rig.media(seed=seed, num_inference_steps=1) for seed in range(2))
    calls = after_each_call(monkeypatch, model.generator, "before_attention", lambda: cancel(rig.tasks[gone]))
    np.testing.assert_allclose(rig.finish(kept)[0].content, expected, atol=1e-4)
    assert len(calls) == model.config.num_hidden_layers and rig.ended[gone].status == "cancelled"


def cancel_on_rank_0(path):
    rig = Rig(Model(open_checkpoint(locate(path)), Placement.choose("cpu", parallel="sequence=2")))
    id = rig.media(**TINY)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        after_each_call(patch, rig.model.generator, "before_attention", lambda: cancel(rig.tasks[id]))
        rig.finish()
    return rig.ended[id].status, rig.finish(rig.media(**TINY))[0].content


def test_cancelling_keeps_ranks_in_step(model, checkpoints, tmp_path):
    with World(2, tmp_path) as world:
        status, latents = world.call(cancel_on_rank_0, checkpoints() / "dense")
    rig = Rig(model)
    assert status == "cancelled"
    np.testing.assert_allclose(latents, rig.finish(rig.media(**TINY))[0].content, atol=1e-4)


def test_a_long_attention_on_the_cpu_can_stop_part_way(monkeypatch):
    q, k, v = torch.randn(3, 100, 2, 8)
    whole = dense.attention(q, k, v)
    monkeypatch.setattr(dense, "CPU_QUERIES", 1)
    torch.testing.assert_close(dense.attention(q, k, v), whole)
    with pytest.raises(Interrupted), interrupt_when(iter([False, True]).__next__):
        dense.attention(q, k, v)
