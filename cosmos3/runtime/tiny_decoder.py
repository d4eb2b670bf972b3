"""`taew2_2` decodes the same latents as the VAE with about a 130th of its arithmetic, and invents fine texture.

It suits live play, planning and previews. Download `safetensors/taew2_2.safetensors` from
[madebyollin/taehv](https://github.com/madebyollin/taehv), and name it in `tiny_decoder_path`. It is made of 2D
convolutions that see one frame and the one before.

On an ordinary checkpoint its frames never start a later chunk, so a rollout's `step` and `frames` keep the VAE there,
with a warning. It needs latents of 48 channels, which the built-in models lack. We have tested it against SGLang's on
random weights, and never with the real ones.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.shards import open_safetensors, read_header
from cosmos3.errors import InputError
from cosmos3.model.interrupt import check_interrupt

LATENT_CHANNELS = 48
PIXELS_PER_LATENT = 16
PATCH = 2
# Each doubles the height and width: its first layer, its width, the frames that it makes of each, and the next width.
STAGES = ((3, 256, 1, 128), (9, 128, 2, 64), (15, 64, 2, 64))
BLOCKS = 3  # In a stage. Its upsampling and its two other convolutions follow them.
FIRST_LAYER, LAST_LAYER = "1", "22"
PARAMETERS = 9_923_532
# Elements for each position of a latent frame: the inputs of all blocks, and the four frames of the last stage, thrice.
HISTORY_ELEMENTS = BLOCKS * (256 + 4 * 128 + 16 * 64)
WORKING_ELEMENTS = 3 * 4 * 64 * 64
FIX = "Use safetensors/taew2_2.safetensors of github.com/madebyollin/taehv."


class TinyPass:
    """The way of one clip, or of several alike, through the decoder."""

    def __init__(self, weights: Mapping[str, Tensor], history: Mapping[Any, list[Tensor]]) -> None:
        self.weights = weights
        self.history = dict(history)  # What each block has last seen.

    def __call__(self, latent: Tensor) -> Tensor:  # [clips, channels, 1, h, w] -> [clips, frames, 3, height, width]
        is_first = not self.history
        x = 3 * torch.tanh(latent[:, :, 0] / 3)
        frames = [self._convolve(FIRST_LAYER, x).relu_()]
        for first, _, growth, _ in STAGES:
            for layer in range(first, first + BLOCKS):
                check_interrupt()
                before = self.history.get(layer) or [torch.zeros_like(frames[0])]
                self.history[layer] = frames[-1:]
                frames = [self._block(layer, x, past) for x, past in zip(frames, before + frames, strict=False)]
            # A 1x1 convolution commutes with upsampling, and before it has a quarter of the work.
            frames = [part for x in frames for part in self._convolve(f"{first + 4}.conv", x).chunk(growth, 1)]
            frames = [self._convolve(f"{first + 5}", F.interpolate(x, scale_factor=2)) for x in frames]
        if is_first:  # A clip's first latent stands for one frame.
            frames = frames[-1:]
        pixels = [F.pixel_shuffle(self._convolve(LAST_LAYER, x.relu_()), PATCH) for x in frames]
        return torch.stack(pixels, 1).float().clamp_(0, 1)

    def _block(self, layer: int, x: Tensor, past: Tensor) -> Tensor:
        y = self._convolve(f"{layer}.conv.0", torch.cat((x, past), 1)).relu_()
        y = self._convolve(f"{layer}.conv.2", y).relu_()
        return self._convolve(f"{layer}.conv.4", y).add_(x).relu_()

    def _convolve(self, layer: str, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weights[f"{layer}.weight"], self.weights.get(f"{layer}.bias"), padding="same")


def read_tiny_decoder(path: str, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    with open_safetensors(Path(path)) as file:
        return {name: file.get_tensor(f"decoder.{name}").to(device, dtype, copy=True) for name in _shapes()}


def check_tiny_decoder(path: str, checkpoint: Checkpoint) -> None:
    """From the file's header alone."""
    own = checkpoint.model.latent_channel, checkpoint.profile.pixels_per_latent
    if own != (LATENT_CHANNELS, PIXELS_PER_LATENT):
        raise InputError(
            f"tiny_decoder_path is set, but taew2_2 decodes latents of {LATENT_CHANNELS} channels and "
            f"{PIXELS_PER_LATENT} pixels, and those of {checkpoint.profile.name} have {own[0]} and {own[1]}. Remove it."
        )
    if not Path(path).is_file():
        raise InputError(f"{path}: tiny_decoder_path is not a file. {FIX}")
    header = read_header(Path(path))
    stored = {key.removeprefix("decoder."): header[key].shape for key in header if key.startswith("decoder.")}
    if differing := stored.items() ^ _shapes().items():
        name, _ = min(differing)
        raise InputError(f"{path}: tiny_decoder_path is not taew2_2, as it differs in decoder.{name}. {FIX}")


def _shapes() -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    biased = {FIRST_LAYER: (256, LATENT_CHANNELS), LAST_LAYER: (3 * PATCH**2, 64)}
    for first, width, growth, next_width in STAGES:
        for layer in range(first, first + BLOCKS):
            biased[f"{layer}.conv.0"] = width, 2 * width
            biased[f"{layer}.conv.2"] = biased[f"{layer}.conv.4"] = width, width
        shapes[f"{first + 4}.conv.weight"] = growth * width, width, 1, 1
        shapes[f"{first + 5}.weight"] = next_width, width, 3, 3
    for layer_name, (outputs, inputs) in biased.items():
        shapes[f"{layer_name}.weight"] = outputs, inputs, 3, 3
        shapes[f"{layer_name}.bias"] = (outputs,)
    return shapes
