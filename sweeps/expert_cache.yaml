description: Cache rate against prefill and decode time, from plain LRU to full ProMoE
method: expert_cache
dataset: sharegpt
ignore_eos: true
# The ablation adds one step at a time: plain LRU, prefetch, chunks, early preemption, reordering.
zip:
  expert_cache.num_predict_expert_per_layer: [0, null, null, null, null]
  expert_cache.chunk_prefetch: [false, false, true, true, true]
  expert_cache.early_preempt: [false, false, false, true, true]
  expert_cache.reorder_experts: [false, false, false, false, true]
sizes:
  # One recorded run, replayed over a link on which plain LRU stalls for about half of its decode time.
  small:
    model: granite-moe-1b
    limit: 4
    max_new_tokens: 24
    threads: 1
    cache_rate: [0.25, 0.375, 0.5, 0.625, 0.75]
    expert_cache.mode: replay
    expert_cache.link_gbps: 20
  # The paper's models, live. The two largest keep their experts in 4 bits, and do not fit one GPU as a baseline.
  full:
    device: cuda
    dtype: float16
    limit: 20
    max_new_tokens: 128
    cache_rate: [0.125, 0.25, 0.375, 0.5, 0.625, 0.75]
    union:
      - {model: [deepseek-v2-lite, qwen1.5-moe]}
      - {model: [qwen2-57b-a14b, mixtral-8x7b], expert_cache.expert_bits: 4, baseline: false}
      - {model: [deepseek-v2-lite, qwen1.5-moe], expert_cache.mode: accelerate}
      - model: [deepseek-v2-lite, qwen1.5-moe]
        expert_cache.cache_policy: static-2
        expert_cache.num_predict_expert_per_layer: 0
        expert_cache.early_preempt: true
        expert_cache.reorder_experts: false
