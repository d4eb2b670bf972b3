"""The same request gives the same clip, whatever the server's cache holds."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine_rig import Rig, load_model, serving

from cosmos3.quant.precision import A16
from tests.engine.test_engine import LONG_PROMPT, by_the_plain_loop

# A CPU sums otherwise when a matmul has only a few rows, as it has if a prompt ends just past a cached block.
PROMPTS = [LONG_PROMPT[:20], LONG_PROMPT[:62]]
NEGATIVE = "blurry, dark and shaking " * 20 + "a"


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_server_repeats_its_clip(checkpoints, tmp_path, prompt):
    data = {"prompt": prompt, "size": "64x64", "num_frames": "9", "num_inference_steps": "8", "seed": "0"}
    with serving(checkpoints() / "fp8", tmp_path) as server:
        first, second = (server.http.post("/v1/videos/sync", data=data) for _ in range(2))
        assert first.status_code == 200 and server.engine.stats()["prompt_tokens_cached_total"] > 0
    assert first.content == second.content


@pytest.mark.parametrize(("variant", "shape"), [("fp8", "a"), ("dense", "edge")])
@pytest.mark.parametrize("negative", ["", NEGATIVE], ids=["short", "long"])
def test_nothing_that_came_before_changes_a_clip(checkpoints, variant, shape, negative):
    rig = Rig(load_model(checkpoints(shape) / variant))

    def clip(prompt=PROMPTS[1]):
        return rig.finish(rig.media(prompt, negative_prompt=negative, num_inference_steps=2))[0].content

    first = clip()
    assert negative or np.array_equal(first, by_the_plain_loop(rig, "0")[0].latents)
    assert np.array_equal(clip(), first)
    rig.cache.pool.forget()
    clip(LONG_PROMPT)  # Its start and its negative prompt are the same.
    assert np.array_equal(clip(), first)
    pool = rig.cache.pool
    pool.grow(table := pool.open((), most := pool.count - pool.idle // 2), most)  # Evicts half of what is cached.
    pool.close(table)
    assert np.array_equal(clip(), first)
    rig.cache.pool.forget()
    table = pool.open((), pool.count)  # As if chats held all of it.
    assert np.array_equal(clip(), first)


def test_a_repeat_and_a_long_negative_prompt_are_read_once(checkpoints):
    rig = Rig(load_model(checkpoints() / "dense"))
    negative, hits = [*range(1, 100)] * 3, []
    for prompts in ([[1, 2], negative], [[3], negative], [[3], negative], [[3], [4]], [[3], [4]], [[3, 4]]):
        before = rig.cache.cached_tokens
        with torch.no_grad():
            rig.cache.read(prompts, A16, None)
        hits.append(rig.cache.cached_tokens - before)
    assert hits == [0, 297, 298, 0, 2, 0] and rig.is_empty


@torch.no_grad()
def test_a_long_prompt_after_a_short_one_with_its_start_builds_no_mask(checkpoints, monkeypatch):
    cache, attend, masks = Rig(load_model(checkpoints() / "dense")).cache, F.scaled_dot_product_attention, []

    def watched(q, k, v, attn_mask=None, *args, **options):
        masks.append(attn_mask)
        return attend(q, k, v, attn_mask, *args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    for count in (20, 500):
        cache.read([[5, 6] * count], A16, None)
    assert masks and [mask.shape for mask in masks if mask is not None] == []
