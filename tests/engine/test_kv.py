"""The paged store against a model of it that is only lists."""

from itertools import count
from random import Random

import numpy as np
import pytest
import torch

from harness import UserError
from harness.core.paging import PAGE
from harness.engine import Entries, Feed, KVBlock, KVStore
from harness.engine.attention import Attention, AttentionRule
from harness.engine.kv.block import KVShape
from harness.engine.kv.page_format import PageFormat
from tests.support.running import random_prompt

CPU, ROWS, QUERY_HEADS = torch.device("cpu"), 3, 4
ALIKE = [KVShape(2, 4, 4, CPU), KVShape(2, 4, 4, CPU, window=40)]
UNALIKE = [KVShape(2, 4, 4, CPU, window=40), KVShape(1, 12, 12, CPU)]


def vectors(numbers, layer, head, size):
    """An entry's key names its token, layer, head and channel, so that nothing can be mistaken for it."""
    return torch.tensor(numbers, dtype=torch.float32).view(-1, 1) * 1000 + layer * 100 + head * 20 + torch.arange(size)


class Lists:
    """`heads[row][layer]` has, for each head, the KV head that it came from and its (number, position) entries."""

    def __init__(self, shapes, chance):
        self.shapes, self.chance, self.numbers = shapes, chance, count()
        self.store = KVStore(shapes, [chance.randrange(90)] * ROWS, torch.float32)
        self.heads, self.positions = [self.empty() for _ in range(ROWS)], [[] for _ in range(ROWS)]

    def empty(self):
        return [[(head, []) for head in range(shape.heads)] for shape in self.shapes]

    def lists(self, row):
        return [entries for layer in self.heads[row] for _, entries in layer]

    def is_whole(self, row):
        plain = all(len(layer) == shape.heads for layer, shape in zip(self.heads[row], self.shapes, strict=True))
        return plain and all(len(entries) == len(self.positions[row]) for entries in self.lists(row))

    def feed(self, row, size, parents=None):
        """Through attention, as a pass does."""
        feed, numbers = Feed(row, [0] * size, parents=parents), [next(self.numbers) for _ in range(size)]
        layout = self.store.describe([feed])
        self.store.allocate_slots(layout)
        for layer, shape in enumerate(self.shapes):
            keys = torch.stack([vectors(numbers, layer, head, shape.head_dim) for head in range(shape.heads)])[None]
            queries = torch.zeros(1, QUERY_HEADS, size, shape.head_dim)
            Attention().bind(self.store.tables, layout)(layer, AttentionRule(1.0), queries, keys, -keys)
        return numbers

    def add(self, row, numbers):
        start = self.positions[row][-1] + 1 if self.positions[row] else 0
        placed = list(range(start, start + len(numbers)))
        self.positions[row] += placed
        for entries in self.lists(row):
            entries += zip(numbers, placed, strict=True)

    def append(self, row):
        self.add(row, self.feed(row, self.chance.randint(1, 70)))

    def keep_path(self, row):
        parents = [-1, *(self.chance.randrange(node) for node in range(1, self.chance.randint(1, 40)))]
        path = [self.chance.randrange(len(parents))]
        while path[0]:
            path.insert(0, parents[path[0]])
        numbers = self.feed(row, len(parents), parents)
        self.store.keep_path(row, len(parents), path)
        self.add(row, [numbers[node] for node in path])

    def evict(self, row):
        layer = self.chance.randrange(len(self.shapes))
        old, share = self.heads[row][layer], self.chance.random()
        heads, longest = self.chance.choice([len(old), QUERY_HEADS]), max(len(entries) for _, entries in old)
        kept = [[self.chance.random() < share for _ in range(longest)] for _ in range(heads)]
        self.store.evict(row, layer, torch.tensor(kept, dtype=torch.bool).view(heads, longest))
        sources = [old[head * len(old) // heads] for head in range(heads)]
        self.heads[row][layer] = [
            (source, [entry for entry, keeps in zip(entries, line[longest - len(entries) :], strict=True) if keeps])
            for (source, entries), line in zip(sources, kept, strict=True)
        ]

    def rollback(self, row):
        size = self.chance.randint(0, min(map(len, self.lists(row))))
        self.store.rollback(row, size)
        for entries in (self.positions[row], *self.lists(row)):
            del entries[len(entries) - size :]

    def release(self, row):
        self.store.release(row)
        self.heads[row], self.positions[row] = self.empty(), []

    def copy_from_another(self, row, by_reference):
        source = (row + 1) % ROWS
        if not self.is_whole(source):
            return
        self.release(row)
        size = self.chance.randint(0, len(self.positions[source]))
        if by_reference:
            self.store.share(row, source, size)
        else:
            self.store.adopt(row, self.store.export(source, 0, size))
        self.heads[row] = [[(head, entries[:size]) for head, entries in layer] for layer in self.heads[source]]
        self.positions[row] = self.positions[source][:size]

    def share(self, row):
        self.copy_from_another(row, by_reference=True)

    def adopt(self, row):
        self.copy_from_another(row, by_reference=False)

    def slide(self, row):
        self.store.slide(row)
        for layer, shape in zip(self.heads[row], self.shapes, strict=True):
            for _, entries in layer:
                while shape.window and len(entries) - PAGE >= shape.window - 1:
                    del entries[:PAGE]

    def trim(self, row):
        self.store.trim()

    def check(self):
        for row in range(ROWS):
            assert self.store.positions[row] == self.positions[row]
            expected_bytes = 0
            for layer, shape in enumerate(self.shapes):
                held = self.store.read(row, layer)
                assert self.store.lengths(row, layer) == [len(entries) for _, entries in self.heads[row][layer]]
                for head, (source, entries) in enumerate(self.heads[row][layer]):
                    real, keys = (
                        held.held[head],
                        vectors([number for number, _ in entries], layer, source, shape.head_dim),
                    )
                    assert held.positions[head].tolist() == [-1] * (len(real) - len(entries)) + [p for _, p in entries]
                    assert held.keys[head, real].equal(keys) and held.values[head, real].equal(-keys)
                    expected_bytes += 2 * keys.nbytes
            assert self.store.nbytes(row) == expected_bytes
        tables = self.store.tables
        for layer, pool in enumerate(tables.main_pools):
            named = np.arange(tables.pages.shape[3]) * PAGE < tables.lengths[layer, ..., None]
            assert pool.used == len(set(tables.pages[layer][named].tolist()))


@pytest.mark.parametrize("seed", range(16))
def test_any_sequence_of_changes_agrees_with_lists_and_leaks_no_page(seed):
    chance = Random(seed)
    model = Lists(UNALIKE if seed % 2 else ALIKE, chance)
    weights = dict(
        append=6, keep_path=3, rollback=4, share=4, adopt=1, evict=seed % 4, slide=seed % 3, release=1, trim=2
    )
    for action in chance.choices(list(weights), list(weights.values()), k=45):
        getattr(model, action)(chance.randrange(ROWS))
        model.check()
    for row in range(ROWS):
        model.release(row)
    assert model.store.used_bytes == 0


def random_block(length, size=64):
    keys, values = torch.randn(2, 2, 2, length, size, generator=torch.Generator().manual_seed(0))
    return KVBlock(keys, values, torch.arange(length))


def store_of(block, page_format=None, rows=1):
    store = KVStore([KVShape(2, 64, 64, CPU)] * 2, [0] * rows, torch.float32, page_format)
    store.adopt(0, block)
    return store


def test_a_shared_context_is_held_once():
    store = store_of(random_block(10 * PAGE), rows=3)
    alone = store.used_bytes
    store.share(1, 0, 10 * PAGE)
    store.share(2, 1, 4 * PAGE)
    assert store.used_bytes == alone
    store.release(0)
    store.release(1)
    assert store.used_bytes == alone * 4 // 10


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_pages_hold_each_group_rounded_between_its_extremes(bits):
    block = random_block(5 * PAGE + 7)
    store = store_of(block, PageFormat(bits, residual=PAGE))
    store.quantise_pages(0)
    store.trim()

    def rounded(groups, dim):
        lowest = groups.amin(dim, keepdim=True)
        lowest, step = lowest.half().float(), ((groups.amax(dim, keepdim=True) - lowest) / (2**bits - 1)).half().float()
        return lowest + step * ((groups - lowest) / step).round().clamp(0, 2**bits - 1)

    held, old = store.export(0), slice(4 * PAGE)
    assert held[old].keys.equal(rounded(block[old].keys.unflatten(2, (4, PAGE)), 3).flatten(2, 3))
    assert held[old].values.equal(rounded(block[old].values.unflatten(3, (2, 32)), 4).flatten(3))
    assert held[4 * PAGE :].keys.equal(block[4 * PAGE :].keys)
    # A group of 32 codes has two float16 numbers beside it.
    assert store.nbytes(0) == block[old].nbytes * (bits + 1) // 32 + block[4 * PAGE :].nbytes
    allocated = sum(
        buffer.nbytes for pool in store.tables.main_pools + store.tables.quantised_pools for buffer in pool.buffers
    )
    assert allocated <= store.used_bytes < 0.65 * block.nbytes

    store.rollback(0, 2 * PAGE)
    store.adopt(0, block[3 * PAGE + 7 :])
    assert store.export(0, 0, 3 * PAGE + 7).keys.equal(held[: 3 * PAGE + 7].keys)
    assert store.export(0, 3 * PAGE + 7).keys.equal(block[3 * PAGE + 7 :].keys)
    store.release(0)
    assert store.used_bytes == 0


@pytest.mark.parametrize(
    "misuse",
    [
        lambda store: store.rollback(0, 21),
        lambda store: store.adopt(0, random_block(5, size=32)),
        lambda store: store.evict(0, 0, torch.ones(2, 19, dtype=torch.bool)),
        lambda store: store.evict(0, 0, torch.ones(2, 20)),
        lambda store: store.write(0, 0, Entries(torch.zeros(2, 3, 8), torch.zeros(2, 3, 8), torch.zeros(2, 3))),
        lambda store: store.share(0, 0, 5),
    ],
)
def test_a_change_that_does_not_fit_is_refused_and_loses_nothing(misuse):
    store = store_of(random_block(20))
    with pytest.raises(UserError):
        misuse(store)
    assert store.export(0).keys.equal(random_block(20).keys)


@pytest.mark.parametrize("family", ["llama", "mistral", "mpt"])
def test_slot_order_does_not_matter(family, engine_for):
    engine, prompt = engine_for(family), random_prompt(600)
    expected = engine.forward(engine.new_store([0]), [Feed(0, prompt)]).logits
    block, store = engine.encode(prompt[:595]), engine.new_store([0])
    store.adopt(0, block[580:])
    store.adopt(0, block[:580])
    logits = engine.forward(store, [Feed(0, prompt[595:], range(595, 600))]).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
