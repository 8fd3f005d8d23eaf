import pytest

from benchmarks.simulated import simulate, write_point
from harness import UserError
from harness.commands.parse import parse
from harness.commands.plot import plot
from harness.commands.report import report
from harness.core.records import Outcome
from harness.report.outputs import marked_words


@pytest.mark.parametrize(
    ("one", "other", "marked"),
    [
        ("The code is 123456 for sure.", "The code is 123999 for sure.", [["123456"], ["123999"]]),
        ("It is red.", "It is very red.", [[], ["very"]]),
        ("答案是北京。", "答案是南京。", [["北"], ["南"]]),
    ],
)
def test_only_the_words_that_differ_are_marked(one, other, marked):
    sides = marked_words(one, other)
    assert ["".join(piece.text for piece in side) for side in sides] == [one, other]
    assert [[piece.text.strip() for piece in side if piece.differs] for side in sides] == marked


def test_a_single_point_and_a_lone_failure_get_a_report(tmp_path):
    write_point(tmp_path / "one", simulate(1))
    write_point(tmp_path / "bad", [], outcome=Outcome("failed", "out of memory"))
    for name, words in [("one", "Only the baseline finished"), ("bad", "out of memory")]:
        report([str(tmp_path / name)])
        assert words in (tmp_path / name / "report.html").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="no point has finished"):
        plot([str(tmp_path / "bad")])


def test_a_broken_promise_of_equal_tokens_heads_the_page_of_a_table(tmp_path):
    write_point(tmp_path, simulate(3))
    write_point(tmp_path, simulate(3, changed=1), {"method": "draft", "lossless": True})
    parse([str(tmp_path), "-o", str(tmp_path / "table.csv")])
    report([str(tmp_path / "table.csv")])
    page = (tmp_path / "table-report.html").read_text(encoding="utf-8")
    assert "1 lossless point gave other tokens" in page.partition("</header>")[0]
    assert "give the results folder" in page


@pytest.mark.parametrize(("arguments", "message"), [(["--max-loss", "-1"], "0 to 100"), (["-o", "a.csv"], "is HTML")])
def test_bad_input_gets_one_line(sweep, arguments, message):
    with pytest.raises(UserError, match=message):
        report([str(sweep), *arguments])
