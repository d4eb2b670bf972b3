"""What makes the reasoner a language model: the chat template, the text head and the vision encoder."""

import copy
import functools
import hashlib
import inspect
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from cosmos3.checkpoint.names import TEXT_HEAD
from cosmos3.engine.interface import Conversation, Picture
from cosmos3.errors import InputError, warn
from cosmos3.media.read import MAX_HELD_PIXELS, video_frames, video_timing
from cosmos3.quant import ops
from cosmos3.runtime.vision import PIXELS, Patching, VisionEncoder

if TYPE_CHECKING:  # It imports diffusers, which is slow, and a dry run is quick.
    from cosmos3.runtime.model import Model

TOOLS_NOTE = (
    'You can call these tools. To do so, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>.\n{tools}'
)
THINKING = "enable_thinking"  # Edge's template has it on unless told otherwise.
START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
VIDEO_FPS, MIN_FRAMES, MAX_FRAMES = 2.0, 4, 768  # How the reasoner's training videos were sampled.
TOKEN_SIDE = 32  # In pixels, as published.
HELD_PIXELS = 2**26  # In all of a video's sampled frames. Qwen3-VL's processor keeps 25 million.


@dataclass(frozen=True)
class VisionInput:
    pixels: Tensor  # uint8 [frames, height, width, 3]
    patching: Patching
    grid: tuple[int, int, int]  # Tokens along time, height and width.
    text: str  # What stands for it in the prompt.
    digest: int  # Above any token id.


def without_thinking(conversation: Conversation) -> Conversation:
    """A schema binds the first token, so the answer would be written where the model expects to think."""
    variables = conversation.variables or {}
    if variables.get(THINKING):
        warn("Thinking is off, as the reply must follow a schema from its first token.")
    return replace(conversation, variables={**variables, THINKING: False})


@dataclass(frozen=True)
class TokenizedPrompt:
    tokens: list[int]
    positions: Tensor  # [tokens, 3]
    vision_inputs: list[tuple[VisionInput, Tensor]]  # Each with the indexes of its tokens.

    @property
    def contents(self) -> list[int]:
        """What the cache knows it by: all pictures have the same token, so their digests stand in."""
        contents = list(self.tokens)
        for vision_input, indexes in self.vision_inputs:
            for index in indexes.tolist():
                contents[index] = vision_input.digest
        return contents


