description: CacheGen's size against quality, and bandwidth against time to first token
method: cachegen
sizes:
  small:
    model: smollm2-135m
    dataset: needle
    dataset.length: 640
    limit: 2
    # Short, so that decoding overlaps transfer. Tables then cost `released` far more than at the default 1,500.
    cachegen.chunk_size: 300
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
