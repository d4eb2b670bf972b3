"""A projection, not a measurement: Nano at 720p on 8, 64 and 1,000 H200s, from FLOPs and bytes moved."""

import math
from dataclasses import dataclass

from cosmos3.model.config import ModelConfig
from cosmos3.parallel.layout import AXES, Layout

# NVIDIA's times for this clip with its PyTorch reference (NVIDIA/cosmos, inference_benchmarks.md at 076fd8d).
# The layouts are our assumption. Two times fix the unknowns in `fit`, and the third is left to check them.
PUBLISHED_SECONDS = {"guidance=1": 214.28, "guidance=2,sequence=4": 41.26}
HELD_OUT = ("guidance=2,sequence=2", 67.48)
# Assumed: the bytes a second that one GPU sends over NVLink, and over one 400 Gb/s network port.
WITHIN_HOST, BETWEEN_HOSTS = 300e9, 40e9
GPUS_PER_HOST = 8
FLEETS = {
    1: ["guidance=1"],
    8: ["guidance=2,sequence=4", "tensor=8", "pipeline=8", "guidance=1"],
    64: ["guidance=2,sequence=32"],
}


@dataclass(frozen=True)
class Clip:
    config: ModelConfig
    tokens: int = 48 * 23 * 40  # 189 frames of 1280 x 720.
    prompt_tokens: int = 1500
    steps: int = 35
    branches: int = 2
    itemsize: int = 2

    @property
    def parameters(self) -> int:
        shapes = (shape for group in self.config.linear_shapes.values() for shape in group.values())
        return self.config.num_hidden_layers * sum(map(math.prod, shapes))

    @property
    def flops(self) -> int:
        """Of the blocks, for one branch of one step."""
        width = self.config.num_hidden_layers * self.config.num_attention_heads * self.config.head_dim
        return self.tokens * (2 * self.parameters + 4 * (self.tokens + self.prompt_tokens) * width)

    def sent(self, layout: Layout) -> dict[str, float]:
        """The bytes that one rank sends along each axis, for one branch of one step."""
        config, sequence, tensor = self.config, layout.sequence, layout.tensor
        blocks, rows = math.ceil(config.num_hidden_layers / layout.pipeline), self.tokens / sequence
        states = rows * config.hidden_size * self.itemsize
        heads = config.num_attention_heads // tensor + math.lcm(config.num_key_value_heads // tensor, sequence)
        exchanged = rows * 2 * heads * config.head_dim * self.itemsize  # Queries and results, keys and values.
        return {
            "guidance": (layout.guidance > 1) * self.tokens * config.patch_dim * 4,
            "pipeline": (layout.pipeline > 1) * states,
            "sequence": (sequence - 1) * (blocks * exchanged / sequence + states),
            "tensor": blocks * 2 * states * 2 * (tensor - 1) / tensor,  # Two sums, each twice round a ring.
        }

    def turns(self, layout: Layout) -> int:
        """Runs of one stage that follow each other in a step. The next step needs this one, so stages drain."""
        return math.ceil(self.branches / layout.guidance) + layout.pipeline - 1

    def flops_in_turn(self, layout: Layout) -> float:
        share = math.ceil(self.config.num_hidden_layers / layout.pipeline) / self.config.num_hidden_layers
        return self.steps * self.turns(layout) * self.flops * share / (layout.sequence * layout.tensor)

    def seconds_sending(self, layout: Layout) -> float:
        """Nothing overlaps with computing, and an axis that leaves the host goes at the network's rate throughout."""
        sent, seconds, span = self.sent(layout), 0.0, 1
        for axis in reversed(AXES):
            span *= layout.degrees[axis]
            seconds += sent[axis] / (WITHIN_HOST if span <= GPUS_PER_HOST else BETWEEN_HOSTS)
        return self.steps * self.turns(layout) * seconds


def fit(clip: Clip) -> tuple[float, float]:
    """The FLOP/s of a GPU, and the seconds that only rank 0 works, which give the two published times."""
    (flops_a, seconds_a), (flops_b, seconds_b) = (
        (clip.flops_in_turn(layout := Layout.parse(text)), seconds - clip.seconds_sending(layout))
        for text, seconds in PUBLISHED_SECONDS.items()
    )
    rate = (flops_a - flops_b) / (seconds_a - seconds_b)
    return rate, seconds_a - flops_a / rate


def report() -> str:
    rate, serial = fit(clip := Clip(ModelConfig()))
    check, published = Layout.parse(HELD_OUT[0]), HELD_OUT[1]
    predicted = serial + clip.flops_in_turn(check) / rate + clip.seconds_sending(check)
    lines = [
        f"Projected for {clip.flops_in_turn(Layout()) / 1e15:.0f} PFLOP a clip, at a fitted {rate / 1e12:.0f} TFLOP/s "
        f"a GPU, with a fitted {serial:.1f} s that are not shared.",
        f"On {check.ranks} GPUs, left out of the fit, it gives {predicted:.1f} s against a published {published} s.",
        "",
        "| GPUs | `--parallel` | Generator's GB on each | Seconds a clip | Clips an hour |",
        "|---|---|---|---|---|",
    ]
    for gpus, layouts in FLEETS.items():
        for layout in map(Layout.parse, layouts):
            replicas, computing = gpus // layout.ranks, clip.flops_in_turn(layout) / rate
            seconds = serial + computing + clip.seconds_sending(layout)
            weights = clip.parameters * clip.itemsize / (layout.tensor * layout.pipeline)
            name = f"`{layout}`" if layout.ranks > 1 else "replicas" if replicas > 1 else "none"
            lines.append(f"| {gpus} | {name} | {weights / 1e9:.1f} | {seconds:.0f} | {replicas * 3600 / seconds:.0f} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(report())
