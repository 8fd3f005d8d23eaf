description: The paper's table, with each fixed arm, ucb, exp3 and informed (parse --by category); throughput in batches
method: banditspec
sizes:
  small:
    model: smollm2-135m
    # Neither data set is scored, so short outputs mislead nobody.
    union:
      - dataset: spec_bench
        limit: 24
        max_new_tokens: 64
        union:
          - banditspec.policy: informed
          - banditspec.policy: [ucb, exp3]
            banditspec.arms: [["lookup:4", "suffix:4x7", "recycling:4x7"]]
          - banditspec.policy: fixed
            banditspec.arms: [["lookup:4"], ["suffix:4x7"], ["recycling:4x7"]]
      - dataset: alpaca
        limit: 32
        max_new_tokens: 24
        batch_size: [2, 8]
        union:
          - banditspec.policy: informed
          - banditspec.policy: fixed
            banditspec.arms: [["suffix:4"]]
            banditspec.all_quota: [null, 16]
  # A head that the hub holds only as a pickle needs `harness convert-drafter` first.
  full:
    device: cuda
    zip:
      model: [llama3-8b, qwen2-7b]
      banditspec.eagle_head: [yuhuili/EAGLE-LLaMA3-Instruct-8B, yuhuili/EAGLE-Qwen2-7B-Instruct]
    union:
      # The paper's arms are prompt lookup, REST (corpus:tree), a suffix tree and EAGLE-2.
      - dataset: [spec_bench, alpaca, humaneval]
        banditspec.corpus: sharegpt
        union:
          - banditspec.policy: informed
          - banditspec.policy: [ucb, exp3]
            banditspec.arms: [["lookup:10", "corpus:tree", "suffix:tree", "eagle:tree"]]
          - banditspec.policy: fixed
            banditspec.arms: [["lookup:10"], ["corpus:tree"], ["suffix:tree"], ["eagle:tree"], ["recycling:tree"]]
      # The paper's throughput run: 16 batch sizes drawn uniformly from 1 to 50, each with 4 batches of fresh prompts.
      - dataset: alpaca
        max_new_tokens: 256
        zip:
          batch_size: [25, 49, 27, 3, 17, 33, 32, 26, 20, 31, 23, 38, 14, 33, 9, 19]
          limit: [100, 196, 108, 12, 68, 132, 128, 104, 80, 124, 92, 152, 56, 132, 36, 76]
          offset: [0, 100, 296, 404, 416, 484, 616, 744, 848, 928, 1052, 1144, 1296, 1352, 1484, 1520]
        union:
          - banditspec.policy: informed
          - banditspec.policy: ucb
            banditspec.reward: throughput
            banditspec.arms: [["eagle:0-4"]]
          - banditspec.policy: fixed
            banditspec.gamma: [1, 2, 3, 4]
      # The released code's run, under its quotas.
      - dataset: alpaca
        limit: 512
        max_new_tokens: 256
        batch_size: [16, 32, 64, 128, 256]
        banditspec.policy: fixed
        banditspec.gamma: [4, -1]
        banditspec.all_quota: [156, 256, 356, 512]
# The ratios are those of the paper's tokens a second. A speed-up over plain decoding counts as reproduced at nine tenths
# of its value, and one over another drafter if it is above 1.
claims:
  - says: On Spec-Bench, UCBSpec is 2.96 times as fast as plain decoding
    source: &paper BanditSpec, arXiv 2505.15141, on a copy of Spec-Bench whose short answers were lengthened
    published: 2.96
    points: &ucb {method: banditspec, banditspec.policy: ucb, dataset: spec_bench}
    conditions: &setting
      model: llama3-8b
      hardware: A100
      batch_size: 1
      banditspec.arms: &arms {contains: ["lookup:", "corpus:", "suffix:", "eagle:6x59"]}
    measure: speedup
    at_least: 2.66
  - says: On Spec-Bench, EXP3Spec is 2.86 times as fast as plain decoding
    source: *paper
    published: 2.86
    points: {method: banditspec, banditspec.policy: exp3, dataset: spec_bench}
    conditions: *setting
    measure: speedup
    at_least: 2.57
  - says: UCBSpec accepts 3.98 tokens a round
    source: *paper
    published: 3.98
    points: *ucb
    conditions: {model: llama3-8b, banditspec.arms: *arms}
    measure: mean_accepted_tokens
    at_least: 3.58
  - says: UCBSpec is faster than EAGLE alone, the best of its arms
    source: *paper
    published: 1.08
    points: *ucb
    against: {banditspec.policy: fixed, banditspec.arms: "[eagle:6x59]"}
    conditions: *setting
    measure: speedup
    at_least: 1
