"""The files entry point against functions of NVIDIA's framework, where a checkout of it is at hand:

    COSMOS_FRAMEWORK=/path/to/cosmos-framework pytest tests/request/test_framework.py

The framework needs CUDA to be imported, so its definitions are run one by one. It also needs torchvision.
RoboCasa's files are in its commit 875e363, and the other tests were written against 5eee9ed.
"""

import __future__

import ast
import base64
import contextlib
import enum
import functools
import io
import json
import os
import sys
import types
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from engine_rig import serving
from episodes import first_chunk, observe
from oracle import frames
from scipy.spatial.transform import Rotation

from cosmos3.media.pixels import CANNY_THRESHOLDS, blurred, edges
from cosmos3.model.attention.branch import attend_by_control
from cosmos3.model.attention.dense import attention
from cosmos3.model.config import ModelConfig
from cosmos3.model.streams import Stream
from cosmos3.pipelines import loop, prompts
from cosmos3.pipelines.inputs import Inputs, mirrored
from cosmos3.pipelines.modes import MODES
from cosmos3.pipelines.modes.robot import read_scale
from cosmos3.pipelines.observations import DROID_CAMERAS, Droid
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.request.embodiments import EMBODIMENTS
from cosmos3.request.profile import ModelProfile
from cosmos3.request.sources import FIELDS, FRAMEWORK_NAMES, REFUSED, WITHOUT_EFFECT, parse_source
from cosmos3.serve.robot import robolab_seeds

pytestmark = pytest.mark.skipif("COSMOS_FRAMEWORK" not in os.environ, reason="COSMOS_FRAMEWORK is not set")
ROOT = Path(os.environ.get("COSMOS_FRAMEWORK", "")) / "cosmos_framework"
PROFILE = ModelProfile("m", has_sound=True, encodes_sound=True, action_dim=64, action_domains=32)
FILES = """
    data/imaginaire/webdataset/augmentors/augmentor data/generator/utils data/generator/sequence_packing/mrope
    data/generator/augmentors/duration_fps_text_timestamps data/generator/augmentors/resolution_text_info
    data/generator/augmentors/transfer_control_input/blur data/generator/augmentors/transfer_control_input/control_input
    data/generator/action/utils/domain_utils data/generator/action/utils/pose_utils
    data/generator/action/utils/action_processing data/generator/action/utils/viewpoint_utils
    data/generator/action/utils/json_formatter data/generator/action/utils/transforms
    model/generator/reasoner/qwen3_vl/utils model/generator/mot/attention
    inference/args inference/vision inference/action inference/inference scripts/action_policy_server_robolab
"""


@functools.cache
def framework(*more):
    """One namespace with all that these files define without the rest of the framework."""
    if missing := [name for name in more if not (ROOT / f"{name}.py").exists()]:
        pytest.skip(f"this checkout lacks {missing[0]}")
    module = sys.modules["framework"] = types.ModuleType("framework")
    vars(module).update(log=MagicMock(), SequencePlan=SimpleNamespace, StrEnum=enum.StrEnum)
    for name in [*FILES.split(), *more]:
        for node in ast.parse((ROOT / f"{name}.py").read_text()).body:
            is_own_import = isinstance(node, ast.ImportFrom) and "cosmos_framework" in (node.module or "")
            if not is_own_import and not isinstance(node, ast.Expr | ast.If):
                with contextlib.suppress(Exception):
                    flags = __future__.annotations.compiler_flag
                    exec(compile(ast.Module([node], []), name, "exec", flags), vars(module))
    return module


def request_for(kind=None, **fields):
    return resolve(parse_source({"seed": 0} | fields, "test"), "files", PROFILE, kind)


@pytest.fixture
def model(checkpoints, load):
    return load(checkpoints() / "dense").engine.model


