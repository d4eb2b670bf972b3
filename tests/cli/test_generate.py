"""`cosmos3 generate`: its layers of configuration, its records, and what it does to files that exist."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
from footage import listen, play, save_video
from helpers import ROOT, SMALL, SMALL_FLAGS, decode, policy

NVIDIA_SAMPLES = ROOT.parent / "shared" / "samples"
VERSION_1 = ROOT / "tests" / "data" / "version-1"
QUICK = (*SMALL_FLAGS, "--set=num_inference_steps=2")
needs_nvidia_samples = pytest.mark.skipif(not NVIDIA_SAMPLES.is_dir(), reason="NVIDIA's sample files are not here")


@pytest.fixture
def generate(cli, checkpoints):
    return lambda *args, model=None: cli("generate", "--model", model or checkpoints() / "fp8", *args)


@pytest.fixture(scope="module")
def configs_only(checkpoints, tmp_path_factory):
    """Any attempt to load it fails, so whatever else is said was said before the weights."""
    ignore = shutil.ignore_patterns("*.safetensors", "text_tokenizer")
    return shutil.copytree(checkpoints() / "fp8", tmp_path_factory.mktemp("configs") / "fp8", ignore=ignore)


def write(name, value):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(value))
    return name


def read(name):
    return json.loads(Path(name).read_text())


def schedule(record):
    return "".join({"W8A16": "H", "W8A8": "."}[label] for label in record["precision_trace"])


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cosmos3", "generate", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "--dry-run" in done.stdout and "argparse" in imported
    assert not imported & {"torch", "numpy", "pydantic", "av"}


def test_a_dry_run_does_not_wait_for_diffusers(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "cosmos3", "generate", "--prompt", "a", "--dry-run"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "torch" in imported and not imported & {"diffusers", "transformers"}


# Layers


def test_each_layer_replaces_the_weaker_ones_policy_but_a_dotted_key_amends_it(generate, configs_only):
    def planned(*args):
        (line,) = generate("--dry-run", "--steps", 10, *args, model=configs_only).lines
        return schedule(line)

    config = ("--config", write("config.json", policy(first=1, last=0)))
    sample = ("-i", write("sample.json", {"cosmos3_mixed_precision": {"last_steps": 1}}))
    assert planned("--prompt", "a") == "HHH....HHH"
    assert planned("--prompt", "a", *config) == "H........."
    assert planned(*sample, *config) == "HHH......H"
    assert planned(*sample, *config, "--set", "cosmos3_mixed_precision.first_steps=5") == "HHHHH....H"
    assert planned(*sample, "--additional-config", '{"cosmos3_mixed_precision": {"enabled": false}}') == "." * 10


def test_fields_stack_one_by_one_under_either_name(generate, configs_only):
    config = write("config.json", {"fps": 10, "guidance_scale": 2, "num_steps": 4, "seed": 1})
    sample = write("sample.json", {"prompt": "As written. ", "guidance": 3, "num_inference_steps": 5, "seed": None})
    done = generate("--dry-run", "--config", config, "-i", sample, "--set", "num_steps=6", model=configs_only)
    expected = {"name": "sample", "mode": "text2video", "prompt": "As written. ", "seed": 1, "num_frames": 189}
    expected |= {"height": 720, "width": 1280, "fps": 10, "num_inference_steps": 6, "guidance_scale": 3}
    assert done.lines[0].items() >= expected.items()
    assert sorted(map(str, Path().iterdir())) == [config, sample]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("careful-start.yaml", "H" * 5 + "." * 28 + "HH"), ("all-native.json", "." * 35), ("draft.toml", "H........H")],
)
def test_our_override_files_change_the_schedule(generate, name, expected):
    config = ROOT / "samples" / "overrides" / name
    assert generate("--prompt", "a", "--config", config, *SMALL_FLAGS[:3], "--guidance", 1, "-o", "a.mp4").code == 0
    assert schedule(read("a.json")) == expected


def test_our_sample_files_run(generate):
    files = [ROOT / "samples" / name for name in ("clip.json", "three-takes.yaml", "batch.jsonl")]
    done = generate("-i", *files, *QUICK)
    clips = ["falling-circle", "three-takes/0", "three-takes/1", "three-takes/2", "rise", "rise-all-native"]
    assert done.out.split() == [*(f"outputs/{name}/vision.mp4" for name in clips), "outputs/still/vision.jpg"]
    assert [read(f"outputs/three-takes/{index}/sample_args.json")["seed"] for index in range(3)] == [10, 11, 12]
    assert len({Path(path).read_bytes() for path in done.out.split()}) == 7
    summary = read("outputs/rise/sample_outputs.json")
    assert (summary["status"], summary["outputs"]) == ("success", [{"content": {}, "files": ["vision.mp4"]}])


@needs_nvidia_samples
def test_nvidias_text_to_video_sample(generate):
    sample = ("-i", NVIDIA_SAMPLES / "t2v.json", "--set", "num_frames=9", "--set", "height=32", "--set", "width=48")
    assert generate(*sample, "-o", "clip.mp4").code == 0
    frames, report = play("clip.mp4", 32, 48)
    assert len(frames) == 9 and "yuv420p" in report and "24 fps" in report
    assert schedule(read("clip.json")) == "HHH" + "." * 29 + "HHH"
    done = generate(*sample, "--config", ROOT / "samples" / "overrides" / "draft.toml", "-o", "draft.mp4")
    assert done.code == 0 and schedule(read("draft.json")) == "H........H"


def test_a_dry_run_does_without_absent_files(generate, configs_only):
    fields = {"model_mode": "wam", "domain_name": "av", "vision_path": "absent.mp4", "prompt_path": "absent.txt"}
    done = generate("--dry-run", "-i", write("a.json", fields), model=configs_only)
    assert done.code == 0 and done.lines[0].items() >= {"height": None, "prompt": None, "num_frames": 17}.items()
    assert "warning: a.json: vision_path" in done.err and "warning: a.json: prompt_path" in done.err


# Output


def test_the_file_holds_what_the_python_call_makes(generate, checkpoints, load):
    """And a record made in Python is replayed with Python's defaults, not with those of files."""
    out = load(checkpoints() / "fp8")("A cube.", **SMALL | {"num_frames": 1}, seed=3)
    out.save("python.json")
    done = generate("-i", "python.json", "-o", "a.png")
    assert done.code == 0 and "no effect" not in done.err
    assert read("a.json")["flow_shift"] is None
    assert np.array_equal(play("a.png", 32, 32)[0][0], out.video[0])


