"""The reasoner over a paged K/V cache. Chat and the diffusion loop's prompts both go through it."""

import itertools
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.engine.pool import BLOCK_TOKENS, BlockPool, Chain, Table, blocks_for
from cosmos3.model.attention.dense import attention, sdpa_priority
from cosmos3.model.config import ModelConfig
from cosmos3.model.interrupt import check_interrupt
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV, Reasoner
from cosmos3.model.rope import rope_at
from cosmos3.quant.precision import Precision

KEYS, VALUES = 0, 1
LONG_NEGATIVE_PROMPT = 256  # In tokens. It is worth an entry of its own, which other prompts can share.


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * dtype.itemsize


@dataclass(eq=False)
class Context:
    """A sequence in the cache."""

    contents: list[int]  # Its token ids, with a picture's digest in place of each of the picture's.
    chain: Chain
    table: Table
    length: int  # How many of `contents` have their K/V written.


@dataclass(frozen=True)
class Chunk:
    """The next tokens of a context."""

    context: Context
    x: Tensor  # [tokens, hidden]
    positions: Tensor  # [tokens, 3] float32
    deep: Sequence[Tensor] = field(default=())  # Pictures' features, added to `x` after each of the first blocks.


class PagedReasoner:
    def __init__(self, reasoner: Reasoner, tokens: int) -> None:
        self.reasoner, self.pool, config = reasoner, BlockPool(tokens // BLOCK_TOKENS), reasoner.config
        self.capacity = self.pool.count * BLOCK_TOKENS
        self._shape = (2, config.num_hidden_layers, self.capacity, config.num_key_value_heads, config.head_dim)
        self.store = torch.empty(self._shape, dtype=reasoner.dtype, device=reasoner.device)
        self.weight_version = 0  # Raise it when the weights change.
        self.prompt_tokens = self.cached_tokens = 0
        self._adapters: weakref.WeakKeyDictionary[Lora, int] = weakref.WeakKeyDictionary()
        self._serials = itertools.count(1)  # Unlike `id`, never reused.

    def free(self) -> None:
        """Give the memory back until the next `open`. No context may be open."""
        self.pool.forget()
        self.store = self.store.new_empty(0)

    def open(
        self, contents: Sequence[int], blocks: int, precision: Precision, lora: Lora | None, reuse: bool = True
    ) -> Context | None:
        """Reserve `blocks`, or return None. The last token is always left to compute, as its output may be wanted."""
        if not self.store.numel():
            self.store = self.store.new_empty(self._shape)
        chain = Chain(self._salt(precision, lora))
        if (table := self.pool.open(chain.extend(contents[:-1]) if reuse else (), blocks)) is None:
            return None
        context = Context(list(contents), chain, table, len(table.blocks) * BLOCK_TOKENS)
        self.prompt_tokens += len(contents)
        self.cached_tokens += context.length
        return context

    def fork(self, parent: Context, promised: int) -> Context:
        """Full blocks are shared. Both will write to the last one, so it is copied."""
        chain = Chain(parent.chain.salt, list(parent.chain.hashes))
        child = Context(list(parent.contents), chain, self.pool.fork(parent.table, promised), parent.length)
        try:
            self.pool.grow(child.table, blocks_for(child.length))
            tail = slice(child.table.published * BLOCK_TOKENS, None)
            source, target = (self._slots(context.table, child.length)[tail] for context in (parent, child))
            self.store[:, :, target] = self.store[:, :, source]
        except BaseException:
            self.close(child)
            raise
        return child

    def close(self, context: Context) -> None:
        self.pool.close(context.table)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.reasoner.embedding[list(tokens)].to(self.reasoner.device, self.reasoner.dtype)

    def run(self, chunks: Sequence[Chunk], precision: Precision, lora: Lora | None) -> Sequence[Tensor]:
        """The last block's output for each chunk, from one pass over the weights. Until `commit`, it can be redone."""
        lengths = [len(chunk.x) for chunk in chunks]
        for chunk in chunks:
            self.pool.grow(chunk.context.table, blocks_for(chunk.context.length + len(chunk.x)))
        slots = [self._slots(chunk.context.table, chunk.context.length + len(chunk.x)) for chunk in chunks]
        new = torch.cat([own[-length:] for own, length in zip(slots, lengths, strict=True)])
        x = torch.cat([chunk.x for chunk in chunks])
        rope = rope_at(torch.cat([chunk.positions for chunk in chunks]).to(x.device), self.reasoner.config)
        for index, block in enumerate(self.reasoner.blocks):
            check_interrupt()
            mode, adapters = precision.of_block(index), lora.reasoner[index] if lora else None
            q, k, v, _ = block.before_attention(x, rope, mode, adapters)
            layer = self.store[:, index]
            layer[KEYS, new], layer[VALUES, new] = k, v
            attended = [
                _attend(queries, layer[KEYS].index_select(0, own), layer[VALUES].index_select(0, own))
                for queries, own in zip(q.split(lengths), slots, strict=True)
            ]
            x = block.after_attention(x, torch.cat(attended), mode, adapters)
            for chunk, rows in zip(chunks, x.split(lengths), strict=True):
                if index < len(chunk.deep):
                    rows += chunk.deep[index]
        return x.split(lengths)

    def commit(self, chunk: Chunk) -> None:
        context = chunk.context
        context.length += len(chunk.x)
        self.pool.publish(context.table, context.chain.extend(context.contents)[: context.length // BLOCK_TOKENS])

    def read(self, prompts: Sequence[Sequence[int]], precision: Precision, lora: Lora | None) -> list[PromptKV]:
        """The loop's `PromptReader`. The results are copies, so a long video holds no block while it runs.

        They depend on `prompts` alone. Continuing a cached prefix would round differently from reading it all, and
        native steps spread that into another clip. So an entry is found whole, or it is read again whole.
        """
        is_shared = LONG_NEGATIVE_PROMPT <= len(prompts[-1]) <= self.capacity
        entries = [[prompt] for prompt in prompts] if is_shared else [prompts]
        return [kv for entry in entries for kv in self._read_entry(entry, precision, lora)]

    def _read_entry(self, prompts: Sequence[Sequence[int]], precision: Precision, lora: Lora | None) -> list[PromptKV]:
        lengths = [len(prompt) for prompt in prompts]
        blocks = blocks_for(total := sum(lengths))
        salt = self._salt(precision, lora) + repr([list(prompt) for prompt in prompts]).encode()
        hashes = Chain(salt).extend([0] * blocks * BLOCK_TOKENS)  # The salt says it all, and the last block counts too.
        self.prompt_tokens += total
        if (table := self.pool.open(hashes, blocks)) is None:  # Chats hold the cache, which is no reason to wait.
            return self.reasoner.read(prompts, precision, lora)
        try:
            self.pool.grow(table, blocks)
            slots, (keys, values) = self._slots(table, total).split(lengths), self.store
            if table.published == blocks:
                self.cached_tokens += total
                return [PromptKV(keys[:, own].unbind(), values[:, own].unbind()) for own in slots]
            read = self.reasoner.read(prompts, precision, lora)
            for own, kv in zip(slots, read, strict=True):
                for layer, rows in enumerate(zip(kv.keys, kv.values, strict=True)):
                    keys[layer, own], values[layer, own] = rows
            self.pool.publish(table, hashes)
            return read
        finally:
            self.pool.close(table)

    def _salt(self, precision: Precision, lora: Lora | None) -> bytes:
        adapter = 0 if lora is None else self._adapters.setdefault(lora, next(self._serials))
        return repr((self.weight_version, adapter, precision.native, sorted(precision.pinned))).encode()

    def _slots(self, table: Table, length: int) -> Tensor:
        starts = torch.tensor(table.blocks) * BLOCK_TOKENS
        return (starts[:, None] + torch.arange(BLOCK_TOKENS)).flatten()[:length].to(self.store.device)


def text_positions(first: int, count: int) -> Tensor:
    return torch.arange(first, first + count, dtype=torch.float32)[:, None].expand(-1, 3)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention for queries that are the last `len(q)` of the sequence. Their shapes hardly ever repeat."""
    if len(q) in (1, len(k)):
        return attention(q, k, v, causal=len(q) > 1, avoid_cudnn=True)
    # With a mask, fast kernels do not take grouped keys. So the heads of a group become more queries of one head.
    tokens, heads, _ = q.shape
    groups = heads // k.shape[1]
    mask = torch.ones(tokens, len(k), dtype=torch.bool, device=q.device).tril(len(k) - tokens).repeat(groups, 1)
    queries = q.transpose(0, 1).reshape(1, k.shape[1], groups * tokens, -1)
    with sdpa_priority(avoid_cudnn=True) if q.is_cuda else nullcontext():
        out = F.scaled_dot_product_attention(queries, k.transpose(0, 1)[None], v.transpose(0, 1)[None], mask)
    return out.reshape(heads, tokens, -1).transpose(0, 1)
