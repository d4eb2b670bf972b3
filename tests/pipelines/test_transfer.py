"""Transfer and distilled checkpoints against diffusers' modular pipeline, and what only the files entry point does."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from diffusers import Cosmos3DistilledModularPipeline, Cosmos3OmniModularPipeline, FlowMatchEulerDiscreteScheduler
from footage import save_video
from helpers import decode, edit_json, policy
from oracle import frames, relative_l2

from cosmos3 import Cosmos3Warning, GenerationError, InputError
from cosmos3.pipelines import loop
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.request.sources import parse_source

SHAPES = ("a", "b", "edge")
SIGMAS = [1.0, 0.9375, 5 / 6, 0.625]
BASE = dict(prompt="A robot waves.", negative_prompt="blurry", height=32, width=48, num_inference_steps=3, fps=10.0)
EDGE, DEPTH = frames(11, 40, 56), frames(7, 32, 48, phase=1.0)
TRANSFERS = {
    "one hint": dict(control_videos={"seg": EDGE[:9]}),
    "a still": dict(control_videos={"blur": EDGE[:1]}, control_guidance=2.0, guidance_scale=1.0),
    "two hints, one short": dict(control_videos={"depth": DEPTH, "edge": EDGE}, control_guidance=1.5),
    "chunks": dict(control_videos={"wsm": EDGE}, num_video_frames_per_chunk=5, control_guidance=3.0),
    "wide overlap": dict(control_videos={"edge": EDGE}, num_video_frames_per_chunk=9, num_conditional_frames=6),
    "a start": dict(control_videos={"edge": EDGE}, num_frames=9, video=DEPTH, num_first_chunk_conditional_frames=5),
}
reference = functools.cache(oracle.load)


def modular(path, cls=Cosmos3OmniModularPipeline, **replaced):
    parts = {name: getattr(reference(path), name) for name in ("transformer", "vae", "scheduler", "text_tokenizer")}
    pipe = cls()
    pipe.update_components(
        **parts | replaced, default_use_system_prompt=reference(path).config.default_use_system_prompt
    )
    pipe.disable_safety_checker()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def difference(ours, theirs, **call):
    def seeded():
        return dict(call, generator=torch.Generator().manual_seed(0), output_type="pt")

    mine, expected = ours(**seeded()).video, theirs(**seeded(), output="videos")
    assert mine.shape == expected.shape
    return relative_l2(mine, expected)


@pytest.mark.parametrize(
    ("shape", "case"),
    [(s, c) for s in SHAPES for c in TRANSFERS if s == "b" or c in ("chunks", "two hints, one short")],
)
@pytest.mark.filterwarnings("ignore:.*back and forth")
def test_transfer_matches_the_modular_pipeline(checkpoints, load, record_property, shape, case):
    path = checkpoints(shape) / "dense"
    record_property("error", error := difference(load(path), modular(path), **BASE, **TRANSFERS[case]))
    assert error < 1e-4


def test_intervals_include_their_ends_as_in_the_modular_pipeline(checkpoints, load):
    theirs = modular(path := checkpoints("b") / "dense")
    theirs.scheduler.set_timesteps(3)
    first, second, third = theirs.scheduler.timesteps.tolist()
    intervals = dict(guidance_interval=(second, first), control_guidance_interval=(third, second), control_guidance=2.0)
    assert difference(load(path), theirs, **BASE, **TRANSFERS["one hint"], **intervals) < 1e-4


@pytest.fixture(scope="module")
def distilled(checkpoints, tmp_path_factory):
    """Laid out as the framework's converter writes it."""

    @functools.cache
    def make(shape):
        path = shutil.copytree(checkpoints(shape) / "dense", tmp_path_factory.mktemp("distilled") / shape)
        scheduler = FlowMatchEulerDiscreteScheduler(shift=1.0, stochastic_sampling=True)
        scheduler.register_to_config(fixed_step_sampler_config={"t_list": SIGMAS, "sample_type": "sde"})
        scheduler.save_pretrained(path / "scheduler")
        return path, scheduler

    return make


