from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from harness.core.errors import UserError
from harness.data.rows import read_rows
from harness.engine import Feed, KVBlock
from methods.cachegen import CacheGen
from methods.cachegen.codecs import transform
from methods.cachegen.codecs.basis import Basis, by_token, to_units
from methods.cachegen.codecs.codec import ModelCard
from methods.cachegen.codecs.rope import find_rope
from methods.cachegen.codecs.synthesis import IntegerSynthesis, SparseSynthesis
from methods.cachegen.coder import Coder
from methods.cachegen.training import fit
from methods.cachegen.training.calibration import read_calibration
from methods.cachegen.training.sensitivity import Sensitivity
from tests.methods.cachegen.blocks import joined
from tests.support.running import SMOLLM2_135M, load_engine, random_prompt

FAMILIES = ["llama", "mistral", "gemma2", "falcon", "mpt", "granitemoe", "gpt_oss", "deepseek_v2"]


def relative_error(block, decoded):
    return float((joined(decoded) - joined(block)).norm() / joined(block).norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_undoing_the_rotation_leaves_keys_that_do_not_depend_on_position(engine_for, family):
    engine, tokens = engine_for(family), random_prompt(12)
    rotation = find_rope(engine)
    near, far = (to_units(engine.encode(tokens, range(start, start + 12)), rotation) for start in (0, 900))
    torch.testing.assert_close(near, far, atol=5e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_level_is_larger_and_errs_by_its_step_along_the_basis(engine_for, transform_for, short_text, family):
    engine, coder = engine_for(family), transform_for(family, recent_tokens=0)
    basis, block = Basis.load(fit.cached_basis(engine, short_text)), engine.encode(random_prompt(300))
    streams = {level: coder.encode(block, [level]) for level in (1, 2, 3, 4)}
    assert all(len(small) < len(large) for small, large in pairwise(streams.values()))
    for level, stream in streams.items():
        error = to_units(coder.decode(stream), basis.rotation) - to_units(block, basis.rotation)
        along = torch.cat([by_token(error[group.units]) @ group.analysis.float().T for group in basis.groups], dim=1)
        rounding = transform.STEPS[level] / 12**0.5  # the RMS error of rounding to a step
        assert 0.3 * rounding < along.square().mean().sqrt() < 1.3 * rounding


@pytest.mark.parametrize("tokens", [1, 4, 5, 19, 20, 21])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_length_decodes_with_its_first_tokens_exact(engine_for, transform_for, tokens, dtype):
    coder, block = transform_for(chunk_size=20, level=4), engine_for().encode(random_prompt(tokens))
    block = KVBlock(block.keys.to(dtype), block.values.to(dtype), block.positions)
    decoded = coder.decode(coder.encode(block))
    assert joined(decoded[:4]).equal(joined(block[:4]).float())
    assert relative_error(block, decoded) < 0.05


def test_a_cache_unlike_any_fitted_on_still_decodes_closely(engine_for, transform_for):
    coder, block = transform_for(), engine_for().encode(random_prompt(200), range(1000, 1200))
    keys, values = block.keys.clone(), block.values.clone()
    keys[0], values[1], values[2, :, 100] = 0, 3.0, values[2, :, 100] * 2000
    odd = KVBlock(keys, values, block.positions)
    data = coder.encode(odd)
    assert len(coder.open(data).frame(0, 2).array("places", torch.int32))
    assert relative_error(odd[100:101], coder.decode(data)[100:101]) < 0.02
    assert relative_error(odd[101:], coder.decode(data)[101:]) < 0.2


def test_the_last_tokens_of_a_block_are_finer_whatever_its_chunks(engine_for, transform_for):
    coder, block = transform_for(chunk_size=300), engine_for().encode(random_prompt(900))
    decoded = coder.decode(coder.encode(block))
    middle, chunk_end, end = (relative_error(block[at - 16 : at], decoded[at - 16 : at]) for at in (150, 300, 900))
    assert end < 0.6 * min(middle, chunk_end)


def test_a_machine_without_bfloat16_reads_the_same_stream(engine_for, short_text, monkeypatch):
    coders, block = [], engine_for().encode(random_prompt(100))
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda dtype=dtype: dtype == torch.bfloat16)
        coders.append(Coder.for_engine(engine_for(), CacheGen("transform", calibration=short_text)))
    data = coders[0].encode(block)
    assert relative_error(coders[0].decode(data), coders[1].decode(data)) < 0.005


@pytest.mark.parametrize("kept", [10, 64, 65, 200])
def test_the_product_in_bytes_errs_far_less_than_rounding_to_a_step(kept):
    torch.manual_seed(kept)
    axes, steps = torch.linalg.qr(torch.randn(200, 200)).Q.bfloat16(), torch.rand(30) + 0.5
    multiples = (torch.randn(30, kept) * 30 / torch.arange(1, kept + 1) ** 0.7).round()
    multiples[3, -1], multiples[4, -1] = 128, -5000  # more than a byte holds
    components = multiples * steps[:, None]
    expected = components.double() @ axes[:kept].double()
    errors = IntegerSynthesis(axes, torch.device("cpu")).of_tokens(components, steps) - expected
    allowed = 0.03 * steps + 0.006 * expected.square().mean(dim=1).sqrt()  # the second for bfloat16's own rounding
    assert (errors.square().mean(dim=1).sqrt() < allowed).all()


@pytest.mark.parametrize(("tokens", "kept", "width"), [(1, 1, 16), (70, 200, 200), (130, 97, 128)])
def test_the_sparse_product_equals_the_dense_one(tokens, kept, width):
    torch.manual_seed(kept)
    axes, components = torch.randn(width, width).bfloat16(), (torch.randn(tokens, kept) * 0.6).round() + (kept == 1)
    ours = SparseSynthesis(axes, torch.device("cpu")).of_tokens(components, torch.ones(tokens))
    torch.testing.assert_close(ours, (components.double() @ axes[:kept].double()).float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((30, 3, 64), [9] * 10), ((4, 3, 64), [9, 3]), ((2, 8, 128), [4] * 4), ((1, 1, 2048), [1]), ((2, 1, 8), [2])],
)
def test_groups_come_from_the_models_shape(shape, sizes):
    assert [group.stop - group.start for group in fit._group_units(ModelCard("", *shape, shape[2]))] == sizes


