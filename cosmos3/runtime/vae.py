"""The Wan VAE's forward pass over diffusers' modules, with a third fewer multiplications and few copies.

A chunk is a list of frames, channels last, and every convolution is a 2D one of a single frame. So the history of a
causal convolution is two references, and no frame is ever joined to another or padded.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from cosmos3.model.interrupt import check_interrupt

Frames = list[Tensor]  # Each [clips, height, width, channels].
VaeHistory = Mapping[nn.Module, Frames]  # What each causal convolution has last seen. It is never changed.
NORM_EPS = 1e-30  # diffusers adds none, and only keeps a vector of zeros from dividing by zero.


class CausalPass:
    """The way of one clip, or of several alike, through the encoder or the decoder. The first chunk is one frame."""

    def __init__(self, *layers: nn.Module, history: VaeHistory | None = None) -> None:
        self.layers = layers
        self.history = dict(history or {})
        self.first = not history

    def __call__(self, chunk: Tensor) -> Tensor:  # Both [clips, channels, frames, height, width].
        frames = self._run(self.layers, _as_frames(chunk))
        self.first = False
        return _as_clip(frames)

    def _run(self, layers: Iterable[nn.Module | None], x: Frames) -> Frames:
        for layer in layers:
            check_interrupt()
            x = self._apply(layer, x)
        return x

    def _apply(self, layer: Any, x: Frames) -> Frames:
        match layer:
            case None | nn.Identity():
                return x
            case wan.WanCausalConv3d():
                return self._convolve(layer, x)
            case wan.WanRMS_norm():  # Outside attention, SiLU follows every norm.
                gamma = layer.gamma.flatten()
                return [F.silu(F.rms_norm(frame, gamma.shape, gamma, NORM_EPS), inplace=True) for frame in x]
            case wan.WanAttentionBlock():
                return _as_frames(layer(_as_clip(x)))
            case wan.WanResample():
                return self._upsample(layer, x) if layer.mode.startswith("up") else self._downsample(layer, x)
            case wan.WanResidualBlock():
                y = self._run((layer.norm1, layer.conv1, layer.norm2, layer.conv2), x)
                return _add(y, self._apply(layer.conv_shortcut, x))
            case wan.WanResidualDownBlock():
                y = self._run((*layer.resnets, layer.downsampler), x)
                return _add(y, _as_frames(layer.avg_shortcut(_as_clip(x))))
            case wan.WanResidualUpBlock():
                y = self._run((*layer.resnets, layer.upsampler), x)
                return _add(y, _as_frames(layer.avg_shortcut(_as_clip(x), self.first))) if layer.upsampler else y
            case wan.WanUpBlock():
                return self._run((*layer.resnets, *(layer.upsamplers or ())), x)
            case wan.WanMidBlock():
                return self._run((layer.resnets[0], *layer.attentions, layer.resnets[1]), x)
            case wan.WanEncoder3d():
                stages = (layer.conv_in, *layer.down_blocks, layer.mid_block, layer.norm_out, layer.conv_out)
                return self._run(stages, x)
            case wan.WanDecoder3d():
                return self._run((layer.conv_in, layer.mid_block, *layer.up_blocks, layer.norm_out, layer.conv_out), x)
        raise TypeError(f"The VAE has a {type(layer).__name__}, which cosmos3 cannot run.")

    def _convolve(self, layer: Any, x: Frames) -> Frames:
        if layer.kernel_size[0] == 1:
            taps = _taps(layer, 1)
            return [_direct([frame], taps, layer.bias) for frame in x]
        window = [*self.history.get(layer, ()), *x]
        self.history[layer] = window[-2:]
        if len(x) == 1:  # Frames before the first are zeros, so their taps are left out.
            return [_direct(window, _taps(layer, len(window)), layer.bias)]
        zeros = [torch.zeros_like(x[0]) for _ in range(len(x) + 2 - len(window))]
        return _winograd(zeros + window, _taps(layer, 3), layer.bias)

    def _upsample(self, layer: Any, x: Frames) -> Frames:
        if layer.mode == "upsample3d" and not self.first:
            x = [half for frame in self._convolve(layer.time_conv, x) for half in frame.chunk(2, -1)]
        return _convolve_doubled(x, layer.resample[1].weight, layer.resample[1].bias)

    def _downsample(self, layer: Any, x: Frames) -> Frames:
        x = [layer.resample(frame.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) for frame in x]
        if layer.mode == "downsample2d":
            return x
        window = [*self.history.get(layer, ()), *x]
        self.history[layer] = x[-1:]
        if self.first:
            return x
        taps = _taps(layer.time_conv, 3)
        return [_direct(window[start : start + 3], taps, layer.time_conv.bias) for start in range(0, len(x), 2)]


def joined(histories: Sequence[VaeHistory]) -> VaeHistory:
    """Those of several clips as one batch's."""
    if len(histories) == 1:
        return histories[0]
    windows = {layer: zip(*(own[layer] for own in histories), strict=True) for layer in histories[0]}
    return {layer: [torch.cat(frames) for frames in window] for layer, window in windows.items()}


