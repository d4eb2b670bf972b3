"""transformers' vision encoders, which turn pictures into the reasoner's tokens: Qwen3-VL's, and Edge's SigLIP2."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.export import ExportShards
from cosmos3.checkpoint.shards import open_safetensors
from cosmos3.checkpoint.source import VISION_FILES
from cosmos3.errors import InputError
from cosmos3.request.documents import read_mapping

FOLDER = "vision_encoder"
SETTINGS_FILES = ("preprocessor_config.json", "video_preprocessor_config.json")
PIXELS = ((256 * 256, 4096 * 4096), (64 * 64, 24 * 1024 * 1024))  # As published: for an image, and for a whole video.


@dataclass(frozen=True)
class Patching:
    patch: int  # Pixels along a patch's side,
    frames: int  # and frames in it.
    merge: int  # Patches along a token's side.
    min_pixels: int
    max_pixels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


class VisionEncoder:
    """Its files are fetched for the first picture; its weights are loaded by `load`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.source = source = checkpoint.source
        self.root, self.is_edge = source.parts.root, checkpoint.profile.is_edge
        for holder in filter(None, (source, source.base)):  # An export's own weights come before its base model's.
            holder.fetch(VISION_FILES)
        weights = f"{FOLDER}/*.safetensors"
        self.files = sorted(source.root.glob(weights)) or sorted(self.root.glob(weights))
        if not self.files:
            raise InputError(f"{source.name} has no {FOLDER}, so its reasoner reads text alone. Remove the pictures.")
        try:
            empty = self._empty()
        except ImportError:
            raise InputError("This release of transformers lacks the model's vision encoder. Upgrade it.") from None
        self.config = empty["visual"].config
        self.parameters = sum(parameter.numel() for parameter in empty.parameters())

    @functools.cached_property
    def patchings(self) -> tuple[Patching, ...]:
        """For images, then for videos."""
        shape = (self.config.patch_size, getattr(self.config, "temporal_patch_size", 1), self.config.spatial_merge_size)

        def read(name: str, pixels: tuple[int, int]) -> Patching:
            stored = read_mapping(self.root / name) if (self.root / name).exists() else {}
            size = stored.get("size", {})
            mean, std = (tuple(stored.get(key, (0.5, 0.5, 0.5))) for key in ("image_mean", "image_std"))
            return Patching(
                *shape, size.get("shortest_edge", pixels[0]), size.get("longest_edge", pixels[1]), mean, std
            )

        return tuple(map(read, SETTINGS_FILES, PIXELS))

    def load(self, device: torch.device, dtype: torch.dtype) -> nn.ModuleDict:
        tensors = {}
        for path in self.files:
            with open_safetensors(path) as file:
                for key in file.keys():  # noqa: SIM118  (not a mapping)
                    name = key.removeprefix("model.") if key.startswith("model.") else f"visual.{key}"
                    tensors[name] = file.get_tensor(key).to(device, dtype)
        if self.source.base:
            exported = ExportShards(self.source)
            tensors |= {name: tensor.to(device, dtype) for name, tensor in exported.read(exported.visual).items()}
        parts = self._empty()
        try:
            parts.load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            raise InputError(f"{self.root / FOLDER}: does not match its config ({error!s:.200}).") from None
        return parts.to(device).eval().requires_grad_(False)

    def encode(self, parts: nn.ModuleDict, pixels: Tensor, patching: Patching) -> list[Tensor]:
        """uint8 `[frames, height, width, 3]` to `[tokens, hidden]`: the embeddings, then any deep features."""
        like, patch, merge = next(parts.parameters()), patching.patch, patching.merge
        mean, std = (torch.tensor(values, device=like.device) for values in (patching.mean, patching.std))
        x = ((pixels.to(like.device) / 255 - mean) / std).to(like.dtype)
        time, rows, columns = len(x) // patching.frames, x.shape[1] // patch, x.shape[2] // patch
        x = x.view(time, patching.frames, rows // merge, merge, patch, columns // merge, merge, patch, 3)
        order = "tfhapwbqc->thwabpqcf" if self.is_edge else "tfhapwbqc->thwabcfpq"  # A token's patches are adjacent.
        patches = torch.einsum(order, x).reshape(time * rows * columns, -1)
        out = parts["visual"](patches, grid_thw=torch.tensor([[time, rows, columns]], device=like.device))
        if self.is_edge:
            return [parts["projector"](out.last_hidden_state)]
        return [out.pooler_output, *out.deepstack_features]

    def _empty(self) -> Any:
        if self.is_edge:
            from transformers.models.cosmos3_edge import modeling_cosmos3_edge as edge

            config = edge.Cosmos3EdgeConfig.from_dict(read_mapping(self.root / "config.json"))
            with torch.device("meta"):
                visual = edge.Cosmos3EdgeVisionModel(config.vision_config)
                return nn.ModuleDict({"visual": visual, "projector": edge.Cosmos3EdgePatchMerger(config)})
        from transformers import Qwen3VLVisionConfig, Qwen3VLVisionModel

        config = Qwen3VLVisionConfig.from_dict(read_mapping(self.root / FOLDER / "config.json"))
        with torch.device("meta"):
            visual = Qwen3VLVisionModel(config)
        for name, child in visual.named_children():
            if "Rotary" in type(child).__name__:  # Its frequencies are in no file, so it is made again, off `meta`.
                setattr(visual, name, type(child)(getattr(child, "config", None) or child.dim))
        return nn.ModuleDict({"visual": visual})
