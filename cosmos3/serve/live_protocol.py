"""SGLang's realtime protocol: what a client sends, which of its actions go into a chunk, and frames as messages."""

import io
import math
from collections import deque
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import msgpack
import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, PositiveInt

from cosmos3.serve.errors import bad
from cosmos3.serve.parsing import UnsupportedFields, neutral

MAX_WAITING_ROWS = 4096
MAX_WAITING_PROMPTS = 64
FRAMES_PER_BATCH = {"raw": 16, "webp": 6, "jpeg": 6}
ENCODERS: dict[str, dict[str, int]] = {"webp": {"quality": 90, "method": 0}, "jpeg": {"quality": 95, "subsampling": 0}}
BARE_BYTES = 2**16  # From here up, a payload follows its header in a message of its own, which spares a copy.
UNSUPPORTED = UnsupportedFields(  # Beside those of /v1/videos.
    harmless=neutral("enable_teacache enable_upscaling profile profile_all_stages", False)
    | neutral("upscaling_model_path upscaling_scale num_profiled_timesteps allow_dynamic_batching x264_preset")
    | neutral("realtime_causal_sink_size realtime_causal_kv_cache_num_frames")
    | {"output_quality": ("default",)},
    essential={"n": (1,), "enhance_prompt": (False,), "frustum_geometry": ()},
)
Row = list[float]
PromptText = Annotated[str, Field(max_length=2**16)]


class ConditionInputs(BaseModel, strict=True, extra="forbid"):
    domain_name: str | None = None
    domain_id: int | None = None
    action_rows: list[Any] | None = None


class Init(BaseModel, strict=True, extra="allow"):
    """The client's first message has the `type` `init`, a `prompt`, and any of the fields below.

    `first_frame` is an image file's bytes, a data URL, or an [allowed](#access) path or URL. Without it, a causal
    checkpoint makes one from the prompt. `condition_inputs` holds `domain_name` or `domain_id`, and `action_rows`, a
    list of rows to begin with.

    It also takes `size`, `model`, `lora`, and [request fields](request-fields.md) other than files. Here the default
    preset is `diffusers`, the default `seed` is 42, and a smaller `first_frame` is not enlarged to `size`.
    """

    type: Literal["init"]
    prompt: PromptText
    first_frame: Any = None
    condition_inputs: ConditionInputs = ConditionInputs()
    max_chunks: PositiveInt | None = None
    """The session ends after this many chunks. `num_frames` and `seconds` have no effect."""
    lock_step: bool = False
    """Wait for each chunk's actions. A checkpoint that is not causal, such as tiny-world, needs it."""
    realtime_output_format: Literal["raw", "webp", "jpeg"] = "raw"
    """How frames are sent. `raw` is RGB bytes."""
    realtime_output_pacing: bool = False
    """Make at most `fps` frames a second. Unlike in SGLang, an event does not cut the wait short."""
    realtime_preview_max_width: PositiveInt | None = None
    """Scale WebP and JPEG frames down to this width."""
    output_compression: Annotated[int, Field(ge=0, le=100)] | None = None
    """The quality of WebP and JPEG frames."""


class ClientEvent(BaseModel, strict=True):  # SGLang's clients add keys of their own.
    """Each later message has the `type` `event`, a `kind`, a `payload`, and an `event_id` if you wish.

    The kind `prompt` carries a new prompt, which holds from the next chunk. In lock-step, that is the chunk of the next
    row that you send. The kind `action` carries one of these:

    - One row. A free-running session holds it until the next event. In lock-step it leads to one frame.
    - A list of rows, each played once. In a free-running session they replace whatever was held or waiting. In
      lock-step they follow the rows that wait.
    - `{"mode": "state", "transitions": [{"actions": row}, ...]}`, for a free-running session only. The last row is
      held, and one that was let go between two chunks still counts for a frame.

    A free-running session that has no action plays the idle row, which keeps the poses and grippers as they are and is
    otherwise zero. On Sim-Bimanual, a held row is motion in metres and other rows are normalised, unless
    `action_format` chooses one kind for all.
    """

    type: Literal["event"]
    kind: Literal["action", "prompt"]
    payload: Any
    event_id: int | None = None


class PromptEvent(BaseModel, strict=True):
    payload: PromptText


class StateTransition(BaseModel):
    actions: list[Any]


class StatePayload(BaseModel):
    mode: Literal["state"]
    transitions: list[StateTransition]


class ChunkActions(NamedTuple):
    rows: list[Row]
    event_id: int | None  # Of the latest event that has rows in it.
    prompt: str | None  # If it changes here.
    is_held: bool = False  # Else each row was sent to be played once.


