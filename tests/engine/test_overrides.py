import dataclasses
import json
import shutil

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from harness.core.errors import UserError
from harness.core.models import ModelConfig, resolve_model
from harness.core.pretrained.architectures import causal_classes, config_keys
from harness.core.pretrained.overrides import apply_overrides
from harness.engine import Device, ModelSource
from tests.support.running import random_prompt, stock_model
from tests.support.tiny import FAMILIES

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


def saved_with(tiny_model, folder, spelling, theta, scaling):
    """The tiny model with its config.json written by hand, as transformers 4 or 5 would spell it."""
    shutil.copytree(tiny_model(), folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    old = {"rope_theta": theta, "rope_scaling": scaling}
    new = {"rope_parameters": {"rope_type": "default", **(scaling or {}), "rope_theta": theta}}
    (folder / "config.json").write_text(json.dumps(config | (old if spelling == "old" else new)))
    return folder


@pytest.mark.parametrize("spelling", ["old", "new"])
@pytest.mark.parametrize(
    ("scaling", "overrides", "edited"),
    [
        (None, {"rope_scaling": {"rope_type": "linear", "factor": 1.0}}, (500.0, None)),
        (None, {"rope_theta": 70.0}, (70.0, None)),
        (None, {"rope_parameters": {"rope_theta": 70.0}}, (70.0, None)),
        (LINEAR, {"rope_theta": 70.0}, (70.0, LINEAR)),
        (LINEAR, {"rope_scaling": {"factor": 8.0}}, (500.0, LINEAR | {"factor": 8.0})),
        (LINEAR, {"rope_scaling": None}, (500.0, None)),
        (YARN, {"rope_parameters": LINEAR}, (500.0, LINEAR)),
        (None, {"rope_scaling": YARN, "rope_theta": 70.0}, (70.0, YARN)),
    ],
)
def test_rotary_overrides_equal_an_edited_file(tiny_model, tmp_path, spelling, scaling, overrides, edited):
    original = saved_with(tiny_model, tmp_path / "original", spelling, 500.0, scaling)
    ours = ModelSource(ModelConfig(str(original), overrides=overrides)).load(Device())
    by_hand = stock_model(saved_with(tiny_model, tmp_path / "edited", spelling, *edited))
    tokens = torch.tensor([random_prompt(40)])
    torch.testing.assert_close(ours(tokens).logits, by_hand(tokens).logits, atol=1e-4, rtol=1e-4)


def test_other_keys_are_replaced_whether_or_not_the_file_has_them(tiny_model):
    source = ModelSource(ModelConfig(str(tiny_model()), overrides={"num_hidden_layers": 2}))
    assert len(source.load(Device()).model.layers) == 2
    assert apply_overrides({"model_type": "llama"}, {"mlp_bias": True})["mlp_bias"]


def test_a_key_of_the_text_model_goes_inside_a_multimodal_config():
    config = {"model_type": "mistral3", "text_config": {"model_type": "mistral", "rope_theta": 5.0, "head_dim": 8}}
    for overrides in ({"rope_theta": 7.0}, {"text_config": {"rope_theta": 7.0}}):
        assert AutoConfig.for_model(**apply_overrides(config, overrides)).text_config.rope_parameters["rope_theta"] == 7
        assert apply_overrides(config, overrides)["text_config"]["head_dim"] == 8


def test_yarn_lengthens_the_context(tiny_model):
    assert resolve_model(ModelConfig(str(tiny_model()), overrides={"rope_scaling": YARN})).context_limit == 8192


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", {"rope_thetta": 1.0}, "did you mean 'model.overrides.rope_theta'"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factr": 2}}, "'model.overrides.rope_scaling.factor'"),
        ("llama", {"rope_scaling": {"rope_type": "yran", "factor": 2}}, "did you mean 'yarn'"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "needs model.overrides.rope_scaling.factor"),
        ("llama", {"rope_scaling": {"factor": 2}}, "does nothing without"),
        ("llama", {"rope_scaling": "yarn"}, "must be like"),
        ("llama", {"hidden_size": "big"}, "must be a number"),
        ("llama", {"sliding_window": 8}, "unknown key"),
        ("gpt2", {"rope_theta": 1.0}, "unknown key"),
        ("qwen3", {"num_hidden_layers": 1}, "need as many model.overrides.layer_types"),
        ("gemma3_text", {"rope_theta": 1.0}, "for each kind of layer"),
    ],
)
def test_an_override_that_would_do_nothing_or_fail_is_refused(family, overrides, message):
    with pytest.raises(UserError, match=message):
        apply_overrides(json.loads(AutoConfig.for_model(family).to_json_string()), overrides)


def test_what_planning_reads_from_the_source_is_what_transformers_has():
    assert causal_classes() == dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    for family in (*FAMILIES, "gemma3_text", "gpt2", "phi3", "mistral3"):
        config_class = CONFIG_MAPPING[family]
        own = {field.name for field in dataclasses.fields(config_class)} & set(config_class.__annotations__)
        assert own and own | set(config_class.attribute_map) <= config_keys(family), family
