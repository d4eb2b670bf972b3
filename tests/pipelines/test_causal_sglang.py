"""Causal checkpoints against SGLang's own functions and manifests."""

import copy
import functools
import hashlib
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler
from engine_rig import load_model, picture
from episodes import first_chunk, prepare, run
from helpers import edit_json, policy
from hypothesis import given
from hypothesis import strategies as st
from sglang_oracle import SIMULATION, definitions

from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.errors import InputError
from cosmos3.model.config import ModelConfig
from cosmos3.model.history import History
from cosmos3.model.streams import Stream
from cosmos3.pipelines import loop, prompts
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes.causal import begin_fixed_steps, chunk_range
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.request.sources import parse_source


@functools.cache
def sglang():
    scope = {"json": json, "math": math, "F": F, "copy": copy, "hashlib": hashlib}
    for path, names in {
        "configs/models/dits/cosmos_dreams.py": "",
        "runtime/pipelines_core/stages/model_specific_stages/cosmos3_action.py": (
            "VIDEO_RES_SIZE_INFO VIEWPOINT_TEMPLATES canonical_aspect_ratio"
        ),
        "runtime/models/dits/cosmos_dreams.py": "build_cosmos_dreams_position_ids",
        f"{SIMULATION}/kv_history.py": (
            "OPEN_ENDED_INITIAL_FRAMES MAX_SPARE_FRAMES CosmosDreamsKVHistory new_kv_history"
        ),
        f"{SIMULATION}/dreams.py": (
            "iter_ar_chunk_ranges clean_frame_ranges closest_canvas fit_image_to_canvas format_dreams_prompt "
            "SDE_FRAME_SEED_STRIDE SDE_STEP_SEED_STRIDE sde_step_generator normalize_action_rows"
        ),
        f"{SIMULATION}/transfer.py": (
            "TRANSFER_SYSTEM_PROMPT DURATION_TEMPLATE RESOLUTION_TEMPLATE CONTROL_EMPHASIS_TEMPLATE _json_object "
            "format_transfer_prompt"
        ),
        "test/unit/test_cosmos_dreams.py": (
            "CHECKPOINT_ARTIFACT _artifact UNIFIED_FIELDS UNIFIED_STATS_SHA _unified_artifact"
        ),
        "test/unit/test_cosmos_dreams_transfer.py": "TRANSFER_ARTIFACT",
    }.items():
        module = definitions(path, *names.split(), CosmosDreamsKVSlot=SimpleNamespace, **scope)
        scope |= {name: value for name, value in vars(module).items() if name[:2] != "__" and "KVSlot" not in name}
    return SimpleNamespace(**scope)


@pytest.fixture(scope="module", autouse=True)
def wheel():
    sglang()  # Skips outside hypothesis.


@pytest.fixture(scope="module")
def checkpoint(checkpoints):
    return functools.cache(lambda variant="bimanual-raw": open_checkpoint(locate(checkpoints() / variant)))


def request_for(checkpoint, kind=None, **fields):
    return resolve(parse_source({"seed": 5} | fields, "test"), "python", checkpoint.profile, kind)


def vision(first, count=1, fps=24.0, size=(2, 2)):
    return Stream("vision", torch.zeros(1, 1, count, *size), fps, first_step=first)


@given(st.integers(0, 10**5), st.integers(1, 4), st.sampled_from([5, 12, 24, 29.97, 30]), st.booleans(), st.booleans())
def test_positions(first, count, fps, has_actions, is_null):
    config, is_null = ModelConfig(), has_actions and (is_null or first == 0)
    streams = [vision(first, count, fps, (4, 5))]
    if has_actions:
        streams.insert(0, Stream("action", torch.zeros(4 * count, 1), fps, first_step=4 * first - 3, is_null=is_null))
    ours = torch.cat([stream.positions(77, config).view(count, -1, 3) for stream in streams], 1)
    theirs = sglang().build_cosmos_dreams_position_ids(
        **{"frame_start": first, "num_frames": count, "grid_h": 2, "grid_w": 3, "text_length": 77, "fps": fps},
        **{"temporal_modality_margin": 15000, "base_fps": 24.0, "temporal_compression_factor": 4, "device": "cpu"},
        action_tokens_per_frame=4 * has_actions,
        null_action_frames=range(count * is_null),
    )
    assert torch.equal(ours.flatten(0, 1), theirs.T)


@given(st.integers(1, 5), st.integers(0, 30), st.integers(0, 9))
def test_chunk_ranges(checkpoint, size, latents, chunks_before):
    fields = {"latent_chunk_size": size, "num_frames": 1 + 4 * latents}
    request, first = request_for(checkpoint()).model_copy(update=fields), chunks_before and 1 + size * chunks_before
    if first:
        request = request.model_copy(update={"condition_frame_indexes_vision": (0,)})
    ours = [chunk_range(request, Inputs(first_frame=first), index) for index in range(request.num_chunks)]
    theirs = sglang().iter_ar_chunk_ranges(first, max(first, 1) + latents, size)
    assert [(frames.start, frames.stop) for frames in ours] == list(theirs)


