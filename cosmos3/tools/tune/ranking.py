"""Which steps and layers most need A16."""

import statistics
from collections.abc import Sequence

import numpy as np

from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.quant.tuned import TunedPolicy
from cosmos3.request.schema import Request
from cosmos3.tools.tune.measurements import Measurements
from cosmos3.tools.tune.sensitivity import layer_units

MAX_PINNED_SHARE = 0.1


class Ranking:
    def __init__(self, measurements: Measurements, clips: Sequence[Request]) -> None:
        self.config, self.num_steps = measurements.model.config, clips[0].num_inference_steps
        measured = [measurements.sensitivity(clip) for clip in clips]
        self.a16_psnr = statistics.fmean(float(each["psnr"]) for each in measured)
        # Geometric means, as PSNR is a logarithm: one unstable sample should not decide for all.
        self.steps, self.layers = (
            np.exp(np.log([each[name].numpy() for each in measured]).mean(0)) for name in ("steps", "layers")
        )

    def policy(self, count: int, pinned: tuple[str, ...] = ()) -> TunedPolicy:
        """The best with `count` A16 steps."""
        steps = sorted(np.argsort(-self.steps, kind="stable")[:count].tolist())
        return TunedPolicy(self.num_steps, tuple(steps), pinned if count < self.num_steps else ())

    def plain(self, count: int) -> Cosmos3MixedPrecisionConfig:
        """The best first/last policy with `count` A16 steps."""
        first = min(range(count + 1), key=lambda first: self.steps[first : self.num_steps - count + first].sum())
        return Cosmos3MixedPrecisionConfig(first, count - first)

    def pins(self) -> list[tuple[str, ...]]:
        """Growing sets of layers, from none: the units with the most error per FLOP, while they fit the share."""
        units, shares = layer_units(self.config, self.num_steps), self.config.group_shares
        costs = np.array([sum(shares[name.rsplit(".", 1)[1]] for name in unit) for unit in units])
        chosen: list[int] = []
        for index in np.argsort(-self.layers / costs, kind="stable"):
            if costs[[*chosen, index]].sum() <= MAX_PINNED_SHARE:
                chosen.append(index)
        return [
            tuple(name for index in sorted(chosen[:count]) for name in units[index]) for count in range(len(chosen) + 1)
        ]
