"""How far an altered KV cache moves the model's predictions."""

import torch

from harness.engine.batch import Batch, Row
from harness.engine.passes import Feed

_BLOCK = 64  # tokens whose logits are held at once


@torch.inference_mode()
def mean_kl(batch: Batch, row: Row, prefill_chunk: int) -> float | None:
    """KL(plain prefill ‖ the row's own cache) in nats, averaged over its output tokens after the first."""
    engine, prompt, followed = batch.engine, row.request.prompt, row.output[:-1]
    if not followed:
        return None
    plain = engine.new_store([len(prompt) + len(followed)])
    for start in range(0, len(prompt), prefill_chunk):
        engine.forward(plain, [Feed(0, prompt[start : start + prefill_chunk])])
    batch.store.rollback(row.index, len(followed))
    total = 0.0
    for start in range(0, len(followed), _BLOCK):
        tokens = followed[start : start + _BLOCK]
        exact, altered = (
            engine.forward(store, [Feed(index, tokens)], logits="all").logits.double().log_softmax(dim=-1)
            for store, index in ((plain, 0), (batch.store, row.index))
        )
        total += float(torch.nn.functional.kl_div(altered, exact, reduction="sum", log_target=True))
    return total / len(followed)
