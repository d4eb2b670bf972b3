"""diffusers' pipeline on any checkpoint, holding one layer's weights at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.hooks import attach_align_device_hook
from diffusers import Cosmos3OmniPipeline, Cosmos3OmniTransformer
from torch import Tensor

from cosmos3.checkpoint.causal import MANIFEST
from cosmos3.checkpoint.config import CAUSAL
from cosmos3.checkpoint.shards import Shards
from cosmos3.pipelines.solver import build_scheduler, settings_of
from cosmos3.request.documents import read_mapping
from cosmos3.runtime.model import Model

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Dequantized(Mapping[str, Tensor]):
    """Each tensor as a dense checkpoint would hold it. It shares no code with the linears that it is to check."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards

    def __getitem__(self, key: str) -> Tensor:
        stored = self.shards.read(name for name in (key, f"{key}_scale", f"{key}_scale_2") if name in self)
        if (scale := stored.get(f"{key}_scale")) is None:
            return stored[key]
        if stored[key].dtype != torch.uint8:
            return stored[key].float() * scale.float()
        codes = torch.stack((stored[key] & 15, stored[key] >> 4), -1).view(*scale.shape, -1)
        values = torch.tensor([*E2M1, *(-value for value in E2M1)])[codes.int()]
        return (values * (scale.float() * stored[f"{key}_scale_2"])[..., None]).flatten(1)

    def __contains__(self, key: object) -> bool:
        return key in self.shards.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.shards.entries)

    def __len__(self) -> int:
        return len(self.shards.entries)


def diffusers_pipeline(model: Model, dtype: torch.dtype) -> Any:
    """It borrows the tokenizer and the VAE of `model`, which are diffusers' own choice of classes."""
    config = settings_of(read_mapping(model.weights.shards.folder / "config.json"))
    for ours in ("quantization_config", MANIFEST, *CAUSAL):  # diffusers runs a causal model's weights as Nano's.
        config.pop(ours, None)
    with init_empty_weights(include_buffers=False):
        transformer = Cosmos3OmniTransformer.from_config(config)
    for name, parameter in transformer.named_parameters():
        if name.split(".")[0] not in transformer._keep_in_fp32_modules:
            parameter.data = parameter.data.to(dtype)
    weights = Dequantized(model.weights.shards)
    attach_align_device_hook(transformer, execution_device=model.device, offload=True, weights_map=weights)
    pipe = Cosmos3OmniPipeline(
        transformer=transformer.eval(),
        text_tokenizer=model.tokenizer.inner,
        vae=model.video.vae,
        scheduler=build_scheduler(model.checkpoint.scheduler),
        enable_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe
