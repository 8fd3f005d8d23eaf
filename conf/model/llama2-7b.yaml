# Gated: accept its licence on the hub, and set HF_TOKEN.
id: meta-llama/Llama-2-7b-chat-hf
