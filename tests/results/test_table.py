import csv
import io
import os
import shutil
import subprocess
from statistics import fmean

import pytest

from benchmarks.simulated import simulate, write_point
from harness import UserError
from harness.commands.parse import parse
from harness.commands.table import table
from harness.core.records import Outcome
from harness.data.longbench_tasks import TASKS, english_average

LOSS = {("snapkv", 0.25): 8, ("snapkv", 0.5): 4, ("h2o", 0.25): 6, ("h2o", 0.5): 5}
HOSTILE = "[a]|b_c & 5% #^~ <i>$x$ \\input{y}"


def write(folder, columns, score, **more):
    records = simulate(6)
    for place, record in enumerate(records):
        record.score, record.finish_reason = score + (place - 2.5) * (1 + score / 100), "eos"
    return write_point(folder, records, columns, **more)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """Two methods at two budgets on three tasks, of which two share a category. SnapKV uses its own knob."""
    folder = tmp_path_factory.mktemp("suite")
    for task, score in {"qasper": 30, "narrativeqa": 50, "trec": 70}.items():
        workload = {"dataset": "longbench", "dataset.task": task, "max_new_tokens": score}
        write(folder, workload, score)
        for (method, share), loss in LOSS.items():
            budget = {"snapkv.kept_fraction" if method == "snapkv" else "kv_fraction": share}
            write(folder, workload | {"method": method} | budget, score - loss)
    return folder


def printed(capsys, *arguments):
    table(list(map(str, arguments)))
    return capsys.readouterr()


def rows(capsys, *arguments):
    return list(csv.reader(io.StringIO(printed(capsys, *arguments, "--decimals", 2).out)))


def test_methods_go_down_and_tasks_across(suite, capsys):
    assert rows(capsys, suite) == [
        ["method", "kv_fraction", "narrativeqa", "qasper", "trec", "average"],
        ["none", "", "50.0", "30.0", "70.0", "55.0"],
        ["h2o", "0.25", "44.0", "24.0", "64.0", "49.0"],
        ["snapkv", "0.25", "42.0", "22.0", "62.0", "47.0"],
        ["h2o", "0.5", "45.0", "25.0", "65.0", "50.0"],
        ["snapkv", "0.5", "46.0", "26.0", "66.0", "51.0"],
    ]
    assert rows(capsys, suite, "--average", "tasks")[1][-1] == "50.0"


def test_the_averages_are_those_of_each_suite(tmp_path, capsys):
    scores = {task: 10 + place**1.4 for place, task in enumerate(TASKS)}
    for task, score in scores.items():
        write(tmp_path, {"dataset": "longbench", "dataset.task": task}, score)
    for task, score in {"vt": 20, "cwe": 50, "qa_1": 20}.items():
        write(tmp_path, {"dataset": "ruler", "dataset.task": task}, score)
    (found,) = csv.DictReader(io.StringIO(printed(capsys, tmp_path).out))
    chinese = [score for task, score in scores.items() if TASKS[task].chinese]
    code = fmean([scores["lcc"], scores["repobench-p"]])
    assert float(found["longbench average"]) == pytest.approx(english_average(scores))
    assert float(found["longbench average_zh"]) == pytest.approx(fmean([*chinese, code]))
    assert float(found["ruler average"]) == pytest.approx(30)