def test_gradients_predict_the_kl_of_a_small_change(engine_for, monkeypatch):
    monkeypatch.setattr("methods.cachegen.training.sensitivity._DRAWS", 200)
    engine, tokens = engine_for(), random_prompt(30)
    block = engine.encode(tokens[:24])
    noise = torch.randn(joined(block).shape, generator=torch.Generator().manual_seed(0)) * 0.01
    moved = KVBlock(*(joined(block) + noise).chunk(2, dim=3), block.positions)
    predicted = [(joined(each) * noise).sum() ** 2 / 2 for each in Sensitivity(engine).gradients(block, tokens[24:])]
    logs = []
    for context in (block, moved):
        store = engine.new_store([30])
        store.adopt(0, context)
        logs.append(engine.forward(store, [Feed(0, tokens[24:])], logits="all").logits.double().log_softmax(dim=-1))
    kl = (logs[0].exp() * (logs[0] - logs[1])).sum()
    assert float(torch.stack(predicted).mean()) == pytest.approx(float(kl), rel=0.3)


def test_a_basis_is_fitted_once_and_streams_name_it(engine_for, transform_for, short_text, tmp_path, monkeypatch):
    engine = engine_for()
    data = transform_for().encode(engine.encode(random_prompt(30)))
    other_text = tmp_path / "other.txt"
    other_text.write_text(read_calibration(None)[700:1400], encoding="utf-8")
    other = Coder.for_engine(engine, CacheGen("transform", calibration=str(other_text)))
    with pytest.raises(UserError, match=f"needs the basis {transform_for().basis_id}"):
        other.decode(data)

    monkeypatch.setattr(fit, "fit_basis", None)
    path = fit.cached_basis(engine, short_text)
    named = Coder.for_engine(engine, CacheGen("transform", basis=str(path)))
    assert joined(named.decode(data)).equal(joined(transform_for().decode(data)))
    with pytest.raises(UserError, match="basis is for another model"):
        Coder(replace(named.model, id="other"), named.settings, torch.device("cpu"), Basis.load(path))


def test_too_little_text_is_refused(engine_for):
    with pytest.raises(UserError, match="512 tokens of text or more, not 5"):
        fit.fit_basis(engine_for(), "short")


@pytest.mark.slow
def test_a_two_layer_model_in_bfloat16(tiny_model, short_text):
    engine = load_engine(tiny_model("llama", num_hidden_layers=2), dtype="bfloat16")
    coder, block = Coder.for_engine(engine, CacheGen("transform", 4, calibration=short_text)), engine.encode(range(50))
    assert relative_error(block, coder.decode(coder.encode(block))) < 0.06


@pytest.mark.real_model
def test_on_a_real_model_it_is_smaller_and_closer_than_the_released_codec(engine_for, shared_data, tmp_path):
    engine, text = engine_for(SMOLLM2_135M), tmp_path / "text.txt"
    text.write_text(read_calibration(None)[:2600], encoding="utf-8")
    paper = next(read_rows(shared_data / "longbench" / "qasper.jsonl", ["context"])).text("context")
    tokens = engine.source.tokenizer(paper).input_ids[:340]
    block = engine.encode(tokens[:300])

    def predictions(context):
        store = engine.new_store([340])
        store.adopt(0, context)
        return engine.forward(store, [Feed(0, tokens[300:])], logits="all").logits.log_softmax(dim=-1)

    exact, found = predictions(block), []
    for settings in (CacheGen("transform", calibration=str(text)), CacheGen()):
        coder = Coder.for_engine(engine, settings)
        data = coder.encode(block)
        found.append((len(data), float((exact.exp() * (exact - predictions(coder.decode(data)))).sum())))
    assert found[0][0] < found[1][0] / 2 and found[0][1] < found[1][1] / 2
    # A text prefilled by itself at a later position keeps its first tokens too; the middle of one does not.
    coder = Coder.for_engine(engine, CacheGen("transform", calibration=str(text)))
    for part, exact in ((engine.encode(tokens[:9], range(500, 509)), True), (block[100:109], False)):
        assert joined(coder.decode(coder.encode(part))[:4]).equal(joined(part[:4])) == exact
