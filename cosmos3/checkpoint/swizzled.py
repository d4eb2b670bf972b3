"""Some exporters save NVFP4's block scales in cuBLAS's tiled order, which is called swizzled.

Read as flat ones, they would give wrong clips. They load if `quantization_config` has
`"checkpoint_weight_scale_layout": "swizzled"`, and `"swap_weight_nibbles": true` says that even columns are in the high
nibbles.

ModelOpt's `enable_swizzle_layout` writes no marker. Without one, cosmos3 tests which order better fits the large rows
and columns that trained weights have. If it is clearly the swizzled one, the checkpoint is refused, and the error gives
the line to add. Scales that show neither order, as random ones do, are read as flat. The value `"linear"` skips the
test.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from cosmos3.checkpoint.quantization import Quantization
from cosmos3.checkpoint.shards import Shards
from cosmos3.checkpoint.views import ShardsView
from cosmos3.errors import InputError
from cosmos3.quant.formats import NVFP4_BLOCK, Format
from cosmos3.quant.torch_ops import unswizzle

TILE = (128, 4)
SAMPLED_ROWS = 2 * TILE[0]  # Of each linear's scales.
CONCLUSIVE = 6  # Standard deviations.


class Nvfp4Shards(ShardsView):
    """Presents the scales as flat ones, and even columns in the low nibbles."""

    def __init__(self, stored: Shards, linears: Iterable[str], declared: Quantization) -> None:
        super().__init__(stored)
        names = [name for name in linears if self.format_of(name) is Format.NVFP4]
        self._swapped = {f"{name}.weight" for name in names if declared.swaps_nibbles}
        shapes = {}  # Of the scales that fill whole tiles, as swizzled ones do, when they are flat.
        for name in names:
            scale, codes = self.entries.get(f"{name}.weight_scale"), self.entries[f"{name}.weight"].shape
            flat = (codes[0], codes[1] * 2 // NVFP4_BLOCK) if len(codes) == 2 else (0, 0)
            padded = tuple(side + -side % tile for side, tile in zip(flat, TILE, strict=True))
            if scale and (scale.shape, scale.dtype) == (padded, torch.float8_e4m3fn):
                shapes[f"{name}.weight_scale"] = flat
            elif scale and declared.scale_layout == "swizzled":
                raise InputError(f"{scale.file}: {name}.weight_scale is not swizzled, as config.json says that it is.")
        self._swizzled = shapes if declared.scale_layout == "swizzled" else {}
        self.entries |= {key: self.entries[key]._replace(shape=flat) for key, flat in self._swizzled.items()}
        if declared.scale_layout is None and self._look_swizzled(shapes):
            raise InputError(
                f"{self.folder / 'config.json'}: the NVFP4 scales look swizzled, but nothing here says so. If they "
                'were exported so, add "checkpoint_weight_scale_layout": "swizzled" to quantization_config. If you '
                'know that they are flat, give it as "linear".'
            )

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = self.stored.read(keys)
        for key in tensors.keys() & self._swizzled:
            rows, columns = self._swizzled[key]
            tensors[key] = unswizzle(tensors[key])[:rows, :columns].contiguous()
        for key in tensors.keys() & self._swapped:
            tensors[key] = (tensors[key] << 4) | (tensors[key] >> 4)
        return tensors

    def _look_swizzled(self, shapes: dict[str, tuple[int, int]]) -> bool:
        if any(self.entries[key].shape != flat for key, flat in shapes.items()):
            return True  # They are padded.
        # A set, as layers that repeat are no further evidence.
        scores = {swizzling_score(scale[:SAMPLED_ROWS]) for scale in self.stored.read(shapes).values()} - {0.0}
        return sum(scores) > CONCLUSIVE * math.sqrt(len(scores))


def swizzling_score(scale: Tensor) -> float:
    """How much better the rows and columns explain these scales once they are unswizzled.

    A trained weight has large rows and large columns, which the wrong order scatters. For a random one, the score is
    about a standard normal variable.
    """

    def unexplained(scale: Tensor) -> float:
        logs = scale.float().clamp(min=2.0**-9).log2().double()
        logs -= logs.mean(0, keepdim=True)
        logs -= logs.mean(1, keepdim=True)
        return float(logs.square().mean())

    flat, tiled = unexplained(scale), unexplained(unswizzle(scale))
    if not flat + tiled > 0:
        return 0.0
    # By chance, each of the two fits explains a chi-squared share with a degree for each row and each column.
    return (flat - tiled) / (flat + tiled) * scale.numel() / math.sqrt(sum(scale.shape))