def test_the_best_at_each_budget_is_bold(suite, capsys):
    lines = printed(capsys, suite, "--format", "md").out.splitlines()[2:7]
    assert [line.count("**") // 2 for line in lines] == [0, 4, 0, 0, 4]


def test_the_least_time_is_bold(tmp_path, capsys):
    for method, speedup in {"none": 1, "quick": 3, "slow": 2}.items():
        write_point(tmp_path, simulate(3, speedup=speedup), {"method": method})
    lines = printed(capsys, tmp_path, "--value", "ttft_ms,speedup", "--format", "md").out.splitlines()[2:5]
    assert [line.count("**") // 2 for line in lines] == [0, 2, 0]


def test_a_setting_that_is_left_out_splits_the_rows(suite, capsys):
    out, err = printed(capsys, suite, "--rows", "method", "--across", "dataset.task")
    assert len(out.splitlines()) == 6
    assert "differ in kv_fraction" in err


def test_the_baseline_stands_under_every_budget(suite, capsys):
    found = rows(capsys, suite, "--where", "dataset.task=trec", "--across", "kv_fraction")
    assert found == [
        ["method", "0.25", "0.5"],
        ["none", "70.0", "70.0"],
        ["h2o", "64.0", "65.0"],
        ["snapkv", "62.0", "66.0"],
    ]


def test_a_row_with_a_failed_task_has_no_average(tmp_path, capsys):
    for task in ("vt", "cwe"):
        write(tmp_path, {"dataset.task": task}, 50)
    write(tmp_path, {"dataset.task": "vt", "method": "trim"}, 60)
    write(tmp_path, {"dataset.task": "cwe", "method": "trim"}, 60, outcome=Outcome("failed", "out of memory"))
    assert rows(capsys, tmp_path)[2] == ["trim", "", "60.0", ""]
    assert printed(capsys, tmp_path, "--format", "txt").out.splitlines()[2].split() == ["trim", "failed", "60.0", "–"]


def test_against_a_rival_at_the_same_budget(suite, capsys):
    out, err = printed(capsys, suite, "--against", "method=snapkv")
    found = {(row["method"], row["kv_fraction"]): row for row in csv.DictReader(io.StringIO(out))}
    for share, change in {"0.25": 2, "0.5": -1}.items():
        row = found["h2o", share]
        assert [float(row[name]) for name in ("qasper", "trec", "average")] == pytest.approx([change] * 3)
        assert float(row["trec_low"]) < float(row["average_low"]) < change < float(row["average_high"])
    assert "over 8 comparisons" in err


def test_a_saved_table_gives_the_same(suite, tmp_path, capsys):
    parse([str(suite), "-o", str(tmp_path / "all.csv")])
    assert rows(capsys, tmp_path / "all.csv", "--intervals") == rows(capsys, suite, "--intervals")
    with pytest.raises(UserError, match="give its results folder"):
        table([str(tmp_path / "all.csv"), "--against", "method=h2o"])


def test_the_latex_compiles(suite, tmp_path):
    if not shutil.which("pdflatex"):
        (pytest.fail if os.environ.get("HARNESS_TEST_NO_SKIPS") else pytest.skip)("needs pdflatex")
    renamed = ["--rename", "h2o", HOSTILE, "--rename", "kv_fraction", "Budget", "--against", "method=snapkv"]
    table([str(suite), "-o", str(tmp_path / "one.tex"), "--value", "score,ttft_ms", *renamed])
    parse([str(suite), "-o", str(tmp_path / "two.tex")])
    body = r"\begin{document}\input{one}\input{two}\end{document}"
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}\usepackage{booktabs}" + body)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"]
    subprocess.run(command, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    text = (tmp_path / "one.tex").read_text()
    assert r"\textbf{+2.0}{*}" in text and "$-$1.0" in text and "Budget" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--value", "scor"], "did you mean 'score'"),
        (["--value", "kl"], "is empty on every point"),
        (["--value", "method"], "holds no numbers"),
        (["--rows", "method", "--across", "method"], "cannot be both"),
        (["--across", "task"], "unknown column"),
        (["--rename", "snap", "SnapKV"], "cannot rename 'snap'"),
        (["--rename", "trec", "qasper"], "same title"),
        (["--against", "method=tova"], "no row has method=tova"),
        (["--against", "snapkv"], "column=value"),
        (["--decimals", "-1"], "from 0 to"),
        (["-o", "table.xlsx"], "unknown table format"),
    ],
)
def test_bad_input_gets_one_line(suite, arguments, message):
    with pytest.raises(UserError, match=message):
        table([str(suite), *arguments])