class Language:
    """Weights come to the device on first use, so a server that only makes videos never holds them."""

    def __init__(self, model: "Model") -> None:
        self.model = model
        self.template = model.tokenizer.inner
        self._head: list[Tensor] | None = None
        self._vision_weights: nn.ModuleDict | None = None

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A copy that nothing changes, so threads share it."""
        tokenizer = copy.deepcopy(self.template.backend_tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def stop_tokens(self) -> set[int]:
        return {self.template.eos_token_id, self.tokenizer.token_to_id("<|endoftext|>")} - {None}

    @functools.cached_property
    def grammar_vocabulary(self) -> Any:
        from llguidance import LLTokenizer

        width = max(self.model.config.vocab_size, self.tokenizer.get_vocab_size())
        return LLTokenizer(self.tokenizer.to_str(), n_vocab=width, eos_token=self.template.eos_token_id)

    @functools.cached_property
    def vision(self) -> VisionEncoder:
        return VisionEncoder(self.model.checkpoint)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    @property
    def nbytes(self) -> int:
        config, vision = self.model.config, vars(self).get("vision")
        parameters = config.vocab_size * config.hidden_size + (vision.parameters if vision else 0)
        return parameters * self.model.placement.dtype.itemsize

    def unload(self) -> None:
        self._head = self._vision_weights = None

    def read(self, given: Conversation | str | Sequence[int], most_tokens: int) -> TokenizedPrompt:
        if missing := set(TEXT_HEAD) - self.model.weights.shards.entries.keys():
            raise InputError(f"{self.model.checkpoint.source.name} lacks {min(missing)}, so it cannot write text.")
        vision_inputs: list[VisionInput] = []
        text = self._render(given, vision_inputs, most_tokens) if isinstance(given, Conversation) else given
        # Tokenizing takes a hundred times the text's size in memory, so what cannot fit is refused unread.
        if len(text) > most_tokens * self._longest_token:
            raise InputError(f"prompt can never fit: the cache holds {most_tokens} tokens. Send less.")
        if isinstance(text, str):
            tokens = self.tokenizer.encode(text, add_special_tokens=not isinstance(given, Conversation)).ids
        else:
            tokens = list(text)
        if not tokens or not all(0 <= token < self.model.config.vocab_size for token in tokens):
            raise InputError(f"prompt must have at least one token, with ids below {self.model.config.vocab_size}.")
        pads = {self.tokenizer.token_to_id(pad) for pad in (IMAGE, VIDEO) if vision_inputs}
        indexes = torch.tensor([index for index, token in enumerate(tokens) if token in pads], dtype=torch.long)
        counts = [math.prod(vision_input.grid) for vision_input in vision_inputs]
        if len(indexes) != sum(counts):
            raise InputError("messages hold a picture that the model's chat template leaves out or repeats. Move it.")
        placed = list(zip(vision_inputs, indexes.split(counts), strict=True)) if vision_inputs else []
        grids: dict[int, tuple[int, int]] = {}
        for vision_input, own in placed:
            frames, rows, columns = vision_input.grid
            grids |= dict.fromkeys(own.view(frames, -1)[:, 0].tolist(), (rows, columns))
        return TokenizedPrompt(tokens, positions_of(len(tokens), grids), placed)

    def see(self, vision_input: VisionInput) -> list[Tensor]:
        if self._vision_weights is None:
            self._vision_weights = self.vision.load(self.model.device, self.model.placement.dtype)
        return self.vision.encode(self._vision_weights, vision_input.pixels, vision_input.patching)

    def logits(self, x: Tensor) -> Tensor:  # [rows, hidden] -> [rows, vocab] float32
        if self._head is None:
            stored = self.model.weights.shards.read(TEXT_HEAD)
            self._head = [stored[name].to(x.device, x.dtype) for name in TEXT_HEAD]
        norm, weight = self._head
        return F.linear(ops.rms_norm(x, norm, self.model.config.rms_norm_eps), weight).float()

    def _render(self, conversation: Conversation, vision_inputs: list[VisionInput], most_tokens: int) -> str:
        plain = self.model.tokenizer.as_text

        def as_text(part: str | Picture) -> str:
            if isinstance(part, str):
                return plain(part)
            left = most_tokens - sum(math.prod(vision_input.grid) for vision_input in vision_inputs)
            vision_inputs.append(look_at(part, self.vision.patchings[part.seconds is not None], left))
            return vision_inputs[-1].text

        messages = []
        for message in conversation.messages:
            content = message.get("content") or ""
            parts = [content] if isinstance(content, str) else content
            messages.append(plain({**message, "content": None}) | {"content": "".join(map(as_text, parts))})
        tools = list(conversation.tools) or None
        source = self.template.get_chat_template(tools=tools)
        variables = conversation.variables or {}
        for name, value in variables.items():  # They share the call with transformers' own arguments.
            if name == "messages" or name in inspect.signature(self.template.apply_chat_template).parameters:
                raise InputError(f"chat_template_kwargs cannot set {name}. Remove it.")
            if not re.search(rf"\b{re.escape(name)}\b", source) and (name, value) != (THINKING, False):
                warn(f"{name:.80} has no effect: the model's chat template does not read it.")
        if "tools" not in source:  # It would drop them, and the calls, unsaid.
            for message, given in zip(messages, conversation.messages, strict=True):
                message["content"] += plain(_calls_as_text(given))
            if tools:
                messages.insert(0, {"role": "system", "content": TOOLS_NOTE.format(tools=plain(json.dumps(tools)))})
        try:
            return self.template.apply_chat_template(
                messages, tools=plain(tools), tokenize=False, add_generation_prompt=True, **plain(variables)
            )
        except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
            raise InputError(f"messages do not suit the model's chat template ({error}).") from None


def _calls_as_text(message: Mapping[str, Any]) -> str:
    return "".join(f"<tool_call>{json.dumps(c['function'])}</tool_call>" for c in message.get("tool_calls") or ())


def sample_video(
    location: str, fps: float = VIDEO_FPS, count: int | None = None, most_pixels: int = MAX_HELD_PIXELS
) -> Picture:
    """`count` evenly spaced frames, or else about `fps` for each second."""
    timing = video_timing(location)
    total = len(timing.shown)
    count = min(count or max(int(total / timing.fps * fps + 1e-6), MIN_FRAMES), MAX_FRAMES, total)
    wanted = np.linspace(0, total - 1, count).round().astype(int).tolist()
    frames = []
    for frame in video_frames(location, wanted):
        if count * frame.width * frame.height > most_pixels:
            raise InputError(f"{location}: {count} frames of it are over the limit of {most_pixels:,} pixels.")
        scale = math.sqrt(HELD_PIXELS / (count * frame.width * frame.height))
        if scale < 1:
            frame = frame.resize((math.ceil(frame.width * scale), math.ceil(frame.height * scale)))
        frames.append(frame)
    return Picture(frames, [index / timing.fps for index in wanted])


def shrink_photo(image: Image.Image, most_pixels: int | None) -> Image.Image:
    """As `look_at` will under the published settings, so that no chat waits with a photo at its full size."""
    scale = math.sqrt(max(most_pixels or 0, PIXELS[0][1]) / (image.width * image.height))
    width, height = (max(int(side * scale / TOKEN_SIDE), 1) * TOKEN_SIDE for side in image.size)
    return image if scale >= 1 else image.resize((width, height), Image.Resampling.BICUBIC)


def look_at(picture: Picture, patching: Patching, most_tokens: int) -> VisionInput:
    """As the reasoner was trained to see it: resized to whole tokens, with a timestamp before each frame."""
    # A patch spans several frames, so the last frame repeats to fill it. An image is a video that stands still.
    spare = -len(picture.frames) % patching.frames
    count = len(picture.frames) + spare
    unit = patching.patch * patching.merge
    height, width = _size(picture, patching, 1 if picture.seconds is None else count)
    time, rows, columns = count // patching.frames, height // unit, width // unit
    if time * rows * columns > most_tokens:
        raise InputError(f"The pictures take more tokens than the cache holds ({most_tokens} left). Send less.")
    in_rgb = (frame if frame.mode == "RGB" else frame.convert("RGB") for frame in picture.frames)  # It always copies.
    frames = [np.asarray(frame.resize((width, height), Image.Resampling.BICUBIC)) for frame in in_rgb]
    pixels = np.stack(frames + frames[-1:] * spare)
    if picture.seconds is None:
        text = f"{START}{IMAGE * (rows * columns)}{END}"
    else:
        spans = np.reshape([*picture.seconds, *[picture.seconds[-1]] * spare], (time, -1))
        text = "".join(f"<{(s[0] + s[-1]) / 2:.1f} seconds>{START}{VIDEO * (rows * columns)}{END}" for s in spans)
    digest = hashlib.sha256(repr((pixels.shape, patching)).encode())
    digest.update(pixels.data)
    grid = (time, rows, columns)
    return VisionInput(torch.from_numpy(pixels), patching, grid, text, int(f"1{digest.hexdigest()[:32]}", 16))


def positions_of(length: int, grids: dict[int, tuple[int, int]]) -> Tensor:  # [length, 3] float32
    """`grids` holds each frame's rows and columns, by its first token. A frame takes one step in time."""
    parts, index, clock = [], 0, 0
    for start, (rows, columns) in [*grids.items(), (length, (0, 0))]:
        parts.append(torch.arange(clock, clock + start - index)[:, None].expand(-1, 3))
        clock += start - index
        parts.append(clock + torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)))
        index = start + rows * columns
        clock += max(rows, columns)
    return torch.cat(parts).float()


def _size(picture: Picture, patching: Patching, frames: int) -> tuple[int, int]:
    """The nearest size in whole tokens that keeps the shape, and the area within its bounds."""
    width, height = picture.frames[0].size
    unit = patching.patch * patching.merge
    least = picture.min_pixels or patching.min_pixels
    most = picture.max_pixels or patching.max_pixels
    sides = [round(side / unit) for side in (height, width)]
    area = frames * math.prod(sides) * unit**2
    if area > most:
        sides = [math.floor(side / math.sqrt(frames * height * width / most) / unit) for side in (height, width)]
    elif area < least:
        sides = [math.ceil(side * math.sqrt(least / (frames * height * width)) / unit) for side in (height, width)]
    return max(sides[0], 1) * unit, max(sides[1], 1) * unit
