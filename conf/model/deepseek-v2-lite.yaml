id: deepseek-ai/DeepSeek-V2-Lite-Chat