def parted(history: VaeHistory, clip: int) -> VaeHistory:
    return {layer: [frame[clip : clip + 1] for frame in window] for layer, window in history.items()}


def _taps(layer: Any, count: int) -> list[Tensor]:
    """The last 2D kernels of a 3D one. A weight that is kept in 16 bits is widened by the same copy."""
    weight = layer.parametrizations.weight.original if is_parametrized(layer) else layer.weight
    return [_channels_last(tap, layer.bias.dtype) for tap in weight.unbind(2)[-count:]]


def _direct(window: Frames, taps: Sequence[Tensor], bias: Tensor) -> Tensor:
    y = _conv2d(window[-1], taps[-1], bias)
    for frame, tap in zip(window[:-1], taps[:-1], strict=True):
        y += _conv2d(frame, tap)
    return y


def _winograd(window: Frames, taps: Sequence[Tensor], bias: Tensor) -> Frames:
    """Two frames from four 2D convolutions instead of six: F(2, 3) of Lavin and Gray (2015), along time."""
    early, middle, late = taps
    even = (early + late).add_(middle).div_(2)
    odd = even - middle
    frames = []
    for start in range(0, len(window) - 2, 2):
        a, b, c, d = window[start : start + 4]
        shared, opposed = _conv2d(b + c, even, bias), _conv2d(c - b, odd)
        # Neighbouring frames are alike, so `shared` is the large term. Added last, it is rounded the least.
        frames.append(_conv2d(a - c, early).add_(opposed).add_(shared))
        frames.append(_conv2d(d - b, late).sub_(opposed).add_(shared))
    return frames


def _convolve_doubled(x: Frames, weight: Tensor, bias: Tensor) -> Frames:
    """Double the height and width by repetition, then convolve 3x3, without making the repeats.

    Output rows 2i - 1 and 2i read only input rows i - 1 and i, so taps that meet the same row can be summed. With
    columns alike, a 2x2 kernel gives four output pixels: 4 multiplications each instead of 9.
    """
    kernel = weight.permute(2, 3, 0, 1).contiguous()
    for _ in ("rows", "columns"):
        u, v, w = kernel
        kernel = torch.stack([u + v, w, u, v + w], -3)
    # From [row parity, row tap, column parity, column tap, out, in].
    kernel = kernel.view(2, 2, 2, 2, *weight.shape[:2]).permute(0, 2, 4, 1, 3, 5).flatten(0, 2).permute(0, 3, 1, 2)
    bias = bias.repeat(4)
    squares = (_conv2d(frame, kernel, bias).unflatten(-1, (2, 2, -1)) for frame in x)
    return [square.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, 1:-1, 1:-1].contiguous() for square in squares]


def _conv2d(frame: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(frame.permute(0, 3, 1, 2), kernel, bias, padding=kernel.shape[-1] // 2).permute(0, 2, 3, 1)


def _channels_last(kernel: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(kernel, dtype=dtype, memory_format=torch.channels_last).copy_(kernel)


def _add(x: Frames, shortcut: Frames) -> Frames:
    return [frame + other for frame, other in zip(x, shortcut, strict=True)]


def _as_frames(clip: Tensor) -> Frames:
    return list(clip.permute(2, 0, 3, 4, 1).contiguous())


def _as_clip(frames: Frames) -> Tensor:
    return torch.stack(frames).permute(1, 4, 0, 2, 3)
