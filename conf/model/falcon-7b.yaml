id: tiiuae/falcon-7b-instruct
chat_template: |-
  {%- for message in messages -%}
    {{- {'system': '', 'user': 'User: ', 'assistant': 'Assistant: '}[message.role] + message.content + '\n\n' -}}
  {%- endfor -%}
  {{- 'Assistant:' if add_generation_prompt -}}
