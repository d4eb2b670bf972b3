"""Generating, serving and chat on the simulated GPU. Functions that are not tests run in its process."""

import functools
import gc
import io
import os
import re
import sys
import warnings
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import episodes
import numpy as np
import pytest
import simulated_gpu
import torch
from engine_rig import adapter, picture, png, serving
from helpers import ALL_A16, SMALL, decode, policy
from oracle import relative_l2
from simulated_gpu import GPU, seen

from benchmarks import gpu_check, gpu_clips, gpu_episodes
from benchmarks.gpu_timing import Workload
from benchmarks.random_checkpoint import THIN_VAE
from cosmos3 import Cosmos3Engine, Cosmos3Pipeline
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.cli import main
from cosmos3.engine.loader import Loader
from cosmos3.engine.local import LocalEngine
from cosmos3.errors import Cosmos3Warning
from cosmos3.model import graphs
from cosmos3.model.attention import backends, dense
from cosmos3.model.config import ModelConfig
from cosmos3.pipelines import attention, loop
from cosmos3.quant.formats import Format
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement
from cosmos3.runtime.residency import MemoryPlan
from cosmos3.runtime.update import UpdatableWeights

SHORT = SMALL | {"num_inference_steps": 3, "additional_config": policy(1, 0)}
ROBOT = {"mode": "policy", "domain_name": "bridge_orig_lerobot", "action_chunk_size": 4, "image_size": 256}
CASES = {
    "text": SHORT | {"normalize_cfg": True},
    "image": SHORT | {"image": picture()},
    "sound": SHORT | {"enable_sound": True},
    "actions": ROBOT | {"image": picture(), "num_inference_steps": 3},
    "controls": SHORT | {"control_videos": {"edge": [picture()] * 5, "seg": [picture(1)] * 5}, "control_guidance": 2.0},
    "sparse": SHORT | {"sparse_attention": True, "num_frames": 21, "height": 256, "width": 256, "guidance_scale": 1.0},
    "pass_budget": SHORT | {"num_inference_steps": 12, "pass_budget": 0.5},
    "sea_cache": SHORT | {"num_inference_steps": 6, "sea_cache": 10.0},
}


@pytest.fixture(scope="module")
def on_gpu():
    with simulated_gpu.gpu_process() as process:
        yield lambda function, *args, **kwargs: process.submit(strictly, function, *args, **kwargs).result()


@pytest.fixture(scope="module")
def fp8(checkpoints):
    return checkpoints() / "fp8"


def strictly(function, *args, **kwargs):
    with (
        warnings.catch_warnings(action="error", category=Cosmos3Warning),
        mock.patch.dict(attention.MIN_SPARSE_TOKENS, cpu=0, cuda=0),
    ):
        return function(*args, **kwargs)


