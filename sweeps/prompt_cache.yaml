description: Context length against time to first token, and score with and without Prompt Cache
method: prompt_cache
sizes:
  small:
    model: smollm2-135m
    kl: false
    union:
      - {dataset: needle, dataset.length: [256, 1024, 2048], limit: 2, prompt_cache.store: [host, disk]}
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
        dataset.task: [narrativeqa, 2wikimqa, musique, gov_report, qmsum, multi_news, triviaqa, passage_retrieval_en]
        prompt_cache.store: [device, host]
      - model: [llama2-7b, llama2-13b, falcon-7b]
        dataset: pml
        dataset.scorer: contains
        prompt_cache.encoding: [joint, isolated]
