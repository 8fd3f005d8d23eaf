import json
import subprocess
import sys

import pytest

from benchmarks.simulated import simulate, write_point
from harness.core.errors import UserError
from harness.core.records import SampleRecord
from harness.store.encoding import Damaged
from harness.store.reading import PointFolder, point_folders


def test_records_come_back_as_they_were_written(tmp_path):
    written = simulate(3, hit_rate=0.5)
    folder = PointFolder(write_point(tmp_path, written))
    assert folder.samples() == written
    assert folder.status() == "ok"


def test_a_log_cut_at_any_byte_gives_its_whole_lines(tmp_path):
    written = [SampleRecord("a", output_text="é\u2028\n"), SampleRecord("b")]
    folder = PointFolder(write_point(tmp_path, written, outcome=None))
    log = folder.path / "samples.jsonl"
    content = log.read_bytes()
    for length in range(0, len(content) + 1, 7):
        log.write_bytes(content[:length])
        assert folder.samples() == written[: content[:length].count(b"\n")]
    assert folder.status() == "incomplete"


def test_a_finished_log_may_lack_its_last_newline(tmp_path):
    log = write_point(tmp_path, simulate(3)) / "samples.jsonl"
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert PointFolder(log.parent).samples() == simulate(3)


def test_a_damaged_line_is_named(tmp_path):
    log = write_point(tmp_path, simulate(3)) / "samples.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"001"', b'"001'))
    with pytest.raises(Damaged, match=r"samples\.jsonl, line 2"):
        PointFolder(log.parent).samples()


@pytest.mark.parametrize("name", ["point.json", "environment.json", "outcome.json", "samples.jsonl"])
def test_a_newer_format_is_refused(tmp_path, name):
    folder = PointFolder(write_point(tmp_path, simulate(1)))
    (folder.path / name).write_text(json.dumps({"format": 2, "renamed": True}) + "\n")
    with pytest.raises(UserError, match=r"has format 2.*upgrade") as caught:
        folder.point(), folder.environment(), folder.outcome(), folder.samples()
    assert not isinstance(caught.value, Damaged)


def test_only_visible_point_folders_are_found(tmp_path):
    point = write_point(tmp_path, [])
    write_point(tmp_path, [], {"seed": 1}).rename(tmp_path / ".hidden")
    (tmp_path / "artifacts").mkdir()
    assert point_folders(tmp_path) == point_folders(point) == [PointFolder(point)]


def test_reading_and_drawing_import_no_heavy_package(tmp_path):
    point = write_point(tmp_path, simulate(3))
    script = f"""
import sys
import harness.store.reading
assert "numpy" not in sys.modules
from harness.results import summary
summary({str(tmp_path)!r}, [{point.name!r}])
assert "pandas" not in sys.modules
import harness.commands.report
assert not {{"torch", "transformers", "matplotlib.pyplot"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
