"""How a point runs its samples."""

from dataclasses import dataclass, replace

# These say how a method runs or is measured, so points that differ only in them share a baseline.
METHOD_KEYS = ("interleave", "kl", "kv_fraction", "kv_budget")
LOAD_KEYS = ("concurrency", "request_rate", "burstiness", "kv_memory_gb", "arrivals")


@dataclass
class Slo:
    """The `slo.*` keys. A request counts towards goodput if it meets every limit that is given."""

    ttft_ms: float | None = None  # The first token must come this soon after the request's arrival.
    tpot_ms: float | None = None  # The later tokens may take this long each, on average.

    @property
    def limits(self) -> dict[str, float]:
        return {key: limit for key, limit in vars(self).items() if limit is not None}


@dataclass
class Workload:
    """The top-level config keys that can change a point's numbers."""

    limit: int | None = None  # samples; the data set's own number by default
    offset: int | None = None  # samples that are passed over before `limit` counts
    max_new_tokens: int | None = None  # each sample's own by default
    max_prompt_tokens: int | None = None  # what fits the model's context by default
    batch_size: int = 1
    repeats: int = 1
    seed: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    ignore_eos: bool = False
    device: str = "auto"  # in a point: cpu or cuda
    dtype: str = "auto"  # in a point: float32, bfloat16 or float16
    threads: int | None = None  # compute threads on a CPU; torch's number by default
    prefill_chunk: int = 8192  # most tokens in one prefill pass
    compile: bool = False
    cuda_graphs: bool = True  # On a GPU, small passes are replayed from CUDA graphs.
    # The baseline is timed beside the method, batch by batch. By default it is wherever it needs no second model.
    interleave: bool | None = None
    kl: bool = True  # measure KL from the baseline where a method alters the KV cache
    kv_fraction: float | None = None  # the share of the prompt's KV entries that an eviction method keeps
    kv_budget: int | None = None  # in its place: the entries that it keeps for each head
    concurrency: int | None = None  # At most this many requests run at once. Alone, it is a closed loop of clients.
    request_rate: float | None = None  # Requests arrive at random, this many a second, whether or not others are done.
    burstiness: float = 1.0  # This is the gamma shape of the gaps: 1 is Poisson, less is burstier, inf is even.
    kv_memory_gb: float | None = None  # Under load, the KV cache of all running requests must fit in this much.
    arrivals: str = "auto"  # In a point this is batches, closed_loop, random or trace; auto follows the other keys.

    @property
    def under_load(self) -> bool:
        """Whether requests come and go, and so do not run in fixed batches."""
        if self.arrivals == "auto":
            return self.concurrency is not None or self.request_rate is not None
        return self.arrivals != "batches"

    @property
    def reach(self) -> int | None:
        """How many of the data set's samples are read."""
        return self.limit and self.limit + (self.offset or 0)

    def for_baseline(self) -> "Workload":
        return replace(self, **{key: getattr(Workload, key) for key in METHOD_KEYS})
