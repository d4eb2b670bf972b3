"""From fields to a request: defaults by entry point, precedence, refusals, and the text that the model reads."""

import json
import re
import warnings
from dataclasses import replace

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from cosmos3 import Cosmos3Warning, InputError
from cosmos3.pipelines.prompts import action_texts, scene_texts, transfer_texts
from cosmos3.pipelines.resolve import resolve
from cosmos3.request.embodiments import EMBODIMENTS
from cosmos3.request.pending import DEFAULT_PRESETS
from cosmos3.request.profile import ModelProfile
from cosmos3.request.sources import FIELDS, FRAMEWORK_NAMES, REFUSED, WITHOUT_EFFECT, parse_source, stack

NANO = ModelProfile(
    "nano", negative_prompt="ugly", has_sound=True, encodes_sound=True, action_dim=64, action_domains=32
)
EDGE = replace(NANO, name="edge", is_edge=True, use_system_prompt=False, has_sound=False)
IMAGE, VIDEO = {"vision_path": "a.png"}, {"vision_path": "a.mp4"}
POLICY = IMAGE | {"mode": "policy", "domain_name": "av"}
DEPTH = {"depth": "d.mp4"}
STARTS = [{}, IMAGE, VIDEO, POLICY, DEPTH, DEPTH | VIDEO | {"edge": {}}, IMAGE | {"num_frames": 1}, {"num_frames": 1}]


def request(fields, entry_point="files", model=NANO):
    return resolve(parse_source(fields, "in.json"), entry_point, model)


# Steps, guidance, shift, frames, height and width, as read from diffusers, the framework and vLLM-Omni.
@pytest.mark.parametrize(
    ("fields", "model", "entry_point", "expected"),
    [
        ({}, NANO, "python", (35, 6, None, 189, 720, 1280)),
        ({}, NANO, "files", (35, 6, 10, 189, 720, 1280)),
        ({}, NANO, "http", (35, 6, 10, 189, 720, 1280)),
        ({}, EDGE, "python", (35, 6, None, 189, 720, 1280)),
        ({}, EDGE, "files", (35, 6, 10, 121, 480, 832)),
        ({}, EDGE, "http", (35, 5, 3, 189, 480, 832)),
        ({"num_frames": 1}, NANO, "python", (35, 6, None, 1, 720, 1280)),
        ({"num_frames": 1}, NANO, "files", (50, 4, 3, 1, 960, 960)),
        ({"num_frames": 1}, NANO, "http", (50, 7, 3, 1, 1024, 1024)),
        ({"num_frames": 1}, EDGE, "http", (50, 7, 3, 1, 640, 640)),
        (POLICY, NANO, "python", (35, 6, None, 17, None, None)),
        (POLICY, NANO, "files", (30, 1, 10, 17, None, None)),
        (POLICY, NANO, "http", (30, 1, 5, 17, None, None)),
        (IMAGE | {"num_frames": 1}, NANO, "files", (35, 6, 5, 1, None, None)),
        (IMAGE | {"num_frames": 1, "resolution": 480, "aspect_ratio": "3:4"}, NANO, "files", (35, 6, 5, 1, 736, 544)),
        (IMAGE | {"mode": "audio_image2video", "sound_path": "a.wav"}, NANO, "files", (35, 6, 10, 189, 720, 1280)),
    ],
)
def test_each_entry_point_has_its_peers_defaults(fields, model, entry_point, expected):
    r = request(fields, entry_point, model)
    assert (r.num_inference_steps, r.guidance_scale, r.flow_shift, r.num_frames, r.height, r.width) == expected


@pytest.mark.parametrize(
    ("hints", "entry_point", "expected"),
    [
        ("edge", "files", (3, 1.5, 24, 93, "weighted")),
        ("seg", "files", (3, 2, 24, 93, "weighted")),
        ("wsm", "files", (1, 3, 10, 101, "weighted")),
        ("wsm blur", "files", (6, 1, 24, 93, "weighted")),
        ("wsm", "python", (6, 1, 24, None, "joint")),
    ],
)
def test_transfer_defaults_follow_the_hints(hints, entry_point, expected):
    r = request({hint: {} for hint in hints.split()}, entry_point)  # A control file would bring its own rate.
    assert (r.guidance_scale, r.control_guidance, r.fps, r.num_video_frames_per_chunk, r.control_attention) == expected


