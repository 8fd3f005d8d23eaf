description: CacheGen's size against quality, and bandwidth against time to first token
method: cachegen
sizes:
  small:
    model: smollm2-135m
    dataset: longbench
    dataset.task: qasper
    limit: 2
    max_prompt_tokens: 480
    max_new_tokens: 10
    union:
      - cachegen.codec: [released, paper, transform]
        cachegen.level: [1, 2, 3]
      - cachegen.codec: uniform
        cachegen.level: [1, 2]
      - cachegen.codec: [text, uniform, released, transform]
        cachegen.bandwidth_gbps: [0.03, 0.3]
      - cachegen.codec: text
  full:
    model: mistral-7b
    device: cuda
    limit: 200
    max_new_tokens: 20
    union:
      - dataset: longchat
        union:
          - cachegen.codec: [released, paper, transform]
            cachegen.level: [1, 2, 3]
          - cachegen.codec: uniform
            cachegen.level: [1, 2]
          - cachegen.codec: [text, uniform, released, transform]
            cachegen.bandwidth_gbps: [0.4, 1, 3, 10, 40, 100]
          - cachegen.codec: [released, transform]
            cachegen.bandwidth_gbps: [0.4, 1, 3, 10]
            cachegen.slo: [0.5, 1]
      - dataset: longbench
        dataset.task: [triviaqa, narrativeqa]
        union:
          - cachegen.codec: [released, paper, transform]
            cachegen.level: [1, 2, 3]
          - cachegen.codec: uniform
            cachegen.level: [1, 2]
