from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.core.errors import UserError
from harness.engine.model.stored_matrices import with_matrices
from harness.plan import plan_points
from methods.expert_cache import ExpertCache
from tests.methods.expert_cache.support import logits, on_demand
from tests.support.quantised_checkpoints import gptq_pair, mxfp4_checkpoint
from tests.support.running import load_engine, random_prompt, stock_model

AUTO_GPTQ = Path(__file__).parents[2] / "fixtures" / "expert_cache" / "auto_gptq.safetensors"


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_expands_as_auto_gptq_does(bits):
    """AutoGPTQ 0.7.1 packed these random layers, with shuffled groups. `expanded` is its output for the identity."""
    tensors = load_file(AUTO_GPTQ)
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(f"bits{bits}.")}
    matrix = with_matrices(own, {"quant_method": "gptq", "bits": bits})[f"bits{bits}.weight"]
    assert torch.equal(matrix.expanded(torch.float32), tensors[f"bits{bits}.expanded"])


@pytest.mark.parametrize(
    ("family", "bits", "options"),
    [("mixtral", 4, {}), ("qwen2_moe", 8, {"desc_act": False}), ("qwen2_moe", 4, {"checkpoint_format": "gptq_v2"})],
)
def test_gptq_gives_transformers_logits_for_the_weights_it_stands_for(family, bits, options, tiny_model, tmp_path):
    packed, plain = gptq_pair(tiny_model(family), tmp_path, bits, **options)
    expected = stock_model(plain)(torch.tensor([random_prompt(24)])).logits[0]
    resident, cached = logits(load_engine(packed)), load_engine(packed, ExpertCache().loader())
    torch.testing.assert_close(resident, expected, atol=1e-4, rtol=1e-4)
    for knobs in (ExpertCache(cache_rate=1 / 8), on_demand(cache_rate=1 / 4, on_miss="compute")):
        assert torch.equal(logits(cached, knobs), resident)
    # In both tiers: the codes, a zero and a 16-bit scale for each 16 of them, and each input's group.
    geometry, (size, width) = cached.model.slow_tier.geometry, cached.expert_layers[0].shapes["down_proj"]
    expected_bytes = 3 * size * width * (bits + (bits + 16) / 16) / 8 + 4 * (2 * size + width)
    assert geometry.slot_bytes == sum(geometry.piece_bytes) == expected_bytes


def test_mxfp4_gives_the_logits_of_transformers_own_expansion(tiny_model, tmp_path):
    packed = mxfp4_checkpoint(tiny_model("gpt_oss"), tmp_path)
    cached = load_engine(packed, ExpertCache().loader())
    assert torch.equal(logits(cached, ExpertCache(cache_rate=1 / 8)), logits(load_engine(packed)))
    width, size = cached.expert_layers[0].shapes["down_proj"]
    assert cached.model.slow_tier.geometry.slot_bytes == 3 * size * width * 4.25 / 8 + 4 * (2 * width + size)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+model.overrides.quantization_config.bits=3"], "only 4 and 8"),
        (["+model.overrides.quantization_config.checkpoint_format=marlin"], "plain GPTQ copy"),
        (["expert_cache.expert_bits=4"], "leave expert_cache.expert_bits out"),
        (["expert_cache.mode=accelerate"], "cannot offload"),
        (["method=none", "weights=nf4"], "quantised already"),
    ],
)
def test_refusals_come_while_planning(overrides, message, tiny_model, tmp_path):
    packed, _ = gptq_pair(tiny_model("mixtral"), tmp_path, 4)
    assert len(plan_points([f"model.id={packed}"])) == 2
    with pytest.raises(UserError, match=message):
        plan_points([f"model.id={packed}", *overrides])


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [("scales", None, "lacks the zeros or the scales"), ("g_idx", 99, "not those of GPTQ in 4 bits")],
)
def test_a_damaged_layer_is_named(part, change, message, tiny_model, tmp_path):
    path = gptq_pair(tiny_model("mixtral"), tmp_path, 4)[0] / "model.safetensors"
    tensors, name = {k: v.clone() for k, v in load_file(path).items()}, f"model.layers.1.self_attn.q_proj.{part}"
    damaged = tensors.pop(name)
    save_file(tensors | ({name: damaged.fill_(change)} if change else {}), path)
    with pytest.raises(UserError, match=message):
        load_engine(path.parent)