@pytest.fixture
def encoded(model, monkeypatch):
    """The pixels that reach the VAE, from 0 to 255."""
    seen = []

    def encode(pixels):
        seen.append((pixels + 1) * 127.5)
        return torch.zeros(1, model.config.latent_channel, 1, *(side // 16 for side in pixels.shape[2:]))

    monkeypatch.setattr(model.video, "encode", encode)
    return seen


def test_every_field_for_generation_is_known():
    groups = ("Sample", "Sampling", "TextData", "VisionData", "SoundData", "ActionData", "TransferData", "OmniSample")
    trees = [ast.parse((ROOT / "inference" / name).read_text()) for name in ("args.py", "common/args.py")]
    classes = [c for tree in trees for c in tree.body if getattr(c, "name", "").removesuffix("Overrides") in groups]
    names = {line.target.id for c in classes for line in c.body if isinstance(line, ast.AnnAssign)}
    assert len(names) > 50
    assert {name for name in names if name[0] != "_"} <= {*FIELDS, *FRAMEWORK_NAMES, *REFUSED, *WITHOUT_EFFECT}


def test_the_tables_are_the_frameworks():
    theirs = framework()
    for name, domain in theirs.EMBODIMENT_TO_DOMAIN_ID.items():
        assert name == "no_action" or EMBODIMENTS[name][:2] == (domain, theirs.EMBODIMENT_TO_RAW_ACTION_DIM.get(name))
    assert prompts.FRAMING == theirs.DEFAULT_VIEWPOINT_TEMPLATES
    assert prompts.EDIT_SYSTEM == theirs._SYSTEM_PROMPT_IMAGE_EDITING
    assert prompts.TRANSFER_SYSTEM == theirs._SYSTEM_PROMPT_TRANSFER


@pytest.mark.parametrize("mode", ["text2image", "image2image", "text2video", "video2video", "audio_image2video"])
@pytest.mark.parametrize("prompt", ["", " A cat.. ", '{"fps": 1, "subject": "\u00e9"}'])
@pytest.mark.parametrize("negative_mode", ["same", "inverse"])
def test_defaults_and_prompts(mode, prompt, negative_mode):
    stored = json.loads((ROOT / "inference" / "defaults" / mode / "sample_args.json").read_text())
    fields = dict(prompt=prompt, negative_metadata_mode=negative_mode, resolution="480", aspect_ratio="4,3")
    sound = {"sound_path": "a.wav"} if mode.startswith("audio") else {}
    request = request_for(MODES[mode].starts_from[0], mode=mode, **fields, **sound)
    for name in ("num_steps", "guidance", "shift", "fps", "enable_sound"):
        assert getattr(request, FRAMEWORK_NAMES.get(name, name)) == stored[name]
    args = SimpleNamespace(**{"num_frames": 1} | stored | fields, native_prompt_upsampling=False, num_outputs=1)
    texts = framework()._get_prompt_sample_data(args, SimpleNamespace(input_caption_key="c"), h=544, w=736, device=None)
    assert prompts.scene_texts(request)[:2] == (texts["c"][0], texts["neg_c"][0])


@pytest.mark.parametrize(("size", "tier"), [((90, 100), 256), ((300, 701), 256), ((1080, 720), 480), ((480, 640), 480)])
@pytest.mark.parametrize("prompt", ["", "Lift it"])
def test_an_observation_and_its_caption(model, encoded, size, tier, prompt):
    (image,), theirs = frames(1, *size), framework()
    shared = dict(prompt=prompt, view_point="video_game_view", domain_name="av", action_chunk_size=4, fps=2)
    request = request_for("image", mode="wam", image_size=tier, **shared)
    chunk = first_chunk(model, *read_inputs(request, model.checkpoint, Inputs([image])))
    batch = theirs.build_action_batch(
        **shared, video=torch.tensor(np.asarray(image)).permute(2, 0, 1)[:, None], action=torch.zeros(4, 64),
        raw_action_dim=9, model_mode=theirs.ModelMode.WAM, resolution=str(tier), input_video_key="video", device="cpu",
    )  # fmt: skip
    assert chunk.texts.positive == batch["ai_caption"][0]
    difference = (encoded[0][0] - batch["video"][0][0][:, 0]).abs()
    assert difference.max() < 1.001 and difference.mean() < 1e-3  # A tie may round the other way.
    assert chunk.streams[0].latents.shape[-2:] == tuple(int(side) // 16 for side in batch["image_size"][0, 2:])


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(("space", "width"), [("joint_pos", 8), ("midtrain", 10)])
def test_the_droid_server(model, encoded, as_json, space, width):
    theirs, rng = framework(), np.random.default_rng(0)
    views = [np.asarray(view) for view in frames(3, 180, 320)]
    sensors = dict(joint_position=rng.normal(size=(4, 7)), gripper_position=rng.random(4), eef_pos=rng.random((4, 3)))
    sensors |= dict(zip(DROID_CAMERAS, views, strict=True), eef_quat=Rotation.random(4, rng=0).as_quat())
    observation = {"prompt": "Lift the cup"} | {f"observation/{name}": value for name, value in sensors.items()}
    predicted = torch.randn(33, width, generator=torch.manual_seed(0))

    server = object.__new__(theirs.RobolabPolicyService)
    server.cfg = theirs.RobolabPolicyConfig(
        "", "droid_lerobot", False, 0, False, 3, None, 4, 5, 15, "480", 32, width, 540, 640, space, True, 1
    )
    server._transform = theirs.ActionTransformPipeline(max_action_dim=64, format_prompt_as_json=as_json)
    server._lock, server._rng = contextlib.nullcontext(), np.random.default_rng(0)
    server.model = MagicMock(**{"generate_samples_from_batch.return_value": {"action": [predicted.clone()]}})
    theirs.IterativeJointDataLoader = SimpleNamespace(_MULTI_ITEM_KEYS=())
    sample, reply = server._build_sample(observation), server.infer(observation)

    given = parse_source({"raw_action_dim": width, "action_caption": "json" if as_json else "text"}, "test")
    request, inputs = observe(observation, model.checkpoint, given)
    chunk, plan = first_chunk(model, request, inputs), sample["sequence_plan"]
    action = chunk.streams[1]
    assert chunk.texts.positive == sample["ai_caption"]
    assert (encoded[0][0] - sample["video"][:, 0]).abs().max() < 1e-3
    assert (list(action.clean), action.first_step) == (
        plan.condition_frame_indexes_action,
        plan.action_start_frame_offset,
    )
    assert torch.allclose(action.latents[:, :width], sample["action"][:, :width], atol=1e-5)
    assert np.allclose(Droid.actions(request, predicted[1:].numpy()), reply["action"], atol=1e-3)
    assert server.model.generate_samples_from_batch.call_args.kwargs["seed"] == [next(robolab_seeds())]


LIBERO_STATISTICS = ROOT / "data/generator/action/normalizer_stats/libero_native_frame_wise_relative_rot6d.json"
SERVED = {
    "libero": {"action_stats_path": LIBERO_STATISTICS},
    "robocasa": {"domain_id": 24},
}


@pytest.fixture
def served(checkpoints, tmp_path):
    """Our server for a domain, with all of its defaults but the count of steps."""
    with contextlib.ExitStack() as stack:

        def start(domain):
            defaults = parse_source(SERVED[domain] | {"domain_name": domain, "num_steps": 2}, "test")
            return stack.enter_context(serving(checkpoints() / "dense", tmp_path, defaults=defaults))

        yield start


class FakeKitchen:
    """Enough of robosuite's environments for both clients. It succeeds after 40 steps."""

    def __init__(self):
        self.actions = []

    def reset(self):
        cameras = ("agentview", "robot0_eye_in_hand", "robot0_agentview_left", "robot0_agentview_right")
        views = {f"{name}_image": np.asarray(view) for name, view in zip(cameras, frames(4, 256, 256), strict=True)}
        hand = {"robot0_base_to_eef_pos": [0.1, 0.2, 0.3], "robot0_base_to_eef_quat": [0, 0, 0, 1]}
        return views | hand | {"robot0_gripper_qpos": [0.04, -0.04]}

    get_observation = reset

    def step(self, action):
        self.actions.append(action)
        return self.reset(), 0, False, {"success": self._check_success()}

    def _check_success(self):
        return len(self.actions) == 40

    def get_ep_meta(self):
        return {"lang": "open the drawer"}


def test_nvidias_libero_client_runs_an_episode(served):
    theirs = framework("data/generator/action/libero_pose_utils", "simulation/libero/closed_loop_eval")
    cameras, kitchen, server = ["agentview", "wrist"], FakeKitchen(), served("libero")
    prompt = theirs._augment_task_prompt_with_viewpoint("open the drawer", cameras)
    client = theirs.ActionEnvironmentClient(server.url, "libero", prompt, 256, 120)
    assert client.check_health() and client.get_info()["action_chunk_size"] == 16
    client.notify_next_episode()
    result = theirs._run_episode(
        kitchen, client, cameras=cameras, flip_images=False, rotate_180=True, action_horizon=16, action_dim=10,
        action_space="frame_wise_relative", rotation_space="6d", gripper_mode="zero_one", max_steps=50, warmup_steps=2,
        initial_state=None, gif_path=None, gif_fps=20,
    )  # fmt: skip
    assert (result.success, result.error, np.shape(kitchen.actions)) == (True, None, (40, 7))
    assert server.engine.stats()["requests_finished_total"] == 3
    views = [np.asarray(view) for view in frames(4, 256, 256)]
    batch = client.predict_batch([views[:2], views[2:]])
    assert np.allclose(batch[1], client.predict(views[2:])["action"], atol=1e-3)


def test_nvidias_robocasa_client_runs_an_episode(served, monkeypatch):
    theirs = framework("simulation/robocasa/eval_utils", "simulation/robocasa/closed_loop_eval")
    robosuite = MagicMock()
    robosuite.utils.transform_utils.quat2mat = lambda quaternion: Rotation.from_quat(quaternion).as_matrix()
    for name in ("robosuite", "robosuite.utils", "robosuite.utils.transform_utils"):
        monkeypatch.setitem(sys.modules, name, robosuite)
    vars(theirs).update(CAMERA_SET="left_wrist", USE_BASE_ACTION=True, BASE_ENCODING="raw")  # As its flags set them.
    kitchen, server = FakeKitchen(), served("robocasa")
    assert server.http.get("/info").json()["raw_action_dim"] == 15
    run = functools.partial(
        theirs.run_policy, server_url=server.url, image_size=256, action_horizon=32, max_steps=50, latch=1, timeout=120
    )
    assert run(kitchen, use_state=True) == (True, 40, "open the drawer") and np.shape(kitchen.actions) == (40, 12)
    with pytest.raises(RuntimeError, match="state is missing"):
        run(FakeKitchen())


@pytest.mark.parametrize(("size", "height"), [((256, 512), 256), ((200, 300), 256), ((480, 640), 300)])
@pytest.mark.parametrize(("domain", "rows", "width"), [("libero", 16, 10), ("robocasa", 32, 15)])
def test_nvidias_evaluation_servers(served, monkeypatch, domain, rows, width, size, height):
    theirs = framework("utils/generator/image_resize", f"scripts/action_policy_server_{domain}")
    service = object.__new__(theirs.ActionModelService)
    statistics = SERVED[domain].get("action_stats_path")
    service.cfg = SimpleNamespace(
        action_chunk_size=rows, fps=20, max_action_dim=64, action_stats_path=statistics,
        action_normalization="quantile_rot",
    )  # fmt: skip
    vars(service).update(action_normalization="minmax", action_min=None, action_range=None, raw_action_dim=width)
    service.requires_state, service._prompt_json_formatter = True, theirs.ActionPromptJsonFormatter()
    service._load_action_normalization_stats()
    frames(1, *size)[0].save(file := io.BytesIO(), "PNG")
    body = {"image": base64.b64encode(file.getvalue()).decode(), "prompt": "lift it", "image_size": height}
    body |= {"domain_name": domain, "state": np.linspace(0, 1, width).tolist() if domain == "robocasa" else None}
    expected = service._prep_policy_item(body)

    server, seen = served(domain), {}
    encode, finish = server.engine.model.video.encode, loop.finish
    monkeypatch.setattr(server.engine.model.video, "encode", lambda x: encode(seen.setdefault("pixels", x)))
    monkeypatch.setattr(loop, "finish", lambda model, state: finish(model, seen.setdefault("state", state)))
    reply = server.http.post("/predict", json=body).json()
    video, action = seen["state"].streams
    assert seen["state"].texts.positive == expected["augmented_prompt"]
    difference = ((seen["pixels"][0] + 1) * 127.5 - expected["video_padded"][:, 0]).abs()
    assert difference.max() < 1.001 and difference.mean() < 1e-3  # A tie may round the other way.
    assert video.latents.shape[-2:] == tuple(int(side) // 16 for side in expected["padded_image_size"][2:])
    plan = expected["sequence_plan"]
    assert list(action.clean) == plan.condition_frame_indexes_action
    if body["state"]:
        assert action.first_step == plan.action_start_frame_offset
        assert torch.allclose(action.latents[0, :width], expected["state_token"])
    assert np.allclose(reply["action"], service._denormalize_action(action.latents[-rows:, :width]), atol=1e-5)


@pytest.mark.parametrize(
    ("domain", "file", "method"),
    [
        ("droid_lerobot", "droid_lerobot_stats", "quantile_rot"),
        ("umi", "umi_lerobot_stats", "quantile"),
        *(("libero", "libero_native_frame_wise_relative_rot6d", m) for m in ("quantile_rot", "meanstd", "minmax")),
    ],
)
def test_statistics_files(domain, file, method):
    path, theirs = ROOT / "data/generator/action/normalizer_stats" / f"{file}.json", framework()
    stored = theirs.load_action_stats(path, "global_raw" if method == "quantile_rot" else "global")
    normaliser = theirs.resolve_action_normalization(method, {k: torch.tensor(v[:10]) for k, v in stored.items()})
    fields = dict(domain_name=domain, raw_action_dim=10, action_stats_path=path, action_normalization=method)
    scale, rows = read_scale(request_for("image", mode="wam", **fields)), torch.linspace(-1, 1, 40).view(4, 10)
    assert torch.allclose(scale.normalise(rows), normaliser.normalize_action(rows))
    assert torch.allclose(scale.to_raw(rows), normaliser.denormalize_action(rows))


@pytest.mark.parametrize("size", [(100, 301), (700, 500)])
def test_the_image_to_edit(model, encoded, size):
    (image,) = frames(1, *size)
    chunk = first_chunk(model, *read_inputs(request_for("image", num_frames=1), model.checkpoint, Inputs([image])))
    expected = np.asarray(framework().resize_pil_image(image, max_size=512, padding_constant=32))
    assert np.array_equal(encoded[0][0].permute(1, 2, 0).round(), expected)
    assert chunk.texts.system == framework()._SYSTEM_PROMPT_IMAGE_EDITING


@pytest.mark.parametrize("length", [1, 4])
def test_clips_that_follow_each_other_on_the_clock(length):
    offset = 7 + 15000
    for before in range(3):
        expected, offset = framework().get_3d_mrope_ids_vae_tokens(length, 2, 3, offset, fps=10.0)
        stream = Stream("vision", torch.zeros(1, 48, length, 4, 6), 10.0, clips_before=before)
        assert torch.equal(stream.positions(7, ModelConfig()), expected.T)


@pytest.mark.parametrize("preset", CANNY_THRESHOLDS)
def test_computed_controls(preset):
    theirs, frame = framework(), np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
    frame = frame.repeat(16, 0).repeat(16, 1)
    keys, video = (["video"], ["out"]), torch.from_numpy(frame).permute(2, 0, 1)[:, None]
    for ours, augmentor in (
        (edges, theirs.AddControlInputEdge(*keys, use_random=False, preset_strength=preset)),
        (blurred, theirs.AddControlInputBlur(*keys, use_random=False, downup_preset=preset)),
    ):
        assert np.array_equal(ours(frame, preset), augmentor({"video": video})["out"][:, 0].permute(1, 2, 0))


@pytest.mark.parametrize("length", [1, 2, 5])
def test_short_controls(length):
    expected = framework().pad_temporal_frames(torch.arange(length).view(1, -1, 1, 1), 21)
    assert mirrored(range(length), 21) == expected.flatten().tolist()


def test_weighted_attention(monkeypatch):
    theirs, (q, k, v) = framework(), torch.randn(3, 5 + 12, 2, 8, generator=torch.manual_seed(0))
    for name, stand_in in {
        "get_causal_seq": lambda pack: (pack["rows"][:5], [0, 5]),
        "get_full_only_seq": lambda pack: (pack["rows"][5:], [0, 12]),
        "attention": lambda *qkv, **_: attention(*(x[0] for x in qkv))[None],
        "from_mode_splits": lambda text, rest, _: rest,
        "CausalType": MagicMock(),
    }.items():
        monkeypatch.setattr(theirs, name, stand_in, raising=False)
    layout = SimpleNamespace(control_stream_token_ranges=[(0, 4), (4, 8)], noisy_token_range=(8, 12))
    layout.control_weights = weights = [0.3, 0.7]
    expected = theirs.multi_control_two_way_attention(*({"rows": x, "max_causal_len": 5} for x in (q, k, v)), layout)
    assert torch.allclose(attend_by_control(attention, q[5:], k, v, weights).flatten(1), expected, atol=1e-6)
