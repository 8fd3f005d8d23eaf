import re
from pathlib import Path

import pytest

from harness import load

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("sweep", sorted(path.stem for path in (ROOT / "sweeps").glob("*.yaml")))
def test_every_sweep_has_sound_reference_results(sweep):
    path = ROOT / "results" / "reference" / f"{sweep}.csv"
    frame = load(path)
    assert (frame.status == "ok").all()
    assert (frame[frame.lossless].match_rate.dropna() == 1).all()
    assert "output_text" not in frame
    assert not re.search(r"[=,\"]/\w", path.read_text(encoding="utf-8")), "it names a local path"
    assert list(path.parent.glob(f"{sweep}-*.png"))
