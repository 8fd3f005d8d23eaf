"""llama.cpp's llama-server, started for one point."""

import re
import secrets
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from harness.backends.servers.base import ServerBackend
from harness.backends.servers.client import Client
from harness.backends.servers.connection import Endpoint, Json
from harness.backends.servers.process import LOOPBACK, ServerProcess, free_port
from harness.backends.servers.transcript import Chunk, client_may_stop, forces_length
from harness.core import llamacpp
from harness.core.backend_config import LlamaCpp
from harness.core.errors import UserError, require
from harness.core.request import Completion, Load, Request
from harness.core.workload import Workload
from harness.engine import ModelSource

_OPEN_LOOP_SLOTS = 8
_CONTEXT_STEP = 256  # llama.cpp pads a context to this; one step more leaves room for drafts
_LOADING_TIMEOUTS = 5
_POLL_S = 0.05
_ERROR_LINE = re.compile(r"^[\d.]* ?E |error|failed|GGML_ASSERT", re.IGNORECASE)
_LAST_EVENT_FIELDS = ("stop", "stop_type", "tokens_predicted", "tokens_evaluated", "timings")


class LlamaCppBackend(ServerBackend):
    """The server starts with the first request, and again if it has died. `close` stops it."""

    def __init__(self, config: LlamaCpp, workload: Workload, source: ModelSource, longest_request: int) -> None:
        super().__init__(workload, source)
        self._config, self._caches_prompts = config, config.caches_prompts
        self.flags = _usual_flags(config, workload, longest_request) | config.flags
        self._server: ServerProcess | None = None
        self._hidden_size = getattr(source.config.get_text_config(), "hidden_size", None)
        self._warm_up_requests: Sequence[Request] = ()
        self._used = False

    def start(self) -> None:
        self.close()
        # A name of its own shows that it is our server that answers on the port, and a key keeps others out.
        port, alias, key = free_port(), f"harness-{secrets.token_hex(8)}", secrets.token_hex(16)
        root_url = f"http://{LOOPBACK}:{port}"
        command = [llamacpp.find_binary(self._config.binary), *llamacpp.flag_words(self.flags)]
        command += ["--host", LOOPBACK, "--port", str(port), "--alias", alias]
        print(shlex.join(command), file=sys.stderr, flush=True)
        self._server = ServerProcess(command, llamacpp.server_environment() | {"LLAMA_API_KEY": key})
        self.endpoint = endpoint = Endpoint(f"{root_url}/completion", self._config.timeout, key)
        self._wait_until_ready(self._server, root_url, endpoint, alias)
        self._require_same_vocabulary(root_url, endpoint)
        self._require_same_size(root_url, endpoint)
        self._client = Client(endpoint, read_chunk, self._decode)
        self.warm_up(self._warm_up_requests)

    def close(self) -> None:
        if self._server is not None:
            self._server.stop()
        self._server = None

    def warm_up(self, requests: Sequence[Request]) -> None:
        self._warm_up_requests = ()  # a server that dies of them must not be started again and again
        super().warm_up(requests)
        if self._server is not None and self._server.ending():
            raise UserError(_obituary(self._server))
        self._warm_up_requests, self._used = requests, False

    def reset(self) -> None:
        """Only a new process is sure to forget both its prompt cache and its n-grams."""
        if self._used and self._config.carries_state:
            self.start()

    def serve(self, requests: Sequence[Request], load: Load) -> list[Completion]:
        if self._server is None or self._server.ending():
            self.start()
        assert self._server is not None
        self._used = True
        completions = super().serve(requests, load)
        failed = [completion for completion in completions if completion.error]
        if failed and self._server.ending(wait_s=0.2):
            for completion in failed:
                completion.error = f"{_obituary(self._server)}; {completion.error}"
        return completions

    def _body(self, request: Request) -> Json:
        return {
            **self._sampling(request),
            "samplers": ["temperature", "top_p"],  # in the order of transformers and our engine, and no others
            "prompt": list(request.prompt),
            "n_predict": request.max_new_tokens,
            "stream": True,
            "return_tokens": True,
            "timings_per_token": client_may_stop(request),  # the last event is then never read
            "response_fields": _LAST_EVENT_FIELDS,  # and so not the whole prompt again
            "ignore_eos": forces_length(request),
            "cache_prompt": self._caches_prompts,
        }

    def _wait_until_ready(self, server: ServerProcess, root_url: str, endpoint: Endpoint, alias: str) -> None:
        patience_s = max(self._config.timeout, LlamaCpp.timeout) * _LOADING_TIMEOUTS
        deadline = time.monotonic() + patience_s
        while endpoint.ask(f"{root_url}/health")[0] != 200 or alias not in str(endpoint.ask(f"{root_url}/v1/models")):
            if server.ending(wait_s=_POLL_S):
                raise UserError(_obituary(server))
            require(time.monotonic() < deadline, f"llama-server is not ready after {patience_s:g} s: see log.txt")

    def _require_same_size(self, root_url: str, endpoint: Endpoint) -> None:
        """The sizes of one family share a vocabulary, and a row must not bear the name of another."""
        listed = endpoint.ask(f"{root_url}/v1/models")[1].get("data") or [{}]
        found = (listed[0].get("meta") or {}).get("n_embd")
        require(
            None in (found, self._hidden_size) or found == self._hidden_size,
            f"{self._config.gguf} has hidden size {found}, and {self._tokenizer.name_or_path} has {self._hidden_size}: "
            "name the model that it holds with model= or model.id=",
        )


def read_chunk(event: Json) -> Chunk:
    """It leaves out the id of a token that ends inside a character, but counts it."""
    timings = event.get("timings") or {}
    return Chunk(
        event.get("content", ""),
        () if event["stop"] else event.get("tokens", ()),
        event["tokens_predicted"],
        ("eos" if event["stop_type"] == "eos" else "length") if event["stop"] else None,
        event.get("tokens_evaluated"),
        timings.get("cache_n"),
        timings,
    )


def _usual_flags(config: LlamaCpp, workload: Workload, longest_request: int) -> llamacpp.Flags:
    """Those that the user has not given. Left unset, the server would choose them by the memory that is free."""
    slots = workload.concurrency or (_OPEN_LOOP_SLOTS if workload.under_load else workload.batch_size)
    if (given := config.flag("--parallel")) and given[0].isdigit():
        slots = int(given[0])
    usual = {
        "--model": str(Path(config.gguf or "").expanduser()),
        "--parallel": str(slots),
        "--ctx-size": str(slots * (longest_request // _CONTEXT_STEP + 2) * _CONTEXT_STEP),
        "--fit": "off",
    }
    if workload.threads:
        usual["--threads"] = str(workload.threads)
    if workload.device == "cuda":
        usual["--n-gpu-layers"] = "all"
    elif config.flag("--n-gpu-layers") is None:
        usual["--device"] = "none"
    if not config.caches_prompts:
        usual["--cache-ram"] = "0"
    return {flag: (value,) for flag, value in usual.items() if config.flag(flag) is None}


def _obituary(server: ServerProcess) -> str:
    lines = server.output().splitlines()
    cause = next((line.strip() for line in lines if _ERROR_LINE.search(line)), "")
    return f"llama-server {server.ending()}" + f": {cause}" * bool(cause)
