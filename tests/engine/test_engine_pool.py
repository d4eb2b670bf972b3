"""The block pool, against a model of what each block holds."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from cosmos3.engine.cache import BLOCK_TOKENS, BlockPool, HashChain, blocks_for

# Few distinct blocks, so that prefixes often match, and equal blocks often follow different ones.
PROMPTS = st.lists(st.sampled_from([[0] * BLOCK_TOKENS, [1] * BLOCK_TOKENS, [1] * 5]), min_size=1, max_size=4)


class Sequence:
    def __init__(self, chain, table, contents, written, most):
        self.chain, self.table, self.contents, self.written, self.most = chain, table, contents, written, most

    def expected(self, index):
        """K/V depend on the salt and on every token up to their own."""
        return self.chain.salt, tuple(self.contents[: index + 1])

    def slot(self, index):
        return self.table.blocks[index // BLOCK_TOKENS], index % BLOCK_TOKENS


class Pool(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.live, self.memory = BlockPool(8), [], {}

    @rule(parts=PROMPTS, salt=st.sampled_from([b"a", b"b"]), more=st.integers(0, 40))
    def add(self, parts, salt, more):
        contents, chain = [token for part in parts for token in part], HashChain(salt)
        most, available = len(contents) + more, self.pool.available
        if (table := self.pool.open(chain.extend(contents[:-1]), blocks_for(most))) is None:
            assert blocks_for(most) > available == self.pool.available
        else:
            self.live.append(Sequence(chain, table, contents, len(table.blocks) * BLOCK_TOKENS, most))

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 9), count=st.sampled_from([1, 11, 64]), token=st.integers(0, 1))
    def step(self, pick, count, token):
        sequence = self.live[pick % len(self.live)]
        length = min(sequence.written + count, sequence.most)
        sequence.contents += [token] * (length - len(sequence.contents))
        self.pool.grow(sequence.table, blocks_for(length))
        for index in range(sequence.written, length):
            assert self.pool.references[sequence.slot(index)[0]] == 1
            self.memory[sequence.slot(index)] = sequence.expected(index)
        sequence.written = length
        self.pool.publish(sequence.table, sequence.chain.extend(sequence.contents)[: length // BLOCK_TOKENS])

    @precondition(lambda self: any(sequence.table.promised for sequence in self.live))
    @rule()
    def fork(self):
        parent = next(sequence for sequence in self.live if sequence.table.promised)
        table = self.pool.fork(parent.table, 1)
        parent.most = min(parent.most, (len(parent.table.blocks) + parent.table.promised) * BLOCK_TOKENS)
        length = len(table.blocks) * BLOCK_TOKENS
        self.live.append(Sequence(HashChain(parent.chain.salt), table, parent.contents[:length], length, length + 16))

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 9))
    def cancel(self, pick):
        self.pool.close(self.live.pop(pick % len(self.live)).table)

    @rule()
    def forget(self):
        self.pool.forget()

    @invariant()
    def each_reads_its_own(self):
        for sequence in self.live:
            assert all(self.memory[sequence.slot(i)] == sequence.expected(i) for i in range(sequence.written))

    @invariant()
    def nothing_leaks(self):
        held = Counter(block for sequence in self.live for block in sequence.table.blocks)
        assert self.pool.references == [held[block] for block in range(self.pool.count)]
        promised = sum(sequence.table.promised for sequence in self.live)
        assert 0 <= self.pool.available == self.pool.count - len(held) - promised


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=100, stateful_step_count=40)


def test_the_least_recently_used_prefix_goes_first_and_from_its_tail():
    pool = BlockPool(6)

    def use(token, blocks=2):
        hashes = HashChain(b"").extend([token] * blocks * BLOCK_TOKENS)
        found = len((table := pool.open(hashes, blocks)).blocks)
        pool.grow(table, blocks)
        pool.publish(table, hashes)
        pool.close(table)
        return found

    assert [use(token) for token in (1, 2, 3, 1)] == [0, 0, 0, 2]
    assert use(4, blocks=1) == 0 and pool.evictions == 1
    assert [use(token) for token in (1, 3, 2)] == [2, 2, 1]
