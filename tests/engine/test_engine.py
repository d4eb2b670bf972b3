"""The scheduler: company changes no result, every ending frees what it held, and nobody starves."""

import functools
import pickle
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from engine_rig import ACTION, Rig, adapter, load_model, mp4, picture
from helpers import ALL_A16, SMALL, policy
from hypothesis import given, settings
from hypothesis import strategies as st

import cosmos3
from cosmos3 import InputError
from cosmos3.engine.interface import Overloaded
from cosmos3.engine.scheduler import FAIR_TURN
from cosmos3.pipelines import loop
from cosmos3.pipelines.solver import UniPCSolver

LONG_PROMPT = "a robot arm lifts a red cup from the table and puts it down again " * 2


@pytest.fixture(scope="module")
def models(checkpoints):
    return functools.cache(lambda variant="dense", shape="a", clip=1.0: load_model(checkpoints(shape, clip) / variant))


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def by_the_plain_loop(rig, id):
    """Alone, and without the cache."""
    job = rig.tasks[id].job
    state = loop.prepare(rig.model, job.request, job.inputs)
    while not state.done:
        loop.step(rig.model, [state])
    return loop.finish(rig.model, state), state.trace


def steps_of(rig, id):
    return len(rig.events[id])


@pytest.mark.parametrize(("variant", "shape"), [("dense", "a"), ("fp8", "a"), ("nvfp4", "a"), ("dense", "edge")])
def test_under_load_equals_alone(models, tmp_path, variant, shape):
    rig, exact = Rig(models(variant, shape)), {} if variant == "dense" else ALL_A16
    only_a = [{"enable_sound": True}, {"lora_path": adapter(tmp_path / "a.safetensors")}] if shape == "a" else []
    ids = []
    for seed, fields in enumerate(
        [{}, {"num_frames": 1}, {"image": picture(), "guidance_scale": 1}, {"height": 48, "sea_cache": 0.3}, *only_a]
    ):
        ids.append(rig.media(LONG_PROMPT + str(seed % 2), seed=seed, **fields, **exact))
        rig.step()
    ids.append(rig.media(image=picture(), num_inference_steps=4, **ACTION, **exact))
    rig.text(LONG_PROMPT)
    rig.finish()
    assert rig.scheduler.task_steps > 2 * rig.scheduler.steps - 24 and rig.cache.cached_tokens > 0
    for id in ids:
        [media], (alone, trace) = rig.finish(id), by_the_plain_loop(rig, id)
        assert distance(media.content, alone.latents.numpy()) < 1e-4 and media.record["precision_trace"] == trace
        for ours, expected in ((media.action, alone.action), (media.sound, alone.sound)):
            assert ours is expected is None or distance(ours, expected.numpy()) < 1e-4
    assert rig.is_empty


@pytest.mark.parametrize(("variant", "tolerance"), [("fp8", 0.003), ("nvfp4", 0.014)])
def test_each_keeps_its_own_policy(models, variant, tolerance):
    """One flipped rounding spreads in a native step. On clipped scales, policies still lie far further apart."""
    rig = Rig(models(variant, clip=0.1))
    policies = [policy(), policy(), policy(3, 2), policy(3, 3, "native"), ALL_A16]
    ids = [rig.media(LONG_PROMPT, num_inference_steps=10, **each) for each in policies]
    results = [rig.finish(id)[0].content for id in ids]
    assert rig.scheduler.steps == 10
    for id, result in zip(ids, results, strict=True):
        assert distance(result, by_the_plain_loop(rig, id)[0].latents.numpy()) < tolerance
    assert all(distance(other, results[0]) > 3 * tolerance for other in results[2:])


def test_compatible_requests_share_a_pass(models, monkeypatch):
    rig, passes = Rig(models("fp8")), []
    run_blocks = rig.model.generator.run_blocks
    monkeypatch.setattr(rig.model.generator, "run_blocks", lambda *args: passes.append(1) or run_blocks(*args))
    for seed in range(8):
        rig.media(seed=seed)
    rig.finish()
    assert len(passes) == SMALL["num_inference_steps"]


