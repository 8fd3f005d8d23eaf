from collections import Counter

import pytest

from harness.data.sets.needle import Needle
from harness.data.sets.prompts import Prompts
from harness.errors import UserError


def test_prompts_are_few_by_default_and_some_share_a_context(load):
    default, everything = load(Prompts()).samples, load(Prompts(), 100).samples
    assert [sample.max_new_tokens for sample in default] == [32] * 4
    assert default[1].context == default[2].context != ""
    assert len({sample.id for sample in everything}) == len({sample.question for sample in everything}) == 32
    assert min(Counter(sample.context for sample in everything).values()) >= 3


@pytest.fixture(scope="module")
def source():
    from harness.engine import ModelSource
    from harness.models import ModelConfig
    from tests.support.running import SMOLLM2_135M

    return ModelSource(ModelConfig(SMOLLM2_135M), "float32")


@pytest.mark.real_model
@pytest.mark.parametrize("length", [128, 1000, 8000])
def test_a_needle_prompt_has_the_asked_length_and_depth(source, load, length):
    from harness.engine import Prompter
    from harness.point import Workload

    dataset = Needle(length=length)
    for depth, sample in zip((0, 0.5, 1), load(dataset, 3, tokenizer=source.tokenizer).samples, strict=True):
        request = Prompter(source, Workload()).request(sample)
        assert length - 3 <= len(request.prompt) <= length
        assert not request.truncated
        (code,) = sample.answers
        before, after = (len(part.split()) for part in sample.context.split(code))
        assert before == pytest.approx(depth * (before + after), abs=12)
        assert [dataset.score(sample, text).score for text in (f"It is {code}.", f"{code}1")] == [100, 0]


@pytest.mark.real_model
def test_needle_is_seeded_and_takes_a_filler_file(source, load, write):
    dataset = Needle(length=200, depth=0.5, path=write("hay.txt", "Grass grows. Rain falls."))
    first, again, other = (load(dataset, 1, seed, source.tokenizer).samples[0] for seed in (0, 0, 1))
    assert first == again
    assert first.answers != other.answers
    assert first.context.count("Grass grows.") > 10
    before = dataset.identity(1, 0)
    write("hay.txt", "Snow falls.")
    assert dataset.identity(1, 0) != before
    with pytest.raises(UserError, match="too short"):
        load(Needle(length=20), tokenizer=source.tokenizer)


@pytest.mark.parametrize("keys", [{"length": 0}, {"length": 10**9}, {"depth": 50}, {"path": "missing.txt"}])
def test_needle_refuses(keys):
    with pytest.raises(UserError, match=str(*keys.values())):
        Needle(**keys).validate()
