from datetime import date

import pytest
import yaml

from harness.core.dataset import Sample
from harness.core.errors import UserError
from harness.core.models import ModelConfig
from harness.core.paths import shipped
from harness.core.workload import Workload
from harness.engine import ModelSource, Prompter
from tests.support.running import GRANITE, SMOLLM2_135M


def prompter_for(model, settings=None, **workload):
    source = ModelSource(ModelConfig(str(model), **settings or {}))
    return Prompter(source, Workload(**workload)), source.tokenizer


def test_the_context_ends_where_the_question_begins(tiny_model):
    prompter, tokenizer = prompter_for(tiny_model())
    request = prompter.request(Sample("1", "Why?", "Why not. ", history=(("user", "Hi"), ("assistant", "Hello"))))
    assert tokenizer.decode(request.prompt[: request.context_length]).endswith("Hello<|end|>\n<|start|>user\nWhy not. ")
    assert tokenizer.decode(request.prompt[request.context_length :]) == "Why?<|end|>\n<|start|>assistant\n"
    assert prompter.request(Sample("2", "Why?")).context_length == 0


def test_an_answer_prefix_follows_the_template_and_is_no_part_of_the_context(tiny_model):
    prompter, tokenizer = prompter_for(tiny_model())
    request = prompter.request(Sample("1", "Why?", "Why not. ", answer_prefix="Because"))
    assert tokenizer.decode(request.prompt[request.context_length :]) == "Why?<|end|>\n<|start|>assistant\nBecause"


def test_one_token_is_always_left_to_prefill(tiny_model):
    request = prompter_for(tiny_model())[0].request(Sample("1", "", "all context", chat=False))
    assert request.context_length == len(request.prompt) - 1


def test_truncation_keeps_both_ends(tiny_model):
    prompter, tokenizer = prompter_for(tiny_model(), max_prompt_tokens=11)
    request = prompter.request(Sample("1", "Q?", "abcdefghijklmnopqrstuvwxyz", chat=False))
    assert (tokenizer.decode(request.prompt), request.context_length, request.truncated) == ("abcdexyzQ?", 8, True)
    assert not prompter.request(Sample("2", "Q?", "abcdefghi", chat=False)).truncated


@pytest.mark.parametrize("history", [(), (("user", "x" * 5000), ("assistant", "y"))])
def test_by_default_prompt_and_output_fit_the_context(tiny_model, history):
    request = prompter_for(tiny_model())[0].request(Sample("1", "Q?", "z" * 5000, history, max_new_tokens=500))
    assert request.truncated
    assert 4096 - 50 < len(request.prompt) + 500 <= 4096


def test_a_published_limit_holds_for_its_context_size(tiny_model):
    sample = Sample("1", "Q?", "z" * 5000, chat=False, meta={"prompt_limits": {4096: 3500}})
    assert len(prompter_for(tiny_model())[0].request(sample).prompt) == 3500


def test_an_output_longer_than_the_context_is_refused(tiny_model):
    with pytest.raises(UserError, match="no room"):
        prompter_for(tiny_model(), max_new_tokens=5000)[0].request(Sample("1", "Q?"))


@pytest.mark.real_model
def test_the_prompt_is_the_tokenizer_s_own():
    prompter, tokenizer = prompter_for(SMOLLM2_135M)
    turns = [{"role": "user", "content": "A text. Why?"}]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert prompter.request(Sample("1", "Why?", "A text. ")).prompt == expected


@pytest.mark.real_model
def test_a_template_that_prints_the_date_prints_the_pinned_one():
    assert "January 01, 2025" in prompter_for(GRANITE)[0].render_chat([("user", "Hi")])
    prompter, tokenizer = prompter_for(GRANITE, {"template_date": date.today().isoformat()})
    stock = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    assert prompter.render_chat([("user", "Hi")]) == stock


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("vicuna-7b", "<|start|>S USER: a ASSISTANT: b<|end|>USER: c ASSISTANT:"),
        ("vicuna-7b-16k", "<|start|>S USER: a ASSISTANT: b<|end|>USER: c ASSISTANT:"),
        ("longchat-7b", "<|start|>S USER: a ASSISTANT: b<|end|>USER: c ASSISTANT:"),
        ("lwm-text-chat-1m", "<|start|>S USER: a ASSISTANT: b<|end|>USER: c ASSISTANT:"),
        ("falcon-7b", "S\n\nUser: a\n\nAssistant: b\n\nUser: c\n\nAssistant:"),
        (
            "mpt-7b",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
            "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_presets_chat_templates(tiny_model, preset, expected):
    template = yaml.safe_load((shipped("conf") / "model" / f"{preset}.yaml").read_text())["chat_template"]
    prompter, _ = prompter_for(tiny_model(), {"chat_template": template})
    turns = [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c")]
    assert prompter.render_chat(turns) == expected
    assert prompter.render_chat(turns[1:])[-30:] == expected[-30:]
