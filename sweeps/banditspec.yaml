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