class FreeRunning:
    """There is always a next chunk: of a script, or of the row that is held. Each replaces the other."""

    def __init__(self, size: int, idle: Row) -> None:
        self.size = size
        self.idle = idle
        self._script: deque[Row] = deque()
        self._held = idle
        self._tap: list[Row] = []
        self._script_id: int | None = None
        self._held_id: int | None = None
        self._prompt: str | None = None

    def add_row(self, row: Row, event_id: int | None) -> None:
        self.add_states([row], event_id)

    def add_states(self, rows: list[Row], event_id: int | None) -> None:
        self._script.clear()
        for row in rows:
            self._held = row
            self._held_id = event_id
            if row != self.idle:  # A key that goes down and up between two chunks still counts for one frame.
                self._tap = [row]

    def add_script(self, rows: list[Row], event_id: int | None) -> None:
        self.add_states([self.idle], None)
        self._tap = []
        self._script = deque(rows)
        self._script_id = event_id

    def add_prompt(self, prompt: str) -> None:
        self._prompt = prompt

    def take(self) -> ChunkActions | None:
        if self._script:
            rows = [self._script.popleft() if self._script else self.idle for _ in range(self.size)]
            chunk = ChunkActions(rows, self._script_id, self._prompt)
        else:
            rows = (self._tap + [self._held] * self.size)[: self.size]
            chunk = ChunkActions(rows, self._held_id, self._prompt, is_held=True)
        self._tap = []
        self._prompt = None
        return chunk


class LockStep:
    """Each row is played once, in order. What a chunk holds never depends on when the events came."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._taken = 0
        self._rows: deque[tuple[Row, int | None]] = deque()
        self._prompts: dict[int, str] = {}  # By the chunk that each begins with.

    def add_row(self, row: Row, event_id: int | None) -> None:
        self.add_script([row], event_id)

    def add_states(self, rows: list[Row], event_id: int | None) -> None:
        raise bad("payload", "holds states, which depend on the clock. In lock-step, send a row or a list of rows.")

    def add_script(self, rows: list[Row], event_id: int | None) -> None:
        count = len(self._rows) + len(rows)
        if count > MAX_WAITING_ROWS:
            raise bad("payload", f"would leave {count} rows waiting, over the limit of {MAX_WAITING_ROWS}. Wait.")
        self._rows.extend((row, event_id) for row in rows)

    def add_prompt(self, prompt: str) -> None:
        index = self._taken + len(self._rows) // self.size
        if len(self._prompts.keys() | {index}) > MAX_WAITING_PROMPTS:
            raise bad("payload", f"is a prompt, but {MAX_WAITING_PROMPTS} already wait. Send it later.")
        self._prompts[index] = prompt

    def take(self) -> ChunkActions | None:
        if len(self._rows) < self.size:
            return None
        taken = [self._rows.popleft() for _ in range(self.size)]
        prompt = self._prompts.pop(self._taken, None)
        self._taken += 1
        return ChunkActions([row for row, _ in taken], taken[-1][1], prompt)

    def clear(self) -> None:
        self._rows.clear()
        self._prompts.clear()


@dataclass(frozen=True)
class FrameFormat:
    """The server sends four types of message.

    - `frame_batch` has up to 16 raw frames, or 6 encoded ones, in `payload`. It describes them with `width`, `height`,
      `num_frames`, `content_type` and, if they are encoded, `payload_lengths`. `chunk_index`, `frame_batch_index` and
      `is_final_frame_batch` give its place, and `event_id` names the latest action in it.
    - `frame_batch_header` replaces it from 64 KiB up. It has no `payload`, and the next message is the bare bytes.
    - `chunk_stats` follows each chunk, with its sizes, any `warnings`, and times such as `scheduler_forward_ms` and
      `chunk_total_ms`. They show whether the device keeps up with real time.
    - `error` has the cause in `content`, and any `event_id` that it concerns.

    Chunk 0 begins with the first frame. In lock-step that frame comes at once, in a batch of its own. Its `chunk_shape`
    says how many rows make a chunk, and how wide they are.
    """

    name: str = "raw"
    quality: int | None = None
    max_width: int | None = None

    @property
    def content_type(self) -> str:
        return "application/x-raw-rgb" if self.name == "raw" else f"image/{self.name}"

    def batches(self, count: int) -> int:
        return math.ceil(count / FRAMES_PER_BATCH[self.name])

    def pack(self, frames: np.ndarray, about: dict[str, Any], before: int = 0, after: int = 0) -> list[bytes]:
        """`frames` are uint8 `[frames, height, width, 3]`. Their chunk has so many batches `before` and `after`."""
        size = FRAMES_PER_BATCH[self.name]
        total = before + self.batches(len(frames)) + after
        messages = []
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
        shown_height = max(round(height * shown_width / width), 1)
        files = []
        for frame in frames:
            image = Image.fromarray(frame).resize((shown_width, shown_height), Image.Resampling.BICUBIC)
            options = ENCODERS[self.name] | ({"quality": self.quality} if self.quality else {})
            file = io.BytesIO()
            image.save(file, self.name, **options)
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
