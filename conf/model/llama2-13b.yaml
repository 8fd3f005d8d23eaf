# Gated: accept its licence on the hub, and set HF_TOKEN.
id: meta-llama/Llama-2-13b-chat-hf
