"""One clip on several gloo ranks, against the same clip in one process."""

import gc
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import oracle
import psutil
import pytest
import torch
from helpers import ALL_A16, ROOT, SMALL, SMALL_FLAGS, decode, policy
from oracle import CASES, frames, relative_l2
from ranks import PATIENCE, World, pipeline
from safetensors.torch import save_file

from benchmarks.scaling import Clip, report
from cosmos3 import Cosmos3Pipeline, GenerationError, InputError
from cosmos3.checkpoint.names import TOWERS, stored_name
from cosmos3.checkpoint.source import Source
from cosmos3.cli import main
from cosmos3.model.reasoner import PromptKV
from cosmos3.parallel.layout import Layout
from cosmos3.parallel.workers import Group, WorkerGroup
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.resolve import resolve
from cosmos3.request.sources import parse_source

SCHEMES = ("guidance=2", "sequence=2", "tensor=2", "pipeline=2")
SHORT = {"num_inference_steps": 3}
T2V = CASES["t2v"] | SHORT
CALLS = {
    "sound": CASES["sound"] | SHORT,
    "one odd branch": CASES["policy"] | SHORT | {"guidance_scale": 1.0},
    "one token": T2V | {"num_frames": 1, "height": 32, "width": 32, "guidance_scale": 1.0},
    "three branches": T2V
    | {"control_videos": {"edge": frames(9, 48, 80), "depth": frames(9, 48, 80, 1.0)}, "control_guidance": 1.5},
}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with World(2, tmp_path_factory.mktemp("two")) as world:
        yield world


@pytest.fixture(scope="module")
def variants(checkpoints, tmp_path_factory):
    """Clipped input scales make a wrong native step show."""
    int8 = tmp_path_factory.mktemp("int8") / "int8"
    assert main(["quantize", str(checkpoints() / "dense"), str(int8), "--format", "int8"]) == 0
    return {"dense": checkpoints() / "dense", "int8": int8} | {
        name: checkpoints("a", 0.1) / name for name in ("fp8", "nvfp4", "nvfp4-mixed")
    }


@pytest.fixture(scope="module")
def compare(load, record_testsuite_property):
    """The results of the ranks and of one process."""
    alone = {}

    def both(world, path, scheme, call, quantization=None):
        options = {"quantization": quantization} if quantization else {}
        if (key := (path, repr(call), quantization)) not in alone:
            alone[key] = oracle.generate(load(path, **options), **call)
        ours = world.call(generate, path, scheme, call, options)
        record_testsuite_property(os.environ["PYTEST_CURRENT_TEST"], relative_l2(ours.latents, alone[key].latents))
        return ours, alone[key]

    return both


def generate(path, scheme, call, options=None):
    return oracle.generate(pipeline(path, scheme, **options or {}), **call)


def assert_same(ours, alone):
    for name in ("latents", "video", "sound", "action"):
        if getattr(alone, name) is not None:
            assert relative_l2(getattr(ours, name), getattr(alone, name)) < 1e-4


def write_adapter(file, config):
    rng, tensors = torch.Generator().manual_seed(0), {}
    shapes = {"proj_out": (config.hidden_size, config.patch_dim)} | {
        stored_name(tower, index, f"{group}.{name}"): shape
        for tower in TOWERS
        for index in range(config.num_hidden_layers)
        for group, linears in config.linear_shapes.items()
        for name, shape in linears.items()
    }
    for name, (inputs, outputs) in shapes.items():
        tensors[f"{name}.lora_A.weight"] = torch.randn(4, inputs, generator=rng) / inputs**0.5
        tensors[f"{name}.lora_B.weight"] = torch.randn(outputs, 4, generator=rng) / 8
    save_file(tensors, file)
    return file


@pytest.mark.parametrize("case", CALLS)
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.filterwarnings("ignore::cosmos3.Cosmos3Warning")
def test_dense_matches_one_process(two, compare, variants, scheme, case):
    assert_same(*compare(two, variants["dense"], scheme, CALLS[case]))


