import gc
import weakref
from dataclasses import replace

import oracle
import pytest
import torch
from helpers import ALL_A16, SMALL
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.meta_trace import GPUS, META, LiveBytes, empty_vae, plan_and_trace
from cosmos3 import Cosmos3Pipeline, Cosmos3Warning, InputError
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.model.graphs import Buffers
from cosmos3.pipelines import loop
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.resolve import resolve
from cosmos3.quant.formats import Format
from cosmos3.request.sources import parse_source
from cosmos3.runtime import codecs
from cosmos3.runtime.placement import Placement, parse_bytes
from cosmos3.runtime.residency import Blocks
from cosmos3.tools.doctor.published import NANO, WAN_VAE, write_configs


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    write_configs(root := tmp_path_factory.mktemp("nano"), NANO, Format.FP8, WAN_VAE)
    return open_checkpoint(locate(root))


def arranged(monkeypatch, **changes):
    monkeypatch.setattr(loop, "plan_memory", lambda *args: replace(plan_memory(*args), **changes))


@pytest.mark.parametrize("gpu", GPUS)
def test_the_real_code_traced_at_720p_fits_the_gpu(gpu):
    plan, traced = plan_and_trace(*GPUS[gpu])
    assert traced <= parse_bytes(GPUS[gpu][2])
    assert plan.peak_bytes == pytest.approx(traced, rel=0.15)
    assert plan.peak_bytes >= traced


@pytest.mark.parametrize("latents", [1, 3])
def test_the_vae_is_planned_a_little_above_its_trace(nano, latents):
    request = resolve(parse_source({"num_frames": 4 * latents - 3, "resolution": "720"}, "test"), "files", nano.profile)
    need = Footprint(nano, Placement.choose("cuda:99", None, "80GB"), request, 0)
    with META:
        codec = codecs.VideoCodec(empty_vae(WAN_VAE))
    with torch.no_grad(), LiveBytes() as live:
        live.sizes |= {id(weight.untyped_storage()): 0 for weight in codec.vae.parameters()}
        for _ in codec.decode(torch.empty(1, 48, latents, *need.latent_grid[1:], device=META)):
            pass
    assert 1.05 < need.decoding(None) / live.peak < 1.2


def test_the_buffers_of_cuda_graphs_are_planned(nano):
    request = resolve(parse_source({}, "test"), "files", nano.profile)
    graphed, compiled = (Footprint(nano, Placement.choose("cuda:99", compile=c), request, 0) for c in (False, True))
    x, angles = torch.empty(1, 4096, dtype=torch.bfloat16, device=META), torch.empty(1, 64, device=META)
    assert graphed.always - compiled.always == sum(y.nbytes for y in Buffers.of(NANO, x, (angles, angles)))


@given(st.integers(1, 100), st.sampled_from(["256", "480", "720"]), st.sampled_from([1, 93, 189]))
def test_a_plan_fits_or_names_a_budget_that_does(nano, gigabytes, tier, frames):
    request = resolve(parse_source({"resolution": tier, "num_frames": frames}, "test"), "files", nano.profile)

    def plan(budget):
        return plan_memory(nano, Placement.choose("cuda:99", None, budget), request)

    try:
        tight = plan(f"{gigabytes}GB")
    except InputError as error:
        enough = str(error).split("max_memory ")[1].split(";")[0]
        assert gigabytes * 10**9 < parse_bytes(enough) >= plan(enough).peak_bytes
    else:
        assert tight.peak_bytes <= gigabytes * 10**9
        assert tight.vae_tile is None or gigabytes < 16


def test_a_dry_run_plans_for_another_gpu_from_configs_alone(nano, cli):
    command = (
        "generate",
        "--model",
        nano.source.root,
        "--prompt",
        "a",
        "--dry-run",
        "--device",
        "cuda",
        "--max-memory",
    )
    (large,), (small,) = cli(*command, "80GB").lines, cli(*command, "12GB").lines
    assert small["peak_bytes"] <= 12e9 < large["peak_bytes"]
    assert [plan["run"]["memory_plan"]["reasoner_stays"] for plan in (large, small)] == [True, False]
    refused = cli(*command, "2GB")
    assert (refused.code, "It would fit max_memory" in refused.err) == (2, True)


def test_streaming_changes_nothing_and_chunks_almost_nothing(checkpoints, monkeypatch):
    pipe = Cosmos3Pipeline.from_pretrained(checkpoints("b") / "nvfp4-mixed", enable_safety_checker=False)
    call = oracle.CASES["sound"]
    mixed, a16 = oracle.generate(pipe, **call), oracle.generate(pipe, **call, additional_config=ALL_A16)
    arranged(monkeypatch, reasoner_stays=False, blocks_preparing=0, blocks_denoising=1, blocks_decoding=0)
    assert torch.equal(oracle.generate(pipe, **call).video, mixed.video)
    assert not any(blocks._resident for blocks in pipe.engine.model.blocks.values())
    arranged(monkeypatch, chunk_rows=5)
    assert oracle.relative_l2(oracle.generate(pipe, **call, additional_config=ALL_A16).latents, a16.latents) < 1e-4


def test_a_streamed_block_is_dropped_after_use():
    alive = weakref.WeakSet()

    def load(_):
        alive.add(block := torch.nn.Identity())
        return block

    blocks, most = Blocks(12, load, torch.device("cpu"), locate("tiny-world")), 0
    blocks.keep(2)
    for _block in blocks:
        most = max(most, len(alive))
    del _block
    gc.collect()
    assert (most <= 2 + 3, len(alive)) == (True, 2)


def test_a_vae_widened_layer_by_layer_gives_the_same_frames(checkpoints, load, monkeypatch):
    expected = oracle.generate(load(checkpoints() / "dense"), **oracle.CASES["i2v"]).video
    monkeypatch.setattr(codecs, "LARGE_WEIGHT", 2000)
    pipe = Cosmos3Pipeline.from_pretrained(checkpoints() / "dense", enable_safety_checker=False)
    assert {weight.dtype for weight in pipe.engine.model.video.vae.parameters() if weight.numel() > 2000} == {
        torch.bfloat16
    }
    assert torch.equal(oracle.generate(pipe, **oracle.CASES["i2v"]).video, expected)


@given(st.integers(1, 90), st.integers(8, 32))
def test_tile_weights_sum_to_one(length, tile):
    total = torch.zeros(2 * length)
    for start, weight in codecs._tiles(length, tile, 2):
        total[2 * start : 2 * start + len(weight)] += weight
    torch.testing.assert_close(total, torch.ones_like(total))


def test_tiles_are_close_to_whole_frames_and_announced(load, monkeypatch):
    pipe, call = load("tiny-world"), SMALL | {"height": 128, "width": 144, "seed": 0, "output_type": "pt"}
    whole = pipe("A red ball falls.", **call).video
    arranged(monkeypatch, vae_tile=12)
    with pytest.warns(Cosmos3Warning, match="tiles"):
        tiled = pipe("A red ball falls.", **call)
    assert 0 < (tiled.video - whole).abs().mean() < 0.01
    assert tiled.record["run"]["memory_plan"]["vae_tile"] == 12


@pytest.mark.parametrize(("text", "size"), [("4GB", 4e9), ("1.5 gib", 1.5 * 2**30), (1000, 1000), ("512M", 512e6)])
def test_sizes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["lots", "-1GB", "0", "4 parsecs", "9" * 400])
def test_bad_sizes(text):
    with pytest.raises(InputError, match="max_memory"):
        parse_bytes(text)