@pytest.mark.parametrize("case", ["t2i", "i2v", "v2v"])
@pytest.mark.parametrize("shape", SHAPES)
def test_distilled_matches_the_modular_pipeline(checkpoints, load, distilled, record_property, shape, case):
    path, scheduler = distilled(shape)
    theirs = modular(checkpoints(shape) / "dense", Cosmos3DistilledModularPipeline, scheduler=scheduler)
    theirs.update_components(distilled_sigmas=SIGMAS)
    fixed = ("negative_prompt", "num_inference_steps", "guidance_scale")
    call = {name: value for name, value in oracle.CASES[case].items() if name not in fixed} | dict(height=32, width=48)
    record_property("error", error := difference(load(path), theirs, **call))
    assert error < 1e-4


def test_a_distilled_schedule_beats_the_table_and_the_file(distilled, load, cli):
    path, _ = distilled("a")
    with pytest.raises(InputError, match="num_inference_steps must be 4.*distilled"):
        load(path)("x", num_inference_steps=8)
    done = cli("generate", "--model", path, "--prompt", "x", "--set", "guidance=6", "--dry-run")
    (plan,) = done.lines
    assert (plan["num_inference_steps"], plan["guidance_scale"], plan["flow_shift"]) == (4, 1, None)
    assert "guidance_scale has no effect" in done.err


def test_a_damaged_distilled_schedule_is_refused(editable, cli):
    path = editable("dense")
    schedule = {"fixed_step_sampler_config": {"t_list": [1000, 750]}}
    edit_json(path / "scheduler" / "scheduler_config.json", lambda config: config.update(schedule))
    assert "not a list of sigmas" in cli("generate", "--model", path, "--prompt", "x", "--dry-run").err


def latents(pipe, **call):
    return pipe(**BASE | call, seed=0, output_type="latent").video


def test_a_hint_with_all_the_weight_acts_as_if_alone(checkpoints, load):
    """The single hint's run is checked against diffusers, which has no weights."""
    pipe, both = load(checkpoints() / "dense"), {"edge": EDGE[:5], "depth": DEPTH[:5]}
    for kept, silenced in (("edge", "depth"), ("depth", "edge")):
        alone = latents(pipe, control_videos={kept: both[kept]})
        weighted = latents(pipe, control_videos=both, **{kept: {"weight": 3}, silenced: {"weight": 0}})
        assert relative_l2(weighted, alone) < 1e-5
        assert relative_l2(latents(pipe, control_videos=both, control_attention="weighted"), alone) > 1e-3


def test_each_chunk_follows_the_policy_and_the_cache_anew(checkpoints, load):
    call = BASE | TRANSFERS["chunks"] | dict(num_inference_steps=4, additional_config=policy(1, 1), sea_cache=10)
    out = load(checkpoints() / "fp8")(**call, seed=0)
    assert out.precision_trace == ["W8A16", "cached", "cached", "W8A16"] * 3
    assert len(out.video) == 11


def test_the_controls_and_the_input_can_be_shown(checkpoints, load):
    pipe, clip = load(checkpoints() / "dense"), frames(7, 32, 48)
    call = BASE | dict(control_videos={"depth": DEPTH}, video=clip, num_video_frames_per_chunk=5, seed=0)
    shown = np.stack(pipe(**call, show_input=True, show_control_condition=True).video)
    assert np.array_equal(shown, np.concatenate([clip, DEPTH, pipe(**call).video], axis=2))


@pytest.fixture
def clip(tmp_path):
    return Path(save_video(tmp_path / "clip.mp4", np.stack(frames(11, 32, 48)), fps=15, lossless=True))


def prepared(model, **fields):
    given = parse_source({"height": 32, "width": 48, "num_steps": 2, "seed": 7} | fields, "test")
    return loop.prepare(model, *read_inputs(resolve(given, "files", model.checkpoint.profile), model.checkpoint))


