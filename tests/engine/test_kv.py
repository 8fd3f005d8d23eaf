import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.engine import Feed, KVBlock, KVStore
from tests.support.running import random_prompt

STEPS = st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["adopt", "rollback"]), st.integers(0, 9)), max_size=25)


def block_of(numbers):
    values = torch.tensor(numbers, dtype=torch.float32).view(1, 1, -1, 1).expand(2, 2, -1, 3)
    return KVBlock(values, -values, torch.tensor(numbers, dtype=torch.long))


@given(STEPS, st.integers(0, 12))
def test_the_store_behaves_as_a_list_for_each_row(steps, planned):
    store = KVStore([torch.device("cpu")] * 2, [planned] * 3, torch.float32, keeps_positions=True)
    expected, numbers = [[], [], []], iter(range(1000))
    for row, action, count in steps:
        if action == "adopt":
            added = [next(numbers) for _ in range(count)]
            store.adopt(row, block_of(added))
            expected[row] += added
        else:
            count = min(count, len(expected[row]))
            store.rollback(row, count)
            expected[row] = expected[row][: len(expected[row]) - count]
    for row, held in enumerate(expected):
        assert store.nbytes(row) == block_of(held).nbytes
        if held:
            exported = store.export(row)
            assert exported.positions.tolist() == held
            assert torch.equal(exported.keys, block_of(held).keys)
            assert torch.equal(exported.values, block_of(held).values)


@pytest.mark.parametrize("family", ["llama", "mistral", "mpt"])
def test_slot_order_does_not_matter_where_positions_are_kept(family, engine_for):
    engine, prompt = engine_for(family), random_prompt(60)
    expected = engine.forward(engine.new_store([0]), [Feed(0, prompt)]).logits
    block, store = engine.encode(prompt[:55]), engine.new_store([0])
    store.adopt(0, block[30:])
    store.adopt(0, block[:30])
    logits = engine.forward(store, [Feed(0, prompt[55:], range(55, 60))]).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
