"""What the benchmarks of long prompts share: SmolLM2-135M in float32, and the tokens of real reports."""

from collections.abc import Sequence
from pathlib import Path

from harness.core.paths import user_cache
from harness.data.rows import read_rows
from harness.engine import Request, Row, Runtime, generate
from harness.plan import plan_points
from harness.runner.job import Job, ModelCache

PROMPT_TOKENS = 4096


class LongPrompt:
    def __init__(self, data: Path) -> None:
        (point,) = plan_points(["model=smollm2-135m", "method=none", "device=cpu", "dtype=float32"])
        self.job = Job(point, ModelCache(), user_cache("benchmarks"))
        reports = (row.text("context") for row in read_rows(data / "longbench" / "gov_report.jsonl", ["context"]))
        self.tokens: list[int] = self.job.source.tokenizer("\n\n".join(reports), verbose=False).input_ids

    def run(self, requests: Sequence[Request], *runtimes: Runtime) -> list[Row]:
        return generate(self.job.engine, requests, runtimes).rows


def stage_times(row: Row) -> dict[str, float]:
    """Milliseconds to the first token, and for each later one."""
    decode_s = (row.last_token_s - row.first_token_s) / (len(row.output) - 1)
    return {"prefill": row.first_token_s * 1e3, "decode": decode_s * 1e3}
