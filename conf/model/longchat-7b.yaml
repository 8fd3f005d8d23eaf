id: lmsys/longchat-7b-v1.5-32k
overrides:
  max_position_embeddings: 32768  # the context after rotary scaling
chat_template: |-
  {%- set has_system = messages[0].role == 'system' -%}
  {{- bos_token + ' ' + (messages[0].content if has_system else "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, and polite answers to the user's questions.") + ' ' -}}
  {%- for message in messages[has_system | int:] -%}
    {{- 'ASSISTANT: ' + message.content + eos_token if message.role == 'assistant' else 'USER: ' + message.content + ' ' -}}
  {%- endfor -%}
  {{- 'ASSISTANT:' if add_generation_prompt -}}
