description: Context length against time to first token, and score with and without Prompt Cache
method: prompt_cache
prompt_cache.precompute: true  # as in the paper
sizes:
  small:
    model: smollm2-135m
    kl: false
    union:
      - {dataset: needle, dataset.length: [256, 1024, 2048], limit: 4, prompt_cache.store: [host, disk]}
      - {dataset: pml, dataset.scorer: contains, prompt_cache.encoding: [joint, isolated]}
  full:
    device: cuda
    kl: false
    union:
      - model: llama2-7b
        dataset: needle
        dataset.length: [512, 1024, 2048, 3072, 4000]
        prompt_cache.store: [device, host, disk]
      - model: llama2-7b
        dataset: longbench
        dataset.task: [narrativeqa, qasper, multifieldqa_en, multifieldqa_zh, hotpotqa, 2wikimqa, musique, dureader,
                       gov_report, qmsum, multi_news, vcsum, trec, triviaqa, samsum, lsht, passage_count,
                       passage_retrieval_en, passage_retrieval_zh, lcc, repobench-p]
        union:
          - prompt_cache.store: [device, host]
          # The paper's weights were in 8 bits.
          - {weights: int8, method: [none, prompt_cache]}
          - {device: cpu, limit: 4}
      - model: [llama2-7b, llama2-13b, falcon-7b]
        dataset: pml
        dataset.scorer: contains
        prompt_cache.encoding: [joint, isolated]
# A published ratio counts as reproduced at nine tenths of its value, and a published range at its lower end.
claims:
  - says: The first token comes up to 8 times as soon on a GPU
    source: &paper Prompt Cache, arXiv 2311.04934
    published: 8
    points: {method: prompt_cache, device: cuda}
    conditions: {model: llama2-7b, dataset: longbench, hardware: [RTX 4090, A40, A100], prompt_cache.store: device,
                 prompt_cache.precompute: true}
    measure: ttft_speedup
    over: best
    at_least: 7.2
  - says: The first token comes up to 60 times as soon on a CPU
    source: *paper
    published: 60
    points: {method: prompt_cache, device: cpu}
    conditions: {model: llama2-7b, dataset: longbench, hardware: [i9-13900K, 7950X], prompt_cache.precompute: true}
    measure: ttft_speedup
    over: best
    at_least: 54
