"""Sparse attention beside SDPA: its time at Nano's head size, and its error on a trained model's attention.

python -m benchmarks.attention speed [--tokens N] [--kv-heads N]
python -m benchmarks.attention error PICTURE [--side PIXELS]   (downloads facebook/dinov2-small)
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cosmos3.model.attention import sparse
from cosmos3.model.attention.dense import attention
from cosmos3.model.attention.sparse import attend_to_kept, in_blocks
from cosmos3.runtime.placement import Placement

GROUP, HEAD_DIM, PROMPT = 4, 128, 500
TAUS = (sparse.TAU, 0.6)  # On random inputs the second keeps as many blocks as the first does in DINOv2.
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def sol(q: Tensor, k: Tensor, v: Tensor, tau: float = sparse.TAU) -> tuple[Tensor, Tensor]:
    """The result, and which blocks were kept."""
    kept = []

    def watched(*args: Any) -> tuple[Tensor, Tensor]:
        kept.append(args[3])
        return attend_to_kept(*args)

    with mock.patch.object(sparse, "attend_to_kept", watched):
        return sparse.sparse_attention_(q.clone(), k, v, tau=tau), torch.cat(kept)


def seconds(attend: Callable[..., Tensor], qkv: list[Tensor]) -> float:
    start = time.perf_counter()
    attend(*qkv)[0, 0, 0].item()  # Waits for a GPU.
    return time.perf_counter() - start


def speed(tokens: int, kv_heads: int) -> None:
    device = Placement.choose().device
    sizes = (tokens, GROUP * kv_heads), (PROMPT + tokens, kv_heads), (PROMPT + tokens, kv_heads)
    ways: list[Callable[..., Tensor]] = [attention]
    ways += [partial(lambda tau, q, k, v: sol(q, k, v, tau)[0], tau) for tau in TAUS]
    for dtype in (torch.float32, torch.bfloat16):
        q, k, v = qkv = [torch.randn(*size, HEAD_DIM).to(device, dtype) for size in sizes]
        shares = [sol(q, k, v, tau)[1].float().mean() for tau in TAUS]
        dense, *ours = map(min, zip(*([seconds(way, qkv) for way in ways] for _ in range(2)), strict=True))
        for share, taken in zip(shares, ours, strict=True):
            print(f"{dtype}, {share:.0%} kept: {taken:.3f} s, SDPA {dense:.3f} s: {dense / taken:.1f}x", flush=True)


def only(kept: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out, _ = attend_to_kept(in_blocks(q, q.dtype), in_blocks(k, k.dtype), in_blocks(v, v.dtype), kept, len(k))
    return out.flatten(1, 2)[:, : len(q)].transpose(0, 1)


def window_like(kept: Tensor) -> Tensor:
    """As many blocks for each block of queries: the first, which holds the class token, and the nearest."""
    distance = (torch.arange(kept.shape[1])[:, None] - torch.arange(kept.shape[2])).abs()
    distance[:, 0] = 0
    return distance.argsort(stable=True).argsort() < kept.sum(-1, keepdim=True)


def error(picture: str, side: int) -> None:
    from transformers import AttentionInterface, Dinov2Model

    pixels = np.asarray(Image.open(picture).convert("RGB").resize((side, side), Image.Resampling.BICUBIC)) / 255
    pixels = torch.from_numpy((pixels - IMAGENET_MEAN) / IMAGENET_STD).float().permute(2, 0, 1)[None]
    errors: dict[str, list[float]] = {}
    shares = []

    def compare(module: Any, *qkv: Tensor, **_: Any) -> tuple[Tensor, None]:
        """Each layer gets exact inputs. The class token plays the prompt."""
        q, k, v = (x[0].transpose(0, 1) for x in qkv[:3])
        exact, patches = attention(q, k, v), (q[1:], k, v)
        ours, kept = sol(*patches)
        shares.append(float(kept.float().mean()))
        for name, result in {
            "sparse attention": ours,
            "its kept blocks alone": only(kept, *patches),
            "a window of as many blocks": only(window_like(kept), *patches),
        }.items():
            errors.setdefault(name, []).append(float((result - exact[1:]).norm() / exact[1:].norm()))
        return exact[None], None

    AttentionInterface.register("compare", compare)
    Dinov2Model.from_pretrained("facebook/dinov2-small", attn_implementation="compare")(pixels)
    print(f"{(side // 14) ** 2} tokens, {statistics.mean(shares):.0%} of blocks kept. Relative L2 error of a layer:")
    for name, values in errors.items():
        print(f"{name}: mean {statistics.mean(values):.1%}, from {min(values):.1%} to {max(values):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cases = parser.add_subparsers(dest="case", required=True)
    timed, trained = cases.add_parser("speed"), cases.add_parser("error")
    timed.add_argument("--tokens", type=int, default=16000)
    timed.add_argument("--kv-heads", type=int, default=1, help="Nano has 8, each with 4 query heads")
    trained.add_argument("picture")
    trained.add_argument("--side", type=int, default=1120)
    options = vars(parser.parse_args())
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)")
    torch.manual_seed(0)
    with torch.no_grad():
        speed(**options) if options.pop("case") == "speed" else error(**options)
