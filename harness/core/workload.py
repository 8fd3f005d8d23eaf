"""How a point runs its samples."""

from dataclasses import dataclass, replace

# These say how a method runs or is measured, so points that differ only in them share a baseline.
METHOD_KEYS = ("interleave", "kl", "kv_fraction", "kv_budget")


@dataclass
class Workload:
    """The top-level config keys that can change a point's numbers."""

    limit: int | None = None  # samples; the data set's own number by default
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
    interleave: bool = False  # time the baseline beside the method, batch by batch
    kl: bool = True  # measure KL from the baseline where a method alters the KV cache
    kv_fraction: float | None = None  # the share of the prompt's KV entries that an eviction method keeps
    kv_budget: int | None = None  # in its place: the entries that it keeps for each head

    def for_baseline(self) -> "Workload":
        return replace(self, **{key: getattr(Workload, key) for key in METHOD_KEYS})
