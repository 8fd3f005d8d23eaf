# Gated: accept its licence on the hub, and set HF_TOKEN.
id: meta-llama/Meta-Llama-3-8B-Instruct
