import shutil

import pytest

from harness.core.dataset import Sample
from harness.core.models import ModelConfig
from harness.core.request import Completion
from harness.core.workload import Workload
from harness.data.sets.file import File
from harness.engine import ModelSource, Prompter
from harness.engine.model.synthetic import byte_tokenizer
from harness.runner.answers import score_answer

TURNS = "{% for m in messages %}<|start|>{{ m.content }}END{% endfor %}"
PLAIN = TURNS.replace("END", "<|end|>")
QWEN = PLAIN + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
R1 = PLAIN + "{{ '<think>\n' if add_generation_prompt }}"
HARMONY = TURNS.replace("END", "<|return|>").replace("<|start|>", "<|start|><|channel|>final<|message|>") + "<|start|>"
ANALYSIS = "<|channel|>analysis<|message|>oats"
SAMPLE = Sample("1", "Name a grain.", answers=("rye",), meta={"scorer": "exact_match"})


@pytest.fixture(scope="module")
def answer(tiny_model, tmp_path_factory):
    """`answer(template, output)` is the reply and its score, had a model with that template written the output."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("thinker") / "model")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["<|channel|>", "<|message|>", "<|return|>", "[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.save_pretrained(folder)

    def read(template, output, sample=SAMPLE, ids=True, ignore_eos=False, **settings):
        settings.setdefault("end_tokens", ["<|return|>"] if template == HARMONY else None)
        source = ModelSource(ModelConfig(str(folder), chat_template=template, **settings))
        prompter, tokens = Prompter(source, Workload(ignore_eos=ignore_eos)), tokenizer.encode(output)
        text = tokenizer.decode(tokens, skip_special_tokens=ids)
        completion = Completion(prompter.request(sample), tokens if ids else None, text, "eos", 0, 1)
        reply = prompter.reply(completion)
        return reply, score_answer(File(), reply, completion), completion.request

    return read


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize(
    ("template", "reasoning", "tokens"),
    [
        (QWEN, "<think>oats</think>", 6),
        (PLAIN, "<think>oats</think>", 6),
        (R1, "oats</think>", 5),
        (PLAIN, "[THINK]oats[/THINK]", 6),
        (HARMONY, f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>", 32),
    ],
)
def test_the_answer_alone_is_scored(answer, template, reasoning, tokens, ids):
    reply, scored, _ = answer(template, f"{reasoning}\n\nrye", ids=ids)
    assert (reply.answer, scored.score) == ("rye", 100)
    assert reply.metrics == {"reasoning_tokens": tokens, "unfinished_reasoning_rate": 0}
    assert scored.reference["scored_text"] == "rye"
    assert answer(template, f"{reasoning.replace('oats', 'rye')}oats", ids=ids)[1].score == 0


@pytest.mark.parametrize(
    ("template", "output", "tokens"), [(QWEN, "<think>rye", 4), (R1, "rye", 3), (HARMONY, ANALYSIS, 14)]
)
def test_a_reply_that_never_leaves_its_reasoning_has_no_answer(answer, template, output, tokens):
    reply, scored, _ = answer(template, output)
    assert (reply.answer, scored.score) == ("", 0)
    assert reply.metrics == {"reasoning_tokens": tokens, "unfinished_reasoning_rate": 1}


def test_a_reply_without_reasoning_is_left_as_it_is(answer):
    reply, scored, _ = answer(PLAIN, " rye<|end|>")
    assert (reply.answer, reply.metrics) == (" rye", {})
    assert "scored_text" not in scored.reference
    assert answer(QWEN, "rye")[0].metrics == {"reasoning_tokens": 0, "unfinished_reasoning_rate": 0}


def test_stop_texts_end_the_answer_and_not_the_reasoning(answer):
    sample = Sample("1", "Name a grain.", stop=("\n",))
    reply, _, request = answer(QWEN, "<think>\noats\n</think>\n\nrye\nor barley", sample)
    assert (request.stop, reply.answer) == ((), "rye")
    assert answer(QWEN, "rye", sample, template_arguments={"enable_thinking": False})[2].stop == ("\n",)


@pytest.mark.parametrize(
    ("output", "keys"),
    [
        ("rye<|end|> and oats", {"ignore_eos": True}),
        ("rye<|end|><|start|>user oats", {"end_tokens": ["<|pad|>"]}),
        ("rye</think>", {"end_tokens": ["</think>"]}),
    ],
    ids=["ignored end", "end of turn that ends no output", "end token that is not special"],
)
def test_only_what_the_model_said_before_its_end_is_scored(answer, output, keys):
    assert answer(PLAIN, output, **keys)[0].answer == "rye"
