"""Causal checkpoints in the loop: the maths against one masked pass, and episodes that go on and fork."""

import functools
import gc
import json
import weakref
from dataclasses import replace

import pytest
import torch
from engine_rig import load_model, picture
from episodes import IMAGE, OPENING, extend, prepare, rollout_after, rows, run
from helpers import policy
from hypothesis import given
from hypothesis import strategies as st
from masked_pass import MaskedPass, Part
from oracle import relative_l2

from cosmos3.errors import InputError
from cosmos3.model.attention.kv_cache import KV, BlockBuffer
from cosmos3.model.history import CachedFrame, History
from cosmos3.pipelines import loop
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.modes import CAUSAL_ACTIONS


@pytest.fixture(scope="module")
def model(checkpoints):
    return functools.cache(lambda variant="bimanual-raw", shape="a": load_model(checkpoints(shape) / variant))


@pytest.fixture(scope="module", autouse=True)
def in_place():
    """Histories as small as these would be copied."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cosmos3.model.attention.kv_cache.SMALL_BYTES", 0)
        yield


def error_from_a_masked_pass(model, state, monkeypatch, **reference):
    """The largest of any step. The reference is given each step's latents, so errors do not cancel or compound."""
    parts, ours, advance = [], [], loop.advance

    def watch(state, guided, label):
        parts.append(Part(state.streams[0].latents, state.streams[0].first_step, state.sigma))
        ours.append(guided[0])
        advance(state, guided, label)

    monkeypatch.setattr(loop, "advance", watch)
    request = run(model, state).request
    parts += [Part(latent, frame) for frame, latent in enumerate(state.latents.split(1, 2))]
    if (control := state.inputs.control_latents) is not None:
        parts += [Part(latent, frame, is_control=True) for frame, latent in enumerate(control.split(1, 2))]
    prompt = model.tokenizer(state.texts.positive, state.texts.system)
    settings = {"fps": request.fps, "window": request.window_frames, "sinks": request.sink_frames} | reference
    theirs = MaskedPass(model.checkpoint.source.root).velocities(prompt, parts, **settings)
    return max(relative_l2(a, b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("shape", "image", "fields"),
    [
        ("a", IMAGE, {}),
        ("a", None, {"fps": 15, "window_frames": 2, "sink_frames": 0}),
        ("b", IMAGE, {"fps": 10, "window_frames": 4, "sink_frames": 1}),
    ],
)
def test_stepping_under_raw_actions_equals_one_masked_pass(model, monkeypatch, shape, image, fields):
    own, raw = model("bimanual-raw", shape), rows(36)  # The last chunk is short.
    actions = (raw - torch.tensor([0.5, -1.0])) / torch.tensor([2.0, 0.25])
    state = prepare(own, image, actions=raw, **fields)
    assert error_from_a_masked_pass(own, state, monkeypatch, actions=actions, domains=[4]) < 1e-4
    assert state.latents.shape[2] == 10 and state.index == 4 * (5 + (image is None))


def test_stepping_without_actions_equals_one_masked_pass(model, monkeypatch):
    state = prepare(model("bimanual"), num_frames=33)
    assert error_from_a_masked_pass(model("bimanual"), state, monkeypatch, domains=[15]) < 1e-4


def test_unified_rows_of_several_embodiments_equal_one_masked_pass(model, monkeypatch, tmp_path):
    actions, names = rows(32, 59), ["camera_pose"] * 6 + ["agibotworld"] * 20 + ["hand_pose"] * 6
    actions[:6, 9:] = 0
    stored = {"action_space": "normalized_unified_v1", "action": actions.tolist(), "domain_names": names}
    (path := tmp_path / "actions.json").write_text(json.dumps(stored))
    state, domains = prepare(model("bimanual"), action_path=path), [2] * 6 + [15] * 20 + [3] * 6
    assert error_from_a_masked_pass(model("bimanual"), state, monkeypatch, actions=actions, domains=domains) < 1e-4


def following_a_control(model):
    return prepare(model, None, {"depth": [picture(seed, (64, 32)) for seed in range(33)]}, depth={}, fps=30)


def test_stepping_under_a_control_equals_one_masked_pass(model, monkeypatch):
    state = following_a_control(own := model("sim-transfer"))
    assert error_from_a_masked_pass(own, state, monkeypatch) < 1e-4
    assert state.index == 4 * 9


@pytest.mark.parametrize("wrong", [{"window": 6}, {"sinks": 1, "window": 4}, {"fps": 24}])
def test_the_masked_pass_notices_another_window_or_clock(model, monkeypatch, wrong):
    own = model("sim-transfer")
    assert error_from_a_masked_pass(own, following_a_control(own), monkeypatch, **wrong) > 1e-3


@pytest.mark.parametrize("image", [IMAGE, None])
def test_an_episode_in_pieces_equals_the_whole_clip(model, image):
    own, actions = model(), rows(40)
    whole = torch.cat(list(loop.finish(own, run(own, prepare(own, image, actions=actions))).frames))
    states = [run(own, prepare(own, image, **OPENING))]
    for piece in actions.split([8, 24, 8]):
        states.append(run(own, extend(own, states[-1], piece)))
    frames, history = [], None
    for state in states:
        [(new, history)] = own.video.decode_on([state.latents], [history])
        frames.append(new)
    assert [len(new) for new in frames] == [1, 8, 24, 8]
    assert torch.equal(torch.cat(frames), whole)


def test_forks_share_passes_and_leave_their_parent_as_it_was(model, monkeypatch):
    own = model()
    young = run(own, prepare(own, **OPENING))
    old = run(own, extend(own, young, rows(24)))
    plans = [(old, rows(16, seed=1)), (old, rows(16, seed=2)), (young, rows(16, seed=3))]
    forks, tokens, run_blocks = [extend(own, *plan) for plan in plans], [], own.generator.run_blocks
    monkeypatch.setattr(own.generator, "run_blocks", lambda x, *rest: tokens.append(len(x)) or run_blocks(x, *rest))
    run(own, *forks)
    assert tokens == [12] + [36] * 9  # The parent's last clean pass runs once.
    for fork, plan in zip(forks, plans, strict=True):
        assert relative_l2(fork.latents, run(own, extend(own, *plan)).latents) < 1e-5
    assert relative_l2(forks[0].latents, forks[1].latents) > 1e-2
    assert forks[0].history.frames[0] is forks[1].history.frames[0]


def test_clips_decode_together_as_they_do_alone(model):
    own, latents = model(), list(torch.randn(3, 1, 48, 4, 2, 4, generator=torch.Generator().manual_seed(0)))
    starts = (1, 2, 2)
    begun = own.video.decode_on([x[:, :, :at] for x, at in zip(latents, starts, strict=True)], [None] * 3)
    later = [x[:, :, at : at + 2] for x, at in zip(latents, starts, strict=True)]
    for _ in ("again, from the same histories", ""):
        ended = own.video.decode_on(later, [history for _, history in begun])
        for x, (first, _), (then, _) in zip(latents, begun, ended, strict=True):
            frames = torch.cat((first, then))
            torch.testing.assert_close(frames, torch.cat(list(own.video.decode(x)))[: len(frames)])


def test_a_new_prompt_is_read_once_and_changes_only_what_follows(model):
    own, reads = model(), []
    opened = run(own, extend(own, run(own, prepare(own, **OPENING)), rows(8)))
    opened = replace(opened, read_prompts=lambda *args: reads.append(1) or own.reasoner.read(*args))
    changed = run(own, extend(own, opened, rows(16), "A long and very different prompt."))
    run(own, extend(own, changed, rows(8)))
    same = run(own, extend(own, opened, rows(16)))
    assert reads == [1] and relative_l2(changed.latents, same.latents) > 1e-2
    assert changed.history.prompt_length == opened.prompts[0].length != changed.prompts[0].length
    assert torch.equal(same.latents, run(own, prepare(own, actions=torch.cat((rows(8), rows(16))))).latents[:, :, 3:])


def test_an_interrupted_clean_pass_runs_again(model, monkeypatch):
    own = model()
    expected, state = (run(own, extend(own, run(own, prepare(own, **OPENING)), rows(8))) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(own.generator, "after_attention", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(own, extend(own, state, rows(8)))
    whole, interrupted = (rollout_after(each).history.state for each in (expected, state))
    CAUSAL_ACTIONS.before_pass(own, [whole])
    assert not whole.history.pending() and interrupted.history.pending()
    assert torch.equal(*(run(own, extend(own, each, rows(8))).latents for each in (expected, state)))


def test_a_long_episode_holds_what_was_planned_and_no_more(model):
    def held():
        gc.collect()
        return [frame for frame in gc.get_objects() if type(frame) is CachedFrame]

    own, before, counts = model(), set(held()), []
    state = run(own, prepare(own, **OPENING))
    need = Footprint(own.checkpoint, own.placement, state.request, 0)
    for chunk in range(12):
        state = run(own, extend(own, state, rows(8)))
        if chunk in (5, 11):
            CAUSAL_ACTIONS.before_pass(own, [rollout_after(state).history.state])
            frames = set(held()) - before
            counts.append(len(frames))
            assert {sum(kv.keys.nbytes + kv.values.nbytes for kv in f.blocks) for f in frames} == {need.frame_history}
            del frames
    assert counts[0] == counts[1] <= need.history // need.frame_history and len(state.trace) == 4


@pytest.mark.parametrize("variant", ["bimanual-raw", "sim-transfer"])
def test_with_a_full_window_no_pass_copies_the_history(model, monkeypatch, variant):
    def watch(buffer, prompt, frames, *rest):
        before = [frame.keys.data_ptr() for frame in frames]
        seen = joined(buffer, prompt, frames, *rest)
        if not rest[-1] and buffer is state.history.buffers[0]:
            assert seen.keys.untyped_storage().data_ptr() == buffer.storage.keys.data_ptr()
            moved.append(sum(frame.keys.data_ptr() != at for frame, at in zip(frames, before, strict=True)))
        return seen

    own, moved, joined, window = model(variant), [], BlockBuffer.joined, {"window_frames": 9, "sink_frames": 1}
    controls = {"depth": [picture(0, (64, 32))] * 73}
    state = prepare(own, None, controls, depth={}, **window) if "transfer" in variant else None
    state = state or prepare(own, actions=rows(72), **window)
    monkeypatch.setattr(BlockBuffer, "joined", watch)
    run(own, state)
    passes, new_frames = (6, 3) if "transfer" in variant else (6, 2)  # Of a chunk. A control moves twice.
    assert len(moved) > 4 * passes and sum(moved[-4 * passes :]) == 4 * new_frames


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 4), st.booleans()), min_size=8, max_size=30))
def test_any_tree_of_forks_reads_its_own_frames_and_holds_each_once(moves):
    def numbered(number, count=2):
        return KV(torch.full((count, 1, 1), float(number)), torch.full((count, 1, 1), -float(number)))

    forks, numbers = [(History(8, 1, 0), 0)], weakref.WeakKeyDictionary()
    for turn, (which, prompt, is_kept) in enumerate(moves, 1):
        history, index = forks[which % len(forks)] if is_kept else forks.pop(which % len(forks))
        history = history.seen_from(index)
        [past] = history.by_block(1, index, 0, frame := CachedFrame(index, None))
        with past.between(numbered(-1, prompt), numbered(turn)) as seen:
            expected = [-1] * prompt + [numbers[each] for each in past.frames for _ in range(2)] + [turn] * 2
            assert seen.keys.flatten().tolist() == (-seen.values).flatten().tolist() == expected
        numbers[frame] = turn
        forks.append((replace(history, frames=(*history.frames, frame)), index + 1))
    alive = [frame.blocks[0].keys for history, _ in forks for frame in history.frames]
    assert all(
        keys.untyped_storage().nbytes() == keys.nbytes or keys._base is past.buffer.storage.keys for keys in alive
    )


