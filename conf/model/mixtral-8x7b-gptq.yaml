id: TheBloke/Mixtral-8x7B-Instruct-v0.1-GPTQ