@pytest.mark.parametrize("scheme", ["sequence=2", "pipeline=2"])
def test_heads_blocks_and_tokens_that_do_not_divide(two, compare, checkpoints, scheme):
    """Three key/value heads, three blocks, and nine tokens."""
    call = T2V | {"height": 32, "guidance_scale": 1.0}
    assert_same(*compare(two, checkpoints("b") / "dense", scheme, call))


@pytest.mark.parametrize("variant", ["fp8", "nvfp4", "nvfp4-mixed", "int8"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_matches_one_process(two, compare, variants, scheme, variant):
    a16, a16_alone = compare(two, variants[variant], scheme, T2V | {"additional_config": ALL_A16})
    assert_same(a16, a16_alone)
    # One flipped rounding spreads, so native steps are judged against what going native changes at all.
    native = {"additional_config": policy(1, 0), "guidance_rounding": "separate" if "guidance" in scheme else "paired"}
    ours, alone = compare(two, variants[variant], scheme, T2V | native)
    assert relative_l2(ours.steps[0], alone.steps[0]) < 1e-5
    assert relative_l2(ours.steps[1], alone.steps[1]) < relative_l2(a16_alone.steps[1], alone.steps[1]) / 5
    assert relative_l2(ours.latents, alone.latents) < (0.014 if "nvfp4" in variant else 0.003)


@pytest.mark.parametrize("scheme", ["tensor=2", "pipeline=2"])
def test_ranks_quantize_at_load_as_one_process_does(two, compare, load, variants, scheme):
    call = T2V | {"additional_config": policy(0, 0), "num_inference_steps": 1}
    ours, alone = compare(two, variants["dense"], scheme, call, "fp8")
    a16 = oracle.generate(load(variants["dense"], quantization="fp8"), **call | {"additional_config": ALL_A16})
    assert relative_l2(ours.latents, alone.latents) < relative_l2(a16.latents, alone.latents) / 5


@pytest.mark.parametrize("scheme", ["sequence=2", "tensor=2", "pipeline=2"])
def test_three_paired_branches_stay_together(two, compare, variants, scheme):
    call = CALLS["three branches"] | {"additional_config": policy(0, 0), "num_inference_steps": 1}
    ours, alone = compare(two, variants["int8"], scheme, call | {"guidance_rounding": "paired"})
    separate, _ = compare(two, variants["int8"], scheme, call | {"guidance_rounding": "separate"})
    assert relative_l2(ours.latents, alone.latents) < relative_l2(separate.latents, alone.latents) / 5


@pytest.mark.parametrize("variant", ["dense", "fp8", "int8"])
@pytest.mark.parametrize("scheme", ["tensor=2", "pipeline=2"])
def test_an_adapter_is_cut_with_the_weights(two, compare, load, variants, tmp_path_factory, scheme, variant):
    path = variants[variant]
    file = write_adapter(tmp_path_factory.mktemp("lora") / "all.safetensors", load(path).engine.model.config)
    call = T2V | ({} if variant == "dense" else {"additional_config": policy(1, 0)})
    ours, alone = compare(two, path, scheme, call | {"lora_path": file})
    assert relative_l2(ours.latents, alone.latents) < (1e-4 if variant == "dense" else 0.003)
    assert relative_l2(ours.latents, oracle.generate(load(path), **call).latents) > 0.05


def test_schemes_combine_on_four_ranks(compare, variants, tmp_path):
    """A stage must also find its own blocks among the pinned ones, and 8-bit attention its whole keys."""
    tuned = {"format_version": 1, "num_steps": 3, "a16_steps": [0], "pinned_layers": ["layers.1.up", "layers.0.qkv"]}
    native = T2V | {"additional_config": {"cosmos3_tuned_precision": tuned}, "attention_8bit": True}
    with World(4, tmp_path) as world:
        for scheme in ("guidance=2,pipeline=2", "sequence=2,tensor=2", "sequence=4"):
            assert_same(*compare(world, variants["dense"], scheme, CALLS["three branches"]))
        ours, alone = compare(world, variants["fp8"], "pipeline=2,sequence=2", native)
    assert relative_l2(ours.latents, alone.latents) < 0.003


def unseeded_in_threads(path, call):
    pipe = pipeline(path, "sequence=2")
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda text: pipe(text, **call), ["A cup.", "A red ball."]))


