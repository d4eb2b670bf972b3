"""What makes the reasoner a language model: the chat template, the text head and the vision encoder."""

import copy
import functools
import inspect
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosmos3.checkpoint.names import TEXT_HEAD
from cosmos3.engine.interface import Conversation, Picture
from cosmos3.engine.text.grammar import Grammars
from cosmos3.engine.text.pictures import IMAGE, VIDEO, VisionInput, look_at, positions_of
from cosmos3.errors import InputError, warn
from cosmos3.quant import ops
from cosmos3.runtime.model import Model
from cosmos3.runtime.vision import VisionEncoder

TOOLS_NOTE = (
    'You can call these tools. To do so, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>.\n{tools}'
)
THINKING = "enable_thinking"  # Edge's template has it on unless told otherwise.


def without_thinking(conversation: Conversation) -> Conversation:
    """A schema binds the first token, so the answer would be written where the model expects to think."""
    variables = conversation.variables or {}
    if variables.get(THINKING):
        warn("Thinking is off, as the reply must follow a schema from its first token.")
    return replace(conversation, variables={**variables, THINKING: False})


@dataclass(frozen=True)
class Prompt:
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

    def __init__(self, model: Model) -> None:
        self.model, self.template = model, model.tokenizer.inner
        self.tokenizer = copy.deepcopy(self.template.backend_tokenizer)  # Nothing changes it, so threads share it.
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.endings = {self.template.eos_token_id, self.tokenizer.token_to_id("<|endoftext|>")} - {None}
        self.grammars = Grammars(self.tokenizer, model.config.vocab_size, self.template.eos_token_id)
        self._head: list[Tensor] | None = None
        self._eyes: nn.ModuleDict | None = None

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
        self._head = self._eyes = None

    def read(self, given: Conversation | str | Sequence[int], most_tokens: int) -> Prompt:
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
        grids = {int(first): s.grid[1:] for s, own in placed for first in own.view(s.grid[0], -1)[:, 0]}
        return Prompt(tokens, positions_of(len(tokens), grids), placed)

    def see(self, vision_input: VisionInput) -> list[Tensor]:
        self._eyes = self._eyes or self.vision.load(self.model.device, self.model.placement.dtype)
        return self.vision.encode(self._eyes, vision_input.pixels, vision_input.patching)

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

        messages: list[Mapping[str, Any]] = [
            plain({**m, "content": None})
            | {"content": "".join(map(as_text, [c] if isinstance(c := m.get("content") or "", str) else c))}
            for m in conversation.messages
        ]
        tools = list(conversation.tools) or None
        source, variables = self.template.get_chat_template(tools=tools), conversation.variables or {}
        for name, value in variables.items():  # They share the call with transformers' own arguments.
            if name == "messages" or name in inspect.signature(self.template.apply_chat_template).parameters:
                raise InputError(f"chat_template_kwargs cannot set {name}. Remove it.")
            if not re.search(rf"\b{re.escape(name)}\b", source) and (name, value) != (THINKING, False):
                warn(f"{name:.80} has no effect: the model's chat template does not read it.")
        if "tools" not in source:  # It would drop them, and the calls, unsaid.
            calls = [plain(_calls_as_text(m)) for m in conversation.messages]
            messages = [{**m, "content": m["content"] + own} for m, own in zip(messages, calls, strict=True)]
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
