"""Methods that hook, replace or edit the model, against plain transformers. None of them cleans up."""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from harness import Method, Sample, Seam
from harness.core.errors import UserError
from harness.engine import Keeper, Runtime
from harness.runner.model_cache import ModelCache
from tests.support.running import make_job, random_prompt, stock_tokens

# At this width a CPU prepacks the weights.
WIDE = dict(hidden_size=256, intermediate_size=256, initializer_range=0.08)
PROMPT = random_prompt(24)
SAMPLES = [Sample("a", "", token_ids=tuple(PROMPT), max_new_tokens=10)]
STOCK_MLP_FORWARD = LlamaMLP.forward


class PassThrough(torch.nn.Module):
    def forward(self, hidden, **_):
        return hidden


def hook(model):
    model.model.layers[1].register_forward_hook(lambda _module, arguments, _output: arguments[0])


def replace_layer(model):
    model.model.layers[1] = PassThrough()


def prune(model):
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data[:, ::2] = 0


def assign_head(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2, requires_grad=False)


def patch_class(_model):
    LlamaMLP.forward = lambda self, states: STOCK_MLP_FORWARD(self, states) / 2


def calibrate_and_prune(model):
    scale = model(torch.tensor([PROMPT])).logits.abs().max()
    model.model.layers[0].mlp.up_proj.weight.data *= bool(scale < 0)


@dataclass
class Editing(Method):
    name = "editing"
    edit: object = None

    def start(self, job):
        self.edit(job.engine.model)
        return Runtime()


class Undeclared(Editing):
    needs_modules = False


@contextmanager
def edited(model, edit):
    try:
        edit(model)
        yield model
    finally:
        LlamaMLP.forward = STOCK_MLP_FORWARD


@torch.no_grad()
def log_probabilities(model, output):
    """For each output token after the first."""
    return model(torch.tensor([PROMPT + output[:-1]]), use_cache=False).logits[0, len(PROMPT) :].double().log_softmax(1)


def greedy(model, count):
    text = list(PROMPT)
    for _ in range(count):
        text.append(int(model(torch.tensor([text]), use_cache=False).logits[0, -1].argmax()))
    return text[len(PROMPT) :]


def run(folder, methods, models, **workload):
    job = make_job(folder, SAMPLES, methods, models=models, ignore_eos=True, **workload)
    [[record]] = job.records()
    return record, job.figures


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "dtype"),
    [
        *((Editing(edit), dtype) for edit in (hook, replace_layer, prune) for dtype in ("float32", "bfloat16")),
        *((Editing(edit), "float32") for edit in (assign_head, patch_class, calibrate_and_prune)),
        *((Undeclared(edit), "float32") for edit in (hook, prune, assign_head)),
        (Undeclared(prune), "bfloat16"),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{type(value).__name__}-{value.edit.__name__}",
)
def test_an_edit_acts_is_compared_with_an_untouched_model_and_reaches_no_later_point(method, dtype, tiny_model):
    folder = tiny_model("llama", **WIDE)
    models = ModelCache()
    workload = dict(dtype=dtype, forward="transformers" if method.needs_modules else "auto")
    before, _ = run(folder, [], models, **workload)
    record, figures = run(folder, [method], models, interleave=True, **workload)
    after, _ = run(folder, [], models, **workload)

    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).requires_grad_(False)
    exact = log_probabilities(stock, record.output_ids)
    with edited(stock, method.edit):
        altered = log_probabilities(stock, record.output_ids)
        if dtype == "float32":
            assert record.output_ids == greedy(stock, 10)
    # In bfloat16, a near tie may fall either way.
    chosen = altered[range(9), record.output_ids[1:]]
    assert (altered.max(dim=1).values - chosen).max() < 0.1
    kl = float((exact.exp() * (exact - altered)).sum(dim=1).mean())
    assert kl > 0.01
    assert record.figures["kl"] == pytest.approx(kl, rel=1e-3 if dtype == "float32" else 0.05)
    assert figures["forward_path"] == figures["paired_forward_path"] == "transformers"
    assert record.peak_memory_bytes is None
    assert after.output_ids == before.output_ids


def test_the_interleaved_baseline_never_runs_a_method_s_hooks(tiny_model):
    calls = []

    def count(model):
        model.model.norm.register_forward_hook(lambda *_: calls.append(None))

    counts = []
    for options in (dict(interleave=False, kl=False), dict(interleave=True)):
        run(tiny_model(), [Editing(count)], ModelCache(), forward="transformers", **options)
        counts.append(len(calls))
    assert counts[0] > 10 and counts[1] == 2 * counts[0]


def test_a_skipped_layer_holds_no_kv(tiny_model):
    plain, _ = run(tiny_model(), [], ModelCache())
    record, _ = run(tiny_model(), [Editing(replace_layer)], ModelCache(), forward="transformers")
    assert record.kv_bytes == plain.kv_bytes * 2 // 3


def test_a_method_that_only_reads_the_model_needs_no_second_one(tiny_model):
    folder = tiny_model("llama", **WIDE)
    reading = Undeclared(lambda model: model.model.layers[0].mlp.down_proj.weight.sum())
    record, figures = run(folder, [reading], ModelCache(), interleave=True)
    assert record.peak_memory_bytes and record.figures["kl"] < 1e-9
    assert figures["forward_path"] == figures["paired_forward_path"]
    assert record.output_ids == stock_tokens(
        AutoModelForCausalLM.from_pretrained(folder), PROMPT, 10, min_new_tokens=10
    )


def test_attention_that_bypasses_the_kv_cache_is_refused(tiny_model):
    def own_attention(model):
        def forward(hidden_states, **_):
            return torch.nn.functional.scaled_dot_product_attention(*[hidden_states] * 3, is_causal=True), None

        model.model.layers[1].self_attn.forward = forward

    with pytest.raises(UserError, match="attention of layer 1 itself"):
        run(tiny_model(), [Editing(own_attention)], ModelCache(), forward="transformers")


def test_a_runtime_must_match_its_declared_seams(tiny_model):
    class KeepsAll(Keeper):
        def keep(self, view):
            return None

    def method(seams, runtime):
        return type("Plugin", (Method,), dict(name="plugin", seams=frozenset(seams), start=lambda *_: runtime()))()

    with pytest.raises(UserError, match=r"declares Seam\.KEEP"):
        run(tiny_model(), [method([Seam.KEEP], Runtime)], ModelCache())
    with pytest.raises(UserError, match=r"add Seam\.KEEP"):
        run(tiny_model(), [method([Seam.KEEP], KeepsAll), method([], KeepsAll)], ModelCache())
