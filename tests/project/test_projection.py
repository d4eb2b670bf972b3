"""The projection's counts against formulas, on a small model."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.operations import Rates, counted, flops, only, seconds
from benchmarks.projection import LEVERS, PROMPT_TOKENS, Projection, report
from benchmarks.random_checkpoint import NANO, THIN_VAE
from cosmos3.quant.formats import Format

WIDTH, MLP, LAYERS, HEADS, KV_HEADS, HEAD = 256, 384, 3, 4, 2, 128
TOKENS = 48 * 23 * 40


@pytest.fixture(scope="module")
def projection():
    shape = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_hidden_layers": LAYERS}
    return Projection(replace(NANO, **shape, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS), THIN_VAE)


def test_an_operation_takes_the_longest_of_its_arithmetic_its_traffic_and_a_launch():
    x, weight = torch.empty(8, 16, device="meta"), torch.empty(4, 16, device="meta")
    count, free = counted(lambda: F.linear(x, weight)), Rates(matmul=math.inf, memory=math.inf, launch=0)
    costs = [seconds(count, replace(free, **{rate: 1})) for rate in ("matmul", "memory", "launch")]
    assert costs == [2 * 8 * 16 * 4, 4 * (8 * 16 + 4 * 16 + 8 * 4), 1]


@pytest.mark.parametrize(("budget", "passes"), [(1.0, 70), (0.4, 28)])
def test_attention_is_counted_for_each_pass_that_runs(projection, budget, passes):
    clip = projection.clip({"pass_budget": budget})
    expected = passes * LAYERS * 4 * TOKENS * (TOKENS + PROMPT_TOKENS) * HEADS * HEAD
    assert (clip.passes, sum(map(flops, clip.attention.values()))) == (passes, expected)


def test_only_native_steps_multiply_in_fp8(projection):
    weights = WIDTH * (2 * (HEADS + KV_HEADS) * HEAD + 3 * MLP)
    counted_flops = flops(only("fp8_matmul", projection.clip({"format": Format.FP8}).rest))
    assert counted_flops == 2 * (35 - 3 - 3) * LAYERS * 2 * TOKENS * weights


def test_sparse_attention_saves_time_but_not_in_every_step(projection):
    dense, sparse = (projection.clip({"sparse_attention": on}).parts(Rates(kept_blocks=0))[0] for on in (False, True))
    assert 0.1 * dense < sparse < 0.45 * dense


def test_the_report_has_a_row_for_each_lever(projection):
    text = "\n".join(report(projection, Rates()))
    assert all(f"| {name} | " in text for name in LEVERS)
