"""Opens a back end other than our own engine."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from harness.backends.base import Backend
from harness.core.backend_config import BackendConfig, LlamaCpp, OpenAi
from harness.core.request import Request
from harness.core.workload import Workload

if TYPE_CHECKING:
    from harness.engine import ModelSource


@contextmanager
def open_backend(
    config: BackendConfig, workload: Workload, source: "ModelSource", requests: Iterable[Request], spread: bool = False
) -> Iterator[Backend]:
    """`requests` are all that it will get, so that a server can be given a context that holds the longest."""
    from harness.backends.servers.llamacpp import LlamaCppBackend
    from harness.backends.servers.openai import OpenAiBackend
    from harness.backends.transformers import TransformersBackend
    from harness.engine import Device

    backend: Backend
    if isinstance(config, OpenAi):
        backend = OpenAiBackend(config, workload, source)
    elif isinstance(config, LlamaCpp):
        Device(workload.device, spread).release()  # what an earlier point's model left, the server may need
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        backend = LlamaCppBackend(config, workload, source, longest)
    else:
        backend = TransformersBackend(source, Device(workload.device, spread), workload)
    with closing(backend):
        yield backend
