"""Connects a stock transformers model to the engine, through its attention and experts interfaces."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from harness.core.errors import UserError
from harness.engine.attention import AttentionRule
from harness.engine.model import adapters
from harness.engine.passes import ModelCall

_NAME = "harness"
# Takes tokens and positions, each [1, packed tokens], and returns the logits that the call asks for.
Forward = Callable[[torch.Tensor, torch.Tensor, ModelCall], torch.Tensor]


def connect(model: PreTrainedModel) -> Forward:
    """Only this model is changed. Each of its expert layers then needs a `harness_mix` to compute it."""
    config = model.config
    if config.model_type == "mpt":
        return adapters.connect_mpt(model)
    AttentionInterface.register(_NAME, _attention)
    ExpertsInterface.register(_NAME, _experts)
    config._attn_implementation = _NAME
    config._experts_implementation = _NAME
    if config.model_type == "falcon":
        return adapters.connect_falcon(model)
    decoder = model.get_decoder()
    if not isinstance(decoder, PreTrainedModel):  # some call their output layer the decoder
        decoder = model.base_model
    decoder.register_forward_hook(_choose_hidden, with_kwargs=True)

    def forward(tokens: torch.Tensor, positions: torch.Tensor, call: ModelCall) -> torch.Tensor:
        return model(tokens, position_ids=positions, use_cache=False, harness_call=call).logits[0]

    return forward


def relay(model: PreTrainedModel, forward: Forward) -> Forward:
    """For a model whose layers drop further arguments: its modules hold the call for as long as it lasts."""
    current: list[ModelCall] = []
    for module in model.modules():
        module.harness_relay = current

    def relayed(tokens: torch.Tensor, positions: torch.Tensor, call: ModelCall) -> torch.Tensor:
        current.append(call)
        try:
            return forward(tokens, positions, call)
        finally:
            current.clear()

    return relayed


class CallDropped(RuntimeError):
    """Attention was reached without the engine's call."""


def windows(config: Any) -> list[int | None]:
    """Each layer's sliding window."""
    config = config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _attention(
    module: Any,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: torch.Tensor | None,
    harness_call: ModelCall | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    call = harness_call or _relayed_call(module)
    if call is None:
        raise CallDropped(f"{type(module).__name__} was run without the engine's pass: use Engine.forward")
    if attention_mask is not None or options.get("position_bias") is not None:
        raise UserError(f"{type(module).__name__} builds its own attention mask, which the engine does not support")
    return call.attend(queries, keys, values, partial(_rule, module, queries.shape[-1], options)), None


def _rule(module: Any, key_size: int, options: dict[str, Any]) -> AttentionRule:
    layer_windows = windows(module.config) if hasattr(module, "config") else []
    window = layer_windows[module.layer_idx] if any(layer_windows) else None
    scale = options.get("scaling") or key_size**-0.5
    return AttentionRule(scale, window, None, options.get("softcap"), options.get("s_aux"))


def _relayed_call(module: torch.nn.Module) -> ModelCall | None:
    return next(iter(getattr(module, "harness_relay", ())), None)


def _choose_hidden(decoder: torch.nn.Module, _arguments: object, named: dict[str, Any], output: Any) -> None:
    if (call := named.get("harness_call") or _relayed_call(decoder)) is not None:
        output.last_hidden_state = call.for_logits(output.last_hidden_state)


def _experts(module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    return module.harness_mix(hidden_states, top_k_index, top_k_weights)