def test_sound_is_muxed(generate):
    assert generate("--prompt", "a", *QUICK, "--fps", 10, "--set", "enable_sound=true", "-o", "a.mp4").code == 0
    sound = listen("a.mp4", 48000)
    assert sound.any() and abs(sound.shape[1] - 24000) <= 1024  # AAC comes in frames of that many samples.


def test_predicted_actions_are_saved_ready_to_be_fed_back(generate):
    oracle.frames(1, 32, 32)[0].save("seen.png")
    robot = ("--prompt", "a", "--image", "seen.png", "--steps", 2, "--set=domain_name=av", "--set=action_chunk_size=4")
    assert generate(*robot, "--set=mode=policy", "-o", "a.mp4").out.split() == ["a.mp4", "a.action.json"]
    assert np.shape(read("a.action.json")) == (4, 9)
    assert generate(*robot, "--set=mode=policy", "-o", "out").code == 0
    assert read("out/sample/sample_outputs.json")["outputs"][0]["content"]["action"] == read("a.action.json")
    assert generate(*robot, "--set=mode=forward_dynamics", "--set=action_path=a.action.json", "-o", "b.mp4").code == 0
    done = generate("-i", "a.json", "-o", "again.mp4")
    assert read("again.action.json") == read("a.action.json") and "no effect" not in done.err


