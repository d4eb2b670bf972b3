"""The Python entry point: published scripts, threads, callbacks and outputs."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler
from diffusers.utils import export_to_video, load_image, load_video
from helpers import SMALL, decode, policy
from oracle import relative_l2

from cosmos3 import Cosmos3Pipeline, Cosmos3Warning, InputError
from cosmos3.pipelines import loop, precision
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.resolve import resolve
from cosmos3.quant import linear
from cosmos3.request.sources import parse_source

SIZE = {"height": 48, "width": 80}
PROMPT = json.dumps({"subjects": [{"description": "A robot pours water."}]})


@pytest.fixture
def fp8(checkpoints, load):
    return load(checkpoints() / "fp8")


def latents(pipe, prompt="a cube", **options):
    return pipe(prompt, **SMALL | {"seed": 0, "output_type": "latent"} | options).video


@pytest.mark.parametrize("mode", ["t2v", "t2i", "i2v", "v2v", "cookbook"])
def test_published_calls_give_what_diffusers_gives(checkpoints, tmp_path, mode):
    """The keywords of diffusers' documentation and of NVIDIA's README and cookbook."""
    oracle.frames(1, 60, 90)[0].save(tmp_path / "in.jpg")
    export_to_video(oracle.frames(9, 48, 80), str(tmp_path / "in.mp4"), fps=24)
    clip = {"negative_prompt": json.dumps({"style": "blurry"}), "num_frames": 9, "fps": 24.0}
    call = {
        "t2v": clip | {"guidance_scale": 6.0},
        "t2i": {"num_frames": 1},
        "i2v": clip | {"image": load_image(str(tmp_path / "in.jpg"))},
        "v2v": clip | {"video": load_video(str(tmp_path / "in.mp4")), "condition_frame_indexes_vision": [0, 1]},
        "cookbook": clip | {"image": None, "fps": 24, "enable_sound": False, "add_duration_template": False},
    }[mode]
    shift = {"flow_shift": 10.0} | ({} if mode == "cookbook" else {"use_karras_sigmas": False})
    ours = Cosmos3Pipeline.from_pretrained(
        checkpoints() / "dense", torch_dtype=torch.float32, device_map="cpu", safety_checker=None, token=None
    )
    results = []
    for pipe in (ours, oracle.load(checkpoints() / "dense")):
        pipe.scheduler = UniPCMultistepScheduler.from_config(pipe.scheduler.config, **shift)
        pipe.to("cpu")
        assert pipe.sound_tokenizer.config.sampling_rate == 48000
        generator = torch.Generator(device="cpu").manual_seed(1234)
        results.append(pipe(prompt=PROMPT, **SIZE, **call, num_inference_steps=6, generator=generator))
    mine, theirs = (np.stack(result.video).astype(int) for result in results)
    assert np.abs(mine - theirs).max() <= 1
    export_to_video(results[0].video, str(tmp_path / "out.mp4"), fps=24, macro_block_size=1)
    assert decode(tmp_path / "out.mp4").shape == theirs.shape


def test_an_assigned_scheduler_takes_effect_and_its_record_runs_again(checkpoints, cli, tmp_path):
    path = checkpoints("b") / "dense"
    ours, theirs = Cosmos3Pipeline.from_pretrained(path, enable_safety_checker=False), oracle.load(path)
    before = oracle.generate(ours, prompt="a cube", **SMALL)
    for pipe in (ours, theirs):
        pipe.scheduler = DPMSolverMultistepScheduler.from_config(pipe.scheduler.config, flow_shift=2.0)
    after = oracle.generate(ours, prompt="a cube", **SMALL)
    assert relative_l2(after.latents, oracle.generate(theirs, prompt="a cube", **SMALL).latents) < 1e-4
    assert relative_l2(after.latents, before.latents) > 0.01

    out = ours("a cube", **SMALL, generator=torch.Generator().manual_seed(5))
    assert (out.record["scheduler"]["_class_name"], out.record["seed"]) == ("DPMSolverMultistepScheduler", 5)
    out.save(tmp_path / "python.json")
    out.save(tmp_path / "python.mp4")
    assert cli("generate", "-i", "python.json", "-o", "cli.mp4").code == 0
    assert np.array_equal(decode(tmp_path / "cli.mp4"), decode(tmp_path / "python.mp4"))


def test_an_unknown_scheduler_is_bad_input(cli):
    finished = cli("generate", "--prompt", "a", "--set", "scheduler._class_name=FastScheduler", "--dry-run")
    assert (finished.code, "'FastScheduler', which diffusers lacks" in finished.err) == (2, True)


def test_two_threads_with_different_policies_interleave(fp8):
    policies = [policy(0, 0, "native"), policy(5, 1)]
    alone = [fp8("a cube", **SMALL, seed=1, output_type="pt", additional_config=p) for p in policies]
    barrier = threading.Barrier(2, timeout=120)

    def in_step(*_):
        barrier.wait()

    def run(config):
        return fp8("a cube", **SMALL, seed=1, output_type="pt", additional_config=config, callback_on_step_end=in_step)

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, policies))
    assert not torch.equal(alone[0].video, alone[1].video)
    for single, threaded in zip(alone, together, strict=True):
        assert torch.equal(single.video, threaded.video)
        assert single.precision_trace == threaded.precision_trace


def test_threads_may_load_at_the_same_time(checkpoints, fp8):
    with ThreadPoolExecutor(4) as pool:
        pipes = list(pool.map(Cosmos3Pipeline.from_pretrained, [checkpoints() / "fp8"] * 4))
    assert all(torch.equal(latents(pipe), latents(fp8)) for pipe in pipes)


def test_states_stepped_together_get_their_own_results(checkpoints, load):
    model = load(checkpoints() / "dense").engine.model

    def states():
        samples = [{"prompt": "a cube", "seed": 1}, {"prompt": "two tall cones", "seed": 2, "height": 64}]
        layers = [parse_source(SMALL | sample, "test") for sample in samples]
        return [loop.prepare(model, resolve(layer, "python", model.checkpoint.profile), Inputs()) for layer in layers]

    together, alone = states(), states()
    while not together[0].done:
        loop.step(model, together)
        for state in alone:
            loop.step(model, [state])
    for shared, single in zip(together, alone, strict=True):
        assert relative_l2(shared.streams[0].latents, single.streams[0].latents) < 1e-5


def test_the_reasoner_runs_once_and_only_the_first_frame_is_encoded(fp8, monkeypatch):
    model, calls = fp8.engine.model, []
    read, encode = model.reasoner.read, model.video.encode
    monkeypatch.setattr(
        model.reasoner, "read", lambda prompts, *rest: calls.append(len(prompts)) or read(prompts, *rest)
    )
    monkeypatch.setattr(model.video, "encode", lambda pixels: calls.append(pixels.shape) or encode(pixels))
    latents(fp8, image=oracle.frames(1, 32, 32)[0], num_frames=13)
    latents(fp8, guidance_scale=1)
    assert calls == [(1, 3, 32, 32), 2, 1]


def test_a_stronger_policy_replaces_a_weaker_one_whole(checkpoints):
    standing = {"cosmos3_mixed_precision": {"first_steps": 1, "last_steps": 0}}
    pipe = Cosmos3Pipeline.from_pretrained(checkpoints() / "nvfp4-mixed", additional_config=standing)

    def trace(**options):
        return "".join(label[-1] for label in pipe("a", **SMALL, output_type="latent", **options).precision_trace)

    assert pipe("a", **SMALL).precision_trace[:2] == ["W4A16", "W4A4"]
    assert trace() == "64444444"
    assert trace(additional_config={"cosmos3_mixed_precision": {"first_steps": 2}}) == "66444666"
    assert trace(mixed_precision_last_steps=2) == "64444466"
    assert trace(mixed_precision_format="none") == "44444444"
    with pytest.raises(TypeError, match="first_steps"):
        trace(additional_config=policy(first=-1))


def test_a_policy_on_dense_weights_names_quantize(checkpoints, load):
    with pytest.raises(InputError, match="cosmos3 quantize"):
        Cosmos3Pipeline.from_pretrained(checkpoints() / "dense", additional_config=policy())
    disabled = {"cosmos3_mixed_precision": {"enabled": False}}
    assert set(load(checkpoints() / "dense")("a", **SMALL, additional_config=disabled).precision_trace) == {"W16A16"}


def test_a_gpu_without_the_instruction_runs_a16_and_says_so(fp8, monkeypatch):
    expected = latents(fp8, additional_config=policy(first=8))
    for module in (linear, precision):
        monkeypatch.setattr(module, "runs_natively", lambda fmt, device: False)
    with pytest.warns(Cosmos3Warning, match="has no FP8 matmul") as caught:
        out = fp8("a cube", **SMALL, seed=0, output_type="latent")
    assert sum(warning.category is Cosmos3Warning for warning in caught) == 1
    assert set(out.precision_trace) == {"W8A16"}
    assert torch.equal(out.video, expected)


def test_pinned_layers_run_at_a16_in_native_steps(fp8):
    def tuned(*pinned):
        return {"cosmos3_tuned_precision": {"format_version": 1, "num_steps": 8, "pinned_layers": list(pinned)}}

    everything = [f"layers.{block}.{group}" for block in (0, 1) for group in ("qkv", "out", "up", "down")]
    a16 = latents(fp8, additional_config=policy(first=8))
    assert torch.equal(latents(fp8, additional_config=tuned(*everything)), a16)
    for name in everything[:4]:
        assert not torch.equal(latents(fp8, additional_config=tuned(*set(everything) - {name})), a16)
    # 128 x 64 of each block's 64 x (128 + 64 + 64) + 128 x 64 + 3 x 64 x 128 weights, in one of two blocks.
    assert fp8("a", **SMALL, additional_config=tuned("layers.0.down")).record["pinned_share"] == pytest.approx(
        1 / 12, 1e-4
    )
    with pytest.warns(Cosmos3Warning, match="tuned for 8 steps"):
        latents(fp8, num_inference_steps=4, additional_config=tuned())
    with pytest.raises(InputError, match="pins 'layers.7.up'"):
        latents(fp8, additional_config=tuned("layers.7.up"))


def test_8_bit_attention_acts_on_native_steps_only(fp8):
    plain, eight = (oracle.generate(fp8, prompt="a cube", **SMALL, attention_8bit=on).steps for on in (False, True))
    assert [torch.equal(a, b) for a, b in zip(plain, eight, strict=True)] == [True] * 3 + [False] * 5
    assert relative_l2(eight[-1], plain[-1]) < 0.05


def test_a_list_of_prompts_gives_each_its_own_output(fp8):
    outputs = fp8(["a cube", "a cone"], ["dark", "dim"], **SMALL, seed=7, output_type="latent")
    assert torch.equal(outputs[0].video, latents(fp8, "a cube", negative_prompt="dark", seed=7))
    assert torch.equal(outputs[1].video, latents(fp8, "a cone", negative_prompt="dim", seed=8))
    assert len(fp8(["a cube"], **SMALL).video) == 5
    with pytest.raises(AttributeError, match=r"outputs\[i\].video"):
        _ = outputs.video


@pytest.mark.parametrize("output_type", ["pil", "np", "pt", "latent"])
def test_outputs_are_shaped_as_in_diffusers(checkpoints, load, output_type):
    call = SMALL | {"num_inference_steps": 1, "output_type": output_type, "return_dict": False}
    path = checkpoints() / "dense"
    (ours, sound), (theirs, _) = load(path)("a", **call), oracle.load(path)("a", **call)
    assert (type(ours), np.shape(ours), np.asarray(ours).dtype) == (
        type(theirs),
        np.shape(theirs),
        np.asarray(theirs).dtype,
    )
    assert sound is None


def test_callbacks_work_as_in_diffusers(checkpoints, load):
    def run(pipe):
        seen = []

        def callback(pipe, index, timestep, tensors):
            seen.append((index, int(timestep), int(pipe.current_timestep), pipe.num_timesteps, pipe.guidance_scale))
            pipe._interrupt = index == 4
            return {"latents": tensors["latents"] * 0.9}

        generator = torch.Generator().manual_seed(0)
        return seen, pipe("a", **SMALL, generator=generator, output_type="latent", callback_on_step_end=callback)

    (seen, ours), (expected, theirs) = run(load(checkpoints() / "dense")), run(oracle.load(checkpoints() / "dense"))
    assert seen == expected
    assert relative_l2(ours.video, theirs.video) < 1e-4
    assert len(ours.precision_trace) == 5


def test_a_callback_that_changes_its_timestep_changes_no_later_call(fp8):
    def callback(pipe, index, timestep, tensors):
        timestep //= 10
        return tensors

    before = latents(fp8)
    latents(fp8, callback_on_step_end=callback)
    assert torch.equal(latents(fp8), before)


def test_given_latents_keep_the_conditioning_frame(fp8):
    image, noise = oracle.frames(1, 32, 32)[0], torch.randn(1, 48, 2, 2, 2, generator=torch.Generator().manual_seed(0))
    assert torch.equal(latents(fp8, image=image, latents=noise, seed=None), latents(fp8, image=image))


def test_given_latents_leave_no_seed_in_the_record(fp8):
    for seed in (None, 3):
        assert fp8("a cube", **SMALL, seed=seed, latents=torch.zeros(1, 48, 2, 2, 2)).record["seed"] is None


def test_save_never_overwrites_silently(fp8, tmp_path):
    out = fp8("a cube", **SMALL, output_type="np")
    assert decode(out.save(tmp_path / "new" / "clip.mp4")).shape == (5, 32, 32, 3)
    with pytest.raises(InputError, match="overwrite=True"):
        out.save(tmp_path / "new" / "clip.mp4")
    out.save(tmp_path / "new" / "clip.mp4", overwrite=True)
    with pytest.raises(InputError, match="holds one frame"):
        out.save(tmp_path / "new" / "clip.png")
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["clip.mp4"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guidence_scale": 2}, "Did you mean 'guidance_scale'"),
        ({"height": 40}, "height is 40.*Use 32"),
        ({"output_type": "pill"}, "Did you mean 'pil'"),
        ({"generator": torch.Generator()}, "seed and generator"),
        ({"image": np.zeros((4, 4))}, "image is a ndarray"),
        ({"latents": torch.zeros(3)}, "must have"),
        ({"negative_prompt": ["a", "b"]}, "2 entries for 1"),
    ],
)
def test_bad_arguments(fp8, options, message):
    with pytest.raises(InputError, match=message):
        latents(fp8, **options)


def test_what_is_done_another_way_says_how(fp8):
    with pytest.raises(AttributeError, match="max_memory="):
        fp8.enable_model_cpu_offload()
    with pytest.raises(InputError, match="no such GPU"):
        fp8.to("cuda:63")


def test_the_policy_and_the_model_import_without_diffusers():
    code = (
        "import sys; from cosmos3 import Cosmos3MixedPrecisionConfig; assert 'torch' not in sys.modules;"
        "import cosmos3.model.generator; assert not {'diffusers', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_used_generator_decides_numpy_noise_too(checkpoints, load):
    def latents(seed):
        torch.randn(1, generator=(generator := torch.Generator().manual_seed(seed)))
        pipe = load(checkpoints() / "fp8")
        return pipe("a cube", **SMALL, generator=generator, noise_source="numpy", output_type="latent").video

    assert torch.equal(latents(1), latents(1))
    assert not torch.equal(latents(1), latents(2))


def test_noise_that_cannot_be_used_is_named(checkpoints, load):
    pipe = load(checkpoints() / "fp8")
    with pytest.warns(UserWarning, match="sound_latents has no effect"):
        pipe("a cube", **SMALL, sound_latents=torch.zeros(2, 2))
    with pytest.raises(InputError, match="generator is 4"):
        pipe("a cube", **SMALL, generator=4)


@pytest.mark.parametrize("device", [-1, "cuda:01", "cuda:256"])
def test_a_gpu_number_that_torch_would_misread_is_refused(device):
    with pytest.raises(InputError, match="Use 'cpu', 'cuda' or 'cuda:N'"):
        Cosmos3Pipeline.from_pretrained(device=device)
