"""Connects a stock transformers model to the engine, through its attention and experts interfaces."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from harness.core.errors import UserError, require
from harness.engine.attention_math import Attend, Scoring
from harness.engine.experts import expert_layers
from harness.engine.model import adapters

_NAME = "harness"
MixExperts = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def connect(model: PreTrainedModel, attend: Attend, mix_experts: MixExperts) -> dict[str, Any]:
    """Returns the further arguments that the model's forward needs. Only this model is changed."""
    config = model.config
    require(not getattr(config, "alibi", False), "Falcon's ALiBi variants are not supported; its rotary ones are")
    if config.model_type == "mpt":
        return adapters.connect_mpt(model, attend)
    if config.model_type == "falcon":
        adapters.connect_older_falcon(model, attend)
    AttentionInterface.register(_NAME, _attention)
    ExpertsInterface.register(_NAME, _experts)
    layer_windows = windows(config)
    for module in model.modules():
        if getattr(module, "layer_idx", None) is not None:
            module.harness_attend = partial(attend, module.layer_idx)
            module.harness_window = layer_windows[module.layer_idx]
    for index, layer in enumerate(expert_layers(model)):
        layer.module.harness_mix = partial(mix_experts, index)
        layer.module.harness_swiglu = layer.is_swiglu()
    config._attn_implementation = _NAME
    config._experts_implementation = _NAME
    return {}


def windows(config: Any) -> list[int | None]:
    """Each layer's sliding window."""
    config = config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * config.num_hidden_layers
    others = set(kinds) - {"full_attention", "sliding_attention"}
    require(not others, f"{config.model_type} models are not supported: they have {', '.join(sorted(others))} layers")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def needs_positions(config: Any) -> bool:
    return config.model_type == "mpt" or any(windows(config))


def _attention(
    module: Any,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or position_bias is not None:
        raise UserError(f"{type(module).__name__} builds its own attention mask, which the engine does not support")
    scoring = Scoring(scaling or queries.shape[-1] ** -0.5, module.harness_window, None, softcap, s_aux)
    return module.harness_attend(queries, keys, values, scoring).transpose(1, 2).contiguous(), None


def _experts(module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    return module.harness_mix(hidden_states, top_k_index, top_k_weights)
