import re

import pytest

from harness.core.errors import UserError
from harness.data.sets.lines import Lines
from harness.engine.model.synthetic import byte_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    return tokenizer


@pytest.mark.parametrize("length", [200, 3000])
def test_the_asked_line_is_there_once_and_the_prompt_fills_its_length(length, tokenizer):
    for sample in Lines(length).load(6, 0, tokenizer).samples:
        numbers = re.findall(r"^Line (\S+) holds the number (\d{6})\.$", sample.context, re.MULTILINE)
        asked = re.search(r"line (\S+) hold", sample.question)[1]
        assert [number for name, number in numbers if name == asked] == list(sample.answers)
        assert sample.context.count(sample.answers[0]) == 1
        assert length - 65 < len(sample.context + sample.question) <= length  # a token is a byte


def test_a_larger_limit_extends_the_samples_and_a_short_length_is_refused(tokenizer):
    assert Lines(400).load(5, 1, tokenizer).samples[:2] == Lines(400).load(2, 1, tokenizer).samples
    with pytest.raises(UserError, match="too short"):
        Lines(20).load(1, 0, tokenizer)
