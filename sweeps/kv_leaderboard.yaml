description: Every KV method at kvpress's leaderboard ratios on RULER, score against bytes and decode time
dataset: ruler
kl: false
union:
  - method: [streaming_llm, h2o, snapkv, pyramidkv, tova, keydiff, knorm, expected_attention, adakv, kvzip, random]
    # The leaderboard removes 25, 50, 75 and 87.5% of the context, once, before the question is seen.
    kv_fraction: [0.75, 0.5, 0.25, 0.125]
    streaming_llm.sees_question: false
    h2o.sees_question: false
    h2o.every: null
    snapkv.sees_question: false
    snapkv.window_size: 64
    pyramidkv.sees_question: false
    pyramidkv.variant: kvpress
    tova.sees_question: false
    keydiff.sees_question: false
    knorm.sees_question: false
    expected_attention.sees_question: false
    adakv.sees_question: false
    kvzip.sees_question: false
    random.sees_question: false
    random.every: null
    random.keeps_recent: 0
  # What the leaderboard lists as Expected Attention.
  - method: adakv
    kv_fraction: [0.75, 0.5, 0.25, 0.125]
    adakv.sees_question: false
    adakv.scorer: expected_attention
    adakv.scorer_knobs.epsilon: 0.01
  - method: kivi
    kivi.bits: [2, 4, 8]
sizes:
  small: {model: smollm2-135m, dataset.generate: true, dataset.task: niah_single_1, dataset.length: 512, limit: 24,
          batch_size: 8, interleave: false}
  full:
    model: qwen3-8b
    dataset.length: 4096
    device: cuda
    batch_size: 8
# The scores are from NVIDIA's kvpress leaderboard (Apache-2.0), as copied by lapidoty/kvpress-centrality in August 2026.
# Each holds within 3 points. The leaderboard has no H2O, and runs Ada-KV over SnapKV only with the question seen.
claims:
  - &leaderboard
    says: The full cache scores 95.32
    source: kvpress's leaderboard
    points: {method: none}
    conditions:
      model: qwen3-8b
      model.thinking: null  # as in the preset, which turns it off
      dataset: ruler
      dataset.task: all
      dataset.length: 4096
      dataset.generate: false
      max_new_tokens: null
      temperature: 0
      n: {at_least: 6500}
    measure: score
    published: 95.32
    at_least: 92.32
    at_most: 98.32
  - {<<: *leaderboard, says: StreamingLLM keeping 75% scores 78.58,
     published: 78.58, at_least: 75.58, at_most: 81.58,
     points: {method: streaming_llm, kv_fraction: 0.75, streaming_llm.sees_question: false}}
  - {<<: *leaderboard, says: StreamingLLM keeping 50% scores 61.13,
     published: 61.13, at_least: 58.13, at_most: 64.13,
     points: {method: streaming_llm, kv_fraction: 0.5, streaming_llm.sees_question: false}}
  - {<<: *leaderboard, says: StreamingLLM keeping 25% scores 42.44,
     published: 42.44, at_least: 39.44, at_most: 45.44,
     points: {method: streaming_llm, kv_fraction: 0.25, streaming_llm.sees_question: false}}
  - {<<: *leaderboard, says: StreamingLLM keeping 12.5% scores 26.99,
     published: 26.99, at_least: 23.99, at_most: 29.99,
     points: {method: streaming_llm, kv_fraction: 0.125, streaming_llm.sees_question: false}}
  - {<<: *leaderboard, says: SnapKV keeping 75% scores 84.05,
     published: 84.05, at_least: 81.05, at_most: 87.05,
     points: {method: snapkv, kv_fraction: 0.75, snapkv.sees_question: false, snapkv.window_size: 64}}
  - {<<: *leaderboard, says: SnapKV keeping 50% scores 55.71,
     published: 55.71, at_least: 52.71, at_most: 58.71,
     points: {method: snapkv, kv_fraction: 0.5, snapkv.sees_question: false, snapkv.window_size: 64}}
  - {<<: *leaderboard, says: SnapKV keeping 25% scores 33.06,
     published: 33.06, at_least: 30.06, at_most: 36.06,
     points: {method: snapkv, kv_fraction: 0.25, snapkv.sees_question: false, snapkv.window_size: 64}}
  - {<<: *leaderboard, says: SnapKV keeping 12.5% scores 22.02,
     published: 22.02, at_least: 19.02, at_most: 25.02,
     points: {method: snapkv, kv_fraction: 0.125, snapkv.sees_question: false, snapkv.window_size: 64}}
  - {<<: *leaderboard, says: PyramidKV keeping 75% scores 75.77,
     published: 75.77, at_least: 72.77, at_most: 78.77,
     points: {method: pyramidkv, kv_fraction: 0.75, pyramidkv.sees_question: false, pyramidkv.variant: kvpress}}
  - {<<: *leaderboard, says: PyramidKV keeping 50% scores 40.67,
     published: 40.67, at_least: 37.67, at_most: 43.67,
     points: {method: pyramidkv, kv_fraction: 0.5, pyramidkv.sees_question: false, pyramidkv.variant: kvpress}}
  - {<<: *leaderboard, says: PyramidKV keeping 25% scores 30,
     published: 30, at_least: 27.00, at_most: 33.00,
     points: {method: pyramidkv, kv_fraction: 0.25, pyramidkv.sees_question: false, pyramidkv.variant: kvpress}}
  - {<<: *leaderboard, says: PyramidKV keeping 12.5% scores 21.97,
     published: 21.97, at_least: 18.97, at_most: 24.97,
     points: {method: pyramidkv, kv_fraction: 0.125, pyramidkv.sees_question: false, pyramidkv.variant: kvpress}}
  - {<<: *leaderboard, says: TOVA keeping 75% scores 82.49,
     published: 82.49, at_least: 79.49, at_most: 85.49,
     points: {method: tova, kv_fraction: 0.75, tova.sees_question: false}}
  - {<<: *leaderboard, says: TOVA keeping 50% scores 77.61,
     published: 77.61, at_least: 74.61, at_most: 80.61,
     points: {method: tova, kv_fraction: 0.5, tova.sees_question: false}}
  - {<<: *leaderboard, says: TOVA keeping 25% scores 62.38,
     published: 62.38, at_least: 59.38, at_most: 65.38,
     points: {method: tova, kv_fraction: 0.25, tova.sees_question: false}}
  - {<<: *leaderboard, says: TOVA keeping 12.5% scores 33.32,
     published: 33.32, at_least: 30.32, at_most: 36.32,
     points: {method: tova, kv_fraction: 0.125, tova.sees_question: false}}
  - {<<: *leaderboard, says: KeyDiff keeping 75% scores 89.4,
     published: 89.4, at_least: 86.40, at_most: 92.40,
     points: {method: keydiff, kv_fraction: 0.75, keydiff.sees_question: false}}
  - {<<: *leaderboard, says: KeyDiff keeping 50% scores 78.57,
     published: 78.57, at_least: 75.57, at_most: 81.57,
     points: {method: keydiff, kv_fraction: 0.5, keydiff.sees_question: false}}
  - {<<: *leaderboard, says: KeyDiff keeping 25% scores 64.44,
     published: 64.44, at_least: 61.44, at_most: 67.44,
     points: {method: keydiff, kv_fraction: 0.25, keydiff.sees_question: false}}
  - {<<: *leaderboard, says: KeyDiff keeping 12.5% scores 45.51,
     published: 45.51, at_least: 42.51, at_most: 48.51,
     points: {method: keydiff, kv_fraction: 0.125, keydiff.sees_question: false}}
  - {<<: *leaderboard, says: Key norm keeping 75% scores 87.21,
     published: 87.21, at_least: 84.21, at_most: 90.21,
     points: {method: knorm, kv_fraction: 0.75, knorm.sees_question: false}}
  - {<<: *leaderboard, says: Key norm keeping 50% scores 68.31,
     published: 68.31, at_least: 65.31, at_most: 71.31,
     points: {method: knorm, kv_fraction: 0.5, knorm.sees_question: false}}
  - {<<: *leaderboard, says: Key norm keeping 25% scores 32.63,
     published: 32.63, at_least: 29.63, at_most: 35.63,
     points: {method: knorm, kv_fraction: 0.25, knorm.sees_question: false}}
  - {<<: *leaderboard, says: Key norm keeping 12.5% scores 8.9,
     published: 8.9, at_least: 5.90, at_most: 11.90,
     points: {method: knorm, kv_fraction: 0.125, knorm.sees_question: false}}
  - {<<: *leaderboard, says: Expected Attention in Ada-KV keeping 75% scores 95.02,
     published: 95.02, at_least: 92.02, at_most: 98.02,
     points: {method: adakv, kv_fraction: 0.75, adakv.sees_question: false, adakv.scorer: expected_attention}}
  - {<<: *leaderboard, says: Expected Attention in Ada-KV keeping 50% scores 94.72,
     published: 94.72, at_least: 91.72, at_most: 97.72,
     points: {method: adakv, kv_fraction: 0.5, adakv.sees_question: false, adakv.scorer: expected_attention}}
  - {<<: *leaderboard, says: Expected Attention in Ada-KV keeping 25% scores 88.33,
     published: 88.33, at_least: 85.33, at_most: 91.33,
     points: {method: adakv, kv_fraction: 0.25, adakv.sees_question: false, adakv.scorer: expected_attention}}
  - {<<: *leaderboard, says: Expected Attention in Ada-KV keeping 12.5% scores 72.78,
     published: 72.78, at_least: 69.78, at_most: 75.78,
     points: {method: adakv, kv_fraction: 0.125, adakv.sees_question: false, adakv.scorer: expected_attention}}
  - {<<: *leaderboard, says: KVzip keeping 75% scores 95.29,
     published: 95.29, at_least: 92.29, at_most: 98.29,
     points: {method: kvzip, kv_fraction: 0.75, kvzip.sees_question: false}}
  - {<<: *leaderboard, says: KVzip keeping 50% scores 95.18,
     published: 95.18, at_least: 92.18, at_most: 98.18,
     points: {method: kvzip, kv_fraction: 0.5, kvzip.sees_question: false}}
  - {<<: *leaderboard, says: KVzip keeping 25% scores 95.02,
     published: 95.02, at_least: 92.02, at_most: 98.02,
     points: {method: kvzip, kv_fraction: 0.25, kvzip.sees_question: false}}
  - {<<: *leaderboard, says: KVzip keeping 12.5% scores 92.24,
     published: 92.24, at_least: 89.24, at_most: 95.24,
     points: {method: kvzip, kv_fraction: 0.125, kvzip.sees_question: false}}
  - {<<: *leaderboard, says: Random eviction keeping 75% scores 89.94,
     published: 89.94, at_least: 86.94, at_most: 92.94,
     points: {method: random, kv_fraction: 0.75, random.sees_question: false, random.keeps_recent: 0}}
  - {<<: *leaderboard, says: Random eviction keeping 50% scores 50.83,
     published: 50.83, at_least: 47.83, at_most: 53.83,
     points: {method: random, kv_fraction: 0.5, random.sees_question: false, random.keeps_recent: 0}}
  - {<<: *leaderboard, says: Random eviction keeping 25% scores 12.43,
     published: 12.43, at_least: 9.43, at_most: 15.43,
     points: {method: random, kv_fraction: 0.25, random.sees_question: false, random.keeps_recent: 0}}
  - {<<: *leaderboard, says: Random eviction keeping 12.5% scores 4.23,
     published: 4.23, at_least: 1.23, at_most: 7.23,
     points: {method: random, kv_fraction: 0.125, random.sees_question: false, random.keeps_recent: 0}}
