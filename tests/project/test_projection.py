"""The projection's counts against formulas, and the figures in the docs against the projection."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks import projection
from benchmarks.projection import FP8
from cosmos3.quant.cards import CARDS
from cosmos3.tools.doctor import ACCURACY
from cosmos3.tools.doctor.projection import PROMPT_TOKENS, Rates, counted, only, seconds

WIDTH, MLP, LAYERS, HEADS, KV_HEADS, HEAD = 4096, 12288, 36, 32, 8, 128
TOKENS = 48 * 23 * 40
ROOT = Path(__file__).parents[2]


def flops(count):
    return sum(times * operation.flops for operation, times in count.items())


def test_an_operation_takes_the_longest_of_its_arithmetic_its_traffic_and_a_launch():
    x, weight = torch.empty(8, 16, device="meta"), torch.empty(4, 16, device="meta")
    count, free = counted(lambda: F.linear(x, weight)), Rates(matmul=math.inf, memory=math.inf, launch=0)
    costs = [seconds(count, replace(free, **{rate: 1})) for rate in ("matmul", "memory", "launch")]
    assert costs == [2 * 8 * 16 * 4, 4 * (8 * 16 + 4 * 16 + 8 * 4), 1]


@pytest.mark.parametrize(("budget", "passes"), [(1.0, 70), (0.4, 28)])
def test_attention_is_counted_for_each_pass_that_runs(budget, passes):
    clip = projection.clip({"pass_budget": budget})
    expected = passes * LAYERS * 4 * TOKENS * (TOKENS + PROMPT_TOKENS) * HEADS * HEAD
    assert (clip.passes, sum(map(flops, clip.attention.values()))) == (passes, expected)


def test_only_native_steps_multiply_in_fp8():
    weights = WIDTH * (2 * (HEADS + KV_HEADS) * HEAD + 3 * MLP)
    counted_flops = flops(only("fp8_matmul", projection.clip(FP8).rest))
    assert counted_flops == 2 * (35 - 3 - 3) * LAYERS * 2 * TOKENS * weights


def test_sparse_attention_saves_time_but_not_in_every_step():
    dense, sparse = (projection.clip({"sparse_attention": on}).parts(Rates(kept_blocks=0))[0] for on in (False, True))
    assert 0.1 * dense < sparse < 0.45 * dense


def test_paired_rounding_adds_no_arithmetic_and_under_a_second():
    paired, separate = (projection.clip(FP8 | {"guidance_rounding": x}) for x in ("paired", "separate"))
    assert flops(only("fp8_matmul", paired.rest)) == flops(only("fp8_matmul", separate.rest))
    assert flops(paired.rest) <= flops(separate.rest)  # A pair embeds its timestep once.
    assert 0 < paired.seconds(Rates()) - separate.seconds(Rates()) < 1


def test_streamed_blocks_cost_time_only_where_the_copy_is_slower_than_the_block():
    rates = Rates.of(CARDS["rtx4070"])
    image = projection.clip({"card": "rtx4070", "resolution": "256", "num_frames": 1})
    clip = projection.clip({"card": "rtx4070", "resolution": "480"})
    assert image.seconds(rates) >= image.streamed_bytes / rates.link > 2 * image.seconds(replace(rates, link=math.inf))
    assert clip.streamed_bytes > 0
    assert clip.seconds(rates) < 1.01 * clip.seconds(replace(rates, link=math.inf))


def test_it_is_within_a_fifth_of_published_times_that_no_rate_was_fitted_to():
    close = [card for (_, card, _), (ours, theirs) in projection.errors().items() if abs(ours / theirs - 1) <= 0.2]
    unfitted = [card for card in close if card != "h100"]
    assert len(unfitted) >= 5 and len(set(unfitted)) >= 3


def test_the_docs_and_doctor_show_the_projection_as_computed():
    """If this fails, paste the output of `python -m benchmarks.projection`."""
    page = (ROOT / "docs/benchmarks.md").read_text()
    section = " ".join(page.split("## Projected times")[1].split("\n## ")[0].split())
    for part in (" ".join(part.split()) for part in projection.report()):
        assert part in section
        section = section.replace(part, "")
    assert not re.search(r"\d m?s\b|\|", section), "Only the report may give seconds or tables here."
    assert projection.accuracy() in ACCURACY
    readme = (ROOT / "README.md").read_text()
    assert re.findall(r"\| ([^|]+) \|[^|]+\| projected \|", readme) == [projection.headline()]
