"""The prompt cache holds the reasoner's keys and values in blocks of 16 tokens (Kwon et al., 2023).

A block is reused only for the same tokens, pictures, adapter, precision and weights, and the least recently used ones
go first. Text reuses any cached prefix. A clip's prompts are cached whole, and a negative prompt of 256 tokens or more
has its own entry. A text request is refused if its prompt and the `max_tokens` of all its choices exceed
`--cache-tokens`.
"""

import hashlib
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.model.attention.dense import attention, sdpa_priority
from cosmos3.model.config import ModelConfig
from cosmos3.model.interrupt import check_interrupt
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV, Reasoner
from cosmos3.model.streams import rope_at
from cosmos3.quant.precision import Precision

BLOCK_TOKENS = 16
KEYS, VALUES = 0, 1
KEPT_TOKENS = 384  # The latest copy of an entry stays if it is no longer, as a robot repeats its prompt.
LONG_NEGATIVE_PROMPT = 256  # In tokens. It is worth an entry of its own, which other prompts can share.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass
class HashChain:
    """The hash of each full block of a sequence. It covers all before the block too, so equal hashes mean equal K/V."""

    salt: bytes  # Whatever else changes K/V.
    hashes: list[bytes] = field(default_factory=list)

    def extend(self, contents: Sequence[int]) -> list[bytes]:
        """`contents` is the whole sequence so far."""
        for start in range(len(self.hashes) * BLOCK_TOKENS, len(contents) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            before = self.hashes[-1] if self.hashes else self.salt
            block = ",".join(map(str, contents[start : start + BLOCK_TOKENS]))
            self.hashes.append(hashlib.sha256(before + block.encode()).digest())
        return self.hashes


@dataclass(eq=False)
class BlockTable:
    """One sequence's blocks in order, and how many more it was promised."""

    blocks: list[int]
    promised: int
    published: int  # Its first blocks, which are full and never written again.


class BlockPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self.promised = self.evictions = 0
        self.references = [0] * count
        self._empty = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Unreferenced but findable; least recently used first.
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle) - self.promised

    def open(self, hashes: Sequence[bytes], most: int) -> BlockTable | None:
        """Share the longest known prefix of `hashes`, and promise the rest of `most` blocks; None if they are short."""
        shared = [self._by_hash[known] for known in itertools.takewhile(self._by_hash.__contains__, hashes)]
        if most - len(shared) + sum(block in self._idle for block in shared) > self.available:
            return None
        self.promised += most - len(shared)
        return self._share(shared, most - len(shared))

    def fork(self, parent: BlockTable, promised: int) -> BlockTable:
        """Share the parent's full blocks, and take over that many of its promised ones."""
        assert promised <= parent.promised
        parent.promised -= promised
        return self._share(parent.blocks[: parent.published], promised)

    def grow(self, table: BlockTable, blocks: int) -> None:
        while len(table.blocks) < blocks:
            assert table.promised > 0, "A sequence outgrew its reservation."
            table.promised -= 1
            self.promised -= 1
            block = self._empty.pop() if self._empty else self._evict()
            table.blocks.append(block)
            self.references[block] = 1

    def publish(self, table: BlockTable, hashes: Sequence[bytes]) -> None:
        """Let others find the first `len(hashes)` blocks, which are now written."""
        for digest, block in zip(hashes[table.published :], table.blocks[table.published :], strict=False):
            if digest not in self._by_hash:
                self._by_hash[digest] = block
                self._hash_of[block] = digest
        table.published = len(hashes)

    def close(self, table: BlockTable) -> None:
        for block in reversed(table.blocks):  # The tail goes first, as it is of no use without the head.
            self.references[block] -= 1
            if self.references[block] == 0 and block in self._hash_of:
                self._idle[block] = None
            elif self.references[block] == 0:
                self._empty.append(block)
        self.promised -= table.promised
        table.blocks, table.promised, table.published = [], 0, 0

    def forget(self) -> None:
        """Nothing written so far will be found again. Sequences keep what they hold."""
        self._empty += self._idle
        for known in (self._idle, self._by_hash, self._hash_of):
            known.clear()

    def _share(self, blocks: list[int], promised: int) -> BlockTable:
        for block in blocks:
            self.references[block] += 1
            self._idle.pop(block, None)
        return BlockTable(blocks, promised, published=len(blocks))

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hash_of.pop(block)]
        self.evictions += 1
        return block


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * dtype.itemsize


@dataclass(eq=False)
class Context:
    """A sequence in the cache."""

    contents: list[int]  # Its token ids, with a picture's digest in place of each of the picture's.
    chain: HashChain
    table: BlockTable
    length: int  # How many of `contents` have their K/V written.


@dataclass(frozen=True)
class Segment:
    """The next tokens of a context."""

    context: Context
    x: Tensor  # [tokens, hidden]
    positions: Tensor  # [tokens, 3] float32
    deep: Sequence[Tensor] = field(default=())  # Pictures' features, added to `x` after each of the first blocks.


