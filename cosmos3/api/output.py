"""What a call returns."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cosmos3.errors import InputError
from cosmos3.media.atomic import atomic, check_writable, write_text
from cosmos3.media.pixels import to_bytes
from cosmos3.media.write import Clip, Sound, check_format, encode

if TYPE_CHECKING:  # It imports diffusers, which is slow.
    from cosmos3.pipelines.stochastic import Trajectory

OUTPUT_TYPES = ("pil", "np", "pt", "latent")


@dataclass
class Cosmos3Output:
    """`video`, `sound` and `action` are shaped as in diffusers."""

    video: Any
    sound: Tensor | None
    action: list[Tensor] | None
    precision_trace: list[str]
    record: dict[str, Any] = field(repr=False)
    trajectory: "Trajectory | None" = field(default=None, repr=False)  # With `rollout=True`.

    def __getitem__(self, key: str | int) -> Any:
        """As diffusers' outputs allow: by name, or by position among the parts that are present."""
        parts = {name: part for name in ("video", "sound", "action") if (part := getattr(self, name)) is not None}
        return parts[key] if isinstance(key, str) else tuple(parts.values())[key]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write an MP4, GIF, PNG or JPEG, by the name's ending; `.json` writes the run record."""
        path, record = Path(path), self.record
        check_writable(path, overwrite, "overwrite=True")
        if path.suffix.lower() == ".json":
            write_text(path, json.dumps(record, indent=2, ensure_ascii=False) + "\n")
            return path
        if isinstance(self.video, Tensor) and self.video.ndim == 5:
            raise InputError(f"{path}: latents cannot be saved as pictures. Call with another output_type.")
        check_format(path, len(self.video), self.sound is not None)
        with atomic(path) as scratch, scratch.open("wb") as file:
            encode(clip_of(self._chunks(), self.sound, record), file, path.suffix)
        return path

    def _chunks(self) -> Iterator[np.ndarray]:
        for frame in self.video:
            if isinstance(frame, Image.Image):
                yield np.asarray(frame)[None]
            else:
                yield to_bytes((frame if isinstance(frame, Tensor) else torch.tensor(frame).permute(2, 0, 1))[None])


class Cosmos3Outputs(list[Cosmos3Output]):
    """One output for each of a list of prompts. A list of one also reads as its output, as in diffusers."""

    def __getattr__(self, name: str) -> Any:
        if len(self) == 1 and not name.startswith("__"):
            return getattr(self[0], name)
        raise AttributeError(f"A list of prompts gives a list of outputs. Use outputs[i].{name}.")


def clip_of(chunks: Iterable[np.ndarray], sound: Tensor | None, record: dict[str, Any]) -> Clip:
    track = None if sound is None else Sound(sound.float().cpu().numpy(), record["run"]["sound_sampling_rate"])
    return Clip(chunks, record["fps"], track, record["video_save_quality"], record["image_save_quality"])


def as_output_type(chunks: Iterator[Tensor], output_type: str) -> Any:
    if output_type == "pil":
        return [Image.fromarray(frame) for chunk in chunks for frame in to_bytes(chunk)]
    if output_type == "np":
        return np.concatenate([chunk.permute(0, 2, 3, 1).cpu().numpy() for chunk in chunks])
    return torch.cat(list(chunks))