def test_n_prepares_once_and_counts_seeds_up(models, monkeypatch):
    rig = Rig(models())
    watched = ((rig.model.video, "encode"), (rig.model, "tokenizer"), (rig.model.reasoner, "read"))
    for owner, name in watched:
        monkeypatch.setattr(owner, name, Mock(wraps=getattr(owner, name)))
    outputs = rig.finish(rig.media(image=picture(), seed=5, n=3))
    assert [getattr(*each).call_count for each in watched] == [1, 2, 1]  # There is a negative prompt too.
    for seed, media in enumerate(outputs, 5):
        assert media.record["seed"] == seed
        assert distance(media.content, rig.finish(rig.media(image=picture(), seed=seed))[0].content) < 1e-4


def test_transfer_reports_progress_over_all_its_chunks(models, tmp_path):
    (control := tmp_path / "control.mp4").write_bytes(mp4(9))
    rig = Rig(models())
    id = rig.media(depth=str(control), num_frames=9, num_video_frames_per_chunk=5, num_inference_steps=2, n=2)
    assert distance(rig.finish(id)[0].content, by_the_plain_loop(rig, id)[0].latents.numpy()) < 1e-4
    assert [(e.step, e.total) for e in rig.events[id]] == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_an_action_overtakes_a_video_that_still_does_not_starve(models):
    rig = Rig(models())
    video = rig.media(num_frames=33, height=128, width=128, num_inference_steps=50)
    rig.step_seconds[video] = 32
    rig.step(3)
    for _ in range(3):  # There is always an action request to run.
        before, action = steps_of(rig, video), rig.media(image=picture(), **ACTION)
        while action not in rig.ended:
            rig.step()
        assert steps_of(rig, video) - before <= 1  # A running engine may add the step under way.
    assert steps_of(rig, video) == 3 + 3 * 30 // 32


def test_a_video_lets_a_short_request_finish_decoding(models):
    rig, decoded = Rig(models()), Future()
    rig.scheduler.executor = SimpleNamespace(submit=lambda *_: decoded)
    video = rig.media(num_frames=33, height=128, width=128)
    image = rig.media(num_frames=1, num_inference_steps=1)
    assert rig.step() and not rig.step() and steps_of(rig, video) == 0
    decoded.set_result(["an image"])
    assert rig.step() and image in rig.ended and steps_of(rig, video) == 1


def test_a_large_request_gets_room_though_small_ones_keep_coming(models):
    rig = Rig(models(), cache_tokens=64)
    small = {"max_tokens": 6, "logit_bias": {5: 100}}
    rig.text([1], **small)
    rig.step(3)
    large = rig.text([2] * 50, max_tokens=10)
    while large not in rig.ended:
        assert rig.scheduler.steps < 4 * FAIR_TURN
        rig.text([1], **small)
        rig.step(3)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("a bug")])
def test_one_failure_spares_those_that_share_its_pass(models, monkeypatch, error):
    rig = Rig(models())
    ids = [rig.media(seed=seed, height=height) for seed, height in enumerate((32, 48, 32))]
    rig.step(2)
    embed = rig.model.generator.heads.embed

    def failing(stream, timestep):
        if stream.latents.shape[-2] == 3:
            raise error
        return embed(stream, timestep)

    monkeypatch.setattr(rig.model.generator.heads, "embed", failing)
    for id in (ids[0], ids[2]):
        assert distance(rig.finish(id)[0].content, by_the_plain_loop(rig, id)[0].latents.numpy()) < 1e-4
    failed = pickle.loads(pickle.dumps(rig.ended[ids[1]]))
    assert failed.status == "failed" and str(error)[-5:] in str(failed.error) and rig.is_empty


def test_a_step_that_broke_off_inside_a_solver_is_not_taken_again(models, monkeypatch):
    rig, advance, calls = Rig(models()), UniPCSolver.advance, []
    first, second, third = (rig.media(seed=seed) for seed in range(3))

    def failing_once(*args):
        calls.append(result := advance(*args))
        if len(calls) == 2:
            raise MemoryError
        return result

    monkeypatch.setattr(UniPCSolver, "advance", failing_once)
    for id in (first, third):
        assert distance(rig.finish(id)[0].content, by_the_plain_loop(rig, id)[0].latents.numpy()) < 1e-4
    assert rig.ended[second].status == "failed"


def test_cancelling_and_timing_out_end_a_request_wherever_it_is(models):
    rig = Rig(models())
    running, chatting = rig.media(), rig.text(LONG_PROMPT, n=2, max_tokens=50, logit_bias={5: 100})
    rig.step(3 * SMALL["num_inference_steps"])
    late, waiting = rig.media(timeout=0), rig.media()
    assert running in rig.ended and not rig.is_empty
    rig.tasks[chatting].future.stop()
    rig.tasks[waiting].future.stop()
    assert not rig.step() and rig.is_empty
    assert [rig.ended[id].status for id in (chatting, late, waiting)] == ["cancelled", "timed_out", "cancelled"]