class PagedReasoner:
    def __init__(self, reasoner: Reasoner, tokens: int) -> None:
        config = reasoner.config
        self.reasoner = reasoner
        self.pool = BlockPool(tokens // BLOCK_TOKENS)
        self.capacity = self.pool.count * BLOCK_TOKENS
        self._shape = (2, config.num_hidden_layers, self.capacity, config.num_key_value_heads, config.head_dim)
        self.store = torch.empty(self._shape, dtype=reasoner.dtype, device=reasoner.device)
        self.prompt_tokens = self.cached_tokens = 0
        self._latest: dict[bytes, list[PromptKV]] = {}  # At most one copy, by its entry's salt.
        self._adapters: weakref.WeakKeyDictionary[Lora, int] = weakref.WeakKeyDictionary()
        self._serials = itertools.count(1)  # Unlike `id`, never reused.

    def free(self) -> None:
        """Give the memory back until the next `open`. No context may be open."""
        self.pool.forget()
        self._latest = {}
        self.store = self.store.new_empty(0)

    def open(
        self, contents: Sequence[int], blocks: int, precision: Precision, lora: Lora | None, reuse: bool = True
    ) -> Context | None:
        """Reserve `blocks`, or return None. The last token is always left to compute, as its output may be wanted."""
        if not self.store.numel():
            self.store = self.store.new_empty(self._shape)
        chain = HashChain(self._salt(precision, lora))
        if (table := self.pool.open(chain.extend(contents[:-1]) if reuse else (), blocks)) is None:
            return None
        context = Context(list(contents), chain, table, len(table.blocks) * BLOCK_TOKENS)
        self.prompt_tokens += len(contents)
        self.cached_tokens += context.length
        return context

    def fork(self, parent: Context, promised: int) -> Context:
        """Full blocks are shared. Both will write to the last one, so it is copied."""
        chain = HashChain(parent.chain.salt, list(parent.chain.hashes))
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

    def run(self, segments: Sequence[Segment], precision: Precision, lora: Lora | None) -> Sequence[Tensor]:
        """The last block's output for each segment, from one pass. Until `commit`, it can be redone."""
        lengths = [len(segment.x) for segment in segments]
        for segment in segments:
            self.pool.grow(segment.context.table, blocks_for(segment.context.length + len(segment.x)))
        slots = [self._slots(segment.context.table, segment.context.length + len(segment.x)) for segment in segments]
        new = torch.cat([own[-length:] for own, length in zip(slots, lengths, strict=True)])
        x = torch.cat([segment.x for segment in segments])
        rope = rope_at(torch.cat([segment.positions for segment in segments]).to(x.device), self.reasoner.config)
        for index, block in enumerate(self.reasoner.blocks):
            check_interrupt()
            mode = precision.of_block(index)
            adapters = lora.reasoner[index] if lora else None
            q, k, v, _ = block.before_attention(x, rope, mode, adapters)
            layer = self.store[:, index]
            layer[KEYS, new], layer[VALUES, new] = k, v
            attended = [
                _attend(queries, layer[KEYS].index_select(0, own), layer[VALUES].index_select(0, own))
                for queries, own in zip(q.split(lengths), slots, strict=True)
            ]
            x = block.after_attention(x, torch.cat(attended), mode, adapters)
            for segment, rows in zip(segments, x.split(lengths), strict=True):
                if index < len(segment.deep):
                    rows += segment.deep[index]
        return x.split(lengths)

    def commit(self, segment: Segment) -> None:
        context = segment.context
        context.length += len(segment.x)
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
        total = sum(lengths)
        blocks = blocks_for(total)
        salt = self._salt(precision, lora) + repr([list(prompt) for prompt in prompts]).encode()
        padding = [0] * blocks * BLOCK_TOKENS  # The salt says it all, and the last block counts too.
        hashes = HashChain(salt).extend(padding)
        self.prompt_tokens += total
        if (table := self.pool.open(hashes, blocks)) is None:  # Chats hold the cache, which is no reason to wait.
            return self.reasoner.read(prompts, precision, lora)
        try:
            self.pool.grow(table, blocks)
            if table.published == blocks:
                self.cached_tokens += total
                read = self._latest.get(salt) or self._copy(table, lengths)
                self._latest = {salt: read} if total <= KEPT_TOKENS else {}
                return [replace(kv) for kv in read]  # A rollout's memory is counted for as long as its own live.
            self._latest = {}
            slots = self._slots(table, total).split(lengths)
            read = self.reasoner.read(prompts, precision, lora)
            keys, values = self.store
            for own, kv in zip(slots, read, strict=True):
                for layer, rows in enumerate(zip(kv.keys, kv.values, strict=True)):
                    keys[layer, own], values[layer, own] = rows
            self.pool.publish(table, hashes)
            return read
        finally:
            self.pool.close(table)

    def _copy(self, table: BlockTable, lengths: list[int]) -> list[PromptKV]:
        slots = self._slots(table, sum(lengths)).split(lengths)
        return [PromptKV(*(part.index_select(1, own).unbind() for part in self.store)) for own in slots]

    def _salt(self, precision: Precision, lora: Lora | None) -> bytes:
        adapter = 0 if lora is None else self._adapters.setdefault(lora, next(self._serials))
        return repr((adapter, precision.native, sorted(precision.pinned))).encode()

    def _slots(self, table: BlockTable, length: int) -> Tensor:
        starts = torch.tensor(table.blocks) * BLOCK_TOKENS
        return (starts[:, None] + torch.arange(BLOCK_TOKENS)).flatten()[:length].to(self.store.device)


class PromptMemo:
    """A rollout's latest prompts, so that an engine without a cache reads them once. Others leave it empty."""

    def __init__(self) -> None:
        self._latest: tuple[Sequence[Sequence[int]], list[PromptKV]] = ((), [])  # One value, as threads share it.

    def read(
        self, reasoner: Reasoner, prompts: Sequence[Sequence[int]], precision: Precision, lora: Lora | None
    ) -> list[PromptKV]:
        known, read = self._latest
        if prompts != known:  # A rollout has one precision and one adapter.
            read = reasoner.read(prompts, precision, lora)
            self._latest = prompts, read
        return read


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
