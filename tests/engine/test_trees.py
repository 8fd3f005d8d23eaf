"""Draft trees through the generation loop, and the layer inputs that a drafter may ask for."""

from random import Random

import pytest
import torch

from harness.core.errors import UserError
from harness.engine import Draft, Proposer, Request, Runtime, generate
from tests.support.running import load_engine, stock_model

TOKENS = 5
SMALL = dict(vocab_size=TOKENS, bos_token_id=0, eos_token_id=0, pad_token_id=None)


def requests():
    return [Request(Random(size).choices(range(TOKENS), k=size), 12, seed=size) for size in (3, 21, 30)]


class RandomTrees(Proposer):
    """Siblings may repeat a token. It notes the text that leads to each node, and the node's logits."""

    def __init__(self):
        self.random, self.seen, self.paths = Random(0), [], []

    def propose(self, batch, rows):
        self.rows = batch.rows
        sizes = [self.random.randrange(14) for _ in rows]
        return [
            Draft(
                self.random.choices(range(TOKENS), k=size), parents=[self.random.randrange(-1, n) for n in range(size)]
            )
            for size in sizes
        ]

    def after_pass(self, current):
        for feed, lines in zip(current.feeds, current.logit_spans, strict=True):
            if feed.decodes:
                row, texts = self.rows[feed.row], []
                before = [*row.request.prompt, *row.output[:-1]]
                for token, parent in zip(feed.tokens, feed.parents, strict=True):
                    texts.append([*(before if parent < 0 else texts[parent]), token])
                self.seen += zip(texts, current.logits[lines].clone(), strict=True)

    def observe(self, batch, verdicts, draft_s, verify_s):
        self.paths += [list(verdict.path) for verdict in verdicts]


@pytest.mark.parametrize("family", ["llama", "mistral", "mpt", "granitemoe"])
def test_a_trees_logits_are_those_of_each_path_alone(tiny_model, family):
    folder, trees = tiny_model(family, **SMALL), RandomTrees()
    engine, model = load_engine(folder), stock_model(folder)
    batch = generate(engine, requests(), [trees])
    assert [row.output for row in batch.rows] == [row.output for row in generate(engine, requests()).rows]
    assert any(path != list(range(len(path))) for path in trees.paths)  # so that KV had to move
    assert len(trees.seen) > 100
    with torch.no_grad():
        for text, logits in trees.seen:
            torch.testing.assert_close(logits, model(torch.tensor([text])).logits[0, -1], atol=2e-4, rtol=2e-4)


class Taps(Runtime):
    def __init__(self, *layers):
        self.layer_inputs, self.seen = layers, []

    def after_pass(self, current):
        self.seen.append(current.layer_inputs)


@pytest.mark.parametrize("family", ["llama", "falcon", "mpt", "granitemoe"])
def test_layer_inputs_are_transformers_hidden_states(tiny_model, family):
    folder, taps, request = tiny_model(family, **SMALL), Taps(0, 2, 3), requests()[1]
    (row,) = generate(load_engine(folder), [request], [taps]).rows
    model = stock_model(folder)
    with torch.no_grad():
        states = model(torch.tensor([[*request.prompt, *row.output[:-1]]]), output_hidden_states=True).hidden_states
        ours = {layer: torch.cat([each[layer] for each in taps.seen]) for layer in taps.layer_inputs}
        final_norm = next(
            each for name, each in model.base_model.named_children() if name in ("norm", "ln_f", "norm_f")
        )
        ours[3] = final_norm(ours[3])
    for layer, found in ours.items():
        torch.testing.assert_close(found, states[layer][0], atol=2e-4, rtol=2e-4)


def test_a_layer_that_the_model_lacks_is_refused(tiny_model):
    with pytest.raises(UserError, match="layer 4, and the model has 3"):
        generate(load_engine(tiny_model("llama", **SMALL)), requests(), [Taps(4)])
