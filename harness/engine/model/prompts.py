"""Turns a sample into token ids: middle truncation, the chat template, and where the reusable context ends."""

import re
from collections.abc import Sequence
from datetime import date
from itertools import takewhile
from typing import Any

from harness.core.dataset import Sample
from harness.core.digest import derived_seed
from harness.core.errors import UserError, require
from harness.core.request import Request
from harness.core.workload import Workload
from harness.engine.model.loading import ModelSource

_QUESTION_MARK = "\ue000"  # a private-use character, which stands in for the question to find where it starts
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TEMPLATE_ALLOWANCE = 8  # decoding the halves and encoding them again can add a few tokens


class Prompter:
    def __init__(self, source: ModelSource, workload: Workload) -> None:
        self._source, self._workload = source, workload
        self._tokenizer = source.tokenizer
        config = source.config.get_text_config()
        self.context_limit: int | None = getattr(config, "max_position_embeddings", None) or getattr(
            config, "max_seq_len", None
        )

    def request(self, sample: Sample) -> Request:
        workload = self._workload
        max_new_tokens = workload.max_new_tokens or sample.max_new_tokens
        if sample.token_ids is None:
            prompt, context_length, truncated = self._tokenise(sample, self._prompt_limit(sample, max_new_tokens))
        else:
            prompt, context_length, truncated = list(sample.token_ids), 0, False
        require(prompt, f"sample {sample.id} has an empty prompt")
        end_ids, newline_id = self._source.end_ids, None
        if sample.stop_at_newline_token:
            newline_id = self._tokenizer.encode("\n", add_special_tokens=False)[-1]
            end_ids |= {newline_id}
        return Request(
            prompt,
            max_new_tokens,
            min(context_length, len(prompt) - 1),
            sample.min_new_tokens,
            frozenset() if workload.ignore_eos else end_ids,
            () if workload.ignore_eos else sample.stop,
            derived_seed(workload.seed, sample.id),
            truncated,
            sample,
            newline_id,
        )

    def render_chat(self, turns: Sequence[tuple[str, str]], add_generation_prompt: bool = True) -> str:
        """(role, text) turns under the model's template, on a fixed date: a prompt must not change overnight."""
        settings = self._source.settings
        require(self._tokenizer.chat_template, f"{settings.id} has no chat template: give one as model.chat_template")
        today = date.fromisoformat(settings.template_date)
        return self._tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in turns],
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            chat_template=_TODAY.sub(lambda call: repr(today.strftime(call[2])), self._tokenizer.get_chat_template()),
        )

    def _prompt_limit(self, sample: Sample, max_new_tokens: int) -> int | None:
        if self._workload.max_prompt_tokens or self.context_limit is None:
            return self._workload.max_prompt_tokens
        wrapping = len(self._encode(sample, self.render_chat([("user", "?")]))) if sample.chat else 0
        wrapping += len(self._tokenizer.encode(sample.answer_prefix, add_special_tokens=False))
        fits = self.context_limit - max_new_tokens - wrapping - _TEMPLATE_ALLOWANCE
        if fits < 2:
            raise UserError(f"{max_new_tokens} new tokens leave no room in a context of {self.context_limit}")
        # A benchmark may publish a limit for each context size.
        return min(fits, sample.meta.get("prompt_limits", {}).get(self.context_limit, fits))

    def _tokenise(self, sample: Sample, limit: int | None) -> tuple[list[int], int, bool]:
        whole = sample.context + sample.question
        text = whole if limit is None else self._cut_middle(whole, limit)
        if text.endswith(sample.question):
            context = text.removesuffix(sample.question)
        else:
            context = text[: _common_length(text, sample.context)]
        prompt = self._encode(sample, self._wrap(sample, text) + sample.answer_prefix)
        context_length = 0
        if context or sample.history:
            lead = self._wrap(sample, context + _QUESTION_MARK).rpartition(_QUESTION_MARK)[0]
            context_length = _common_length(prompt, self._encode(sample, lead))
        if sample.history and limit is not None and len(prompt) > limit:
            half, dropped = limit // 2, len(prompt) - limit // 2 * 2
            context_length = max(min(context_length, half), context_length - dropped)
            return prompt[:half] + prompt[half + dropped :], context_length, True
        return prompt, context_length, text != whole

    def _cut_middle(self, text: str, limit: int) -> str:
        """LongBench's rule, so that scores compare with published ones."""
        tokens = self._tokenizer(text, verbose=False).input_ids
        if len(tokens) <= limit:
            return text
        halves = tokens[: limit // 2], tokens[len(tokens) - limit // 2 :]
        plainly = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return "".join(self._tokenizer.decode(half, **plainly) for half in halves)

    def _wrap(self, sample: Sample, text: str) -> str:
        if sample.chat:
            return self.render_chat([*sample.history, ("user", text)])
        return "".join(f"{earlier}\n" for _, earlier in sample.history) + text

    def _encode(self, sample: Sample, text: str) -> list[int]:
        # A template writes its own beginning-of-sequence token.
        return self._tokenizer(text, add_special_tokens=not sample.chat, verbose=False).input_ids


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
