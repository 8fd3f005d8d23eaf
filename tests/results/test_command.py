import csv
import io
import shlex
import subprocess

import pytest

from benchmarks.simulated import simulate, write_point, write_sweep
from harness import UserError, load
from harness.commands.parse import parse
from harness.core.records import Outcome
from harness.results import summary

HOSTILE = "a|b_c & 5% <i>$x$ \\input{y} [z](w)\n\x1b[31m"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    write_sweep(folder, 3, 6)
    task = {"dataset.task": "task0", "method": "trim"}
    write_point(folder, simulate(6, changed=1), task | {"trim.policy": HOSTILE, "lossless": True})
    write_point(folder, [], task | {"trim.policy": "policy0", "trim.rate": 1}, Outcome("failed", "out of memory"))
    return folder


def printed(capsys, *arguments):
    parse(list(map(str, arguments)))
    return capsys.readouterr()


def test_the_table_goes_to_standard_output_and_warnings_beside_it(folder, capsys):
    out, err = printed(capsys, folder)
    rows = list(csv.DictReader(io.StringIO(out)))
    assert [row["status"] for row in rows] == ["ok", "ok", "ok", "ok", "failed"]
    assert f"trim.policy={HOSTILE}" in shlex.split(rows[1]["command"])
    first, second = err.splitlines()
    assert "NOT LOSSLESS" in first
    assert {"failed:", "trim", "rate=1", "policy=policy0"} == set(second.split()[:4])
    assert second.endswith("out of memory")


@pytest.mark.parametrize("value", ["'12fd'", "['a:1','b c']", "'$(echo run)'", "'`echo run`' \"!\\"])
def test_a_shell_gives_the_command_its_arguments_back(tmp_path, value):
    write_point(tmp_path, [], {"model.revision": value})
    script = f"""harness() {{ printf '%s' "$4"; }}; {load(tmp_path).command[0]}"""
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"model.revision={value}"


def test_where_keeps_the_rows_and_their_baseline(folder, capsys):
    out, _ = printed(capsys, folder, "--where", "trim.rate=.25,1.0", "--columns", "method, trim.rate")
    assert out == "method,trim.rate\nnone,\ntrim,0.25\ntrim,1.0\n"


def test_markdown_keeps_text_as_text(folder, capsys):
    from markdown_it import MarkdownIt

    html = MarkdownIt("commonmark").enable("table").render(printed(capsys, folder, "--format", "md").out)
    assert html.count("<tr>") == 6
    assert "<td>a|b_c &amp; 5% &lt;i&gt;$x$ \\input{y} [z](w) [31m</td>" in html


def test_latex_keeps_text_as_text(folder, tmp_path):
    parse([str(folder), "-o", str(tmp_path / "new" / "table.TEX"), "--columns", "trim.policy,speedup"])
    lines = (tmp_path / "new" / "table.TEX").read_text().splitlines()
    assert (lines[0], lines[-1]) == (r"\begin{tabular}{lr}", r"\end{tabular}")
    assert lines[5].startswith(
        r"a\textbar{}b\_c \& 5\% \textless{}i\textgreater{}\$x\$ \textbackslash{}input\{y\} {[}z](w) {[}31m &"
    )


def test_the_summary_shows_the_points_asked_for_and_pairs_them(tmp_path):
    write_point(tmp_path, simulate(4))
    write_point(tmp_path, simulate(4), {"method": "unasked"})
    ids = [
        write_point(tmp_path, simulate(4, speedup=2, hit_rate=1), {"method": "trim", "cache_rate": 0.25}).name,
        write_point(tmp_path, [], {"method": "trim", "cache_rate": 0.5}, Outcome("failed", "\x1b[2Jkilled")).name,
    ]
    header, finished, failed, remark, drift = summary(tmp_path, [*ids, "never-started"]).splitlines()
    assert header.split()[:3] == ["method", "cache_rate", "status"]
    assert "2.00× [2.00, 2.00]" in finished
    assert failed.split() == ["trim", "0.5", "failed", "0"]
    assert remark == f"failed: trim cache_rate=0.5 ({ids[1]}):  [2Jkilled"
    assert "interleave=true" in drift


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no results at nowhere"),
        (["."], "holds no points"),
        (["-o", "out.xlsx"], "unknown table format 'xlsx'"),
        (["--format", "parquet"], "give -o FILE"),
        (["-o", "."], "cannot write"),
        (["--columns", "speed_up"], "did you mean 'speedup'"),
        (["--by", "categry"], "did you mean 'category'"),
        (["--by", "ratios"], "unknown field of a sample"),
        (["--by", "category", "--samples"], "choose one"),
        (["--where", "trim.rate=9"], "holds 0.125, 0.25, 1"),
        (["--where", "trim.rate"], "column=value"),
        (["--sampels"], "unrecognized arguments"),
    ],
)
def test_bad_input_gets_one_line(folder, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        parse([str(folder), *arguments])
    assert not list(tmp_path.iterdir())
