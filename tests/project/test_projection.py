"""The projection's counts against formulas, and the figures in the docs against the projection."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.operations import Rates, counted, flops, only, seconds
from benchmarks.projection import PROMPT_TOKENS, Projection, headline, report
from benchmarks.random_checkpoint import NANO, WAN_VAE
from cosmos3.quant.formats import Format

WIDTH, MLP, LAYERS, HEADS, KV_HEADS, HEAD = 4096, 12288, 36, 32, 8, 128
TOKENS = 48 * 23 * 40
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def projection():
    return Projection(NANO, WAN_VAE)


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


def test_paired_rounding_adds_no_arithmetic_and_under_a_second(projection):
    paired, separate = (projection.clip({"format": Format.FP8, "guidance_rounding": x}) for x in ("paired", "separate"))
    assert flops(paired.rest) == flops(separate.rest)
    assert 0 < paired.seconds(Rates()) - separate.seconds(Rates()) < 1


def test_the_docs_show_the_projection_as_computed(projection):
    """If this fails, paste the output of `python -m benchmarks.projection`."""
    section = (ROOT / "docs/benchmarks.md").read_text().split("## A 720p clip on an H100")[1].split("\n## ")[0]
    for part in report(projection, Rates()):
        assert part in section
        section = section.replace(part, "")
    assert not re.search(r"\d s\b|\|", section), "Only the report may give seconds or tables here."
    readme = (ROOT / "README.md").read_text()
    assert re.findall(r"\| ([^|]+) \| projected \|", readme) == [headline(projection, Rates())]
