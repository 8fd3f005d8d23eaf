from dataclasses import replace

import pytest

from benchmarks.simulated import simulate, write_point
from harness.core.records import Outcome

MARKUP = "</pre><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"> $\\frac$ {{ 7*7 }}"


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    """Four methods on one workload. A point's speed-up, size and score loss are the ones given here."""
    folder = tmp_path_factory.mktemp("sweep")

    def add(columns, loss=0, **effects):
        records = simulate(12, **effects)
        for record in records:
            record.score -= loss
        if loss:
            records[0].output_ids[5] += 1
            records[0].output_text = f"{MARKUP} {records[0].output_text} surely"
            records[0].reference = {"answers": [f"{loss} {MARKUP}"]}
        write_point(folder, records, columns)

    add({})
    for rate, speedup, loss in [(0.125, 12, 15), (0.25, 3, 4), (0.5, 2, 0.5)]:
        add({"method": "trim", "trim.rate": rate}, loss, speedup=speedup, kept=rate, hit_rate=rate)
    add({"method": "draft", "lossless": True}, speedup=2.5)
    add({"method": "send", "timing": "emulated"}, 2, speedup=0.5, kept=0.2)
    replayed = [replace(record, output_ids=None, score=None) for record in simulate(12, speedup=50, kept=0.01)]
    write_point(folder, replayed, {"method": "replay", "timing": "modelled"})
    write_point(folder, [], {"method": "trim", "trim.rate": 1}, Outcome("failed", MARKUP, f"Traceback\n{MARKUP}"))
    write_point(folder, simulate(2), {"method": "trim", "trim.rate": 0.75}, outcome=None)
    return folder


@pytest.fixture(scope="session")
def markup():
    return MARKUP