def test_precedence(tmp_path):
    (file := tmp_path / "defaults.json").write_text('{"num_steps": 7, "guidance": 2, "num_frames": 189}')
    model = replace(NANO, defaults=parse_source({"height": 64, "width": 64, "num_steps": 9, "fps": 12}, "checkpoint"))
    assert request({}, model=model).size == (64, 64)
    r = request({"defaults_file": file, "guidance": 3, "resolution": "480p"}, model=model)
    assert (r.size, r.fps, r.num_inference_steps, r.guidance_scale) == ((480, 832), 12, 7, 3)
    assert (r.flow_shift, r.negative_prompt) == (5, "")  # The file replaces the framework's defaults whole.
    with warnings.catch_warnings(action="error"):
        request(POLICY | {"defaults_file": file})


def test_a_stronger_layer_amends_a_hint_and_replaces_a_source(tmp_path):
    weak = parse_source({"edge": {"control_path": "c.mp4", "weight": 2}, "action_path": "a.json"}, "file", tmp_path)
    strong = parse_source({"edge": {"preset_edge_threshold": "HIGH", "weight": None}, "actions": [[1]]}, "flags")
    layer = stack([weak, strong], "both")
    assert list(layer.fields["edge"].model_dump().values()) == [str(tmp_path / "c.mp4"), 2, "high"]
    assert layer.paths == [str(tmp_path / "c.mp4")]


def test_the_negative_prompt_file_beats_the_checkpoints(tmp_path):
    (file := tmp_path / "negative.json").write_text('{\n"avoid": "blur"}')
    assert request(DEPTH).negative_prompt == "ugly"
    assert request(DEPTH | {"negative_prompt_file": file}).negative_prompt == '{"avoid": "blur"}'


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"promt": "x"}, "unknown field 'promt'. Did you mean 'prompt'"),
        ({"pickle_file": "x"}, "pickle_file is refused"),
        ({"tensors_file": "x"}, "tensors_file is refused"),
        ({"guidance": 1, "guidance_scale": 1}, "two names of one field"),
        ({"name": "../x"}, "inside the output folder"),
        ({"prompt": "\udc80"}, "not text|valid string"),
        ({"num_frames": True}, "must be a number"),
        ({"num_frames": 5002}, "less than or equal to 5001"),
        ({"fps": "nan"}, "finite"),
        ({"height": 100}, "multiples of 16. Use 96"),
        ({"seed": 2**32}, r"below 2\*\*32"),
        ({"guidance_interval": [9, 1]}, r"must be \[low, high\]"),
        ({"duration_template": "{duration.__class__}"}, "may only use"),
        ({"vision_path": "a.txt"}, "must end in one of"),
        ({"mode": "image2video"}, "vision_path is not set, which does not suit image2video"),
        (IMAGE | {"mode": "text2video"}, "does not suit text2video. Remove it"),
        (VIDEO | {"num_frames": 1}, "some, and not all"),
        (VIDEO | {"condition_frame_indexes_vision": [99]}, "some, and not all"),
        ({"num_frames": 1, "enable_sound": True}, "text2image makes no sound"),
        (IMAGE | {"mode": "audio_image2video"}, "sound_path is not set"),
        (POLICY | {"domain_name": "no_action"}, "needs a known one"),
        (POLICY | {"domain_name": "libero"}, "raw_action_dim must be set"),
        (POLICY | {"raw_action_dim": 7}, "raw_action_dim is 7, but a row of 'av' is 9 values: a pose"),
        (POLICY | {"action_chunk_size": 6}, "multiple of 4. Use 8"),
        (POLICY | {"action_normalization": "minmax"}, "Set action_stats_path"),
        (POLICY | {"mode": "forward_dynamics", "actions": [[0]], "action_path": "a.json"}, "both set"),
        (POLICY | DEPTH, "depth is a transfer hint"),
        ({"control_guidance": 2}, "control_guidance belongs to transfer"),
        ({"show_input": False}, "show_input belongs to transfer"),
        (
            {"depth": {"preset_edge_threshold": "low"}},
            "depth.preset_edge_threshold is 'low': this hint has no such key",
        ),
        ({"edge": {"weight": -1}}, "edge.weight is -1"),
        ({"depth": {"weight": 0}}, "positive weight"),
        ({"depth": "d.txt"}, "must name a video or an image"),
        (DEPTH | {"edge": {"weight": 2}, "control_attention": "joint"}, "cannot weigh"),
        (DEPTH | {"num_first_chunk_conditional_frames": 1}, "needs an input video"),
        (DEPTH | {"enable_sound": True}, "transfer makes no sound"),
        ({"cosmos3_mixed_precision": {}}, "cosmos3 quantize"),
        ({"attention_8bit": True}, "cosmos3 quantize"),
    ],
)
def test_refusals_name_the_file_and_the_cause(fields, message):
    with pytest.raises(InputError, match=f"^in.json: .*({message})"):
        request(fields)