class TheirHistory:
    """One token for each entry, whose key is a number."""

    def __init__(self, **sizes):
        self.history = sglang().new_kv_history([(torch.zeros(1, 0, 1, 1),) * 2], tokens_per_frame=1, **sizes)

    def read(self, *numbers):
        (slot,) = self.history.slots(len(numbers))
        slot.chunk_keys[0, :, 0, 0] = torch.tensor(numbers)
        return slot.keys.flatten().tolist()


def indexes(history):
    return [frame.index for frame in history.frames]


@given(st.integers(1, 4), st.integers(0, 8), st.integers(1, 55))
def test_eviction_under_actions(size, sinks, recent):
    manifest = SimpleNamespace(window_frames=sinks + recent + 1, sink_frames=sinks, t_list=(1.0,))
    profile = sglang().resolve_inference_profile(manifest, history_mode="sliding", history_max_frames=901)
    sizes = {"sink_frames": profile.sink_frames, "window_frames": profile.window_frames}
    theirs, ours = TheirHistory(chunk_frames=size, rollout_frames=None, **sizes), History(sinks + recent + 1, sinks, 0)
    for start, stop in sglang().iter_ar_chunk_ranges(0, 2 * (sinks + recent) + 9, size):
        frames, keys = range(start, stop), theirs.read(*range(start, stop))
        assert [*indexes(ours.seen_from(start)), *frames] == keys
        ours = ours.then([[vision(frame)] for frame in frames], None)
        counts = {"history_frames": len(keys) - len(frames), "frames": len(frames)}
        reads = sglang().clean_frame_ranges(text_tokens=0, tokens_per_frame=1, **counts, **sizes)
        for frame, (sink_end, window_start, end) in zip(ours.frames[-len(frames) :], reads, strict=True):
            assert [*indexes(frame.pending.history), frame.index] == keys[:sink_end] + keys[window_start:end]
        theirs.history.commit(len(frames), tail_tokens=profile.window_frames)


@given(st.integers(0, 3), st.integers(1, 26))
def test_eviction_under_a_control(sinks, recent):
    manifest = SimpleNamespace(window_frames=sinks + recent + 1, sink_frames=sinks, chunk_size=1)
    profile = sglang().resolve_transfer_history_profile(manifest, history_mode="sliding")
    tails, count = (profile.entries_after_control_commit(), profile.entries_after_rgb_commit()), 2 * recent + 9
    sizes = {"sink_frames": profile.sink_entries, "window_frames": tails[0], "rollout_frames": 2 * count}
    theirs, ours = TheirHistory(chunk_frames=1, **sizes), History(sinks + recent + 1, sinks, 0)
    for frame in range(count):
        for tail in tails:  # The control, and then the frame, which sees what it saw while it was denoised.
            seen, ours = indexes(ours.seen_from(frame)), ours.then([[vision(frame)]], None)
            assert [*seen, frame] == [*indexes(ours.frames[-1].pending.history), frame] == theirs.read(frame)
            theirs.history.commit(1, tail_tokens=tail)


@pytest.mark.parametrize("first", [0, 7])
def test_noise_and_steps(checkpoint, first):
    stream, solver = begin_fixed_steps(vision(first, 2, size=(4, 6)), checkpoint().profile.fixed_sigmas, 5)
    ours, rng = stream.latents, torch.Generator().manual_seed(5 + first)
    theirs = torch.randn(ours.shape, generator=rng, dtype=torch.bfloat16).float()
    scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    scheduler.set_timesteps(sigmas=[1, 15 / 16, 5 / 6, 5 / 8])
    assert torch.equal(solver.timesteps, scheduler.timesteps)
    for step, timestep in enumerate(scheduler.timesteps):
        velocity = torch.randn(ours.shape, generator=rng)
        noise = sglang().sde_step_generator(seed=5, frame_start=first, step_index=step, device="cpu")
        ours, theirs = (
            solver.advance(ours, velocity, step),
            scheduler.step(velocity, timestep, theirs, generator=noise)[0],
        )
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("image", [None, picture(size=(64, 32))])
def test_the_two_step_schedule(checkpoints, monkeypatch, image):
    model, steps, advance = load_model(checkpoints() / "bimanual-fp8"), [], loop.advance
    schedules = sglang().default_frame_sigma_schedules(model.checkpoint.profile.fixed_sigmas)
    written = [[round(sigma, 2) for sigma in schedule] for schedule in schedules]
    state = prepare(model, image, num_frames=17, frame_sigma_schedules=written, additional_config=policy(1, 0))
    assert state.request.frame_sigma_schedules == schedules
    assert request_for(model.checkpoint, image and "image", **state.request.to_fields()).num_inference_steps == 2

    def watch(state, guided, label):
        steps.append((state.streams[0].first_step, state.sigma, label))
        advance(state, guided, label)

    monkeypatch.setattr(loop, "advance", watch)
    run(model, state)
    theirs = SimpleNamespace(frame_sigma_schedules=schedules)
    assert steps == [
        (frame, sigma, "W8A16" if sigma == 1 else "W8A8")
        for frame in ((1, 3) if image else (0, 1, 3))
        for sigma in sglang().CosmosDreamsInferenceProfile.sigmas_for_frame(theirs, frame)
    ]


