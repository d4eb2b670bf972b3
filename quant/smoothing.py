"""SmoothQuant (Xiao et al., 2023), folded into the norm that makes the inputs, so that it costs nothing at run time.

NVFP4 gives 16 channels one scale, and a large one among them crushes the others. Dividing that channel of the norm,
and multiplying the weights' column, leaves the product as it is and moves part of the difficulty to the weights.
"""

import torch
from torch import Tensor

from cosmos3.quant import torch_ops
from cosmos3.quant.formats import Format
from cosmos3.quant.nvfp4 import Nvfp4Linear

STRENGTH = 0.3  # At 0.5, the paper's, native steps gain a little more, but A16 steps begin to lose.
MAX_FACTOR = 16.0
WORTHWHILE = 0.98  # Of the error without smoothing.


def smoothed_norm(norm: Tensor, weight: Tensor, energy: Tensor, rows: Tensor) -> tuple[Tensor, Tensor] | None:
    """A new norm and the factor for each column of `weight`, if they bring a native matmul of `rows` closer.

    `weight` is all linears that read the norm, `[out, in]`, and `energy` the mean square of each input channel.
    """
    weight = weight.float()
    ratio = (energy / weight.square().mean(0)).sqrt()
    wanted = (ratio / ratio.nanmedian()).pow(STRENGTH).nan_to_num(1.0).clamp(1 / MAX_FACTOR, MAX_FACTOR)
    smoothed = (norm.float() / wanted).to(norm.dtype)
    factors = torch.where(smoothed != 0, norm.float() / smoothed.float(), 1.0)  # Exact for the norm as it is stored.
    if _native_error(rows / factors, weight * factors) < WORTHWHILE * _native_error(rows, weight):
        return smoothed, factors
    return None


def _native_error(x: Tensor, weight: Tensor) -> Tensor:
    stored = Nvfp4Linear.pack(weight, x.abs().max())
    inputs = torch_ops.quantize(x, torch_ops.InputFormat(Format.NVFP4, stored["input_scale"]))
    assert inputs.block_scale is not None
    rounded_x = torch_ops.decode_nvfp4(inputs.codes, inputs.block_scale, inputs.scale, x.dtype)
    rounded_weight = torch_ops.decode_nvfp4(stored["weight"], stored["weight_scale"], stored["weight_scale_2"], x.dtype)
    return (rounded_x @ rounded_weight.T - x @ weight.T).square().sum()
