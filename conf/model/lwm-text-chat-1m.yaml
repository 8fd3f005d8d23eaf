id: LargeWorldModel/LWM-Text-Chat-1M
chat_template: |-
  {%- set has_system = messages[0].role == 'system' -%}
  {{- bos_token + ' ' + (messages[0].content if has_system else "You are a helpful assistant.") + ' ' -}}
  {%- for message in messages[has_system | int:] -%}
    {{- 'ASSISTANT: ' + message.content + eos_token if message.role == 'assistant' else 'USER: ' + message.content + ' ' -}}
  {%- endfor -%}
  {{- 'ASSISTANT:' if add_generation_prompt -}}
