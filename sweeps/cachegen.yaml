description: CacheGen's size against quality, and bandwidth against time to first token
method: cachegen
sizes:
  small:
    model: smollm2-135m
    dataset: needle
    dataset.length: 640
    limit: 12
    interleave: false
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
    model: mistral-7b-base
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
          # The paper's first table: H2O and LLMLingua, alone and with CacheGen on top.
          - {method: [h2o, cachegen+h2o], kv_fraction: 0.45, h2o.precompute: true, h2o.sees_question: false, h2o.every: null}
          - method: [llmlingua, llmlingua+cachegen]
            llmlingua.rate: 0.79
            llmlingua.model: microsoft/llmlingua-2-xlm-roberta-large-meetingbank
          # Missed deadlines on a link whose speed changes with each chunk.
          - cachegen.trace: random
            cachegen.total_traces: 20
            cachegen.slo: [0.5, 1]
            zip:
              cachegen.codec: [uniform, released, released, released]
              cachegen.rule: [fixed, fixed, paper, released]
          # Requests that arrive together, and share the link and the GPU.
          - {cachegen.codec: [text, uniform, released], batch_size: [2, 5, 10]}
      - dataset: needle
        dataset.length: [128, 1024, 3072, 6144, 9216, 12288, 15360]
        limit: 20
        cachegen.codec: [text, uniform, released]
      - dataset: wikitext
        union:
          - cachegen.codec: [released, paper, transform]
            cachegen.level: [1, 2, 3]
          - cachegen.codec: uniform
            cachegen.level: [1, 2]
      - dataset: longbench
        dataset.task: [triviaqa, narrativeqa]
        union:
          - cachegen.codec: [released, paper, transform]
            cachegen.level: [1, 2, 3]
          - cachegen.codec: uniform
            cachegen.level: [1, 2]
# A published ratio counts as reproduced at nine tenths of its value, and a published range at its lower end.
claims:
  - says: The KV cache is 3.5 to 4.3 times smaller than with uniform quantisation of similar quality, taken as 8 bits
    source: &paper CacheGen, arXiv 2310.07240
    published: 3.5 to 4.3
    points: &usual {method: cachegen, cachegen.codec: released, cachegen.level: 2, cachegen.rule: fixed}
    against: &eight_bits {cachegen.codec: uniform, cachegen.level: 2}
    conditions: &setting {model: mistral-7b-base, hardware: A40, cachegen.bandwidth_gbps: 3, dataset: [longchat, longbench], batch_size: 1}
    measure: bits_per_value_reduction
    at_least: 3.5
  - says: At 3 Gbit/s the first token comes 3.1 to 4.7 times as soon as when the text is sent
    source: *paper
    published: 3.1 to 4.7
    points: *usual
    against: {cachegen.codec: text}
    conditions: {model: mistral-7b-base, hardware: A40, cachegen.bandwidth_gbps: 3, dataset: longchat, batch_size: 1}
    measure: ttft_speedup
    at_least: 3.1
  - says: At 3 Gbit/s the first token comes 1.67 to 1.81 times as soon as with 8 bits
    source: *paper
    published: 1.67 to 1.81
    points: *usual
    against: *eight_bits
    conditions: *setting
    measure: ttft_speedup
    at_least: 1.67
  - says: Accuracy falls by at most 2 points
    source: *paper
    published: -2
    points: *usual
    conditions: {model: mistral-7b-base, cachegen.bandwidth_gbps: 3, dataset: longchat}
    measure: score_change
    at_least: -2
