"""SnapKV by brute force, from a stock model's own attention weights."""

import torch
from transformers import DynamicCache


def chosen_entries(weights, knobs, layer, kv_heads):
    """For each query head, the entries that it keeps. `weights` is [query heads, tokens, tokens]."""
    heads, length, _ = weights.shape
    budget, window, kernel = (
        knob[layer] if isinstance(knob, list) else knob
        for knob in (knobs.max_capacity_prompt, knobs.window_size, knobs.kernel_size)
    )
    earlier, reach = length - window, kernel // 2
    pool = max if knobs.pooling == "maxpool" else lambda near: sum(near) / kernel
    votes = [
        [pool(raw[max(entry - reach, 0) : entry + reach + 1]) for entry in range(earlier)]
        for raw in weights[:, earlier:, :earlier].sum(dim=1).tolist()
    ]
    group = heads // kv_heads if knobs.selection == "kv_head" else 1
    chosen = []
    for head in range(heads):
        shared = votes[head // group * group :][:group]
        ranked = sorted(range(earlier), key=lambda entry: (-sum(vote[entry] for vote in shared), entry))
        chosen.append(sorted(ranked[: budget - window]) + list(range(max(earlier, 0), length)))
    return chosen


@torch.no_grad()
def masked_decoding(stock, prompt, cut, knobs, new_tokens):
    """Greedy tokens and their logits over a full cache, each head masking what it would have dropped at `cut`."""
    cache = DynamicCache()  # passed by position: its keyword differs between versions of transformers
    output = stock(torch.tensor([prompt[:cut]]), None, None, cache, output_attentions=True)

    def hide(kept):
        dropped = torch.full((len(kept), 1, cut), -torch.inf).scatter_(2, torch.tensor(kept)[:, None], 0.0)

        def hook(_module, arguments, options):
            mask = options["attention_mask"].repeat(1, len(kept), 1, 1)
            mask[..., :cut] += dropped
            return arguments, options | {"attention_mask": mask}

        return hook

    hooks = [
        layer.self_attn.register_forward_pre_hook(
            hide(chosen_entries(weights[0], knobs, index, stock.config.num_key_value_heads)), with_kwargs=True
        )
        for index, (layer, weights) in enumerate(zip(stock.model.layers, output.attentions, strict=True))
    ]
    tokens, logits, pending = [], [], prompt[cut:]
    for _ in range(new_tokens):
        if pending:
            output = stock(torch.tensor([pending]), None, None, cache)
        logits.append(output.logits[0, -1])
        pending = [int(logits[-1].argmax())]
        tokens += pending
    for hook in hooks:
        hook.remove()
    return tokens, torch.stack(logits)
