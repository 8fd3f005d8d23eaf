"""What the back ends that stream from a server have in common."""

from collections.abc import Sequence
from dataclasses import replace

from harness.backends.base import Backend
from harness.backends.servers.client import Client
from harness.backends.servers.connection import Endpoint, Json
from harness.core.errors import require
from harness.core.request import Completion, Load, Request
from harness.core.workload import Workload
from harness.engine import ModelSource

_WARM_UP_PROMPT_TOKENS = 256
_WARM_UP_NEW_TOKENS = 4
_PROBE = "Measure twice, then compare seventeen quiet servers"


class ServerBackend(Backend):
    _client: Client

    def __init__(self, workload: Workload, source: ModelSource) -> None:
        self._workload, self._tokenizer = workload, source.tokenizer

    def warm_up(self, requests: Sequence[Request]) -> None:
        self.generate([_unrelated(request) for request in requests])

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        return self.serve([replace(request, arrival_s=0.0) for request in requests], Load())

    def serve(self, requests: Sequence[Request], load: Load) -> list[Completion]:
        return self._client.run(requests, [self._body(request) for request in requests], load.concurrency)

    def _body(self, request: Request) -> Json:
        raise NotImplementedError

    def _sampling(self, request: Request) -> Json:
        """Always sent: a server's defaults come from itself or from the model, and are seldom greedy."""
        return {"temperature": self._workload.temperature, "top_p": self._workload.top_p, "seed": request.seed % 2**31}

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _require_same_vocabulary(self, root_url: str, endpoint: Endpoint, **fields: str) -> None:
        """Another model would read our ids as nonsense and answer at a plausible speed. Not every server can tell."""
        ids = self._tokenizer.encode(_PROBE, add_special_tokens=False)
        status, answer = endpoint.ask(f"{root_url}/detokenize", {"tokens": ids, **fields})
        text = next((answer[key] for key in ("content", "prompt", "text") if key in answer), None)
        unknown_id = status == 500 and "range" in str(answer)
        require(
            not unknown_id and (text is None or str(text).strip() == _PROBE),
            f"the server's model has another vocabulary than {self._tokenizer.name_or_path}: "
            "name the model that it serves with model= or model.id=",
        )


def _unrelated(request: Request) -> Request:
    """As much work as the request's start, but with no prefix that a cache could keep for it."""
    prompt = request.prompt[:_WARM_UP_PROMPT_TOKENS][::-1]
    return Request(prompt, min(request.max_new_tokens, _WARM_UP_NEW_TOKENS), end_ids=request.end_ids)