def test_rank_0_decides_seeds_and_cached_steps_for_any_thread(two, load, variants):
    call = SMALL | {"sea_cache": 10, "output_type": "latent"}
    for ours in two.call(unseeded_in_threads, variants["dense"], call):
        alone = load(variants["dense"])(ours.record["prompt"], seed=ours.record["seed"], **call)
        assert "cached" in ours.precision_trace
        assert ours.precision_trace == alone.precision_trace
        assert relative_l2(ours.video, alone.video) < 1e-4


def _held(workers, generator):
    storages = [x.untyped_storage() for block in generator.blocks._resident.values() for x in block.buffers()]
    prompts = sum(type(x) is PromptKV for x in gc.get_objects())
    return workers.hosts.collect((sum(storage.nbytes() for storage in storages), prompts))


def held_and_planned(path, scheme):
    (pipe := pipeline(path, scheme))("A cup.", **SMALL | SHORT)
    model, workers = pipe.engine.model, WorkerGroup.current
    request = resolve(parse_source(SMALL, "the test"), "python", model.checkpoint.profile)
    planned = sum(Footprint(model.checkpoint, model.placement, request, 0).blocks("generator"))
    return workers.run(_held, workers, model.generator), planned


@pytest.mark.parametrize("scheme", ["tensor=2", "pipeline=2"])
def test_a_rank_holds_what_was_planned_and_no_old_prompts(two, load, variants, scheme):
    whole = sum(x.nbytes for block in load(variants["fp8"]).engine.model.blocks["generator"] for x in block.buffers())
    ranks, planned = two.call(held_and_planned, variants["fp8"], scheme)
    assert planned == pytest.approx(whole / 2, rel=0.05)
    assert ranks == [(pytest.approx(planned, rel=0.05), 0)] * 2


def _edit_digest(workers, digest):
    if workers.rank:
        Source.digest = digest


def load_beside_other_weights(path):
    WorkerGroup.current.run(_edit_digest, WorkerGroup.current, "another")
    pipeline(path, "guidance=2")


def test_ranks_with_different_checkpoints_are_refused(variants, tmp_path):
    with World(2, tmp_path) as world, pytest.raises(InputError, match="checkpoint in .* is another on rank 1"):
        world.call(load_beside_other_weights, variants["dense"])


def sent_by_rank_0(path, scheme, call):
    """Of an exchange among two, half leaves the rank. A sum sends as much as it is given."""
    sizes, exchange, add = [], Group.exchange, Group.sum
    with (
        patch.object(Group, "exchange", lambda g, x, *rest: sizes.append(x.nbytes / 2) or exchange(g, x, *rest)),
        patch.object(Group, "sum", lambda g, x: sizes.append(x.nbytes) or add(g, x)),
    ):
        pipeline(path, scheme)(**call)
    return sum(sizes)


@pytest.mark.parametrize("axis", ["sequence", "tensor"])
def test_the_projection_counts_the_bytes_that_blocks_send(two, load, variants, axis):
    call = CASES["t2i"] | {"num_inference_steps": 1, "guidance_scale": 1.0}
    clip = Clip(load(variants["dense"]).engine.model.config, tokens=6, itemsize=4)
    gathered = 3 * clip.config.hidden_size * 4 * (axis == "sequence")  # After the blocks.
    sent = two.call(sent_by_rank_0, variants["dense"], f"{axis}=2", call)
    assert sent + gathered == clip.sent(Layout(**{axis: 2}))[axis]


def test_the_manual_shows_the_projection_as_computed():
    assert report() in (ROOT / "docs" / "benchmarks.md").read_text()


def _signal_rank(workers, rank, number):
    if workers.rank == rank:
        os.kill(os.getpid(), number)


