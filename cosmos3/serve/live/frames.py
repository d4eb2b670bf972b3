"""Frames as the socket's messages."""

import io
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
from PIL import Image

FRAMES_PER_BATCH = {"raw": 16, "webp": 6, "jpeg": 6}
ENCODERS: dict[str, dict[str, int]] = {"webp": {"quality": 90, "method": 0}, "jpeg": {"quality": 95, "subsampling": 0}}
BARE_BYTES = 2**16  # From here up, a payload follows its header in a message of its own, which spares a copy.


@dataclass(frozen=True)
class FrameFormat:
    name: str = "raw"
    quality: int | None = None
    max_width: int | None = None

    @property
    def content_type(self) -> str:
        return "application/x-raw-rgb" if self.name == "raw" else f"image/{self.name}"

    def batches(self, count: int) -> int:
        return -(-count // FRAMES_PER_BATCH[self.name])

    def pack(self, frames: np.ndarray, about: dict[str, Any], before: int = 0, after: int = 0) -> list[bytes]:
        """`frames` are uint8 `[frames, height, width, 3]`. Their chunk has so many batches `before` and `after`."""
        messages, size, total = [], FRAMES_PER_BATCH[self.name], before + self.batches(len(frames)) + after
        for index, start in enumerate(range(0, len(frames), size), before):
            batch = frames[start : start + size]
            payload, layout = self._encode(batch)
            header = {
                **{name: value for name, value in about.items() if value is not None},
                "content_type": self.content_type,
                "num_frames": len(batch),
                "total_size": len(payload),
                "frame_batch_index": index,
                "num_frame_batches": total,
                "is_final_frame_batch": index == total - 1,
                **layout,
            }
            if len(payload) < BARE_BYTES:
                messages.append(msgpack.packb({"type": "frame_batch", **header, "payload": payload}))
            else:
                messages += [msgpack.packb({"type": "frame_batch_header", **header}), payload]
        return messages

    def _encode(self, frames: np.ndarray) -> tuple[bytes, dict[str, Any]]:
        height, width = frames.shape[1:3]
        layout = {"width": width, "height": height, "channels": 3, "bytes_per_frame": frames[0].nbytes}
        if self.name == "raw":
            return frames.tobytes(), layout | {"format": "rgb24", "encoding": "raw", "raw_size": frames.nbytes}
        shown_width = min(self.max_width or width, width)
        shown_height, files = max(round(height * shown_width / width), 1), []
        for frame in frames:
            image = Image.fromarray(frame).resize((shown_width, shown_height), Image.Resampling.BICUBIC)
            options = ENCODERS[self.name] | ({"quality": self.quality} if self.quality else {})
            image.save(file := io.BytesIO(), self.name, **options)
            files.append(file.getvalue())
        return b"".join(files), layout | {
            "format": self.name,
            "encoding": self.name,
            "source_width": width,
            "source_height": height,
            **dict.fromkeys(("width", "preview_width"), shown_width),
            **dict.fromkeys(("height", "preview_height"), shown_height),
            "payload_lengths": [len(file) for file in files],
        }
