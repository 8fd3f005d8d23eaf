id: Qwen/Qwen2-57B-A14B-Instruct-GPTQ-Int4
