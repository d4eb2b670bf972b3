"""Causal checkpoints from Python, files and HTTP, and what they refuse."""

import functools
import json

import numpy as np
import pytest
import torch
from engine_rig import mp4, picture, png, serving
from episodes import rows
from helpers import decode, edit_json

from cosmos3 import Cosmos3Engine, Cosmos3Pipeline
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.engine.loader import Loader
from cosmos3.errors import Cosmos3Warning, InputError
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.request.sources import parse_source
from cosmos3.runtime.placement import Placement

pytestmark = pytest.mark.filterwarnings("error::cosmos3.errors.Cosmos3Warning")
ROWS = rows(12).tolist()
DEPTH = {"depth": {}, "height": 32, "width": 48}


@pytest.fixture(scope="module")
def read(checkpoints):
    opened = functools.cache(lambda variant: open_checkpoint(locate(checkpoints() / variant)))

    def read(variant, kind=None, **fields):
        request = resolve(parse_source(fields, "test"), "python", opened(variant).profile, kind)
        inputs = Inputs(frames=kind and [picture()], control_videos={"depth": [picture()] * 9})
        return read_inputs(request, opened(variant), inputs)

    return read


@pytest.mark.parametrize("variant", ["bimanual-raw", "sim-transfer"])
def test_python_files_and_http_make_one_clip_and_its_record_makes_it_again(checkpoints, load, cli, tmp_path, variant):
    path, fields = checkpoints() / variant, {"prompt": "A cube.", "seed": 7}
    if variant == "sim-transfer":
        (tmp_path / "a.mp4").write_bytes(mp4(frames=11))
        fields |= {"height": 32, "width": 48}
        own, form = {"depth": str(tmp_path / "a.mp4")}, {"control_type": "depth"}
        files = {"control_reference": ("a.mp4", mp4(frames=11))}
    else:
        (tmp_path / "a.png").write_bytes(png())
        own, form = (
            {"vision_path": str(tmp_path / "a.png"), "actions": ROWS},
            {"extra_params": json.dumps({"action": ROWS})},
        )
        files = {"input_reference": ("a.png", png())}
    out = load(path)(**fields | own)
    out.save(tmp_path / "python.mp4")
    (tmp_path / "sample.json").write_text(json.dumps(fields | own))
    assert cli("generate", "--model", path, "-i", "sample.json", "-o", "first").code == 0
    again = cli("generate", "--model", path, "-i", "first/sample/sample_args.json", "-o", "second")
    assert again.code == 0 and "warning" not in again.err
    assert "skipped 1" in cli("generate", "--model", path, "-i", "sample.json", "-o", "first").err
    with serving(path, tmp_path / "server") as server:
        assert server.http.get("/v1/models").json()["data"][0]["num_inference_steps"] == 4
        (tmp_path / "http.mp4").write_bytes(
            server.http.post("/v1/videos/sync", data=fields | form, files=files).content
        )
    clips = [
        decode(tmp_path / name)
        for name in ("python.mp4", "http.mp4", "first/sample/vision.mp4", "second/sample/vision.mp4")
    ]
    assert clips[0].shape == (11 if variant == "sim-transfer" else 13, 32, 48, 3)
    assert all(np.array_equal(clip, clips[0]) for clip in clips[1:])
    [planned] = cli("generate", "--model", path, "-i", "sample.json", "--dry-run").lines
    assert (planned["precision_trace"], planned["run"]["passes"]) == (out.precision_trace, out.record["run"]["passes"])


def test_an_engine_makes_several_seeds_of_one_request(checkpoints, load):
    path, call = checkpoints() / "bimanual-raw", {"image": picture(), "actions": ROWS}
    with Cosmos3Engine.from_pretrained(path, enable_safety_checker=False) as engine:
        made = engine.generate("A cube.", seed=1, n=2, output="latents", **call).result()
        [still] = engine.generate(
            "A cube.", image=picture(), mode="image2video", num_frames=1, output="frames"
        ).result()
    for seed, media in enumerate(made, 1):
        expected = load(path)("A cube.", seed=seed, output_type="latent", **call).video
        torch.testing.assert_close(torch.from_numpy(media.content), expected, atol=1e-4, rtol=1e-4)
    assert still.content.shape == (1, 32, 48, 3)


