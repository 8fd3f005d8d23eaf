description: Every KV method at kvpress's leaderboard ratios on RULER, score against bytes and decode time
dataset: ruler
kl: false
union:
  - method: [streaming_llm, h2o, snapkv, pyramidkv, tova, keydiff, knorm, expected_attention, adakv, kvzip]
    # The leaderboard removes 25, 50, 75 and 87.5% of the context, once, before the question is seen.
    kv_fraction: [0.75, 0.5, 0.25, 0.125]
    streaming_llm.sees_question: false
    h2o.sees_question: false
    h2o.every: null
    snapkv.sees_question: false
    snapkv.window_size: 64
    pyramidkv.sees_question: false
    tova.sees_question: false
    keydiff.sees_question: false
    knorm.sees_question: false
    expected_attention.sees_question: false
    adakv.sees_question: false
    kvzip.sees_question: false
  - method: kivi
    kivi.bits: [2, 4, 8]
sizes:
  small: {model: smollm2-135m, dataset.generate: true, dataset.task: niah_single_1, dataset.length: 512, limit: 8,
          interleave: false}
  full:
    model: qwen3-8b
    model.template_arguments.enable_thinking: false
    dataset.length: 4096
    device: cuda
    batch_size: 8