def test_admission_waits_for_memory_and_refuses_what_can_never_fit(models):
    rig = Rig(models())
    ids = [rig.media(seed=seed, num_inference_steps=2) for seed in range(5)]
    claim = rig.tasks[ids[0]].claim
    rig.budget.room = claim.alone + claim.own
    rig.step()
    assert (len(rig.scheduler.running), len(rig.scheduler.tasks)) == (2, 5)
    assert rig.budget.reserved == rig.budget.room and all(map(rig.finish, ids))
    with pytest.raises(InputError, match="max_tokens and the prompt can never fit"):
        rig.text([1] * 2000, max_tokens=49)
    with pytest.raises(InputError, match="does not fit"):
        Rig(load_model(rig.model.checkpoint.source.root, "1GB")).media(height=4096, width=4096, num_frames=401)


def test_a_video_does_not_wait_for_a_cache_that_chats_fill(models):
    rig = Rig(models(), cache_tokens=64)
    chat = rig.text([1], max_tokens=63, logit_bias={5: 100})
    rig.step()
    video = rig.media()
    rig.step(2 * SMALL["num_inference_steps"])  # They take turns.
    assert video in rig.ended and chat not in rig.ended
    assert distance(rig.finish(video)[0].content, by_the_plain_loop(rig, video)[0].latents.numpy()) < 1e-4


ADD = st.tuples(st.integers(0, 1), st.sampled_from([3, 16, 17, 40]), st.integers(1, 3), st.sampled_from([0, 1, 14]))
MOVES = st.lists(st.one_of(ADD, st.integers(0, 9), st.just("step"), st.just("step"), st.just("video")), max_size=16)


@pytest.fixture(scope="module")
def said_alone(models):
    @functools.cache
    def say(prompt, seed, max_tokens):
        rig = Rig(models())
        return rig.finish(rig.text(prompt, seed=seed, temperature=1, max_tokens=max_tokens))[0].tokens

    return say


@settings(max_examples=30)
@given(MOVES)
def test_no_order_of_adding_stepping_cancelling_and_evicting_changes_a_text(models, said_alone, moves):
    rig, prompts = Rig(models(), cache_tokens=128), {}
    for move in moves:
        if move == "step":
            rig.step(2)
        elif move == "video":
            rig.media(num_inference_steps=1, num_frames=1)
        elif isinstance(move, int) and rig.tasks:
            rig.tasks[str(move % len(rig.tasks))].future.stop()
        elif isinstance(move, tuple):
            first, length, n, max_tokens = move
            prompt = (first, *range(length - 1))
            prompts[rig.text(prompt, n=n, temperature=1, max_tokens=max_tokens)] = prompt
    rig.finish()
    assert rig.is_empty and rig.ended.keys() == rig.tasks.keys()
    for id, task in rig.tasks.items():
        assert rig.ended[id].status == "finished" or task.future.is_stopping
        for seed, output in enumerate(rig.ended[id].outputs if hasattr(task, "choices") else ()):
            assert output.tokens == said_alone(prompts[id], seed, task.limit)


def test_the_python_entry_point(checkpoints, load):
    path, call = checkpoints() / "dense", SMALL | {"seed": 3}
    with cosmos3.Cosmos3Engine.from_pretrained(path, enable_safety_checker=False, max_queue=3) as engine:
        endless = [engine.generate("a dog", **call | {"num_inference_steps": 1000}) for _ in range(2)]
        clip = engine.generate("a cat", **call).result()[0]
        endless.append(engine.chat("hello", max_tokens=20_000, logit_bias={5: 100}))
        with pytest.raises(Overloaded):
            engine.chat("hello")
        assert all(future.cancel() for future in endless)
    assert engine.stats()["requests_cancelled_total"] == 3 and engine.stats()["cache_blocks_held"] == 0
    expected = load(path)("a cat", **call)
    assert np.abs(clip.content.astype(int) - np.stack(expected.video)).max() <= 1
    assert {**clip.record, "run": 0} == {**expected.record, "run": 0}
    with pytest.raises(cosmos3.GenerationError, match="closed"):
        engine.chat("hello")