def lose_a_rank(path, rank, number):
    def after_step(*_):
        WorkerGroup.current.run(_signal_rank, WorkerGroup.current, rank, number)

    pipeline(path, "sequence=2,timeout=5")("A cup.", **SMALL, callback_on_step_end=after_step)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_follower_is_an_error_and_so_is_the_next_call(variants, tmp_path, number):
    with World(2, tmp_path, timeout=5) as world:
        with pytest.raises(GenerationError, match="rank has died or did not answer"):
            world.call(lose_a_rank, variants["dense"], 1, number)
        if number == signal.SIGKILL:  # It was the signal, and not a slow start, that rank 0 noticed.
            world.processes[1].join(PATIENCE)
            assert world.processes[1].exitcode == -number
        else:
            assert psutil.Process(world.processes[1].pid).status() == psutil.STATUS_STOPPED
        with pytest.raises(GenerationError, match="stopped at an earlier error"):
            world.call(generate, variants["dense"], "sequence=2,timeout=5", T2V)


def everyone(workers):
    return workers.hosts.collect(workers.rank)


def idle_then_call(seconds):
    threading.Event().wait(seconds)
    return WorkerGroup.current.run(everyone, WorkerGroup.current)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_followers_tell_an_idle_rank_0_from_a_lost_one(tmp_path, number):
    with World(2, tmp_path, timeout=3) as world:
        assert world.call(idle_then_call, 4) == [0, 1]
        os.kill(world.processes[0].pid, number)
        with pytest.raises(GenerationError, match="rank has died or did not answer"):
            world.outcome(1)


def test_generate_under_torchrun_writes_once(cli, variants, tmp_path):
    flags = ["generate", "--model", variants["dense"], "--prompt", "A cup.", *SMALL_FLAGS, "--no-guardrails"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address, "-m", "cosmos3"]
    command = list(map(str, [*launcher, *flags, "--parallel", "sequence=2", "-o", "two.mp4"]))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (0, "two.mp4\n"), done.stderr
    assert json.loads((tmp_path / "two.json").read_text())["run"]["parallel"] == "sequence=2"
    assert cli("generate", "-i", "two.json", "-o", "one.mp4").code == 0
    assert np.abs(decode(tmp_path / "two.mp4").astype(int) - decode(tmp_path / "one.mp4")).mean() < 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["sequense=2"], "Did you mean 'sequence'"),
        (["tensor"], "tensor is ''"),
        (["tensor=0"], "whole number from 1"),
        (["tensor=2,tensor=4"], "twice"),
        (["sequence=2"], "torchrun --nproc-per-node 2"),
        (["sequence=2", "--compile"], "compile and parallel"),
        (["tensor=4", "--dry-run"], "2 key/value heads.*Use 1 or 2"),
        (["sequence=3", "--dry-run"], "4 heads. Use 1 or 2 or 4"),
        (["tensor=2,sequence=4", "--dry-run"], "sequence=4 does not suit"),
        (["pipeline=3", "--dry-run"], "has 2 blocks"),
    ],
)
def test_a_bad_layout_is_refused(cli, variants, flags, message):
    done = cli("generate", "--model", variants["dense"], "--prompt", "A cup.", "--parallel", *flags)
    assert done.code == 2
    assert re.search(message, done.err)


def test_python_refuses_a_layout_without_its_ranks(variants):
    with pytest.raises(InputError, match="takes 4 processes, not 1"):
        Cosmos3Pipeline.from_pretrained(variants["dense"], parallel={"guidance": 2, "tensor": 2})


@pytest.mark.parametrize("scheme", ["sequence=2", "tensor=2"])
def test_sparse_attention_keeps_the_same_blocks_on_every_rank(two, compare, variants, scheme):
    call = T2V | {"height": 512, "width": 512, "num_frames": 33, "num_inference_steps": 1, "guidance_scale": 1.0}
    call["output_type"] = "latent"  # So many frames are slow to decode.
    ours, alone = compare(two, variants["dense"], scheme, call | {"sparse_attention": True})
    dense, _ = compare(two, variants["dense"], scheme, call)
    assert relative_l2(ours.latents, alone.latents) < relative_l2(ours.latents, dense.latents) / 10