def test_a_transfer_saves_its_control_and_its_record_reproduces_it(generate):
    save_video("depth.mp4", control := np.stack(oracle.frames(7, 32, 32)), lossless=True)
    fields = {"depth": {"control_path": "depth.mp4"}, "num_video_frames_per_chunk": 5, "height": 32, "width": 32}
    sample = ("-i", write("a.json", fields | {"prompt": "a", "num_steps": 1}))
    assert generate(*sample).code == 0 and "skipped 1" in generate(*sample).err
    assert read("outputs/a/sample_outputs.json")["outputs"][0]["files"] == ["vision.mp4", "control_depth.mp4"]
    assert np.abs(play("outputs/a/control_depth.mp4", 32, 32)[0] - control.astype(int)).mean() < 8
    done = generate("-i", "outputs/a/sample_args.json", "-o", "again.mp4", "--no-guardrails")
    assert done.err.startswith("made 1,")
    assert Path("again.mp4").read_bytes() == Path("outputs/a/vision.mp4").read_bytes()
    save_video("depth.mp4", control[:5])
    assert "made again" in generate(*sample).err and len(decode("outputs/a/vision.mp4")) == 5


def test_a_terminal_gets_a_progress_bar_and_a_log_does_not(generate, monkeypatch):
    assert "step" not in generate("--prompt", "a", *QUICK, "-o", "a.mp4").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    done = generate("--prompt", "a", *QUICK, "-o", "b.mp4")
    assert "2/2" in done.err and "W8A16" in done.err and done.out == "b.mp4\n"


def test_a_short_video_and_a_rounded_count_get_notices(generate):
    save_video("short.mp4", np.stack(oracle.frames(2, 30, 50)))
    done = generate("--prompt", "a", "--video", "short.mp4", *QUICK, "--set", "num_frames=10", "-o", "a.mp4")
    assert len(decode("a.mp4")) == 13 and "rounded up from 10 to 13" in done.err
    assert any("short.mp4" in line and "2 frame" in line for line in done.err.splitlines())


# Records


