description: Quality against bytes and latency across methods and their compositions, on one LongBench task
dataset: longbench
dataset.task: multi_news
interleave: true
union:
  - method: snapkv
    snapkv.kept_fraction: [0.125, 0.5]
  - method: cachegen
    cachegen.level: [1, 3]
  - method: prompt_cache
    prompt_cache.store: [host, disk]
  - method: banditspec
    banditspec.policy: [informed, ucb]
  - method: [snapkv+banditspec, prompt_cache+snapkv, cachegen+snapkv]
    snapkv.kept_fraction: 0.5
  - method: prompt_cache+cachegen
sizes:
  small: {model: smollm2-135m, limit: 10, max_prompt_tokens: 512, max_new_tokens: 24, kl: false}
  medium: {model: smollm2-135m, limit: 16, max_prompt_tokens: 1024, max_new_tokens: 48, kl: false}
  full: {model: mistral-7b, limit: 200, device: cuda}