def test_each_chunk_follows_the_policy_and_a_clean_pass_its_last_step(model, monkeypatch):
    own, native = model("bimanual-fp8"), []
    run_blocks = own.generator.run_blocks
    watch = lambda *args: native.append(args[3].precision.native) or run_blocks(*args)  # noqa: E731
    monkeypatch.setattr(own.generator, "run_blocks", watch)
    for last, chunk in ((1, [False, False, True, True, False]), (0, [True, False, True, True, True])):
        native.clear()
        state = run(own, prepare(own, num_frames=17, additional_config=policy(1, last)))
        assert native == chunk * 2
        assert state.trace == ["W8A8" if is_native else "W8A16" for is_native in chunk[1:]] * 2


@pytest.mark.parametrize(
    ("actions", "words"),
    [
        (rows(8, 3), "row 0 has 3 values, but must have 2"),
        (rows(8) / 0, "finite numbers"),
    ],
)
def test_an_episode_refuses_bad_rows(model, actions, words):
    with pytest.raises(InputError, match=words):
        request = prepare(model(), **OPENING).request
        CAUSAL_ACTIONS.check_actions(request, model().checkpoint.profile, actions.tolist(), "actions")


def test_an_episode_ends_where_a_history_without_a_window_does(model):
    own = model()
    opened = run(own, prepare(own, **OPENING))
    opened.request = opened.request.with_fields(window_frames=None)
    late = extend(own, opened, rows(896))
    extend(own, late, rows(4))
    with pytest.raises(InputError, match=r"would reach 905 frames.* set window_frames"):
        extend(own, late, rows(8))