def test_a_record_alone_reproduces_its_output(generate, cli, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    oracle.frames(1, 40, 40)[0].save("in/first.png")
    Path("in/prompt.txt").write_text("A cube.\n")
    sample = write("in/a.json", {"vision_path": "first.png", "prompt_path": "prompt.txt"})
    config = write("config.json", policy(first=1, last=0) | {"guidance": 2})
    assert generate("-i", sample, "--config", config, *QUICK, "--dtype", "bfloat16", "-o", "a.mp4").code == 0
    monkeypatch.chdir("in")
    done = cli("generate", "-i", "../a.json", "-o", "b.mp4", "--no-guardrails")
    assert done.code == 0 and done.err.startswith("made 1,")
    assert Path("b.mp4").read_bytes() == Path("../a.mp4").read_bytes() and read("b.json") == read("../a.json")
    oracle.frames(1, 40, 40, phase=1)[0].save("first.png")
    assert "other input files" in cli("generate", "-i", "../a.json", "--dry-run").err


def test_version_1_files_still_open(generate, configs_only):
    record = read(VERSION_1 / "record.json")
    done = generate("-i", VERSION_1 / "record.json", "--dry-run", model=configs_only)
    kept = {k: v for k, v in record.items() if k not in ("run", "peak_bytes", "step_cache")}
    assert done.lines[0].items() >= kept.items()
    assert "other weights" in done.err
    (line,) = generate("--prompt", "a", "--config", VERSION_1 / "config.yaml", "--dry-run", model=configs_only).lines
    assert (schedule(line), line["width"], line["guidance_scale"]) == ("HH...H", 320, 3.5)


def test_an_output_with_a_version_1_record_is_still_skipped(generate):
    replay = ("-i", VERSION_1 / "record.json", "-o", "a.mp4")
    assert generate(*replay).code == 0
    old, new = read(VERSION_1 / "record.json"), read("a.json")
    old["run"] |= {key: new["run"][key] for key in ("commit", "output_sha256")}
    write("a.json", old)
    assert "skipped 1" in generate(*replay).err


# Files that exist


def test_a_matching_output_is_skipped_and_any_other_needs_overwrite(generate, checkpoints):
    same = ("--prompt", "a", *QUICK, "-o", "a.mp4")
    assert generate(*same).out == "a.mp4\n"
    first = Path("a.mp4").read_bytes()
    for flags in ((), ("--overwrite",)):
        done = generate(*same, *flags)
        assert (done.code, done.out) == (0, "") and "skipped 1" in done.err
    for flags, model, reason in (
        (("--seed", 1), None, "another seed"),
        (("--set", "cosmos3_mixed_precision.first_steps=0"), None, "another cosmos3_mixed_precision"),
        (("--dtype", "bfloat16"), None, "another dtype"),
        ((), checkpoints() / "nvfp4", "another checkpoint"),
        (("--guardrails",), None, "without guardrails"),
    ):
        done = generate(*same, *flags, model=model)
        assert done.code == 2 and reason in done.err and "--overwrite" in done.err
    assert Path("a.mp4").read_bytes() == first
    assert generate(*same, "--seed", 1, "--overwrite").code == 0 and Path("a.mp4").read_bytes() != first


def test_an_output_that_we_did_not_write_is_left_alone(generate):
    same = ("--prompt", "a", *QUICK, "-o", "a.mp4")
    for name in ("a.mp4", "a.json"):
        Path(name).write_text("mine")
        assert f"{name}: exists, and no run record" in generate(*same).err
        Path(name).unlink()
    assert generate(*same).code == 0
    Path("a.mp4").write_text("edited")
    assert "is not the file that its record describes" in generate(*same).err


def test_two_formats_share_a_record(generate):
    runs = [generate("--prompt", "a", *QUICK, "-o", name).out for name in ("a.mp4", "a.gif", "a.mp4", "a.gif")]
    assert runs == ["a.mp4\n", "a.gif\n", "", ""]


def test_an_input_is_never_overwritten(generate, configs_only):
    write("a.json", {"prompt": "a"})
    save_video("seen.mp4", np.stack(oracle.frames(5, 32, 32)))
    Path("link").symlink_to(".")
    for args in (
        ("-i", "a.json", "-o", "a.mp4"),
        ("--config", "a.json", "-o", "link/a.gif"),
        ("--prompt", "a", "--video", "seen.mp4", "-o", "seen.mp4"),
    ):
        done = generate(*args, "--overwrite", model=configs_only)
        assert done.code == 2 and "is an input" in done.err


# Bad input


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--set num_frame=9", "--set: unknown field 'num_frame'. Did you mean 'num_frames'?"),
        ("--set cosmos3_mixed_precision.frist_steps=1", "Did you mean 'first_steps'?"),
        ("--set cosmos3_mixed_precision.first_steps=-1", "first_steps must be a non-negative integer"),
        ("--set seed", "write it as KEY=VALUE"),
        ("--seed 1 --set seed=2", "also given by another flag"),
        ("--additional-config {", "--additional-config: is not valid JSON"),
        ("--config absent.yaml", "absent.yaml: cannot be read"),
        ("--height 100", "multiples of 16. Use 96"),
        ("--width 99999", "width is '99999'"),
        ("--steps 0", "num_inference_steps is '0'"),
        ("--dtype half", "dtype is 'half'"),
        ("--device cuda:99", "no such GPU"),
        ("--max-memory 1MB", "does not fit"),
        ("--image absent.png", "absent.png: no such file"),
        ("--image text.png", "text.png: is not a readable image"),
        ("--video text.mp4", "text.mp4: is not a readable video"),
        ("-o a.avi", "must end in one of .mp4"),
        ("-o a.png --num-frames 9", "holds one frame"),
        ("-o a.gif --set enable_sound=true", "cannot hold the sound"),
        ("-o a.mp4 --set num_outputs=2", "Give -o a folder"),
        ("-o text.png/a.mp4", "text.png is not a folder"),
        (f"-o {'a' * 300}.mp4", "cannot be written"),
        ("-i *.absent", "matches no file"),
        ("", "diffusion_pytorch_model.safetensors: is missing"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_gets_a_message_before_the_weights_load(generate, configs_only, args, message):
    for name in ("text.png", "text.mp4"):
        Path(name).write_text("not a picture")
    done = generate("--prompt", "a", "--no-guardrails", *args.split(), model=configs_only)
    assert (done.code, done.out) == (2, "") and message in done.err and done.err.count("error: ") == 1
    assert sorted(map(str, Path().iterdir())) == ["text.mp4", "text.png"]


def test_a_policy_on_a_dense_checkpoint_names_quantize(generate, checkpoints):
    done = generate("--prompt", "a", "--config", write("a.json", policy()), model=checkpoints() / "dense")
    assert done.code == 2 and "a.json" in done.err and "cosmos3 quantize" in done.err


def test_nothing_to_generate(generate):
    assert "Give --prompt TEXT" in generate().err
