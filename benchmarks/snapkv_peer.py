"""SnapKV against kvpress's: the same model, prompt, budget, torch build and threads."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.comparison import Comparison, alternate
from benchmarks.long_prompt import PROMPT_TOKENS, LongPrompt, stage_times
from benchmarks.peers import peer_python
from harness.core.errors import require
from harness.engine import Request
from methods.snapkv import SnapKV

_KVPRESS = "kvpress==0.5.5"
_KNOBS = SnapKV(max_capacity_prompt=512)
_NEW_TOKENS = 24


def run(data: Path) -> Iterator[Comparison]:
    python, setup = peer_python(_KVPRESS), LongPrompt(data)
    keeper, outputs = _KNOBS.start(setup.job), set()
    folder = setup.job.source.checkpoint_folder()
    script = Path(__file__).with_name("kvpress_worker.py")
    command = [str(part) for part in (python, "-P", script, folder, torch.get_num_threads())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def ours(length: int = PROMPT_TOKENS) -> dict[str, float]:
            (row,) = setup.run([Request(setup.tokens[:length], _NEW_TOKENS)], keeper)
            outputs.add((length, *row.output))
            return stage_times(row)

        def theirs(length: int = PROMPT_TOKENS) -> dict[str, float]:
            assert worker.stdin and worker.stdout
            order = {"prompt": setup.tokens[:length], "new_tokens": _NEW_TOKENS, **_KNOBS.knobs()}
            print(json.dumps(order), file=worker.stdin, flush=True)
            line = worker.stdout.readline()
            require(line, "kvpress ended without an answer: its error is above")
            answer = json.loads(line)
            outputs.add((length, *answer.pop("tokens")))
            return answer

        for warm_up in (theirs, ours):
            warm_up(1024)
        times = alternate({"ours": ours, "theirs": theirs})
    if len(outputs) > 2:
        raise AssertionError("SnapKV and kvpress gave different tokens")
    for stage, target in (("prefill", 1.0), ("decode", 1.5)):
        yield Comparison(stage, "ms", times["ours"][stage], _KVPRESS, times["theirs"][stage], target=target)