def test_a_long_control_is_encoded_and_shown_in_pieces(checkpoints, load, monkeypatch):
    control = [picture(seed, (32, 32)) for seed in range(18)]
    call = {"control_videos": {"seg": control}, "height": 32, "width": 32, "seed": 0, "output_type": "np"}
    whole = (pipe := load(checkpoints() / "sim-transfer"))("A cube.", **call).video
    monkeypatch.setattr("cosmos3.pipelines.modes.transfer.PIECE", 8)
    shown = pipe("A cube.", show_control_condition=True, **call).video
    assert len(whole) == 18 and np.array_equal(shown[:, :, 32:], whole)
    assert np.allclose(shown[:, :, :32], np.stack(control) / 255, atol=1e-6)


def test_an_input_video_beside_a_control_file_is_not_read(read, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(mp4(frames=5))
    with pytest.warns(Cosmos3Warning, match="reads only the control"):
        request, _ = read("sim-transfer", **DEPTH | {"depth": str(path), "vision_path": str(tmp_path / "absent.mp4")})
    assert request.vision_path is None


def test_defaults_follow_the_manifest_and_the_inputs(read):
    request, _ = read("bimanual")
    assert (request.mode, request.size, request.num_frames, request.fps) == ("text2video", (480, 832), 81, 24)
    assert (request.domain_name, request.window_frames, request.sink_frames) == ("agibotworld", 5, 2)
    assert (request.action_caption, request.guidance_scale, request.total_steps) == ("text", 1, 4 * 11)
    request, inputs = read("bimanual-raw", "image", actions=ROWS, domain_id=4, action_normalization="none")
    assert (request.mode, request.size, request.num_frames) == ("forward_dynamics", (32, 48), 13)
    assert request.action_caption == "json" and inputs.action_scale is None
    assert read("bimanual", "image", height=64, width=64)[0].size == (64, 64)


@pytest.mark.parametrize(
    ("variant", "fields", "words"),
    [
        ("bimanual", {"guidance_scale": 3}, "guidance_scale must be 1.0"),
        ("bimanual", {"num_inference_steps": 8}, "num_inference_steps must be 4"),
        ("bimanual", {"pass_budget": 0.5}, "pass_budget cannot be used on .* causal"),
        ("bimanual", {"sparse_attention": True}, "sparse_attention cannot be used"),
        ("bimanual", {"enable_sound": True}, "enable_sound is set"),
        ("bimanual", {"mode": "policy"}, "mode is policy, but .* is causal"),
        ("bimanual", {"kind": "video"}, "vision_path is a video"),
        ("bimanual", {"edge": {}}, "follows actions"),
        ("bimanual", {"control_guidance": 2}, "belongs to transfer"),
        ("bimanual", {"domain_name": "av"}, "not trained on. Choose from: agibotworld, camera_pose"),
        ("bimanual", {"domain_id": 1}, "Choose from: 2, 3, 15"),
        ("bimanual", {"raw_action_dim": 29}, "that of 'agibotworld' is 59"),
        ("bimanual", {"latent_chunk_size": 3}, "latent_chunk_size is 3"),
        ("bimanual", {"window_frames": 3}, "window_frames leaves no recent frame"),
        ("bimanual", {"actions": ROWS}, "row 0 has 2 values, but must have 59"),
        ("bimanual", {"actions": rows(4, 59), "domain_name": "camera_pose"}, "all but its first 9 values must be 0"),
        ("bimanual", {"mode": "forward_dynamics"}, "needs actions"),
        ("bimanual-raw", {"actions": ROWS, "num_frames": 17}, "has 12 rows, but 17 frames need 16"),
        ("bimanual-raw", {"actions": ROWS[:3]}, "has 3 rows, but 5 frames need 4"),
        ("sim-transfer", {}, "only follows a control. Give exactly one of edge, blur, depth, seg"),
        ("sim-transfer", DEPTH | {"seg": {}}, "seg is a hint that .* cannot follow"),
        ("sim-transfer", {"wsm": {}}, "wsm is a hint"),
    ],
)
def test_what_cannot_run_is_refused(read, variant, fields, words):
    with pytest.raises(InputError, match=words):
        read(variant, **fields)


@pytest.mark.parametrize(
    ("variant", "fields", "words"),
    [
        *(
            ("bimanual", {name: value}, f"{name} has no effect")
            for name, value in {
                "negative_prompt": "blur",
                "flow_shift": 3,
                "guidance_interval": [0, 500],
                "noise_source": "numpy",
                "use_system_prompt": True,
                "add_duration_template": True,
                "action_chunk_size": 16,
                "action_state": [[0.0]],
                "action_normalization": "minmax",
                "view_point": "wrist_view",
                "scheduler": {"_class_name": "UniPCMultistepScheduler"},
            }.items()
        ),
        ("bimanual", {"actions": 20 * rows(4, 59)}, "the values look raw"),
        ("bimanual-raw", {"actions": ROWS[:11]}, "only the first 8 of its 11 rows"),
        ("bimanual-raw", {"actions": ROWS, "max_frames": 7}, "only the first 4 of its 12 rows"),
        ("sim-transfer", DEPTH | {"control_guidance": 1.5}, "control_guidance has no effect"),
        ("sim-transfer", DEPTH | {"share_vision_temporal_positions": False}, "positions has no effect"),
        ("sim-transfer", DEPTH | {"num_video_frames_per_chunk": 5}, "per_chunk has no effect"),
        ("sim-transfer", {"depth": {}}, "stretched by 11% to 736x544"),
        ("dense", {"window_frames": 8}, "which is not causal"),
    ],
)
def test_what_does_not_apply_is_warned_of(read, variant, fields, words):
    with pytest.warns(Cosmos3Warning, match=words):
        read(variant, **fields)


@pytest.mark.parametrize(
    ("variant", "stored", "words"),
    [
        ("bimanual", {"action_space": "raw"}, "takes 'normalized_unified_v1'"),
        ("bimanual-raw", {}, "takes a plain array"),
        ("bimanual", {"action": None}, "no array of rows"),
        ("bimanual", {"domain_names": ["hand_pose"] * 2}, "one for each of the 4 rows"),
        ("bimanual", {"domain_names": ["hand"]}, "Did you mean 'hand_pose'"),
    ],
)
def test_a_bad_file_of_unified_actions_is_named(read, tmp_path, variant, stored, words):
    (path := tmp_path / "a.json").write_text(json.dumps({"action": rows(4, 59).tolist()} | stored))
    with pytest.raises(InputError, match=f"a.json: .*{words}"):
        read(variant, action_path=path)


def test_splits_and_given_latents_are_refused_and_a_long_prompt_is_cut(checkpoints, load):
    with pytest.raises(InputError, match="a causal checkpoint runs on one device"):
        Loader.open(checkpoints() / "bimanual", None, Placement.choose("cpu", parallel="tensor=2"))
    pipe = load(checkpoints() / "bimanual")
    with pytest.raises(InputError, match="latents cannot be given"):
        pipe("A cube.", latents=torch.zeros(1))
    with pytest.warns(Cosmos3Warning, match="cut to the 4,096"):
        assert len(pipe.engine.model.tokenizer("x" * 5000, None)) == 4098


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"schema_version": 2}, "schema_version is 2"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"base_fps": 30}, "base_fps is 30.0, but the model's is 24"),
        ({"window_frames": 6}, r"window_frames and sink_frames are \(6, 2\), but .* has \(5, 2\)"),
        ({"fixed_step_sampler_config": {"t_list": [1.0]}}, "the scheduler's is"),
        ({"conditioning": {"schema_version": 4}}, "conditioning.schema_version is 4"),
        ({"conditioning": {"default_embodiment": "av"}}, "is not among the embodiments"),
        ({"conditioning": {"model_action_dim": 32}}, "unlike the action head's"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(editable, change, words):
    def amend(config):
        manifest = config["cosmos3_nano_sim_bimanual"]
        manifest |= {key: manifest[key] | value if isinstance(value, dict) else value for key, value in change.items()}

    edit_json((root := editable("bimanual")) / "transformer/config.json", amend)
    with pytest.raises(InputError, match=words):
        open_checkpoint(locate(root))


@pytest.mark.parametrize("name", ["Cosmos3NanoSimAutoPipeline", "Cosmos3MultiviewPipeline"])
def test_the_auto_models_are_refused_by_name_even_with_a_manifest(editable, name):
    edit_json((root := editable("bimanual")) / "model_index.json", lambda index: index.update(_class_name=name))
    with pytest.raises(InputError, match=f"does not implement _class_name: {name}"):
        Cosmos3Pipeline.from_pretrained(root)


def test_http_takes_unified_actions_as_a_file_an_object_or_rows_with_names(checkpoints, load, tmp_path):
    path, names = checkpoints() / "bimanual", {"domain_names": ["hand_pose"] * 3 + ["agibotworld"]}
    stored = {"action_space": "normalized_unified_v1", "action": rows(4, 59).tolist()} | names
    (file := tmp_path / "a.json").write_text(json.dumps(stored))
    call = {"prompt": "A cube.", "seed": 1, "height": 32, "width": 32}
    load(path)(**call, action_path=file).save(tmp_path / "python.mp4")
    with serving(path, tmp_path / "server") as server:
        post = functools.partial(server.http.post, "/v1/videos/sync")
        replies = [
            post(data=call, files={"action_path": ("a.json", file.read_bytes())}),
            post(json=call | {"action": stored}),
            post(json=call | {"action": stored["action"]} | names),
        ]
        assert "domain_names needs the rows in action" in post(json=call | names).json()["error"]["message"]
        assert "row 0 has 1 values" in post(json=call | {"action": {"action": [[1]]}}).json()["error"]["message"]
    assert {reply.content for reply in replies} == {(tmp_path / "python.mp4").read_bytes()}


def test_the_memory_plan_counts_history_up_to_the_window(checkpoints, cli):
    def peak(**fields):
        flags = [f"--set={name}={value}" for name, value in fields.items()]
        [plan] = cli("generate", "--model", checkpoints() / "bimanual", "--prompt", "A", *flags, "--dry-run").lines
        return plan["peak_bytes"]

    config = open_checkpoint(locate(checkpoints() / "bimanual")).model
    frame = (4 + 15 * 26) * 2 * config.num_key_value_heads * config.head_dim * 4  # In one block.
    assert peak(window_frames=15) - peak(window_frames=5) == 10 * frame * config.num_hidden_layers
    assert peak(window_frames=500) == peak(window_frames=50)  # The clip has 21 latent frames.


def test_doctor_and_quantize_need_a_control_only_to_plan_or_calibrate(checkpoints, cli, tmp_path):
    path = checkpoints() / "sim-transfer"
    doctor = cli("doctor", "--model", path)
    assert doctor.code == 0 and ": pass" in doctor.out and "history, which diffusers lacks" in doctor.out
    assert "Give -i samples with one" in cli("quantize", path, "fp8", "--format", "fp8").err
    assert cli("quantize", path, "int8", "--format", "int8").code == 0
    assert open_checkpoint(locate(tmp_path / "int8")).profile.causal == open_checkpoint(locate(path)).profile.causal


def test_a_clip_that_the_first_release_made_as_an_ordinary_one_stays_finished(checkpoints, cli, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"prompt": "A cube.", "num_frames": 5, "height": 32, "width": 32}))
    generate = functools.partial(cli, "generate", "--model", checkpoints() / "bimanual", "-i", "a.json", "-o", "b.mp4")
    assert generate().code == 0

    def as_first_made(record):
        del record["pass_budget"], record["latent_chunk_size"]

    edit_json(tmp_path / "b.json", as_first_made)
    assert "made 0, skipped 1" in generate().err