def pipeline(path, **options):
    pipe = Cosmos3Pipeline.from_pretrained(path, enable_safety_checker=False, **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


shared_pipeline = functools.cache(pipeline)


def without_graphs(path):
    with mock.patch.dict(os.environ, {graphs.SWITCH: "0"}):
        return pipeline(path)


def latents(pipe, prompt="a cube", seed=0, **call):
    return pipe(prompt, seed=seed, output_type="latent", **SHORT | call).video.cpu().numpy()


def refusals():
    x, errors = torch.ones(3, device=GPU), []
    assert x.new_tensor([1, 2]).is_cuda
    for misuse in (x.numpy, lambda: x + torch.ones(3), lambda: torch.randn(3, device=GPU, generator=torch.Generator())):
        with pytest.raises((TypeError, RuntimeError)) as error:
            misuse()
        errors.append(str(error.value))
    return errors


def test_it_refuses_what_a_gpu_refuses(on_gpu):
    for error, words in zip(on_gpu(refusals), ("numpy", "same device", "generator"), strict=True):
        assert words in error


def replay_after_changes():
    x, bias, graph = torch.ones(2, device=GPU), torch.ones(2, device=GPU), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        x[:] = 2 * x + bias
        with pytest.raises(RuntimeError, match="capturing"):
            x.tolist()
        graph.capture_end()
    values = [x.tolist()]
    bias.fill_(5)
    graph.replay()
    del bias
    with pytest.raises(AssertionError, match="freed"):
        graph.replay()
    return [*values, x.tolist()]


def test_its_graphs_replay_on_the_memory_that_they_captured(on_gpu):
    assert on_gpu(replay_after_changes) == [[1, 1], [7, 7]]


def generate(path, device, case):
    """In float32 and at A16, where devices differ by rounding alone."""
    call = CASES[case] | {"additional_config": ALL_A16}
    call["output_type"] = "latent" if case in ("sparse", "actions") else "pt"  # Their frames are slow to decode.
    out = shared_pipeline(path, device=device, dtype="float32")("a cube", seed=0, **call)
    return [x.cpu().numpy() for x in (out.video, out.sound, *(out.action or ())) if x is not None]


@pytest.mark.parametrize("case", CASES)
def test_results_equal_the_cpus(on_gpu, fp8, case):
    results = on_gpu(generate, fp8, "cuda", case), strictly(generate, fp8, "cpu", case)
    for ours, expected in zip(*results, strict=True):
        assert relative_l2(torch.from_numpy(ours), torch.from_numpy(expected)) < 1e-4


def quantized_at_load(path, device, dtype):
    """One step, natively and at A16."""
    pipe, call = pipeline(path, quantization="fp8", device=device, dtype=dtype), SMALL | {"num_inference_steps": 1}
    outputs = (pipe("a cube", seed=0, output_type="latent", additional_config=policy(n, 0), **call) for n in (0, 1))
    return [out.video.float().cpu().numpy() for out in outputs]


@pytest.mark.parametrize(("dtype", "share"), [("float32", 0.3), ("bfloat16", 1.5)])  # Each has its own matmul.
def test_fp8_at_load_equals_the_cpus(on_gpu, checkpoints, dtype, share):
    """One flipped rounding spreads, so the difference is judged against what going native changes at all."""
    dense = checkpoints() / "dense"
    ours, ours_a16 = map(torch.from_numpy, on_gpu(quantized_at_load, dense, "cuda", dtype))
    native, a16 = map(torch.from_numpy, quantized_at_load(dense, "cpu", dtype))
    assert relative_l2(ours, native) < share * relative_l2(a16, native)
    assert relative_l2(ours, ours_a16) == pytest.approx(relative_l2(native, a16), rel=0.3)


def waits_by_step(path, case):
    """Of a second request, whose prompt has another length. Also the graphs that it captured and replayed."""

    def counted(*args, step=loop.step):
        before = seen.waits.copy()
        step(*args)
        steps.append(seen.waits - before)

    pipe, steps = shared_pipeline(path), []
    pipe("a cube", seed=0, output_type="latent", **CASES[case])
    captures, replays = seen.captures, seen.replays
    with mock.patch.object(loop, "step", counted):
        out = pipe("a much longer prompt, about a ball", seed=1, output_type="latent", **CASES[case])
    return steps, out.precision_trace, seen.captures - captures, seen.replays - replays


@pytest.mark.parametrize("case", CASES)
def test_a_step_waits_once_and_a_second_request_captures_nothing(on_gpu, fp8, case):
    steps, trace, captures, replays = on_gpu(waits_by_step, fp8, case)
    assert captures == 0 < replays
    assert len(steps) == CASES[case]["num_inference_steps"]
    assert any(not label.startswith("W") for label in trace) == (case in ("pass_budget", "sea_cache"))
    for waits in steps:
        files = Counter(line.split(":")[0] for line in waits.elements())
        assert files.pop("pipelines/skipping.py", 0) <= case.endswith("_cache")  # These read a number to decide.
        assert files == {"pipelines/loop.py": 1}


def causal_clip(path, device):
    """Under a control, past its window. `gpu_check` compares one under actions."""
    call = {"control_videos": {"seg": [picture(seed) for seed in range(9)]}, "height": 32, "width": 48}
    pipe = pipeline(path, device=device, dtype="float32")
    return pipe("a cube", seed=0, output_type="latent", window_frames=2, sink_frames=0, **call).video.cpu().numpy()


def test_a_causal_clip_equals_the_cpus(on_gpu, checkpoints):
    path = checkpoints() / "sim-transfer"
    ours, expected = on_gpu(causal_clip, path, "cuda"), causal_clip(path, "cpu")
    assert relative_l2(torch.from_numpy(ours), torch.from_numpy(expected)) < 1e-4


def counts_by_chunk(path):
    """After each chunk of an episode: graphs captured and replayed, cuDNN's plans, waits, and the bytes held."""
    model, counts = pipeline(path).engine.model, []
    state = episodes.prepare(model, additional_config=policy(1, 1), **episodes.OPENING)
    for chunk in range(6):
        before = seen.captures, seen.replays, len(seen.cudnn_shapes), seen.waits.total()
        state = episodes.run(model, episodes.extend(model, state, episodes.rows(8, 59, chunk)))
        after = seen.captures, seen.replays, len(seen.cudnn_shapes), seen.waits.total()
        counts.append((*np.subtract(after, before).tolist(), seen.bytes))
    return counts


def test_an_episode_with_a_full_window_captures_plans_and_holds_nothing_more(on_gpu, checkpoints):
    counts = on_gpu(counts_by_chunk, checkpoints() / "bimanual-fp8")
    assert [captures for captures, *_ in counts] == [9] + [0] * 5  # Frame 0, and a chunk at two precisions.
    assert [plans for _, _, plans, *_ in counts[1:]] == [0, 2, 0, 0, 0]  # For a clean pass and a step.
    assert {each[:4] for each in counts[3:]} == {(0, 5 * 3, 0, 4)}  # Five passes in three parts, and a wait a step.
    assert counts[-1][4] - counts[3][4] < 2**12  # Only the latest positions are added.


def with_and_without_graphs(path, lora):
    calls = [{}, {"prompt": "a longer prompt", "seed": 1}, {"lora_path": lora}, {"width": 64}, {"fps": 5.0}]
    calls += [{"attention_8bit": True}]
    graphed, plain = pipeline(path), without_graphs(path)
    results = [latents(graphed, **call) for call in calls]
    replays = seen.replays
    return results, [latents(plain, **call) for call in calls], seen.replays - replays


def test_graphs_change_no_result(on_gpu, fp8, tmp_path):
    graphed, plain, replays = on_gpu(with_and_without_graphs, fp8, adapter(tmp_path / "lora.safetensors"))
    assert replays == 0
    assert len({x.tobytes() for x in graphed}) == len(graphed)
    assert all(map(np.array_equal, graphed, plain))


def live_graphs_as_blocks_leave(path):
    gc.collect()
    pipe, others = pipeline(path), len(simulated_gpu.graphs)
    results, counts = [latents(pipe)], [len(simulated_gpu.graphs) - others]
    pipe.engine.model.blocks["generator"].keep(1)
    counts.append(len(simulated_gpu.graphs) - others)
    results.append(latents(pipe))
    return results, [*counts, len(simulated_gpu.graphs) - others]


def test_graphs_leave_the_gpu_with_their_blocks(on_gpu, fp8):
    results, counts = on_gpu(live_graphs_as_blocks_leave, fp8)
    assert counts == [6, 0, 6]  # Two precisions, and two attentions that cut each pass in three.
    assert np.array_equal(*results)


def memory_as_weights_move(path, stays):
    """The prompt is read, a step runs, and the generator leaves, with activations between. Peak bytes, and waits."""
    model = Model(open_checkpoint(locate(path)), Placement.choose("cuda"))
    plan = MemoryPlan(0, False, 0, stays, 0, 1024, None)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seen.waits.clear()
    model.residency.for_preparing(plan)
    list(model.blocks["reasoner"])
    model.residency.for_denoising([plan])
    torch.empty(2**20, device=GPU)
    list(model.blocks["generator"])
    model.residency.for_decoding(plan)
    torch.empty(2**20, device=GPU)
    return seen.peak_reserved, seen.peak_bytes, seen.waits


@pytest.mark.parametrize("stays", [0, 2])
def test_weights_come_from_pinned_memory_and_leave_nothing_reserved(on_gpu, checkpoints, stays):
    reserved, allocated, waits = on_gpu(memory_as_weights_move, checkpoints() / "dense", stays)
    assert reserved == allocated
    assert waits.total() == 4 + (4 - stays)  # Once for each block's copies, and once before a streamed one is dropped.


def chosen_backend(queries, prompt, history, calls):
    def by_its_clock(call, device):
        start = seen.seconds
        call()
        return seen.seconds - start

    layout = backends.HeadLayout(GPU, torch.bfloat16, 2, 1, 16)
    backends._timed.cache_clear()
    seen.cudnn_shapes.clear()
    with mock.patch.object(backends, "seconds_per_call", by_its_clock):
        name = backends.fastest(layout, backends.AttentionWork(queries, prompt, history, calls))
    backends._timed.cache_clear()
    return name, {(q[2], k[2]) for q, k, _ in seen.cudnn_shapes}


def test_auto_times_the_real_shape_and_counts_cudnns_planning(on_gpu):
    name, shapes = on_gpu(chosen_backend, 60, 1500, 250, calls=100)
    assert name == "flash" and (60, 2048 + 256 + 60) in shapes
    assert on_gpu(chosen_backend, 60, 1500, 250, calls=10**8)[0] == "cudnn"


def with_package(name, module, major):
    """Why the backend cannot run, or else how far it is from SDPA where the prompt's keys and values are outliers."""

    def sageattn(q, k, v, tensor_layout, return_lse):
        step = v.abs().amax(1) / 127  # Like the real one, it scales each channel of the values as a whole.
        out, lse = backends.attention_8bit(q[0], k[0], ((v / step).round() * step)[0])
        return out[None], lse.T[None]

    package = SimpleNamespace(__spec__=object(), sageattn=sageattn)
    package.flash_attn_func = lambda q, k, v: dense.attention(q[0], k[0], v[0])[None]
    backends._installed.cache_clear()
    with (
        mock.patch.dict(sys.modules, {module: package}),
        mock.patch.object(torch.cuda.get_device_properties(), "major", major),
    ):
        q, k, v = backends.HeadLayout(GPU, torch.bfloat16, 2, 1, 16).random(100, 140)
        q[..., 0], k[:40, :, 0], v[:40] = 2, -40, 100 * v[:40]
        outcome = backends.obstacle(name, GPU, torch.bfloat16)
        outcome = outcome or relative_l2(backends.dense_attention(name, 40)(q, k, v), dense.attention(q, k, v))
    backends._installed.cache_clear()
    return outcome


@pytest.mark.parametrize(
    "module", ["flash_attn_interface", "flash_attn_3_nv.flash_attn_interface", "fa3_fwd_interface"]
)
def test_flash_attention_3_is_found_under_each_name(on_gpu, module):
    assert on_gpu(with_package, "fa3", module, 9) == 0


def test_sage_never_rounds_the_prompt_and_is_not_offered_on_sm_100(on_gpu):
    assert 0 < on_gpu(with_package, "sage", "sageattention", 12) < 0.03
    assert on_gpu(with_package, "sage", "sageattention", 10) == "does not run on sm_100"


def float32_in_8_bits(device):
    q, k, v = backends.HeadLayout(torch.device(device), torch.float32, 4, 2, 16).random(50, 70)
    return backends.dense_attention("8bit", 20)(q, k, v).cpu()


def test_8_bit_attention_in_float32_equals_the_cpus(on_gpu):
    torch.testing.assert_close(on_gpu(float32_in_8_bits, "cuda:0"), float32_in_8_bits("cpu"))


def captures_by_width(path, widths):
    gc.collect()
    pipe, others, counts = pipeline(path), len(simulated_gpu.graphs), [seen.captures]
    with mock.patch.multiple(graphs, MAX_KINDS=2, IDLE_PASSES=4):
        for width in widths:
            latents(pipe, width=width, num_inference_steps=1, guidance_scale=1.0, num_frames=1)
            counts.append(seen.captures)
    return [after - before for before, after in pairwise(counts)], len(simulated_gpu.graphs) - others


def test_graphs_are_bounded_and_give_way_all_at_once_when_one_is_idle(on_gpu, fp8):
    assert on_gpu(captures_by_width, fp8, [32, 64, 96, 32, 96, 96, 32, 96]) == ([3, 3, 0, 0, 0, 3, 3, 0], 6)


def replay_after_dropping_another():
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        for graph in (first, second):
            graph.capture_begin()
            graph.capture_end()
    del first
    second.replay()


def test_the_simulated_gpu_notices_a_graph_that_outlives_another_of_its_stream(on_gpu):
    with pytest.raises(AssertionError, match="workspace"):
        on_gpu(replay_after_dropping_another)


def by_rounding(path):
    """All three have the same number of rows in a pass."""
    calls = [{"guidance_rounding": "paired"}, {"guidance_rounding": "separate"}, {"guidance_scale": 1.0, "width": 64}]
    graphed, plain = pipeline(path), without_graphs(path)
    seen.fast_accumulation.clear()
    return [[latents(pipe, **call) for call in calls] for pipe in (graphed, plain)], seen.fast_accumulation


def test_paired_passes_have_their_own_graphs_and_fp8_accumulates_fast(on_gpu, fp8):
    (graphed, plain), fast_accumulation = on_gpu(by_rounding, fp8)
    assert all(map(np.array_equal, graphed, plain))
    assert not np.array_equal(*graphed[:2])
    assert fast_accumulation == {True}


def with_a_fault(path, fault):
    def refuse(*args, **kwargs):
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    faults = {"replay": lambda graph: None, "capture_begin": refuse}
    with mock.patch.object(simulated_gpu.Graph, fault, faults[fault]), pytest.warns(Cosmos3Warning) as warned:
        result = latents(pipeline(path))
    return result, latents(shared_pipeline(path)), [str(w.message) for w in warned if w.category is Cosmos3Warning]


@pytest.mark.parametrize("fault", ["replay", "capture_begin"])
def test_faulty_graphs_give_way_with_one_warning(on_gpu, fp8, fault):
    result, expected, (warning,) = on_gpu(with_a_fault, fp8, fault)
    assert "CUDA graphs failed" in warning
    assert np.array_equal(result, expected)


def hook_calls(path):
    pipe, calls = pipeline(path), []
    pipe.engine.model.blocks["generator"].keep(2)
    next(iter(list(pipe.engine.model.blocks["generator"]))).up.register_forward_pre_hook(lambda *_: calls.append(1))
    latents(pipe, num_inference_steps=5)
    return len(calls)


def test_calibrations_hooks_see_each_pass_once(on_gpu, fp8):
    assert on_gpu(hook_calls, fp8) == 5


def around_an_update(path, device):
    checkpoint, results = open_checkpoint(locate(path)), []
    weights, name = UpdatableWeights(checkpoint), "layers.0.mlp_moe_gen.up_proj.weight"
    for _ in range(2):  # A replica starts its engine anew from the changed weights.
        engine = LocalEngine(Loader(checkpoint, Placement.choose(device, "float32"), False), weights=weights)
        with Cosmos3Engine(engine) as client:
            call = SHORT | {"additional_config": ALL_A16, "output": "latents", "seed": 0, "n": 2}
            results += [media.content for media in client.generate("a cube", **call).result()]
        for key, stored in weights.pack(name, torch.eye(*weights.shapes[name])).items():
            weights.replace(key, stored)
    return np.stack(results)


def test_an_engine_follows_updated_weights(on_gpu, fp8):
    ours, expected = map(torch.from_numpy, (on_gpu(around_an_update, fp8, "cuda"), around_an_update(fp8, "cpu")))
    assert relative_l2(ours, expected) < 1e-4 < 1e-3 < relative_l2(ours[2:], ours[:2])


def command(*args):
    return main([str(arg) for arg in args]), seen.replays


def test_the_command_makes_the_cpus_clip_in_bfloat16_and_fp8(on_gpu, tmp_path):
    args = "generate", "--prompt", "A red ball falls.", "--seed", 0, "--set=num_inference_steps=8", "--set=num_frames=5"
    status, replays = on_gpu(command, *args, "-o", tmp_path / "gpu.mp4")
    assert status == command(*args, "-o", tmp_path / "cpu.mp4")[0] == 0 < replays
    assert np.abs(decode(tmp_path / "gpu.mp4").astype(int) - decode(tmp_path / "cpu.mp4")).mean() < 1.5


def chat(path, device, dtype):
    """Prompts share a prefix, so that the second attends under a mask."""
    sampling = {"max_tokens": 6, "seed": 0, "presence_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {5: 1.0}}
    seen.cudnn_shapes.clear()
    with Cosmos3Engine.from_pretrained(path, device=device, dtype=dtype, enable_safety_checker=False) as engine:
        answers = [engine.chat("A red ball. " * 6 + end, n=2, top_p=0.9, **sampling).result() for end in ("Why?", "So")]
        assert engine.stats()["prompt_tokens_cached_total"]
    return [[token.id for token in choice.tokens] for answer in answers for choice in answer], len(seen.cudnn_shapes)


def plans_for_a_clip(path):
    latents(shared_pipeline(path), num_inference_steps=1)
    return len(seen.cudnn_shapes)


def test_chat_equals_the_cpus_and_asks_cudnn_for_no_plan(on_gpu, fp8):
    assert on_gpu(chat, fp8, "cuda", "float32") == chat(fp8, "cpu", "float32")
    assert on_gpu(chat, fp8, "cuda", "bfloat16")[1] == 0 < on_gpu(plans_for_a_clip, fp8)


def serve(device, folder):
    form, captures, clips = {"size": "64x64", "num_frames": 5, "num_inference_steps": 3, "seed": 0}, [], []
    with serving("tiny-world", folder, device=device) as server:
        for prompt in ("A red ball falls.", "A blue square moves left, and then it stops."):
            image = {"input_reference": ("a.png", png())}
            clips.append(folder.with_suffix(f".{len(clips)}.mp4"))
            response = server.http.post("/v1/videos/sync", data=form | {"prompt": prompt}, files=image)
            clips[-1].write_bytes(response.content)
            captures.append(seen.captures)
        messages = [{"role": "user", "content": "A red ball"}]
        reply = server.openai.chat.completions.create(model="tiny", messages=messages, max_tokens=3, temperature=0)
    return clips, captures, reply.usage.completion_tokens


def test_the_server_answers_as_on_a_cpu_and_captures_once(on_gpu, tmp_path):
    clips, captures, tokens = on_gpu(serve, "cuda", tmp_path / "gpu")
    expected, _, expected_tokens = serve("cpu", tmp_path / "cpu")
    assert captures[0] == captures[1] > 0
    assert tokens == expected_tokens
    for clip, wanted in zip(clips, expected, strict=True):
        assert np.abs(decode(clip).astype(int) - decode(wanted)).mean() < 3


def run_gpu_check(broken):
    config = ModelConfig(32, 64, 2, 2, 1, 16, vocab_size=576, rope_axes_dim=(4, 2, 2))
    rows = [*gpu_clips.ROWS[:2], broken, *gpu_clips.ROWS[2:]]
    job = gpu_clips.Job(
        replace(config, num_hidden_layers=1), THIN_VAE | {"dim_mult": [1] * 4}, [(32, 32)], 1, 7, 8, rows
    )
    with (
        mock.patch.object(gpu_clips, "Job", lambda: job),
        mock.patch.object(gpu_check, "episodes", lambda *_: ()),
        mock.patch.object(gpu_check, "check_large_offsets", lambda _: ()),  # It takes 6.5 GB.
        mock.patch.object(torch, "compile", lambda function, **_: function),  # Its kernels need a real GPU.
        redirect_stdout(io.StringIO()) as output,
    ):
        return gpu_check.run(GPU, config, [Workload("toy", (1, 2, 2), 5)], 600), output.getvalue()


def test_gpu_check_times_every_lever_and_goes_on_after_a_failure(on_gpu):
    status, output = on_gpu(run_gpu_check, gpu_clips.Row("broken", Format.DENSE, {"pass_budget": 2}))
    assert (status, re.findall(r"^(.+?) +FAILED: (\w+)", output, re.MULTILINE)) == (1, [("broken", "InputError")])
    assert "\n0 mismatches" in output
    passes = dict(re.findall(r"^(.+?) +[\d.]+ +[\d.]+x +(\d+) +[\d.]+$", output, re.MULTILINE))
    assert list(passes) == [row.name for row in gpu_clips.ROWS]
    assert passes["diffusers, BF16"] == passes["BF16"] == passes["FP8 3/3"] == "14"
    assert int(passes["FP8 + pass_budget=0.4"]) <= 0.4 * 14
    assert len(re.findall(r"^\w+ W\dA\d.*x$", output, re.MULTILINE)) == 13  # An H100 has no W4A4.


def run_episodes():
    config = ModelConfig(32, 64, 1, 2, 1, 16, vocab_size=576, rope_axes_dim=(4, 2, 2), action_gen=True, action_dim=64)
    rows = [
        row._replace(causal=replace(row.causal, chunk_size=1, window_frames=2, sink_frames=0), size=(32, 32))
        for row in (gpu_episodes.ROWS[1], gpu_episodes.ROWS[2]._replace(has_graphs=False))
    ]
    policy = gpu_episodes.ROWS[3]
    rows.append(policy._replace(fields=policy.fields | {"action_canvas": "size", "height": 32, "width": 32}))
    job = gpu_episodes.Job(config, THIN_VAE | {"dim_mult": [1] * 4}, rows, timed_chunks=1, compared_rows=4)
    with mock.patch.object(gpu_episodes, "Job", lambda: job), mock.patch.object(gpu_check, "EPISODE_SECONDS", 1e4):
        return [(line.strip(), seen.replays) for line in gpu_check.episodes(GPU, float("inf"))]


def test_gpu_check_compares_tiny_sim_and_times_each_causal_layout(on_gpu):
    lines, replays = zip(*on_gpu(run_episodes), strict=True)
    assert float(re.fullmatch(r"ok +tiny-sim is (\S+) from .*", lines[0])[1]) < 1e-4
    for name, line in zip(("Sim-Bimanual, FP8 1/1", "Sim-Transfer, BF16"), lines[2:4], strict=True):
        assert re.fullmatch(rf"{name}( +[\d.]+){{3}}", line)
    assert re.fullmatch(r"Policy-DROID, FP8 0/0, 2 steps +\d+ ms a chunk", lines[4])
    assert replays[1] < replays[2] == replays[3] < replays[4]
