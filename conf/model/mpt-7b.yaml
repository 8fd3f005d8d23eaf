# Its makers have withdrawn it from the hub: name your copy with model=mpt-7b model.id=FOLDER.
id: mosaicml/mpt-7b-chat
chat_template: |-
  {%- for message in messages -%}
    {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' -}}
  {%- endfor -%}
  {{- '<|im_start|>assistant\n' if add_generation_prompt -}}
