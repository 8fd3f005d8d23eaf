"""Families whose layers hand no further arguments to attention. The pass travels in the place of their cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from harness.engine.attention import AttentionRule
from harness.engine.passes import ModelCall


def connect_mpt(model: PreTrainedModel) -> Callable[..., torch.Tensor]:
    base = model.base_model
    slopes = -base.build_mpt_alibi_tensor(model.config.n_heads, 2, device=model.device)[:, 0, 0]

    def attend(module: Any, hidden: torch.Tensor, **named: Any) -> tuple[torch.Tensor, None]:
        call = named.get("cache") or named["past_key_values"]  # transformers renamed it
        projected = module.Wqkv(hidden)
        if module.clip_qkv:
            projected = projected.clamp(-module.clip_qkv, module.clip_qkv)
        queries, keys, values = projected.unflatten(-1, (3, module.n_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = call.attend(queries, keys, values, partial(AttentionRule, module.softmax_scale, slopes=slopes))
        return module.out_proj(mixed.flatten(2)), None

    def forward(tokens: torch.Tensor, _positions: torch.Tensor, call: ModelCall) -> torch.Tensor:
        hidden = base.wte(tokens)
        for block in base.blocks:
            hidden = block(hidden, position_bias=None, attention_mask=None, layer_past=call)[0]
        return model.lm_head(call.for_logits(base.norm_f(hidden)))[0]

    for block in base.blocks:
        block.attn.forward = partial(attend, block.attn)
    return forward


def connect_falcon(model: PreTrainedModel) -> Callable[..., torch.Tensor]:
    from transformers.models.falcon.modeling_falcon import apply_rotary_pos_emb

    base = model.base_model
    # Falcon lacks the attention interface in transformers 5.17, where its attention still has `_split_heads`.
    is_older = hasattr(base.h[0].self_attention, "_split_heads")

    def attend(stock: Callable, hidden: torch.Tensor, layer_past: ModelCall, **named: Any) -> Any:
        return stock(hidden, harness_call=layer_past, **named)

    def attend_older(module: Any, hidden: torch.Tensor, layer_past: ModelCall, **named: Any) -> Any:
        queries, keys, values = (part.transpose(1, 2) for part in module._split_heads(module.query_key_value(hidden)))
        replicas = keys.shape[1] // module.num_kv_heads
        queries, keys = apply_rotary_pos_emb(queries, keys[:, ::replicas], *named["position_embeddings"])
        mixed = layer_past.attend(queries, keys, values[:, ::replicas], partial(AttentionRule, module.inv_norm_factor))
        return module.dense(mixed.flatten(2)), None

    def forward(tokens: torch.Tensor, positions: torch.Tensor, call: ModelCall) -> torch.Tensor:
        hidden = base.word_embeddings(tokens)
        named = {"position_embeddings": base.rotary_emb(hidden, positions)} | ({"alibi": None} if is_older else {})
        for block in base.h:
            hidden = block(hidden, attention_mask=None, layer_past=call, **named)[0]
        return model.lm_head(call.for_logits(base.ln_f(hidden)))[0]

    for block in base.h:
        module = block.self_attention
        module.forward = partial(attend_older, module) if is_older else partial(attend, module.forward)
    return forward
