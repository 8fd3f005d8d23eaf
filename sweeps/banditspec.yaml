description: Policies against fixed arms on Spec-Bench (parse --by category) and GSM8K; batch size against throughput
method: banditspec
sizes:
  small:
    model: smollm2-135m
    # Neither data set is scored, so short outputs mislead nobody. GSM8K needs a whole answer, and a larger model.
    union:
      - dataset: spec_bench
        limit: 6
        max_new_tokens: 40
        union:
          - banditspec.policy: [informed, ucb, exp3]
          - banditspec.policy: fixed
            banditspec.arms: [["lookup:4"], ["suffix:4"]]
      - dataset: prompts
        limit: 8
        max_new_tokens: 24
        batch_size: [2, 8]
        union:
          - banditspec.policy: informed
          - banditspec.policy: fixed
            banditspec.arms: [["suffix:4"]]
            banditspec.all_quota: [null, 16]
  full:
    device: cuda
    zip:
      model: [llama3-8b, qwen2-7b]
      banditspec.eagle_head: [yuhuili/EAGLE-LLaMA3-Instruct-8B, yuhuili/EAGLE-Qwen2-7B-Instruct]
    union:
      - dataset: [spec_bench, gsm8k]
        union:
          - banditspec.policy: [informed, ucb, exp3]
          - banditspec.policy: fixed
            banditspec.arms: [["lookup:4"], ["suffix:4"], ["eagle:4"]]
      - dataset: sharegpt
        limit: 512
        max_prompt_tokens: 512
        max_new_tokens: 256
        batch_size: [1, 2, 4, 8, 16, 32, 64, 128, 256]
        union:
          - banditspec.policy: [informed, ucb]
            banditspec.reward: throughput
            banditspec.arms: [["eagle:0-4"]]
          - banditspec.policy: fixed
            banditspec.gamma: [1, 2, 3, 4]
          - banditspec.policy: fixed
            banditspec.gamma: [4, -1]
            banditspec.all_quota: [156, 256, 356, 512]
# The ratios are those of the paper's tokens a second. A speed-up over plain decoding counts as reproduced at nine tenths
# of its value, and one over another drafter if it is above 1.
claims:
  - says: On Spec-Bench, UCBSpec is 2.96 times as fast as plain decoding
    source: &paper BanditSpec, arXiv 2505.15141
    published: 2.96
    points: &ucb {method: banditspec, banditspec.policy: ucb, dataset: spec_bench}
    conditions: &setting {model: llama3-8b, hardware: A100, batch_size: 1}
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
    conditions: {model: llama3-8b}
    measure: mean_accepted_tokens
    at_least: 3.58
  - says: UCBSpec is faster than EAGLE alone, the best of its arms
    source: *paper
    published: 1.08
    points: *ucb
    against: {banditspec.policy: fixed, banditspec.arms: "[eagle:4]"}
    conditions: *setting
    measure: speedup
    at_least: 1
