"""Writes a conversation as text: under the model's chat template or, for a base model, plainly."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from harness.core.errors import UserError
from harness.core.models import ModelConfig

Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]]

_MARK = "\ue001"  # a private-use character, which stands in for a turn's text
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class ChatWriter:
    """What a template has no place for (a system turn, tools, calls and results) is written into the other turns."""

    def __init__(self, tokenizer: Any, settings: ModelConfig) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self.has_template = bool(tokenizer.chat_template)

    def write(self, messages: list[Message], tools: Tools = (), add_generation_prompt: bool = True) -> str:
        template = self._template(bool(tools)) if self.has_template else ""
        if tools and not re.search(r"\btools\b", template):
            messages, tools = _with_tools_as_text(messages, tools), ()
        if "tool_calls" not in template:
            messages = list(map(_with_calls_as_text, messages))
        if not self.has_template:
            return "\n".join(message["content"] for message in messages)
        roles = {message["role"] for message in messages}
        if "tool" in roles and not ("tool_calls" in template or self._takes_tool_turns):
            messages = _as_user_turns(messages, "tool")
        if "system" in roles and not self._takes_system_turns:
            messages = _as_user_turns(messages, "system")
        try:
            return self._apply(messages, tools, add_generation_prompt)
        except (TemplateError, TypeError) as error:
            order = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"the chat template of {self._settings.id} refuses the turns {order:.200}: {error}"
            ) from error

    def _template(self, for_tools: bool) -> str:
        """On a fixed date: a prompt must not change overnight."""
        today = date.fromisoformat(self._settings.template_date)
        template = self._tokenizer.get_chat_template(tools=[] if for_tools else None)
        return _TODAY.sub(lambda call: repr(today.strftime(call[2])), template)

    def _apply(self, messages: list[Message], tools: Tools, add_generation_prompt: bool) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=list(map(dict, tools)) or None,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            chat_template=self._template(bool(tools)),
            **self._settings.template_arguments,
        )

    def _shows(self, role: str, *among: str) -> bool:
        """Whether the template writes the text of this role's turn, rather than refusing or dropping it."""
        messages = [{"role": each, "content": _MARK if each == role else "text"} for each in among]
        try:
            return _MARK in self._apply(messages, (), True)
        except (TemplateError, TypeError):
            return False

    @cached_property
    def _takes_system_turns(self) -> bool:
        return self._shows("system", "system", "user")

    @cached_property
    def _takes_tool_turns(self) -> bool:
        return self._shows("tool", "user", "assistant", "tool")


def _with_tools_as_text(messages: list[Message], tools: Tools) -> list[Message]:
    listing = "\n".join(["Tools:", *(json.dumps(tool, ensure_ascii=False) for tool in tools)])
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{listing}"}, *messages[1:]]
    return [{"role": "system", "content": listing}, *messages]


def _with_calls_as_text(message: Message) -> Message:
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls", ())]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _as_user_turns(messages: list[Message], role: str) -> list[Message]:
    """Neighbouring user turns are joined, since many templates want users and assistants to alternate."""
    joined: list[Message] = []
    for message in messages:
        if message["role"] not in (role, "user"):
            joined.append(message)
        elif joined and joined[-1]["role"] == "user":
            joined[-1]["content"] += f"\n\n{message['content']}"
        else:
            joined.append({"role": "user", "content": message["content"]})
    return joined
