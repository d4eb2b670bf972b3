"""The norm of each head and its rotation, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from cosmos3.quant.kernels.numbers import indices, load_branch
from cosmos3.quant.torch_ops import Rows, as_stored

TILE = 1024  # Pairs of channels for one program.


@triton.jit(do_not_specialize=["count", "heads"])
def _norm_rope(
    source: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    count: int,  # tokens x heads
    heads: int,
    eps: float,
    HALF: tl.constexpr,
    BRANCHES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = indices(tl.program_id(0), ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets, mask = rows * (2 * HALF) + columns, (rows < count) & (columns < HALF)
    branch, stride = rows // heads % BRANCHES, tl.cast(heads, tl.int64) * (2 * HALF)
    first = source + offsets - branch * stride
    low = load_branch(first, mask, branch, stride, BRANCHES)
    high = load_branch(first + HALF, mask, branch, stride, BRANCHES)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low = low * inverse * tl.load(weight + columns, columns < HALF).to(tl.float32)
        high = high * inverse * tl.load(weight + columns + HALF, columns < HALF).to(tl.float32)
    angles = rows // heads * HALF + columns
    c, s = tl.load(cos + angles, mask), tl.load(sin + angles, mask)
    tl.store(out + offsets, (low * c - high * s).to(out.dtype.element_ty), mask)
    tl.store(out + offsets + HALF, (high * c + low * s).to(out.dtype.element_ty), mask)


def norm_rope(x: Rows, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    x, branches = as_stored(x)
    tokens, heads, head_dim = x.shape
    out, columns = x.new_empty(x.shape), triton.next_power_of_2(head_dim // 2)
    rows = max(TILE // columns, 1)
    _norm_rope[(triton.cdiv(tokens * heads, rows),)](
        x.contiguous(),
        None if weight is None else weight.contiguous(),
        cos.contiguous(),
        sin.contiguous(),
        out,
        tokens * heads,
        heads,
        float(eps),
        HALF=head_dim // 2,
        BRANCHES=branches,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out
