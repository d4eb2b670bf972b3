"""Projected times, from the operations that `cosmos3 doctor` counts and prices. None of this is a measurement.

python -m benchmarks.projection
"""

import functools
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from cosmos3.pipelines.observations import DROID
from cosmos3.pipelines.resolve import resolve
from cosmos3.quant.cards import CARDS
from cosmos3.request.sources import parse_source
from cosmos3.runtime.codecs import VideoCodec
from cosmos3.runtime.placement import Placement
from cosmos3.tools.doctor.projection import Cost, Rates, project
from cosmos3.tools.doctor.published import published

Settings = dict[str, Any]  # A request's fields, and "model", "card" and "vae".

BASE: Settings = {"model": "Nano", "card": "h100", "vae": "diffusers"}
CLIP: Settings = {"resolution": "720", "num_frames": 189, "num_inference_steps": 35}
FP8: Settings = {"model": "Nano-FP8"}
LEVERS: dict[str, Settings] = {
    "BF16, diffusers' VAE": {},
    "FP8 3/3": FP8,
    "Our VAE": {"vae": "cosmos3"},
    "`pass_budget=0.4`": {"pass_budget": 0.4},
    "`sparse_attention=True`": {"sparse_attention": True},
}
FAST: Settings = FP8 | {"vae": "cosmos3", "pass_budget": 0.4}
# vLLM-Omni's seconds for 189 frames in BF16 on one GPU, at 480p and at 720p, from docs/reference/inference_benchmarks
# in NVIDIA/cosmos at commit 855344d. These are all the GPUs that it lists. The rates are fitted to the first alone.
PUBLISHED = {
    ("Nano", "h100"): (58.17, 202.29),
    ("Nano", "rtxpro6000"): (105.61, 371.53),
    ("Nano", "h20"): (256.97, 929.81),
    ("Nano", "h100nvl"): (80.75, 281.99),
    ("Nano", "h200nvl"): (64.58, 240.05),
    ("Nano", "h200"): (58.14, 208.36),
    ("Nano", "b200"): (32.04, 107.79),
    ("Nano", "b300"): (32.18, 102.10),
    ("Super", "h200"): (219.11, 769.63),
    ("Super", "b200"): (114.08, 383.84),
}
# cosmos-lite's median milliseconds for Policy-DROID on an RTX 4090, in two steps, with an FP8 generator.
PUBLISHED_POLICIES = {"Nano": 958, "Edge": 331}
POLICY_PROMPT_TOKENS = 100
FLOP_RATES = ("matmul", "fp8_matmul", "attention", "convolution")


def by_diffusers(codec: VideoCodec, latents: Tensor) -> Iterator[Tensor]:
    vae = codec.vae
    vae.clear_cache()  # Its own `decode` would copy the whole clip again for each latent.
    for index, latent in enumerate(latents.split(1, 2)):
        yield vae.decoder(latent, feat_cache=vae._feat_map, feat_idx=[0], first_chunk=index == 0)


@functools.cache
def _checkpoint(model: str) -> Any:
    return published(f"nvidia/Cosmos3-{model}")


def clip(settings: Settings) -> Cost:
    fields = BASE | CLIP | settings
    checkpoint, placement = _checkpoint(fields.pop("model")), Placement.choose(fields.pop("card"))
    decode = by_diffusers if fields.pop("vae") == "diffusers" else VideoCodec.decode
    request = resolve(parse_source(fields, "the projection"), "files", checkpoint.profile)
    return project(checkpoint, placement, request, decode=decode)


def seconds(settings: Settings, **assumed: float) -> float:
    rates = Rates.of(CARDS[(BASE | settings)["card"]])
    return clip(settings).seconds(replace(rates, **assumed))