@pytest.mark.parametrize(
    ("fields", "message"), [({"enable_sound": True}, "no sound tokenizer"), (POLICY, "no action head of 9 columns")]
)
def test_what_the_checkpoint_lacks_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        request(fields, model=ModelProfile("plain"))


@pytest.mark.parametrize(
    ("start", "name", "value"),
    [
        ({}, "sigma_max", 80),
        ({}, "domain_name", "av"),
        ({}, "sound_path", "a.wav"),
        ({}, "condition_frame_indexes_vision", [0]),
        ({}, "condition_video_keep", "last"),
        ({}, "action_caption", "text"),
        ({"prompt": "x"}, "prompt_path", "absent.txt"),
        ({"height": 64, "width": 64}, "aspect_ratio", "16,9"),
        ({"mode": "text2image"}, "num_frames", 9),
        (IMAGE | {"num_frames": 1}, "resolution", 480),
        (POLICY, "num_frames", 189),
        (POLICY, "aspect_ratio", "16,9"),
        (POLICY, "action_path", "a.json"),
        (POLICY, "duration_template", "{fps}"),
        (DEPTH, "num_frames", 121),
        (DEPTH, "aspect_ratio", "1,1"),
        (DEPTH, "show_input", True),
    ],
)
def test_a_field_without_effect_is_named(start, name, value):
    with pytest.warns(Cosmos3Warning, match=f"in.json: {name} has no effect"):
        assert request(start | {name: value}) == request(start)


def test_the_frameworks_prompts():
    clip = {"num_frames": 49, "resolution": 256}
    facts = "The video is 2.0 seconds long and is of 24 FPS. This video is of 192x320 resolution."
    assert scene_texts(request(clip | {"prompt": " A cat. "})) == (f"A cat. {facts}", f"ugly. {facts}", None)
    assert scene_texts(request(clip | {"negative_prompt_keep_metadata": False})).negative == "ugly"
    assert "is not of 192x320" in scene_texts(request(clip | {"negative_metadata_mode": "inverse"})).negative
    merged = {"fps": 24.0, "duration": "2s", "resolution": {"H": 192, "W": 320}, "aspect_ratio": "16,9"}
    assert scene_texts(request(clip | {"prompt": '{"fps": 1}'})).positive == json.dumps(merged)

    transfer = transfer_texts(request(VIDEO | DEPTH | {"edge": {}, "prompt": "A cat", "fps": 29.97}))
    assert transfer.positive.startswith("A cat. The video is 3.1 seconds long and is of 30 FPS.")
    assert "Follow the edge, depth control video" in transfer.positive and "control signals" in transfer.system
    caption = json.loads(action_texts(request(POLICY | {"prompt": "Turn", "fps": 10}), (768, 512)).positive)
    assert (caption["actions"], caption["aspect_ratio"]) == ([{"time": "0:00-0:02", "description": "Turn."}], "2,3")
    assert action_texts(request(POLICY), (256, 256)).positive == ""


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 300) | st.floats() | st.sampled_from(["", "a.mp4", "480", "wam", "{"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["weight", "control_path"]), inner),
    max_leaves=3,
)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(STARTS), st.sampled_from(list(DEFAULT_PRESETS)), VALUES)
def test_any_value_in_any_field_resolves_or_is_refused(start, entry_point, value):
    for name in FIELDS:
        try:
            resolved = request(start | {name: value}, entry_point)
        except InputError:
            continue
        assert resolved.total_steps >= resolved.num_inference_steps


@given(st.sampled_from(STARTS), st.sampled_from(list(DEFAULT_PRESETS)), st.sampled_from([NANO, EDGE]))
def test_a_resolved_request_means_the_same_in_a_file(start, entry_point, model):
    first = request(start, entry_point, model)
    unset = {name: None for name, value in first if value is None}
    first = first.model_copy(update={"max_frames": first.num_frames} if first.hints else {})  # As reading media does.
    with warnings.catch_warnings(action="error"):
        assert request(first.to_fields(), "files", model).model_copy(update=unset) == first


@pytest.mark.filterwarnings("ignore")
@given(st.integers(1, 5001))
def test_frames_round_up_to_whole_latents(count):
    assert request({"num_frames": count}).num_frames in [n for n in range(count, count + 4) if n % 4 == 1]


def test_the_docs_name_every_field_and_embodiment():
    named = set(re.findall(r"`([\w-]+)`", (ROOT / "docs/reference/request-fields.md").read_text()))
    assert {*FIELDS, *FRAMEWORK_NAMES, *REFUSED, *WITHOUT_EFFECT} <= named
    assert set(EMBODIMENTS) <= named
