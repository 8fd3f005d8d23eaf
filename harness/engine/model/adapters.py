"""For families without the attention interface: their attention modules get a forward over their own projections."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from harness.engine.attention_math import Attend, Scoring


def connect_mpt(model: PreTrainedModel, attend: Attend) -> dict[str, Any]:
    slopes = -model.base_model.build_mpt_alibi_tensor(model.config.n_heads, 2, device=model.device)[:, 0, 0]

    def forward(module: Any, hidden_states: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, None]:
        projected = module.Wqkv(hidden_states)
        if module.clip_qkv:
            projected = projected.clamp(-module.clip_qkv, module.clip_qkv)
        queries, keys, values = projected.unflatten(-1, (3, module.n_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = attend(module.layer_idx, queries, keys, values, Scoring(module.softmax_scale, slopes=slopes))
        return module.out_proj(mixed.transpose(1, 2).flatten(2)), None

    for block in model.base_model.blocks:
        block.attn.forward = partial(forward, block.attn)
    # A ready-made mask, which nothing reads, stops the model from building a square one.
    return {"attention_mask": torch.zeros(1, 1, 1, 1, dtype=torch.bool, device=model.device)}


def connect_older_falcon(model: PreTrainedModel, attend: Attend) -> None:
    """Falcon lacks the interface in transformers 5.17, where its attention still has `_split_heads`."""
    from transformers.models.falcon.modeling_falcon import apply_rotary_pos_emb

    def forward(module: Any, hidden_states: torch.Tensor, *_: Any, **named: Any) -> tuple[torch.Tensor, None]:
        queries, keys, values = (
            part.transpose(1, 2) for part in module._split_heads(module.query_key_value(hidden_states))
        )
        replicas = keys.shape[1] // module.num_kv_heads
        queries, keys = apply_rotary_pos_emb(queries, keys[:, ::replicas], *named["position_embeddings"])
        mixed = attend(module.layer_idx, queries, keys, values[:, ::replicas], Scoring(module.inv_norm_factor))
        return module.dense(mixed.transpose(1, 2).flatten(2)), None

    for block in model.base_model.h:
        if hasattr(block.self_attention, "_split_heads"):
            block.self_attention.forward = partial(forward, block.self_attention)
