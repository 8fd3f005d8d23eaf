id: allenai/OLMoE-1B-7B-0924-Instruct