def test_chunks_share_steps_with_other_requests_and_take_the_next_seed(checkpoints, load, clip):
    model = load(checkpoints() / "dense").engine.model
    long = dict(depth=str(clip), num_video_frames_per_chunk=5, num_conditional_frames=0)
    states = [prepared(model, **long), prepared(model, depth=str(clip), num_video_frames_per_chunk=5, max_frames=5)]
    assert [state.total_steps for state in states] == [6, 2]
    while running := [state for state in states if not state.done]:
        loop.step(model, running)
    first, second, _ = loop.finish(model, states[0]).latents.chunk(3, dim=2)
    assert relative_l2(first, loop.finish(model, states[1]).latents) < 1e-5

    later = save_video(clip.with_name("later.mp4"), decode(clip)[5:10], fps=15, lossless=True)
    alone = prepared(model, **long | dict(depth=str(later), seed=8))
    while not alone.done:
        loop.step(model, [alone])
    assert relative_l2(second, loop.finish(model, alone).latents) < 1e-5


def test_a_control_that_vanishes_fails_only_its_own_request(checkpoints, load, clip):
    model = load(checkpoints() / "dense").engine.model
    doomed, other = (
        prepared(model, seg=str(clip), num_video_frames_per_chunk=5),
        prepared(model, num_frames=1, num_steps=4),
    )
    clip.unlink()
    while running := [state for state in (doomed, other) if not state.done]:
        loop.step(model, running)
    assert other.error is None and other.index == 4
    with pytest.raises(GenerationError, match="chunk 1 could not begin.*clip.mp4"):
        loop.finish(model, doomed)


def test_a_file_computes_its_hints_and_its_record_repeats_it(checkpoints, cli, clip, tmp_path):
    pytest.importorskip("cv2")
    sample = dict(vision_path=clip.name, edge={}, blur={"preset_blur_strength": "LOW"}, fps=24, num_frames=5)
    (tmp_path / "in.json").write_text(json.dumps(sample | dict(height=32, width=48, num_video_frames_per_chunk=9)))
    model = ("generate", "--model", checkpoints() / "dense")
    done = cli(*model, "-i", "in.json", "--steps", 2, "-o", "one.mp4")
    assert done.code == 0 and "fps has no effect" in done.err and "num_frames has no effect" in done.err
    record = json.loads((tmp_path / "one.json").read_text())
    assert (record["num_frames"], record["fps"], len(record["precision_trace"])) == (11, 15, 4)
    again = cli(*model, "-i", "one.json", "-o", "two.mp4")
    assert again.code == 0 and "no effect" not in again.err
    assert np.array_equal(decode(tmp_path / "one.mp4"), decode(tmp_path / "two.mp4"))


def test_the_first_control_sets_the_shape(checkpoints, cli, tmp_path):
    save_video(tmp_path / "tall.mp4", np.stack(frames(3, 64, 36)))
    flags = ("--set", "wsm.control_path=tall.mp4", "--resolution", 256, "--aspect-ratio", "1:1", "--dry-run")
    done = cli("generate", "--model", checkpoints() / "dense", "--prompt", "x", *flags)
    (plan,) = done.lines
    assert (plan["height"], plan["width"], plan["num_frames"], plan["fps"]) == (320, 192, 3, 10)
    assert "aspect_ratio has no effect" in done.err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (dict(control_videos={"egde": EDGE}), "unknown hint 'egde'. Did you mean 'edge'"),
        (dict(control_videos=[EDGE]), "must map hints to videos"),
        (dict(control_videos={"edge": None}), r"control_videos\['edge'\] is a NoneType"),
        (dict(depth={}, video=EDGE), "only edge and blur can be computed"),
        (dict(edge={}), "there is no vision_path"),
        (TRANSFERS["chunks"] | dict(num_conditional_frames=5), "num_conditional_frames is 5, which leaves nothing"),
    ],
)
def test_bad_controls_are_refused(checkpoints, load, call, message):
    with pytest.raises(InputError, match=message):
        load(checkpoints() / "dense")(**BASE, **call)


def test_computing_a_hint_names_the_extra(checkpoints, load, monkeypatch):
    monkeypatch.setattr("cosmos3.media.pixels.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"cosmos3\[transfer\]"):
        load(checkpoints() / "dense")(**BASE, blur={}, video=EDGE)


def test_a_short_control_is_named(checkpoints, load):
    with pytest.warns(Cosmos3Warning, match="depth has 7 frames of 11"):
        latents(load(checkpoints() / "dense"), **TRANSFERS["two hints, one short"], num_inference_steps=1)