@pytest.mark.parametrize("schedule", [[1, 0.7], [0.9375, 0.625], [1, 0.625, 0.9375], [1, 1], [0.1], []])
def test_schedules_that_sglang_refuses(checkpoint, schedule):
    with pytest.raises(ValueError, match="frame_sigma_schedules"):
        sglang()._validate_sigma_schedule(schedule, 0, checkpoint().profile.fixed_sigmas)
    with pytest.raises(InputError, match="frame_sigma_schedules"):
        request_for(checkpoint(), frame_sigma_schedules=[schedule])


PROMPTS = ["", " Go left ", "Stop!", "Wait...", '{"scene": "café", "aspect_ratio": "2,1"}']


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("size", [(480, 832), (64, 96)])
def test_prompts(checkpoint, prompt, size):
    shape = dict(zip(("height", "width"), size, strict=True))
    request = request_for(checkpoint(), prompt=prompt, view_point="wrist_view")
    assert prompts.causal_texts(request.prompt, request.action, size) == (
        sglang().format_dreams_prompt(prompt, view_point="wrist_view", **shape),
        "",
        None,
    )
    for emphasize in (False, True):
        fields = {"prompt": prompt, "seg": {}, "fps": 29.97, "emphasize_control_in_prompt": emphasize, "num_frames": 61}
        texts = prompts.transfer_texts(request_for(checkpoint("sim-transfer"), **fields | shape), as_one_clip=True)
        theirs = sglang().format_transfer_prompt(
            prompt, hint="seg", fps=30, num_frames=61, emphasize_control=emphasize, **shape
        )
        assert (texts.positive, texts.system) == (theirs, sglang().TRANSFER_SYSTEM_PROMPT)


@pytest.mark.parametrize(
    ("size", "made"), [((640, 360), (640, 352)), ((1280, 800), (768, 480)), ((200, 310), (192, 304))]
)
def test_an_image_on_its_canvas(checkpoint, size, made):
    image, encoded = picture(size=size), []
    request, inputs = read_inputs(request_for(checkpoint(), "image"), checkpoint(), Inputs(frames=[image]))
    video = SimpleNamespace(encode=lambda pixels: encoded.append(pixels) or torch.zeros(1, 48, 1, 60, 60))
    model = SimpleNamespace(checkpoint=checkpoint(), config=checkpoint().model, device=torch.device("cpu"), video=video)
    first_chunk(model, request, inputs)
    width, height = sglang().closest_canvas(width=size[0], height=size[1], tier="480")
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
    theirs, _ = sglang().fit_image_to_canvas(pixels, target_height=height, target_width=width)
    torch.testing.assert_close(encoded[0][0], 2 * theirs - 1)
    assert (request.width, request.height) == made


def with_manifest(root, manifest):
    (root / "config.json").unlink()
    edit_json(root / "transformer/config.json", lambda config: config.update(cosmos3_nano_sim_bimanual=manifest))
    sampler = {"fixed_step_sampler_config": manifest["fixed_step_sampler_config"]}
    edit_json(root / "scheduler/scheduler_config.json", lambda config: config.update(sampler))
    return open_checkpoint(locate(root)), sglang().parse_cosmos_dreams_manifest(manifest)


def test_the_manifests_of_real_exports(editable):
    root = editable("bimanual")
    for manifest in (sglang().CHECKPOINT_ARTIFACT, sglang()._unified_artifact(), sglang().TRANSFER_ARTIFACT):
        (root / "config.json").touch()
        opened, theirs = with_manifest(root, manifest)
        ours = opened.profile.causal
        # Without a training config, the window that the exporter filled in does not count.
        assert (ours.chunk_size, ours.window_frames, opened.profile.fixed_sigmas) == (
            theirs.chunk_size,
            None,
            theirs.t_list,
        )
        if ours.hints:
            assert ours.hints == theirs.control_contract.hints
            continue
        contract = theirs.action_contract
        assert (ours.is_unified, ours.has_json_caption) == (theirs.unified_actions, theirs.training_prompt_as_json)
        for name, domain in contract.embodiment_to_domain.items():
            request = request_for(opened, domain_name=name)
            assert (request.domain_id, request.raw_action_dim) == (domain, theirs.action_input_dim(name))
        if not ours.is_unified:
            raw = torch.randn(4, 9, generator=torch.Generator().manual_seed(0))
            _, inputs = read_inputs(request_for(opened, actions=raw), opened)
            expected = sglang().normalize_action_rows(raw, contract.embodiments["camera_pose"].normalizer.transform)
            assert torch.equal(inputs.action_scale.normalise(inputs.actions), expected)
