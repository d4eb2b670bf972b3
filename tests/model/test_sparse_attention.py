"""Sparse and 8-bit attention against comfy-kitchen's reference and SDPA, and the lists that a GPU's kernel reads."""

import comfy_kitchen
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.attention import sol
from benchmarks.meta_trace import LiveBytes
from cosmos3.errors import Cosmos3Warning
from cosmos3.model.attention import sparse
from cosmos3.model.attention.backends import _with_exact_prompt, dense_attention
from cosmos3.model.attention.branch import BlockAttention, BranchContext, attend_branch
from cosmos3.model.attention.dense import attention, attention_with_lse
from cosmos3.model.attention.kv_cache import KV, BlockBuffer, BlockHistory, FrameKV
from cosmos3.model.attention.sparse import sparse_attention_

DENSE, SPARSE = (BlockAttention("sdpa", False, is_sparse) for is_sparse in (False, True))


def clip(queries, prompt, heads=4, kv_heads=2, head_dim=128):
    """Nearby tokens are alike, as in a video, and all keys share an offset."""
    rng = torch.Generator().manual_seed(0)

    def tokens(count, heads):
        scenes = torch.randn(count // 50 + 1, heads, head_dim, generator=rng).repeat_interleave(50, 0)
        return scenes[:count] + torch.randn(count, heads, head_dim, generator=rng)

    return tokens(queries, heads), tokens(prompt + queries, kv_heads) + 2, tokens(prompt + queries, kv_heads)


def like_the_video(k, exact):
    """The reference takes the mean and spread of all blocks. Give the first `exact` keys' blocks those of the rest."""
    blocks, count = k.split(64), -(-exact // 64)
    own, others = torch.stack([block.mean(0) for block in blocks]).split([count, len(blocks) - count])
    wanted = (own - own.mean(0)) / own.std(0, correction=0) * others.std(0, correction=0) + others.mean(0)
    for block, shift in zip(blocks, wanted - own, strict=False):
        block += shift


def reference(q, k, v, given=0):
    prompt = len(k) - len(q)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1)[None] for x in (k, v))
    sinks = {"sink_blocks": [0, -(-(prompt + given) // 64)], "sink_q": [0, -(-given // 64)]}
    return comfy_kitchen.sol_attn(q[None], k, v, q_offset=prompt, **sinks)[0]


def error(value, expected):
    return float((value.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("queries", "prompt", "given", "heads", "kv_heads"),
    [(1024, 0, 0, 1, 1), (960, 128, 0, 4, 1), (1001, 77, 0, 4, 2), (900, 130, 150, 10, 5)],
)
def test_it_equals_the_reference(queries, prompt, given, heads, kv_heads):
    q, k, v = clip(queries, prompt, heads, kv_heads)
    if prompt:
        like_the_video(k, prompt + given)
    expected = reference(q, k, v, given)
    assert error(expected, attention(q, k, v)) > 0.05
    torch.testing.assert_close(sparse_attention_(q, k, v, [range(given)]), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_only_round(dtype):
    q, k, v = clip(700, 70)
    like_the_video(k, 70)
    q, k, v = (x.to(dtype) for x in (q, k, v))
    expected = reference(q.float(), k.float(), v.float())
    result = sparse_attention_(q, k, v)
    assert result.dtype == dtype and error(result, expected) < 0.01


@given(st.integers(1, 600), st.integers(0, 200), st.sampled_from([(1, 1), (4, 2), (6, 6)]))
def test_keeping_every_block_is_sdpa(queries, prompt, heads):
    q, k, v = clip(queries, prompt, *heads, head_dim=16)
    expected = attention(q, k, v)
    torch.testing.assert_close(sparse_attention_(q, k, v, tau=-torch.inf), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("weights", [(), (1.0,), (0.25, 0.75)])
def test_the_prompt_and_given_tokens_are_exact_as_keys_and_as_queries(weights):
    rows, prompt = 900, 70
    start = len(weights) * rows
    exact = (*(range(n * rows, (n + 1) * rows) for n in range(len(weights))), range(start + 500, start + 530))
    q, k, v = clip(start + rows, prompt, head_dim=16)
    is_given = torch.zeros(len(q), dtype=torch.bool)
    is_given[[index for span in exact for index in span]] = True

    def attend(method, k):
        context = BranchContext(k[:prompt], v[:prompt], len(q), weights, exact)
        return attend_branch(method, context, q.clone(), k[prompt:], v[prompt:])

    result, expected = attend(SPARSE, k), attend(DENSE, k)
    torch.testing.assert_close(result[is_given], expected[is_given])
    assert error(result[~is_given], expected[~is_given]) > 0.01
    # With all queries alike and all other keys zero, means are exact, so only an approximated given key can err.
    k[prompt:][~is_given] = 0
    q = q[:1].expand_as(q) / 4
    torch.testing.assert_close(attend(SPARSE, k), attend(DENSE, k), atol=2e-5, rtol=0)


@pytest.mark.parametrize("deviations", [3, 8])
def test_offset_prompt_keys_do_not_change_which_blocks_are_kept(deviations):
    q, k, v = clip(2560, 500, 2, 1, 32)
    before = sol(q, k, v)[1][..., 8:]
    k[:500] += deviations * k.std() * k[0].sub(2).sign()
    assert 0.15 < before.float().mean() < 0.3
    assert torch.equal(sol(q, k, v)[1][..., 8:], before)


@pytest.mark.parametrize("deviations", [3, 8])
def test_offset_keys_do_not_change_the_error_of_8_bits(deviations):
    def error_of(q, k):
        return error(dense_attention("8bit", 500)(q, k, v), attention(q, k, v))

    q, k, v = clip(700, 500, head_dim=32)
    offset = torch.zeros_like(k)
    offset[:500, :, :8] = deviations * k.std()
    assert 1e-3 < error_of(q, k) < 0.03
    assert error_of(q, k + offset) < 1.1 * error_of(q, k)  # It falls, as some queries now read only the prompt.
    q[..., :8] = 0  # The exact result no longer depends on the offset.
    assert error_of(q, k + offset) == pytest.approx(error_of(q, k), rel=0.1)
    assert error_of(q, k + 50) == pytest.approx(error_of(q, k), rel=0.1)  # An outlier that all keys share.


def test_8_bits_round_a_history_but_not_the_prompt():
    def error_under(prompt):
        frame = FrameKV(blocks=[KV(k[prompt:200], v[prompt:200])])
        history = BlockHistory(0, BlockBuffer(), [frame], 0, 0, None)
        context = BranchContext(k[:prompt], v[:prompt], len(q), (), (), history)
        result = attend_branch(DENSE._replace(in_8_bits=True), context, q, k[200:], v[200:])
        return error(result, attention(q, k, v))

    q, k, v = clip(30, 200, head_dim=32)
    q[..., 0], k[200:, :, 0] = 4, -40  # Its own keys get no weight.
    assert error_under(prompt=200) < 1e-5 < 1e-3 < error_under(prompt=10) < 0.05


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([(1, 1), (4, 2)]))
def test_merging_two_exact_parts_is_sdpa(queries, prompt, heads):
    q, k, v = clip(queries, prompt, *heads, head_dim=16)
    merged = _with_exact_prompt(attention_with_lse, prompt, q, k, v)
    torch.testing.assert_close(merged, attention(q, k, v), atol=2e-5, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("operand", range(3), ids="qkv".__getitem__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_keeps_non_finite_values(dtype, operand, bad):
    qkv = [x.to(dtype) for x in clip(600, 10, 1, 1, 16)]
    qkv[operand][300, 0, 7] = bad
    assert not dense_attention("8bit", 10)(*qkv).isfinite().all()
    assert not sparse_attention_(*qkv).isfinite().all()


@pytest.fixture
def flex(monkeypatch):
    """The GPU's path on the CPU. Like the compiled kernel, it goes by the lists of blocks and ignores the function."""

    def by_lists(*qkv, block_mask, **options):
        assert not block_mask.kv_num_blocks.any()
        listed = BlockMask.from_kv_blocks(block_mask.full_kv_num_blocks, block_mask.full_kv_indices).to_dense()[0] > 0
        block_mask.mask_mod = lambda batch, head, query, key: listed[head, query // 64, key // 64]
        return flex_attention(*qkv, block_mask=block_mask, **options)

    monkeypatch.setattr(sparse, "_compiled_flex", lambda: by_lists)
    monkeypatch.setattr(sparse, "attend_to_kept", sparse.by_flex)


def check():
    return sparse.passes_check.__wrapped__(torch.device("cpu"), torch.bfloat16, 4, 2, 32)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_equals_the_reference(flex):
    q, k, v = clip(700, 77)
    like_the_video(k, 177)
    expected = reference(q, k, v, 100)
    torch.testing.assert_close(sparse_attention_(q, k, v, [range(100)]), expected, atol=5e-5, rtol=0)
    assert check()


@pytest.mark.parametrize(
    "kernel",
    [
        lambda q, k, v, kept, tokens: sparse.by_gathering(q, k, v, kept, 64 * k.shape[1]),
        lambda q, k, v, kept, tokens: sparse.by_gathering(q, k, v, torch.ones_like(kept), tokens),
        lambda *args: (sparse.by_gathering(*args)[0], sparse.by_gathering(*args)[1] * 1.4427),
        lambda *args: 1 / 0,
    ],
    ids=["reads padding", "ignores the lists", "sums in base 2", "raises"],
)
def test_the_check_catches_a_faulty_kernel(monkeypatch, kernel):
    monkeypatch.setattr(sparse, "attend_to_kept", kernel)
    with pytest.warns(Cosmos3Warning, match="dense attention runs instead"):
        assert not check()


def test_the_gpu_path_at_720p_reads_no_value_back_and_takes_less_memory_than_sdpas_result(monkeypatch):
    """A meta tensor has none, so a wait for the GPU would raise."""

    def kernel(q, k, v, block_mask, **options):
        return torch.empty_like(q), sparse.AuxRequest(lse=q[..., 0].float())

    monkeypatch.setattr(sparse, "_compiled_flex", lambda: kernel)
    monkeypatch.setattr(sparse, "attend_to_kept", sparse.by_flex)
    q, k, v = (
        torch.empty(size, dtype=torch.bfloat16, device="meta") for size in [(44160, 32, 128), *[(44300, 8, 128)] * 2]
    )
    with LiveBytes() as live:
        sparse_attention_(q, k, v, [range(920), range(44000, 44160)])
    assert 0 < live.peak - sum(x.nbytes for x in (q, k, v)) < q.nbytes
