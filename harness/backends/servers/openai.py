"""A running server with OpenAI's completions API: vLLM, SGLang, llama-server, transformers serve and others."""

import os
import secrets
from bisect import bisect_left
from collections.abc import Sequence
from itertools import takewhile
from operator import eq

from harness.backends.servers.base import ServerBackend
from harness.backends.servers.client import Client
from harness.backends.servers.connection import Endpoint, Json
from harness.backends.servers.transcript import Chunk, StreamError, client_may_stop, forces_length
from harness.core.backend_config import OpenAi
from harness.core.errors import require
from harness.core.request import Completion, Load, Request
from harness.core.workload import Workload
from harness.engine import ModelSource

# We send no stop text, so a server's "stop" is an end token.
_FINISH_REASONS = {None: None, "": None, "stop": "eos", "eos": "eos", "length": "length"}
# Each server ignores the others' names.
_PLAIN_SAMPLING = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}


class OpenAiBackend(ServerBackend):
    def __init__(self, config: OpenAi, workload: Workload, source: ModelSource) -> None:
        super().__init__(workload, source)
        self._config, self._model = config, config.model or source.settings.id
        key = os.environ.get(config.key_variable, "").strip()
        require(key or config.key_variable == OpenAi.key_variable, f"${config.key_variable} is not set")
        require(key.isascii() and key.isprintable(), f"${config.key_variable} holds characters that no key has")
        endpoint = Endpoint(f"{config.api_url}/completions", config.timeout, key)
        self._client = Client(endpoint, read_chunk, self._decode)
        if config.protocol == "tokens":
            self._require_same_vocabulary(config.api_url.removesuffix("/v1"), endpoint, model=self._model)
        self.reset()

    def reset(self) -> None:
        """A new salt hides what the server has cached, and leaves its other users' entries alone."""
        self._salt = secrets.token_hex(16)
        self._sent = _SentPrompts()

    def serve(self, requests: Sequence[Request], load: Load) -> list[Completion]:
        completions = super().serve(requests, load)
        if self._config.prefix_cache:
            self._sent.add(completions)
        for completion in completions:
            if "reused_tokens" in completion.figures:
                reused, shared = int(completion.figures["reused_tokens"]), self._sent.shared_tokens(completion)
                completion.figures["stale_tokens"] = max(reused - shared, 0)
            if self._config.protocol == "tokens" and (completion.error or "").startswith(("HTTP 400", "HTTP 422")):
                completion.error = f"{completion.error} (if it takes no token ids, give backend.protocol=text)"
        return completions

    def _body(self, request: Request) -> Json:
        body = {"model": self._model, "max_tokens": request.max_new_tokens, "stream": True, **self._sampling(request)}
        if self._config.protocol == "text":
            return body | {"prompt": self._as_text(request.prompt), "stream_options": {"include_usage": True}}
        return body | {
            **_PLAIN_SAMPLING,
            "prompt": list(request.prompt),
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "return_token_ids": True,
            "timings_per_token": client_may_stop(request),  # llama-server's only running count
            "ignore_eos": forces_length(request),
            "min_tokens": min(request.min_new_tokens, request.max_new_tokens),
            "cache_prompt": self._config.prefix_cache,
            "cache_salt": self._salt if self._config.prefix_cache else secrets.token_hex(16),
        }

    def _as_text(self, prompt: Sequence[int]) -> str:
        """Without the leading tokens that the server's tokenizer will add again."""
        added = self._tokenizer("").input_ids
        own = prompt[len(added) :] if list(prompt[: len(added)]) == added else prompt
        return str(self._tokenizer.decode(own, clean_up_tokenization_spaces=False))


def read_chunk(event: Json) -> Chunk:
    """Usage may come alone, with the last text, or with every chunk."""
    choice = event["choices"][0] if event.get("choices") else {}
    usage, timings = event.get("usage") or {}, event.get("timings") or {}
    if (reason := choice.get("finish_reason")) not in _FINISH_REASONS:
        raise StreamError(f"the server ended the request with finish_reason={reason}")
    return Chunk(
        choice.get("text") or "",
        choice.get("token_ids") or (),
        usage.get("completion_tokens", timings.get("predicted_n")),
        _FINISH_REASONS[reason],
        usage.get("prompt_tokens"),
        timings.get("cache_n", (usage.get("prompt_tokens_details") or {}).get("cached_tokens")),
        timings,
    )


class _SentPrompts:
    """One repeat's prompts. A server that reuses more than they share has kept the rest from before."""

    def __init__(self) -> None:
        self._sorted: list[tuple[list[int], int]] = []

    def add(self, completions: Sequence[Completion]) -> None:
        self._sorted += [(list(each.request.prompt), each.new_tokens) for each in completions]
        self._sorted.sort()

    def shared_tokens(self, completion: Completion) -> int:
        """The longest prefix in common is a neighbour's. A later turn may also repeat that neighbour's output."""
        prompt = list(completion.request.prompt)
        at = bisect_left(self._sorted, (prompt, completion.new_tokens))
        longest = 0
        for other, new_tokens in self._sorted[max(at - 1, 0) : at] + self._sorted[at + 1 : at + 2]:
            common = sum(takewhile(bool, map(eq, prompt, other)))
            longest = max(longest, common + new_tokens * (common == len(other)))
        return longest
