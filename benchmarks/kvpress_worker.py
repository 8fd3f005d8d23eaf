"""Runs in kvpress's environment: MODEL_FOLDER THREADS. Answers each JSON line with its tokens and times."""

import json
import sys
import time
from typing import Any

import torch
from kvpress import SnapKVPress
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.utils import logging


@torch.inference_mode()
def answer(model: Any, order: dict[str, Any]) -> dict[str, Any]:
    """The steps of kvpress's own pipeline: prefill under the press, then decode greedily at explicit positions."""
    length = len(order["prompt"])
    press = SnapKVPress(1 - order["max_capacity_prompt"] / length, order["window_size"], order["kernel_size"])
    cache = DynamicCache()
    began = time.perf_counter()
    with press(model):
        logits = model(torch.tensor([order["prompt"]]), past_key_values=cache, logits_to_keep=1).logits
    tokens = [int(logits.argmax())]
    first = time.perf_counter()
    for position in range(length, length + order["new_tokens"] - 1):
        step = model(torch.tensor([tokens[-1:]]), past_key_values=cache, position_ids=torch.tensor([[position]]))
        tokens.append(int(step.logits.argmax()))
    decode_s = (time.perf_counter() - first) / (len(tokens) - 1)
    return {"tokens": tokens, "prefill": (first - began) * 1e3, "decode": decode_s * 1e3}


if __name__ == "__main__":
    logging.disable_progress_bar()
    torch.set_num_threads(int(sys.argv[2]))
    loaded = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).eval()
    for line in sys.stdin:
        print(json.dumps(answer(loaded, json.loads(line))), flush=True)
