# Gated: accept its licence on the hub, and set HF_TOKEN.
id: meta-llama/Llama-3.1-8B-Instruct
