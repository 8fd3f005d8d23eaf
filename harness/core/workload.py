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

    limit: int | None = None  # This many samples run. By default the data set decides.
    # This many samples are skipped before `limit` counts, so that a second run gets fresh ones.
    offset: int | None = None
    # An output has at most this many tokens. By default each sample has its own limit.
    max_new_tokens: int | None = None
    # A prompt with more tokens than this loses its middle. The default is what fits the model's context.
    max_prompt_tokens: int | None = None
    batch_size: int = 1  # This many samples run together in a fixed batch.
    repeats: int = 1  # All the samples run this many times.
    seed: int = 0  # This seeds sampling, shuffling, generated data and arrival times.
    temperature: float = 0.0  # Tokens are sampled at this temperature; 0 is greedy decoding.
    top_p: float = 1.0  # Sampling draws from the likeliest tokens whose probabilities add up to this.
    ignore_eos: bool = False  # Generation goes on past end tokens, to the length limit.
    # The model runs on `cpu` or `cuda`. `auto` takes `cuda` if torch is built for it and a GPU is visible.
    device: str = "auto"
    # The model computes in `float32`, `bfloat16` or `float16`. `auto` takes `bfloat16` on a GPU and `float32` on a CPU.
    dtype: str = "auto"
    threads: int | None = None  # A CPU computes with this many threads. By default torch decides.
    prefill_chunk: int = 8192  # One pass prefills at most this many tokens.
    compile: bool = False  # Decoding runs through `torch.compile`.
    cuda_graphs: bool = True  # On a GPU, small passes are replayed from CUDA graphs.
    # The baseline is timed beside the method, batch by batch, so that the machine's drift cancels. By default this is
    # done wherever it needs no second copy of the model.
    interleave: bool | None = None
    # An extra, untimed pass measures how far a lossy method moves the model's predictions from the baseline's.
    kl: bool = True
    # An eviction method keeps this share of the text's KV entries, rounded down, and at least one. It is 1 minus
    # kvpress's `compression_ratio`.
    kv_fraction: float | None = None
    # An eviction method keeps this many KV entries for each head, on average. Give this or `kv_fraction`.
    kv_budget: int | None = None
    # At most this many requests run at once. Without `request_rate` or a trace it is a closed loop: each of this many
    # clients sends its next request when its last one ends.
    concurrency: int | None = None
    # This many requests arrive a second, at random times, whether or not earlier ones are done (an open loop). The last
    # is due after `limit` divided by this many seconds.
    request_rate: float | None = None
    # The gaps between arrivals follow a gamma distribution of this shape: 1 is Poisson, less is burstier, and `inf` is
    # even.
    burstiness: float = 1.0
    # Under load on harness's engine, the KV cache of all running requests must fit in this many gigabytes (10⁹ bytes).
    kv_memory_gb: float | None = None
    # Requests arrive as `random`, `trace`, `closed_loop` or `batches`, and `auto` takes the first of these that the
    # other keys allow. Name one to overrule that, for example to run a trace's requests in a closed loop.
    arrivals: str = "auto"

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
