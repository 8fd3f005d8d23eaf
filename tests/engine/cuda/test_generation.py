"""The whole CUDA back end against transformers."""

import pytest

from harness.engine import Request, generate
from tests.support.cuda import cuda_engine
from tests.support.running import random_prompt, stock_model, stock_tokens


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "qwen2_moe", "deepseek_v2"])
def test_a_ragged_batch_gives_generate_s_tokens(family, tiny_model):
    folder = tiny_model(family, num_hidden_layers=2)
    requests = [Request(random_prompt(length, seed=length), new) for length, new in [(1, 2), (31, 4), (135, 3)]]
    stock = stock_model(folder)
    expected = [stock_tokens(stock, request.prompt, request.max_new_tokens) for request in requests]
    assert [row.output for row in generate(cuda_engine(folder), requests).rows] == expected