def levers() -> Iterator[str]:
    rows = ["| Setting | Alone | With those above | Of which attention |", "|---" * 4 + "|"]
    stack: Settings = {}
    for name, lever in LEVERS.items():
        stack |= lever
        attention, _, _ = clip(stack).parts(Rates())
        rows.append(f"| {name} | {seconds(lever):.1f} s | {seconds(stack):.1f} s | {attention:.1f} s |")
    yield "\n".join(rows)

    pairing = seconds(FP8) - seconds(FP8 | {"guidance_rounding": "separate"})
    yield f"Paired rounding is counted, and adds {pairing:.2f} s to FP8 3/3."
    yield f"If it keeps 30%, as on DINOv2, the last row takes {seconds(stack, kept_blocks=0.3):.1f} s."
    matmul, fp8, attending, convolution = (f"{getattr(Rates(), kind) / 1e12:,.0f}" for kind in FLOP_RATES)
    yield f"{matmul} TFLOP/s for BF16 matmuls, {fp8} for FP8, {attending} for attention and {convolution} for the VAE"


def errors() -> dict[tuple[str, str, str], tuple[float, float]]:
    """The projected and the published seconds, by model, card and resolution."""
    return {
        (model, card, resolution): (seconds({"model": model, "card": card, "resolution": resolution}), theirs)
        for (model, card), times in PUBLISHED.items()
        for resolution, theirs in zip(("480", "720"), times, strict=True)
    }


def other_cards() -> str:
    rows = ["| Model and GPU | 480p: projected, published | 720p: projected, published |", "|---" * 3 + "|"]
    found = errors()
    for model, card in PUBLISHED:
        pairs = (found[model, card, resolution] for resolution in ("480", "720"))
        cells = (f"{ours:.0f} s, {theirs:.0f} s ({round(100 * ours / theirs - 100):+}%)" for ours, theirs in pairs)
        rows.append(f"| {model}, {CARDS[card]} | {' | '.join(cells)} |")
    return "\n".join(rows)


def accuracy() -> str:
    unfitted = {key: abs(ours / theirs - 1) for key, (ours, theirs) in errors().items() if key[1] != "h100"}
    cards = {card for _, card, _ in unfitted}
    return (
        f"Against {len(unfitted)} times that NVIDIA publishes for {len(cards)} other GPUs, the median error is "
        f"{statistics.median(unfitted.values()):.0%} and the worst {max(unfitted.values()):.0%}."
    )


def policies() -> str:
    """A control loop decodes nothing, and its weights stay on the card."""
    rows = ["| Policy-DROID | FP8 3/3 | FP8, every step native | cosmos-lite, published |", "|---" * 4 + "|"]
    height, width = 544, 736  # The canvas of its 640x540 picture.
    shape = {"height": height, "width": width, "num_frames": DROID["action_chunk_size"] + 1}
    for model, theirs in PUBLISHED_POLICIES.items():
        checkpoint, cells = _checkpoint(f"{model}-FP8"), []
        for a16_steps in (3, 0):
            policy = {"cosmos3_mixed_precision": {"first_steps": a16_steps, "last_steps": a16_steps}}
            fields = shape | policy | {"num_inference_steps": 2, "guidance_scale": 3, "negative_prompt": ""}
            request = resolve(parse_source(fields, "the projection"), "files", checkpoint.profile)
            cost = project(checkpoint, Placement.choose("rtx4090"), request, POLICY_PROMPT_TOKENS)
            passes = replace(cost, decoding=Counter(), reloaded_bytes=0)
            cells.append(f"{1000 * passes.seconds(Rates.of(CARDS['rtx4090'])):,.0f} ms")
        rows.append(f"| {model} | {' | '.join(cells)} | {theirs} ms |")
    return "\n".join(rows)


def report() -> list[str]:
    """Tables and phrases, each as docs/benchmarks.md has it."""
    return [*levers(), other_cards(), accuracy(), policies()]


def headline() -> str:
    """The README's."""
    fast, exact = seconds(FAST), seconds({"vae": "cosmos3"})
    return f"**{fast:.0f} s** in FP8 with 40% of the passes, and {exact:.0f} s with nothing lossy"


if __name__ == "__main__":
    print(*report(), headline(), sep="\n\n")
