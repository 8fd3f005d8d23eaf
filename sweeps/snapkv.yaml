description: SnapKV's budget against LongBench score, needle accuracy, bytes and decode time, beside two controls
method: snapkv
snapkv.policy: [vote, recent, random]
snapkv.pooling: maxpool
kl: false
sizes:
  small:
    model: smollm2-135m
    limit: 4
    snapkv.max_capacity_prompt: [64, 256]
    snapkv.window_size: 16
    snapkv.kernel_size: 7
    # LongBench's prompts are too long for a small run, and its scores say nothing once they are truncated.
    dataset: needle
    dataset.length: 640
  full:
    device: cuda
    union:
      - model: mistral-7b
        dataset: longbench
        dataset.task: [narrativeqa, qasper, multifieldqa_en, hotpotqa, 2wikimqa, musique, gov_report, qmsum, multi_news,
                       trec, triviaqa, samsum, passage_count, passage_retrieval_en, lcc, repobench-p]
        snapkv.max_capacity_prompt: [1024, 2048, 4096]
        snapkv.kernel_size: 7
        # The paper selects for each query head.
        snapkv.selection: query_head
      - model: lwm-text-chat-1m
        dataset: needle
        dataset.length: [4096, 8192, 16384, 32768]
        snapkv.max_capacity_prompt: 1024
        snapkv.window_size: 16
      - model: lwm-text-chat-1m
        dataset: needle
        dataset.length: [4096, 8192, 16384]
        batch_size: [1, 2]
        max_new_tokens: 512
        ignore_eos: true
        snapkv.policy: vote
        snapkv.max_capacity_prompt: 2048
